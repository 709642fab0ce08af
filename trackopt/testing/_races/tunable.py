"""Turns a rule, or a function that makes one, into a family of rules that a search can tune."""

from collections.abc import Callable
from dataclasses import fields, replace
from inspect import signature
from typing import Any, NamedTuple

from trackopt._protocol.rule import Rule, layers, require_rule
from trackopt.rules.wrappers import Routed

Maker = Callable[..., Rule]
Choices = dict[str, object]  # a value for each tuned setting other than lr


class Tunable(NamedTuple):
    lr_name: str  # "lr", or "lr factor" where a schedule or several rates are scaled together
    first_lr: float
    make: Callable[[float, Choices], object]  # a user's function may give anything


def tunable(name: str, given: Rule | Maker) -> Tunable:
    if isinstance(given, Rule):
        return _from_rule(name, given)
    if not callable(given):
        raise TypeError(f"rules[{name!r}] must be a rule, or a function from lr to a rule, not {given!r}")
    return _from_function(given)


def _from_function(function: Maker) -> Tunable:
    """The rate is the parameter `lr`, or else the first one. The search starts at its default."""
    parameters = signature(function).parameters
    rate = parameters.get("lr", next(iter(parameters.values()), None))
    first_lr = rate.default if rate and type(rate.default) is float else 1e-3

    def make(lr: float, choices: Choices) -> object:
        return function(lr=lr, **choices) if "lr" in parameters else function(lr, **choices)

    return Tunable("lr", first_lr, make)


def _from_rule(name: str, rule: Rule) -> Tunable:
    require_rule(name, rule)
    rates = [getattr(layer, "lr", 0.0) for layer in layers(rule) if layer._wrapped() is None]
    if not all(rates):
        raise ValueError(f"{name} needs an lr above 0 for the search to start from")
    is_one_number = not any(map(callable, rates)) and len(set(rates)) == 1
    first_lr = rates[0] if is_one_number else 1.0

    def make(lr: float, choices: Choices) -> Rule:
        if unknown := choices.keys() - {field for layer in layers(rule) for field in _tunable_fields(layer)}:
            raise ValueError(f"{name} has no field {unknown.pop()!r} to tune")
        return _changed(rule, lr / first_lr, choices)

    return Tunable("lr" if is_one_number else "lr factor", first_lr, make)


def _tunable_fields(rule: Any) -> set[str]:
    return {field.name for field in fields(rule)} - {"lr", "rule"}


def _changed(rule: Any, factor: float, choices: Choices) -> Rule:
    """A copy in which every `lr` is multiplied by `factor`, and each layer has the choices that name its fields."""
    if isinstance(rule, Routed):
        routes = {key: inner and _changed(inner, factor, choices) for key, inner in rule.rules.items()}
        return replace(rule, rules=routes)
    changes = {key: value for key, value in choices.items() if key in _tunable_fields(rule)}
    if rule._wrapped() is not None:
        return replace(rule, rule=_changed(rule.rule, factor, choices), **changes)
    if callable(rule.lr):
        # The keys of saved logs hold this lambda's qualified name and its code. If either changes, their runs repeat.
        return replace(rule, lr=lambda count: factor * rule.lr(count), **changes)
    return replace(rule, lr=factor * rule.lr, **changes)
