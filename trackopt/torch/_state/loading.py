"""Validates a checkpoint, ours or torch's, and prepares its state, without touching the optimizer."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from trackopt._engine.commit import Write
from trackopt._recipe.checks import plain
from trackopt._recipe.recipe import stand_ins
from trackopt._state import migrations
from trackopt._state.codecs import PARAMS, RESIDUAL
from trackopt._state.migrations import DIFFERENCE
from trackopt._state.tree import label
from trackopt.torch import _views
from trackopt.torch._groups.group import Group, Options
from trackopt.torch._groups.template import Template
from trackopt.torch._modes import running_statistics
from trackopt.torch._state import entry_state, saved_groups, torch_names
from trackopt.torch._state.bookkeeping import HALF_KEY, RULE_KEY
from trackopt.torch._state.counts import first_values
from trackopt.torch._state.entry_state import QUERY, Entry
from trackopt.torch._state.saved_groups import SavedGroup


class Restored(NamedTuple):
    """An optimizer's new `state` and `param_groups`.

    Attributes:
        copies: The writes that replace the tensors which are still the checkpoint's. If they come after the old state
            has gone, a load never holds the state three times.
    """

    state: dict[object, object]
    param_groups: list[Options]
    copies: list[Write]


class _LoadedEntry(NamedTuple):
    """A parameter's new entry, and the keys at which it still has the checkpoint's own tensors."""

    entry: Entry
    borrowed_keys: Sequence[str] = ()


def restored(current: list[Options], template_of: Callable[[Options], Template], checkpoint: object) -> Restored:
    """What an optimizer with the `current` groups holds after it has loaded the checkpoint."""
    if not isinstance(checkpoint, Mapping) or not isinstance(checkpoint.get("state"), Mapping):
        raise ValueError('a checkpoint must be a dict with "state" and "param_groups", as state_dict() returns')
    saved_options, saved_states = checkpoint.get("param_groups", ()), checkpoint["state"]
    if len(saved_options) != len(current):
        raise ValueError(f"the checkpoint has {len(saved_options)} parameter groups, not {len(current)}")
    result = Restored(state={}, param_groups=[], copies=[])
    claimed_keys = set()
    for number, (ours, saved) in enumerate(zip(current, saved_options, strict=True)):
        places = dict(zip(ours["params"], saved_groups.places_in(saved, ours, number), strict=True))
        template = template_of(ours)
        group = Group(template, saved_groups.merged_options(template, ours, saved), number)
        group.follow()
        saved_group = saved_groups.read_group(saved)
        for param, place in places.items():
            # A checkpoint without any state is of a new optimizer, so no entry counts as missing from it.
            saved_entry = saved_states.get(saved["params"][place]) if saved_states else {}
            try:
                entry, borrowed_keys = _loaded_entry(group, param, saved_entry, saved_group, place)
            except ValueError as error:
                raise ValueError(f"the checkpoint's state of {label(PARAMS, group.members[param])} {error}") from None
            if saved_states:
                packed = saved_group.packed.get(place, {})
                entry |= {key: value for key, value in packed.items() if running_statistics.is_key(key)}
            result.copies.extend(partial(_copy_in_place, entry, key) for key in borrowed_keys)
            if entry:
                result.state[param] = entry
        claimed_keys.update(saved["params"])
        result.param_groups.append(group.options)
    for key in saved_states.keys() - claimed_keys:
        if isinstance(key, int):
            raise ValueError(f"the checkpoint has state for {key!r}, which is in no group")
        result.state[key] = deepcopy(saved_states[key])  # it belongs to another tool
    return result


def _copy_in_place(entry: Entry, key: str) -> None:
    entry[key] = entry[key].clone()


def _loaded_entry(
    group: Group, param: Tensor, saved_entry: Entry | None, saved: SavedGroup, place: int
) -> _LoadedEntry:
    """Check and convert one parameter's saved entry. The text of a `ValueError` follows the parameter's name."""
    recipe = group.recipe
    is_same_rule = saved.options.get(RULE_KEY) == group.template.name
    if _views.is_held_elsewhere(param):
        return _LoadedEntry({})
    if param not in group.members or not (saved_entry or (is_same_rule and param.requires_grad)):
        return _LoadedEntry(deepcopy(dict(saved_entry or {})))
    needs_entry = recipe.slots or migrations.had_every_entry(saved.version)
    if saved_entry is None and place not in saved.stateless and needs_entry:
        raise ValueError("is missing; to start it afresh, make its entry {}")
    if not isinstance(saved_entry or {}, Mapping):
        raise ValueError(f"is a {type(saved_entry).__name__}, not a dict")

    entry: Entry = migrations.upgraded_entry(
        recipe, group.template.keys, _without_placeholders(group, saved_entry or {}), saved.version
    )
    has_slots = not entry.keys().isdisjoint(_slot_keys(group))
    if "step" not in entry and has_slots and torch_names.family(group.template.name) in ("SGD", "Muon"):
        entry["step"] = 1  # torch's classes count nothing, and have a buffer only after a step
    if not ("step" in entry or has_slots) or (list(entry) == ["step"] and _step_count(entry["step"]) == 0):
        return _LoadedEntry({key: _foreign_copy(value, param) for key, value in entry.items() if key != "step"})

    entry |= {key: value for key, value in saved.packed.get(place, {}).items() if not running_statistics.is_key(key)}
    if not is_same_rule:
        entry = _what_others_lack(group, param, entry) | entry
    is_stepped = _step_count(entry.get("step", 0)) > 0
    _require_complete(group, entry, is_stepped=is_stepped, had_residual=place in saved.options.get(HALF_KEY, ()))
    try:
        return _conformed(group, param, entry, is_compact=bool(saved.options.get("compact") or recipe.is_compact))
    except ValueError:
        if is_stepped or group.options.get("refreshed"):
            raise
        return _LoadedEntry({})  # it was made for another shape or device, and holds nothing yet


def _slot_keys(group: Group) -> list[str]:
    return [group.template.keys.get(name, name) for name in group.recipe.slots]


def _without_placeholders(group: Group, entry: Entry) -> Entry:
    """Where torch.distributed.checkpoint unflattens, it gives an empty dict for each live key that was not saved."""
    our_keys = entry_state.own_keys(group.recipe, group.template.keys)

    def is_placeholder(key: str, value: object) -> bool:
        return value is None or (isinstance(value, dict) and (key in our_keys or running_statistics.is_key(key)))

    return {key: value for key, value in entry.items() if not is_placeholder(key, value)}


def _require_complete(group: Group, entry: Entry, *, is_stepped: bool, had_residual: bool) -> None:
    required = list(first_values(group.recipe))
    if is_stepped:
        required += _slot_keys(group)
    for key in required:
        if key not in entry:
            raise ValueError(f"has no {key!r}")
    if is_stepped and not group.options.get("training", True) and QUERY not in entry:
        raise ValueError(f"has no {QUERY!r}; call eval() before loading with torch.distributed.checkpoint")
    if had_residual and RESIDUAL not in entry and DIFFERENCE not in entry:
        raise ValueError(f"has no {RESIDUAL!r}")


def _what_others_lack(group: Group, param: Tensor, entry: Entry) -> Entry:
    """What to add to another rule's entry: our carried numbers, our empty slots, and slots that have a stand-in."""
    recipe, keys = group.recipe, group.template.keys
    added: Entry = {key: first for key, first in first_values(recipe).items() if key != "step"}
    if recipe.has_shaped_slots:
        for name, wanted in entry_state.spec_for(recipe, param, group.members[param]).arrays.items():
            if 0 in wanted.shape:
                added[keys.get(name, name)] = torch.zeros(wanted.shape)
    for name, other in stand_ins(recipe.slots).items():
        if keys.get(other, other) in entry:
            added[keys.get(name, name)] = entry[keys.get(other, other)]
    return added


