"""Rules that treat a weight as a matrix. Kernels run their elementwise passes, and the array library the rest."""

from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from itertools import accumulate, pairwise
from math import inf, prod

from trackopt._protocol.rule import LearningRate
from trackopt._recipe.axes import Axes
from trackopt._recipe.checks import is_known_nonzero, require, require_count, require_one_of
from trackopt._recipe.passes import Factors, Numbers, Pass, Scope, Sums, Update, Whole
from trackopt._recipe.recipe import Shape, Slot
from trackopt.backends.arrays import Array, Namespace, adapter_for
from trackopt.rules._layouts import DataFormat, GivenAxes, Matrices, axes_by_name, axes_in_format, reshaped
from trackopt.rules._linalg import diagonals, eigenbasis, improved_basis, orthogonalised, reordered, transposed
from trackopt.rules._parts import MOMENTS, Decayed, Moments, bias

_ROUTING = (
    "Muon is for hidden matrices. In torch, give the optimizer the model in place of its parameters, and the others "
    "go to AdamW. Elsewhere, choose each leaf's rule with trackopt.Routed"
)
_SCALES = {  # of the step, from a matrix's outputs and inputs
    "original": lambda outputs, inputs: max(1, outputs / inputs) ** 0.5,
    "match_rms_adamw": lambda outputs, inputs: 0.2 * max(outputs, inputs) ** 0.5,
    "spectral_unclamped": lambda outputs, inputs: (outputs / inputs) ** 0.5,
}


class OnMatrices(Decayed):
    decoupled_weight_decay = True

    def why_unfit(self, x: Array) -> str | None:
        return "it is complex, and the rule is for real matrices" if adapter_for(x).is_complex(x) else None


class WithAxes(OnMatrices):
    """A rule that is told each weight's input and output axes, or finds them from the weight's name and shape."""

    axes: GivenAxes
    data_format: DataFormat | None

    def check(self) -> None:
        super().check()
        require_one_of("data_format", self.data_format, (None, "channels_first", "channels_last"))
        if not (self.axes is None or isinstance(self.axes, Axes) or callable(self.axes)):
            raise TypeError(f"axes must be a trackopt.Axes or a function of a path and its array, not {self.axes!r}")

    def axes_of(self, path: str, x: Array) -> Axes:
        axes = None
        if x.ndim > 1:
            axes = self.axes(path, x) if callable(self.axes) else self.axes
        if not (axes is None or isinstance(axes, Axes)):
            raise ValueError(f"the function given as axes returned {axes!r}, and not a trackopt.Axes or None")
        if self.data_format and (axes is None or getattr(axes, "is_a_default", False)):
            return axes_in_format(x.ndim, self.data_format)
        return axes or axes_by_name(path, tuple(x.shape))


