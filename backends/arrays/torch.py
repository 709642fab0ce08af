"""torch tensors."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import array_api_compat.torch as xp
import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from trackopt.backends.arrays.adapter import CAPTURE_REFUSAL, Adapter, Array
from trackopt.backends.arrays.layout import Layout

_PLAIN = (Tensor, torch.nn.Parameter)
# array-api-compat's versions of these call torch.result_type, at which torch.compile breaks its graph.
_COMPILABLE = {
    "where": torch.where,
    "maximum": lambda a, b: torch.clamp(a, min=b) if isinstance(a, Tensor) else torch.clamp(b, min=a),
    "minimum": lambda a, b: torch.clamp(a, max=b) if isinstance(a, Tensor) else torch.clamp(b, max=a),
}


@torch.library.custom_op("trackopt::rounded", mutates_args=())
def _opaque_rounding(array: Tensor, dtype: torch.dtype) -> Tensor:
    """Inductor would drop the pair of casts as excess precision, and the residual with them."""
    return array.to(dtype).float()


_opaque_rounding.register_fake(lambda array, dtype: torch.empty_like(array))
_opaque_rounding.register_autograd(lambda context, gradient: (gradient, None))


def _has_cupy() -> bool:
    return find_spec("cupy") is not None and hasattr(import_module("cupy").cuda.Stream, "from_external")


class _Stream(NamedTuple):
    """The CUDA stream protocol, which the streams of torch 2.8 do not speak."""

    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


class TorchAdapter(Adapter):
    def function(self, name: str) -> Any:
        return _COMPILABLE[name] if name in _COMPILABLE and self.is_compiling() else getattr(xp, name)

    def owns(self, array: object) -> bool:
        return isinstance(array, Tensor)

    def device(self, array: Array) -> Any:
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
        real = all(type(array) in _PLAIN and (array.is_cpu or array.is_cuda) for array in arrays)
        return real and self.why_traced(arrays, inplace=True) is None

    def layout(self, array: Array) -> Layout:
        strides = tuple(stride * array.itemsize for stride in array.stride())
        gpu = array.device.index if array.is_cuda else None
        return Layout(tuple(array.shape), strides, self.dtype_name(array), gpu)

    def addresses(self, arrays: Sequence[Array]) -> list[int]:
        return list(map(Tensor.data_ptr, arrays))

    def traits(self, array: Array) -> tuple[Any, ...]:
        return type(array), array.layout, array.dtype, array.shape, array.stride(), array.device, array.is_neg()

    def zeros_like(self, array: Array, dtype: str) -> Array:
        return torch.zeros_like(array, dtype=self.dtype(dtype), memory_format=torch.contiguous_format)

    def empty_like(self, array: Array, dtype: str) -> Array:
        return torch.empty_like(array, dtype=self.dtype(dtype), memory_format=torch.contiguous_format)

    def as_real(self, array: Array) -> Array:
        return torch.view_as_real(array.resolve_conj())

    def as_complex(self, parts: Array) -> Array:
        return torch.view_as_complex(parts.contiguous())

    def copy(self, array: Array) -> Array:
        return array.clone(memory_format=torch.contiguous_format)

    def cast(self, array: Array, dtype: str) -> Array:
        return array.to(self.dtype(dtype))

    def rounded(self, array: Array, dtype: str) -> Array:
        if torch.compiler.is_compiling():
            return _opaque_rounding(array, self.dtype(dtype))
        return super().rounded(array, dtype)

    def scalar(self, value: Any, dtype: str, like: Array) -> Array:
        if isinstance(value, Tensor):
            return value.to(like.device, self.dtype(dtype))
        return torch.full((), value, dtype=self.dtype(dtype), device=like.device)

    def host_scalar(self, value: Any, dtype: str) -> Array:
        return torch.as_tensor(value, dtype=self.dtype(dtype), device="cpu")

    def to_numpy(self, array: Array) -> np.ndarray:
        return array.numpy(force=True)

    def from_numpy(self, values: np.ndarray, dtype: str, like: Array) -> Array:
        return torch.from_numpy(np.array(values, order="C")).to(like.device, self.dtype(dtype))

    def write(self, target: Array, values: Array) -> None:
        with torch.no_grad():
            # Through a view, since torch.compile silently drops a write to a 0-d float64 input.
            (target if target.ndim else target[None]).copy_(values)

    def context(self, like: Array, inplace: bool = False) -> AbstractContextManager[object]:
        return torch.no_grad() if inplace else nullcontext()

    def why_no_kernel(self, arrays: Sequence[Array]) -> str | None:
        for array in arrays:
            if type(array) not in _PLAIN:
                return f"{type(array).__name__} is a tensor subclass"
            if array.is_neg():
                return "a tensor is a lazily negated view"
            if not (array.is_cpu or array.is_cuda):
                return f"{array.device.type} tensors have no kernel"
        if any(array.is_cuda for array in arrays) and not _has_cupy():
            return "CUDA kernels need CuPy 14 or later, which the cuda12 and cuda13 extras install"
        return None

    def why_traced(self, arrays: Sequence[Array], inplace: bool) -> str | None:
        if torch.compiler.is_compiling() or torch._C._is_tracing() or torch._C._len_torch_dispatch_stack():
            return "torch is tracing or compiling"
        if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
            return "a torch.func transform or forward-mode autograd is active"
        if not inplace and torch.is_grad_enabled() and any(getattr(a, "requires_grad", 0) for a in arrays):
            return "the tensors are under autograd"
        return None

    def is_virtual_zero(self, array: Array) -> bool:
        return array._is_zerotensor()

    def refuse_capture(self) -> None:
        if torch.cuda._initialized and not self.is_compiling() and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(CAPTURE_REFUSAL)

    def mark_written(self, arrays: Sequence[Array]) -> None:
        torch._C._increment_version(arrays)

    def thread_limit(self) -> int | None:
        return torch.get_num_threads()

    def stream(self, gpu: int) -> Any:
        import cupy

        return cupy.cuda.Stream.from_external(_Stream(torch.cuda.current_stream(gpu).cuda_stream))


TORCH = TorchAdapter(xp)
