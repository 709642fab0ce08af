"""A user's rule is fused like ours, or says why it is not."""

import pickle
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

import trackopt as to
from tests.support.backend import values
from tests.support.user_rules import Centred, EveryOperation, Lion, Normalised


def rule_with(update, **attributes):
    namespace = {"update": lambda self, *args: update(*args), "__annotations__": {"lr": float}, "lr": 0.5}
    return dataclass(frozen=True)(type("Mine", (to.Rule,), namespace | attributes))()


@pytest.mark.parametrize("rule", [Lion(), EveryOperation(), Normalised(), to.SARAH(rule=to.Tracked(Lion()))])
def test_it_is_fused(rule):
    assert rule.backend(np.ones(3)) == "llvm"


def test_its_own_hyperparameters_are_never_stale(xp):
    state, _ = xp.run(Lion(), [0], [[100]])
    for beta, moved in ((0.9, -0.01), (0.1, 0.01)):
        _, x = xp.stepper(replace(Lion(), beta=beta))(to.convert(state, xp.array([0])), xp.array([0]), xp.array([-1]))
        assert values(x) == moved


@pytest.mark.parametrize(
    ("update", "reason"),
    [
        (lambda xp, k, x, g, s: x - k.lr * xp.mean(g), "xp.mean is not an elementwise operation"),
        (lambda xp, k, x, g, s: x - k.lr * g if k.lr > 0 else x, "branches on an array's value"),
        (lambda xp, k, x, g, s: x - k.lr * g * getattr(g, "ndim", 7), "reads an array's .ndim"),
        (lambda xp, k, x, g, s: x - float(k.lr) * g, "TypeError"),
    ],
)
def test_an_untraceable_rule_runs_and_says_why(fused, update, reason):
    rule = rule_with(update)
    assert rule.backend(fused.array([1])).startswith("reference: Mine cannot be traced")
    assert reason in rule.backend(fused.array([1]))
    assert values(fused.run(rule, [1, 1], [[2, 2]])[1]).tolist() == [0, 0]


def test_wrapping_an_untraceable_rule():
    rule, x = to.Tracked(Centred()), np.zeros(2)
    assert rule.step(rule.init(x), x, np.array([1.0, -1.0]))[1] == pytest.approx([-0.2, 0.2])


def test_slots_may_be_constants_or_one_value(xp):
    def update(xp, k, x, g, s):
        s.a = s.b = g + 1
        s.c, s.d = 2.0, k.lr
        return x

    state, x = xp.run(rule_with(update, slots=tuple("abcd")), [1, 1], [[0, 0], [3, 3]])
    assert [values(array).tolist() for array in (x, *map(state.get, "abcd"))] == [[v, v] for v in (1, 4, 4, 2, 0.5)]
    assert state["a"] is not state["b"] or xp.path == "jit"


def subtracts_in_place(xp, k, x, g, s):
    x -= k.lr * g
    return x


def misspells(xp, k, x, g, s):
    s.n = g
    return x


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (rule_with(subtracts_in_place), "Mine is not pure.*'params'"),
        (rule_with(misspells, slots=("m",)), r"sets s.n, but its slots are \('m',\)"),
        (rule_with(lambda *args: None), "must return the new parameters"),
        (rule_with(misspells, slots={"m": to.Slot("mean")}), "shape of the slot 'm' must be a function"),
        (rule_with(misspells, slots="mv"), "must be a tuple"),
        (rule_with(misspells, slots=("step",)), "cannot have a slot named 'step'"),
        (rule_with(misspells, sums=lambda *args: {}), "must set sums_over"),
        (type("Loose", (to.Rule,), {"lr": 1.0, "update": misspells})(), "frozen=True"),
    ],
)
def test_mistakes_are_named(xp, rule, message):
    with pytest.raises((AttributeError, TypeError, ValueError), match=message):
        xp.run(rule, [1], [[1]])


def test_a_rule_that_has_run_can_be_pickled():
    rule, x = Lion(), np.ones(2)
    rule.step(rule.init(x), x, x)
    assert pickle.loads(pickle.dumps(rule)) == rule


