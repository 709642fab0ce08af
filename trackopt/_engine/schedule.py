"""Lowers a stage of a recipe to a schedule: the operations that a step carries out, in order.

This is the only code that walks a recipe's passes. A schedule holds no function and no hyperparameter, so recipes
that differ in their floats alone have equal schedules.

A step's numbers are a list of frames, each of which is the `k` of one level at one point of the step. The list starts
with a frame for each level, and then, in compact storage, one with the phase of the dither. Each `Scalars` and each
`Reduce` appends one more. A frame never changes, so a pass that runs late still sees the numbers of its own place.
"""

from functools import lru_cache
from typing import Any, NamedTuple

from trackopt._recipe import passes
from trackopt._recipe.passes import Over, Pass
from trackopt._recipe.recipe import Recipe, Stage, level_of, without_level


class PassRef(NamedTuple):
    """Where a recipe has a pass, and the frame that is its `k`."""

    stage: Stage
    place: int
    level: int
    frame: int

    def pass_in(self, recipe: Recipe) -> Pass:
        return getattr(recipe, self.stage)[self.place][1]


class CarriedRef(NamedTuple):
    """A carried number: its `name` in the state, its `own` name in `k`, a frame that has it, and its `position`."""

    name: str
    own: str
    frame: int
    position: int


class Scalars(NamedTuple):
    """Derives a new frame from an earlier one. Each operation's `number` is its position in the schedule."""

    number: int
    derive: PassRef


class Map(NamedTuple):
    """Runs elementwise passes as one. A schedule's last gives the step's results, and any other gives new arrays.

    Attributes:
        averaging: The passes that take the weights into their averages. They see the values that the step began with.
        phase: The frame that has the phase of the dither, if the results are stored compactly.
    """

    number: int
    stage: Stage
    passes: tuple[PassRef, ...]
    is_last: bool = False
    averaging: tuple[PassRef, ...] = ()
    phase: int | None = None


class Reduce(NamedTuple):
    """Takes sums, and writes no array. The last of its passes names them, and the others compute what it sees.

    Attributes:
        may_be_carried: Whether the rule that takes them carries numbers.
    """

    number: int
    passes: tuple[PassRef, ...]
    over: Over
    may_be_carried: bool


class Whole(NamedTuple):
    """Runs one pass on whole tensors, in the array library."""

    number: int
    passes: tuple[PassRef]
    over: Over
    copy: bool
    when: str | None
    reads: tuple[str, ...] | None
    writes: tuple[str, ...] | None
    stacked: bool

    @property
    def is_declared(self) -> bool:
        return self.stacked or self.reads is not None or self.writes is not None


class Skip(NamedTuple):
    """Abandons the step if its guard says so. The numbers in `reports` are kept all the same."""

    number: int
    guard: PassRef
    reports: tuple[CarriedRef, ...]


Segment = Map | Reduce | Whole  # an operation on the elements of arrays
Operation = Scalars | Segment | Skip


class Schedule(NamedTuple):
    """One stage of a recipe.

    Attributes:
        carried_in: The carried numbers, with the frames that start with them.
        carried_out: The same numbers, with the frames that end with them.
    """

    operations: tuple[Operation, ...]
    n_levels: int
    has_phase: bool
    carried_in: tuple[CarriedRef, ...]
    carried_out: tuple[CarriedRef, ...]

    @property
    def can_skip(self) -> bool:
        return any(type(operation) is Skip for operation in self.operations)

    @property
    def has_whole_pass(self) -> bool:
        return any(type(operation) is Whole for operation in self.operations)

    @property
    def beyond_elements(self) -> list[Reduce | Whole]:
        """The operations that need a whole tensor, or, if they are `over` "all", every tensor."""
        return [operation for operation in self.operations if isinstance(operation, Reduce | Whole)]


class _Outline(NamedTuple):
    """All that a schedule depends on.

    Attributes:
        passes: Each with its level, its class, and its fields other than the function.
        averaging: The level of each pass that takes the weights into an average.
    """

    stage: Stage
    passes: tuple[tuple[int, type, tuple[Any, ...]], ...]
    averaging: tuple[int, ...]
    carried: tuple[str, ...]
    is_compact: bool


def lower(recipe: Recipe, stage: Stage, is_compiling: bool = False) -> Schedule:
    """Recipes with one outline get one object, unless `torch.compile` is reading this, which can use no cache."""
    outline = _Outline(
        stage,
        tuple([(level, type(step), tuple(step)[1:]) for level, step in getattr(recipe, stage)]),
        tuple([level for level, _ in recipe.averaging_in(stage)]) if recipe.averages else (),
        tuple(recipe.carried),
        recipe.is_compact,
    )
    return _lower(outline) if is_compiling else _lower_once(outline)


def _lower(outline: _Outline) -> Schedule:
    """Elementwise passes wait until a result is needed, and then run as one."""
    stage, carrying = outline.stage, list(map(level_of, outline.carried))
    n_levels = 1 + max([0, *[level for level, _, _ in outline.passes], *outline.averaging, *carrying])
    newest = list(range(n_levels))  # each level's frame
    phase = n_levels if outline.is_compact else None  # the frame that has the phase of the dither
    n_frames = n_levels if phase is None else n_levels + 1

    def carried_now() -> tuple[CarriedRef, ...]:
        names = enumerate(outline.carried)
        return tuple([CarriedRef(name, without_level(name), newest[level_of(name)], at) for at, name in names])

    carried_in = carried_now()
    operations: list[Operation] = []
    waiting: tuple[PassRef, ...] = ()
    for place, (level, kind, options) in enumerate(outline.passes):
        ref = PassRef(stage, place, level, frame=newest[level])
        if kind is passes.Numbers:
            operations.append(Scalars(len(operations), ref))
        elif kind is passes.Sums:
            operations.append(Reduce(len(operations), (*waiting, ref), options[0], may_be_carried=level in carrying))
        elif kind is passes.Whole:
            if waiting:
                operations.append(Map(len(operations), stage, waiting))
            operations.append(Whole(len(operations), (ref,), *options))
            waiting = ()
        elif kind is passes.Skip:
            reports = tuple([number for number in carried_now() if level_of(number.name) == level])
            operations.append(Skip(len(operations), ref, reports))
        else:
            waiting = (*waiting, ref)
        if kind is passes.Numbers or kind is passes.Sums:
            newest[level] = n_frames
            n_frames += 1
    # An average takes in the last step's point, so it sees its level's first frame, with the numbers of that step.
    averaging = tuple([PassRef("point", place, level, frame=level) for place, level in enumerate(outline.averaging)])
    operations.append(Map(len(operations), stage, waiting, is_last=True, averaging=averaging, phase=phase))
    return Schedule(tuple(operations), n_levels, outline.is_compact, carried_in, carried_now())


_lower_once = lru_cache(maxsize=1024)(_lower)


def frames_read(operation: Scalars | Segment) -> list[int]:
    if isinstance(operation, Scalars):
        return [operation.derive.frame]
    averaging = operation.averaging if isinstance(operation, Map) else ()
    return [ref.frame for ref in (*operation.passes, *averaging)]


def is_last(segment: Segment) -> bool:
    return type(segment) is Map and segment.is_last
