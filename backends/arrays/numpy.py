"""NumPy arrays."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial

import array_api_compat.numpy as xp
import numpy as np

from trackopt.backends.arrays import recycling
from trackopt.backends.arrays.adapter import Adapter, Array, complex_dtype
from trackopt.backends.arrays.layout import BYTES, Layout

_PIECE = 8192  # values in one dot product


@cache
def numpy_dtype(name: str) -> np.dtype:
    if name == "bfloat16":
        from ml_dtypes import bfloat16

        return np.dtype(bfloat16)
    return np.dtype(name)


@cache  # NumPy takes microseconds
def _name(dtype: np.dtype) -> str:
    return dtype.name if dtype.isnative else f"{dtype.name} in foreign byte order"


class NumpyAdapter(Adapter):
    host_scalar = staticmethod(np.array)  # type: ignore[assignment]  # every step calls it

    def owns(self, array: object) -> bool:
        return isinstance(array, (np.ndarray, np.generic))

    def dtype_name(self, array: Array) -> str:
        return _name(array.dtype)

    def dtype(self, name: str) -> np.dtype:
        return numpy_dtype(name)

    def why_unsupported(self, array: Array) -> str | None:
        return "is a masked array" if isinstance(array, np.ma.MaskedArray) else super().why_unsupported(array)

    def why_read_only(self, array: Array) -> str | None:
        if isinstance(array, np.generic):
            return "is a NumPy scalar, not a 0-d array"
        return None if array.flags.writeable else "is read-only"

    def layout(self, array: Array) -> Layout:
        return Layout(array.shape, array.strides, self.dtype_name(array))

    def addresses(self, arrays: Sequence[Array]) -> list[int]:
        return [array.ctypes.data for array in arrays]

    def plain(self, arrays: list[Array]) -> list[Array]:
        # A scalar has no address, and np.matrix has another meaning for `*`.
        if {*map(type, arrays)} == {np.ndarray}:
            return arrays
        return [np.asarray(a) if isinstance(a, (np.generic, np.matrix)) else a for a in arrays]

    def empty_like(self, array: Array, dtype: str) -> Array:
        return np.empty(array.shape, numpy_dtype(dtype))

    def maker(self, like: Array, dtype: str) -> Callable[[], Array]:
        return partial(np.empty, like.shape, numpy_dtype(dtype))

    def recycling_maker(self, like: Array, dtype: str) -> Callable[[], Array]:
        n_bytes = like.size * BYTES[dtype]
        if n_bytes < recycling.LEAST_BYTES:
            return self.maker(like, dtype)
        return recycling.Recycler(n_bytes, partial(np.ndarray, like.shape, numpy_dtype(dtype)))  # type: ignore[arg-type]

    def sum_of_squares(self, array: Array) -> float:
        """In pieces, which keeps its digits, and keeps BLAS from starting threads that would spin beside ours."""
        if array.itemsize < 4:
            array = array.astype(np.float32)
        if array.size <= _PIECE:
            return float(np.vdot(array, array))
        flat = array.ravel("K")
        pieces, rest = flat[flat.size % _PIECE :].reshape(-1, _PIECE), flat[: flat.size % _PIECE]
        with np.errstate(all="ignore"):
            return float(np.vecdot(pieces, pieces).sum(dtype=np.float64)) + float(np.vdot(rest, rest))

    def write_number(self, target: Array, number: float) -> None:
        target[()] = number

    def as_real(self, array: Array) -> Array:
        return array[..., None].view(array.real.dtype)

    def as_complex(self, parts: Array) -> Array:
        return self.copy(parts).view(complex_dtype(self.dtype_name(parts)))[..., 0]

    def copy(self, array: Array) -> Array:
        return np.array(array, order="C")

    def result(self, array: Array, like: Array) -> Array:
        return np.require(np.asarray(array), requirements=["C", "O"])

    def cast(self, array: Array, dtype: str) -> Array:
        return np.asarray(array, self.dtype(dtype))

    def reinterpret(self, array: Array, dtype: str) -> Array:
        return array.view(dtype)

    def to_numpy(self, array: Array) -> np.ndarray:
        return np.asarray(array)

    def from_numpy(self, values: np.ndarray, dtype: str, like: Array) -> Array:
        return np.array(values, self.dtype(dtype), order="C")

    def take_rows(self, array: Array, index: tuple[Array, ...]) -> Array:
        return np.ascontiguousarray(array[index])

    def put_rows(self, target: Array, index: tuple[Array, ...], values: Array) -> None:
        target[index] = values

    def context(self, like: Array, inplace: bool = False) -> AbstractContextManager[object]:
        # Kernels raise no floating-point warning, and neither does the branch that `where` drops.
        return np.errstate(all="ignore")

    def widest(self, like: Array | None = None) -> str:
        return "float64"

    def why_no_kernel(self, arrays: Sequence[Array]) -> str | None:
        return None


NUMPY = NumpyAdapter(xp)
