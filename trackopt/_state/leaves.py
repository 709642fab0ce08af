"""The arrays of a step as columns, and the checks that they pass before anything is written."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from trackopt._recipe.axes import Axes
from trackopt._recipe.recipe import Match, Recipe, Shape
from trackopt._state import tree as trees
from trackopt._state.codecs import EXPONENT, PARAMS, is_channels_last, is_companion
from trackopt._state.recode import holds_codes
from trackopt._state.spec import StateSpec, conform, spec_of
from trackopt._state.tree import Tree, label
from trackopt.backends.arrays import NUMPY, Adapter, Array, adapter_for, is_array, to_float64
from trackopt.backends.arrays.layout import CODES

GRADS, ANCHOR_GRADS = GRADIENTS = ("grads", "anchor_grads")
Columns = dict[str, list[Array]]


class Processes(Protocol):
    """Those that hold the shards of some tensors. Equal ones are the same processes."""

    @property
    def size(self) -> int: ...
    @property
    def rank(self) -> int: ...

    def exchange(
        self, outgoing: Sequence[Sequence[Array]], incoming: Sequence[Sequence[tuple[Shape, str]]], like: Array, /
    ) -> list[list[Array]]:
        """Send arrays to each process, and get from each some of these shapes and dtypes, on the device of `like`."""


class Team(NamedTuple):
    """How one tensor is cut along one axis: each process's length there."""

    processes: Processes
    axis: int
    lengths: tuple[int, ...]


class Shard(Protocol):
    """This process's part of a parameter. Slots of other shapes are whole on every process."""

    @property
    def shape(self) -> Shape:
        """The whole parameter's."""

    @property
    def add_up(self) -> Callable[..., np.ndarray]:
        """Adds an array over the processes that have the other parts. It is equal for shards that lie alike."""

    @property
    def team(self) -> Team | None:
        """How it is cut along one axis, or None if it is divided in any other way."""

    def stand_in(self, part: Array, /) -> Array:
        """An array without values, with the whole parameter's shape."""

    def whole(self, part: Array, /) -> Array: ...
    def part(self, whole: Array, /) -> Array: ...


class Leaves(NamedTuple):
    """A column for the parameters, each array of their state and, last, each gradient. A row is a leaf.

    A codec's companion has None in the rows of other codecs.
    """

    adapter: Adapter
    paths: Sequence[str]
    columns: Columns
    shards: Sequence[Shard | None] = ()

    def arrays(self) -> list[Array]:
        arrays: list[Array] = []
        for name, column in self.columns.items():
            arrays += [array for array in column if array is not None] if is_companion(name) else column
        return arrays

    def cells(self) -> list[tuple[str, int]]:
        """The column and the row of each of `arrays()`."""
        return [
            (name, row)
            for name, column in self.columns.items()
            for row, array in enumerate(column)
            if array is not None or not is_companion(name)
        ]

    def shard(self, row: int) -> Shard | None:
        return self.shards[row] if self.shards else None

    def spec(self, recipe: Recipe, row: int) -> StateSpec:
        x, shard = self.columns[PARAMS][row], self.shard(row)
        shape = tuple(x.shape)
        whole_shape = shape if shard is None else shard.shape
        return spec_of(recipe, self.adapter.dtype_name(x), shape, whole_shape, self.axes(recipe, row))

    def axes(self, recipe: Recipe, row: int) -> Axes | None:
        """What the rule's `axes_of` gives. It is asked once for each path and shape."""
        if recipe.axes_of is None:
            return None
        x, shard, path = self.columns[PARAMS][row], self.shard(row), self.paths[row]
        shape = tuple(x.shape) if shard is None else shard.shape
        known = {} if self.adapter.is_compiling() else recipe.source.kept
        if (key := ("axes", path, shape, self.adapter.dtype_name(x))) not in known:
            try:
                axes = recipe.axes_of(path[1:], x if shard is None else shard.stand_in(x))
                known[key] = None if axes is None else axes.for_shape(shape)
            except ValueError as error:
                raise ValueError(f"{recipe.name} cannot step {label(PARAMS, path)}: {error}") from None
        return known[key]

    def label(self, column: str, row: int) -> str:
        path = self.paths[row]
        return label(column, path) if column in (PARAMS, *GRADIENTS) else f"state[{column + path!r}]"

    def with_columns(self, columns: Columns) -> "Leaves":
        return Leaves(self.adapter, self.paths, {**self.columns, **columns}, self.shards)


def leaves_of(tree: Tree, name: str = PARAMS) -> Leaves:
    """A tree as a single column, with the adapter of its first leaf."""
    found = trees.flatten(tree, name)
    if not found:
        raise ValueError(f"{name} holds no array")
    arrays = list(found.values())
    adapter = adapter_for(arrays[0]) if is_array(arrays[0]) else NUMPY  # the checks then name the leaf
    return Leaves(adapter, list(found), {name: adapter.plain(arrays)})


def one_of_each_dtype(column: list[Array]) -> list[Array]:
    return list({getattr(array, "dtype", None): array for array in column}.values())


