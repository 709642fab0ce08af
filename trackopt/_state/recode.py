"""Moves a leaf's state from one storage to another, outside any step and a piece at a time."""

from collections.abc import Callable
from math import prod

from trackopt._state import codecs
from trackopt._state.codecs import EXPONENT, RESIDUAL, Values
from trackopt.backends.arrays import Adapter, Array
from trackopt.backends.arrays.layout import BLOCK, BYTES, CODES, INDEX_PERIOD
from trackopt.backends.arrays.words import Words

_PIECE = 4 * INDEX_PERIOD


def _by_pieces(adapter: Adapter, function: Callable[..., list[Array]], array: Array, *blocks: Array) -> list[Array]:
    """The function's first result has the array's shape, and any other is flat."""
    xp, flat = adapter.xp, adapter.xp.reshape(array, (-1,))
    ends = [(at, min(at + _PIECE, flat.shape[0])) for at in range(0, max(1, flat.shape[0]), _PIECE)]
    with adapter.context(array):
        pieces = (function(flat[a:b], *[own[a // BLOCK : -(-b // BLOCK)] for own in blocks]) for a, b in ends)
        if adapter.why_read_only(flat) or adapter.is_traced(flat) or len(ends) == 1:
            results = [xp.concat(own) for own in zip(*pieces, strict=True)]
        else:  # kept pieces would double the memory, and fragment the heap
            results = []
            for (start, _), parts in zip(ends, pieces, strict=True):
                likes = zip((flat, flat[::BLOCK]), parts, strict=False)
                results = results or [adapter.empty_like(like, adapter.dtype_name(part)) for like, part in likes]
                for result, part, at in zip(results, parts, (start, start // BLOCK), strict=False):
                    result[at : at + part.shape[0]] = part
        return [xp.reshape(results[0], array.shape), *results[1:]]


def holds_codes(adapter: Adapter, array: Array) -> bool:
    return adapter.owns(array) and adapter.dtype_name(array) in CODES


def as_reals(adapter: Adapter, state: Values, name: str, dtype: str) -> Array:
    """What an array of codes stands for. A residual becomes its share of the last place. bfloat16 holds any byte's."""
    w, own = Words(adapter, "float32"), adapter.dtype_name(state[name])

    def share(codes: Array) -> list[Array]:
        return [adapter.cast(adapter.cast(codes, "float32") * 256.0 ** -BYTES[own], dtype)]

    def slot(codes: Array, exponents: Array) -> list[Array]:
        return [adapter.cast(codecs.decoded(w, own, w.whole(codes), w.whole(exponents)), dtype)]

    if name == RESIDUAL:
        return _by_pieces(adapter, share, state[name])[0]
    return _by_pieces(adapter, slot, state[name], state[name + EXPONENT])[0]


def as_codes(adapter: Adapter, reals: Array, name: str, dtype: str) -> Values:
    """The reverse of `as_reals`. What that gave loses nothing."""
    w, half = Words(adapter, "float32"), 256 ** BYTES[dtype] // 2

    def share(piece: Array) -> list[Array]:
        piece = adapter.cast(piece, "float32")
        # No share is above a half, so a larger number is a code that was cast along with the rest of the state.
        codes = w.whole(adapter.xp.round(w.where(abs(piece) > 0.5, piece, piece * (2.0 * half))))
        return [adapter.cast(w.minimum(w.maximum(codes, -half), half - 1), dtype)]

    def slot(piece: Array) -> list[Array]:
        codes, exponents = codecs.encoded(w, dtype, piece, adapter.scalar(0, "float32", piece), 0)
        return [adapter.cast(codes, dtype), adapter.cast(exponents, "uint8")]

    arrays = _by_pieces(adapter, share if name == RESIDUAL else slot, reals)
    return dict(zip((name, name + EXPONENT), arrays, strict=False))


def is_decodable(adapter: Adapter, state: Values, name: str) -> bool:
    if name.endswith(EXPONENT) or not holds_codes(adapter, state[name]):
        return False
    exponents, blocks = state.get(name + EXPONENT), -(-prod(state[name].shape) // BLOCK)
    return name == RESIDUAL or (holds_codes(adapter, exponents) and tuple(exponents.shape) == (blocks,))  # type: ignore[union-attr]


def exact_weights(adapter: Adapter, weights: Array, residual: Array) -> Array:
    w, (half, dtype) = Words(adapter, "float32"), map(adapter.dtype_name, (weights, residual))
    with adapter.context(weights):
        return codecs.exact_weight(w, half, adapter.cast(weights, "float32"), w.whole(residual), dtype)
