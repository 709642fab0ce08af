"""Runs a rule on a user's own `grad`."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property
from itertools import pairwise
from math import isfinite, nan, prod

import numpy as np

from trackopt._functional import Paired, by_label
from trackopt._functional.structure import structure_of
from trackopt._linear.objective import least_subgradient
from trackopt._minimize.bounds import Box
from trackopt._protocol.rule import Rule, routes_of
from trackopt._runs.draws import Batches, Seed
from trackopt._runs.result import Result, verdict
from trackopt._state import tree as trees
from trackopt._state.clip import global_norm
from trackopt._state.codecs import PARAMS, arithmetic_dtype
from trackopt._state.keys import State, count_key
from trackopt._state.leaves import Leaves, check_array, checked, complex_rows, leaves_of, tree_of, view_as_real
from trackopt._state.tree import Tree
from trackopt.backends.arrays import Array, is_array
from trackopt.backends.arrays.layout import ITEMSIZE


class _Trees:
    """Takes apart and builds trees like `x0`, whose arrays are listed in the order of its leaves.

    A complex leaf is listed as pairs of reals, which is how a rule steps it.
    """

    def __init__(self, x0: Tree, leaves: Leaves) -> None:
        self.like = tree_of(x0, leaves, leaves.columns[PARAMS])
        self.structure = structure_of(self.like)
        self.adapter, self.complex_rows = leaves.adapter, complex_rows(leaves.adapter, leaves.columns[PARAMS])
        paths, own = list(leaves.paths), self.structure.paths
        self.is_in_order = paths == own
        self.positions = [{path: at for at, path in enumerate(order)} for order in (own, paths)]

    def arrays_of(self, tree: Tree) -> list[Array] | None:
        arrays: list[Array] = []
        if not self.structure.collect(tree, arrays):
            return None
        if not self.is_in_order:
            arrays = [arrays[self.positions[0][path]] for path in self.positions[1]]
        return self.as_real(arrays)

    def as_real(self, arrays: list[Array]) -> list[Array]:
        arrays = list(arrays)
        view_as_real(self.adapter, arrays, self.complex_rows)
        return arrays

    def of(self, arrays: list[Array]) -> Tree:
        arrays = list(arrays)
        for row in self.complex_rows:
            arrays[row] = self.adapter.as_complex(arrays[row])
        ordered = arrays if self.is_in_order else [arrays[self.positions[1][path]] for path in self.positions[0]]
        return self.structure.build(self.like, iter(ordered))


class FiniteSum:
    """Calls a user's `grad` for the gradients that one rule needs, and keeps SAG's or SAGA's table of them."""

    def __init__(
        self,
        grad: Callable[[Tree, np.ndarray], Tree],
        x0: Tree,
        leaves: Leaves,
        rule: Rule,
        n_samples: int,
        batch_size: int,
        seed: Seed,
        has_callback: bool,
    ) -> None:
        self.trees, self.second_gradient = _Trees(x0, leaves), rule.second_gradient
        # `grad` may reuse its buffer, so a result is copied if it is still needed when anyone could call `grad` again.
        self.copies_results = bool(self.second_gradient or rule.refreshes or has_callback)
        self.checked_kinds: list[object] = []  # the types, shapes and dtypes of a result that needed no conversion
        self.grad, self.rule, self.n_samples = grad, rule, n_samples
        self.leaves = checked(leaves.with_columns({PARAMS: self.trees.as_real(leaves.columns[PARAMS])}))
        self.batches = Batches(n_samples, batch_size, has_table=rule.second_gradient == "table", seed=seed)
        self.n_batches, self.calls = self.batches.count, 0
        # With a single batch, the last full gradient is also the next step's.
        self.last_full: list[Array] = []
        self.last_full_at: Tree = None
        self.parts = by_label(routes_of(rule), leaves)
        self.dtypes = [arithmetic_dtype(leaves.adapter.dtype_name(x)) for x in self.leaves.columns[PARAMS]]
        self.table: dict[int, Tree] = {}  # by each batch's first sample

    @cached_property
    def all_samples(self) -> np.ndarray:
        return np.arange(self.n_samples)

    def without_graph(self) -> AbstractContextManager[object]:
        """For calls of the rule. `grad` may have put its point under autograd, and the next point must be a leaf."""
        return self.leaves.adapter.context(self.leaves.columns[PARAMS][0], inplace=True)

    def table_bytes(self) -> int:
        sizes = (prod(x.shape) * ITEMSIZE[d] for x, d in zip(self.leaves.columns[PARAMS], self.dtypes, strict=True))
        return self.n_batches * sum(sizes) if self.rule.second_gradient == "table" else 0

    def epoch(self) -> list[np.ndarray]:
        if self.n_batches == 1:
            return [self.all_samples]
        draws = self.batches.epoch()
        return [draws.samples[first:last] for first, last in pairwise(draws.starts)]

    def for_step(self, state: State, x: Tree, indices: np.ndarray) -> Tree:
        """What the rule's step takes for this batch: its gradient, or a pair of gradients."""
        weight, batch = len(indices) * self.n_batches / self.n_samples, int(indices[0])
        is_known = self.n_batches == 1 and x is self.last_full_at
        g = self.trees.of(self.last_full if is_known else self._weighted(x, indices, weight))
        if self.second_gradient == "table":
            if batch not in self.table:
                zeros = map(self.leaves.adapter.zeros_like, self.leaves.columns[PARAMS], self.dtypes)
                self.table[batch] = self.trees.of(list(zeros))
            return Paired(g, self.table[batch])
        if self.second_gradient:
            with self.without_graph():
                anchor = self.rule.anchor(state, x)
            return Paired(g, self.trees.of(self._weighted(anchor, indices, weight)))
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
        if self.n_batches == 1:
            self.last_full, self.last_full_at = self._weighted(x, self.all_samples, 1.0), x
            return self.last_full
        adapter = self.leaves.adapter
        total = [adapter.zeros_like(x, adapter.widest(x)) for x in self.leaves.columns[PARAMS]]
        for indices in np.array_split(self.all_samples, self.n_batches):
            parts = self._weighted(x, indices, len(indices) / self.n_samples)
            with adapter.context(total[0], inplace=True):
                for row, part in enumerate(parts):
                    total[row] += adapter.cast(part, adapter.widest(part))
        self.last_full, self.last_full_at = list(map(adapter.cast, total, self.dtypes)), x
        return self.last_full

    def _weighted(self, x: Tree, indices: np.ndarray, weight: float) -> list[Array]:
        """The batch's gradient times `weight`."""
        self.calls += 1
        result = self.grad(x, indices.copy())
        found = self.trees.arrays_of(result)
        if found is None or _kinds(found) != self.checked_kinds:
            found = self._checked(result)
        if weight == 1 and not self.copies_results:
            return found
        with self.leaves.adapter.context(found[0], inplace=True):
            return self.leaves.adapter.plain([g * weight for g in found])

    def _checked(self, result: Tree) -> list[Array]:
        """A result of `grad` as an array for each leaf, in the dtype of its arithmetic."""
        adapter, paths = self.leaves.adapter, list(self.leaves.paths)
        trained = [path for part in self.parts.values() for path in part.paths]
        arrays = trees.match(result, "grad's result", trained, paths)
        given = dict(zip(trained, adapter.plain(arrays), strict=True))
        complex_paths = {paths[row] for row in self.trees.complex_rows}
        for path, g in given.items():
            if is_array(g) and adapter.is_complex(g) != (path in complex_paths):
                raise TypeError(f"{trees.label('the result of grad', path)} must be complex if, and only if, x0's is")
        for path, like, dtype in zip(paths, self.leaves.columns[PARAMS], self.dtypes, strict=True):
            if path not in given:  # a frozen leaf's gradient counts as zero, so that it cannot prevent success
                given[path] = adapter.zeros_like(like, dtype)
        found = self.trees.as_real([given[path] for path in paths])
        for path, g, like in zip(paths, found, self.leaves.columns[PARAMS], strict=True):
            name = trees.label("grad's result", path)
            check_array(adapter, g, name)
            if g.shape != like.shape:
                raise ValueError(f"{name} has shape {tuple(g.shape)}, but x0 has {tuple(like.shape)}")
        with adapter.context(found[0], inplace=True):
            found = list(map(adapter.cast, found, self.dtypes))
        if len(trained) == len(paths):
            self.checked_kinds = _kinds(found)
        return found


