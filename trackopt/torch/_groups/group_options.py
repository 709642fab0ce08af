"""A rule's hyperparameters as the entries of a parameter group, and back."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import Field, fields
from typing import Any

from trackopt._protocol.rule import Rule, given_arrays


def options_of(rule: Rule, taken: Collection[str] = ()) -> dict[str, Any]:
    """The hyperparameters that a checkpoint can hold. A wrapped rule's come too, so schedulers find them.

    One that was given as a tensor is that tensor, which its owner may change in place.
    """
    options = {key: given_arrays(rule).get(name, getattr(rule, name)) for key, name in _keys(rule, taken).items()}
    if inner := rule._wrapped():
        options |= options_of(inner, taken=[*taken, *options])
    return options


def builder(rule: Rule, taken: Collection[str] = ()) -> Callable[[Mapping[str, object]], Rule]:
    """A function that makes a new rule like this one from a group's options."""
    keys, inner, rule_type = _keys(rule, taken), rule._wrapped(), type(rule)
    original = {field.name: getattr(rule, field.name) for field in _fields(rule) if field.init}
    build_inner = builder(inner, taken=[*taken, *keys]) if inner else None

    def build(options: Mapping[str, object]) -> Rule:
        arguments = original | {name: options[key] for key, name in keys.items()}
        if build_inner:
            arguments["rule"] = build_inner(options)
        return rule_type(**arguments)

    return build


def _fields(rule: Rule) -> tuple[Field[object], ...]:
    return fields(rule)  # type: ignore[arg-type]  # every rule is a dataclass, though `Rule` itself is not


def _keys(rule: Rule, taken: Collection[str]) -> dict[str, str]:
    """Each option's field. A name that an outer rule has taken gets the prefix "rule."."""
    keys = {}
    for field in _fields(rule):
        if field.name == "lr":
            is_option = rule._wrapped() is None
        else:
            is_option = _is_plain(getattr(rule, field.name)) and field.metadata.get("is_group_option", True)
        if is_option and field.init and field.name != "rule":
            key = field.name
            while key in taken:
                key = f"rule.{key}"
            keys[key] = field.name
    return keys


def _is_plain(value: object) -> bool:
    return all(isinstance(v, int | float | str | None) for v in (value if isinstance(value, tuple) else [value]))
