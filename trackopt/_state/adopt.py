"""Hands one rule's state to another."""

from trackopt._recipe.recipe import NESTED, Recipe, Route, Routes, level_of
from trackopt._state import migrations
from trackopt._state.codecs import EXPONENT, RESIDUAL, is_companion
from trackopt._state.keys import (
    SCALAR,
    STEP,
    State,
    carried_key,
    count_key,
    first_numbers,
    header,
    host_entries,
    is_host_key,
    rule_of,
)
from trackopt._state.state import number_at, version_of
from trackopt.backends.arrays import adapter_for


def adopted(routes: Routes, state: State) -> State:
    """A copy of another rule's state for this one. Names must match, but wrappers without slots may come or go."""
    other = rule_of(state) or "this state"
    version = version_of(state)
    if other == routes.name:
        state = migrations.upgraded(routes, state, version)
    state = migrations.with_differences_apart(state)
    their_slots, their_carried_keys = _slots_in(state), _carried_keys_in(state)
    numbers = first_numbers(routes)
    sources: dict[str, str] = {}  # for each of our slots, the one that it is copied from
    for label, route in routes.by_label.items():
        counts = {number_at(state, key) for key in state if key.startswith(STEP)} - {0}
        if count_key(label) not in state and len(counts) > 1:
            raise ValueError(f"the labels of {other} have different counts, so {routes.name} cannot adopt it")
        numbers[count_key(label)] = number_at(state, count_key(label) if count_key(label) in state else "step")
        their_names = _counterparts(route.recipe, their_slots, set(their_carried_keys))
        sources |= {name: their_names.get(name, "") for name in route.recipe.slots}
        for name in their_names.keys() & route.recipe.carried.keys():
            their_name = their_names[name]
            keys = _keys_for_same_label(route, name, their_carried_keys[their_name])
            if len(keys) > 1 and len({number_at(state, key) for key in keys}) > 1:
                raise ValueError(f"{other} has {their_name!r} for several labels, so {routes.name} cannot adopt it")
            numbers[carried_key(route, name)] = number_at(state, keys[0])
    if set(sources.values()) != their_slots:
        raise ValueError(
            f"{routes.name} has the slots {sorted(sources)}, and cannot adopt {other}'s {sorted(their_slots)}"
        )
    arrays = _copied_arrays(state, sources)
    numbers["step"] = number_at(state, "step")
    return host_entries(adapter_for(state["step"]), header(routes) | numbers) | arrays


def _slots_in(state: State) -> set[str]:
    names = {key.partition("/")[0] for key in state if not is_host_key(key)}
    return {name for name in names if not is_companion(name) and name != migrations.DIFFERENCE}


def _carried_keys_in(state: State) -> dict[str, list[str]]:
    """The keys of each carried number, by its name. It has one key for each label."""
    keys: dict[str, list[str]] = {}
    for key in state:
        if key.startswith(SCALAR):
            keys.setdefault(key.split("/")[1], []).append(key)
    return keys


def _keys_for_same_label(route: Route, name: str, their_keys: list[str]) -> list[str]:
    """Those of their keys that have the label of our carried number, or all of them if none has."""
    label = carried_key(route, name).split("/")[2:]
    return [key for key in their_keys if key.split("/")[2:] == label] or their_keys


def _copied_arrays(state: State, slot_sources: dict[str, str]) -> State:
    """Copies of the slots under our names, with the arrays that codecs keep beside them."""
    sources = slot_sources | {name + EXPONENT: source + EXPONENT for name, source in slot_sources.items()}
    sources |= {name: name for name in (RESIDUAL, migrations.DIFFERENCE)}
    return {
        name + key.removeprefix(source): adapter_for(array).copy(array)
        for name, source in sources.items()
        for key, array in state.items()
        if key.partition("/")[0] == source
    }


def _counterparts(recipe: Recipe, their_slots: set[str], their_numbers: set[str]) -> dict[str, str]:
    """The other rule's name for each of our slots and carried numbers that it has.

    From the innermost rule outwards, each of our levels of nesting takes the next level of theirs that fits it.
    """
    found: dict[str, str] = {}
    deepest_free = max(map(level_of, their_slots | their_numbers), default=-1)
    our_levels = {level_of(name) for name in (*recipe.slots, *recipe.carried)}
    for level in sorted(our_levels, reverse=True):
        our_slots = [name for name in recipe.slots if level_of(name) == level]
        our_numbers = [name for name in recipe.carried if level_of(name) == level]
        for their_level in range(deepest_free, -1, -1):
            slots = {name: _slot_at_level(recipe, name, their_level, their_slots) for name in our_slots}
            numbers = {name: _name_at_level(name, their_level) for name in our_numbers}
            # A level is matched by its slots, and by its numbers only if it has no slots.
            fits = set(slots.values()) <= their_slots if slots else set(numbers.values()) <= their_numbers
            if fits:
                found |= {name: theirs for name, theirs in numbers.items() if theirs in their_numbers} | slots
                deepest_free = their_level - 1
                break
    return found


def _name_at_level(name: str, level: int) -> str:
    return NESTED * level + name.rpartition(".")[2]


def _slot_at_level(recipe: Recipe, name: str, level: int, their_slots: set[str]) -> str:
    """The name that our slot would have at that level, or the name of its stand-in if they have no such slot."""
    same_name, stand_in = _name_at_level(name, level), recipe.slots[name].stand_in
    return NESTED * level + stand_in if stand_in and same_name not in their_slots else same_name
