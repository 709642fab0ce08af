"""The stored format of the functional state: a flat dict of arrays."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from math import prod
from typing import Any

from trackopt._data import recode
from trackopt._data.codecs import EXPONENT, PARAMS, RESIDUAL, arithmetic_dtype, codec_for, is_companion
from trackopt._data.leaves import Columns, Leaves, checked, one_of_each_dtype
from trackopt._data.tree import first_few
from trackopt._recipe.recipe import NESTED, Recipe, Route, Routes, level_of
from trackopt.backends.arrays import Adapter, Array, adapter_for, is_array
from trackopt.backends.arrays.layout import HALF

State = dict[str, Array]
FORMAT = 2
# The rule's name is in a key, because a value could not be read under jax.jit.
SCALAR, RULE, STEP = "scalar/", "rule/", "step/"


def is_host_key(key: str) -> bool:
    return key in ("format", "step") or key.startswith((SCALAR, RULE, STEP))


def count_key(label: str) -> str:
    return STEP + label if label else "step"


def carried_key(route: Route, name: str) -> str:
    pool = route.pools[level_of(name)]
    return f"{SCALAR}{name}/{pool}" if pool else SCALAR + name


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


def slot_entries(paths: Sequence[str], columns: Columns) -> State:
    return {
        name + path: array
        for name, column in columns.items()
        if name != PARAMS
        for path, array in zip(paths, column, strict=True)
        if array is not None
    }


def check_format(version: Any) -> None:
    if version not in (1, FORMAT):
        raise ValueError(f"the state has format {version!r}, but this version of trackopt reads 1 and {FORMAT}")


def rule_of(state: Any) -> str | None:
    """The name of the rule that made a state. Format 1 has none."""
    if not isinstance(state, Mapping) or "format" not in state or "step" not in state:
        raise TypeError('state must be what init returned, a dict with the keys "format" and "step"')
    return next((key.removeprefix(RULE) for key in state if str(key).startswith(RULE)), None)


def read(routes: Routes, state: Any, parts: Mapping[str, Leaves]) -> tuple[State, dict[str, Any]]:
    """Give the leaves of each label their columns of the state.

    Returns:
        The state, which is a new one if it was stored otherwise than the rule asks, and its counts and carried numbers.
    """
    is_named = type(state) is dict and RULE + routes.name in state and "format" in state
    if not is_named and (other := rule_of(state)) not in (None, routes.name):
        raise ValueError(f"the state is of {other}, not of {routes.name}; rule.adopt(state) takes it over on purpose")
    version = _number(state, "format")
    if type(version) is int:
        check_format(version)
    is_named = is_named or RULE + routes.name in state or (type(version) is int and version != 1)
    numbers, expected = first_numbers(routes), ["format", RULE + routes.name][: 1 + is_named]
    expected += numbers
    keys = {}
    residuals: dict[str, str] = {}
    for label, leaves in parts.items():
        keys[label] = _keys(routes.by_label[label], leaves, residuals)
        for name, own in keys[label].items():
            expected += [key for key in own if key] if is_companion(name) else own
    fits = len(expected) == len(state) and all(map(state.__contains__, expected))
    if not fits or any([_dtype(state[key]) != dtype for key, dtype in residuals.items()]):  # noqa: C419
        state = _recoded(routes, state, parts)
        fits = state.keys() == set(expected)
    if not fits:
        for leaves in parts.values():
            checked(Leaves(leaves.adapter, leaves.paths, {PARAMS: leaves.columns[PARAMS]}))
        problems = [f"{key!r} is missing" for key in sorted(set(expected) - set(state))]
        problems += [f"{key!r} is not expected" for key in sorted(set(state) - set(expected), key=str)]
        raise ValueError(f"the state does not fit this {routes.name} and these params: {first_few(problems)}")
    for key in numbers:
        numbers[key] = _number(state, key)
    for label, leaves in parts.items():
        for name, own in keys[label].items():
            leaves.columns[name] = leaves.adapter.plain(list(map(state.get, own)))
    return state, numbers


def _dtype(array: Any) -> str | None:
    return adapter_for(array).dtype_name(array) if is_array(array) else None


def _recoded(routes: Routes, state: State, parts: Mapping[str, Leaves]) -> State:
    state = dict(state)
    for label, leaves in parts.items():
        recipe, adapter = routes.by_label[label].recipe, leaves.adapter
        names = [*recipe.slots, *[name + EXPONENT for name in recipe.slots]]
        for path, x in zip(leaves.paths, checked(leaves).columns[PARAMS], strict=True):
            dtype = adapter.dtype_name(x)
            own = {
                name: state.pop(name + path) for name in (*names, *[RESIDUAL] * (dtype in HALF)) if name + path in state
            }
            if adapter.owns(old := own.get(RESIDUAL)) and (_dtype(old), old.shape) == ("float32", x.shape):  # type: ignore[union-attr]
                own[RESIDUAL] = recode.residual_from_difference(adapter, x, old)
            wanted = dict(codec_for(recipe, dtype, prod(x.shape)).codes)
            own = recode.recoded(adapter, own, wanted, arithmetic_dtype(dtype))
            state |= {name + path: array for name, array in own.items()}
    return state


def with_residuals_as_in(old: State, new: State, paths: Sequence[str], params: Sequence[Array]) -> State:
    """For a traced state of format 1, whose residuals must stay the float32 differences that they were."""
    for path, x in zip(paths, params, strict=True):
        if _dtype(old.get(RESIDUAL + path)) == "float32":
            adapter = adapter_for(x)
            exact = recode.exact_weights(adapter, x, new[RESIDUAL + path])
            new = {**new, RESIDUAL + path: exact - adapter.cast(x, "float32")}
    return new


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


def _number(state: Mapping[str, Array], key: str) -> Any:
    """A Python number, or the array while its library traces it."""
    value, integer = state[key], not key.startswith(SCALAR)
    if not is_array(value) or value.ndim:
        raise TypeError(f"state[{key!r}] must be a 0-d array, not {value!r}")
    adapter = adapter_for(value)
    dtype = adapter.dtype_name(value)
    if dtype not in (("int32", "int64") if integer else ("float32", "float64")):
        raise TypeError(f"state[{key!r}] has dtype {dtype}, not {'int64' if integer else 'float64'}")
    if adapter.is_traced(value):
        return value
    number = int(value) if integer else float(value)
    if integer and number < 0:
        raise ValueError(f"state[{key!r}] is negative: {number}")
    return number


def adopted(routes: Routes, state: Any) -> State:
    """A copy of another rule's state for this one. Names must match, but wrappers without slots may come or go."""
    other = rule_of(state) or "this state"
    check_format(_number(state, "format"))
    slots = {name for key in state if not is_host_key(key) and not is_companion(name := key.partition("/")[0])}
    carried: dict[str, list[str]] = {}  # a name has a key for each label
    for key in state:
        if key.startswith(SCALAR):
            carried.setdefault(key.split("/")[1], []).append(key)
    numbers = first_numbers(routes)
    sources: dict[str, str] = {}
    for label, route in routes.by_label.items():
        counts = {_number(state, key) for key in state if key.startswith(STEP)} - {0}
        if count_key(label) not in state and len(counts) > 1:
            raise ValueError(f"the labels of {other} have different counts, so {routes.name} cannot adopt it")
        numbers[count_key(label)] = _number(state, count_key(label) if count_key(label) in state else "step")
        found = _counterparts(route.recipe, slots, set(carried))
        sources |= {name: found.get(name, "") for name in route.recipe.slots}
        for name in found.keys() & route.recipe.carried.keys():
            own = carried_key(route, name)
            keys = [key for key in carried[found[name]] if key.split("/")[2:] == own.split("/")[2:]] or carried[
                found[name]
            ]
            if len(keys) > 1:
                raise ValueError(f"{other} has {found[name]!r} for several labels, so {routes.name} cannot adopt it")
            numbers[own] = _number(state, keys[0])
    if {*sources.values()} != slots:
        raise ValueError(f"{routes.name} has the slots {sorted(sources)}, and cannot adopt {other}'s {sorted(slots)}")
    sources |= {RESIDUAL: RESIDUAL} | {name + EXPONENT: source + EXPONENT for name, source in sources.items()}
    arrays = {
        name + key.removeprefix(source): adapter_for(array).copy(array)
        for name, source in sources.items()
        for key, array in state.items()
        if key.partition("/")[0] == source
    }
    numbers["step"] = _number(state, "step")
    return host_entries(adapter_for(state["step"]), header(routes) | numbers) | arrays


def _counterparts(recipe: Recipe, slots: set[str], carried: set[str]) -> dict[str, str]:
    """The other rule's name for ours. From the inside out, each of our levels takes the next one that fits it."""
    found: dict[str, str] = {}
    free = max(map(level_of, slots | carried), default=-1)
    for level in sorted({*map(level_of, (*recipe.slots, *recipe.carried))}, reverse=True):
        own_slots, own_numbers = (
            [n for n in names if level_of(n) == level] for names in (recipe.slots, recipe.carried)
        )
        for theirs in range(free, -1, -1):
            moved = {name: NESTED * theirs + name.rpartition(".")[2] for name in (*own_slots, *own_numbers)}
            for name in own_slots:
                if moved[name] not in slots and (stand_in := recipe.slots[name].stand_in):
                    moved[name] = NESTED * theirs + stand_in
            if {moved[name] for name in own_slots or own_numbers} <= (slots if own_slots else carried):
                found |= {
                    name: other for name, other in moved.items() if other in (slots if name in own_slots else carried)
                }
                free = theirs - 1
                break
    return found
