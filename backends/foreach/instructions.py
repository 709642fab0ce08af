"""Writes a program as torch operators that allocate nothing, and gives each value a place in scratch memory."""

from collections.abc import Callable
from enum import IntEnum
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from trackopt.backends.arrays.layout import CODES, INDEX_PERIOD
from trackopt.backends.ir.signature import Signature
from trackopt.backends.ir.trace import COMPARISONS, LOGIC, OPERATIONS

Operator = Callable[..., object]  # it takes its operands, and `out`


class Extent(IntEnum):
    """How many values a node has in a batch. The smaller ones broadcast."""

    ONE = 0
    ROWS = 1
    ALL = 2


def _converted(a: Tensor, out: Tensor) -> None:
    out.copy_(a)


def _peak(sizes: Tensor, out: Tensor) -> None:
    """The largest of each row, kept finite and above 0, so that it can be divided by."""
    limits = torch.finfo(out.dtype)
    torch.amax(sizes, 1, keepdim=True, out=out).clamp_(limits.tiny, 1 / limits.tiny)


_OPERATORS: dict[str, Operator] = {
    **{name: getattr(torch, name) for name in OPERATIONS},
    "equal": torch.eq,
    "word_add": torch.add,
    "word_subtract": torch.sub,
    "word_multiply": torch.mul,
    "word_and": torch.bitwise_and,
    "word_or": torch.bitwise_or,
    "word_left": torch.bitwise_left_shift,
    "word_right": torch.bitwise_right_shift,
    "word_maximum": torch.maximum,
    "word_minimum": torch.minimum,
    "word_less": torch.lt,
    "word_where": torch.where,
    "bits": lambda a, out: out.view(torch.float32).copy_(a),
    "real": lambda a, out: out.copy_(a.view(torch.float32)),
    "whole": _converted,
    "copy": _converted,
    "position": lambda out: torch.arange(out.numel(), out=out.view(-1), device=out.device),
    "row_max": lambda a, out: torch.amax(a, 1, keepdim=True, out=out),
    "row_sum": lambda a, out: torch.sum(a, 1, keepdim=True, out=out),
    "peak": _peak,
}
# Values that the kernel supplies for each row: what to add to a position to get the element's index in its tensor,
# and the position at which the row's piece ends.
SHIFT, END = "shift", "end"


class Value(NamedTuple):
    """A node.

    Attributes:
        op: A key of the operators, or, for a value that is supplied, "load", "scalar", "word", `SHIFT` or `END`.
        operands: Earlier values, or which load, scalar or word it is.
    """

    op: str
    operands: tuple[int, ...]
    dtype: torch.dtype
    extent: Extent

    @property
    def operator(self) -> Operator | None:
        return _OPERATORS.get(self.op)


class Instructions(NamedTuple):
    """A program for one batch.

    Attributes:
        loads: The value that each loaded array becomes.
        stores: The value of each stored array.
        sums: Three values for each sum. In each row, their product is that row's part of the sum.
        registers: For each value with an element at every position, its place among `n_registers` such arrays.
    """

    values: list[Value]
    loads: list[int]
    stores: list[int]
    sums: list[int]
    registers: dict[int, int]
    n_registers: int