def test_code_that_is_not_traced_cannot_write_into_the_callers_arrays(fused):
    def update(xp, k, x, g, s):
        g -= xp.mean(g)
        s.m += g
        x -= k.lr * s.m
        return x

    def begin(self, xp, x, s):
        s.m = x
        s.m *= 2

    rule, x, g = rule_with(update, slots=("m",), begin=begin), fused.array([1, 1]), fused.array([0, 4])
    state = rule.init(x)
    new_state, y = rule.step(state, x, g)
    found = [values(array).tolist() for array in (x, g, state["m"], new_state["m"], y)]
    assert found == [[1, 1], [0, 4], [2, 2], [0, 4], [1, -1]]


def test_what_a_kernel_would_get_wrong_runs_the_reference():
    random = np.random.default_rng(0)
    noisy = rule_with(lambda xp, k, x, g, s: x + random.normal())
    assert "change from call to call" in noisy.backend(np.ones(1))
    assert "applies add to conditions" in rule_with(lambda xp, k, x, g, s: x - ((g > 0) + (x > 0))).backend(np.ones(1))


def test_a_sum_of_constants_counts_elements(xp):
    rule = rule_with(
        lambda xp, k, x, g, s: x + k.n,
        sums_over="all",
        sums=lambda self, xp, k, x, g, s: {"n": (1.0, 1.0), "g": (g, g)},
    )
    assert values(xp.run(rule, [0, 0, 0], [[1, 1, 1]])[1]).tolist() == [3, 3, 3]


def test_a_carried_number_for_each_tensor_is_refused():
    class Remembering(Normalised):
        carried = {"gg": 0.0}  # noqa: RUF012

    with pytest.raises(TypeError, match="carries a number for each tensor"):
        Remembering().step(Remembering().init(np.ones(2)), np.ones(2), np.ones(2))


def test_a_wrapped_rule_gets_its_array_hyperparameters():
    rule = rule_with(
        lambda xp, k, x, g, s: x,
        slots=("mask",),
        initial_arrays=lambda self, shapes, match: {"mask": match((1, 2), "mask")},
    )
    assert to.Tracked(rule).init(np.zeros(2))["rule.mask"].tolist() == [1, 2]


def test_a_whole_pass_and_a_plain_one_share_no_plan():
    x = np.zeros(3)
    for rule in [rule_with(None, passes=[to.Whole(lambda xp, k, x, g, s: x - g)]), to.SGD(1.0)] * 2:
        rule.step_inplace(rule.init(x), x, np.ones(3))
    assert x.tolist() == [-4, -4, -4]


@dataclass(frozen=True)
class Borrowing(to.Rule):
    """It holds a rule for that one's settings, and is no wrapper."""

    lr: float = 0.01
    rule: to.Rule = to.Adam(0.5)  # noqa: RUF009

    def update(self, xp, k, x, g, s):
        return x - k.lr * xp.sign(self.rule.gradient(x, g))


@pytest.mark.parametrize("wrap", [lambda rule: rule, to.Guarded], ids=["", "Guarded"])
def test_a_field_named_rule_makes_no_wrapper(wrap):
    param = torch.zeros(1, requires_grad=True)
    optimizer, param.grad = to.torch.Optimizer([param], wrap(Borrowing())), torch.ones(1)
    optimizer.step()
    assert (param.item(), optimizer.param_groups[0]["lr"]) == (pytest.approx(-0.01), 0.01)
    tuned = to.testing.race([Borrowing()], lambda rule, seed: abs(np.log(rule.lr / 0.1)), progress=False)
    (entry,) = tuned.entries.values()
    assert (entry.rule.lr, entry.rule.rule) == (pytest.approx(0.1), to.Adam(0.5))


class Undecorated(to.Rule):
    lr = 0.1

    def update(self, xp, k, x, g, s):
        return x - k.lr * g


@pytest.mark.parametrize(
    "use",
    [
        lambda rule: rule.init(np.ones(1)),
        lambda rule: to.Routed({0: rule}, max),
        lambda rule: to.torch.Optimizer([torch.ones(1, requires_grad=True)], rule),
        lambda rule: to.optax.transform(rule),
        lambda rule: to.testing.race([rule], pytest.fail),
        lambda rule: to.testing.assert_backends_agree(rule),
        lambda rule: to.minimize(pytest.fail, np.ones(1), n_samples=1, optimizer=rule),
    ],
)
def test_a_rule_that_is_no_dataclass_is_named(use):
    with pytest.raises(TypeError, match="Undecorated must be a @dataclass"):
        use(Undecorated())
