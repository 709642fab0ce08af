"""The objective's Hessian, and its inverse where the features are nearly or wholly collinear."""

from typing import NamedTuple

import numpy as np

from trackopt._linear.problem import EPS, Problem

MOST_WEIGHTS = 4096  # whose Hessian is ever formed
_WORST_CONDITION = 1e9  # at which a Cholesky factor still gives a step, and its certificate, to six digits


def hessian_of(problem: Problem, curvatures: np.ndarray) -> np.ndarray:
    """The Hessian of the loss and the ridge, by the flattened weights. `curvatures` are `Loss.hessian_weights`."""
    n_classes, n = problem.shape
    if n_classes == 1:
        hessian = problem.features.gram(np.sqrt(problem.shares * curvatures))
    else:
        hessian = -problem.features.gram(np.sqrt(problem.shares) * curvatures)
        # A row of blocks adds up to 0. The diagonal block keeps its digits that way, where a chance is nearly 1.
        blocks, classes = hessian.reshape(n_classes, n, n_classes, n), np.arange(n_classes)
        blocks[classes, :, classes, :] = 0
        blocks[classes, :, classes, :] = -blocks.sum(axis=2)
    hessian.reshape(-1)[:: len(hessian) + 1] += np.tile(problem.ridge, n_classes)
    return hessian


def hessian_cost(problem: Problem) -> float:
    """About the nanoseconds that it takes to form and invert the Hessian."""
    size, features = problem.shape[0] * problem.shape[1], problem.features
    products = features.n_rows * size * (1.5 + size / 50)
    if features.is_sparse and problem.shape[0] == 1:
        products = min(products, features.sparse_gram_cost)
    return products + size**3 / 20 + 10 * size**2 if size <= MOST_WEIGHTS else np.inf


def pass_cost(problem: Problem) -> float:
    """About the nanoseconds that an iteration takes without a Hessian."""
    n_classes, features = problem.shape[0], problem.features
    products = features.n_values * (2.0 * n_classes if features.is_sparse else 0.6 + 0.1 * n_classes)
    return products + 20 * n_classes * (features.n_rows + problem.shape[1]) + 1e5


def free_weights(problem: Problem, hessian: np.ndarray) -> np.ndarray:
    """The flat positions of the weights that a step may change.

    The others are those of constant columns and, for softmax, the unpenalised ones of one class.
    """
    diagonal = hessian.diagonal().reshape(problem.shape)
    is_free = diagonal > 1e-300
    if problem.shape[0] > 1:
        fixed_class = diagonal[:, -1].argmax()
        if problem.l1 or problem.l2:
            is_free[fixed_class, -1] = False
        else:
            is_free[fixed_class, :] = False
    return np.flatnonzero(is_free)


def inverse_of_lower(lower: np.ndarray) -> np.ndarray:
    """NumPy has no triangular solver, and its general inverse takes several times as long as these products."""
    half = len(lower) // 2
    if half < 48:
        return np.linalg.inv(lower)
    inverse = np.zeros_like(lower)
    inverse[:half, :half] = inverse_of_lower(lower[:half, :half])
    inverse[half:, half:] = inverse_of_lower(lower[half:, half:])
    inverse[half:, :half] = -inverse[half:, half:] @ (lower[half:, :half] @ inverse[:half, :half])
    return inverse


def cholesky_and_inverse(matrix: np.ndarray, scale: float) -> tuple[np.ndarray, np.ndarray] | None:
    """The lower Cholesky factor and its inverse, or None if an eigenvalue is too small beside `scale`."""
    try:
        lower = np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        return None
    inverse = inverse_of_lower(lower)
    condition = scale * np.einsum("ij,ij->j", inverse, inverse).max(initial=0)
    return (lower, inverse) if condition < _WORST_CONDITION else None


class Inverse(NamedTuple):
    """A Hessian's pseudo-inverse, which is `root' @ root` on the `free` weights.

    Attributes:
        curvatures: Those that the Hessian was taken with, or None if it is damped or that of other samples.
    """

    root: np.ndarray
    free: np.ndarray
    curvatures: np.ndarray | None

    def times(self, gradient: np.ndarray) -> np.ndarray:
        return self.times_each(gradient.reshape(1, -1)).reshape(gradient.shape)

    def times_each(self, rows: np.ndarray) -> np.ndarray:
        steps = np.zeros(rows.shape)
        steps[:, self.free] = rows[:, self.free] @ self.root.T @ self.root
        return steps


def inverse_at(problem: Problem, curvatures: np.ndarray) -> Inverse:
    hessian = hessian_of(problem, curvatures)
    free = free_weights(problem, hessian)
    # How far rounding alone would move each column. A shifted one was rounded before its shift.
    diagonal = hessian.diagonal().reshape(problem.shape)
    offsets = diagonal[:, -1:] * np.append(problem.features.shift, 0.0) ** 2
    noise = ((64 * EPS) ** 2 * diagonal + (2 * EPS) ** 2 * offsets).reshape(-1)
    free = free[diagonal.reshape(-1)[free] > noise[free]]
    scales = diagonal.reshape(-1)[free] ** -0.5
    scaled = (hessian if len(free) == len(hessian) else hessian[np.ix_(free, free)]) * scales
    scaled *= scales[:, None]
    factors = cholesky_and_inverse(scaled, scale=1.0)
    if factors is not None:
        return Inverse(factors[1] * scales, free, curvatures)
    return Inverse(_whitened_twice(problem, curvatures, scaled, free, scales, noise[free]), free, curvatures)


def _whitened_twice(
    problem: Problem,
    curvatures: np.ndarray,
    scaled: np.ndarray,
    free: np.ndarray,
    scales: np.ndarray,
    noise: np.ndarray,
) -> np.ndarray:
    """The `root` of an ill-conditioned Hessian's pseudo-inverse.

    A Gram matrix keeps only half of the data's digits. A second one, of the data in the whitened axes of the first,
    recovers the other half. Directions in which the data vary by rounding alone are left out.
    """
    values, vectors = np.linalg.eigh(scaled)
    first = (vectors / np.sqrt(np.maximum(values, EPS * values[-1]))).T * scales
    (n_classes, n), size = problem.shape, len(first)
    axes = np.zeros((size, n_classes * n))
    axes[:, free] = first
    gram = axes * np.tile(problem.ridge, n_classes) @ axes.T
    by_column = axes.reshape(size, n_classes, n).T.reshape(n, -1)
    for rows, block in problem.features.blocks_on_host(n_classes * max(size, n)):
        moves = (block @ by_column).reshape(-1, n_classes, size)
        moves = problem.loss.hessian_root(np, curvatures[rows, :, None], moves)
        moves = (moves * np.sqrt(problem.shares[rows, :, None])).reshape(-1, size)
        gram += moves.T @ moves
    values, vectors = np.linalg.eigh(gram)
    directions = vectors.T @ first
    is_real = values > np.maximum(directions**2 @ noise, 16 * EPS * values[-1])
    root = directions[is_real] / np.sqrt(values[is_real])[:, None] / scales
    # Steps stay clear of the null space, so that equal columns get equal weights.
    null = np.linalg.qr((directions[~is_real] / scales).T).Q
    return (root - root @ null @ null.T) * scales
