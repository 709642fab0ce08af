"""A linear model's data and arithmetic, in any coordinates."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from trackopt._linear.data import is_sparse
from trackopt._linear.losses import Loss, Softmax
from trackopt._state.keys import State
from trackopt.backends.arrays import NUMPY, Adapter, Array, to_float64

Weights = dict[str, Array]  # "coef", and "intercept" if there is one
_BLOCK = 2**17  # values that stay in the cache between two operations


class Design(NamedTuple):
    """The data of a linear model, and its loss.

    The model's weights have two forms. The matrix is NumPy's, with a row for each margin and the intercept in a last
    column. The tree is `Weights`, in the data's library.
    """

    adapter: Adapter
    features: Any  # a dense array, or SciPy's CSR matrix
    constant: float  # the intercept's feature; 0 without an intercept
    targets: Array
    weights: np.ndarray  # of the samples
    loss: Loss

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the weights as a matrix."""
        return self.targets.shape[1], self.features.shape[1] + bool(self.constant)

    @property
    def like(self) -> Array:
        return self.features.data if is_sparse(self.features) else self.features

    def widened(self) -> "Design":
        """With the features in the dtype of the arithmetic."""
        if is_sparse(self.features):
            return self
        return self._replace(features=self.adapter.cast(self.features, self.adapter.widest(self.features)))

    def for_the_native_loop(self) -> "Design":
        if self.adapter is NUMPY:
            return self.widened()
        features, targets = (np.ascontiguousarray(to_float64(array)) for array in (self.features, self.targets))
        return self._replace(adapter=NUMPY, features=features, targets=targets)

    def array(self, values: ArrayLike) -> Array:
        """These values in the data's library. A NumPy array in float64 is not copied."""
        if self.adapter is NUMPY:
            return np.asarray(values, np.float64)
        return self.adapter.from_numpy(np.asarray(values), self.adapter.widest(self.like), self.like)

    def tree(self, matrix: np.ndarray) -> Weights:
        """The weights as a tree. A single row or number is repeated for each margin."""
        rows = np.broadcast_to(matrix, self.shape)
        if not isinstance(self.loss, Softmax):
            rows = rows[0]
        if not self.constant:
            return {"coef": self.array(rows)}
        return {"coef": self.array(rows[..., :-1]), "intercept": self.array(rows[..., -1])}

    def matrix(self, tree: Weights) -> np.ndarray:
        """The weights as a new matrix."""
        names = ("coef", "intercept") if self.constant else ("coef",)
        return np.hstack([on_host(tree[name]).reshape(self.shape[0], -1) for name in names], dtype=np.float64)

    def rows(self, samples: np.ndarray) -> "Design":
        index = self.adapter.from_numpy(samples, self.adapter.index_dtype(), self.like)
        take = self.adapter.xp.take
        features = self.features[samples] if is_sparse(self.features) else take(self.features, index, axis=0)
        return self._replace(
            features=features, targets=take(self.targets, index, axis=0), weights=self.weights[samples]
        )

    def times(self, a: Any, b: Any) -> Array:
        return a @ b if is_sparse(self.features) else self.adapter.function("matmul")(a, b)

    def margins(self, x: Weights) -> Array:
        xp = self.adapter.xp
        margins = self.times(self.features, xp.reshape(x["coef"], (self.shape[0], -1)).T)
        return margins + self.constant * x["intercept"] if self.constant else margins

    def residuals(self, x: Weights) -> Array:
        return self.loss.residual(self.adapter.xp, self.margins(x), self.targets)

    def gradient(self, residuals: Array, weights: np.ndarray) -> Weights:
        """The weighted sum of the samples' gradients."""
        xp, weighted = self.adapter.xp, residuals * self.array(weights[:, None])
        parts = {"coef": self.times(weighted.T, self.features)}
        if self.constant:
            parts["intercept"] = self.constant * xp.sum(weighted, axis=0)
        return parts if isinstance(self.loss, Softmax) else {name: part[0, ...] for name, part in parts.items()}

    def centred(self, centre: np.ndarray) -> Any:
        return minus_row(self.features, centre) if is_sparse(self.features) else self.features - self.array(centre)

    def curvatures(self, residuals: Array) -> np.ndarray:
        """The curvature of each sample's loss, times the sample's weight."""
        return self.weights * np.maximum(on_host(self.loss.curvature(self.adapter.xp, residuals, self.targets)), 1e-30)

    def moments(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each feature's centre and its mean square about that. Without an intercept none is centred."""
        X, shares = self.features, weights / weights.sum()
        if is_sparse(X):
            # A feature with many zeros is not centred either. Its mean is within three deviations of 0.
            is_full = np.bincount(X.indices, minlength=X.shape[1]) > 0.9 * X.shape[0]
            centre = shares @ X * is_full if self.constant and is_full.any() else np.zeros(X.shape[1])
            centre += shares @ self.centred(centre) * (centre != 0)  # less the first sum's rounding
            X = self.centred(centre)
            return centre, shares @ with_values(X, X.data**2)
        shares, size = self.array(shares), max(1, _BLOCK // X.shape[1])
        centring = 1.0 if self.constant else 0.0
        centre = self.times(shares, X) * centring
        errors = squares = 0.0
        for first in range(0, X.shape[0], size):
            rows = slice(first, min(first + size, X.shape[0]))
            block = X[rows, :] - centre
            errors = errors + self.times(shares[rows], block)
            squares = squares + self.times(shares[rows], block**2)
        error = to_float64(errors) * centring  # a long sum's rounding would give a constant column a spread
        return to_float64(centre) + error, np.maximum(to_float64(squares) - error**2 * (1 + 1e-9), 0.0)


def on_host(array: Array) -> np.ndarray:
    return array if type(array) is np.ndarray else to_float64(array)


def as_state(slots: dict[str, Weights]) -> State:
    """Some slots under the keys that they have in a rule's state."""
    return {f"{slot}/{leaf}": array for slot, tree in slots.items() for leaf, array in tree.items()}


def minus_row(X: Any, shift: np.ndarray) -> Any:
    """Subtract `shift` from each row of a sparse matrix. Only the columns in which `shift` is not 0 become dense."""
    moved, n = np.flatnonzero(shift), X.shape[0]
    if not len(moved):
        return X
    return X - type(X)((np.tile(shift[moved], n), np.tile(moved, n), np.arange(n + 1) * len(moved)), shape=X.shape)


def with_values(X: Any, values: np.ndarray) -> Any:
    """A sparse matrix with the same pattern."""
    return type(X)((values, X.indices, X.indptr), shape=X.shape)
