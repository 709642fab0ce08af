"""Calls a dense kernel from Python as a builtin, without the GIL. Through ctypes a small step would take longer."""

from array import array
from collections.abc import Callable
from functools import cache

from trackopt.backends.cpu import cpython, jit
from trackopt.backends.cpu.builder import I8, I32, I64, POINTER, VOID, Memory, Module
from trackopt.backends.cpu.cpython import call_api, return_none
from trackopt.backends.cpu.source import PARAMETERS

COUNTER_BYTES = 16
# The kernel's `chunks`, `places`, `addresses`, `scalars` and `scalar_stride`; and its `counters`, which start at 0,
# followed by room for its `partials`. Nothing checks these.
Arguments = tuple[bytes, bytes, bytes, bytes, int, bytearray]
Launcher = Callable[[Arguments], object]


def launcher_of(kernel: int, pool: int = 0) -> Launcher:
    """A builtin that calls the kernel at this address.

    Args:
        pool: The address of OpenMP's `GOMP_parallel`, to run the kernel on every thread of that pool.
    """
    launch, enter = (jit.function_address(_source(), name, optimise=False) for name in ("launch", "enter"))
    return cpython.builtin("launch", launch, array("Q", [kernel, pool, enter]).tobytes(), keep_alive=None)


@cache
def _source() -> str:
    module = Module()
    _write_enter(module)
    b = module.function("launch", POINTER, {"record": POINTER, "arguments": POINTER})
    record = Memory(call_api(b, "PyBytes_AsString", POINTER, b.arguments["record"]), POINTER)
    kernel, pool, enter = map(record.load, range(3))
    items = [call_api(b, "PyTuple_GetItem", POINTER, b.arguments["arguments"], b.constant(i, I64)) for i in range(6)]
    tables = [call_api(b, "PyBytes_AsString", POINTER, item) for item in items[:4]]
    stride = call_api(b, "PyLong_AsLongLong", I64, items[4])
    counters = call_api(b, "PyByteArray_AsString", POINTER, items[5])
    call = b.allocate(POINTER, 1 + len(PARAMETERS))
    partials = Memory(counters, I8).address(COUNTER_BYTES)
    for position, value in enumerate([kernel, *tables, stride, counters, partials]):
        call.viewed_as(value.type).store(position, value)

    thread = call_api(b, "PyEval_SaveThread", POINTER)
    with b.only_if(pool.equals(0)):
        b.call(enter, VOID, [call.start])
    with b.only_if(pool.differs_from(0)):  # on all its threads, since OpenMP would end those that a team leaves out
        b.call(pool, VOID, [enter, call.start, b.constant(0, I32), b.constant(0, I32)])
    call_api(b, "PyEval_RestoreThread", VOID, thread)
    return_none(b)
    return module.source()


def _write_enter(module: Module) -> None:
    """Its argument holds a kernel's address, and then that kernel's arguments."""
    b = module.function("enter", VOID, {"call": POINTER})
    call = Memory(b.arguments["call"], POINTER)
    kernel = call.load(0)
    arguments = [call.viewed_as(type).load(1 + position) for position, type in enumerate(PARAMETERS.values())]
    b.call(kernel, VOID, arguments)
    b.return_()
