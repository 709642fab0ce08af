"""Checks of hyperparameters."""

from collections.abc import Sequence
from math import inf, log, prod
from types import NoneType
from typing import Any

import numpy as np

from trackopt.backends.arrays import adapter_for, is_array
from trackopt.backends.ir.formula import Formula, applied

_PLAIN = {float, int, bool, str, NoneType}


def plain(value: Any) -> Any:
    """NumPy scalars and 0-d arrays as Python numbers, so that they promote nothing; lists as tuples."""
    if type(value) in _PLAIN or (type(value) is tuple and _PLAIN.issuperset(map(type, value))):
        return value
    if type(value) in (list, tuple) or _is_config_list(value):
        return tuple(map(plain, value))
    if _is_scalar_array(value) and not is_traced(value):
        return value.item() if hasattr(value, "item") else float(value)
    return value


def _is_config_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, (list, tuple, str, bytes))


def _is_scalar_array(value: Any) -> bool:
    """torch.optim takes a tensor with one element, of any rank, for a number."""
    return is_array(value) and (value.ndim == 0 or (adapter_for(value).name == "torch" and prod(value.shape) == 1))


def holds_scalar_arrays(value: Any) -> bool:
    """Whether a number, or one of a few, is an array of a library other than NumPy."""
    if type(value) in (tuple, list):
        return len(value) < 9 and not _PLAIN.issuperset(map(type, value)) and any(map(holds_scalar_arrays, value))
    return (
        type(value) not in (bool, int, str)
        and _is_scalar_array(value)
        and not isinstance(value, (np.ndarray, np.generic))
    )


def is_traced(value: Any) -> bool:
    if type(value) in (tuple, list):
        return any(map(is_traced, value))
    if type(value) is Formula:
        return value.inputs.is_live
    return type(value) not in (float, int) and is_array(value) and adapter_for(value).is_traced(value)


def is_number(value: object) -> bool:
    """Whether a field holds one plain number. Unlike `isinstance`, it lets a trace serve every value."""
    return type(value) in (float, int, Formula)


def log_of(field: float) -> float:
    """As `math.log`, but it lets a trace serve every value."""
    return applied(log, field)  # type: ignore[return-value]


def is_known_nonzero(value: Any) -> bool:
    return not is_traced(value) and value != 0


def require(name: str, value: Any, low: float = 0, high: float = inf, bounds: str = "[)") -> None:
    """Refuse all but a number in the interval. NaN is in none. What is being traced cannot be checked."""
    if type(value) is float and type(high) in (float, int) and low <= value < high and bounds == "[)":
        return
    if type(value) is not float and is_traced(value):
        return
    high = inf if is_traced(high) else high
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise TypeError(f"{name} must be a number, not {value!r}")
    above = value >= low if bounds[0] == "[" else value > low
    below = value <= high if bounds[1] == "]" else value < high
    if not (above and below):
        raise ValueError(f"{name} must be in {bounds[0]}{low:g}, {high:g}{bounds[1]}, not {value!r}")


def require_count(name: str, value: Any, least: int = 1) -> int:
    value = plain(value)
    if isinstance(value, bool) or not (isinstance(value, int) or is_traced(value)):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    require(name, value, least)
    return value


def require_one_of(name: str, value: Any, choices: Sequence[str | None]) -> None:
    if not isinstance(value, str | None) or value not in choices:
        listed = [f'"{choice}"' if choice else "None" for choice in choices]
        raise ValueError(f"{name} must be {', '.join(listed[:-1])} or {listed[-1]}, not {value!r}")


def require_betas(betas: Any, lengths: tuple[int, ...] = (2,)) -> tuple[float, ...]:
    if type(betas) is not tuple and is_array(betas) and betas.ndim == 1:
        betas = plain(list(betas))
    if not isinstance(betas, tuple) or len(betas) not in lengths:
        raise ValueError(f"betas must be {' or '.join(map(str, lengths))} numbers, not {betas!r}")
    for i, beta in enumerate(betas):
        require(f"betas[{i}]", beta, 0, 1)
    return betas


def checked_lr(lr: Any, name: str = "lr") -> Any:
    """The learning rate as a number, or as it is while a library traces it."""
    if type(lr) is float and 0 <= lr < inf:
        return lr
    if is_array(lr) and prod(lr.shape) == 1:
        lr = plain(lr[(0,) * lr.ndim])
        if is_array(lr):
            return lr
    if is_array(lr):
        raise ValueError(f"{name} must be one number, not an array of shape {tuple(lr.shape)}")
    require(name, lr)
    return lr
