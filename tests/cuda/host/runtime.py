"""A CUDA runtime and driver for CuPy 14.2, with two devices, that keeps a log of its calls."""

import ctypes
import hashlib
import os
import re
import subprocess
import sys
import tempfile
import time
import traceback
from collections import deque
from functools import partial
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests.cuda.host import ptx

CACHE = Path(tempfile.gettempdir()) / "trackopt-cuda-on-host"
MACHINE = (Path(__file__).parent / "machine.hpp").read_text()


class Call(NamedTuple):
    kind: str  # "compile", "allocate", "upload", "download", "copy", "launch", "replay" or "wait"
    device: int
    stream: int
    detail: object = None


log: deque[Call] = deque(maxlen=10_000)
faults: list[str] = []  # what a GPU would have refused. A callback from CuPy cannot raise.

_libc = ctypes.CDLL(None)
_libc.aligned_alloc.restype = ctypes.c_void_p
_handles = count(4096, 16)
_objects = {}  # modules, functions and events, by handle
_capturing = {}  # for each stream that is being captured, the work that it has been given
_device = 0


def _note(kind, stream=0, detail=None):
    log.append(Call(kind, _device, stream, detail))
    if _capturing and (kind in ("upload", "download", "wait") or (kind == "launch" and stream not in _capturing)):
        faults.append(f"a capture met a {kind} on stream {stream}")


def _queue(stream, work):
    """Work runs at once, unless its stream is being captured."""
    if stream in _capturing:
        _capturing[stream].append(work)
    else:
        work()


def _replay(graph, stream):
    _note("replay", stream)
    for work in _objects[graph]:
        work()


def _handle(thing=None):
    _objects[handle := next(_handles)] = thing
    return handle


def _set_device(device):
    global _device
    _device = device


