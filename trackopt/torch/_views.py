"""The real, local tensors behind complex and distributed ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeGuard, overload

import numpy as np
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


class Shard(NamedTuple):
    """How a DTensor is divided among processes. `shape` is that of the whole tensor."""

    mesh: DeviceMesh
    placements: tuple[Any, ...]
    shape: tuple[int, ...]

    @property
    def add_up(self) -> "_AllReduce":
        """A function that sums an array over the shards. A replicated axis is left alone, so that it counts once."""
        return _AllReduce(self.mesh, tuple(axis for axis, how in enumerate(self.placements) if not how.is_replicate()))

    def whole(self, part: Tensor) -> Tensor:
        from torch.distributed.tensor import DTensor

        strides = torch.empty(self.shape, device="meta").stride()
        dealt = DTensor.from_local(
            part.contiguous(), self.mesh, self.placements, shape=torch.Size(self.shape), stride=strides
        )
        return dealt.full_tensor().to(part.device)  # under CPU offload the mesh is on GPUs, and the shards are not

    def part(self, whole: Tensor) -> Tensor:
        from torch.distributed.tensor import distribute_tensor

        dealt = distribute_tensor(whole.contiguous(), self.mesh, self.placements, src_data_rank=None)
        return dealt.to_local().to(whole.device)


@dataclass(frozen=True)
class _AllReduce:
    """Sums an array over some axes of a mesh. It is equal for tensors that are sharded alike."""

    mesh: DeviceMesh
    axes: tuple[int, ...]

    def __call__(self, parts: np.ndarray) -> np.ndarray:
        whole = torch.from_numpy(parts).to(self.mesh.device_type)
        for axis in self.axes:
            torch.distributed.all_reduce(whole, group=self.mesh.get_group(axis))
        return whole.numpy(force=True)


class _HasShards(Protocol):
    @property
    def shards(self) -> Sequence[Shard | None]: ...


def reshard(module: torch.nn.Module | None, groups: Sequence[_HasShards]) -> None:
    """Make FSDP2 drop the weights that it has gathered. Call this before the weights change.

    After a forward pass without a backward pass, FSDP2 would otherwise go on with the old ones.
    """
    if any(any(group.shards) for group in groups):
        from torch.distributed.fsdp import FSDPModule

        candidates = torch_internals.modules_with_distributed_state() if module is None else module.modules()
        for candidate in candidates:
            if isinstance(candidate, FSDPModule):
                candidate.reshard()


def shard_of(param: Tensor) -> Shard | None:
    return Shard(param.device_mesh, param.placements, real_shape(param)) if is_distributed(param) else None
