"""Writes checkpoints, and validates and copies one, ours or torch's, without touching the optimizer."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from trackopt._data.codecs import PARAMS, RESIDUAL
from trackopt._data.leaves import stored
from trackopt._data.state import FORMAT, check_format
from trackopt._data.tree import label
from trackopt._recipe.checks import plain
from trackopt._recipe.recipe import stand_ins
from trackopt.torch import _entries, _names, _storage, _views
from trackopt.torch._counts import first_values
from trackopt.torch._entries import QUERY, Entry
from trackopt.torch._group import Group, Options
from trackopt.torch._storage import DROPPED
from trackopt.torch._template import Template

RULE_KEY, FORMAT_KEY, CHOICE_KEY, ROUTE_KEY = "trackopt_rule", "trackopt_format", "trackopt_choice", "route"
# Positions in a saved group. They tell an entry or a residual that was lost from one that never was.
HALF_KEY, STATELESS_KEY = "trackopt_half", "trackopt_stateless"
_WRAPPING_MODULES = ("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


def bookkeeping(template: Template) -> Options:
    """What a group holds beside hyperparameters. It is here because torch's tools keep no other top-level key."""
    return {
        RULE_KEY: template.name,
        FORMAT_KEY: FORMAT,
        **({"training": True} if template.recipe.point else {}),
        **({"refreshed": False} if template.recipe.restart else {}),
    }


def completed(checkpoint: dict[str, Any], template_of: Callable[[Options], Template]) -> dict[str, Any]:
    """torch's `state_dict`, with plain numbers and our bookkeeping."""
    states = checkpoint["state"] = {
        key: dict(e) if isinstance(e, dict) else e for key, e in checkpoint["state"].items()
    }
    for options in checkpoint["param_groups"]:
        options.pop("rule", None)  # ZeRO copies it back in
        template = template_of(options)
        options |= {
            key: plain(v) for key, v in options.items() if key in template.defaults or isinstance(v, np.generic)
        }
        options |= bookkeeping(template) | options | {RULE_KEY: template.name}
        options["compact"] = bool(options.get("compact") or template.recipe.is_compact)
        entries = [states.get(key) or {} for key in options["params"]]
        options[HALF_KEY] = [place for place, entry in enumerate(entries) if RESIDUAL in entry]
        options[STATELESS_KEY] = [place for place, entry in enumerate(entries) if "step" not in entry]
    return checkpoint


def restored(
    current: list[Options], template_of: Callable[[Options], Template], checkpoint: Any
) -> tuple[dict[Any, Any], list[Options]]:
    """The `state` and `param_groups` that the checkpoint stands for."""
    if not isinstance(checkpoint, Mapping) or not isinstance(checkpoint.get("state"), Mapping):
        raise ValueError('a checkpoint must be a dict with "state" and "param_groups", as state_dict() returns')
    saved_groups, saved_states = checkpoint.get("param_groups", ()), checkpoint["state"]
    if len(saved_groups) != len(current):
        raise ValueError(f"the checkpoint has {len(saved_groups)} parameter groups, not {len(current)}")
    states: dict[Any, Any] = {}
    groups, claimed = [], set()
    for number, (ours, saved) in enumerate(zip(current, saved_groups, strict=True)):
        places = dict(zip(ours["params"], _places_in(saved, ours, number), strict=True))
        group = Group(template_of(ours), _options(template_of(ours), ours, saved), number)
        group.follow()
        for param, place in places.items():
            try:
                entry = _entry(
                    group, param, saved_states.get(saved["params"][place], None if saved_states else {}), saved, place
                )
            except ValueError as error:
                raise ValueError(f"the checkpoint's state of {label(PARAMS, group.members[param])} {error}") from None
            states |= {param: entry} if entry else {}
        claimed.update(saved["params"])
        groups.append(group.options)
    for key in saved_states.keys() - claimed:
        if isinstance(key, int):
            raise ValueError(f"the checkpoint has state for {key!r}, which is in no group")
        states[key] = deepcopy(saved_states[key])  # another tool's
    return states, groups


def _places_in(saved: Any, ours: Options, number: int) -> list[int]:
    """Where each of our parameters is in the saved group."""
    size = len(saved.get("params", ())) if isinstance(saved, Mapping) else 0
    if size != len(ours["params"]):
        raise ValueError(f"the checkpoint's group {number} has {size} parameters, not {len(ours['params'])}")
    if saved.get(ROUTE_KEY, ours.get(ROUTE_KEY)) != ours.get(ROUTE_KEY):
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
    name = saved.get(RULE_KEY) or _names.torch_class_of(saved)
    if _names.family(name) != _names.family(template.name):
        raise ValueError(f"the checkpoint is of {name}, which {template.name} cannot continue")
    if RULE_KEY in saved:
        check_format(saved.get(FORMAT_KEY))
    for key in (*template.defaults, *bookkeeping(template)) if saved.get(RULE_KEY) == template.name else ("lr",):
        if key not in saved:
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
    options |= {key: ours[key] for key in ("params", "param_names", CHOICE_KEY) if key in ours}
    options["compact"] = ours.get("compact", False)
    if saved.get(RULE_KEY) != template.name and "betas" in template.defaults:
        options["betas"] = (*plain(options["betas"])[:2], *plain(ours["betas"])[2:])
    if isinstance(ours.get("lr"), Tensor) and plain(ours["lr"]) == plain(options["lr"]):
        options["lr"] = ours["lr"]  # its owner may go on changing it in place
    return options | {RULE_KEY: template.name, FORMAT_KEY: FORMAT}