@dataclass(frozen=True)
class Muon(WithAxes):
    """Muon (Jordan et al., 2024), for the hidden matrices and convolutions of a network.

        m = momentum*m + (1-momentum)*g
        u = momentum*m + (1-momentum)*g,  or without Nesterov  u = m
        u /= |u|;  then ns_steps times:  u = (a + b*u@u' + c*(u@u')^2) @ u
        x -= lr*scale*u

    Args:
        lr: The step size.
        weight_decay: Subtracts `lr*weight_decay*x` from the parameters.
        momentum: The share of `m` that is kept.
        nesterov: Whether to use Nesterov momentum.
        ns_coefficients: The coefficients `(a, b, c)` of the Newton-Schulz iteration.
        eps: A lower limit on the norm `|u|`, which keeps the divisor above 0.
        ns_steps: The number of Newton-Schulz steps.
        adjust_lr_fn: How `scale` depends on a matrix's shape. By default it is `sqrt(max(1, outputs/inputs))`. With
            "match_rms_adamw" it is `0.2*sqrt(max(outputs, inputs))`, so that you can reuse AdamW's `lr` and weight
            decay. With "spectral_unclamped" it is `sqrt(outputs/inputs)`.
        ns_dtype: The precision of the iteration. None keeps full precision, so that all back ends agree. "bfloat16" is
            what torch uses, and is several times as fast on hardware that supports it. `trackopt.torch.Muon`
            defaults to "bfloat16".
        axes: Which axes of a weight are its inputs, and which its outputs. Give one `Axes` for all weights, or a
            function `axes(path, x)` that returns an `Axes` or None for each.
        data_format: The layout of a weight that has no `axes`. Its outputs are on its first axis with
            "channels_first", as in torch, and on its last with "channels_last", as in Flax. All other axes are its
            inputs. By default a leaf named "kernel" has Flax's layout, and other leaves have torch's.
        maximize: Whether to maximize the objective instead of minimizing it.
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
    axes: GivenAxes = field(default=None, metadata={"is_group_option": False})
    data_format: DataFormat | None = None
    maximize: bool = False

    slots = {"m": "mean"}  # noqa: RUF012

    @property
    def scratch(self) -> dict[str, str | None]:
        return {"u": self.ns_dtype}

    @property
    def passes(self) -> tuple[Pass, ...]:
        orthogonalise = Whole(self.orthogonalise, copy=False, reads=("u",), writes=("u",), stacked=True)
        return Update(self.look_ahead), orthogonalise, Update(self.update)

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
            require(f"ns_coefficients[{place}]", coefficient, low=0 if place == 0 else -inf, bounds="()")
        require_one_of("adjust_lr_fn", self.adjust_lr_fn, (None, *_SCALES))
        require_one_of("ns_dtype", self.ns_dtype, (None, "bfloat16"))

    def why_unfit(self, x: Array) -> str | None:
        return f"it has the shape {tuple(x.shape)}. {_ROUTING}" if x.ndim < 2 else super().why_unfit(x)

    def blended(self, m: Array, x: Array, g: Array) -> Array:
        return self.momentum * m + (1 - self.momentum) * self.gradient(x, g)

    def look_ahead(self, xp: Namespace, k: Scope, x: Array, g: Array, s: Scope) -> Array:
        m = self.blended(s.m, x, g)  # the last pass stores it, in place
        s.u = self.blended(m, x, g) if self.nesterov else m
        return x

    def orthogonalise(self, xp: Namespace, k: Scope, x: Array, g: Array, s: Scope) -> Array:
        if prod(x.shape):
            matrices = Matrices(x.shape[1:], k.axes)
            u, side = matrices.of(xp, s.u), matrices.output_side
            if isinstance(k.axes.parts, int):
                u = self.orthogonal(xp, u, side)
            else:
                cuts = [slice(*ends) for ends in pairwise([0, *accumulate(k.axes.parts)])]
                parts = [u[:, :, cut] if side else u[:, cut, :] for cut in cuts]
                u = xp.concat([self.orthogonal(xp, part, side) for part in parts], axis=1 + side)
            s.u = matrices.as_weights(xp, u)
        return x

    def orthogonal(self, xp: Namespace, u: Array, output_side: int) -> Array:
        n_outputs, n_inputs = u.shape[1 + output_side], u.shape[2 - output_side]
        scale = _SCALES[self.adjust_lr_fn or "original"](n_outputs, n_inputs)
        return orthogonalised(xp, u, self.ns_coefficients, self.ns_steps, self.eps, scale)

    def update(self, xp: Namespace, k: Scope, x: Array, g: Array, s: Scope) -> Array:
        s.m = self.blended(s.m, x, g)
        return self.decayed(k, x) - k.lr * s.u


@dataclass(frozen=True)
class SOAP(WithAxes, Moments):
    """Adam in the eigenbasis of Shampoo's preconditioner (Vyas et al., 2024). It leaves vectors unrotated.

        r = QL' @ g @ QR;  m = b1*m + (1-b1)*r;  v = b2*v + (1-b2)*r*r
        x -= lr*sqrt(1 - b2^t)/(1 - b1^t) * QL @ (m/(sqrt(v) + eps)) @ QR'
        L = b2*L + (1-b2)*g@g';  R = b2*R + (1-b2)*g'@g

    `QL` and `QR` approximate the eigenvectors of `L` and `R`. As in the authors' code, the first step only computes
    them and does not move the parameters, so `t` counts from the second step.

    Args:
        lr: The step size.
        betas: The decay rates `(b1, b2)` of the moving averages.
        shampoo_beta: The share of `L` and `R` that is kept. With None or -1 it is `b2`.
        eps: A small number that keeps the divisor above 0.
        weight_decay: Subtracts `lr*weight_decay*x` from the parameters, after the step.
        precondition_frequency: The number of steps between updates of `QL` and `QR`.
        max_precond_dim: The longest side of a matrix that is rotated. A side of length `n` needs `2*n*n` stored values.
        precondition_1d: Whether to rotate vectors too.
        axes: The same as in `Muon`, except that the parts of a fused weight must have equal sizes.
        data_format: The same as in `Muon`.
        maximize: Whether to maximize the objective instead of minimizing it.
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
    axes: GivenAxes = field(default=None, metadata={"is_group_option": False})
    data_format: DataFormat | None = None
    maximize: bool = False

    scratch = ("r",)

    @property
    def slots(self) -> dict[str, Slot | str]:
        left, right = (Slot(partial(self.side_shape, side), takes_axes=True) for side in (0, 1))
        return {**MOMENTS, "L": left, "QL": left, "R": right, "QR": right}

    @property
    def passes(self) -> tuple[Pass, ...]:
        whole = partial(Whole, copy=False, stacked=True)
        grams, bases = ("L", "R"), ("QL", "QR")
        return (
            Numbers(self.scalars),
            whole(self.rotate, reads=("g", *grams, *bases), writes=("r", *grams)),
            Update(self.adapt),
            whole(self.rotate_back, reads=("r", *grams, *bases), writes=("r",)),
            whole(self.find_bases, when="first", reads=(*grams, *bases), writes=bases),
            whole(self.turn_bases, when="due", reads=("m", "v", *grams, *bases), writes=("m", "v", *bases)),
            Update(self.update),
        )

    def check(self) -> None:
        super().check()
        if type(self.shampoo_beta) in (int, float) and self.shampoo_beta == -1:
            object.__setattr__(self, "shampoo_beta", None)
        if self.shampoo_beta is not None:
            require("shampoo_beta", self.shampoo_beta, 0, 1)
        require_count("precondition_frequency", self.precondition_frequency)
        require_count("max_precond_dim", self.max_precond_dim, least=0)

    def axes_of(self, path: str, x: Array) -> Axes:
        axes = super().axes_of(path, x).for_shape(x.shape)
        if not isinstance(axes.parts, int):
            raise ValueError(f"the parts of {axes} differ in size, and SOAP takes only equal ones")
        return axes

    def side_shape(self, side: int, shape: Shape, axes: Axes) -> Shape:
        """The shape of the square slots of one side. They are empty if that side is not rotated."""
        matrices = Matrices(shape, axes)
        n = matrices.sides[side]
        is_plain_vector = len(shape) <= 1 and not self.precondition_1d
        if is_plain_vector or 0 in shape or not 1 < n <= self.max_precond_dim:
            return 0, 0
        return (n, n) if matrices.is_single else (matrices.count, n, n)

    def scalars(self, xp: Namespace, k: Scope) -> None:
        t = xp.maximum(k.t - 1, 1.0)
        k.first = k.t == 1
        k.due = (k.t > 1) & (t % self.precondition_frequency == 0)
        k.step = k.lr * bias(xp, self.betas[1], t) ** 0.5 / bias(xp, self.betas[0], t)

    def rotate(self, xp: Namespace, k: Scope, x: Array, g: Array, s: Scope) -> Array:
        s.r = self.gradient(x, g)
        if _is_used(s.L) or _is_used(s.R):
            matrices, product = Matrices(g.shape[1:], k.axes), adapter_for(g).multiplier(g)
            r = matrices.of(xp, s.r)
            beta = self.betas[1] if self.shampoo_beta is None else self.shampoo_beta
            if _is_used(s.L):
                gram = product(r, transposed(xp, r), _as_stack(xp, s.L), beta, 1 - beta, is_symmetric=True)
                s.L = reshaped(xp, gram, s.L.shape)
            if _is_used(s.R):
                gram = product(transposed(xp, r), r, _as_stack(xp, s.R), beta, 1 - beta, is_symmetric=True)
                s.R = reshaped(xp, gram, s.R.shape)
            s.r = matrices.as_weights(xp, _rotated(xp, r, s))
        return x

    def adapt(self, xp: Namespace, k: Scope, x: Array, g: Array, s: Scope) -> Array:
        self.average(xp.where(k.first, 0.0, s.r), s)
        s.r = s.m / (xp.sqrt(s.v) + self.eps)
        return x

    def rotate_back(self, xp: Namespace, k: Scope, x: Array, g: Array, s: Scope) -> Array:
        if _is_used(s.L) or _is_used(s.R):
            matrices = Matrices(x.shape[1:], k.axes)
            r = _rotated(xp, matrices.of(xp, s.r), s, back=True)
            # Rounding leaks a little into a row or a column that has never had a gradient, and Adam would magnify that.
            if _is_used(s.L):
                r = r * xp.astype(transposed(xp, diagonals(xp, _as_stack(xp, s.L))) != 0, r.dtype)
            if _is_used(s.R):
                r = r * xp.astype(diagonals(xp, _as_stack(xp, s.R)) != 0, r.dtype)
            s.r = matrices.as_weights(xp, r)
        return x

    def find_bases(self, xp: Namespace, k: Scope, x: Array, g: Array, s: Scope) -> Array:
        if _is_used(s.L):
            s.QL = reshaped(xp, eigenbasis(xp, _as_stack(xp, s.L)), s.L.shape)
        if _is_used(s.R):
            s.QR = reshaped(xp, eigenbasis(xp, _as_stack(xp, s.R)), s.R.shape)
        return x

    def turn_bases(self, xp: Namespace, k: Scope, x: Array, g: Array, s: Scope) -> Array:
        if _is_used(s.L) or _is_used(s.R):
            matrices = Matrices(x.shape[1:], k.axes)
            m, v = _rotated(xp, matrices.of(xp, s.m), s, back=True), matrices.of(xp, s.v)
            if _is_used(s.L):
                basis, order = improved_basis(xp, _as_stack(xp, s.L), _as_stack(xp, s.QL))
                s.QL, v = reshaped(xp, basis, s.QL.shape), reordered(xp, v, order, axis=1)
            if _is_used(s.R):
                basis, order = improved_basis(xp, _as_stack(xp, s.R), _as_stack(xp, s.QR))
                s.QR, v = reshaped(xp, basis, s.QR.shape), reordered(xp, v, order, axis=2)
            s.m, s.v = matrices.as_weights(xp, _rotated(xp, m, s)), matrices.as_weights(xp, v)
        return x

    def update(self, xp: Namespace, k: Scope, x: Array, g: Array, s: Scope) -> Array:
        # The first call moves nothing, but a gradient that is not finite must show.
        return xp.where(k.first, x + 0 * g, self.decayed(k, x - k.step * s.r))


