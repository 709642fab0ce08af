"""Checks of hyperparameters."""

from math import inf
from typing import Any

from trackopt.backends.arrays import adapter_for, is_array


def plain(value: Any) -> Any:
    """NumPy scalars and 0-d arrays as Python numbers, so that they promote nothing; lists as tuples."""
    if type(value) in (float, int, bool, str):
        return value
    if type(value) in (list, tuple):
        return tuple(map(plain, value))
    if is_array(value) and value.ndim == 0 and not adapter_for(value).is_traced(value):
        return value.item() if hasattr(value, "item") else float(value)
    return value


def require(name: str, value: Any, low: float = 0, high: float = inf, bounds: str = "[)") -> None:
    """Refuse all but a number in the interval. NaN is in none."""
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise TypeError(f"{name} must be a number, not {value!r}")
    above = value >= low if bounds[0] == "[" else value > low
    below = value <= high if bounds[1] == "]" else value < high
    if not (above and below):
        raise ValueError(f"{name} must be in {bounds[0]}{low:g}, {high:g}{bounds[1]}, not {value!r}")


def require_count(name: str, value: Any, least: int = 1) -> int:
    value = plain(value)
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    require(name, value, least)
    return value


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
    if is_array(lr) and tuple(lr.shape) in ((), (1,)):
        lr = plain(lr[0] if lr.ndim else lr)
        if is_array(lr):
            return lr
    require(name, lr)
    return lr
