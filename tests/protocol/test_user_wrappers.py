"""A user's wrapper is written on the public hooks, and works wherever ours do."""

import copy
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import trackopt as to
from tests.support.backend import values


@dataclass(frozen=True)
class Lookahead(to.Wrapper):
    rule: to.Rule
    period: int = 3
    alpha: float = 0.5

    own_slots = {"slow": to.Slot(is_average=True)}  # noqa: RUF012

    def begin(self, xp, x, s):
        s.slow = x

    def scalars(self, xp, k):
        k.due = k.t % self.period == 0

    def update(self, xp, k, x, g, s):
        s.slow = xp.where(k.due, s.slow + self.alpha * (x - s.slow), s.slow)
        return xp.where(k.due, s.slow, x)


@dataclass(frozen=True)
class Normalised(to.Wrapper):
    """Divides the gradient by the largest norm so far."""

    rule: to.Rule

    own_carried = {"largest": 0.0}  # noqa: RUF012

    @property
    def before(self):
        return [
            to.Sums(lambda xp, k, x, g, s: {"gg": (g, g)}, "all"),
            to.Numbers(lambda xp, k: setattr(k, "largest", xp.maximum(k.largest, xp.sqrt(k.gg)))),
            to.Gradient(lambda xp, k, x, g, s: g / k.largest),
        ]


GRADS = np.random.default_rng(0).integers(-8, 9, (7, 4)) / 8


def by_hand(grads):
    """Lookahead round heavy-ball SGD."""
    x, slow, b = np.ones(4), np.ones(4), 0
    for t, g in enumerate(grads, 1):
        b = 0.5 * b + g
        x = x - 0.25 * b
        if t % 3 == 0:
            x = slow = slow + 0.5 * (x - slow)
    return x


def test_lookahead_on_every_backend(xp):
    state, x = xp.run(Lookahead(to.SGD(0.25, momentum=0.5)), np.ones(4), GRADS)
    assert values(x).tolist() == by_hand(GRADS).tolist()
    assert {"slow", "rule.momentum", "rule/Lookahead(SGD)"} <= state.keys()


def test_passes_before_the_rule_change_its_gradient(xp):
    largest = np.maximum.accumulate(np.linalg.norm(GRADS, axis=1, keepdims=True))
    state, x = xp.run(Normalised(Lookahead(to.SGD(0.25, momentum=0.5))), np.ones(4), GRADS)
    np.testing.assert_allclose(values(x), by_hand(GRADS / largest), rtol=1e-14)
    assert float(state["scalar/largest"]) == pytest.approx(largest.max())


def test_in_torch_with_a_checkpoint_and_a_changed_option():
    def started():
        param = torch.ones(4, dtype=torch.float64, requires_grad=True)
        optimizer = to.torch.Optimizer([param], to.Guarded(Lookahead(to.SGD(0.25, momentum=0.5), alpha=0.1)))
        optimizer.param_groups[0]["alpha"] = 0.5
        return param, optimizer

    param, optimizer = started()
    for t, g in enumerate(GRADS):
        if t == 4:
            weights, saved = param.detach(), copy.deepcopy(optimizer.state_dict())
            param, optimizer = started()
            param.data.copy_(weights)
            optimizer.load_state_dict(saved)
        param.grad = torch.tensor(g)
        optimizer.step()
    assert (param.tolist(), optimizer.backend()) == (by_hand(GRADS).tolist(), "llvm")


def test_round_labels_and_on_the_native_loop():
    routed = to.Routed({"w": to.SGD(0.25, momentum=0.5), "b": None}, lambda path, x: path)
    rule, params = Lookahead(routed), {"w": np.ones(4), "b": np.ones(1)}
    state = rule.init(params)
    for g in GRADS:
        state, params = rule.step(state, params, {"w": g})
    assert (params["w"].tolist(), rule.children(), routed.children()) == (
        by_hand(GRADS).tolist(),
        (routed,),
        (routed.rules["w"],),
    )
    model = to.LinearModel(GRADS, GRADS @ np.arange(4.0), loss="squared")
    result = to.minimize(model, optimizer=Lookahead(to.SGD(0.3)), epochs=2000, batch_size=1, tol=1e-9)
    assert (result.backend, result.success) == ("llvm", True)


def test_what_the_base_class_cannot_know_is_refused():
    rule, x = Lookahead(to.SGD()), np.ones((2, 2))
    with pytest.raises(TypeError, match="sparse gradient"):
        rule.step(rule.init(x), x, to.Rows([0], np.ones((1, 2))))
    with pytest.raises(ValueError, match="Proximal cannot wrap"):
        to.Proximal(rule)
    assert (rule.lockstep, Normalised(to.SGD()).lockstep, to.Guarded(to.SGD()).lockstep) == (False, True, False)


@pytest.mark.parametrize(
    ("namespace", "message"),
    [
        ({"rule": to.SGD(), "slots": ("slow",)}, "names its state in own_slots"),
        ({"rule": to.SGD(), "carried": {"n": 0.0}}, "own_carried"),
        ({"inner": to.SGD()}, "needs a field named rule"),
        ({"rule": 0.1}, "rule must be a rule"),
        ({"rule": to.SGD(), "before": [abs]}, "is not a Numbers"),
    ],
)
def test_mistakes_are_named(namespace, message):
    with pytest.raises(TypeError, match=message):
        dataclass(frozen=True)(type("Mine", (to.Wrapper,), namespace))()


def test_each_hook_that_is_defined_runs_once():
    @dataclass(frozen=True)
    class Counting(to.Wrapper):
        rule: to.Rule
        is_early: bool

        own_carried = {"calls": 0.0, "squares": 0.0}  # noqa: RUF012
        sums_over = "all"

        @property
        def before(self):
            return [to.Numbers(self.scalars)] if self.is_early else []

        def scalars(self, xp, k):
            k.calls = k.calls + 1

        def sums(self, xp, k, x, g, s):
            return {"gg": (g, g)}

        def settle(self, xp, k):
            k.squares = k.squares + k.gg

    for rule in (Counting(to.SGD(), is_early) for is_early in (False, True)):
        state, _ = rule.step(rule.init(np.ones(2)), np.ones(2), np.ones(2))
        assert (state["scalar/calls"], state["scalar/squares"]) == (1, 2)
