"""Turns a user's features, labels and weights into checked arrays."""

from typing import Any

import numpy as np

from trackopt.backends.arrays import NUMPY, Adapter, Array, adapter_for, is_array, to_float64

MOST_SPARSE_FEATURES = 2**31 - 1
_LARGEST = 1e150  # whose square is still finite
_CHECKSUM_WORDS = 2039  # a prime, so that no row or column falls in step with it


def is_sparse(X: object) -> bool:
    return hasattr(X, "tocsr")


def features(X: Any) -> tuple[Adapter, Any]:
    """A dense matrix in C order, which is float32 if it was, or a canonical CSR matrix.

    A dense NumPy array may share memory with the user's. Anything else is a copy.
    """
    adapter: Adapter
    if is_sparse(X):
        adapter, X = NUMPY, canonical(X)
    elif is_array(X) and adapter_for(X) is not NUMPY:
        adapter = adapter_for(X)
        if adapter.is_complex(X) or adapter.is_sparse(X):
            raise TypeError("X must be real, and dense or one of SciPy's sparse matrices")
        X = adapter.detached(X)
        X = adapter.copy(X) if adapter.dtype_name(X) in ("float32", "float64") else adapter.cast(X, adapter.widest(X))
    else:
        adapter, X = NUMPY, _numbers("X", X, keeps_single=True)
    if X.ndim != 2 or not X.shape[0] or not X.shape[1]:
        raise ValueError(f"X must have a row for each sample and a column for each feature, not the shape {X.shape}")
    values = X.data if is_sparse(X) else X
    largest = _LARGEST if adapter.widest(values) == "float64" else 1e18
    if not adapter.sum_of_squares(values) < largest**2:  # a quick test, which only passes if every value does
        _refuse_large_value(X, to_float64(values), largest)
    return adapter, X


def _refuse_large_value(X: Any, values: np.ndarray, largest: float) -> None:
    is_small = np.abs(values) < largest
    if is_small.all():
        return
    first = int(np.argmin(is_small))
    if is_sparse(X):
        row, column = X.indptr.searchsorted(first, "right") - 1, X.indices[first]
    else:
        row, column = divmod(first, X.shape[1])
    raise ValueError(f"X has NaN, inf or a value beyond {largest:g} in row {row}, column {column}")


def checksum(X: np.ndarray) -> bytes:
    """Bytes that change with any value of `X`, and with their order. They take one pass at the speed of memory."""
    words = X.reshape(-1).view(f"u{X.itemsize}")
    whole = len(words) - len(words) % _CHECKSUM_WORDS
    return words[:whole].reshape(-1, _CHECKSUM_WORDS).sum(axis=0, dtype=words.dtype).tobytes() + words[whole:].tobytes()


def checked_sparse(X: Any) -> Any:
    """`X` as a compressed matrix with checked indices, since SciPy's loops trust them. It may share `X`'s memory."""
    if X.ndim != 2 or X.shape[1] > MOST_SPARSE_FEATURES:
        raise ValueError(f"a sparse X must be a matrix of at most {MOST_SPARSE_FEATURES:,} columns, not {X.shape}")
    if X.dtype.kind not in "biuf":
        raise TypeError(f"X must hold real numbers, not {X.dtype}")
    try:
        if not hasattr(X, "check_format"):
            X = X.tocoo()
            values = X.data if X.dtype == np.float32 else X.data.astype(np.float64)  # repeats are added up
            return type(X)((values, X.coords), shape=X.shape).tocsr()
        X = type(X)((X.data, X.indices, X.indptr), shape=X.shape)
        if (np.diff(X.indptr) < 0).any():  # SciPy's own check passes any such matrix without a value
            raise ValueError("indptr must not fall")
        X.check_format(full_check=True)
    except ValueError as error:
        raise ValueError(f"X has indices out of range, or is otherwise not a valid sparse matrix: {error}") from None
    return X


def canonical(X: Any) -> Any:
    """A checked CSR copy in float64, with distinct indices in each row, in rising order."""
    from scipy.sparse import csr_array

    X = checked_sparse(X)
    X = csr_array(type(X)((X.data.astype(np.float64), X.indices.copy(), X.indptr.copy()), shape=X.shape))
    if not X.has_sorted_indices:
        X = X.tocsc().tocsr()  # quicker than sorting each row
    X.sum_duplicates()
    X.eliminate_zeros()
    return X


def _numbers(name: str, values: object, keeps_single: bool = False) -> np.ndarray:
    if np.ma.is_masked(values):
        raise ValueError(f"{name} has masked values")
    try:
        array = to_float64(values) if is_array(values) and adapter_for(values) is not NUMPY else np.asarray(values)
        if array.dtype.kind in "cUSmM":
            raise TypeError(f"it has dtype {array.dtype}")
        dtype = np.float32 if keeps_single and array.dtype.name == "float32" else np.float64
        return np.asarray(array, dtype, order="C")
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


def targets(given: object, loss: str, weights: np.ndarray, has_intercept: bool, n_classes: int | None) -> Array:
    """A user's `y` as a matrix with a row for each sample: one column, or for softmax one for each class."""
    y = _one_for_each("y", given, len(weights))
    if loss == "squared":
        return y[:, None].copy()
    if loss == "logistic":
        if np.all(np.abs(y) == 1):
            y = (y + 1) / 2
        _refuse_first("y", y, (y != 0) & (y != 1), "but the labels of the logistic loss are 0 and 1, or -1 and 1")
    _refuse_first("y", y, (y < 0) | (y != np.floor(y)), "but the labels of softmax are 0, 1, 2 and so on")
    if n_classes is not None:
        _refuse_first("y", y, y >= n_classes, f"but n_classes is {n_classes}")
    else:
        n_classes = max(int(y.max()) + 1, 2)
        # The labels are capped, so that a huge one cannot make a huge array of counts.
        capped = np.minimum(y, len(y) + 1).astype(np.int64)
        counts = np.bincount(capped, weights, minlength=min(n_classes, len(y) + 2))
        if not counts.all() and (has_intercept or n_classes > max(len(y), 2)):
            raise ValueError(
                f"y has no sample of class {counts.argmin()} with a weight above 0, so the loss has no least value. "
                "If that is meant, give n_classes"
            )
    return y[:, None].copy() if loss == "logistic" else (y[:, None] == np.arange(n_classes)).astype(np.float64)
