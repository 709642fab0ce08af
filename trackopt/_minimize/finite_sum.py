"""Runs a rule on a user's own `grad`."""

from collections.abc import Callable
from itertools import pairwise
from math import isfinite, nan, prod

import numpy as np

from trackopt._functional import Paired, by_label
from trackopt._linear.objective import least_subgradient
from trackopt._minimize.bounds import Box
from trackopt._protocol.rule import Rule, routes_of
from trackopt._runs.draws import Batches, Seed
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
    """Calls a user's `grad` for the gradients that one rule needs, and keeps SAG's or SAGA's table of them."""

    def __init__(
        self,
        grad: Callable[[Tree, np.ndarray], Tree],
        leaves: Leaves,
        rule: Rule,
        n_samples: int,
        batch_size: int,
        seed: Seed,
    ) -> None:
        self.grad, self.leaves, self.rule, self.n_samples = grad, leaves, rule, n_samples
        self.batches = Batches(n_samples, batch_size, has_table=rule.second_gradient == "table", seed=seed)
        self.n_batches, self.calls = self.batches.count, 0
        # With a single batch, the last full gradient is also the next step's.
        self.last_full: list[Array] = []
        self.last_full_at: Tree = None
        self.parts = by_label(routes_of(rule), leaves)
        self.dtypes = [arithmetic_dtype(leaves.adapter.dtype_name(x)) for x in leaves.columns[PARAMS]]
        self.table: dict[int, Tree] = {}  # by each batch's first sample

    def table_bytes(self) -> int:
        sizes = (prod(x.shape) * ITEMSIZE[d] for x, d in zip(self.leaves.columns[PARAMS], self.dtypes, strict=True))
        return self.n_batches * sum(sizes) if self.rule.second_gradient == "table" else 0

    def epoch(self) -> list[np.ndarray]:
        draws = self.batches.epoch()
        return [draws.samples[first:last] for first, last in pairwise(draws.starts)]

    def for_step(self, state: State, x: Tree, indices: np.ndarray) -> Tree:
        """What the rule's step takes for this batch: its gradient, or a pair of gradients."""
        weight, batch = len(indices) * self.n_batches / self.n_samples, int(indices[0])
        is_known = self.n_batches == 1 and x is self.last_full_at
        g = tree_of(x, self.leaves, self.last_full if is_known else self._weighted(x, indices, weight))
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
        total: list[Array] = [0.0] * len(self.dtypes)
        adapter = self.leaves.adapter
        for indices in np.array_split(np.arange(self.n_samples), self.n_batches):
            parts = self._weighted(x, indices, len(indices) / self.n_samples)
            total = [adapter.cast(part, adapter.widest()) + sofar for sofar, part in zip(total, parts, strict=True)]
        self.last_full, self.last_full_at = list(map(adapter.cast, total, self.dtypes)), x
        return self.last_full

    def _weighted(self, x: Tree, indices: np.ndarray, weight: float) -> list[Array]:
        """The batch's gradient times `weight`. The arrays are new, so that `grad` may reuse its buffer."""
        adapter, paths = self.leaves.adapter, list(self.leaves.paths)
        self.calls += 1
        trained = [path for part in self.parts.values() for path in part.paths]
        arrays = trees.match(self.grad(x, indices.copy()), "grad's result", trained, paths)
        given = dict(zip(trained, arrays, strict=True))
        for path, like, dtype in zip(paths, self.leaves.columns[PARAMS], self.dtypes, strict=True):
            if path not in given:  # a frozen leaf's gradient counts as zero, so that it cannot prevent success
                given[path] = adapter.zeros_like(like, dtype)
        found = adapter.plain([given[path] for path in paths])
        for path, g, like in zip(paths, found, self.leaves.columns[PARAMS], strict=True):
            name = trees.label("grad's result", path)
            check_array(adapter, g, name)
            if g.shape != like.shape:
                raise ValueError(f"{name} has shape {tuple(g.shape)}, but x0 has {tuple(like.shape)}")
        with adapter.context(found[0], inplace=True):
            return adapter.plain([adapter.cast(g, dtype) * weight for g, dtype in zip(found, self.dtypes, strict=True)])


class WithGrad:
    """A run of a rule on a `FiniteSum`, an epoch at a time."""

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
        routes = routes_of(rule).by_label
        l1 = {path: routes[label].recipe.l1 for label, part in data.parts.items() for path in part.paths}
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
        """How far the point is from an optimum: the norm of the least subgradient, projected if there are bounds."""
        adapter = self.adapter
        norm = global_norm(adapter, full)
        if not isfinite(norm) or not (self.box or any(self.l1)):
            return norm
        least = []
        for x, g, l1, dtype in zip(point, full, self.l1, self.data.dtypes, strict=True):
            if l1:
                g = least_subgradient(adapter.xp, adapter.cast(x, dtype), g, adapter.scalar(l1, dtype, x))
            least.append(g)
        return global_norm(adapter, self.box.projected_gradient(point, least) if self.box else least)

    def report(self, point: Tree, message: str, norm: float) -> Result:
        return Result(
            x=point,
            success=norm < self.tol,
            message=message,
            nit=self.steps,
            njev=self.data.calls,
            epochs=self.epochs,
            grad_norm=norm,
        )
