"""Gradient tracking across agents that talk only to their neighbours."""

from collections.abc import Callable
from dataclasses import dataclass

from trackopt._leaves import PARAMS, Columns
from trackopt._options import require, require_betas
from trackopt._rule import LearningRate, Rule
from trackopt._scalars import Scope
from trackopt.backends.adapter import Array, Namespace


@dataclass(frozen=True)
class Decentralised(Rule):
    """Keeps a tracker `s`, whose mean over the agents is always their mean gradient."""

    lr: LearningRate
    mix: Callable[[Array], Array]

    staged = True

    def check(self) -> None:
        if not callable(self.mix):
            raise TypeError("mix must be a function of an array, such as trackopt.mixing.Simulated(weights)")

    def mixed(self, xp: Namespace, arrays: Columns, names: tuple[str, ...]) -> Columns:
        """The neighbour averages of some columns. A mix that has `many` gets all their arrays at once."""
        given = [array for name in names for array in arrays[name]]
        if hasattr(self.mix, "many"):
            means = self.mix.many(given)
        else:  # a copy, since the function may return one buffer every time
            means = [xp.astype(self.mix(array), array.dtype, copy=True) for array in given]
        for array, mean in zip(given, means, strict=True):
            if mean.shape != array.shape:
                raise ValueError(f"mix turned the shape {tuple(array.shape)} into {tuple(mean.shape)}")
        n = len(arrays[PARAMS])
        return {name: means[i * n : (i + 1) * n] for i, name in enumerate(names)}

    def track(self, g: Array, s: Scope) -> Array:
        s.s, s.g_prev = s.s - s.g_prev + g, g
        return s.s


@dataclass(frozen=True)
class DSGT(Decentralised):
    """Distributed stochastic gradient tracking (Pu and Nedic, 2020).

        s = mix(s) + g - g_prev        (s = g on the first step)
        x = mix(x - lr*s)

    Args:
        lr: The step size.
        mix: Maps an array to its average over neighbours, with doubly stochastic weights.
    """

    slots = ("s", "g_prev")

    def before(self, xp: Namespace, arrays: Columns) -> Columns:
        return self.mixed(xp, arrays, ("s",))

    def update(self, xp: Namespace, k: Scope, x: Array, g: Array, s: Scope) -> Array:
        return x - k.lr * self.track(g, s)

    def after(self, xp: Namespace, arrays: Columns, stepped: Columns) -> Columns:
        return self.mixed(xp, stepped, (PARAMS,))


@dataclass(frozen=True)
class GTAdam(Decentralised):
    """Gradient tracking with adaptive momentum (Carnevale et al., 2020). It has no bias correction.

        s = mix(s) + g - g_prev        (s = g on the first step)
        m = b1*m + (1-b1)*s;  v = min(b2*v + (1-b2)*s*s, cap)
        x = mix(x) - lr*m/sqrt(v + eps)

    Args:
        lr: The step size.
        mix: Maps an array to its average over neighbours, with doubly stochastic weights.
        betas: `(b1, b2)`.
        eps: Added inside the root.
        cap: The largest `v`.
    """

    betas: tuple[float, ...] = (0.9, 0.999)
    eps: float = 1e-8
    cap: float = 1e6

    slots = ("s", "g_prev", "m", "v")

    def check(self) -> None:
        super().check()
        object.__setattr__(self, "betas", require_betas(self.betas))
        require("eps", self.eps)
        require("cap", self.cap, bounds="(]")

    def before(self, xp: Namespace, arrays: Columns) -> Columns:
        return self.mixed(xp, arrays, (PARAMS, "s"))

    def update(self, xp: Namespace, k: Scope, x: Array, g: Array, s: Scope) -> Array:
        (b1, b2), tracked = self.betas, self.track(g, s)
        s.m = b1 * s.m + (1 - b1) * tracked
        s.v = xp.minimum(b2 * s.v + (1 - b2) * tracked * tracked, self.cap)
        return x - k.lr * (s.m / xp.sqrt(s.v + self.eps))
