"""Validates a checkpoint, ours or torch's, and prepares its state, without touching the optimizer."""

import json
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from trackopt._engine.commit import Write
from trackopt._recipe.checks import plain
from trackopt._recipe.recipe import stand_ins
from trackopt._state import migrations
from trackopt._state.codecs import PARAMS, RESIDUAL
from trackopt._state.keys import FORMAT
from trackopt._state.migrations import DIFFERENCE
from trackopt._state.tree import label
from trackopt.torch import _views
from trackopt.torch._groups.group import Group, Options
from trackopt.torch._groups.template import Template
from trackopt.torch._modes import running_statistics
from trackopt.torch._state import entry_state, torch_names
from trackopt.torch._state.counts import first_values
from trackopt.torch._state.entry_state import QUERY, Entry
from trackopt.torch._state.saving import (
    CHOICE_KEY,
    FORMAT_KEY,
    HALF_KEY,
    ROUTE_KEY,
    RULE_KEY,
    STATELESS_KEY,
    bookkeeping,
    is_elsewhere,
)

_WRAPPING_MODULES = ("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


class Restored(NamedTuple):
    """An optimizer's new `state` and `param_groups`.

    Attributes:
        copies: The writes that replace the tensors which are still the checkpoint's. If they come after the old state
            has gone, a load never holds the state three times.
    """

    state: dict[Any, Any]
    param_groups: list[Options]
    copies: list[Write]


class _SavedGroup(NamedTuple):
    options: Options
    version: int  # that of today for another optimizer's group
    stateless: list[int]
    packed: dict[int, Entry]


def _read_group(options: Options) -> _SavedGroup:
    version, stateless = options.get(FORMAT_KEY, FORMAT), options.get(STATELESS_KEY) or []
    if not isinstance(stateless, str):
        return _SavedGroup(options, version, stateless, {})
    if not migrations.has_packed_values(version):  # they are a template's, which the checkpoint did not replace
        return _SavedGroup(options, version, [], {})
    try:
        both = json.loads(stateless)
        packed = {
            int(place): {key: torch.tensor(value, dtype=torch.float64, device="cpu") for key, value in entry.items()}
            for place, entry in both["packed"].items()
        }
        return _SavedGroup(options, version, both["stateless"], packed)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise ValueError(f"the checkpoint's {STATELESS_KEY!r} is damaged") from None


def restored(current: list[Options], template_of: Callable[[Options], Template], checkpoint: Any) -> Restored:
    if not isinstance(checkpoint, Mapping) or not isinstance(checkpoint.get("state"), Mapping):
        raise ValueError('a checkpoint must be a dict with "state" and "param_groups", as state_dict() returns')
    saved_groups, saved_states = checkpoint.get("param_groups", ()), checkpoint["state"]
    if len(saved_groups) != len(current):
        raise ValueError(f"the checkpoint has {len(saved_groups)} parameter groups, not {len(current)}")
    states: dict[Any, Any] = {}
    groups, claimed, copies = [], set(), list[Write]()
    for number, (ours, saved) in enumerate(zip(current, saved_groups, strict=True)):
        places = dict(zip(ours["params"], _places_in(saved, ours, number), strict=True))
        group = Group(template_of(ours), _options(template_of(ours), ours, saved), number)
        group.follow()
        saved_group = _read_group(saved)
        for param, place in places.items():
            given = saved_states.get(saved["params"][place], None if saved_states else {})
            try:
                entry, borrowed = _entry(group, param, given, saved_group, place)
            except ValueError as error:
                raise ValueError(f"the checkpoint's state of {label(PARAMS, group.members[param])} {error}") from None
            packed = saved_group.packed.get(place, {}) if saved_states else {}
            entry |= {key: value for key, value in packed.items() if running_statistics.is_key(key)}
            copies += [partial(_copy_in_place, entry, key) for key in borrowed]
            states |= {param: entry} if entry else {}
        claimed.update(saved["params"])
        groups.append(group.options)
    for key in saved_states.keys() - claimed:
        if isinstance(key, int):
            raise ValueError(f"the checkpoint has state for {key!r}, which is in no group")
        states[key] = deepcopy(saved_states[key])  # another tool's
    return Restored(states, groups, copies)


def _copy_in_place(entry: Entry, key: str) -> None:
    entry[key] = entry[key].clone()


def _places_in(saved: Any, ours: Options, number: int) -> list[int]:
    """Where each of our parameters is in the saved group."""
    size = len(saved.get("params", ())) if isinstance(saved, Mapping) else 0
    if size != len(ours["params"]):
        raise ValueError(f"the checkpoint's group {number} has {size} parameters, not {len(ours['params'])}")
    if str(saved.get(ROUTE_KEY, ours.get(ROUTE_KEY))) != str(ours.get(ROUTE_KEY)):
        raise ValueError(f"the checkpoint's group {number} is for {saved[ROUTE_KEY]!r}, not {ours.get(ROUTE_KEY)!r}")
    given = ours.get("param_names", []), saved.get("param_names", [])
    unwrapped = [[[part for part in name.split(".") if part not in _WRAPPING_MODULES] for name in own] for own in given]
    rootless = list(map(_without_common_start, unwrapped))
    for names, saved_names in (given, unwrapped, rootless):
        places = {tuple(name): place for place, name in enumerate(saved_names)}
        if len(places) == size and places.keys() == set(map(tuple, names)):
            return [places[tuple(name)] for name in names]
    shared = {*map(tuple, unwrapped[0])} & {*map(tuple, unwrapped[1])}
    for name, saved_name, *pair in zip(*given, *unwrapped, strict=False):
        if pair[0] != pair[1] and shared & {*map(tuple, pair)}:
            raise ValueError(f"the checkpoint has {saved_name!r} in the place of {name!r}")
    return list(range(size))


def _without_common_start(names: list[list[str]]) -> list[list[str]]:
    while len({parts[0] if len(parts) > 1 else place for place, parts in enumerate(names)}) == 1 and len(names[0]) > 1:
        names = [parts[1:] for parts in names]
    return names


def _options(template: Template, ours: Options, saved: Options) -> Options:
    name = saved.get(RULE_KEY) or torch_names.torch_class_of(saved)
    if torch_names.family(name) != torch_names.family(template.name):
        raise ValueError(f"the checkpoint is of {name}, which {template.name} cannot continue")
    if RULE_KEY in saved:
        migrations.check_format(saved.get(FORMAT_KEY))
    for key in (*template.defaults, *bookkeeping(template)) if saved.get(RULE_KEY) == template.name else ("lr",):
        if key not in saved and key != STATELESS_KEY:
            raise ValueError(f"the checkpoint's parameter group has no {key!r}")
    if saved.get("amsgrad") and "amsgrad" not in template.defaults:
        raise ValueError(f"the checkpoint uses amsgrad, which {template.name} does not have")
    if name == "Adam" and saved["weight_decay"] and "decoupled_weight_decay" not in saved:
        raise ValueError(
            "the checkpoint is from before torch 2.6 and does not say whether it is Adam's or AdamW's: "
            'set "decoupled_weight_decay" in its param_groups'
        )
    options = {key: ours[key] for key in (*template.defaults, *bookkeeping(template), ROUTE_KEY) if key in ours}
    options |= deepcopy({key: v for key, v in saved.items() if key not in (HALF_KEY, STATELESS_KEY, CHOICE_KEY)})
    options |= {
        key: ours[key] for key in ("params", "param_names", CHOICE_KEY, ROUTE_KEY, STATELESS_KEY) if key in ours
    }
    options["compact"] = ours.get("compact", False)
    if saved.get(RULE_KEY) != template.name and "betas" in template.defaults:
        options["betas"] = (*plain(options["betas"])[:2], *plain(ours["betas"])[2:])
    if isinstance(ours.get("lr"), Tensor) and plain(ours["lr"]) == plain(options["lr"]):
        options["lr"] = ours["lr"]  # its owner may go on changing it in place
    return options | {RULE_KEY: template.name, FORMAT_KEY: FORMAT}


def _entry(group: Group, param: Tensor, given: Any, saved: _SavedGroup, place: int) -> tuple[Entry, list[str]]:
    """A parameter's new entry, and the keys at which it still has the checkpoint's own tensors."""
    recipe, keys = group.recipe, group.template.keys
    is_ours = saved.options.get(RULE_KEY) == group.template.name
    if is_elsewhere(param):
        return {}, []
    if param not in group.members or not (given or (is_ours and param.requires_grad)):
        return deepcopy(dict(given or {})), []
    if given is None and place not in saved.stateless and (recipe.slots or migrations.had_every_entry(saved.version)):
        raise ValueError("is missing; to start it afresh, make its entry {}")
    if not isinstance(given or {}, Mapping):
        raise ValueError(f"is a {type(given).__name__}, not a dict")
    # Where torch.distributed.checkpoint unflattens, it gives an empty dict for each live key that was not saved.
    ours = entry_state.own_keys(recipe, keys)
    entry = {
        key: value
        for key, value in (given or {}).items()
        if value is not None and not (isinstance(value, dict) and (key in ours or running_statistics.is_key(key)))
    }
    entry = migrations.upgraded_entry(recipe, keys, entry, saved.version)
    slots = [keys.get(name, name) for name in recipe.slots]
    if "step" not in entry and entry.keys() & {*slots} and torch_names.family(group.template.name) in ("SGD", "Muon"):
        entry["step"] = 1  # torch's classes count nothing, and have a buffer only after a step
    if not entry.keys() & {"step", *slots} or (list(entry) == ["step"] and _count(entry["step"]) == 0):
        return {key: _foreign(value, param) for key, value in entry.items() if key != "step"}, []
    entry |= {key: value for key, value in saved.packed.get(place, {}).items() if not running_statistics.is_key(key)}
    if not is_ours:
        entry = _what_others_lack(group, param, entry) | entry
    is_stepped = _count(entry.get("step", 0)) > 0
    for key in (*first_values(recipe), *(slots if is_stepped else ())):
        if key not in entry:
            raise ValueError(f"has no {key!r}")
    if is_stepped and not group.options.get("training", True) and QUERY not in entry:
        raise ValueError(f"has no {QUERY!r}; call eval() before loading with torch.distributed.checkpoint")
    if place in saved.options.get(HALF_KEY, ()) and not entry.keys() & {RESIDUAL, DIFFERENCE}:
        raise ValueError(f"has no {RESIDUAL!r}")
    try:
        return _conformed(group, param, entry, bool(saved.options.get("compact") or recipe.is_compact))
    except ValueError:
        if is_stepped or group.options.get("refreshed"):
            raise
        return {}, []  # it was made for another shape or device, and holds nothing yet


def _what_others_lack(group: Group, param: Tensor, entry: Entry) -> Entry:
    """For another rule's entry: our carried numbers, our slots without values, and those that have a stand-in."""
    recipe, keys = group.recipe, group.template.keys
    added: Entry = {key: first for key, first in first_values(recipe).items() if key != "step"}
    for name, wanted in entry_state.spec_for(recipe, param).arrays.items() if recipe.has_shaped_slots else ():
        if 0 in wanted.shape:
            added[keys.get(name, name)] = torch.zeros(wanted.shape)
    for name, other in stand_ins(recipe.slots).items():
        if keys.get(other, other) in entry:
            added[keys.get(name, name)] = entry[keys.get(other, other)]
    return added


def _count(value: Any) -> int:
    count = plain(value)
    if isinstance(count, bool) or not isinstance(count, int | float) or not (0 <= count < 2**53 and count % 1 == 0):
        raise ValueError(f"has the step count {value!r}")
    return int(count)


def _conformed(group: Group, param: Tensor, entry: Entry, is_compact: bool) -> tuple[Entry, list[str]]:
    recipe, keys = group.recipe, group.template.keys
    names = {keys.get(name, name): name for name in (*recipe.slots, RESIDUAL, DIFFERENCE, QUERY)}
    checked: Entry = {}
    for key, value in entry.items():
        if key in first_values(recipe):
            number = _count(value) if key == "step" else plain(value)
            if key != "step" and not isinstance(number, float):
                raise ValueError(f"has {value!r} for the number {key!r}")
            checked[key] = torch.tensor(number, dtype=torch.float64, device="cpu")
        else:
            checked[key] = (
                _array(group, param, names[key], value, is_compact) if key in names else _foreign(value, param)
            )
    new = checked if is_lazy(param) else entry_state.conformed(recipe, keys, param, group.members[param], checked)
    return new, [key for key in names if key in new and new[key] is checked.get(key)]


def _array(group: Group, param: Tensor, name: str, value: Any, is_compact: bool) -> Tensor:
    """A saved tensor that fits its parameter, on that one's device or shards."""
    key, slot = group.template.keys.get(name, name), group.recipe.slots.get(name)
    has_own_shape = slot is not None and slot.shape is not None
    if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_meta:
        raise ValueError(f"has no dense tensor for {key!r}")
    shape = entry_state.spec_for(group.recipe, param).arrays[name].shape if has_own_shape else _views.real_shape(param)
    if _views.real_shape(value) != shape:
        raise ValueError(f"has {key!r} of shape {tuple(value.shape)}, but needs {shape}")
    # torch keeps half-precision state beside half-precision weights. It is widened before the next step.
    is_narrowed = _views.is_half(value) > (_views.is_half(param) or is_compact)
    if not (value.is_floating_point() or value.is_complex()) or is_narrowed:
        raise ValueError(f"has {key!r} of dtype {value.dtype}, but state is float32 or float64")
    return value.detach().to(param.device) if has_own_shape else _views.placed_like(value.detach(), param)


def _foreign(value: Any, param: Tensor) -> Any:
    """A copy of what another tool keeps in our state, or of the slot of an option that has been switched off."""
    if isinstance(value, Tensor) and not (value.is_meta or _views.is_distributed(value)):
        return (_views.placed_like(value.detach(), param) if value.shape == param.shape else value.detach()).clone()
    return deepcopy(value)
