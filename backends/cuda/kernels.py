"""Compiles and launches the CUDA kernels through CuPy, on the stream and in the memory of the arrays' own library."""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import starmap
from typing import Any

import cupy
import numpy as np

from trackopt.backends.arrays import Adapter
from trackopt.backends.arrays.cupy import CUPY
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


@contextmanager
def _as_library(adapter: Adapter, gpu: int) -> Iterator[None]:
    """Makes the arrays' device, their library's stream and its allocator CuPy's current ones, for a while."""
    with cupy.cuda.Device(gpu), cupy.cuda.using_allocator(adapter.allocator(gpu)):
        before = cupy.cuda.get_current_stream()
        try:  # `with stream` would go back to the top of CuPy's own stack, and not to a stream set by `use`
            adapter.stream(gpu).use()
            yield
        finally:
            before.use()


class _Kernel:
    def __init__(self, signature: Signature, adapter: Adapter, layouts: Sequence[Sequence[Layout]]) -> None:
        self.signature, self.context = signature, partial(_as_library, adapter, layouts[0][0].gpu or 0)

    def once(self, kernel: Any, *arguments: Any) -> Callable[[], None]:
        pending = starmap(kernel, [arguments])  # no interrupt can come between a launch and its being ticked off

        def run() -> None:
            with self.context():
                next(pending, None)

        return run


class Dense(_Kernel):
    """One upload and one launch for any number of tensors, each of which lies alike in all its arrays."""

    def __init__(self, signature: Signature, adapter: Adapter, layouts: Sequence[Sequence[Layout]]) -> None:
        super().__init__(signature, adapter, layouts)
        self.chunks = cut([max(array.size for array in arrays) for arrays in layouts], source.chunk_size(signature))
        self.kernel = multi_tensor_kernel(signature)
        with self.context():
            self.kernel.compile()  # now, so that a failure comes before any write

    def bind(self, addresses: bytes, scalars: bytes, scalar_stride: int, idle: Sequence[int]) -> Launch:
        chunks = self.chunks.without(idle) if idle else self.chunks
        blocks, n_sums = chunks.first[-1], len(self.signature.program.sums)
        with self.context():
            # Allocated on this stream, so the pool reuses them only for work queued behind the kernel.
            table = cupy.asarray(np.frombuffer(chunks.table + addresses + scalars, np.int64))
            partials = cupy.empty((blocks, n_sums), np.float64)

        def sums() -> np.ndarray:
            with self.context():
                return chunks.totals(partials.get())

        return self.once(self.kernel, (blocks,), (source.THREADS,), (table, np.int64(scalar_stride), partials)), sums


class Strided(_Kernel):
    """One tensor with any strides. Sums and blocks of codes need contiguous copies of its strided arrays."""

    def __init__(self, signature: Signature, adapter: Adapter, layouts: Sequence[Sequence[Layout]]) -> None:
        super().__init__(signature, adapter, layouts)
        (self.layouts,) = layouts
        needs_copies = signature.program.sums or signature.program.is_blocked
        self.dense = Dense(signature, adapter, layouts) if needs_copies else None
        self.is_compiled = False

    def bind(self, addresses: bytes, scalars: bytes, scalar_stride: int, idle: Sequence[int]) -> Launch:
        row = f"{len(self.layouts)}P"
        with self.context():
            arrays = list(map(_view, self.layouts, struct.unpack(row, addresses)))
            if self.dense:
                return self._on_copies(self.dense, arrays, row, scalars)
            n_loads, kernel = len(self.signature.loads), elementwise_kernel(self.signature)
            with np.errstate(over="ignore"):
                numbers = np.frombuffer(scalars).astype(np.float64 if self.signature.double else np.float32)
            arguments = (*arrays[:n_loads], *numbers, *arrays[n_loads:])
            if not self.is_compiled:  # CuPy compiles at the first call with these layouts, so make one that is idle
                kernel(np.False_, *arguments)
                self.is_compiled = True
        return self.once(kernel, np.True_, *arguments), None

    def _on_copies(self, dense: Dense, arrays: list[Any], row: str, scalars: bytes) -> Launch:
        n_loads = len(self.signature.loads)
        copies = list(map(cupy.ascontiguousarray, arrays[:n_loads]))
        copies += [a if a.flags.c_contiguous else cupy.empty(a.shape, a.dtype) for a in arrays[n_loads:]]
        pairs = list(zip(arrays, copies, strict=True))
        writes = [CUPY.writer(array, copy) for array, copy in pairs[n_loads:] if copy is not array]
        launch, sums = dense.bind(struct.pack(row, *(copy.data.ptr for copy in copies)), scalars, 0, ())
        if sums and self.signature.program.sums:
            launch()  # at once, since it writes nothing, and so that the copies need not outlive this call
            return tuple, sums

        def run(kept_alive: list[Any] = copies) -> None:
            launch()
            with self.context():
                for write in writes:
                    write()

        return run, None


def _view(layout: Layout, address: int) -> Any:
    first, end = layout.extent()
    memory = cupy.cuda.UnownedMemory(address + first, end - first, None, layout.gpu)
    pointer = cupy.cuda.MemoryPointer(memory, -first)
    return cupy.ndarray(layout.shape, source.STORED_AS[layout.dtype], pointer, layout.strides)
