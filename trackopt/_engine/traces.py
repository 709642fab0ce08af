"""A recipe's segments as programs, or the reason why they are not.

A trace is made with stand-ins for the hyperparameters, so that it serves every recipe of the same form that
takes the same branches. It is kept only if it equals the trace of the real ones.
"""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from trackopt._engine.element import NEW, Element, Segment
from trackopt._engine.numbers import Frame, derived_on_host, first_frames, is_flag, last_frames
from trackopt._recipe.passes import Numbers, Scope, Skip, Sums, Whole, scope
from trackopt._recipe.recipe import Recipe
from trackopt._recipe.source import OPAQUE
from trackopt._state.codecs import EXACT, EXPONENT, PARAMS, Codec
from trackopt._state.leaves import GRADIENTS, GRADS
from trackopt.backends.arrays import Array, is_array
from trackopt.backends.ir.formula import Branches, computation, formulas, inputs_of
from trackopt.backends.ir.trace import InPlaceWrite, Program, Tracer, Untraceable
from trackopt.backends.ir.words import Words


class Trace(NamedTuple):
    """A segment for each codec."""

    programs: tuple[Program, ...]
    named: tuple[list[tuple[int, str]], ...]  # each program's first scalars: a pass's place, and a name in its `k`
    constants: tuple[list[Any], ...]  # its other ones


class _Symbols(Element):
    def __init__(self, recipe: Recipe, codec: Codec, columns: Sequence[str]) -> None:
        self.xp = Tracer()
        self.words, codes = Words(self.xp), codec.dtypes
        super().__init__(
            recipe, codec, {name: (self.words if name in codes else self.xp).load(name) for name in columns}
        )

    def numbers(self, place: int, frame: Frame) -> Scope:
        symbols = {}
        for name, value in frame.items():
            if not (isinstance(value, Real) or is_array(value)):
                raise Untraceable(f"k.{name} is not a number")
            symbols[name] = self.xp.scalar((place, name), is_flag(value))
            symbols[name].argument = f"k.{name}"
        return scope(symbols)

    def lend(self, name: str) -> Array:
        return self.xp.argument(name, self.values[name])

    def fitted(self, name: str, value: Any) -> Array:
        return self.xp.argument(name, value)


class _Request(NamedTuple):
    segment: Segment
    frames: Sequence[Frame]
    columns: Sequence[str]
    codecs: tuple[Codec, ...]

    def trace(self, recipe: Recipe) -> Trace:
        programs, named, constants = [], [], []
        for codec in self.codecs:
            leaf = _Symbols(recipe, codec, [*self.columns, *codec.companions])
            sums = leaf.run(self.segment, self.frames)
            stores = {} if sums else {name: leaf.words.stored(a) for name, a in leaf.results(self.segment).items()}
            program, sources = leaf.xp.finish(stores, sums, [name for name in codec.dtypes if name.endswith(EXPONENT)])
            for name in (*program.loads, *dict(program.stores)):
                slot = recipe.slots.get(name.removeprefix(NEW))
                if slot is not None and slot.shape is not None:
                    raise Untraceable(f"it uses {name.removeprefix(NEW)!r}, which has a shape of its own")
            if sums and not program.loads:
                raise Untraceable("its sums read no array")
            programs.append(program)
            named.append([source for source in sources if type(source) is tuple])
            constants.append(sources[len(named[-1]) :])
        return Trace(tuple(programs), tuple(named), tuple(constants))


def traced(
    recipe: Recipe, segment: Segment, frames: Sequence[Frame], columns: Sequence[str], codecs: tuple[Codec, ...]
) -> Trace | str:
    """The trace of a segment that starts from these columns, or why there is none."""
    key: tuple[Any, ...] = (segment, codecs, *columns)
    for frame in frames:  # which numbers there are, and which of them are flags, can change from step to step
        key += (*frame, *map(type, frame.values()))
    if np.ndarray in key:
        key += tuple([is_flag(value) for frame in frames for value in frame.values()])
    known = recipe.source.traces.get(key)
    if known is None:
        known = recipe.source.traces[key] = _found(recipe, key, _Request(segment, frames, columns, codecs))
    return _real(recipe, _Request(segment, frames, columns, codecs)) if known is _EVERY_STEP else known


_EVERY_STEP: Any = object()
_MOST_VARIANTS = 16


class Reads:
    """Notes the fields that a rule reads."""

    def __init__(self) -> None:
        self.seen: set[int] = set()

    def __call__(self, value: Any) -> None:
        self.seen.add(id(value))
        for item in value if type(value) is tuple else ():
            self(item)

    @property
    def saw_opaque(self) -> bool:
        return id(OPAQUE) in self.seen


@lru_cache(maxsize=256)
def _shared(form: Hashable) -> dict[Hashable, list[tuple[Branches, Trace]]]:
    """Traces whose constants are functions of the hyperparameters. They refer to no rule."""
    return {}


