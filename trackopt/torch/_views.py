"""The real, local tensors behind complex and distributed ones."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


def is_distributed(tensor: object) -> bool:
    return hasattr(tensor, "device_mesh")  # importing DTensor itself takes half a second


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


def as_state(values: Tensor, param: Tensor) -> Tensor:
    """Local, real values as a state tensor: laid out, sharded and complex as `param` is."""
    if values.shape != local(param).shape:
        return values
    state = torch.empty_like(param, dtype=state_dtype(param))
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


def sum_across_shards(params: Sequence[Sequence[Any]], totals: list[dict[str, Any]]) -> None:
    """Turn each shard's sums into its whole tensor's. A replicated axis is left alone, so it counts once."""
    by_layout: dict[tuple[Any, tuple[int, ...]], list[tuple[int, int]]] = defaultdict(list)
    for job, members in enumerate(params):
        for row, param in enumerate(members):
            if is_distributed(param):
                axes = tuple(axis for axis, placement in enumerate(param.placements) if not placement.is_replicate())
                by_layout[param.device_mesh, axes].append((job, row))
    for (mesh, axes), cells in by_layout.items():
        parts = np.array([[sums[row] for sums in totals[job].values()] for job, row in cells])
        whole = torch.from_numpy(parts).to(mesh.device_type)
        for axis in axes:
            torch.distributed.all_reduce(whole, group=mesh.get_group(axis))
        for (job, row), values in zip(cells, whole.tolist(), strict=True):
            for sums, value in zip(totals[job].values(), values, strict=True):
                sums[row] = value
