"""dask's lazy arrays. They run the reference, which adds to their graph and computes nothing but a rule's sums."""

from collections.abc import Sequence

import array_api_compat.dask.array as xp
import numpy as np

from trackopt.backends.arrays.adapter import Adapter, Array
from trackopt.backends.arrays.numpy import NUMPY


class DaskAdapter(Adapter):
    def dtype(self, name: str) -> object:
        return NUMPY.dtype(name)  # its namespace names only the standard's dtypes

    def why_read_only(self, array: Array) -> str | None:
        return "is lazy, and has no memory to write"

    def has_addresses(self, arrays: Sequence[Array]) -> bool:
        return False

    def host_scalar(self, value: Array | float, dtype: str) -> Array:
        return np.asarray(value, dtype)

    def to_numpy(self, array: Array) -> np.ndarray:
        return np.asarray(array)


DASK = DaskAdapter(xp)
