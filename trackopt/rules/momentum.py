"""Elementwise successors of Adam, which differ from it in how they average gradients."""

from dataclasses import KW_ONLY, dataclass

from trackopt._protocol.rule import LearningRate
from trackopt._recipe.checks import is_known_nonzero, require, require_betas
from trackopt._recipe.passes import Scope
from trackopt.backends.arrays import Array, Namespace
from trackopt.rules._parts import MOMENTS, Decayed, Moments, bias, log_beta


@dataclass(frozen=True)
class Lion(Decayed):
    """Lion (Chen et al., 2023). It wants about a fifth of AdamW's `lr`, and five times its decay.

        x -= lr*sign(b1*m + (1-b1)*g)
        m = b2*m + (1-b2)*g

    Args:
        lr: The step size.
        betas: The decay rates `(b1, b2)` of the moving averages.
        weight_decay: Subtracts `lr*weight_decay*x` from the parameters.
        maximize: Whether to maximize the objective instead of minimizing it.
    """

    lr: LearningRate = 1e-4
    betas: tuple[float, ...] = (0.9, 0.99)
    weight_decay: float = 0.0
    _: KW_ONLY
    maximize: bool = False

    slots = {"m": "mean"}  # noqa: RUF012
    decoupled_weight_decay = True

    @property
    def has_momentum(self) -> bool:
        return is_known_nonzero(self.betas[0])

    def check(self) -> None:
        super().check()
        object.__setattr__(self, "betas", require_betas(self.betas))

    def update(self, xp: Namespace, k: Scope, x: Array, g: Array, s: Scope) -> Array:
        b1, b2 = self.betas
        g = self.gradient(x, g)
        blend = b1 * s.m + (1 - b1) * g
        s.m = b2 * s.m + (1 - b2) * g
        # A blend that is not finite must show in x. The sign would hide it: torch's sign of NaN is 0, and an
        # infinite m would silently fix the direction for good.
        return self.decayed(k, x) - k.lr * xp.where(xp.isfinite(blend), xp.sign(blend), blend)


@dataclass(frozen=True)
class Adan(Moments):
    """Adan (Xie et al., 2022). Each average is corrected for its bias. `Guarded` takes the place of `max_grad_norm`.

        m = b1*m + (1-b1)*g;  y = b2*y + (1-b2)*(g - g_prev)        (g_prev = g on the first step)
        v = b3*v + (1-b3)*(g + b2*(g - g_prev))^2
        x = (x - lr*(mh + b2*yh)/(sqrt(vh) + eps)) / (1 + lr*weight_decay)

    Args:
        lr: The step size.
        betas: The decay rates `(b1, b2, b3)` of the moving averages.
        eps: A small number that keeps the divisor above 0.
        weight_decay: The strength of the proximal decay.
        no_prox: Whether to subtract `lr*weight_decay*x` from the parameters instead, as AdamW does.
        maximize: Whether to maximize the objective instead of minimizing it.
    """

    lr: LearningRate = 1e-3
    betas: tuple[float, ...] = (0.98, 0.92, 0.99)
    eps: float = 1e-8
    weight_decay: float = 0.0
    _: KW_ONLY
    no_prox: bool = False
    maximize: bool = False

    slots = {**MOMENTS, "y": "mean", "g_prev": "exact"}  # noqa: RUF012
    steps_rows = False  # a row that first appears after step 1 would have no g_prev
    beta_counts = (3,)
    decoupled_weight_decay = True

    def scalars(self, xp: Namespace, k: Scope) -> None:
        b1, b2, b3 = self.betas
        k.first = k.t == 1
        k.shrink = 1 / (1 + k.lr * self.weight_decay)
        k.m_step = k.lr / bias(xp, b1, k.t)
        k.y_step = k.lr * b2 / bias(xp, b2, k.t)
        k.root_scale = 1 / bias(xp, b3, k.t) ** 0.5

    def update(self, xp: Namespace, k: Scope, x: Array, g: Array, s: Scope) -> Array:
        b1, b2, b3 = self.betas
        g = self.gradient(x, g)
        change = xp.where(k.first, 0.0, g - s.g_prev)
        s.g_prev = g
        ahead = g + b2 * change
        s.m = b1 * s.m + (1 - b1) * g
        s.y = b2 * s.y + (1 - b2) * change
        s.v = b3 * s.v + (1 - b3) * ahead * ahead
        move = self.normalised(xp, k, k.m_step * s.m + k.y_step * s.y, s.v)
        if self.no_prox or not self.is_on("weight_decay"):
            return self.decayed(k, x) - move
        # This equals shrink*(x - move), which in float32 would lose most of the decay when shrink is near 1.
        return x - k.shrink * (move + k.lr * self.weight_decay * x)


