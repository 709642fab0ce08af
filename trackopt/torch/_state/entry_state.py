"""One parameter's entry in `optimizer.state`: making it, and keeping it fit as the model changes."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from trackopt._engine.commit import commit
from trackopt._recipe.axes import Axes
from trackopt._recipe.recipe import Recipe
from trackopt._state import migrations, recode
from trackopt._state.codecs import EXPONENT, PARAMS, RESIDUAL, Values, is_channels_last
from trackopt._state.leaves import Leaves, blank_state, checked, require_fit
from trackopt._state.spec import ArraySpec, StateSpec, altered_codes, conform, names_in_any_storage
from trackopt._state.tree import label
from trackopt.backends.arrays.layout import channels_last_axes
from trackopt.backends.arrays.torch import TORCH
from trackopt.torch import _shards, _views
from trackopt.torch._state.counts import first_values

Entry = dict[str, Any]
Keys = Mapping[str, str]  # for the slots that have another name in an entry
Given = Callable[[Tensor], Mapping[str, list[np.ndarray]]]  # the slots that array hyperparameters fill
QUERY = "query"

# For each tensor of exponents, the number of codes that it was made for. Pruning a few may keep the number of blocks.
_CODE_COUNTS = WeakTensorKeyDictionary()


def _single_leaf(param: Tensor, path: str) -> Leaves:
    return Leaves(TORCH, [path], {PARAMS: [_views.local(param)]}, [_shards.shard_of(param)])


def spec_for(recipe: Recipe, param: Tensor, path: str) -> StateSpec:
    return _single_leaf(param, path).spec(recipe, 0)


def axes_for(recipe: Recipe, param: Tensor, path: str) -> Axes | None:
    return _single_leaf(param, path).axes(recipe, 0)


def array_keys(recipe: Recipe, keys: Keys) -> list[str]:
    return [*[keys.get(name, name) for name in names_in_any_storage(recipe)], migrations.DIFFERENCE]


def own_keys(recipe: Recipe, keys: Keys) -> list[str]:
    """Every key that the rule may keep in an entry. Other tools may keep more."""
    return [*first_values(recipe), *array_keys(recipe, keys)]


def is_outgrown(recipe: Recipe, keys: Keys, param: Tensor, path: str, entry: Entry) -> bool:
    """Whether an entry was made for a parameter of another shape, or one that was sharded otherwise."""
    for name, wanted in spec_for(recipe, param, path).arrays.items():
        value = entry.get(keys.get(name, name))
        if isinstance(value, Tensor):
            is_sharded_alike = wanted.is_like_params and not recode.holds_codes(TORCH, value)
            shards_differ = is_sharded_alike and _shards.shard_of(value) != _shards.shard_of(param)
            shape = value.shape[:1] if name.endswith(EXPONENT) else _views.local(value).shape
            if shards_differ or tuple(shape) != wanted.shape:
                return True
    return False


def fresh(recipe: Recipe, keys: Keys, param: Tensor, path: str, given: Given) -> Entry:
    """An entry of zeros and array hyperparameters. The stage "begin" has still to run on it."""
    leaves = checked(_single_leaf(param, path))
    require_fit(recipe, path, param)
    spec = leaves.spec(recipe, 0)
    entry: Entry = dict(first_values(recipe))
    for name, (array,) in blank_state(recipe, leaves, given(param)).items():
        entry[keys.get(name, name)] = _from_local(array, param, spec.arrays[name])
    return entry


def fit(recipe: Recipe, keys: Keys, param: Tensor, path: str, given: Given, entry: Entry) -> None:
    """Make the entry conform and add what it lacks, in place. The engine refuses whatever else is wrong with it."""
    spec = spec_for(recipe, param, path)
    new = conformed(recipe, keys, param, path, entry)
    needed = [*first_values(recipe), *[keys.get(name, name) for name in spec.arrays]]
    if missing := [key for key in needed if new.get(key) is None]:
        optional = [keys.get(name, name) for name, wanted in spec.arrays.items() if wanted.is_optional]
        lost = [key for key in missing if key not in optional]
        if lost and entry["step"] != 0:
            raise ValueError(
                f"the state of {label(PARAMS, path)} has no {lost[0]!r}; "
                "an option that adds state cannot be changed after the first step"
            )
        blank = fresh(recipe, keys, param, path, given)
        new = conformed(recipe, keys, param, path, new | {key: blank[key] for key in missing})
    commit([partial(entry.update, new), *[partial(entry.pop, key, None) for key in entry.keys() - new]])


def conformed(recipe: Recipe, keys: Keys, param: Tensor, path: str, entry: Entry) -> Entry:
    """A new entry, with the storage that the recipe asks for and the parameter's device, dtype and layout.

    It shares the tensors that were already right.
    """
    spec = spec_for(recipe, param, path)
    key_of = {name: keys.get(name, name) for name in names_in_any_storage(recipe)}
    old = {name: entry[key] for name, key in key_of.items() if isinstance(entry.get(key), Tensor)}

    def describe(name: str) -> str:
        return f"the {key_of[name]!r} of {label(PARAMS, path)}"

    for name in old:
        if has_resized_codes(old, name):
            raise altered_codes(describe(name))
    wants_codes = any(wanted.holds_codes for wanted in spec.arrays.values())
    has_codes = any(_is_coded(name, array) for name, array in old.items())
    arrays = _with_conforming_storage(spec, param, old, describe) if wants_codes or has_codes else old
    dropped_keys = [key_of[name] for name in old.keys() - arrays]
    new = {key: value for key, value in entry.items() if key not in dropped_keys}
    for name, array in arrays.items():
        new[key_of[name]] = _placed(array, param, spec.arrays[name]) if name in spec.arrays else array
        if name.endswith(EXPONENT) and name.removesuffix(EXPONENT) in arrays:
            _CODE_COUNTS[new[key_of[name]]] = arrays[name.removesuffix(EXPONENT)].numel()
    return new


def has_resized_codes(arrays: Mapping[str, Tensor], name: str) -> bool:
    """Whether nonzero codes have been cut or extended since their exponents were made."""
    exponents, size = arrays.get(name + EXPONENT), arrays[name].numel()
    return isinstance(exponents, Tensor) and _CODE_COUNTS.get(exponents, size) != size and bool(arrays[name].any())


def _is_coded(name: str, array: Tensor) -> bool:
    return name == RESIDUAL or recode.holds_codes(TORCH, array)


def _with_conforming_storage(spec: StateSpec, param: Tensor, arrays: Values, describe: Callable[[str], str]) -> Values:
    """Codes are plain tensors for this process's shard, so `conform` works on the local views of all."""
    if _views.is_distributed(param):
        arrays = _sharded_like(spec, param, arrays)
    views = {name: _views.local(array).to(param.device) for name, array in arrays.items()}
    return {
        name: arrays[name] if array is views.get(name) else _from_local(array, param, spec.arrays[name])
        for name, array in _conformed_without_loss(spec, param, views, describe).items()
    }


