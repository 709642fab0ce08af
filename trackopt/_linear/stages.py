"""A whole step as programs, its `Numbers` passes too, so that a native loop can take it without Python."""

from collections.abc import Callable, Sequence
from typing import Any

from trackopt._engine.element import Segment
from trackopt._engine.numbers import Frame
from trackopt._engine.traces import traced
from trackopt._linear.epoch import Stage
from trackopt._recipe.passes import Numbers, Skip, Sums, Whole, scope, values_of
from trackopt._recipe.recipe import Recipe, level_of
from trackopt._state.codecs import EXACT, PARAMS
from trackopt._state.leaves import GRADIENTS
from trackopt.backends.ir.trace import Program, Symbol, Tracer, Untraceable

Sources = dict[str, tuple[str, bool]]  # for each number in a `k`, its name in the loop and whether it is a flag


class Stages:
    """It raises `Untraceable`, with the reason, if the step cannot be taken so."""

    def __init__(self, recipe: Recipe) -> None:
        self.stages: list[Stage] = []
        self.constants: list[float] = []
        if recipe.is_compact or recipe.has_shaped_slots:
            raise Untraceable("its slots are coded, or have shapes of their own")
        for _, step in recipe.step:
            if isinstance(step, Whole | Skip) or getattr(step, "over", "all") != "all":
                raise Untraceable("it skips steps" if isinstance(step, Skip) else "it looks at each whole tensor")
        k: list[Sources] = [{"t": ("t", False), "lr": ("lr", False)} for _ in range(1 + max(dict(recipe.step)))]
        carried = {name: (level_of(name), name.rpartition(".")[2]) for name in recipe.carried}
        for name, (level, own) in carried.items():
            k[level][own] = ("n_batches" if name == recipe.n_batches else f"carried {name}", False)
        averaging = [k[level].copy() for level, _ in recipe.averaging_in("step")]
        pending: dict[int, Sources] = {}
        for place, (level, step) in enumerate(recipe.step):
            if isinstance(step, Numbers):
                k[level] = self._numbers(step.function, k[level], f"{place} ")
            elif isinstance(step, Sums):
                program = self._elements(recipe, {**pending, place: k[level]}, f"{place} ")
                k[level] = k[level] | {name: (f"{place} {name}", False) for name, *_ in program.sums}
            else:
                pending[place] = k[level]
        self._elements(recipe, pending, "", averaging)
        # By each carried number's name: its name in the loop before a step, and after it.
        self.carried = {
            name: (f"carried {name}", k[level][own][0])
            for name, (level, own) in carried.items()
            if name != recipe.n_batches
        }

    def stage(self, program: Program, sources: list[Any], prefix: str = "", is_on_numbers: bool = False) -> Stage:
        """A source is a constant, or a tuple that holds a number's name."""
        scalars: list[str | int] = []
        for source in sources:
            scalars.append(source[0] if type(source) is tuple else len(self.constants))
            self.constants += [] if type(source) is tuple else [source]
        return Stage(program, tuple(scalars), prefix, is_on_numbers)

    def _numbers(self, function: Callable[..., None], given: Sources, prefix: str) -> Sources:
        def trace() -> tuple[Program, list[Any], Sources]:
            xp = Tracer()
            symbols = {name: xp.scalar((source,), is_flag) for name, (source, is_flag) in given.items()}
            places, k = {name: symbol.index for name, symbol in symbols.items()}, scope(symbols)
            function(xp, k)
            new = {n: v for n, v in values_of(k).items() if type(v) is not Symbol or v.index != places.get(n)}
            are_flags = {n: v.kind is bool if type(v) is Symbol else isinstance(v, bool) for n, v in new.items()}
            return *xp.finish(new, {}), {name: (prefix + name, is_flag) for name, is_flag in are_flags.items()}

        try:
            program, sources, new = first = trace()
        except Exception as error:  # if it is a fault of the rule, `step` raises it in context
            raise Untraceable(f"its numbers cannot be traced: {error}") from None
        if repr(trace()) != repr(first):
            raise Untraceable("its numbers change from call to call")
        self.stages += [self.stage(program, sources, prefix, True)] if new else []
        return given | new

    def _elements(
        self, recipe: Recipe, passes: dict[int, Sources], prefix: str, more: Sequence[Sources] = ()
    ) -> Program:
        sources = [*passes.values(), *more]
        frames: list[Frame] = [{name: flag or 1.0 for name, (_, flag) in own.items()} for own in sources]
        columns = [PARAMS, *recipe.slots, *GRADIENTS[: 1 + bool(recipe.second_gradient)]]
        trace = traced(recipe, Segment("step", tuple(passes), not prefix), frames, columns, (EXACT,))
        if isinstance(trace, str):
            raise Untraceable(trace)
        named = [sources[place][name] for place, name in trace.named[0]]
        self.stages.append(self.stage(trace.programs[0], named + trace.constants[0], prefix))
        return trace.programs[0]
