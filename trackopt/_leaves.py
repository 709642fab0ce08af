"""The arrays of a step as columns, and the checks that they pass before anything is written."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from trackopt._tree import label
from trackopt.backends.adapter import Adapter, Array, is_array
from trackopt.backends.layout import HALF, Layout, overlapping_pairs

if TYPE_CHECKING:
    from trackopt._rule import Rule

PARAMS, RESIDUAL, GRADS, ANCHOR_GRADS = "params", "residual", "grads", "anchor_grads"
GRADIENTS = (GRADS, ANCHOR_GRADS)
Columns = dict[str, list[Array]]


class Leaves(NamedTuple):
    """A column for the parameters, each slot and, last, each gradient. A row is a leaf.

    The residual column has None for the leaves that are not in half precision.
    """

    adapter: Adapter
    paths: Sequence[str]
    columns: Columns

    def arrays(self) -> list[Array]:
        arrays: list[Array] = []
        for name, column in self.columns.items():
            arrays += [array for array in column if array is not None] if name == RESIDUAL else column
        return arrays

    def cells(self) -> list[tuple[str, int]]:
        """The column and the row of each of `arrays()`."""
        return [
            (name, i)
            for name, column in self.columns.items()
            for i, a in enumerate(column)
            if a is not None or name != RESIDUAL
        ]

    def write(self, results: Columns) -> None:
        for name, column in results.items():
            for target, values in zip(self.columns[name], column, strict=True):
                if target is not values:
                    self.adapter.write(target, values)

    def label(self, column: str, row: int) -> str:
        path = self.paths[row]
        return label(column, path) if column in (PARAMS, *GRADIENTS) else f"state[{column + path!r}]"


def state_dtype(params_dtype: str) -> str:
    return "float32" if params_dtype in HALF else params_dtype


def check_array(adapter: Adapter, array: Array, name: str) -> None:
    if not adapter.owns(array):
        kind = f"{type(array).__module__}.{type(array).__name__}".removeprefix("builtins.")
        if is_array(array):
            raise TypeError(f"{name} is a {kind} among {adapter.name} arrays; trackopt.convert moves it")
        raise TypeError(f"{name} is a {kind}, not an array")
    defect = adapter.defect(array)
    if defect:
        raise TypeError(f"{name} {defect}")


def check(rule: "Rule", leaves: Leaves, inplace: bool) -> None:
    """Refuse arrays whose library, dtype, shape or device does not fit their parameter."""
    adapter = leaves.adapter
    for row, residual in enumerate(leaves.columns.get(RESIDUAL, ())):
        x = leaves.columns[PARAMS][row]
        if residual is None and adapter.owns(x) and adapter.is_half(x):
            raise TypeError(f"{leaves.label(RESIDUAL, row)} is None, not an array")
    for column, row in leaves.cells():
        array, x, name = leaves.columns[column][row], leaves.columns[PARAMS][row], leaves.label(column, row)
        check_array(adapter, array, name)
        shape = rule.slot_shape(column, tuple(x.shape))
        if tuple(array.shape) != shape:
            raise ValueError(f"{name} has shape {tuple(array.shape)}, but its parameter needs {shape}")
        if adapter.device(array) != adapter.device(x):
            raise ValueError(f"{name} is on {adapter.device(array)}, but its parameter is on {adapter.device(x)}")
        if column not in (PARAMS, *GRADIENTS):
            found, needed = adapter.dtype_name(array), state_dtype(adapter.dtype_name(x))
            if found != needed:
                raise TypeError(f"{name} has dtype {found}, but its parameter needs {needed} state")
        defect = adapter.write_defect(array) if inplace and column not in GRADIENTS else None
        if defect:
            raise ValueError(f"{name} {defect}; use step, which writes nothing")


def refuse_shared(first: str, second: str) -> ValueError:
    return ValueError(
        f"{first} and {second} share memory, so an in-place step would write it twice; "
        "list a tied weight once, with the sum of its gradients"
    )


class WriteGuard:
    """Holds that an in-place step writes each element once. The work is redone only if an address changes."""

    def __init__(self, leaves: Leaves, layouts: Sequence[Layout]) -> None:
        self.cells = leaves.cells()
        self.n_written = sum(column not in GRADIENTS for column, _ in self.cells)
        self.layouts = layouts[: self.n_written]
        self.gradient_extents = [layout.extent() for layout in layouts[self.n_written :]]
        self.known: tuple[list[int] | None, list[int]] = (None, [])
        for cell, layout in zip(self.cells, self.layouts, strict=False):
            if layout.repeats_elements():
                raise ValueError(f"{leaves.label(*cell)} is a view that repeats elements; copy it first")

    def gradients_at_risk(self, leaves: Leaves, addresses: list[int]) -> bool:
        """Raise if written arrays overlap. Say whether a gradient lies among them."""
        written, (checked, edges) = addresses[: self.n_written], self.known
        if written != checked:
            for a, b in overlapping_pairs(self.layouts, written):
                raise refuse_shared(leaves.label(*self.cells[a]), leaves.label(*self.cells[b]))
            edges = self._edges(written)
            self.known = (written, edges)
        for address, (first, end) in zip(addresses[self.n_written :], self.gradient_extents):  # noqa: B905
            after = bisect_right(edges, address + first)
            if (after % 2 or edges[after] < address + end) and end > first:
                return True
        return False

    def _edges(self, written: list[int]) -> list[int]:
        """Where written memory starts and ends, in turn, and a last start beyond every address."""
        edges: list[int] = []
        extents = [layout.extent() for layout in self.layouts]
        for first, end in sorted((at + a, at + b) for at, (a, b) in zip(written, extents, strict=True) if b > a):
            if edges and first <= edges[-1]:
                edges[-1] = max(edges[-1], end)
            else:
                edges += [first, end]
        return [*edges, 2**64]


def check_unshared(leaves: Leaves) -> None:
    """What `WriteGuard` holds, once, and also for arrays that have no address."""
    adapter, arrays = leaves.adapter, leaves.arrays()
    if adapter.has_addresses(arrays):
        WriteGuard(leaves, list(map(adapter.layout, arrays))).gradients_at_risk(leaves, adapter.addresses(arrays))
        return
    seen: dict[int, tuple[str, int]] = {}
    for cell, array in zip(leaves.cells(), arrays, strict=True):
        if cell[0] not in GRADIENTS and seen.setdefault(id(array), cell) != cell:
            raise refuse_shared(leaves.label(*seen[id(array)]), leaves.label(*cell))
