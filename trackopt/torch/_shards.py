"""How a DTensor is divided among processes, and what they exchange."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from math import prod
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from trackopt._state.leaves import Team
from trackopt.backends.arrays import torch_internals
from trackopt.backends.arrays.layout import BYTES
from trackopt.backends.arrays.torch import TORCH
from trackopt.torch._views import is_distributed, real_shape

_ALIGNMENT = 16  # of each array in a message


class Shard(NamedTuple):
    """How a DTensor is divided among processes. `shape` is that of the whole tensor."""

    mesh: DeviceMesh
    placements: tuple[Any, ...]
    shape: tuple[int, ...]

    @property
    def add_up(self) -> "_AllReduce":
        """A function that sums an array over the shards. A replicated axis is left alone, so that it counts once."""
        return _AllReduce(self.mesh, tuple(axis for axis, how in enumerate(self.placements) if not how.is_replicate()))

    @property
    def team(self) -> Team | None:
        from torch.distributed.tensor import Shard as Cut

        divided = [(axis, how) for axis, how in enumerate(self.placements) if not how.is_replicate()]
        if len(divided) != 1 or type(divided[0][1]) is not Cut:
            return None
        ((mesh_axis, how),) = divided
        length, n_parts = self.shape[how.dim], self.mesh.size(mesh_axis)
        most = -(-length // n_parts)  # as torch.chunk cuts
        lengths = tuple(max(0, min(most, length - rank * most)) for rank in range(n_parts))
        return Team(_Processes(self.mesh, mesh_axis), how.dim, lengths)

    def stand_in(self, part: Tensor) -> Tensor:
        return torch.empty(self.shape, dtype=part.dtype, device="meta")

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
class _Processes:
    """Those along one axis of a mesh."""

    mesh: DeviceMesh
    axis: int

    @property
    def size(self) -> int:
        return self.mesh.size(self.axis)

    @property
    def rank(self) -> int:
        return self.mesh.get_local_rank(self.axis)

    def exchange(
        self,
        outgoing: Sequence[Sequence[Tensor]],
        incoming: Sequence[Sequence[tuple[tuple[int, ...], str]]],
        like: Tensor,
    ) -> list[list[Tensor]]:
        """One message to each process. It is made of bytes, since the arrays may differ in their dtypes."""
        sent = [[(tuple(array.shape), TORCH.dtype_name(array)) for array in arrays] for arrays in outgoing]
        (source, source_sizes, parts), (target, target_sizes, arrays) = map(self._message, (sent, incoming))
        for part, array in zip(chain(*parts), chain(*outgoing), strict=True):
            part.copy_(array)
        group = self.mesh.get_group(self.axis)
        torch.distributed.all_to_all_single(target, source, target_sizes, source_sizes, group=group)
        return [[array.to(like.device) for array in own] for own in arrays]

    def _message(
        self, forms: Sequence[Sequence[tuple[tuple[int, ...], str]]]
    ) -> tuple[Tensor, list[int], list[list[Tensor]]]:
        """A buffer, its bytes for each process, and a view of it for each array."""
        sizes = [[prod(shape) * BYTES[dtype] for shape, dtype in own] for own in forms]
        padded = [[size + -size % _ALIGNMENT for size in own] for own in sizes]
        buffer = torch.empty(sum(chain(*padded)), dtype=torch.uint8, device=self.mesh.device_type)
        pieces = iter(buffer.split(list(chain(*padded))) if any(padded) else ())
        views = [
            [
                next(pieces)[:size].view(TORCH.dtype(dtype)).view(shape)
                for size, (shape, dtype) in zip(*own, strict=True)
            ]
            for own in zip(sizes, forms, strict=True)
        ]
        return buffer, list(map(sum, padded)), views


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
