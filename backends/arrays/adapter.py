"""What the engine needs of an array library. The base class uses only the array API standard."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from math import prod
from operator import eq
from typing import Any, Protocol

import array_api_compat as compat
import numpy as np

from trackopt.backends.arrays.layout import HALF, ITEMSIZE, Layout

_SLAB = 2**19  # on the CPU, more values than this may get new pages from the system for each temporary
CAPTURE_REFUSAL = "this cannot be captured in a CUDA graph: "
NOT_CAPTURABLE = "replays would reuse this count and lr; only the in-place step of state with capturable=True can be"

Array = Any
Namespace = Any
Reader = Callable[[list[Array]], list[int] | None]
Product = Callable[..., Array]
Allocator = Callable[[int], object]  # gives a CuPy memory pointer to that many bytes


class Stream(Protocol):
    """What a kernel's launch needs of a CuPy stream."""

    def use(self) -> object: ...


class Adapter:
    """One array library. This class is enough to run the reference, and subclasses add what kernels need."""

    traces_indices = False  # whether the indices of a sparse gradient may be traced

    def __init__(self, xp: Namespace) -> None:
        self.xp = xp
        self.name: str = xp.__name__.removeprefix("array_api_compat.")

    def function(self, name: str) -> Any:
        """A member of the namespace, for a rule to use."""
        return getattr(self.xp, name)

    # Describing arrays

    def owns(self, array: object) -> bool:
        return compat.is_array_api_obj(array) and compat.array_namespace(array) is self.xp

    def dtype_name(self, array: Array) -> str:
        return str(array.dtype).rpartition(".")[2]

    def is_half(self, array: Array) -> bool:
        return self.dtype_name(array) in HALF

    def is_complex(self, array: Array) -> bool:
        return self.owns(array) and self.dtype_name(array) in ("complex64", "complex128")

    def is_sparse(self, array: object) -> bool:
        return False

    def dtype(self, name: str) -> object:
        return getattr(self.xp, name)

    def dtypes(self) -> list[str]:
        """The floating dtypes that the library has, as it is installed."""
        names = []
        for name in ITEMSIZE:
            with suppress(AttributeError, ImportError):
                self.dtype(name)
                names.append(name)
        return names

    def device(self, array: Array) -> object:
        return compat.device(array)

    def why_unsupported(self, array: Array) -> str | None:
        """Why no back end can step this array. The text follows the array's name in a message."""
        name = self.dtype_name(array)
        return None if name in ITEMSIZE else f"has dtype {name}, not one of {', '.join(ITEMSIZE)}"

    def why_read_only(self, array: Array) -> str | None:
        """Why this array cannot be written in place."""
        if self.is_complex(array):
            return f"is complex, and {self.name} has no real view of it"
        return None if compat.is_writeable_array(array) else "is read-only"

    def is_traced(self, value: object) -> bool:
        """Whether reading this value as a Python number would fail or cut a derivative."""
        return False

    def is_compiling(self) -> bool:
        """Whether a compiler is reading our Python code, which must then stay away from caches."""
        return False

    def has_addresses(self, arrays: Sequence[Array]) -> bool:
        """Whether `layout` and `addresses` tell the truth about these arrays."""
        return True

    def layout(self, array: Array) -> Layout:
        host = np.from_dlpack(array)
        return Layout(host.shape, host.strides, self.dtype_name(array))

    def addresses(self, arrays: Sequence[Array]) -> list[int]:
        return [np.from_dlpack(array).ctypes.data for array in arrays]

    def traits(self, array: Array) -> tuple[object, ...]:
        """Properties that are cheap to read. Arrays with equal traits have one layout and pass the same checks."""
        return type(array), self.layout(array), self.device(array), self.why_read_only(array)

    def reader(self, arrays: Sequence[Array]) -> Reader:
        """A function that gives the addresses of arrays with the traits of these, and None for any other objects."""
        types, known = list(map(type, arrays)), list(map(self.traits, arrays))

        def read(others: list[Array]) -> list[int] | None:
            try:
                fits = list(map(type, others)) == types and all(map(eq, map(self.traits, others), known))
            except RuntimeError:  # a sparse tensor has no strides
                return None
            return self.addresses(others) if fits else None

        return read

    # Making and writing arrays

    def plain(self, arrays: list[Array]) -> list[Array]:
        """The same memory, as the library's ordinary array type."""
        return arrays

    def as_real(self, array: Array) -> Array:
        """A complex array with its two parts on a last axis. It is a view, if the array can be written."""
        return self.xp.stack([self.xp.real(array), self.xp.imag(array)], axis=-1)

    def as_complex(self, parts: Array) -> Array:
        real, imaginary = [self.cast(parts[..., i], complex_dtype(self.dtype_name(parts))) for i in (0, 1)]
        return real + 1j * imaginary

    def zeros_like(self, array: Array, dtype: str) -> Array:
        return self.xp.zeros(array.shape, dtype=self.dtype(dtype), device=self.device(array))

    def zeros(self, shape: tuple[int, ...], dtype: str, like: Array) -> Array:
        return self.from_numpy(np.zeros(shape, dtype), dtype, like)

    def empty_like(self, array: Array, dtype: str) -> Array:
        return self.xp.empty(array.shape, dtype=self.dtype(dtype), device=self.device(array))

    def maker(self, like: Array, dtype: str) -> Callable[[], Array]:
        """A function that does `empty_like` again and again, and does not keep `like` alive."""
        return partial(self.xp.empty, like.shape, dtype=self.dtype(dtype), device=self.device(like))

    def recycling_maker(self, like: Array, dtype: str) -> Callable[[], Array]:
        """As `maker`, for a step's results. It is a `Recycler` where new memory is slow to come by."""
        return self.maker(like, dtype)

    def copy(self, array: Array) -> Array:
        """A copy in C order, which every saver stores rightly."""
        return self.xp.reshape(self.xp.reshape(array, (-1,), copy=True), array.shape)

    def result(self, array: Array, like: Array) -> Array:
        """A newly computed array, fit to hand to the caller in place of `like`."""
        return self.copy(array)

    def cast(self, array: Array, dtype: str) -> Array:
        return self.xp.astype(array, self.dtype(dtype), copy=False)

    def stack(self, arrays: Sequence[Array], dtype: str) -> Array:
        return self.xp.stack([self.cast(array, dtype) for array in arrays])

    def unstack(self, array: Array) -> Sequence[Array]:
        return [array[index, ...] for index in range(array.shape[0])]

    def sqrt(self, array: Array) -> Array:
        """Its derivative at 0 is 0, where the true one would spread NaN."""
        if not self.is_traced(array):
            return self.xp.sqrt(array)
        where = self.function("where")
        return where(array == 0, 0.0, self.xp.sqrt(where(array == 0, 1.0, array)))

    def norms(self, matrices: Array) -> Array:
        """The Frobenius norm of each in a stack, with all three axes and in float32 at least."""
        xp, wide = self.xp, self.cast(matrices, "float32") if self.is_half(matrices) else matrices
        return self.sqrt(xp.sum(xp.sum(wide * wide, axis=2, keepdims=True), axis=1, keepdims=True))

    def divided(self, array: Array, divisors: Array) -> Array:
        """In the array's own dtype, though the divisors' may be wider."""
        return self.cast(self.cast(array, self.dtype_name(divisors)) / divisors, self.dtype_name(array))

    def multiplier(self, like: Array) -> Product:
        """The quickest function with the meaning of `product`, for matrices with the dtype and device of `like`."""
        return self.product

    def product(
        self,
        a: Array,
        b: Array,
        plus: Array | None = None,
        beta: float = 1.0,
        alpha: float = 1.0,
        *,
        is_symmetric: bool = False,
    ) -> Array:
        """For stacks of matrices `a@b`, or `beta*plus + alpha*a@b`. Half precision is rounded once, at the end.

        If the caller knows that the result `is_symmetric`, only a part of it need be computed.
        """
        total = self.wide_product(a, b)
        if plus is not None:
            is_one = isinstance(alpha, float) and alpha == 1  # a traced number cannot be compared
            total = beta * self.cast(plus, self.dtype_name(total)) + (total if is_one else alpha * total)
        return self.cast(total, self.dtype_name(a))

    def wide_product(self, a: Array, b: Array) -> Array:
        """`a@b`, computed in float32 at least."""
        wide_a = self.cast(a, "float32") if self.is_half(a) else a
        wide_b = self.cast(b, "float32") if self.is_half(b) else b
        return self.function("matmul")(wide_a, wide_b)

    def mean_squares(self, array: Array) -> tuple[Array, Array]:
        """The means of the squares along the last axis, and along the one before it. Both axes are kept."""
        xp, n_rows, size = self.xp, array.shape[-2], prod(array.shape)
        if self.is_traced(array) or str(self.device(array)) != "cpu" or size <= _SLAB or n_rows == 1:
            squares = array * array
            return xp.mean(squares, axis=-1, keepdims=True), xp.mean(squares, axis=-2, keepdims=True)
        of_rows, of_columns, step = [], 0.0, max(1, _SLAB * n_rows // size)
        for first in range(0, n_rows, step):
            slab = array[..., first : min(first + step, n_rows), :]
            squares = slab * slab
            of_rows.append(xp.mean(squares, axis=-1, keepdims=True))
            of_columns = of_columns + xp.sum(squares, axis=-2, keepdims=True)
        return xp.concat(of_rows, axis=-2), of_columns / n_rows

    def sum_of_squares(self, array: Array) -> float:
        """It may overflow or underflow, and in float32 is good to about six digits."""
        wide = self.cast(array, self.widest(array))
        return float(self.xp.sum(wide * wide))

    def rounded(self, array: Array, dtype: str) -> Array:
        """A float32 array's nearest values of a half-precision dtype, still as float32."""
        return self.cast(self.cast(array, dtype), "float32")

    def reinterpret(self, array: Array, dtype: str) -> Array:
        """The same bits in another dtype of that size. The standard has no such function."""
        return self.from_numpy(self.to_numpy(array).view(dtype), dtype, array)

    def count_up(self, size: int, like: Array) -> Array:
        """The integers from 0 to `size - 1`, as int32 on the device of `like`."""
        return self.xp.arange(size, dtype=self.dtype("int32"), device=self.device(like))

    def detached(self, array: Array) -> Array:
        """The same values, without a derivative."""
        return array

    def underivable(self, array: Array, message: str) -> Array:
        """The same array, unless it is being differentiated, which raises the message."""
        return array

    def choose(self, flag: Array, compute: Callable[[], dict[str, Array]], old: dict[str, Array]) -> dict[str, Array]:
        """The computed arrays if a traced flag is true, and otherwise the old ones."""
        where = self.function("where")
        return {name: where(self.scalar(flag, "bool", a), a, old[name]) for name, a in compute().items()}

    def widest(self, like: Array | None = None) -> str:
        """The widest floating dtype that the library computes in now, on the device of `like` or else on the host."""
        if like is None or not hasattr(self.xp, "__array_namespace_info__"):
            return "float64"
        available = self.xp.__array_namespace_info__().dtypes(device=self.device(like), kind="real floating")
        return "float64" if "float64" in available else "float32"

    def index_dtype(self) -> str:
        return "int64" if self.widest() == "float64" else "int32"

    def scalar(self, value: Array | float, dtype: str, like: Array) -> Array:
        return self.xp.asarray(value, dtype=self.dtype(dtype), device=self.device(like))

    def host_scalar(self, value: Array | float, dtype: str) -> Array:
        """A counter or a carried number, where a step can read it without waiting for a GPU."""
        return self.xp.asarray(value, dtype=self.dtype(dtype))

    def to_numpy(self, array: Array) -> np.ndarray:
        return np.from_dlpack(compat.to_device(array, self.device(self.xp.empty(0))))

    def from_numpy(self, values: np.ndarray, dtype: str, like: Array) -> Array:
        return self.xp.asarray(values, dtype=self.dtype(dtype), device=self.device(like), copy=True)

    def write(self, target: Array, values: Array) -> None:
        target[...] = values

    def write_number(self, target: Array, number: float) -> None:
        """Into a counter or a carried number."""
        self.write(target, self.host_scalar(number, self.dtype_name(target)))

    def writer(self, target: Array, values: Array) -> Callable[[], object]:
        """A function that calls `write` later. Whatever could fail is done now."""
        return partial(self.write, target, values)

    def context(self, like: Array, inplace: bool = False) -> AbstractContextManager[object]:
        """What array arithmetic on `like` must run under, so that it has the full precision of its dtype."""
        return nullcontext()

    # Sparse gradients. The standard can gather rows, but neither scatter nor add them, so NumPy does that here.

    def sparse_parts(self, array: Array) -> tuple[Array, Array, tuple[int, ...]]:
        """Flat indices into its leading axes, the values there, and the lengths of those axes."""
        raise NotImplementedError

    def distinct_while_traced(self, indices: Array, values: Array, n_rows: int) -> tuple[Array, Array, Array]:
        """The distinct indices, padded with `n_rows`; each index's place among them; and the values."""
        raise NotImplementedError

    def take_rows(self, array: Array, index: tuple[Array, ...]) -> Array:
        return self.xp.take(array, *index, axis=0)

    def sum_rows(self, values: Array, places: np.ndarray, size: int) -> Array:
        """`size` rows, each the sum of the values that have its place."""
        sums = np.zeros((size, prod(values.shape[1:])))
        cells = places[:, None] * sums.shape[1] + np.arange(sums.shape[1])
        np.add.at(sums.reshape(-1), cells.reshape(-1), self.to_numpy(values).reshape(-1).astype(np.float64))
        return self.from_numpy(sums.reshape(size, *values.shape[1:]), self.dtype_name(values), values)

    def put_rows(self, target: Array, index: tuple[Array, ...], values: Array) -> None:
        for place, row in enumerate(self.to_numpy(*index).tolist()):
            target[row, ...] = values[place, ...]

    def with_rows(self, array: Array, index: tuple[Array, ...], values: Array) -> Array:
        """A copy of the array, with some rows replaced."""
        copy = self.copy(array)
        self.put_rows(copy, index, values)
        return copy

    # Kernels

    def why_no_kernel(self, arrays: Sequence[Array]) -> str | None:
        """Why no kernel can ever serve these arrays."""
        return f"{self.name} arrays have no kernel"

    def why_traced(self, arrays: Sequence[Array], inplace: bool) -> str | None:
        """Why the library must see every operation of this call, so that no kernel can serve it."""
        return None

    def is_virtual_zero(self, array: Array) -> bool:
        """Whether the array is all zeros and has no memory."""
        return False

    def refuse_capture(self, reason: str = NOT_CAPTURABLE) -> None:
        """Raise if the library's work is being recorded for replay."""

    def keeping_captured_memory(self, owner: Array) -> AbstractContextManager[object]:
        """What a graph's capture allocates in this context is not handed out again while `owner` lives."""
        return nullcontext()

    def mark_written(self, arrays: Sequence[Array]) -> None:
        """Tell the library of a write that it did not see."""

    def thread_limit(self) -> int | None:
        return None

    def thread_pool(self) -> int | None:
        """The address of the `GOMP_parallel` that the library's own operations run on, if a kernel may use it now."""
        return None

    def stream(self, gpu: int) -> Stream:
        """The CuPy stream on which this library is queueing work."""
        raise NotImplementedError

    def allocator(self, gpu: int) -> Allocator:
        """A CuPy allocator that draws on this library's memory, since two pools free nothing for each other."""
        raise NotImplementedError


def complex_dtype(real: str) -> str:
    return "complex128" if real == "float64" else "complex64"


OTHER_DEVICE = "no kernels are for this device"  # a reason to decline, which is shown only if there is no other
