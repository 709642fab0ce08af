"""What each process of `test_distributed.py` does. Run as `python -m ... TASK RANK SIZE FOLDER`."""

import os
import sys
import time
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from itertools import product
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.utils.flop_counter import FlopCounterMode

import trackopt as to
import trackopt.torch as front
from tests.support import user_rules
from tests.torch_front.common import RULES as EVERY_RULE
from tests.torch_front.common import everything, step
from trackopt.torch.distributed import Neighbours

RULES = {
    "AdaTrack": to.AdaTrack(0.01, weight_decay=0.1),
    "RAT": to.RAT(0.01),
    "MARS": to.MARS(0.01),
    "AutoBayes": to.AutoBayes(0.05, precondition=True),
    "SARAH": to.SARAH(0.05),
    "SPIDER": to.SPIDER(0.05, 0.1),
    "Guarded": to.Guarded(to.AdamW(0.01), 0.5),
    "Centred": user_rules.Centred(),
    "Adafactor": to.Adafactor(),
    "Muon": to.Routed({1: to.AdamW(0.01), 2: to.Muon(0.01)}, lambda _, x: x.ndim),
    "SOAP": to.SOAP(0.01, precondition_frequency=2),
    "Orthogonal": user_rules.Orthogonal(),
    "Bayes": to.Bayes(0.01, smoothness=3, covariance=np.eye(31) + 0.5),
    "Routed": to.Averaged(to.Guarded(to.Routed({1: to.AutoBayes(0.05), 2: to.MARS(0.01)}, lambda _, x: x.ndim), 0.5)),
}
IN_ZERO = ("AdaTrack", "RAT", "MARS", "Centred", "Adafactor", "SOAP", "Orthogonal")
GUARDED = {name: to.Guarded(rule, 0.5) for name, rule in EVERY_RULE.items() if not isinstance(rule, to.DSGT)}
AGENT_RULES = {"DSGT": to.DSGT, "GTAdam": to.GTAdam}
STEPS, SAVED_AT, TIMEOUT = 7, 3, 10


def new_model():
    """Its first axes of 5 and 1 give uneven and empty shards."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1)).double()


def loss_of(model, t, rank=0, size=1):
    batch = 3 * torch.randn(12, 5, generator=torch.Generator().manual_seed(t), dtype=torch.float64).chunk(size)[rank]
    return (model(batch[:, :4]) - batch[:, 4:]).square().mean()


def train(model, optimizer, times, rank=0, size=1):
    """The weights to evaluate, after these steps."""
    for t in times:
        step(optimizer, lambda t=t: loss_of(model, t, rank, size))
    getattr(optimizer, "eval", list)()
    weights = torch.cat(
        [(p.full_tensor() if isinstance(p, DTensor) else p).detach().flatten() for p in model.parameters()]
    )
    getattr(optimizer, "train", list)()
    return weights


def with_a_bad_step(model, optimizer, rank, size):
    """After two steps, the gradient of one process's shard is not finite."""
    train(model, optimizer, range(2), rank, size)

    def closure():
        optimizer.zero_grad()
        loss_of(model, 9, rank, size).backward()
        if rank == size - 1:
            model[0].bias.grad.to_local().fill_(torch.inf)

    optimizer.step(closure)
    return train(model, optimizer, range(2, 4), rank, size)


def sharded_model(size):
    model, mesh = new_model(), init_device_mesh("cpu", (size,))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def sharded_by_accelerate(rank, size):
    """Its FSDP2 needs a GPU, so these are the same moves with its own helper."""
    from accelerate.utils.fsdp_utils import fsdp2_switch_optimizer_parameters

    for times in (range(SAVED_AT), range(SAVED_AT, STEPS)):
        model = new_model()
        optimizer = front.Optimizer(model.parameters(), RULES["AdaTrack"])
        optimizer.load_state_dict(optimizer.state_dict())
        for place in range(4):
            optimizer.param_groups[0]["params"][place] = stand_in = torch.empty(1)
            stand_in.data_ptr = place
        fully_shard(model, mesh=init_device_mesh("cpu", (size,)))
        fsdp2_switch_optimizer_parameters(optimizer, dict(enumerate(model.parameters())))
        if times[0]:
            set_state_dict(model, optimizer, model_state_dict=saved[0], optim_state_dict=saved[1])  # noqa: F821
        weights = train(model, optimizer, times, rank, size)
        saved = get_state_dict(model, optimizer)  # noqa: F841
        assert set(optimizer.state) == set(model.parameters())
    return weights


