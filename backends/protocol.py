"""What the engine asks of a compiler, which turns traced programs into kernels for some kind of array."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import numpy as np

from trackopt.backends.arrays import Adapter, Array
from trackopt.backends.arrays.layout import Layout
from trackopt.backends.ir.signature import Signature
from trackopt.backends.ir.trace import Program


class DeviceScalars(NamedTuple):
    """The scalars of a step whose numbers are on the device. Only the CUDA kernels get them.

    Attributes:
        values: Each is a float, a 0-d array, or a vector with an entry for each row of the job.
        rows: Those of the task's tensors.
        skip: A flag that makes the kernel leave every array as it is, or None.
    """

    values: list[Array]
    rows: list[int]
    skip: Array | None


# The values of a program's "scalar" nodes. It is one list if the tensors share them, and otherwise a float64 matrix
# with a row for each tensor.
ScalarValues = list[float] | np.ndarray
SumValues = Sequence[float]  # the first tensor's, in the order of `program.sums`, then the second tensor's, and so on
# A function that runs a kernel, and one that then gives its sums, or None if the program has none.
# The first is the only one that may write, and it must not fail. After an interrupt it is called a second time, even if
# it had finished, and must not step again. So compute the results in `bind` and only copy them in that function, or
# have the function record what it has done.
Launch = tuple[Callable[[], object], Callable[[], SumValues] | None]


def do_nothing() -> None:
    """The first function of a `Launch` that has nothing left to do."""


class Task(NamedTuple):
    """One program, to be run on each element of some tensors that lie on one device.

    A tensor is a parameter with its state and gradients. Its operands are the arrays that `program.loads` names, and
    then those that `program.stores` names. In a step in place, an array may be both loaded and stored.

    Attributes:
        signature: The program, and the dtypes of the operands.
        adapter: The arrays' library.
        places: For each tensor, the position of each operand in the `arrays` that `Kernel.bind` gets.
        layouts: For each tensor, the shape, strides and dtype of each operand. They are the same on every step.
            An array with fewer elements than its tensor, such as a slot for each row, has its broadcast layout.
        is_dense: Whether the operands of each tensor fill blocks of memory in one order. If not, there is one tensor.
        has_aligned_results: Whether the stored arrays are new ones that start at multiples of 64 bytes.
    """

    signature: Signature
    adapter: Adapter
    places: Sequence[Sequence[int]]
    layouts: Sequence[Sequence[Layout]]
    is_dense: bool
    has_aligned_results: bool = False

    @property
    def sizes(self) -> list[int]:
        """The number of elements in each tensor. An operand with one element for each block has fewer."""
        return [max(layout.size for layout in operands) for operands in self.layouts]


class Kernel(Protocol):
    """A compiled task. It is kept from step to step and shared between threads, so it must keep no array."""

    def bind(self, arrays: list[Array], addresses: bytes, scalars: ScalarValues, idle: Sequence[int], /) -> Launch:
        """Do all of one step's work that can fail, and write nothing.

        Args:
            arrays: All arrays of this step. `Task.places` says which are the operands.
            addresses: The address of each, as a 64-bit integer, for a kernel that works on raw memory.
            scalars: The step's numbers.
            idle: The tensors to leave alone, by their position in the task. Their sums are 0.
        """


class Compiler(Protocol):
    """Makes kernels. `rule.backend(params)` reports its `name`."""

    name: str

    def why_unsupported(self, adapter: Adapter, arrays: Sequence[Array], /) -> str | None:
        """Why it cannot serve these arrays, which lie on one device. None if it can."""

    def compile(self, task: Task, /) -> Kernel:
        """It is called once for each program, until the arrays' layouts change."""

    def wait_for(self, sums: Sequence[Callable[[], SumValues]], /) -> list[SumValues]:
        """What these functions of its own launches give, which are all for one device. It should wait only once."""


class DeviceNumbers(Protocol):
    """Computes one step's numbers on its device. No method uploads or waits, and all but `view` need the `context`.

    Attributes:
        adapter: That of the numbers, which may not be the parameters'.
    """

    adapter: Adapter
    gpu: int

    def context(self) -> AbstractContextManager[None]:
        """It queues work where the parameters' library does."""

    def view(self, array: Array, /) -> Array:
        """An array of the parameters' library as a number, in the same memory."""

    def in_library(self, number: Array, /) -> Array:
        """A number as an array of the parameters' library. A float stays as it is."""

    def derived(self, program: Program, flags: frozenset[str], scalars: Sequence[Array], /) -> dict[str, Array]:
        """The numbers that a program stores, as new arrays. The `flags` are booleans, and the others float64."""

    def mask(self, rows: Collection[int], n_rows: int, /) -> Array:
        """A vector that is true in these rows."""

    def joined(self, parts: Sequence[tuple[list[int], Array]], n_rows: int, n_sums: int, /) -> Array:
        """One vector of each row's sums in turn, from those of some kernels, each with its rows."""
