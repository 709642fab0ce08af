"""torch tensors."""

import ctypes
import mmap
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from functools import cache, partial
from typing import Any, NamedTuple

import array_api_compat.torch as xp
import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.cuda import is_initialized as is_cuda_initialized

from trackopt.backends.arrays import recycling, torch_devices, torch_internals, torch_products
from trackopt.backends.arrays.adapter import (
    CAPTURE_REFUSAL,
    NOT_CAPTURABLE,
    OTHER_DEVICE,
    Adapter,
    Allocator,
    Array,
    Product,
    Stream,
)
from trackopt.backends.arrays.layout import BYTES, Layout
from trackopt.backends.arrays.torch_internals import (
    count_dispatch_modes,
    increment_version,
    is_jit_tracing,
    is_transform_active,
)

_IMPORTING_PROCESS = os.getpid()
_LEAST_FOR_HUGE_PAGES = 2**20  # values
# array-api-compat's versions of these call torch.result_type, at which torch.compile breaks its graph.
_COMPILABLE = {
    "where": torch.where,
    "maximum": lambda a, b: torch.clamp(a, min=b) if isinstance(a, Tensor) else torch.clamp(b, min=a),
    "minimum": lambda a, b: torch.clamp(a, max=b) if isinstance(a, Tensor) else torch.clamp(b, max=a),
}


def _ask_for_huge_pages(array: Tensor) -> None:
    """NumPy does this too. Faulting in small pages takes several times as long as a step."""
    start = -(-array.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    length = array.data_ptr() + array.nbytes - start
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)


def _tensor_on(shape: torch.Size, dtype: torch.dtype, memory: np.ndarray) -> Tensor:
    """It is resized and not reshaped, so that it is no view, which autograd would treat otherwise."""
    return torch.frombuffer(memory, dtype=dtype).resize_(shape)


@cache
def _openmp_pool() -> int | None:
    with suppress(AttributeError, OSError):  # as on Windows, whose OpenMP has another interface
        if torch.backends.openmp.is_available():
            return ctypes.cast(ctypes.CDLL(torch_internals.LIBRARY_PATH).GOMP_parallel, ctypes.c_void_p).value
    return None


def why_not_plain(tensors: Sequence[Tensor]) -> str | None:
    """Why the values of one of them are not simply those in its memory."""
    for tensor in tensors:
        if not torch_devices.has_memory(tensor):
            kind = type(tensor).__name__
            is_subclass = kind not in ("Tensor", "Parameter")
            return f"{kind} is a tensor subclass" if is_subclass else f"{tensor.device.type} tensors have no kernel"
        if tensor.is_neg():
            return "a tensor is a lazily negated view"
    return None


class _Stream(NamedTuple):
    """The CUDA stream protocol, which the streams of torch 2.8 do not speak."""

    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


