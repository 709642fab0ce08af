"""Reads one parameter group of a checkpoint, and matches its parameters and options to ours."""

import json
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import NamedTuple

import torch
from torch import Tensor

from trackopt._recipe.checks import plain
from trackopt._state import migrations
from trackopt._state.keys import FORMAT
from trackopt.backends.arrays.torch_internals import WRAPPER_ATTRIBUTES
from trackopt.torch._groups.group import Options
from trackopt.torch._groups.template import Template
from trackopt.torch._state import torch_names
from trackopt.torch._state.bookkeeping import (
    CHOICE_KEY,
    FORMAT_KEY,
    HALF_KEY,
    ROUTE_KEY,
    RULE_KEY,
    STATELESS_KEY,
    bookkeeping,
)
from trackopt.torch._state.entry_state import Entry

_Name = tuple[str, ...]  # a parameter's name, split at its dots


class SavedGroup(NamedTuple):
    """A checkpoint's parameter group.

    Attributes:
        version: Its format. Another optimizer's group counts as having the current one.
        stateless: The positions of the parameters that had no state.
        packed: By position, the values that were saved in the group instead of in the parameter's entry.
    """

    options: Options
    version: int
    stateless: list[int]
    packed: dict[int, Entry]


def read_group(options: Options) -> SavedGroup:
    version = options.get(FORMAT_KEY, FORMAT)
    stateless = options.get(STATELESS_KEY) or []
    if not isinstance(stateless, str):
        return SavedGroup(options, version, stateless, packed={})
    if not migrations.has_packed_values(version):  # the string is left from the dict that was loaded into
        return SavedGroup(options, version, stateless=[], packed={})
    try:
        decoded = json.loads(stateless)
        packed = {
            int(place): {key: torch.tensor(value, dtype=torch.float64, device="cpu") for key, value in entry.items()}
            for place, entry in decoded["packed"].items()
        }
        return SavedGroup(options, version, decoded["stateless"], packed)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise ValueError(f"the checkpoint's {STATELESS_KEY!r} is damaged") from None


# Parameters


def places_in(saved: Options, ours: Options, number: int) -> list[int]:
    """The position of each of our parameters in the saved group: by name if the names match, and else by order."""
    size = len(saved.get("params", ())) if isinstance(saved, Mapping) else 0
    if size != len(ours["params"]):
        raise ValueError(f"the checkpoint's group {number} has {size} parameters, not {len(ours['params'])}")
    if str(saved.get(ROUTE_KEY, ours.get(ROUTE_KEY))) != str(ours.get(ROUTE_KEY)):
        raise ValueError(f"the checkpoint's group {number} is for {saved[ROUTE_KEY]!r}, not {ours.get(ROUTE_KEY)!r}")
    our_names, saved_names = ours.get("param_names", []), saved.get("param_names", [])
    for spelling in (_split, _without_wrappers, _without_common_root):
        wanted = spelling(our_names)
        places = {name: place for place, name in enumerate(spelling(saved_names))}
        if len(places) == size and places.keys() == set(wanted):
            return [places[name] for name in wanted]
    _refuse_misplaced_names(our_names, saved_names)
    return list(range(size))


def _split(names: Sequence[str]) -> list[_Name]:
    return [tuple(name.split(".")) for name in names]


def _without_wrappers(names: Sequence[str]) -> list[_Name]:
    return [tuple(part for part in name if part not in WRAPPER_ATTRIBUTES) for name in _split(names)]


def _without_common_root(names: Sequence[str]) -> list[_Name]:
    """The names without wrappers, and without the leading modules that all of them share."""
    shortened = _without_wrappers(names)
    while shortened and all(len(name) > 1 and name[0] == shortened[0][0] for name in shortened):
        shortened = [name[1:] for name in shortened]
    return shortened


def _refuse_misplaced_names(our_names: Sequence[str], saved_names: Sequence[str]) -> None:
    """Matching by order would be wrong if a name that both groups have stands at different positions."""
    ours, saved = _without_wrappers(our_names), _without_wrappers(saved_names)
    in_both = set(ours) & set(saved)
    for place, (our_name, saved_name) in enumerate(zip(ours, saved, strict=False)):
        if our_name != saved_name and (our_name in in_both or saved_name in in_both):
            raise ValueError(f"the checkpoint has {saved_names[place]!r} in the place of {our_names[place]!r}")


# Options


def merged_options(template: Template, ours: Options, saved: Options) -> Options:
    """The group after the load. It has the checkpoint's hyperparameters, and our parameters, rule and storage."""
    _require_continuable(template, saved)
    options = {key: ours[key] for key in (*template.defaults, *bookkeeping(template), ROUTE_KEY) if key in ours}
    options |= deepcopy({key: v for key, v in saved.items() if key not in (HALF_KEY, STATELESS_KEY, CHOICE_KEY)})
    for key in ("params", "param_names", "capturable", CHOICE_KEY, ROUTE_KEY, STATELESS_KEY):
        if key in ours:
            options[key] = ours[key]
    options["compact"] = ours.get("compact", False)
    if saved.get(RULE_KEY) != template.name and "betas" in template.defaults:
        # Another rule's checkpoint gives the first two. Any further ones stay ours.
        options["betas"] = (*plain(options["betas"])[:2], *plain(ours["betas"])[2:])
    if isinstance(ours.get("lr"), Tensor) and plain(ours["lr"]) == plain(options["lr"]):
        options["lr"] = ours["lr"]  # its owner may go on changing it in place
    return options | {RULE_KEY: template.name, FORMAT_KEY: FORMAT}


def _require_continuable(template: Template, saved: Options) -> None:
    name = saved.get(RULE_KEY) or torch_names.torch_class_of(saved)
    if torch_names.family(name) != torch_names.family(template.name):
        if name == "Adam" and RULE_KEY not in saved:
            name = "Adam or AdamW"  # torch's checkpoints do not name their class
        raise ValueError(f"the checkpoint is of {name}, which {template.name} cannot continue")
    if RULE_KEY in saved:
        migrations.check_format(saved.get(FORMAT_KEY))
    is_same_rule = saved.get(RULE_KEY) == template.name
    required = [*template.defaults, *bookkeeping(template)] if is_same_rule else ["lr"]
    for key in required:
        if key not in saved and key != STATELESS_KEY:
            raise ValueError(f"the checkpoint's parameter group has no {key!r}")
    if saved.get("amsgrad") and "amsgrad" not in template.defaults:
        raise ValueError(f"the checkpoint uses amsgrad, which {template.name} does not have")
    if name == "Adam" and saved["weight_decay"] and "decoupled_weight_decay" not in saved:
        raise ValueError(
            "the checkpoint is from before torch 2.6 and does not say whether it is Adam's or AdamW's: "
            'set "decoupled_weight_decay" in its param_groups'
        )
