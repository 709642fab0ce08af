"""Pure bfloat16 weights beside float32 ones, on a digits network at a small learning rate."""

from collections.abc import Sequence

import torch
from torch import nn
from tqdm import tqdm

import trackopt.torch
from benchmarks.papers import _common, _problems

OPTIMIZERS = {"trackopt AdaTrack": trackopt.torch.AdaTrack, "torch Adam": torch.optim.Adam}


def outcome(name: str, dtype: torch.dtype, steps: int, seed: int) -> tuple[float, float]:
    """The final loss, and the bytes of weights and state for each parameter."""
    images, labels = map(torch.tensor, _problems.digits())
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(65, 64), nn.ReLU(), nn.Linear(64, 10)).to(dtype)
    optimizer = OPTIMIZERS[name](model.parameters(), lr=1e-4)
    for batch in torch.randint(len(labels), (steps, 64)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[batch].to(dtype)).float(), labels[batch]).backward()
        optimizer.step()
    weight = model[0].weight
    kept = weight.itemsize + sum(array.itemsize for array in optimizer.state[weight].values() if array.ndim)
    return nn.functional.cross_entropy(model.float()(images.float()), labels).item(), kept


def main(argv: Sequence[str] | None = None) -> None:
    parser = _common.parser(__doc__, seeds=3)
    parser.add_argument("--steps", type=int, default=4000)
    args = parser.parse_args(argv)
    results, rows = {}, []
    for name in tqdm(OPTIMIZERS):
        for dtype in (torch.float32, torch.bfloat16):
            runs = results[f"{name}, {dtype}"] = [outcome(name, dtype, args.steps, seed) for seed in range(args.seeds)]
            changes = (run[0] / wide[0] - 1 for run, wide in zip(runs, results[f"{name}, torch.float32"], strict=True))
            change = _common.spread(changes, "+.2%") if dtype == torch.bfloat16 else ""
            rows.append(
                [
                    name,
                    str(dtype).removeprefix("torch."),
                    _common.spread((run[0] for run in runs), ".4f"),
                    change,
                    runs[0][1],
                ]
            )
    _common.print_table(["Optimizer", "Weights", "Final loss", "Against float32", "Bytes of weight and state"], rows)
    _common.finish(args.out, "half-precision", results)


if __name__ == "__main__":
    main()
