"""Compiled numbers are those of the pass as it is written."""

from dataclasses import dataclass

import numpy as np
import pytest

import trackopt as to
from tests.protocol.test_user_rules import rule_with
from trackopt._engine import numbers
from trackopt.backends.ir.trace import LIBM

EXPRESSIONS = [
    *[f"xp.{name}(a)" for name in (*LIBM, "sqrt", "abs", "sign", "square", "reciprocal", "isnan", "isfinite", "isinf")],
    *[f"xp.{name}(a, b)" for name in ("maximum", "minimum", "atan2", "hypot", "copysign", "pow")],
    *[f"a {operator} b" for operator in ("+", "-", "*", "/", "%", "<", "<=", "==", "!=")],
    *[
        "a**0.5",
        "a**-0.5",
        "3 % a",
        "1 / (a % 2)",
        "1 / xp.ceil(a)",
        "~(a > 0) ^ (b > 0)",
        "(a > 0) & (b > 0) | (a < b)",
    ],
]
VALUES = [0.0, -0.0, 1.0, -0.5, 4.0, -3.0, 1e308, np.inf, -np.inf, np.nan]


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_at_the_edges_too(expression):
    def scalars(self, xp, k):
        k.result = eval(expression, {"xp": xp, "a": k.a, "b": k.b})

    rule = rule_with(lambda xp, k, x, g, s: x, scalars=scalars, carried={"a": 0.0, "b": 0.0, "result": 0.0})
    x = np.zeros(1)
    state = rule.init(x)
    for a in VALUES:
        for b in VALUES:
            state |= {"scalar/a": np.array(a), "scalar/b": np.array(b)}
            found, expected = (step(state, x, x)[0]["scalar/result"] for step in (rule.step, rule.step_reference))
            np.testing.assert_allclose(found, expected, rtol=1e-15, err_msg=f"a={a}, b={b}", strict=True)


def test_an_augmented_assignment_changes_one_name(monkeypatch):
    def scalars(self, xp, k):
        k.before = k.total
        k.total += k.t

    rule, x = rule_with(lambda xp, k, x, g, s: x + k.before, scalars=scalars, carried={"total": 0}), np.zeros(1)
    state = rule.init(x)
    monkeypatch.setattr(numbers, "derived_on_host", None)
    for _ in range(4):
        state, x = rule.step(state, x, x)
    assert (x, state["scalar/total"]) == (0 + 1 + 3 + 6, 10)


@dataclass(frozen=True)
class Tabulated(to.Rule):
    factors: list | dict
    lr: float = 1.0

    def scalars(self, xp, k):
        k.size = k.lr * self.factors["now"]

    def update(self, xp, k, x, g, s):
        return x - k.size * g


def test_numbers_that_read_a_field_which_changes_follow_it():
    rule, x = Tabulated({"now": 0.0}), np.zeros(1)
    state = rule.init(x)
    for rule.factors["now"] in (1.0, 10.0, 100.0, 1000.0):
        rule.step_inplace(state, x, np.ones(1))
    assert (x, rule.backend(x)) == (-1111, "llvm")


def test_random_numbers_are_drawn_on_every_step():
    def scalars(self, xp, k):
        k.noise = random.normal()

    random, x, moves = np.random.default_rng(0), np.zeros(1), set()
    rule = rule_with(lambda xp, k, x, g, s: x + k.noise, scalars=scalars)
    state = rule.init(x)
    for _ in range(5):
        moves.add(rule.step(state, x, x)[1].item())
    assert (len(moves), rule.backend(x)) == (5, "llvm")


def test_kernels_have_pythons_remainder(fused):
    rule = rule_with(lambda xp, k, x, g, s: x % g)
    x, g = [5.5, -5.5, 5.5, -5.5, 4], [2, 2, -2, -2, -2]
    assert not rule.backend(fused.array(x)).startswith("reference")
    assert to.backends.arrays.to_float64(fused.run(rule, x, [g])[1]).tolist() == [1.5, 0.5, -0.5, -1.5, 0]
