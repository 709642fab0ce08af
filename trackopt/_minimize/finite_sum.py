"""Runs a rule on a user's own `grad`."""

from collections.abc import Callable
from itertools import pairwise
from math import isfinite, nan, prod
from typing import Any

import numpy as np

from trackopt._functional import Paired, by_label
from trackopt._linear.objective import least_subgradient
from trackopt._minimize.bounds import Box
from trackopt._protocol.rule import Rule, routes_of
from trackopt._runs.draws import Batches
from trackopt._runs.result import Result, verdict
from trackopt._state import tree as trees
from trackopt._state.clip import global_norm
from trackopt._state.codecs import PARAMS, arithmetic_dtype
from trackopt._state.keys import State, count_key
from trackopt._state.leaves import Leaves, check_array, leaves_of, tree_of
from trackopt._state.tree import Tree
from trackopt.backends.arrays import Array
from trackopt.backends.arrays.layout import ITEMSIZE


class FiniteSum:
    """The gradients that one rule needs."""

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
        self.batches = Batches(n_samples, batch_size, rule.second_gradient == "table", seed)
        self.n_batches, self.calls = self.batches.count, 0
        self.last_full: tuple[Tree, list[Array]] = (None, [])  # with one batch, it is the next step's gradient
        self.parts = by_label(routes_of(rule), leaves)
        self.dtypes = [arithmetic_dtype(leaves.adapter.dtype_name(x)) for x in leaves.columns[PARAMS]]
        self.table: dict[int, Tree] = {}

    def table_bytes(self) -> int:
        sizes = (prod(x.shape) * ITEMSIZE[d] for x, d in zip(self.leaves.columns[PARAMS], self.dtypes, strict=True))
        return self.n_batches * sum(sizes) if self.rule.second_gradient == "table" else 0

    def epoch(self) -> list[np.ndarray]:
        draws = self.batches.epoch()
        return [draws.samples[first:last] for first, last in pairwise(draws.starts)]

    def for_step(self, state: State, x: Tree, indices: np.ndarray) -> Tree:
        weight, batch = len(indices) * self.n_batches / self.n_samples, int(indices[0])
        is_known = self.n_batches == 1 and x is self.last_full[0]
        g = tree_of(x, self.leaves, self.last_full[1] if is_known else self._weighted(x, indices, weight))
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
        self.last_full = x, list(map(adapter.cast, total, self.dtypes))
        return self.last_full[1]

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


class WithGrad:
    def __init__(self, rule: Rule, data: FiniteSum, x0: Tree, box: Box | None, tol: float) -> None:
        self.rule, self.data, self.box, self.tol = rule, data, box, tol
        self.adapter = data.leaves.adapter
        with self.adapter.context(data.leaves.columns[PARAMS][0], inplace=True):
            self.x = self.feasible(tree_of(x0, data.leaves, list(map(self.adapter.copy, data.leaves.columns[PARAMS]))))
        if not self.is_finite(self.x):
            raise ValueError("x0 is not finite")
        self.state: State = {}
        self.steps = self.epochs = 0
        self.first_norm = nan
        recipes = routes_of(rule).by_label
        l1 = {path: recipes[label].recipe.l1 for label, part in data.parts.items() for path in part.paths}
        self.l1 = [l1.get(path, 0.0) for path in data.leaves.paths]
        self.result = self.assess()

    def feasible(self, x: Tree) -> Tree:
        if self.box is None:
            return x
        return tree_of(x, self.data.leaves, self.adapter.plain(self.box.project(leaves_of(x).columns[PARAMS])))

    def is_finite(self, x: Tree) -> bool:
        xp = self.adapter.xp
        return all(bool(xp.all(xp.isfinite(array))) for array in leaves_of(x).columns[PARAMS])

    def advance(self, most_epochs: int) -> Result:
        for indices in self.data.epoch():
            grads = self.data.for_step(self.state, self.x, indices)
            with self.adapter.context(self.data.leaves.columns[PARAMS][0], inplace=True):  # keeps no graph
                state, x = self.rule.step(self.state, self.x, grads)
            if not self.is_finite(x):
                message = f"Step {self.steps + 1} was not finite: the run diverged, or grad gave NaN or inf."
                return self.report(self.rule.eval_params(self.state, self.x), message, nan)
            self.data.remember(int(indices[0]), grads, self.state, state)
            self.state, self.x, self.steps = state, self.feasible(x), self.steps + 1
        self.epochs += 1
        return self.assess()

    def assess(self) -> Result:
        """Take the full gradient, to judge the run and to start or refresh the rule."""
        rule = self.rule
        point = rule.eval_params(self.state, self.x) if self.state else self.x
        full = self.data.full(point)
        norm = self.norm(leaves_of(point).columns[PARAMS], full)
        if rule.refreshes and point is not self.x:
            full = self.data.full(self.x)
        full_tree = tree_of(point, self.data.leaves, full) if rule.refreshes else None
        if not self.state:
            n_batches = self.data.n_batches if rule.second_gradient == "table" else None
            self.state, self.first_norm = rule.init(self.x, full_tree, n_batches=n_batches), norm
        elif rule.refreshes:
            self.state = rule.refresh(self.state, self.x, full_tree)
        return self.report(point, verdict(norm, self.first_norm, self.tol), norm if isfinite(norm) else nan)

    def norm(self, point: list[Array], full: list[Array]) -> float:
        adapter = self.adapter
        if not isfinite(norm := global_norm(adapter, full)) or not (self.box or any(self.l1)):
            return norm
        for row, (x, l1) in enumerate(zip(point, self.l1, strict=True)):
            if l1:
                dtype = self.data.dtypes[row]
                least = least_subgradient(adapter.xp, adapter.cast(x, dtype), full[row], adapter.scalar(l1, dtype, x))
                full = [*full[:row], least, *full[row + 1 :]]
        return global_norm(adapter, self.box.projected_gradient(point, full) if self.box else full)

    def report(self, point: Tree, message: str, norm: float) -> Result:
        return Result(point, norm < self.tol, message, self.steps, self.data.calls, self.epochs, norm)
