"""The numbers `k` of a step. They are NumPy's float64, unless the arrays' library is tracing one of them."""

from collections.abc import Mapping, Sequence
from contextvars import copy_context
from types import SimpleNamespace
from typing import Any

import numpy as np

from trackopt._recipe.passes import Function, scope, values_of
from trackopt._recipe.recipe import Recipe
from trackopt._state.codecs import phase_after
from trackopt.backends.arrays import Adapter
from trackopt.backends.arrays.adapter import Differentiable

# The numbers of one level, each a scalar or a vector with an entry for each leaf. A frame is replaced and never
# changed, so a pass that runs late still sees the numbers of its own place in the step.
Frame = dict[str, Any]

# The branch that a `where` drops may overflow. Entering this context is much cheaper than np.errstate.
with np.errstate(all="ignore"):
    _QUIET = copy_context()


def is_flag(value: Any) -> bool:
    if isinstance(value, (int, float)):  # torch.compile cannot look for a number's dtype
        return isinstance(value, bool)
    return str(getattr(value, "dtype", "")).endswith("bool")


def first_frames(levels: int, count: Any, lr: Any, carried: Mapping[str, Any], on_host: bool) -> list[Frame]:
    frames = [{"t": np.float64(count + 1), "lr": np.float64(lr)} if on_host else {"t": count + 1, "lr": lr}] * levels
    for name, value in carried.items():
        *outer, own = name.split(".")
        frames[len(outer)] = {**frames[len(outer)], own: np.float64(value) if on_host else value}
    return frames


def last_frames(recipe: Recipe, stage: str, count: Any, first: Sequence[Frame]) -> list[Frame]:
    """What a stage's last segment needs beyond the numbers of its own passes.

    Those are the numbers that the step began with, for each pass that takes weights into an average, and then the
    phase of the dither. `first` has the former for each level.
    """
    frames = [first[level] for level, _ in recipe.averaging_in(stage)]
    if recipe.is_compact:
        whole = count.astype(np.int64) if type(count) is np.ndarray else int(count) if type(count) is float else count
        frames.append({"phase": phase_after(whole)})
    return frames


def derived_on_host(function: Function, frame: Frame) -> Frame:
    k = SimpleNamespace(**frame)
    _QUIET.copy().run(function, np, k)
    return k.__dict__


def derived_in_library(adapter: Adapter, function: Function, frame: Frame) -> Frame:
    widest = adapter.widest()
    k = scope({n: adapter.copy(adapter.host_scalar(v, "bool" if is_flag(v) else widest)) for n, v in frame.items()})
    function(Differentiable(adapter), k)
    return values_of(k)


def vector(adapter: Adapter, parts: list[Any]) -> Any:
    if any(map(adapter.is_traced, parts)):
        return adapter.xp.stack([adapter.host_scalar(part, adapter.widest()) for part in parts])
    return np.array([float(part) for part in parts])
