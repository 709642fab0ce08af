"""Rules that treat a weight as a matrix. Kernels run their elementwise passes, and the array library the rest."""

from dataclasses import KW_ONLY, dataclass
from functools import partial
from math import inf, prod
from typing import Literal

from trackopt._protocol.rule import LearningRate
from trackopt._recipe.checks import is_known_nonzero, require, require_count, require_one_of
from trackopt._recipe.passes import Factors, Numbers, Pass, Scope, Sums, Update, Whole
from trackopt._recipe.recipe import Shape, Slot
from trackopt.backends.arrays import Array, Namespace, adapter_for
from trackopt.rules._linalg import eigenbasis, improved_basis, matrix_shape, orthogonalised
from trackopt.rules._parts import MOMENTS, Decayed, Moments, bias

DataFormat = Literal["channels_first", "channels_last"]
_FORMATS = ("channels_first", "channels_last")
_ROUTING = """Muon is for hidden matrices. Send vectors, and what your model calls its embeddings and head, to AdamW:
    def by(name, x): return x.ndim > 1 and not any(word in name for word in ("emb", "wte", "wpe", "head"))
    rules = {True: trackopt.Muon(adjust_lr_fn="match_rms_adamw", ns_dtype="bfloat16"), False: trackopt.AdamW()}
    optimizer = trackopt.torch.Optimizer(model, trackopt.Routed(rules, by))"""


class OnMatrices(Decayed):
    decoupled_weight_decay = True

    def why_unfit(self, x: Array) -> str | None:
        return "it is complex, and the rule is for real matrices" if adapter_for(x).is_complex(x) else None


@dataclass(frozen=True)
class Muon(OnMatrices):
    """Muon (Jordan et al., 2024), for the hidden matrices and convolutions of a network.

        m = momentum*m + (1-momentum)*g
        u = momentum*m + (1-momentum)*g,  or without Nesterov  u = m
        u /= |u|;  then ns_steps times:  u = (a + b*u@u' + c*(u@u')^2) @ u
        x -= lr*scale*u

    Args:
        lr: The step size.
        weight_decay: Subtracts `lr*weight_decay*x` from the parameters.
        momentum: The share of `m` that is kept.
        nesterov: Look one step ahead.
        ns_coefficients: `(a, b, c)`.
        eps: The least `|u|` to divide by.
        ns_steps: The steps of the Newton-Schulz iteration.
        adjust_lr_fn: By default `scale` is `sqrt(max(1, outputs/inputs))`. With "match_rms_adamw" it is
            `0.2*sqrt(max(outputs, inputs))`, so that AdamW's `lr` and decay fit.
        ns_dtype: The iteration's precision. "bfloat16" is torch's, and several times as fast on hardware that has
            it. None keeps full precision, so that backends agree. `trackopt.torch.Muon` has the first as its default.
        data_format: Where a weight's outputs are: on its first axis as in torch, or its last as in Flax. It is about
            the shape, and not about torch's memory formats.
        maximize: Climb the gradient.
    """

    lr: LearningRate = 1e-3
    weight_decay: float = 0.1
    momentum: float = 0.95
    nesterov: bool = True
    ns_coefficients: tuple[float, ...] = (3.4445, -4.775, 2.0315)
    eps: float = 1e-7
    ns_steps: int = 5
    adjust_lr_fn: str | None = None
    _: KW_ONLY
    ns_dtype: str | None = None
    data_format: DataFormat = "channels_first"
    maximize: bool = False

    slots = {"m": "mean"}  # noqa: RUF012
    scratch = ("u",)

    @property
    def passes(self) -> tuple[Pass, ...]:
        return Update(self.look_ahead), Whole(self.orthogonalise, copy=False), Update(self.update)

    @property
    def has_momentum(self) -> bool:
        return is_known_nonzero(self.momentum)

    def check(self) -> None:
        super().check()
        require("momentum", self.momentum, 0, 1)
        require("eps", self.eps, bounds="()")
        require("ns_steps", require_count("ns_steps", self.ns_steps, least=0), high=100)
        if not isinstance(self.ns_coefficients, tuple) or len(self.ns_coefficients) != 3:
            raise ValueError(f"ns_coefficients must be 3 numbers, not {self.ns_coefficients!r}")
        for place, coefficient in enumerate(self.ns_coefficients):
            require(f"ns_coefficients[{place}]", coefficient, -inf if place else 0, bounds="()")
        require_one_of("adjust_lr_fn", self.adjust_lr_fn, (None, "original", "match_rms_adamw"))
        require_one_of("ns_dtype", self.ns_dtype, (None, "bfloat16"))
        require_one_of("data_format", self.data_format, _FORMATS)

    def why_unfit(self, x: Array) -> str | None:
        return f"it has the shape {tuple(x.shape)}. {_ROUTING}" if x.ndim < 2 else super().why_unfit(x)

    def blended(self, m: Array, x: Array, g: Array) -> Array:
        return self.momentum * m + (1 - self.momentum) * self.gradient(x, g)

    def look_ahead(self, xp: Namespace, k: Scope, x: Array, g: Array, s: Scope) -> Array:
        m = self.blended(s.m, x, g)  # the last pass stores it, in place
        s.u = self.blended(m, x, g) if self.nesterov else m
        return x

    def orthogonalise(self, xp: Namespace, k: Scope, x: Array, g: Array, s: Scope) -> Array:
        shape = matrix_shape(x.shape, self.data_format)
        if prod(shape):
            outputs, inputs = shape if self.data_format == "channels_first" else shape[::-1]
            scale = 0.04 * max(shape) if self.adjust_lr_fn == "match_rms_adamw" else max(1, outputs / inputs)
            u = xp.reshape(s.u, shape)
            u = orthogonalised(xp, u, self.ns_coefficients, self.ns_steps, self.eps, self.ns_dtype)
            s.u = xp.reshape(scale**0.5 * u, x.shape)
        return x

    def update(self, xp: Namespace, k: Scope, x: Array, g: Array, s: Scope) -> Array:
        s.m = self.blended(s.m, x, g)
        return self.decayed(k, x) - k.lr * s.u