def validated(model, rank=0, size=1):
    """A pass without a backward leaves the root of FSDP2 unsharded."""
    optimizer, losses = front.Averaged(model.parameters(), to.ROOTSGD(0.05)), []
    for t in range(4):
        step(optimizer, lambda t=t: loss_of(model, t, rank, size))
        for switch in (optimizer.train, optimizer.eval, optimizer.train):
            switch()
            with torch.no_grad():
                losses.append(loss_of(model, 9))
    return torch.stack(losses)


def mixed_parameters(distribute):
    """AutoBayes on a sharded, a replicated and a plain parameter."""
    start = torch.arange(10, dtype=torch.float64).reshape(2, 5)
    params = [nn.Parameter(x) for x in (distribute(start, Shard(1)), distribute(start + 1, Replicate()), start + 2)]
    optimizer = front.AutoBayes(params, 0.1)
    for t in range(4):
        for param in params:
            param.grad = (param.detach() * t).cos()
        optimizer.step()
    return torch.stack([p.full_tensor() if isinstance(p, DTensor) else p for p in params]).detach()


EXPERTS = {"axes": lambda name, x: to.Axes(2, 1) if x.ndim == 3 else None}
SHARED_OUT = {
    "Muon": to.Muon(0.1, **EXPERTS),
    "Muon, bfloat16": to.Compact(to.Muon(0.1, ns_dtype="bfloat16", **EXPERTS)),
    "SOAP": to.SOAP(0.1, precondition_frequency=2, **EXPERTS),
    "NorMuon": user_rules.NorMuon(),
}


def shared_out(name, distribute=lambda x, how: x):
    """The weights after some steps, and the arithmetic of the last one's products.

    The shards are uneven, one is empty, and one tensor is cut along its columns.
    """
    shapes = [*[(13, 8)] * 4, *[(9, 9)] * 2, (1, 6), (7, 5), *[(6, 5, 4), (6, 4, 5), (1, 3, 2)] * (name != "NorMuon")]
    placements = [Shard(int(shape == (7, 5))) for shape in shapes]

    def drawn(seed):
        generator = torch.Generator().manual_seed(seed)
        whole = [torch.randn(shape, generator=generator, dtype=torch.float64) for shape in shapes]
        return list(map(distribute, whole, placements))

    params = list(map(nn.Parameter, drawn(0)))
    optimizer = front.Optimizer(params, SHARED_OUT[name])
    with mock.patch.object(DTensor, "full_tensor", None):  # nothing is gathered
        for t in range(4):
            for param, gradient in zip(params, drawn(1 + t), strict=True):
                param.grad = gradient
            with FlopCounterMode(display=False) if t == 3 else nullcontext() as counter:
                optimizer.step()
    whole = [(p.full_tensor() if isinstance(p, DTensor) else p).detach().flatten() for p in params]
    return torch.cat(whole), counter.get_total_flops()


def compact(size, wrap=None):
    """A bfloat16 weight of 67 rows, whose shards are uneven and end in short blocks."""
    torch.manual_seed(0)
    model = nn.Linear(19, 67, dtype=torch.bfloat16)
    if wrap:
        model = wrap(model)
    elif size > 1:  # on gloo, torch 2.8 adds bfloat16 gradients where it should average them
        fully_shard(
            model, mesh=init_device_mesh("cpu", (size,)), mp_policy=MixedPrecisionPolicy(reduce_dtype=torch.float64)
        )
    return model, front.AdamW(model.parameters(), compact=True)


def train_compact(model, optimizer, times, rank=0):
    """The whole weights and state, as a checkpoint has them."""
    for t in times:
        batch = torch.randn(4, 19, generator=torch.Generator().manual_seed(10 * t + rank)).bfloat16()
        step(optimizer, lambda batch=batch: model(batch).square().mean())
    weights, state = get_state_dict(model, optimizer)
    arrays = {**weights, **state["state"]["weight"]}
    return {key: (a.full_tensor() if isinstance(a, DTensor) else a).clone() for key, a in arrays.items()}


