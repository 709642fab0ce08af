"""The batches of a finite sum, and the gradients that a rule needs of them."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from trackopt._data import tree as trees
from trackopt._data.codecs import PARAMS, arithmetic_dtype
from trackopt._data.leaves import Leaves, check_array, tree_of
from trackopt._data.state import State, count_key
from trackopt._data.tree import Tree
from trackopt._functional import Paired, by_label
from trackopt._rule import Rule, routes_of
from trackopt.backends.arrays import Array
from trackopt.backends.arrays.layout import ITEMSIZE


class FiniteSum:
    """Draws batches for one rule.

    Their sizes differ by one at most, and a gradient is weighted by its batch's size over the mean size. With one
    short batch at the end, that would lengthen the other steps by up to 2 times.
    """

    def __init__(
        self,
        grad: Callable[[Tree, np.ndarray], Tree],
        leaves: Leaves,
        rule: Rule,
        n_samples: int,
        batch_size: int,
        seed: Any,
    ) -> None:
        self.grad, self.leaves, self.rule, self.n_samples = grad, leaves, rule, n_samples
        self.random = np.random.default_rng(seed)
        self.n_batches = -(-n_samples // batch_size)
        self.calls = 0
        self.parts = by_label(routes_of(rule), leaves)
        self.dtypes = [arithmetic_dtype(leaves.adapter.dtype_name(x)) for x in leaves.columns[PARAMS]]
        self.table: dict[int, Tree] = {}
        self.partition: list[np.ndarray] = []

    def table_bytes(self) -> int:
        sizes = (prod(x.shape) * ITEMSIZE[d] for x, d in zip(self.leaves.columns[PARAMS], self.dtypes, strict=True))
        return self.n_batches * sum(sizes) if self.rule.second_gradient == "table" else 0

    def epoch(self) -> list[int]:
        """The numbers of the batches to step on."""
        uses_table = self.rule.second_gradient == "table"
        if not (uses_table and self.partition):
            self.partition = np.array_split(self.random.permutation(self.n_samples), self.n_batches)
        if uses_table:  # one partition for good, drawn with replacement: SAG diverges on shuffled epochs
            return self.random.integers(self.n_batches, size=self.n_batches).tolist()
        return list(range(self.n_batches))

    def for_step(self, state: State, x: Tree, batch: int) -> Tree:
        indices = self.partition[batch]
        weight = len(indices) * self.n_batches / self.n_samples
        g = tree_of(x, self.leaves, self._weighted(x, indices, weight))
        if self.rule.second_gradient == "table":
            if batch not in self.table:
                zeros = map(self.leaves.adapter.zeros_like, self.leaves.columns[PARAMS], self.dtypes)
                self.table[batch] = tree_of(x, self.leaves, list(zeros))
            return Paired(g, self.table[batch])
        if self.rule.second_gradient:
            return Paired(g, tree_of(x, self.leaves, self._weighted(self.rule.anchor(state, x), indices, weight)))
        return g

    def remember(self, batch: int, grads: Tree, before: State, after: State) -> None:
        """Enter a step's gradient in the table, but for the leaves whose step a guard has skipped."""
        if batch in self.table:
            new, entry = (trees.flatten(tree, "grads") for tree in grads)
            for label, part in self.parts.items():
                if after[count_key(label)] != before[count_key(label)]:
                    entry |= {path: new[path] for path in part.paths}
            self.table[batch] = trees.rebuild(grads.grads, entry)

    def full(self, x: Tree) -> list[Array]:
        """The mean gradient of all samples, a batch at a time, so that it needs no more memory than a step."""
        total: list[Any] = [0.0] * len(self.dtypes)
        adapter = self.leaves.adapter
        for indices in np.array_split(np.arange(self.n_samples), self.n_batches):
            parts = self._weighted(x, indices, len(indices) / self.n_samples)
            total = [adapter.cast(part, adapter.widest()) + sofar for sofar, part in zip(total, parts, strict=True)]
        return list(map(adapter.cast, total, self.dtypes))

    def _weighted(self, x: Tree, indices: np.ndarray, weight: float) -> list[Array]:
        """New arrays, so that `grad` may reuse its buffer."""
        adapter, paths = self.leaves.adapter, list(self.leaves.paths)
        self.calls += 1
        trained = [path for part in self.parts.values() for path in part.paths]
        given = dict(
            zip(trained, trees.match(self.grad(x, indices.copy()), "grad's result", trained, paths), strict=True)
        )
        starts = zip(
            paths, self.leaves.columns[PARAMS], self.dtypes, strict=True
        )  # a frozen leaf has no say in success
        found = adapter.plain([given[at] if at in given else adapter.zeros_like(x0, dtype) for at, x0, dtype in starts])
        for path, g, like in zip(paths, found, self.leaves.columns[PARAMS], strict=True):
            name = trees.label("grad's result", path)
            check_array(adapter, g, name)
            if g.shape != like.shape:
                raise ValueError(f"{name} has shape {tuple(g.shape)}, but x0 has {tuple(like.shape)}")
        with adapter.context(found[0], inplace=True):
            return adapter.plain([adapter.cast(g, dtype) * weight for g, dtype in zip(found, self.dtypes, strict=True)])
