"""Gives a pure step's large results the memory that earlier results have given up.

New memory comes from the system a page at a time, which takes longer than the step itself.

Each result has its own lease on its memory, which all its views keep alive. When the lease dies, the memory becomes the
spare of the maker that made it. A maker has one spare at most, and only its living leases keep that alive.
"""

import weakref
from collections import deque
from collections.abc import Callable, Iterable
from itertools import cycle

import numpy as np

from trackopt.backends.arrays.adapter import Array

LEAST_BYTES = 2**16  # malloc keeps smaller blocks at hand
ALIGNMENT = 64
_PAGE = 4096
# Arrays that start at the same place in their pages would compete for the same few lines of the cache.
_STARTS = cycle([9 * ALIGNMENT * turn % _PAGE for turn in range(_PAGE // ALIGNMENT)])


class _Loan(weakref.ref["_Lease"]):
    """It outlives its lease, and then carries the memory to the spares. Its callback runs no Python code."""

    memory: np.ndarray


class _Lease:
    __slots__ = ("__array_interface__", "__weakref__", "loan")
    __array_interface__: dict[str, object]
    loan: _Loan


class Recycler:
    """Makes one result on each step.

    Args:
        as_array: Turns a NumPy array of bytes into the result. That must keep those bytes alive.
    """

    def __init__(self, n_bytes: int, as_array: Callable[[np.ndarray], Array]) -> None:
        self.n_bytes, self.as_array = n_bytes, as_array
        self.spare: Callable[[], deque[_Loan] | None] = lambda: None

    def __call__(self) -> Array:
        spare = self.spare()
        if spare is None:
            spare = deque(maxlen=1)
            self.spare = weakref.ref(spare)
        try:
            memory = spare.pop().memory
        except IndexError:
            pages = np.empty(self.n_bytes + _PAGE, np.uint8)
            memory = pages[(next(_STARTS) - pages.ctypes.data) % _PAGE :][: self.n_bytes]
        lease = _Lease()
        lease.__array_interface__, lease.loan = memory.__array_interface__, _Loan(lease, spare.append)
        lease.loan.memory = memory
        return self.as_array(np.asarray(lease))


class Spares:
    """The recyclers of one operation."""

    def __init__(self, recyclers: Iterable[Recycler]) -> None:
        self.recyclers = list(recyclers)

    def free_with(self, owner: Array) -> None:
        """Free the spares when this array dies, unless another has been named by then.

        The owner is in the newest state, so weights that outlive their run keep no spare alive.
        """
        recyclers = self.recyclers

        def free(_: object) -> None:
            for recycler in recyclers:
                if (spare := recycler.spare()) is not None:
                    spare.clear()

        self._watch = weakref.ref(owner, free)
