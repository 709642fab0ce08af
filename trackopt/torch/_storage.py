"""An entry's codes. They are local tensors, while a checkpoint has the reals that they stand for.

Those are shaped and sharded like their parameter, so that any tool can gather or reshard them.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trackopt._data import recode
from trackopt._data.codecs import EXPONENT, RESIDUAL, is_companion
from trackopt.backends.arrays.torch import TORCH
from trackopt.torch import _views

Entry = dict[str, Any]
# A residual of format 1, which is a difference. It is coded at the next step, when the weights are surely loaded.
DROPPED = "dropped"


def with_reals(entry: Any, param: Tensor) -> Any:
    """A copy of the entry without codes. Those of 8 bits fit bfloat16."""
    if not isinstance(entry, dict):
        return entry
    new = {key: value for key, value in entry.items() if not (isinstance(key, str) and key.endswith(EXPONENT))}
    for key in new:
        if isinstance(key, str) and recode.is_decodable(TORCH, entry, key):
            is_byte = entry[key].itemsize == 1 and not param.is_complex()
            if is_byte and entry[key].is_cpu and not entry[key].any():
                # Pages that are never written take no memory. accelerate saves and loads every new optimizer.
                reals = torch.from_numpy(np.zeros(entry[key].shape, np.int16)).view(torch.bfloat16)
            else:
                reals = recode.as_reals(TORCH, entry, key, "bfloat16" if is_byte else "float32")
            if _views.needs_view(param) and reals.shape == _views.local(param).shape:
                reals = _views.as_state(reals, param, reals.dtype if is_byte else None)
            new[key] = reals
    return new


def has_codes(entry: Entry, wanted: Mapping[str, tuple[tuple[int, ...], str]]) -> bool:
    """Whether it has just the `wanted` codes, by key."""
    coded = [key for key in entry if key in wanted or (isinstance(key, str) and is_companion(key))]
    found = {
        key: (tuple(entry[key].shape), TORCH.dtype_name(entry[key])) for key in coded if torch.is_tensor(entry[key])
    }
    return found == wanted


def encode(entry: Entry, param: Tensor, wanted: Mapping[str, tuple[tuple[int, ...], str]]) -> None:
    """Turn the reals that fit their parameter into codes."""
    for key, (shape, dtype) in wanted.items():
        reals = _views.local(entry[key]) if torch.is_tensor(entry.get(key)) else None
        if reals is not None and reals.is_floating_point() and tuple(reals.shape) == shape:
            entry.update(recode.as_codes(TORCH, reals.to(param.device), key, dtype))


def code_dropped(entry: Entry, param: Tensor) -> None:
    weights, dropped = _views.local(param), _views.local(entry[DROPPED])
    if RESIDUAL in entry and dropped.shape == weights.shape:
        codes = {RESIDUAL: recode.residual_from_difference(TORCH, weights, dropped.to(weights.device))}
        wanted = {RESIDUAL: TORCH.dtype_name(entry[RESIDUAL])}
        entry[RESIDUAL].copy_(recode.recoded(TORCH, codes, wanted, "float32")[RESIDUAL])
    del entry[DROPPED]
