"""The losses of a linear model. `z` has the margins and `y` the targets, with a row for each sample."""

from abc import ABC, abstractmethod
from typing import ClassVar

from trackopt.backends.arrays import Array, Namespace

_LEAST_SHARE = 1e-20  # the probability at which a class without samples starts
_LEAST_CHANCE = 1e-10  # of the true class. A residual near -1 has lost the digits of a smaller one.
_FLAT = 1000.0  # a margin at which a chance is 0


class Loss(ABC):
    """The methods that are not abstract suit a loss with one margin."""

    most_curvature: ClassVar[float]

    @abstractmethod
    def value(self, xp: Namespace, z: Array, y: Array) -> Array:
        """Each sample's loss."""

    @abstractmethod
    def residual(self, xp: Namespace, z: Array, y: Array) -> Array:
        """Its derivative by `z`. The native loop is traced from this."""

    @abstractmethod
    def hessian_weights(self, xp: Namespace, residual: Array, y: Array) -> Array:
        """The numbers, shaped like `z`, that make its second derivative at the point that gave this residual."""

    @abstractmethod
    def margins_for(self, xp: Namespace, mean: Array) -> Array:
        """The margins that predict these targets."""

    def curvature(self, xp: Namespace, residual: Array, y: Array) -> Array:
        """A bound on the second derivative, as one number for each sample."""
        return self.hessian_weights(xp, residual, y)[:, 0]

    def hessian_times(self, xp: Namespace, weights: Array, moves: Array) -> Array:
        """The change in the residuals when the margins move a little."""
        return weights * moves

    def hessian_root(self, xp: Namespace, weights: Array, moves: Array) -> Array:
        """Values whose sum of squares over axis 1 is the second derivative along `moves`."""
        return xp.sqrt(weights) * moves

    def divergence(self, xp: Namespace, weights: Array, change: Array) -> Array:
        """A bound on each sample's duality gap, if its residual has this change: chi-squared, which is above KL."""
        return xp.sum(change * change / xp.maximum(weights, 1e-300), axis=1)

    @abstractmethod
    def out_of_reach(self, xp: Namespace, residual: Array, y: Array, change: Array) -> Array:
        """Where this change in the residuals would take a chance most of the way to 0, or beyond."""

    @abstractmethod
    def flattened(self, xp: Namespace, z: Array, y: Array, where: Array) -> Array:
        """Margins at which those chances count for nothing. The loss is never higher there."""


class Squared(Loss):
    most_curvature = 1.0

    def value(self, xp: Namespace, z: Array, y: Array) -> Array:
        return (z - y)[:, 0] ** 2 / 2

    def residual(self, xp: Namespace, z: Array, y: Array) -> Array:
        return z - y

    def hessian_weights(self, xp: Namespace, residual: Array, y: Array) -> Array:
        return xp.ones_like(y)

    def margins_for(self, xp: Namespace, mean: Array) -> Array:
        return mean

    def divergence(self, xp: Namespace, weights: Array, change: Array) -> Array:
        return change[:, 0] ** 2 / 2

    def out_of_reach(self, xp: Namespace, residual: Array, y: Array, change: Array) -> Array:
        return xp.zeros(y.shape, dtype=xp.bool)

    def flattened(self, xp: Namespace, z: Array, y: Array, where: Array) -> Array:
        return xp.where(where, y, z)


class Logistic(Loss):
    most_curvature = 0.25

    def value(self, xp: Namespace, z: Array, y: Array) -> Array:
        return (xp.maximum(z, 0.0) - y * z + xp.log1p(xp.exp(-xp.abs(z))))[:, 0]

    def residual(self, xp: Namespace, z: Array, y: Array) -> Array:
        sign = 1 - 2 * y  # so that a small residual keeps its digits
        return sign / (1 + xp.exp(-sign * z))

    def hessian_weights(self, xp: Namespace, residual: Array, y: Array) -> Array:
        wrong = xp.abs(residual)
        return wrong * xp.maximum(1 - wrong, _LEAST_CHANCE)

    def margins_for(self, xp: Namespace, mean: Array) -> Array:
        return xp.log(xp.maximum(mean, _LEAST_SHARE) / xp.maximum(1 - mean, _LEAST_SHARE))

    def out_of_reach(self, xp: Namespace, residual: Array, y: Array, change: Array) -> Array:
        wrong, rise = xp.abs(residual), (1 - 2 * y) * change
        return (rise < -0.75 * wrong) | (rise > 0.75 * xp.maximum(1 - wrong, _LEAST_CHANCE))

    def flattened(self, xp: Namespace, z: Array, y: Array, where: Array) -> Array:
        return xp.where(where, _FLAT * (2 * y - 1), z)


class Softmax(Loss):
    """`y` has a 1 at the sample's class. The Hessian's weights are the chances `p`, and it is `diag(p) - p p'`."""

    most_curvature = 0.5

    def value(self, xp: Namespace, z: Array, y: Array) -> Array:
        z = z - xp.max(z, axis=-1, keepdims=True)
        others, own = xp.sum(xp.exp(z) * (1 - y), axis=-1), xp.sum(y * z, axis=-1)
        return xp.log1p(others + xp.expm1(own)) - own  # so that a small loss keeps its digits

    def residual(self, xp: Namespace, z: Array, y: Array) -> Array:
        odds = xp.exp(z - xp.max(z, axis=-1, keepdims=True))
        others = odds * (1 - y)
        return (others - y * xp.sum(others, axis=-1, keepdims=True)) / xp.sum(odds, axis=-1, keepdims=True)

    def hessian_weights(self, xp: Namespace, residual: Array, y: Array) -> Array:
        return xp.maximum(residual + y, _LEAST_CHANCE * y)

    def margins_for(self, xp: Namespace, mean: Array) -> Array:
        return xp.log(xp.maximum(mean, _LEAST_SHARE))

    def curvature(self, xp: Namespace, residual: Array, y: Array) -> Array:
        chances = residual + y
        return xp.minimum(xp.sum(chances * (1 - chances), axis=-1), self.most_curvature)

    def hessian_times(self, xp: Namespace, weights: Array, moves: Array) -> Array:
        return weights * (moves - xp.sum(weights * moves, axis=1, keepdims=True))

    def hessian_root(self, xp: Namespace, weights: Array, moves: Array) -> Array:
        return xp.sqrt(weights) * (moves - xp.sum(weights * moves, axis=1, keepdims=True))

    def out_of_reach(self, xp: Namespace, residual: Array, y: Array, change: Array) -> Array:
        return change < -0.75 * self.hessian_weights(xp, residual, y)

    def flattened(self, xp: Namespace, z: Array, y: Array, where: Array) -> Array:
        is_true = y == 1
        is_dropped = ~is_true & (where | xp.any(where & is_true, axis=1, keepdims=True))
        return xp.where(is_dropped, xp.sum(y * z, axis=1, keepdims=True) - _FLAT, z)


LOSSES = {"squared": Squared(), "logistic": Logistic(), "softmax": Softmax()}
