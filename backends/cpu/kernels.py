"""Compiles and launches the LLVM kernels."""

import ctypes
import struct
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, partial
from math import prod
from typing import Any

import numpy as np

from trackopt.backends.arrays import Adapter
from trackopt.backends.arrays.layout import BLOCK, Layout
from trackopt.backends.cpu import jit, threads
from trackopt.backends.cpu.source import CHUNK, llvm_source
from trackopt.backends.ir.signature import Launch, Signature, cut

NAME = "llvm"
# Waking a helper costs about as much as stepping this many values.
VALUES_PER_THREAD = 2 * CHUNK

_POINTER, _Counters = ctypes.c_void_p, ctypes.c_int64 * 2
_PROTOTYPE = ctypes.CFUNCTYPE(None, _POINTER, _POINTER, _POINTER, _POINTER, ctypes.c_int64, _POINTER, _POINTER)


def why_no_kernel(dtype: str) -> str | None:
    if dtype == "float16" and not jit.cpu_features().get("f16c", True):
        return "float16 kernels need a processor with F16C"
    return None


@cache
def compile_kernel(signature: Signature) -> Any:
    return jit.compile_function(llvm_source(signature), "kernel", _PROTOTYPE)


class Dense:
    """One call for any number of tensors, each of which lies alike in all its arrays."""

    def __init__(self, signature: Signature, adapter: Adapter, layouts: Sequence[Sequence[Layout]]) -> None:
        self.kernel, self.adapter = compile_kernel(signature), adapter
        self.chunks = cut([max(array.size for array in arrays) for arrays in layouts], CHUNK)
        self.n_sums = len(signature.program.sums)
        self.places = np.arange(sum(map(len, layouts)), dtype=np.int64).tobytes()

    def bind(self, addresses: bytes, scalars: bytes, scalar_stride: int, idle: Sequence[int]) -> Launch:
        chunks = self.chunks.without(idle) if idle else self.chunks
        partials = np.empty((chunks.first[-1], self.n_sums)) if self.n_sums else None
        sums_at = None if partials is None else partials.ctypes.data
        work: threads.Work = partial(
            self.kernel, chunks.table, self.places, addresses, scalars, scalar_stride, _Counters(), sums_at
        )
        if chunks.values >= 2 * VALUES_PER_THREAD:
            limit = self.adapter.thread_limit() or threads.default_limit()
            work = threads.shared(work, min(limit, chunks.values // VALUES_PER_THREAD))
        return work, None if partials is None else partial(chunks.totals, partials)


class _Buffers(threading.local):
    """A chunk's room for each operand. A thread ends one launch before the next, so its launches share them."""

    def __init__(self) -> None:
        self.by_operand: dict[int, np.ndarray] = defaultdict(partial(np.empty, CHUNK, np.float64))


_BUFFERS = _Buffers()


class Strided:
    """One tensor with any strides, a chunk at most at a time. Pieces that are not contiguous go through buffers."""

    def __init__(self, signature: Signature, adapter: Adapter, layouts: Sequence[Sequence[Layout]]) -> None:
        self.kernel = compile_kernel(signature)
        (self.layouts,) = layouts
        self.places = np.arange(len(self.layouts), dtype=np.int64).tobytes()
        self.n_loads, self.n_sums = len(signature.loads), len(signature.program.sums)
        self.per_block = signature.per_block if signature.program.is_blocked else None

    def bind(self, addresses: bytes, scalars: bytes, scalar_stride: int, idle: Sequence[int]) -> Launch:
        row = f"{len(self.layouts)}P"
        views = [layout.bits_at(at) for layout, at in zip(self.layouts, struct.unpack(row, addresses), strict=True)]
        buffers = [_BUFFERS.by_operand[place].view(view.dtype) for place, view in enumerate(views)]
        pieces: list[list[Any]]
        if self.per_block is None:
            pieces = [[piece] * len(views) for piece in _pieces(self.layouts[0].shape)]
        else:  # whole chunks in C order, so that blocks and indices are the dense kernel's
            lengths = [CHUNK // BLOCK if own else CHUNK for own in self.per_block]
            count = -(-max(view.size for view in views) // CHUNK)
            pieces = [[slice(i * length, (i + 1) * length) for length in lengths] for i in range(count)]
            views = [view.reshape(-1) if view.flags.c_contiguous else view.flat for view in views]  # type: ignore[misc]
        partials = np.empty((len(pieces), self.n_sums))
        counters = [_Counters() for _ in pieces]  # with these, a piece that is run again is left alone
        held: list[Any] = [None] * len(views)  # what each buffer has a copy of; a broadcast array repeats its pieces
        stored = 0

        def run() -> None:
            nonlocal stored
            while stored < len(pieces):
                parts = [view[piece] for view, piece in zip(views, pieces[stored], strict=True)]
                staged = [
                    part
                    if type(view) is np.ndarray and part.flags.c_contiguous
                    else buffer[: part.size].reshape(part.shape)
                    for view, part, buffer in zip(views, parts, buffers, strict=True)
                ]
                starts = [array.ctypes.data for array in staged]
                for place in range(self.n_loads):
                    part = parts[place]
                    if staged[place] is not part:
                        source = (part.ctypes.data, part.shape) if type(views[place]) is np.ndarray else stored
                        if held[place] != source:
                            held[place] = None
                            staged[place][...] = part
                            held[place] = source
                chunks, table = cut([max(part.size for part in parts)], CHUNK).table, struct.pack(row, *starts)
                self.kernel(chunks, self.places, table, scalars, 0, counters[stored], partials[stored].ctypes.data)
                for place in range(self.n_loads, len(views)):
                    if staged[place] is not parts[place]:
                        views[place][pieces[stored][place]] = staged[place]
                stored += 1

        return run, lambda: partials.sum(axis=0, keepdims=True)


def _pieces(shape: tuple[int, ...]) -> Iterator[tuple[Any, ...]]:
    """Indices that cover an array in C order, a chunk at most at a time."""
    inner = prod(shape[1:])
    if prod(shape) <= CHUNK:
        yield (...,)
    elif inner > CHUNK:
        yield from ((row, *rest) for row in range(shape[0]) for rest in _pieces(shape[1:]))
    else:
        rows = CHUNK // inner
        yield from ((slice(row, row + rows),) for row in range(0, shape[0], rows))
