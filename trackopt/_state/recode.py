"""Moves a leaf's state from one storage to another, outside any step and a piece at a time."""

from collections.abc import Callable, Iterator
from math import prod

from trackopt._state import codecs
from trackopt._state.codecs import EXPONENT, RESIDUAL, Values
from trackopt.backends.arrays import Adapter, Array
from trackopt.backends.arrays.layout import BLOCK, BYTES, CODES, INDEX_PERIOD
from trackopt.backends.arrays.words import Words

_PIECE = 4 * INDEX_PERIOD


def count_blocks(size: int) -> int:
    """The number of blocks that this many codes take. The last may be partly filled."""
    return -(-size // BLOCK)


def _by_pieces(adapter: Adapter, function: Callable[..., list[Array]], array: Array, *blocks: Array) -> list[Array]:
    """Apply a function to each piece of an array, and to the matching pieces of arrays with one value for each block.

    The function's first result has a value for each element, and gets the array's shape. A second result has a value
    for each block, and stays flat.
    """
    xp = adapter.xp
    flat = xp.reshape(array, (-1,))
    starts = range(0, max(1, flat.shape[0]), _PIECE)

    def apply_at(start: int) -> list[Array]:
        end = min(start + _PIECE, flat.shape[0])
        return function(flat[start:end], *[values[start // BLOCK : count_blocks(end)] for values in blocks])

    with adapter.context(array):
        pieces = (apply_at(start) for start in starts)
        if adapter.why_read_only(flat) or adapter.is_traced(flat) or len(starts) == 1:
            results = [xp.concat(parts) for parts in zip(*pieces, strict=True)]
        else:
            results = _joined_in_place(adapter, flat, starts, pieces)
        return [xp.reshape(results[0], array.shape), *results[1:]]


def _joined_in_place(adapter: Adapter, flat: Array, starts: range, pieces: Iterator[list[Array]]) -> list[Array]:
    """Write each piece into the results as it comes. To keep them all would double the memory and fragment the heap."""
    results: list[Array] = []
    for start, parts in zip(starts, pieces, strict=True):
        if not results:
            for like, part in zip((flat, flat[::BLOCK]), parts, strict=False):
                results.append(adapter.empty_like(like, adapter.dtype_name(part)))
        for result, part, offset in zip(results, parts, (start, start // BLOCK), strict=False):
            result[offset : offset + part.shape[0]] = part
    return results


def holds_codes(adapter: Adapter, array: Array) -> bool:
    return adapter.owns(array) and adapter.dtype_name(array) in CODES


def as_reals(adapter: Adapter, state: Values, name: str, dtype: str) -> Array:
    """The values that an array of codes stands for. bfloat16 holds those of 8-bit codes exactly.

    A residual becomes a fraction of its weight's last place.
    """
    w, code_dtype = Words(adapter, "float32"), adapter.dtype_name(state[name])

    def residual(codes: Array) -> list[Array]:
        return [adapter.cast(adapter.cast(codes, "float32") * 256.0 ** -BYTES[code_dtype], dtype)]

    def slot(codes: Array, exponents: Array) -> list[Array]:
        return [adapter.cast(codecs.decoded(w, code_dtype, w.whole(codes), w.whole(exponents)), dtype)]

    if name == RESIDUAL:
        return _by_pieces(adapter, residual, state[name])[0]
    codes, exponents = state[name], state[name + EXPONENT]
    if exponents.ndim == 1:
        return _by_pieces(adapter, slot, codes, exponents)[0]
    moved = Words(adapter, "float32", channels_last=True)
    (reals,) = _by_pieces(adapter, slot, moved.flattened(codes), exponents[:, 0])
    return adapter.copy(moved.shaped(reals, codes.shape))


def as_codes(adapter: Adapter, reals: Array, name: str, dtype: str, channels_last: bool = False) -> Values:
    """The reverse of `as_reals`. Values that came from codes are coded again without loss."""
    w = Words(adapter, "float32")
    limit = 256 ** BYTES[dtype] // 2  # a residual's codes run from -limit to limit - 1

    def residual(piece: Array) -> list[Array]:
        piece = adapter.cast(piece, "float32")
        # No fraction is above a half, so a larger number is a code that was cast along with the rest of the state.
        codes = w.whole(adapter.xp.round(w.where(abs(piece) > 0.5, piece, piece * (2.0 * limit))))
        return [adapter.cast(w.minimum(w.maximum(codes, -limit), limit - 1), dtype)]

    def slot(piece: Array) -> list[Array]:
        codes, exponents = codecs.encoded(w, dtype, piece, phase=adapter.scalar(0, "float32", piece), salt=0)
        return [adapter.cast(codes, dtype), adapter.cast(exponents, "uint8")]

    if name == RESIDUAL:
        return {name: _by_pieces(adapter, residual, reals)[0]}
    if channels_last:
        moved = Words(adapter, "float32", channels_last=True)
        codes, exponents = _by_pieces(adapter, slot, moved.flattened(reals))
        return {name: moved.shaped(codes, reals.shape), name + EXPONENT: exponents[:, None]}
    codes, exponents = _by_pieces(adapter, slot, reals)
    return {name: codes, name + EXPONENT: exponents}


def is_decodable(adapter: Adapter, state: Values, name: str) -> bool:
    """Whether the array of this name holds codes, and has the exponents that they need."""
    if name.endswith(EXPONENT) or not holds_codes(adapter, state[name]):
        return False
    if name == RESIDUAL:
        return True
    exponents = state.get(name + EXPONENT)
    return exponents is not None and holds_codes(adapter, exponents) and exponents_fit(exponents, state[name].shape)


def exponents_fit(exponents: Array, shape: tuple[int, ...]) -> bool:
    """Whether they have one value for each block of codes of this shape, in either order of the blocks."""
    n_blocks = count_blocks(prod(shape))
    return tuple(exponents.shape) == (n_blocks,) or (len(shape) >= 4 and tuple(exponents.shape) == (n_blocks, 1))


def exact_weights(adapter: Adapter, weights: Array, residual: Array) -> Array:
    w = Words(adapter, "float32")
    half, dtype = adapter.dtype_name(weights), adapter.dtype_name(residual)
    with adapter.context(weights):
        return codecs.exact_weight(w, half, adapter.cast(weights, "float32"), w.whole(residual), dtype)
