"""The dense kernel's calling convention."""

import ctypes

import numpy as np

from trackopt.backends.cpu import jit
from trackopt.backends.cpu.source import CHUNK, llvm_source
from trackopt.backends.ir.signature import Signature, cut
from trackopt.backends.ir.trace import Tracer


def test_arrays_are_found_through_their_places():
    xp = Tracer()
    x, g = xp.load("x"), xp.load("g")
    program, *_ = xp.finish({"x": x - xp.scalar(("lr",)) * g}, {"gg": (g, g)})
    source = llvm_source(Signature(program, "float64", ("float64", "float64"), ("float64",)))
    pointer = ctypes.c_void_p
    prototype = ctypes.CFUNCTYPE(None, pointer, pointer, pointer, pointer, ctypes.c_int64, pointer, pointer)
    kernel = jit.compile_function(source, "kernel", prototype)

    sizes = [CHUNK + 19, 0, 5]
    params = [np.ones(size) for size in sizes]
    shared_grads, last_result = np.full(max(sizes), 2.0), np.zeros(5)
    addresses = np.uint64([array.ctypes.data for array in (last_result, shared_grads, *params)])
    places = np.int64([[2, 1, 2], [3, 1, 3], [4, 1, 0]])
    rates, counters, partials = np.float64([1, 2, 3]), np.int64([0, 0]), np.zeros(3)
    tables = [table.ctypes.data for table in (places, addresses, rates)]
    kernel(cut(sizes, CHUNK).table, *tables, 1, counters.ctypes.data, partials.ctypes.data)

    assert set(params[0]) == {-1} and set(params[2]) == {1} and set(last_result) == {-5}
    assert partials.tolist() == [4 * CHUNK, 4 * 19, 4 * 5]
