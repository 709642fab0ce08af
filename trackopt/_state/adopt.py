"""Hands one rule's state to another."""

from typing import Any

from trackopt._recipe.recipe import NESTED, Recipe, Routes, level_of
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


def adopted(routes: Routes, state: Any) -> State:
    """A copy of another rule's state for this one. Names must match, but wrappers without slots may come or go."""
    other = rule_of(state) or "this state"
    version = version_of(state)
    if other == routes.name:
        state = migrations.upgraded(routes, state, version)
    state = migrations.with_differences_apart(state)
    names = {key.partition("/")[0] for key in state if not is_host_key(key)}
    slots = {name for name in names if not is_companion(name) and name != migrations.DIFFERENCE}
    carried: dict[str, list[str]] = {}  # a name has a key for each label
    for key in state:
        if key.startswith(SCALAR):
            carried.setdefault(key.split("/")[1], []).append(key)
    numbers = first_numbers(routes)
    sources: dict[str, str] = {}
    for label, route in routes.by_label.items():
        counts = {number_at(state, key) for key in state if key.startswith(STEP)} - {0}
        if count_key(label) not in state and len(counts) > 1:
            raise ValueError(f"the labels of {other} have different counts, so {routes.name} cannot adopt it")
        numbers[count_key(label)] = number_at(state, count_key(label) if count_key(label) in state else "step")
        found = _counterparts(route.recipe, slots, set(carried))
        sources |= {name: found.get(name, "") for name in route.recipe.slots}
        for name in found.keys() & route.recipe.carried.keys():
            own = carried_key(route, name)
            candidates = carried[found[name]]
            keys = [key for key in candidates if key.split("/")[2:] == own.split("/")[2:]] or candidates
            if len(keys) > 1 and len({number_at(state, key) for key in keys}) > 1:
                raise ValueError(f"{other} has {found[name]!r} for several labels, so {routes.name} cannot adopt it")
            numbers[own] = number_at(state, keys[0])
    if {*sources.values()} != slots:
        raise ValueError(f"{routes.name} has the slots {sorted(sources)}, and cannot adopt {other}'s {sorted(slots)}")
    sources |= {name + EXPONENT: source + EXPONENT for name, source in sources.items()}
    sources |= {name: name for name in (RESIDUAL, migrations.DIFFERENCE)}
    arrays = {
        name + key.removeprefix(source): adapter_for(array).copy(array)
        for name, source in sources.items()
        for key, array in state.items()
        if key.partition("/")[0] == source
    }
    numbers["step"] = number_at(state, "step")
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
