"""Rules such as users write."""

from dataclasses import dataclass

import trackopt
from trackopt import Numbers, Slot, Sums, Update, Whole


@dataclass(frozen=True)
class Lion(trackopt.Rule):
    lr: float = 1e-2
    beta: float = 0.9

    slots = ("m",)

    def update(self, xp, k, x, g, s):
        direction = xp.sign(self.beta * s.m + (1 - self.beta) * g)
        s.m = 0.99 * s.m + 0.01 * g
        return x - k.lr * direction


@dataclass(frozen=True)
class EveryOperation(trackopt.Rule):
    """Nonsense that uses all that kernels can do."""

    lr: float = 1e-2

    slots = ("smooth", "logic", "constant")

    def update(self, xp, k, x, g, s):
        positive = abs(g) + 0.5
        total = xp.exp(g) + xp.expm1(g) + xp.log(positive) + xp.log1p(positive) + xp.log2(positive)
        total += xp.log10(positive) + xp.sin(g) + xp.cos(g) + xp.tan(g / 4) + xp.atan(g) + xp.tanh(g)
        total -= xp.floor(g) * xp.ceil(g) + positive**1.5 + 2**g + g**2 + positive**0.5 + xp.square(g)
        s.smooth = (
            total + xp.atan2(g, positive) + xp.hypot(g, positive) + xp.copysign(positive, -g) + xp.reciprocal(positive)
        )
        odd = ((g > 0) & (g <= 2)) | ~(g >= -1) ^ (g < -2) | (g == 1) | xp.isnan(g) | xp.isinf(g)
        s.logic = xp.where(odd & xp.isfinite(g) & (g != 0.5), xp.clip(g, -1.0, 1.5), xp.zeros_like(g))
        s.constant = k.lr * xp.ones_like(g) + xp.astype(g > 0, g.dtype)
        return x - k.lr * xp.minimum(xp.maximum(s.smooth, s.logic), 3 - g)


@dataclass(frozen=True)
class Centred(trackopt.Rule):
    """Not elementwise, so no kernel can run it."""

    lr: float = 0.1

    def update(self, xp, k, x, g, s):
        return x - k.lr * (g - xp.sum(g) / 100_000)


@dataclass(frozen=True)
class Normalised(trackopt.Rule):
    lr: float = 0.1

    sums_over = "tensor"

    def sums(self, xp, k, x, g, s):
        return {"gg": (g, g), "total": (abs(x), 1.0)}

    def settle(self, xp, k):
        k.step = k.lr * (1 + k.total / 100_000) / (1 + xp.sqrt(k.gg))

    def update(self, xp, k, x, g, s):
        return x - k.step * g


@dataclass(frozen=True)
class Factored(trackopt.Rule):
    """Adafactor's second moment: for a matrix, one number a row and one a column."""

    lr: float = 0.1

    slots = {"rows": Slot(lambda shape: shape[:1]), "columns": Slot(lambda shape: shape[1:])}  # noqa: RUF012
    scratch = ("direction",)

    @property
    def passes(self):
        return Numbers(self.scalars), Whole(self.factor), Sums(self.sums, "tensor"), Update(self.update)

    def scalars(self, xp, k):
        k.share = 1 / k.t

    def factor(self, xp, k, x, g, s):
        if g.ndim != 2:
            s.direction = g
            return x
        s.rows = s.rows + k.share * (xp.mean(g * g, axis=1) - s.rows)
        s.columns = s.columns + k.share * (xp.mean(g * g, axis=0) - s.columns)
        s.direction = g / xp.sqrt(s.rows[:, None] * s.columns[None, :] / xp.mean(s.rows))
        return x

    def sums(self, xp, k, x, g, s):
        return {"dd": (s.direction, s.direction)}

    def update(self, xp, k, x, g, s):
        return x - k.lr * s.direction / xp.sqrt(1 + k.dd)


@dataclass(frozen=True)
class Orthogonal(trackopt.Rule):
    """Muon's shape: momentum, one Newton-Schulz iteration on matrices, and the step."""

    lr: float = 0.1

    slots = ("m",)
    scratch = ("direction",)

    @property
    def passes(self):
        return Update(self.accumulate), Whole(self.orthogonalise, copy=False), Update(self.update)

    def accumulate(self, xp, k, x, g, s):
        s.m = 0.9 * s.m + g
        return x

    def orthogonalise(self, xp, k, x, g, s):
        unit = s.m / (1 + xp.linalg.vector_norm(s.m))
        s.direction = 1.5 * unit - 0.5 * unit @ (unit.mT @ unit) if unit.ndim == 2 else unit
        return x

    def update(self, xp, k, x, g, s):
        return x - k.lr * s.direction


@dataclass(frozen=True)
class ReadsItsMean(trackopt.Rule):
    lr: float = 0.01
    slots = {"m": "mean"}  # noqa: RUF012
    sums_over = "tensor"

    def sums(self, xp, k, x, g, s):
        return {"mm": (s.m + g + 1, s.m + g + 1)}

    def update(self, xp, k, x, g, s):
        s.m = 0.5 * s.m + g
        return x - k.lr * s.m / xp.sqrt(k.mm + 1)


@dataclass(frozen=True)
class NorMuon(trackopt.Rule):
    """NorMuon (Li et al., 2025), written from the manual: Muon, with a second moment for each row."""

    lr: float = 0.01
    betas: tuple = (0.95, 0.95)

    slots = {"m": "mean", "v": Slot(lambda shape: (shape[0], 1))}  # noqa: RUF012
    scratch = ("u",)
    seen = []  # noqa: RUF012  # the shape of each stack

    @property
    def passes(self):
        whole = Whole(self.normalise, reads=("u", "v"), writes=("u", "v"), stacked=True)
        return Update(self.accumulate), whole, Update(self.update)

    def accumulate(self, xp, k, x, g, s):
        s.u = s.m = self.betas[0] * s.m + (1 - self.betas[0]) * g
        return x

    def normalise(self, xp, k, x, g, s):
        self.seen.append(tuple(x.shape))
        u = s.u / (xp.sqrt(xp.sum(s.u * s.u, axis=(1, 2), keepdims=True)) + 1e-7)
        for _ in range(5):
            gram = xp.matmul(u, u.mT)
            u = 3.4445 * u + xp.matmul(-4.775 * gram + 2.0315 * xp.matmul(gram, gram), u)
        s.v = self.betas[1] * s.v + (1 - self.betas[1]) * xp.mean(u * u, axis=2, keepdims=True)
        u = u / (xp.sqrt(s.v) + 1e-8)
        s.u = 0.2 * u / xp.sqrt(xp.mean(u * u, axis=(1, 2), keepdims=True))
        return x

    def update(self, xp, k, x, g, s):
        return x - k.lr * s.u
