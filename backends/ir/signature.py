"""What one kernel is compiled for, and the table that tells it where to work."""

from array import array
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from trackopt.backends.ir.trace import Program


class Signature(NamedTuple):
    """A program and the dtypes of its arrays. Kernels take the loaded arrays first, then the stored ones."""

    program: Program
    params: str
    loads: tuple[str, ...]
    stores: tuple[str, ...]

    @property
    def double(self) -> bool:
        """Whether the arithmetic is float64; it is float32 otherwise."""
        return self.params == "float64"

    @property
    def per_block(self) -> list[bool]:
        """For each array, whether it has one element for each block."""
        return [name in self.program.per_block for name in (*self.program.loads, *dict(self.program.stores))]


class Chunks(NamedTuple):
    """Tensors cut into pieces of at most one chunk. The cuts depend on the sizes alone."""

    sizes: list[int]
    chunk: int
    first: list[int]  # each tensor's first chunk, then the number of chunks
    table: bytes  # int64: the number of tensors, `first`, the sizes
    values: int

    def without(self, idle: Sequence[int]) -> "Chunks":
        """The same tensors, but no chunk of the idle ones."""
        sizes = self.sizes.copy()
        for tensor in idle:
            sizes[tensor] = 0
        return cut(sizes, self.chunk)

    def totals(self, partials: np.ndarray) -> list[float]:
        """The sums of each tensor in turn, from a row of sums for each chunk."""
        totals, used = np.zeros((len(self.sizes), partials.shape[1])), np.flatnonzero(self.sizes)
        totals[used] = np.add.reduceat(partials, np.take(self.first, used))
        return totals.reshape(-1).tolist()


def cut(sizes: list[int], chunk: int) -> Chunks:
    first = [0, *accumulate([-(-size // chunk) for size in sizes])]
    return Chunks(sizes, chunk, first, array("q", [len(sizes), *first, *sizes]).tobytes(), sum(sizes))


def packed(scalars: list[float] | np.ndarray) -> tuple[bytes, int]:
    """A kernel's scalars as float64, and the stride from one tensor's to the next, which is 0 if they share them."""
    if isinstance(scalars, list):
        return array("d", scalars).tobytes(), 0
    return scalars.tobytes(), scalars.shape[1]
