"""Calls the C library's functions on vectors, through glibc's libmvec where it has them.

Those are about ten times as fast as a call for each lane, and within 4 units in the last place.
"""

from collections.abc import Sequence

from trackopt.backends.cpu import jit
from trackopt.backends.cpu.builder import FLOAT, Value

# By the feature that it needs, the letter of each instruction set in a function's name, and the bits of its vectors
_INSTRUCTION_SETS = {"avx512dq": ("e", 512), "avx2": ("d", 256), "sse2": ("b", 128), "neon": ("n", 128)}


def vector_call(name: str, operands: Sequence[Value]) -> Value | None:
    """None if there is no such function.

    A single value goes through the vector function too, so that no result depends on where it lies in its array.
    """
    real = operands[0].type.with_lanes(1)
    available = [found for feature, found in _INSTRUCTION_SETS.items() if jit.cpu_features().get(feature)]
    if not available:
        return None
    letter, bits = available[0]
    width = bits // real.bits
    scalar_name = f"{name}f" if real == FLOAT else name
    symbol = f"_ZGV{letter}N{width}{'v' * len(operands)}_{scalar_name}"  # as the vector function ABI spells it
    if not (jit.load_library("libmvec.so.1") and jit.has_symbol(symbol)):
        return None
    b, lanes = operands[0].builder, max(operand.lanes for operand in operands)
    wide = [operand.broadcast(max(lanes, width)) for operand in operands]
    parts = [
        b.call(symbol, real.with_lanes(width), [operand.some_lanes(first, width) for operand in wide])
        for first in range(0, max(lanes, width), width)
    ]
    return parts[0].lane(0) if lanes == 1 else b.joined(parts)
