"""The numbers `k` of a step, and how a `Numbers` pass runs as it is written.

They are on the host and in float64, unless the arrays' library is tracing one of them, or the step is capturable.
"""

from collections.abc import Hashable, Sequence
from types import SimpleNamespace

import numpy as np

from trackopt._engine.schedule import Scalars, Schedule, Segment, frames_read
from trackopt._recipe.passes import Function, scope, values_of
from trackopt._recipe.recipe import Number
from trackopt._state.codecs import phase_after
from trackopt.backends.arrays import Adapter
from trackopt.backends.arrays.namespace import Differentiable
from trackopt.backends.ir.host import QUIET

Frame = dict[str, Number]
_IS_FLAG = {float: False, np.float64: False, bool: True, np.bool_: True}  # the types that tell without a dtype


def is_flag(value: object) -> bool:
    if isinstance(value, (int, float)):  # torch.compile cannot look for a number's dtype
        return isinstance(value, bool)
    return str(getattr(value, "dtype", "")).endswith("bool")


def is_set(flag: Number) -> bool:
    """Whether a flag on the host is true for any tensor."""
    return flag if type(flag) is bool else bool(np.any(flag))


def kinds_of(operation: Scalars | Segment, frames: Sequence[Frame]) -> Hashable:
    """Each number that an operation can see, and whether it is a flag."""
    kinds = []
    for index in frames_read(operation):
        frame = frames[index]
        types = tuple(map(type, frame.values()))
        flags = map(_IS_FLAG.get, types) if _IS_FLAG.keys() >= {*types} else map(is_flag, frame.values())
        kinds.append(frozenset(zip(frame, flags, strict=True)))
    return tuple(kinds)


def first_frames(
    schedule: Schedule, count: Number, lr: Number, carried: Sequence[Number], has_float64: bool = True
) -> list[Frame]:
    """A count that a tracer holds stays an integer, since its library may lack float64."""
    common = {"t": count + 1.0 if has_float64 else count + 1, "lr": float(lr) if type(lr) is int else lr}
    frames = [common] * schedule.n_levels
    for _, own, level, position in schedule.carried_in:
        if frames[level] is common:
            frames[level] = common.copy()
        frames[level][own] = carried[position]
    if schedule.has_phase:
        if has_float64 and type(count) is not int:
            count = count.astype(np.int64, copy=False)  # type: ignore[union-attr]
        frames.append({"phase": phase_after(count)})
    return frames


def derived_on_host(function: Function, frame: Frame) -> Frame:
    k = SimpleNamespace(**{name: _as_numpy(value) for name, value in frame.items()})
    QUIET.copy().run(function, np, k)
    return k.__dict__


def _as_numpy(value: Number) -> Number:
    """Python's own floats would raise at a division by zero, and its booleans have no `~`."""
    if type(value) is float:
        return np.float64(value)
    return np.bool_(value) if type(value) is bool else value


def derived_in_library(adapter: Adapter, function: Function, frame: Frame) -> Frame:
    widest, arrays = adapter.widest(), {}
    for name, value in frame.items():
        arrays[name] = adapter.copy(adapter.host_scalar(value, "bool" if is_flag(value) else widest))
    k = scope(arrays)
    function(Differentiable(adapter), k)
    return values_of(k)
