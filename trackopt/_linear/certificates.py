"""Bounds on how far an objective is above its least value. A small gradient gives none.

Each is a duality gap. Any residuals that a loss can have, and whose gradient the penalties can balance, give a lower
bound on the objective. A gap is how far they are from the true residuals, plus how far the penalties are from that
balance.
"""

import numpy as np

from trackopt._linear.hessians import (
    MOST_WEIGHTS,
    Inverse,
    free_weights,
    hessian_cost,
    hessian_of,
    inverse_at,
    pass_cost,
)
from trackopt._linear.losses import Squared
from trackopt._linear.problem import EPS, Position, Problem

_MOST_FLATTENINGS = 4


def margin_rounding(problem: Problem, x: np.ndarray, eps: float = EPS) -> float:
    """The mean square by which rounding moves a margin, with the features as they were given."""
    (mean, variance), features = problem.features.moments, problem.features
    sizes = np.append(np.abs(mean + features.shift) + np.sqrt(variance), features.constant)
    return float(eps * (np.abs(x) @ sizes).max()) ** 2


def allowed_gap(problem: Problem, at: Position, tol: float, eps: float = EPS) -> float:
    """The largest gap that counts as success: `tol` times the minimum, or the rounding of an objective near 0."""
    null = problem.null.value
    if at.value <= 1e-8 * null or null < 1e-17:
        zero = 1e-13 * max(null, 1e-4)
        if isinstance(problem.loss, Squared):
            of_targets = eps**2 * float(np.abs(problem.targets).max()) ** 2
            zero = 64 * (min(margin_rounding(problem, at.x, eps), 1e-10 * null) + of_targets)
        if at.value <= zero and tol:
            return zero
    return tol * at.value / (1 + tol)


def penalty_gap(problem: Problem, at: Position, allowed: float) -> float:
    """The gap from the unchanged residuals, which needs a penalty. It costs a pass only if it may be `allowed`."""
    if not (problem.l1 or problem.l2):
        return at.value
    loss, curvatures = problem.loss, problem.hessian_weights(at)
    gap = _gap_of(problem, at, curvatures, np.zeros(()), problem.centred(at.gradient))
    if gap > allowed or not problem.features.constant:
        return min(gap, at.value) if gap <= allowed else at.value
    # The residuals must add up to 0, so they take the change of a Newton step on the intercept.
    weighted = problem.shares * curvatures
    of_intercept = np.diag(weighted.sum(axis=0)) - (weighted.T @ curvatures if problem.shape[0] > 1 else 0.0)
    change = loss.hessian_times(np, curvatures, -np.linalg.lstsq(of_intercept, at.gradient[:, -1], rcond=1e-13)[0])
    return _gap_after(problem, at, curvatures, change)


def support_gap(problem: Problem, at: Position, most_cost: float) -> float:
    """The gap under L1, from the residuals that a Newton step on the nonzero weights predicts."""
    used = np.flatnonzero(at.x[:, :-1].any(axis=0))
    if (len(used) + 1) * problem.shape[0] > MOST_WEIGHTS:
        return at.value
    inner, columns = problem.on(problem.features.columns(used)), np.append(used, -1)
    if hessian_cost(inner) > most_cost:
        return at.value
    x, is_intercept = at.x[:, columns], columns < 0
    curvatures = problem.hessian_weights(at)
    gradient = at.gradient[:, columns] + inner.ridge * x + problem.l1 * np.sign(x) * ~is_intercept
    hessian, step = hessian_of(inner, curvatures), np.zeros(x.shape)
    free = np.intersect1d(free_weights(inner, hessian), np.flatnonzero((x != 0) | is_intercept))
    # Any step gives a bound, so equal columns need only some damping.
    damped = hessian[free[:, None], free] + np.diag(1e-14 * hessian.diagonal()[free])
    step.reshape(-1)[free] = -np.linalg.solve(damped, gradient.reshape(-1)[free])
    return _gap_after(problem, at, curvatures, problem.loss.hessian_times(np, curvatures, inner.features.times(step)))


def _gap_after(problem: Problem, at: Position, curvatures: np.ndarray, change: np.ndarray) -> float:
    """The gap for the residuals plus `change`, if the loss can have them and they give the intercept no gradient."""
    gradient = at.gradient + problem.features.gathered(problem.shares * change)
    rounding = 1e-12 * (problem.shares.T @ np.abs(at.residuals)).max()
    if not isinstance(problem.loss, Squared):
        rounding += EPS
    is_balanced = np.abs(gradient[:, -1]).max() <= rounding
    if not is_balanced:
        return at.value
    if (problem.loss.out_of_reach(np, at.residuals, problem.targets, change) & (problem.shares > 0)).any():
        return at.value
    return min(at.value, _gap_of(problem, at, curvatures, change, problem.centred(gradient)))


