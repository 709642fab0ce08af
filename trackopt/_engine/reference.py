"""The back end that runs passes as they are written, one array operation at a time."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from math import inf

import numpy as np

from trackopt._engine.capturable import LiveStep
from trackopt._engine.element import NEW, Element, has_own_shape
from trackopt._engine.numbers import Frame, is_flag
from trackopt._engine.run import NamedSums, Request, Run
from trackopt._engine.schedule import Map, Reduce, Segment, is_last
from trackopt._engine.traces import Trace, Untraced
from trackopt._recipe.passes import Scope, lazy_scope, scope
from trackopt._recipe.recipe import Number, Recipe
from trackopt._state.codecs import PARAMS, Values, arithmetic_dtype, codec_of, is_channels_last, unused_slots
from trackopt._state.leaves import GRADIENTS, Columns, Leaves, Shard
from trackopt.backends.arrays import Adapter, Array, is_array
from trackopt.backends.arrays.layout import CODES
from trackopt.backends.arrays.namespace import Differentiable
from trackopt.backends.arrays.words import Words

_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


class Reference:
    """It serves any arrays, and every row of a job. A trace tells it only that the passes are elementwise and pure."""

    name = "reference"

    def why_unsupported(self, adapter: Adapter, arrays: list[Array]) -> None:
        return None

    def compile(self, request: Request) -> "Reference":
        return self

    def map(self, run: Run, operation: Map, trace: Trace | Untraced, columns: Columns) -> None:
        is_unknown = _needs_whole_tensors(trace)
        columns.update(on_each_leaf(run, operation, whole=is_unknown, copies=is_unknown))

    def reduce(self, run: Run, operation: Reduce, trace: Trace | Untraced) -> Callable[[], NamedSums]:
        is_unknown = _needs_whole_tensors(trace)
        n_rows, found = len(run.leaves.paths), {}
        if is_unknown:  # the next step's sums may have other names
            run.has_plain_numbers = False
        for row in run.rows:
            with context_of(run, row):
                leaf = leaf_of(run, row, whole=is_unknown, copies=is_unknown)
                for name, factors in leaf.run(operation, run.frames).items():
                    found[name, row] = leaf.inner_product(*factors)
        names = list({name: None for name, _ in found})
        sums = [found.get((name, row), 0.0) for row in range(n_rows) for name in names]
        return lambda: (names, _gathered(run, sums))


REFERENCE = Reference()


def _needs_whole_tensors(trace: Trace | Untraced) -> bool:
    """A slot with a shape of its own is whole on every process, and would not fit a shard."""
    return isinstance(trace, Untraced) or bool(trace.shaped)


def _gathered(run: Run, sums: list[Number]) -> Array:
    """Python's floats, or one vector if the library is tracing any of them."""
    adapter = run.adapter
    if any(map(adapter.is_traced, sums)):
        return adapter.xp.stack([adapter.host_scalar(part, adapter.widest()) for part in sums])
    adapter.refuse_capture("its sums are not in a kernel, and are read by the host")
    return [float(part) for part in sums]


def number_of_row(number: Array, row: int) -> Number:
    return number[row] if getattr(number, "ndim", 0) else number


def context_of(run: Run, row: int) -> AbstractContextManager[object]:
    return run.adapter.context(run.leaves.columns[PARAMS][row], run.inplace)


def written_recipe(run: Run) -> Recipe:
    """The recipe whose passes run as they are written."""
    return run.recipe if run.live is None else run.live.recipe_for(run.adapter)


def leaf_of(run: Run, row: int, *, whole: bool, copies: bool) -> "ArrayLeaf":
    return ArrayLeaf(written_recipe(run), run.leaves, row, whole=whole, copies=copies, live=run.live)


def on_each_leaf(run: Run, segment: Segment, whole: bool, copies: bool, flag: Array = True) -> Columns:
    """The results of a segment, on the rows that are not idle and whose `flag` is true."""
    leaves, outputs = run.leaves, {}
    for row in run.rows:
        with context_of(run, row):
            leaf = leaf_of(run, row, whole=whole, copies=copies)
            leaf.run_if(number_of_row(flag, row), segment, run.frames)
            outputs[row] = leaf.outputs(segment)
        if not is_last(segment):
            for name in outputs[row].keys() & leaves.columns.keys():
                leaves.columns[name][row] = outputs[row][name]  # frees this run's earlier value at once
    return as_columns(run.recipe, leaves, outputs)