def migrated(template: Template, entry: Mapping[str, Any]) -> Entry:
    """An entry of format 1, which had the slots' own names."""
    return {DROPPED if name == RESIDUAL else template.keys.get(name, name): value for name, value in entry.items()}


def _entry(group: Group, param: Tensor, given: Any, saved: Options, place: int) -> Entry | None:
    is_ours, keys = saved.get(RULE_KEY) == group.template.name, group.template.keys
    if param not in group.members or not (given or (is_ours and param.requires_grad)):
        return deepcopy(given)
    if given is None and place not in saved.get(STATELESS_KEY, ()) and (saved[FORMAT_KEY] == 1 or group.recipe.slots):
        raise ValueError("is missing; to start it afresh, make its entry {}")
    if not isinstance(given or {}, Mapping):
        raise ValueError(f"is a {type(given).__name__}, not a dict")
    entry = {key: value for key, value in (given or {}).items() if value is not None}
    entry = migrated(group.template, entry) if saved.get(FORMAT_KEY) == 1 else entry
    slots = [keys.get(name, name) for name in group.recipe.slots]
    if "step" not in entry and entry.keys() & {*slots} and _names.family(group.template.name) in ("SGD", "Muon"):
        entry["step"] = 1  # torch's classes count nothing, and have a buffer only after a step
    if not entry.keys() & {"step", *slots} or (list(entry) == ["step"] and _count(entry["step"]) == 0):
        return {key: _foreign(value, param) for key, value in entry.items() if key != "step"}
    if not is_ours:
        shapes = stored(group.recipe, _entries.alone(param, ""), 0) if group.recipe.has_shaped_slots else {}
        empty = {keys.get(name, name): torch.zeros(shape) for name, (shape, _) in shapes.items() if 0 in shape}
        substitutes = {
            keys.get(name, name): keys.get(other, other) for name, other in stand_ins(group.recipe.slots).items()
        }
        numbers = {key: first for key, first in first_values(group.recipe).items() if key != "step"}
        entry = numbers | empty | {key: entry[other] for key, other in substitutes.items() if other in entry} | entry
    is_stepped = _count(entry.get("step", 0)) > 0
    needed = [
        *first_values(group.recipe),
        *[key for key, slot in zip(slots, group.recipe.slots.values(), strict=True) if is_stepped],
    ]
    needed += [QUERY] * (is_stepped and not group.options.get("training", True))
    for key in (*needed, *[DROPPED if saved.get(FORMAT_KEY) == 1 else RESIDUAL] * (place in saved.get(HALF_KEY, ()))):
        if key not in entry:
            advice = "; call eval() before loading with torch.distributed.checkpoint" * (key == QUERY)
            raise ValueError(f"has no {RESIDUAL if key == DROPPED else key!r}{advice}")
    try:
        return _copied(group, param, entry, bool(saved.get("compact") or group.recipe.is_compact))
    except ValueError:
        if is_stepped or group.options.get("refreshed"):
            raise
        return None  # it was made for another shape or device, and holds nothing yet


def _count(value: Any) -> int:
    count = plain(value)
    if isinstance(count, bool) or not isinstance(count, int | float) or not (0 <= count < 2**53 and count % 1 == 0):
        raise ValueError(f"has the step count {value!r}")
    return int(count)


def _copied(group: Group, param: Tensor, entry: Entry, is_compact: bool) -> Entry:
    names = {group.template.keys.get(name, name): name for name in (*group.recipe.slots, RESIDUAL, DROPPED, QUERY)}
    codes = {} if is_lazy(param) else _entries.codes_of(group.recipe, group.template.keys, param)
    copied = {}
    for key, value in entry.items():
        if key in first_values(group.recipe):
            number = _count(value) if key == "step" else plain(value)
            if key != "step" and not isinstance(number, float):
                raise ValueError(f"has {value!r} for the number {key!r}")
            copied[key] = torch.tensor(number, dtype=torch.float64, device="cpu")
        elif key in names:
            array = _array(group, param, names[key], value, is_compact)
            copied[key] = array if key in codes else array.clone()
        else:
            copied[key] = _foreign(value, param)
    _storage.encode(copied, param, codes)
    return copied


def _array(group: Group, param: Tensor, name: str, value: Any, is_compact: bool) -> Tensor:
    key, has_own_shape = group.template.keys.get(name, name), _entries.has_own_shape(group.recipe, name)
    if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_meta:
        raise ValueError(f"has no dense tensor for {key!r}")
    shape = stored(group.recipe, _entries.alone(param, ""), 0)[name][0] if has_own_shape else _views.real_shape(param)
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
