"""Turns a user's features, labels and weights into checked arrays."""

from typing import Any

import numpy as np

from trackopt.backends.arrays import NUMPY, Adapter, Array, adapter_for, is_array, to_float64

MOST_SPARSE_FEATURES = 2**31 - 1
_LARGEST = 1e150  # whose square is still finite


def is_sparse(X: object) -> bool:
    return hasattr(X, "tocsr")


def features(X: Any) -> tuple[Adapter, Any]:
    """A dense matrix in its library's widest dtype and C order, or a canonical CSR matrix of our own."""
    adapter: Adapter
    if is_sparse(X):
        adapter, X = NUMPY, canonical(X)
    elif is_array(X) and adapter_for(X) is not NUMPY:
        adapter = adapter_for(X)
        if adapter.is_complex(X) or adapter.is_sparse(X):
            raise TypeError("X must be real, and dense or one of SciPy's sparse matrices")
        X = adapter.cast(adapter.detached(X), adapter.widest())
    else:
        adapter, X = NUMPY, _numbers("X", X)
    if X.ndim != 2 or not X.shape[0] or not X.shape[1]:
        raise ValueError(f"X must have a row for each sample and a column for each feature, not the shape {X.shape}")
    values, xp = X.data if is_sparse(X) else X, adapter.xp
    largest = _LARGEST if adapter.widest() == "float64" else 1e18
    if values.shape[0] and not -largest < float(xp.min(values)) <= float(xp.max(values)) < largest:
        first = int(np.argmin(np.abs(to_float64(values)) < largest))
        if is_sparse(X):
            row, column = X.indptr.searchsorted(first, "right") - 1, X.indices[first]
        else:
            row, column = divmod(first, X.shape[1])
        raise ValueError(f"X has NaN, inf or a value beyond {largest:g} in row {row}, column {column}")
    return adapter, X


def canonical(X: Any) -> Any:
    """A checked CSR copy in float64, with sorted and distinct indices."""
    from scipy.sparse import csr_array

    if X.ndim != 2 or X.shape[1] > MOST_SPARSE_FEATURES:
        raise ValueError(f"a sparse X must be a matrix of at most {MOST_SPARSE_FEATURES:,} columns, not {X.shape}")
    if X.dtype.kind not in "biuf":
        raise TypeError(f"X must hold real numbers, not {X.dtype}")
    try:  # before any conversion, since SciPy's own loops trust the indices
        if hasattr(X, "check_format"):
            X = type(X)((X.data.astype(np.float64), X.indices.copy(), X.indptr.copy()), shape=X.shape)
            X.check_format(full_check=True)
        else:
            X = X.tocoo()
            X = type(X)((X.data.astype(np.float64), X.coords), shape=X.shape).tocsr()
    except ValueError as error:
        raise ValueError(f"X has indices out of range, or is otherwise no valid sparse matrix: {error}") from None
    X = csr_array(X)
    if not X.has_sorted_indices:
        X = X.tocsc().tocsr()  # quicker than sorting each row
    X.sum_duplicates()
    X.eliminate_zeros()
    return X


def _numbers(name: str, values: object) -> np.ndarray:
    if np.ma.is_masked(values):
        raise ValueError(f"{name} has masked values")
    try:
        array = to_float64(values) if is_array(values) and adapter_for(values) is not NUMPY else np.asarray(values)
        if array.dtype.kind in "cUSmM":
            raise TypeError(f"it has dtype {array.dtype}")
        return np.asarray(array, np.float64, order="C")
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must hold real numbers: {error}") from None


def _one_for_each(name: str, values: object, n: int) -> np.ndarray:
    array = _numbers(name, values)
    if array.shape not in ((n,), (n, 1)):
        raise ValueError(f"{name} must have one value for each of X's {n} rows, not the shape {array.shape}")
    _refuse_first(name, array, ~(np.abs(array) < _LARGEST), "which is NaN, inf or too large")
    return array.reshape(n)


def _refuse_first(name: str, values: np.ndarray, is_bad: np.ndarray, reason: str) -> None:
    if is_bad.any():
        row = np.flatnonzero(is_bad)[0]
        raise ValueError(f"{name}[{row}] is {values.flat[row]:g}, {reason}")


def weights(sample_weight: object, n: int) -> np.ndarray:
    if sample_weight is None:
        return np.ones(n)
    given = _one_for_each("sample_weight", sample_weight, n)
    _refuse_first("sample_weight", given, given < 0, "and must not be negative")
    if not given.any():
        raise ValueError("every sample_weight is zero")
    return given


def targets(given: object, loss: str, weights: np.ndarray, has_intercept: bool) -> Array:
    """A user's `y` as a matrix with a row for each sample: one column, or for softmax one for each class."""
    y = _one_for_each("y", given, len(weights))
    if loss == "squared":
        return y[:, None].copy()
    if loss == "logistic":
        if np.all(np.abs(y) == 1):
            y = (y + 1) / 2
        _refuse_first("y", y, (y != 0) & (y != 1), "but the labels of the logistic loss are 0 and 1, or -1 and 1")
    _refuse_first("y", y, (y < 0) | (y % 1 != 0), "but the labels of softmax are 0, 1, 2 and so on")
    n_classes, present = max(int(y.max()) + 1, 2), np.unique(y[weights > 0])
    if len(present) < n_classes and (has_intercept or n_classes > max(len(y), 2)):
        missing = next((label for label, found in enumerate(present) if label != found), len(present))
        raise ValueError(f"y has no sample of class {missing} with a weight above 0, so the loss has no least value")
    return y[:, None].copy() if loss == "logistic" else (y[:, None] == np.arange(n_classes)).astype(np.float64)
