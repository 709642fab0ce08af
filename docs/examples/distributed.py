"""Sharded training, and then decentralised training, of a least-squares model.

torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 docs/examples/distributed.py
"""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import trackopt.torch
from trackopt.torch.distributed import Neighbours

dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
inputs, targets = torch.randn(size, 50, 8), torch.randn(size, 50, 4)  # each process trains on its own part
optimum = torch.linalg.lstsq(inputs.flatten(0, 1), targets.flatten(0, 1)).solution.T


def train(model, optimizer):
    for _ in range(200):
        optimizer.zero_grad()
        (model(inputs[rank]) - targets[rank]).square().mean().backward()
        optimizer.step()


# One model, whose weights and optimizer state are split across the processes.
model = fully_shard(torch.nn.Linear(8, 4, bias=False), mesh=init_device_mesh("cpu", (size,)))
train(model, trackopt.torch.AdaTrack(model.parameters(), lr=0.02))
sharded = (model.weight.full_tensor() - optimum).abs().max().item()

# A model in each process, which talks only to its neighbours on a ring.
model, mix = torch.nn.Linear(8, 4, bias=False), Neighbours(trackopt.mixing.ring(size))
train(model, trackopt.torch.DSGT(model.parameters(), lr=0.2, mix=mix))
agent = (model.weight - optimum).abs().max().item()

if rank == 0:
    print(f"FSDP2 with AdaTrack ends {sharded:.0e} from the optimum")
    print(f"DSGT ends {agent:.0e} from the optimum, and sent {mix.bytes_sent // 200} bytes a step")
dist.destroy_process_group()
