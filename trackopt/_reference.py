"""Runs a rule as it is written, one array operation at a time."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from trackopt import _element
from trackopt._leaves import PARAMS, Columns, Leaves, state_dtype
from trackopt._scalars import Differentiable, Scope, flat, is_flag, nested
from trackopt.backends.adapter import Adapter, Array, Namespace

if TYPE_CHECKING:
    from trackopt._rule import Rule


class Row:
    """One leaf, with its arrays in the arithmetic dtype."""

    def __init__(self, leaves: Leaves, index: int) -> None:
        adapter = self.adapter = leaves.adapter
        self.index = index
        self.given = {name: column[index] for name, column in leaves.columns.items() if column[index] is not None}
        self.like = self.given[PARAMS]
        self.params_dtype = adapter.dtype_name(self.like)
        self.dtype = state_dtype(self.params_dtype)
        self.values = {name: adapter.cast(array, self.dtype) for name, array in self.given.items()}
        self.xp: Namespace = Differentiable(adapter)

    def guarded(self) -> dict[str, Array]:
        """Copies of `values`, for code that no trace has shown to leave its arguments alone."""
        return {name: self.adapter.copy(array) for name, array in self.values.items()}

    def round_half(self, array: Array) -> Array:
        return self.adapter.rounded(array, self.params_dtype)

    def position(self) -> Array:
        return _element.position(self.xp, self.values, self.round_half)

    def numbers(self, k: Scope) -> Scope:
        """This leaf's `k` as 0-d arrays, so that the arithmetic on it is a kernel's."""
        arrays = {}
        for name, value in flat(k).items():
            own = value[self.index] if getattr(value, "ndim", 0) else value
            dtype = "bool" if is_flag(own) else self.dtype
            if isinstance(own, (np.generic, np.ndarray)):
                with np.errstate(over="ignore"):  # a sum may be beyond float32, which only matters if it is used
                    own = own.astype(dtype).item()
            arrays[name] = self.adapter.scalar(own, dtype, self.like)
        return nested(arrays)

    def outputs(self, computed: dict[str, Any]) -> dict[str, Array]:
        """Computed values as arrays of their columns' dtypes that share no memory with anything."""
        adapter, shape = self.adapter, tuple(self.like.shape)
        taken = [*self.given.values(), *self.values.values()]
        outputs = {}
        for name, value in computed.items():
            if not adapter.owns(value):
                value = adapter.scalar(value, self.dtype, self.like)
            if tuple(value.shape) != shape:
                if value.ndim:
                    raise ValueError(f"the rule gave {name} the shape {tuple(value.shape)}, not {shape}")
                value = adapter.xp.broadcast_to(value, shape)
            value = adapter.cast(value, self.params_dtype if name == PARAMS else self.dtype)
            if any(value is other for other in taken):
                value = adapter.copy(value)
            taken.append(value)
            outputs[name] = adapter.result(value, self.like)
        return outputs


def each_row(leaves: Leaves, function: Callable[[Row], Any], inplace: bool = False) -> list[Any]:
    """`function` of each leaf, called while the library is set up to compute on it."""
    results = []
    for index, x in enumerate(leaves.columns[PARAMS]):
        with leaves.adapter.context(x, inplace):
            results.append(function(Row(leaves, index)))
    return results


def map_rows(leaves: Leaves, function: Callable[[Row], dict[str, Any]], inplace: bool = False) -> Columns:
    """New columns for the values that `function` computes. A leaf that gets none keeps its array."""
    columns: Columns = {}
    for index, outputs in enumerate(each_row(leaves, lambda row: row.outputs(function(row)), inplace)):
        for name, array in outputs.items():
            if name not in columns:
                columns[name] = list(leaves.columns[name])
            columns[name][index] = array
    return columns


def committing(leaves: Leaves, results: Columns, inplace: bool) -> Callable[[], Columns]:
    def commit() -> Columns:
        if inplace:
            leaves.write(results)
        return results

    return commit


class Reference:
    """A step on checked leaves. In place, it computes everything before it writes anything."""

    def __init__(self, rule: "Rule", leaves: Leaves, inplace: bool) -> None:
        self.rule, self.leaves, self.inplace = rule, leaves, inplace
        self.is_vouched_for = not leaves.adapter.is_compiling() and not rule._traces.obstacle

    def sums(self, k: Scope, varied: bool) -> Callable[[], dict[str, Any]]:
        adapter = self.leaves.adapter

        def products(row: Row) -> dict[str, Array]:
            values = row.values if self.is_vouched_for else row.guarded()
            terms = _element.sums(self.rule, row.xp, row.numbers(k), values, row.round_half)
            return {name: _inner_product(row, a, b) for name, (a, b) in terms.items()}

        rows = each_row(self.leaves, products, self.inplace)
        return lambda: {name: _vector(adapter, [row[name] for row in rows]) for name in rows[0]}

    def stage(self, k: Scope, varied: bool) -> Callable[[], Columns]:
        def update(row: Row) -> dict[str, Any]:
            values = row.values if self.is_vouched_for else row.guarded()
            computed = _element.update(self.rule, row.xp, row.numbers(k), values, row.round_half)
            # A copy that was not replaced may have been written into.
            return computed if self.is_vouched_for else {name: values[name] for name in self.rule.slots} | computed

        return committing(self.leaves, map_rows(self.leaves, update, self.inplace), self.inplace)


def _inner_product(row: Row, a: Any, b: Any) -> Array:
    adapter, widest = row.adapter, row.adapter.widest()
    a, b = (adapter.cast(f, widest) if adapter.owns(f) else adapter.scalar(f, widest, row.like) for f in (a, b))
    return adapter.xp.sum(adapter.xp.broadcast_to(a * b, row.like.shape))


def _vector(adapter: Adapter, parts: list[Array]) -> Any:
    if any(map(adapter.is_traced, parts)):
        return adapter.xp.stack([adapter.host_scalar(part, adapter.widest()) for part in parts])
    return np.array([float(part) for part in parts])