class ArrayLeaf(Element):
    """One leaf's arrays.

    Code that no trace has shown to be elementwise must see `whole` tensors, and code that none has shown to leave
    its arguments alone must get `copies`.
    """

    foreign: Collection[int] = ()  # the ids of other rows' arrays, which a pass over all tensors may hand this one

    def __init__(
        self, recipe: Recipe, leaves: Leaves, row: int, *, whole: bool, copies: bool, live: LiveStep | None = None
    ) -> None:
        adapter = self.adapter = leaves.adapter
        given = {name: column[row] for name, column in leaves.columns.items() if column[row] is not None}
        self.recipe, self.row, self.like, self.lends_copies = recipe, row, given[PARAMS], copies
        self.broadcast: Values = {}  # views of small arrays of our own
        self.shard = leaves.shard(row) if whole else None
        self.shape = tuple(self.like.shape) if self.shard is None else self.shard.shape
        self.dtype = arithmetic_dtype(adapter.dtype_name(self.like))
        shapes = self.stored_shapes = {name: tuple(array.shape) for name, array in given.items()}
        self.axes = leaves.axes(recipe, row) if whole else None
        self._numbers = NumberArrays(live, adapter, self.dtype, self.like)
        self.xp, self.words = self._numbers.xp, Words(adapter, self.dtype, is_channels_last(shapes))
        self.stored_as = {name: adapter.dtype_name(array) for name, array in given.items()}
        columns = {n: adapter.cast(a, "int32" if self.stored_as[n] in CODES else self.dtype) for n, a in given.items()}
        self.inputs = [*given.values(), *columns.values()]
        super().__init__(recipe, codec_of(self.stored_as, unused_slots(shapes)), columns)
        if self.shard is not None:
            self.values = self._made_whole(self.values, self.shard)
            self.replaced = self._made_whole(self.replaced, self.shard)

    def _made_whole(self, values: Values, shard: Shard) -> Values:
        return {name: a if has_own_shape(self.recipe, name) else shard.whole(a) for name, a in values.items()}

    def run_if(self, flag: Number, segment: Segment, frames: Sequence[Frame]) -> None:
        if self.adapter.is_traced(flag):
            old = {name: value for name, value in self.values.items() if name not in GRADIENTS}
            chosen = self.adapter.choose(flag, partial(self._values_after, segment, frames), old)
            self.changed = {name: chosen[name] for name in self.changed}
        elif flag:
            self.run(segment, frames)

    def _values_after(self, segment: Segment, frames: Sequence[Frame]) -> Values:
        self.run(segment, frames)
        return {name: value for name, value in self.values.items() if name not in GRADIENTS}

    def numbers(self, frames: Sequence[Frame], index: int) -> Scope:
        """This leaf's numbers as 0-d arrays, so that arithmetic on them rounds as it does in a kernel."""
        frame = frames[index] if self.axes is None else {**frames[index], "axes": self.axes}
        if self.adapter.is_compiling():
            return scope({name: self._numbers.of_row(value, self.row) for name, value in frame.items()})
        return lazy_scope(frame, partial(self._numbers.of_row, row=self.row))  # on a GPU, making each costs a launch

    def lend(self, name: str) -> Array:
        return self.adapter.copy(self.values[name]) if self.lends_copies else self.values[name]

    def fitted(self, name: str, value: object) -> Array:
        shape = self.stored_shapes[name] if has_own_shape(self.recipe, name) else self.shape
        value = self._numbers.as_array(value, self.dtype, f"{self.recipe.name} gave {name}")
        if tuple(value.shape) == shape:
            return value
        if name in self.recipe.scratch and value.ndim in (0, len(shape)):
            value = self.adapter.copy(value)
            self.broadcast[name] = self.adapter.xp.broadcast_to(value, shape)
            return self.broadcast[name]
        if value.ndim:
            raise ValueError(f"{self.recipe.name} gave {name} the shape {tuple(value.shape)}, not {shape}")
        return self.adapter.xp.broadcast_to(value, shape)

    def outputs(self, segment: Segment) -> Values:
        """The results, as arrays of their columns' dtypes. Those that outlive the step share no memory."""
        adapter, taken, outputs = self.adapter, list(self.inputs), {}
        for name, value in self.results(segment).items():
            held_as = "bfloat16" if name.removeprefix(NEW) in self.recipe.narrow_scratch else self.dtype
            value = adapter.cast(value, self.stored_as[name] if is_last(segment) else held_as)
            is_at_hand = any(value is other for other in (*self.inputs, *self.broadcast.values()))
            if is_at_hand and name.startswith(NEW) and name.removeprefix(NEW) not in self.recipe.slots:
                outputs[name] = value  # later passes read each element of it before they write that element
                continue
            if any(value is other for other in taken) or (self.foreign and id(value) in self.foreign):
                value = adapter.copy(value)
            taken.append(value)
            outputs[name] = adapter.result(value, self.like)
        return outputs

    def inner_product(self, a: Number, b: Number) -> Array:
        xp, widest = self.adapter.xp, self.adapter.widest(self.like)
        subject = f"{self.recipe.name} gave a factor"
        wide_a, wide_b = self._numbers.as_array(a, widest, subject), self._numbers.as_array(b, widest, subject)
        return xp.sum(self.part(PARAMS, xp.broadcast_to(wide_a * wide_b, self.shape)))

    def part(self, name: str, value: Array) -> Array:
        return value if self.shard is None or has_own_shape(self.recipe, name) else self.shard.part(value)


