"""What one kernel is compiled for, and the table that tells it where to work."""

from array import array
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from trackopt.backends.ir.trace import Program

# A function that runs a kernel, and one that then gives its sums, a row for each tensor. If the first is called
# again, as after an interrupt, it does only what is still left to do.
Launch = tuple[Callable[[], object], Callable[[], np.ndarray] | None]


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

    def totals(self, partials: np.ndarray) -> np.ndarray:
        """Each tensor's sums, from those of the chunks."""
        totals, used = np.zeros((len(self.sizes), partials.shape[1])), np.flatnonzero(self.sizes)
        totals[used] = np.add.reduceat(partials, np.take(self.first, used))
        return totals


def cut(sizes: list[int], chunk: int) -> Chunks:
    first = [0, *accumulate([-(-size // chunk) for size in sizes])]
    return Chunks(sizes, chunk, first, array("q", [len(sizes), *first, *sizes]).tobytes(), sum(sizes))