def _is_used(side: Array) -> bool:
    return side.shape[-1] > 0


def _as_stack(xp: Namespace, side: Array) -> Array:
    """One of SOAP's square slots as a flat stack, with an entry for each of the weights' matrices."""
    return reshaped(xp, side, (prod(side.shape[:-2]), *side.shape[-2:]))


def _rotated(xp: Namespace, a: Array, s: Scope, back: bool = False) -> Array:
    """`QL' @ a @ QR`, or `QL @ a @ QR'` to go back."""
    product = adapter_for(a).multiplier(a)
    if _is_used(s.QL):
        a = product(_as_stack(xp, s.QL) if back else transposed(xp, _as_stack(xp, s.QL)), a)
    if _is_used(s.QR):
        a = product(a, transposed(xp, _as_stack(xp, s.QR)) if back else _as_stack(xp, s.QR))
    return a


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
        eps: The pair `(eps1, eps2)`. If `eps1` is None, it is the machine epsilon of float32, or of float64 for
            parameters in float64.
        d: The largest `rms(u)` that is not clipped.
        weight_decay: Subtracts `lr*weight_decay*x` from the parameters.
        maximize: Whether to maximize the objective instead of minimizing it.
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
        return (
            Numbers(self.scalars),
            Whole(self.factor, copy=False, reads=("g", "row", "col"), stacked=True),
            Sums(self.sums, "tensor"),
            Numbers(self.settle),
            Update(self.update),
        )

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
        if x.ndim > 2 and prod(x.shape):  # the first axis is the stack's
            of_rows, of_columns = adapter_for(g).mean_squares(g)
            s.row = s.row + k.fresh * (of_rows - s.row)
            s.col = s.col + k.fresh * (of_columns - s.col)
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
