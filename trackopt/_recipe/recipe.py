"""All that the engine knows of a rule, and how a wrapper builds on it."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from trackopt._recipe.axes import Axes
from trackopt._recipe.passes import Gradient, Pass, Skip
from trackopt._recipe.source import GivenArray, TracedFields
from trackopt.backends.arrays import Array

Shape = tuple[int, ...]
# A pass and its level: 0 for the rule's own, 1 for those of the rule that it wraps, and so on. A pass sees the
# numbers and slots of its level alone.
Passes = tuple[tuple[int, Pass], ...]
Stage = Literal["step", "begin", "restart", "point", "at_anchor", "rest", "forget"]
# One of a step's numbers. It may also be a vector with an entry for each tensor, or an array that is being traced.
Number = float | Array
Match = Callable[[object, str], list[np.ndarray]]
InitialArrays = Callable[[list[Shape], Match], Mapping[str, list[np.ndarray]]]
WhyUnfit = Callable[[Array], str | None]
AxesOf = Callable[[str, Array], Axes | None]
SecondGradient = Literal["previous", "snapshot", "table"]
NESTED = "rule."  # stands before a name once for each level
DUE, EXTRA_STEPS = "due", "extra_steps"  # the numbers that `Averaged` carries


class Slot(NamedTuple):
    """An array that each parameter keeps.

    Attributes:
        shape: Gives its shape from the parameter's. By default it has the same.
        optional: Whether an option may add it in the middle of a run, when it starts at 0.
        stand_in: Another slot, whose values it starts from when it takes over a state that lacks it.
        is_average: Whether it is an average of the parameters, which an edit in eval mode moves too.
        holds: "mean" for an average that forgets, and "square" for one that is never negative. `Compact` stores
            those in 8 bits.
        is_all_or_nothing: Whether `shape` gives either the parameter's own shape or an empty one. Elementwise passes
            may then assign the slot in a kernel, and `hasattr(s, name)` tells them whether a parameter has it.
        takes_axes: Whether `shape` also gets the `Axes` that the rule's `axes_of` has given.
    """

    shape: Callable[..., Sequence[int]] | None = None
    optional: bool = False
    stand_in: str | None = None
    is_average: bool = False
    holds: Literal["exact", "mean", "square"] = "exact"
    is_all_or_nothing: bool = False
    takes_axes: bool = False


class Givens(NamedTuple):
    """How a rule's numbers were given.

    Attributes:
        lr: The array that `k.lr` comes from, if it was given as one.
        has_schedule: Whether `k.lr` is a function of the count.
        derived: The floats that a rule with such arrays has computed once, as it was made.
    """

    arrays: list[GivenArray]
    lr: Array | None
    has_schedule: bool
    has_default_lr: bool
    derived: list[str]


class Source(NamedTuple):
    """The hyperparameters behind a recipe. Recipes of one form differ in their floats alone, and share traces.

    Attributes:
        is_traced: Whether an array library is tracing a hyperparameter other than `lr`.
        remake: Gives the recipe of the rule's copy for a trace.
        kept: What the engine has derived from the recipe.
        given: Lists the hyperparameters that were given as arrays.
    """

    form: Hashable
    floats: Sequence[float]
    is_traced: bool
    remake: Callable[[TracedFields], "Recipe"]
    kept: dict[Hashable, Any]
    given: Callable[[], "Givens"]


class Recipe(NamedTuple):
    name: str
    slots: Mapping[str, Slot]
    scratch: tuple[str, ...]
    carried: Mapping[str, float]
    # The stages, each a list of passes
    step: Passes
    begin: Passes
    restart: Passes
    point: Passes
    at_anchor: Passes
    learning_rate: Callable[[Number, int], Number]
    initial_arrays: InitialArrays | None
    why_unfit: WhyUnfit | None
    has_shaped_slots: bool
    lockstep: bool
    accumulates_rounding: bool
    second_gradient: SecondGradient | None
    anchor: str | None  # the slot at which the second gradient is taken
    n_batches: str | None  # the carried number that counts the caller's table
    is_descent: bool  # whether a step is -lr times an estimate of the gradient
    steps_rows: bool  # whether a sparse gradient may leave the other rows alone
    takes_dense_step: bool  # whether a sparse gradient is made dense instead
    axes_of: AxesOf | None = None
    narrow_scratch: tuple[str, ...] = ()  # the scratch arrays that are held in bfloat16
    rest: Passes = ()  # the stage for a parameter that has no gradient in a step that others take
    forget: Passes = ()  # the stage that starts the averages of the weights anew
    averages: tuple[str, ...] = ()  # for each `Averaged`, the prefix of its level
    # From the carried numbers, the share of the way by which the last step took the point towards the weights
    point_share: Callable[[Mapping[str, float]], float] | None = None
    shared: tuple[str, ...] = ()  # the carried numbers that are one for all the labels under their rule
    l1: float = 0.0  # the penalty that Proximal applies
    is_compact: bool = False
    source: Source = None  # type: ignore[assignment]  # only the outermost recipe has one

    @property
    def numbers_of_averages(self) -> list[str]:
        return [prefix + name for prefix in self.averages for name in (DUE, EXTRA_STEPS)]

    def averaging_in(self, stage: Stage) -> Passes:
        """The passes that take the weights into their averages, if this stage does that."""
        return self.point if self.averages and stage in ("step", "rest") else ()

    def nested(self) -> "Recipe":
        """The same recipe one level down, for a wrapper to extend."""

        def one_level_down(passes: Passes) -> Passes:
            return tuple((level + 1, step) for level, step in passes)

        given, share = self.initial_arrays, self.point_share
        return self._replace(
            slots=_prefixed(self.slots),
            scratch=tuple(NESTED + name for name in self.scratch),
            narrow_scratch=tuple(NESTED + name for name in self.narrow_scratch),
            carried=_prefixed(self.carried),
            step=one_level_down(self.step),
            begin=one_level_down(self.begin),
            restart=one_level_down(self.restart),
            point=one_level_down(self.point),
            at_anchor=one_level_down(self.at_anchor),
            rest=one_level_down(self.rest),
            forget=one_level_down(self.forget),
            averages=tuple([NESTED + prefix for prefix in self.averages]),
            point_share=None if share is None else lambda numbers: share(_inner(numbers)),
            shared=tuple([NESTED + name for name in self.shared]),
            initial_arrays=None if given is None else lambda shapes, match: _prefixed(given(shapes, match)),
            anchor=self.anchor and NESTED + self.anchor,
            n_batches=self.n_batches and NESTED + self.n_batches,
        )

    def estimated_at(self) -> int | None:
        """The position of a step's first pass that sees one gradient. None if they all see a pair."""
        if not self.second_gradient:
            return 0
        return next((at + 1 for at, (_, step) in enumerate(self.step) if type(step) is Gradient), None)

    def around(self, before: Iterable[Pass], after: Passes = (), behind_guards: bool = False) -> Passes:
        """The passes of a step, with a wrapper's added: `before` once the gradient is estimated, and `after` last.

        With `behind_guards`, `before` comes after every inner guard, and so sees the gradient as it was clipped.
        """
        at = self.estimated_at() or 0
        if behind_guards:
            at = max([at, *[place + 1 for place, (_, step) in enumerate(self.step) if type(step) is Skip]])
        return (*self.step[:at], *own(*before), *self.step[at:], *after)


