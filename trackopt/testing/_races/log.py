"""The file that keeps a race's finished runs, and how it knows the `train` that they came from."""

import json
import re
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from dis import get_instructions
from functools import partial
from hashlib import sha256
from inspect import isfunction, ismethod
from math import prod
from pathlib import Path
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

from trackopt.backends.arrays import adapter_for, is_array

Result = tuple[list[float], list[float], float]  # the steps, the losses and the seconds
_MOST_DEPTH, _MOST_ITEMS, _MOST_VALUES = 6, 100, 1000  # how far a description looks into an object


class Log:
    """Finished runs by key. Without a path it keeps them for this race alone.

    Attributes:
        is_of_unknown_train: Whether the file came without a description of its `train`, which so cannot be checked.
    """

    def __init__(self, path: Path | None, train: Callable[..., object]) -> None:
        self.path, self.train, self.is_of_unknown_train = path, train, False
        self.results: dict[str, Result] = {}
        if path is None:
            return
        self.parts = _digests(train)
        if path.exists():
            self.results, parts = _read(path)
            self.is_of_unknown_train = bool(self.results) and parts is None
            changed = [name for name, digest in (parts or {}).items() if self.parts.get(name) != digest]
            if self.results and changed:
                raise ValueError(
                    f"{path} is the log of another train, since {', '.join(changed)} changed; delete it or give another"
                )
            self.parts = parts if self.results and parts else self.parts
        self._save(path)  # now, so that a wrong path costs no run

    def add(self, key: str, result: Result) -> None:
        self.results[key] = result
        if self.path is not None:
            # What a run itself changes, such as a counter or a cache, is no setting of `train`.
            now = _digests(self.train)
            self.parts = {name: digest for name, digest in self.parts.items() if now.get(name) == digest}
            self._save(self.path)

    def _save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_name(path.name + ".partial")
        unfinished.write_text(
            json.dumps({"race": self.results, "train": None if self.is_of_unknown_train else self.parts})
        )
        unfinished.replace(path)


def _read(path: Path) -> tuple[dict[str, Result], dict[str, str] | None]:
    try:
        saved = json.loads(path.read_text(encoding="utf-8-sig"))
        results = {}
        for key, (steps, losses, seconds) in saved["race"].items():
            if len(losses) != max(len(steps), 1):
                raise ValueError(key)
            results[key] = list(map(float, steps)), list(map(float, losses)), float(seconds)
        return results, None if saved.get("train") is None else dict(saved["train"])
    except (AttributeError, KeyError, TypeError, ValueError):
        raise ValueError(f"{path} is not the log of a race, or is damaged; delete it or give another") from None


def key_of(name: str, rule: object, settings: Mapping[str, Any], seed: int) -> str:
    """A run's key. A schedule or a `by` has no text that tells it from another, so it adds a digest."""
    text = f"{name}, seed {seed}, {settings}: {rule}"
    return re.sub(r" at 0x\w+", "", text) + (f" {_digest(rule)}" if " at 0x" in text else "")


def _digests(train: Callable[..., object]) -> dict[str, str]:
    """By name: the code of `train` and of its helpers in the same module, and the variables that they read."""
    parts: dict[str, object] = {}
    waiting, seen = [("train", train)], set()
    for name, value in waiting:
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, partial):
            parts[f"the arguments of {name}"] = value.args, value.keywords
            waiting.append((name, value.func))
        elif isfunction(value):
            parts[f"the code of {name}"] = value.__code__, value.__defaults__, value.__kwdefaults__
            for own, variable in _variables(value).items():
                variable = getattr(variable, "__wrapped__", variable) if callable(variable) else variable
                is_helper = isinstance(variable, FunctionType | type) and variable.__module__ == value.__module__
                if is_helper:
                    waiting.append((own, variable))
                else:
                    parts[f"{own} in {name}"] = variable
        elif isinstance(value, type):  # such as a model's class
            members = {f"{name}.{own}": member for own, member in vars(value).items()}
            waiting += [(own, member) for own, member in members.items() if isfunction(member)]
            parts |= {own: member for own, member in members.items() if type(member) in (int, float, tuple)}
        else:  # a method, or an object that can be called
            owner, function = (value.__self__, value.__func__) if ismethod(value) else (value, type(value).__call__)
            parts |= {f"self.{own} in {name}": field for own, field in getattr(owner, "__dict__", {}).items()}
            waiting += [(name, function)] if isfunction(function) else []
    return {name: _digest(part) for name, part in parts.items()}


def _variables(function: FunctionType) -> dict[str, Any]:
    return _globals(function) | _enclosed(function)


def _globals(function: FunctionType) -> dict[str, Any]:
    """The global variables that it or its inner functions read."""

    def names(code: CodeType) -> Iterator[str]:
        yield from (step.argval for step in get_instructions(code) if step.opname == "LOAD_GLOBAL")
        for constant in code.co_consts:
            yield from names(constant) if isinstance(constant, CodeType) else ()

    return {name: function.__globals__[name] for name in names(function.__code__) if name in function.__globals__}


def _enclosed(function: FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has no value yet
            found[name] = cell.cell_contents
    return found


def _digest(value: object) -> str:
    return sha256(repr(_described(value, _MOST_DEPTH)).encode()).hexdigest()[:16]


def _described(value: Any, depth: int) -> object:
    """Plain data that is the same in every process, and differs for most values that do."""
    if value is None or isinstance(value, str | bytes | int | float | range | Path):
        return value
    if is_array(value):
        return tuple(value.shape), _sample(value)
    if depth == 0:
        return type(value).__name__
    parts: Any
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, [_described(constant, _MOST_DEPTH) for constant in value.co_consts]
    if isfunction(value):
        # It may be a library's, whose other globals are caches that differ from process to process.
        numbers = [own for own in _globals(value).values() if isinstance(own, int | float)]
        parts = [value.__code__, value.__defaults__, *numbers, *_enclosed(value).values()]
    elif isinstance(value, partial):
        parts = [value.func, value.args, value.keywords]
    elif isinstance(value, Mapping):
        parts = list(value.items())
    elif isinstance(value, list | tuple):
        parts = value
    elif isinstance(value, set | frozenset):
        parts = sorted(value, key=repr)
    elif isinstance(value, type):
        return value.__name__
    elif is_dataclass(value):
        parts = [getattr(value, field.name) for field in fields(value)]
    elif isinstance(value, Namespace | SimpleNamespace):
        parts = list(vars(value).items())
    else:
        return type(value).__name__
    return len(parts), [_described(part, depth - 1) for part in parts[:_MOST_ITEMS]]


def _sample(array: Any) -> object:
    """Some of the values, from all over the array."""
    if adapter_for(array).is_sparse(array) or not hasattr(array, "tolist"):
        return None
    sample = array.reshape(-1)[:: max(1, prod(array.shape) // _MOST_VALUES)].tolist()
    return [item for item in sample if isinstance(item, str | int | float | complex)]