@dataclass(frozen=True)
class AdEMAMix(Moments):
    """AdamW with a second, slow average of the gradients (Pagliardini, Ablin and Grangier, 2024).

        slow = b3*slow + (1-b3)*g
        x -= lr*(mh + alpha*slow)/(sqrt(vh) + eps)        (mh and vh are Adam's)

    Args:
        lr: The step size.
        betas: The decay rates `(b1, b2, b3)` of the moving averages.
        alpha: The weight of the slow average.
        beta3_warmup: The number of steps over which the slow average's half-life grows linearly, from that of `b1` to
            that of `b3`.
        alpha_warmup: The number of steps over which `alpha` grows linearly from 0. The paper sets both warm-ups to
            the length of the whole run.
        eps: A small number that keeps the divisor above 0.
        weight_decay: Subtracts `lr*weight_decay*x` from the parameters.
        maximize: Whether to maximize the objective instead of minimizing it.
    """

    lr: LearningRate = 1e-3
    betas: tuple[float, ...] = (0.9, 0.999, 0.9999)
    alpha: float = 2.0
    beta3_warmup: float | None = None
    alpha_warmup: float | None = None
    eps: float = 1e-8
    weight_decay: float = 0.0
    _: KW_ONLY
    maximize: bool = False

    slots = {**MOMENTS, "slow": "exact"}  # noqa: RUF012
    beta_counts = (3,)
    decoupled_weight_decay = True

    @property
    def has_momentum(self) -> bool:
        return super().has_momentum or is_known_nonzero(self.alpha)

    def check(self) -> None:
        super().check()
        require("alpha", self.alpha)
        for name in ("beta3_warmup", "alpha_warmup"):
            if getattr(self, name) is not None:
                require(name, getattr(self, name))

    def scalars(self, xp: Namespace, k: Scope) -> None:
        super().scalars(xp, k)
        beta3_progress = _warmup_progress(xp, k.t, self.beta3_warmup)
        alpha_progress = _warmup_progress(xp, k.t, self.alpha_warmup)
        # A half-life is proportional to 1/log(beta), so that is what the warm-up interpolates.
        from_b1 = (1 - beta3_progress) / log_beta(xp, self.betas[0])
        from_b3 = beta3_progress / log_beta(xp, self.betas[2])
        k.fresh = -xp.expm1(1 / (from_b1 + from_b3))
        k.slow_step = k.lr * self.alpha * alpha_progress

    def update(self, xp: Namespace, k: Scope, x: Array, g: Array, s: Scope) -> Array:
        g = self.gradient(x, g)
        self.average(g, s)
        s.slow = s.slow + k.fresh * (g - s.slow)
        return self.decayed(k, x) - self.normalised(xp, k, k.m_step * s.m + k.slow_step * s.slow, s.v)


def _warmup_progress(xp: Namespace, t: Array, steps: float | None) -> Array:
    """`min(t/steps, 1)`, which is always 1 without a warm-up."""
    return t / xp.maximum(t, 0 if steps is None else steps)
