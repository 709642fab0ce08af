"""Runs on a linear model, and the one that follows a user's rule."""

from abc import ABC, abstractmethod
from dataclasses import replace
from math import inf, nan

import numpy as np

from trackopt._linear import certificates
from trackopt._linear.design import Design, as_state
from trackopt._linear.native import walk_for
from trackopt._linear.objective import Objective, Point, Units, target_spread
from trackopt._linear.reports import Report
from trackopt._linear.walk import Walk
from trackopt._protocol.rule import Rule, routes_of
from trackopt._runs.draws import Batches, Seed
from trackopt._runs.result import Result, verdict
from trackopt._state.keys import State
from trackopt.rules._amendments import Penalised


class Fit(ABC):
    """What the runs that step on samples share: the objective, the counts and the test of convergence."""

    walk: Walk
    method: str

    def __init__(self, report: Report, design: Design) -> None:
        self.report, self.model, self.problem, self.tol = report, report.model, report.problem, report.tol
        self.objective = Objective.of(design, self.model.l1, self.model.l2)
        self.units = Units.of(self.objective)
        self.target_spread = target_spread(design)
        self.steps = self.epochs = self.gradients = 0
        self.first_norm = nan
        self.last_try_norm, self.last_try_epochs = inf, 0  # when a certificate last failed

    @abstractmethod
    def advance(self, most_epochs: int) -> Result:
        """Run one epoch at least."""

    def coefficients(self, x: np.ndarray) -> np.ndarray:
        """The user's coefficients for a point in the run's own coordinates."""
        return x

    def renew_units(self, point: Point) -> None:
        self.units = Units.of(self.objective, self.objective.design.curvatures(point.residuals), self.units)

    def is_worth_certifying(self, point: Point, norm: float) -> bool:
        """The gap is about half the squared norm, or more. A certificate costs some passes, so tries are spaced out."""
        is_near = (norm * self.target_spread) ** 2 <= 2 * self.tol * point.value
        is_due = norm < self.last_try_norm / 2 or self.epochs > 1.5 * self.last_try_epochs
        return bool(self.tol) and is_due and (is_near or point.value <= 1e-13 * self.problem.null.value)

    def judged(self, point: Point) -> Result:
        problem, x = self.problem, self.coefficients(point.x)
        norm = self.units.norm(self.objective, point) / self.target_spread
        if not self.epochs:
            self.first_norm = norm
        message = verdict(norm, self.first_norm, tol=0.0)
        result = Result(
            x=self.model._tree(x),
            success=False,
            message=message,
            nit=self.steps,
            njev=self.gradients,
            epochs=self.epochs,
            grad_norm=norm,
            fun=point.value,
            backend=self.walk.backend,
            method=self.method,
        )
        if not self.is_worth_certifying(point, norm):
            return replace(result, gap=point.value)
        self.last_try_norm, self.last_try_epochs = norm, self.epochs
        at = problem.at(problem.from_users(x))
        gap = certificates.gap_at(problem, at, certificates.allowed_gap(problem, at, self.tol))
        has_ended = norm < self.tol and not certificates.can_be_certified(problem)
        result = self.report.concluded(result, x, at, gap, has_ended)
        if not result.message and gap >= at.value and self.model.loss != "squared":
            self.renew_units(point)  # an outlier whose loss is flat may have set them
        return result

    def filled(self, state: State, slots: dict[str, np.ndarray]) -> State:
        """The state with these slots set, each from a matrix like the weights."""
        arrays = as_state({name: self.objective.design.tree(matrix) for name, matrix in slots.items()})
        return {key: arrays.get(key, array) for key, array in state.items()}  # a frozen leaf has no slots


class WithRule(Fit):
    """Runs a user's rule on the unscaled data, with the batches that `minimize` draws for any `grad`."""

    def __init__(
        self, report: Report, x0: np.ndarray | None, state: State | None, rule: Rule, batch_size: int, seed: Seed
    ) -> None:
        model, self.method = report.model, rule._name()
        super().__init__(report, model._design)
        design, recipes = model._design, [route.recipe for route in routes_of(rule).by_label.values()]
        is_descent, has_table = rule.is_descent, rule.second_gradient == "table"
        if any(recipe.l1 for recipe in recipes):
            raise ValueError("give l1 to the LinearModel, and its rule without Proximal")
        if model.l1 and not is_descent:
            raise ValueError(
                f"{rule._name()} cannot fit an l1 penalty: use SGD without momentum, SAGA, SVRG or no optimizer"
            )
        if has_table and model.l2 and routes_of(rule).any.estimated_at() is None:
            raise ValueError(f"{rule._name()} cannot fit an l2 penalty: it has no Gradient pass for its estimate")
        self.is_penalised = bool(model.l1 or (has_table and model.l2) or (is_descent and rule.second_gradient))
        self.rule = Penalised(rule) if self.is_penalised else rule
        ridge = self.objective.l2 if model.l2 and not self.is_penalised else None
        self.walk = walk_for(design, self.rule, ridge)
        self.batches = Batches(model.n_samples, batch_size, has_table, seed)
        self.walk.expect(np.full(model.n_samples, 1 / model.n_samples), model.n_samples / self.batches.count)
        self.x = design.tree(np.zeros(()) if x0 is None else x0)
        point = self.objective.at(design.matrix(self.x))
        full = self.full(point)
        n_batches = self.batches.count if has_table else None
        self.state = self.rule.init(self.x, full, n_batches=n_batches)
        self.users_state = rule.init(self.x, full, n_batches=n_batches) if self.is_penalised else self.state
        # `Penalised` prefixes the keys of the user's rule, so map each key here to the one that the user knows.
        keys = {key: key.replace("rule.", "", 1) if self.is_penalised else key for key in self.state}
        self.users_keys = {key: theirs for key, theirs in keys.items() if theirs in self.users_state}
        if state is not None:
            self.state = self.state | {key: state[theirs] for key, theirs in self.users_keys.items()}
        if self.is_penalised:
            self.state = self.filled(self.state, {"l1": self.objective.l1, "l2": self.objective.l2})
        self.gradients = self.batches.count
        self.result = self.judged(point)

    def judged(self, point: Point) -> Result:
        state = self.users_state | {theirs: self.state[key] for key, theirs in self.users_keys.items()}
        return replace(super().judged(point), state=state, params=self.x)

    def full(self, point: Point) -> dict[str, np.ndarray] | None:
        """The full gradient, for a rule that is refreshed from it."""
        gradient = point.gradient if self.is_penalised else point.gradient + self.objective.l2 * point.x
        return self.objective.design.tree(gradient) if self.rule.refreshes else None

    def advance(self, most_epochs: int) -> Result:
        rule, design, draws = self.rule, self.objective.design, self.batches.epoch()
        self.state, self.x = self.walk.run(self.state, self.x, draws)
        self.steps, self.epochs = self.steps + draws.steps, self.epochs + 1
        # Each batch counts once for its step, once for the epoch's full gradient, and once more for any anchor.
        self.gradients += draws.steps * (3 if routes_of(rule).any.anchor else 2)
        point = self.objective.at(design.matrix(rule.eval_params(self.state, self.x)))
        if not np.isfinite(point.x).all():
            return replace(self.result, message=f"Epoch {self.epochs} was not finite: the run diverged. Lower lr.")
        if rule.refreshes:
            at_x = self.objective.at(design.matrix(self.x)) if rule.has_query_point else point
            self.state = rule.refresh(self.state, self.x, self.full(at_x))
        self.result = self.judged(point)
        return self.result