def _allocate(size, *flags):
    address = _libc.aligned_alloc(ctypes.c_size_t(512), ctypes.c_size_t(-(-size // 512) * 512))
    return ctypes.memset(address, 255, size)  # NaN, for whoever reads it too early


def _free(address):
    _libc.free(ctypes.c_void_p(address))


def _copy(target, source, size, direction, stream=None):
    _note({1: "upload", 2: "download"}.get(direction, "copy"), stream or 0, size)
    if stream is None:
        _note("wait")
    _queue(stream, partial(ctypes.memmove, target, source, size))


def _fill(address, value, size, stream=0):
    _queue(stream, partial(ctypes.memset, address, value, size))


def _load_module(code):
    _note("compile")
    source = MACHINE + ptx.translate(code.decode().rstrip("\0"))
    library = CACHE / f"{hashlib.sha256(source.encode()).hexdigest()}.so"
    if not library.exists():
        flags = ["-O1", "-w", "-fwrapv", "-ffp-contract=off", "-Wno-narrowing", "-fpermissive", "-shared", "-fPIC"]
        subprocess.run(
            ["g++", *flags, "-xc++", "-", "-o", f"{library}.{os.getpid()}"], input=source, text=True, check=True
        )
        os.replace(f"{library}.{os.getpid()}", library)
    return _handle((ctypes.PyDLL(library), bool(re.search(rb"(bar|barrier|shfl)\.sync", code)), _device, code))


def _launch(function, blocks, _y, _z, width, _height, _depth, _shared, stream, arguments, _extra):
    library, has_barriers, device, code, name = _objects[function]
    _note("launch", stream, name)
    if device != _device or blocks < 1:
        faults.append(f"{name}, loaded on device {device}, was launched on device {_device} with {blocks} blocks")
    # The arguments are copied now, as the driver does.
    sizes = ptx.parameter_sizes(code, name)
    given = (ctypes.c_void_p * len(sizes)).from_address(arguments)
    copies = [ctypes.create_string_buffer(ctypes.string_at(*own)) for own in zip(given, sizes, strict=True)]

    def run():
        pointers = (ctypes.c_void_p * len(copies))(*map(ctypes.addressof, copies))
        if library.launch(library[name], blocks, width, pointers, has_barriers):
            faults.append(f"{name} made a misaligned access")

    _queue(stream, run)


def _nothing(*arguments):
    return None


_ATTRIBUTES = {1: 1024, 10: 32, 16: 132, 75: 9}  # threads in a block and a warp, processors, and sm_90
_RUNTIME = {
    "getDevice": lambda: _device,
    "setDevice": _set_device,
    "getDeviceCount": lambda: 2,
    "getDeviceProperties": lambda device: {"name": b"the host", "warpSize": 32, "major": 9, "minor": 0},
    "deviceGetAttribute": lambda attribute, device: _ATTRIBUTES.get(attribute, 0),
    "deviceCanAccessPeer": lambda device, peer: 0,
    "driverGetVersion": lambda: 13000,
    "runtimeGetVersion": lambda: 13000,
    "malloc": lambda size: _note("allocate", detail=size) or _allocate(size),
    "hostAlloc": _allocate,
    "free": _free,
    "freeHost": _free,
    "memGetInfo": lambda: (2**33, 2**33),
    "pointerGetMemoryType": lambda address: 0,
    "memcpy": _copy,
    "memcpyAsync": _copy,
    "memcpyPeer": lambda target, _, source, device, size: _copy(target, source, size, 3),
    "memcpyPeerAsync": lambda target, _, source, device, size, stream: _copy(target, source, size, 3, stream),
    "memset": _fill,
    "memsetAsync": _fill,
    "deviceSynchronize": lambda: _note("wait"),
    "streamSynchronize": lambda stream: _note("wait", stream),
    "eventSynchronize": lambda event: _note("wait"),
    "streamCreateWithPriority": lambda flags, priority: _handle(),
    "streamBeginCapture": lambda stream, *mode: _capturing.update({stream: []}),
    "streamEndCapture": lambda stream: _handle(_capturing.pop(stream)),
    "streamIsCapturing": lambda stream: int(stream in _capturing),
    "graphInstantiate": lambda graph: _handle(_objects[graph]),
    "graphLaunch": _replay,
    "launchHostFunc": lambda *arguments: None,
    "eventCreateWithFlags": lambda flags: _handle(),
    "eventRecord": lambda event, stream: _objects.update({event: time.perf_counter()}),
    "eventElapsedTime": lambda start, end: 1e3 * (_objects[end] - _objects[start]),
    "eventQuery": lambda event: 0,
    "eventDestroy": lambda event: _objects.__delitem__(event),
    **dict.fromkeys(
        ("streamDestroy", "streamWaitEvent", "graphDestroy", "graphExecDestroy", "_ensure_context"), _nothing
    ),
}
_DRIVER = {
    "moduleLoadData": _load_module,
    "moduleGetFunction": lambda module, name: _handle((*_objects[module], name)),
    "moduleUnload": _nothing,
    "launchKernel": _launch,
    "ctxGetCurrent": lambda: 1,
    "ctxGetDevice": lambda: _device,
    "funcGetAttribute": lambda attribute, function: 1024,
}


def _c_type(declaration):
    if "*" in declaration:
        return ctypes.py_object if "PyObject" in declaration else ctypes.c_void_p
    return {"int": ctypes.c_int, "unsigned": ctypes.c_int, "float": ctypes.c_float}.get(
        declaration.split()[0], ctypes.c_ssize_t
    )


def _replace(module, name, function):
    """CuPy's Cython modules find each other's functions in capsules, whose names are their C signatures."""
    capsule = ctypes.py_object(module.__pyx_capi__[name])
    signature = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    result, _, parameters = signature.decode().removesuffix(")").partition("(")
    parameters = parameters.split(",")
    n_own = next(
        place for place, text in enumerate([*parameters, "skip_dispatch"]) if "skip_dispatch" in text or text == "void"
    )

    def callback(*arguments, is_finalizing=sys.is_finalizing):
        if is_finalizing():  # CuPy frees its memory after this module has gone
            return 0
        try:
            return function(*arguments[:n_own])
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    native = ctypes.PYFUNCTYPE(_c_type(result), *[_c_type(text) for text in parameters if text != "void"])(callback)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(native))  # it must outlive CuPy
    ctypes.pythonapi.PyCapsule_SetPointer(capsule, ctypes.cast(native, ctypes.c_void_p))
    setattr(module, name, function)


def install():
    """Call it before CuPy is imported."""
    CACHE.mkdir(exist_ok=True)
    os.environ.update(CUPY_COMPILE_WITH_PTX="1", CUPY_ACCELERATORS="", CUPY_CACHE_DIR=str(CACHE))
    from cupy_backends.cuda.api import driver, runtime

    for module, functions in ((runtime, _RUNTIME), (driver, _DRIVER)):
        for name, function in functions.items():
            _replace(module, name, function)
    import cupy

    # These would need cuBLAS, cuSOLVER and Thrust.
    for name in ("eigh", "qr"):
        on_host = getattr(np.linalg, name)
        setattr(cupy.linalg, name, lambda a, *_, own=on_host, **options: tuple(map(cupy.asarray, own(a.get()))))
    cupy.matmul = cupy.ndarray.__matmul__ = lambda a, b: cupy.asarray(a.get() @ b.get())
    cupy.ndarray.argsort = lambda a, *args, **kwargs: cupy.asarray(a.get().argsort(kind="stable"))