@dataclass(frozen=True)
class SOAP(OnMatrices, Moments):
    """Adam in the eigenbasis of Shampoo's preconditioner (Vyas et al., 2024). It leaves vectors unrotated.

        r = QL' @ g @ QR;  m = b1*m + (1-b1)*r;  v = b2*v + (1-b2)*r*r
        x -= lr*sqrt(1 - b2^t)/(1 - b1^t) * QL @ (m/(sqrt(v) + eps)) @ QR'
        L = b2*L + (1-b2)*g@g';  R = b2*R + (1-b2)*g'@g

    `QL` and `QR` follow the eigenvectors of `L` and `R`. As in the authors' code, the first call only finds them,
    and `t` counts from the second.

    Args:
        lr: The step size.
        betas: `(b1, b2)`.
        shampoo_beta: The share of `L` and `R` that is kept. None or -1 takes `b2`.
        eps: Keeps the divisor above 0.
        weight_decay: Subtracts `lr*weight_decay*x` from the parameters, after the step.
        precondition_frequency: The steps between updates of `QL` and `QR`.
        max_precond_dim: A longer side is not rotated. A side of `n` stores `2*n*n` values.
        precondition_1d: Rotate vectors too.
        data_format: Where a convolution's outputs are: on its first axis as in torch, or its last as in Flax.
        maximize: Climb the gradient.
    """

    lr: LearningRate = 3e-3
    betas: tuple[float, ...] = (0.95, 0.95)
    shampoo_beta: float | None = None
    eps: float = 1e-8
    weight_decay: float = 0.01
    precondition_frequency: int = 10
    max_precond_dim: int = 10_000
    _: KW_ONLY
    precondition_1d: bool = False
    data_format: DataFormat = "channels_first"
    maximize: bool = False

    scratch = ("r",)

    @property
    def slots(self) -> dict[str, Slot | str]:
        left, right = (Slot(partial(self.side_shape, axis)) for axis in (0, 1))
        return {**MOMENTS, "L": left, "QL": left, "R": right, "QR": right}

    @property
    def passes(self) -> tuple[Pass, ...]:
        whole = partial(Whole, copy=False)
        step = Numbers(self.scalars), whole(self.rotate), Update(self.adapt), whole(self.rotate_back)
        return *step, whole(self.find_bases, when="first"), whole(self.turn_bases, when="due"), Update(self.update)

    def check(self) -> None:
        super().check()
        if type(self.shampoo_beta) in (int, float) and self.shampoo_beta == -1:
            object.__setattr__(self, "shampoo_beta", None)
        if self.shampoo_beta is not None:
            require("shampoo_beta", self.shampoo_beta, 0, 1)
        require_count("precondition_frequency", self.precondition_frequency)
        require_count("max_precond_dim", self.max_precond_dim, least=0)
        require_one_of("data_format", self.data_format, _FORMATS)

    def side_shape(self, axis: int, shape: Shape) -> Shape:
        n = matrix_shape(shape, self.data_format)[axis]
        is_rotated = (len(shape) > 1 or self.precondition_1d) and 1 < n <= self.max_precond_dim and 0 not in shape
        return (n, n) if is_rotated else (0, 0)

    def rotated(self, xp: Namespace, a: Array, left: Array, right: Array) -> Array:
        matrix = xp.reshape(a, matrix_shape(a.shape, self.data_format))
        matrix = xp.matmul(left.T, matrix) if left.shape[0] else matrix
        return xp.reshape(xp.matmul(matrix, right) if right.shape[0] else matrix, a.shape)

    def scalars(self, xp: Namespace, k: Scope) -> None:
        t = xp.maximum(k.t - 1, 1.0)
        k.first, k.due = k.t == 1, (k.t > 1) & (t % self.precondition_frequency == 0)
        k.step = k.lr * bias(xp, self.betas[1], t) ** 0.5 / bias(xp, self.betas[0], t)

    def rotate(self, xp: Namespace, k: Scope, x: Array, g: Array, s: Scope) -> Array:
        s.r = self.rotated(xp, self.gradient(x, g), s.QL, s.QR)
        g = xp.reshape(g, matrix_shape(x.shape, self.data_format))
        beta = self.betas[1] if self.shampoo_beta is None else self.shampoo_beta
        if s.L.shape[0]:
            s.L = beta * s.L + xp.matmul((1 - beta) * g, g.T)
        if s.R.shape[0]:
            s.R = beta * s.R + xp.matmul(g.T, (1 - beta) * g)
        return x

    def adapt(self, xp: Namespace, k: Scope, x: Array, g: Array, s: Scope) -> Array:
        self.average(xp.where(k.first, 0.0, s.r), s)
        s.r = s.m / (xp.sqrt(s.v) + self.eps)
        return x

    def rotate_back(self, xp: Namespace, k: Scope, x: Array, g: Array, s: Scope) -> Array:
        s.r = self.rotated(xp, s.r, s.QL.T, s.QR.T)
        return x

    def find_bases(self, xp: Namespace, k: Scope, x: Array, g: Array, s: Scope) -> Array:
        s.QL, s.QR = (eigenbasis(xp, gram) if gram.shape[0] else gram for gram in (s.L, s.R))
        return x

    def turn_bases(self, xp: Namespace, k: Scope, x: Array, g: Array, s: Scope) -> Array:
        m, v = self.rotated(xp, s.m, s.QL.T, s.QR.T), xp.reshape(s.v, matrix_shape(x.shape, self.data_format))
        if s.L.shape[0]:
            s.QL, order = improved_basis(xp, s.L, s.QL)
            v = xp.take(v, order, axis=0)
        if s.R.shape[0]:
            s.QR, order = improved_basis(xp, s.R, s.QR)
            v = xp.take(v, order, axis=1)
        s.m, s.v = self.rotated(xp, m, s.QL, s.QR), xp.reshape(v, x.shape)
        return x

    def update(self, xp: Namespace, k: Scope, x: Array, g: Array, s: Scope) -> Array:
        # The first call moves nothing, but a gradient that is not finite must show.
        return xp.where(k.first, x + 0 * g, self.decayed(k, x - k.step * s.r))


