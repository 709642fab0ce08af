"""A rule as parameter groups use it: each gives it hyperparameters of its own."""

from collections import deque
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from trackopt._engine import analysis
from trackopt._engine.lowered import schedule_of
from trackopt._protocol.rule import Rule, given_arrays, layers, recipe_of
from trackopt._recipe.recipe import Route
from trackopt._recipe.source import copy_of
from trackopt.backends.arrays import is_array
from trackopt.rules._amendments import Amended
from trackopt.rules.wrappers import Compact
from trackopt.torch._groups.group_options import builder, options_of
from trackopt.torch._state.torch_names import state_keys


@dataclass(frozen=True)
class Frozen(Rule):
    """Stands for a label without a rule, whose parameters get no state and no step."""

    lr: float = 0.0


_NO_LR = object()  # any use of it raises


class Template:
    """One label of one rule. All groups that have it share its sums."""

    def __init__(self, rule: Rule | None, pools: tuple[Hashable, ...]) -> None:
        self.is_frozen = rule is None
        self.rule, self.pools = rule or Frozen(), pools or (None,)
        self.name, self.defaults = self.rule._name(), options_of(self.rule)
        self.keys, self._build = state_keys(self.rule), builder(self.rule)
        # Any group may have these options. For a rule that lacks them, `Amended` supplies them.
        self._amendable = [key for key in ("weight_decay", "maximize") if key not in self.defaults]
        self.recipe = recipe = recipe_of(copy_of(self.rule))
        if recipe.second_gradient == "table":
            raise TypeError(f"{self.name} needs a table of gradients: use trackopt.minimize")
        if callable(self.defaults["lr"]) or any(
            type(layer).learning_rate is not Rule.learning_rate for layer in layers(self.rule)
        ):
            raise TypeError("in torch, lr is a number or a tensor; for a function use lr_scheduler.LambdaLR")
        analysis.begin_run(recipe)
        self.reads_own_lr = self._reads_own_lr()
        watched = [key for key in self.defaults if key != "lr" or self.reads_own_lr]
        watched += [*self._amendable, "compact"]
        self.settings_of = lambda group: tuple(map(group.get, watched))
        self._recent: deque[tuple[tuple[object, ...], Route]] = deque(maxlen=8)

    def build(self, options: Mapping[str, object]) -> Rule:
        """A new rule with a group's options."""
        rule = self._build(options)
        amendments = {key: options[key] for key in self._amendable if is_array(options.get(key)) or options.get(key)}
        if options.get("compact") not in (True, False, None):
            raise TypeError(f"compact must be True or False, not {options['compact']!r}")
        if amendments:
            rule = _amended(rule, amendments)
        return Compact(rule) if options.get("compact") else rule

    def route(self, settings: tuple[object, ...], options: Mapping[str, object]) -> Route:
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
        if schedule_of(self.recipe).has_whole_pass:  # no trace shows what that reads
            return True
        return analysis.reads_mutable_fields(recipe_of(_without_lr(self.build(self.defaults))))


def _amended(rule: Any, amendments: Mapping[str, Any]) -> Rule:
    """The amendments go around the innermost rule, so that a guard clips the gradient alone."""
    if (inner := rule._wrapped()) is not None:
        return replace(rule, rule=_amended(inner, amendments), **given_arrays(rule))
    return Amended(rule, **amendments)


def _without_lr(rule: Rule) -> Rule:
    """Take the `lr` from a rule that we have just built, in place, so that it cannot read a stale one."""
    *_, innermost = layers(rule)
    object.__setattr__(innermost, "lr", _NO_LR)
    return rule
