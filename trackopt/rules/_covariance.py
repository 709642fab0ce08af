"""Turns a full covariance into a diagonal one, by a change of basis around the step.

Each element of the parameters stands for one eigenvector, whose index is in the slot "mode". The slot "basis" has each
element's row of the eigenvector matrix. Both travel with their leaf, so the order of the leaves never matters.
"""

from itertools import accumulate
from math import prod
from typing import Any

import numpy as np

from trackopt._recipe.passes import Scope
from trackopt.backends.arrays import Array, Namespace, is_array, to_float64

MAX_DIMENSION = 4096


def dimension(covariance: Any) -> int:
    return covariance.shape[0] if is_array(covariance) else len(covariance)


def checked(covariance: Any) -> tuple[np.ndarray, float]:
    """The matrix in float64, and how much rounding its own dtype explains."""
    if not isinstance(covariance, tuple) and getattr(covariance, "ndim", 0) != 2:
        raise ValueError("covariance must be a square matrix; for a number or a diagonal use variance")
    if dimension(covariance) > MAX_DIMENSION:
        raise ValueError(
            f"covariance has {dimension(covariance)} rows, and at most {MAX_DIMENSION} are diagonalised; "
            "give its diagonal as variance"
        )
    matrix = to_float64(covariance)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or not matrix.size:
        raise ValueError(f"covariance must be a square matrix, not of shape {matrix.shape}")
    if not np.isfinite(matrix).all():
        raise ValueError("covariance is not finite")
    is_single = str(getattr(covariance, "dtype", "")).endswith(("float32", "float16"))
    slack = 16 * len(matrix) ** 0.5 * float(np.finfo(np.float32 if is_single else np.float64).eps)
    if np.abs(matrix - matrix.T).max() > slack * np.abs(matrix).max():
        raise ValueError("covariance is not symmetric")
    return matrix, slack


def initial_arrays(covariance: Any, shapes: list[tuple[int, ...]]) -> dict[str, list[np.ndarray]]:
    matrix, slack = checked(covariance)
    *ends, size = accumulate(map(prod, shapes))
    if len(matrix) != size:
        raise ValueError(f"covariance has {len(matrix)} rows, but the parameters have {size} values")
    variances, basis = np.linalg.eigh(matrix)
    if variances[0] < -slack * np.abs(variances).max():
        raise ValueError(f"covariance is not positive semi-definite: it has the eigenvalue {variances[0]:.3g}")
    whole = {"variance": np.maximum(variances, 0), "mode": np.arange(size, dtype=float), "basis": basis}
    return {
        name: [part.reshape(shape + part.shape[1:]) for part, shape in zip(np.split(array, ends), shapes, strict=True)]
        for name, array in whole.items()
    }


def into_basis(xp: Namespace, leaves: list[Array], ss: list[Scope]) -> list[Array]:
    basis = _stacked_rows(xp, [s.basis for s in ss])
    if basis.shape[0] != basis.shape[1]:
        raise ValueError("a covariance spans all its parameters, so none can be frozen")
    rotated = xp.matmul(xp.astype(_flattened(xp, leaves), basis.dtype), basis)
    return _split_like(xp, xp.take(rotated, xp.astype(_flattened(xp, [s.mode for s in ss]), xp.int32)), leaves)


def out_of_basis(xp: Namespace, leaves: list[Array], ss: list[Scope]) -> list[Array]:
    by_mode = xp.take(_flattened(xp, leaves), xp.argsort(_flattened(xp, [s.mode for s in ss])))
    return _split_like(xp, xp.matmul(_stacked_rows(xp, [s.basis for s in ss]), by_mode), leaves)


def _stacked_rows(xp: Namespace, leaves: list[Array]) -> Array:
    parts = [xp.reshape(leaf, (prod(leaf.shape[:-1]), leaf.shape[-1])) for leaf in leaves]
    return xp.concat(parts) if len(parts) > 1 else parts[0]


def _flattened(xp: Namespace, leaves: list[Array]) -> Array:
    return xp.concat([xp.reshape(leaf, (-1,)) for leaf in leaves])


def _split_like(xp: Namespace, vector: Array, likes: list[Array]) -> list[Array]:
    edges = [0, *accumulate(prod(like.shape) for like in likes)]
    return [
        xp.astype(xp.reshape(vector[first:end], like.shape), like.dtype) if end > first else xp.zeros_like(like)
        for like, first, end in zip(likes, edges, edges[1:], strict=False)
    ]
