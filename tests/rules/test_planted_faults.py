"""The oracles are sharp: a wrong sign, bias correction or eps, planted anywhere in a rule, is seen."""

import ast
import copy
import inspect
import textwrap
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest

import trackopt as to
from tests.rules import test_axes, test_linear_algebra, test_matrices
from tests.support import oracles, problem
from tests.support.backend import Backend
from tests.torch_front import test_averages
from trackopt._protocol.rule import layers
from trackopt.rules import (
    _covariance,
    _linalg,
    _parts,
    adam,
    baselines,
    decentralised,
    matrices,
    momentum,
    online,
    tracking,
    two_gradients,
    wrappers,
)
from trackopt.testing._libraries import probe

# Each module of maths, and those whose rules it serves.
MODULES = {
    own: (own,)
    for own in (adam, baselines, decentralised, matrices, momentum, online, tracking, two_gradients, wrappers)
}
MODULES |= {_parts: tuple(MODULES), _linalg: (matrices,), _covariance: (online,)}
# These hold no maths of a step, or only terms that are below the oracles' resolution.
PASSED_OVER = ("check", "_remainder", "_name", "__annotate__")
HARMLESS = {"RMSprop.update: self.alpha * s.m + (1 - self.alpha) * g"}  # only the square of m is used
HARMLESS |= {
    f"Guarded.settle: {text}" for text in ("k.skipped + 1", "k.skipped_in_a_row + 1", "k.gg + getattr(k, 'hh', 0.0)")
}  # skips have tests of their own
# These change only a zero, or the scale of L and R, which their eigenvectors do not show.
HARMLESS |= {"SOAP.update: x + 0 * g", "SOAP.rotate: 1 - beta"}
HARMLESS |= {"_is_used: -1"}  # an unused side is empty along every axis but the stack's
# Other ranks, layouts and tiny gradients are in test_matrices.
HARMLESS |= {"Adafactor.factor: -1", "Adafactor.factor: xp.finfo(x.dtype).eps"}
# One of the two is only the scale of a term that orders the null space, and any positive scale gives that order.
HARMLESS |= {"eigenbasis: -1"}
HARMLESS |= {"eigenbasis: gram - fixed"}  # either way `fixed` takes the null space to 0
# Checks of what the oracles' problem does not have: oblong and singular matrices, frozen weights, buffers and loads.
_LINEAR_ALGEBRA = [check for name, check in vars(test_linear_algebra).items() if name.startswith("test_")]
_SHARES = test_averages.test_statistics_are_averaged_with_the_weights_own_shares
_WITH_THE_MODEL = test_averages.WAYS["model"]
OTHER_CHECKS = {
    _linalg: [*_LINEAR_ALGEBRA, test_axes.test_soaps_derivative_where_its_gradients_do_not_span_a_side],
    matrices: [
        partial(test_axes.test_each_part_of_a_fused_weight_is_stepped_by_itself, to.Muon, (8, 2, 2), 1),
        test_matrices.test_muons_scale_follows_the_outputs,
        partial(test_axes.test_the_scales, "spectral_unclamped", 0.5),
    ],
    _covariance: _LINEAR_ALGEBRA,
    online: [partial(_SHARES, to.IGT(0.1))],
    wrappers: [
        partial(_SHARES, to.ScheduleFree(to.SGD(0.1))),
        partial(test_averages.test_it_equals_torchs_averaged_model, _WITH_THE_MODEL, test_averages.freeze),
        partial(
            test_averages.test_weights_that_are_loaded_in_train_mode_restart_the_average,
            _WITH_THE_MODEL,
            to.Averaged,
            range(3),
        ),
    ],
}
FLIPPED = {ast.Add: ast.Sub, ast.Sub: ast.Add}
expected = cache(oracles.expected)


def functions(module):
    owners = [module, *(kind for kind in vars(module).values() if inspect.isclass(kind))]
    found = {f for owner in owners for f in vars(owner).values() if inspect.isfunction(f)}
    ours = (f for f in found if f.__code__.co_filename == module.__file__ and f.__name__ not in PASSED_OVER)
    return sorted(ours, key=lambda f: f.__qualname__)


def faulty(node):
    """What to put in the place of a node, if it is a sign, a bias correction or an eps."""
    if isinstance(node, ast.BinOp) and type(node.op) in FLIPPED:
        return ast.BinOp(node.left, FLIPPED[type(node.op)](), node.right)
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return node.operand
    if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "bias":
        return ast.parse("xp.ones_like(k.t)", mode="eval").body
    if isinstance(node, ast.Attribute) and node.attr in ("eps", "eps_root"):
        return ast.Constant(0.0)
    return None


class Planter(ast.NodeTransformer):
    def __init__(self, target):
        self.target = target

    def visit(self, node):
        return faulty(node) if node is self.target else self.generic_visit(node)


def mutants(function):
    """Each fault's text, and the function's code with it."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    for place, node in enumerate(ast.walk(tree)):
        if faulty(node):
            twin = copy.deepcopy(tree)
            body = ast.unparse(Planter(list(ast.walk(twin))[place]).visit(twin))
            # In a class, so that `super()` finds its cell.
            code = compile("class _:\n" + textwrap.indent(body, " "), "<planted>", "exec")
            for name in ("_", function.__name__):
                code = next(const for const in code.co_consts if inspect.iscode(const) and const.co_name == name)
            yield f"{function.__qualname__}: {ast.unparse(node)}", code


def is_seen(names, other_checks):
    numpy = Backend(probe("numpy"), "step_reference")
    for name in names:
        try:
            found = problem.trajectory(replace(oracles.CASES[name][0]), numpy)
        except (ArithmeticError, IndexError, NameError, TypeError, ValueError):
            return True
        if not np.allclose(found, expected(name), rtol=0, atol=1e-10 * abs(expected(name) - problem.X0).max()):
            return True
    for check in other_checks:
        try:
            check()
        except (ArithmeticError, AssertionError, IndexError, TypeError, ValueError, pytest.fail.Exception):
            return True
    return False


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__.rpartition(".")[2])
def test_every_planted_fault_fails_an_oracle(module, monkeypatch):
    served = [own.__name__ for own in MODULES[module]]
    names = [
        n for n, (rule, _) in oracles.CASES.items() if any(own.__module__ in served for own in (rule, *layers(rule)))
    ]
    other_checks = OTHER_CHECKS.get(module, [])
    assert not is_seen(names, other_checks)
    planted, unseen = 0, []
    for function in functions(module):
        for text, code in mutants(function):
            with monkeypatch.context() as patch:
                patch.setattr(function, "__code__", code)
                planted += 1
                unseen += [] if is_seen(names, other_checks) else [text]
    assert planted >= 5
    assert not "; ".join(set(unseen) - HARMLESS)
