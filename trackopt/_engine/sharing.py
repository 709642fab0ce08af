"""Lets rules that differ only in their floats share a trace, so that a new `betas` costs none.

A trace is made with the float fields as inputs. It is kept if it equals the trace of the rule itself, and then serves
every rule of the same form whose floats pass its guards.
"""

import struct
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import NamedTuple

from trackopt._engine.traces import Trace, Untraced
from trackopt._recipe.recipe import Recipe
from trackopt._recipe.source import TracedFields, can_change
from trackopt.backends.ir.formula import Compute, Guard, Inputs, computation
from trackopt.backends.ir.trace import InPlaceWrite, Untraceable

TraceOf = Callable[[Recipe], Trace]
_MOST_VARIANTS = 16


class Found(NamedTuple):
    """A recipe's trace. It `lasts` unless the rule has read a field that can change, such as a dict."""

    trace: Trace | Untraced
    lasts: bool = True


class _Variant(NamedTuple):
    """A trace whose constants are functions of the floats. It refers to no rule."""

    guards: list[Guard]
    trace: Trace
    constants: tuple[list[Compute], ...]

    def serves(self, floats: Sequence[float]) -> bool:
        return all([guard.holds(floats) for guard in self.guards])  # noqa: C419

    def at(self, floats: Sequence[float]) -> Trace:
        programs, named, _, flags = self.trace
        return Trace(programs, named, tuple([[float(f(floats)) for f in own] for own in self.constants]), flags)


@lru_cache(maxsize=256)
def variants_of(form: Hashable) -> dict[Hashable, list[_Variant]]:
    return {}


def find(recipe: Recipe, key: Hashable, make: TraceOf) -> Found:
    """The trace that `make` gives. `key` has all that it depends on, besides the recipe."""
    source = recipe.source
    variants = variants_of(source.form).setdefault(key, [])
    for variant in variants:
        if variant.serves(source.floats):
            return Found(variant.at(source.floats))
    exact = attempt(make, recipe)
    if isinstance(exact, Untraced):
        return Found(exact)
    inputs = Inputs(source.floats)
    fields = TracedFields(inputs.formula)
    general = _generalised(recipe, make, inputs, fields)
    if general is not None and _are_equal(general.at(source.floats), exact):
        if not fields.has_read_mutable:
            variants[:] = [*variants[-_MOST_VARIANTS:], general]
        return Found(exact, lasts=not fields.has_read_mutable)
    # The rule needs its floats themselves. A second trace shows whether it depends on anything else.
    fields = TracedFields(source.floats.__getitem__)
    again = attempt(lambda same: make(source.remake(fields) if can_change(source.form) else same), recipe)
    if _are_equal(again, exact):
        return Found(exact, lasts=not fields.has_read_mutable)
    return Found(_untraced(recipe, "its numbers change from call to call, and a kernel would freeze them"))


def _generalised(recipe: Recipe, make: TraceOf, inputs: Inputs, fields: TracedFields) -> _Variant | None:
    try:
        remade = recipe.source.remake(fields)
        fields.floats_read.clear()  # those that went into the recipe have left guards, or come up again in a pass
        trace = make(remade)
    except Exception:  # it does to a float what a formula cannot
        return None
    constants = tuple([list(map(computation, own)) for own in trace.constants])
    for position in fields.floats_read - inputs.followed:  # it has looked at these in a way that leaves no mark
        inputs.pin(itemgetter(position))
    return _Variant(inputs.guards, trace._replace(constants=()), constants)


def attempt(make: TraceOf, recipe: Recipe) -> Trace | Untraced:
    try:
        return make(recipe)
    except InPlaceWrite as error:
        return Untraced(f"{recipe.name} is not pure: {error}", is_impure=True)
    except Untraceable as error:
        return _untraced(recipe, str(error))
    except Exception as error:  # if it is a fault of the rule, running it as it is written raises it in context
        return _untraced(recipe, f"{type(error).__name__}: {error}")


def _untraced(recipe: Recipe, cause: str) -> Untraced:
    return Untraced(f"{recipe.name} cannot be traced: {cause}")


def _are_equal(one: Trace | Untraced, other: Trace) -> bool:
    if isinstance(one, Untraced) or one._replace(constants=()) != other._replace(constants=()):
        return False
    return list(map(_bits, one.constants)) == list(map(_bits, other.constants))


def _bits(constants: list[float]) -> bytes:
    return struct.pack(f"{len(constants)}d", *constants)
