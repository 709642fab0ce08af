"""A kernel computes what its rule does, or there is no kernel; and a trace is made once."""

import gc
import math
import weakref
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from random import Random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import trackopt as to
from tests.protocol.test_user_rules import rule_with
from tests.support.backend import values
from trackopt._engine import reference, sharing
from trackopt.backends.ir.trace import LIBM

X = np.array([1.5, -0.25, 0.0, 2.0, -3.0, 0.5, 1.0, -1.0] * 3)
G = np.array([0.75, 1.0, -2.0, 0.0, -0.5, 0.25, -1.0, 3.0] * 3)

# Random rules, as source text. Exact operations may feed comparisons; those of the C library, whose last bit
# differs from NumPy's, only end an expression.
_FLOATS = ("x", "g", "s.m", "k.lr", "k.t", "k.half")
_NUMBERS = ("self.a", "(1 - self.a)", "self.a * self.b", "0.5", "2", "-1.25", "0.0")
_EXACT = (
    *("({f} + {n})", "({n} - {f})", "({f} * {f})", "({f} - {f})", "({f} / {f})", "({n} / {f})", "(-{f})", "abs({f})"),
    *("({f} ** 2)", "xp.sqrt({f})", "xp.square({f})", "xp.reciprocal({f})", "xp.sign({f})", "xp.floor({f})"),
    *("xp.ceil({f})", "xp.where({c}, {f}, {n})", "xp.where({c}, 0.5, {n})", "xp.zeros_like({f})", "xp.ones_like({f})"),
    *("xp.full_like({f}, {n})", "xp.astype({c}, x.dtype)", "({c} * {f})", "({f} + {c})", "({c} * {c} + {c}) * {f}"),
    *("((2 * {c} - 1) * {f})", "(xp.where({c}, {c}, {c}) + {c}) * {f}", "({f} if self.a > 0.5 else {f})"),
)
# Libraries differ in the sign of a zero that these give, which a division would show.
_LAST = (
    *("xp.maximum({f}, {f})", "xp.minimum({f}, {n})", "xp.clip({f}, -1.0, 0.5)", "xp.hypot({f}, {f})"),
    *("abs({f}) ** 1.5", "abs({f}) ** self.b", "xp.atan2({f}, 1 + abs({f}))", "xp.copysign({f}, g)"),
    *(f"xp.{name}({{f}})" for name in LIBM if name not in ("floor", "ceil")),
    "{f}",
)
_CONDITIONS = (
    *("({f} < {f})", "({f} <= {n})", "({f} > {n})", "({f} >= {f})", "({f} == {f})", "({f} != {n})", "({c} & {c})"),
    *("({c} | {c})", "({c} ^ {c})", "(~{c})", "xp.isnan({f})", "xp.isinf({f})", "xp.isfinite({f})"),
)


def expression(random, templates, depth):
    class Parts(dict):
        def __missing__(self, kind):
            if kind == "n":
                return random.choice(_NUMBERS)
            if depth == 0 or random.random() < 0.2:
                return random.choice(_FLOATS if kind == "f" else ("(g > 0)", "(x < 1)", "k.late"))
            return expression(random, _EXACT if kind == "f" else _CONDITIONS, depth - 1)

    return random.choice(templates).format_map(Parts())


def random_rule(random):
    slot, result = expression(random, _EXACT, 2), expression(random, _LAST, 2)

    @dataclass(frozen=True)
    class Drawn(to.Rule):
        lr: float = 0.5
        a: float = 0.25
        b: float = 1.5

        slots = ("m", "out")

        def scalars(self, xp, k):
            k.half, k.late = k.t / 2, k.t > 1

        def update(self, xp, k, x, g, s):
            s.m, s.out = eval(slot), eval(result)
            return x - k.lr * g

    return Drawn(), f"m = {slot}; out = {result}"


@settings(max_examples=150)
@given(st.randoms(use_true_random=False), st.sampled_from([np, torch]))
def test_random_rules_agree_with_their_kernels(random, library):
    rule, text = random_rule(random)
    x, g = library.asarray(X), library.asarray(G)
    state = rule.init(x)
    for a, b in ((0.25, 1.5), (0.125, 2.0), (0.75, 0.5)):
        rule = replace(rule, a=a, b=b)
        try:
            expected, _ = rule.step_reference(state, x, g)
        except (RuntimeError, TypeError):  # this library does not have the operation for these types
            return
        state, x = rule.step(state, x, g)
        for name in rule.slots:
            np.testing.assert_allclose(values(state[name]), values(expected[name]), rtol=1e-13, err_msg=text)


