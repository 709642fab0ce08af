"""Steps the rows that a sparse gradient names: gathers them, lets the engine step those, and puts them back."""

from collections.abc import Collection
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np

from trackopt._engine.analysis import is_elementwise
from trackopt._engine.commit import Write
from trackopt._recipe.recipe import Recipe
from trackopt._state.codecs import EXPONENT, PARAMS, RESIDUAL, arithmetic_dtype
from trackopt._state.leaves import GRADIENTS, GRADS, Columns, Leaves, check, check_array
from trackopt._state.rows import Rows
from trackopt.backends.arrays import Adapter, Array, adapter_for, is_array


class _Place(NamedTuple):
    indices: tuple[Array, ...]  # for the leading axes. It ends in padding, so that few sizes need a plan.
    n_distinct: int | None  # without the padding; unknown under a tracer, which drops it

    def unpadded(self, values: Array) -> tuple[tuple[Array, ...], Array]:
        """The indices and the rows of `values`, without the padding."""
        return tuple(axis[: self.n_distinct] for axis in self.indices), values[: self.n_distinct, ...]


def sparse_rows(leaves: Leaves) -> list[int]:
    is_sparse = leaves.adapter.is_sparse
    columns = [leaves.columns[name] for name in GRADIENTS if name in leaves.columns]
    return [row for column in columns for row, g in enumerate(column) if type(g) is Rows or is_sparse(g)]


def made_dense(leaves: Leaves, rows: list[int]) -> Leaves:
    """The same leaves, with a dense gradient in the place of each sparse one."""
    adapter, gradients = leaves.adapter, list(leaves.columns[GRADS])
    for row in rows:
        x, name = leaves.columns[PARAMS][row], leaves.label(GRADS, row)
        check_array(adapter, x, leaves.label(PARAMS, row))
        if leaves.shard(row) is not None:
            raise TypeError(f"{name} is a sparse gradient, which a sharded parameter cannot take; make it dense")
        place, sums = _added_up(adapter, gradients[row], x, name)
        gradients[row] = adapter.with_rows(adapter.zeros_like(x, adapter.dtype_name(sums)), *place.unpadded(sums))
    return leaves.with_columns({GRADS: gradients})


class Gathered:
    """Leaves in which each parameter that has a sparse gradient is replaced by those rows, and so is its state."""

    def __init__(self, recipe: Recipe, leaves: Leaves, rows: list[int], inplace: bool) -> None:
        self.whole, self.adapter, self.places = leaves, leaves.adapter, {}
        columns = {name: list(column) for name, column in leaves.columns.items()}
        for row in rows:
            x = leaves.columns[PARAMS][row]
            own = {name: [column[row]] for name, column in columns.items() if column[row] is not None}
            _require_row_steps(recipe, leaves, row, own)
            check(recipe, Leaves(self.adapter, [leaves.paths[row]], {**own, GRADS: [x]}), inplace)
            with self.adapter.context(x, inplace):
                place, columns[GRADS][row] = _added_up(self.adapter, own.pop(GRADS)[0], x, leaves.label(GRADS, row))
                for name, (array,) in own.items():
                    columns[name][row] = self.adapter.take_rows(array, place.indices)
            self.places[row] = place
        self.leaves = leaves._replace(columns=columns)

    def sparse_part(self) -> Leaves:
        """The whole arrays that the rows go back into."""
        written = {name: column for name, column in self.whole.columns.items() if name != GRADS}
        columns = {name: [column[row] for row in self.places] for name, column in written.items()}
        return Leaves(self.adapter, [self.whole.paths[row] for row in self.places], columns)

    def writes(self) -> list[Write]:
        """The writes that put the rows back. They come after the writes of a step in place."""
        return [
            partial(self.adapter.put_rows, self.whole.columns[name][row], *self.places[row].unpadded(column[row]))
            for name, column in self.leaves.columns.items()
            for row in self.places
            if name != GRADS and column[row] is not None
        ]

    def merged(self, new: Columns) -> Columns:
        """The results of a pure step, as whole arrays."""
        new = {name: list(column) for name, column in new.items()}
        for name, column in new.items():
            for row in self.places:
                if column[row] is not None:
                    stepped = self.places[row].unpadded(column[row])
                    column[row] = self.adapter.with_rows(self.whole.columns[name][row], *stepped)
        return new


