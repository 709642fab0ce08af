"""The final loss with compact storage, beside exact state and other 8-bit optimizers."""

import sysconfig
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

import trackopt.torch
from benchmarks.papers import _common, _image_data

CONTEXT, WIDTH = 32, 64
Task = tuple[Callable[[], nn.Module], Tensor, Tensor, int, float]  # a model, inputs, targets, a batch's size and lr


def settings() -> Iterator[tuple[str, torch.dtype, Any]]:
    yield "torch AdamW", torch.float32, torch.optim.AdamW
    yield "torch AdamW", torch.bfloat16, torch.optim.AdamW
    yield "AdamW", torch.bfloat16, trackopt.torch.AdamW
    for dtype in (torch.float32, torch.bfloat16):
        yield "AdamW, compact", dtype, partial(trackopt.torch.AdamW, compact=True)
    if find_spec("bitsandbytes"):
        yield "bitsandbytes AdamW8bit", torch.float32, import_module("bitsandbytes.optim").AdamW8bit


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bytes, self.places = nn.Embedding(128, WIDTH), nn.Parameter(torch.randn(CONTEXT, WIDTH))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True, norm_first=True) for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 128))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.bytes(tokens) + self.places
        for layer in self.layers:
            x = layer(x, nn.Transformer.generate_square_subsequent_mask(CONTEXT, dtype=x.dtype), is_causal=True)
        return self.head(x)


def next_byte() -> Task:
    """On the source of Python's standard library."""
    text = b"".join(path.read_bytes() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    rows = torch.frombuffer(bytearray(text), dtype=torch.uint8).clamp(max=127).long().unfold(0, CONTEXT + 1, CONTEXT)
    return Transformer, rows[:, :-1], rows[:, 1:], 8, 2e-3


def fashion(folder: Path) -> Task:
    def model() -> nn.Module:
        return nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))

    images, labels = _image_data.load("fashion-mnist", folder, train=True)
    return model, images / 255, labels, 64, 1e-3


def final_loss(task: Task, dtype: torch.dtype, kind: Any, steps: int, seed: int) -> float:
    """On 4,096 held-out rows, in float32, after a linear decay to 0."""
    make, inputs, targets, batch_size, lr = task

    def loss(rows: Tensor, dtype: torch.dtype) -> Tensor:
        logits = model(inputs[rows].to(dtype) if inputs.is_floating_point() else inputs[rows])
        return nn.functional.cross_entropy(logits.float().flatten(0, -2), targets[rows].flatten())

    held_out, kept = torch.randperm(len(inputs), generator=torch.Generator().manual_seed(0)).tensor_split([4096])
    torch.manual_seed(seed)
    model = make().to(dtype)
    optimizer = kind(model.parameters(), lr=lr)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for rows in kept[torch.randint(len(kept), (steps, batch_size))]:
        optimizer.zero_grad()
        loss(rows, dtype).backward()
        optimizer.step()
        schedule.step()
    model.float()
    with torch.no_grad():
        return loss(held_out, torch.float32).item()


def main(argv: Sequence[str] | None = None) -> None:
    parser = _common.parser(__doc__, seeds=3)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--data", type=Path, help="the folder of Fashion-MNIST, which is left out without it")
    args = parser.parse_args(argv)
    tasks = {"Transformer": next_byte(), **({"Fashion-MNIST": fashion(args.data)} if args.data else {})}
    results, rows = {}, []
    for name, dtype, kind in tqdm(list(settings())):
        rows.append([name, str(dtype).removeprefix("torch.")])
        for task in tasks:
            losses = [final_loss(tasks[task], dtype, kind, args.steps, seed) for seed in range(args.seeds)]
            results[f"{task}, {name}, {dtype}"] = losses
            rows[-1].append(_common.spread(losses, ".4f"))
    _common.print_table(["Optimizer", "Weights", *tasks], rows)
    _common.finish(args.out, "compact", results)


if __name__ == "__main__":
    main()
