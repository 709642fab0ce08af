"""Checks the layouts of many arrays and reads their addresses in one native call.

With thousands of small tensors, asking each through Python takes longer than stepping it. This asks torch
through DLPack's C exchange API, and reads NumPy's own C struct.
"""

from array import array
from collections.abc import Callable, Sequence

from trackopt.backends.arrays.adapter import Adapter, Array
from trackopt.backends.cpu import cpython, jit
from trackopt.backends.cpu.dlpack import describer
from trackopt.backends.cpu.reader_source import reader_source, record_of

AddressReader = Callable[[list[Array]], bytes | None]


def reader_of(adapter: Adapter, arrays: Sequence[Array]) -> AddressReader:
    """A function that gives the addresses of a list of arrays like these, as native 64-bit integers.

    It gives None if the list's length differs, or an object's exact type, dtype, shape, strides or device, or whether
    it is writeable. It holds no reference to an array.
    """
    if adapter.name == "numpy":
        return _native_reader(arrays, jit.function_address(reader_source(), "describe_numpy", optimise=False))
    kind: type = type(arrays[0])
    describe = describer(kind) if adapter.name == "torch" and adapter.why_no_kernel(arrays) is None else None
    if describe is None:
        return _python_reader(adapter, arrays)
    read = _native_reader(arrays, describe)
    # DLPack does not show torch's lazy negation. Only the imaginary part of a conjugate has that, and it never has a
    # stride of 1, so only tensors without one need to be asked.
    doubtful = [position for position, tensor in enumerate(arrays) if 1 not in tensor.stride()]
    return _refusing_negated(read, doubtful) if doubtful else read


def _native_reader(arrays: Sequence[Array], describe: int) -> AddressReader:
    read = jit.function_address(reader_source(), "read", optimise=False)
    types = set(map(type, arrays))  # a new type could take the address of a freed one
    return cpython.builtin("read_addresses", read, record_of(arrays, describe), keep_alive=types)


def _refusing_negated(read: AddressReader, positions: list[int]) -> AddressReader:
    def read_unless_negated(tensors: list[Array]) -> bytes | None:
        addresses = read(tensors)
        if addresses is None or any(tensors[position].is_neg() for position in positions):
            return None
        return addresses

    return read_unless_negated


def _python_reader(adapter: Adapter, arrays: Sequence[Array]) -> AddressReader:
    read = adapter.reader(arrays)

    def read_and_pack(others: list[Array]) -> bytes | None:
        addresses = read(others)
        return None if addresses is None else array("Q", addresses).tobytes()

    return read_and_pack
