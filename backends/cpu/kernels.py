"""Compiles and launches the LLVM kernels."""

import struct
import threading
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial

import numpy as np

from trackopt.backends.arrays import Adapter, Array
from trackopt.backends.arrays.adapter import OTHER_DEVICE
from trackopt.backends.arrays.layout import BLOCK, BYTES, Index, Layout, pieces_of
from trackopt.backends.cpu import jit, threads
from trackopt.backends.cpu.launcher import COUNTER_BYTES, Arguments, launcher_of
from trackopt.backends.cpu.rows import Rows, rows_of
from trackopt.backends.cpu.source import CHUNK, DENSE, Access, llvm_source
from trackopt.backends.ir.signature import Chunks, Signature, cut, packed
from trackopt.backends.protocol import Kernel, Launch, ScalarValues, SumValues, Task, do_nothing

# Waking a helper costs about as much as stepping this many values.
VALUES_PER_THREAD = 2 * CHUNK
# Smaller results may still be in the cache when the next step reads them.
LEAST_STREAMED_BYTES = 2**24


class Llvm:
    """The compiler for NumPy arrays and torch tensors on the CPU."""

    name = "llvm"

    def why_unsupported(self, adapter: Adapter, arrays: Sequence[Array]) -> str | None:
        if reason := adapter.why_no_kernel(arrays):
            return reason
        if adapter.layout(arrays[0]).gpu is not None:
            return OTHER_DEVICE
        if not has_instructions_for(map(adapter.dtype_name, arrays)):
            return "float16 kernels need a processor with F16C"
        return None

    def compile(self, task: Task) -> Kernel:
        if task.is_dense:
            return Dense(task)
        program, (layouts,) = task.signature.program, task.layouts
        if program.is_blocked:
            return Strided(task)
        if not program.sums:
            rows = rows_of(layouts)
            return Strided(task) if rows is None else Dense(task, rows)
        if not any(layout.repeats_elements() for layout in layouts):
            return Strided(task)
        in_c_order = [layout if layout.repeats_elements() else layout.contiguous() for layout in layouts]
        rows = rows_of(in_c_order)
        return Strided(task) if rows is None else SumsOfRows(task, in_c_order, rows)

    def wait_for(self, sums: Sequence[Callable[[], SumValues]]) -> list[SumValues]:
        return [wait() for wait in sums]


def has_instructions_for(dtypes: Iterable[str]) -> bool:
    """Only x86 lists F16C among its features, so any other processor is taken to convert float16."""
    return jit.cpu_features().get("f16c", True) or "float16" not in dtypes


@cache
def compile_kernel(signature: Signature, access: Access = DENSE) -> int:
    """The address of the dense kernel for this signature."""
    return jit.function_address(llvm_source(signature, access), "kernel")


def _n_stored_bytes(task: Task) -> int:
    n_loads = len(task.signature.loads)
    return sum(layout.size * BYTES[layout.dtype] for operands in task.layouts for layout in operands[n_loads:])