def test_most_random_rules_are_fused():
    paths = [random_rule(Random(seed))[0].backend(X) for seed in range(100)]
    assert paths.count("llvm") > 50
    assert all(path == "llvm" or "conditions" in path for path in paths)


def swallows(xp, k, x, g, s):
    try:
        return x - xp.mean(g)
    except Exception:
        return x


def changes_an_alias(xp, k, x, g, s):
    up = both = g > 0
    both &= x > 0
    return x - up


@pytest.mark.parametrize(
    "update",
    [
        lambda xp, k, x, g, s: x - (1e-4 if x.dtype == np.float32 else 1e-12),
        lambda xp, k, x, g, s: x - (1e-4 if x.dtype is np.dtype("float32") else 1e-12),
        lambda xp, k, x, g, s: x - ("32" in str(g.dtype)),
        lambda xp, k, x, g, s: x - {np.dtype("float32"): 1}.get(x.dtype, 2),
        lambda xp, k, x, g, s: x - (x.device == "cpu"),
        lambda xp, k, x, g, s: x - isinstance(x, np.ndarray),
        lambda xp, k, x, g, s: x - ((g > 0) * (x > 0) + (g > 0.5)),
        lambda xp, k, x, g, s: x - (xp.maximum(g > 0, x > 0) + (g > 0.5)),
        lambda xp, k, x, g, s: x - xp.full_like(g > 0, 0.5),
        lambda xp, k, x, g, s: x - xp.full_like(2 * (g > 0), 1.5),
        lambda xp, k, x, g, s: x - xp.astype(g, (g > 0).dtype),
        swallows,
        changes_an_alias,
    ],
)
def test_a_trace_never_differs_from_its_rule(update):
    rule, x, g = rule_with(update), X.astype(np.float32), G.astype(np.float32)
    np.testing.assert_array_equal(rule.step(rule.init(x), x, g)[1], update(np, None, x, g, None))


def test_two_numbers_in_where_have_the_arithmetic_dtype(xp):
    rule = rule_with(lambda xp, k, x, g, s: x + xp.where(g > 0, 0.1, 0.2))
    assert values(xp.run(rule, [0, 0], [[1, -1]])[1]).tolist() == [0.1, 0.2]


def test_numbers_may_change_their_kind_and_come_late(fused):
    def scalars(self, xp, k):
        k.size = k.t > 1 and 0.25
        if k.t > 2:
            k.extra = 10.0

    rule = rule_with(lambda xp, k, x, g, s: x - k.size * g - getattr(k, "extra", 0.0), scalars=scalars)
    assert values(fused.run(rule, [0], [[1]] * 3)[1]) == -10.5


@dataclass(frozen=True)
class Configured(to.Rule):
    lr: float = 1.0
    config: object = field(default_factory=dict)

    def update(self, xp, k, x, g, s):
        return x - self.config[0] * g


@pytest.mark.parametrize("make", [lambda: {0: 1.0}, lambda: np.ones(1)])
def test_a_field_that_changes_is_seen(make):
    rule, x = Configured(config=make()), np.zeros(1)
    state, _ = rule.step_inplace(rule.init(x), x, np.ones(1))
    rule.config[0] = 10.0
    rule.step_inplace(state, x, np.ones(1))
    Configured(config=make()).step_inplace(state, x, np.ones(1))
    assert (x, rule.backend(x)) == (-12, "llvm")


class Mode(Enum):
    PLAIN, SIGN = range(2)


def by_pattern(field, g):
    match field:
        case {"scale": scale}:
            return scale * g
    return g


@pytest.mark.parametrize(
    ("move", "first", "second"),
    [
        (lambda field, g: g / abs(g) if field is Mode.SIGN else g, Mode.PLAIN, Mode.SIGN),
        (lambda field, g: field(g) if callable(field) else g, lambda g: g, lambda g: -g),
        (lambda field, g: 2 * g if field is math.inf else field * g, 1.0, math.inf),
        (lambda field, g: field * g if type(field) is float and field > 0 else g, 0.0, 2.0),
        (lambda field, g: 2 * g if str(field) == "1.0" else g, 0.5, 1.0),
        (by_pattern, {}, {"scale": 3.0}),
    ],
)
def test_no_rule_runs_the_kernel_of_another(move, first, second):
    @dataclass(frozen=True)
    class Choosy(to.Rule):
        field: object
        lr: float = 1.0

        def update(self, xp, k, x, g, s):
            return x - move(self.field, g)

    x, g = np.zeros(1), np.full(1, 5.0)
    state, _ = Choosy(first).step(Choosy(first).init(x), x, g)
    assert Choosy(second).step(state, x, g)[1] == -move(second, g) != -move(first, g)


