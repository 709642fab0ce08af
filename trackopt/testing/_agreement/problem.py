"""Seeded parameters and gradients in awkward shapes and layouts, the same for every library."""

from collections.abc import Callable, Mapping
from math import prod
from typing import Any

import numpy as np

from trackopt._functional import Paired
from trackopt._protocol.rule import Rule, routes_of
from trackopt._state.keys import State
from trackopt._state.tree import Tree, flatten, rebuild
from trackopt.backends.arrays import Array, to_float64
from trackopt.backends.cpu.source import CHUNK
from trackopt.testing._libraries import Library

# Each leaf's shape, and the layouts of its parameter and its gradient.
LEAVES = {
    "scalar": ((), "plain", "plain"),
    "empty": ((0, 3), "plain", "plain"),
    "one": ((1,), "plain", "plain"),
    "short": ((15,), "offset", "plain"),
    "vector": ((16,), "plain", "offset"),
    "tail": ((17,), "plain", "plain"),
    "gaps": ((17,), "gaps", "plain"),
    "transposed": ((5, 7), "transposed", "plain"),
    "both transposed": ((5, 7), "transposed", "transposed"),
    "chunks": ((CHUNK + 17,), "plain", "plain"),
}
# Without kernels there is no loop of ours to get wrong, and JAX compiles for each shape.
FEW = ("scalar", "empty", "transposed")
# For compact storage, which small tensors do not get.
CODED = {"blocks": ((33, 35), "offset", "plain"), "transposed blocks": ((33, 35), "transposed", "plain")}


class Problem:
    """One run's inputs. They are multiples of 1/64 below 4, which every dtype holds exactly."""

    def __init__(self, rule: Rule, params: Tree, few: bool, seed: int) -> None:
        self.rule, self.seed = rule, seed
        self.is_compact = any(route.recipe.is_compact for route in routes_of(rule).by_label.values())
        self.layouts: Mapping[str, Any] = {}
        if params is None:
            leaves = {name: LEAVES[name] for name in (FEW if few else LEAVES)} | (CODED if self.is_compact else {})
            self.layouts = {f"/{name}": leaf[1:] for name, leaf in leaves.items()}
            params = {name: self._draw(leaf[0], i) for i, (name, leaf) in enumerate(leaves.items())}
        self.like = params
        self.start = flatten(params, "params")
        self.shapes = {path: tuple(leaf.shape) for path, leaf in self.start.items()}
        self.size = sum(map(prod, self.shapes.values()))

    def _draw(self, shape: tuple[int, ...], *key: int) -> np.ndarray:
        return np.asarray(
            np.random.default_rng([self.seed, *key]).integers(-200, 201, shape, np.int16) / np.float32(64)
        )

    def params(self, library: Library, dtype: str) -> Tree:
        return self.tree(library, dtype, lambda path: to_float64(self.start[path]), 0)

    def gradient(self, library: Library, dtype: str, step: int, which: int = 0) -> Tree:
        places = {path: place for place, path in enumerate(self.shapes)}
        return self.tree(library, dtype, lambda path: self._draw(self.shapes[path], places[path], step + 1, which), 1)

    def grads(self, library: Library, dtype: str, step: int) -> Tree:
        g = self.gradient(library, dtype, step)
        return Paired(g, self.gradient(library, dtype, step, 1)) if self.rule.second_gradient else g

    def init(self, library: Library, dtype: str, params: Tree) -> State:
        full = self.gradient(library, dtype, 0, 2) if self.rule.refreshes else None
        return self.rule.init(params, full, n_batches=3 if self.rule.second_gradient == "table" else None)

    def tree(self, library: Library, dtype: str, values_at: Callable[[str], np.ndarray], role: int) -> Tree:
        layouts = {path: self.layouts[path][role] if self.layouts else "plain" for path in self.shapes}
        arrays = {path: laid_out(library, values_at(path), dtype, layout) for path, layout in layouts.items()}
        return rebuild(self.like, arrays)


def laid_out(library: Library, values: np.ndarray, dtype: str, layout: str) -> Array:
    """An array with these values that is a view of a larger or a transposed one."""
    if layout == "offset":
        return library.array(np.concatenate([values[:1], values]), dtype)[1:, ...]
    if layout == "gaps":
        return library.array(np.repeat(values, 2, axis=0), dtype)[::2, ...]
    if layout == "transposed":
        return library.adapter.xp.permute_dims(library.array(values.T, dtype), tuple(reversed(range(values.ndim))))
    return library.array(values, dtype)