def _require_row_steps(recipe: Recipe, leaves: Leaves, row: int, names: Collection[str]) -> None:
    problem = None
    if not recipe.steps_rows:
        problem = "as it is set, it must step every row on every step"
    elif any(name.endswith(EXPONENT) for name in names) or (recipe.is_compact and RESIDUAL in names):
        problem = "compact state is coded in blocks that span rows, so leave this parameter's state exact"
    elif leaves.shard(row) is not None:
        problem = "the parameter is sharded"
    elif not (leaves.adapter.is_compiling() or recipe.source.is_traced or is_elementwise(recipe)):
        problem = "its maths is not elementwise"
    if problem:
        raise TypeError(
            f"{leaves.label(GRADS, row)} is a sparse gradient, which {recipe.name} cannot take: {problem}. "
            "Make it dense, or give this parameter a plain Adam, Adagrad or SGD"
        )


def _added_up(adapter: Adapter, gradient: Rows | Array, x: Array, name: str) -> tuple[_Place, Array]:
    """Where the distinct rows are, and the sum of the values for each."""
    flat, values, leading = _flattened(adapter, gradient, x, name)
    n_rows, dtype = prod(leading), arithmetic_dtype(adapter.dtype_name(x))
    values = adapter.cast(values, dtype)
    if not isinstance(flat, np.ndarray):
        distinct, inverse, values = adapter.distinct_while_traced(flat, values, n_rows)
        return _Place((distinct,), None), adapter.sum_rows(values, inverse, distinct.shape[0])
    if len(flat) and not 0 <= flat.min() <= flat.max() < n_rows:
        wrong = flat[(flat < 0) | (flat >= n_rows)][0]
        raise ValueError(f"{name} has the index {wrong}, but its parameter has {n_rows} rows")
    distinct, inverse = np.unique(flat, return_inverse=True)
    # Pad the count to a multiple of at most a quarter of itself, so that few sizes occur and their plans are reused.
    grain = 1 << max(len(distinct).bit_length() - 3, 0)
    padded = np.resize(distinct.astype(np.int64), -(-len(distinct) // grain) * grain)
    on_device = partial(adapter.from_numpy, dtype=adapter.index_dtype(), like=x)
    index = tuple(map(on_device, np.unravel_index(padded, leading) if len(leading) > 1 else [padded]))
    return _Place(index, len(distinct)), adapter.sum_rows(values, inverse, len(padded))


def _flattened(adapter: Adapter, gradient: Rows | Array, x: Array, name: str) -> tuple[Array, Array, tuple[int, ...]]:
    """A vector of indices into the leading axes, a row of values for each, and the lengths of those axes."""
    if type(gradient) is Rows:
        indices, values = gradient
        leading = x.shape[:1]
    else:
        indices, values, leading = adapter.sparse_parts(gradient)
    values = adapter.plain([adapter.as_real(values) if adapter.is_complex(values) else values])[0]
    check_array(adapter, values, name)
    if not (is_array(indices) and adapter.traces_indices and adapter.is_traced(indices)):
        indices = adapter_for(indices).to_numpy(indices) if is_array(indices) else np.asarray(indices)
    if indices.dtype.kind not in "iu" and indices.size:
        raise TypeError(f"the indices of {name} must be integers, not {indices.dtype}")
    row_shape = tuple(x.shape[len(leading) :])
    has_leading_axes = bool(leading) and tuple(leading) == tuple(x.shape[: len(leading)])
    if not has_leading_axes or tuple(values.shape) != indices.shape + row_shape:
        raise ValueError(
            f"{name} has indices of shape {indices.shape} and values of shape {tuple(values.shape)}, "
            f"which do not fit a parameter of shape {tuple(x.shape)}"
        )
    if adapter.device(values) != adapter.device(x):
        raise ValueError(f"{name} is on {adapter.device(values)}, but its parameter is on {adapter.device(x)}")
    return indices.reshape(-1), adapter.xp.reshape(values, (indices.size, *row_shape)), tuple(leading)
