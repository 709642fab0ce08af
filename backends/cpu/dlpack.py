"""DLPack's C exchange API, through which a library describes an array with no copy, synchronisation or new object."""

import ctypes
from functools import cache

_ATTRIBUTE = "__dlpack_c_exchange_api__"
_CAPSULE_POINTER = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
_capsule_pointer = _CAPSULE_POINTER(("PyCapsule_GetPointer", ctypes.pythonapi))


class Description(ctypes.Structure):
    """A `DLTensor`. Its device and its dtype are structs, which are read here as one integer each."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int64),
        ("rank", ctypes.c_int32),
        ("dtype", ctypes.c_int32),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Api(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("others", ctypes.c_void_p * 4),
        ("describe", ctypes.c_void_p),
    )


# It returns 0, or sets a Python error. This prototype keeps the GIL, and raises that error.
DESCRIBE = ctypes.PYFUNCTYPE(ctypes.c_int32, ctypes.py_object, ctypes.POINTER(Description))


@cache
def describer(kind: type) -> int | None:
    """The address of the library's function that describes an array, if it has version 1 of the API."""
    if not hasattr(kind, _ATTRIBUTE):
        return None
    api = _Api.from_address(_capsule_pointer(getattr(kind, _ATTRIBUTE), b"dlpack_exchange_api"))
    return api.describe if api.major == 1 else None
