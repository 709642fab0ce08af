"""A rule's hyperparameters as the entries of a parameter group, and back."""

from collections.abc import Collection, Mapping
from dataclasses import fields, replace
from typing import Any

from trackopt._rule import Rule


def describe(rule: Rule) -> str:
    """A name such as "SARAH(Adam)", by which a checkpoint is recognised."""
    inner = _wrapped(rule)
    return type(rule).__name__ + (f"({describe(inner)})" if inner else "")


def sets_its_own_lr(rule: Rule) -> bool:
    inner = _wrapped(rule)
    is_ours = type(rule).learning_rate.__module__.startswith("trackopt.")
    return not is_ours or (inner is not None and sets_its_own_lr(inner))


def options_of(rule: Rule, taken: Collection[str] = ()) -> dict[str, Any]:
    """The hyperparameters that a checkpoint can hold. A wrapped rule's come too, so schedulers find them."""
    own = {key: getattr(rule, name) for key, name in _keys(rule, taken).items()}
    inner = _wrapped(rule)
    return {**own, **options_of(inner, [*taken, *own])} if inner else own


def with_options(rule: Rule, options: Mapping[str, Any], taken: Collection[str] = ()) -> Rule:
    keys, inner = _keys(rule, taken), _wrapped(rule)
    changes = {name: options[key] for key, name in keys.items()}
    if inner:
        changes["rule"] = with_options(inner, options, [*taken, *keys])
    return replace(rule, **changes)  # type: ignore[type-var]


def _wrapped(rule: Rule) -> Rule | None:
    inner = getattr(rule, "rule", None)
    return inner if isinstance(inner, Rule) else None


def _keys(rule: Rule, taken: Collection[str]) -> dict[str, str]:
    """Each option's field. A name that an outer rule has taken gets the prefix "rule."."""
    keys = {}
    for field in fields(rule):  # type: ignore[arg-type]
        is_lr = field.name == "lr"
        if (
            field.init
            and field.name != "rule"
            and (not _wrapped(rule) if is_lr else _is_plain(getattr(rule, field.name)))
        ):
            key = field.name
            while key in taken:
                key = f"rule.{key}"
            keys[key] = field.name
    return keys


def _is_plain(value: Any) -> bool:
    return all(isinstance(v, int | float | str | None) for v in (value if isinstance(value, tuple) else [value]))
