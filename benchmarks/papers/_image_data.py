"""The image sets, as tensors of bytes with the channels first."""

import gzip
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

CLASSES = {"fashion-mnist": 10, "svhn": 10, "cifar10": 10, "cifar100": 100}


class Split(NamedTuple):
    images: Tensor
    labels: Tensor


def load(name: str, folder: Path, train: bool) -> Split:
    """Fashion-MNIST is read from its IDX files if `folder` has them. torchvision fetches everything else."""
    prefix = "train" if train else "t10k"
    files = [folder / f"{prefix}-{kind}-ubyte.gz" for kind in ("images-idx3", "labels-idx1")]
    if name == "fashion-mnist" and files[0].exists():
        import idx2numpy

        images, labels = (idx2numpy.convert_from_string(gzip.decompress(file.read_bytes())) for file in files)
        return Split(torch.tensor(images)[:, None], torch.tensor(labels).long())
    from torchvision import datasets

    if name == "svhn":
        data = datasets.SVHN(folder, "train" if train else "test", download=True)
        return Split(torch.as_tensor(data.data), torch.as_tensor(data.labels))
    kind = {"fashion-mnist": datasets.FashionMNIST, "cifar10": datasets.CIFAR10, "cifar100": datasets.CIFAR100}
    data = kind[name](folder, train, download=True)
    images = torch.as_tensor(data.data)
    return Split(images[:, None] if images.ndim == 3 else images.permute(0, 3, 1, 2), torch.as_tensor(data.targets))


def made_up(name: str, size: int, train: bool) -> Split:
    """Noise with the set's shapes, to try the runner."""
    random = torch.Generator().manual_seed(int(train))
    shape = (1, 28, 28) if name == "fashion-mnist" else (3, 32, 32)
    images = torch.randint(256, (size, *shape), generator=random, dtype=torch.uint8)
    return Split(images, torch.randint(CLASSES[name], (size,), generator=random))


def augmented(images: Tensor, random: torch.Generator) -> Tensor:
    """CIFAR's customary shift by up to 4 pixels, and a flip of half of the images."""
    n, _, height, width = images.shape
    padded = torch.nn.functional.pad(images, (4, 4, 4, 4))
    rows, columns = (torch.randint(9, (n, 1), generator=random) + torch.arange(size) for size in (height, width))
    columns = torch.where(torch.rand(n, 1, generator=random) < 0.5, columns, columns.flip(1))
    return padded[torch.arange(n)[:, None, None], :, rows[:, :, None], columns[:, None]].permute(0, 3, 1, 2)
