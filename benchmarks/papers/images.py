"""The AdaTrack paper's image experiments. Run it again to resume: it saves after every epoch."""

import argparse
import json
from collections.abc import Callable, Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple, TypedDict

import numpy as np
import torch
from torch.nn.functional import cross_entropy
from tqdm import tqdm

import trackopt.torch
from benchmarks.papers import _common, _image_data
from benchmarks.papers._image_data import Split
from benchmarks.papers._image_models import resnet20, resnet34, small_cnn, vgg19

OPTIMIZERS = ("SGD", "Adam", "AdaBound", "RAdam", "AdaTrack", "RAT")
DECAYS = ("coupled", "decoupled")
WEIGHT_DECAY = 5e-4


class Epoch(TypedDict):
    loss: float
    train: float  # the accuracy during the epoch, in per cent
    test: float


History = list[Epoch]
Results = dict[str, dict[str, list[History]]]  # each seed's history, by decay and optimizer


class Recipe(NamedTuple):
    data: str
    model: Callable[[int], torch.nn.Module]
    epochs: int
    drops: tuple[int, ...]  # the epochs at which lr falls to a tenth


RECIPES = {
    "fashion-mnist": Recipe("fashion-mnist", small_cnn, 200, (80, 120)),
    "svhn-vgg19": Recipe("svhn", vgg19, 200, (80, 120)),
    **{
        f"{data}-{model.__name__}": Recipe(data, model, epochs, (80, 120) if model is resnet20 else (150,))
        for data, epochs in (("cifar10", 200), ("cifar100", 250))
        for model in (resnet34, resnet20, vgg19)
    },
}


def optimizer_for(name: str, decay: str, model: torch.nn.Module) -> torch.optim.Optimizer:
    if name == "SGD":  # the paper names no momentum, and without it the two forms of decay are one
        return trackopt.torch.SGD(model.parameters(), lr=0.1, weight_decay=WEIGHT_DECAY)
    kind = getattr(trackopt.torch, name)
    return kind(model.parameters(), lr=1e-3, weight_decay=WEIGHT_DECAY, decoupled_weight_decay=decay == "decoupled")


def train(name: str, decay: str, seed: int, args: argparse.Namespace, splits: Sequence[Split], folder: Path) -> History:
    """One run's record of each epoch, from where an earlier call left it."""
    recipe = RECIPES[args.recipe]
    record, checkpoint = (folder / f"{name}-{decay}-{seed}{suffix}" for suffix in (".json", ".pt"))
    if record.exists():
        return json.loads(record.read_text())
    torch.manual_seed(seed)
    model = recipe.model(_image_data.CLASSES[recipe.data]).to(args.device, memory_format=torch.channels_last)
    optimizer = optimizer_for(name, decay, model)
    # The drops come at the recipe's share of the run, counted in steps, so that a short run has them too.
    steps = args.epochs * -(-len(splits[0].labels) // args.batch_size)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [steps * drop // recipe.epochs for drop in recipe.drops])
    parts, history = {"model": model, "optimizer": optimizer, "schedule": schedule}, []
    if checkpoint.exists():
        saved = torch.load(checkpoint, weights_only=True)
        history = saved["history"]
        for key, part in parts.items():
            part.load_state_dict(saved[key])
    for epoch in range(len(history), args.epochs):
        random = torch.Generator().manual_seed(seed * 1000 + epoch)
        order = torch.randperm(len(splits[0].labels), generator=random)
        totals = torch.zeros(2, device=args.device)
        model.train()
        for batch in tqdm(
            order.split(args.batch_size), f"{name}, {decay}, seed {seed}, epoch {epoch + 1}", leave=False
        ):
            images, labels = splits[0].images[batch], splits[0].labels[batch].to(args.device)
            images = _image_data.augmented(images, random) if recipe.data.startswith("cifar") else images
            logits = model(as_input(images, args.device))
            loss = cross_entropy(logits, labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            totals += torch.stack([loss.detach() * len(batch), 100.0 * (logits.argmax(1) == labels).sum()])
        mean_loss, running = (totals / len(order)).tolist()
        history.append({"loss": mean_loss, "train": running, "test": accuracy(model, splits[1], args.device)})
        partial = checkpoint.with_suffix(".partial")
        torch.save({"history": history, **{key: part.state_dict() for key, part in parts.items()}}, partial)
        partial.replace(checkpoint)
    _common.save_json(record, history)
    checkpoint.unlink()
    return history


def as_input(images: torch.Tensor, device: str) -> torch.Tensor:
    return ((images.to(device).float() - 127.5) / 64).contiguous(memory_format=torch.channels_last)


@torch.no_grad()
def accuracy(model: torch.nn.Module, split: Split, device: str) -> float:
    model.eval()
    guesses = torch.cat([model(as_input(images, device)).argmax(1).cpu() for images in split.images.split(128)])
    return 100 * (guesses == split.labels).double().mean().item()


def report(results: Results, args: argparse.Namespace, title: str) -> None:
    figure, axes = _common.panels(len(results), 2)
    rows = []
    for number, (decay, by_optimizer) in enumerate(results.items()):
        for name, runs in by_optimizer.items():
            curves = {key: np.array([[epoch[key] for epoch in run] for run in runs]) for key in ("train", "test")}
            rows.append([decay, name, *(_common.spread(curve[:, -1], ".2f") for curve in curves.values())])
            for panel, (key, curve) in zip(axes[2 * number :], curves.items(), strict=False):
                _common.band(panel, range(1, args.epochs + 1), curve, name, marker=".")
                panel.set(title=f"{args.recipe}, {decay} decay", xlabel="epoch", ylabel=f"{key} accuracy, %")
                panel.locator_params("x", integer=True)
    axes[0].legend()
    _common.print_table(["Decay", "Optimizer", "Training accuracy in the last epoch, %", "Test accuracy, %"], rows)
    _common.finish(args.out, title, results, figure)


def main(argv: Sequence[str] | None = None) -> None:
    parser = _common.parser(__doc__, seeds=3)
    parser.add_argument("recipe", choices=RECIPES)
    parser.add_argument("--epochs", type=int, help="shorten the recipe's schedule to this")
    parser.add_argument("--batch-size", type=int, default=128, help="the paper gives none")
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=OPTIMIZERS)
    parser.add_argument("--decays", nargs="+", choices=DECAYS, default=DECAYS)
    parser.add_argument("--data", type=Path, default=Path("results/data"), help="folder of the data set")
    parser.add_argument("--made-up", type=int, metavar="N", help="use N images of noise, to try the runner")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)
    recipe = RECIPES[args.recipe]
    args.epochs = args.epochs or recipe.epochs
    if args.made_up:
        splits = [_image_data.made_up(recipe.data, args.made_up, is_train) for is_train in (True, False)]
    else:
        splits = [_image_data.load(recipe.data, args.data, is_train) for is_train in (True, False)]
    title = args.recipe + (f"-made-up-{args.made_up}" if args.made_up else "")
    folder = args.out / f"{title}-{args.epochs}-epochs-batch-{args.batch_size}"
    folder.mkdir(parents=True, exist_ok=True)
    results: Results = {decay: {name: [] for name in args.optimizers} for decay in args.decays}
    for seed, decay, name in tqdm(list(product(range(args.seeds), args.decays, args.optimizers)), "runs"):
        results[decay][name].append(train(name, "coupled" if name == "SGD" else decay, seed, args, splits, folder))
    report(results, args, title)


if __name__ == "__main__":
    main()