def test_a_new_run_sees_a_changed_global():
    scale, x = [1.0], np.zeros(1)
    rule = rule_with(lambda xp, k, x, g, s: x - scale[0])
    rule.step(rule.init(x), x, x)
    scale[0], rule = 2.0, replace(rule)
    assert rule.step(rule.init(x), x, x)[1] == -2


@dataclass(frozen=True, slots=True)
class Branching(to.Rule):
    lr: float = 1.0
    a: float = 0.5

    def update(self, xp, k, x, g, s):
        return x - (math.log(self.a) if self.a > 1 else self.a * self.lr if self.a else 7.0) * g


def test_hyperparameters_are_never_stale():
    x, one = np.zeros(1), np.ones(1)
    state = Branching().init(x)
    for lr, a in ((1.0, 0.5), (3.0, 0.25), (1.0, 0.0), (1.0, 2.0), (1.0, 3.0), (2.0, 0.75)):
        assert Branching(lr, a).step(state, x, one)[1] == Branching(lr, a).update(np, None, x, one, None)


@pytest.mark.parametrize("wrap", [lambda rule: rule, lambda rule: to.Averaged(to.Guarded(to.Tracked(rule), 1.0))])
def test_new_numbers_cost_no_trace(monkeypatch, wrap):
    x, rule = np.ones(3), wrap(to.AdamW())
    state, _ = rule.step_inplace(rule.init(x), x, np.ones(3))
    monkeypatch.setattr(sharing, "attempt", None)
    monkeypatch.setattr(reference, "ArrayLeaf", None)
    for t in range(1, 4):
        wrap(to.AdamW(0.1 / t, (0.5 / t, 0.9), weight_decay=0.2 / t)).step_inplace(state, x, np.ones(3))
    assert state["step"] == 4


@pytest.mark.parametrize("wrap", [lambda rule: rule, lambda rule: to.Guarded(to.Routed({0: rule}, lambda *_: 0))])
def test_no_cache_keeps_a_model_alive(wrap):
    class Model:
        def schedule(self, count):
            return 0.1

    gc.disable()
    try:
        model, x = Model(), np.ones(3)
        rule = wrap(to.AdaTrack(model.schedule))
        state, _ = rule.step_inplace(rule.init(x), x, np.ones(3))
        rule.step_reference(state, x, x)
        gone = list(map(weakref.ref, (model, x, *state.values())))
        del model, x, rule, state, _
        assert not any(reference() is not None for reference in gone)
    finally:
        gc.enable()


@dataclass(frozen=True)
class Roundabout(to.Rule):
    """Reaches its fields in ways that agree with a wrong trace at first."""

    size: Enum
    a: float = 1.0
    options: dict = field(default_factory=lambda: {"boost": 1.0})
    lr: float = 1.0

    @cached_property
    def half(self):
        return self.a / 2

    def inverse(self):
        try:
            return 1 / (self.a - 2)
        except ZeroDivisionError:
            return 7.0

    def scalars(self, xp, k):
        k.size = self.size.value[0](self)

    def update(self, xp, k, x, g, s):
        return x - (k.size + 10 * self.size.value[0](self)) * g


class Size(Enum):
    CACHED = (lambda rule: rule.half,)
    BEHIND_ISINSTANCE = (lambda rule: rule.options["boost"] if isinstance(rule.a, float) else 1.0,)
    BEHIND_TYPE = (lambda rule: (rule.a if type(rule.a) is float else 1.0) * rule.a,)
    FROM_VARS = (lambda rule: vars(rule).get("a", 1.0),)
    DICT_FROM_VARS = (lambda rule: vars(rule).get("options", {"boost": 1.0})["boost"],)
    CAUGHT = (lambda rule: rule.inverse(),)


@pytest.mark.parametrize("size", Size)
def test_no_way_of_reading_a_field_leaves_it_stale(size):
    x, g = np.zeros(1), np.ones(1)
    state = Roundabout(size).init(x)
    for a in (1.0, 2.0, 3.0):
        rule = Roundabout(size, a)
        for rule.options["boost"] in (1.0, 2.0, 3.0):
            assert rule.step(state, x, g)[1] == -11 * size.value[0](rule)
        assert rule.backend(x) == "llvm"


def test_a_second_run_of_one_rule_sees_a_changed_global():
    scale, x = [1.0], np.zeros(1)
    rule = rule_with(lambda xp, k, x, g, s: x - k.c - scale[0], scalars=lambda self, xp, k: setattr(k, "c", scale[0]))
    for scale[0] in (1.0, 2.0):
        state = rule.init(x)
        assert [rule.step(state, x, x)[1] for _ in range(3)] == [-2 * scale[0]] * 3
