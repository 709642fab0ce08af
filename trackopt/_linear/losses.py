"""The losses of a linear model. `z` has the margins and `y` the targets, with a row for each sample."""

from abc import ABC, abstractmethod
from typing import ClassVar

from trackopt.backends.arrays import Array, Namespace


class Loss(ABC):
    most_curvature: ClassVar[float]

    @abstractmethod
    def value(self, xp: Namespace, z: Array, y: Array) -> Array:
        """Each sample's loss."""

    @abstractmethod
    def residual(self, xp: Namespace, z: Array, y: Array) -> Array:
        """Its derivative by `z`. The native loop is traced from this."""

    @abstractmethod
    def curvature(self, xp: Namespace, residual: Array, y: Array) -> Array:
        """A bound on its second derivative, at the point that gave this residual."""


class Squared(Loss):
    most_curvature = 1.0

    def value(self, xp: Namespace, z: Array, y: Array) -> Array:
        return (z - y)[:, 0] ** 2 / 2

    def residual(self, xp: Namespace, z: Array, y: Array) -> Array:
        return z - y

    def curvature(self, xp: Namespace, residual: Array, y: Array) -> Array:
        return xp.ones_like(y[:, 0])


class Logistic(Loss):
    most_curvature = 0.25

    def value(self, xp: Namespace, z: Array, y: Array) -> Array:
        return (xp.maximum(z, xp.zeros_like(z)) - y * z + xp.log1p(xp.exp(-xp.abs(z))))[:, 0]

    def residual(self, xp: Namespace, z: Array, y: Array) -> Array:
        sign = 1 - 2 * y  # so that a small residual keeps its digits
        return sign / (1 + xp.exp(-sign * z))

    def curvature(self, xp: Namespace, residual: Array, y: Array) -> Array:
        return (xp.abs(residual) * (1 - xp.abs(residual)))[:, 0]


class Softmax(Loss):
    """`y` has a 1 at the sample's class."""

    most_curvature = 0.5

    def value(self, xp: Namespace, z: Array, y: Array) -> Array:
        z = z - xp.max(z, axis=-1, keepdims=True)
        return xp.log(xp.sum(xp.exp(z), axis=-1)) - xp.sum(y * z, axis=-1)

    def residual(self, xp: Namespace, z: Array, y: Array) -> Array:
        odds = xp.exp(z - xp.max(z, axis=-1, keepdims=True))
        return odds / xp.sum(odds, axis=-1, keepdims=True) - y

    def curvature(self, xp: Namespace, residual: Array, y: Array) -> Array:
        chances = residual + y
        trace = xp.sum(chances * (1 - chances), axis=-1)
        return xp.minimum(trace, xp.full_like(trace, self.most_curvature))


LOSSES = {"squared": Squared(), "logistic": Logistic(), "softmax": Softmax()}
