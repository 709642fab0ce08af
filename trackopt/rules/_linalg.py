"""The linear algebra of Muon and SOAP. Each function takes a stack of matrices, and treats each by itself."""

from trackopt.backends.arrays import Array, Namespace, adapter_for


def orthogonalised(
    xp: Namespace, a: Array, coefficients: tuple[float, ...], steps: int, eps: float, scale: float
) -> Array:
    """`a` with its singular values taken near `scale` by a quintic Newton-Schulz iteration, in its own dtype."""
    first, third, fifth = coefficients  # of these powers of the singular values
    adapter = adapter_for(a)
    dtype, product = adapter.dtype_name(a), adapter.multiplier(a)
    short, long = sorted(a.shape[1:])
    is_tall = a.shape[1] > a.shape[2]
    a = adapter.divided(a, xp.maximum(adapter.norms(a), eps))

    def times(left: Array, right: Array, *added: Array, is_symmetric: bool = False) -> Array:
        """A tall matrix is iterated from the right, so that its Gram matrix is the smaller one."""
        if is_tall:
            left, right = right, left
        return product(left, right, *added, is_symmetric=is_symmetric)

    # Polynomials of one Gram matrix commute, so their products are symmetric, but for half precision's rounding.
    commutes = not adapter.is_half(a)
    # For an oblong matrix it is cheaper to take several steps on one Gram matrix. Longer runs would lose accuracy.
    is_nearly_square = 2 * long <= 3 * short
    longest_run = 3 if commutes else 2
    runs = _run_lengths(steps, longest=1 if is_nearly_square else longest_run)
    if max(runs, default=1) > 1:
        index = adapter.count_up(short, a)
        linear = first * adapter.cast(index[:, None] == index[None, :], dtype if commutes else "float32")
    for number, length in enumerate(runs):
        gain = scale if number == len(runs) - 1 else 1.0
        gram, total = times(a, transposed(xp, a), is_symmetric=True), None
        higher = times(gram, gram, gram, third, fifth, is_symmetric=True)
        for _ in range(length - 1):
            factor = adapter.cast(linear + higher, dtype)
            total = factor if total is None else times(factor, total, is_symmetric=commutes)
            gram = times(factor, times(gram, factor, is_symmetric=commutes), is_symmetric=commutes)
            higher = times(gram, gram, gram, third, fifth, is_symmetric=commutes)
        if total is None:
            a = times(higher, a, a, gain * first, gain)
        else:
            a = times(times(higher, total, total, gain * first, gain, is_symmetric=commutes), a)
    return a if runs else adapter.cast(scale * a, dtype)


def _run_lengths(steps: int, longest: int) -> list[int]:
    """Split the steps into runs of the longest length, after one shorter run for any that are left over."""
    n_full, left_over = divmod(steps, longest)
    full_runs = [longest] * n_full
    return [left_over, *full_runs] if left_over else full_runs


def transposed(xp: Namespace, a: Array) -> Array:
    return xp.permute_dims(a, (0, 2, 1))


# Where gradients have not yet spanned a matrix, LAPACK's basis is made of rounding errors, and no two libraries
# or shardings would agree on it. So the next two functions choose that part of the basis, and each vector's sign.


def eigenbasis(xp: Namespace, gram: Array) -> Array:
    """Eigenvectors as columns, the largest first."""
    gram, size = _scaled(xp, gram), gram.shape[-1]
    fixed = adapter_for(gram).detached(gram)
    values, vectors = xp.linalg.eigh(fixed)
    largest = values[:, None, -1:]
    is_null = values[:, None, :] <= _noise(xp, gram) * largest
    null = xp.where(is_null, vectors, 0.0)
    inverted = vectors / xp.where(is_null, xp.inf, values[:, None, :])
    # This subtracts 0. It gives the null space its derivative, which eigh's own does not where eigenvalues tie.
    null = null - xp.matmul(inverted, xp.matmul(transposed(xp, vectors), xp.matmul(gram - fixed, null)))
    rank = (xp.astype(adapter_for(gram).count_up(size, gram), gram.dtype) + 1) / size
    within_null = xp.matmul(transposed(xp, null), (1 + rank[:, None]) * null)
    ordering = xp.matmul(null, xp.matmul(within_null, transposed(xp, null)))
    vectors = xp.flip(xp.linalg.eigh(gram - ordering * xp.maximum(largest, 1.0))[1], axis=2)
    return xp.where(xp.matmul(xp.sqrt(rank)[None, :], vectors) < 0, -vectors, vectors)


def improved_basis(xp: Namespace, gram: Array, basis: Array) -> tuple[Array, Array]:
    """One step of power iteration, and for each new column the old one that it comes from, as a row."""
    image = xp.matmul(_scaled(xp, gram), basis)
    values = xp.sum(basis * image, axis=1, keepdims=True)
    noise = _noise(xp, gram) * xp.max(values, axis=2, keepdims=True)
    order = xp.argsort(xp.where(values <= noise, 0.0, -values), axis=2, stable=True)
    image, basis = reordered(xp, image, order, axis=2), reordered(xp, basis, order, axis=2)
    q, r = xp.linalg.qr(image)
    is_spanned = xp.abs(diagonals(xp, r)) > noise
    if adapter_for(r).is_traced(r) or not xp.all(is_spanned):
        q, r = xp.linalg.qr(xp.where(is_spanned, image, basis))
    return xp.where(diagonals(xp, r) < 0, -q, q), order


def reordered(xp: Namespace, a: Array, order: Array, axis: int) -> Array:
    """Permute each matrix's rows (axis 1) or columns (axis 2). `order` has a row of indices for each matrix."""
    return xp.take_along_axis(a, xp.broadcast_to(order if axis == 2 else transposed(xp, order), a.shape), axis=axis)


def diagonals(xp: Namespace, a: Array) -> Array:
    """Each matrix's diagonal, as a row."""
    return xp.linalg.diagonal(a)[:, None, :]


def _scaled(xp: Namespace, gram: Array) -> Array:
    """Scale the largest diagonal entry to 1. NaN becomes 0, since LAPACK would raise and the parameters show it."""
    largest = xp.max(diagonals(xp, gram), axis=2, keepdims=True)
    gram = gram / xp.where(largest == 0, 1.0, largest)
    return xp.where(xp.isfinite(gram), gram, 0.0)


def _noise(xp: Namespace, like: Array) -> float:
    return float(xp.finfo(like.dtype).eps) ** 0.75
