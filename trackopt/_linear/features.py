"""The products with `X` that the direct methods need. `X` stays where it lies, and all results are NumPy's float64."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from trackopt._linear.data import is_sparse
from trackopt._linear.design import minus_row, on_host, with_values
from trackopt.backends.arrays import NUMPY, Adapter, Array

_BLOCK = 2**16  # values that stay in a CPU's cache between two operations
_DEVICE_BLOCK = 2**23
_LEAST_ROWS = 512  # of a block whose Gram matrix is taken
_FAR = 100.0  # a column whose values are this many times their spread would lose digits in a Gram matrix
_SAMPLED_ROWS = 1024


class Features:
    """`X - shift`, and then one more column that is `constant`: 1 for an intercept, and otherwise 0.

    A dense `X` may be float32, and is then widened a block at a time.
    """

    def __init__(self, adapter: Adapter, X: Any, constant: float, shift: np.ndarray | None = None) -> None:
        self.adapter, self.X, self.constant, self.is_sparse = adapter, X, constant, is_sparse(X)
        self.n_rows, self.n_columns = X.shape[0], X.shape[1] + 1
        self.shift = np.zeros(X.shape[1]) if shift is None else shift
        # A sparse X comes with its shift already subtracted. A dense one is shifted a block at a time.
        shifts_blocks = shift is not None and not self.is_sparse and shift.any()
        self._block_shift = self._in_library(self.shift) if shifts_blocks else None
        self._needs_blocks = not self.is_sparse and (shifts_blocks or adapter.dtype_name(X) != "float64")
        self._matmul = adapter.function("matmul") if adapter is not NUMPY else lambda a, b: a @ b

    @staticmethod
    def of(adapter: Adapter, X: Any, constant: float) -> "Features":
        """With an intercept, a column far from 0 is shifted by one of its own values, which rounds nothing."""
        if not is_sparse(X) and adapter.widest(X) != "float64":
            adapter, X = NUMPY, adapter.to_numpy(X)
        plain, shift = Features(adapter, X, constant), np.zeros(X.shape[1])
        columns = slice(None) if constant else slice(0)
        for n_rows in (5, 255):  # the first look rules out nearly all columns
            sample = np.sort(plain._sample(n_rows, columns), axis=0)
            low, middle, high = sample[[len(sample) // 8, len(sample) // 2, -1 - len(sample) // 8]]
            is_far = np.abs(middle) > _FAR * (high - low)
            columns = np.arange(X.shape[1])[columns][is_far]
            if not len(columns):
                return plain
        shift[columns] = middle[is_far]
        return Features(adapter, minus_row(X, shift) if plain.is_sparse else X, constant, shift)

    def _sample(self, n_rows: int, columns: slice | np.ndarray) -> np.ndarray:
        sample = self.X[:: max(1, self.n_rows // n_rows), :]
        return sample[:, columns].toarray() if self.is_sparse else on_host(sample)[:, columns].astype(np.float64)

    def _in_library(self, values: np.ndarray) -> Array:
        return values if self.adapter is NUMPY else self.adapter.from_numpy(values, "float64", self.X)

    @property
    def n_values(self) -> int:
        return self.X.nnz if self.is_sparse else self.n_rows * self.n_columns

    def _widened(self, block: Array, columns: slice = slice(None)) -> Array:
        if self.is_sparse:
            return block.toarray()
        return self.adapter.cast(block, "float64") if self._block_shift is None else block - self._block_shift[columns]

    def _blocks(self, width: int, least_rows: int = 1) -> Iterator[tuple[slice, Array]]:
        """Dense blocks of rows. `width` is that of the arrays that are made from each."""
        size = max(least_rows, (_BLOCK if self.adapter is NUMPY else _DEVICE_BLOCK) // width)
        for first in range(0, self.n_rows, size):
            rows = slice(first, min(first + size, self.n_rows))
            yield rows, self._widened(self.X[rows, :])

    def blocks_on_host(self, width: int) -> Iterator[tuple[slice, np.ndarray]]:
        """Dense blocks of rows in NumPy, with the constant column."""
        for rows, block in self._blocks(width, least_rows=64):
            yield rows, np.column_stack([on_host(block), np.full(block.shape[0], self.constant)])

    def times(self, weights: np.ndarray) -> np.ndarray:
        """The margins, with a column for each row of the weights. Columns are contiguous, for sums over classes."""
        coefficients = self._in_library(weights[:, :-1])
        if self.is_sparse:
            margins = np.asfortranarray(self.X @ coefficients.T)
        elif self._needs_blocks:
            margins = np.hstack([on_host(self._matmul(coefficients, b.T)) for _, b in self._blocks(self.n_columns)]).T
        else:
            margins = on_host(self._matmul(coefficients, self.X.T)).T
        margins += self.constant * weights[:, -1]
        return margins

    def gathered(self, residuals: np.ndarray) -> np.ndarray:
        """`residuals' @ features`, with the shape of the weights."""
        given, total = self._in_library(residuals), np.empty((residuals.shape[1], self.n_columns))
        if self._needs_blocks:
            parts = (self._matmul(given[rows, :].T, block) for rows, block in self._blocks(self.n_columns))
            total[:, :-1] = on_host(sum(parts))
        else:
            total[:, :-1] = (self._transposed @ given).T if self.is_sparse else on_host(self._matmul(given.T, self.X))
        total[:, -1] = self.constant * residuals.sum(axis=0)
        return total

    def gram(self, roots: np.ndarray) -> np.ndarray:
        """`Z'Z`, where a row of `Z` has the sample's features times each of its `roots` in turn."""
        xp, n_roots, n = self.adapter.xp, roots.shape[1], self.n_columns
        if n_roots > 1:
            total = 0.0
            for rows, block in self._blocks(n * n_roots, _LEAST_ROWS):
                ones = self._in_library(np.full((block.shape[0], 1), self.constant))
                Z = self._in_library(roots[rows])[:, :, None] * xp.concat([block, ones], axis=1)[:, None, :]
                Z = xp.reshape(Z, (block.shape[0], -1))
                total = total + self._matmul(Z.T, Z)
            return on_host(total)
        gram, root = np.empty((n, n)), roots[:, 0]
        if self.is_sparse and self.sparse_gram_cost < self.n_rows * n * n / 50:
            scaled = with_values(self.X, self.X.data * np.repeat(root, np.diff(self.X.indptr)))
            gram[:-1, :-1], sums = (scaled.T.tocsr() @ scaled).toarray(), root @ scaled
        else:
            is_even = root.min() == root.max()  # then the result is scaled once, and not each block
            given = self._in_library(roots)
            total = sums = 0.0
            for rows, block in self._blocks(n, _LEAST_ROWS):
                scaled = block if is_even else block * given[rows, :]
                total = total + self._matmul(scaled.T, scaled)
                sums = sums + self._matmul(given[rows, 0], scaled)
            factor = root[0] if is_even else 1.0
            gram[:-1, :-1], sums = factor**2 * on_host(total), factor * on_host(sums)
        gram[-1] = gram[:, -1] = self.constant * np.append(sums, root @ root)
        return gram

    @cached_property
    def sparse_gram_cost(self) -> float:
        """About the nanoseconds that SciPy's product takes."""
        lengths = np.diff(self.X.indptr).astype(np.float64)
        return 4 * float(lengths @ lengths) + 20 * self.X.nnz

    def row_gram(self, scales: np.ndarray | None) -> np.ndarray:
        """`XX'`, without the constant column. `scales` multiply the columns."""
        if self.is_sparse:
            X = self.X if scales is None else with_values(self.X, self.X.data * scales[self.X.indices])
            return (X @ X.T).toarray()
        total, size = 0.0, max(4 * _LEAST_ROWS, _BLOCK // self.n_rows)
        for first in range(0, self.n_columns - 1, size):
            columns = slice(first, min(first + size, self.n_columns - 1))
            block = self._widened(self.X[:, columns], columns)
            block = block if scales is None else block * self._in_library(scales[columns])
            total = total + self._matmul(block, block.T)
        return on_host(total)

    def columns(self, chosen: np.ndarray) -> "Features":
        """These columns of `X`, which are in rising order, and the constant one."""
        if len(chosen) == self.n_columns - 1:
            return self
        if self.is_sparse:
            return Features(NUMPY, self._by_column[:, chosen].tocsr(), self.constant, self.shift[chosen])
        index = chosen if self.adapter is NUMPY else self.adapter.from_numpy(chosen, self.adapter.index_dtype(), self.X)
        return Features(self.adapter, self.adapter.xp.take(self.X, index, axis=1), self.constant, self.shift[chosen])

    @cached_property
    def _transposed(self) -> Any:
        return self.X.T

    @cached_property
    def _by_column(self) -> Any:
        return self.X.tocsc()

    def every(self, stride: int) -> "Features":
        """A copy of some rows."""
        rows = self.X[::stride, :]
        return Features(self.adapter, rows if self.is_sparse else self.adapter.copy(rows), self.constant, self.shift)

    @cached_property
    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Roughly, each column's mean, or 0 without an intercept, and its mean square about that.

        They set the units of a report or of a first guess, and no result depends on their being exact.
        """
        mean, squares = self._moments(stride=1 if self.is_sparse else max(1, self.n_rows // _SAMPLED_ROWS))
        if self.n_rows >= 2 * _SAMPLED_ROWS and not self.is_sparse:
            unseen = np.flatnonzero(squares == 0)  # these may have values in the rows that were skipped
            if len(unseen):
                mean[unseen], squares[unseen] = self.columns(unseen)._moments(stride=1)
        return mean, np.maximum(squares - mean**2, 1e-12 * squares)

    def _moments(self, stride: int) -> tuple[np.ndarray, np.ndarray]:
        if self.is_sparse:
            X, n_rows = self.X, self.n_rows
            sums = np.bincount(X.indices, X.data, minlength=X.shape[1])
            squares = np.bincount(X.indices, X.data**2, minlength=X.shape[1])
        else:
            sample = Features(self.adapter, self.X[::stride, :], 0.0, self.shift)
            n_rows = sample.n_rows
            sums, squares = np.zeros((2, self.n_columns - 1))
            for _, block in sample._blocks(self.n_columns):
                rows = on_host(block)
                sums = sums + np.ones(len(rows)) @ rows
                squares = squares + np.einsum("ij,ij->j", rows, rows)
        return self.constant * sums / n_rows, squares / n_rows
