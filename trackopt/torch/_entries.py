"""One parameter's entry in `optimizer.state`: making it, and keeping it fit as the model is cast or moved."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trackopt import _slots
from trackopt._leaves import PARAMS, RESIDUAL, Leaves, check_array
from trackopt._rule import Rule
from trackopt._tree import label
from trackopt.backends.torch_adapter import TORCH
from trackopt.torch import _views
from trackopt.torch._numbers import first_values

Entry = dict[str, Any]
Given = Callable[[Tensor], Mapping[str, list[np.ndarray]]]  # the slots that array hyperparameters fill


def _is_optional(name: str) -> bool:
    """A residual comes and goes with a cast, and momentum with a scheduler. Both rightly start at zero."""
    return name == RESIDUAL or name.rpartition(".")[2] == "momentum"


def is_usable(entry: Entry | None, param: Tensor) -> bool:
    """Whether there is state, and it has values if the parameter has: a model can leave the meta device."""
    return bool(entry) and (param.is_meta or not any(getattr(v, "is_meta", False) for v in (entry or {}).values()))


@torch.no_grad()
def fresh(rule: Rule, param: Tensor, path: str, given: Given) -> Entry:
    local = _views.local(param)
    check_array(TORCH, local, label(PARAMS, path))
    slots = _slots.initial(rule, Leaves(TORCH, [path], {PARAMS: [local]}), given(param))
    return {**first_values(rule), **{name: _views.as_state(column[0], param) for name, column in slots.items()}}


@torch.no_grad()
def fit(rule: Rule, param: Tensor, path: str, given: Given, entry: Entry) -> None:
    """Give the entry the parameter's device, dtype and layout. What is wrong otherwise, the engine refuses."""
    arrays = [*rule.slots, *[RESIDUAL] * _views.is_half(param)]
    missing = [name for name in (*first_values(rule), *arrays) if name not in entry]
    if missing:
        lost = [name for name in missing if not _is_optional(name)]
        if lost and entry.get("step", 1) != 0:
            raise ValueError(
                f"the state of {label(PARAMS, path)} has no {lost[0]!r}; "
                "an option that adds state cannot be changed after the first step"
            )
        first = fresh(rule, param, path, given)
        entry.update({name: first[name] for name in missing})
    if RESIDUAL not in arrays:
        entry.pop(RESIDUAL, None)
    dtype = _views.state_dtype(param)
    for name in arrays:
        value = entry[name]
        if not isinstance(value, Tensor) or value.is_complex() > param.is_complex():
            continue
        if value.shape != param.shape:
            entry[name] = value.to(param.device, dtype if value.is_complex() else dtype.to_real())
        elif (value.dtype, value.device) != (dtype, param.device) or _lies_otherwise(value, param):
            entry[name] = torch.empty_like(param, dtype=dtype).copy_(value)


def _lies_otherwise(state: Tensor, param: Tensor) -> bool:
    """Whether `param` fills one block of memory in an order that `state` does not share."""
    if state.stride() == param.stride() or _views.is_distributed(param):
        return False
    order = TORCH.layout(_views.local(param)).order()
    return order is not None and TORCH.layout(_views.local(state)).order() != order
