"""A linear model's objective, and how far a point is from its optimum."""

from typing import NamedTuple

import numpy as np

from trackopt._linear.design import Design
from trackopt._linear.losses import Squared
from trackopt.backends.arrays import Array, Namespace, to_float64


def least_subgradient(xp: Namespace, x: Array, g: Array, l1: Array) -> Array:
    """The least subgradient of `f(x) + l1*|x|`, where `g` is the gradient of `f`. It is 0 only at the optimum."""
    return xp.where(x == 0, g - xp.minimum(xp.maximum(g, -l1), l1), g + l1 * xp.sign(x))


class Point(NamedTuple):
    x: np.ndarray
    value: float
    residuals: Array
    gradient: np.ndarray  # of the loss, without the penalties


class Objective(NamedTuple):
    """The mean loss plus the penalties. Those have an entry for each column of the weights."""

    design: Design
    l1: np.ndarray
    l2: np.ndarray

    @staticmethod
    def of(design: Design, l1: float, l2: float) -> "Objective":
        is_penalised = np.arange(design.shape[1]) < design.features.shape[1]
        return Objective(design, float(l1) * is_penalised, float(l2) * is_penalised)

    def at(self, x: np.ndarray) -> Point:
        design, xp, shares = self.design, self.design.adapter.xp, self.design.weights / len(self.design.weights)
        with design.adapter.context(design.like, inplace=True), np.errstate(all="ignore"):
            margins = design.margins(design.tree(x))
            residuals = design.loss.residual(xp, margins, design.targets)
            value = shares @ to_float64(design.loss.value(xp, margins, design.targets))
            lasso = np.sum(np.abs(x) @ self.l1) if self.l1.any() else 0
            value += np.einsum("kj,kj,j", x, x, self.l2) / 2 + lasso
            return Point(x, float(value), residuals, design.matrix(design.gradient(residuals, shares)))


class Units(NamedTuple):
    """The Hessian's diagonal, for centred features. In these units no feature's scale or offset counts."""

    centre: np.ndarray  # of each column of the weights, as a multiple of the intercept's feature
    curvature: np.ndarray
    is_constant: np.ndarray

    @staticmethod
    def of(objective: Objective, curvatures: np.ndarray | None = None, first: "Units | None" = None) -> "Units":
        """The units for the samples' curvatures at some point, or else for a bound that holds everywhere."""
        design = objective.design
        if curvatures is None:
            curvatures = design.loss.most_curvature * design.weights
        with design.adapter.context(design.like, inplace=True):
            centre, squares = design.moments(curvatures)
        rounding = 1e-14 if design.adapter.widest(design.like) == "float64" else 1e-6
        is_constant = squares <= (rounding * centre) ** 2
        if design.constant:
            centre, squares = np.append(centre / design.constant, 0.0), np.append(squares, design.constant**2)
            is_constant = np.append(is_constant, False)
        if first is not None:
            is_constant = first.is_constant
        curvature = np.maximum(curvatures.mean() * squares + objective.l2, np.finfo(float).tiny)
        return Units(centre, np.where(is_constant, 1.0, curvature), is_constant)

    def norm(self, objective: Objective, point: Point) -> float:
        """The norm of the least subgradient at a point, in these units."""
        with np.errstate(all="ignore"):
            g = objective.l2 * point.x
            g += point.gradient
            if self.centre.any():
                g = g - self.centre * g[:, -1:]
            if objective.l1.any():
                g = least_subgradient(np, point.x, g, objective.l1)
            return float(np.vdot(g / self.curvature, g) ** 0.5)


def target_spread(design: Design) -> float:
    """The standard deviation of the squared loss's targets, kept above 0. It is 1 for the other losses."""
    if not isinstance(design.loss, Squared):
        return 1.0
    y = to_float64(design.targets)[:, 0]
    mean = np.average(y, weights=design.weights) if design.constant else 0.0
    return float(max(np.average((y - mean) ** 2, weights=design.weights) ** 0.5, 1e-6 * abs(mean))) or 1.0
