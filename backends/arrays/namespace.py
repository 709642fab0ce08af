"""The `xp` that a rule gets on the reference path."""

from collections.abc import Callable
from functools import partial
from typing import Any

from trackopt.backends.arrays.adapter import Adapter, Array


class _Members:
    """Gives what `find` finds, and says plainly what the library lacks."""

    def __init__(self, find: Callable[[str], Any], library: str, prefix: str = "") -> None:
        self._find, self._library, self._prefix = find, library, prefix

    def __getattr__(self, name: str) -> Any:
        try:
            member = self._find(name)
        except AttributeError:
            raise AttributeError(f"{self._library} lacks the function {self._prefix}{name}") from None
        return _Members(partial(getattr, member), self._library, "linalg.") if name == "linalg" else member


class Differentiable(_Members):
    """A library's namespace, with the adapter's square root."""

    def __init__(self, adapter: Adapter) -> None:
        super().__init__(adapter.function, adapter.name)
        self._adapter = adapter

    def sqrt(self, a: Array) -> Array:
        return self._adapter.sqrt(a)
