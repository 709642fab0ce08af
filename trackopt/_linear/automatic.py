"""SAGA with no settings from the user, for large sparse or multiclass problems.

It works in rounds of a few epochs. Each starts from the full gradient, which also tells each sample's curvature,
and so how often to draw it and how long a step may be. Momentum from round to round serves ill-conditioned data.
"""

from math import ceil, inf

import numpy as np

from trackopt._linear.data import is_sparse
from trackopt._linear.design import Design, with_values
from trackopt._linear.fit import Fit
from trackopt._linear.losses import Softmax
from trackopt._linear.native import NativeWalk
from trackopt._linear.objective import Objective, Point, Units
from trackopt._linear.problem import EPS
from trackopt._linear.reports import Report
from trackopt._runs.draws import Seed, by_importance
from trackopt._runs.result import Result
from trackopt.rules._amendments import Penalised
from trackopt.rules.two_gradients import SAGA

EPOCHS_A_ROUND = 2
# A round visits at least this many weights, so that its native loop takes as long as the Python around it.
VISITS_A_ROUND = 200_000
EVEN_SHARE = 0.5  # the share of the draws that do not follow the curvature
SAMPLES_A_FEATURE = 10
NEAR_ENTERING = 0.7  # of l1. A sparse feature whose gradient is under that is set aside for now.
FIRST_SCREENING = 8  # epochs
ROUNDS_A_SCALE = 24  # after which the scales are compared with the curvature that has been met


def _scales(units: Units, weights: np.ndarray) -> np.ndarray:
    """Factors that level the curvatures, as far as there are samples for it.

    Levelling all of a million rare features would leave each a millionth of a step. So only the largest are lowered.
    """
    rising = np.sort(units.curvature[~units.is_constant])
    # For each level, the sum of the curvatures once the larger ones have been lowered to it.
    totals = np.cumsum(rising) + rising * np.arange(len(rising))[::-1]
    has_enough_samples = np.count_nonzero(weights) * rising >= SAMPLES_A_FEATURE * totals
    if has_enough_samples.any():
        level = rising[np.argmax(has_enough_samples)]
    elif len(rising):
        level = rising[-1]
    else:
        level = 1.0
    return np.maximum(units.curvature, level) ** -0.5


def _standardised(design: Design, units: Units, scales: np.ndarray) -> Design:
    n_features = design.features.shape[1]
    X, factors = design.centred(units.centre[:n_features]), (scales * ~units.is_constant)[:n_features]
    if is_sparse(X):
        X = with_values(X, X.data * factors[X.indices])
    else:
        X *= factors
    return design._replace(features=X, constant=design.constant * float(scales[-1]))