class NumberArrays:
    """Turns numbers into arrays beside one parameter, `like`, whose arithmetic has `dtype`."""

    def __init__(self, live: LiveStep | None, adapter: Adapter, dtype: str, like: Array) -> None:
        self.live, self.adapter, self.dtype, self.like = live, adapter, dtype, like
        self.xp = _Namespace(adapter, dtype, like)

    def of_row(self, value: Number, row: int) -> Array:
        number = number_of_row(value if self.live is None else self.live.device.in_library(value), row)
        dtype = "bool" if is_flag(number) else self.dtype
        if isinstance(number, (np.generic, np.ndarray)):
            number = number.item()
        if type(number) is float and dtype == "float32" and abs(number) > _LARGEST_FLOAT32:
            number *= inf  # a sum may be beyond float32, which only matters if it is used
        is_number = isinstance(number, (int, float)) or is_array(number)
        return self.adapter.scalar(number, dtype, self.like) if is_number else number

    def as_array(self, value: Number, dtype: str, subject: str) -> Array:
        """What a pass has computed. `subject` starts the message if that is on another device."""
        adapter = self.adapter
        if not adapter.owns(value):
            return adapter.scalar(value, dtype, self.like)
        array: Array = value
        if array.ndim and adapter.device(array) != adapter.device(self.like):
            raise ValueError(
                f"{subject} on {adapter.device(array)}, but its parameter is on {adapter.device(self.like)}"
            )
        return adapter.cast(array, dtype)


class _Namespace(Differentiable):
    def __init__(self, adapter: Adapter, dtype: str, like: Array) -> None:
        super().__init__(adapter)
        self._dtype, self._like = dtype, like

    def where(self, condition: Array, a: Number, b: Number) -> Array:
        """Two floats give the arithmetic dtype, as in a kernel, and not the library's default."""
        if isinstance(a, (int, float)) and isinstance(b, (int, float)) and float in (type(a), type(b)):
            a = self._adapter.scalar(a, self._dtype, self._like)
        return self._adapter.function("where")(condition, a, b)


def as_columns(recipe: Recipe, leaves: Leaves, outputs: Mapping[int, Values]) -> Columns:
    """The outputs of the rows that are not idle. A leaf that has none for a column keeps its value."""
    adapter, columns = leaves.adapter, {}

    def kept(name: str, index: int) -> Array:
        x, own = leaves.columns[PARAMS][index], name.removeprefix(NEW)
        if name in leaves.columns:
            return leaves.columns[name][index]
        dtype = arithmetic_dtype(adapter.dtype_name(x))
        if index not in outputs:  # it is never read, and need only fit the last plan
            return leaves.columns[own][index] if own in recipe.slots else adapter.empty_like(x, dtype)
        if own in recipe.slots and adapter.dtype_name(leaves.columns[own][index]) == dtype:
            return leaves.columns[own][index]
        with adapter.context(x):
            values = ArrayLeaf(recipe, leaves, index, whole=False, copies=False).values
        return values[own] if own in values else adapter.zeros_like(x, dtype)

    for name in {name: None for own in outputs.values() for name in own}:
        rows = [outputs.get(index, {}) for index in range(len(leaves.paths))]
        columns[name] = [own[name] if name in own else kept(name, index) for index, own in enumerate(rows)]
    return columns