class TorchAdapter(Adapter):
    def function(self, name: str) -> Any:
        if self.is_compiling():
            return _COMPILABLE[name] if name in _COMPILABLE else getattr(xp, name)
        return torch_products.matmul if name == "matmul" else getattr(xp, name)

    def owns(self, array: object) -> bool:
        return isinstance(array, Tensor)

    def is_sparse(self, array: object) -> bool:
        return isinstance(array, Tensor) and array.layout != torch.strided and not array.is_nested

    def dtype(self, name: str) -> torch.dtype:
        return getattr(xp, name)

    def device(self, array: Array) -> torch.device:
        return array.device

    def why_unsupported(self, array: Array) -> str | None:
        if array.layout != torch.strided or array.is_nested:
            return f"is a sparse or nested tensor ({array.layout}); only dense ones are supported"
        if type(array).__name__ == "MaskedTensor":
            return "is a masked tensor"
        return super().why_unsupported(array)

    def why_read_only(self, array: Array) -> str | None:
        return "is a lazily conjugated view" if array.is_complex() and array.is_conj() else None

    def is_traced(self, value: object) -> bool:
        if not isinstance(value, Tensor):
            return False
        if torch.compiler.is_compiling() or value.is_meta:
            return True
        return value.is_floating_point() and self.why_traced([value], inplace=False) is not None

    def is_compiling(self) -> bool:
        return torch.compiler.is_compiling()

    def has_addresses(self, arrays: Sequence[Array]) -> bool:
        is_real = self.why_traced(arrays, inplace=True) is None
        return is_real and all(map(torch_devices.has_memory, arrays))

    def layout(self, array: Array) -> Layout:
        strides = tuple(stride * array.itemsize for stride in array.stride())
        gpu = array.device.index if array.is_cuda else None
        return Layout(tuple(array.shape), strides, self.dtype_name(array), gpu)

    def addresses(self, arrays: Sequence[Array]) -> list[int]:
        return list(map(torch_devices.address_of, arrays))

    def traits(self, array: Array) -> tuple[object, ...]:
        return type(array), array.layout, array.dtype, array.shape, array.stride(), array.device, array.is_neg()

    def zeros_like(self, array: Array, dtype: str) -> Array:
        return torch.zeros_like(array, dtype=self.dtype(dtype), memory_format=torch.contiguous_format)

    def empty_like(self, array: Array, dtype: str) -> Array:
        empty = torch.empty_like(array, dtype=self.dtype(dtype), memory_format=torch.contiguous_format)
        return self._with_huge_pages(empty) if empty.numel() >= _LEAST_FOR_HUGE_PAGES else empty

    def maker(self, like: Array, dtype: str) -> Callable[[], Array]:
        make = partial(torch.empty, like.shape, dtype=self.dtype(dtype), device=like.device)
        return (lambda: self._with_huge_pages(make())) if like.numel() >= _LEAST_FOR_HUGE_PAGES else make

    def recycling_maker(self, like: Array, dtype: str) -> Callable[[], Array]:
        n_bytes = like.numel() * BYTES[dtype]
        if n_bytes < recycling.LEAST_BYTES or not like.is_cpu:  # torch keeps a GPU's memory at hand itself
            return self.maker(like, dtype)
        return recycling.Recycler(n_bytes, partial(_tensor_on, like.shape, self.dtype(dtype)))

    def sum_of_squares(self, array: Array) -> float:
        flat = array.detach().reshape(-1)
        flat = flat.float() if flat.itemsize < 4 else flat
        return sum(float(torch.dot(piece, piece)) for piece in flat.split(2**20 if flat.is_cpu else 2**30))

    def _with_huge_pages(self, empty: Tensor) -> Tensor:
        if empty.is_cpu and hasattr(mmap, "MADV_HUGEPAGE") and self.has_addresses([empty]):
            _ask_for_huge_pages(empty)
        return empty

    def as_real(self, array: Array) -> Array:
        return torch.view_as_real(array.resolve_conj())

    def as_complex(self, parts: Array) -> Array:
        return torch.view_as_complex(parts.contiguous())

    def copy(self, array: Array) -> Array:
        return array.clone(memory_format=torch.contiguous_format)

    def result(self, array: Array, like: Array) -> Array:
        is_usable_as_it_is = (
            self.has_addresses([array])
            and not torch_internals.is_view(array)
            and array.is_contiguous()
            and torch_internals.is_sole_user_of_storage(array)
        )
        return array if is_usable_as_it_is else self.copy(array)

    def cast(self, array: Array, dtype: str) -> Array:
        wanted = self.dtype(dtype)
        return array if array.dtype == wanted else array.to(wanted)

    def stack(self, arrays: Sequence[Array], dtype: str) -> Array:
        return self.cast(torch.stack(list(arrays)), dtype)

    def unstack(self, array: Array) -> Sequence[Array]:
        return array.unbind()

    def norms(self, matrices: Array) -> Array:
        if self.is_traced(matrices):
            return super().norms(matrices)
        of_rows = torch.linalg.vector_norm(matrices, dim=2, keepdim=True)  # this needs no array of squares
        return torch.linalg.vector_norm(
            of_rows.to(torch.promote_types(of_rows.dtype, torch.float32)), dim=1, keepdim=True
        )

    def divided(self, array: Array, divisors: Array) -> Array:
        return array / divisors.to(array.dtype)

    def multiplier(self, like: Array) -> Product:
        if self.is_compiling():
            return torch_products.product
        if torch_products.has_reduced_precision(like) or torch_products.is_slow_in_half(like):
            return self.product
        may_write = like.is_cpu and not self.why_traced([like], inplace=False)
        return torch_products.product_on_cpu if may_write else torch_products.product

    def reinterpret(self, array: Array, dtype: str) -> Array:
        return array.detach().view(self.dtype(dtype))

    def detached(self, array: Array) -> Array:
        return array.detach()

    def underivable(self, array: Array, message: str) -> Array:
        if array.requires_grad or (not self.is_compiling() and forward_ad.unpack_dual(array).tangent is not None):
            raise TypeError(message)
        return array

    def widest(self, like: Array | None = None) -> str:
        return "float64" if like is None or torch_devices.has_float64(like.device) else "float32"

    def index_dtype(self) -> str:
        return "int64"

    def scalar(self, value: Array | float, dtype: str, like: Array) -> Array:
        if isinstance(value, Tensor):
            return value.to(like.device, self.dtype(dtype))
        return torch.full((), value, dtype=self.dtype(dtype), device=like.device)

    def host_scalar(self, value: Array | float, dtype: str) -> Array:
        return torch.as_tensor(value, dtype=self.dtype(dtype), device="cpu")

    def to_numpy(self, array: Array) -> np.ndarray:
        return array.numpy(force=True)

    def from_numpy(self, values: np.ndarray, dtype: str, like: Array) -> Array:
        return torch.from_numpy(np.array(values, order="C")).to(like.device, self.dtype(dtype))

    def write(self, target: Array, values: Array) -> None:
        with torch.no_grad():
            # Through a view, since torch.compile silently drops a write to a 0-d float64 input.
            (target if target.ndim else target[None]).copy_(values)

    def sparse_parts(self, array: Array) -> tuple[Array, Array, tuple[int, ...]]:
        array = array.to_sparse_coo()
        leading = tuple(array.shape[: array.sparse_dim()])
        indices, values = torch_internals.indices_and_values(array)
        by_axis = self.to_numpy(indices)
        flat = by_axis[0] if len(leading) == 1 else np.ravel_multi_index(tuple(by_axis), leading)
        return flat, values, leading

    def take_rows(self, array: Array, index: tuple[Array, ...]) -> Array:
        return array.index_select(0, *index) if len(index) == 1 else array[index]

    def sum_rows(self, values: Array, places: np.ndarray, size: int) -> Array:
        """In a fixed order. A GPU adds rows that have one index in any order, so there each index comes once."""
        sums, on_device = values.new_zeros((size, *values.shape[1:])), partial(torch.tensor, device=values.device)
        if values.is_cpu:
            return sums.index_add_(0, on_device(places), values)
        order = np.argsort(places, kind="stable")
        ranks = np.arange(len(places)) - np.searchsorted(places[order], places[order])  # among the rows of one place
        rows, apart = values.index_select(0, on_device(order)), 1
        while len(added := np.flatnonzero(ranks % (2 * apart) == apart)):
            rows = rows.index_add(0, on_device(added - apart), rows.index_select(0, on_device(added)))
            apart *= 2
        firsts = np.flatnonzero(ranks == 0)
        return sums.index_copy(0, on_device(places[order][firsts]), rows.index_select(0, on_device(firsts)))

    def put_rows(self, target: Array, index: tuple[Array, ...], values: Array) -> None:
        if len(index) == 1:
            target.detach().index_copy_(0, *index, values)
        else:
            target.detach().index_put_(index, values)

    def with_rows(self, array: Array, index: tuple[Array, ...], values: Array) -> Array:
        return array.index_put(index, values).contiguous()

    def context(self, like: Array, inplace: bool = False) -> AbstractContextManager[object]:
        context = torch.no_grad() if inplace else nullcontext()
        if self.is_compiling() or not torch_internals.is_any_autocast_enabled():
            return context
        stack = ExitStack()
        stack.enter_context(context)
        stack.enter_context(torch_internals.disable_autocast())
        return stack

    def why_no_kernel(self, arrays: Sequence[Array]) -> str | None:
        return why_not_plain(arrays) or (None if all(a.is_cpu or a.is_cuda for a in arrays) else OTHER_DEVICE)

    def why_traced(self, arrays: Sequence[Array], inplace: bool) -> str | None:
        if torch.compiler.is_compiling() or is_jit_tracing() or count_dispatch_modes():
            return "torch is tracing or compiling"
        if is_transform_active():
            return "a torch.func transform or forward-mode autograd is active"
        if not inplace and torch.is_grad_enabled() and any(getattr(a, "requires_grad", 0) for a in arrays):
            return "the tensors are under autograd"
        return None

    def is_virtual_zero(self, array: Array) -> bool:
        return torch_internals.is_zero_tensor(array)

    def refuse_capture(self, reason: str = NOT_CAPTURABLE) -> None:
        if is_cuda_initialized() and not self.is_compiling() and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(CAPTURE_REFUSAL + reason)

    def mark_written(self, arrays: Sequence[Array]) -> None:
        increment_version(arrays)

    def thread_limit(self) -> int | None:
        return torch.get_num_threads()

    def thread_pool(self) -> int | None:
        # A forked child has the pool's records but not its threads, and would wait for those for ever.
        return _openmp_pool() if os.getpid() == _IMPORTING_PROCESS else None

    def stream(self, gpu: int) -> Stream:
        import cupy

        return cupy.cuda.Stream.from_external(_Stream(torch.cuda.current_stream(gpu).cuda_stream))

    def allocator(self, gpu: int) -> Allocator:
        import cupy

        def allocate(size: int) -> object:
            block = torch.empty(size, dtype=torch.uint8, device=f"cuda:{gpu}")
            return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(block.data_ptr(), size, block, gpu), 0)

        return allocate


TORCH = TorchAdapter(xp)
