"""Maths that several rules share."""

from trackopt._protocol.rule import Rule
from trackopt._recipe.checks import is_known_nonzero, is_traced, log_of, require, require_betas
from trackopt._recipe.passes import Scope
from trackopt._recipe.recipe import Number
from trackopt.backends.arrays import Array, Namespace

_TINY = 1e-30  # stands for a beta of 0, whose logarithm would not be finite

MOMENTS = {"m": "mean", "v": "square"}


def bias(xp: Namespace, beta: float, t: Array) -> Array:
    """`1 - beta**t`, in a form that keeps its digits in float32, which is all that JAX may have."""
    return -xp.expm1(t * log_beta(xp, beta))


def log_beta(xp: Namespace, beta: Number) -> Number:
    if type(beta) is not float and is_traced(beta):
        return xp.log(xp.maximum(beta, _TINY))
    return log_of(beta or _TINY)


def rectification(xp: Namespace, beta: float, t: Array, threshold: float) -> tuple[Array, Array]:
    """Whether RAdam's `rho` is past the threshold, and its factor `r`, which is 0 until then."""
    top = 2 / (1 - beta) - 1
    if not is_traced(top) and top <= threshold:
        return t < 0, xp.zeros_like(t)
    decay = -log_beta(xp, beta)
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
        if self.is_on("weight_decay") and not self.decoupled_weight_decay:
            return g + self.weight_decay * x
        return g

    def decayed(self, k: Scope, x: Array) -> Array:
        if self.is_on("weight_decay") and self.decoupled_weight_decay:
            return x - k.lr * self.weight_decay * x
        return x


class Moments(Decayed):
    """Adam's two moving averages, `m` and `v`, and their bias corrections."""

    betas: tuple[float, ...]
    eps: float
    beta_counts: tuple[int, ...] = (2,)

    @property
    def has_momentum(self) -> bool:
        return is_known_nonzero(self.betas[0])

    def check(self) -> None:
        super().check()
        object.__setattr__(self, "betas", require_betas(self.betas, self.beta_counts))
        require("eps", self.eps)

    def scalars(self, xp: Namespace, k: Scope) -> None:
        k.m_step = k.lr / bias(xp, self.betas[0], k.t)
        k.v_bias = bias(xp, self.betas[1], k.t)
        # The root is corrected, not v, whose corrected value overflows sooner.
        k.root_scale = 1 / k.v_bias**0.5

    def average(self, g: Array, s: Scope) -> None:
        b1, b2 = self.betas[:2]
        s.m = b1 * s.m + (1 - b1) * g
        s.v = b2 * s.v + (1 - b2) * g * g

    def normalised(self, xp: Namespace, k: Scope, m: Array, v: Array) -> Array:
        return m / (xp.sqrt(v) * k.root_scale + self.eps)
