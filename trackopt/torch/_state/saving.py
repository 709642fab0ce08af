"""Writes checkpoints. They have no codes, but the values that those stand for.

The values are shaped and sharded like their parameter, so that any tool can gather or reshard them.
"""

import json
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import StateDict

from trackopt._recipe.checks import plain
from trackopt._recipe.recipe import Recipe
from trackopt._state import recode
from trackopt._state.codecs import EXPONENT, RESIDUAL
from trackopt._state.keys import SCALAR
from trackopt.backends.arrays.torch import TORCH
from trackopt.backends.arrays.torch_internals import is_flattened_by_fsdp1
from trackopt.torch import _views
from trackopt.torch._groups.group import Options, States
from trackopt.torch._groups.template import Template
from trackopt.torch._modes import running_statistics
from trackopt.torch._state import entry_state, torch_names
from trackopt.torch._state.bookkeeping import HALF_KEY, ROUTE_KEY, RULE_KEY, STATELESS_KEY, add_missing_bookkeeping
from trackopt.torch._state.entry_state import Entry
from trackopt.torch._state.loans import Loans


def is_packed(key: object, recipe: Recipe) -> bool:
    """Whether a checkpoint has this key of an entry packed into its group's `STATELESS_KEY`.

    torch.distributed.checkpoint loads just the keys of a new optimizer's `state_dict()`. It would raise for one that an
    earlier release did not write, and silently drop one that comes with the first step. A string is one value to it.
    """
    return running_statistics.is_key(key) or key in [SCALAR + name for name in recipe.numbers_of_averages]


def entries_to_save(states: States, recipes: Mapping[Tensor, Recipe], loans: Loans | None) -> dict[Tensor, Entry]:
    """For each parameter of `recipes`, a copy of its entry. The tensors are all live, or all a snapshot.

    Without `loans` they are copied at once, for a state that a graph's replay may write at any time.
    """
    live = {param: entry for param, entry in states.items() if param in recipes and not _views.is_held_elsewhere(param)}
    saved = {param: _with_values(entry, param) if isinstance(entry, dict) else entry for param, entry in live.items()}
    cells = [(param, key) for param, entry in saved.items() if isinstance(entry, dict) for key in entry]
    has_copies = any(
        saved[param][key] is not live[param][key] or is_packed(key, recipes[param]) for param, key in cells
    )
    if has_copies or loans is None:
        for param, key in cells:
            if isinstance(saved[param][key], Tensor) and saved[param][key] is live[param][key]:
                saved[param][key] = _copy(live[param], key) if loans is None else loans.lend(live[param], key)
    return saved


def _is_number(key: object) -> bool:
    return key == "step" or str(key).startswith(SCALAR)


def _copy(entry: Entry, key: str) -> Tensor:
    return entry[key].to("cpu", copy=True) if _is_number(key) else entry[key].clone()


def _with_values(entry: Entry, param: Tensor) -> Entry:
    """A copy of the entry with values in the place of codes. Altered codes stay, for a load to refuse."""
    new = dict(entry)
    for key, value in entry.items():
        if isinstance(value, np.ndarray) and _is_number(key):  # see `NumpyCounts`
            new[key] = value.item()
        is_decodable = isinstance(key, str) and recode.is_decodable(TORCH, entry, key)
        if is_decodable and not entry_state.has_resized_codes(entry, key):
            new[key] = _decoded(entry, key, param)
            new.pop(key + EXPONENT, None)
    return new


def _decoded(entry: Entry, key: str, param: Tensor) -> Tensor:
    """The values that `entry[key]` stands for. Those of 8-bit codes fit bfloat16 exactly."""
    codes = entry[key]
    is_fsdp1 = is_flattened_by_fsdp1(param)  # it gathers all of a parameter's state through one buffer, of one dtype
    as_bfloat16 = codes.itemsize == 1 and not (param.is_complex() or is_fsdp1)
    if as_bfloat16 and codes.is_cpu and not codes.any():
        # Pages that are never written take no memory. accelerate saves and loads every new optimizer.
        values = torch.from_numpy(np.zeros(codes.shape, np.int16)).view(torch.bfloat16)
    else:
        values = recode.as_reals(TORCH, entry, key, "bfloat16" if as_bfloat16 else "float32")
    if is_fsdp1:
        values = values.to(_views.state_dtype(param))
    if _views.needs_view(param) and values.shape == _views.local(param).shape:
        values = _views.as_state(values, param, values.dtype if as_bfloat16 else None)
    return values


def with_bookkeeping(
    checkpoint: StateDict, template_of: Callable[[Options], Template], may_be_loaded_into: Callable[[], bool]
) -> StateDict:
    """Add our bookkeeping to the result of torch's `state_dict`, and make its numbers plain, in place.

    Args:
        may_be_loaded_into: Tells whether the caller may fill this dict from a file, and so needs all of its keys.
    """
    states = checkpoint["state"]
    # This holds also while there is nothing to pack: a new optimizer's checkpoint must have the form of a later one.
    is_packing = any(template_of(options).recipe.point_share for options in checkpoint["param_groups"])
    for options in checkpoint["param_groups"]:
        options.pop("rule", None)  # ZeRO copies it back in
        template = template_of(options)
        _make_options_plain(options, template)
        add_missing_bookkeeping(options, template)
        options[RULE_KEY] = template.name
        if options.get("capturable"):  # a checkpoint is the same in both modes
            options["capturable"] = False
        options["compact"] = bool(options.get("compact") or template.recipe.is_compact)
        if torch_names.family(template.name) == "SGD" and options.get("dampening") and not may_be_loaded_into():
            _drop_unstepped(states, options)
        packed = _take_packed(states, options, template.recipe) if is_packing else {}
        entries = [states.get(key) or {} for key in options["params"]]
        options[HALF_KEY] = [place for place, entry in enumerate(entries) if RESIDUAL in entry]
        stateless = [place for place, entry in enumerate(entries) if "step" not in entry]
        options[STATELESS_KEY] = json.dumps({"stateless": stateless, "packed": packed}) if is_packing else stateless
    return checkpoint


def _make_options_plain(options: Options, template: Template) -> None:
    """Replace what `torch.load(weights_only=True)` would refuse, and what its owner could change later."""
    options |= {key: plain(v) for key, v in options.items() if key in template.defaults or isinstance(v, np.generic)}
    if type(options.get(ROUTE_KEY, "")) not in (str, bool, int, float):
        options[ROUTE_KEY] = str(options[ROUTE_KEY])


def _drop_unstepped(states: dict[int, Entry], options: Options) -> None:
    """torch's SGD does not dampen its first step, and knows that step only by the absence of a buffer."""
    for key in options["params"]:
        if (states.get(key) or {}).get("step") == 0:
            states[key] = {k: v for k, v in states[key].items() if k not in ("step", "momentum_buffer", RESIDUAL)}


def _take_packed(states: dict[int, Entry], options: Options, recipe: Recipe) -> dict[int, Entry]:
    """Remove the keys that are saved packed from the group's entries, and give them by each parameter's position."""
    packed = {}
    for place, index in enumerate(options["params"]):
        entry = states.get(index) or {}
        if keys := [key for key in entry if is_packed(key, recipe)]:
            packed[place] = {key: _as_list(entry.pop(key)) for key in keys}
            if not entry:
                del states[index]
    return packed


def _as_list(value: object) -> object:
    return value.tolist() if isinstance(value, Tensor) else value
