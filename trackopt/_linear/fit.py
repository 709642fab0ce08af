"""Runs on a linear model, and the one that follows a user's rule."""

from abc import ABC, abstractmethod
from dataclasses import replace
from math import nan

import numpy as np

from trackopt._linear.model import LinearModel
from trackopt._linear.native import walk_for
from trackopt._linear.objective import Objective, Point, Units, target_units
from trackopt._linear.walk import Walk
from trackopt._protocol.rule import Rule, routes_of
from trackopt._runs.draws import Batches, Seed
from trackopt._runs.result import Result, verdict
from trackopt._state.keys import State
from trackopt.rules._amendments import Penalised


class Fit(ABC):
    """What all runs on a linear model share: the objective, the counts and the test of convergence."""

    walk: Walk

    def __init__(self, model: LinearModel, tol: float) -> None:
        self.model, self.tol = model, tol
        self.objective = Objective.of(model._design, model.l1, model.l2)
        self.units = Units.of(self.objective)
        self.target_centre, self.target_spread = target_units(model._design)
        self.steps = self.epochs = self.gradients = 0
        self.first_norm = nan

    @abstractmethod
    def advance(self, most_epochs: int) -> Result:
        """Run one epoch at least."""

    def coefficients(self, x: np.ndarray) -> np.ndarray:
        """The user's coefficients for a point in the run's own coordinates."""
        return x

    def renew_units(self, point: Point) -> None:
        self.units = Units.of(self.objective, self.objective.design.curvatures(point.residuals), self.units)

    def judged(self, point: Point) -> Result:
        norm = self.units.norm(self.objective, point) / self.target_spread
        if norm < self.tol and self.model.loss != "squared":  # an outlier whose loss is flat may have set the units
            self.renew_units(point)
            norm = self.units.norm(self.objective, point)
        if not self.epochs:
            self.first_norm = norm
        return Result(
            x=self.model._tree(self.coefficients(point.x)),
            success=norm < self.tol,
            message=verdict(norm, self.first_norm, self.tol),
            nit=self.steps,
            njev=self.gradients,
            epochs=self.epochs,
            grad_norm=norm,
            fun=point.value,
            backend=self.walk.backend,
        )

    def filled(self, state: State, slots: dict[str, np.ndarray]) -> State:
        """The state with these slots set, each from a matrix like the weights."""
        trees = {name: self.objective.design.tree(matrix) for name, matrix in slots.items()}
        arrays = {f"{name}/{key}": array for name, tree in trees.items() for key, array in tree.items()}
        return {key: arrays.get(key, array) for key, array in state.items()}  # a frozen leaf has no slots


class WithRule(Fit):
    """Runs a user's rule on the unscaled data, with the batches that `minimize` draws for any `grad`."""

    def __init__(
        self, model: LinearModel, x0: np.ndarray | None, rule: Rule, batch_size: int, tol: float, seed: Seed
    ) -> None:
        super().__init__(model, tol)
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
        self.walk = walk_for(design, self.rule, self.objective.l2 if model.l2 and not self.is_penalised else None)
        self.batches = Batches(model.n_samples, batch_size, has_table, seed)
        self.walk.expect(np.full(model.n_samples, 1 / model.n_samples), model.n_samples / self.batches.count)
        self.x = design.tree(np.zeros(()) if x0 is None else x0)
        point = self.objective.at(design.matrix(self.x))
        self.state = self.rule.init(self.x, self.full(point), n_batches=self.batches.count if has_table else None)
        if self.is_penalised:
            self.state = self.filled(self.state, {"l1": self.objective.l1, "l2": self.objective.l2})
        self.gradients = self.batches.count
        self.result = self.judged(point)

    def full(self, point: Point) -> dict[str, np.ndarray] | None:
        """The full gradient, for a rule that is refreshed from it."""
        gradient = point.gradient if self.is_penalised else point.gradient + self.objective.l2 * point.x
        return self.objective.design.tree(gradient) if self.rule.refreshes else None

    def advance(self, most_epochs: int) -> Result:
        rule, design, draws = self.rule, self.objective.design, self.batches.epoch()
        self.state, self.x = self.walk.run(self.state, self.x, draws)
        self.steps, self.epochs = self.steps + draws.steps, self.epochs + 1
        self.gradients += draws.steps * (3 if routes_of(rule).any.anchor else 2)
        point = self.objective.at(design.matrix(rule.eval_params(self.state, self.x)))
        if not np.isfinite(point.x).all():
            return replace(self.result, message=f"Epoch {self.epochs} was not finite: the run diverged. Lower lr.")
        if rule.refreshes:
            at_x = self.objective.at(design.matrix(self.x)) if rule.has_query_point else point
            self.state = rule.refresh(self.state, self.x, self.full(at_x))
        self.result = self.judged(point)
        return self.result
