"""Steps on a GPU, each in turns with torch's own: `python -m benchmarks.gpu_steps`."""

import argparse
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch

import trackopt
import trackopt.torch
from trackopt._engine import backends
from trackopt.testing._speed.loads import LOADS
from trackopt.testing._speed.turns import Action, CudaDevice, Device, Stopwatch, take_turns
from trackopt.testing._tables import markdown_table

Params = list[torch.nn.Parameter]
Make = Callable[[Params], Action]


class Row(NamedTuple):
    name: str
    ours: Make
    peer_name: str
    peer: Make
    dtype: torch.dtype = torch.float32  # of our parameters. The peer's are float32.
    matrices_only: bool = False


def step_of(kind: Callable[..., torch.optim.Optimizer], **options: object) -> Make:
    return lambda params: kind(params, **options).step


@contextmanager
def only_foreach() -> Iterator[None]:
    before = backends.BACKENDS.copy()
    backends.BACKENDS[:] = [backend for backend in before if backend.name in ("foreach", "reference")]
    try:
        yield
    finally:
        backends.BACKENDS[:] = before


def on_foreach(make: Callable[..., Action], *arguments: object) -> Action:
    """An optimizer keeps the back end of its first step."""
    step = make(*arguments)
    with only_foreach():
        step()
    return step


def clipped(make: Make, params: Params) -> Action:
    step = make(params)
    return lambda: (torch.nn.utils.clip_grad_norm_(params, 1.0), step())


def captured(make: Make, params: Params) -> Action:
    step, graph = make(params), torch.cuda.CUDAGraph()
    step()
    with torch.cuda.graph(graph):
        step()
    return lambda: (graph.replay(), step)  # the optimizer must outlive the graph


def rows(can_capture: bool) -> Iterator[Row]:
    fused, adamw = step_of(torch.optim.AdamW, fused=True), step_of(trackopt.torch.AdamW)
    guarded = partial(step_of, trackopt.torch.Guarded, rule=trackopt.AdamW(), max_norm=1.0)
    yield Row("AdamW", adamw, "fused AdamW", fused)
    yield Row("compact, bfloat16", step_of(trackopt.torch.AdamW, compact=True), "fused AdamW", fused, torch.bfloat16)
    yield Row("guarded", guarded(), "clipping and fused AdamW", partial(clipped, fused))
    yield Row("foreach", partial(on_foreach, adamw), "foreach AdamW", step_of(torch.optim.AdamW, foreach=True))
    yield Row("Adafactor", step_of(trackopt.torch.Adafactor), "torch's", step_of(torch.optim.Adafactor))
    if hasattr(torch.optim, "Muon"):  # from torch 2.9 on
        yield Row("Muon", step_of(trackopt.torch.Muon), "torch's", step_of(torch.optim.Muon), matrices_only=True)
    if can_capture:
        ours = step_of(trackopt.torch.AdamW, capturable=True)
        theirs = step_of(torch.optim.AdamW, fused=True, capturable=True)
        yield Row("capturable, not captured", ours, "the same of fused AdamW", theirs)
        yield Row("captured", partial(captured, ours), "the same of fused AdamW", partial(captured, theirs))
        with_clipping = partial(captured, partial(clipped, theirs))
        yield Row("guarded, captured", partial(captured, guarded(capturable=True)), "with clipping", with_clipping)


def params_on(device: str, shapes: Sequence[tuple[int, ...]], dtype: torch.dtype) -> Params:
    params = [torch.nn.Parameter(torch.randn(shape, device=device, dtype=dtype)) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def cells_of(row: Row, device: str, shrink: int, rounds: int) -> list[str]:
    shapes = [tuple(max(2, n // shrink) for n in shape) for shape in LOADS["GPT-2"]()]
    shapes = [shape for shape in shapes[2:] if len(shape) == 2] if row.matrices_only else shapes
    stopwatches = []
    for make, dtype in ((row.ours, row.dtype), (row.peer, torch.float32)):
        step = make(params_on(device, shapes, dtype))
        for _ in range(3):
            step()
        stopwatches.append(Stopwatch(step, device=CudaDevice("torch") if device == "cuda" else Device()))
        stopwatches[-1].device.wait()
    for _ in range(rounds):
        take_turns(stopwatches)
    ours, peer = (stopwatch.median() for stopwatch in stopwatches)
    on_device = (
        f"{ours.device_seconds / peer.device_seconds:.2f}" if ours.device_seconds and peer.device_seconds else ""
    )
    return [
        f"{1e3 * ours.seconds:.3g}",
        f"{1e3 * ours.host_seconds:.3g}",
        f"{ours.seconds / peer.seconds:.2f}",
        on_device,
    ]


def main(argv: Sequence[str] | None = None) -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help='"cpu" is a rehearsal, without the captured steps')
    parser.add_argument("--shrink", type=int, default=1, help="divides every axis of GPT-2's shapes")
    parser.add_argument("--rounds", type=int, default=30)
    arguments, table, has_failed = parser.parse_args(argv), [], False
    for row in rows(can_capture=arguments.device == "cuda"):
        try:
            cells = cells_of(row, arguments.device, arguments.shrink, arguments.rounds)
        except Exception as error:  # time on a GPU is short, so the other rows still run
            cells, has_failed = [f"{type(error).__name__}: {error}".splitlines()[0], "", "", ""], True
        table.append([row.name, row.peer_name, *cells])
    print(markdown_table(["Step", "Peer", "ms", "Host's ms", "Ratio", "Ratio on the device"], table, aligned=False))
    return not has_failed


if __name__ == "__main__":
    raise SystemExit(0 if main() else 1)
