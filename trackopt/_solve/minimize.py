"""Runs any single-agent rule on a finite sum."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import isfinite, nan
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from trackopt._data.clip import global_norm
from trackopt._data.codecs import PARAMS
from trackopt._data.leaves import checked, leaves_of, tree_of
from trackopt._data.state import State
from trackopt._data.tree import Tree
from trackopt._recipe.checks import plain, require, require_count
from trackopt._rule import Rule, layers
from trackopt._solve.bounds import Box
from trackopt._solve.finite_sum import FiniteSum
from trackopt.rules.decentralised import Decentralised
from trackopt.rules.online import Bayes

DIVERGED = 1e12  # the growth of the gradient's norm at which a run is given up


@dataclass(frozen=True)
class Result:
    """A run of `minimize`, with SciPy's names.

    Attributes:
        x: The rule's `eval_params`. After a divergence, the last finite point.
        success: Whether the full gradient's norm at `x` is under `tol`.
        message: Why the run ended.
        nit: The number of steps.
        njev: The number of calls of `grad`, those for full gradients included.
        epochs: The number of finished epochs.
        grad_norm: The Euclidean norm of the full gradient at `x`, projected if there are bounds. It is NaN if
            the run ended within an epoch.
    """

    x: Tree
    success: bool
    message: str
    nit: int
    njev: int
    epochs: int
    grad_norm: float


def minimize(
    grad: Callable[[Tree, np.ndarray], Tree],
    x0: Tree,
    *,
    n_samples: int,
    optimizer: Rule,
    batch_size: int = 32,
    epochs: int = 50,
    tol: float = 1e-6,
    seed: int | np.random.Generator | None = 0,
    bounds: Any = None,
    callback: Callable[[Result], object] | None = None,
    progress: bool = False,
    max_table_bytes: int = 2**30,
) -> Result:
    """Minimise a mean over samples, in any array library.

    Before the first epoch and after each, it takes the full gradient, a batch at a time. That decides whether
    to stop, and refreshes SARAH, SPIDER and SVRG.

    Args:
        grad: `grad(x, indices)`, the mean gradient of the samples in a NumPy array of integers.
        x0: The start: an array, or a tree of them. It is left as it is.
        n_samples: The number of samples.
        optimizer: Any rule but a decentralised one.
        batch_size: The most samples in a step. If it does not divide `n_samples`, all batches shrink alike.
        epochs: The most epochs to run. An epoch draws `n_samples`.
        tol: Stop once the full gradient's norm is under this.
        seed: For the batches.
        bounds: `(lower, upper)`, each a number, None or a tree like `x0`; or SciPy's `Bounds`.
        callback: Gets the `Result` so far after each epoch, and may raise `StopIteration` to end the run.
        progress: Show a progress bar.
        max_table_bytes: The most memory that the gradient table of SAG or SAGA may take.
    """
    _check_rule(optimizer, bounds)
    epochs = require_count("epochs", epochs, least=0)
    require("tol", plain(tol))
    leaves = checked(leaves_of(x0))
    sizes = require_count("n_samples", n_samples), require_count("batch_size", batch_size)
    data = FiniteSum(grad, leaves, optimizer, *sizes, seed)
    if data.table_bytes() > max_table_bytes:
        raise ValueError(
            f"{type(optimizer).__name__} would keep {data.table_bytes():,} bytes for {data.n_batches:,} batches, over "
            f"max_table_bytes={max_table_bytes:,}; use larger batches, or SVRG, which keeps no table"
        )
    run = _Run(optimizer, data, x0, None if bounds is None else Box(bounds, leaves), float(tol))
    result = run.assess()
    with tqdm(total=epochs, unit="epoch", disable=not progress) as bar:
        while not result.message and result.epochs < epochs:
            result = run.epoch()
            bar.set_postfix(grad_norm=f"{result.grad_norm:.3g}", refresh=False)
            bar.update()
            try:
                if callback:
                    callback(result)
            except StopIteration:
                result = replace(result, message=result.message or "The callback stopped the run.")
    ran_out = f"The gradient's norm is still {result.grad_norm:.3g} after {epochs} epochs."
    return replace(result, message=result.message or ran_out)


def _check_rule(rule: Rule, bounds: Any) -> None:
    if not isinstance(rule, Rule):
        raise TypeError(f"optimizer must be a rule such as trackopt.SAGA(lr=0.1), not {rule!r}")
    for layer in layers(rule):
        if isinstance(layer, Decentralised):
            raise ValueError(f"{type(layer).__name__} is for many agents, and minimize runs one")
        if bounds is not None and (layer.has_query_point or isinstance(layer, Bayes)):
            raise ValueError(f"{layer._name()} takes no bounds: its state assumes that no step is clipped")


class _Run:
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

    def feasible(self, x: Tree) -> Tree:
        if self.box is None:
            return x
        return tree_of(x, self.data.leaves, self.adapter.plain(self.box.project(leaves_of(x).columns[PARAMS])))

    def is_finite(self, x: Tree) -> bool:
        xp = self.adapter.xp
        return all(bool(xp.all(xp.isfinite(array))) for array in leaves_of(x).columns[PARAMS])

    def epoch(self) -> Result:
        for batch in self.data.epoch():
            grads = self.data.for_step(self.state, self.x, batch)
            with self.adapter.context(self.data.leaves.columns[PARAMS][0], inplace=True):  # keeps no graph
                state, x = self.rule.step(self.state, self.x, grads)
            if not self.is_finite(x):
                message = f"Step {self.steps + 1} was not finite: the run diverged, or grad gave NaN or inf."
                return self.result(self.rule.eval_params(self.state, self.x), message, nan)
            self.data.remember(batch, grads, self.state, state)
            self.state, self.x, self.steps = state, self.feasible(x), self.steps + 1
        self.epochs += 1
        return self.assess()

    def assess(self) -> Result:
        """Take the full gradient, to judge the run and to start or refresh the rule."""
        rule = self.rule
        point = rule.eval_params(self.state, self.x) if self.state else self.x
        full = self.data.full(point)
        norm = global_norm(self.adapter, full)
        if self.box and isfinite(norm):
            norm = global_norm(self.adapter, self.box.projected_gradient(leaves_of(point).columns[PARAMS], full))
        full_tree = tree_of(point, self.data.leaves, full) if rule.refreshes else None
        if not self.state:
            n_batches = self.data.n_batches if rule.second_gradient == "table" else None
            self.state, self.first_norm = rule.init(self.x, full_tree, n_batches=n_batches), norm
        elif rule.refreshes:
            self.state = rule.refresh(self.state, self.x, full_tree)
        if not isfinite(norm):
            return self.result(
                point, "The full gradient is not finite: the run diverged, or grad gave NaN or inf.", nan
            )
        if norm > DIVERGED * max(self.first_norm, 1):
            return self.result(point, f"The run diverged: the gradient's norm grew to {norm:.3g}. Lower lr.", norm)
        return self.result(point, "The gradient's norm is under tol." if norm < self.tol else "", norm)

    def result(self, point: Tree, message: str, norm: float) -> Result:
        return Result(point, norm < self.tol, message, self.steps, self.data.calls, self.epochs, norm)
