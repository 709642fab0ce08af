"""Lets rules that differ only in their floats share a trace, so that a new `betas` costs none.

Take `g + self.decay*x if self.decay else g`, with `decay=0.1`. The rule is traced twice:

1. As it is, which gives a program with the constant 0.1.
2. As a copy whose `decay` is a `Formula`. That gives the same program, with the constant "field 0" and the assumption
   "field 0 is not zero".

Since the two agree, also at a slightly smaller `decay`, the second is kept, and a rule with `decay=0.2`
only has its constant computed. One with `decay=0` fails the assumption, and is traced in the same way.
If the two disagree, nothing is shared.
"""

import struct
from collections.abc import Callable, Collection, Hashable, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import NamedTuple

from trackopt._engine.traces import Trace, Untraced
from trackopt._recipe.recipe import Recipe
from trackopt._recipe.source import TracedFields, can_change
from trackopt.backends.ir.formula import Assumption, Compute, Inputs, computation
from trackopt.backends.ir.trace import InPlaceWrite, Untraceable

TraceOf = Callable[[Recipe], Trace]
_MOST_VARIANTS = 16


class Variant(NamedTuple):
    """A trace whose constants are functions of the floats. It refers to no rule."""

    assumptions: list[Assumption]
    trace: Trace
    constants: tuple[list[Compute], ...]

    def at(self, floats: Sequence[float]) -> Trace | None:
        """The trace for these floats, if it serves them."""
        programs, named, _, flags, shaped, narrow = self.trace
        try:
            for test, outcome in self.assumptions:
                if bool(test(floats)) is not outcome:
                    return None
            constants = tuple([[float(compute(floats)) for compute in own] for own in self.constants])
        except (ArithmeticError, TypeError, ValueError):  # the rule itself may catch that, or take another branch
            return None
        return Trace(programs, named, constants, flags, shaped, narrow)


class Found(NamedTuple):
    """A recipe's trace.

    Attributes:
        lasts: False if the rule has read a field that can change, such as a dict.
        variant: What gives it for other floats, if anything does.
    """

    trace: Trace | Untraced
    lasts: bool = True
    variant: Variant | None = None


@lru_cache(maxsize=256)
def variants_of(form: Hashable) -> dict[Hashable, list[Variant]]:
    return {}


def find(recipe: Recipe, key: Hashable, make: TraceOf) -> Found:
    """The trace that `make` gives. `key` has all that it depends on, besides the recipe."""
    source = recipe.source
    variants = variants_of(source.form).setdefault(key, [])
    for variant in variants:
        if (trace := variant.at(source.floats)) is not None:
            return Found(trace, variant=variant)
    exact = attempt(make, recipe)
    if isinstance(exact, Untraced):
        return Found(exact)
    inputs = Inputs(source.floats)
    fields = TracedFields(inputs.formula)
    general = _generalised(recipe, make, inputs, fields)
    if general is not None and _agrees(general, exact, recipe, make, inputs.followed):
        if fields.has_read_mutable:
            return Found(exact, lasts=False)
        variants[:] = [*variants[1 - _MOST_VARIANTS :], general]
        return Found(exact, variant=general)
    # The rule needs its floats themselves. A second trace shows whether it depends on anything else.
    fields = TracedFields(source.floats.__getitem__)

    def make_from_copy(_: Recipe) -> Trace:
        return make(source.remake(fields))  # which notes whether a pass reads a field that can change

    again = attempt(make_from_copy if can_change(source.form) else make, recipe)
    if _are_equal(again, exact):
        return Found(exact, lasts=not fields.has_read_mutable)
    return Found(_untraced(recipe, "its numbers change from call to call, and a kernel would freeze them"))


def _generalised(recipe: Recipe, make: TraceOf, inputs: Inputs, fields: TracedFields) -> Variant | None:
    try:
        remade = recipe.source.remake(fields)
        fields.floats_read.clear()  # those that went into the recipe have left assumptions, or come up in a pass
        trace = make(remade)
    except Exception:  # it does to a float what a formula cannot, such as `//`, and gets a trace for each value
        return None
    if not inputs.is_faithful or fields.n_floats != len(inputs.values):  # it may have gained an attribute
        return None
    constants = tuple([list(map(computation, own)) for own in trace.constants])
    # A float that was read, but neither computed with nor compared, was looked at by `is` or `type`.
    for position in fields.floats_read - inputs.followed:
        inputs.pin(itemgetter(position))
    return Variant(inputs.assumptions, trace._replace(constants=()), constants)


def _agrees(general: Variant, exact: Trace, recipe: Recipe, make: TraceOf, followed: Collection[int]) -> bool:
    """At the rule's own floats, and at others near them, since a value such as 1 can hide a wrong branch."""
    floats = recipe.source.floats
    if not _are_equal(general.at(floats), exact):
        return False
    near = [value * (1 - 2**-20) if position in followed else value for position, value in enumerate(floats)]
    expected = general.at(near)
    if expected is None or near == floats:
        return True
    return _are_equal(attempt(lambda _: make(recipe.source.remake(TracedFields(near.__getitem__))), recipe), expected)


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


def _are_equal(one: Trace | Untraced | None, other: Trace) -> bool:
    if not isinstance(one, Trace) or one._replace(constants=()) != other._replace(constants=()):
        return False
    return list(map(_bits, one.constants)) == list(map(_bits, other.constants))


def _bits(constants: list[float]) -> bytes:
    return struct.pack(f"{len(constants)}d", *constants)