def resumed_compact(size, folder):
    model, optimizer = compact(size)
    saved = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(saved, checkpoint_id=folder / "compact")
    set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
    assert optimizer.state[model.weight]["exp_avg"].dtype == torch.int8
    return train_compact(model, optimizer, []), train_compact(model, optimizer, range(SAVED_AT, STEPS))


def compact_engines(rank, size, folder):
    model, optimizer = compact(size, nn.parallel.DistributedDataParallel)
    results = {"compact DDP": train_compact(model, optimizer, range(STEPS), rank)}
    try:
        optimizer.step_in_backward().__enter__()
    except RuntimeError as error:
        results["in backward"] = str(error)
    model, optimizer = compact(size)
    at_save = train_compact(model, optimizer, range(SAVED_AT))
    saved = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.save(saved, checkpoint_id=folder / "compact")
    results["compact FSDP2"] = at_save, train_compact(model, optimizer, range(SAVED_AT, STEPS))
    return results | {"compact resumed": resumed_compact(size, folder)}


def under_fsdp1(model, size, keeps_params):
    mesh = init_device_mesh("cpu", (size,))
    return FullyShardedDataParallel(
        model, device_id=torch.device("cpu"), device_mesh=mesh, use_orig_params=keeps_params
    )


def whole_weights(model):
    with FullyShardedDataParallel.summon_full_params(model):
        return torch.cat([p.detach().flatten() for p in model.parameters()])


def fsdp1_resumed(rank, size, folder, dtype, make_optimizer, through):
    """The ends of a run, and of its copy through a checkpoint. Some processes have none of some parameters."""
    runs = []
    for seed in range(2):
        torch.manual_seed(seed)
        model = under_fsdp1(nn.Sequential(nn.Linear(4, 700), nn.Tanh(), nn.Linear(700, 1)).to(dtype), size, True)
        runs.append((model, make_optimizer(model.parameters())))

    def go(model, optimizer, times):
        for t in times:
            batch = torch.randn(4, 4, generator=torch.Generator().manual_seed(10 * t + rank)).to(dtype)
            step(optimizer, lambda batch=batch: model(batch).square().mean())
        return whole_weights(model)

    go(*runs[0], range(SAVED_AT))
    options = StateDictOptions(full_state_dict=through == "full")
    saved = dict(zip(("model", "optimizer"), get_state_dict(*runs[0], options=options), strict=True))
    if through == "files":
        dcp.save(saved, checkpoint_id=folder / "fsdp1")
        saved = dict(zip(saved, get_state_dict(*runs[1]), strict=True))
        dcp.load(saved, checkpoint_id=folder / "fsdp1")
    set_state_dict(*runs[1], model_state_dict=saved["model"], optim_state_dict=saved["optimizer"], options=options)
    return [go(*run, range(SAVED_AT, STEPS)) for run in runs]


FSDP1_CHECKPOINTS = {
    "torch's": (torch.float32, torch.optim.AdamW),
    "exact": (torch.float32, front.AdamW),
    "compact": (torch.float32, partial(front.AdamW, compact=True)),
    "compact bfloat16": (torch.bfloat16, partial(front.AdamW, compact=True)),
    "without slots": (torch.float32, front.SGD),
}


def fsdp1(rank, size, folder):
    results = {}
    for name, keeps_params in product(("AdaTrack", "MARS", "AutoBayes", "Centred"), (True, False)):
        model = under_fsdp1(new_model(), size, keeps_params)
        try:
            train(model, front.Optimizer(model.parameters(), RULES[name]), range(STEPS), rank, size)
            results["FSDP1", name, keeps_params] = whole_weights(model)
        except ValueError as error:
            results["FSDP1", name, keeps_params] = str(error)
    for (name, case), through in product(FSDP1_CHECKPOINTS.items(), ("full", "files")):
        results["FSDP1 resumed", name, through] = fsdp1_resumed(rank, size, folder, *case, through)
    return results


