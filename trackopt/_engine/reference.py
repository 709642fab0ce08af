"""Runs passes as they are written, one array operation at a time."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from trackopt._engine.element import NEW, Element, Segment
from trackopt._engine.numbers import Frame, is_flag
from trackopt._recipe.passes import Scope, scope
from trackopt._recipe.recipe import Recipe
from trackopt._state.codecs import PARAMS, Values, arithmetic_dtype, codec_of
from trackopt._state.leaves import GRADIENTS, Columns, Leaves
from trackopt.backends.arrays import Array, is_array
from trackopt.backends.arrays.adapter import Differentiable
from trackopt.backends.arrays.layout import CODES
from trackopt.backends.arrays.words import Words


class Row(Element):
    """One leaf's arrays.

    Code that no trace has shown to be elementwise must see `whole` tensors, and code that none has shown to leave
    its arguments alone must get `copies`.
    """

    foreign: Collection[int] = ()  # the ids of other rows' arrays, which a pass over all tensors may hand this one

    def __init__(self, recipe: Recipe, leaves: Leaves, index: int, whole: bool, copies: bool) -> None:
        adapter = self.adapter = leaves.adapter
        given = {name: column[index] for name, column in leaves.columns.items() if column[index] is not None}
        self.recipe, self.index, self.like, self.lends_copies = recipe, index, given[PARAMS], copies
        self.broadcast: Values = {}  # views of small arrays of our own
        self.shard = leaves.shard(index) if whole else None
        self.shape = tuple(self.like.shape) if self.shard is None else self.shard.shape
        self.params_dtype = adapter.dtype_name(self.like)
        self.dtype = arithmetic_dtype(self.params_dtype)
        self.xp, self.words = _Namespace(self), Words(adapter, self.dtype)
        self.stored_as = {name: adapter.dtype_name(array) for name, array in given.items()}
        columns = {n: adapter.cast(a, "int32" if self.stored_as[n] in CODES else self.dtype) for n, a in given.items()}
        self.inputs = [*given.values(), *columns.values()]
        super().__init__(recipe, codec_of(self.stored_as), columns)
        if self.shard is not None:
            self.values, self.replaced = (
                {name: a if self._own_shape(name) else self.shard.whole(a) for name, a in own.items()}
                for own in (self.values, self.replaced)
            )

    def run_if(self, flag: Any, segment: Segment, frames: Sequence[Frame]) -> None:
        if self.adapter.is_traced(flag):
            old = {name: value for name, value in self.values.items() if name not in GRADIENTS}
            chosen = self.adapter.choose(flag, partial(self._values_after, segment, frames), old)
            self.changed = {name: chosen[name] for name in self.changed}
        elif flag:
            self.run(segment, frames)

    def _values_after(self, segment: Segment, frames: Sequence[Frame]) -> Values:
        self.run(segment, frames)
        return {name: value for name, value in self.values.items() if name not in GRADIENTS}

    def numbers(self, place: int, frame: Frame) -> Scope:
        """This leaf's, as 0-d arrays, so that the arithmetic on them is a kernel's."""
        arrays = {}
        for name, value in frame.items():
            own = value[self.index] if getattr(value, "ndim", 0) else value
            dtype = "bool" if is_flag(own) else self.dtype
            if isinstance(own, (np.generic, np.ndarray)):
                with np.errstate(over="ignore"):  # a sum may be beyond float32, which only matters if it is used
                    own = own.astype(dtype).item()
            is_number = isinstance(own, (int, float)) or is_array(own)
            arrays[name] = self.adapter.scalar(own, dtype, self.like) if is_number else own
        return scope(arrays)

    def lend(self, name: str) -> Array:
        return self.adapter.copy(self.values[name]) if self.lends_copies else self.values[name]

    def fitted(self, name: str, value: Any) -> Array:
        own_shape = self._own_shape(name)
        shape = tuple(own_shape(self.shape)) if own_shape else self.shape
        value = self._array(value, self.dtype)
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
            value = adapter.cast(value, self.stored_as[name] if segment.is_last else self.dtype)
            is_at_hand = any(value is other for other in (*self.inputs, *self.broadcast.values()))
            if is_at_hand and name.startswith(NEW) and name.removeprefix(NEW) not in self.recipe.slots:
                outputs[name] = value  # later passes read each element of it before they write that element
                continue
            if any(value is other for other in taken) or (self.foreign and id(value) in self.foreign):
                value = adapter.copy(value)
            taken.append(value)
            outputs[name] = adapter.result(value, self.like)
        return outputs

    def inner_product(self, a: Any, b: Any) -> Array:
        xp, widest = self.adapter.xp, self.adapter.widest()
        return xp.sum(self.part(PARAMS, xp.broadcast_to(self._array(a, widest) * self._array(b, widest), self.shape)))

    def _own_shape(self, name: str) -> Any:
        slot = self.recipe.slots.get(name.removeprefix(NEW))
        return None if slot is None else slot.shape

    def part(self, name: str, value: Array) -> Array:
        return value if self.shard is None or self._own_shape(name) else self.shard.part(value)

    def _array(self, value: Any, dtype: str) -> Array:
        adapter = self.adapter
        return adapter.cast(value, dtype) if adapter.owns(value) else adapter.scalar(value, dtype, self.like)


class _Namespace(Differentiable):
    def __init__(self, row: Row) -> None:
        super().__init__(row.adapter)
        self._dtype, self._like = row.dtype, row.like

    def where(self, condition: Array, a: Any, b: Any) -> Array:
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
        with adapter.context(x):
            values = Row(recipe, leaves, index, False, False).values
        return values[own] if own in values else adapter.zeros_like(x, dtype)

    for name in {name: None for own in outputs.values() for name in own}:
        rows = [outputs.get(index, {}) for index in range(len(leaves.paths))]
        columns[name] = [own[name] if name in own else kept(name, index) for index, own in enumerate(rows)]
    return columns
