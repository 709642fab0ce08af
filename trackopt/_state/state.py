"""Reads a functional state: upgrades it, makes it conform, and checks its keys and numbers."""

from collections.abc import Mapping
from functools import lru_cache, partial
from math import prod
from typing import Any

from trackopt._recipe.recipe import Route, Routes
from trackopt._state import migrations
from trackopt._state.codecs import PARAMS, RESIDUAL, codec_for, is_companion
from trackopt._state.keys import RULE, SCALAR, State, first_numbers, rule_of
from trackopt._state.leaves import Leaves, checked, one_of_each_dtype
from trackopt._state.spec import conform, names_in_any_storage
from trackopt._state.tree import first_few
from trackopt.backends.arrays import Array, adapter_for, is_array


def read(routes: Routes, state: Any, parts: Mapping[str, Leaves], unread: bool = False) -> tuple[State, dict[str, Any]]:
    """Give the leaves of each label their columns of the state.

    Returns:
        The state, and its counts and carried numbers. The state is a new one if its storage had to be converted.
        With `unread` the numbers stay arrays, so that nothing waits for a device.
    """
    is_named = type(state) is dict and RULE + routes.name in state and "format" in state and "step" in state
    if not is_named and (other := rule_of(state)) not in (None, routes.name):
        raise ValueError(f"the state is of {other}, not of {routes.name}; rule.adopt(state) takes it over on purpose")
    state, numbers = migrations.upgraded(routes, state, version_of(state)), first_numbers(routes)
    expected = ["format", RULE + routes.name, *numbers]
    keys = {}
    residuals: dict[str, str] = {}  # the dtype that each residual should have, by key
    for label, leaves in parts.items():
        keys[label] = _keys(routes.by_label[label], leaves, residuals)
        for name, column_keys in keys[label].items():
            expected += [key for key in column_keys if key] if is_companion(name) else column_keys
    fits = len(expected) == len(state) and all(map(state.__contains__, expected))
    if not fits or any([_dtype(state[key]) != dtype for key, dtype in residuals.items()]):  # noqa: C419
        spent, state = migrations.spent_differences(state), _conformed(routes, state, parts)
        fits = state.keys() == set(expected)
        state |= spent
    if not fits:
        problems = [f"{key!r} is missing" for key in sorted(set(expected) - set(state))]
        problems += [f"{key!r} is not expected" for key in sorted(set(state) - set(expected), key=str)]
        raise ValueError(f"the state does not fit this {routes.name} and these params: {first_few(problems)}")
    for key in numbers:
        numbers[key] = number_at(state, key, unread)
    for label, leaves in parts.items():
        for name, column_keys in keys[label].items():
            leaves.columns[name] = leaves.adapter.plain(list(map(state.get, column_keys)))
    return state, numbers


def version_of(state: State) -> int | None:
    """The state's format, which must be one that we read. It is None under a tracer."""
    version = number_at(state, "format")
    if type(version) is not int:
        return None
    migrations.check_format(version)
    return version


def _dtype(array: Any) -> str | None:
    return adapter_for(array).dtype_name(array) if is_array(array) else None


def _conformed(routes: Routes, state: State, parts: Mapping[str, Leaves]) -> State:
    state = dict(state)
    for label, leaves in parts.items():
        recipe, adapter = routes.by_label[label].recipe, leaves.adapter
        for row, (path, x) in enumerate(zip(leaves.paths, checked(leaves).columns[PARAMS], strict=True)):
            # A residual beside weights of full precision is left in, to be refused: the state is of other weights.
            names = [name for name in names_in_any_storage(recipe) if name != RESIDUAL or adapter.is_half(x)]
            names.append(migrations.DIFFERENCE)
            arrays = {name: state.pop(name + path) for name in names if name + path in state}
            arrays = migrations.with_coded_residual(adapter, x, arrays)
            arrays = conform(leaves.spec(recipe, row), adapter, arrays, partial(leaves.label, row=row))
            state |= {name + path: array for name, array in arrays.items()}
    return state


def _keys(route: Route, leaves: Leaves, residuals: dict[str, str]) -> dict[str, list[Any]]:
    """The key of each cell. It adds the dtype that each residual should have to `residuals`."""
    adapter, paths, params, recipe = leaves.adapter, leaves.paths, leaves.columns[PARAMS], route.recipe
    keys_of = _slot_keys if adapter.is_compiling() else _remembered_slot_keys
    keys: dict[str, list[Any]] = dict(keys_of(tuple(recipe.slots), tuple(paths)))
    if not recipe.is_compact and all(adapter.owns(x) and not adapter.is_half(x) for x in one_of_each_dtype(params)):
        return keys
    known: dict[Any, dict[str, str]] = {}
    for row, x in enumerate(params):
        if adapter.owns(x):
            kind = adapter.dtype_name(x), prod(x.shape) if recipe.is_compact else 0
            if kind not in known:
                known[kind] = {n: dtype for n, dtype in codec_for(recipe, *kind).dtypes.items() if is_companion(n)}
            for name, dtype in known[kind].items():
                if name not in keys:
                    keys[name] = [None] * len(paths)
                keys[name][row] = name + paths[row]
                if name == RESIDUAL:
                    residuals[name + paths[row]] = dtype
    return keys


def _slot_keys(slots: tuple[str, ...], paths: tuple[str, ...]) -> dict[str, list[str]]:
    return {name: [name + path for path in paths] for name in slots}


_remembered_slot_keys = lru_cache(maxsize=16)(_slot_keys)


def number_at(state: Mapping[str, Array], key: str, unread: bool = False) -> Any:
    """A Python number, or the array if it is to be `unread` or its library traces it."""
    value, is_integer = state[key], not key.startswith(SCALAR)
    if not is_array(value) or value.ndim:
        raise TypeError(f"state[{key!r}] must be a 0-d array, not {value!r}")
    adapter = adapter_for(value)
    dtype = adapter.dtype_name(value)
    if dtype not in (("int32", "int64") if is_integer else ("float32", "float64")):
        raise TypeError(f"state[{key!r}] has dtype {dtype}, not {'int64' if is_integer else 'float64'}")
    if unread or adapter.is_traced(value):
        return value
    number = int(value) if is_integer else float(value)
    if is_integer and number < 0:
        raise ValueError(f"state[{key!r}] is negative: {number}")
    return number