def complex_rows(adapter: Adapter, column: list[Array]) -> list[int]:
    if not any(map(adapter.is_complex, one_of_each_dtype(column))):
        return []
    return [row for row, array in enumerate(column) if adapter.is_complex(array)]


def view_as_real(adapter: Adapter, column: list[Array], rows: Sequence[int]) -> None:
    """A complex parameter is stepped as pairs of reals, as in torch."""
    for row in rows:
        if adapter.is_complex(column[row]):
            column[row] = adapter.as_real(column[row])


def checked(leaves: Leaves) -> Leaves:
    """Leaves that have no state, if each is an array that can be stepped."""
    for column, row in leaves.cells():
        check_array(leaves.adapter, leaves.columns[column][row], leaves.label(column, row))
    return leaves


def require_fit(recipe: Recipe, path: str, x: Array) -> None:
    if recipe.why_unfit and is_array(x) and (problem := recipe.why_unfit(x)):
        raise ValueError(f"{recipe.name} cannot step {label(PARAMS, path)}: {problem}")


def tree_of(like: Tree, leaves: Leaves, column: list[Any]) -> Tree:
    return trees.rebuild(like, dict(zip(leaves.paths, column, strict=True)))


def matcher(paths: Sequence[str], shapes: Sequence[Shape], ignored: Sequence[str] = ()) -> Match:
    """A function that turns a hyperparameter's tree into one float64 array for each parameter."""

    def match(tree: Tree, name: str) -> list[np.ndarray]:
        found = [tree] if list(paths) == [""] else trees.match(tree, name, list(paths), ignored)
        arrays = []
        for path, value, shape in zip(paths, found, map(tuple, shapes), strict=True):
            array = to_float64(value)
            if array.ndim and array.shape != shape:
                raise ValueError(f"{label(name, path)} has shape {array.shape}, but its parameter has {shape}")
            arrays.append(np.broadcast_to(array, shape))
        return arrays

    return match


def blank_state(recipe: Recipe, leaves: Leaves, given: Mapping[str, list[np.ndarray]]) -> Columns:
    """Zeros, but for the slots that are `given` by array hyperparameters."""
    adapter, columns = leaves.adapter, {}
    for row, x in enumerate(leaves.columns[PARAMS]):
        spec, shard, arrays = leaves.spec(recipe, row), leaves.shard(row), {}
        for name in given:
            array = adapter.from_numpy(given[name][row], spec.dtype, x)
            arrays[name] = shard.part(array) if shard is not None and spec.arrays[name].is_like_params else array
        if given:
            arrays = conform(spec, adapter, arrays, label=str)
        for name, (shape, dtype, is_like_params, _) in spec.arrays.items():
            if name not in arrays:
                arrays[name] = adapter.zeros_like(x, dtype) if is_like_params else adapter.zeros(shape, dtype, x)
            if name not in columns:
                columns[name] = [None] * len(leaves.paths)
            columns[name][row] = arrays[name]
    return columns


def check_array(adapter: Adapter, array: Array, name: str) -> None:
    if not adapter.owns(array):
        kind = f"{type(array).__module__}.{type(array).__name__}".removeprefix("builtins.")
        if is_array(array):
            raise TypeError(f"{name} is a {kind} among {adapter.name} arrays; trackopt.convert moves it")
        found = "None" if array is None else f"a {kind}"
        raise TypeError(f"{name} is {found}, not an array")
    problem = adapter.why_unsupported(array)
    if problem:
        raise TypeError(f"{name} {problem}")


def check(recipe: Recipe, leaves: Leaves, inplace: bool) -> None:
    """Refuse state and gradients whose library, dtype, shape or device does not fit their parameter."""
    adapter = leaves.adapter
    for row, x in enumerate(leaves.columns[PARAMS]):
        check_array(adapter, x, leaves.label(PARAMS, row))
        state = leaves.spec(recipe, row).arrays
        shapes = {name: getattr(leaves.columns[name][row], "shape", ()) for name in state}
        channels_last = x.ndim >= 4 and is_channels_last(shapes)
        for column in (PARAMS, *state, *[name for name in GRADIENTS if name in leaves.columns]):
            array, name = leaves.columns[column][row], leaves.label(column, row)
            shape, dtype = tuple(x.shape), None
            if column in state:
                shape, dtype = state[column].shape, state[column].dtype
            if channels_last and column.endswith(EXPONENT):
                shape = (*shape, 1)
            if dtype not in CODES or not holds_codes(adapter, array):
                check_array(adapter, array, name)
            if tuple(array.shape) != shape:
                hint = ". If that is complex, this must be too" if shape == (*array.shape, 2) else ""
                raise ValueError(f"{name} has shape {tuple(array.shape)}, but its parameter needs {shape}{hint}")
            if adapter.device(array) != adapter.device(x):
                raise ValueError(f"{name} is on {adapter.device(array)}, but its parameter is on {adapter.device(x)}")
            if dtype and adapter.dtype_name(array) != dtype:
                raise TypeError(f"{name} has dtype {adapter.dtype_name(array)}, but its parameter needs {dtype} state")
            problem = adapter.why_read_only(array) if inplace and column not in GRADIENTS else None
            if problem:
                raise ValueError(f"{name} {problem}; use step, which writes nothing")