class Automatic(Fit):
    """It steps on single samples in the native loop. `start` is in the coordinates of a `Problem`."""

    method = "saga"
    walk: NativeWalk

    def __init__(self, report: Report, start: np.ndarray | None, seed: Seed) -> None:
        design, problem = report.model._given.for_the_native_loop(), report.problem
        super().__init__(report, design)
        self.random, self.steps_an_epoch = np.random.default_rng(seed), len(design.weights)
        visits = design.shape[0] * (problem.features.n_values + self.steps_an_epoch)
        self.round = max(EPOCHS_A_ROUND, ceil(VISITS_A_ROUND / visits))  # its length in epochs
        self.epochs_left = 0  # of this round
        self.whole = design  # with all features
        self.kept = np.arange(design.shape[1])  # the columns that screening has not set aside
        self.original = self.objective  # on the kept columns, in the user's units
        self.screened_at = FIRST_SCREENING // 2
        self.standardise(self.units, problem.for_users(problem.null.x if start is None else problem.start(start).x))
        self.gradients = self.steps_an_epoch
        self.result = self.judged(self.start)

    def standardise(self, units: Units, x: np.ndarray) -> None:
        """Start afresh from these coefficients, in these units."""
        original = self.original
        self.scales, self.centre = _scales(units, original.design.weights), units.centre
        design = _standardised(original.design, units, self.scales)
        self.objective = Objective(design, original.l1 * self.scales, original.l2 * self.scales**2)
        self.units = self.levelled = units._replace(centre=np.zeros(1), curvature=units.curvature * self.scales**2)
        X = design.features
        squares = with_values(X, X.data**2).sum(axis=1) if is_sparse(X) else np.vecdot(X, X)
        self.lengths = squares + design.constant**2
        # The step size is folded into the gradients and the penalties, so that one rule serves every round.
        rule = Penalised(SAGA(1.0))
        self.x = design.tree(np.zeros(()))
        self.state = rule.init(self.x, n_batches=len(self.lengths))
        self.walk = NativeWalk(design, rule)
        start = x.copy()
        start[:, -1] += x @ units.centre
        self.start = self.objective.at(start * ~units.is_constant / self.scales)
        self.previous = self.start.x  # where the last round ended, before momentum
        self.streak = 0  # rounds in a row that kept their direction, which sets the momentum
        self.caution = 1.0  # divides the step size, and doubles after a round that made things worse
        self.lr = inf

    def follow_curvature(self) -> None:
        """Standardise anew if the curvature that has been met asks for scales that are ten times off."""
        if self.epochs and self.epochs % (ROUNDS_A_SCALE * self.round) == 0 and self.model.loss != "squared":
            self.renew_units(self.start)
        if self.units is not self.levelled:
            units = self.levelled = self.units
            wanted = _scales(units._replace(curvature=units.curvature / self.scales**2), self.original.design.weights)
            if np.ptp(np.log10(wanted / self.scales)[~units.is_constant]) > 1:
                units = Units.of(self.original, self.objective.design.curvatures(self.start.residuals), units)
                self.standardise(units, self.kept_coefficients(self.start.x))

    def screen(self) -> None:
        """Under L1, go on with the sparse features that are in use or nearly so. Certificates still see them all."""
        is_due = self.epochs >= 2 * self.screened_at or self.last_try_epochs > self.screened_at
        if not (is_due and self.model.l1 and is_sparse(self.whole.features)):
            return
        self.screened_at = self.epochs
        x, n_features = self.coefficients(self.start.x), self.model.n_features
        pulls = np.abs(self.problem.at(self.problem.from_users(x)).gradient[:, :n_features]).max(axis=0) / self.model.l1
        wanted = np.flatnonzero((pulls > NEAR_ENTERING) | x[:, :n_features].any(axis=0))
        is_much_smaller = 0 < len(wanted) < len(self.kept) / 2
        if is_much_smaller or not np.isin(np.flatnonzero(pulls > 1), self.kept).all():  # or one must come back
            design = self.whole._replace(features=self.whole.features[:, wanted])
            self.kept = np.append(wanted, np.arange(n_features, x.shape[1]))
            self.original = Objective.of(design, self.model.l1, self.model.l2)
            self.standardise(Units.of(self.original), x[:, self.kept])

    def coefficients(self, x: np.ndarray) -> np.ndarray:
        whole = np.zeros(self.whole.shape)
        whole[:, self.kept] = self.kept_coefficients(x)
        return whole

    def kept_coefficients(self, x: np.ndarray) -> np.ndarray:
        x = x * self.scales
        if self.model.intercept:
            x[:, -1] -= x @ self.centre
            if isinstance(self.objective.design.loss, Softmax):
                x[:, -1] -= x[:, -1].mean()
        return x

    def advance(self, most_epochs: int) -> Result:
        if not self.epochs_left:
            self.screen()
            self.follow_curvature()
            self.begin_round()
        epochs = min(self.epochs_left, most_epochs)
        first = (self.round - self.epochs_left) * self.steps_an_epoch
        draws = self.draws.part(first, first + epochs * self.steps_an_epoch)
        self.state, self.x = self.walk.run(self.state, self.x, draws)
        self.epochs_left -= epochs
        self.epochs += epochs
        self.steps += draws.steps
        self.gradients += draws.steps + self.steps_an_epoch
        end = self.objective.design.matrix(self.x)
        point = self.objective.at(end) if self.epochs_left else self.end_round(end)
        return self.judged(point if point.value <= self.start.value else self.start)

    def begin_round(self) -> None:
        objective, design, start = self.objective, self.objective.design, self.start
        curvatures = design.curvatures(start.residuals)
        smoothness = self.lengths * curvatures
        # A sample far out, whose loss is flat, must not take the others' draws.
        even = design.weights * np.minimum(self.lengths, 10 * smoothness.sum() / curvatures.sum())
        chances = EVEN_SHARE * even / even.sum() + (1 - EVEN_SHARE) * smoothness / smoothness.sum()
        bound = smoothness.mean() / (1 - EVEN_SHARE)  # on any draw's smoothness, with its weight
        self.lr = min(2 * self.lr, 1 / (bound * self.caution))
        draws = by_importance(self.random, chances, self.round * self.steps_an_epoch)
        self.draws = draws._replace(weights=self.lr * draws.weights)
        self.epochs_left = self.round
        self.x = design.tree(start.x)
        self.walk.expect(chances, batch_size=1)
        self.walk.table = start.residuals.copy()
        slots = {"l1": objective.l1, "l2": objective.l2, "rule.mean": start.gradient}
        self.state = self.filled(self.state, {name: self.lr * matrix for name, matrix in slots.items()})

    def end_round(self, end: np.ndarray) -> Point:
        """Choose where the next round starts. It is never a worse point than this one's start."""
        start, move = self.start, end - self.previous
        self.streak = self.streak + 1 if np.vdot(end - start.x, move) > 0 else 0
        ceiling = start.value + 100 * EPS * abs(start.value)
        if self.streak > 1:
            ahead = end + (self.streak - 1) / (self.streak + 2) * move
            if self.model.l1:  # momentum must not carry a penalised weight past 0
                ahead[(ahead * end <= 0) & (self.objective.l1 > 0)] = 0
            point = self.objective.at(ahead)
            if point.value <= ceiling:
                self.start, self.previous = point, end
                return point
            self.streak = 0
        point = self.objective.at(end)
        if point.value <= ceiling:
            self.start, self.caution = point, max(1.0, self.caution * 0.9)
        else:
            self.streak, self.caution = 0, 2 * self.caution
        self.previous = self.start.x
        return self.start
