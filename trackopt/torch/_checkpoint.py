"""Validates and copies a checkpoint, ours or one of `torch.optim.Adam`, without touching the optimizer."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from trackopt._data.codecs import COMPANIONS, PARAMS
from trackopt._data.leaves import stored
from trackopt._data.state import FORMAT, SCALAR, check_format
from trackopt._data.tree import label
from trackopt._recipe.checks import plain
from trackopt._recipe.recipe import Recipe, stand_ins
from trackopt.rules.adam import Adam, AdamW
from trackopt.rules.tracking import AdaTrack
from trackopt.torch import _entries, _views
from trackopt.torch._group import Group, Options
from trackopt.torch._template import Template

RULE_KEY, FORMAT_KEY, HALF_KEY, QUERY = "trackopt_rule", "trackopt_format", "trackopt_half", "query"
CHOICE_KEY, ROUTE_KEY = "trackopt_choice", "route"
_ADAM_SLOTS = {"exp_avg": "m", "exp_avg_sq": "v", "max_exp_avg_sq": "v_max"}
_CODE_PATH_SWITCHES = ("foreach", "fused", "capturable", "differentiable")


def bookkeeping(template: Template) -> Options:
    """What a group holds beside hyperparameters. It is here because torch's tools keep no other top-level key."""
    return {
        RULE_KEY: template.name,
        FORMAT_KEY: FORMAT,
        **({"training": True} if template.recipe.point else {}),
        **({"refreshed": False} if template.recipe.restart else {}),
    }


def restored(
    current: list[Options], template_of: Callable[[Options], Template], checkpoint: Any
) -> tuple[dict[Tensor, Any], list[Options]]:
    """The `state` and `param_groups` that the checkpoint stands for."""
    if not isinstance(checkpoint, Mapping) or not isinstance(checkpoint.get("state"), Mapping):
        raise ValueError('a checkpoint must be a dict with "state" and "param_groups", as state_dict() returns')
    saved_groups, saved_states = checkpoint.get("param_groups", ()), checkpoint["state"]
    if len(saved_groups) != len(current):
        raise ValueError(f"the checkpoint has {len(saved_groups)} parameter groups, not {len(current)}")
    states, groups, claimed = {}, [], set()
    for number, (ours, saved) in enumerate(zip(current, saved_groups, strict=True)):
        ids, template = _ids_in_our_order(ours, saved, number), template_of(ours)
        if saved.get(ROUTE_KEY) != ours.get(ROUTE_KEY):
            raise ValueError(
                f"the checkpoint's group {number} has the label {saved.get(ROUTE_KEY)!r}, not {ours.get(ROUTE_KEY)!r}"
            )
        claimed.update(ids)
        from_adam = saved.get(RULE_KEY) != ours[RULE_KEY]
        options = _options_from_adam(template, ours, saved) if from_adam else _own_options(template, saved)
        options.update({key: ours[key] for key in ("params", "param_names", CHOICE_KEY) if key in ours})
        group = Group(template, options, number)
        group.follow()
        half = {key for position, key in enumerate(saved["params"]) if position in saved.get(HALF_KEY, ())}
        keys = dict(zip(ours["params"], ids, strict=True))
        for key in (HALF_KEY, *[CHOICE_KEY] * (CHOICE_KEY not in ours)):
            options.pop(key, None)
        options[FORMAT_KEY] = FORMAT
        for param, path in group.members.items():
            entry = saved_states.get(keys[param])
            try:
                if from_adam:
                    entry = _entry_from_adam(group.recipe, entry) if entry else None
                elif entry is None and param.requires_grad:
                    raise ValueError("is missing")
                if entry is not None and not _is_unstarted(entry):
                    states[param] = _copied_entry(group, param, entry, keys[param] in half)
            except ValueError as error:
                raise ValueError(f"the checkpoint's state of {label(PARAMS, path)} {error}") from None
        groups.append(options)
    if saved_states.keys() - claimed:
        raise ValueError(
            f"the checkpoint has state for {next(iter(saved_states.keys() - claimed))!r}, which is in no group"
        )
    return states, groups


