"""Matrix products in torch: in full precision, and the quickest way on each processor."""

import platform
from functools import cache

import array_api_compat.torch as xp
import torch
from torch import Tensor

from trackopt.backends.arrays import torch_devices, torch_internals

_LEAST_WIDTH = 96  # of a block. Narrower ones lose more speed than they save arithmetic, and so do all in bfloat16.
_MOST_BLOCKS = 4


def has_reduced_precision(a: Tensor) -> bool:
    """Whether the user lets torch multiply such matrices with less precision than float32, as with TF32."""
    if a.dtype != torch.float32:
        return False
    backend = torch.backends.cuda if a.is_cuda else torch.backends.mkldnn
    precision = getattr(getattr(backend, "matmul", None), "fp32_precision", None)
    is_reduced = (precision or torch.get_float32_matmul_precision()) not in ("none", "ieee", "highest")
    return is_reduced and torch_devices.has_float64(a.device)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """A product in full precision, even if the user allows TF32. That switch is global, so we leave it alone."""
    return (a.double() @ b.double()).float() if has_reduced_precision(a) else xp.matmul(a, b)


def is_slow_in_half(a: Tensor) -> bool:
    """Whether it is bfloat16 on a device without instructions for that, where float32 is up to 70 times as fast."""
    if a.dtype != torch.bfloat16:
        return False
    if a.is_cuda:
        return torch.version.hip is None and torch.cuda.get_device_capability(a.device) < (8, 0)
    return a.is_cpu and not (torch.backends.mkldnn.enabled and _cpu_has_bfloat16())


@cache
def _cpu_has_bfloat16() -> bool:
    """With plain AVX-512, oneDNN only emulates it."""
    from llvmlite.binding import get_host_cpu_features

    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return torch_internals.onednn_has_bfloat16() and (not is_x86 or get_host_cpu_features().get("avx512bf16", False))


def product(
    a: Tensor,
    b: Tensor,
    plus: Tensor | None = None,
    beta: float = 1.0,
    alpha: float = 1.0,
    *,
    is_symmetric: bool = False,
) -> Tensor:
    if plus is None:
        return torch.bmm(a, b)
    if isinstance(beta, Tensor) or isinstance(alpha, Tensor):
        return (beta * plus + alpha * torch.bmm(a, b)).to(a.dtype)
    return torch.baddbmm(plus, a, b, beta=beta, alpha=alpha)


def product_on_cpu(
    a: Tensor,
    b: Tensor,
    plus: Tensor | None = None,
    beta: float = 1.0,
    alpha: float = 1.0,
    *,
    is_symmetric: bool = False,
) -> Tensor:
    """A symmetric one comes from the blocks on and above its diagonal. On a GPU that is reported to lose."""
    side = a.shape[1]
    n_blocks = min(_MOST_BLOCKS, side // _LEAST_WIDTH) if is_symmetric and a.itemsize > 2 else 1
    if n_blocks < 2:
        return product(a, b, plus, beta, alpha)
    result, width = a.new_empty(len(a), side, side), -(-side // n_blocks)
    for start in range(0, side, width):
        end = start + width
        added = None if plus is None else plus[:, start:end, start:]
        result[:, start:end, start:] = strip = product(a[:, start:end], b[:, :, start:], added, beta, alpha)
        result[:, end:, start:end] = strip[:, :, width:].mT
    return result
