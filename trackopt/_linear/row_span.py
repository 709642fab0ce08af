"""Newton's method in the span of the rows, for a problem without L1 that has more features than samples.

The optimum lies in that span. In an orthonormal basis of it the ridge is the same, and each sample has one weight.
"""

import numpy as np

from trackopt._linear.features import Features
from trackopt._linear.hessians import cholesky_and_inverse
from trackopt._linear.newton import Newton
from trackopt._linear.problem import Position, Problem
from trackopt.backends.arrays import NUMPY


class RowSpan(Newton):
    """Its `problem` is the small one, and `whole` the one that it was given."""

    def __init__(self, whole: Problem, start: np.ndarray | None, tol: float) -> None:
        self.whole, features = whole, whole.features
        # Without a penalty there are many optima, and the one that is found should not depend on the columns' units.
        self.scales = None if whole.l2 else whole.diagonal(1.0)[:-1] ** -0.5
        gram = features.row_gram(self.scales)
        factors = cholesky_and_inverse(gram, scale=100 * gram.diagonal().max())
        self.basis: np.ndarray | None = None  # without it, the basis is `X' @ self.root'`
        if factors is not None:
            coordinates, self.root = factors
        else:
            coordinates, self.basis = self._by_reflections()
        if start is not None:
            start = np.column_stack([self._in_basis(start), start[:, -1]])
        super().__init__(whole.on(Features(NUMPY, coordinates, features.constant)), start, tol)
        self.credit = self.hessian_cost  # the rows' Gram matrix has cost more

    @property
    def method(self) -> str:
        return "row span"

    def _by_reflections(self) -> tuple[np.ndarray, np.ndarray]:
        """For repeated rows, or columns of very different sizes. Those keep their digits if the largest come first."""
        columns = np.vstack([block for _, block in self.whole.features.blocks_on_host(self.whole.shape[1])])[:, :-1].T
        columns = columns if self.scales is None else columns * self.scales[:, None]
        order = np.argsort(-np.abs(columns).max(axis=1))
        basis, upper = np.linalg.qr(columns[order])
        # What is left of a repeated row is rounding, which no penalty would keep from becoming a coefficient.
        if self.scales is not None:
            left, sizes, _ = np.linalg.svd(upper)
            kept = left[:, : max(1, np.count_nonzero(sizes > 1e-13 * sizes[0]))]
            basis, upper = basis @ kept, kept.T @ upper
        return np.ascontiguousarray(upper.T), basis[np.argsort(order)]

    def _in_basis(self, x: np.ndarray) -> np.ndarray:
        """The weights in the span that give the same margins."""
        if self.basis is None:
            return (self.root @ (self.whole.features.times(x) - self.whole.features.constant * x[:, -1])).T
        coefficients = x[:, :-1]
        if self.scales is not None:  # a column that can change nothing has the scale 0, and gets the weight 0
            coefficients = coefficients / np.where(self.scales, self.scales, np.inf)
        return coefficients @ self.basis

    def position(self) -> tuple[Position, float]:
        small = self.at.x[:, :-1]
        scales = 1.0 if self.scales is None else self.scales
        if self.basis is None:
            coefficients = self.whole.features.gathered((small @ self.root).T)[:, :-1] * scales
        else:
            coefficients = small @ self.basis.T
        at = self.whole.at(np.column_stack([coefficients * scales, self.at.x[:, -1]]))
        return at, min(self.gap + abs(at.value - self.at.value), at.value)
