"""Writes checkpoints. They have no codes, but the values that those stand for.

The values are shaped and sharded like their parameter, so that any tool can gather or reshard them.
"""

import json
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trackopt._recipe.checks import plain
from trackopt._recipe.recipe import Recipe
from trackopt._state import recode
from trackopt._state.codecs import EXPONENT, RESIDUAL
from trackopt._state.keys import FORMAT, SCALAR
from trackopt.backends.arrays.torch import TORCH
from trackopt.torch import _views
from trackopt.torch._groups.group import Options, States
from trackopt.torch._groups.template import Template
from trackopt.torch._modes import running_statistics
from trackopt.torch._state import entry_state, torch_names
from trackopt.torch._state.entry_state import Entry

RULE_KEY, FORMAT_KEY, CHOICE_KEY, ROUTE_KEY = "trackopt_rule", "trackopt_format", "trackopt_choice", "route"
# Positions in a saved group. They tell an entry or a residual that was lost from one that never was.
HALF_KEY, STATELESS_KEY = "trackopt_half", "trackopt_stateless"


def bookkeeping(template: Template) -> Options:
    """What a group holds beside hyperparameters. It is here because torch's tools keep no other top-level key."""
    options: Options = {RULE_KEY: template.name, FORMAT_KEY: FORMAT}
    if template.recipe.point:
        options["training"] = True
        options[STATELESS_KEY] = []  # a flattened distributed checkpoint gives back only the keys of a live group
    if template.recipe.restart:
        options["refreshed"] = False
    return options


def is_packed(key: object, recipe: Recipe) -> bool:
    """Whether a checkpoint has this key of an entry packed into its group's `STATELESS_KEY`.

    torch.distributed.checkpoint loads just the keys of a new optimizer's `state_dict()`. It would raise for one that an
    earlier release did not write, and silently drop one that comes with the first step. A string is one value to it.
    """
    return running_statistics.is_key(key) or key in [SCALAR + name for name in recipe.numbers_of_averages]


class Loans:
    """The live tensors that a checkpoint shares, where its other values are copies.

    Such a checkpoint is a snapshot. Most are dropped before the next step, so its tensors are copied only then.
    """

    def __init__(self) -> None:
        self.lent: list[tuple[weakref.ref[Tensor], Entry, str]] = []

    def lend(self, entry: Entry, key: str) -> Tensor:
        tensor = entry[key]
        if tensor.ndim == 0 or (tensor.is_cpu and not _views.is_distributed(tensor) and tensor.is_shared()):
            return tensor.clone()  # it has to stay where it is
        view = tensor.detach()
        self.lent.append((weakref.ref(view), entry, key))
        return view

    def end(self) -> None:
        """Before a write to the state. It leaves the checkpoints that are still held alone with their memory."""
        held = {(id(entry), key): (entry, key) for view, entry, key in self.lent if view() is not None}
        for entry, key in held.values():
            if isinstance(entry.get(key), Tensor):
                entry[key] = entry[key].clone()
        self.forget()

    def forget(self) -> None:
        self.lent = []


def is_elsewhere(param: Tensor) -> bool:
    """Whether FSDP1 has left all of a parameter to other processes. Its count here would contradict theirs."""
    return _views.is_of_fsdp1(param) and param.numel() == 0


def entries_to_save(states: States, recipes: Mapping[Tensor, Recipe], loans: Loans) -> dict[Tensor, Any]:
    """For each parameter of `recipes`, a copy of its entry. The tensors are all live, or all a snapshot."""
    live = {param: entry for param, entry in states.items() if param in recipes and not is_elsewhere(param)}
    saved = {param: _with_values(entry, param) if isinstance(entry, dict) else entry for param, entry in live.items()}
    cells = [(param, key) for param, entry in saved.items() if isinstance(entry, dict) for key in entry]
    if any(saved[param][key] is not live[param][key] or is_packed(key, recipes[param]) for param, key in cells):
        for param, key in cells:
            if isinstance(saved[param][key], Tensor) and saved[param][key] is live[param][key]:
                saved[param][key] = loans.lend(live[param], key)
    return saved


