"""Functional state whose counts and carried numbers are on the parameters' GPU, as `capturable=True` asks."""

from collections.abc import Mapping, Sequence

from trackopt._engine import capturable
from trackopt._recipe.checks import checked_lr
from trackopt._recipe.recipe import Number, Recipe, Routes
from trackopt._state import keys
from trackopt._state.codecs import PARAMS
from trackopt._state.keys import SCALAR, STEP, State
from trackopt._state.leaves import Leaves
from trackopt.backends.arrays import Adapter, Array, adapter_for
from trackopt.backends.protocol import DeviceNumbers


def moved(routes: Routes, state: State, arrays: Sequence[Array]) -> State:
    """The state, with its numbers on the device of these arrays."""
    if not arrays:
        return state
    adapter = adapter_for(arrays[0])
    reasons = [capturable.why_not_capturable(route.recipe) for route in routes.by_label.values()]
    if reason := capturable.why_no_device(adapter, arrays) or next(filter(None, reasons), None):
        raise capturable.refusal(routes.name, reason)
    numbers = {key: state[key] for key in keys.first_numbers(routes)}
    return state | {
        key: adapter.scalar(n.item(), adapter_for(n).dtype_name(n), arrays[0]) for key, n in numbers.items()
    }


def numbers_for(state: State, parts: Mapping[str, Leaves]) -> DeviceNumbers | None:
    """What computes a step's numbers, if they all lie on the GPU that has all the parameters."""
    if not (parts and isinstance(state, Mapping) and capturable.is_on_a_gpu(state.get("step"))):
        return None
    arrays = [array for key, array in state.items() if key == "step" or str(key).startswith((SCALAR, STEP))]
    arrays += [x for part in parts.values() for x in part.columns[PARAMS]]
    adapter = adapter_for(state["step"])
    if all(map(adapter.owns, arrays)) and not adapter.why_traced(arrays, inplace=True):
        return capturable.numbers_for(adapter, state["step"], arrays)
    return None


def learning_rate(recipe: Recipe, adapter: Adapter, count: Array, size: int) -> Number:
    given = capturable.givens_of(recipe)
    if given.has_schedule:
        adapter.refuse_capture("its lr is a function of the count")
    if given.lr is not None:
        return given.lr
    # Reading the count waits for the device, so only a schedule gets the real one.
    return checked_lr(recipe.learning_rate(int(count) if given.has_schedule else 0, size))


def new_entries(device: DeviceNumbers, numbers: Mapping[str, Number]) -> State:
    """New arrays of the parameters' library."""
    entries = keys.host_entries(device.adapter, numbers)
    return {key: device.in_library(device.adapter.copy(number)) for key, number in entries.items()}
