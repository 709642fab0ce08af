"""The native reader as a builtin: its arguments, its references and its memory."""

import gc
import sys
import tracemalloc
import weakref
from types import BuiltinFunctionType

import numpy as np
import pytest
import torch

from trackopt.backends.arrays import NUMPY
from trackopt.backends.arrays.torch import TORCH
from trackopt.backends.cpu.dlpack import describer
from trackopt.backends.cpu.reader import reader_of

needs_exchange_api = pytest.mark.skipif(not describer(torch.Tensor), reason="this torch lacks DLPack's C exchange API")
LIBRARIES = [
    pytest.param(NUMPY, np.ones, id="numpy"),
    pytest.param(TORCH, torch.ones, id="torch", marks=needs_exchange_api),
]
CALLS = 1000


def misfits(arrays, ones):
    """Lists that are refused at each point: by their length, a type, a shape, and a failed description."""
    others = [None, ones(4), torch.ones(3).to_sparse()]
    return [arrays[1:], [*arrays, arrays[0]], *[[*arrays[:-1], other] for other in others]]


@pytest.mark.parametrize(("adapter", "ones"), LIBRARIES)
def test_it_is_a_builtin_that_takes_only_a_list(adapter, ones):
    arrays = [ones(3), ones((2, 2))]
    read = reader_of(adapter, arrays)
    assert type(read) is BuiltinFunctionType
    assert np.frombuffer(read(arrays), np.uint64).tolist() == adapter.addresses(arrays)
    with pytest.raises(SystemError):
        read(tuple(arrays))


def test_no_arrays_have_no_addresses():
    read = reader_of(NUMPY, [])
    assert read([]) == b"" and read([np.ones(1)]) is None


@pytest.mark.parametrize(("adapter", "ones"), LIBRARIES)
def test_calls_leave_every_reference_count_as_it_was(adapter, ones):
    arrays = [ones(3), ones(3)]
    read, refused = reader_of(adapter, arrays), misfits(arrays, ones)
    watched = [read, read.__self__, arrays, *arrays, type(arrays[0]), *refused, *[own[-1] for own in refused[-2:]]]
    gc.collect()
    counts, count_of_none = list(map(sys.getrefcount, watched)), sys.getrefcount(None)
    for _ in range(CALLS):
        assert read(arrays) and list(map(read, refused)) == [None] * len(refused)
    assert list(map(sys.getrefcount, watched)) == counts
    assert abs(sys.getrefcount(None) - count_of_none) < CALLS / 10
    result, ordinary = read(arrays), bytes(16)
    assert sys.getrefcount(result) == sys.getrefcount(ordinary)


@pytest.mark.parametrize(("adapter", "ones"), LIBRARIES)
def test_neither_calls_nor_readers_leak_memory(adapter, ones):
    arrays = [ones(3), ones(3)]
    cases = [arrays, *misfits(arrays, ones)]

    def memory_after(calls):
        for _ in range(calls):
            list(map(reader_of(adapter, arrays), cases))
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before = memory_after(10)
        assert memory_after(CALLS) - before < CALLS  # any object takes many bytes
    finally:
        tracemalloc.stop()


def test_it_keeps_the_types_alive_but_not_the_arrays():
    array = np.ones(3).view(type("Subclass", (np.ndarray,), {}))
    read, array_alive, type_alive = reader_of(NUMPY, [array]), weakref.ref(array), weakref.ref(type(array))
    del array
    gc.collect()
    assert array_alive() is None
    assert read([np.ones(3).view(type_alive())]) and read([np.ones(3)]) is None
    del read
    gc.collect()
    assert type_alive() is None


def test_a_lazily_negated_tensor_is_refused():
    numbers = torch.ones(3, dtype=torch.complex64)
    read = reader_of(TORCH, [numbers.imag])
    assert read([numbers.imag]) and read([numbers.conj().imag]) is None
