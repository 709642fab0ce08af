"""Converts the state of earlier releases on its way in. No other file knows how they stored it.

Format 1 (release 0.1) named no rule, and held each residual as the float32 difference itself. In torch it had the
slots' own names, and in optax it was the flat functional state.

Format 2 (release 0.2) had already taken the newest weights into an average, so none is due. Labels shared the carried
numbers of the wrappers around `Routed`. In torch a group's label was a string.
"""

from collections.abc import Mapping

from trackopt._recipe.recipe import Recipe, Routes, level_of
from trackopt._state import codecs, recode
from trackopt._state.codecs import RESIDUAL, Values
from trackopt._state.keys import FORMAT, RULE, SCALAR, State, carried_key, first_numbers, is_host_key, rule_of
from trackopt.backends.arrays import Adapter, Array, adapter_for, is_array
from trackopt.backends.arrays.words import Words

# A residual that is still a difference. It cannot be coded until a step brings the weights that it belongs to.
DIFFERENCE = "dropped"


def check_format(version: object) -> None:
    if version not in range(1, FORMAT + 1):
        raise ValueError(f"the state has format {version!r}, but this version of trackopt reads 1 to {FORMAT}")


# The functional state


def upgraded(routes: Routes, state: State, version: int | None) -> State:
    """The state with today's keys. `version` is None under a tracer, where only the keys can tell it."""
    if version == FORMAT:
        return state
    adapter, new = adapter_for(state["step"]), dict(state)
    if rule_of(state) is None and version in (1, None):
        new[RULE + routes.name] = adapter.host_scalar(0, "int64")
    for route in routes.by_label.values():
        for name, first in route.recipe.carried.items():
            key, pool = carried_key(route, name), route.pools[level_of(name)]
            shared_key = f"{SCALAR}{name}/{pool}" if pool else SCALAR + name
            if key not in state and name in route.recipe.numbers_of_averages:
                new[key] = adapter.host_scalar(first, "float64")
            elif key not in state and shared_key in state:
                new[key] = adapter.copy(state[shared_key])
                new.pop(shared_key, None)
    new["format"] = adapter.host_scalar(FORMAT, "int64")
    return new


def with_differences_apart(state: State) -> State:
    """A new state, in which each residual that is a difference has moved to `DIFFERENCE` and left blank codes."""
    new = dict(state)
    for key, array in state.items():
        if key.partition("/")[0] == RESIDUAL and is_array(array) and adapter_for(array).dtype_name(array) == "float32":
            new[key] = adapter_for(array).zeros_like(array, "int16")
            new[DIFFERENCE + key.removeprefix(RESIDUAL)] = array
    return new


def with_coded_residual(adapter: Adapter, weights: Array, arrays: Values) -> Values:
    """One parameter's arrays, with any difference taken into its residual."""
    new = with_differences_apart(arrays)
    if DIFFERENCE not in new or RESIDUAL not in new or new[DIFFERENCE].shape != weights.shape:
        return arrays
    new[RESIDUAL] = residual_with(adapter, weights, new[RESIDUAL], new.pop(DIFFERENCE))
    return new


def spent_differences(state: State) -> State:
    """Zeros for the traced differences of a state, since a loop such as `lax.scan` needs every key back."""
    differences = {key: array for key, array in state.items() if key.partition("/")[0] == DIFFERENCE}
    return {
        key: adapter_for(array).zeros_like(array, "float32")
        for key, array in differences.items()
        if adapter_for(array).is_traced(array)
    }


def residual_with(adapter: Adapter, weights: Array, residual: Array, difference: Array) -> Array:
    """The codes of the difference, and of `residual` where that is 0."""
    codes, dtype = _coded_difference(adapter, weights, difference), adapter.dtype_name(residual)
    if dtype != "int16":
        share = recode.as_reals(adapter, {RESIDUAL: codes}, RESIDUAL, "float32")
        codes = recode.as_codes(adapter, share, RESIDUAL, dtype)[RESIDUAL]
    return adapter.copy(adapter.function("where")(difference == 0, residual, codes))


def _coded_difference(adapter: Adapter, weights: Array, difference: Array) -> Array:
    half = adapter.dtype_name(weights)
    with adapter.context(weights):
        near = adapter.cast(weights, "float32")
        exact = near + difference
        # A difference that does not round away belongs to a weight that the user has since replaced.
        exact = adapter.function("where")(adapter.rounded(exact, half) == near, exact, near)
        return adapter.copy(adapter.cast(codecs.residual_of(Words(adapter, "float32"), half, near, exact), "int16"))


# optax


def is_flat_in_optax(state: Mapping[str, object]) -> bool:
    """Whether a `TrackoptState` holds the functional state itself, and not a tree for each slot."""
    return not state or rule_of(state) is None


def could_be_of(routes: Routes, state: State) -> bool:
    """Whether a functional state may be this rule's. One that names no rule is judged by its keys."""
    if not state or rule_of(state) is not None:
        return RULE + routes.name in state
    slots = {name for route in routes.by_label.values() for name in route.recipe.slots}
    names = {key if is_host_key(key) else key.partition("/")[0] for key in state}
    return names - {"format", RESIDUAL} == {*slots, *first_numbers(routes)}


# torch


def upgraded_entry(
    recipe: Recipe, keys: Mapping[str, str], entry: Mapping[str, object], version: int
) -> dict[str, object]:
    """One parameter's entry in `optimizer.state`. `keys` has today's key for each slot that was renamed."""
    if version == 1:
        entry = {DIFFERENCE if name == RESIDUAL else keys.get(name, name): value for name, value in entry.items()}
    if version < 3 and "step" in entry:
        first_values = {SCALAR + name: recipe.carried[name] for name in recipe.numbers_of_averages}
        return {**first_values, **entry}
    return dict(entry)


def had_every_entry(version: int) -> bool:
    """Whether a checkpoint has an entry also for a parameter without slots, so that a missing one is damage."""
    return version == 1


def has_packed_values(version: int) -> bool:
    """Whether a saved group holds the numbers of averages, and running statistics."""
    return version >= 3
