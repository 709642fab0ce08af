"""Compiles and launches the CUDA kernels through CuPy, on the stream and in the memory of the arrays' own library."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import starmap
from typing import cast

import cupy
import numpy as np

from trackopt.backends.arrays import Adapter, Array
from trackopt.backends.arrays.cupy import CUPY
from trackopt.backends.arrays.layout import Layout
from trackopt.backends.cuda import source, tables
from trackopt.backends.ir.signature import Chunks, Signature, cut, packed
from trackopt.backends.protocol import DeviceScalars, Launch, ScalarValues, SumValues, Task, do_nothing

# The sums of each tensor in turn, from a row for each chunk. `table` starts as `Chunks.table`.
_TOTALS = cupy.ElementwiseKernel(
    "raw int64 table, raw float64 partials, int64 n_sums",
    "float64 total",
    "total = 0; for (long long chunk = table[1 + i / n_sums]; chunk < table[2 + i / n_sums]; chunk++)"
    " total += partials[chunk * n_sums + i % n_sums]",
    "trackopt_totals",
)


@cache
def multi_tensor_kernel(signature: Signature) -> cupy.RawKernel:
    return cupy.RawKernel(source.multi_tensor_source(signature), "trackopt_many", options=source.OPTIONS)


@cache
def elementwise_kernel(signature: Signature) -> cupy.ElementwiseKernel:
    *arguments, preamble = source.elementwise_source(signature)
    return cupy.ElementwiseKernel(*arguments, "trackopt_one", preamble=preamble, options=source.OPTIONS)


@contextmanager
def as_library(adapter: Adapter, gpu: int) -> Iterator[None]:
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
        self.signature = task.signature
        self.context = partial(as_library, task.adapter, task.layouts[0][0].gpu or 0)
        self.places = np.array(task.places).reshape(-1)

    def operand_addresses(self, addresses: bytes) -> np.ndarray:
        return np.frombuffer(addresses, np.uint64)[self.places]

    def once(self, kernel: Callable[..., object], *arguments: object) -> Callable[[], None]:
        """A function that launches the kernel the first time that it is called, and does nothing after that."""
        # `next` launches the kernel and uses up the iterator in one native call, which no interrupt can split.
        pending = starmap(kernel, [arguments])

        def run() -> None:
            with self.context():
                next(pending, None)

        return run


@dataclass
class Sums:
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
        self.chunks = cut(task.sizes, source.chunk_size(signature))
        self.kernel = multi_tensor_kernel(signature)
        with self.context():
            self.kernel.compile()  # now, so that a failure comes before any write

    def bind(
        self, arrays: list[Array], addresses: bytes, scalars: ScalarValues | DeviceScalars, idle: Sequence[int]
    ) -> Launch:
        return self.bind_operands(self.operand_addresses(addresses), scalars, idle)

    def bind_operands(
        self, addresses: np.ndarray, scalars: ScalarValues | DeviceScalars, idle: Sequence[int]
    ) -> Launch:
        chunks = self.chunks.without(idle) if idle else self.chunks
        blocks, n_sums = chunks.first[-1], len(self.signature.program.sums)
        with self.context():
            # Allocated on this stream, so the pool reuses them only for work queued behind the kernel.
            if isinstance(scalars, DeviceScalars):
                table, scalar_stride = tables.table_for(chunks.table + addresses.tobytes(), len(chunks.sizes), scalars)
            else:
                numbers, scalar_stride = packed(scalars)
                table = cupy.asarray(np.frombuffer(chunks.table + addresses.tobytes() + numbers, np.int64))
            partials = cupy.empty((blocks, n_sums), np.float64)
        sums: Callable[[], SumValues]
        if isinstance(scalars, DeviceScalars):
            sums = partial(_TOTALS, table, partials, n_sums, size=len(chunks.sizes) * n_sums)
        else:
            sums = Sums(partials, chunks, self.context)
        launch = self.once(self.kernel, (blocks,), (source.THREADS,), (table, np.int64(scalar_stride), partials))
        return launch, sums


class Strided(_Kernel):
    """One tensor with any strides. Sums and blocks of codes need contiguous copies of its strided arrays."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        (self.layouts,), program = task.layouts, task.signature.program
        self.dense = Dense(task) if program.sums or program.is_blocked else None
        self.compiled_for: set[tuple[type, ...]] = set()

    def bind(
        self, arrays: list[Array], addresses: bytes, scalars: ScalarValues | DeviceScalars, idle: Sequence[int]
    ) -> Launch:
        with self.context():
            arrays = list(map(view, self.layouts, self.operand_addresses(addresses).tolist()))
            if self.dense:
                return self._on_copies(self.dense, arrays, scalars)
            n_loads, kernel = len(self.signature.loads), elementwise_kernel(self.signature)
            is_live, numbers = _arguments_of_one(scalars, np.float64 if self.signature.double else np.float32)
            arguments = (*arrays[:n_loads], *numbers, *arrays[n_loads:])
            # CuPy compiles at the first call with these types. Make an idle call, so that it fails before any write.
            kinds = tuple(map(type, (is_live, *numbers)))
            if kinds not in self.compiled_for:
                kernel(is_live & False, *arguments)
                self.compiled_for.add(kinds)
        return self.once(kernel, is_live, *arguments), None

    def _on_copies(self, dense: Dense, arrays: list[Array], scalars: ScalarValues | DeviceScalars) -> Launch:
        n_loads = len(self.signature.loads)
        # The stored arrays are copied with their values too, since a kernel that is skipped writes nothing.
        copies = list(map(cupy.ascontiguousarray, arrays))
        pairs = list(zip(arrays, copies, strict=True))
        writes = [CUPY.writer(array, copy) for array, copy in pairs[n_loads:] if copy is not array]
        launch, sums = dense.bind_operands(np.array([copy.data.ptr for copy in copies], np.uint64), scalars, ())
        if sums and self.signature.program.sums:
            launch()  # at once, since it writes nothing, and so that the copies need not outlive this call
            return do_nothing, sums

        def run(kept_alive: list[Array] = copies) -> None:
            launch()
            with self.context():
                for write in writes:
                    write()

        return run, None


def _arguments_of_one(scalars: ScalarValues | DeviceScalars, real: type) -> tuple[Array, list[Array]]:
    """For a kernel on one tensor: whether it is to run, and its scalars. Those on the device are copies."""
    with np.errstate(over="ignore"):
        if not isinstance(scalars, DeviceScalars):
            return np.True_, list(np.frombuffer(packed(scalars)[0]).astype(real))
        of_row = [value[scalars.rows[0]] if getattr(value, "ndim", 0) else value for value in scalars.values]
        numbers = [value.astype(real) if isinstance(value, cupy.ndarray) else real(value) for value in of_row]
    is_live = np.True_ if scalars.skip is None else ~scalars.skip
    return is_live, numbers


def view(layout: Layout, address: int, owner: Array = None) -> Array:
    first, end = layout.extent()
    memory = cupy.cuda.UnownedMemory(address + first, end - first, owner, layout.gpu)
    pointer = cupy.cuda.MemoryPointer(memory, -first)
    return cupy.ndarray(layout.shape, source.STORED_AS[layout.dtype], pointer, layout.strides)
