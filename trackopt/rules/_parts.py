"""Maths that several rules share."""

from collections.abc import Mapping
from math import log
from typing import Any

from trackopt._options import require, require_betas
from trackopt._rule import Rule
from trackopt._scalars import Scope
from trackopt.backends.adapter import Array, Namespace


def bias(xp: Namespace, beta: float, t: Array) -> Array:
    """`1 - beta**t`, in a form that keeps its digits in float32, which is all that JAX may have."""
    return -xp.expm1(t * log(beta)) if beta else xp.ones_like(t)


def rectification(xp: Namespace, beta: float, t: Array, threshold: float) -> tuple[Array, Array]:
    """Whether RAdam's `rho` is past the threshold, and its factor `r`, which is 0 until then."""
    top = 2 / (1 - beta) - 1
    if top <= threshold:
        return t < 0, xp.zeros_like(t)
    decay = -log(beta)
    z = decay * t
    # For small z the two large terms of rho cancel, so they are cancelled by hand.
    early = t + 2 * _remainder(decay) - 2 * t * _remainder(xp.minimum(z, 0.25))
    rho = xp.where(z < 0.25, early, top - 2 * t / xp.expm1(z))
    past = xp.maximum(rho, threshold)
    r = xp.sqrt((past - 4) / (top - 4) * (past - 2) / (top - 2) * top / past)
    return rho > threshold, xp.where(rho > threshold, r, 0.0)


def _remainder(z: Array) -> Array:
    """`1/expm1(z) - 1/z + 1/2` by its series, which is exact in float64 up to z = 0.25."""
    zz = z * z
    return z * (1 / 12 - zz * (1 / 720 - zz * (1 / 30240 - zz * (1 / 1209600 - zz / 47900160))))


class Decayed(Rule):
    """torch's `maximize`, and its two forms of weight decay."""

    weight_decay: float
    maximize: bool = False
    decoupled_weight_decay: bool = False

    def check(self) -> None:
        require("weight_decay", self.weight_decay)

    def gradient(self, x: Array, g: Array) -> Array:
        g = -g if self.maximize else g
        return g + self.weight_decay * x if self.weight_decay and not self.decoupled_weight_decay else g

    def decayed(self, k: Scope, x: Array) -> Array:
        return x - k.lr * self.weight_decay * x if self.weight_decay and self.decoupled_weight_decay else x


class Moments(Decayed):
    """Adam's two moving averages, `m` and `v`, and their bias corrections."""

    betas: tuple[float, ...]
    eps: float
    beta_counts: tuple[int, ...] = (2,)

    def check(self) -> None:
        super().check()
        object.__setattr__(self, "betas", require_betas(self.betas, self.beta_counts))
        require("eps", self.eps)

    def scalars(self, xp: Namespace, k: Scope) -> None:
        k.m_step = k.lr / bias(xp, self.betas[0], k.t)
        k.v_bias = bias(xp, self.betas[1], k.t)
        # The root is corrected, not v, whose corrected value overflows sooner.
        k.root_scale = k.v_bias**-0.5

    def average(self, g: Array, s: Scope) -> None:
        b1, b2 = self.betas[:2]
        s.m = b1 * s.m + (1 - b1) * g
        s.v = b2 * s.v + (1 - b2) * g * g

    def normalised(self, xp: Namespace, k: Scope, m: Array, v: Array) -> Array:
        return m / (xp.sqrt(v) * k.root_scale + self.eps)


class Wrapper(Rule):
    """Runs another rule inside its own kernel. That rule's slots and numbers get the prefix "rule."."""

    own_slots: tuple[str, ...] = ()
    own_carried: Mapping[str, float] = {}

    @property
    def inner(self) -> Rule:
        return self.rule  # type: ignore[attr-defined]

    @property
    def slots(self) -> tuple[str, ...]:
        return (*self.own_slots, *(f"rule.{slot}" for slot in self.inner.slots))

    @property
    def carried(self) -> Mapping[str, float]:
        return {**self.own_carried, **{f"rule.{name}": value for name, value in self.inner.carried.items()}}

    @property
    def _is_builtin(self) -> bool:
        return super()._is_builtin and self.inner._is_builtin

    def check(self) -> None:
        inner = self.inner
        if not isinstance(inner, Rule):
            raise TypeError(f"rule must be a rule such as trackopt.Adam(), not {inner!r}")
        if inner.sums_over or inner.second_gradient or inner.has_query_point or inner.staged:
            raise ValueError(
                f"{type(self).__name__} cannot wrap {type(inner).__name__}: it takes an elementwise rule "
                "of one gradient, without sums or a query point"
            )

    def learning_rate(self, count: Any, size: int) -> Any:
        return self.inner.learning_rate(count, size)

    def initial_arrays(self, shapes: list[tuple[int, ...]], match: Any) -> Mapping[str, Any]:
        return {f"rule.{slot}": arrays for slot, arrays in self.inner.initial_arrays(shapes, match).items()}

    def begin(self, xp: Namespace, x: Array, s: Scope) -> None:
        self.inner.begin(xp, x, _inner_scope(s))

    def scalars(self, xp: Namespace, k: Scope) -> None:
        inner = _inner_scope(k)
        inner.t, inner.lr = k.t, k.lr
        self.inner.scalars(xp, inner)

    def inner_update(self, xp: Namespace, k: Scope, x: Array, g: Array, s: Scope) -> Array:
        return self.inner.update(xp, k.rule, x, g, _inner_scope(s))


def _inner_scope(scope: Scope) -> Scope:
    if not hasattr(scope, "rule"):
        scope.rule = Scope()
    return scope.rule
