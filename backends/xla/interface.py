"""The parts of XLA's C interface for foreign functions that the handler uses. XLA only appends to these structs."""

import ctypes
import re
from functools import cache
from pathlib import Path

import jax

METADATA_EXTENSION = 1
_POINTER, _INT64, _INT = ctypes.c_void_p, ctypes.c_int64, ctypes.c_int32
_HEAD = (("struct_size", ctypes.c_size_t), ("extension", _POINTER))


@cache
def version() -> tuple[int, int]:
    """That of the installed XLA, which a handler must report."""
    header = (Path(jax.ffi.include_dir()) / "xla/ffi/api/c_api.h").read_text()
    found = dict(re.findall(r"#define XLA_FFI_API_(MAJOR|MINOR) (\d+)", header))
    return int(found["MAJOR"]), int(found["MINOR"])


class Version(ctypes.Structure):
    _fields_ = (*_HEAD, ("major", _INT), ("minor", _INT))


class Metadata(ctypes.Structure):
    _fields_ = (("struct_size", ctypes.c_size_t), ("version", Version))


class Extension(ctypes.Structure):
    _fields_ = (("struct_size", ctypes.c_size_t), ("type", _INT), ("next", _POINTER), ("metadata", _POINTER))


class Buffer(ctypes.Structure):
    _fields_ = (*_HEAD, ("dtype", _INT), ("data", _POINTER), ("rank", _INT64), ("dims", _POINTER))


class Buffers(ctypes.Structure):
    _fields_ = (*_HEAD, ("size", _INT64), ("types", _POINTER), ("buffers", _POINTER))


class CallFrame(ctypes.Structure):
    _fields_ = (*_HEAD, ("api", _POINTER), ("context", _POINTER), ("stage", _INT), ("args", Buffers), ("rets", Buffers))


class Api(ctypes.Structure):
    _fields_ = (
        *_HEAD,
        ("version", Version),
        ("internal", _POINTER),
        ("on_errors", _POINTER * 2),
        ("destroy_error", _POINTER),
        ("others", _POINTER * 8),
        ("schedule", _POINTER),
        ("count_threads", _POINTER),
    )
