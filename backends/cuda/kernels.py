"""Compiles and launches the CUDA kernels through CuPy, on the stream of the arrays' own library."""

import struct
from collections.abc import Callable, Sequence
from functools import cache
from itertools import starmap
from typing import Any

import cupy
import numpy as np

from trackopt.backends.arrays import Adapter
from trackopt.backends.arrays.layout import Layout
from trackopt.backends.cuda import source
from trackopt.backends.ir.signature import Launch, Signature, cut

NAME = "cuda"


@cache
def multi_tensor_kernel(signature: Signature) -> Any:
    return cupy.RawKernel(source.multi_tensor_source(signature), "trackopt_many", options=source.OPTIONS)


@cache
def elementwise_kernel(signature: Signature) -> Any:
    *arguments, preamble = source.elementwise_source(signature)
    return cupy.ElementwiseKernel(*arguments, "trackopt_one", preamble=preamble, options=source.OPTIONS)


class Dense:
    """One upload and one launch for any number of tensors, each of which lies alike in all its arrays."""

    def __init__(self, signature: Signature, adapter: Adapter, layouts: Sequence[Sequence[Layout]]) -> None:
        self.adapter, self.gpu = adapter, layouts[0][0].gpu or 0
        self.chunks = cut([arrays[0].size for arrays in layouts], source.chunk_size(signature))
        self.n_sums = len(signature.program.sums)
        self.kernel = multi_tensor_kernel(signature)
        with cupy.cuda.Device(self.gpu):
            self.kernel.compile()  # now, so that a failure comes before any write

    def bind(self, addresses: bytes, scalars: bytes, scalar_stride: int, idle: Sequence[int]) -> Launch:
        chunks, stream = self.chunks.without(idle) if idle else self.chunks, self.adapter.stream(self.gpu)
        words = np.frombuffer(chunks.table + addresses + scalars, np.int64)
        with cupy.cuda.Device(self.gpu), stream:
            # Allocated on this stream, so CuPy's pool reuses them only for work queued behind the kernel.
            table, partials = cupy.asarray(words), cupy.empty((chunks.first[-1], self.n_sums), np.float64)
        arguments = (chunks.first[-1],), (source.THREADS,), (table, np.int64(scalar_stride), partials)
        return _once(self.kernel, arguments, self.gpu, stream), lambda: chunks.totals(partials.get(stream=stream))


class Strided:
    """One tensor with any strides. Its sums are taken on contiguous copies."""

    def __init__(self, signature: Signature, adapter: Adapter, layouts: Sequence[Sequence[Layout]]) -> None:
        self.signature, self.adapter = signature, adapter
        (self.layouts,) = layouts
        self.gpu = self.layouts[0].gpu or 0
        self.summing = Dense(signature, adapter, layouts) if signature.program.sums else None
        if self.summing is None:
            # CuPy compiles at the first call, and a failure must come before any write.
            with cupy.cuda.Device(self.gpu), adapter.stream(self.gpu):
                dummies = [cupy.zeros(1, source.STORED_AS[layout.dtype]) for layout in self.layouts]
                elementwise_kernel(signature)(*self._arguments(dummies, bytes(8 * signature.program.n_scalars)))

    def bind(self, addresses: bytes, scalars: bytes, scalar_stride: int, idle: Sequence[int]) -> Launch:
        row, stream = f"{len(self.layouts)}P", self.adapter.stream(self.gpu)
        with cupy.cuda.Device(self.gpu), stream:
            arrays = list(map(_view, self.layouts, struct.unpack(row, addresses)))
            arrays = list(map(cupy.ascontiguousarray, arrays)) if self.summing else arrays
        if self.summing is None:
            return _once(elementwise_kernel(self.signature), self._arguments(arrays, scalars), self.gpu, stream), None
        run, sums = self.summing.bind(struct.pack(row, *(copy.data.ptr for copy in arrays)), scalars, 0, ())
        return lambda copies=arrays: run(), sums  # which keeps the copies alive

    def _arguments(self, arrays: list[Any], scalars: bytes) -> tuple[Any, ...]:
        n_loads = len(self.signature.loads)
        with np.errstate(over="ignore"):
            numbers = np.frombuffer(scalars).astype(np.float64 if self.signature.double else np.float32)
        return *arrays[:n_loads], *numbers, *arrays[n_loads:]


def _once(kernel: Any, arguments: tuple[Any, ...], gpu: int, stream: Any) -> Callable[[], None]:
    pending = starmap(kernel, [arguments])  # no interrupt can come between a launch and its being ticked off

    def run() -> None:
        with cupy.cuda.Device(gpu), stream:
            next(pending, None)

    return run


def _view(layout: Layout, address: int) -> Any:
    first, end = layout.extent()
    memory = cupy.cuda.UnownedMemory(address + first, end - first, None, layout.gpu)
    pointer = cupy.cuda.MemoryPointer(memory, -first)
    return cupy.ndarray(layout.shape, source.STORED_AS[layout.dtype], pointer, layout.strides)
