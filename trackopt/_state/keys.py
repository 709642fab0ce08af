"""The keys of the functional state, which is a flat dict of arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

from trackopt._recipe.recipe import Route, Routes, level_of
from trackopt._state.codecs import PARAMS
from trackopt.backends.arrays import Adapter, Array

State = dict[str, Array]
FORMAT = 3
# The rule's name is in a key, because a value could not be read under jax.jit.
SCALAR, RULE, STEP = "scalar/", "rule/", "step/"


def is_host_key(key: str) -> bool:
    return key in ("format", "step") or key.startswith((SCALAR, RULE, STEP))


def count_key(label: str) -> str:
    return STEP + label if label else "step"


def carried_key(route: Route, name: str) -> str:
    """Each label has its own number, unless the rule that carries it shares it among all the labels that it wraps."""
    owner = route.pools[level_of(name) if name in route.recipe.shared else -1]
    return f"{SCALAR}{name}/{owner}" if owner else SCALAR + name


def first_numbers(routes: Routes) -> dict[str, Any]:
    """The counts and the carried numbers of a new state, by key."""
    numbers: dict[str, Any] = {"step": 0}
    for label, route in routes.by_label.items():
        numbers[count_key(label)] = 0
        for name, first in route.recipe.carried.items():
            numbers[carried_key(route, name)] = float(first)
    return numbers


def header(routes: Routes) -> dict[str, int]:
    return {"format": FORMAT, RULE + routes.name: 0}


def host_entries(adapter: Adapter, numbers: Mapping[str, Any]) -> State:
    return {key: adapter.host_scalar(v, "float64" if key.startswith(SCALAR) else "int64") for key, v in numbers.items()}


def slot_entries(paths: Sequence[str], columns: Mapping[str, Sequence[Array]]) -> State:
    return {
        name + path: array
        for name, column in columns.items()
        if name != PARAMS
        for path, array in zip(paths, column, strict=True)
        if array is not None
    }


def rule_of(state: Any) -> str | None:
    """The name of the rule that made a state, if it has one."""
    if not isinstance(state, Mapping) or "format" not in state or "step" not in state:
        raise TypeError('state must be what init returned, a dict with the keys "format" and "step"')
    names = [key.removeprefix(RULE) for key in state if str(key).startswith(RULE)]
    return names[0] if names else None  # torch 2.8 cannot compile `next` with a default
