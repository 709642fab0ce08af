"""The final loss with compact storage, beside exact state and other 8-bit optimizers."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch
from tqdm import tqdm

import trackopt.torch
from benchmarks.papers import _common, _networks

Make = Callable[..., torch.optim.Optimizer]


def settings() -> Iterator[tuple[str, torch.dtype, Make]]:
    yield "torch AdamW", torch.float32, torch.optim.AdamW
    yield "torch AdamW", torch.bfloat16, torch.optim.AdamW
    yield "AdamW", torch.bfloat16, trackopt.torch.AdamW
    for dtype in (torch.float32, torch.bfloat16):
        yield "AdamW, compact", dtype, partial(trackopt.torch.AdamW, compact=True)
    if find_spec("bitsandbytes"):
        yield "bitsandbytes AdamW8bit", torch.float32, import_module("bitsandbytes.optim").AdamW8bit


def final_loss(task: _networks.Task, lr: float, dtype: torch.dtype, kind: Make, steps: int, seed: int) -> float:
    """On 4,096 held-out rows, in float32, after a linear decay to 0."""
    held_out, kept = task.split(4096)
    torch.manual_seed(seed)
    model = task.model().to(dtype)
    optimizer = kind(model.parameters(), lr=lr)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for rows in kept[torch.randint(len(kept), (steps, task.batch_size))]:
        optimizer.zero_grad()
        task.loss(model, rows, dtype).backward()
        optimizer.step()
        schedule.step()
    model.float()
    with torch.no_grad():
        return task.loss(model, held_out).item()


def main(argv: Sequence[str] | None = None) -> None:
    parser = _common.parser(__doc__, seeds=3)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--data", type=Path, help="the folder of Fashion-MNIST, which is left out without it")
    args = parser.parse_args(argv)
    tasks = {"Transformer": (_networks.next_byte(context=32, width=64, batch_size=8), 2e-3)}
    if args.data:
        tasks["Fashion-MNIST"] = _networks.fashion(args.data, _networks.perceptron, batch_size=64), 1e-3
    results, rows = {}, []
    for name, dtype, kind in tqdm(list(settings())):
        rows.append([name, str(dtype).removeprefix("torch.")])
        for title, (task, lr) in tasks.items():
            losses = [final_loss(task, lr, dtype, kind, args.steps, seed) for seed in range(args.seeds)]
            results[f"{title}, {name}, {dtype}"] = losses
            rows[-1].append(_common.spread(losses, ".4f"))
    _common.print_table(["Optimizer", "Weights", *tasks], rows)
    _common.finish(args.out, "compact", results)


if __name__ == "__main__":
    main()
