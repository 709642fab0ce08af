"""Runs array API code on symbols, and records it as a program for one element."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from math import e, inf, nan, pi
from numbers import Integral, Real
from typing import Any, NamedTuple, NoReturn, Union

from trackopt.backends.ir.formula import Formula, LiveFlag

# ("load", array name), ("scalar", position), ("word", integer), or an operation and the positions of earlier nodes.
Node = tuple[Any, ...]
LEAVES = ("load", "scalar", "word")

COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")
LOGIC = ("logical_and", "logical_or", "logical_xor")
LIBM = ("exp", "expm1", "log", "log1p", "log2", "log10", "sin", "cos", "tan", "atan", "tanh", "floor", "ceil")
LIBM_BINARY = ("pow", "atan2", "hypot", "copysign", "fmod")
_ARITHMETIC = ("add", "subtract", "multiply", "divide")
# All that a rule's program can have, besides its leaves and a codec's words
OPERATIONS = (*_ARITHMETIC, "negative", "abs", "sqrt", *COMPARISONS, *LOGIC, "where", *LIBM, *LIBM_BINARY)
REDUCTIONS = ("max", "sum")  # over a sample's classes, in the programs of losses alone
# With conditions and integers alone, these give integers.
_INTEGRAL = ("add", "subtract", "multiply", "negative", "abs", "where")


class Untraceable(Exception):
    """The code does something that an elementwise kernel cannot."""


class InPlaceWrite(TypeError):
    """The code writes into an array that belongs to the caller."""


@dataclass(frozen=True, eq=False)
class Program:
    """Straight-line code on floats, booleans and a codec's words. Equal programs are one object.

    It holds no real number: each one is a "scalar" node, whose value arrives with the launch.
    """

    nodes: tuple[Node, ...]
    stores: tuple[tuple[str, int], ...]
    sums: tuple[tuple[str, int, int], ...]  # each adds up the product of two nodes, in float64
    loads: tuple[str, ...]
    n_scalars: int
    per_block: frozenset[str]  # the arrays that have one element for each block

    @cached_property
    def sum_names(self) -> list[str]:
        return [name for name, _, _ in self.sums]

    @property
    def is_blocked(self) -> bool:
        """Whether an element's place counts, so that the arrays must be walked in C order."""
        return bool(self.per_block) or ("index",) in self.nodes

    def without_store(self, dropped: str) -> "Program":
        """A program for the other stores, which takes the same scalars. This one must have no sums or blocks."""
        stores = [(name, index) for name, index in self.stores if name != dropped]
        moved = _places_of_needed(self.nodes, {index for _, index in stores})
        nodes = tuple(_renumbered(self.nodes[old], moved) for old in moved)
        loads = tuple(node[1] for node in nodes if node[0] == "load")
        return _intern(nodes, tuple((name, moved[i]) for name, i in stores), (), loads, self.n_scalars, frozenset())


def _places_of_needed(nodes: Sequence[Node], results: set[int]) -> dict[int, int]:
    """For each node that the results depend on, its position once the others are gone."""
    needed = set(results)
    for index in reversed(range(len(nodes))):
        if index in needed and nodes[index][0] not in LEAVES:
            needed.update(nodes[index][1:])
    return {old: new for new, old in enumerate(sorted(needed))}


def _renumbered(node: Node, moved: Mapping[int, int]) -> Node:
    """The node, with the new positions of its operands."""
    op, *operands = node
    return node if op in LEAVES else (op, *[moved[operand] for operand in operands])


_intern = cache(Program)
Name = tuple[int, str]  # of a number that the launch supplies
Operand = Union["Symbol", Formula, float]


class Finished(NamedTuple):
    """A program and its scalars, of which the first are `named` and the others `constants` of the traced code."""

    program: Program
    named: list[Name]
    constants: list[Formula | float]


def _operator(name: str) -> Callable[["Symbol", Operand], "Symbol"]:
    return lambda self, other: getattr(self.tracer, name)(self, other)


def _reflected(name: str) -> Callable[["Symbol", Operand], "Symbol"]:
    return lambda self, other: getattr(self.tracer, name)(other, self)


def _augmented(name: str) -> Callable[["Symbol", Operand], "Symbol"]:
    def assign(self: "Symbol", other: Operand) -> "Symbol":
        if not self.tracer.stands_for_arrays:
            return getattr(self.tracer, name)(self, other)
        if self.argument:
            raise InPlaceWrite(
                f"an augmented assignment such as += would write into the caller's array {self.argument!r}; "
                "write a = a + b"
            )
        result = getattr(self.tracer, name)(self, other)
        if result.kind is not self.kind:
            self.tracer.refuse("an augmented assignment would change a dtype")
        self.index = result.index
        return self

    return assign


class _Concealed:
    """What differs between libraries and dtypes. One program serves them all, so code must not look at it."""

    def __init__(self, tracer: "Tracer") -> None:
        self.tracer = tracer

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # isinstance asks for it
        self.tracer.refuse("it asks for the type of an array")


