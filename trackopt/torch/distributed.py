"""What needs `torch.distributed`: neighbours for decentralised rules."""

import hashlib
from collections.abc import Sequence

import torch
import torch.distributed as dist
from numpy.typing import ArrayLike
from torch import Tensor

from trackopt.mixing import checked_weights

__all__ = ["Neighbours"]


class Neighbours:
    """A `mix` for one agent per process. All tensors of a dtype travel in one message to each neighbour.

    Args:
        weights: A doubly stochastic matrix with a row for each rank, the same on all of them.
        group: The process group, by default the whole world. Its time-out bounds the wait for a neighbour.

    Attributes:
        messages_sent: The number of messages with tensors so far.
        bytes_sent: Their total size.
    """

    def __init__(self, weights: ArrayLike, group: dist.ProcessGroup | None = None) -> None:
        self.weights, self.group = checked_weights(weights), group
        self.rank, size = dist.get_rank(group), dist.get_world_size(group)
        if len(self.weights) != size:
            raise ValueError(f"weights are for {len(self.weights)} agents, but the process group has {size}")
        self.messages_sent = self.bytes_sent = 0
        self._sources = [j for j in range(size) if j != self.rank and self.weights[self.rank, j]]
        self._targets = [j for j in range(size) if j != self.rank and self.weights[j, self.rank]]
        self._agreed: set[str] = set()

    def __call__(self, tensor: Tensor) -> Tensor:
        return self.many([tensor])[0]

    def many(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The neighbour average of each tensor."""
        if not all(isinstance(tensor, Tensor) for tensor in tensors):
            raise TypeError("Neighbours exchanges torch tensors; trackopt.convert makes them")
        self._agree_on(tensors)
        means: dict[int, Tensor] = {}
        for kind in dict.fromkeys((tensor.dtype, tensor.device) for tensor in tensors):
            places = [i for i, tensor in enumerate(tensors) if (tensor.dtype, tensor.device) == kind]
            ours = torch.cat([tensors[i].detach().reshape(-1) for i in places])
            parts = {self.rank: ours, **self._exchange(ours)}
            self.messages_sent += len(self._targets)
            self.bytes_sent += len(self._targets) * ours.nbytes
            mean = torch.zeros_like(ours)
            for rank in sorted(parts):
                mean.add_(parts[rank], alpha=self.weights[self.rank, rank])
            for i, part in zip(places, mean.split([tensors[i].numel() for i in places]), strict=True):
                means[i] = part.view(tensors[i].shape)
        return [means[i] for i in range(len(tensors))]

    def _agree_on(self, tensors: Sequence[Tensor]) -> None:
        """Compare shapes and weights once, since a message of another size is read wrongly without an error."""
        layout = repr([(tuple(tensor.shape), tensor.dtype) for tensor in tensors])
        if layout not in self._agreed:
            digest = hashlib.sha256(layout.encode() + self.weights.tobytes()).digest()
            ours = torch.tensor(list(digest), dtype=torch.uint8, device=tensors[0].device)
            for rank, theirs in self._exchange(ours).items():
                if not torch.equal(ours, theirs):
                    raise ValueError(f"agents {self.rank} and {rank} differ in their weights, shapes or dtypes")
            self._agreed.add(layout)

    def _exchange(self, ours: Tensor) -> dict[int, Tensor]:
        received = {rank: torch.empty_like(ours) for rank in self._sources}
        operations = [dist.P2POp(dist.isend, ours, group=self.group, group_peer=rank) for rank in self._targets]
        operations += [dist.P2POp(dist.irecv, t, group=self.group, group_peer=rank) for rank, t in received.items()]
        if operations:
            for request in dist.batch_isend_irecv(operations):
                request.wait()
        return received
