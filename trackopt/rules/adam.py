"""Adam and its relatives. Where `torch.optim` has the rule, the results and the defaults match torch's."""

from dataclasses import KW_ONLY, dataclass

from trackopt._protocol.rule import LearningRate
from trackopt._recipe.checks import require
from trackopt._recipe.passes import Scope
from trackopt.backends.arrays import Array, Namespace
from trackopt.rules._parts import MOMENTS, Moments, rectification


@dataclass(frozen=True)
class Adam(Moments):
    """Adam (Kingma and Ba, 2014).

        m = b1*m + (1-b1)*g;  mh = m/(1 - b1^t)
        v = b2*v + (1-b2)*g*g;  vh = v/(1 - b2^t)
        x -= lr * mh/(sqrt(vh) + eps)

    Args:
        lr: The step size.
        betas: The decay rates `(b1, b2)` of the moving averages.
        eps: A small number that keeps the divisor above 0.
        weight_decay: Adds `weight_decay*x` to the gradient.
        amsgrad: Whether to use the largest `v` so far in place of the current one.
        maximize: Whether to maximize the objective instead of minimizing it.
        decoupled_weight_decay: Whether to subtract `lr*weight_decay*x` from the parameters instead, as AdamW does.
    """

    lr: LearningRate = 1e-3
    betas: tuple[float, ...] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    amsgrad: bool = False
    _: KW_ONLY
    maximize: bool = False
    decoupled_weight_decay: bool = False

    @property
    def slots(self) -> dict[str, str]:
        return {**MOMENTS, "v_max": "exact"} if self.amsgrad else MOMENTS

    def update(self, xp: Namespace, k: Scope, x: Array, g: Array, s: Scope) -> Array:
        self.average(self.gradient(x, g), s)
        v = s.v
        if self.amsgrad:
            s.v_max = v = xp.maximum(s.v_max, v)
        return self.decayed(k, x) - k.m_step * self.normalised(xp, k, s.m, v)


@dataclass(frozen=True)
class AdamW(Adam):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019).

    Args:
        lr: The step size.
        betas: The decay rates `(b1, b2)` of the moving averages.
        eps: A small number that keeps the divisor above 0.
        weight_decay: Subtracts `lr*weight_decay*x` from the parameters.
        amsgrad: Whether to use the largest `v` so far in place of the current one.
        maximize: Whether to maximize the objective instead of minimizing it.
        decoupled_weight_decay: Set it to False only to continue a run that was started with Adam.
    """

    weight_decay: float = 1e-2
    _: KW_ONLY
    decoupled_weight_decay: bool = True


@dataclass(frozen=True)
class RAdam(Moments):
    """Rectified Adam (Liu et al., 2019), in torch's form.

        top = 2/(1-b2) - 1;  rho = top - 2*t*b2^t/(1 - b2^t)
        r = sqrt((rho-4)*(rho-2)*top / ((top-4)*(top-2)*rho))
        x -= lr*r*mh*sqrt(1 - b2^t)/(sqrt(v) + eps)  if rho > 5,  else  x -= lr*mh

    Args:
        lr: The step size.
        betas: The decay rates `(b1, b2)` of the moving averages.
        eps: A small number that keeps the divisor above 0.
        weight_decay: Adds `weight_decay*x` to the gradient.
        decoupled_weight_decay: Whether to subtract `lr*weight_decay*x` from the parameters instead, as AdamW does.
        maximize: Whether to maximize the objective instead of minimizing it.
    """

    lr: LearningRate = 1e-3
    betas: tuple[float, ...] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    decoupled_weight_decay: bool = False
    _: KW_ONLY
    maximize: bool = False

    slots = MOMENTS

    def scalars(self, xp: Namespace, k: Scope) -> None:
        super().scalars(xp, k)
        k.adaptive, r = rectification(xp, self.betas[1], k.t, threshold=5)
        k.r = r / k.root_scale

    def update(self, xp: Namespace, k: Scope, x: Array, g: Array, s: Scope) -> Array:
        self.average(self.gradient(x, g), s)
        direction = xp.where(k.adaptive, k.r * (s.m / (xp.sqrt(s.v) + self.eps)), s.m)
        return self.decayed(k, x) - k.m_step * direction


@dataclass(frozen=True)
class AdaBound(Moments):
    """Adam with bounds on each step size that close in on SGD's (Luo et al., 2019).

        f = final_lr*lr/base_lr
        size = lr*sqrt(1 - b2^t)/(1 - b1^t) / (sqrt(v) + eps)
        x -= m * clip(size, f*(1 - 1/(gamma*t + 1)), f*(1 + 1/(gamma*t)))

    Args:
        lr: Adam's step size.
        betas: The decay rates `(b1, b2)` of the moving averages.
        final_lr: The step size of SGD that the bounds close in on. A schedule scales it by `lr/base_lr`.
        gamma: How fast the bounds close.
        eps: A small number that keeps the divisor above 0.
        weight_decay: Adds `weight_decay*x` to the gradient.
        amsbound: Whether to use the largest `v` so far in place of the current one.
        base_lr: The `lr` that a schedule starts from. It defaults to `lr`, and `dataclasses.replace` keeps it.
        maximize: Whether to maximize the objective instead of minimizing it.
        decoupled_weight_decay: Whether to subtract `lr*weight_decay*x` from the parameters instead, as AdamW does.
    """

    lr: LearningRate = 1e-3
    betas: tuple[float, ...] = (0.9, 0.999)
    final_lr: float = 0.1
    gamma: float = 1e-3
    eps: float = 1e-8
    weight_decay: float = 0.0
    amsbound: bool = False
    _: KW_ONLY
    base_lr: float | None = None
    maximize: bool = False
    decoupled_weight_decay: bool = False

    @property
    def slots(self) -> dict[str, str]:
        return {**MOMENTS, "v_max": "exact"} if self.amsbound else MOMENTS

    def check(self) -> None:
        super().check()
        if self.base_lr is None:
            if not isinstance(self.lr, (int, float)) or self.lr == 0:
                raise ValueError("AdaBound needs base_lr when lr is 0 or not a number")
            object.__setattr__(self, "base_lr", self.lr)
        require("final_lr", self.final_lr)
        require("base_lr", self.base_lr, bounds="()")
        require("gamma", self.gamma, 0, 1, "()")

    def scalars(self, xp: Namespace, k: Scope) -> None:
        super().scalars(xp, k)
        final, closed = self.final_lr * k.lr / self.base_lr, self.gamma * k.t
        k.size = k.m_step / k.root_scale
        k.low, k.high = final * closed / (closed + 1), final * (1 + 1 / closed)

    def update(self, xp: Namespace, k: Scope, x: Array, g: Array, s: Scope) -> Array:
        self.average(self.gradient(x, g), s)
        v = s.v
        if self.amsbound:
            s.v_max = v = xp.maximum(s.v_max, v)
        size = xp.minimum(xp.maximum(k.size / (xp.sqrt(v) + self.eps), k.low), k.high)
        return self.decayed(k, x) - size * s.m
