"""Small calls of an array library's functions, on which it is compared with NumPy."""

import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from trackopt.backends.arrays import Array, Namespace

Call = Callable[[Namespace, Array, Array], Array]
Domain = Callable[[np.ndarray], np.ndarray]


class Probe(NamedTuple):
    """One way to call a function.

    Attributes:
        name: The function's name.
        call: It takes the namespace and two vectors of one length.
        domain: It turns any values into inputs on which libraries must agree.
        n_inputs: How many of the two vectors the call uses.
        form: How the function is called, if not simply on the vectors.
    """

    name: str
    call: Call
    domain: Domain = np.asarray
    n_inputs: int = 1
    form: str = ""


def _small(values: np.ndarray) -> np.ndarray:
    return np.clip(values, -30, 30)


def _small_magnitudes(values: np.ndarray) -> np.ndarray:
    return np.minimum(np.abs(values), 9)


def _near_one(values: np.ndarray) -> np.ndarray:
    """Sums of these neither cancel nor hide a term."""
    return 1 + np.abs(np.tanh(values))


def _with_nan(values: np.ndarray) -> np.ndarray:
    return np.where(values == 0.5, np.nan, values)


_ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "==": operator.eq}
_UNARY: dict[str, Domain] = {
    **dict.fromkeys(["abs", "sign", "isfinite", "isnan", "isinf"], _with_nan),
    **dict.fromkeys(["floor", "ceil", "square", "reciprocal", "tanh", "atan", "zeros_like", "ones_like"], np.asarray),
    **dict.fromkeys(["sqrt", "log", "log1p", "log2", "log10"], np.abs),
    **dict.fromkeys(["exp", "expm1", "sin", "cos"], _small),
    "tan": np.tanh,
}
_BINARY: dict[str, Domain] = {
    **dict.fromkeys(["maximum", "minimum"], _with_nan),
    **dict.fromkeys(["atan2", "hypot", "copysign"], np.asarray),
}
_REDUCTIONS: dict[str, Domain] = {"max": np.asarray, "min": np.asarray, "sum": _near_one, "mean": _near_one}


def probes() -> Iterator[Probe]:
    """The simplest come first, since the later ones use them."""
    yield Probe("zeros", lambda xp, a, b: xp.zeros(a.shape, dtype=a.dtype))
    yield from _operators()
    elementwise = [
        *(Probe(name, partial(_unary, name), domain) for name, domain in _UNARY.items()),
        *(Probe(name, partial(_binary, name), domain, n_inputs=2) for name, domain in _BINARY.items()),
        Probe("where", lambda xp, a, b: xp.where(a < b, a, 2 * b), n_inputs=2),
        Probe("clip", lambda xp, a, b: xp.clip(a, -1.0, 2.0)),
    ]
    yield from elementwise
    yield from (Probe(name, partial(_unary, name), domain) for name, domain in _REDUCTIONS.items())
    yield Probe("all", lambda xp, a, b: xp.all(a < 1e9))
    yield Probe("any", lambda xp, a, b: xp.any(a > 1e9))
    yield Probe("astype", lambda xp, a, b: xp.astype(a, xp.float32))
    yield from _rearrangements()
    for probe in elementwise:
        yield probe._replace(call=partial(_on_rows, probe.call), n_inputs=2, form="as the rows of a matrix")
    for name, domain in _REDUCTIONS.items():
        yield Probe(name, partial(_along_rows, name), domain, n_inputs=2, form="as the rows of a matrix, with axis=1")
    yield from _linear_algebra()


def _operators() -> Iterator[Probe]:
    def on_arrays(function: Callable[[Array, Array], Array], xp: Namespace, a: Array, b: Array) -> Array:
        return function(a, b)

    def on_number(function: Callable[[float, Array], Array], xp: Namespace, a: Array, b: Array) -> Array:
        return function(0.1, a)

    for symbol, function in (_ARITHMETIC | _COMPARISONS).items():
        yield Probe(f"the operator {symbol}", partial(on_arrays, function), n_inputs=2)
    yield Probe("the operator **", partial(on_arrays, operator.pow), _small_magnitudes, n_inputs=2)
    for symbol, function in _ARITHMETIC.items():
        yield Probe(f"the operator {symbol}", partial(on_number, function), _near_one, form="with 0.1 on its left")


def _rearrangements() -> Iterator[Probe]:
    yield Probe("concat", lambda xp, a, b: xp.concat([a, b]), n_inputs=2)
    yield Probe("stack", lambda xp, a, b: xp.stack([a, b], axis=1), n_inputs=2)
    yield Probe("reshape", lambda xp, a, b: xp.reshape(xp.stack([a, b]), (-1, 2)), n_inputs=2)
    yield Probe("permute_dims", lambda xp, a, b: xp.permute_dims(xp.stack([a, b]), (1, 0)), n_inputs=2)
    yield Probe("broadcast_to", lambda xp, a, b: 2 * xp.broadcast_to(a, (2, a.shape[0])))
    yield Probe("flip", lambda xp, a, b: xp.flip(a, axis=0))
    yield Probe("argsort", lambda xp, a, b: xp.argsort(a, stable=True))
    yield Probe("the attribute mT", lambda xp, a, b: xp.stack([a, b]).mT, n_inputs=2)


def _linear_algebra() -> Iterator[Probe]:
    def decomposed(xp: Namespace, a: Array, b: Array) -> Array:
        """The matrix again, from its eigenvectors, whose signs may differ between libraries."""
        values, vectors = xp.linalg.eigh(_positive_definite(xp, a))
        return xp.sum(vectors[:, None, :] * vectors[None, :, :] * values, axis=2)

    def triangle(xp: Namespace, a: Array, b: Array) -> Array:
        return xp.abs(xp.linalg.qr(_positive_definite(xp, a))[1])

    yield Probe("matmul", lambda xp, a, b: xp.matmul(xp.stack([a, b]), b[:, None]), _near_one, n_inputs=2)
    yield Probe("the operator @", lambda xp, a, b: xp.stack([a, b]) @ b[:, None], _near_one, n_inputs=2)
    yield Probe("linalg.eigh", decomposed, _near_one, form="in a symmetric 3 by 3 matrix")
    yield Probe("linalg.qr", triangle, _near_one, form="in a symmetric 3 by 3 matrix")


def _positive_definite(xp: Namespace, a: Array) -> Array:
    own = a[:1]
    return xp.stack([xp.concat([own + 4 * (row + 1) if row == n else own for n in range(3)]) for row in range(3)])


def _unary(name: str, xp: Namespace, a: Array, b: Array) -> Array:
    return getattr(xp, name)(a)


def _binary(name: str, xp: Namespace, a: Array, b: Array) -> Array:
    return getattr(xp, name)(a, b)


def _on_rows(call: Call, xp: Namespace, a: Array, b: Array) -> Array:
    return call(xp, xp.stack([a, b]), xp.stack([b, a]))


def _along_rows(name: str, xp: Namespace, a: Array, b: Array) -> Array:
    return getattr(xp, name)(xp.stack([a, b]), axis=1, keepdims=True)