def _gap_of(problem: Problem, at: Position, curvatures: np.ndarray, change: np.ndarray, gradient: np.ndarray) -> float:
    """The gap for the residuals plus `change`, which have this gradient. A `change` without axes means none."""
    l1, l2 = problem.l1, problem.l2
    x, g = at.x[:, :-1], gradient[:, :-1]

    def distance(change: np.ndarray) -> float:
        return float(problem.shares[:, 0] @ problem.loss.divergence(np, curvatures, change)) if change.ndim else 0.0

    if not l1:
        return distance(change) + float(np.square(g + l2 * x).sum()) / (2 * l2)
    penalty = l1 * float(np.abs(x).sum()) + l2 / 2 * float(np.vdot(x, x))
    along = float(np.vdot(x, g))
    # A gradient is known only to its rounding, which counts where a column is so large that it has next to no penalty.
    mean, variance = problem.features.moments
    sizes = np.abs(g) - 8 * EPS * np.sqrt((variance + mean**2) * 2 * at.value)
    shrink = l1 / max(l1, float(sizes.max(initial=0)))
    gap = distance(shrink * change - (1 - shrink) * at.residuals) + penalty + shrink * along
    if l2:
        left_to_ridge = float(np.square(np.maximum(sizes - l1, 0)).sum()) / (2 * l2)
        gap = min(gap, distance(change) + penalty + along + left_to_ridge)
    return max(gap, 0.0)


def newton_gap(problem: Problem, at: Position, inverse: Inverse, allowed: float) -> tuple[float, np.ndarray | None]:
    """The gap without L1, from the residuals that a Newton step predicts. The Hessian may be an earlier one.

    The step must leave every chance above 0. Where it does not, the loss is flat there, and may hide a long way down.
    Those terms are then dropped, which gives a lower bound too, and the step is taken anew. That step is also returned.
    """
    loss, flat, step = problem.loss, at, None
    for _ in range(_MOST_FLATTENINGS):
        assert inverse.curvatures is not None
        gradient = flat.gradient + problem.ridge * at.x
        step = -inverse.times(gradient)
        decrement = -float(np.vdot(step, gradient))
        if isinstance(loss, Squared):
            return min(decrement / 2, at.value), None
        if at.value - flat.value + decrement / 2 > allowed:
            break
        change = loss.hessian_times(np, inverse.curvatures, problem.features.times(step))
        is_out = loss.out_of_reach(np, flat.residuals, problem.targets, change) & (problem.shares > 0)
        if not is_out.any():
            divergences = loss.divergence(np, problem.hessian_weights(flat), change)
            of_loss = float(problem.shares[:, 0] @ divergences)
            of_ridge = float((step * step @ problem.ridge).sum()) / 2
            gap = at.value - flat.value + of_loss + of_ridge
            return min(max(gap, 0.0), at.value), None
        flat = problem.at(at.x, loss.flattened(np, flat.margins, problem.targets, is_out))
        if at.value - flat.value > allowed:
            return at.value, None
        inverse = inverse_at(problem, problem.hessian_weights(flat))
    return at.value, None if flat is at else step


def sample_gap(problem: Problem, at: Position, sample: Problem, rows: slice) -> float:
    """As `newton_gap`, but only these rows' residuals change. That takes no pass over the others."""
    loss, share, residuals = problem.loss, float(problem.shares[rows].sum()), at.residuals[rows]
    curvatures = loss.hessian_weights(np, residuals, sample.targets)
    inverse, (n_classes, n_columns) = inverse_at(sample, curvatures), problem.shape
    n_inputs = n_columns - 1 + problem.features.constant
    n_redundant = 0.0
    if n_classes > 1:  # softmax ignores a shift of all classes' weights, so only a ridge can pin one down
        n_redundant = problem.features.constant if problem.l2 else n_inputs
    if len(inverse.root) < n_classes * n_inputs - n_redundant:
        return at.value  # these rows cannot balance every direction
    step = -inverse.times(problem.smooth_gradient(at)) / share
    change = loss.hessian_times(np, curvatures, sample.features.times(step))
    if loss.out_of_reach(np, residuals, sample.targets, change).any():
        return at.value
    gap = sample.shares[:, 0] @ loss.divergence(np, curvatures, change) + (step * step @ problem.ridge).sum() / 2
    return min(share * float(gap), at.value)


def can_be_certified(problem: Problem) -> bool:
    return bool(problem.l1 or problem.l2) or problem.shape[0] * problem.shape[1] <= MOST_WEIGHTS


def gap_at(problem: Problem, at: Position, allowed: float) -> float:
    """The gap by any means that is worth its cost, for a method that has no Hessian of its own."""
    gap = penalty_gap(problem, at, allowed)
    if gap > allowed and problem.l1:
        return min(gap, support_gap(problem, at, most_cost=10 * pass_cost(problem)))
    is_affordable = hessian_cost(problem) < (20 * pass_cost(problem) if problem.l2 else np.inf)
    if gap > allowed and is_affordable:
        inverse = inverse_at(problem, problem.hessian_weights(at))
        gap = min(gap, newton_gap(problem, at, inverse, allowed)[0])
    return gap
