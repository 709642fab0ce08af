"""Finite sums in NumPy, each a function of one flat vector."""

from collections.abc import Iterator
from functools import cache, cached_property

import numpy as np
import scipy.optimize
from scipy.special import expit, log_softmax, softmax
from sklearn.datasets import load_digits

import trackopt

ALL = slice(None)
Indices = np.ndarray | slice


class Problem:
    """The mean loss of samples, plus `penalty/2 * |x|^2`."""

    def __init__(self, features: np.ndarray, targets: np.ndarray, size: int, penalty: float = 0.0) -> None:
        self.features, self.targets, self.size, self.penalty = features, targets, size, penalty
        self.n = len(targets)

    def start(self, seed: int) -> np.ndarray:
        return np.zeros(self.size)

    def loss(self, x: np.ndarray) -> float:
        raise NotImplementedError

    def grad(self, x: np.ndarray, indices: Indices = ALL) -> np.ndarray:
        raise NotImplementedError

    @cached_property
    def optimum(self) -> np.ndarray:
        def curvature(x: np.ndarray, direction: np.ndarray) -> np.ndarray:
            reach = 1e-5 / max(np.linalg.norm(direction), 1e-300)
            return (self.grad(x + reach * direction) - self.grad(x - reach * direction)) / (2 * reach)

        found = scipy.optimize.minimize(
            self.loss, self.start(0), jac=self.grad, hessp=curvature, method="trust-ncg", tol=1e-10
        )
        return found.x

    @cached_property
    def least(self) -> float:
        return self.loss(self.optimum)

    def gap(self, x: np.ndarray) -> float:
        return self.loss(x) - self.least


class LeastSquares(Problem):
    def loss(self, x: np.ndarray) -> float:
        return np.mean((self.features @ x - self.targets) ** 2) / 2

    def grad(self, x: np.ndarray, indices: Indices = ALL) -> np.ndarray:
        rows = self.features[indices]
        return (rows @ x - self.targets[indices]) @ rows / len(rows)

    @cached_property
    def optimum(self) -> np.ndarray:
        return np.linalg.lstsq(self.features, self.targets)[0]


class Logistic(Problem):
    def loss(self, x: np.ndarray) -> float:
        scores = self.features @ x
        return np.mean(np.logaddexp(0, scores) - self.targets * scores) + self.penalty / 2 * (x @ x)

    def grad(self, x: np.ndarray, indices: Indices = ALL) -> np.ndarray:
        rows = self.features[indices]
        return (expit(rows @ x) - self.targets[indices]) @ rows / len(rows) + self.penalty * x


class Softmax(Problem):
    """Ten classes. The features end in a constant, which stands for the bias."""

    def scores(self, x: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return rows @ x.reshape(-1, 10)

    def loss(self, x: np.ndarray) -> float:
        likelihoods = log_softmax(self.scores(x, self.features), axis=1)[np.arange(self.n), self.targets]
        return -likelihoods.mean() + self.penalty / 2 * (x @ x)

    def errors(self, scores: np.ndarray, indices: Indices) -> np.ndarray:
        errors = softmax(scores, axis=1)
        errors[np.arange(len(errors)), self.targets[indices]] -= 1
        return errors / len(errors)

    def grad(self, x: np.ndarray, indices: Indices = ALL) -> np.ndarray:
        rows = self.features[indices]
        return (rows.T @ self.errors(self.scores(x, rows), indices)).ravel() + self.penalty * x


class Network(Softmax):
    """One hidden layer of 32 tanh units. Its optimum is unknown, so its `gap` is the loss."""

    least = 0.0

    def start(self, seed: int) -> np.ndarray:
        return np.random.default_rng(seed).normal(size=self.size) / 8

    def layers(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return x[:-320].reshape(-1, 32), x[-320:].reshape(32, 10)

    def scores(self, x: np.ndarray, rows: np.ndarray) -> np.ndarray:
        first, second = self.layers(x)
        return np.tanh(rows @ first) @ second

    def grad(self, x: np.ndarray, indices: Indices = ALL) -> np.ndarray:
        (first, second), rows = self.layers(x), self.features[indices]
        hidden = np.tanh(rows @ first)
        errors = self.errors(hidden @ second, indices)
        parts = rows.T @ (errors @ second.T * (1 - hidden**2)), hidden.T @ errors
        return np.concatenate(parts, axis=None) + self.penalty * x


@cache
def digits() -> tuple[np.ndarray, np.ndarray]:
    """scikit-learn's copy of the UCI optical digits (Alpaydin and Kaynak)."""
    images, labels = load_digits(return_X_y=True)
    return np.c_[images / 16, np.ones(len(images))], labels


def digits_softmax(penalty: float = 1e-3) -> Softmax:
    return Softmax(*digits(), 650, penalty)


def digits_network() -> Network:
    return Network(*digits(), 65 * 32 + 320, 1e-3)


def regression(
    size: int, condition: float, seed: int = 0, n: int = 2000, logistic: bool = False, aligned: bool = False
) -> Problem:
    """Gaussian features whose variances fall geometrically from 1 to `1/condition`, and noisy targets.

    The principal axes are random. If `aligned`, they are the coordinates, which a diagonal scaling can undo.
    """
    random = np.random.default_rng(seed)
    features = random.normal(size=(n, size)) * np.geomspace(1, 1 / condition, size) ** 0.5
    features = features if aligned else features @ np.linalg.qr(random.normal(size=(size, size))).Q
    scores = features @ random.normal(size=size)
    if logistic:
        return Logistic(features, (random.random(n) < expit(scores / size**0.5)).astype(float), size)
    return LeastSquares(features, scores + random.normal(size=n), size)


def run(
    rule: trackopt.Rule, problem: Problem, steps: int, batch_size: int, seed: int, every: int
) -> Iterator[np.ndarray]:
    """The point to evaluate after each `every` steps, on batches that are drawn with replacement."""
    x = problem.start(seed)
    state = rule.init(x)
    for t, batch in enumerate(np.random.default_rng(seed).integers(problem.n, size=(steps, batch_size)), 1):
        rule.step_inplace(state, x, problem.grad(x, batch))
        if t % every == 0:
            yield rule.eval_params(state, x).copy()
