"""The 32-bit integers that codecs compute with, as arrays. `ir.words` has the same operations on symbols."""

from math import prod

from trackopt.backends.arrays.adapter import Adapter, Array
from trackopt.backends.arrays.layout import BLOCK, INDEX_PERIOD, channels_last_axes


def _in_blocks(shape: tuple[int, ...]) -> tuple[int, ...]:
    return *shape[:-1], shape[-1] // BLOCK, BLOCK


class Words:
    """Blocks and indices run over an array in C order, wherever its elements lie. Reals have `dtype`.

    With `channels_last` they run as if the second axis were the last, and an array of blocks has a last axis of 1.
    """

    def __init__(self, adapter: Adapter, dtype: str, channels_last: bool = False) -> None:
        self.adapter, self.xp, self.dtype, self.channels_last = adapter, adapter.xp, dtype, channels_last

    def flattened(self, array: Array) -> Array:
        """Its elements in the order of the blocks."""
        if self.channels_last:
            array = self.xp.permute_dims(array, channels_last_axes(array.ndim))
        return self.xp.reshape(array, (-1,))

    def shaped(self, flat: Array, shape: tuple[int, ...]) -> Array:
        """The reverse of `flattened`."""
        if not self.channels_last:
            return self.xp.reshape(flat, shape)
        moved = self.xp.reshape(flat, tuple(shape[axis] for axis in channels_last_axes(len(shape))))
        return self.xp.permute_dims(moved, (0, len(shape) - 1, *range(1, len(shape) - 1)))

    def bits(self, real: Array) -> Array:
        """The bits of the nearest float32."""
        return self.adapter.reinterpret(self.adapter.cast(real, "float32"), "int32")

    def real(self, word: Array) -> Array:
        return self.adapter.cast(self.adapter.reinterpret(word, "float32"), self.dtype)

    def whole(self, real: Array) -> Array:
        return self.adapter.cast(real, "int32")

    def maximum(self, a: Array, b: Array | int) -> Array:
        return self.adapter.function("maximum")(a, b)

    def minimum(self, a: Array, b: Array | int) -> Array:
        return self.adapter.function("minimum")(a, b)

    def where(self, condition: Array, a: Array | int, b: Array | int) -> Array:
        return self.adapter.function("where")(condition, a, b)

    def index(self, like: Array) -> Array:
        """Each element's position, modulo `INDEX_PERIOD`."""
        size = prod(like.shape)
        period = self.adapter.count_up(min(size, INDEX_PERIOD), like)
        rows = self.xp.broadcast_to(period, (-(-size // INDEX_PERIOD), period.shape[0]))
        return self.shaped(self.xp.reshape(rows, (-1,))[:size], like.shape)

    def block_max(self, word: Array) -> Array:
        """The largest word of each block. The words must not be negative."""
        if self._has_blocks_in_rows(word):
            return self.xp.reshape(self.xp.max(self.xp.reshape(word, _in_blocks(word.shape)), axis=-1), (-1,))
        flat = self.flattened(word)
        if flat.shape[0] % BLOCK:
            flat = self.xp.concat([flat, self.adapter.count_up(-flat.shape[0] % BLOCK, word) * 0])
        if not flat.shape[0]:
            return flat
        return self.xp.max(self.xp.reshape(flat, (-1, BLOCK)), axis=1, keepdims=self.channels_last)

    def spread(self, blocks: Array, like: Array) -> Array:
        """Repeat each block's word for all of the block's elements."""
        if self._has_blocks_in_rows(like):
            in_rows = self.xp.reshape(blocks, (*_in_blocks(like.shape)[:-1], 1))
            return self.xp.reshape(self.xp.broadcast_to(in_rows, _in_blocks(like.shape)), like.shape)
        rows = self.xp.broadcast_to(self.xp.reshape(blocks, (blocks.shape[0], 1)), (blocks.shape[0], BLOCK))
        return self.shaped(self.xp.reshape(rows, (-1,))[: prod(like.shape)], like.shape)

    def _has_blocks_in_rows(self, array: Array) -> bool:
        """It then need not be flattened, for which JAX would gather the shards of its last axis."""
        return not self.channels_last and array.ndim > 1 and 0 not in array.shape and array.shape[-1] % BLOCK == 0

    def with_derivative_of(self, source: Array, real: Array) -> Array:
        """Give `real`, which is `source` rounded, the derivative of `source`. Operations on bits have none."""
        if not self.adapter.is_traced(source):
            return real
        return real - self.where(self.xp.isfinite(source), self.adapter.detached(source) - source, 0)

    def without_derivative(self, real: Array) -> Array:
        """Refuses to differentiate it, since the derivative would be lost in its codes."""
        return self.adapter.underivable(real, "a compact step cannot be differentiated; use the rule without Compact")
