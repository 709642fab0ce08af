"""One parameter's entry in `optimizer.state`: making it, and keeping it fit as the model is cast or moved."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from trackopt._data.codecs import COMPANIONS, PARAMS
from trackopt._data.leaves import Leaves, blank_state, checked, stored
from trackopt._data.tree import label
from trackopt._recipe.recipe import Recipe, Route
from trackopt._step import engine
from trackopt.backends.arrays.torch import TORCH
from trackopt.torch import _views
from trackopt.torch._counts import first_values

Entry = dict[str, Any]
Given = Callable[[Tensor], Mapping[str, list[np.ndarray]]]  # the slots that array hyperparameters fill


def is_usable(entry: Entry | None, param: Tensor) -> bool:
    """Whether there is state, and it has values if the parameter has: a model can leave the meta device."""
    return bool(entry) and (param.is_meta or not any(getattr(v, "is_meta", False) for v in (entry or {}).values()))


def alone(param: Tensor, path: str) -> Leaves:
    return Leaves(TORCH, [path], {PARAMS: [_views.local(param)]}, [_views.shard_of(param)])


def has_own_shape(recipe: Recipe, name: str) -> bool:
    return name in recipe.slots and recipe.slots[name].shape is not None


def fresh(route: Route, param: Tensor, path: str, given: Given) -> Entry:
    recipe, leaves = route.recipe, checked(alone(param, path))
    columns = blank_state(recipe, leaves, given(param))
    if recipe.begin:
        columns |= engine.step([engine.Job(route, leaves.with_columns(columns), 0, 0.0, {})], False, stage="begin")[
            0
        ].columns
    arrays = {n: a if has_own_shape(recipe, n) else _views.as_state(a, param) for n, (a,) in columns.items()}
    return {**first_values(recipe), **arrays}


def fit(route: Route, param: Tensor, path: str, given: Given, entry: Entry) -> None:
    """Give the entry the parameter's device, dtype and layout. What is wrong otherwise, the engine refuses."""
    recipe = route.recipe
    arrays = stored(recipe, alone(param, path), 0)
    missing = [name for name in (*first_values(recipe), *arrays) if name not in entry]
    if missing:
        # A codec's companion comes and goes with a cast.
        lost = [n for n in missing if n not in COMPANIONS and not (n in recipe.slots and recipe.slots[n].optional)]
        if lost and entry.get("step", 1) != 0:
            raise ValueError(
                f"the state of {label(PARAMS, path)} has no {lost[0]!r}; "
                "an option that adds state cannot be changed after the first step"
            )
        first = fresh(route, param, path, given)
        entry.update({name: first[name] for name in missing})
    for name in COMPANIONS:
        if name not in arrays:
            entry.pop(name, None)
    dtype = _views.state_dtype(param)
    for name in arrays:
        value = entry[name]
        if not isinstance(value, Tensor) or value.is_complex() > param.is_complex():
            continue
        if has_own_shape(recipe, name) or value.shape != param.shape:
            entry[name] = value.to(param.device, dtype if value.is_complex() else dtype.to_real())
        elif (value.dtype, value.device) != (dtype, param.device) or _has_another_order(value, param):
            entry[name] = _views.as_state(_views.local(value), param)


def _has_another_order(state: Tensor, param: Tensor) -> bool:
    """Whether `param` fills one block of memory in an order that `state` does not share."""
    if state.stride() == param.stride() or _views.is_distributed(param):
        return False
    order = TORCH.layout(_views.local(param)).order()
    return order is not None and TORCH.layout(_views.local(state)).order() != order
