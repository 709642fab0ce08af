"""Box bounds for `minimize`."""

from collections.abc import Mapping

import numpy as np

from trackopt._recipe.checks import plain
from trackopt._state.codecs import PARAMS
from trackopt._state.leaves import Leaves, matcher
from trackopt._state.tree import Tree, label
from trackopt.backends.arrays import Array, is_array


class Box:
    """Lower and upper bounds for each leaf, in its dtype."""

    def __init__(self, bounds: object, leaves: Leaves) -> None:
        if hasattr(bounds, "lb") and hasattr(bounds, "ub"):  # SciPy's Bounds
            bounds = bounds.lb, bounds.ub
        if not isinstance(bounds, tuple) or len(bounds) != 2:
            # A list is refused because SciPy's list of (min, max) pairs could be taken for one.
            raise TypeError("bounds must be a tuple (lower, upper), each a number, None or a tree like x0")
        adapter = leaves.adapter
        self.xp = adapter.xp
        self.sides: list[tuple[Array, Array]] = []
        lower = _side(bounds[0], "lower", leaves, unbounded=-np.inf)
        upper = _side(bounds[1], "upper", leaves, unbounded=np.inf)
        for path, x, low, high in zip(leaves.paths, leaves.columns[PARAMS], lower, upper, strict=True):
            if adapter.is_complex(x):
                raise TypeError(f"{label('x0', path)} is complex, and complex unknowns take no bounds")
            if not np.all(low <= high):
                raise ValueError(f"the bounds of {label('x0', path)} are NaN, or lower is above upper")
            dtype = adapter.dtype_name(x)
            self.sides.append((adapter.from_numpy(low, dtype, x), adapter.from_numpy(high, dtype, x)))

    def project(self, arrays: list[Array]) -> list[Array]:
        return [
            self.xp.minimum(self.xp.maximum(x, low), high) for x, (low, high) in zip(arrays, self.sides, strict=True)
        ]

    def projected_gradient(self, arrays: list[Array], gradients: list[Array]) -> list[Array]:
        """`x - project(x - g)`, without losing a small `g` beside a large `x`."""
        return [
            self.xp.minimum(self.xp.maximum(g, x - high), x - low)
            for x, g, (low, high) in zip(arrays, gradients, self.sides, strict=True)
        ]


def _side(bound: Tree, name: str, leaves: Leaves, unbounded: float) -> list[np.ndarray]:
    """The lower or the upper bound of each leaf."""
    if is_array(bound) and tuple(bound.shape) == (1,):  # as SciPy's Bounds holds a number
        bound = bound[0]
    if bound is None or isinstance(plain(bound), int | float):
        return [np.array(unbounded if bound is None else plain(bound), float) for _ in leaves.paths]
    if list(leaves.paths) == [""] and not is_array(bound):
        raise TypeError(f"the {name} bound must be a number, None or an array, not a {type(bound).__name__}")
    match = matcher(leaves.paths, [x.shape for x in leaves.columns[PARAMS]])
    return match(_without_none(bound, unbounded), f"the {name} bound")


def _without_none(tree: Tree, unbounded: float) -> Tree:
    if isinstance(tree, Mapping):
        return {key: _without_none(child, unbounded) for key, child in tree.items()}
    if isinstance(tree, (list, tuple)):
        return [_without_none(child, unbounded) for child in tree]
    return unbounded if tree is None else tree
