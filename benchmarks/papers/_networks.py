"""Small networks with their data."""

import sysconfig
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from benchmarks.papers import _image_data


class Task(NamedTuple):
    model: Callable[[], nn.Module]
    inputs: Tensor
    targets: Tensor
    batch_size: int

    def split(self, held_out: int) -> tuple[Tensor, ...]:
        """The rows that are held out, and those to train on."""
        return torch.randperm(len(self.inputs), generator=torch.Generator().manual_seed(0)).tensor_split([held_out])

    def loss(self, model: Callable[[Tensor], Tensor], rows: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        logits = model(self.inputs[rows].to(dtype) if self.inputs.is_floating_point() else self.inputs[rows])
        return nn.functional.cross_entropy(logits.float().flatten(0, -2), self.targets[rows].flatten())


class Transformer(nn.Module):
    """Of torch's own layers, as they initialise themselves."""

    def __init__(self, context: int, width: int) -> None:
        super().__init__()
        self.embed_bytes, self.embed_places = nn.Embedding(128, width), nn.Parameter(torch.randn(context, width))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True, norm_first=True) for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 128))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed_bytes(tokens) + self.embed_places
        for layer in self.layers:
            x = layer(x, nn.Transformer.generate_square_subsequent_mask(x.shape[1], dtype=x.dtype), is_causal=True)
        return self.head(x)


class GPT(nn.Module):
    """With GPT-2's small initial weights, and matrices alone: no bias, and no gain in the norms."""

    def __init__(self, context: int, width: int) -> None:
        super().__init__()
        linear = partial(nn.Linear, bias=False)
        self.embed_bytes, self.embed_places = nn.Embedding(128, width), nn.Parameter(torch.empty(context, width))
        sizes = (width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)
        self.layers = nn.ModuleList(nn.ModuleList(linear(*size) for size in sizes) for _ in range(2))
        self.norm, self.head = nn.LayerNorm(width, elementwise_affine=False), linear(width, 128)
        for weight in self.parameters():
            nn.init.normal_(weight, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed_bytes(tokens) + self.embed_places
        for project, merge, widen, narrow in self.layers:
            heads = project(self.norm(x)).unflatten(-1, (12, -1)).transpose(1, 2).chunk(3, dim=1)
            x = x + merge(nn.functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
            x = x + narrow(widen(self.norm(x)).relu())
        return self.head(self.norm(x))


class Convolutional(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Conv2d(1, 16, 3, 2, 1)
        hidden = nn.Conv2d(16, 32, 3, 2, 1), nn.Conv2d(32, 32, 3, 2, 1), nn.Sequential(nn.Flatten(), nn.Linear(512, 64))
        self.layers = nn.Sequential(*[part for layer in hidden for part in (nn.ReLU(), layer)], nn.ReLU())
        self.head = nn.Linear(64, 10)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.layers(self.embed(images)))


def perceptron() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))


def next_byte(context: int, width: int, batch_size: int, model: Callable[[int, int], nn.Module] = Transformer) -> Task:
    """On the source of Python's standard library."""
    text = b"".join(path.read_bytes() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    rows = torch.frombuffer(bytearray(text), dtype=torch.uint8).clamp(max=127).long().unfold(0, context + 1, context)
    return Task(partial(model, context, width), rows[:, :-1], rows[:, 1:], batch_size)


def fashion(folder: Path, model: Callable[[], nn.Module], batch_size: int) -> Task:
    images, labels = _image_data.load("fashion-mnist", folder, train=True)
    return Task(model, images / 255, labels, batch_size)
