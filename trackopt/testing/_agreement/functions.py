"""Compares an array library's functions with NumPy's, one at a time, and shrinks an input on which one differs."""

import operator
from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from trackopt.backends.arrays import Array, Namespace, to_float64
from trackopt.backends.arrays.namespace import Differentiable
from trackopt.testing._agreement.compare import TOLERANCES
from trackopt.testing._libraries import Library, require_library

LACKS = (AttributeError, NotImplementedError)  # what a library raises for something that it does not have
_LENGTH = 2**16 + 17  # past the sizes at which libraries change to another loop
_EDGES = [0.0, 1.0, -1.0, 0.5, -0.5, 2.5, -2.5, 1e-13, -1e-13, 1e-18, 1e-7, 30.0, -30.0, 1e12, -1e12]
_SHOWN = 4  # values of an input that are printed
Call = Callable[[Namespace, Array, Array], Array]


class Finding(NamedTuple):
    """A function that a library lacks, or one that is wrong. `text` says which, and on what input."""

    function: str
    is_lacking: bool
    text: str


class _Probe(NamedTuple):
    """`call` takes two vectors of one length. `domain` makes any values fit for it."""

    name: str
    call: Call
    domain: Callable[[np.ndarray], np.ndarray] = np.asarray
    n_inputs: int = 1


def _square(xp: Namespace, a: Array) -> Array:
    """A small positive definite matrix."""
    return xp.stack([xp.concat([a[:1] + 4, a[-1:]]), xp.concat([a[-1:], a[:1] + 8])])


def _near_one(values: np.ndarray) -> np.ndarray:
    """Sums of these neither cancel nor hide a term."""
    return 1 + np.abs(np.tanh(values))


def _probes() -> Iterator[_Probe]:
    """The simplest come first, since the later ones use them."""

    def unary(name: str, xp: Namespace, a: Array, b: Array) -> Array:
        return getattr(xp, name)(a)

    def binary(name: str, xp: Namespace, a: Array, b: Array) -> Array:
        return getattr(xp, name)(a, b)

    def infix(function: Callable[[Array, Array], Array], xp: Namespace, a: Array, b: Array) -> Array:
        return function(a, b)

    symbols = {
        "add": "+",
        "sub": "-",
        "mul": "*",
        "truediv": "/",
        "lt": "<",
        "le": "<=",
        "gt": ">",
        "ge": ">=",
        "eq": "==",
    }
    for name, symbol in symbols.items():
        yield _Probe(f"the operator {symbol}", partial(infix, getattr(operator, name)), n_inputs=2)
    yield _Probe("the operator **", partial(infix, operator.pow), lambda values: np.minimum(np.abs(values), 9), 2)
    for name in (
        "abs",
        "sign",
        "floor",
        "ceil",
        "square",
        "tanh",
        "isfinite",
        "isnan",
        "zeros_like",
        "ones_like",
        "max",
        "min",
    ):
        yield _Probe(name, partial(unary, name))
    for names, domain in (
        ("sqrt log log1p", np.abs),
        ("exp expm1", partial(np.clip, a_min=-30, a_max=30)),
        ("sum mean", _near_one),
    ):
        yield from (_Probe(name, partial(unary, name), domain) for name in names.split())
    yield from (_Probe(name, partial(binary, name), n_inputs=2) for name in ("maximum", "minimum", "atan2"))
    yield _Probe("where", lambda xp, a, b: xp.where(a < b, a, 2 * b), n_inputs=2)
    yield _Probe("clip", lambda xp, a, b: xp.clip(a, -1.0, 2.0))
    yield _Probe("all", lambda xp, a, b: xp.all(a < 1e9))
    yield _Probe("any", lambda xp, a, b: xp.any(a > 1e9))
    yield _Probe("astype", lambda xp, a, b: xp.astype(a, xp.float32))
    yield _Probe("concat", lambda xp, a, b: xp.concat([a, b]), n_inputs=2)
    yield _Probe("stack", lambda xp, a, b: xp.stack([a, b], axis=1), n_inputs=2)
    yield _Probe("reshape", lambda xp, a, b: xp.reshape(xp.stack([a, b]), (-1, 2)), n_inputs=2)
    yield _Probe("permute_dims", lambda xp, a, b: xp.permute_dims(xp.stack([a, b]), (1, 0)), n_inputs=2)
    yield _Probe("flip", lambda xp, a, b: xp.flip(a, axis=0))
    yield _Probe("argsort", lambda xp, a, b: xp.argsort(a, stable=True))
    yield _Probe("matmul", lambda xp, a, b: xp.matmul(xp.stack([a, b]), b[:, None]), _near_one, 2)
    yield _Probe("linalg.eigh", lambda xp, a, b: xp.linalg.eigh(_square(xp, a))[0], _near_one)
    yield _Probe("linalg.qr", lambda xp, a, b: xp.abs(xp.linalg.qr(_square(xp, a))[1]), _near_one)


