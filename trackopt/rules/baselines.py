"""SGD and the adaptive rules that came before Adam, with the numbers and defaults of `torch.optim`."""

from dataclasses import KW_ONLY, dataclass

from trackopt._protocol.rule import LearningRate
from trackopt._recipe.checks import is_known_nonzero, is_traced, require
from trackopt._recipe.passes import Scope
from trackopt._recipe.recipe import Slot
from trackopt.backends.arrays import Array, Namespace
from trackopt.rules._parts import Decayed

_MOMENTUM = Slot(optional=True, holds="mean")  # a scheduler may switch it on


@dataclass(frozen=True)
class SGD(Decayed):
    """Stochastic gradient descent, with heavy-ball or Nesterov momentum.

        b = momentum*b + (1-dampening)*g        (b = g on the first step)
        x -= lr*b,  or with Nesterov  x -= lr*(g + momentum*b)

    Args:
        lr: The step size.
        momentum: The share of `b` that each step keeps. If it is 0, the rule stores no array.
        dampening: The share of `g` that is left out of `b`.
        weight_decay: Adds `weight_decay*x` to the gradient.
        nesterov: Whether to use Nesterov momentum. It needs a `momentum` above 0 and a `dampening` of 0.
        maximize: Whether to maximize the objective instead of minimizing it.
    """

    lr: LearningRate = 1e-3
    momentum: float = 0.0
    dampening: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False
    _: KW_ONLY
    maximize: bool = False

    @property
    def slots(self) -> dict[str, Slot]:
        return {"momentum": _MOMENTUM} if self.is_on("momentum") else {}

    @property
    def has_momentum(self) -> bool:
        return is_known_nonzero(self.momentum)

    @property
    def is_descent(self) -> bool:
        return not self.is_on("momentum")

    @property
    def steps_rows(self) -> bool:
        return not self.takes_dense_step

    @property
    def takes_dense_step(self) -> bool:
        return self.is_on("momentum") or self.is_on("weight_decay")  # either one moves rows that have no gradient

    def check(self) -> None:
        super().check()
        require("momentum", self.momentum, 0, 1, "[]")
        require("dampening", self.dampening, 0, 1, "[]")
        if self.nesterov and not is_traced((self.dampening, self.momentum)) and (self.dampening or not self.momentum):
            raise ValueError("nesterov needs a momentum above 0 and a dampening of 0")

    def scalars(self, xp: Namespace, k: Scope) -> None:
        k.first = k.t == 1

    def update(self, xp: Namespace, k: Scope, x: Array, g: Array, s: Scope) -> Array:
        g = self.gradient(x, g)
        if self.is_on("momentum"):
            damped = xp.where(k.first, g, (1 - self.dampening) * g) if self.is_on("dampening") else g
            s.momentum = self.momentum * s.momentum + damped
            g = g + self.momentum * s.momentum if self.nesterov else s.momentum
        return x - k.lr * g


@dataclass(frozen=True)
class Adagrad(Decayed):
    """Adagrad (Duchi, Hazan and Singer, 2011).

        v += g*g
        x -= lr/(1 + (t-1)*lr_decay) * g/(sqrt(v) + eps)

    Args:
        lr: The step size.
        lr_decay: How fast the step size falls.
        weight_decay: Adds `weight_decay*x` to the gradient.
        initial_accumulator_value: The value that `v` starts from.
        eps: A small number that keeps the divisor above 0.
        maximize: Whether to maximize the objective instead of minimizing it.
    """

    lr: LearningRate = 1e-2
    lr_decay: float = 0.0
    weight_decay: float = 0.0
    initial_accumulator_value: float = 0.0
    eps: float = 1e-10
    _: KW_ONLY
    maximize: bool = False

    slots = ("v",)

    @property
    def steps_rows(self) -> bool:
        return not self.takes_dense_step

    @property
    def takes_dense_step(self) -> bool:
        return self.is_on("weight_decay")  # it moves rows that have no gradient

    def check(self) -> None:
        super().check()
        for name in ("lr_decay", "initial_accumulator_value", "eps"):
            require(name, getattr(self, name))

    def begin(self, xp: Namespace, x: Array, s: Scope) -> None:
        if self.is_on("initial_accumulator_value"):
            s.v = xp.full_like(x, self.initial_accumulator_value)

    def scalars(self, xp: Namespace, k: Scope) -> None:
        k.step = k.lr / (1 + (k.t - 1) * self.lr_decay)

    def update(self, xp: Namespace, k: Scope, x: Array, g: Array, s: Scope) -> Array:
        g = self.gradient(x, g)
        s.v = s.v + g * g
        return x - k.step * (g / (xp.sqrt(s.v) + self.eps))