class _Dtype(_Concealed):
    """An array's `.dtype`, which is good for `astype` and nothing else."""

    def _refuse(self, *other: object) -> NoReturn:
        self.tracer.refuse(_READS_DTYPE)

    __eq__ = __hash__ = __repr__ = __getattr__ = _refuse


_READS_DTYPE = "it depends on an array's dtype"


class Symbol(_Concealed):
    """Stands for one element of an array. `kind` is float, int or bool; kernels hold an int as a float."""

    __array_ufunc__ = None  # so that a NumPy scalar on the left leaves the operation to us

    def __init__(self, tracer: "Tracer", index: int, kind: type = float, argument: str = "") -> None:
        self.tracer, self.index, self.kind, self.argument = tracer, index, kind, argument

    __add__, __radd__, __iadd__ = _operator("add"), _reflected("add"), _augmented("add")
    __sub__, __rsub__, __isub__ = _operator("subtract"), _reflected("subtract"), _augmented("subtract")
    __mul__, __rmul__, __imul__ = _operator("multiply"), _reflected("multiply"), _augmented("multiply")
    __truediv__, __rtruediv__ = _operator("divide"), _reflected("divide")
    __itruediv__ = _augmented("divide")
    __pow__, __rpow__, __ipow__ = _operator("pow"), _reflected("pow"), _augmented("pow")
    __mod__, __rmod__ = _operator("remainder"), _reflected("remainder")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __and__, __or__, __xor__ = _operator("logical_and"), _operator("logical_or"), _operator("logical_xor")
    __iand__, __ior__, __ixor__ = map(_augmented, LOGIC)

    @property
    def dtype(self) -> _Dtype:
        self.tracer.require_float(self)
        self.tracer.dtypes_read.append(_Dtype(self.tracer))
        return self.tracer.dtypes_read[-1]

    def __neg__(self) -> "Symbol":
        return self.tracer.negative(self)

    def __abs__(self) -> "Symbol":
        return self.tracer.abs(self)

    def __invert__(self) -> "Symbol":
        return self.tracer.logical_xor(self, self.tracer.equal(0.0, 0.0))

    def __bool__(self) -> NoReturn:
        self.tracer.refuse("it branches on an array's value; xp.where can be fused")

    def __getattr__(self, name: str) -> NoReturn:
        self.tracer.refuse(f"it reads an array's .{name}")


