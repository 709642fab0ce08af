"""Compiles and launches the LLVM kernels."""

import ctypes
import struct
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from math import prod
from typing import Any

import numpy as np

from trackopt.backends import threads
from trackopt.backends.adapter import Adapter
from trackopt.backends.layout import Layout
from trackopt.backends.llvm_jit import compile_function, llvm
from trackopt.backends.llvm_source import CHUNK, llvm_source
from trackopt.backends.signature import Launch, Signature, cut

NAME = "llvm"
# Waking a helper costs about as much as stepping this many values.
VALUES_PER_THREAD = 2 * CHUNK

_POINTER = ctypes.c_void_p
_PROTOTYPE = ctypes.CFUNCTYPE(None, _POINTER, _POINTER, _POINTER, ctypes.c_int64, _POINTER, _POINTER)


def obstacle(dtypes: set[str]) -> str | None:
    if "float16" in dtypes and not llvm().get_host_cpu_features().get("f16c", True):
        return "float16 kernels need a processor with F16C"
    return None


@cache
def compile_kernel(signature: Signature) -> Any:
    return compile_function(llvm_source(signature), "kernel", _PROTOTYPE)


class Dense:
    """One call for any number of tensors, each of which lies alike in all its arrays."""

    def __init__(self, signature: Signature, adapter: Adapter, layouts: Sequence[Sequence[Layout]]) -> None:
        self.kernel = compile_kernel(signature)
        self.adapter = adapter
        self.chunks = cut([arrays[0].size for arrays in layouts], CHUNK)
        self.n_sums = len(signature.program.sums)

    def bind(self, addresses: bytes, scalars: bytes, scalar_stride: int) -> Launch:
        first, table, values = self.chunks
        partials = np.empty((first[-1], self.n_sums)) if self.n_sums else None
        sums_at = None if partials is None else partials.ctypes.data
        work = partial(self.kernel, table, addresses, scalars, scalar_stride, ctypes.byref(ctypes.c_int64()), sums_at)
        if values >= 2 * VALUES_PER_THREAD:
            limit = self.adapter.thread_limit() or threads.default_limit()
            work = partial(threads.run_shared, work, min(limit, values // VALUES_PER_THREAD))
        if partials is None:
            return work

        def sum_up() -> Callable[[], Any]:
            work()
            return lambda: np.add.reduceat(partials, first[:-1])

        return sum_up


class Strided:
    """One tensor with any strides, staged through buffers of a chunk at most."""

    def __init__(self, signature: Signature, adapter: Adapter, layouts: Sequence[Sequence[Layout]]) -> None:
        self.kernel = compile_kernel(signature)
        (self.layouts,) = layouts
        self.n_loads, self.n_sums = len(signature.loads), len(signature.program.sums)

    def bind(self, addresses: bytes, scalars: bytes, scalar_stride: int) -> Launch:
        return partial(self._run, addresses, scalars)

    def _run(self, addresses: bytes, scalars: bytes) -> Callable[[], Any]:
        starts = struct.unpack(f"{len(self.layouts)}P", addresses)
        views = [layout.bits_at(start) for layout, start in zip(self.layouts, starts, strict=True)]
        totals, part = np.zeros((1, self.n_sums)), np.empty(self.n_sums)
        for block in _blocks(self.layouts[0].shape):
            sources = [np.ascontiguousarray(view[block]) for view in views[: self.n_loads]]
            results = [np.empty(view[block].shape, view.dtype) for view in views[self.n_loads :]]
            buffers = [*sources, *results]
            table = struct.pack(f"{len(buffers)}P", *(buffer.ctypes.data for buffer in buffers))
            chunks = cut([buffers[0].size], CHUNK).table
            self.kernel(chunks, table, scalars, 0, ctypes.byref(ctypes.c_int64()), part.ctypes.data)
            for view, result in zip(views[self.n_loads :], results, strict=True):
                view[block] = result
            totals += part
        return lambda: totals


def _blocks(shape: tuple[int, ...]) -> Iterator[tuple[Any, ...]]:
    """Indices that cover an array in C order, a chunk at most at a time."""
    inner = prod(shape[1:])
    if prod(shape) <= CHUNK:
        yield (...,)
    elif inner > CHUNK:
        yield from ((row, *rest) for row in range(shape[0]) for rest in _blocks(shape[1:]))
    else:
        rows = CHUNK // inner
        yield from ((slice(row, row + rows),) for row in range(0, shape[0], rows))
