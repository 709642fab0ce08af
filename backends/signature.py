"""What one kernel is compiled for, and the table that tells it where to work."""

from array import array
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from trackopt.backends.trace import Program

# Runs a kernel whose arguments are ready. With sums it returns a function that gives them, a row for each tensor.
Launch = Callable[[], Callable[[], Any] | None]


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


class Chunks(NamedTuple):
    """Tensors cut into pieces of at most one chunk. The cuts depend on the sizes alone."""

    first: list[int]  # each tensor's first chunk, then the number of chunks
    table: bytes  # int64: the number of tensors, `first`, the sizes
    values: int


def cut(sizes: Sequence[int], chunk: int) -> Chunks:
    first = [0, *accumulate(-(-size // chunk) for size in sizes)]
    return Chunks(first, array("q", [len(sizes), *first, *sizes]).tobytes(), sum(sizes))
