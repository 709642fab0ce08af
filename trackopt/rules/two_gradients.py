"""Variance reduction from two gradients of one batch: `g` at the parameters and `h` at an anchor."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, Literal

from trackopt._protocol.rule import AT_ANCHOR, LearningRate, Rule
from trackopt._protocol.wrapper import Wrapper
from trackopt._recipe.checks import require
from trackopt._recipe.passes import Factors, Gradient, Numbers, Pass, Scope, Sums, Update
from trackopt._recipe.recipe import Recipe, SecondGradient
from trackopt.backends.arrays import Array, Namespace
from trackopt.rules._parts import MOMENTS, Moments
from trackopt.rules.baselines import SGD

Pair = tuple[Array, Array]


@dataclass(frozen=True)
class Estimator(Wrapper, ABC):
    """Estimates the full gradient, and gives the estimate to `rule`, or to SGD with `lr`."""

    lr: LearningRate | None = None
    rule: Rule | None = None

    keeps_descent = True
    h_from: ClassVar[SecondGradient]

    @property
    def _inner(self) -> Rule:
        return _DESCENT if self.rule is None else self.rule

    def check(self) -> None:
        if (self.lr is None) == (self.rule is None):
            raise ValueError(f"{type(self).__name__} needs either lr or a rule, which has an lr of its own")

    @property
    def before(self) -> Sequence[Pass]:
        return [Numbers(self.scalars), Gradient(self.estimate)]

    def _adjusted(self, recipe: Recipe, inner: Recipe) -> Recipe:
        if inner.second_gradient or inner.restart:
            raise ValueError(f"{type(self).__name__} cannot wrap {inner.name}: it hands on one gradient")
        recipe = recipe._replace(
            learning_rate=inner.learning_rate if self.rule else self.learning_rate,
            second_gradient=self.h_from,
            accumulates_rounding=self.h_from == "previous",
        )
        if self.h_from == "table":
            return recipe._replace(shared=("n_batches", *inner.shared), n_batches="n_batches")
        return recipe._replace(at_anchor=AT_ANCHOR, anchor="anchor")

    def begin(self, xp: Namespace, x: Array, s: Scope) -> None:
        s.anchor = x

    @abstractmethod
    def estimate(self, xp: Namespace, k: Scope, x: Array, pair: Pair, s: Scope) -> Array: ...


_DESCENT = SGD()


def _recursion(x: Array, g: Array, h: Array, s: Scope, fresh: Array = None) -> Array:
    """`v = g + (1 - fresh)*(v - h)`, anchored at the previous `x`. SARAH has no fresh share."""
    s.v = s.v + (g - h) if fresh is None else g + (1 - fresh) * (s.v - h)
    s.anchor = x
    return s.v


@dataclass(frozen=True)
class SARAH(Estimator):
    """SARAH (Nguyen et al., 2017).

        v += g - h        (h at the previous x; a refresh sets v to the full gradient)

    With `lr = 1/(2*L)`, and a batch size and refresh period of `sqrt(n)`, it is SpiderBoost.

    Args:
        lr: The step size of the plain step `x -= lr*v`. Give either this or `rule`.
        rule: A rule that takes the step instead, with `v` as its gradient.
    """

    own_slots = ("v", "anchor")
    h_from = "previous"

    def restart(self, xp: Namespace, x: Array, g: Array, s: Scope) -> None:
        s.v, s.anchor = g, x

    def estimate(self, xp: Namespace, k: Scope, x: Array, pair: Pair, s: Scope) -> Array:
        return _recursion(x, *pair, s)


@dataclass(frozen=True)
class SPIDER(Rule):
    """SPIDER (Fang et al., 2018): SARAH's estimate with a clipped step, which is the paper's option II.

        v += g - h;  x -= lr*v*min(1, radius/|v|)

    Args:
        lr: The step size. The paper uses `1/(2*L*n0)`.
        radius: The largest norm of `v` that is not clipped. The paper uses `2*eps`.
    """

    lr: LearningRate
    radius: float

    slots = ("v", "anchor")
    second_gradient = "previous"
    accumulates_rounding = True
    restart = SARAH.restart

    @property
    def passes(self) -> tuple[Pass, ...]:
        return Gradient(self.estimate), Sums(self.sums, "all"), Numbers(self.settle), Update(self.update)

    def check(self) -> None:
        require("radius", self.radius, bounds="()")

    def estimate(self, xp: Namespace, k: Scope, x: Array, pair: Pair, s: Scope) -> Array:
        return _recursion(x, *pair, s)

    def sums(self, xp: Namespace, k: Scope, x: Array, v: Array, s: Scope) -> Factors:
        return {"vv": (v, v)}

    def settle(self, xp: Namespace, k: Scope) -> None:
        k.step = k.lr * self.radius / xp.maximum(xp.sqrt(k.vv), self.radius)

    def update(self, xp: Namespace, k: Scope, x: Array, v: Array, s: Scope) -> Array:
        return x - k.step * v


@dataclass(frozen=True)
class ROOTSGD(Estimator):
    """ROOT-SGD (Li et al., 2020).

        v = g + (1 - 1/t)*(v - h)        (h at the previous x)

    Args:
        lr: The step size of the plain step `x -= lr*v`. Give either this or `rule`.
        rule: A rule that takes the step instead, with `v` as its gradient.
    """

    own_slots = ("v", "anchor")
    h_from = "previous"

    def scalars(self, xp: Namespace, k: Scope) -> None:
        k.fresh = 1 / k.t

    def estimate(self, xp: Namespace, k: Scope, x: Array, pair: Pair, s: Scope) -> Array:
        return _recursion(x, *pair, s, k.fresh)


@dataclass(frozen=True)
class STORM(Rule):
    """STORM (Cutkosky and Orabona, 2019).

        v = g + (1-a)*(v - h)        (h at the previous x; v = g on the first step)
        step = lr*k/(w + sum of all |g|^2 so far)^(1/3);  x -= step*v
        a = min(1, c*step^2)

    Args:
        k: The scale of the step size.
        w: An offset in the divisor, which limits the first step sizes.
        c: The scale of `a`, the share of `v` that is fresh.
        lr: A factor on the step size, for schedules.
    """

    k: float = 0.1
    w: float = 0.1
    c: float = 100.0
    lr: LearningRate = 1.0

    slots = ("v", "anchor")
    carried = {"squares": 0.0, "a": 1.0}  # noqa: RUF012
    second_gradient = "previous"
    accumulates_rounding = True

    @property
    def passes(self) -> tuple[Pass, ...]:
        return Sums(self.sums, "all"), Numbers(self.settle), Gradient(self.estimate), Update(self.update)

    def check(self) -> None:
        require("k", self.k)
        require("w", self.w, bounds="()")
        require("c", self.c)

    def begin(self, xp: Namespace, x: Array, s: Scope) -> None:
        s.anchor = x

    def sums(self, xp: Namespace, k: Scope, x: Array, g: Pair, s: Scope) -> Factors:
        return {"gg": (g[0], g[0])}

    def settle(self, xp: Namespace, k: Scope) -> None:
        k.squares = k.squares + k.gg
        k.step = k.lr * self.k / (self.w + k.squares) ** (1 / 3)
        k.fresh, k.a = k.a, xp.minimum(self.c * k.step**2, 1.0)

    def estimate(self, xp: Namespace, k: Scope, x: Array, pair: Pair, s: Scope) -> Array:
        return _recursion(x, *pair, s, k.fresh)

    def update(self, xp: Namespace, k: Scope, x: Array, v: Array, s: Scope) -> Array:
        return x - k.step * v


@dataclass(frozen=True)
class SVRG(Estimator):
    """SVRG (Johnson and Zhang, 2013).

        v = g - h + full        (h and full at the x of the last refresh)

    Args:
        lr: The step size of the plain step `x -= lr*v`. Give either this or `rule`.
        rule: A rule that takes the step instead, with `v` as its gradient.
    """

    own_slots = ("full", "anchor")
    h_from = "snapshot"

    def restart(self, xp: Namespace, x: Array, g: Array, s: Scope) -> None:
        s.full, s.anchor = g, x

    def estimate(self, xp: Namespace, k: Scope, x: Array, pair: Pair, s: Scope) -> Array:
        g, h = pair
        return g - h + s.full


@dataclass(frozen=True)
class TableEstimator(Estimator):
    """Keeps the mean of the caller's table, which holds each batch's last gradient and starts at 0."""

    own_slots = ("mean",)
    own_carried = {"n_batches": 1.0}  # noqa: RUF012
    h_from = "table"
    begin = Rule.begin  # it has no anchor


@dataclass(frozen=True)
class SAGA(TableEstimator):
    """SAGA (Defazio, Bach and Lacoste-Julien, 2014).

        v = g - h + mean;  mean += (g - h)/n        (h is this batch's last gradient, or 0)

    The data must be split into `n` batches that stay the same for the whole run, and each batch's gradient must be
    weighted by its size. `trackopt.minimize` does that for you.

    Args:
        lr: The step size of the plain step `x -= lr*v`. Give either this or `rule`.
        rule: A rule that takes the step instead, with `v` as its gradient.
    """

    def estimate(self, xp: Namespace, k: Scope, x: Array, pair: Pair, s: Scope) -> Array:
        g, h = pair
        v = g - h + s.mean
        s.mean = s.mean + (g - h) / k.n_batches
        return v


@dataclass(frozen=True)
class SAG(TableEstimator):
    """SAG (Le Roux, Schmidt and Bach, 2012).

        v = mean += (g - h)/n        (h is this batch's last gradient, or 0)

    The data must be split into `n` batches that stay the same for the whole run. They must be drawn with replacement,
    and each batch's gradient must be weighted by its size. `trackopt.minimize` does that for you.

    Args:
        lr: The step size of the plain step `x -= lr*v`. Give either this or `rule`.
        rule: A rule that takes the step instead, with `v` as its gradient.
    """

    def estimate(self, xp: Namespace, k: Scope, x: Array, pair: Pair, s: Scope) -> Array:
        g, h = pair
        s.mean = s.mean + (g - h) / k.n_batches
        return s.mean


@dataclass(frozen=True)
class MARS(Moments):
    """MARS (Yuan et al., 2024): AdamW on a corrected gradient.

        c = g + gamma*b1/(1-b1)*(g - h);  c /= max(1, |c|)        (the norm of each tensor)

    Args:
        lr: The step size.
        betas: The decay rates `(b1, b2)` of Adam's moving averages.
        eps: A small number that keeps the divisor above 0.
        weight_decay: Subtracts `lr*weight_decay*x` from the parameters.
        gamma: The strength of the correction.
        exact: Whether `h` is a second gradient of this batch, taken at the previous `x`. Otherwise `h` is the previous
            step's gradient, or 0 on the first step, and a step needs only one gradient.
    """

    lr: LearningRate = 3e-3
    betas: tuple[float, ...] = (0.95, 0.99)
    eps: float = 1e-8
    weight_decay: float = 0.0
    gamma: float = 0.025
    _: KW_ONLY
    exact: bool = False

    decoupled_weight_decay = True

    @property
    def passes(self) -> tuple[Pass, ...]:
        return Gradient(self.corrected), Sums(self.sums, "tensor"), Numbers(self.settle), Update(self.update)

    @property
    def slots(self) -> dict[str, str]:
        previous = "anchor" if self.exact else "g_prev"
        return {**MOMENTS, previous: "exact"}

    @property
    def second_gradient(self) -> Literal["previous"] | None:
        return "previous" if self.exact else None

    def check(self) -> None:
        super().check()
        require("gamma", self.gamma)

    def begin(self, xp: Namespace, x: Array, s: Scope) -> None:
        if self.exact:
            s.anchor = x

    def corrected(self, xp: Namespace, k: Scope, x: Array, g: Array, s: Scope) -> Array:
        if self.exact:
            g, h = g
            s.anchor = x
        else:
            h, s.g_prev = s.g_prev, g
        b1 = self.betas[0]
        return g + self.gamma * b1 / (1 - b1) * (g - h)

    def sums(self, xp: Namespace, k: Scope, x: Array, c: Array, s: Scope) -> Factors:
        return {"cc": (c, c)}

    def settle(self, xp: Namespace, k: Scope) -> None:
        self.scalars(xp, k)
        k.clip = 1 / xp.maximum(xp.sqrt(k.cc), 1.0)

    def update(self, xp: Namespace, k: Scope, x: Array, c: Array, s: Scope) -> Array:
        self.average(k.clip * c, s)
        return self.decayed(k, x) - k.m_step * self.normalised(xp, k, s.m, s.v)
