"""Sees a strided or broadcast tensor as rows, along which every operand is either contiguous or constant."""

from collections.abc import Sequence
from typing import NamedTuple

from trackopt.backends.arrays.layout import BYTES, Layout


class Rows(NamedTuple):
    """Row `r` of an operand starts `r // n_inner` outer strides and `r % n_inner` inner strides from its address.

    Attributes:
        is_constant: For each operand, whether it has one value for a whole row.
        strides: For each operand, its outer and its inner stride, in bytes.
    """

    length: int
    n_inner: int
    is_constant: tuple[bool, ...]
    strides: list[tuple[int, int]]

    def table(self) -> list[int]:
        return [self.length, self.n_inner, *[stride for own in self.strides for stride in own]]


class _Axis(NamedTuple):
    length: int
    strides: list[int]  # of each operand


def rows_of(layouts: Sequence[Layout]) -> Rows | None:
    """None if the operands, which all have one shape, cannot be seen as rows."""
    axes = [_Axis(n, [own.strides[axis] for own in layouts]) for axis, n in enumerate(layouts[0].shape) if n > 1]
    axes.sort(key=lambda axis: -max(map(abs, axis.strides)))
    merged: list[_Axis] = []
    for axis in axes:
        if merged and merged[-1].strides == [stride * axis.length for stride in axis.strides]:
            merged[-1] = _Axis(merged[-1].length * axis.length, axis.strides)
        else:
            merged.append(axis)
    if len(merged) > 3:
        return None
    while len(merged) < 3:
        merged.insert(0, _Axis(length=1, strides=[0] * len(layouts)))
    outer, inner, along = merged
    if any(stride not in (0, BYTES[own.dtype]) for stride, own in zip(along.strides, layouts, strict=True)):
        return None
    is_constant = tuple(stride == 0 for stride in along.strides)
    return Rows(along.length, inner.length, is_constant, list(zip(outer.strides, inner.strides, strict=True)))
