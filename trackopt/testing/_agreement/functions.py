"""Compares an array library's functions with NumPy's, one at a time, and shrinks an input on which one differs."""

from bisect import bisect_left
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from trackopt.backends.arrays import adapter_for, to_float64
from trackopt.backends.arrays.layout import ITEMSIZE
from trackopt.backends.arrays.namespace import Differentiable
from trackopt.testing._agreement.compare import TOLERANCES
from trackopt.testing._agreement.probes import Probe, probes
from trackopt.testing._libraries import Library, require_library

_LENGTH = 2**16 + 17  # past the sizes at which libraries change to another loop
_EDGES = [0.0, 1.0, -1.0, 0.5, -0.5, 2.5, -2.5, 1e-13, -1e-13, 1e-18, 1e-7, 30.0, -30.0, 1e12, -1e12]
_SHOWN = 4  # values of an input that are printed


class Finding(NamedTuple):
    """A function that a library lacks, or one that is wrong. `text` says which, and on what input."""

    function: str
    is_lacking: bool
    text: str


class _Result(NamedTuple):
    values: np.ndarray
    dtype: str
    has_changed_input: bool


def is_lack(error: Exception) -> bool:
    """Whether a library has raised this for something that it does not have."""
    is_missing_operator = isinstance(error, TypeError) and str(error).startswith("unsupported operand")
    return is_missing_operator or isinstance(error, AttributeError | NotImplementedError)


def described(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def findings(library: Library, dtype: str) -> Iterator[Finding]:
    """At most one for each function, in float32 or float64. The first wrong function may be the cause of later ones."""
    values, found = _inputs(), set()
    for probe in probes():
        with library.precision(dtype):
            finding = None if probe.name in found else _finding(probe, library, dtype, values)
        if finding is not None:
            found.add(probe.name)
            yield finding


def first_wrong(library: Library, dtype: str) -> Finding | None:
    return next((finding for finding in findings(library, dtype) if not finding.is_lacking), None)


def _inputs() -> np.ndarray:
    """Two rows, which begin with every pair of the edge cases."""
    random = np.random.default_rng(0)
    values = random.normal(size=(2, _LENGTH)) * 10 ** random.uniform(-3, 3, (2, _LENGTH))
    values[:, : len(_EDGES) ** 2] = np.tile(_EDGES, len(_EDGES)), np.repeat(_EDGES, len(_EDGES))
    return values


def _finding(probe: Probe, library: Library, dtype: str, values: np.ndarray) -> Finding | None:
    values = probe.domain(values).astype(dtype)

    def differs(first: int, end: int) -> bool:
        return _difference(probe, library, dtype, values[:, first:end]) is not None

    try:
        if not differs(0, _LENGTH):
            return None
    except Exception as lack:  # `_difference` lets no other error through
        return Finding(probe.name, is_lacking=True, text=described(lack))
    # The shortest failing start of the input, and then the shortest failing end of that.
    end = bisect_left(range(_LENGTH), True, lo=1, key=partial(differs, 0))
    length = bisect_left(range(end), True, lo=1, key=lambda length: differs(end - length, end))
    smallest = values[:, end - length : end]
    difference = _difference(probe, library, dtype, smallest)
    text = f"{probe.name} is wrong in {dtype}: on {_shown(probe, smallest)} it {difference}"
    return Finding(probe.name, is_lacking=False, text=text)


def _shown(probe: Probe, values: np.ndarray) -> str:
    length = values.shape[1]
    size, ending = (f"{length:,} values", ", ...]") if length > _SHOWN else ("the input", "]")
    rows = ["[" + ", ".join(f"{value:.9g}" for value in row[:_SHOWN]) + ending for row in values[: probe.n_inputs]]
    text = f"{size} {' and '.join(rows)}"
    return f"{text}, {probe.form}," if probe.form else text


def _difference(probe: Probe, library: Library, dtype: str, values: np.ndarray) -> str | None:
    """How the library's result differs from NumPy's, if it does. It raises if the library lacks something."""
    expected = _result(probe, require_library("numpy"), dtype, values)
    try:
        found = _result(probe, library, dtype, values)
    except Exception as error:  # whatever a wrong library raises is a finding
        if is_lack(error):
            raise
        return f"raises {described(error)}"
    if found.has_changed_input:
        return "writes into its input"
    if found.values.shape != expected.values.shape:
        return f"gives the shape {found.values.shape}, and NumPy {expected.values.shape}"
    if found.dtype != expected.dtype and expected.dtype in ITEMSIZE:  # a library may choose its integers' width
        return f"gives the dtype {found.dtype}, and NumPy {expected.dtype}"
    least_normal = float(np.finfo(dtype).tiny)  # hardware may flush what is under it
    is_close = np.isclose(found.values, expected.values, TOLERANCES[dtype], least_normal, equal_nan=True)
    if is_close.all():
        return None
    place = int(is_close.argmin())
    where = f" at index {place}" if is_close.size > 1 else ""
    return f"gives {found.values.flat[place]:.9g}{where}, and NumPy {expected.values.flat[place]:.9g}"


def _result(probe: Probe, library: Library, dtype: str, values: np.ndarray) -> _Result:
    a, b = (library.array(row, dtype) for row in values)
    with np.errstate(all="ignore"), library.adapter.context(a):
        result = probe.call(Differentiable(library.adapter), a, b)
        is_unchanged = np.array_equal([to_float64(a), to_float64(b)], values, equal_nan=True)
        return _Result(to_float64(result), adapter_for(result).dtype_name(result), not is_unchanged)