def completed(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """torch's `state_dict`, with what tells a lost entry or residual from one that never was."""
    states = checkpoint["state"]
    for options in checkpoint["param_groups"]:
        options.pop("rule", None)  # ZeRO copies it back in
        for key in options["params"]:
            states[key] = dict(states.get(key) or {"step": torch.zeros((), dtype=torch.float64, device="cpu")})
        half = [position for position, key in enumerate(options["params"]) if states[key].keys() & {*COMPANIONS}]
        if half:
            options[HALF_KEY] = half
    return checkpoint


def _is_unstarted(entry: Any) -> bool:
    return isinstance(entry, Mapping) and list(entry) == ["step"] and _count(entry["step"]) == 0


def _ids_in_our_order(ours: Options, saved: Any, number: int) -> list[Any]:
    ids = list(saved.get("params", ())) if isinstance(saved, Mapping) else []
    if len(ids) != len(ours["params"]):
        raise ValueError(f"the checkpoint's group {number} has {len(ids)} parameters, not {len(ours['params'])}")
    names, saved_names = ours.get("param_names", []), saved.get("param_names", [])
    if len(set(names)) == len(ids) and sorted(names) == sorted(saved_names):
        by_name = dict(zip(saved_names, ids, strict=True))
        return [by_name[name] for name in names]
    shared = set(names) & set(saved_names)
    for name, saved_name in zip(names, saved_names, strict=False):
        if name != saved_name and shared & {name, saved_name}:
            raise ValueError(f"the checkpoint has {saved_name!r} in the place of {name!r}")
    return ids


def _own_options(template: Template, saved: Options) -> Options:
    check_format(saved.get(FORMAT_KEY))
    for key in (*template.defaults, *bookkeeping(template)):
        if key not in saved:
            raise ValueError(f"the checkpoint's parameter group has no {key!r}")
    return deepcopy({key: value for key, value in saved.items() if key != "param_names"})


def _options_from_adam(template: Template, ours: Options, saved: Options) -> Options:
    name = saved.get(RULE_KEY, "Adam" if "amsgrad" in saved else "another optimizer")
    if name not in ("Adam", "AdamW") or type(template.rule) not in (Adam, AdamW, AdaTrack):
        raise ValueError(f"the checkpoint is of {name}, which {ours[RULE_KEY]} cannot continue")
    if RULE_KEY in saved:
        check_format(saved.get(FORMAT_KEY))
    for key in ("lr", "betas", "eps", "weight_decay"):
        if key not in saved:
            raise ValueError(f"the checkpoint's parameter group has no {key!r}")
    if saved["amsgrad"] and isinstance(template.rule, AdaTrack):
        raise ValueError("the checkpoint uses amsgrad, which AdaTrack does not have")
    if saved["weight_decay"] and "decoupled_weight_decay" not in saved:
        raise ValueError(
            "the checkpoint is from before torch 2.6 and does not say whether it is Adam's or AdamW's: "
            'set "decoupled_weight_decay" in its param_groups'
        )
    dropped = (*_CODE_PATH_SWITCHES, "param_names", RULE_KEY, *["amsgrad"] * isinstance(template.rule, AdaTrack))
    options = {**ours, **deepcopy({key: value for key, value in saved.items() if key not in dropped})}
    options["betas"] = (*plain(saved["betas"]), *ours["betas"][2:])
    return options


def _entry_from_adam(recipe: Recipe, entry: Any) -> Any:
    if not isinstance(entry, Mapping):
        return entry
    renamed = {_ADAM_SLOTS.get(name, name): value for name, value in entry.items()}
    for name, value in renamed.items():
        if name != "step" and isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex()):
            renamed[name] = value.to(_views.state_dtype(value))
    return {name: renamed[other] for name, other in stand_ins(recipe.slots).items() if other in renamed} | renamed


def _count(value: Any) -> int:
    count = plain(value)
    if isinstance(count, bool) or not isinstance(count, int | float) or not (0 <= count < 2**53 and count % 1 == 0):
        raise ValueError(f"has the step count {value!r}")
    return int(count)


def _copied_entry(group: Group, param: Tensor, entry: Any, had_residual: bool) -> dict[str, Any]:
    if not isinstance(entry, Mapping):
        raise ValueError(f"is a {type(entry).__name__}, not a dict")
    scalars = [SCALAR + name for name in group.recipe.carried]
    in_eval = not group.options.get("training", True) and _count(entry.get("step", 0)) > 0
    needed = ["step", *scalars, *group.recipe.slots, *[QUERY] * in_eval, *COMPANIONS * had_residual]
    for name in needed:
        if name not in entry:
            advice = "; call eval() before loading with torch.distributed.checkpoint" * (name == QUERY)
            raise ValueError(f"has no {name!r}{advice}")
    copied: dict[str, Any] = {"step": torch.tensor(_count(entry["step"]), dtype=torch.float64, device="cpu")}
    for name, value in entry.items():
        if name in scalars:
            if not isinstance(plain(value), float):
                raise ValueError(f"has {value!r} for the number {name!r}")
            copied[name] = torch.tensor(plain(value), dtype=torch.float64, device="cpu")
        elif name != "step":  # also the slot of an option that has been switched off
            copied[name] = _copied_array(group.recipe, param, name, value)
    return copied


def _copied_array(recipe: Recipe, param: Tensor, name: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_meta:
        raise ValueError(f"has no dense tensor for {name!r}")
    has_own_shape = _entries.has_own_shape(recipe, name)
    shape = stored(recipe, _entries.alone(param, ""), 0)[name][0] if has_own_shape else _views.real_shape(param)
    if _views.real_shape(value) != shape:
        raise ValueError(f"has {name!r} of shape {tuple(value.shape)}, but needs {shape}")
    if not (value.is_floating_point() or value.is_complex()) or (name != QUERY and _views.is_half(value)):
        raise ValueError(f"has {name!r} of dtype {value.dtype}, but state is float32 or float64")
    return (value.detach().to(param.device) if has_own_shape else _views.placed_like(value.detach(), param)).clone()
