"""Writes the function that XLA calls, which runs a dense kernel on one tensor and on XLA's own threads.

Its arguments are the arrays of `argument_columns`, and last a vector with the program's scalars and a flag that skips
the step. Its results are the arrays that the program stores.
"""

import ctypes

from trackopt.backends.cpu.builder import (
    DOUBLE,
    FLOAT,
    I32,
    I64,
    POINTER,
    VOID,
    Builder,
    Memory,
    Module,
    Value,
    field_at,
)
from trackopt.backends.cpu.kernels import VALUES_PER_THREAD
from trackopt.backends.cpu.source import CHUNK
from trackopt.backends.ir.signature import Signature
from trackopt.backends.ir.trace import Program
from trackopt.backends.xla import interface
from trackopt.backends.xla.interface import Api, Buffer, Buffers, CallFrame, Extension, Metadata, Version

# A job is a row of 64-bit words. A helper may start after the handler has returned, so it is on the heap, and the last
# of its users frees it. After these come the places, the addresses and the scalars.
_USERS, _COUNTERS, _CHUNKS, _PLACES = 0, 1, 3, 7


def argument_columns(program: Program) -> list[str]:
    """First those that are stored, each of which XLA may overwrite with the result at the same position."""
    return list(dict.fromkeys([*dict(program.stores), *program.loads]))


def handler_source(signature: Signature, kernel: int) -> str:
    """A module with the functions `handler` and `work`, for the kernel at this address."""
    module, n_operands = Module(), len(signature.loads) + len(signature.stores)
    addresses_at, scalars_at = _PLACES + n_operands, _PLACES + 2 * n_operands
    _write_work(module, kernel, addresses_at, scalars_at)

    b = module.function("handler", POINTER, {"frame": POINTER})
    frame, program = b.arguments["frame"], signature.program
    _report_version_if_asked(b, frame)
    n_words, word_bytes = b.constant(scalars_at + program.n_scalars, I64), b.constant(8, I64)
    job = Memory(b.call("calloc", POINTER, [n_words, word_bytes]), I64)
    columns = argument_columns(program)
    buffers = [_buffer(frame, CallFrame.args.offset, columns.index(name)) for name in program.loads]
    buffers += [_buffer(frame, CallFrame.rets.offset, position) for position in range(len(program.stores))]
    for position, buffer in enumerate(buffers):
        job.store(_PLACES + position, position)
        job.store(addresses_at + position, field_at(buffer, Buffer.data.offset, I64).load())
    vector = field_at(_buffer(frame, CallFrame.args.offset, len(columns)), Buffer.data.offset, POINTER).load()
    scalars = Memory(vector, DOUBLE if signature.double else FLOAT)
    for position in range(program.n_scalars):
        job.viewed_as(DOUBLE).store(scalars_at + position, scalars.load(position).convert(DOUBLE))

    size = _size_of(b, buffers[signature.per_block.index(False)])
    skip_flag = scalars.load(program.n_scalars)
    size = b.select(skip_flag.equals(0.0), size, 0)
    chunks: list[Value | int] = [1, 0, (size + (CHUNK - 1)).unsigned_divide(CHUNK), size]  # as `Chunks.table`
    for position, word in enumerate(chunks):
        job.store(_CHUNKS + position, word)
    job.store(_USERS, 1)
    _start_helpers(b, frame, job, size.unsigned_divide(VALUES_PER_THREAD))
    b.call("work", VOID, [job.start])
    b.return_(0)
    return module.source()


def _write_work(module: Module, kernel: int, addresses_at: int, scalars_at: int) -> None:
    b = module.function("work", VOID, {"job": POINTER})
    job = Memory(b.arguments["job"], I64)
    tables = [job.address(at) for at in (_CHUNKS, _PLACES, addresses_at, scalars_at)]
    no_stride, no_sums = b.constant(0, I64), b.constant(0, POINTER)
    b.call(b.constant(kernel, POINTER), VOID, [*tables, no_stride, job.address(_COUNTERS), no_sums])
    with b.only_if(job.atomic_add(_USERS, -1, "acq_rel").equals(1)):
        b.call("free", VOID, [job.start])
    b.return_()


def _buffer(frame: Value, list_offset: int, position: int) -> Value:
    return Memory(field_at(frame, list_offset + Buffers.buffers.offset, POINTER).load(), POINTER).load(position)


def _size_of(b: Builder, buffer: Value) -> Value:
    dims = Memory(field_at(buffer, Buffer.dims.offset, POINTER).load(), I64)
    with b.for_range(0, field_at(buffer, Buffer.rank.offset, I64).load(), name="axis") as axis:
        size = b.carry(b.constant(1, I64))
        size.next = size.value * dims.load(axis)
    return size.value


def _report_version_if_asked(b: Builder, frame: Value) -> None:
    extension = field_at(frame, CallFrame.extension.offset, POINTER).load()
    with b.only_if(extension.differs_from(0)):
        is_asked = field_at(extension, Extension.type.offset, I32).load().equals(interface.METADATA_EXTENSION)
        with b.only_if(is_asked):
            metadata = field_at(extension, Extension.metadata.offset, POINTER).load()
            for field, number in zip((Version.major, Version.minor), interface.version(), strict=True):
                field_at(metadata, Metadata.version.offset + field.offset, I32).store(0, number)
            b.return_(0)


def _start_helpers(b: Builder, frame: Value, job: Memory, most_threads: Value) -> None:
    api, context = (field_at(frame, field.offset, POINTER).load() for field in (CallFrame.api, CallFrame.context))
    n_threads = b.allocate(I64, 1)
    n_threads.store(0, 1)
    _call_xla(b, api, Api.count_threads.offset, [context, n_threads.start])
    with b.for_range(1, n_threads.load().minimum(most_threads), name="helper"):
        job.atomic_add(_USERS, 1, "acq_rel")
        has_failed = _call_xla(b, api, Api.schedule.offset, [context, b.address_of("work"), job.start])
        with b.only_if(has_failed):
            job.atomic_add(_USERS, -1, "acq_rel")


def _call_xla(b: Builder, api: Value, offset: int, fields: list[Value]) -> Value:
    """Returns whether it has failed, as it does if the program runs without a pool of threads."""
    error = b.call(field_at(api, offset, POINTER).load(), POINTER, [_arguments_struct(b, fields)])
    with b.only_if(error.differs_from(0)):
        b.call(field_at(api, Api.destroy_error.offset, POINTER).load(), VOID, [_arguments_struct(b, [error])])
    return error.differs_from(0)


def _arguments_struct(b: Builder, pointers: list[Value]) -> Value:
    """Each begins with its own size, and a null pointer to extensions."""
    struct = b.allocate(POINTER, 2 + len(pointers))
    struct.viewed_as(I64).store(0, (2 + len(pointers)) * ctypes.sizeof(ctypes.c_void_p))
    for position, pointer in enumerate([b.constant(0, POINTER), *pointers], 1):
        struct.store(position, pointer)
    return struct.start
