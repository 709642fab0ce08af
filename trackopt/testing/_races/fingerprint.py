"""Digests of code and data that are the same in every process. A log knows its `train` by them."""

from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass
from dis import get_instructions
from functools import partial
from hashlib import sha256
from inspect import isfunction, ismethod
from math import prod
from pathlib import Path
from types import CodeType, FunctionType, SimpleNamespace

from trackopt.backends.arrays import Array, adapter_for, is_array

# How far a description looks into an object.
_MOST_DEPTH = 6
_MOST_ITEMS = 100  # of a container
_MOST_VALUES = 1000  # of an array


def digest(value: object) -> str:
    return sha256(repr(_described(value, _MOST_DEPTH)).encode()).hexdigest()[:16]


def digests_of_function(function: Callable[..., object], function_name: str) -> dict[str, str]:
    """Digests, by name, of a function's code, of its helpers in the same module, and of the variables they read."""
    parts: dict[str, object] = {}
    waiting: list[tuple[str, object]] = [(function_name, function)]  # it grows while it is walked
    seen = set()
    for name, value in waiting:
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, partial):
            parts[f"the arguments of {name}"] = value.args, value.keywords
            waiting.append((name, value.func))
        elif isfunction(value):
            parts[f"the code of {name}"] = value.__code__, value.__defaults__, value.__kwdefaults__
            for variable_name, variable in (_globals(value) | _enclosed(value)).items():
                if callable(variable):
                    variable = getattr(variable, "__wrapped__", variable)
                is_helper = isinstance(variable, FunctionType | type) and variable.__module__ == value.__module__
                if is_helper:
                    waiting.append((variable_name, variable))
                else:
                    parts[f"{variable_name} in {name}"] = variable
        elif isinstance(value, type):  # such as a model's class
            for attribute, member in vars(value).items():
                if isfunction(member):
                    waiting.append((f"{name}.{attribute}", member))
                elif type(member) in (int, float, tuple):
                    parts[f"{name}.{attribute}"] = member
        else:  # a method, or an object that can be called
            owner, method = (value.__self__, value.__func__) if ismethod(value) else (value, type(value).__call__)
            for attribute, member in getattr(owner, "__dict__", {}).items():
                parts[f"self.{attribute} in {name}"] = member
            if isfunction(method):
                waiting.append((name, method))
    return {name: digest(part) for name, part in parts.items()}


def _globals(function: FunctionType) -> dict[str, object]:
    """The global variables that the function or its inner functions read."""
    namespace = function.__globals__
    return {name: namespace[name] for name in _global_names(function.__code__) if name in namespace}


def _global_names(code: CodeType) -> Iterator[str]:
    for instruction in get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)


def _enclosed(function: FunctionType) -> dict[str, object]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has no value yet
            found[name] = cell.cell_contents
    return found


def _described(value: object, depth: int) -> object:
    """Plain data that is the same in every process, and that tells most different values apart."""
    if value is None or isinstance(value, str | bytes | int | float | range | Path):
        return value
    if is_array(value):
        return _shape_and_sample(value)
    if depth == 0:
        return type(value).__name__
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, [_described(constant, _MOST_DEPTH) for constant in value.co_consts]
    if isinstance(value, type):
        return value.__name__
    parts = _parts_of(value)
    if parts is None:
        return type(value).__name__
    return len(parts), [_described(part, depth - 1) for part in parts[:_MOST_ITEMS]]


def _parts_of(value: object) -> Sequence[object] | None:
    """What a function or a container holds. It is None for any other object."""
    if isfunction(value):
        # It may be a library's, whose other globals are caches that differ from process to process.
        numbers = [variable for variable in _globals(value).values() if isinstance(variable, int | float)]
        return [value.__code__, value.__defaults__, *numbers, *_enclosed(value).values()]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if is_dataclass(value):
        return [getattr(value, field.name) for field in fields(value)]
    if isinstance(value, Namespace | SimpleNamespace):
        return list(vars(value).items())
    return None


def _shape_and_sample(array: Array) -> object:
    """The shape, and some values from all over the array."""
    shape = tuple(array.shape)
    if adapter_for(array).is_sparse(array) or not hasattr(array, "tolist"):
        return shape, None
    sample = array.reshape(-1)[:: max(1, prod(shape) // _MOST_VALUES)].tolist()
    return shape, [item for item in sample if isinstance(item, str | int | float | complex)]
