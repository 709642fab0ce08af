"""Writes a program as the dense kernel: a loop that draws chunks from a shared counter.

    void kernel(i64* chunks, i64* places, ptr* addresses, double* scalars, i64 scalar_stride,
                i64* counters, double* partials)

`chunks` is `Chunks.table`. `places` has a row for each tensor: for each loaded and then each stored array, its index
in `addresses`. `scalars` has a row for each tensor too; a stride of 0 shares one row. `partials` gets a row of sums
for each chunk. `counters` has the chunks drawn and those finished. A call returns when all are finished, whichever
thread drew them, and a later one touches no array.

A kernel for `Rows` takes one tensor, whose `Rows.table` follows its row of `places`.

The vectors are written out, not left to the optimiser. That needs no promise about aliasing, so one kernel
serves pure and in-place steps, and it fixes the order of every sum whatever the processor.
"""

import os
from typing import NamedTuple

from trackopt.backends.arrays.layout import BLOCK, BYTES, INDEX_PERIOD
from trackopt.backends.cpu.builder import DOUBLE, FLOAT, I8, I32, I64, POINTER, VOID, Memory, Module, Value
from trackopt.backends.cpu.lowering import WORD, lower
from trackopt.backends.cpu.storage import ELEMENT_TYPES, from_stored, to_stored
from trackopt.backends.ir.signature import Signature
from trackopt.backends.ir.trace import Node

CHUNK = INDEX_PERIOD
LANES = 16
PREFETCH_BYTES = 2048  # the hardware stops prefetching at each page

_CACHE_LINE_BYTES = 64
_LEAST_STREAMED_BYTES = 32
_DRAWN, _FINISHED = 0, 1  # the counters
_YIELD = "SwitchToThread" if os.name == "nt" else "sched_yield"
PARAMETERS = {
    "chunks": POINTER,
    "places": POINTER,
    "addresses": POINTER,
    "scalars": POINTER,
    "scalar_stride": I64,
    "counters": POINTER,
    "partials": POINTER,
}


class Access(NamedTuple):
    """How a kernel reaches its arrays.

    Attributes:
        streams: Whether it stores past the cache. The stored arrays must then start at multiples of 64 bytes.
        is_constant: `Rows.is_constant` for a kernel that walks rows, and None for any other.
    """

    streams: bool = False
    is_constant: tuple[bool, ...] | None = None


DENSE = Access()


def llvm_source(signature: Signature, access: Access = DENSE) -> str:
    module = Module()
    _KernelWriter(module, signature, access).write()
    return module.source()


class _Array(NamedTuple):
    memory: Memory
    dtype: str
    is_per_block: bool
    is_constant: bool = False


class _Tensor(NamedTuple):
    """What the program reads and writes for one tensor."""

    loaded: dict[str, _Array]
    stored: list[_Array]
    scalars: list[Value]


_Sums = tuple[list[Value], list[Value]]  # those of the wide loop, and those of the tail


class _Span(NamedTuple):
    """The elements of one round of a loop."""

    start: Value
    lanes: int
    mask: Value | None  # which lanes of a last, short block exist

    def zero_missing_lanes(self, value: Value) -> Value:
        return value if self.mask is None else value.builder.select(self.mask, value, 0)


