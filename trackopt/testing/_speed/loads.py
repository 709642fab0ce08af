"""The shapes that optimizers are timed on."""

from collections.abc import Callable
from math import prod
from typing import NamedTuple

import numpy as np

from trackopt._state.tree import Tree, flatten, rebuild
from trackopt.backends.arrays import Array, adapter_for, is_array
from trackopt.backends.arrays.layout import ITEMSIZE
from trackopt.testing._libraries import Library

Shapes = list[tuple[int, ...]]


def _resnet34() -> Shapes:
    def convolution(inputs: int, outputs: int, side: int) -> Shapes:
        return [(outputs, inputs, side, side), (outputs,), (outputs,)]

    shapes, width = convolution(3, 64, 7), 64
    for wider, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for _ in range(blocks):
            shapes += convolution(width, wider, 3) + convolution(wider, wider, 3)
            if wider != width:
                shapes += convolution(width, wider, 1)
            width = wider
    return [*shapes, (1000, width), (1000,)]


def _gpt2() -> Shapes:
    width = 768
    norm: Shapes = [(width,), (width,)]
    attention: Shapes = [(width, 3 * width), (3 * width,), (width, width), (width,)]
    feed_forward: Shapes = [(width, 4 * width), (4 * width,), (4 * width, width), (width,)]
    return [(50257, width), (1024, width), *(norm + attention + norm + feed_forward) * 12, *norm]


def small_tensors(count: int) -> Shapes:
    return [(size,) for size in np.random.default_rng(0).integers(1000, 3001, count).tolist()]


LOADS: dict[str, Callable[[], Shapes]] = {
    "flat": lambda: [(2**25,)],
    "ResNet-34": _resnet34,
    "GPT-2": _gpt2,
    "2,000 tensors": lambda: small_tensors(2000),
    "10 values": lambda: [(10,)],
}


class Load(NamedTuple):
    """Shapes by path, in a tree like `like`, and their dtype."""

    name: str
    like: Tree
    shapes: dict[str, tuple[int, ...]]
    dtype: str

    @property
    def values(self) -> int:
        return sum(map(prod, self.shapes.values()))

    def arrays(self, library: Library, seed: int) -> list[Array]:
        """The same values in every library: multiples of 1/64, which every dtype holds, and none of them 0."""
        random = np.random.default_rng(seed)
        noise = (random.integers(1, 128, 2**16 + 1) * random.choice([-1, 1], 2**16 + 1) / 64).astype(np.float32)
        return [
            library.adapter.from_numpy(np.resize(noise, prod(s)).reshape(s), self.dtype, library.like)
            for s in self.shapes.values()
        ]

    def tree(self, library: Library, seed: int) -> Tree:
        return rebuild(self.like, dict(zip(self.shapes, self.arrays(library, seed), strict=True)))


def load_of(params: Tree, dtype: str | None, name: str = "") -> Load:
    """The load for a load's name, a list of shapes, or a tree of arrays. By default its dtype is the first array's."""
    if isinstance(params, str):
        for known, make_shapes in LOADS.items():
            if _simplified(known) == _simplified(params):
                return load_of(make_shapes(), dtype, known)
        raise ValueError(f"there is no load {params!r}; there are {', '.join(map(repr, LOADS))}")
    if hasattr(params, "__iter__") and not hasattr(params, "__len__"):  # such as a model's parameters()
        params = list(params)
    if isinstance(params, list) and all(map(_is_shape, params)):
        params = [np.broadcast_to(np.float32(0), shape) for shape in params]
    leaves = flatten(params, "params")
    if not all(map(is_array, leaves.values())) or not any(prod(x.shape) for x in leaves.values()):
        raise ValueError("params must be a load's name, a list of shapes or a tree of arrays, with at least one value")
    shapes = {path: tuple(x.shape) for path, x in leaves.items()}
    if not dtype:
        first = next(iter(leaves.values()))
        first_dtype = adapter_for(first).dtype_name(first)
        dtype = first_dtype if first_dtype in ITEMSIZE else "float32"
    count = "1 tensor" if len(shapes) == 1 else f"{len(shapes):,} tensors"
    return Load(name or count, params, shapes, dtype)


def _is_shape(value: object) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(length, int | np.integer) for length in value)


def _simplified(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))
