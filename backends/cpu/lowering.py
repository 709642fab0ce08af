"""The instructions for each operation of a program. Every native loop takes them from here.

Leaves, and the operations that depend on an element's place or on its neighbours, are left to the loop.
"""

import operator
from collections.abc import Callable, Sequence

from trackopt.backends.cpu import jit
from trackopt.backends.cpu.builder import DOUBLE, FLOAT, I32, Type, Value
from trackopt.backends.cpu.vector_math import vector_call
from trackopt.backends.ir.trace import LIBM, LIBM_BINARY

WORD = I32  # what codecs compute with


def _where(condition: Value, if_true: Value, if_false: Value) -> Value:
    return condition.builder.select(condition, if_true, if_false)


_OPERATIONS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "abs": Value.abs,
    "sqrt": Value.sqrt,
    "floor": Value.floor,
    "ceil": Value.ceil,
    "copysign": Value.copysign,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": Value.equals,
    "not_equal": Value.differs_from,
    "logical_and": operator.and_,
    "logical_or": operator.or_,
    "logical_xor": operator.xor,
    "where": _where,
    "word_add": operator.add,
    "word_subtract": operator.sub,
    "word_multiply": operator.mul,
    "word_and": operator.and_,
    "word_or": operator.or_,
    "word_left": operator.lshift,
    "word_right": operator.rshift,
    "word_maximum": Value.maximum,
    "word_minimum": Value.minimum,
    "word_less": operator.lt,
    "word_where": _where,
    "whole": lambda real: real.convert(WORD),
    "bits": lambda real: real.convert(FLOAT).reinterpret(WORD),
}


def lower(op: str, operands: Sequence[Value], real: Type, uses_vector_math: bool = False) -> Value:
    """The result has the lanes of the widest operand. `real` is the float that the program computes in."""
    if op in _OPERATIONS:
        return _OPERATIONS[op](*operands)
    if op == "real":
        return operands[0].reinterpret(FLOAT).convert(real)
    if op in LIBM or op in LIBM_BINARY:
        result = vector_call(op, operands) if uses_vector_math else None
        return _call_for_each_lane(op, operands) if result is None else result
    raise ValueError(f"no instruction is known for {op!r}")


def _call_for_each_lane(name: str, operands: Sequence[Value]) -> Value:
    lanes = max(operand.lanes for operand in operands)
    results = [_call_libm(name, [operand.lane(lane) for operand in operands]) for lane in range(lanes)]
    return operands[0].builder.vector(results)


def _call_libm(name: str, arguments: Sequence[Value]) -> Value:
    b, real = arguments[0].builder, arguments[0].type
    if real == FLOAT and jit.has_symbol(f"{name}f"):
        return b.call(f"{name}f", FLOAT, arguments)
    # A C library may lack a float32 function, as Windows does `hypotf`. LLVM would link it to the address 0.
    return b.call(name, DOUBLE, [argument.convert(DOUBLE) for argument in arguments]).convert(real)
