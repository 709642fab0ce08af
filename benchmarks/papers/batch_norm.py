"""Which running statistics suit the point to evaluate, on a small convolutional network for digits."""

from collections.abc import Sequence

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn
from tqdm import tqdm

import trackopt.torch
from benchmarks.papers import _common

RULES = {
    "Averaged(AdamW)": trackopt.Averaged(trackopt.AdamW(0.1)),
    "ScheduleFree(AdamW)": trackopt.ScheduleFree(trackopt.AdamW(0.1, betas=(0, 0.999))),
    "IGT": trackopt.IGT(0.3),
    "AutoBayes": trackopt.AutoBayes(1.0),
}
COLUMNS = ["Last iterate", "Training's statistics", "Averaged statistics", "Renewed statistics"]
N_TRAINING = 1300


def losses(rule: trackopt.Rule, steps: int, seed: int) -> list[float]:
    """The held-out loss for each of `COLUMNS`."""
    pixels, digits = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(digits))
    images, labels = torch.tensor(pixels[order] / 16).float().view(-1, 1, 8, 8), torch.tensor(digits[order])
    torch.manual_seed(seed)
    model = nn.Sequential(
        *(nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.Conv2d(8, 16, 3, stride=2, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(256, 10)),
    )
    optimizer = trackopt.torch.Optimizer(model, rule)
    for _ in range(steps):
        batch = torch.randint(N_TRAINING, (16,))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()

    def held_out() -> float:
        return nn.functional.cross_entropy(model.eval()(images[N_TRAINING:]), labels[N_TRAINING:]).item()

    last, statistics = held_out(), {name: buffer.clone() for name, buffer in model.named_buffers()}
    optimizer.eval()
    averaged = held_out()
    model.load_state_dict(statistics, strict=False)
    stale = held_out()
    torch.optim.swa_utils.update_bn(images[:N_TRAINING].split(100), model)
    return [last, stale, averaged, held_out()]


def main(argv: Sequence[str] | None = None) -> None:
    parser = _common.parser(__doc__, seeds=5)
    parser.add_argument("--steps", type=int, default=600)
    args = parser.parse_args(argv)
    results = {name: [losses(RULES[name], args.steps, seed) for seed in range(args.seeds)] for name in tqdm(RULES)}
    rows = [[name, *[f"{loss:.3f}" for loss in np.median(runs, axis=0)]] for name, runs in results.items()]
    _common.print_table(["Rule", *COLUMNS], rows)
    _common.finish(args.out, "batch-norm", results)


if __name__ == "__main__":
    main()
