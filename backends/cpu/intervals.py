"""Tests natively whether any of a step's arrays reaches into some intervals of memory.

In Python that takes about as long for each array as stepping a thousand values.
"""

from array import array
from collections.abc import Callable
from functools import cache

from trackopt.backends.cpu import cpython, jit
from trackopt.backends.cpu.builder import I64, POINTER, Builder, Memory, Module, Value
from trackopt.backends.cpu.cpython import call_api, return_none

# The 64-bit words of a finder's record, and those of each array's entry in it
_N_EDGES, _EDGES, _N_ARRAYS, _ARRAYS = range(4)
_PLACE, _FIRST, _END, _ARRAY_SIZE = range(4)


def extent(place: int, first: int, end: int) -> bytes:
    """An array's place among the addresses, and its first byte and its end relative to its address."""
    return array("q", (place, first, end)).tobytes()


def finder(edges: "array[int]", arrays: bytes) -> Callable[[bytes], object]:
    """A function of a step's addresses, which gives None unless one of the arrays reaches into an interval.

    Args:
        edges: Where the intervals start and end, in turn and in rising order, and a last start beyond every address.
            They must not change afterwards.
        arrays: The `extent` of each, joined.
    """
    record = array("q", [len(edges), edges.buffer_info()[0], len(arrays) // (8 * _ARRAY_SIZE)]).tobytes() + arrays
    return cpython.builtin(
        "find_overlap", jit.function_address(_source(), "find", optimise=False), record, keep_alive=edges
    )


@cache
def _source() -> str:
    module = Module()
    b = module.function("find", POINTER, {"record": POINTER, "addresses": POINTER})
    record = Memory(call_api(b, "PyBytes_AsString", POINTER, b.arguments["record"]), I64)
    addresses = Memory(call_api(b, "PyBytes_AsString", POINTER, b.arguments["addresses"]), I64)
    edges, n_edges = Memory(record.viewed_as(POINTER).load(_EDGES), I64), record.load(_N_EDGES)
    with b.for_range(0, record.load(_N_ARRAYS), name="array") as position:
        entry = record.starting_at(position * _ARRAY_SIZE + _ARRAYS)
        address = addresses.load(entry.load(_PLACE))
        next_edge = _first_edge_beyond(b, edges, n_edges, address + entry.load(_FIRST))
        starts_inside = (next_edge & 1).equals(1)  # the edges at odd positions are ends
        reaches_next_edge = edges.load(next_edge) < address + entry.load(_END)
        with b.only_if(starts_inside | reaches_next_edge):
            b.return_(call_api(b, "PyLong_FromLongLong", POINTER, position))
    return_none(b)
    return module.source()


def _first_edge_beyond(b: Builder, edges: Memory, n_edges: Value, address: Value) -> Value:
    """As `bisect_right`."""
    with b.loop("bisect"):
        low, high = b.carry(b.constant(0, I64)), b.carry(n_edges)
        b.leave_unless(low.value < high.value)
        middle = (low.value + high.value) >> 1
        is_beyond = edges.load(middle) > address
        low.next = b.select(is_beyond, low.value, middle + 1)
        high.next = b.select(is_beyond, middle, high.value)
    return low.value
