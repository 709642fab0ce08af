"""Takes a rule's hyperparameters apart into a form and floats, and puts them together as a trace's inputs."""

from collections import UserDict
from collections.abc import Callable, Iterator
from dataclasses import Field, fields
from enum import Enum
from functools import cached_property, lru_cache
from itertools import repeat
from math import isfinite
from operator import attrgetter
from types import NoneType
from typing import Any, NamedTuple, TypeVar

CACHED = "_routes"  # the attribute in which a rule keeps its recipes
MUTABLE = object()  # in a form, stands for a value that may change or be anything, such as a dict or a function
_LONGEST = 32  # a longer tuple is data, such as a covariance
_IMMUTABLE = {bool, int, str, float, NoneType}
_FIELDS = "_traced_fields"
GIVEN = "_given_arrays"  # the attribute in which a rule keeps its `Given`


class Settings:
    """A frozen dataclass of hyperparameters, which may hold others."""


class Given(dict[str, object]):
    """Some fields as the user gave them. A trace may depend on their names alone."""


S = TypeVar("S", bound=Settings)


fields_of: Callable[[type], tuple[Field[object], ...]] = lru_cache(maxsize=256)(fields)


def _cached_names(kind: type) -> list[str]:
    members = [member for base in kind.__mro__ for member in vars(base).items()]
    return [CACHED, *[name for name, member in members if isinstance(member, cached_property)]]


_derived_names: Callable[[type], list[str]] = lru_cache(maxsize=256)(_cached_names)


def _attributes(settings: Settings) -> dict[str, object]:
    found = vars(settings).copy()
    for name in _derived_names(type(settings)):
        found.pop(name, None)
    if hasattr(settings, "__slots__"):
        found |= {field.name: getattr(settings, field.name) for field in fields_of(settings.__class__)}
    return found


def _instance(kind: type[S], attributes: dict[str, object]) -> S:
    made = object.__new__(kind)
    for name, value in attributes.items():
        object.__setattr__(made, name, value)
    return made


def copy_of(settings: S, **changes: object) -> S:
    """A copy that is not checked again."""
    return _instance(type(settings), _attributes(settings) | changes)


def form_of(value: Any, floats: list[float]) -> object:
    """All of `value` that cannot change, but for its finite floats, which are appended to `floats`."""
    kind = type(value)
    if kind is float and isfinite(value):
        floats.append(value)
        return kind
    if kind in _IMMUTABLE:
        return kind, value
    if kind is tuple and len(value) <= _LONGEST:
        return tuple(map(form_of, value, repeat(floats)))
    if issubclass(kind, Settings):
        attributes = _attributes(value)
        return kind, *attributes, *map(form_of, attributes.values(), repeat(floats))
    if kind is Given:
        return kind, *value
    return (kind, value) if issubclass(kind, Enum) else MUTABLE


class GivenArray(NamedTuple):
    """A hyperparameter that was given as an array.

    Attributes:
        position: Where its value is among the floats of `form_of`. None if the value is not a finite float.
    """

    name: str
    array: object
    position: int | None


def given_in(settings: Settings, floats: list[float]) -> Iterator[GivenArray]:
    """The hyperparameters that were given as arrays. It appends to `floats` as `form_of` does, in the same order."""
    attributes = _attributes(settings)
    given: Any = attributes.get(GIVEN, {})
    for name, value in attributes.items():
        if isinstance(value, Settings):
            yield from given_in(value, floats)
        elif name in given:
            yield from _arrays_in(name, value, given[name], floats)
        else:
            form_of(value, floats)


def _arrays_in(name: str, value: object, given: Any, floats: list[float]) -> Iterator[GivenArray]:
    if type(value) is tuple:
        for pair in zip(value, given, strict=True):
            yield from _arrays_in(name, *pair, floats)
    else:
        position = len(floats)
        yield GivenArray(name, given, position if form_of(value, floats) is float else None)


def can_change(form: object) -> bool:
    return form is MUTABLE or (type(form) is tuple and any(map(can_change, form)))


class _Field(NamedTuple):
    value: object
    positions: range  # of its floats
    is_mutable: bool


class TracedFields:
    """Makes the copy of a rule that a trace runs on. Its fields are inputs, which a pass declares by reading them.

    Attributes:
        floats_read: The positions, in the order of `form_of`, of the floats in the fields that have been read.
        has_read_mutable: Whether one of those fields can change.
    """

    def __init__(self, float_at: Callable[[int], object]) -> None:
        self._float_at, self.n_floats = float_at, 0
        self.floats_read: set[int] = set()
        self.has_read_mutable = False

    def copy_of(self, settings: S) -> S:
        static: dict[str, object] = {}
        inputs: dict[str, _Field] = {}
        for name, value in _attributes(settings).items():
            first, parts = self.n_floats, list(_parts(value))
            is_mutable = any(form_of(part, []) is MUTABLE for part in parts)
            value = self._replaced(value)
            if is_mutable or any(type(part) is float for part in parts):
                inputs[name] = _Field(value, range(first, self.n_floats), is_mutable)
            else:
                static[name] = value
        kind = _subclass_with_inputs(type(settings), tuple(inputs))
        return _instance(kind, {**static, _FIELDS: _Fields(self, static, inputs)})

    def _replaced(self, value: Any) -> object:
        if type(value) is float and isfinite(value):
            self.n_floats += 1
            return self._float_at(self.n_floats - 1)
        if type(value) is tuple and len(value) <= _LONGEST:
            return tuple([self._replaced(item) for item in value])
        return self.copy_of(value) if isinstance(value, Settings) else value


def _parts(value: object) -> Iterator[object]:
    if type(value) is tuple and len(value) <= _LONGEST:
        for item in value:
            yield from _parts(item)
    else:
        yield value


class _Fields(UserDict[str, object]):
    """The attributes of a traced rule, which is what `vars` gives for it."""

    def __init__(self, traced: TracedFields, static: dict[str, object], inputs: dict[str, _Field]) -> None:
        super().__init__(static | {name: field.value for name, field in inputs.items()})
        self.traced, self.inputs = traced, inputs

    def __getitem__(self, name: str) -> object:
        if name in self.inputs:
            self.traced.floats_read.update(self.inputs[name].positions)
            self.traced.has_read_mutable |= self.inputs[name].is_mutable
        return self.data[name]


def _with_inputs(kind: type, names: tuple[str, ...]) -> Any:
    members = {name: property(lambda self, name=name: vars(self)[name]) for name in names}  # type: ignore[misc]
    members["__dict__"] = property(attrgetter(_FIELDS))
    return type(kind)(kind.__name__, (kind,), members)


_subclass_with_inputs: Callable[[type, tuple[str, ...]], Any] = lru_cache(maxsize=256)(_with_inputs)
