"""What the engine keeps of a recipe: each stage's schedule, and the programs of its operations as they are needed."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial

from trackopt._engine import sharing
from trackopt._engine.numbers import Frame, kinds_of
from trackopt._engine.schedule import Scalars, Schedule, Segment, lower
from trackopt._engine.traces import Storage, Trace, Untraced, trace_scalars, trace_segment
from trackopt._recipe.recipe import Recipe, Source, Stage
from trackopt.backends.ir.host import compile_numbers

Derive = Callable[[Frame], Frame]


class LoweredStage:
    """One stage's schedule and traces.

    The recipe holds this object. So that the two form no reference cycle, each method gets the recipe as an argument.

    A program depends on which numbers its frames have, and on which of those are flags. While every `Scalars` of a
    step has run compiled, that is the same on every step, and the two public dicts need no look at the frames.

    Attributes:
        compiled_scalars: By an operation's number, its function, or None if it must run as it is written.
        compiled_segments: By an operation's number and its storage, its trace.
    """

    def __init__(self, stage: Stage, schedule: Schedule) -> None:
        self.stage, self.schedule = stage, schedule
        self.compiled_scalars: dict[int, Derive | None] = {}
        self.compiled_segments: dict[tuple[int, Storage], Trace | Untraced] = {}
        self._found: dict[Hashable, sharing.Found] = {}
        # Where the entries of the two public dicts came from
        self._variants: dict[int | tuple[int, Storage], sharing.Variant | None] = {}
        self._shared: object = None

    def follow(self, earlier: "LoweredStage", source: Source) -> None:
        """Take over the programs of a recipe that differed only in its floats, if they all serve these floats."""
        if earlier._shared is not sharing.variants_of(source.form):
            return
        traces = {}
        for key, variant in earlier._variants.copy().items():
            if variant is None or (trace := variant.at(source.floats)) is None:
                return
            traces[key] = trace
        for key, trace in traces.items():
            if isinstance(key, int):
                self.compiled_scalars[key] = _function_of(trace)
            else:
                self.compiled_segments[key] = trace

    def _note(self, key: int | tuple[int, Storage], found: sharing.Found, source: Source) -> None:
        self._variants[key] = found.variant
        if self._shared is None:
            self._shared = sharing.variants_of(source.form)

    def scalars_trace(self, recipe: Recipe, operation: Scalars, frames: Sequence[Frame]) -> sharing.Found:
        key = operation, kinds_of(operation, frames)
        return sharing.find(recipe, key, partial(trace_scalars, operation, frames))

    def compile_scalars(self, recipe: Recipe, operation: Scalars, frames: Sequence[Frame]) -> Derive | None:
        found = self.scalars_trace(recipe, operation, frames)
        derive = _function_of(found.trace) if found.lasts and isinstance(found.trace, Trace) else None
        self._note(operation.number, found, recipe.source)
        self.compiled_scalars[operation.number] = derive
        return derive

    def segment_trace(
        self,
        recipe: Recipe,
        segment: Segment,
        frames: Sequence[Frame],
        storage: Storage,
        has_plain_numbers: bool = False,
    ) -> Trace | Untraced:
        """`has_plain_numbers` says that the frames have come from compiled operations alone."""
        key = segment, storage, kinds_of(segment, frames)
        make = partial(trace_segment, segment, frames, storage)
        found = self._found.get(key)
        if found is None:
            found = self._found[key] = sharing.find(recipe, key, make)
            trace = found.trace
        else:
            trace = found.trace if found.lasts else sharing.attempt(make, recipe)
        if isinstance(trace, Untraced) and trace.is_impure and self.stage == "step":
            raise TypeError(trace.reason)
        if has_plain_numbers and found.lasts:
            self.compiled_segments[segment.number, storage] = trace
            self._note((segment.number, storage), found, recipe.source)
        return trace


def _function_of(trace: Trace) -> Derive:
    names = tuple([name for _, name in trace.named[0]])
    return compile_numbers(trace.programs[0], names, trace.flags)(*trace.constants[0])


def lowered_stage(recipe: Recipe, stage: Stage = "step", is_compiling: bool = False) -> LoweredStage:
    lowered = recipe.source.kept.get(stage)
    if lowered is None:
        lowered = recipe.source.kept[stage] = LoweredStage(stage, lower(recipe, stage, is_compiling))
    return lowered


def schedule_of(recipe: Recipe) -> Schedule:
    """The schedule of a step."""
    return lowered_stage(recipe).schedule
