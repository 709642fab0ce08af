"""The shapes that optimizers are timed on."""

import numpy as np

from benchmarks.papers._image_models import resnet34

Shapes = list[tuple[int, ...]]
LOADS = ("flat", "ResNet-34", "GPT-2", "2,000 tensors", "10 values")
# Ten times fewer values, or more tensors, than another load.
SCALED = {"flat / 10": "flat", "20,000 tensors": "2,000 tensors"}


def shapes_of(load: str, device: str) -> Shapes:
    if load.startswith("flat"):
        return [(2 ** (25 if device == "cpu" else 28) // (10 if load in SCALED else 1),)]
    if load.endswith("tensors"):
        count = int(load.split()[0].replace(",", ""))
        return [(size,) for size in np.random.default_rng(0).integers(1000, 3001, count).tolist()]
    if load == "ResNet-34":
        return [tuple(param.shape) for param in resnet34(1000).parameters()]
    return {"GPT-2": _gpt2_small(), "10 values": [(10,)]}[load]


def _gpt2_small() -> Shapes:
    width = 768
    norm: Shapes = [(width,), (width,)]
    attention: Shapes = [(width, 3 * width), (3 * width,), (width, width), (width,)]
    feed_forward: Shapes = [(width, 4 * width), (4 * width,), (4 * width, width), (width,)]
    return [(50257, width), (1024, width), *(norm + attention + norm + feed_forward) * 12, *norm]