def _step_count(value: object) -> int:
    count = plain(value)
    if isinstance(count, bool) or not isinstance(count, int | float) or not (0 <= count < 2**53 and count % 1 == 0):
        raise ValueError(f"has the step count {value!r}")
    return int(count)


def _carried_number(key: str, value: object) -> float:
    number = plain(value)
    if not isinstance(number, float):
        raise ValueError(f"has {value!r} for the number {key!r}")
    return number


def _conformed(group: Group, param: Tensor, entry: Entry, *, is_compact: bool) -> _LoadedEntry:
    recipe, keys = group.recipe, group.template.keys
    names = {keys.get(name, name): name for name in (*recipe.slots, RESIDUAL, DIFFERENCE, QUERY)}
    checked: Entry = {}
    for key, value in entry.items():
        if key in first_values(recipe):
            number = _step_count(value) if key == "step" else _carried_number(key, value)
            checked[key] = torch.tensor(number, dtype=torch.float64, device="cpu")
        elif key in names:
            checked[key] = _checked_array(group, param, names[key], value, is_compact=is_compact)
        else:
            checked[key] = _foreign_copy(value, param)
    new = checked if is_lazy(param) else entry_state.conformed(recipe, keys, param, group.members[param], checked)
    return _LoadedEntry(new, borrowed_keys=[key for key in names if key in new and new[key] is checked.get(key)])


def _checked_array(group: Group, param: Tensor, name: str, value: object, *, is_compact: bool) -> Tensor:
    """A saved tensor that fits its parameter, moved to the parameter's device or shards."""
    key, slot = group.template.keys.get(name, name), group.recipe.slots.get(name)
    has_own_shape = slot is not None and slot.shape is not None
    if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_meta:
        raise ValueError(f"has no dense tensor for {key!r}")
    shape = _views.real_shape(param)
    if has_own_shape:
        shape = entry_state.spec_for(group.recipe, param, group.members[param]).arrays[name].shape
    if _views.real_shape(value) != shape:
        raise ValueError(f"has {key!r} of shape {tuple(value.shape)}, but needs {shape}")
    # torch keeps half-precision state beside half-precision weights. It is widened before the next step.
    is_narrowed = _views.is_half(value) and not (_views.is_half(param) or is_compact)
    if not (value.is_floating_point() or value.is_complex()) or is_narrowed:
        raise ValueError(f"has {key!r} of dtype {value.dtype}, but state is float32 or float64")
    return value.detach().to(param.device) if has_own_shape else _views.placed_like(value.detach(), param)


def _foreign_copy(value: object, param: Tensor) -> object:
    """A copy of what another tool keeps in our state, or of the slot of an option that has been switched off."""
    if not isinstance(value, Tensor) or value.is_meta or _views.is_distributed(value):
        return deepcopy(value)
    if value.shape == param.shape:
        return _views.placed_like(value.detach(), param).clone()
    return value.detach().clone()
