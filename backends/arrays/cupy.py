"""CuPy arrays."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from math import prod

import array_api_compat.cupy as xp
import cupy
import numpy as np

from trackopt.backends.arrays.adapter import (
    CAPTURE_REFUSAL,
    NOT_CAPTURABLE,
    Adapter,
    Allocator,
    Array,
    Stream,
    complex_dtype,
)
from trackopt.backends.arrays.layout import Layout
from trackopt.backends.arrays.numpy import NUMPY, numpy_dtype

_COPY = cupy.ElementwiseKernel("bool is_live, T value", "T out", "if (is_live) out = value", "trackopt_copy")
_SUM_ROWS = cupy.ElementwiseKernel(
    "raw T values, raw int64 order, raw int64 starts, int64 width",
    "T out",
    "out = 0; for (long long p = starts[i / width]; p < starts[i / width + 1]; p++)"
    " out += values[order[p] * width + i % width]",
    "trackopt_sum_rows",
)


def _clip(array: Array, min: Array | float | None = None, max: Array | float | None = None) -> Array:
    array = array if min is None else cupy.maximum(array, min)
    return array if max is None else cupy.minimum(array, max)


# array-api-compat's versions of these index with a mask, which waits for the device.
_WITHOUT_WAITING = {"clip": _clip, "sign": lambda array: cupy.where(cupy.isnan(array), array, cupy.sign(array))}


class CupyAdapter(Adapter):
    def function(self, name: str) -> object:
        return _WITHOUT_WAITING.get(name) or getattr(xp, name)

    def owns(self, array: object) -> bool:
        return isinstance(array, cupy.ndarray)

    def dtype_name(self, array: Array) -> str:
        return NUMPY.dtype_name(array)

    def dtype(self, name: str) -> np.dtype:
        return numpy_dtype(name)

    def dtypes(self) -> list[str]:
        has_bfloat16 = np.lib.NumpyVersion(np.__version__) >= "2.1.2"  # CuPy's own condition
        return [name for name in super().dtypes() if has_bfloat16 or name != "bfloat16"]

    def why_read_only(self, array: Array) -> str | None:
        return None

    def layout(self, array: Array) -> Layout:
        return Layout(array.shape, array.strides, self.dtype_name(array), array.data.device_id)

    def addresses(self, arrays: Sequence[Array]) -> list[int]:
        return [array.data.ptr for array in arrays]

    def traits(self, array: Array) -> tuple[object, ...]:
        return type(array), array.shape, array.strides, array.dtype, array.data.device_id

    def zeros_like(self, array: Array, dtype: str) -> Array:
        with array.device:
            return cupy.zeros(array.shape, self.dtype(dtype))

    def empty_like(self, array: Array, dtype: str) -> Array:
        with array.device:
            return cupy.empty(array.shape, self.dtype(dtype))

    def maker(self, like: Array, dtype: str) -> Callable[[], Array]:
        shape, device = like.shape, like.device

        def make() -> Array:
            with device:
                return cupy.empty(shape, self.dtype(dtype))

        return make

    def as_real(self, array: Array) -> Array:
        return array[..., None].view(array.real.dtype)

    def as_complex(self, parts: Array) -> Array:
        return self.copy(parts).view(complex_dtype(self.dtype_name(parts)))[..., 0]

    def copy(self, array: Array) -> Array:
        with array.device:
            return array.copy(order="C")

    def result(self, array: Array, like: Array) -> Array:
        return array if array.flags.c_contiguous and array.flags.owndata else self.copy(array)

    def cast(self, array: Array, dtype: str) -> Array:
        with array.device:
            return array.astype(self.dtype(dtype), copy=False)

    def scalar(self, value: Array | float, dtype: str, like: Array) -> Array:
        with like.device:
            return cupy.full((), value, self.dtype(dtype))

    def reinterpret(self, array: Array, dtype: str) -> Array:
        return array.view(dtype)

    def host_scalar(self, value: Array | float, dtype: str) -> Array:
        return np.asarray(value, dtype)

    def to_numpy(self, array: Array) -> np.ndarray:
        return array.get()

    def from_numpy(self, values: np.ndarray, dtype: str, like: Array) -> Array:
        with like.device:
            return cupy.array(np.array(values, self.dtype(dtype), order="C"))

    def sum_rows(self, values: Array, places: np.ndarray, size: int) -> Array:
        """In a fixed order, which atomic additions would not keep."""
        starts = np.append(0, np.cumsum(np.bincount(places, minlength=size)))
        with values.device:
            sums = cupy.empty((size, *values.shape[1:]), values.dtype)
            order, starts = cupy.asarray(np.argsort(places, kind="stable")), cupy.asarray(starts)
            return _SUM_ROWS(values, order, starts, prod(values.shape[1:]), sums)

    def put_rows(self, target: Array, index: tuple[Array, ...], values: Array) -> None:
        with target.device:
            target[index] = values

    def write(self, target: Array, values: Array) -> None:
        with target.device:
            target[...] = values

    def writer(self, target: Array, values: Array) -> Callable[[], object]:
        if target.flags.c_contiguous and values.flags.c_contiguous:  # a plain copy, which needs no kernel
            return super().writer(target, values)

        def copy(is_live: bool) -> None:
            with target.device:
                _COPY(is_live, values, target)

        copy(False)  # CuPy compiles at the first call with these layouts
        return partial(copy, True)

    def context(self, like: Array, inplace: bool = False) -> AbstractContextManager[object]:
        return cupy.cuda.Device(like.data.device_id)

    def widest(self, like: Array | None = None) -> str:
        return "float64"

    def why_no_kernel(self, arrays: Sequence[Array]) -> str | None:
        return None

    def refuse_capture(self, reason: str = NOT_CAPTURABLE) -> None:
        if cupy.cuda.get_current_stream().is_capturing():
            raise RuntimeError(CAPTURE_REFUSAL + reason)

    def keeping_captured_memory(self, owner: Array) -> AbstractContextManager[object]:
        """CuPy's pool knows nothing of graphs, and would give a temporary's memory to an array of the user's."""
        if not cupy.cuda.get_current_stream().is_capturing():
            return nullcontext()
        allocate, kept = cupy.cuda.get_allocator(), list[object]()
        weakref.finalize(owner, kept.clear)

        def allocate_and_keep(size: int) -> object:
            kept.append(allocate(size))
            return kept[-1]

        return cupy.cuda.using_allocator(allocate_and_keep)

    def stream(self, gpu: int) -> Stream:
        return cupy.cuda.get_current_stream(gpu)

    def allocator(self, gpu: int) -> Allocator:
        return cupy.cuda.get_allocator()


CUPY = CupyAdapter(xp)
