"""A small array API library on NumPy, in which a test can plant a fault or leave a function out."""

import operator
from types import ModuleType

import array_api_compat.numpy as base
import numpy as np

_ARITHMETIC = ("add", "sub", "mul", "truediv", "pow", "mod", "matmul", "and", "or", "xor", "lshift", "rshift")
_OTHERS = ("lt", "le", "gt", "ge", "eq", "ne", "neg", "invert", "abs", "getitem", "setitem")


def namespace(name, **changes):
    """Each change is a function of NumPy's arrays, or None to leave one out. An operator's is such as `__mul__`."""
    module = ModuleType(name)

    def unwrapped(value):
        if isinstance(value, list | tuple):
            return type(value)(map(unwrapped, value))
        return value.values if isinstance(value, Array) else value

    def wrapped(value):
        if isinstance(value, tuple):
            return tuple(map(wrapped, value))
        return Array(np.asarray(value)) if isinstance(value, np.ndarray | np.generic) else value

    def lifted(function):
        return lambda *arguments, **options: wrapped(function(*unwrapped(arguments), **options))

    class Array:
        __array_ufunc__ = None

        def __init__(self, values):
            self.values = values

        def __array_namespace__(self, api_version=None):
            return module

        def to_device(self, device, stream=None):
            return self

    for own in ("shape", "ndim", "size", "dtype", "device"):
        setattr(Array, own, property(lambda self, own=own: getattr(self.values, own)))
    for own in ("bool", "int", "float", "index", "dlpack", "dlpack_device"):
        setattr(Array, f"__{own}__", lambda self, own=own, **options: getattr(self.values, f"__{own}__")(**options))
    if changes.get("__dlpack__", True) is None:
        del Array.__dlpack__
    if "__array__" in changes:
        Array.__array__ = lambda self, **options: changes["__array__"](self.values)
    Array.mT = property(lifted(changes.get("mT", lambda a: a.mT)))
    for own in (*_ARITHMETIC, *_OTHERS):
        function = changes.get(f"__{own}__", getattr(operator, f"__{own}__"))
        if function is None:
            continue
        setattr(Array, f"__{own}__", lifted(function))
        if own in _ARITHMETIC:
            reflected = changes.get(f"__r{own}__", lambda a, b, function=function: function(b, a))
            setattr(Array, f"__r{own}__", lifted(reflected))

    def member(own):
        found = changes.get(own, None if own.startswith("_") or own == "linalg" else getattr(base, own, None))
        if found is None:
            raise AttributeError(f"module {name!r} has no attribute {own!r}")
        return found if isinstance(found, type) or not callable(found) else lifted(found)

    module.__getattr__ = member
    return module
