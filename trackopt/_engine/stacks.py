"""Runs a whole-tensor pass that declares what it reads or writes, or takes equal tensors as one stack.

Every array here has a stack's axis in front. A pass that does not ask for stacks gets stacks of one, without that axis.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import NamedTuple, NoReturn

import numpy as np

from trackopt._engine.element import NEW, has_own_shape, names_in_s
from trackopt._engine.reference import NumberArrays, context_of, leaf_of, number_of_row, written_recipe
from trackopt._engine.run import Run
from trackopt._engine.schedule import Whole
from trackopt._recipe.axes import Axes
from trackopt._recipe.passes import Scope, lazy_scope, scope, values_of
from trackopt._recipe.recipe import NESTED, Shape, without_level
from trackopt._state.codecs import PARAMS, Values, arithmetic_dtype
from trackopt._state.leaves import ANCHOR_GRADS, GRADIENTS, GRADS, Shard
from trackopt.backends.arrays import Array
from trackopt.backends.arrays.layout import BYTES, CODES, HALF

# A stack's largest array may take `_LEAST_BYTES`, or one `_SHARE`-th of the bytes of all its job's stacks if that is
# more. The limit bounds the memory, since a pass makes a few temporary arrays of that size.
_LEAST_BYTES, _SHARE = 3 * 2**17, 20


class Kind(NamedTuple):
    """What the tensors of a stack have in common.

    Attributes:
        shape: As the pass sees each.
        shard: How each is divided among processes, if the pass needs it whole.
    """

    shape: Shape
    dtype: str
    device: str
    axes: Axes | None
    shard: Shard | None


class Stack(NamedTuple):
    kind: Kind
    rows: list[int]


class _Unread:
    """Stands for an `x` or a `g` that is not among the pass's `reads`. It has only a shape and a dtype."""

    def __init__(self, name: str, shape: Shape, dtype: object) -> None:
        self.name, self.shape, self.ndim, self.dtype = name, shape, len(shape), dtype

    def _refuse(self, *arguments: object, **options: object) -> NoReturn:
        raise TypeError(f"a Whole pass uses the values of {self.name}, so its reads must have {self.name!r}")

    __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = __pow__ = __neg__ = __getitem__ = __array__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rmatmul__ = __jax_array__ = _refuse
    T = mT = property(_refuse)


