"""Where an array lies in memory, and whether two arrays share any of it."""

from collections.abc import Iterator, Sequence
from math import prod
from types import EllipsisType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

ITEMSIZE = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2}
HALF = ("float16", "bfloat16")
CODES = {"int16": 2, "int8": 1, "uint8": 1}  # the dtypes of coded state
BYTES = ITEMSIZE | CODES | {"int64": 8, "int32": 4, "bool": 1}
BLOCK = 32  # codes that share an exponent
INDEX_PERIOD = 2**16  # a codec sees an element's position modulo this, so that a long array can be cut there
# The candidates that the exact overlap test may try. NumPy's stubs allow only 0 and -1, though it takes any number.
_MAX_WORK: Any = 100_000


Index = tuple[int | slice | EllipsisType, ...]


def pieces_of(shape: tuple[int, ...], limit: int) -> Iterator[Index]:
    """Indices that cover an array in C order, with at most `limit` values each."""
    inner = prod(shape[1:])
    if prod(shape) <= limit:
        yield (...,)
    elif inner > limit:
        yield from ((row, *rest) for row in range(shape[0]) for rest in pieces_of(shape[1:], limit))
    else:
        rows = limit // inner
        yield from ((slice(row, row + rows),) for row in range(0, shape[0], rows))


def shape_of_piece(shape: tuple[int, ...], index: Index) -> tuple[int, ...]:
    return np.broadcast_to(0, shape)[index].shape


def channels_last_axes(rank: int) -> tuple[int, ...]:
    """The axes from slowest to fastest, if the second is last in memory."""
    return 0, *range(2, rank), 1


class Layout(NamedTuple):
    """All that a kernel must know of an array, but for its address."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: str
    gpu: int | None = None

    @property
    def size(self) -> int:
        return prod(self.shape)

    def extent(self) -> tuple[int, int]:
        """The first byte and the end of the array, relative to its address."""
        if self.size == 0:
            return 0, 0
        reaches = [stride * (n - 1) for stride, n in zip(self.strides, self.shape, strict=True)]
        return sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0) + BYTES[self.dtype]

    def order(self) -> tuple[int, ...] | None:
        """The axes from slowest to fastest if the elements fill one block, else None."""
        axes = sorted((a for a, n in enumerate(self.shape) if n > 1), key=lambda a: -self.strides[a])
        expected = BYTES[self.dtype]
        for axis in reversed(axes):
            if self.strides[axis] != expected:
                return None
            expected *= self.shape[axis]
        return tuple(axes)

    def repeats_elements(self) -> bool:
        """Whether two indices may name one address, as in a broadcast view."""
        reach = BYTES[self.dtype]
        for stride, n in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if n > 1 and stride < reach:
                return self.size > 0
            reach += stride * (n - 1)
        return False

    def permuted(self, axes: Sequence[int]) -> "Layout":
        return self._replace(shape=tuple(self.shape[a] for a in axes), strides=tuple(self.strides[a] for a in axes))

    def broadcast_to(self, shape: tuple[int, ...]) -> "Layout | None":
        """None if the shapes do not allow it."""
        extra = len(shape) - len(self.shape)
        if extra < 0 or any(own not in (1, n) for own, n in zip(self.shape, shape[extra:], strict=True)):
            return None
        strides = [0 if own == 1 else stride for own, stride in zip(self.shape, self.strides, strict=True)]
        return self._replace(shape=shape, strides=(0,) * extra + tuple(strides))

    def contiguous(self) -> "Layout":
        strides = (BYTES[self.dtype] * prod(self.shape[a + 1 :]) for a in range(len(self.shape)))
        return self._replace(strides=tuple(strides))

    def bits_at(self, address: int) -> np.ndarray:
        """The memory as a NumPy array of integers. It keeps nothing alive."""
        interface = {
            "version": 3,
            "data": (address, False),
            "shape": self.shape,
            "strides": self.strides,
            "typestr": f"|u{BYTES[self.dtype]}",
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))


def overlapping_pairs(layouts: Sequence[Layout], addresses: Sequence[int]) -> Iterator[tuple[int, int]]:
    """The pairs of arrays that share an element. Interleaved views such as `a[::2]` and `a[1::2]` do not."""
    spans = []
    for index, (layout, address) in enumerate(zip(layouts, addresses, strict=True)):
        first, end = layout.extent()
        if end > first:
            spans.append((address + first, address + end, index))
    views: dict[int, np.ndarray] = {}
    open_spans: list[tuple[int, int]] = []
    for first, end, index in sorted(spans):
        open_spans = [span for span in open_spans if span[0] > first]
        for _, other in open_spans:
            for i in {index, other} - views.keys():
                views[i] = layouts[i].bits_at(addresses[i])
            # It reads no element, so it serves GPU memory too. If it reaches its limit of work, it answers True.
            if np.may_share_memory(views[index], views[other], max_work=_MAX_WORK):
                yield min(index, other), max(index, other)
        open_spans.append((end, index))
