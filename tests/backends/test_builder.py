"""The LLVM builder: small functions, compiled and held to Python."""

import ctypes
import math
from ctypes import c_double, c_int64, c_void_p

import numpy as np
import pytest

from trackopt.backends.cpu import jit
from trackopt.backends.cpu.builder import DOUBLE, FLOAT, HALF, I8, I32, I64, POINTER, VOID, Memory, Module

C_TYPES = {VOID: None, I64: c_int64, DOUBLE: c_double, POINTER: c_void_p}


def begin(result, **parameters):
    b = Module().function("function", result, parameters)
    return b, *b.arguments.values()


def compiled(b):
    parameters = [C_TYPES[argument.type] for argument in b.arguments.values()]
    return jit.compile_function(b.module.source(), b.name, ctypes.CFUNCTYPE(C_TYPES[b.result], *parameters))


def test_carried_values_advance_together():
    b, n = begin(I64, n=I64)
    with b.for_range(0, n):
        present, following = b.carry(b.constant(0, I64)), b.carry(b.constant(1, I64))
        present.next, following.next = following.value, present.value + following.value
    b.return_(present.value)
    assert list(map(compiled(b), range(-1, 8))) == [0, 0, 1, 1, 2, 3, 5, 8, 13]


def test_a_branch_in_nested_loops_gives_its_result_or_the_default():
    b, n = begin(I64, n=I64)
    with b.for_range(0, n) as i:
        total = b.carry(b.constant(0, I64))
        with b.only_if((i & 1).equals(1)) as is_odd, b.for_range(0, i, 2) as j:
            inner = b.carry(b.constant(0, I64))
            inner.next = inner.value + j
        total.next = is_odd.result(inner.value, otherwise=100) + total.value
    b.return_(total.value)
    assert compiled(b)(9) == sum(sum(range(0, i, 2)) if i % 2 else 100 for i in range(9))


def test_an_early_return_leaves_the_loop():
    b, start, n = begin(I64, start=POINTER, n=I64)
    with b.for_range(0, n) as i:
        b.return_if(Memory(start, DOUBLE).load(i) < 0.0, i)
    b.return_(-1)
    numbers = np.array([1.0, math.nan, -2.0, -3.0])
    assert [compiled(b)(numbers.ctypes.data, n) for n in (2, 4)] == [-1, 2]


def test_a_mask_keeps_a_vector_within_its_array():
    b, start, n = begin(VOID, start=POINTER, n=I64)
    memory, mask = Memory(start, FLOAT), b.lane_numbers(8) < n.convert(I32)
    memory.store(0, memory.load(0, 8, mask) * 2.0, 8, mask)
    b.return_()
    numbers = np.ones(8, np.float32)
    compiled(b)(numbers.ctypes.data, 3)
    assert numbers.tolist() == [2, 2, 2, 1, 1, 1, 1, 1]


@pytest.mark.parametrize(("kind", "dtype"), [(FLOAT, np.float32), (DOUBLE, np.float64)])
@pytest.mark.parametrize("number", [0.1, -0.0, 1e-40, -math.inf])
def test_constants_round_as_numpys_do(kind, dtype, number):
    (b,) = begin(DOUBLE)
    b.return_(b.constant(number, kind.with_lanes(4)).lane(3).convert(DOUBLE))
    assert compiled(b)().hex() == float(dtype(number)).hex()


def test_integers_are_signed_unless_extended_with_zeros():
    b, n = begin(I64, n=I64)
    byte = n.convert(I8)
    b.return_(byte.convert(I64) * 1000 + byte.zero_extend(I64))
    assert compiled(b)(0x1FF) == -1000 + 255


def test_an_atomic_addition_returns_the_old_value():
    b, start = begin(I64, start=POINTER)
    counters = Memory(start, I64)
    b.return_(counters.atomic_add(1, 5, "release") * 100 + counters.atomic_load(1, "acquire"))
    numbers = np.array([0, 7])
    assert compiled(b)(numbers.ctypes.data) == 712 and numbers.tolist() == [0, 12]


def test_a_product_and_a_sum_round_apart_unless_they_may_fuse():
    b, x, y = begin(DOUBLE, x=DOUBLE, y=DOUBLE)
    b.return_(x * x + y)
    near_one = 1 + 2**-30
    assert compiled(b)(near_one, -(near_one * near_one)) == 0


def test_mistakes_of_type_are_refused_where_they_are_made():
    b, real, integer, start = begin(VOID, real=DOUBLE, integer=I64, start=POINTER)
    with pytest.raises(TypeError, match="expected double, not i64"):
        real + integer
    with pytest.raises(TypeError, match=r"0\.5 is no i64"):
        integer * 0.5
    with pytest.raises(TypeError, match="expected half, not double"):
        Memory(start, HALF).store(0, real)
    with pytest.raises(TypeError, match="cannot be spread over 8 lanes"):
        real.broadcast(4) + real.broadcast(8)
    with pytest.raises(TypeError, match="not known until the code runs"):
        bool(integer < b.constant(3, I64))
