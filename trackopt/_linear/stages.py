"""A step's schedule as the stages of the native loop, so that the loop can take it without Python."""

from trackopt._engine.analysis import first_columns
from trackopt._engine.lowered import lowered_stage
from trackopt._engine.numbers import Frame, first_frames
from trackopt._engine.schedule import Map, Reduce, Scalars
from trackopt._engine.traces import Trace, Untraced, storage_of
from trackopt._linear.epoch import Stage
from trackopt._recipe.recipe import Recipe
from trackopt._state.codecs import EXACT
from trackopt.backends.ir.trace import Program, Untraceable


class Stages:
    """The stages of one rule. It raises `Untraceable`, with the reason, if the native loop cannot take its step.

    Attributes:
        constants: Those of all stages.
        carried: By each carried number's name, its name in the loop before a step, and after it.
    """

    def __init__(self, recipe: Recipe) -> None:
        lowered = lowered_stage(recipe)
        schedule, storage = lowered.schedule, storage_of(first_columns(recipe), (EXACT,))
        if recipe.is_compact or recipe.has_shaped_slots:
            raise Untraceable("its slots are coded, or have shapes of their own")
        if schedule.can_skip:
            raise Untraceable("it skips steps")
        if schedule.has_whole_pass or any(operation.over != "all" for operation in schedule.beyond_elements):
            raise Untraceable("it looks at each whole tensor")
        self.stages: list[Stage] = []
        self.constants: list[float] = []
        # The frames have made-up values, which only show what is a flag. For each, `names` has its names in the loop.
        self.frames = first_frames(schedule, 0, 1.0, [1.0] * len(recipe.carried))
        self.names = [{"t": "t", "lr": "lr"} for _ in self.frames]
        for name, own, frame, _ in schedule.carried_in:
            self.names[frame][own] = "n_batches" if name == recipe.n_batches else f"carried {name}"
        for operation in schedule.operations:
            prefix = f"{operation.number} "
            if isinstance(operation, Scalars):
                traced = lowered.scalars_trace(recipe, operation, self.frames)
                trace = self._add(traced.trace, prefix, is_on_numbers=True)
                derived = {name: True if name in trace.flags else 1.0 for name, _ in trace.programs[0].stores}
                self._add_frame(operation.derive.frame, derived, prefix)
            elif isinstance(operation, Reduce):
                trace = self._add(lowered.segment_trace(recipe, operation, self.frames, storage), prefix)
                self._add_frame(operation.passes[-1].frame, dict.fromkeys(trace.programs[0].sum_names, 1.0), prefix)
            elif isinstance(operation, Map):
                self._add(lowered.segment_trace(recipe, operation, self.frames, storage), prefix="")
        self.carried = {
            name: (f"carried {name}", self.names[frame][own])
            for name, own, frame, _ in schedule.carried_out
            if name != recipe.n_batches
        }

    def stage(
        self, program: Program, names: list[str], constants: list[float], prefix: str = "", is_on_numbers: bool = False
    ) -> Stage:
        """A program whose scalars are numbers with these names in the loop, and then constants."""
        places = range(len(self.constants), len(self.constants) + len(constants))
        self.constants += constants
        return Stage(program, (*names, *places), prefix, is_on_numbers)

    def _add(self, trace: Trace | Untraced, prefix: str, is_on_numbers: bool = False) -> Trace:
        if isinstance(trace, Untraced):
            raise Untraceable(trace.reason)
        if trace.programs[0].stores or not is_on_numbers:
            names = [self.names[frame][name] for frame, name in trace.named[0]]
            self.stages.append(self.stage(trace.programs[0], names, trace.constants[0], prefix, is_on_numbers))
        return trace

    def _add_frame(self, earlier: int, derived: Frame, prefix: str) -> None:
        self.frames.append(self.frames[earlier] | derived)
        self.names.append(self.names[earlier] | {name: prefix + name for name in derived})
