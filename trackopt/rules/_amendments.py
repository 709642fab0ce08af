"""Wrappers that the fronts put around a user's rule."""

from collections.abc import Sequence
from dataclasses import dataclass

from trackopt._protocol.rule import Rule
from trackopt._protocol.wrapper import Wrapper
from trackopt._recipe.checks import require
from trackopt._recipe.passes import Gradient, Grads, Pass, Scope, Update
from trackopt._recipe.recipe import Recipe
from trackopt.backends.arrays import Array, Namespace
from trackopt.rules.wrappers import thresholded

PENALTIES = ("l1", "l2")


@dataclass(frozen=True)
class Amended(Wrapper):
    """Adds torch's `weight_decay` and `maximize` to a rule that lacks them. The rule's state stays the same."""

    rule: Rule
    weight_decay: float = 0.0
    maximize: bool = False

    keeps_descent = keeps_rows = _is_transparent = True

    def check(self) -> None:
        require("weight_decay", self.weight_decay)

    @property
    def before(self) -> Sequence[Pass]:
        return [Gradient(lambda xp, k, x, g, s: self.amended(x, g))]

    def amended(self, x: Array, g: Array) -> Array:
        return (-g if self.maximize else g) + self.weight_decay * x

    def gradient(self, x: Array, g: Array) -> Array:
        return self.rule.gradient(x, self.amended(x, g))

    def _adjusted(self, recipe: Recipe, inner: Recipe) -> Recipe:
        if inner.estimated_at() is None:
            raise ValueError(f"{inner.name} has no weight_decay or maximize, and no Gradient pass to apply them to")
        return recipe


@dataclass(frozen=True)
class Penalised(Wrapper):
    """Applies penalties that differ from weight to weight, and keeps them out of a table of gradients.

    Plain descent gets a proximal step for both penalties. Any other rule gets only L2, added to its gradient.
    """

    rule: Rule

    own_slots = PENALTIES

    @property
    def before(self) -> Sequence[Pass]:
        return [] if self.rule._recipe().is_descent else [Gradient(self.ridge)]

    @property
    def after(self) -> Sequence[Pass]:
        return [] if self.before else [Update(self.shrunk)]

    def shrunk(self, xp: Namespace, k: Scope, x: Array, g: Grads, s: Scope) -> Array:
        return thresholded(xp, x, k.lr * s.l1) / (1 + k.lr * s.l2)

    def ridge(self, xp: Namespace, k: Scope, x: Array, g: Array, s: Scope) -> Array:
        return g + s.l2 * x
