"""The linear algebra of Muon and SOAP."""

from math import prod
from typing import Any

from trackopt.backends.arrays import Array, Namespace, adapter_for


def matrix_shape(shape: tuple[int, ...], data_format: str) -> tuple[int, int]:
    """A tensor's outputs by all else, in the order in which they lie. A vector is one column or row."""
    if data_format == "channels_last":
        return prod(shape[:-1]), prod(shape[-1:])
    return prod(shape[:1]), prod(shape[1:])


def orthogonalised(
    xp: Namespace, a: Array, coefficients: tuple[float, ...], steps: int, eps: float, dtype: str | None
) -> Array:
    """`a` with its singular values taken near 1 by a quintic Newton-Schulz iteration."""
    adapter, (first, third, fifth) = adapter_for(a), coefficients
    wide, is_tall = adapter.dtype_name(a), a.shape[0] > a.shape[1]
    norm = xp.maximum(xp.linalg.vector_norm(xp.linalg.vector_norm(a, axis=1)), eps)
    a = adapter.cast(adapter.cast(a, dtype or wide) / norm, dtype or wide)

    def times(left: Array, right: Array, *added: Any) -> Array:
        """A tall matrix is iterated from the right, so that its Gram matrix is the smaller one."""
        return adapter.product(right, left, *added) if is_tall else adapter.product(left, right, *added)

    # On an oblong matrix, a second step on the Gram matrix alone is cheaper. A third would lose accuracy.
    pairs = steps // 2 if 2 * max(a.shape) > 3 * min(a.shape) else 0
    for _ in range(steps - 2 * pairs):
        gram = times(a, a.T)
        a = times(times(gram, gram, gram, third, fifth), a, a, first)
    if pairs:
        index = adapter.count_up(min(a.shape), a)
        linear = first * adapter.cast(index[:, None] == index[None, :], wide)
    for _ in range(pairs):
        gram = times(a, a.T)
        factor = adapter.cast(linear + times(gram, gram, gram, third, fifth), dtype or wide)
        gram = times(factor, times(gram, factor))
        a = times(times(times(gram, gram, gram, third, fifth), factor, factor, first), a)
    return a


# Where gradients have not yet spanned a matrix, LAPACK's basis is made of rounding errors, and no two libraries
# or shardings would agree on it. Both functions fill that space by a rule, and fix each vector's sign.


def eigenbasis(xp: Namespace, gram: Array) -> Array:
    """Eigenvectors as columns, the largest first."""
    gram = _scaled(xp, gram)
    values, vectors = xp.linalg.eigh(gram)
    null = xp.where(values <= _noise(xp, gram) * values[-1], vectors, 0.0)
    rank = (xp.astype(adapter_for(gram).count_up(gram.shape[0], gram), gram.dtype) + 1) / gram.shape[0]
    ordering = xp.matmul(null, xp.matmul(xp.matmul(null.T, (1 + rank[:, None]) * null), null.T))
    vectors = xp.flip(xp.linalg.eigh(gram - ordering * xp.maximum(values[-1], 1.0))[1], axis=1)
    return xp.where(xp.matmul(xp.sqrt(rank), vectors) < 0, -vectors, vectors)


def improved_basis(xp: Namespace, gram: Array, basis: Array) -> tuple[Array, Array]:
    """One step of power iteration, and for each new column the old one that it comes from."""
    image = xp.matmul(_scaled(xp, gram), basis)
    values = xp.sum(basis * image, axis=0)
    noise = _noise(xp, gram) * xp.max(values)
    order = xp.argsort(xp.where(values <= noise, 0.0, -values), stable=True)
    image, basis = xp.take(image, order, axis=1), xp.take(basis, order, axis=1)
    q, r = xp.linalg.qr(image)
    is_spanned = xp.abs(xp.linalg.diagonal(r)) > noise
    if adapter_for(r).is_traced(r) or not xp.all(is_spanned):
        q, r = xp.linalg.qr(xp.where(is_spanned, image, basis))
    return xp.where(xp.linalg.diagonal(r) < 0, -q, q), order


def _scaled(xp: Namespace, gram: Array) -> Array:
    """To a size that LAPACK can work at. It would raise on NaN, which the parameters show anyway."""
    gram = gram / xp.max(xp.linalg.diagonal(gram))
    return xp.where(xp.isfinite(gram), gram, 0.0)


def _noise(xp: Namespace, like: Array) -> float:
    return float(xp.finfo(like.dtype).eps) ** 0.75
