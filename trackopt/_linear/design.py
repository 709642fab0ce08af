"""A linear model's data and arithmetic, in any coordinates."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from trackopt._linear.data import is_sparse
from trackopt._linear.losses import Loss, Softmax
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

    def array(self, values: ArrayLike) -> Array:
        """These values in the data's library. A NumPy array in float64 is not copied."""
        if self.adapter is NUMPY:
            return np.asarray(values, np.float64)
        return self.adapter.from_numpy(np.asarray(values), self.adapter.widest(), self.like)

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
        """The features less `centre`. A sparse matrix is filled in only where `centre` is not 0."""
        X, moved = self.features, np.flatnonzero(centre)
        if not is_sparse(X):
            return X - self.array(centre)
        if not len(moved):
            return X
        n = X.shape[0]
        return X - type(X)((np.tile(centre[moved], n), np.tile(moved, n), np.arange(n + 1) * len(moved)), shape=X.shape)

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
            X = self.centred(centre)
            return centre, shares @ with_values(X, X.data**2)
        shares, size = self.array(shares), max(1, _BLOCK // X.shape[1])
        centre = self.times(shares, X) * float(bool(self.constant))
        blocks = [slice(first, min(first + size, X.shape[0])) for first in range(0, X.shape[0], size)]
        squares = sum(self.times(shares[rows], (X[rows, :] - centre) ** 2) for rows in blocks)
        return to_float64(centre), to_float64(squares)


def on_host(array: Array) -> np.ndarray:
    return array if type(array) is np.ndarray else to_float64(array)


def with_values(X: Any, values: np.ndarray) -> Any:
    """A sparse matrix with the same pattern."""
    return type(X)((values, X.indices, X.indptr), shape=X.shape)
