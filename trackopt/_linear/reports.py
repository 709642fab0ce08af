"""Decides whether a run on a linear model has succeeded, at the very numbers that the user gets."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from trackopt._linear import certificates
from trackopt._linear.hessians import MOST_WEIGHTS
from trackopt._linear.model import LinearModel
from trackopt._linear.problem import Position, Problem
from trackopt._runs.result import Result


class Report(NamedTuple):
    model: LinearModel
    problem: Problem
    tol: float

    def concluded(self, result: Result, x: np.ndarray, at: Position, gap: float, has_ended: bool) -> Result:
        """`x` is `at` in the user's coordinates. `has_ended` says that the run can get no further."""
        problem, dtype = self.problem, self.model._dtype
        allowed, eps = certificates.allowed_gap(problem, at, self.tol), float(np.finfo(dtype).eps)
        was_near = gap <= allowed
        if was_near and certificates.margin_rounding(problem, at.x, eps) > 1e-6 * allowed:
            rounded = problem.from_users(x.astype(dtype).astype(np.float64))
            value = problem.value(rounded, problem.margins(rounded))
            at, gap = at._replace(value=value), min(max(gap + value - at.value, 0.0), value)
            allowed = certificates.allowed_gap(problem, at, self.tol, eps)
        if gap <= allowed:
            message = "The objective is certified to be within tol of its least value."
        elif was_near:
            message = f"Weights in {dtype} cannot hold the optimum within tol. Centre X, or cast it to float64."
        elif not has_ended:
            message = result.message
        elif certificates.can_be_certified(problem):
            message = "The objective no longer falls, but rounding keeps it from being certified within tol."
        else:
            message = (
                f"The objective no longer falls, but over {MOST_WEIGHTS:,} weights need a penalty to be certified."
            )
        return replace(result, success=bool(gap <= allowed), message=message, fun=float(at.value), gap=float(gap))