def _with_values(entry: Entry, param: Tensor) -> Entry:
    """Values in the place of codes; those of 8 bits fit bfloat16. Altered codes stay, for a load to refuse."""
    new = dict(entry)
    for key in entry:
        if (
            isinstance(key, str)
            and recode.is_decodable(TORCH, entry, key)
            and not entry_state.has_resized_codes(entry, key)
        ):
            # FSDP1 gathers all of a parameter's state through one buffer, of one dtype.
            is_byte = entry[key].itemsize == 1 and not (param.is_complex() or _views.is_of_fsdp1(param))
            if is_byte and entry[key].is_cpu and not entry[key].any():
                # Pages that are never written take no memory. accelerate saves and loads every new optimizer.
                values = torch.from_numpy(np.zeros(entry[key].shape, np.int16)).view(torch.bfloat16)
            else:
                values = recode.as_reals(TORCH, entry, key, "bfloat16" if is_byte else "float32")
            if _views.is_of_fsdp1(param):
                values = values.to(_views.state_dtype(param))
            if _views.needs_view(param) and values.shape == _views.local(param).shape:
                values = _views.as_state(values, param, values.dtype if is_byte else None)
            new[key] = values
            new.pop(key + EXPONENT, None)
    return new


def completed(
    checkpoint: dict[str, Any], template_of: Callable[[Options], Template], is_template: Callable[[], bool]
) -> dict[str, Any]:
    """torch's `state_dict`, with plain numbers and our bookkeeping. `is_template` says if it may be loaded into."""
    states = checkpoint["state"]
    # Also while there is nothing to pack, since a new optimizer's checkpoint must have the form of a later one.
    is_packing = any(template_of(options).recipe.point_share for options in checkpoint["param_groups"])
    for options in checkpoint["param_groups"]:
        options.pop("rule", None)  # ZeRO copies it back in
        template = template_of(options)
        options |= {
            key: plain(v) for key, v in options.items() if key in template.defaults or isinstance(v, np.generic)
        }
        options |= bookkeeping(template) | options | {RULE_KEY: template.name}
        options["compact"] = bool(options.get("compact") or template.recipe.is_compact)
        if type(options.get(ROUTE_KEY, "")) not in (str, bool, int, float):  # weights_only would refuse it
            options[ROUTE_KEY] = str(options[ROUTE_KEY])
        if torch_names.family(template.name) == "SGD" and options.get("dampening") and not is_template():
            _drop_unstepped(states, options)
        packed = _take_packed(states, options, template.recipe) if is_packing else {}
        entries = [states.get(key) or {} for key in options["params"]]
        options[HALF_KEY] = [place for place, entry in enumerate(entries) if RESIDUAL in entry]
        stateless = [place for place, entry in enumerate(entries) if "step" not in entry]
        options[STATELESS_KEY] = json.dumps({"stateless": stateless, "packed": packed}) if is_packing else stateless
    return checkpoint


def _drop_unstepped(states: dict[Any, Any], options: Options) -> None:
    """torch's SGD does not dampen its first step, and knows that step only by the absence of a buffer."""
    for key in options["params"]:
        if (states.get(key) or {}).get("step") == 0:
            states[key] = {k: v for k, v in states[key].items() if k not in ("step", "momentum_buffer", RESIDUAL)}


def _take_packed(states: dict[Any, Any], options: Options, recipe: Recipe) -> dict[int, Entry]:
    """Remove the keys that are saved packed from the group's entries, and give them by each parameter's position."""
    packed = {}
    for place, index in enumerate(options["params"]):
        entry = states.get(index) or {}
        if keys := [key for key in entry if is_packed(key, recipe)]:
            packed[place] = {key: _as_list(entry.pop(key)) for key in keys}
            if not entry:
                del states[index]
    return packed


def _as_list(value: Any) -> Any:
    return value.tolist() if isinstance(value, Tensor) else value
