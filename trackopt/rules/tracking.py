"""Adaptive gradient tracking (Jiang et al., "Adaptive Gradient Tracking in Stochastic Optimization")."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal, get_args

from trackopt._protocol.rule import LearningRate, Rule
from trackopt._protocol.wrapper import Wrapper
from trackopt._recipe.checks import require, require_one_of
from trackopt._recipe.passes import Numbers, Pass, Scope, Update
from trackopt._recipe.recipe import Recipe, Slot
from trackopt.backends.arrays import Array, Namespace
from trackopt.rules._parts import MOMENTS, Moments, bias, rectification

Start = Literal["zero", "first"]


def _track(xp: Namespace, k: Scope, g: Array, e: Array, beta: float, start: Start) -> tuple[Array, Array]:
    """The paper's `y` and the next `e`.

    `y`, the moving average of `g - g_prev`, is the change in `e`, the moving average of `g`. So neither `y`
    nor `g_prev` has to be stored.
    """
    e = xp.where(k.first, g, e) if start == "first" else e
    return (1 - beta) * (g - e), beta * e + (1 - beta) * g


@dataclass(frozen=True)
class AdaTrack(Moments):
    """Adam plus a moving average of the change in the gradient (Jiang et al., Algorithm 1).

        y = b3*y + (1-b3)*(g - g_prev);  yh = y/(1 - b3^t)
        x -= lr*(mh/(sqrt(vh + eps_root) + eps) + yh)        (mh and vh are Adam's)

    Unlike Adam's term, `yh` grows with the scale of the loss. So with a loss that is summed over the batch, AdaTrack
    can diverge where Adam trains. `NAT` does not have this problem.

    Args:
        lr: The step size.
        betas: The decay rates of the moving averages. With `(b1, b2)`, `b3` equals `b1`, and the rule stores only
            Adam's two arrays. With `(b1, b2, b3)` it stores a third.
        eps: A small number that is added outside the square root.
        eps_root: A small number that is added inside the square root.
        start: What `g_prev` is on the first step. With "zero" it is 0. With "first" it is the first gradient, and the
            rule stores a third array.
        weight_decay: Adds `weight_decay*x` to the gradient.
        decoupled_weight_decay: Whether to subtract `lr*weight_decay*x` from the parameters instead, as AdamW does.
        maximize: Whether to maximize the objective instead of minimizing it.
    """

    lr: LearningRate = 1e-3
    betas: tuple[float, ...] = (0.9, 0.999)
    eps: float = 1e-8
    eps_root: float = 0.0
    start: Start = "zero"
    weight_decay: float = 0.0
    decoupled_weight_decay: bool = False
    _: KW_ONLY
    maximize: bool = False

    beta_counts = (2, 3)

    @property
    def slots(self) -> Mapping[str, Slot | str]:
        if len(self.betas) == 2 and self.start == "zero":
            return MOMENTS
        return {**MOMENTS, "e": Slot(stand_in="m", holds="mean")}  # Adam's m is the best guess at e

    @property
    def steps_rows(self) -> bool:
        return self.start == "zero"

    @property
    def b3(self) -> float:
        return self.betas[2] if len(self.betas) == 3 else self.betas[0]

    def check(self) -> None:
        super().check()
        require("eps_root", self.eps_root)
        require_one_of("start", self.start, get_args(Start))

    def scalars(self, xp: Namespace, k: Scope) -> None:
        super().scalars(xp, k)
        if self.start == "first":
            k.first = k.t == 1
        k.y_step = k.lr / bias(xp, self.b3, k.t) if len(self.betas) == 3 else k.m_step

    def update(self, xp: Namespace, k: Scope, x: Array, g: Array, s: Scope) -> Array:
        g = self.gradient(x, g)
        if "e" in self.slots:
            y, s.e = _track(xp, k, g, s.e, self.b3, self.start)
        else:
            y, _ = _track(xp, k, g, s.m, self.b3, self.start)  # here e is m
        self.average(g, s)
        v = s.v + self.eps_root * k.v_bias if self.is_on("eps_root") else s.v
        return self.decayed(k, x) - self.move(xp, k, s.m, v, y)

    def move(self, xp: Namespace, k: Scope, m: Array, v: Array, y: Array) -> Array:
        return k.m_step * self.normalised(xp, k, m, v) + k.y_step * y


@dataclass(frozen=True)
class RAT(AdaTrack):
    """Rectified AdaTrack (Jiang et al., Algorithm 2).

        x -= lr*(r*u + yh)  if rho > 4,  else  x -= lr*(mh + yh)

    `u` is AdaTrack's adaptive term, and `rho` and `r` are RAdam's.

    Args:
        lr: The step size.
        betas: The decay rates of the moving averages. With `(b1, b2)`, `b3` equals `b1`, and the rule stores only
            Adam's two arrays. With `(b1, b2, b3)` it stores a third.
        eps: A small number that is added outside the square root.
        eps_root: A small number that is added inside the square root.
        start: What `g_prev` is on the first step. With "zero" it is 0. With "first" it is the first gradient, and the
            rule stores a third array.
        weight_decay: Adds `weight_decay*x` to the gradient.
        decoupled_weight_decay: Whether to subtract `lr*weight_decay*x` from the parameters instead, as AdamW does.
        maximize: Whether to maximize the objective instead of minimizing it.
    """

    def scalars(self, xp: Namespace, k: Scope) -> None:
        super().scalars(xp, k)
        k.adaptive, k.r = rectification(xp, self.betas[1], k.t, threshold=4)

    def move(self, xp: Namespace, k: Scope, m: Array, v: Array, y: Array) -> Array:
        return k.m_step * xp.where(k.adaptive, k.r * self.normalised(xp, k, m, v), m) + k.y_step * y


@dataclass(frozen=True)
class NAT(AdaTrack):
    """Normalised AdaTrack, this project's variant: the scale of the loss does not change its run.

        x -= lr*(mh + yh)/(sqrt(vh + eps_root) + eps)        (mh, vh and yh are AdaTrack's)

    With `b3 = b1` it is close to Nesterov's Adam, and with its own `b3` to the first two terms of Adan.

    Args:
        lr: The step size.
        betas: The decay rates of the moving averages. With `(b1, b2)`, `b3` equals `b1`, and the rule stores only
            Adam's two arrays. With `(b1, b2, b3)` it stores a third.
        eps: A small number that is added outside the square root.
        eps_root: A small number that is added inside the square root.
        start: What `g_prev` is on the first step. With "zero" it is 0. With "first" it is the first gradient, and the
            rule stores a third array.
        weight_decay: Subtracts `lr*weight_decay*x` from the parameters, as AdamW does.
        decoupled_weight_decay: Set it to False to add `weight_decay*x` to the gradient instead, as Adam does.
        maximize: Whether to maximize the objective instead of minimizing it.
    """

    decoupled_weight_decay: bool = True

    def move(self, xp: Namespace, k: Scope, m: Array, v: Array, y: Array) -> Array:
        return self.normalised(xp, k, k.m_step * m + k.y_step * y, v)


@dataclass(frozen=True)
class Tracked(Wrapper):
    """Any rule with AdaTrack's tracking term: it also subtracts `lr*yh`.

    The gradient is tracked after any clipping and coupled weight decay, so `Tracked(Adam())` is `AdaTrack()`.

    Args:
        rule: The rule to wrap. It supplies the `lr`.
        beta: AdaTrack's `b3`, the decay rate of `y`. With None, `yh` is the paper's plain sum of all changes (Eqs. 4
            and 7), which equals `g` minus the first `g_prev`.
        start: What `g_prev` is on the first step. With "zero" it is 0, and with "first" it is the first gradient.
    """

    rule: Rule
    beta: float | None = 0.9
    start: Start = "zero"

    scratch = ("y",)
    _comes_after_guards = True

    def check(self) -> None:
        require_one_of("start", self.start, get_args(Start))
        if self.beta is not None:
            require("beta", self.beta, 0, 1)

    @property
    def keeps_rows(self) -> bool:
        return self.start == "zero"

    @property
    def own_slots(self) -> dict[str, str]:
        return {} if self.beta is None and self.start == "zero" else {"e": "mean"}

    @property
    def before(self) -> Sequence[Pass]:
        return [Numbers(self.scalars), Update(self.track)]

    def _adjusted(self, recipe: Recipe, inner: Recipe) -> Recipe:
        if inner.estimated_at() is None:
            raise ValueError(f"Tracked cannot wrap {inner.name}, which has no Gradient pass for its estimate")
        return recipe

    def scalars(self, xp: Namespace, k: Scope) -> None:
        k.first = k.t == 1
        k.y_step = k.lr if self.beta is None else k.lr / bias(xp, self.beta, k.t)

    def track(self, xp: Namespace, k: Scope, x: Array, g: Array, s: Scope) -> Array:
        s.y = self.gradient(x, g)
        if self.beta is not None:
            s.y, s.e = _track(xp, k, s.y, s.e, self.beta, self.start)
        elif self.start == "first":
            s.e = xp.where(k.first, s.y, s.e)
            s.y = s.y - s.e
        return x

    def update(self, xp: Namespace, k: Scope, x: Array, g: Array, s: Scope) -> Array:
        return x - k.y_step * s.y
