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
_Form = tuple[tuple[int, ...], str]  # an array's shape and dtype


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
        distributed = DTensor.from_local(
            part.contiguous(), self.mesh, self.placements, shape=torch.Size(self.shape), stride=strides
        )
        # Under CPU offload the mesh is on GPUs, and the shards are not.
        return distributed.full_tensor().to(part.device)

    def part(self, whole: Tensor) -> Tensor:
        from torch.distributed.tensor import distribute_tensor

        distributed = distribute_tensor(whole.contiguous(), self.mesh, self.placements, src_data_rank=None)
        return distributed.to_local().to(whole.device)


class _Message(NamedTuple):
    """A buffer of bytes. For each process, it has its number of bytes and a view for each of its arrays."""

    buffer: Tensor
    sizes: list[int]
    views: list[list[Tensor]]


@dataclass(frozen=True)
class _Processes:
    """The processes along one axis of a mesh."""

    mesh: DeviceMesh
    axis: int

    @property
    def size(self) -> int:
        return self.mesh.size(self.axis)

    @property
    def rank(self) -> int:
        return self.mesh.get_local_rank(self.axis)

    def exchange(
        self, outgoing: Sequence[Sequence[Tensor]], incoming: Sequence[Sequence[_Form]], like: Tensor
    ) -> list[list[Tensor]]:
        """One message to each process. It is made of bytes, since the arrays may differ in their dtypes."""
        sent = [[(tuple(array.shape), TORCH.dtype_name(array)) for array in arrays] for arrays in outgoing]
        source, target = self._message(sent), self._message(incoming)
        for view, array in zip(chain(*source.views), chain(*outgoing), strict=True):
            view.copy_(array)
        group = self.mesh.get_group(self.axis)
        torch.distributed.all_to_all_single(target.buffer, source.buffer, target.sizes, source.sizes, group=group)
        return [[view.to(like.device) for view in views] for views in target.views]

    def _message(self, forms_by_process: Sequence[Sequence[_Form]]) -> _Message:
        padded = [[_padded(_n_bytes(form)) for form in forms] for forms in forms_by_process]
        buffer = torch.empty(sum(chain(*padded)), dtype=torch.uint8, device=self.mesh.device_type)
        pieces = iter(buffer.split(list(chain(*padded))) if any(padded) else ())
        views = [[_viewed_as(next(pieces), form) for form in forms] for forms in forms_by_process]
        return _Message(buffer, list(map(sum, padded)), views)


def _n_bytes(form: _Form) -> int:
    shape, dtype = form
    return prod(shape) * BYTES[dtype]


def _padded(n_bytes: int) -> int:
    return n_bytes + -n_bytes % _ALIGNMENT


def _viewed_as(piece: Tensor, form: _Form) -> Tensor:
    shape, dtype = form
    return piece[: _n_bytes(form)].view(TORCH.dtype(dtype)).view(shape)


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