def _found(recipe: Recipe, key: Hashable, request: _Request) -> Trace | str:
    source = recipe.source
    variants = _shared(source.form).setdefault(key, [])
    for branches, general in variants:
        if all([bool(condition(source.numbers)) is outcome for condition, outcome in branches]):  # noqa: C419
            return _evaluated(general, source.numbers)
    real, branches = _real(recipe, request), []
    if isinstance(real, str):
        return real
    stand_ins, reads = formulas(source.numbers, branches), Reads()
    with suppress(Exception):  # it needs a hyperparameter's value, as math.log does
        general = request.trace(source.remake(stand_ins, reads))
        general = general._replace(constants=tuple([list(map(computation, own)) for own in general.constants]))
        if not reads.saw_opaque and _are_equal(_evaluated(general, source.numbers), real):
            # What was read and yet not computed with was looked at in a way that we cannot follow, such as `is`.
            used = inputs_of([*chain(*general.constants), *dict(branches)], source.numbers)
            for place, stand_in in enumerate(stand_ins):
                if id(stand_in) in reads.seen and place not in used:
                    branches.append(((stand_in == source.numbers[place]).compute, True))
            variants[:] = [*variants[-_MOST_VARIANTS:], (branches, general)]
            return real
    with suppress(Exception):
        if _are_equal(request.trace(source.remake(source.numbers, reads)), real) and not reads.saw_opaque:
            return real
    if _are_equal(_real(recipe, request), real):
        return _EVERY_STEP  # it reads a field that can change, such as a dict
    return f"{recipe.name} cannot be traced: its numbers change from call to call, and a kernel would freeze them"


def _real(recipe: Recipe, request: _Request) -> Trace | str:
    try:
        return request.trace(recipe)
    except Exception as error:  # if it is a fault of the rule, the reference raises it in context
        if isinstance(error, InPlaceWrite) and request.segment.stage == "step":
            raise TypeError(f"{recipe.name} is not pure: {error}") from None
        cause = str(error) if isinstance(error, Untraceable) else f"{type(error).__name__}: {error}"
        return f"{recipe.name} cannot be traced: {cause}"


def _evaluated(general: Trace, numbers: Sequence[float]) -> Trace:
    constants = tuple([[float(compute(numbers)) for compute in own] for own in general.constants])
    return Trace(general.programs, general.named, constants)


def _are_equal(one: Trace | str, other: Trace) -> bool:
    return one[:2] == other[:2] and repr(one[2]) == repr(other[2])  # so that NaN equals itself


def rehearsal(recipe: Recipe, stage: str = "step", codec: Codec = EXACT) -> list[Trace] | str:
    """The traces of a stage on made-up numbers, or why one of its elementwise passes has none."""
    if recipe.source.is_traced:
        return "a hyperparameter is being traced"
    passes, traces = getattr(recipe, stage), []
    levels = 1 + max([level for level, _ in recipe.step])
    k = first_frames(levels, 0, 1.0, recipe.carried, on_host=True)
    at_end = last_frames(recipe, stage, 0, k)
    gradients = {"step": GRADIENTS[: 1 + bool(recipe.second_gradient)], "restart": (GRADS,)}.get(stage, ())
    columns = [PARAMS, *recipe.slots, *gradients]
    pending: dict[int, Frame] = {}
    for place, (level, step) in enumerate([*passes, (0, None)]):
        if isinstance(step, Numbers):
            k[level] = derived_on_host(step.function, k[level])
        elif step is None or isinstance(step, (Sums, Whole)):
            frames = pending | ({place: k[level]} if isinstance(step, Sums) else {})
            segment = Segment(stage, tuple(frames), step is None)
            used = [*frames.values(), *(at_end if step is None else ())]
            trace = traced(recipe, segment, used, columns, (codec,))
            if isinstance(trace, str):
                return trace
            traces.append(trace)
            k[level] = k[level] | {name: np.float64(1) for name, *_ in trace.programs[0].sums}
            if isinstance(step, Whole):
                newer = [name for name, _ in trace.programs[0].stores] + [NEW + name for name in recipe.scratch]
                columns, pending = list(dict.fromkeys(columns + newer)), {}
        elif not isinstance(step, Skip):
            pending[place] = k[level]
    return traces


def only_adds_to_params(recipe: Recipe) -> bool:
    """Whether a step is `x + change`, where neither the change nor the state depends on `x`."""
    traces = rehearsal(recipe)
    if isinstance(traces, str) or any(isinstance(step, Whole) for _, step in recipe.step):
        return False
    *earlier, last = [trace.programs[0] for trace in traces]
    reads = [False] * len(last.nodes)
    is_shifted = reads.copy()
    for index, (op, *operands) in enumerate(last.nodes):
        if op in ("load", "scalar"):
            reads[index] = is_shifted[index] = operands == [PARAMS]
        else:
            reads[index] = any(reads[i] for i in operands)
            is_shifted[index] = op in ("add", "subtract") and is_shifted[operands[0]] and not reads[operands[1]]
    stores_are_free = all(is_shifted[node] if name == PARAMS else not reads[node] for name, node in last.stores)
    return stores_are_free and not any(PARAMS in program.loads for program in earlier)


def begin_run(recipe: Recipe) -> None:
    """Refuse a rule that is not pure. Its form is traced anew, in case a global variable has changed."""
    if not recipe.source.traces:
        _shared(recipe.source.form).clear()
    rehearsal(recipe)
