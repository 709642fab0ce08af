"""The numbers `k` of a step, and how a `Numbers` pass runs as it is written.

They are on the host and in float64, unless the arrays' library is tracing one of them.
"""

from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np

from trackopt._engine.schedule import Schedule
from trackopt._recipe.passes import Function, scope, values_of
from trackopt._recipe.recipe import Number
from trackopt._state.codecs import phase_after
from trackopt.backends.arrays import Adapter
from trackopt.backends.arrays.adapter import Differentiable
from trackopt.backends.ir.host import QUIET

Frame = dict[str, Number]


def is_flag(value: object) -> bool:
    if isinstance(value, (int, float)):  # torch.compile cannot look for a number's dtype
        return isinstance(value, bool)
    return str(getattr(value, "dtype", "")).endswith("bool")


def is_set(flag: Number) -> bool:
    """Whether a flag on the host is true for any tensor."""
    return flag if type(flag) is bool else bool(np.any(flag))


def first_frames(schedule: Schedule, count: Number, lr: Number, carried: Sequence[Number]) -> list[Frame]:
    common = {"t": count + 1.0 if type(count) is int else count + 1, "lr": float(lr) if type(lr) is int else lr}
    frames = [common] * schedule.n_levels
    for _, own, level, position in schedule.carried_in:
        if frames[level] is common:
            frames[level] = common.copy()
        frames[level][own] = carried[position]
    if schedule.has_phase:
        whole = count.astype(np.int64) if type(count) is np.ndarray else count
        frames.append({"phase": phase_after(whole)})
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
