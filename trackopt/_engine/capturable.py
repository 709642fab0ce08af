"""Steps whose counts, hyperparameters, sums and skips stay on the device, so that a CUDA graph can replay them.

The schedule and the programs are those of any step. What differs is that a frame's numbers are arrays, that a
`Scalars` runs as a kernel, and that a skip is data.
"""

from collections.abc import Mapping, Sequence
from functools import partial

from trackopt._engine import analysis, sharing
from trackopt._engine.lowered import schedule_of
from trackopt._engine.numbers import Frame, kinds_of
from trackopt._engine.schedule import Scalars, Segment, Whole
from trackopt._engine.traces import Storage, Trace, Untraced, trace_scalars, trace_segment
from trackopt._recipe.recipe import Givens, Recipe
from trackopt._recipe.source import TracedFields
from trackopt.backends import cuda
from trackopt.backends.arrays import Adapter, Array, adapter_for, is_array
from trackopt.backends.ir.formula import LiveInputs, computation
from trackopt.backends.protocol import DeviceNumbers


def why_no_device(adapter: Adapter, arrays: Sequence[Array]) -> str | None:
    """Why a step on these arrays cannot have its numbers on their device."""
    if adapter.name not in ("cupy", "torch") or adapter.why_no_kernel(arrays):
        return "it is for CuPy arrays and torch's CUDA tensors"
    gpus = {adapter.layout(array).gpu for array in arrays}
    if None in gpus or len(gpus) > 1:
        return "it is for parameters that are all on one CUDA device"
    return cuda.why_unusable(*gpus)


def numbers_for(adapter: Adapter, count: Array, arrays: Sequence[Array]) -> DeviceNumbers | None:
    """What computes the numbers of a step on these arrays, if they can be on the device that has `count`."""
    one_on_each_device = {str(adapter.device(array)): array for array in (count, *arrays)}
    return None if why_no_device(adapter, [*one_on_each_device.values()]) else cuda.numbers_on(adapter, count)


def givens_of(recipe: Recipe) -> Givens:
    """How the recipe's numbers were given, leaving out the arrays that are not on a GPU."""
    kept = recipe.source.kept
    if "givens" not in kept:
        given = recipe.source.given()
        arrays = [own for own in given.arrays if is_on_a_gpu(own.array)]
        kept["givens"] = given._replace(arrays=arrays, lr=given.lr if is_on_a_gpu(given.lr) else None)
    return kept["givens"]


def why_not_capturable(recipe: Recipe) -> str | None:
    """Why a replay of this recipe's step would not be its next step."""
    kept = recipe.source.kept
    if "obstacle" not in kept:
        kept["obstacle"] = _obstacle(recipe)
    return kept["obstacle"]


def _obstacle(recipe: Recipe) -> str | None:
    given = givens_of(recipe)
    for name, _, position in given.arrays:
        if position is None and name != "lr":
            return f"its {name} is an array on a GPU, and only a finite float can be read from there"
    if given.derived and given.arrays:
        return f"it computes {given.derived[0]} once, and {given.arrays[0].name} may change; make it a property"
    if given.has_default_lr and given.arrays:
        return f"its default lr may depend on {given.arrays[0].name}, which is an array on a GPU; give an lr"
    if given.has_schedule:
        return "its lr is a function of the count; give lr as a device array, and write each new value into that"
    for operation in schedule_of(recipe).operations:
        if type(operation) is Whole and (operation.when or operation.over == "all"):
            name = getattr(operation.passes[0].pass_in(recipe).function, "__name__", "a pass")
            if operation.when:
                return f"its {name} runs on some steps only"
            return f"its {name} is a Whole pass over all tensors"
    if reason := analysis.why_untraced(recipe):
        return reason
    if analysis.reads_mutable_fields(recipe):
        return "it reads a field that can change, such as a dict, which a graph would freeze"
    return None


def refusal(name: str, reason: str) -> ValueError:
    return ValueError(f"{name} cannot be captured, so capturable must be False: {reason}")


class LiveStep:
    """One job's recipe, with the hyperparameters that were given as arrays on the device read anew by each step."""

    def __init__(self, recipe: Recipe, device: DeviceNumbers) -> None:
        self.recipe, self.device = recipe, device
        self.given = {own.position: own for own in givens_of(recipe).arrays if own.position is not None}
        if "reads mutable" not in recipe.source.kept:
            recipe.source.kept["reads mutable"] = analysis.reads_mutable_fields(recipe)
        self.reads_mutable: bool = recipe.source.kept["reads mutable"]  # it is then traced for each step
        self._recipes: dict[str, Recipe] = {}
        self._reals: dict[int, Array] = {}

    def real(self, array: Array) -> Array:
        """A given array's present value, as one float64."""
        if id(array) not in self._reals:
            dtype, gpu = adapter_for(array).dtype_name(array), adapter_for(array).layout(array).gpu
            if dtype not in ("float32", "float64") or gpu != self.device.gpu:
                raise TypeError(
                    f"in a capturable {self.recipe.name}, a hyperparameter on a GPU must be float32 or float64 and on "
                    f"the parameters' device, not {dtype} on device {gpu}"
                )
            self._reals[id(array)] = self.device.view(array).reshape(()).astype("float64")
        return self._reals[id(array)]

    def trace(self, operation: Scalars | Segment, frames: Sequence[Frame], storage: Storage | None) -> Trace | Untraced:
        """An operation's trace. A constant that depends on a given array is an array on the device."""
        kept = self.recipe.source.kept
        key = ("live", operation, storage, kinds_of(operation, frames))
        if key not in kept or self.reads_mutable:
            inputs = LiveInputs({at: given.name for at, given in self.given.items()})
            recipe = self._with_fields({at: inputs.formula(at) for at in self.given})
            if isinstance(operation, Scalars):
                kept[key] = sharing.attempt(partial(trace_scalars, operation, frames), recipe)
            else:
                assert storage is not None
                kept[key] = sharing.attempt(partial(trace_segment, operation, frames, storage), recipe)
            if not inputs.is_faithful:
                del kept[key]
                raise refusal(self.recipe.name, "it asks for the type of a hyperparameter that is an array on a GPU")
        trace = kept[key]
        if isinstance(trace, Untraced):
            return trace
        values = _Values(self)
        return trace._replace(constants=tuple([[computation(c)(values) for c in own] for own in trace.constants]))

    def recipe_for(self, library: Adapter) -> Recipe:
        """For the passes that run as they are written, on the arrays of this library."""
        if not self.given:
            return self.recipe
        if library.name not in self._recipes:
            reals = {at: self.real(given.array) for at, given in self.given.items()}
            if library.name != self.device.adapter.name:
                reals = {at: self.device.in_library(own) for at, own in reals.items()}
            self._recipes[library.name] = self._with_fields(reals)
        return self._recipes[library.name]

    def _with_fields(self, fields: Mapping[int, object]) -> Recipe:
        source = self.recipe.source
        return source.remake(TracedFields(lambda at: fields.get(at, source.floats[at])))._replace(source=source)


class _Values(list[float]):
    """A rule's floats as a formula reads them."""

    def __init__(self, live: LiveStep) -> None:
        self.live = live

    def __getitem__(self, position: int) -> Array:  # type: ignore[override]
        return self.live.real(self.live.given[position].array)


def is_on_a_gpu(value: object) -> bool:
    if not is_array(value):
        return False
    adapter = adapter_for(value)
    if adapter.name not in ("cupy", "torch"):
        return False
    return not adapter.is_traced(value) and adapter.has_addresses([value]) and adapter.layout(value).gpu is not None
