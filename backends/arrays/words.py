"""The 32-bit integers that codecs compute with, as arrays. `ir.words` has the same operations on symbols."""

from math import prod

from trackopt.backends.arrays.adapter import Adapter, Array
from trackopt.backends.arrays.layout import BLOCK, INDEX_PERIOD


class Words:
    """Blocks and indices run over an array in C order, wherever its elements lie. Reals have `dtype`."""

    def __init__(self, adapter: Adapter, dtype: str) -> None:
        self.adapter, self.xp, self.dtype = adapter, adapter.xp, dtype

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
        return self.xp.reshape(self.xp.reshape(rows, (-1,))[:size], like.shape)

    def block_max(self, word: Array) -> Array:
        """The largest word of each block. The words must not be negative."""
        flat = self.xp.reshape(word, (-1,))
        if flat.shape[0] % BLOCK:
            flat = self.xp.concat([flat, self.adapter.count_up(-flat.shape[0] % BLOCK, word) * 0])
        return self.xp.max(self.xp.reshape(flat, (-1, BLOCK)), axis=1) if flat.shape[0] else flat

    def spread(self, blocks: Array, like: Array) -> Array:
        """Repeat each block's word for all of the block's elements."""
        rows = self.xp.broadcast_to(blocks[:, None], (blocks.shape[0], BLOCK))
        return self.xp.reshape(self.xp.reshape(rows, (-1,))[: prod(like.shape)], like.shape)

    def with_derivative_of(self, source: Array, real: Array) -> Array:
        """Give `real`, which is `source` rounded, the derivative of `source`. Operations on bits have none."""
        if not self.adapter.is_traced(source):
            return real
        return real - self.where(self.xp.isfinite(source), self.adapter.detached(source) - source, 0)

    def without_derivative(self, real: Array) -> Array:
        """Refuses to differentiate it, since the derivative would be lost in its codes."""
        return self.adapter.underivable(real, "a compact step cannot be differentiated; use the rule without Compact")