class StackedPass:
    """One such pass, on one job.

    Attributes:
        reads: The columns that it gets.
        writes: Those that it may change.
    """

    def __init__(self, run: Run, operation: Whole) -> None:
        self.run, self.operation = run, operation
        self.adapter, self.recipe, self.leaves = run.adapter, written_recipe(run), run.leaves
        (self.ref,) = operation.passes
        self.names_in_s = names_in_s(self.recipe, self.ref.level)
        columns = self.leaves.columns
        gradients = [GRADS] if NEW + GRADS in columns else [name for name in GRADIENTS if name in columns]
        reads = self._columns_of(operation.reads, {"x": [PARAMS], "g": gradients})
        self.reads = [name for name in reads if name in columns or NEW + name in columns]
        self.writes = self._columns_of(operation.writes, {"x": [PARAMS]})

    def _columns_of(self, declared: Sequence[str] | None, arguments: dict[str, list[str]]) -> list[str]:
        columns = [column for name, own in arguments.items() if declared is None or name in declared for column in own]
        return columns + [name for name in self.names_in_s if declared is None or without_level(name) in declared]

    def has_own_shape(self, column: str) -> bool:
        return has_own_shape(self.recipe, column)

    def stacks(self, rows: Sequence[int]) -> list[Stack]:
        """Under sharding they are cut so that each process can get a part of each kind."""
        by_kind: dict[Kind, list[int]] = {}
        for row in rows:
            by_kind.setdefault(self._kind(row), []).append(row)
        sizes = {kind: self._n_bytes(kind, own[0]) for kind, own in by_kind.items()}
        limit = max(_LEAST_BYTES, sum([sizes[kind] * len(own) for kind, own in by_kind.items()]) // _SHARE)
        stacks = []
        for kind, own in by_kind.items():
            most = max(1, limit // max(1, sizes[kind])) if self.operation.stacked else 1
            n_owners = len(kind.shard.team.lengths) if kind.shard is not None and kind.shard.team is not None else 1
            count = min(len(own), -(-len(own) // (most * n_owners)) * n_owners)
            stacks += [Stack(kind, own[len(own) * i // count : len(own) * (i + 1) // count]) for i in range(count)]
        return stacks

    def _n_bytes(self, kind: Kind, row: int) -> int:
        """The size of the largest array that the pass reads for one tensor."""
        shapes = {name: self.shape_of(name, Stack(kind, [row])) for name in self.reads}
        return max([0, *[prod(shape) * BYTES[self.dtype_of(name, kind)] for name, shape in shapes.items()]])

    def _kind(self, row: int) -> Kind:
        adapter, x, shard = self.adapter, self.leaves.columns[PARAMS][row], self.leaves.shard(row)
        axes = self.leaves.axes(self.run.recipe, row)
        if shard is not None and axes is not None and self._has_whole_matrices(shard, axes):
            shard = None
        shape = tuple(x.shape) if shard is None else shard.shape
        return Kind(shape, arithmetic_dtype(adapter.dtype_name(x)), str(adapter.device(x)), axes, shard)

    def _has_whole_matrices(self, shard: Shard, axes: Axes) -> bool:
        """A process that has some experts of a layer needs nothing from the others."""
        if shard.team is None or any(map(self.has_own_shape, self.reads + self.writes)):
            return False
        return shard.team.axis in axes.stacked(len(shard.shape))

    def dtype_of(self, column: str, kind: Kind) -> str:
        return "bfloat16" if column in self.recipe.narrow_scratch else kind.dtype

    def shape_of(self, column: str, stack: Stack) -> Shape:
        own = self.leaves.columns[column][stack.rows[0]].shape if self.has_own_shape(column) else stack.kind.shape
        return len(stack.rows), *own

    def stacked(self, column: str, stack: Stack) -> Array:
        """This process's arrays of one column. A stack of one may be a view."""
        adapter, dtype = self.adapter, self.dtype_of(column, stack.kind)
        arrays = [self.value(column, row) for row in stack.rows]
        if len(arrays) == 1:
            return adapter.cast(arrays[0], dtype)[None, ...]
        stacked = adapter.stack(arrays, dtype)
        if column in self.writes and NEW + column in self.leaves.columns and not self.run.adapter.is_traced(stacked):
            for row, view in zip(stack.rows, adapter.unstack(stacked), strict=True):
                self.leaves.columns[NEW + column][row] = view  # which frees the step's own array for the pass's use
        return stacked

    def value(self, column: str, row: int) -> Array:
        columns = self.leaves.columns
        if NEW + column in columns:
            return columns[NEW + column][row]
        dtype = self.adapter.dtype_name(columns[column][row])
        if dtype in CODES or (column == PARAMS and dtype in HALF):
            return leaf_of(self.run, row, whole=False, copies=False).values[column]
        return columns[column][row]

    def results(self, stack: Stack, given: Values, flag: Array = True) -> Values:
        """What the pass changes, by column. A flag that is being traced chooses between that and what was given."""
        if flag is True:
            return self._call(stack, given)
        changed: list[str] = []

        def after() -> Values:
            results = self._call(stack, given)
            changed.extend(results)
            return {name: results.get(name, old) for name, old in before.items()}

        before = {name: given[name] for name in self.writes if name in given}
        return {name: array for name, array in self.adapter.choose(flag, after, before).items() if name in changed}

    def _call(self, stack: Stack, given: Values) -> Values:
        operation, adapter, kind = self.operation, self.adapter, stack.kind
        lent = {name: adapter.copy(array) if operation.copy else array for name, array in given.items()}
        if operation.stacked:
            shape = (len(stack.rows), *kind.shape)
        else:
            shape = kind.shape
            lent = {name: array[0, ...] for name, array in lent.items()}
        dtype = adapter.dtype(kind.dtype)
        x = lent[PARAMS] if PARAMS in lent else _Unread("x", shape, dtype)
        g = lent[GRADS] if GRADS in lent else _Unread("g", shape, dtype)
        if ANCHOR_GRADS in lent:
            g = (g, lent[ANCHOR_GRADS])
        s = scope({without_level(name): lent[name] for name in self.names_in_s if name in lent})
        numbers = NumberArrays(self.run.live, adapter, kind.dtype, self.leaves.columns[PARAMS][stack.rows[0]])
        function = self.ref.pass_in(self.recipe).function
        result = function(numbers.xp, self._k(stack, numbers), x, g, s)
        name = f"in {self.recipe.name}, {getattr(function, '__name__', 'a pass')}"
        if result is None:
            raise TypeError(f"{name} must return the new parameters")
        assigned = {NESTED * self.ref.level + key: value for key, value in values_of(s).items()}
        results = {}
        for column, value in {PARAMS: result, **assigned}.items():
            is_as_lent = value is (x if column == PARAMS else lent.get(column))
            got_a_copy = operation.copy and column in lent  # which the pass may have written into
            if column in self.writes and (got_a_copy or not is_as_lent):
                results[column] = self._fitted(column, value, stack, numbers)
            elif not is_as_lent:
                if column == PARAMS:
                    raise AttributeError(f"{name} changes 'x', which is not among its writes")
                raise AttributeError(
                    f"{name} changes {without_level(column)!r}, which is no slot, or is not among its writes"
                )
        return results

    def _k(self, stack: Stack, numbers: NumberArrays) -> Scope:
        def for_stack(value: Array) -> Array:
            if not getattr(value, "ndim", 0) or not self.operation.stacked:
                return numbers.of_row(value, stack.rows[0])
            each = self.adapter.xp.stack([numbers.of_row(value, row) for row in stack.rows])
            return self.adapter.xp.reshape(each, (len(stack.rows), *[1] * len(stack.kind.shape)))

        frame = self.run.frames[self.ref.frame]
        frame = frame if stack.kind.axes is None else {**frame, "axes": stack.kind.axes}
        if self.adapter.is_compiling():
            return scope({name: for_stack(value) for name, value in frame.items()})
        return lazy_scope(frame, for_stack)

    def _fitted(self, column: str, value: Array, stack: Stack, numbers: NumberArrays) -> Array:
        """With its column's dtype and shape, and in memory that no input has."""
        adapter, shape = self.adapter, self.shape_of(column, stack)
        value = numbers.as_array(value, self.dtype_of(column, stack.kind), f"{self.recipe.name} gave {column}")
        if value.ndim and not self.operation.stacked:
            value = value[None, ...]
        may_broadcast = value.ndim == 0 or (column in self.recipe.scratch and value.ndim == len(shape))
        if tuple(value.shape) != shape and not may_broadcast:
            first_axis = 0 if self.operation.stacked else 1  # the message has the shapes as the pass sees them
            found, wanted = tuple(value.shape)[first_axis:], shape[first_axis:]
            raise ValueError(f"{self.recipe.name} gave {column} the shape {found}, not {wanted}")
        value = adapter.result(value, value)
        return value if tuple(value.shape) == shape else adapter.xp.broadcast_to(value, shape)

    def keep(self, stack: Stack, results: Values, outputs: dict[int, Values]) -> None:
        """Deal this process's part of the results out to the rows, and free what they replace."""
        adapter, columns = self.adapter, self.leaves.columns
        for name, array in results.items():
            outlives_step = name in self.recipe.slots and not self.run.inplace
            for row, own in zip(stack.rows, adapter.unstack(array), strict=True):
                outputs[row][NEW + name] = adapter.result(own, columns[PARAMS][row]) if outlives_step else own
                if NEW + name in columns:
                    columns[NEW + name][row] = outputs[row][NEW + name]

    def run_here(self, stack: Stack, flag: Array, outputs: dict[int, Values]) -> None:
        """A stack that this process computes for itself, from all shards if it has any."""
        shard, xp = stack.kind.shard, self.adapter.xp

        def each(change: Callable[[Array], Array], values: Values) -> Values:
            return {
                name: array if self.has_own_shape(name) else xp.stack(list(map(change, self.adapter.unstack(array))))
                for name, array in values.items()
            }

        with context_of(self.run, stack.rows[0]):
            given = {name: self.stacked(name, stack) for name in self.reads}
            if shard is None:
                self.keep(stack, self.results(stack, given, flag), outputs)
            else:
                results = self.results(stack, each(shard.whole, given), flag)
                self.keep(stack, each(shard.part, results), outputs)


def rows_where(run: Run, flag: Array) -> tuple[list[int], Array]:
    """The rows on which a pass runs, and its flag if that is being traced, or else True."""
    if run.adapter.is_traced(flag):
        return run.rows, flag
    if not isinstance(flag, np.ndarray) and not getattr(flag, "ndim", 0):
        return (run.rows if flag else []), True
    return [row for row in run.rows if number_of_row(flag, row)], True
