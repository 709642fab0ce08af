"""Lets compiled code call Python's stable C API, and lets Python call compiled code as a builtin.

A call through ctypes converts each argument, and takes many times as long as the call of a builtin.
"""

import ctypes
from collections.abc import Callable
from functools import cache

from trackopt.backends.cpu.builder import I8, POINTER, VOID, Builder, Memory, Type, Value

_HEADER_BYTES = object.__basicsize__  # an object's header ends with its type
_METH_O = 8  # the function takes `self` and one argument

# The prototypes are our own, since any library may change those of the attributes of `ctypes.pythonapi`.
_ADD_REFERENCE = ctypes.PYFUNCTYPE(None, ctypes.py_object)
_NEW_BUILTIN = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
_add_reference = _ADD_REFERENCE(("Py_IncRef", ctypes.pythonapi))
_new_builtin = _NEW_BUILTIN(("PyCFunction_NewEx", ctypes.pythonapi))


def call_api(b: Builder, name: str, result: Type, *arguments: Value) -> Value:
    """Call it by address, since LLVM cannot look up the symbols of an interpreter that was loaded privately."""
    address = ctypes.c_void_p.from_buffer(ctypes.pythonapi[name]).value
    assert address is not None
    return b.call(b.constant(address, POINTER), result, arguments)


def return_none(b: Builder) -> None:
    none = b.constant(id(None), POINTER)
    call_api(b, "Py_IncRef", VOID, none)
    b.return_(none)


def fields_of(instance: Value) -> Value:
    """The address of what follows an object's header."""
    return Memory(instance, I8).address(_HEADER_BYTES)


def type_of(instance: Value) -> Value:
    return Memory(fields_of(instance), POINTER).load(-1)


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


class _Record(bytes):
    keep_alive: object


@cache
def _method_definition(name: str, function: int) -> int:
    definition = _MethodDefinition(name.encode(), function, _METH_O, None)
    _add_reference(definition)  # it is never freed: a builtin reads it to the last, even while Python shuts down
    return ctypes.addressof(definition)


def builtin(name: str, function: int, record: bytes, keep_alive: object) -> Callable[[object], bytes | None]:
    """The compiled `PyObject* function(PyObject* record, PyObject* argument)`, bound to this record.

    It runs with the GIL. `keep_alive` lives as long as the builtin, so the record may hold its address.
    """
    owner = _Record(record)
    owner.keep_alive = keep_alive
    return _new_builtin(_method_definition(name, function), owner, None)
