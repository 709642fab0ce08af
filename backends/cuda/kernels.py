"""Compiles and launches the CUDA kernels through CuPy, on the stream and in the memory of the arrays' own library."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from itertools import starmap
from typing import NamedTuple, cast

import cupy
import numpy as np

from trackopt.backends.arrays import Adapter, Array
from trackopt.backends.arrays.cupy import CUPY
from trackopt.backends.arrays.layout import Layout
from trackopt.backends.cuda import source
from trackopt.backends.ir.signature import Chunks, Signature, cut, packed
from trackopt.backends.protocol import Launch, ScalarValues, SumValues, Task


@cache
def multi_tensor_kernel(signature: Signature) -> cupy.RawKernel:
    return cupy.RawKernel(source.multi_tensor_source(signature), "trackopt_many", options=source.OPTIONS)


@cache
def elementwise_kernel(signature: Signature) -> cupy.ElementwiseKernel:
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
    def __init__(self, task: Task) -> None:
        self.signature, self.context = task.signature, partial(_as_library, task.adapter, task.layouts[0][0].gpu or 0)
        self.places = np.array(task.places).reshape(-1)

    def operand_addresses(self, addresses: bytes) -> np.ndarray:
        return np.frombuffer(addresses, np.uint64)[self.places]

    def once(self, kernel: Callable[..., object], *arguments: object) -> Callable[[], None]:
        pending = starmap(kernel, [arguments])  # no interrupt can come between a launch and its being ticked off

        def run() -> None:
            with self.context():
                next(pending, None)

        return run


class Sums(NamedTuple):
    """A kernel's sums, with a row for each chunk."""

    partials: cupy.ndarray
    chunks: Chunks
    context: Callable[[], AbstractContextManager[None]]

    def __call__(self) -> SumValues:
        with self.context():
            return self.chunks.totals(self.partials.get())


def downloaded_together(waits: Sequence[Callable[[], SumValues]]) -> list[SumValues]:
    sums = cast(Sequence[Sums], waits)
    with sums[0].context():
        joined = cupy.concatenate([own.partials for own in sums]).get()
    parts = np.split(joined, np.cumsum([len(own.partials) for own in sums[:-1]]))
    return [own.chunks.totals(part) for own, part in zip(sums, parts, strict=True)]


class Dense(_Kernel):
    """One upload and one launch for any number of tensors, each of which lies alike in all its arrays."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        signature = task.signature
        self.chunks = cut([max(layout.size for layout in own) for own in task.layouts], source.chunk_size(signature))
        self.kernel = multi_tensor_kernel(signature)
        with self.context():
            self.kernel.compile()  # now, so that a failure comes before any write

    def bind(self, arrays: list[Array], addresses: bytes, scalars: ScalarValues, idle: Sequence[int]) -> Launch:
        return self.bind_operands(self.operand_addresses(addresses), scalars, idle)

    def bind_operands(self, addresses: np.ndarray, scalars: ScalarValues, idle: Sequence[int]) -> Launch:
        numbers, scalar_stride = packed(scalars)
        chunks = self.chunks.without(idle) if idle else self.chunks
        blocks, n_sums = chunks.first[-1], len(self.signature.program.sums)
        with self.context():
            # Allocated on this stream, so the pool reuses them only for work queued behind the kernel.
            table = cupy.asarray(np.frombuffer(chunks.table + addresses.tobytes() + numbers, np.int64))
            partials = cupy.empty((blocks, n_sums), np.float64)
        sums = Sums(partials, chunks, self.context)
        return self.once(self.kernel, (blocks,), (source.THREADS,), (table, np.int64(scalar_stride), partials)), sums


class Strided(_Kernel):
    """One tensor with any strides. Sums and blocks of codes need contiguous copies of its strided arrays."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        (self.layouts,), program = task.layouts, task.signature.program
        self.dense = Dense(task) if program.sums or program.is_blocked else None
        self.is_compiled = False

    def bind(self, arrays: list[Array], addresses: bytes, scalars: ScalarValues, idle: Sequence[int]) -> Launch:
        with self.context():
            arrays = list(map(_view, self.layouts, self.operand_addresses(addresses).tolist()))
            if self.dense:
                return self._on_copies(self.dense, arrays, scalars)
            n_loads, kernel = len(self.signature.loads), elementwise_kernel(self.signature)
            with np.errstate(over="ignore"):
                numbers = np.frombuffer(packed(scalars)[0]).astype(np.float64 if self.signature.double else np.float32)
            arguments = (*arrays[:n_loads], *numbers, *arrays[n_loads:])
            if not self.is_compiled:  # CuPy compiles at the first call with these layouts, so make one that is idle
                kernel(np.False_, *arguments)
                self.is_compiled = True
        return self.once(kernel, np.True_, *arguments), None

    def _on_copies(self, dense: Dense, arrays: list[Array], scalars: ScalarValues) -> Launch:
        n_loads = len(self.signature.loads)
        copies = list(map(cupy.ascontiguousarray, arrays[:n_loads]))
        copies += [a if a.flags.c_contiguous else cupy.empty(a.shape, a.dtype) for a in arrays[n_loads:]]
        pairs = list(zip(arrays, copies, strict=True))
        writes = [CUPY.writer(array, copy) for array, copy in pairs[n_loads:] if copy is not array]
        launch, sums = dense.bind_operands(np.array([copy.data.ptr for copy in copies], np.uint64), scalars, ())
        if sums and self.signature.program.sums:
            launch()  # at once, since it writes nothing, and so that the copies need not outlive this call
            return lambda: None, sums

        def run(kept_alive: list[Array] = copies) -> None:
            launch()
            with self.context():
                for write in writes:
                    write()

        return run, None


def _view(layout: Layout, address: int) -> Array:
    first, end = layout.extent()
    memory = cupy.cuda.UnownedMemory(address + first, end - first, None, layout.gpu)
    pointer = cupy.cuda.MemoryPointer(memory, -first)
    return cupy.ndarray(layout.shape, source.STORED_AS[layout.dtype], pointer, layout.strides)
