"""Newton's method, for a problem without L1.

A Hessian is taken whenever the iterations since the last have cost as much as it would. In between, L-BFGS corrects
the last one, or a cheap guess before the first. So small problems get Newton's method itself, and no large one pays
much more than it would for either method alone. `credit` is the cost that has been saved up for the next Hessian.
"""

from collections import deque
from collections.abc import Callable

import numpy as np

from trackopt._linear import certificates
from trackopt._linear.hessians import Inverse, hessian_cost, inverse_at, pass_cost
from trackopt._linear.losses import Squared
from trackopt._linear.problem import EPS, Problem
from trackopt._linear.solver import Solver

_PAIRS = 12  # that L-BFGS remembers
_ROWS_A_WEIGHT = 40  # in the sample that a tall problem starts from
_MOST_SAMPLE_TRIES = 4
_DAMPING = 1e-4  # of the objective, added to each curvature while the objective falls quickly
_MOST_IDLE = 25  # iterations whose gain is under the objective's rounding


class Newton(Solver):
    def __init__(self, problem: Problem, start: np.ndarray | None, tol: float) -> None:
        self.inverse: Inverse | None = None
        self.is_quadratic = isinstance(problem.loss, Squared)
        self.hessian_cost, self.pass_cost = hessian_cost(problem), pass_cost(problem)
        self.credit = (12 if self.is_quadratic else 3) * self.pass_cost
        self.pairs: deque[tuple[np.ndarray, np.ndarray, float]] = deque(maxlen=_PAIRS)
        self.detour: np.ndarray | None = None  # a step that a certificate has found, past terms that are flat
        self.took_detour = False
        # Without a penalty, a direction in which all samples are flat would get huge steps.
        self.is_damped = not self.is_quadratic and problem.l2 < 1e-12
        self.has_hessian = False
        self.n_tries = 0  # to certify from the sample
        self.sample: tuple[Problem, slice] | None = None
        self.first_guess: Callable[[np.ndarray], np.ndarray] | None = None
        self.guess_is_due = 0  # the iteration at which it is renewed
        super().__init__(problem, self._from_a_sample(problem) if start is None else start, tol)
        if self.at.x is problem.null.x:
            self.inverse = None

    @property
    def method(self) -> str:
        return "newton" if self.has_hessian or not self.iterations else "l-bfgs"

    @property
    def _exact_inverse(self) -> Inverse | None:
        """The last inverse, unless it is damped or comes from a sample. Only such a one can certify."""
        return None if self.inverse is None or self.inverse.curvatures is None else self.inverse

    def _from_a_sample(self, problem: Problem) -> np.ndarray | None:
        """The fit of some rows is a good start, and its Hessian nearly that of all."""
        stride = problem.features.n_rows // (_ROWS_A_WEIGHT * problem.shape[0] * problem.shape[1] + 1000)
        if stride < 4 or self.is_quadratic or not problem.shares[::stride].any():
            return None
        sample = Newton(problem.on(problem.features.every(stride), slice(None, None, stride)), None, tol=1e-2)
        while not sample.has_ended and sample.iterations < 10:
            sample.iterate()
        curvatures = sample.problem.hessian_weights(sample.at)
        if sample.hessian_cost < np.inf:
            self.inverse = inverse_at(sample.problem, curvatures)._replace(curvatures=None)
            self.credit, self.has_hessian = -2 * self.hessian_cost, True
            self.sample = sample.problem, slice(None, None, stride)
        return sample.at.x

    def _iterate(self) -> None:
        problem, at = self.problem, self.at
        is_exact = self.is_quadratic and self._exact_inverse is not None  # a quadratic's Hessian never changes
        is_fresh = is_exact or self.credit >= self.hessian_cost
        if is_fresh and not is_exact:
            self._renew()
        self.credit += self.pass_cost
        gradient = problem.smooth_gradient(at)
        detour = None if self.took_detour else self.detour  # it may be blocked, so it alternates with plain steps
        self.detour, self.took_detour = None, detour is not None
        step = -self._inverse_times(gradient) if detour is None else detour
        slope = float(np.vdot(step, gradient))
        new = problem.searched(at, step, problem.features.times(step), min(slope, 0.0))
        self.count_if_idle(new)
        if new is None:
            self.pairs.clear()
        else:
            self.at, moved = new, new.x - at.x
            change = problem.smooth_gradient(new) - gradient
            curvature = float(np.vdot(moved, change))
            if curvature > 0 and not (is_fresh and self.is_quadratic):
                self.pairs.append((moved, change, curvature))
        fell_quickly = self.at.value < 0.99 * at.value
        if is_fresh and not fell_quickly:
            self.is_damped = False
        allowed = self.allowed_gap()
        self.gap = self.at.value
        if self.gap > allowed and (-slope <= max(allowed, 4 * EPS * at.value) or (is_fresh and self.is_quadratic)):
            self._certify(allowed)
        self.is_stuck = self.n_idle > _MOST_IDLE or (self.n_idle > 2 and not certificates.can_be_certified(problem))

    def _renew(self) -> None:
        curvatures = self.problem.hessian_weights(self.at)
        if self.is_damped:
            self.inverse = inverse_at(self.problem, curvatures + _DAMPING * self.at.value)._replace(curvatures=None)
        else:
            self.inverse = inverse_at(self.problem, curvatures)
        self.has_hessian = True
        self.credit = 2 * self.pass_cost  # a Hessian that costs no more than three passes is taken every time
        self.pairs.clear()

    def _certify(self, allowed: float) -> None:
        problem = self.problem
        self.is_damped = False
        has_exact = self._exact_inverse is not None
        if self.sample is not None and self.n_tries < _MOST_SAMPLE_TRIES:
            self.n_tries += 1
            self.gap = certificates.sample_gap(problem, self.at, *self.sample)
            if self.gap < min(self.at.value, 1000 * allowed):
                return
        if not (has_exact and self.is_quadratic):
            self.gap = certificates.penalty_gap(problem, self.at, allowed)
        if self.gap <= allowed or self.hessian_cost == np.inf:
            return
        if not problem.l2 or self.hessian_cost < 4 * self.pass_cost:
            self.credit = self.hessian_cost  # nothing else will certify it, or nothing sooner
            if not has_exact:
                self._renew()
        if self._exact_inverse is not None:
            gap, self.detour = certificates.newton_gap(problem, self.at, self._exact_inverse, allowed)
            self.gap = min(self.gap, gap)

    def _inverse_times(self, gradient: np.ndarray) -> np.ndarray:
        """L-BFGS's two loops, around the last Hessian."""
        rest, shares = gradient.copy(), []
        for moved, change, curvature in reversed(self.pairs):
            shares.append(float(np.vdot(moved, rest)) / curvature)
            rest -= shares[-1] * change
        first_guess = self._cheap_guess() if self.inverse is None else self.inverse.times
        step = first_guess(rest)
        if self.pairs:
            _, change, curvature = self.pairs[-1]
            step *= curvature / (float(np.vdot(change, first_guess(change))) or curvature)
        for (moved, change, curvature), share in zip(self.pairs, reversed(shares), strict=True):
            step += (share - float(np.vdot(change, step)) / curvature) * moved
        return step

    def _cheap_guess(self) -> Callable[[np.ndarray], np.ndarray]:
        """For many classes, one Hessian for them all if that costs few passes. Otherwise the diagonal."""
        if self.first_guess is None or self.iterations >= self.guess_is_due:
            problem, shared = self.problem, self.problem.with_one_margin()
            n_passes = hessian_cost(shared) / self.pass_cost
            self.guess_is_due = 2 * self.iterations + 4
            if problem.shape[0] > 1 and n_passes < 20:
                curvatures = problem.loss.curvature(np, self.at.residuals, problem.targets)[:, None] / problem.shape[0]
                # The floor keeps a rare feature, whose few samples are all flat, from taking huge steps.
                self.first_guess = inverse_at(shared, curvatures + 0.1 * curvatures.mean()).times_each
                self.guess_is_due += int(n_passes)
            else:
                self.first_guess = self._diagonal_guess()
        return self.first_guess

    def _diagonal_guess(self) -> Callable[[np.ndarray], np.ndarray]:
        problem = self.problem
        diagonal = problem.diagonal(problem.curvature_scale(self.at))

        def times(gradient: np.ndarray) -> np.ndarray:
            step = problem.centred(gradient) / diagonal
            step[:, -1] -= step[:, :-1] @ problem.features.moments[0]
            return step

        return times
