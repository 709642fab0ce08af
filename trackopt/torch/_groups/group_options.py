"""A rule's hyperparameters as the entries of a parameter group, and back."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import fields
from typing import Any

from trackopt._protocol.rule import Rule, given_arrays


def options_of(rule: Rule, taken: Collection[str] = ()) -> dict[str, Any]:
    """The hyperparameters that a checkpoint can hold. A wrapped rule's come too, so schedulers find them.

    One that was given as a tensor is that tensor, which its owner may change in place.
    """
    own = {key: given_arrays(rule).get(name, getattr(rule, name)) for key, name in _keys(rule, taken).items()}
    inner = rule._wrapped()
    return {**own, **options_of(inner, [*taken, *own])} if inner else own


def builder(rule: Rule, taken: Collection[str] = ()) -> Callable[[Mapping[str, Any]], Rule]:
    """A function that makes a new rule like this one from a group's options."""
    keys, inner, kind = _keys(rule, taken), rule._wrapped(), type(rule)
    others = {field.name: getattr(rule, field.name) for field in fields(rule) if field.init}  # type: ignore[arg-type]
    build_inner = inner and builder(inner, [*taken, *keys])

    def build(options: Mapping[str, Any]) -> Rule:
        arguments = others | {name: options[key] for key, name in keys.items()}
        return kind(**(arguments | {"rule": build_inner(options)} if build_inner else arguments))

    return build


def _keys(rule: Rule, taken: Collection[str]) -> dict[str, str]:
    """Each option's field. A name that an outer rule has taken gets the prefix "rule."."""
    keys = {}
    for field in fields(rule):  # type: ignore[arg-type]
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


def _is_plain(value: Any) -> bool:
    return all(isinstance(v, int | float | str | None) for v in (value if isinstance(value, tuple) else [value]))
