"""Runs one operation of a schedule on symbols, which gives its programs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from numbers import Real
from typing import NamedTuple

from trackopt._engine.element import NEW, Element, has_own_shape
from trackopt._engine.numbers import Frame, is_flag
from trackopt._engine.schedule import Scalars, Segment
from trackopt._recipe.passes import Scope, scope, values_of
from trackopt._recipe.recipe import Recipe
from trackopt._state.codecs import EXPONENT, Codec
from trackopt.backends.arrays import Array, is_array
from trackopt.backends.ir.formula import Formula
from trackopt.backends.ir.trace import NumberTracer, Program, Symbol, Tracer, Untraceable
from trackopt.backends.ir.words import Words


@dataclass(frozen=True, eq=False)
class Storage:
    """The columns that an operation starts from, and the codecs among their rows. Equal ones are one object."""

    columns: tuple[str, ...]
    codecs: tuple[Codec, ...]


storage_of: Callable[[tuple[str, ...], tuple[Codec, ...]], Storage] = lru_cache(maxsize=1024)(Storage)


class Trace(NamedTuple):
    """An operation's programs: one for each codec, or a single one if it derives numbers.

    Attributes:
        named: For each program, where its first scalars are: a frame, and a name in it.
        constants: For each program, the values of its other scalars.
        flags: The derived numbers that are booleans.
        shaped: The loaded and stored columns that have shapes of their own.
        narrow: The columns that it stores for a later operation in bfloat16.
    """

    programs: tuple[Program, ...]
    named: tuple[list[tuple[int, str]], ...]
    constants: tuple[list[float], ...]
    flags: frozenset[str] = frozenset()
    shaped: frozenset[str] = frozenset()
    narrow: frozenset[str] = frozenset()


class Untraced(NamedTuple):
    """Stands in the place of a trace for an operation that must run as it is written.

    Attributes:
        is_impure: Whether the reason is that it writes into one of its arguments.
    """

    reason: str
    is_impure: bool = False


def _symbols(xp: Tracer, index: int, frame: Frame) -> dict[str, Symbol]:
    symbols = {}
    for name, value in frame.items():
        if not (isinstance(value, Real) or is_array(value)):
            raise Untraceable(f"k.{name} is not a number")
        symbols[name] = xp.scalar((index, name), is_flag(value))
        symbols[name].argument = f"k.{name}"
    return symbols


class _SymbolicLeaf(Element):
    def __init__(self, recipe: Recipe, codec: Codec, columns: Sequence[str]) -> None:
        self.xp = Tracer()
        self.words, codes = Words(self.xp), codec.dtypes
        loaded = {name: self.words.load(name) if name in codes else self.xp.load(name) for name in columns}
        super().__init__(recipe, codec, loaded)

    def numbers(self, frames: Sequence[Frame], index: int) -> Scope:
        return scope(_symbols(self.xp, index, frames[index]))

    def lend(self, name: str) -> Array:
        return self.xp.argument(name, self.values[name])

    def fitted(self, name: str, value: object) -> Array:
        return self.xp.argument(name, value)


def trace_segment(segment: Segment, frames: Sequence[Frame], storage: Storage, recipe: Recipe) -> Trace:
    """Each program decodes its columns, runs the passes and encodes the results."""
    finished = []
    for codec in storage.codecs:
        leaf = _SymbolicLeaf(recipe, codec, [*storage.columns, *codec.companions])
        sums = leaf.run(segment, frames)
        stores = {} if sums else {name: leaf.words.stored(value) for name, value in leaf.results(segment).items()}
        per_block = [name for name in codec.dtypes if name.endswith(EXPONENT)]
        finished.append(leaf.xp.finish(stores, sums, per_block))
        _require_elementwise(recipe, finished[-1].program)
    programs, named, constants = zip(*finished, strict=True)
    used = {name for program in programs for name in (*program.loads, *dict(program.stores))}
    shaped = frozenset(name for name in used if has_own_shape(recipe, name))
    return Trace(programs, named, constants, shaped=shaped, narrow=frozenset(NEW + n for n in recipe.narrow_scratch))


def _require_elementwise(recipe: Recipe, program: Program) -> None:
    for name, _ in program.stores:
        if has_own_shape(recipe, name) and not recipe.slots[name.removeprefix(NEW)].is_all_or_nothing:
            raise Untraceable(f"it assigns {name.removeprefix(NEW)!r}, which has a shape of its own")
    if program.sums and not program.loads:
        raise Untraceable("its sums read no array")


def trace_scalars(operation: Scalars, frames: Sequence[Frame], recipe: Recipe) -> Trace:
    """The program stores the numbers that the pass assigns."""
    xp, index = NumberTracer(), operation.derive.frame
    given = _symbols(xp, index, frames[index])
    k = scope(given)
    operation.derive.pass_in(recipe).function(xp, k)
    derived = {name: value for name, value in values_of(k).items() if name not in given or value is not given[name]}
    program, named, constants = xp.finish(derived, {})
    flags = frozenset(name for name, value in derived.items() if _is_symbolic_flag(value))
    return Trace((program,), (named,), (constants,), flags)  # type: ignore[arg-type]  # formulas, in a general trace


def _is_symbolic_flag(value: object) -> bool:
    if type(value) is Symbol:
        return value.kind is bool
    return type(value) is not Formula and is_flag(value)
