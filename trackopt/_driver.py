"""The functional API: flattens the trees, runs the engine and rebuilds them."""

from functools import lru_cache
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from trackopt import _engine, _fused, _leaves, _scalars, _slots, _state, _tree
from trackopt._columns import checked_leaves_of, leaves_of, matcher, tree_of
from trackopt._leaves import ANCHOR_GRADS, GRADS, PARAMS, Leaves
from trackopt._options import checked_lr, require_count
from trackopt._reference import map_rows
from trackopt._state import State
from trackopt._tree import Tree
from trackopt.backends.adapter import adapter_for
from trackopt.backends.numpy_adapter import NUMPY

if TYPE_CHECKING:
    from trackopt._rule import Rule


class Paired(NamedTuple):
    """Two gradients of one batch, for the rules that need them.

    Attributes:
        grads: The gradient at the parameters.
        anchor_grads: The gradient at `rule.anchor(state, params)`. For SAG and SAGA, the gradient that this
            batch had when it was last drawn, or zeros.
    """

    grads: Tree
    anchor_grads: Tree


def init(rule: "Rule", params: Tree, full_grads: Tree, n_batches: int | None) -> State:
    name, carried = type(rule).__name__, dict(rule.carried)
    if rule.refreshes and full_grads is None:
        raise TypeError(f"{name} starts from a full gradient: call init(params, full_grads)")
    if (n_batches is not None) != (rule.second_gradient == "table"):
        raise TypeError(f"{name} {'needs' if n_batches is None else 'takes no'} n_batches in init")
    if n_batches is not None:
        carried["n_batches"] = require_count("n_batches", n_batches)
    leaves = checked_leaves_of(params)
    rule._check_purity(leaves.adapter)
    given = rule.initial_arrays([tuple(x.shape) for x in leaves.columns[PARAMS]], matcher(leaves))
    slots = _slots.initial(rule, leaves, given)
    state = {**_state.host_entries(leaves.adapter, 0, carried), **_state.slot_entries(leaves.paths, slots)}
    return state if full_grads is None else refresh(rule, state, params, full_grads)


def _gather(rule: "Rule", state: State, params: Tree, trees: dict[str, Tree]) -> tuple[Leaves, Any, dict[str, Any]]:
    leaves = leaves_of(params)
    count, carried, slots = _state.read(rule, state, leaves)
    gradients = {name: _tree.match(tree, name, list(leaves.paths)) for name, tree in trees.items()}
    leaves.columns.update({name: leaves.adapter.plain(column) for name, column in (slots | gradients).items()})
    return leaves, count, carried


def _gradient_trees(rule: "Rule", grads: Tree) -> dict[str, Tree]:
    name = type(rule).__name__
    if isinstance(grads, Paired) and not rule.second_gradient:
        raise TypeError(f"{name} takes one gradient, not a Paired")
    if rule.second_gradient and not isinstance(grads, Paired):
        second = "the batch's last gradient" if rule.second_gradient == "table" else "the gradient at its anchor"
        raise TypeError(f"{name} needs trackopt.Paired(grads, h), where h is {second}")
    return {GRADS: grads.grads, ANCHOR_GRADS: grads.anchor_grads} if rule.second_gradient else {GRADS: grads}


@lru_cache(maxsize=32)
def _plan_cache(*likely_the_same_model: object) -> _engine.PlanCache:
    return _engine.PlanCache()


