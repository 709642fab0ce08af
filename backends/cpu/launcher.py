"""Calls a dense kernel from Python as a builtin, without the GIL. Through ctypes a small step would take longer."""

from array import array
from collections.abc import Callable
from functools import cache

from trackopt.backends.cpu import cpython, jit
from trackopt.backends.cpu.builder import I8, I64, POINTER, VOID, Memory, Module
from trackopt.backends.cpu.cpython import call_api, return_none

COUNTER_BYTES = 16
# The kernel's `chunks`, `places`, `addresses`, `scalars` and `scalar_stride`; and its `counters`, which start at 0,
# followed by room for its `partials`. Nothing checks these.
Arguments = tuple[bytes, bytes, bytes, bytes, int, bytearray]
Launcher = Callable[[Arguments], object]


def launcher_of(kernel: int) -> Launcher:
    """For the kernel at this address."""
    launch = jit.function_address(_source(), "launch", optimise=False)
    return cpython.builtin("launch", launch, array("Q", [kernel]).tobytes(), None)


@cache
def _source() -> str:
    module = Module()
    b = module.function("launch", POINTER, {"record": POINTER, "arguments": POINTER})
    kernel = Memory(call_api(b, "PyBytes_AsString", POINTER, b.arguments["record"]), POINTER).load()
    items = [call_api(b, "PyTuple_GetItem", POINTER, b.arguments["arguments"], b.constant(i, I64)) for i in range(6)]
    tables = [call_api(b, "PyBytes_AsString", POINTER, item) for item in items[:4]]
    stride = call_api(b, "PyLong_AsLongLong", I64, items[4])
    counters = call_api(b, "PyByteArray_AsString", POINTER, items[5])
    thread = call_api(b, "PyEval_SaveThread", POINTER)
    b.call(kernel, VOID, [*tables, stride, counters, Memory(counters, I8).address(COUNTER_BYTES)])
    call_api(b, "PyEval_RestoreThread", VOID, thread)
    return_none(b)
    return module.source()