def engines(rank, size, folder):
    results = {}
    for name, rule in RULES.items():
        model = nn.parallel.DistributedDataParallel(new_model(), gradient_as_bucket_view=True)
        results["DDP", name] = train(model, front.Optimizer(model.parameters(), rule), range(STEPS), rank, size)
        model = nn.parallel.DistributedDataParallel(new_model())
        try:
            optimizer = ZeroRedundancyOptimizer(model.parameters(), front.Optimizer, rule=rule)
            results["ZeRO", name] = train(model, optimizer, range(STEPS), rank, size)
        except ValueError as error:
            results["ZeRO", name] = str(error)
        model = sharded_model(size)
        optimizer = front.Optimizer(model.parameters(), rule)
        train(model, optimizer, range(SAVED_AT), rank, size)
        dcp.save(
            dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True)),
            checkpoint_id=folder / name,
        )
        results["FSDP2", name] = train(model, optimizer, range(SAVED_AT, STEPS), rank, size)
        assert all(group.cache.compiled for group in optimizer._groups.all)
        assert all(
            a.placements == p.placements
            for p in model.parameters()
            for key, a in optimizer.state[p].items()
            if key in ("exp_avg", "m")
        )
    for name, rule in GUARDED.items() if size == 2 else ():
        model = sharded_model(size)
        results["guarded", name] = with_a_bad_step(model, front.Optimizer(model.parameters(), rule), rank, size)
    results |= fsdp1(rank, size, folder)
    results |= {
        "accelerate": sharded_by_accelerate(rank, size),
        "validated": validated(sharded_model(size), rank, size),
    }
    mesh = init_device_mesh("cpu", (size,))
    results["mixed"] = mixed_parameters(lambda x, placement: distribute_tensor(x, mesh, [placement]))
    for name in SHARED_OUT:
        results["shared out", name] = shared_out(name, lambda x, how: distribute_tensor(x, mesh, [how]))
    return results | agents(rank, size) | compact_engines(rank, size, folder)


def resume(rank, size, folder):
    results = {"compact": resumed_compact(size, folder)}
    for name, rule in RULES.items():
        model = sharded_model(size) if size > 1 else new_model()
        optimizer = front.Optimizer(model.parameters(), rule)
        saved = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        assert all(entry["step"] == 0 for entry in optimizer.state.values())
        dcp.load(saved, checkpoint_id=folder / name)
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
        results[name] = train(model, optimizer, range(SAVED_AT, STEPS), rank, size)
    return results


def agents(rank, size):
    results = {}
    for name, kind in AGENT_RULES.items():
        model, mix = new_model(), Neighbours(to.mixing.grid(1, size))
        results[name] = train(model, front.Optimizer(model.parameters(), kind(0.01, mix)), range(STEPS), rank, size)
        results[name, "sent"] = (mix.messages_sent, mix.bytes_sent)
    try:
        Neighbours(to.mixing.complete(size))(torch.zeros(rank + 1))
    except ValueError as error:
        results["mismatch"] = str(error)
    return results


def death(rank, size, folder):
    """The last agent dies between the two exchanges of a step."""
    group = dist.new_group(timeout=timedelta(seconds=TIMEOUT))
    model, mix = new_model(), Neighbours(to.mixing.grid(1, size), group)
    optimizer, exchange = front.DSGT(model.parameters(), 0.01, mix), mix.many
    if rank == size - 1:
        mix.many = lambda tensors: os.kill(os.getpid(), 9) if mix.messages_sent == 5 else exchange(tensors)
    for t in range(STEPS):
        before, start = everything(model, optimizer), time.monotonic()
        try:
            train(model, optimizer, [t], rank, size)
        except RuntimeError:
            return {"unchanged": everything(model, optimizer) == before, "waited": time.monotonic() - start}
    return {}


if __name__ == "__main__":
    task, rank, size, folder = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), Path(sys.argv[4])
    store = f"file://{folder}/store-{task}-{size}"
    dist.init_process_group("gloo", store, timedelta(seconds=120), world_size=size, rank=rank)
    torch.save(globals()[task](rank, size, folder), folder / f"{task}-{size}-{rank}.pt")
    if task != "death":
        dist.barrier()
        dist.destroy_process_group()
    os._exit(0)