@dataclass(frozen=True)
class Adafactor(OnMatrices):
    """Adafactor (Shazeer and Stern, 2018), in torch's form. It stores a row and a column for each matrix.

        row += t^beta2_decay * (mean(g*g, axis=-1) - row);  col likewise, over axis -2
        v = row*col/max(mean(row), eps1)        (a vector keeps its own average of g*g)
        u = g/max(sqrt(v), eps1)
        x -= min(lr, 1/sqrt(t)) * max(rms(x), eps2) * u/max(1, rms(u)/d)

    Args:
        lr: The largest step, relative to the size of a tensor's values.
        beta2_decay: The power of `t` that gives a new gradient's share.
        eps: `(eps1, eps2)`. An `eps1` of None is the precision of float32, or of float64 for such parameters.
        d: The largest `rms(u)` that is not clipped.
        weight_decay: Subtracts `lr*weight_decay*x` from the parameters.
        maximize: Climb the gradient.
    """

    lr: LearningRate = 1e-2
    beta2_decay: float = -0.8
    eps: tuple[float | None, float] = (None, 1e-3)
    d: float = 1.0
    weight_decay: float = 0.0
    _: KW_ONLY
    maximize: bool = False

    slots = {  # noqa: RUF012
        "row": Slot(lambda shape: (*shape[:-1], 1) if len(shape) > 1 else (0,)),
        "col": Slot(lambda shape: (*shape[:-2], 1, shape[-1]) if len(shape) > 1 else (0,)),
        "v": Slot(lambda shape: (0,) if len(shape) > 1 else shape, is_all_or_nothing=True),
    }
    scratch = ("row_root", "col_root", "floor")

    @property
    def passes(self) -> tuple[Pass, ...]:
        factors = Numbers(self.scalars), Whole(self.factor, copy=False)
        return *factors, Sums(self.sums, "tensor"), Numbers(self.settle), Update(self.update)

    def check(self) -> None:
        super().check()
        require("beta2_decay", self.beta2_decay, -inf, 0, "(]")
        require("d", self.d, 1)
        if not isinstance(self.eps, tuple) or len(self.eps) != 2:
            raise ValueError(f"eps must be a pair (eps1, eps2), not {self.eps!r}")
        require("eps[0]", 0 if self.eps[0] is None else self.eps[0])
        require("eps[1]", self.eps[1])

    def scalars(self, xp: Namespace, k: Scope) -> None:
        k.fresh = k.t**self.beta2_decay

    def factor(self, xp: Namespace, k: Scope, x: Array, g: Array, s: Scope) -> Array:
        s.floor = float(xp.finfo(x.dtype).eps) if self.eps[0] is None else self.eps[0]
        s.row_root = s.col_root = 1.0
        if x.ndim > 1 and prod(x.shape):
            of_rows, of_columns = adapter_for(g).mean_squares(g)
            s.row, s.col = s.row + k.fresh * (of_rows - s.row), s.col + k.fresh * (of_columns - s.col)
            s.row_root = xp.sqrt(s.row / xp.maximum(xp.mean(s.row, axis=-2, keepdims=True), s.floor))
            s.col_root = xp.sqrt(s.col)
        return x

    def direction(self, xp: Namespace, k: Scope, x: Array, g: Array, s: Scope) -> Array:
        if hasattr(s, "v"):  # x is a vector
            s.v = s.v + k.fresh * (g * g - s.v)
            return self.gradient(x, g) / xp.maximum(xp.sqrt(s.v), s.floor)
        return self.gradient(x, g) / xp.maximum(s.row_root * s.col_root, s.floor)

    def sums(self, xp: Namespace, k: Scope, x: Array, g: Array, s: Scope) -> Factors:
        u = self.direction(xp, k, x, g, s)
        return {"xx": (x, x), "uu": (u, u), "size": (1.0, 1.0)}

    def settle(self, xp: Namespace, k: Scope) -> None:
        x_rms, u_rms = (xp.sqrt(total / xp.maximum(k.size, 1.0)) for total in (k.xx, k.uu))
        k.step = xp.minimum(k.lr, k.t**-0.5) * xp.maximum(x_rms, self.eps[1]) / xp.maximum(u_rms / self.d, 1.0)

    def update(self, xp: Namespace, k: Scope, x: Array, g: Array, s: Scope) -> Array:
        return self.decayed(k, x) - k.step * self.direction(xp, k, x, g, s)
