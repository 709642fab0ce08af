"""The arrays of any library without an adapter of its own. They run the reference."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from trackopt.backends.arrays.adapter import Adapter, Array

# The standard lets a library refuse DLPack, and libraries do that with any of these.
_NO_DLPACK = (AttributeError, BufferError, NotImplementedError, RuntimeError, TypeError, ValueError)


class OtherAdapter(Adapter):
    def has_addresses(self, arrays: Sequence[Array]) -> bool:
        try:
            self.addresses(arrays)
        except _NO_DLPACK:
            return False
        return True

    def to_numpy(self, array: Array) -> np.ndarray:
        for read in (np.from_dlpack, super().to_numpy):  # the second first moves the array to the default device
            with suppress(*_NO_DLPACK):
                return read(array)
        if not hasattr(array, "__array__"):
            raise TypeError(f"{self.name} arrays give their values neither by DLPack nor by __array__")
        return np.asarray(array)
