"""Whole-tensor passes that declare what they read and write, and take stacks."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch

import trackopt as to
import trackopt.torch as front
from tests.support.backend import assert_same_change, bits
from tests.support.user_rules import NorMuon
from trackopt.testing import assert_backends_agree


def drawn(seed, shapes):
    random = np.random.default_rng(seed)
    return [random.normal(size=shape) for shape in shapes]


def test_normuon_gets_stacks_and_equals_its_steps_on_each_tensor():
    shapes, rule = [(6, 4), (3, 3), (6, 4), (6, 4)], NorMuon()
    together = rule.init(params := drawn(0, shapes)), params
    alone = [(rule.init(x), x) for x in params]
    for step in range(3):
        grads = drawn(1 + step, shapes)
        alone = [rule.step(*own, g) for own, g in zip(alone, grads, strict=True)]
        rule.seen.clear()
        together = rule.step(*together, grads)
        assert rule.seen == [(3, 6, 4), (1, 3, 3)]
    for found, (_, expected), start in zip(together[1], alone, params, strict=True):
        assert_same_change(found, expected, start)
    assert_backends_agree(
        rule, [np.ones(shape) for shape in shapes], steps=3, dtypes="float64", libraries=["numpy", "torch"]
    )


def test_a_stack_is_a_small_share_of_its_group():
    rule, params = NorMuon(), [np.ones((64, 512), np.float32) for _ in range(120)]
    rule.seen.clear()
    rule.step_inplace(rule.init(params), params, [x.copy() for x in params])
    assert set(rule.seen) == {(6, 64, 512)}


@dataclass(frozen=True)
class Counted(to.Rule):
    """It moves each tensor by its own count times its mean gradient, and notes the weights that it had."""

    lr: float = 1.0
    gain: float = 1.0
    reads: tuple | None = ("x", "g")
    writes: tuple | None = ("x", "before")
    stacked: bool = True
    copy: bool = False

    slots = ("before",)

    @property
    def passes(self):
        return (to.Whole(self.move, copy=self.copy, reads=self.reads, writes=self.writes, stacked=self.stacked),)

    def move(self, xp, k, x, g, s):
        s.before = x
        return x - k.t * self.gain * xp.mean(g, axis=-1, keepdims=True)


@pytest.mark.parametrize("options", [{}, {"stacked": False}, {"reads": None, "writes": None, "copy": True}], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_tensor_keeps_its_count_and_each_group_its_settings(options, dtype):
    params = [torch.nn.Parameter(torch.zeros(2, dtype=dtype)) for _ in range(4)]
    optimizer = front.Optimizer([{"params": params[:3]}, {"params": params[3:], "gain": 10.0}], Counted(**options))
    for missing in (1, None, 2):
        for row, param in enumerate(params):
            param.grad = None if row == missing else torch.ones_like(param)
        optimizer.step()
    assert [param[0].item() for param in params] == [-6, -3, -3, -60]
    assert [optimizer.state[param]["before"][0].item() for param in params] == [-3, -1, -1, -30]


def test_the_results_of_a_pure_step_share_no_memory():
    rule, params = Counted(), drawn(0, [(2,)] * 2)
    state, new = rule.step(rule.init(params), params, params)
    assert all(array.base is None for array in (*new, state["before/0"], state["before/1"]))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"reads": ("g",)}, TypeError, "its reads must have 'x'"),
        ({"writes": ("x",)}, AttributeError, "changes 'before'"),
        ({"writes": ("before",)}, AttributeError, "changes 'x'"),
        ({"reads": ("x", "gradient")}, ValueError, "reads of a pass must be a tuple among"),
        ({"writes": "x"}, ValueError, "writes of a pass must be a tuple among"),
    ],
)
def test_what_is_not_declared_is_refused(options, error, message):
    rule, params = Counted(**options), drawn(0, [(2,)] * 2)
    before = bits(params)
    with pytest.raises(error, match=message):
        rule.step_inplace(rule.init(params), params, drawn(1, [(2,)] * 2))
    assert bits(params) == before
