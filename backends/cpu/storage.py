"""Converts between the elements that arrays store and the floats and words that programs compute with."""

from trackopt.backends.arrays.layout import CODES
from trackopt.backends.cpu.builder import DOUBLE, FLOAT, HALF, I8, I16, Type, Value
from trackopt.backends.cpu.lowering import WORD

ELEMENT_TYPES = {
    "float64": DOUBLE,
    "float32": FLOAT,
    "float16": HALF,
    "bfloat16": I16,  # the upper half of a float32
    "int16": I16,
    "int8": I8,
    "uint8": I8,
}


def from_stored(element: Value, dtype: str, real: Type) -> Value:
    """A word for a code, and otherwise a float of the type `real`."""
    if dtype == "uint8":
        return element.zero_extend(WORD)
    if dtype in CODES:
        return element.convert(WORD)
    if dtype == "bfloat16":
        element = (element.zero_extend(WORD) << 16).reinterpret(FLOAT)
    return element.convert(real)


def to_stored(value: Value, dtype: str) -> Value:
    if dtype == "bfloat16":  # the codec has rounded it
        value = value.convert(FLOAT).reinterpret(WORD).unsigned_shift_right(16)
    return value.convert(ELEMENT_TYPES[dtype])