class _KernelWriter:
    def __init__(self, module: Module, signature: Signature, access: Access) -> None:
        self.access = access
        self.b = module.function("kernel", VOID, PARAMETERS)
        self.signature = signature
        self.program = signature.program
        self.real = DOUBLE if signature.double else FLOAT

    # Sharing the chunks among threads

    def write(self) -> None:
        b = self.b
        table = Memory(b.arguments["chunks"], I64)
        counters = Memory(b.arguments["counters"], I64)
        n_tensors = table.load(0)
        first_chunks = table.starting_at(1)
        n_chunks = first_chunks.load(n_tensors)
        sizes = first_chunks.starting_at(n_tensors + 1)

        with b.loop("draw"):
            last_row = b.carry(b.constant(0, I64))
            chunk = counters.atomic_add(_DRAWN, 1, "monotonic")
            b.leave_unless(chunk < n_chunks)
            row = self.find_row(chunk, first_chunks, last_row.value)
            start = (chunk - first_chunks.load(row)) * CHUNK
            stop = sizes.load(row).minimum(start + CHUNK)
            self.run_chunk(chunk, self.tensor_in(row), start, stop)
            if self.access.streams:
                b.fence()
            counters.atomic_add(_FINISHED, 1, "release")
            last_row.next = row

        with b.loop("wait"):
            b.leave_unless(counters.atomic_load(_FINISHED, "acquire") < n_chunks)
            b.call(_YIELD, I32, [])
        b.return_()

    def find_row(self, chunk: Value, first_chunks: Memory, last_row: Value) -> Value:
        """The tensor that has this chunk. A thread draws chunks in rising order, so it never searches backwards."""
        with self.b.loop("seek"):
            row = self.b.carry(last_row)
            row.next = row.value + 1
            self.b.leave_unless(chunk >= first_chunks.load(row.next))
        return row.value

    def tensor_in(self, row: Value) -> _Tensor:
        arguments, signature, program = self.b.arguments, self.signature, self.program
        dtypes = (*signature.loads, *signature.stores)
        addresses = Memory(arguments["addresses"], POINTER)
        places = Memory(arguments["places"], I64).starting_at(row * len(dtypes))
        arrays = []
        for column, (dtype, is_per_block) in enumerate(zip(dtypes, signature.per_block, strict=True)):
            address = addresses.load(places.load(column))
            arrays.append(_Array(Memory(address, ELEMENT_TYPES[dtype]), dtype, is_per_block))

        scalars = Memory(arguments["scalars"], DOUBLE).starting_at(row * arguments["scalar_stride"])
        n_loads = len(program.loads)
        return _Tensor(
            loaded=dict(zip(program.loads, arrays[:n_loads], strict=True)),
            stored=arrays[n_loads:],
            scalars=[scalars.load(column).convert(self.real) for column in range(program.n_scalars)],
        )

    # One chunk

    def run_chunk(self, chunk: Value, tensor: _Tensor, start: Value, stop: Value) -> None:
        # A block's elements share an exponent, so even a short block must be one vector. Every row has a tail, which
        # would be slow one element at a time. In both cases the tail is a masked vector.
        lanes = BLOCK if self.program.is_blocked else LANES
        tail_lanes = lanes if self.program.is_blocked or self.access.is_constant else 1
        wide_sums = [self.b.constant(0.0, DOUBLE.with_lanes(lanes)) for _ in self.program.sums]
        tail_sums = [self.b.constant(0.0, DOUBLE.with_lanes(tail_lanes)) for _ in self.program.sums]
        run = self.run_range if self.access.is_constant is None else self.run_rows
        wide_sums, tail_sums = run(tensor, start, stop, (lanes, tail_lanes), (wide_sums, tail_sums))

        partials = Memory(self.b.arguments["partials"], DOUBLE).starting_at(chunk * len(self.program.sums))
        for column, (tail, wide) in enumerate(zip(tail_sums, wide_sums, strict=True)):
            terms = [vector.lane(lane) for vector in (tail, wide) for lane in range(vector.lanes)]
            partials.store(column, sum(terms[1:], start=terms[0]))

    def run_rows(self, tensor: _Tensor, start: Value, stop: Value, lanes: tuple[int, int], sums: _Sums) -> _Sums:
        """The parts of rows that lie in a chunk, which counts elements row by row."""
        b, is_constant = self.b, self.access.is_constant or ()
        table = Memory(b.arguments["places"], I64).starting_at(len(is_constant))
        length, n_inner = table.load(0), table.load(1)
        with b.loop("row"):
            position = b.carry(start)
            wide = [b.carry(total) for total in sums[0]]
            tail = [b.carry(total) for total in sums[1]]
            b.leave_unless(position.value < stop)
            row = position.value.unsigned_divide(length)
            outer = row.unsigned_divide(n_inner)
            inner, first = row - outer * n_inner, position.value - row * length
            end = length.minimum(first + (stop - position.value))
            arrays = []
            for column, array in enumerate([*tensor.loaded.values(), *tensor.stored]):
                offset = outer * table.load(2 + 2 * column) + inner * table.load(3 + 2 * column)
                memory = array.memory.viewed_as(I8).starting_at(offset).viewed_as(array.memory.element)
                arrays.append(array._replace(memory=memory, is_constant=is_constant[column]))
            n_loads = len(tensor.loaded)
            loaded = dict(zip(tensor.loaded, arrays[:n_loads], strict=True))
            in_row = tensor._replace(loaded=loaded, stored=arrays[n_loads:])
            so_far = [total.value for total in wide], [total.value for total in tail]
            new_wide, new_tail = self.run_range(in_row, first, end, lanes, so_far)
            for total, new in zip(wide + tail, new_wide + new_tail, strict=True):
                total.next = new
            position.next = position.value + (end - first)
        return so_far

    def run_range(self, tensor: _Tensor, start: Value, stop: Value, lanes: tuple[int, int], sums: _Sums) -> _Sums:
        """A loop over whole vectors, and then one over the elements that are left."""
        (wide_lanes, tail_lanes), (wide_sums, tail_sums) = lanes, sums
        wide_stop = stop - ((stop - start) & (wide_lanes - 1))
        return (
            self.run_elements("wide", tensor, start, wide_stop, wide_lanes, wide_sums),
            self.run_elements("tail", tensor, wide_stop, stop, tail_lanes, tail_sums),
        )

    def run_elements(
        self, name: str, tensor: _Tensor, start: Value, stop: Value, lanes: int, sums: list[Value]
    ) -> list[Value]:
        """One loop over elements. Returns `sums` plus the program's, lane by lane."""
        is_masked = name == "tail" and lanes > 1
        b = self.b
        tensor = tensor._replace(scalars=[scalar.broadcast(lanes) for scalar in tensor.scalars])
        with b.for_range(start, stop, lanes, name) as index:
            mask = b.lane_numbers(lanes) < (stop - index).convert(I32) if is_masked else None
            span = _Span(index, lanes, mask)
            values: list[Value] = []
            for node in self.program.nodes:
                values.append(self.evaluate(node, values, tensor, span))
            for array, (_, position) in zip(tensor.stored, self.program.stores, strict=True):
                self.store(array, span, values[position])
            totals = []
            for (_, left, right), so_far in zip(self.program.sums, sums, strict=True):
                total = b.carry(so_far)
                product = values[left].convert(DOUBLE) * values[right].convert(DOUBLE)
                total.next = total.value + span.zero_missing_lanes(product)
                totals.append(total.value)
        return totals

    def evaluate(self, node: Node, values: list[Value], tensor: _Tensor, span: _Span) -> Value:
        """What a whole block shares stays a scalar, until it meets a vector."""
        op, *operands = node
        if op == "load":
            return self.load(tensor.loaded[operands[0]], span)
        if op == "scalar":
            return tensor.scalars[operands[0]]
        if op == "word":
            return self.b.constant(operands[0], WORD)
        if op == "index":
            first = span.start.convert(WORD) & (INDEX_PERIOD - 1)
            return first + self.b.lane_numbers(span.lanes)
        if op == "block_max":
            return span.zero_missing_lanes(values[operands[0]]).largest_lane()
        return lower(op, [values[position] for position in operands], self.real, uses_vector_math=True)

    def load(self, array: _Array, span: _Span) -> Value:
        if array.is_per_block:
            return from_stored(array.memory.load(span.start.unsigned_divide(BLOCK)), array.dtype, self.real)
        if array.is_constant:
            return from_stored(array.memory.load(), array.dtype, self.real)
        elements = array.memory.starting_at(span.start)
        if span.lanes > 1 and span.mask is None:
            for offset in range(0, span.lanes * BYTES[array.dtype], _CACHE_LINE_BYTES):
                elements.viewed_as(I8).prefetch(PREFETCH_BYTES + offset)
        return from_stored(elements.load(0, span.lanes, span.mask), array.dtype, self.real)

    def store(self, array: _Array, span: _Span, value: Value) -> None:
        element = to_stored(value, array.dtype)
        if array.is_per_block:
            array.memory.store(span.start.unsigned_divide(BLOCK), element)
        elif self.access.streams and span.mask is None and span.lanes * BYTES[array.dtype] >= _LEAST_STREAMED_BYTES:
            array.memory.stream(span.start, element, span.lanes)
        else:
            array.memory.store(span.start, element, span.lanes, span.mask)