def own(*passes: Pass) -> Passes:
    return tuple([(0, step) for step in passes])


def level_of(name: str) -> int:
    return name.count(".")


def without_level(name: str) -> str:
    """A slot or a number as the rule that has it names it."""
    return name.rpartition(".")[2]


def stand_ins(slots: Mapping[str, Slot]) -> dict[str, str]:
    return {name: NESTED * level_of(name) + slot.stand_in for name, slot in slots.items() if slot.stand_in}


T = TypeVar("T")


def _prefixed(named: Mapping[str, T]) -> dict[str, T]:
    return {NESTED + name: value for name, value in named.items()}


def _inner(named: Mapping[str, T]) -> dict[str, T]:
    return {name.removeprefix(NESTED): value for name, value in named.items() if name.startswith(NESTED)}


class Route(NamedTuple):
    """The recipe of the parameters that have one label."""

    recipe: Recipe
    # For each level, the labels that lead to its rule. Routes with the same ones there share that rule, and its sums
    # over all parameters. In Guarded(Routed({"a": Guarded(Adam), "b": SGD})), "a" has ("", "a", "a") and "b" ("", "b"):
    # both are in the outer guard's norm, and only "a" is in the inner guard's.
    pools: tuple[Hashable, ...]


class Routes(NamedTuple):
    """A rule as a whole. Without `Routed` it has one route, with the label ""."""

    name: str
    by_label: Mapping[str, Route]  # frozen labels have none
    label: Callable[[str, Array], str] | None  # from a path and its parameter
    any: Recipe  # one of the recipes, for what all have in common, such as how they take their gradients
    replays: list[Any]  # what the functional API keeps of the rule's last steps
