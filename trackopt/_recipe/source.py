"""Takes a rule's hyperparameters apart into a form and numbers, and puts them together with other numbers."""

from collections.abc import Callable, Iterator
from dataclasses import Field, fields
from functools import lru_cache
from math import isfinite
from typing import Any

CACHED = "_routes"  # the attribute in which a rule keeps its recipes
OPAQUE: Any = object()  # stands for a field that is no plain value, such as a dict, which may change or be anything
_LONGEST = 32  # a longer tuple is data, such as a covariance


class Settings:
    """A frozen dataclass of hyperparameters, which may hold others."""


class Given(dict[str, Any]):
    """Some fields as the user gave them. A trace may depend on their names alone."""


@lru_cache(maxsize=256)
def fields_of(kind: Any) -> tuple[Field[Any], ...]:
    return fields(kind)


def _attributes(settings: Any) -> dict[str, Any]:
    found = vars(settings).copy()
    found.pop(CACHED, None)
    if hasattr(settings, "__slots__"):
        found |= {field.name: getattr(settings, field.name) for field in fields_of(settings.__class__)}
    return found


def _made(kind: type, attributes: dict[str, Any]) -> Any:
    made: Any = object.__new__(kind)
    for name, value in attributes.items():
        object.__setattr__(made, name, value)
    return made


def copy_of(settings: Any) -> Any:
    return _made(type(settings), _attributes(settings))


def form_of(value: Any, numbers: list[float]) -> Any:
    """All of `value` but its opaque parts and its finite floats, which are appended to `numbers`."""
    kind = type(value)
    if kind is float and isfinite(value):
        numbers.append(value)
        return kind
    if kind is bool or kind is int or kind is str or kind is float or value is None:
        return kind, value
    if kind is tuple and len(value) <= _LONGEST:
        return tuple([form_of(item, numbers) for item in value])
    if issubclass(kind, Settings):
        attributes = _attributes(value)
        return kind, *attributes, *[form_of(item, numbers) for item in attributes.values()]
    return (kind, *value) if kind is Given else OPAQUE


def is_opaque(form: Any) -> bool:
    return form is OPAQUE or (type(form) is tuple and any(map(is_opaque, form)))


def watched(value: Any, numbers: Iterator[Any], on_read: Callable[[Any], None]) -> Any:
    """A copy of `value` with these numbers, in the order of `form_of`. It reports each attribute that is read."""
    kind: Any = type(value)
    if kind is float and isfinite(value):
        return next(numbers)
    if kind in (bool, int, str, float, Given) or value is None:
        return value
    if kind is tuple and len(value) <= _LONGEST:
        return tuple([watched(item, numbers, on_read) for item in value])
    if issubclass(kind, Settings):
        attributes = {name: watched(item, numbers, on_read) for name, item in _attributes(value).items()}
        return _made(_reporting(kind), {**attributes, "_on_read": on_read})
    return OPAQUE


@lru_cache(maxsize=256)
def _reporting(kind: Any) -> type:
    def __getattribute__(self: Any, name: str) -> Any:
        value = kind.__getattribute__(self, name)
        object.__getattribute__(self, "__dict__").get("_on_read", id)(value)
        return value

    return type(kind)(kind.__name__, (kind,), {"__getattribute__": __getattribute__})