@dataclass(frozen=True)
class RMSprop(Decayed):
    """RMSprop (Tieleman and Hinton, 2012).

        v = alpha*v + (1-alpha)*g*g
        b = momentum*b + g/(sqrt(v) + eps)
        x -= lr*b

    Args:
        lr: The step size.
        alpha: The share of `v` that is kept.
        eps: A small number that keeps the divisor above 0.
        weight_decay: Adds `weight_decay*x` to the gradient.
        momentum: The share of `b` that is kept.
        centered: Whether to divide by the gradient's standard deviation. The square of the moving average of `g` is
            then subtracted from `v`.
        maximize: Whether to maximize the objective instead of minimizing it.
    """

    lr: LearningRate = 1e-2
    alpha: float = 0.99
    eps: float = 1e-8
    weight_decay: float = 0.0
    momentum: float = 0.0
    centered: bool = False
    _: KW_ONLY
    maximize: bool = False

    @property
    def slots(self) -> dict[str, Slot]:
        # Centred averages stay exact, since v - m*m would magnify their rounding.
        slots = {"v": Slot(), "m": Slot()} if self.centered else {"v": Slot(holds="square")}
        if self.is_on("momentum"):
            slots["momentum"] = _MOMENTUM
        return slots

    @property
    def has_momentum(self) -> bool:
        return is_known_nonzero(self.momentum)

    def check(self) -> None:
        super().check()
        require("alpha", self.alpha, 0, 1)
        require("eps", self.eps)
        require("momentum", self.momentum, 0, 1, "[]")

    def update(self, xp: Namespace, k: Scope, x: Array, g: Array, s: Scope) -> Array:
        g = self.gradient(x, g)
        s.v = spread = self.alpha * s.v + (1 - self.alpha) * g * g
        if self.centered:
            s.m = self.alpha * s.m + (1 - self.alpha) * g
            spread = xp.maximum(s.v - s.m * s.m, 0.0)  # rounding can take it below 0
        direction = g / (xp.sqrt(spread) + self.eps)
        if self.is_on("momentum"):
            s.momentum = direction = self.momentum * s.momentum + direction
        return x - k.lr * direction


@dataclass(frozen=True)
class Adadelta(Decayed):
    """Adadelta (Zeiler, 2012).

        v = rho*v + (1-rho)*g*g
        d = g*sqrt(u + eps)/sqrt(v + eps)
        u = rho*u + (1-rho)*d*d
        x -= lr*d

    Args:
        lr: A factor on the step.
        rho: The share of `v` and `u` that is kept.
        eps: A small number that keeps the divisor above 0, and sets the size of the first steps.
        weight_decay: Adds `weight_decay*x` to the gradient.
        maximize: Whether to maximize the objective instead of minimizing it.
    """

    lr: LearningRate = 1.0
    rho: float = 0.9
    eps: float = 1e-6
    weight_decay: float = 0.0
    _: KW_ONLY
    maximize: bool = False

    slots = {"v": "square", "u": "square"}  # noqa: RUF012

    def check(self) -> None:
        super().check()
        require("rho", self.rho, 0, 1, "[]")
        require("eps", self.eps)

    def update(self, xp: Namespace, k: Scope, x: Array, g: Array, s: Scope) -> Array:
        g = self.gradient(x, g)
        s.v = self.rho * s.v + (1 - self.rho) * g * g
        d = xp.sqrt(s.u + self.eps) / xp.sqrt(s.v + self.eps) * g
        s.u = self.rho * s.u + (1 - self.rho) * d * d
        return x - k.lr * d
