"""Proximal Newton's method on a growing set of features, for a problem with L1."""

from math import prod

import numpy as np

from trackopt._linear import certificates
from trackopt._linear.hessians import MOST_WEIGHTS, free_weights, hessian_cost, hessian_of, pass_cost
from trackopt._linear.losses import Squared
from trackopt._linear.problem import Problem
from trackopt._linear.quadratic import least_of_quadratic
from trackopt._linear.solver import Solver

_LEAST_ADDED = 32
_MOST_IDLE = 10  # iterations whose gain is under the objective's rounding


class WorkingSets(Solver):
    """`has_outgrown` says that it is stuck because too many weights are not 0."""

    def __init__(self, problem: Problem, start: np.ndarray | None, tol: float) -> None:
        super().__init__(problem, start, tol)
        self.chosen = np.zeros(0, np.int64)
        self.has_outgrown = False
        self.inner: Problem | None = None
        self.hessian: np.ndarray | None = None

    @property
    def method(self) -> str:
        return "working sets"

    def _choose(self) -> None:
        """The features in use, and as many again of those that come nearest to entering, or go furthest past it."""
        problem, at = self.problem, self.at
        is_used = at.x[:, :-1].any(axis=0)
        excess = np.abs(problem.centred(at.gradient)[:, :-1]).max(axis=0) - problem.l1
        is_wanted = is_used | (excess > 0)
        has_all = self.inner is not None and is_wanted[self.chosen].sum() == is_wanted.sum()
        if has_all and (isinstance(problem.loss, Squared) or len(self.chosen) < 1.3 * is_wanted.sum() + _LEAST_ADDED):
            return
        n_used = int(is_used.sum())
        n_wanted = min(int(is_wanted.sum()) + _LEAST_ADDED, n_used + max(n_used, _LEAST_ADDED))
        size = min(n_wanted, MOST_WEIGHTS // problem.shape[0] - 1)
        self.has_outgrown = size <= n_used and size < len(excess)
        ranks = np.where(is_used, -np.inf, -excess / np.sqrt(np.maximum(problem.features.moments[1], 1e-300)))
        is_nearly_all = size >= 0.8 * len(excess)
        is_all_cheap = is_wanted.sum() > len(excess) / 2 and hessian_cost(problem) < 8 * pass_cost(problem)
        takes_all = (is_nearly_all or is_all_cheap) and prod(problem.shape) <= MOST_WEIGHTS
        self.chosen = np.arange(len(excess)) if takes_all else np.sort(np.argpartition(ranks, size)[:size])
        self.inner, self.hessian = problem.on(problem.features.columns(self.chosen)), None

    def _iterate(self) -> None:
        self._choose()
        problem, inner, at = self.problem, self.inner, self.at
        assert inner is not None
        if self.has_outgrown:
            self.is_stuck = True
            return
        if self.hessian is None or not isinstance(problem.loss, Squared):
            self.hessian = hessian_of(inner, problem.hessian_weights(at))
        columns = np.append(self.chosen, -1)
        x = at.x[:, columns]
        gradient = at.gradient[:, columns] + inner.ridge * x
        target = _least_of_model(inner, self.hessian, x, gradient)
        step = np.zeros(problem.shape)
        step[:, columns] = target - x
        slope = float(np.vdot(gradient, target - x) + problem.l1 * (np.abs(target) - np.abs(x))[:, :-1].sum())
        new = problem.searched(at, step, inner.features.times(target - x), min(slope, 0.0))
        self.count_if_idle(new)
        if new is not None:
            self.at = new
        self.is_stuck = self.n_idle > _MOST_IDLE
        allowed = self.allowed_gap()
        self.gap = certificates.penalty_gap(problem, self.at, allowed)
        if self.gap > allowed and -slope < 1e-6 * allowed:  # it has converged, but the gradient's rounding hides that
            self.gap = min(self.gap, certificates.support_gap(problem, self.at, np.inf))


def _least_of_model(problem: Problem, hessian: np.ndarray, x: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """Minimise the quadratic model around `x`, with L1. Solving for the intercepts first centres the features."""
    free, target, gradient = free_weights(problem, hessian), x.reshape(-1).copy(), gradient.reshape(-1)
    is_intercept = free % problem.shape[1] == problem.shape[1] - 1
    weights, intercepts = free[~is_intercept], free[is_intercept]
    coupling = hessian[intercepts[:, None], weights]
    solved = np.linalg.solve(
        hessian[intercepts[:, None], intercepts], np.column_stack([coupling, gradient[intercepts]])
    )
    reduced = hessian[weights[:, None], weights] - coupling.T @ solved[:, :-1]
    # It keeps the model strictly convex, where there are more weights than samples or equal columns.
    reduced.reshape(-1)[:: len(weights) + 1] += 1e-13 * hessian.diagonal()[weights]
    before = target[weights]
    target.reshape(x.shape)[:, :-1] = 0  # a weight that is not free only adds to the penalty
    rest = 0.0 if isinstance(problem.loss, Squared) else 1e-3  # the model of another loss is rough anyway
    reduced_gradient = gradient[weights] - coupling.T @ solved[:, -1]
    target[weights] = least_of_quadratic(reduced, reduced_gradient, before, problem.l1, rest)
    target[intercepts] -= solved[:, -1] + solved[:, :-1] @ (target[weights] - before)
    return target.reshape(x.shape)
