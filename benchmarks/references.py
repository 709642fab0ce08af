"""Steps of our torch classes beside the packages that people use for the same rules, on the CPU. They take turns."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from statistics import mean, median
from typing import NamedTuple

import lion_pytorch
import pytorch_optimizer
import schedulefree
import torch

import trackopt
import trackopt.torch as ours
from benchmarks.papers import _common
from trackopt.testing._speed.loads import LOADS, Shapes
from trackopt.testing._speed.turns import Stopwatch, take_turns

Make = Callable[[list[torch.Tensor]], torch.optim.Optimizer]
WARM_UP_STEPS = 2


class Pair(NamedTuple):
    """One of our optimizers, and a package's for the same rule."""

    ours: Make
    package: str
    theirs: Make
    shapes: Shapes
    steps: int = 5
    gradient: Callable[[tuple[int, ...]], torch.Tensor] = torch.randn
    average: Callable[[list[float]], float] = median


def schedule_free(params: list[torch.Tensor]) -> torch.optim.Optimizer:
    optimizer = schedulefree.AdamWScheduleFree(params)
    optimizer.train()
    return optimizer


def pairs(shrink: int) -> dict[str, Pair]:
    """Muon and SOAP get the four matrices of one of GPT-2's twelve blocks."""
    whole = [tuple(max(1, n // shrink) for n in shape) for shape in LOADS["GPT-2"]()]
    block = [shape for shape in whole if len(shape) == 2][2:6]
    free = partial(ours.ScheduleFree, rule=trackopt.AdamW(0.0025, (0.0, 0.999), weight_decay=0))
    found = {
        "NAT": Pair(ours.NAT, "torch's NAdam", torch.optim.NAdam, whole),
        "Lion": Pair(ours.Lion, "lion-pytorch", lion_pytorch.Lion, whole),
        "Adan": Pair(ours.Adan, "pytorch_optimizer", pytorch_optimizer.Adan, whole),
        "AdEMAMix": Pair(ours.AdEMAMix, "pytorch_optimizer", pytorch_optimizer.AdEMAMix, whole),
        "ScheduleFree(AdamW)": Pair(free, "schedulefree", schedule_free, whole),
        "Adafactor": Pair(ours.Adafactor, "torch", torch.optim.Adafactor, whole),
        # The mean counts the one step in ten that refreshes the preconditioner.
        "SOAP": Pair(ours.SOAP, "pytorch_optimizer", pytorch_optimizer.SOAP, block, steps=10, average=mean),
    }
    transformer = [(192, 64), (64, 64), (256, 64), (64, 256)] * 4
    found["SOAP, small"] = found["SOAP"]._replace(shapes=transformer)
    if hasattr(torch.optim, "Muon"):  # from torch 2.9
        muon = Pair(ours.Muon, "torch", torch.optim.Muon, block, steps=10)
        found["Muon"] = muon
        found["Muon, square"] = muon._replace(shapes=[(max(1, 1024 // shrink),) * 2] * 4)
        found["Muon, small"] = muon._replace(shapes=[(64, 64)] * 24)
        found["Muon, LoRA"] = muon._replace(shapes=[(16, 1024 // shrink), (1024 // shrink, 16)] * 48)
        found["Muon, float32"] = muon._replace(ours=partial(ours.Muon, ns_dtype=None))
    embedding = [(10**6 // shrink, 64)]
    found["Adam, sparse"] = Pair(
        ours.Adam, "torch's SparseAdam", torch.optim.SparseAdam, embedding, steps=50, gradient=some_rows
    )
    return found


def stopwatch_for(make: Make, shapes: Shapes, gradients: list[torch.Tensor]) -> Stopwatch:
    """Each of its turns steps with what `gradients` then holds."""
    params = [torch.nn.Parameter(torch.full(shape, 0.02)) for shape in shapes]

    def prepare() -> None:
        for param, gradient in zip(params, gradients, strict=True):
            param.grad = gradient.clone()  # some of the packages write into it

    return Stopwatch(make(params).step, prepare)


def seconds(pair: Pair) -> list[list[float]]:
    """The times of our steps and of theirs, on the same gradients."""
    gradients: list[torch.Tensor] = []
    stopwatches = [stopwatch_for(make, pair.shapes, gradients) for make in (pair.ours, pair.theirs)]
    for _ in range(WARM_UP_STEPS + pair.steps):
        gradients[:] = map(pair.gradient, pair.shapes)
        take_turns(stopwatches, pause=partial(time.sleep, 0.02))  # until torch's threads rest
    return [[lap.seconds for lap in stopwatch.laps[WARM_UP_STEPS:]] for stopwatch in stopwatches]


def some_rows(shape: tuple[int, ...]) -> torch.Tensor:
    return torch.sparse_coo_tensor(
        torch.randint(shape[0], (1, 4096)), torch.randn(4096, shape[1]), shape, check_invariants=False
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = _common.parser(__doc__)
    parser.add_argument("--shrink", type=int, default=1, help="divides every axis")
    parser.add_argument("--rules", nargs="+", help="by default all")
    args = parser.parse_args(argv)
    results, rows = {}, []
    for name, pair in pairs(args.shrink).items():
        if args.rules and name not in args.rules:
            continue
        results[name] = seconds(pair)
        mine, theirs = map(pair.average, results[name])
        rows.append([name, f"{1000 * mine:,.4g}", pair.package, f"{1000 * theirs:,.4g}", f"{theirs / mine:.2f}"])
    _common.print_table(["Rule", "ms", "Reference", "ms", "Times as fast"], rows)
    _common.finish(args.out, "references", results)


if __name__ == "__main__":
    main()
