"""Measures how far a run is from the reference's, step by step."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from trackopt._state.codecs import PARAMS, arithmetic_dtype
from trackopt.backends.arrays import Array
from trackopt.backends.arrays.layout import HALF
from trackopt.testing._agreement.trajectory import Snapshot, Trajectory, flat_on_host, is_host_entry

TOLERANCES = {"float64": 1e-10, "float32": 1e-4, "float16": 1e-4, "bfloat16": 1e-4}
"""The largest error that counts as agreement, relative to how far the parameters or the slot have moved.

Half precision has float32's, because its arithmetic is float32 and a weight is compared with its residual.
"""
_EPS = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}

_BLOCK = 2**18  # values that are compared at a time
_VALUES_PER_TIPPED_CODE = 1000  # in compact storage, a last bit may tip one of so many values over to the next code


class _Difference(NamedTuple):
    """One element of an array, in the run and in the reference."""

    size: float
    position: int  # in the flattened array
    found: float
    expected: float


class _ArrayComparison(NamedTuple):
    worst: _Difference | None  # None for an empty array
    moved: float  # the furthest that an element of the reference has gone from its start
    largest: float  # the reference's largest magnitude


def largest_error(run: Trajectory, expected: Iterator[Snapshot], steps: int) -> float:
    """The largest error over all steps. It raises at the first one above the tolerance.

    Beside the start, it holds only one step of each run at a time.
    """
    found = run.snapshots(steps, check=True)
    start = next(expected)
    worst = _compare_step(run, next(found), start, start)
    for _ in range(steps):
        worst = max(worst, _compare_step(run, next(found), next(expected), start))
    return worst


def _compare_step(run: Trajectory, found: Snapshot, expected: Snapshot, start: Snapshot) -> float:
    if found.keys() != expected.keys():
        raise run.failure(min(found.keys() ^ expected.keys()), "is in one run and not in the other")
    comparisons = {name: _compare_array(run, name, found[name], expected[name], start[name]) for name in expected}
    moved: dict[str, float] = defaultdict(float)
    for name, comparison in comparisons.items():
        moved[_family(name)] = max(moved[_family(name)], comparison.moved)
    tolerance, worst = TOLERANCES[run.dtype], 0.0
    for name, comparison in comparisons.items():
        difference = comparison.worst
        if difference is None:
            continue
        scale = float(moved[_family(name)] + _rounding(run, name) / tolerance * comparison.largest)
        relative = float(difference.size) / (scale or 1.0)
        if relative > tolerance:
            index = [int(i) for i in np.unravel_index(difference.position, tuple(expected[name].shape))]
            raise run.failure(
                f"{name}{index}" if index else name,
                f"is {difference.found:.12g}, but {difference.expected:.12g} on the NumPy reference "
                f"(error {relative:.2g}, tolerance {tolerance:g})",
            )
        worst = max(worst, relative)
    return worst


def _compare_array(run: Trajectory, name: str, found: Array, expected: Array, start: Array) -> _ArrayComparison:
    if tuple(found.shape) != tuple(expected.shape):
        raise run.failure(name, f"has shape {tuple(found.shape)}, not {tuple(expected.shape)}")
    differences = []
    moved, largest, offset = 0.0, 0.0, 0
    for values, wanted, first in zip(_blocks(found), _blocks(expected), _blocks(start), strict=True):
        if not np.isfinite(wanted).all():
            raise run.failure(name, "is not finite on the reference, so nothing can be compared")
        moved = max(moved, abs(wanted - first).max())
        largest = max(largest, abs(wanted).max())
        errors = np.nan_to_num(abs(values - wanted), nan=np.inf)
        at = int(errors.argmax())
        if run.problem.is_compact and len(errors) > _VALUES_PER_TIPPED_CODE and np.isfinite(errors[at]):
            excused = len(errors) // _VALUES_PER_TIPPED_CODE
            at = int(errors.argsort()[-1 - excused])
        differences.append(_Difference(errors[at], offset + at, found=values[at], expected=wanted[at]))
        offset += len(values)
    return _ArrayComparison(max(differences, default=None), moved, largest)


def _rounding(run: Trajectory, name: str) -> float:
    """The share of an array's largest value by which rounding alone may have changed it."""
    rounding = (run.step_number + 1) * _EPS[arithmetic_dtype(run.dtype)]  # each step may round the other way
    if name.startswith("eval_params"):  # it is also rounded to the parameters' dtype
        rounding += _EPS[run.dtype]
    if run.problem.is_compact and run.dtype in HALF and name.startswith(PARAMS):
        rounding += run.step_number * _EPS[run.dtype] / 256  # one code of an 8-bit residual
    return rounding


def _family(name: str) -> str:
    """The arrays whose movement is pooled, since one element can stand still by chance.

    These are all the parameters, or one slot of all leaves.
    """
    if is_host_entry(name):
        return name
    kind, _, key = name.partition("/")
    return f"state/{key.partition('/')[0]}" if kind == "state" else kind


def _blocks(array: Array) -> Iterator[np.ndarray]:
    flat = flat_on_host(array)
    return (flat[first : first + _BLOCK].astype(np.float64) for first in range(0, len(flat), _BLOCK))