class Tracer:
    """The `xp` that a rule sees while it is traced: the elementwise part of the array API."""

    e, inf, nan, pi = e, inf, nan, pi
    stands_for_arrays = True

    def __init__(self) -> None:
        self._nodes: dict[Node, int] = {}
        self._sources: list[Name | Formula | float] = []
        self._refusal = ""
        self.dtypes_read: list[_Dtype] = []

    def refuse(self, reason: str) -> NoReturn:
        self._refusal = self._refusal or reason  # the traced code may catch the exception
        raise Untraceable(reason)

    def load(self, name: str) -> Symbol:
        return self.emit("load", name)

    def argument(self, name: str, value: Operand) -> Symbol:
        """`value` as a float array that is lent to the traced code, which must not write into it."""
        return Symbol(self, self._float(value), argument=name)

    def scalar(self, source: Name | Formula | float, is_flag: bool = False) -> Symbol:
        """A number that the launch supplies: a tuple that names it, or a constant of the traced code."""
        self._sources.append(source)
        symbol = self.emit("scalar", len(self._sources) - 1)
        return symbol != 0 if is_flag else symbol

    def finish(
        self,
        stores: Mapping[str, Operand],
        sums: Mapping[str, tuple[Operand, Operand]],
        per_block: Collection[str] = (),
    ) -> Finished:
        """The program without its unused nodes."""
        if self._refusal or self.dtypes_read:  # `is` cannot be watched, so every dtype must have gone to astype
            self.refuse(self._refusal or _READS_DTYPE)
        stored = [(name, self._float(value)) for name, value in stores.items()]
        summed = [(name, self._float(a), self._float(b)) for name, (a, b) in sums.items()]
        nodes = list(self._nodes)
        moved = _places_of_needed(nodes, {i for _, i in stored} | {i for _, a, b in summed for i in (a, b)})
        used = [nodes[old][1] for old in moved if nodes[old][0] == "scalar"]
        used.sort(key=lambda source: type(self._sources[source]) is not tuple)  # the named ones first
        sources = [self._sources[source] for source in used]
        kept = [_renumbered(nodes[old], moved) for old in moved]
        kept = [("scalar", used.index(node[1])) if node[0] == "scalar" else node for node in kept]
        loads = tuple(node[1] for node in kept if node[0] == "load")
        program = _intern(
            tuple(kept),
            tuple((name, moved[i]) for name, i in stored),
            tuple((name, moved[a], moved[b]) for name, a, b in summed),
            loads,
            len(sources),
            frozenset(per_block) & {*loads, *stores},
        )
        named = [source for source in sources if type(source) is tuple]
        return Finished(program, named, sources[len(named) :])

    def require_float(self, value: Operand) -> None:
        if _kind(value) is not float:
            self.refuse("it uses the dtype of a condition")

    def emit(self, *node: str | int, kind: type = float) -> Symbol:
        return Symbol(self, self._nodes.setdefault(node, len(self._nodes)), kind)

    def _float(self, value: Operand | LiveFlag) -> int:
        if type(value) is LiveFlag:
            value = Formula(value.inputs, value.compute)
        if type(value) is Symbol:
            return self.where(value, 1.0, 0.0).index if value.kind is bool else value.index
        if type(value) is Formula or isinstance(value, Real):
            return self.scalar(value if type(value) is Formula else float(value)).index
        self.refuse(f"it computes with a {type(value).__name__}, which is neither an input nor a number")

    def _bool(self, value: Operand | LiveFlag) -> int:
        if type(value) is Symbol and value.kind is bool:
            return value.index
        if type(value) is LiveFlag:
            return self.not_equal(Formula(value.inputs, value.compute), 0.0).index
        if type(value) is bool:
            return self.not_equal(float(value), 0.0).index
        self.refuse("it uses a condition that is not a boolean array")

    def _arithmetic(self, op: str, *operands: Operand, condition: tuple[int, ...] = ()) -> Symbol:
        kinds = set(map(_kind, operands))
        if float not in kinds and (int not in kinds or op not in _INTEGRAL):
            self.refuse(f"it applies {op} to conditions, on which libraries disagree; astype makes them numbers")
        return self.emit(op, *condition, *map(self._float, operands), kind=float if float in kinds else int)

    def __getattr__(self, op: str) -> Callable[..., Symbol]:
        if op in LOGIC:
            return lambda a, b: self.emit(op, self._bool(a), self._bool(b), kind=bool)
        if op in COMPARISONS:
            return lambda a, b: self.emit(op, self._float(a), self._float(b), kind=bool)
        if op in (*_ARITHMETIC, *LIBM_BINARY):
            return lambda a, b: self._arithmetic(op, a, b)
        if op in ("negative", "abs", "sqrt", *LIBM):
            return lambda a: self._arithmetic(op, a)
        self.refuse(f"xp.{op} is not an elementwise operation that kernels have")

    # The rest is written in the operations above, so that no emitter has to know it.

    def where(self, condition: Operand, a: Operand, b: Operand) -> Symbol:
        return self._arithmetic("where", a, b, condition=(self._bool(condition),))

    def pow(self, a: Operand, b: Operand) -> Symbol:
        is_known = type(b) is not Symbol and not (type(b) is Formula and b.inputs.is_live)
        if is_known and b in (2, 0.5):
            return self.square(a) if b == 2 else self.sqrt(a)
        return self._arithmetic("pow", a, b)

    def remainder(self, a: Operand, b: Operand) -> Symbol:
        """It has the sign of `b`, where C's has that of `a`."""
        rest = self.fmod(a, b)
        moved = self.where(self.less(rest, 0.0) ^ self.less(b, 0.0), rest + b, rest)
        return self.where(rest == 0, self.copysign(0.0, b), moved)

    def square(self, a: Operand) -> Symbol:
        return self.multiply(a, a)

    def reciprocal(self, a: Operand) -> Symbol:
        return self.divide(1, a)

    def isnan(self, a: Operand) -> Symbol:
        return self.not_equal(a, a)

    def isinf(self, a: Operand) -> Symbol:
        return self.equal(self.abs(a), inf)

    def isfinite(self, a: Operand) -> Symbol:
        return self.less(self.abs(a), inf)

    def logical_not(self, a: Operand) -> Symbol:
        return self.equal(a, 0.0)

    def maximum(self, a: Operand, b: Operand) -> Symbol:
        return self.where(self.greater(a, b) | self.isnan(a), a, b)

    def minimum(self, a: Operand, b: Operand) -> Symbol:
        return self.where(self.less(a, b) | self.isnan(a), a, b)

    def clip(self, a: Symbol, min: Operand | None = None, max: Operand | None = None) -> Symbol:
        a = a if min is None else self.maximum(a, min)
        return a if max is None else self.minimum(a, max)

    def sign(self, a: Operand) -> Symbol:
        return self.where(a > 0, 1.0, self.where(a < 0, -1.0, self.abs(a)))

    def astype(self, a: Operand, dtype: object) -> Symbol:
        if type(dtype) is not _Dtype:
            self.refuse("it changes the dtype")
        self.dtypes_read = [other for other in self.dtypes_read if other is not dtype]
        return Symbol(self, self._float(a))

    def full_like(self, a: Operand, fill_value: float) -> Symbol:
        self.require_float(a)
        return Symbol(self, self._float(fill_value))

    def zeros_like(self, a: Operand) -> Symbol:
        return self.full_like(a, 0.0)

    def ones_like(self, a: Operand) -> Symbol:
        return self.full_like(a, 1.0)


class NumberTracer(Tracer):
    """The `xp` of a `Numbers` pass. Its values are scalars, so `a += b` writes into nothing."""

    stands_for_arrays = False


def _kind(value: object) -> type:
    if type(value) is Symbol:
        return value.kind
    if type(value) is Formula:
        return float
    if isinstance(value, bool):
        return bool
    return int if isinstance(value, Integral) else float