def _conformed_without_loss(spec: StateSpec, param: Tensor, arrays: Values, describe: Callable[[str], str]) -> Values:
    """As `conform`, but it tries both orders of the blocks.

    Values from a checkpoint are coded exactly only in the order that they were saved from.
    """
    shapes = {name: tuple(array.shape) for name, array in arrays.items() if name.endswith(EXPONENT)}
    channels_last = is_channels_last(shapes) if shapes else wants_channels_last(param)
    conforming = conform(spec, TORCH, arrays, describe, channels_last)
    if not shapes and param.ndim >= 4 and not _views.needs_view(param) and not _codes_equal(conforming, arrays):
        in_other_order = conform(spec, TORCH, arrays, describe, not channels_last)
        if _codes_equal(in_other_order, arrays):
            return in_other_order
    return conforming


def _codes_equal(coded: Values, values: Values) -> bool:
    names = [name for name in coded if name + EXPONENT in coded and values[name].any()]
    return all(torch.equal(recode.as_reals(TORCH, coded, name, "float32"), values[name].float()) for name in names)


def wants_channels_last(param: Tensor) -> bool:
    """Whether its blocks of codes should run with its memory, in which its channels come last."""
    if param.ndim < 4 or _views.needs_view(param) or param.is_contiguous():
        return False
    return param.permute(channels_last_axes(param.ndim)).is_contiguous()


