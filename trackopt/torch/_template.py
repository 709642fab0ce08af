"""A rule as parameter groups use it: each gives it hyperparameters of its own."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

from trackopt._recipe.passes import Whole
from trackopt._recipe.recipe import Route
from trackopt._recipe.source import Opaque, copy_of
from trackopt._rule import Rule, layers, recipe_of
from trackopt._step import traces
from trackopt.torch._options import builder, options_of


@dataclass(frozen=True)
class Frozen(Rule):
    """Stands for a label without a rule, whose parameters get no state and no step."""

    lr: float = 0.0


class Template:
    """One label of one rule. All groups that have it share its sums."""

    def __init__(self, rule: Rule | None, pools: tuple[Any, ...]) -> None:
        self.is_frozen = rule is None
        self.rule, self.pools = rule or Frozen(), pools or (None,)
        self.name, self.defaults = self.rule._name(), options_of(self.rule)
        self.build = builder(self.rule)
        self.recipe = recipe = recipe_of(copy_of(self.rule))
        if recipe.second_gradient == "table":
            raise TypeError(f"{self.name} needs a table of gradients: use trackopt.minimize")
        if callable(self.defaults["lr"]) or any(
            type(layer).learning_rate is not Rule.learning_rate for layer in layers(self.rule)
        ):
            raise TypeError("in torch, lr is a number or a tensor; for a function use lr_scheduler.LambdaLR")
        traces.begin_run(recipe)
        self.reads_own_lr = self._reads_own_lr()
        watched = [key for key in self.defaults if key != "lr" or self.reads_own_lr]
        self.settings_of = itemgetter(*watched) if len(watched) > 1 else lambda group: tuple(map(group.get, watched))
        self._recent: deque[tuple[Any, Route]] = deque(maxlen=8)

    def route(self, settings: tuple[Any, ...], options: Mapping[str, Any]) -> Route:
        """The recipe for a group's options. Groups with the same settings share it."""
        for known, route in self._recent:
            if known == settings:
                return route
        rule = self.build(options)
        route = Route(recipe_of(rule if self.reads_own_lr else _without_lr(rule)), self.pools)
        if route.recipe.second_gradient != self.recipe.second_gradient:
            raise ValueError("no group or checkpoint can change how many gradients the optimizer takes")
        self._recent.appendleft((settings, route))
        return route

    def _reads_own_lr(self) -> bool:
        """Whether the rule may read `self.lr` and not only `k.lr`, so that a new value needs a new recipe."""
        recipe = recipe_of(_without_lr(self.build(self.defaults)))
        try:
            rehearsed = [traces.rehearsal(recipe, stage) for stage in ("step", "begin", "restart", "point")]
        except Exception:
            return True
        return str in map(type, rehearsed) or any(isinstance(step, Whole) for _, step in recipe.step)


def _without_lr(rule: Rule) -> Rule:
    """A new rule of our own, changed so that it fails if it reads a learning rate that may be stale."""
    owner = rule
    while isinstance(getattr(owner, "rule", None), Rule):
        owner = owner.rule  # type: ignore[attr-defined]
    object.__setattr__(owner, "lr", Opaque(float))
    return rule
