"""The real, local tensors behind complex and distributed ones."""

from collections.abc import Callable
from typing import Any, TypeGuard, overload

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from trackopt.backends.arrays import torch_internals


class _DTensor(Tensor):
    """Describes a DTensor to the type checker, since importing the real class takes half a second."""

    device_mesh: DeviceMesh
    placements: tuple[Any, ...]
    to_local: Callable[[], Tensor]
    redistribute: Callable[..., Tensor]


def is_distributed(tensor: object) -> TypeGuard[_DTensor]:
    return hasattr(tensor, "device_mesh")


def is_held_elsewhere(param: Tensor) -> bool:
    """Whether FSDP1 has left all of a parameter to other processes. Its step count here would contradict theirs."""
    return torch_internals.is_flattened_by_fsdp1(param) and param.numel() == 0


def needs_view(tensor: Tensor) -> bool:
    return tensor.is_complex() or is_distributed(tensor)


@overload
def local(tensor: Tensor) -> Tensor: ...
@overload
def local(tensor: None) -> None: ...
def local(tensor: Tensor | None) -> Tensor | None:
    """This process's part of a tensor, with real and imaginary parts on a last axis. It shares memory."""
    if tensor is None:
        return None
    tensor = tensor.detach()
    if is_distributed(tensor):
        tensor = tensor.to_local()
    return torch.view_as_real(tensor) if tensor.is_complex() and tensor.layout == torch.strided else tensor


def local_gradient(gradient: Tensor, param: Any) -> Tensor:
    """The part of a gradient that goes with this process's part of the parameter. Both are DTensors, or neither is."""
    if is_distributed(gradient) and gradient.placements != param.placements:
        gradient = gradient.redistribute(placements=param.placements)
    return local(gradient.resolve_conj())


def real_shape(param: Tensor) -> tuple[int, ...]:
    return (*param.shape, 2) if param.is_complex() else tuple(param.shape)


def state_dtype(param: Tensor) -> torch.dtype:
    return torch.promote_types(param.dtype, torch.float32)


def is_half(param: Tensor) -> bool:
    return state_dtype(param) != param.dtype


def as_state(values: Tensor, param: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Local, real values as a state tensor: laid out, sharded and complex as `param` is."""
    state = torch.empty_like(param, dtype=dtype or state_dtype(param))
    local(state).copy_(values)
    return state


def placed_like(tensor: Tensor, param: Tensor) -> Tensor:
    """A saved tensor, on the device or the shards of `param`. It may be the tensor itself."""
    if is_distributed(tensor) and not is_distributed(param):
        raise ValueError("is a DTensor, but its parameter is not; load it with torch.distributed.checkpoint")
    if not is_distributed(param):
        return tensor.to(param.device)
    if is_distributed(tensor):
        return tensor.redistribute(param.device_mesh, param.placements)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, param.device_mesh, param.placements, src_data_rank=None)
