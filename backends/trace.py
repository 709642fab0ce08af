"""Runs array API code on symbols, and records it as a program for one element."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from math import e, inf, nan, pi
from numbers import Real
from typing import Any, NoReturn

# ("load", array name), ("scalar", position), or an operation and the positions of earlier nodes.
Node = tuple[Any, ...]

COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")
LOGIC = ("logical_and", "logical_or", "logical_xor")
LIBM = ("exp", "expm1", "log", "log1p", "log2", "log10", "sin", "cos", "tan", "atan", "tanh", "floor", "ceil")
LIBM_BINARY = ("pow", "atan2", "hypot", "copysign")


class Untraceable(Exception):
    """The code does something that an elementwise kernel cannot."""


class InPlaceWrite(TypeError):
    """The code writes into an array that belongs to the caller."""


@dataclass(frozen=True, eq=False)
class Program:
    """Straight-line code on floats and booleans. Equal programs are one object.

    It holds no number: each one is a "scalar" node, whose value arrives with the launch.
    """

    nodes: tuple[Node, ...]
    stores: tuple[tuple[str, int], ...]
    sums: tuple[tuple[str, int, int], ...]  # each adds up the product of two nodes, in float64
    loads: tuple[str, ...]
    n_scalars: int


_intern = cache(Program)


def _operator(name: str, reflected: bool = False) -> Callable[["Symbol", Any], "Symbol"]:
    return lambda a, b: getattr(a.tracer, name)(*((b, a) if reflected else (a, b)))


def _augmented(name: str) -> Callable[["Symbol", Any], "Symbol"]:
    def assign(self: "Symbol", other: Any) -> "Symbol":
        if self.argument:
            raise InPlaceWrite(
                f"an augmented assignment such as += would write into the caller's array {self.argument!r}; "
                "write a = a + b"
            )
        self.index = getattr(self.tracer, name)(self, other).index
        return self

    return assign


class Symbol:
    """Stands for one element of an array."""

    __array_ufunc__ = None  # so that a NumPy scalar on the left leaves the operation to us
    dtype = "the arithmetic dtype"
    device = None

    def __init__(self, tracer: "Tracer", index: int, is_bool: bool = False, argument: str = "") -> None:
        self.tracer, self.index, self.is_bool, self.argument = tracer, index, is_bool, argument

    __add__, __radd__, __iadd__ = _operator("add"), _operator("add", True), _augmented("add")
    __sub__, __rsub__, __isub__ = _operator("subtract"), _operator("subtract", True), _augmented("subtract")
    __mul__, __rmul__, __imul__ = _operator("multiply"), _operator("multiply", True), _augmented("multiply")
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __itruediv__ = _augmented("divide")
    __pow__, __rpow__, __ipow__ = _operator("pow"), _operator("pow", True), _augmented("pow")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __and__, __or__, __xor__ = _operator("logical_and"), _operator("logical_or"), _operator("logical_xor")

    def __neg__(self) -> "Symbol":
        return self.tracer.negative(self)

    def __abs__(self) -> "Symbol":
        return self.tracer.abs(self)

    def __invert__(self) -> "Symbol":
        return self.tracer.logical_not(self)

    def __bool__(self) -> NoReturn:
        raise Untraceable("it branches on an array's value; xp.where can be fused")

    def __getattr__(self, name: str) -> NoReturn:
        # Not an AttributeError, which hasattr would turn into a wrong branch.
        raise Untraceable(f"it reads an array's .{name}")


class Tracer:
    """The `xp` that a rule sees while it is traced: the elementwise part of the array API."""

    e, inf, nan, pi = e, inf, nan, pi

    def __init__(self) -> None:
        self._nodes: dict[Node, int] = {}
        self._sources: list[str | float] = []

    def load(self, name: str) -> Symbol:
        return Symbol(self, self._emit("load", name).index, argument=name)

    def scalar(self, source: str | float, is_bool: bool = False) -> Symbol:
        """A number that the launch supplies: a named one, or a constant of the traced code."""
        self._sources.append(source)
        symbol = self._emit("scalar", len(self._sources) - 1)
        symbol = symbol != 0 if is_bool else symbol
        symbol.argument = source if isinstance(source, str) else ""
        return symbol

    def finish(
        self, stores: Mapping[str, Any], sums: Mapping[str, tuple[Any, Any]]
    ) -> tuple[Program, list[str | float]]:
        """The program without its unused nodes, and its scalars: the names, then the constants."""
        stored = [(name, self._float(value)) for name, value in stores.items()]
        summed = [(name, self._float(a), self._float(b)) for name, (a, b) in sums.items()]
        nodes = list(self._nodes)
        needed = {i for _, i in stored} | {i for _, a, b in summed for i in (a, b)}
        for index in reversed(range(len(nodes))):
            if index in needed and nodes[index][0] not in ("load", "scalar"):
                needed.update(nodes[index][1:])
        moved = {old: new for new, old in enumerate(sorted(needed))}
        used = [nodes[old][1] for old in moved if nodes[old][0] == "scalar"]
        used.sort(key=lambda source: isinstance(self._sources[source], float))
        sources = [self._sources[source] for source in used]
        kept: list[Node] = []
        for op, *operands in (nodes[old] for old in moved):
            if op != "load":
                operands = [used.index(i) if op == "scalar" else moved[i] for i in operands]
            kept.append((op, *operands))
        program = _intern(
            tuple(kept),
            tuple((name, moved[i]) for name, i in stored),
            tuple((name, moved[a], moved[b]) for name, a, b in summed),
            tuple(node[1] for node in kept if node[0] == "load"),
            len(sources),
        )
        return program, sources

    def _emit(self, *node: Any, is_bool: bool = False) -> Symbol:
        return Symbol(self, self._nodes.setdefault(node, len(self._nodes)), is_bool)

    def _float(self, value: Any) -> int:
        if isinstance(value, Symbol):
            return self.where(value, 1.0, 0.0).index if value.is_bool else value.index
        if isinstance(value, Real):
            return self.scalar(float(value)).index
        raise Untraceable(f"it computes with a {type(value).__name__}, which is neither an input nor a number")

    def _bool(self, value: Any) -> int:
        if isinstance(value, Symbol) and value.is_bool:
            return value.index
        raise Untraceable("it uses a condition that is not a boolean array")

    def __getattr__(self, op: str) -> Callable[..., Symbol]:
        if op in LOGIC:
            return lambda a, b: self._emit(op, self._bool(a), self._bool(b), is_bool=True)
        if op in ("subtract", "multiply", "divide", *COMPARISONS, *LIBM_BINARY):
            return lambda a, b: self._emit(op, self._float(a), self._float(b), is_bool=op in COMPARISONS)
        # "round_half" rounds to the parameters' dtype.
        if op in ("negative", "abs", "sqrt", "round_half", *LIBM):
            return lambda a: self._emit(op, self._float(a))
        raise Untraceable(f"xp.{op} is not an elementwise operation that kernels have")

    # The rest is written in the operations above, so that no emitter has to know it.

    def where(self, condition: Any, a: Any, b: Any) -> Symbol:
        return self._emit("where", self._bool(condition), self._float(a), self._float(b))

    def add(self, a: Any, b: Any) -> Symbol:
        if all(isinstance(term, Symbol) and term.is_bool for term in (a, b)):
            raise Untraceable("it adds two conditions, which arrays take for a logical or")
        return self._emit("add", self._float(a), self._float(b))

    def pow(self, a: Any, b: Any) -> Symbol:
        if isinstance(b, Real) and b in (2, 0.5):
            return self.square(a) if b == 2 else self.sqrt(a)
        return self._emit("pow", self._float(a), self._float(b))

    def square(self, a: Any) -> Symbol:
        return self.multiply(a, a)

    def reciprocal(self, a: Any) -> Symbol:
        return self.divide(1.0, a)

    def isnan(self, a: Any) -> Symbol:
        return self.not_equal(a, a)

    def isinf(self, a: Any) -> Symbol:
        return self.equal(self.abs(a), inf)

    def isfinite(self, a: Any) -> Symbol:
        return self.less(self.abs(a), inf)

    def logical_not(self, a: Any) -> Symbol:
        return self.equal(a, 0.0)

    def maximum(self, a: Any, b: Any) -> Symbol:
        return self.where(self.greater(a, b) | self.isnan(a), a, b)

    def minimum(self, a: Any, b: Any) -> Symbol:
        return self.where(self.less(a, b) | self.isnan(a), a, b)

    def clip(self, a: Any, min: Any = None, max: Any = None) -> Symbol:
        a = a if min is None else self.maximum(a, min)
        return a if max is None else self.minimum(a, max)

    def sign(self, a: Any) -> Symbol:
        return self.where(a > 0, 1.0, self.where(a < 0, -1.0, self.abs(a)))

    def astype(self, a: Any, dtype: Any) -> Symbol:
        if dtype is not Symbol.dtype:
            raise Untraceable("it changes the dtype")
        return Symbol(self, self._float(a))

    def full_like(self, a: Any, fill_value: float) -> Symbol:
        return self.scalar(float(fill_value))

    def zeros_like(self, a: Any) -> Symbol:
        return self.full_like(a, 0.0)

    def ones_like(self, a: Any) -> Symbol:
        return self.full_like(a, 1.0)
