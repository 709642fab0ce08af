"""Seeded parameters and gradients in awkward shapes and layouts, the same for every library."""

from collections.abc import Callable
from math import prod
from typing import Literal, NamedTuple

import numpy as np

from trackopt._functional import Paired
from trackopt._protocol.rule import Rule, routes_of
from trackopt._state.keys import State
from trackopt._state.tree import Tree, flatten, rebuild
from trackopt.backends.arrays import Array, to_float64
from trackopt.backends.cpu.source import CHUNK
from trackopt.testing._libraries import Library

Layout = Literal["plain", "offset", "gaps", "transposed"]


class Leaf(NamedTuple):
    shape: tuple[int, ...]
    param_layout: Layout = "plain"
    grad_layout: Layout = "plain"


LEAVES = {
    "scalar": Leaf(()),
    "empty": Leaf((0, 3)),
    "one": Leaf((1,)),
    "short": Leaf((15,), param_layout="offset"),
    "vector": Leaf((16,), grad_layout="offset"),
    "tail": Leaf((17,)),
    "gaps": Leaf((17,), param_layout="gaps"),
    "transposed": Leaf((5, 7), param_layout="transposed"),
    "both transposed": Leaf((5, 7), param_layout="transposed", grad_layout="transposed"),
    "chunks": Leaf((CHUNK + 17,)),
}
# Without kernels there is no loop of ours to get wrong, and JAX compiles for each shape.
FEW_LEAVES = {name: LEAVES[name] for name in ("scalar", "empty", "transposed")}
# These are large enough for compact storage, which small tensors do not get.
COMPACT_LEAVES = {
    "blocks": Leaf((33, 35), param_layout="offset"),
    "transposed blocks": Leaf((33, 35), param_layout="transposed"),
}


class Problem:
    """One run's inputs. They are multiples of 1/64 below 4, which every dtype holds exactly.

    Args:
        params: A user's own parameters, or None for `LEAVES`.
        few: Take `FEW_LEAVES` in place of `LEAVES`.
    """

    def __init__(self, rule: Rule, params: Tree, few: bool, seed: int) -> None:
        self.rule, self.seed = rule, seed
        self.is_compact = any(route.recipe.is_compact for route in routes_of(rule).by_label.values())
        leaves: dict[str, Leaf] = {}
        if params is None:
            leaves |= FEW_LEAVES if few else LEAVES
            if self.is_compact:
                leaves |= COMPACT_LEAVES
            params = {name: self._draw(leaf.shape, number) for number, (name, leaf) in enumerate(leaves.items())}
            if not _takes(rule, params):  # such as a rule for matrices
                params = {name: x for name, x in params.items() if _takes(rule, {name: x})} or params
        self.param_layouts = {f"/{name}": leaf.param_layout for name, leaf in leaves.items()}
        self.grad_layouts = {f"/{name}": leaf.grad_layout for name, leaf in leaves.items()}
        self.like = params
        self.start = flatten(params, "params")
        self.shapes = {path: tuple(leaf.shape) for path, leaf in self.start.items()}
        self.size = sum(map(prod, self.shapes.values()))

    def params(self, library: Library, dtype: str) -> Tree:
        return self.copy_params(library, dtype, self.start)

    def copy_params(self, library: Library, dtype: str, by_path: dict[str, Array]) -> Tree:
        """Parameters with these values, in the problem's own layouts. A sum's last bits depend on those."""
        return self.tree(library, dtype, lambda path: to_float64(by_path[path]), self.param_layouts)

    def gradient(self, library: Library, dtype: str, step: int, stream: int = 0) -> Tree:
        """A random tree like the parameters. Each `stream` gives other values for the same step."""
        numbers = {path: number for number, path in enumerate(self.shapes)}

        def values_at(path: str) -> np.ndarray:
            return self._draw(self.shapes[path], numbers[path], step + 1, stream)

        return self.tree(library, dtype, values_at, self.grad_layouts)

    def grads(self, library: Library, dtype: str, step: int) -> Tree:
        """What the rule's step takes: a gradient, or a pair of them."""
        g = self.gradient(library, dtype, step)
        return Paired(g, self.gradient(library, dtype, step, stream=1)) if self.rule.second_gradient else g

    def init(self, library: Library, dtype: str, params: Tree) -> State:
        return first_state(self.rule, params, lambda: self.gradient(library, dtype, step=0, stream=2))

    def _draw(self, shape: tuple[int, ...], *key: int) -> np.ndarray:
        return drawn(shape, self.seed, *key)

    def tree(
        self, library: Library, dtype: str, values_at: Callable[[str], np.ndarray], layouts: dict[str, Layout]
    ) -> Tree:
        arrays = {path: laid_out(library, values_at(path), dtype, layouts.get(path, "plain")) for path in self.shapes}
        return rebuild(self.like, arrays)


def first_state(rule: Rule, params: Tree, full_gradient: Callable[[], Tree]) -> State:
    """`init`, with whatever else this rule needs for it."""
    full = full_gradient() if rule.refreshes else None
    return rule.init(params, full, n_batches=3 if rule.second_gradient == "table" else None)


def _takes(rule: Rule, params: Tree) -> bool:
    try:
        first_state(rule, params, lambda: params)
    except ValueError:
        return False
    return True


def drawn(shape: tuple[int, ...], *key: int) -> np.ndarray:
    return np.asarray(np.random.default_rng(key).integers(-200, 201, shape, np.int16) / np.float32(64))


def laid_out(library: Library, values: np.ndarray, dtype: str, layout: Layout) -> Array:
    """An array with these values that is a view of a larger or a transposed one."""
    if layout == "offset":
        return library.array(np.concatenate([values[:1], values]), dtype)[1:, ...]
    if layout == "gaps":
        return library.array(np.repeat(values, 2, axis=0), dtype)[::2, ...]
    if layout == "transposed":
        return library.adapter.xp.permute_dims(library.array(values.T, dtype), tuple(reversed(range(values.ndim))))
    return library.array(values, dtype)