def _inputs() -> np.ndarray:
    """Two rows, which begin with every pair of the edge cases."""
    random = np.random.default_rng(0)
    values = random.normal(size=(2, _LENGTH)) * 10 ** random.uniform(-3, 3, (2, _LENGTH))
    values[:, : len(_EDGES) ** 2] = np.tile(_EDGES, len(_EDGES)), np.repeat(_EDGES, len(_EDGES))
    return values


def _result(probe: _Probe, library: Library, dtype: str, values: np.ndarray) -> np.ndarray:
    a, b = (library.array(row, dtype) for row in values)
    with np.errstate(all="ignore"), library.adapter.context(a):
        return to_float64(probe.call(Differentiable(library.adapter), a, b))


def _difference(probe: _Probe, library: Library, dtype: str, values: np.ndarray) -> str | None:
    expected = _result(probe, require_library("numpy"), dtype, values)
    try:
        found = _result(probe, library, dtype, values)
    except LACKS:
        raise
    except Exception as error:  # whatever a wrong library raises is a finding
        return f"raises {type(error).__name__}: {error}"
    if found.shape != expected.shape:
        return f"gives the shape {found.shape}, and NumPy {expected.shape}"
    # Hardware may flush what is under the least normal number.
    is_close = np.isclose(found, expected, TOLERANCES[dtype], float(np.finfo(dtype).tiny), equal_nan=True)
    if is_close.all():
        return None
    place = int(is_close.argmin())
    return f"gives {found.flat[place]:.9g}{f' at {place}' * (found.size > 1)}, and NumPy {expected.flat[place]:.9g}"


def _finding(probe: _Probe, library: Library, dtype: str, values: np.ndarray) -> Finding | None:
    values = probe.domain(values).astype(dtype)

    def differs(first: int, end: int) -> bool:
        return _difference(probe, library, dtype, values[:, first:end]) is not None

    try:
        if not differs(0, _LENGTH):
            return None
    except LACKS as error:
        return Finding(probe.name, True, f"{probe.name} is lacking: {error}")
    end = bisect_left(range(_LENGTH), True, lo=1, key=partial(differs, 0))
    length = bisect_left(range(end), True, lo=1, key=lambda length: differs(end - length, end))
    smallest = values[:, end - length : end]
    shown = " and ".join(
        f"[{', '.join(f'{value:.9g}' for value in row[:_SHOWN])}{', ...' * (length > _SHOWN)}]"
        for row in smallest[: probe.n_inputs]
    )
    size = f"{length:,} values" if length > _SHOWN else "the input"
    return Finding(
        probe.name,
        False,
        f"{probe.name} is wrong in {dtype}: on {size} {shown} it {_difference(probe, library, dtype, smallest)}",
    )


def findings(library: Library, dtype: str) -> Iterator[Finding]:
    """For float32 or float64. The first wrong function may be the cause of later ones."""
    values = _inputs()
    for probe in _probes():
        with library.precision(dtype):
            finding = _finding(probe, library, dtype, values)
        if finding is not None:
            yield finding


def first_wrong(library: Library, dtype: str) -> Finding | None:
    return next((finding for finding in findings(library, dtype) if not finding.is_lacking), None)