def slots_to_reblock(param: Tensor, entry: Entry) -> list[str]:
    """The keys of the codes whose blocks do not run with the parameter's memory."""
    rank = 2 if wants_channels_last(param) else 1  # of the exponents
    keys = [key for key in entry if isinstance(key, str) and key + EXPONENT in entry]
    return [key for key in keys if entry[key + EXPONENT].ndim != rank and recode.is_decodable(TORCH, entry, key)]


@torch.no_grad()
def reblock(param: Tensor, entry: Entry) -> None:
    """Code the slots again, in blocks that run with the parameter's memory.

    This rounds a block's smallest values anew, so it is done only just before a step, which does that anyway.
    """
    new: Entry = {}
    for key in slots_to_reblock(param, entry):
        values, dtype = recode.as_reals(TORCH, entry, key, "bfloat16"), TORCH.dtype_name(entry[key])
        new |= recode.as_codes(TORCH, values, key, dtype, wants_channels_last(param))
    commit([partial(entry.update, new)])


def _sharded_like(spec: StateSpec, param: Tensor, arrays: Values) -> Values:
    """Shard the arrays that are still whole, because their parameter was sharded in the middle of a run."""
    new = dict(arrays)
    for name, array in arrays.items():
        wanted = spec.arrays.get(name)
        if wanted is None or not wanted.is_like_params or _views.is_distributed(array):
            continue
        if array.shape == param.shape and param.shape != wanted.shape:
            if recode.is_decodable(TORCH, arrays, name):
                new[name] = recode.as_reals(TORCH, arrays, name, spec.dtype)
                new.pop(name + EXPONENT, None)
            new[name] = _views.placed_like(new[name], param)
    return new


def _from_local(array: Tensor, param: Tensor, wanted: ArraySpec) -> Tensor:
    """Values that are shaped like the parameter are also complex or sharded like it."""
    is_wrapped = wanted.is_like_params and not wanted.holds_codes and _views.needs_view(param)
    return _views.as_state(array, param) if is_wrapped and tuple(array.shape) == wanted.shape else array


def _placed(value: Tensor, param: Tensor, wanted: ArraySpec) -> Tensor:
    """A state tensor with the device, dtype and memory order that its parameter asks for. It may be `value` itself."""
    dtype = _views.state_dtype(param)
    if value.is_complex() and not param.is_complex():
        return value
    if wanted.holds_codes:
        if value.shape == param.shape and _has_another_order(value, param):
            return torch.empty_like(param, dtype=value.dtype).copy_(value)
        return value.to(param.device)
    if not wanted.is_like_params or value.shape != param.shape:
        return value.to(param.device, dtype if value.is_complex() else dtype.to_real())
    if _views.is_distributed(param) and not _views.is_distributed(value):  # it was sharded in the middle of a run
        return _views.placed_like(value.to(dtype), param)
    if (value.dtype, value.device) != (dtype, param.device) or _has_another_order(value, param):
        return _views.as_state(_views.local(value.to(dtype)), param)
    return value


def _has_another_order(state: Tensor, param: Tensor) -> bool:
    """Whether `param` fills one block of memory in an order that `state` does not share."""
    if state.stride() == param.stride() or _views.is_distributed(param):
        return False
    order = TORCH.layout(_views.local(param)).order()
    return order is not None and TORCH.layout(_views.local(state)).order() != order


def settle_difference(entry: Entry, weights: Tensor) -> None:
    """Code a residual that an earlier release left to be coded, now that these are surely its weights."""
    if migrations.DIFFERENCE in entry:
        difference = _views.local(entry[migrations.DIFFERENCE]).to(weights.device)
        if RESIDUAL in entry and difference.shape == _views.local(weights).shape:
            TORCH.write(
                entry[RESIDUAL], migrations.residual_with(TORCH, _views.local(weights), entry[RESIDUAL], difference)
            )
        del entry[migrations.DIFFERENCE]
