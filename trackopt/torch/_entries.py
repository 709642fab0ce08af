"""One parameter's entry in `optimizer.state`: making it, and keeping it fit as the model changes."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trackopt._data.codecs import EXPONENT, PARAMS, RESIDUAL
from trackopt._data.leaves import Leaves, blank_state, checked, require_fit, stored
from trackopt._data.tree import label
from trackopt._recipe.recipe import Recipe, Route
from trackopt._step import engine
from trackopt._step.commit import commit
from trackopt.backends.arrays.layout import CODES
from trackopt.backends.arrays.torch import TORCH
from trackopt.torch import _storage, _views
from trackopt.torch._counts import first_values

Entry = dict[str, Any]
Keys = Mapping[str, str]  # for the slots that have another name in an entry
Given = Callable[[Tensor], Mapping[str, list[np.ndarray]]]  # the slots that array hyperparameters fill
QUERY = "query"


def alone(param: Tensor, path: str) -> Leaves:
    return Leaves(TORCH, [path], {PARAMS: [_views.local(param)]}, [_views.shard_of(param)])


def has_own_shape(recipe: Recipe, name: str) -> bool:
    return name in recipe.slots and recipe.slots[name].shape is not None


def own_keys(recipe: Recipe, keys: Keys) -> list[str]:
    slots = [keys.get(name, name) + suffix for name in recipe.slots for suffix in ("", EXPONENT)]
    return [*first_values(recipe), *slots, RESIDUAL, _storage.DROPPED]


def codes_of(recipe: Recipe, keys: Keys, param: Tensor) -> dict[str, tuple[tuple[int, ...], str]]:
    """The shape and dtype of each array of codes that the entry should have, by key."""
    return {keys.get(name, name): own for name, own in stored(recipe, alone(param, ""), 0).items() if own[1] in CODES}


def is_outgrown(recipe: Recipe, keys: Keys, param: Tensor, entry: Entry) -> bool:
    """Whether an entry was made for a parameter of another shape, or one that was sharded otherwise."""
    for name, (shape, _) in stored(recipe, alone(param, ""), 0).items():
        value = entry.get(keys.get(name, name))
        if isinstance(value, Tensor):
            is_local = has_own_shape(recipe, name) or TORCH.dtype_name(value) in CODES
            shards_differ = not is_local and _views.shard_of(value) != _views.shard_of(param)
            if shards_differ or tuple(_views.local(value).shape) != shape:
                return True
    return False


def fresh(route: Route, keys: Keys, param: Tensor, path: str, given: Given) -> Entry:
    recipe, leaves = route.recipe, checked(alone(param, path))
    require_fit(recipe, path, param)
    columns = blank_state(recipe, leaves, given(param))
    if recipe.begin:
        (run,) = engine.step([engine.Job(route, leaves.with_columns(columns), 0, 0.0, {})], False, stage="begin")
        columns |= run.columns
    arrays = {
        name: a if has_own_shape(recipe, name) or not a.is_floating_point() else _views.as_state(a, param)
        for name, (a,) in columns.items()
    }
    return {**first_values(recipe), **{keys.get(name, name): array for name, array in arrays.items()}}


def fit(route: Route, keys: Keys, param: Tensor, path: str, given: Given, entry: Entry) -> None:
    """Give the entry the parameter's device, dtype and layout. What is wrong otherwise, the engine refuses."""
    recipe = route.recipe
    shapes = stored(recipe, alone(param, path), 0)
    arrays = {keys.get(name, name): name for name in shapes}
    codes = codes_of(recipe, keys, param)
    if not _storage.has_codes(entry, codes):
        reals = _storage.with_reals(entry, param)
        for key in reals.keys() & codes.keys() if _views.is_distributed(param) else ():
            if reals[key].shape == param.shape:  # it may have been sharded in the middle of a run
                reals[key] = _views.placed_like(reals[key], param)
        _storage.encode(reals, param, codes)
        if RESIDUAL not in codes:
            reals.pop(RESIDUAL, None)
        commit([partial(entry.update, reals), *[partial(entry.pop, key, None) for key in entry.keys() - reals]])
    missing = [key for key in (*first_values(recipe), *arrays) if entry.get(key) is None]
    if missing:
        # A residual comes and goes with a cast.
        optional = [keys.get(name, name) for name, slot in recipe.slots.items() if slot.optional]
        # So does a slot without values, which torch's classes leave out.
        optional += [key for key, name in arrays.items() if 0 in shapes[name][0]]
        optional += [RESIDUAL, *[key + EXPONENT for key in optional]]
        lost = [key for key in missing if key not in optional]
        if lost and entry["step"] != 0:
            raise ValueError(
                f"the state of {label(PARAMS, path)} has no {lost[0]!r}; "
                "an option that adds state cannot be changed after the first step"
            )
        first = fresh(route, keys, param, path, given)
        entry.update({key: first[key] for key in missing})
    dtype = _views.state_dtype(param)
    for key, name in arrays.items():
        value = entry[key]
        if not isinstance(value, Tensor) or value.is_complex() > param.is_complex():
            continue
        if key in codes:
            entry[key] = value.to(param.device)
            if value.itemsize > 1 and value.shape == param.shape and _has_another_order(value, param):
                entry[key] = torch.empty_like(param, dtype=value.dtype).copy_(value)  # bytes stay in C order
        elif has_own_shape(recipe, name) or value.shape != param.shape:
            entry[key] = value.to(param.device, dtype if value.is_complex() else dtype.to_real())
        elif _views.is_distributed(value) < _views.is_distributed(param):  # it was sharded in the middle of a run
            entry[key] = _views.placed_like(value.to(dtype), param)
        elif (value.dtype, value.device) != (dtype, param.device) or _has_another_order(value, param):
            entry[key] = _views.as_state(_views.local(value.to(dtype)), param)


def _has_another_order(state: Tensor, param: Tensor) -> bool:
    """Whether `param` fills one block of memory in an order that `state` does not share."""
    if state.stride() == param.stride() or _views.is_distributed(param):
        return False
    order = TORCH.layout(_views.local(param)).order()
    return order is not None and TORCH.layout(_views.local(state)).order() != order
