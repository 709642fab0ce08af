"""Chooses the method for a linear model, and reports on a direct one."""

from dataclasses import replace

import numpy as np

from trackopt._linear.automatic import Automatic
from trackopt._linear.hessians import MOST_WEIGHTS
from trackopt._linear.newton import Newton
from trackopt._linear.problem import Problem
from trackopt._linear.reports import Report
from trackopt._linear.row_span import RowSpan
from trackopt._linear.solver import Solver
from trackopt._linear.working_sets import WorkingSets
from trackopt._runs.draws import Seed
from trackopt._runs.result import Result
from trackopt.backends.arrays import NUMPY

_LARGE = 2000  # weights, or samples, beyond which a matrix of their pairs is slower than many passes


def solver_for(problem: Problem) -> type[Solver] | None:
    """The direct method that suits the problem, or None where SAGA is quicker."""
    features, (n_classes, n_columns) = problem.features, problem.shape
    n_rows, n_weights = features.n_rows, n_classes * n_columns
    is_large = n_weights > _LARGE and n_rows * (n_classes if problem.l1 else 1) > _LARGE
    suits_saga = is_large and features.adapter is NUMPY and (features.is_sparse or n_classes > 1)
    if features.is_sparse and suits_saga:  # it draws a long row more often, so a few of those make its epochs slow
        lengths = np.diff(features.X.indptr).astype(np.float64)
        suits_saga = lengths @ lengths * n_rows < 10 * features.n_values**2
    if problem.l1:
        if suits_saga:
            n_entering = np.count_nonzero(np.abs(problem.start(None).gradient) > problem.l1)
            suits_saga = n_entering > _LARGE // 2
        return None if suits_saga else WorkingSets
    if not problem.l2:
        most_rows = MOST_WEIGHTS - 1
    elif features.is_sparse:
        most_rows = _LARGE // 2
    else:
        most_rows = _LARGE
    if n_columns > 1.2 * n_rows and n_rows <= most_rows and n_rows * n_columns < 2**28:
        return RowSpan
    return None if suits_saga and problem.l2 else Newton


class Direct:
    """A run of a `Solver`, as `minimize` drives it. Its epochs are iterations."""

    def __init__(self, report: Report, solver: Solver, seed: Seed) -> None:
        self.report, self.solver, self.seed = report, solver, seed
        self.successor: Automatic | None = None

    @property
    def result(self) -> Result:
        model, problem, solver = self.report.model, self.report.problem, self.solver
        at, gap = solver.position()
        x = problem.for_users(at.x, model._dtype)
        result = Result(
            x=model._tree(x),
            success=False,
            message="",
            nit=solver.iterations,
            njev=solver.problem.n_gradients,
            epochs=solver.iterations,
            grad_norm=problem.gradient_norm(at),
            backend="arrays",
            method=solver.method,
        )
        return self.report.concluded(result, x, at, gap, solver.has_ended)

    def advance(self, most_epochs: int) -> Result:
        if self.successor is not None:
            return self.successor.advance(most_epochs)
        solver, last = self.solver, self.solver.iterations + most_epochs
        while solver.iterations < last and not solver.has_ended:
            solver.iterate()
        if isinstance(solver, WorkingSets) and solver.has_outgrown:
            self.successor = Automatic(self.report, solver.at.x, self.seed)
            self.successor.epochs = solver.iterations
            return replace(self.successor.result, epochs=solver.iterations)
        return self.result


def chosen_run(report: Report, x0: np.ndarray | None, takes_samples: bool, seed: Seed) -> Direct | Automatic:
    problem = report.problem
    start = None if x0 is None else problem.from_users(x0)
    kind = None if takes_samples else solver_for(problem)
    return Automatic(report, start, seed) if kind is None else Direct(report, kind(problem, start, report.tol), seed)
