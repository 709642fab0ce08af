"""Gradient tracking across agents that talk only to their neighbours."""

from collections.abc import Callable
from dataclasses import dataclass

from trackopt._protocol.rule import LearningRate, Rule
from trackopt._recipe.checks import require, require_betas
from trackopt._recipe.passes import Each, Pass, Scope, Update, Whole
from trackopt.backends.arrays import Array, Namespace
from trackopt.rules._parts import MOMENTS


@dataclass(frozen=True)
class Decentralised(Rule):
    """Keeps a tracker `s`, whose mean over the agents is always their mean gradient."""

    lr: LearningRate
    mix: Callable[[Array], Array]

    scratch = ("mixed",)

    def check(self) -> None:
        if not callable(self.mix):
            raise TypeError("mix must be a function of an array, such as trackopt.mixing.Simulated(weights)")

    def mixed(self, xp: Namespace, arrays: list[Array]) -> list[Array]:
        """The neighbour averages. A mix that has `many` gets all arrays at once."""
        if hasattr(self.mix, "many"):
            means = self.mix.many(arrays)
        else:
            means = []
            for array in arrays:
                mean = self.mix(array)
                # It is copied, since the function may return the same buffer every time.
                means.append(xp.astype(mean, array.dtype, copy=mean is not array))
        for array, mean in zip(arrays, means, strict=True):
            if mean.shape != array.shape:
                raise ValueError(f"mix turned the shape {tuple(array.shape)} into {tuple(mean.shape)}")
        return means

    def mix_trackers(self, xp: Namespace, ss: list[Scope], others: list[Array]) -> list[Array]:
        """Set each `mixed` from its `s`, and return the other arrays, mixed in the same exchange."""
        means = self.mixed(xp, [*others, *[s.s for s in ss]])
        for s, mean in zip(ss, means[len(others) :], strict=True):
            s.mixed = mean
        return means[: len(others)]

    def tracked(self, g: Array, s: Scope) -> Array:
        return s.mixed - s.g_prev + g

    def track(self, xp: Namespace, k: Scope, x: Array, g: Array, s: Scope) -> Array:
        s.s, s.g_prev = self.tracked(g, s), g
        return x


@dataclass(frozen=True)
class DSGT(Decentralised):
    """Distributed stochastic gradient tracking (Pu and Nedic, 2020).

        s = mix(s) + g - g_prev        (s = g on the first step)
        x = mix(x - lr*s)

    Args:
        lr: The step size.
        mix: A function that averages an array over the agent's neighbours. Its weights must be doubly stochastic.
    """

    slots = ("s", "g_prev")

    @property
    def passes(self) -> tuple[Pass, ...]:
        return (
            Whole(self.before, "all", copy=False),
            Update(self.update),
            Whole(self.after, "all", copy=False),
            Update(self.track),  # last, so that it writes the slots in place
        )

    def before(self, xp: Namespace, ks: Each, xs: Each, gs: Each, ss: Each) -> Each:
        self.mix_trackers(xp, ss, [])
        return xs

    def update(self, xp: Namespace, k: Scope, x: Array, g: Array, s: Scope) -> Array:
        return x - k.lr * self.tracked(g, s)

    def after(self, xp: Namespace, ks: Each, xs: Each, gs: Each, ss: Each) -> Each:
        return self.mixed(xp, xs)


@dataclass(frozen=True)
class GTAdam(Decentralised):
    """Gradient tracking with adaptive momentum (Carnevale et al., 2020). It has no bias correction.

        s = mix(s) + g - g_prev        (s = g on the first step)
        m = b1*m + (1-b1)*s;  v = min(b2*v + (1-b2)*s*s, cap)
        x = mix(x) - lr*m/sqrt(v + eps)

    Args:
        lr: The step size.
        mix: A function that averages an array over the agent's neighbours. Its weights must be doubly stochastic.
        betas: The decay rates `(b1, b2)` of the moving averages.
        eps: A small number that is added inside the square root.
        cap: The upper limit of `v`.
    """

    betas: tuple[float, ...] = (0.9, 0.999)
    eps: float = 1e-8
    cap: float = 1e6

    slots = {"s": "exact", "g_prev": "exact", **MOMENTS}  # noqa: RUF012

    def check(self) -> None:
        super().check()
        object.__setattr__(self, "betas", require_betas(self.betas))
        require("eps", self.eps)
        require("cap", self.cap, bounds="(]")

    @property
    def passes(self) -> tuple[Pass, ...]:
        return Whole(self.before, "all", copy=False), Update(self.update)

    def before(self, xp: Namespace, ks: Each, xs: Each, gs: Each, ss: Each) -> Each:
        return self.mix_trackers(xp, ss, xs)

    def update(self, xp: Namespace, k: Scope, x: Array, g: Array, s: Scope) -> Array:
        self.track(xp, k, x, g, s)
        b1, b2 = self.betas
        tracked = s.s
        s.m = b1 * s.m + (1 - b1) * tracked
        s.v = xp.minimum(b2 * s.v + (1 - b2) * tracked * tracked, self.cap)
        return x - k.lr * (s.m / xp.sqrt(s.v + self.eps))
