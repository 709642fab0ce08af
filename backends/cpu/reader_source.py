"""Writes the native half of `reader`, and the record that tells it what to expect.

A record is a row of 64-bit integers:

    the function that describes an array, the number of arrays
    for each array:  its type, device, rank and dtype
        for each of its axes:  the length and the stride
"""

import ctypes
from array import array
from collections.abc import Sequence
from functools import cache

from trackopt.backends.cpu.builder import I1, I8, I32, I64, POINTER, VOID, Memory, Module, field_at
from trackopt.backends.cpu.cpython import call_api, fields_of, return_none, type_of
from trackopt.backends.cpu.dlpack import DESCRIBE, Description

_DESCRIBER, _N_ARRAYS, _FIRST_ARRAY = range(3)
_TYPE, _DEVICE, _RANK, _DTYPE, _FIRST_AXIS = range(5)
_LENGTH, _STRIDE, _AXIS_SIZE = range(3)
_ADDRESS_BYTES = 8
_NUMPY_WRITEABLE = 0x400


class _NumpyArray(ctypes.Structure):
    """What follows the header of an ndarray. NumPy's ABI fixes it."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("rank", ctypes.c_int32),
        ("shape", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),
        ("base", ctypes.c_void_p),
        ("dtype", ctypes.c_void_p),
        ("flags", ctypes.c_int32),
    )


class _NumpyDtype(ctypes.Structure):
    _fields_ = (
        ("scalar_type", ctypes.c_void_p),
        ("identity", ctypes.c_int64),  # its kind, character, byte order and number
    )


def record_of(arrays: Sequence[object], describer: int) -> bytes:
    """It holds the addresses of the arrays' types, which the caller must keep alive."""
    describe, described = DESCRIBE(describer), Description()
    record = array("q", (describer, len(arrays)))
    for one in arrays:
        describe(one, described)
        record.extend((id(type(one)), described.device, described.rank, described.dtype))
        for axis in range(described.rank):
            record.extend((described.shape[axis], described.strides[axis]))
    return record.tobytes()


@cache
def reader_source() -> str:
    """A module with the functions `read` and `describe_numpy`."""
    module = Module()
    _write_read(module)
    _write_fill_addresses(module)
    _write_describe_numpy(module)
    return module.source()


def _write_read(module: Module) -> None:
    """The builtin. It returns a new reference to bytes or to None, or null with an error set."""
    b = module.function("read", POINTER, {"record": POINTER, "arrays": POINTER})
    arrays, null = b.arguments["arrays"], b.constant(0, POINTER)
    record = Memory(call_api(b, "PyBytes_AsString", POINTER, b.arguments["record"]), I64)

    n_arrays = call_api(b, "PyList_Size", I64, arrays)
    b.return_if(n_arrays < 0, null)  # it is not a list
    with b.only_if(n_arrays.differs_from(record.load(_N_ARRAYS))):
        return_none(b)

    result = call_api(b, "PyBytes_FromStringAndSize", POINTER, null, n_arrays * _ADDRESS_BYTES)
    b.return_if(result.equals(null), null)
    addresses = call_api(b, "PyBytes_AsString", POINTER, result)
    b.return_if(b.call("fill_addresses", I1, [record.start, arrays, addresses]), result)

    call_api(b, "PyErr_Clear", VOID)  # torch cannot describe a tensor without strides or memory
    call_api(b, "Py_DecRef", VOID, result)
    return_none(b)


def _write_fill_addresses(module: Module) -> None:
    """Returns whether all the arrays are as the record says. If they are not, an error may be set."""
    b = module.function("fill_addresses", I1, {"record": POINTER, "arrays": POINTER, "addresses": POINTER})
    record, addresses = Memory(b.arguments["record"], I64), Memory(b.arguments["addresses"], I64)
    describe = record.viewed_as(POINTER).load(_DESCRIBER)
    described = b.allocate(I8, ctypes.sizeof(Description)).start
    first_array = record.address(_FIRST_ARRAY)

    with b.for_range(0, record.load(_N_ARRAYS), name="array") as position:
        cursor = b.carry(first_array)
        expected = Memory(cursor.value, I64)
        one = call_api(b, "PyList_GetItem", POINTER, b.arguments["arrays"], position)  # a borrowed reference
        b.return_if(one.equals(0), False)  # another thread has shortened the list
        # The type comes first, because a describer takes it on trust.
        b.return_if(type_of(one).differs_from(expected.viewed_as(POINTER).load(_TYPE)), False)
        b.return_if(b.call(describe, I32, [one, described]).differs_from(0), False)

        device = field_at(described, Description.device.offset, I64).load()
        rank = field_at(described, Description.rank.offset, I32).load().convert(I64)
        dtype = field_at(described, Description.dtype.offset, I32).load().convert(I64)
        for found, place in ((device, _DEVICE), (rank, _RANK), (dtype, _DTYPE)):
            b.return_if(found.differs_from(expected.load(place)), False)

        shape = Memory(field_at(described, Description.shape.offset, POINTER).load(), I64)
        strides = Memory(field_at(described, Description.strides.offset, POINTER).load(), I64)
        expected_axes = expected.starting_at(_FIRST_AXIS)
        with b.for_range(0, rank, name="axis") as axis:
            expected_axis = expected_axes.starting_at(axis * _AXIS_SIZE)
            b.return_if(shape.load(axis).differs_from(expected_axis.load(_LENGTH)), False)
            b.return_if(strides.load(axis).differs_from(expected_axis.load(_STRIDE)), False)

        data = field_at(described, Description.data.offset, I64).load()
        addresses.store(position, data + field_at(described, Description.byte_offset.offset, I64).load())
        cursor.next = expected_axes.address(rank * _AXIS_SIZE)
    b.return_(True)


def _write_describe_numpy(module: Module) -> None:
    """A describer for NumPy, whose descriptions are only ever compared with each other.

    The device stands for the dtype, the dtype for whether the array is writeable, and the strides are in bytes.
    """
    b = module.function("describe_numpy", I32, {"array": POINTER, "described": POINTER})
    fields = fields_of(b.arguments["array"])
    dtype = field_at(fields, _NumpyArray.dtype.offset, POINTER).load()
    values_by_offset = {
        Description.data.offset: field_at(fields, _NumpyArray.data.offset, POINTER).load(),
        Description.device.offset: field_at(fields_of(dtype), _NumpyDtype.identity.offset, I64).load(),
        Description.rank.offset: field_at(fields, _NumpyArray.rank.offset, I32).load(),
        Description.dtype.offset: field_at(fields, _NumpyArray.flags.offset, I32).load() & _NUMPY_WRITEABLE,
        Description.shape.offset: field_at(fields, _NumpyArray.shape.offset, POINTER).load(),
        Description.strides.offset: field_at(fields, _NumpyArray.strides.offset, POINTER).load(),
        Description.byte_offset.offset: b.constant(0, I64),
    }
    for offset, value in values_by_offset.items():
        field_at(b.arguments["described"], offset, value.type).store(0, value)
    b.return_(0)
