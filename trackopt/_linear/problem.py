"""A linear model's objective as the direct methods and the certificates see it.

The weights are a matrix with a row for each margin. Its last column is the intercept of the shifted features.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from trackopt._linear.features import Features
from trackopt._linear.losses import Loss, Softmax, Squared
from trackopt._linear.objective import least_subgradient

EPS = float(np.finfo(np.float64).eps)
_ENOUGH = 1e-4  # of the decrease that a step's slope promises


class Position(NamedTuple):
    """`gradient` is that of the loss, without the penalties."""

    x: np.ndarray
    margins: np.ndarray
    residuals: np.ndarray
    value: float
    gradient: np.ndarray


class Null(NamedTuple):
    """The best weights whose coefficients are all 0, and their objective."""

    x: np.ndarray
    value: float


class _Trial(NamedTuple):
    """A point of a line search, whose gradient is not yet known."""

    x: np.ndarray
    margins: np.ndarray
    value: float


class Problem:
    """The mean loss plus the penalties.

    Attributes:
        shares: Each sample's weight, as a column that adds up to 1.
        ridge: For each column of the weights, its `l2`.
    """

    def __init__(
        self, features: Features, targets: np.ndarray, weights: np.ndarray, loss: Loss, l1: float, l2: float
    ) -> None:
        self.features, self.targets, self.loss = features, np.asfortranarray(targets), loss
        self.l1, self.l2 = float(l1), float(l2)
        self.shares, self.shape = weights.reshape(-1, 1) / weights.sum(), (targets.shape[1], features.n_columns)
        self.ridge = np.append(np.full(features.n_columns - 1, self.l2), 0.0)
        self.n_gradients = 0

    def on(self, features: Features, rows: slice = slice(None)) -> "Problem":
        return Problem(features, self.targets[rows], self.shares[rows], self.loss, self.l1, self.l2)

    def with_one_margin(self) -> "Problem":
        """Least squares on the same features, for a Hessian that all classes share."""
        return Problem(self.features, self.targets[:, :1], self.shares, Squared(), self.l1, self.l2)

    def value(self, x: np.ndarray, margins: np.ndarray) -> float:
        value = float(self.shares[:, 0] @ self.loss.value(np, margins, self.targets))
        coefficients = x[:, :-1]
        if self.l2:
            value += self.l2 / 2 * float(np.vdot(coefficients, coefficients))
        if self.l1:
            value += self.l1 * float(np.abs(coefficients).sum())
        return value

    def at(self, x: np.ndarray, margins: np.ndarray | None = None, value: float | None = None) -> Position:
        margins = self.margins(x) if margins is None else margins
        residuals = self.loss.residual(np, margins, self.targets)
        self.n_gradients += 1
        value = self.value(x, margins) if value is None else value
        return Position(x, margins, residuals, value, self.features.gathered(self.shares * residuals))

    def hessian_weights(self, at: Position) -> np.ndarray:
        return self.loss.hessian_weights(np, at.residuals, self.targets)

    def smooth_gradient(self, at: Position) -> np.ndarray:
        """The gradient of the loss and the ridge, which is all but the L1 term."""
        return at.gradient + self.ridge * at.x

    def margins(self, x: np.ndarray) -> np.ndarray:
        if x[:, :-1].any():
            return self.features.times(x)
        return np.repeat(self.features.constant * x[:, -1:], self.features.n_rows, axis=1).T

    @cached_property
    def null(self) -> Null:
        x = np.zeros(self.shape)
        if self.features.constant:
            first = self.targets[0]  # so that constant targets give exactly that constant
            x[:, -1] = self.loss.margins_for(np, first + self.shares[:, 0] @ (self.targets - first))
        return Null(x, self.value(x, self.margins(x)))

    def start(self, x: np.ndarray | None) -> Position:
        """A given start is dropped if it is worse than none, as one in other units would be."""
        if x is not None:
            margins = self.margins(x)
            if (value := self.value(x, margins)) <= self.null.value:
                return self.at(x, margins, value)
        return self.at(self.null.x, value=self.null.value)

    def searched(self, at: Position, step: np.ndarray, moves: np.ndarray, slope: float) -> Position | None:
        """A lower point along a step, which changes the margins by `moves`. None if there is none."""
        length, allowed = 1.0, at.value * (1 + 8 * EPS)

        def tried(length: float) -> _Trial:
            if length == 1:  # the usual case, which needs no products
                x, margins = at.x + step, at.margins + moves
            else:
                x, margins = at.x + length * step, at.margins + length * moves
            return _Trial(x, margins, self.value(x, margins))

        found = tried(length)
        while not found.value <= allowed + _ENOUGH * length * slope:  # NaN also shortens the step
            curved = (found.value - at.value - length * slope) / length  # a parabola's minimum is at -slope/2/curved
            length *= min(0.5, max(0.01, -slope / 2 / curved)) if curved > 0 else 0.1
            if length < 1e-40:
                return None
            found = tried(length)
        # Where classes are nearly separable the loss flattens, and a quadratic model stops short.
        is_short = length == 1 and not self.l1 and found.value - at.value < 0.6 * slope < -1e-2 * at.value
        while is_short and length < 64 and (longer := tried(2 * length)).value < found.value:
            found, length = longer, 2 * length
        return self.at(found.x, found.margins, found.value)

    def curvature_scale(self, at: Position) -> float:
        """About the loss's mean second derivative, for each margin."""
        if isinstance(self.loss, Squared):
            return 1.0
        stride = max(1, len(self.shares) // 4096)
        curvatures = self.loss.curvature(np, at.residuals[::stride], self.targets[::stride])
        return max(float(curvatures.mean()) / self.shape[0], 1e-30)

    def diagonal(self, scale: float) -> np.ndarray:
        """Roughly the Hessian's diagonal, for centred features. It is infinite for a column that can change nothing."""
        diagonal = scale * np.append(self.features.moments[1], self.features.constant) + self.ridge
        return np.where(diagonal > 0, diagonal, np.inf)

    def centred(self, gradient: np.ndarray) -> np.ndarray:
        """The gradient by the weights of centred features."""
        return gradient - np.append(self.features.moments[0], 0.0) * gradient[:, -1:]

    def gradient_norm(self, at: Position) -> float:
        """The norm of the least subgradient, in units in which no feature's scale or offset counts."""
        g = self.centred(self.smooth_gradient(at))
        if self.l1:
            g[:, :-1] = least_subgradient(np, at.x[:, :-1], g[:, :-1], self.l1)
        spread = (2 * self.null.value) ** 0.5 if isinstance(self.loss, Squared) else 1.0
        return float(np.vdot(g / self.diagonal(self.loss.most_curvature), g)) ** 0.5 / (spread or 1.0)

    def from_users(self, x: np.ndarray) -> np.ndarray:
        """Convert the weights of the user's unshifted features. They may lack the column for the intercept."""
        x = np.pad(x, ((0, 0), (0, 1))) if x.shape != self.shape else x.copy()
        x[:, -1] += x[:, :-1] @ self.features.shift
        return x

    def for_users(self, x: np.ndarray, dtype: str = "float64") -> np.ndarray:
        """The reverse of `from_users`. Softmax's classes get weights that add up to 0, where that changes nothing."""
        x = x.copy()
        if isinstance(self.loss, Softmax) and not self.l1:
            x -= x.mean(axis=0)
        if dtype != "float64":  # the intercept makes up for the coefficients' rounding
            rounding = x[:, :-1].astype(dtype) - x[:, :-1]
            x[:, :-1] += rounding
            x[:, -1] -= rounding @ self.features.moments[0]
        x[:, -1] -= x[:, :-1] @ self.features.shift
        if isinstance(self.loss, Softmax):
            x[:, -1] -= x[:, -1].mean()
        if not self.features.constant:
            x = x[:, :-1]
        return x.astype(dtype, copy=False).astype(np.float64, copy=False)
