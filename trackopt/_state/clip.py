"""Gradient clipping."""

from math import sqrt

from trackopt._recipe.checks import plain, require
from trackopt._state.codecs import arithmetic_dtype
from trackopt._state.leaves import GRADS, checked, complex_rows, leaves_of, tree_of, view_as_real
from trackopt._state.tree import Tree
from trackopt.backends.arrays import Adapter, Array, Namespace
from trackopt.backends.arrays.namespace import Differentiable


def clip_by_global_norm(grads: Tree, max_norm: float) -> Tree:
    """A copy of `grads`, scaled down if its Euclidean norm over all leaves is above `max_norm`.

    The norm cannot overflow, and an inf or NaN anywhere makes every leaf NaN. Leaves must be on one device.
    """
    max_norm = plain(max_norm)
    require("max_norm", max_norm, bounds="(]")
    leaves = leaves_of(grads, GRADS)
    adapter, arrays = leaves.adapter, leaves.columns[GRADS]
    complex_places = complex_rows(adapter, arrays)
    view_as_real(adapter, arrays, complex_places)
    checked(leaves)
    xp = adapter.xp
    with adapter.context(arrays[0]):
        peak, relative = _norm_factors(adapter, arrays)
        shrink = xp.minimum(max_norm / xp.maximum(relative, 1.0) / peak, 1.0)
        clipped = []
        for array in arrays:
            dtype = adapter.dtype_name(array)
            wide_dtype = arithmetic_dtype(dtype)
            scaled = adapter.cast(array, wide_dtype) * adapter.cast(shrink, wide_dtype)
            clipped.append(adapter.cast(scaled, dtype))
    for place in complex_places:
        clipped[place] = adapter.as_complex(clipped[place])
    return tree_of(grads, leaves, clipped)


def global_norm(adapter: Adapter, arrays: list[Array]) -> float:
    squares = sum(map(adapter.sum_of_squares, arrays))
    if 1e-24 < squares < 1e30:  # nothing that counts has overflowed or underflowed, even in float32
        return sqrt(squares)
    with adapter.context(arrays[0]):
        peak, relative = _norm_factors(adapter, arrays)
        return float(peak * relative)


def _norm_factors(adapter: Adapter, arrays: list[Array]) -> tuple[Array, Array]:
    """The largest magnitude, and the norm in units of it."""
    xp: Namespace = Differentiable(adapter)
    widest = adapter.widest(arrays[0])
    wide = [adapter.cast(array, widest) for array in arrays if 0 not in array.shape]
    peak = adapter.scalar(1e-30, widest, arrays[0])
    for array in wide:
        peak = xp.maximum(peak, xp.max(xp.abs(array)))
    return peak, xp.sqrt(sum((xp.sum(xp.square(array / peak)) for array in wide), xp.zeros_like(peak)))
