"""Calls passes on one leaf's values, which are arrays for the reference and symbols for a kernel."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from trackopt._engine.numbers import Frame
from trackopt._engine.schedule import Map, PassRef, Segment, Whole
from trackopt._recipe.passes import Assign, Factors, Gradient, Grads, Pass, Scope, Sums, scope, values_of
from trackopt._recipe.recipe import NESTED, Recipe, level_of, without_level
from trackopt._state.codecs import PARAMS, Codec, Values, Words, nearest_bfloat16
from trackopt._state.leaves import ANCHOR_GRADS, GRADS
from trackopt.backends.arrays import Array, Namespace

NEW = "new "  # stands before the name of a column that holds a value from earlier in the step


def has_own_shape(recipe: Recipe, column: str) -> bool:
    """Whether the column is a slot whose shape need not be its parameter's."""
    slot = recipe.slots.get(column.removeprefix(NEW))
    return slot is not None and slot.shape is not None


def names_in_s(recipe: Recipe, level: int) -> list[str]:
    """The slots and scratch arrays that a pass at this level can see."""
    return [name for name in (*recipe.slots, *recipe.scratch) if level_of(name) == level]


class Element(ABC):
    """One leaf on its way through passes."""

    xp: Namespace
    words: Words
    phase: Array | None = None  # of the dither
    lends_copies = False

    def __init__(self, recipe: Recipe, codec: Codec, columns: Values) -> None:
        self.recipe, self.codec = recipe, codec
        newer = {name.removeprefix(NEW): value for name, value in columns.items() if name.startswith(NEW)}
        stored = {name: value for name, value in columns.items() if not name.startswith(NEW)}
        decoded = codec.decode(self.words, stored)
        self.values = {**decoded, **newer}
        # What the step began with, where an earlier segment has computed something newer
        self.replaced = {name: decoded[name] for name in newer if recipe.averages and name in decoded}
        # What an earlier segment has finished is copied into its slot, unless it must be encoded first.
        self._to_encode = [name for name in newer if recipe.is_compact and name in recipe.slots]
        if GRADS in newer:
            self.values.pop(ANCHOR_GRADS, None)
        self.changed: Values = {}
        self._lent: Values = {}

    def part(self, name: str, value: Array) -> Array:
        """The part of a value that this process stores."""
        return value

    @abstractmethod
    def numbers(self, frames: Sequence[Frame], index: int) -> Scope:
        """One of the frames, as the `k` that a pass gets."""

    @abstractmethod
    def lend(self, name: str) -> Array:
        """A value, for a pass to read."""

    @abstractmethod
    def fitted(self, name: str, value: object) -> Array:
        """What a pass has computed, as a float array of the right shape."""

    def run(self, segment: Segment, frames: Sequence[Frame]) -> Factors:
        """Run the segment's passes, and return the factors of its sums, if it has any."""
        if type(segment) is not Whole:
            for name in self.codec.empty:
                if name in self.recipe.slots and self.recipe.slots[name].is_all_or_nothing:
                    self.values.pop(name, None)
        if type(segment) is Map:
            if segment.averaging:
                self._take_into_averages(segment.averaging, frames)
            if segment.phase is not None:
                self.phase = self.numbers(frames, segment.phase).phase
        return self._run(segment.passes, frames)

    def _run(self, passes: Sequence[PassRef], frames: Sequence[Frame]) -> Factors:
        for ref in passes:
            step = ref.pass_in(self.recipe)
            x, g, s = self.arguments(ref.level)
            result = step.function(self.xp, self.numbers(frames, ref.frame), x, g, s)
            if isinstance(step, Sums):
                return result
            self.take(ref.level, step, result, s)
        return {}

    def _take_into_averages(self, passes: Sequence[PassRef], frames: Sequence[Frame]) -> None:
        """Compute the point that the step began with, and keep only the slots that this assigns.

        This belongs at the start of the step, but runs in the last segment, where its results need no temporary array.
        """
        newest = self.values
        self.values = {**newest, **self.replaced}  # as they were before this step
        self._run(passes, frames)
        self.changed.pop(PARAMS, None)  # the point itself is not wanted
        self.values = {**newest, **self.changed}

    def arguments(self, level: int) -> tuple[Array, Grads, Scope]:
        """The `x`, `g` and `s` of a pass at this level."""
        in_s = [name for name in names_in_s(self.recipe, level) if name in self.values]
        given = [name for name in (PARAMS, GRADS, ANCHOR_GRADS) if name in self.values]
        lent = self._lent = {name: self.lend(name) for name in given + in_s}
        g = (lent[GRADS], lent[ANCHOR_GRADS]) if ANCHOR_GRADS in lent else lent.get(GRADS)
        return lent[PARAMS], g, scope({without_level(name): lent[name] for name in in_s})

    def take(self, level: int, step: Pass, result: object, s: Scope) -> None:
        """Take in what a pass has assigned and returned."""
        assigned = {NESTED * level + name: value for name, value in values_of(s).items()}
        allowed = names_in_s(self.recipe, level)
        for name in assigned:
            if name not in allowed:
                slots = tuple(map(without_level, allowed))
                raise AttributeError(f"{self.recipe.name} sets s.{without_level(name)}, but its slots are {slots}")
        if not isinstance(step, Assign):
            if result is None:
                wanted = "gradient" if isinstance(step, Gradient) else "parameters"
                function = getattr(step.function, "__name__", "a pass")
                raise TypeError(f"in {self.recipe.name}, {function} must return the new {wanted}")
            assigned[GRADS if isinstance(step, Gradient) else PARAMS] = result
        for name, value in assigned.items():
            # A copy that was not replaced may have been written into.
            if value is not self._lent.get(name) or self.lends_copies or name == GRADS:
                self.values[name] = self.changed[name] = self.fitted(name, value)
        if GRADS in assigned:
            self.values.pop(ANCHOR_GRADS, None)

    def results(self, segment: Segment) -> Values:
        """By column: what later passes need, or at the end what is to be stored."""
        if type(segment) is not Map or not segment.is_last:
            values = {name: self.part(name, value) for name, value in self.changed.items()}
            narrow = self.recipe.narrow_scratch
            return {NEW + n: nearest_bfloat16(self.words, a) if n in narrow else a for n, a in values.items()}
        if segment.stage in ("point", "at_anchor"):  # they give weights, and leave the state as it is
            stored = self.codec.encode(self.words, {PARAMS: self.part(PARAMS, self.values[PARAMS])}, self.phase)
            return {PARAMS: stored[PARAMS]}
        names = [PARAMS] if segment.stage == "step" else []
        names += [name for name in self.changed if name in self.recipe.slots]
        names += [name for name in self._to_encode if self.recipe.slots[name].holds != "exact"]
        return self.codec.encode(self.words, {name: self.part(name, self.values[name]) for name in names}, self.phase)