class Dense:
    """One call for any number of tensors, each of which lies alike in all its arrays; or for one tensor's `rows`."""

    def __init__(self, task: Task, rows: Rows | None = None) -> None:
        places = [place for of_tensor in task.places for place in of_tensor]
        if rows is None:
            access = Access(streams=task.has_aligned_results and _n_stored_bytes(task) >= LEAST_STREAMED_BYTES)
        else:
            access = Access(is_constant=rows.is_constant)
            places += rows.table()
        kernel, pool = compile_kernel(task.signature, access), task.adapter.thread_pool()
        self.adapter = task.adapter
        self.kernel = launcher_of(kernel)
        self.on_pool = launcher_of(kernel, pool) if pool else None
        self.chunks = cut(task.sizes, CHUNK)
        self.places = array("q", places).tobytes()
        self.n_sums = len(task.signature.program.sums)
        self.pack_scalars = struct.Struct(f"{task.signature.program.n_scalars}d").pack
        partials = struct.Struct(f"{COUNTER_BYTES}x{self.chunks.first[-1] * self.n_sums}d")
        self.n_bytes, self.unpack_partials = partials.size, partials.unpack
        self.is_shared = self.chunks.values >= (VALUES_PER_THREAD if pool else 2 * VALUES_PER_THREAD)
        self.has_one_chunk_each = self.chunks.first[-1] == len(task.places)

    def bind(self, arrays: list[Array], addresses: bytes, scalars: ScalarValues, idle: Sequence[int]) -> Launch:
        chunks = self.chunks.without(idle) if idle else self.chunks
        numbers, stride = (self.pack_scalars(*scalars), 0) if type(scalars) is list else packed(scalars)
        scratch = bytearray(self.n_bytes)
        arguments = chunks.table, self.places, addresses, numbers, stride, scratch
        work = self._shared(arguments, chunks.values) if self.is_shared else partial(self.kernel, arguments)
        if not self.n_sums:
            return work, None
        if self.has_one_chunk_each and not idle:
            return work, partial(self.unpack_partials, scratch)
        return work, partial(self._totals, chunks, scratch)

    def _shared(self, arguments: Arguments, n_values: int) -> threads.Work:
        """Run on several threads, and on the array library's own if it has a pool.

        Those may still be spinning after the library's last operation, and would hold up any others.
        """
        limit = self.adapter.thread_limit() or threads.default_limit()
        if self.on_pool and limit > 1 and self.adapter.thread_pool():
            return partial(self.on_pool, arguments)
        return threads.shared(partial(self.kernel, arguments), min(limit, n_values // VALUES_PER_THREAD))

    def _totals(self, chunks: Chunks, scratch: bytearray) -> SumValues:
        partials = np.frombuffer(scratch, count=chunks.first[-1] * self.n_sums, offset=COUNTER_BYTES)
        return chunks.totals(partials.reshape(-1, self.n_sums))


class SumsOfRows:
    """The sums of one tensor, some of whose operands broadcast.

    The other operands are read in C order, from a copy if need be, so that their strides cannot change the rounding.
    """

    def __init__(self, task: Task, in_c_order: list[Layout], rows: Rows) -> None:
        (self.layouts,), (self.places,) = task.layouts, task.places
        self.to_copy = [at for at, own in enumerate(self.layouts) if own.order() != in_c_order[at].order()]
        self.dense = Dense(task._replace(places=[list(range(len(in_c_order)))], layouts=[in_c_order]), rows)

    def bind(self, arrays: list[Array], addresses: bytes, scalars: ScalarValues, idle: Sequence[int]) -> Launch:
        starts = array("Q", [memoryview(addresses).cast("Q")[place] for place in self.places])
        copies = {at: self.layouts[at].bits_at(starts[at]).copy() for at in self.to_copy}
        for at, copy in copies.items():
            starts[at] = copy.ctypes.data
        launch, sums = self.dense.bind(arrays, starts.tobytes(), scalars, idle)
        launch()  # at once, since it writes nothing, and so that the copies need not outlive this call
        return do_nothing, sums


class _Buffers(threading.local):
    """A buffer of one chunk for each operand. A thread runs one launch at a time, so its launches share them."""

    def __init__(self) -> None:
        self.by_operand: dict[int, np.ndarray] = defaultdict(partial(np.empty, CHUNK, np.float64))


_BUFFERS = _Buffers()


class Strided:
    """One tensor with any strides, a chunk at most at a time. Pieces that are not contiguous go through buffers."""

    def __init__(self, task: Task) -> None:
        signature = task.signature
        self.kernel = launcher_of(compile_kernel(signature))
        (self.layouts,), (self.places,) = task.layouts, task.places
        self.in_order = array("q", range(len(self.places))).tobytes()
        self.n_loads, self.n_sums = len(signature.loads), len(signature.program.sums)
        self.per_block = signature.per_block if signature.program.is_blocked else None

    def bind(self, arrays: list[Array], addresses: bytes, scalars: ScalarValues, idle: Sequence[int]) -> Launch:
        numbers, _ = packed(scalars)
        address_of = memoryview(addresses).cast("Q")
        views = [layout.bits_at(address_of[place]) for layout, place in zip(self.layouts, self.places, strict=True)]
        buffers = [_BUFFERS.by_operand[place].view(view.dtype) for place, view in enumerate(views)]
        pieces: list[list[slice | Index]]
        if self.per_block is None:
            pieces = [[piece] * len(views) for piece in pieces_of(self.layouts[0].shape, CHUNK)]
        else:  # whole chunks in C order, so that blocks and indices are the dense kernel's
            lengths = [CHUNK // BLOCK if is_per_block else CHUNK for is_per_block in self.per_block]
            count = -(-max(view.size for view in views) // CHUNK)
            pieces = [[slice(i * length, (i + 1) * length) for length in lengths] for i in range(count)]
            views = [view.reshape(-1) if view.flags.c_contiguous else view.flat for view in views]  # type: ignore[misc]
        # Each piece has its own counters, so the kernel does nothing if an interrupt makes it run that piece again.
        scratch = [bytearray(COUNTER_BYTES + 8 * self.n_sums) for _ in pieces]
        held: list[object] = [None] * len(views)  # what each buffer has a copy of; a broadcast array repeats its pieces
        n_finished = 0

        def run() -> None:
            nonlocal n_finished
            while n_finished < len(pieces):
                indices = pieces[n_finished]
                parts = [view[index] for view, index in zip(views, indices, strict=True)]
                staged = []  # what the kernel gets: each part itself if it can be used where it lies, or else a buffer
                for view, part, buffer in zip(views, parts, buffers, strict=True):
                    is_usable = type(view) is np.ndarray and part.flags.c_contiguous  # `flat` gives copies
                    staged.append(part if is_usable else buffer[: part.size].reshape(part.shape))
                starts = array("Q", [part.ctypes.data for part in staged]).tobytes()
                for place in range(self.n_loads):
                    part = parts[place]
                    if staged[place] is not part:
                        source = (part.ctypes.data, part.shape) if type(views[place]) is np.ndarray else n_finished
                        if held[place] != source:
                            held[place] = None  # in case the copy is interrupted
                            staged[place][...] = part
                            held[place] = source
                chunks = cut([max(part.size for part in parts)], CHUNK).table
                self.kernel((chunks, self.in_order, starts, numbers, 0, scratch[n_finished]))
                for place in range(self.n_loads, len(views)):
                    if staged[place] is not parts[place]:
                        views[place][indices[place]] = staged[place]
                n_finished += 1

        def sums() -> SumValues:
            return np.sum([np.frombuffer(of_piece, offset=COUNTER_BYTES) for of_piece in scratch], axis=0).tolist()

        return run, sums