class _Writer:
    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self.real = torch.float64 if signature.double else torch.float32
        self.positions: dict[Value, int] = {}
        self.values: list[Value] = []

    def add(self, op: str, operands: tuple[int, ...], dtype: torch.dtype, extent: Extent | None = None) -> int:
        if extent is None:
            extent = max(self.values[operand].extent for operand in operands)
        value = Value(op, operands, dtype, extent)
        if value not in self.positions:
            self.positions[value] = len(self.values)
            self.values.append(value)
        return self.positions[value]

    def load(self, place: int) -> int:
        dtype = torch.int32 if self.signature.loads[place] in CODES else self.real
        return self.add("load", (place,), dtype, Extent.ROWS if self.signature.per_block[place] else Extent.ALL)

    def word(self, number: int) -> int:
        return self.add("word", (number,), torch.int32, Extent.ONE)

    def position(self) -> int:
        return self.add("position", (), torch.int32, Extent.ALL)

    def supplied(self, name: str) -> int:
        """`SHIFT` or `END`."""
        return self.add(name, (), torch.int32, Extent.ROWS)

    def without_padding(self, value: int) -> int:
        dtype = self.values[value].dtype
        is_inside = self.add("word_less", (self.position(), self.supplied(END)), torch.bool)
        zero = self.add("copy", (self.word(0),), dtype)
        return self.add("where", (is_inside, value, zero), dtype)

    def node(self, op: str, operands: tuple[int, ...]) -> int:
        if op == "index":
            moved = self.add("word_add", (self.position(), self.supplied(SHIFT)), torch.int32)
            return self.add("word_and", (moved, self.word(INDEX_PERIOD - 1)), torch.int32)
        if op == "block_max":
            return self.add("row_max", (self.without_padding(*operands),), torch.int32, Extent.ROWS)
        if op in (*COMPARISONS, *LOGIC, "word_less"):
            return self.add(op, operands, torch.bool)
        gives_word = op.startswith("word_") or op in ("bits", "whole")
        return self.add(op, operands, torch.int32 if gives_word else self.real)

    def sum_of(self, factors: list[int]) -> list[int]:
        """Each factor is scaled to 1 in each row, so that float32 neither overflows nor underflows."""
        inside = list(map(self.without_padding, factors))
        peaks = [self.add("peak", (self.add("abs", (own,), self.real),), self.real, Extent.ROWS) for own in inside]
        scaled = [self.add("divide", pair, self.real) for pair in zip(inside, peaks, strict=True)]
        product = self.add("multiply", tuple(scaled), self.real)
        return [*peaks, self.add("row_sum", (product,), self.real, Extent.ROWS)]

    def stored(self, value: int, is_per_block: bool) -> int:
        extent = Extent.ROWS if is_per_block else Extent.ALL
        has_extent = self.values[value].extent == extent
        return value if has_extent else self.add("copy", (value,), self.values[value].dtype, extent)


@cache
def instructions_for(signature: Signature, is_per_tensor: bool) -> Instructions:
    program, writer = signature.program, _Writer(signature)
    loads = [writer.load(place) for place in range(len(program.loads))]
    of_node: list[int] = []
    for op, *operands in program.nodes:
        if op == "load":
            of_node.append(loads[program.loads.index(operands[0])])
        elif op == "scalar":
            of_node.append(writer.add(op, tuple(operands), writer.real, Extent.ROWS if is_per_tensor else Extent.ONE))
        elif op == "word":
            of_node.append(writer.word(operands[0]))
        else:
            of_node.append(writer.node(op, tuple(of_node[operand] for operand in operands)))
    per_block = signature.per_block[len(loads) :]
    stores = [writer.stored(of_node[node], own) for (_, node), own in zip(program.stores, per_block, strict=True)]
    sums = [value for _, a, b in program.sums for value in writer.sum_of([of_node[a], of_node[b]])]
    return Instructions(writer.values, loads, stores, sums, *_registers(writer.values, stores))


def _registers(values: list[Value], results: list[int]) -> tuple[dict[int, int], int]:
    """Each value's register, and the number of registers.

    A value takes a register that is no longer needed. That may be its own operand's, if the two have the same dtype.
    """
    last_reader = {operand: at for at, value in enumerate(values) if value.operator for operand in value.operands}
    last_reader |= dict.fromkeys(results, len(values))
    registers: dict[int, int] = {}
    free: list[int] = []
    n_registers = 0
    for at, value in enumerate(values):
        operands = dict.fromkeys(value.operands if value.operator else ())
        ending = [operand for operand in operands if operand in registers and last_reader[operand] == at]
        free += [registers[operand] for operand in ending if values[operand].dtype == value.dtype]
        if value.extent == Extent.ALL:
            registers[at] = free.pop() if free else n_registers
            n_registers = max(n_registers, registers[at] + 1)
        free += [registers[operand] for operand in ending if values[operand].dtype != value.dtype]
    return registers, n_registers
