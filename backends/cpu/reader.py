"""Checks the layouts of many arrays and reads their addresses in one native call.

With thousands of small tensors, asking each through Python takes longer than stepping it. This asks torch
through DLPack's C exchange API, which needs no copy, synchronisation or Python object, and reads NumPy's own C struct.
"""

import ctypes
from array import array
from collections.abc import Sequence
from functools import cache
from typing import Any

from trackopt.backends.arrays.adapter import Adapter, Reader
from trackopt.backends.cpu.jit import compile_function

ATTRIBUTE = "__dlpack_c_exchange_api__"


class _Api(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("others", ctypes.c_void_p * 4),
        ("describe", ctypes.c_void_p),
    )


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int64),
        ("rank", ctypes.c_int32),
        ("dtype", ctypes.c_int32),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("offset", ctypes.c_uint64),
    )


# `expected` has a record for each array: device, rank, dtype, and then each axis's length and stride.
_SOURCE = """
%Tensor = type { i64, i64, i32, i32, ptr, ptr, i64 }

define i32 @read(ptr %list, i64 %n, ptr %item, ptr %describe, ptr %expected, ptr %addresses) {
entry:
  %described = alloca %Tensor
  br label %next
next:
  %i = phi i64 [0, %entry], [%i.next, %same]
  %record = phi ptr [%expected, %entry], [%pair, %same]
  %left = icmp slt i64 %i, %n
  br i1 %left, label %ask, label %yes
ask:
  %array = call ptr %item(ptr %list, i64 %i)
  %status = call i32 %describe(ptr %array, ptr %described)
  %failed = icmp ne i32 %status, 0
  br i1 %failed, label %no, label %kind
kind:
  %tensor = load %Tensor, ptr %described
  %device = extractvalue %Tensor %tensor, 1
  %rank.32 = extractvalue %Tensor %tensor, 2
  %dtype.32 = extractvalue %Tensor %tensor, 3
  %shape = extractvalue %Tensor %tensor, 4
  %strides = extractvalue %Tensor %tensor, 5
  %rank = sext i32 %rank.32 to i64
  %dtype = sext i32 %dtype.32 to i64
  %head.0 = insertelement <3 x i64> poison, i64 %device, i32 0
  %head.1 = insertelement <3 x i64> %head.0, i64 %rank, i32 1
  %head = insertelement <3 x i64> %head.1, i64 %dtype, i32 2
  %head.known = load <3 x i64>, ptr %record, align 1
  %head.equal = icmp eq <3 x i64> %head, %head.known
  %head.same = call i1 @llvm.vector.reduce.and.v3i1(<3 x i1> %head.equal)
  %pairs = getelementptr i64, ptr %record, i64 3
  br i1 %head.same, label %axes, label %no
axes:
  %axis = phi i64 [0, %kind], [%axis.next, %compare]
  %pair = getelementptr [2 x i64], ptr %pairs, i64 %axis
  %more = icmp slt i64 %axis, %rank
  br i1 %more, label %compare, label %same
compare:
  %length.at = getelementptr i64, ptr %shape, i64 %axis
  %stride.at = getelementptr i64, ptr %strides, i64 %axis
  %stride.known.at = getelementptr i64, ptr %pair, i64 1
  %length = load i64, ptr %length.at
  %stride = load i64, ptr %stride.at
  %length.known = load i64, ptr %pair
  %stride.known = load i64, ptr %stride.known.at
  %length.same = icmp eq i64 %length, %length.known
  %stride.same = icmp eq i64 %stride, %stride.known
  %axis.same = and i1 %length.same, %stride.same
  %axis.next = add i64 %axis, 1
  br i1 %axis.same, label %axes, label %no
same:
  %data = extractvalue %Tensor %tensor, 0
  %offset = extractvalue %Tensor %tensor, 6
  %address = add i64 %data, %offset
  %address.at = getelementptr i64, ptr %addresses, i64 %i
  store i64 %address, ptr %address.at
  %i.next = add i64 %i, 1
  br label %next
yes:
  ret i32 1
no:
  ret i32 0
}

declare i1 @llvm.vector.reduce.and.v3i1(<3 x i1>)
"""
# Describes an array as DLPack would, but with its dtype's kind, byte order and number for the device, whether it is
# writeable for the dtype, and strides in bytes. NumPy's ABI fixes where these lie, behind the object's header.
_NUMPY_SOURCE = """
%Array = type {{ ptr, i32, ptr, ptr, ptr, ptr, i32 }}

define i32 @describe(ptr %object, ptr %described) {{
  %fields = getelementptr i8, ptr %object, i64 {header}
  %array = load %Array, ptr %fields
  %data = extractvalue %Array %array, 0
  %rank = extractvalue %Array %array, 1
  %shape = extractvalue %Array %array, 2
  %strides = extractvalue %Array %array, 3
  %dtype = extractvalue %Array %array, 5
  %flags = extractvalue %Array %array, 6
  %dtype.fields = getelementptr i8, ptr %dtype, i64 {header}
  %kind.at = getelementptr ptr, ptr %dtype.fields, i64 1
  %kind = load i64, ptr %kind.at
  %writeable = and i32 %flags, 1024
  %t.0 = insertvalue {tensor} zeroinitializer, ptr %data, 0
  %t.1 = insertvalue {tensor} %t.0, i64 %kind, 1
  %t.2 = insertvalue {tensor} %t.1, i32 %rank, 2
  %t.3 = insertvalue {tensor} %t.2, i32 %writeable, 3
  %t.4 = insertvalue {tensor} %t.3, ptr %shape, 4
  %t.5 = insertvalue {tensor} %t.4, ptr %strides, 5
  store {tensor} %t.5, ptr %described
  ret i32 0
}}
""".format(header=object.__basicsize__, tensor="{ ptr, i64, i32, i32, ptr, ptr, i64 }")
_POINTER = ctypes.c_void_p
# These prototypes keep the GIL, and raise the error that a failed description sets.
_READ = ctypes.PYFUNCTYPE(ctypes.c_int32, ctypes.py_object, ctypes.c_int64, _POINTER, _POINTER, _POINTER, _POINTER)
_DESCRIBE = ctypes.PYFUNCTYPE(ctypes.c_int32, ctypes.py_object, ctypes.POINTER(_Tensor))
_UNWRAP = ctypes.PYFUNCTYPE(_POINTER, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
_LIST_ITEM = ctypes.cast(ctypes.pythonapi.PyList_GetItem, _POINTER).value


@cache
def describer(kind: type) -> int | None:
    """The address of the library's function that describes an array, if it has version 1 of the API."""
    if not hasattr(kind, ATTRIBUTE):
        return None
    api = _Api.from_address(_UNWRAP(getattr(kind, ATTRIBUTE), b"dlpack_exchange_api"))
    return api.describe if api.major == 1 else None


@cache
def _read() -> Any:
    return compile_function(_SOURCE, "read", _READ)


@cache
def _numpy_describer() -> Any:
    return compile_function(_NUMPY_SOURCE, "describe", _DESCRIBE)


def reader_of(adapter: Adapter, arrays: Sequence[Any]) -> Reader:
    """As `adapter.reader`, but native for NumPy, and for a torch that is new enough."""
    if adapter.name == "numpy":
        return _Reader(ctypes.cast(_numpy_describer(), _POINTER).value or 0, arrays, []).addresses
    kind: type = type(arrays[0])
    describe = describer(kind) if adapter.name == "torch" else None
    if describe is None:
        return adapter.reader(arrays)
    # DLPack does not show lazy negation. Only a conjugate's imaginary part has it, and never a stride of 1.
    return _Reader(describe, arrays, [i for i, one in enumerate(arrays) if 1 not in one.stride()]).addresses


class _Reader:
    def __init__(self, describe: int, arrays: Sequence[Any], doubtful: list[int]) -> None:
        self.read, self.describe, self.kinds = _read(), describe, list(map(type, arrays))
        expected, tensor, ask = array("q"), _Tensor(), _DESCRIBE(describe)
        for one in arrays:
            ask(one, tensor)
            expected.extend((tensor.device, tensor.rank, tensor.dtype))
            expected.extend(n for axis in range(tensor.rank) for n in (tensor.shape[axis], tensor.strides[axis]))
        self.expected, self.blank = expected.tobytes(), array("Q", bytes(8 * len(arrays)))
        self.doubtful = doubtful

    def addresses(self, arrays: list[Any]) -> list[int] | None:
        if list(map(type, arrays)) != self.kinds:  # the library takes the type on trust
            return None
        addresses = self.blank[:]
        try:
            fits = self.read(arrays, len(arrays), _LIST_ITEM, self.describe, self.expected, addresses.buffer_info()[0])
        except (BufferError, RuntimeError):  # an array without strides or memory
            return None
        if not fits or (self.doubtful and any(arrays[i].is_neg() for i in self.doubtful)):
            return None
        return addresses.tolist()