def step(rule: "Rule", state: State, params: Tree, grads: Tree, *, inplace: bool, fuse: bool) -> tuple[State, Tree]:
    leaves, count, carried = _gather(rule, state, params, _gradient_trees(rule, grads))
    adapter = leaves.adapter
    rule._check_purity(adapter)
    if inplace:
        _check_writable(state, params, leaves)
    size = sum(prod(getattr(x, "shape", ())) for x in leaves.columns[PARAMS])
    k = _scalars.opened(rule, adapter, count, checked_lr(rule.learning_rate(count, size)), carried)
    cache = None
    if fuse and isinstance(k.t, np.generic) and not adapter.is_compiling():  # kernels take host numbers only
        cache = _plan_cache(adapter, inplace, size, tuple(leaves.paths), tuple(leaves.columns))
    job = _engine.Job(rule, leaves, _engine.prepare(rule, leaves, inplace, cache), k)
    if rule.sums_over:
        (job,) = _engine.settle([job])
    commit = job.runner.stage(job.k, job.varied)
    host = _state.host_entries(adapter, count + 1, _scalars.carried_from(rule, job.k))
    if not inplace:
        columns = commit()
        return {**state, **host, **_state.slot_entries(leaves.paths, columns)}, tree_of(params, leaves, columns[PARAMS])
    for key, value in host.items():  # first, because Ctrl-C is raised only once a kernel has finished
        if key != "format":
            adapter_for(state[key]).write(state[key], value)
    commit()
    return state, params


def _check_writable(state: State, params: Tree, leaves: Leaves) -> None:
    """What the engine's checks cannot see: the counters, and scalars that `plain` has turned into arrays."""
    if not isinstance(state, dict):
        raise TypeError(f"step_inplace needs the state as a dict, not a {type(state).__name__}: pass dict(state)")
    named = {f"state[{key!r}]": state[key] for key in state if key != "format" and _state.is_host_key(key)}
    if leaves.adapter is NUMPY and any(getattr(x, "ndim", 1) == 0 for x in leaves.columns[PARAMS]):
        for name, tree in ((PARAMS, params), ("state", state)):
            found = _tree.flatten(tree, name).items()
            named |= {_tree.label(name, path): array for path, array in found if isinstance(array, np.generic)}
    for name, array in named.items():
        defect = adapter_for(array).write_defect(array)
        if defect:
            raise ValueError(f"{name} {defect}; use step, which writes nothing")
    for row, x in enumerate(leaves.columns[PARAMS]):
        if getattr(x, "grad_fn", None) is not None and leaves.adapter.is_traced(x):
            raise ValueError(f"{leaves.label(PARAMS, row)} is part of an autograd graph; use step to extend it")


def _checked(rule: "Rule", state: State, params: Tree, trees: dict[str, Tree]) -> tuple[Leaves, dict[str, Any]]:
    leaves, _, carried = _gather(rule, state, params, trees)
    _leaves.check(rule, leaves, inplace=False)
    return leaves, carried


def refresh(rule: "Rule", state: State, params: Tree, full_grads: Tree) -> State:
    if not rule.refreshes:
        raise TypeError(f"{type(rule).__name__} takes no full gradient")
    leaves, _ = _checked(rule, state, params, {GRADS: full_grads})
    # Every array is new, so that stepping the result in place leaves the old state whole.
    fresh = _state.slot_entries(leaves.paths, _slots.refreshed(rule, leaves))
    return {key: fresh[key] if key in fresh else adapter_for(old).copy(old) for key, old in state.items()}


def anchor(rule: "Rule", state: State, params: Tree) -> Tree:
    if rule.second_gradient not in ("previous", "snapshot"):
        raise TypeError(f"{type(rule).__name__} has no anchor")
    leaves, _ = _checked(rule, state, params, {})
    return tree_of(params, leaves, map_rows(leaves, lambda row: {PARAMS: row.values["anchor"]})[PARAMS])


def eval_params(rule: "Rule", state: State, params: Tree) -> Tree:
    leaves, carried = _checked(rule, state, params, {})
    return tree_of(params, leaves, _slots.eval_point(rule, leaves, carried)) if rule.has_query_point else params


def backend(rule: "Rule", params: Tree) -> str:
    leaves = checked_leaves_of(params)
    adapter, arrays = leaves.adapter, leaves.arrays()
    obstacle = adapter.passing_obstacle(arrays, False) or _fused.obstacle(adapter, arrays) or rule._traces.obstacle
    return f"reference: {obstacle}" if obstacle else _fused.kernel_name(adapter, arrays)
