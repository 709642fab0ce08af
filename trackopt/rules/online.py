"""Rules that average gradients over a window that grows, and so converge at a constant step size."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass

import numpy as np

from trackopt._protocol.rule import LearningRate, Rule, given_arrays
from trackopt._recipe.checks import is_number, require
from trackopt._recipe.passes import Each, Factors, Pass, Scope, Update, Whole
from trackopt._recipe.recipe import Slot
from trackopt._state.tree import Tree
from trackopt.backends.arrays import Array, Namespace
from trackopt.rules import _covariance
from trackopt.rules._parts import bias


@dataclass(frozen=True)
class Bayes(Rule):
    """A Kalman filter on the gradient (Le Roux, Babanezhad and Manzagol, "Online Variance-Reducing Optimization").

        prior = m + (L+mu)/2*delta;  spread = P + (L-mu)^2/4*|delta|^2
        K = spread/(spread + C)        (1 on the first step, and where both are 0)
        m = prior + K*(g - prior);  P = K*C
        delta = -lr*m;  x += delta

    `trackopt.estimate_constants` gives a first guess at `L` and `C`.

    Args:
        lr: The step size. The default, `min(1/L, 2/(h*(1 + 2*k)))` with `h = (L+mu)/2` and
            `k = d*((L-mu)/(L+mu))^2` for `d` parameters, is small enough for the filter to keep averaging.
        smoothness: `L`, an upper bound on the Hessian's eigenvalues.
        strong_convexity: `mu`, a lower bound on the Hessian's eigenvalues.
        variance: `C`, the variance of the gradient's noise in one coordinate. It is a number, or a tree like the
            parameters. Give either this or `covariance`.
        covariance: `C` as a full matrix of at most 4,096 rows. Its rows follow the flattened leaves, in sorted order.
    """

    lr: LearningRate | None = None
    _: KW_ONLY
    smoothness: float
    strong_convexity: float = 0.0
    variance: Tree = None
    covariance: Array = None

    sums_over = "all"
    scratch = ("rotated",)

    @property
    def is_isotropic(self) -> bool:
        return is_number(self.variance) or getattr(given_arrays(self).get("variance"), "ndim", 1) == 0

    @property
    def is_full(self) -> bool:
        return self.covariance is not None

    @property
    def slots(self) -> dict[str, Slot]:
        slots = dict.fromkeys(("m",) if self.is_isotropic else ("m", "P", "variance"), Slot())
        if self.is_full:
            slots |= {"mode": Slot(), "basis": Slot(lambda shape: (*shape, _covariance.dimension(self.covariance)))}
        return slots

    @property
    def passes(self) -> tuple[Pass, ...]:
        *numbers, update = super().passes
        if not self.is_full:
            return *numbers, update
        return (
            *numbers,
            Whole(self.into_basis, "all", copy=False),
            Update(self.update_in_basis),
            Whole(self.out_of_basis, "all", copy=False),
        )

    @property
    def carried(self) -> Mapping[str, float]:
        return {"last_lr": 0.0, "P": 0.0} if self.is_isotropic else {"last_lr": 0.0}

    def check(self) -> None:
        require("smoothness", self.smoothness, bounds="()")
        require("strong_convexity", self.strong_convexity, 0, self.smoothness, "[]")
        if (self.variance is None) == (self.covariance is None):
            raise ValueError("Bayes needs either variance or covariance")
        if self.is_isotropic:
            require("variance", self.variance)
        elif self.is_full:
            _covariance.checked(self.covariance)

    def default_lr(self, size: int) -> float:
        high, low = self.smoothness, self.strong_convexity
        doubt = size * ((high - low) / (high + low)) ** 2
        stable, averaging = 1 / high, 4 / ((high + low) * (1 + 2 * doubt))
        # This is their minimum. `min` would branch on them, which fails if they are being traced.
        return stable * (stable <= averaging) + averaging * (stable > averaging)

    def scalars(self, xp: Namespace, k: Scope) -> None:
        k.first = k.t == 1
        k.prior_scale = 1 - (self.smoothness + self.strong_convexity) / 2 * k.last_lr

    def sums(self, xp: Namespace, k: Scope, x: Array, g: Array, s: Scope) -> Factors:
        delta = k.last_lr * s.m
        return {"moved": (delta, delta)}

    def settle(self, xp: Namespace, k: Scope) -> None:
        k.widening = (self.smoothness - self.strong_convexity) ** 2 / 4 * k.moved
        k.last_lr = k.lr
        if self.is_isotropic:
            k.K, k.P = self.posterior(xp, k, k.P, self.variance)

    def update(self, xp: Namespace, k: Scope, x: Array, g: Array, s: Scope) -> Array:
        if self.is_isotropic:
            gain = k.K
        else:
            gain, s.P = self.posterior(xp, k, s.P, s.variance)
        prior = k.prior_scale * s.m
        s.m = prior + gain * (g - prior)
        return x - k.lr * s.m

    def posterior(self, xp: Namespace, k: Scope, doubt: Array, noise: Array) -> tuple[Array, Array]:
        """`K` and the next `P`."""
        spread = doubt + k.widening
        trust_sample = k.first | ((spread == 0) & (noise == 0))
        gain = xp.where(trust_sample, 1.0, spread / xp.where(trust_sample, 1.0, spread + noise))
        return gain, gain * noise

    def initial_arrays(
        self, shapes: list[tuple[int, ...]], match: Callable[[Tree, str], list[np.ndarray]]
    ) -> Mapping[str, list[np.ndarray]]:
        if self.is_isotropic:
            return {}
        if self.is_full:
            return _covariance.initial_arrays(self.covariance, shapes)
        variances = match(self.variance, "variance")
        if not all(np.all((leaf >= 0) & (leaf < np.inf)) for leaf in variances):
            raise ValueError("variance must be finite and not negative")
        return {"variance": variances}

    def into_basis(self, xp: Namespace, ks: Each, xs: Each, gs: Each, ss: Each) -> Each:
        for s, g in zip(ss, _covariance.into_basis(xp, gs, ss), strict=True):
            s.rotated = g
        return xs

    def update_in_basis(self, xp: Namespace, k: Scope, x: Array, g: Array, s: Scope) -> Array:
        s.rotated = self.update(xp, k, xp.zeros_like(x), s.rotated, s)  # from 0, so that it is the move alone
        return x

    def out_of_basis(self, xp: Namespace, ks: Each, xs: Each, gs: Each, ss: Each) -> Each:
        moves = _covariance.out_of_basis(xp, [s.rotated for s in ss], ss)
        return [x + move for x, move in zip(xs, moves, strict=True)]


@dataclass(frozen=True)
class IGT(Rule):
    """Implicit gradient transport (Arnold et al., 2019).

        v = gamma*v + (1-gamma)*g(z),  gamma = (t-1)/t
        w = momentum*w - lr*v;  x += w
        z = x + t*w

    The parameters hold `z`, the query point at which gradients are taken. The point to evaluate and export is `x`,
    which `eval_params` returns.

    Args:
        lr: The step size.
        momentum: The share of `w` that is kept.
        tail: The share of past gradients that is averaged.
    """

    lr: LearningRate
    momentum: float = 0.0
    tail: float = 1.0

    slots = ("v", "w")
    carried = {"lead": 0.0}  # noqa: RUF012

    def check(self) -> None:
        require("momentum", self.momentum, 0, 1)
        require("tail", self.tail, 0, 1, "(]")

    def weight(self, xp: Namespace, n: Array) -> Array:
        """`1 - gamma` after `n` steps, rearranged so that nothing cancels."""
        return xp.minimum((1 + xp.sqrt((1 - self.tail) * n / (n + 1))) / (1 + self.tail * n), 1.0)

    def scalars(self, xp: Namespace, k: Scope) -> None:
        k.weight = self.weight(xp, k.t - 1)
        k.last_lead, k.lead = k.lead, 1 / self.weight(xp, k.t) - 1

    def update(self, xp: Namespace, k: Scope, x: Array, g: Array, s: Scope) -> Array:
        back = k.last_lead * s.w
        s.v = s.v + k.weight * (g - s.v)
        s.w = self.momentum * s.w - k.lr * s.v
        return x + ((1 + k.lead) * s.w - back)

    def point(self, xp: Namespace, k: Scope, x: Array, s: Scope) -> Array:
        return x - k.lead * s.w

    def point_share(self, k: Scope) -> float:
        return 1 / (1 + k.lead)

    def forget(self, xp: Namespace, k: Scope) -> None:
        k.lead = 0.0


@dataclass(frozen=True)
class AutoBayes(Rule):
    """The Bayes filter without its constants. This project's own rule: unpublished and unproved.

    It estimates the noise `C` from the filter's innovations, the differences `r` between the gradients and their
    mean `m`. It keeps that mean up to date as IGT does, by taking the gradients at a query point.

        x = z + c*S*m;  r = g(z) - m;  m += K*r
        C += max(0.01, 1/t) * (sum(S*r*r)/(1+K) - C)
        p = K + 0.01*sum(S*m*m)/C;  K = p/(1+p);  c = lr/p
        z = x - (lr + c)*S*m

    The parameters hold `z`, the query point at which gradients are taken. The point to evaluate and export is `x`,
    which `eval_params` returns.

    Args:
        lr: The step size.
        precondition: Whether `S` is Adam's `1/(sqrt(vh) + eps)`, which stores a second array. Otherwise `S` is 1.
        beta2: Adam's `b2`. It is used only with `precondition`.
        eps: Adam's `eps`. It is used only with `precondition`.
    """

    lr: LearningRate
    precondition: bool = False
    beta2: float = 0.999
    eps: float = 1e-8

    sums_over = "all"

    @property
    def slots(self) -> tuple[str, ...]:
        return ("m", "v") if self.precondition else ("m",)

    @property
    def carried(self) -> Mapping[str, float]:
        carried = {"K": 1.0, "C": 0.0, "c": 0.0}
        if self.precondition:
            carried["root_scale"] = 1.0
        return carried

    def check(self) -> None:
        require("beta2", self.beta2, 0, 1)
        require("eps", self.eps, bounds="()")

    def scalars(self, xp: Namespace, k: Scope) -> None:
        k.last_K, k.last_c = k.K, k.c
        if self.precondition:
            k.last_root_scale, k.root_scale = k.root_scale, bias(xp, self.beta2, k.t) ** -0.5

    def scaled(self, xp: Namespace, k: Scope, array: Array, s: Scope, last: bool = False) -> Array:
        """`S*array`, with this step's `S` or the last one's."""
        if not self.precondition:
            return array
        return array / (xp.sqrt(s.v) * (k.last_root_scale if last else k.root_scale) + self.eps)

    def observe(self, k: Scope, g: Array, s: Scope) -> Array:
        """Take `g` into the slots, and return the innovation."""
        if self.precondition:
            s.v = self.beta2 * s.v + (1 - self.beta2) * g * g
        r = g - s.m
        s.m = s.m + k.last_K * r
        return r

    def sums(self, xp: Namespace, k: Scope, x: Array, g: Array, s: Scope) -> Factors:
        r = self.observe(k, g, s)
        return {"rr": (self.scaled(xp, k, r, s), r), "mm": (self.scaled(xp, k, s.m, s), s.m)}

    def settle(self, xp: Namespace, k: Scope) -> None:
        k.C = k.C + xp.maximum(1 / k.t, 0.01) * (k.rr / (1 + k.K) - k.C)
        p = k.K + 0.1**2 * k.mm / xp.where(k.C == 0, xp.inf, k.C)
        k.K, k.c = p / (1 + p), k.lr / p

    def update(self, xp: Namespace, k: Scope, x: Array, g: Array, s: Scope) -> Array:
        back = k.last_c * self.scaled(xp, k, s.m, s, last=True)
        self.observe(k, g, s)
        return x + (back - (k.lr + k.c) * self.scaled(xp, k, s.m, s))

    def point(self, xp: Namespace, k: Scope, x: Array, s: Scope) -> Array:
        return x + k.c * self.scaled(xp, k, s.m, s)

    def point_share(self, k: Scope) -> float:
        return k.K

    def forget(self, xp: Namespace, k: Scope) -> None:
        k.c = 0.0
