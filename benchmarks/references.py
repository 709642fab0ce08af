"""Steps of our torch classes beside the packages that people use for the same rules, on the CPU. They take turns."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median
from typing import Any

import lion_pytorch
import pytorch_optimizer
import schedulefree
import torch

import trackopt
import trackopt.torch as ours
from benchmarks.papers import _common
from trackopt.testing._speed.loads import LOADS

Make = Callable[[list[torch.Tensor]], Any]


def schedule_free(params: list[torch.Tensor]) -> Any:
    optimizer = schedulefree.AdamWScheduleFree(params)
    optimizer.train()
    return optimizer


def pairs(shrink: int) -> dict[str, tuple[Make, str, Make, list[tuple[int, ...]]]]:
    """Muon and SOAP get the four matrices of one of GPT-2's twelve blocks."""
    whole = [tuple(max(1, n // shrink) for n in shape) for shape in LOADS["GPT-2"]()]
    block = [shape for shape in whole if len(shape) == 2][2:6]
    free = partial(ours.ScheduleFree, rule=trackopt.AdamW(0.0025, (0.0, 0.999), weight_decay=0))
    muon = getattr(torch.optim, "Muon", None)
    found = {
        "NAT": (ours.NAT, "torch's NAdam", torch.optim.NAdam, whole),
        "Lion": (ours.Lion, "lion-pytorch", lion_pytorch.Lion, whole),
        "Adan": (ours.Adan, "pytorch_optimizer", pytorch_optimizer.Adan, whole),
        "AdEMAMix": (ours.AdEMAMix, "pytorch_optimizer", pytorch_optimizer.AdEMAMix, whole),
        "ScheduleFree(AdamW)": (free, "schedulefree", schedule_free, whole),
        "Adafactor": (ours.Adafactor, "torch", torch.optim.Adafactor, whole),
        "SOAP": (ours.SOAP, "pytorch_optimizer", pytorch_optimizer.SOAP, block),
        "Muon": (ours.Muon, "torch", muon, block),
        "Muon, square": (ours.Muon, "torch", muon, [(max(1, 1024 // shrink),) * 2] * 4),
        "Muon, small": (ours.Muon, "torch", muon, [(64, 64)] * 24),
        "Muon, float32": (partial(ours.Muon, ns_dtype=None), "torch", muon, block),
    }
    return {name: pair for name, pair in found.items() if pair[2]}  # torch has Muon from 2.9


def seconds(makes: Sequence[Make], shapes: list[tuple[int, ...]], gradient: Any, steps: int) -> list[list[float]]:
    """Of each optimizer's steps, after two that are not timed."""
    models = [[torch.nn.Parameter(torch.full(shape, 0.02)) for shape in shapes] for _ in makes]
    optimizers, times = [make(params) for make, params in zip(makes, models, strict=True)], [[] for _ in makes]
    for _ in range(2 + steps):
        gradients = list(map(gradient, shapes))
        for params, optimizer, own in zip(models, optimizers, times, strict=True):
            for param, g in zip(params, gradients, strict=True):
                param.grad = g.clone()  # some of the packages write into it
            time.sleep(0.02)  # until torch's threads rest
            start = time.perf_counter()
            optimizer.step()
            own.append(time.perf_counter() - start)
    return [own[2:] for own in times]


def some_rows(shape: tuple[int, ...]) -> torch.Tensor:
    return torch.sparse_coo_tensor(
        torch.randint(shape[0], (1, 4096)), torch.randn(4096, shape[1]), shape, check_invariants=False
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = _common.parser(__doc__)
    parser.add_argument("--shrink", type=int, default=1, help="divides every axis")
    parser.add_argument("--rules", nargs="+", help="by default all")
    args = parser.parse_args(argv)
    sparse = {"Adam, sparse": (ours.Adam, "torch's SparseAdam", torch.optim.SparseAdam, [(10**6 // args.shrink, 64)])}
    results, rows = {}, []
    for name, (mine, package, theirs, shapes) in (pairs(args.shrink) | sparse).items():
        if name in (args.rules or [name]):
            gradient, steps = (
                (some_rows, 50) if name in sparse else (torch.randn, 10 if name.startswith(("SOAP", "Muon")) else 5)
            )
            times = results[name] = seconds((mine, theirs), shapes, gradient, steps)
            own, other = (sum(each) / steps if name == "SOAP" else median(each) for each in times)  # with one refresh
            rows.append([name, f"{1000 * own:,.4g}", package, f"{1000 * other:,.4g}", f"{other / own:.2f}"])
    _common.print_table(["Rule", "ms", "Reference", "ms", "Times as fast"], rows)
    _common.finish(args.out, "references", results)


if __name__ == "__main__":
    main()