def _kinds(arrays: list[Array]) -> list[object]:
    return [(type(array), getattr(array, "shape", None), getattr(array, "dtype", None)) for array in arrays]


class WithGrad:
    """A run of a rule on a `FiniteSum`, an epoch at a time."""

    def __init__(self, rule: Rule, data: FiniteSum, state: State | None, box: Box | None, tol: float) -> None:
        self.rule, self.data, self.box, self.tol = rule, data, box, tol
        self.adapter, self.has_query_point, self.refreshes = data.leaves.adapter, rule.has_query_point, rule.refreshes
        with data.without_graph():
            self.x = self.feasible(data.trees.of(list(map(self.adapter.copy, data.leaves.columns[PARAMS]))))
        if not self.is_finite(self.x):
            raise ValueError("x0 is not finite")
        self.state: State = state or {}
        self.steps = self.epochs = 0
        self.first_norm = nan
        routes = routes_of(rule).by_label
        l1 = {path: routes[label].recipe.l1 for label, part in data.parts.items() for path in part.paths}
        self.l1 = [l1.get(path, 0.0) for path in data.leaves.paths]
        self.has_l1 = any(self.l1)
        if any(self.l1[row] for row in data.trees.complex_rows):
            raise ValueError(
                "Proximal would penalise the real and imaginary parts of a complex unknown, and not its modulus; "
                "if that is what you want, give the two parts as real unknowns"
            )
        self.result = self.assess()

    def feasible(self, x: Tree) -> Tree:
        if self.box is None:
            return x
        return self.data.trees.of(self.adapter.plain(self.box.project(self.arrays_of(x))))

    def arrays_of(self, x: Tree) -> list[Array]:
        return self.data.trees.arrays_of(x) or self.data.trees.as_real(leaves_of(x).columns[PARAMS])

    def is_finite(self, x: Tree) -> bool:
        xp, arrays = self.adapter.xp, self.arrays_of(x)
        is_surely_finite = isfinite(sum(map(self.adapter.sum_of_squares, arrays)))
        return is_surely_finite or all(bool(xp.all(xp.isfinite(array))) for array in arrays)

    def advance(self, most_epochs: int) -> Result:
        for indices in self.data.epoch():
            grads = self.data.for_step(self.state, self.x, indices)
            with self.data.without_graph():
                state, x = self.rule.step(self.state, self.x, grads)
            if not self.is_finite(x):
                message = f"Step {self.steps + 1} was not finite: the run diverged, or grad gave NaN or inf."
                return self.report(self.eval_params(), message, nan)
            if self.data.table:
                self.data.remember(int(indices[0]), grads, self.state, state)
            self.state, self.x, self.steps = state, self.feasible(x), self.steps + 1
        self.epochs += 1
        return self.assess()

    def eval_params(self) -> Tree:
        with self.data.without_graph():
            return self.rule.eval_params(self.state, self.x)

    def assess(self) -> Result:
        """Take the full gradient, to judge the run and to start or refresh the rule."""
        rule = self.rule
        point = self.eval_params() if self.state and self.has_query_point else self.x
        full = self.data.full(point)
        norm = self.norm(point, full)
        if self.refreshes and point is not self.x:
            full = self.data.full(self.x)
        full_tree = self.data.trees.of(full) if self.refreshes else None
        if not self.epochs:
            self.first_norm = norm
        if not self.state:
            n_batches = self.data.n_batches if rule.second_gradient == "table" else None
            with self.data.without_graph():
                self.state = rule.init(self.x, full_tree, n_batches=n_batches)
        elif self.refreshes:
            with self.data.without_graph():
                self.state = rule.refresh(self.state, self.x, full_tree)
        return self.report(point, verdict(norm, self.first_norm, self.tol), norm if isfinite(norm) else nan)

    def norm(self, tree: Tree, full: list[Array]) -> float:
        """How far the point is from an optimum: the norm of the least subgradient, projected if there are bounds."""
        adapter = self.adapter
        norm = global_norm(adapter, full)
        if not isfinite(norm) or not (self.box or self.has_l1):
            return norm
        least, point = [], self.arrays_of(tree)
        for x, g, l1, dtype in zip(point, full, self.l1, self.data.dtypes, strict=True):
            if l1:
                g = least_subgradient(adapter.xp, adapter.cast(x, dtype), g, adapter.scalar(l1, dtype, x))
            least.append(g)
        return global_norm(adapter, self.box.projected_gradient(point, least) if self.box else least)

    def report(self, point: Tree, message: str, norm: float) -> Result:
        return Result(
            x=point,
            success=bool(norm < self.tol),
            message=message,
            nit=self.steps,
            njev=self.data.calls,
            epochs=self.epochs,
            grad_norm=norm,
            method=self.rule._name(),
            state=self.state,
            params=self.x,
        )
