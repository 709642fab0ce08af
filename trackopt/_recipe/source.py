"""Takes a rule's hyperparameters apart into a form and numbers, and puts them together with other numbers."""

from collections.abc import Iterator
from dataclasses import Field, fields
from functools import lru_cache
from typing import Any, NoReturn

CACHED = "_routes"  # the attribute in which a rule keeps its recipes
_LONGEST = 32  # a longer tuple is data, such as a covariance


class Settings:
    """A frozen dataclass of hyperparameters, which may hold others."""


class Opaque:
    """Stands in for a field that may change while its rule lives, such as a dict. Any use of it fails."""

    def __init__(self, kind: type) -> None:
        self._kind = kind

    def _refuse(self, *arguments: Any) -> NoReturn:
        raise TypeError(f"this {self._kind.__name__} cannot be read here; take the learning rate from k.lr")

    __bool__ = __eq__ = __hash__ = __repr__ = __getattr__ = _refuse

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for isinstance
        return self._kind


@lru_cache(maxsize=256)
def fields_of(kind: Any) -> tuple[Field[Any], ...]:
    return fields(kind)


def _attributes(settings: Settings) -> dict[str, Any]:
    found = vars(settings).copy()
    found.pop(CACHED, None)
    if hasattr(settings, "__slots__"):
        found |= {field.name: getattr(settings, field.name) for field in fields_of(type(settings))}  # type: ignore[arg-type]
    return found


def _made(kind: type, attributes: dict[str, Any]) -> Any:
    made: Any = object.__new__(kind)
    for name, value in attributes.items():
        object.__setattr__(made, name, value)
    return made


def copy_of(settings: Any) -> Any:
    return _made(type(settings), _attributes(settings))


def form_of(value: Any, numbers: list[float]) -> Any:
    """All of `value` but its floats, which are appended to `numbers`, and its opaque parts."""
    kind = type(value)
    if kind is float:
        numbers.append(value)
        return kind
    if kind is bool or kind is int or kind is str or value is None:
        return kind, value
    if kind is tuple and len(value) <= _LONGEST:
        return tuple([form_of(item, numbers) for item in value])
    if issubclass(kind, Settings):
        attributes = _attributes(value)
        return kind, *attributes, *[form_of(item, numbers) for item in attributes.values()]
    return Opaque, kind


def with_numbers(value: Any, numbers: Iterator[Any]) -> Any:
    """A copy of `value` with these numbers, in the order of `form_of`, and with stand-ins for its opaque parts."""
    kind = type(value)
    if kind is float:
        return next(numbers)
    if kind in (bool, int, str, Opaque) or value is None:
        return value
    if kind is tuple and len(value) <= _LONGEST:
        return tuple([with_numbers(item, numbers) for item in value])
    if issubclass(kind, Settings):
        return _made(kind, {name: with_numbers(item, numbers) for name, item in _attributes(value).items()})
    return Opaque(kind)
