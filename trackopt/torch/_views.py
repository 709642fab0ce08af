"""The real, local tensors behind complex and distributed ones."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


def is_distributed(tensor: object) -> bool:
    return hasattr(tensor, "device_mesh")  # importing DTensor itself takes half a second


def is_of_fsdp1(param: Tensor) -> bool:
    """Whether FSDP1 has flattened it. This process then has a part of its values, or none."""
    return hasattr(param, "_fsdp_flattened") or hasattr(param, "_is_flat_param")


def needs_view(tensor: Tensor) -> bool:
    return tensor.is_complex() or is_distributed(tensor)


def local(tensor: Any) -> Any:
    """This process's part of a tensor, with real and imaginary parts on a last axis. It shares memory."""
    if tensor is None:
        return None
    tensor = tensor.detach()
    if is_distributed(tensor):
        tensor = tensor.to_local()
    return torch.view_as_real(tensor) if tensor.is_complex() and tensor.layout == torch.strided else tensor


def local_gradient(gradient: Any, param: Any) -> Tensor:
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


def placed_like(tensor: Tensor, param: Any) -> Tensor:
    """A saved tensor, on the device or the shards of `param`. It may be the tensor itself."""
    if is_distributed(tensor) and not is_distributed(param):
        raise ValueError("is a DTensor, but its parameter is not; load it with torch.distributed.checkpoint")
    if not is_distributed(param):
        return tensor.to(param.device)
    if is_distributed(tensor):
        return tensor.redistribute(param.device_mesh, param.placements)  # type: ignore[attr-defined]
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, param.device_mesh, param.placements, src_data_rank=None)


class Shard(NamedTuple):
    """How a DTensor is dealt out."""

    mesh: Any
    placements: tuple[Any, ...]
    shape: tuple[int, ...]

    @property
    def add_up(self) -> "_AllReduce":
        """A replicated axis is left alone, so that it counts once."""
        return _AllReduce(self.mesh, tuple(axis for axis, how in enumerate(self.placements) if not how.is_replicate()))

    def whole(self, part: Tensor) -> Tensor:
        from torch.distributed.tensor import DTensor

        strides = torch.empty(self.shape, device="meta").stride()
        dealt = DTensor.from_local(
            part.contiguous(), self.mesh, self.placements, shape=torch.Size(self.shape), stride=strides
        )
        return dealt.full_tensor()

    def part(self, whole: Tensor) -> Tensor:
        from torch.distributed.tensor import distribute_tensor

        return distribute_tensor(whole.contiguous(), self.mesh, self.placements, src_data_rank=None).to_local()


class _AllReduce(NamedTuple):
    mesh: Any
    axes: tuple[int, ...]

    def __call__(self, parts: np.ndarray) -> np.ndarray:
        whole = torch.from_numpy(parts).to(self.mesh.device_type)
        for axis in self.axes:
            torch.distributed.all_reduce(whole, group=self.mesh.get_group(axis))
        return whole.numpy(force=True)


def reshard(module: torch.nn.Module | None, groups: Sequence[Any]) -> None:
    """Before the weights change. After a pass without a backward, FSDP2 would go on with the ones that it gathered."""
    if any(any(group.shards) for group in groups):
        from torch.distributed._composable_state import _module_state_mapping
        from torch.distributed.fsdp import FSDPModule

        for candidate in list(_module_state_mapping) if module is None else module.modules():
            if isinstance(candidate, FSDPModule):
                candidate.reshard()


def shard_of(param: Any) -> Any:
    return Shard(param.device_mesh, param.placements, real_shape(param)) if is_distributed(param) else None
