"""The 32-bit integers that codecs compute with, as symbols. `arrays.words` has the same operations on arrays."""

from collections.abc import Callable
from typing import Any

from trackopt.backends.ir.trace import Symbol, Tracer


def _operator(op: str) -> Callable[["Word", "Word | int"], "Word"]:
    return lambda a, b: a.words.emit(f"word_{op}", a, b)


class Word:
    """Stands for one element, or for one block of elements. Its arithmetic wraps around."""

    def __init__(self, words: "Words", index: int) -> None:
        self.words, self.index = words, index

    __add__, __sub__, __mul__ = _operator("add"), _operator("subtract"), _operator("multiply")
    __and__, __or__, __lshift__, __rshift__ = _operator("and"), _operator("or"), _operator("left"), _operator("right")

    def __lt__(self, other: "Word | int") -> Symbol:
        return Symbol(self.words.tracer, self.words.emit("word_less", self, other).index, bool)

    def __gt__(self, other: "Word | int") -> Symbol:
        return Symbol(self.words.tracer, self.words.emit("word_less", other, self).index, bool)


class Words:
    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer

    def emit(self, op: str, *operands: Any) -> Word:
        nodes = [self.tracer.emit("word", a) if type(a) is int else a for a in operands]
        return Word(self, self.tracer.emit(op, *[node.index for node in nodes]).index)

    def load(self, name: str) -> Word:
        return Word(self, self.tracer.load(name).index)

    def stored(self, value: Word | Symbol) -> Symbol:
        return Symbol(self.tracer, value.index)

    def bits(self, real: Symbol) -> Word:
        return self.emit("bits", real)

    def real(self, word: Word) -> Symbol:
        return self.stored(self.emit("real", word))

    def whole(self, real: Symbol) -> Word:
        return self.emit("whole", real)

    def maximum(self, a: Word, b: Word | int) -> Word:
        return self.emit("word_maximum", a, b)

    def minimum(self, a: Word, b: Word | int) -> Word:
        return self.emit("word_minimum", a, b)

    def where(self, condition: Symbol, a: Word | int, b: Word | int) -> Word:
        return self.emit("word_where", condition, a, b)

    def index(self, like: Word) -> Word:
        return self.emit("index")

    def block_max(self, word: Word) -> Word:
        return self.emit("block_max", word)

    def spread(self, blocks: Word, like: Word) -> Word:
        return blocks

    def with_derivative_of(self, source: Symbol, real: Symbol) -> Symbol:
        return real

    def without_derivative(self, real: Symbol) -> Symbol:
        return real
