"""Writes LLVM IR from Python expressions. No other file knows its syntax.

    module = Module()
    b = module.function("total", DOUBLE, {"numbers": POINTER, "count": I64})
    numbers = Memory(b.arguments["numbers"], DOUBLE)
    with b.for_range(0, b.arguments["count"]) as i:
        total = b.carry(b.constant(0.0, DOUBLE))
        total.next = total.value + numbers.load(i)
    b.return_(total.value)
    module.source()

The operands of an operation must be of one kind. A Python number takes the kind of the other operands, and a scalar
is spread over the lanes of a vector. Integers are signed, unless a method says otherwise.
"""

import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Literal, NamedTuple, NoReturn, TypeAlias


class Type(NamedTuple):
    """A scalar, or a vector if it has several lanes."""

    kind: str
    bits: int  # of one lane
    is_float: bool = False
    lanes: int = 1

    def __str__(self) -> str:
        return self.kind if self.lanes == 1 else f"<{self.lanes} x {self.kind}>"

    def with_lanes(self, lanes: int) -> "Type":
        return self if lanes == self.lanes else Type(self.kind, self.bits, self.is_float, lanes)

    @property
    def suffix(self) -> str:
        """How the name of an intrinsic spells this type."""
        scalar = f"f{self.bits}" if self.is_float else self.kind
        return scalar if self.lanes == 1 else f"v{self.lanes}{scalar}"


VOID = Type("void", 0)
I1 = Type("i1", 1)
I8 = Type("i8", 8)
I16 = Type("i16", 16)
I32 = Type("i32", 32)
I64 = Type("i64", 64)
HALF = Type("half", 16, is_float=True)
FLOAT = Type("float", 32, is_float=True)
DOUBLE = Type("double", 64, is_float=True)
POINTER = Type("ptr", 64)

Operand: TypeAlias = "Value | int | float"
Index: TypeAlias = "Value | int"
Ordering = Literal["monotonic", "acquire", "release", "acq_rel"]

_STRUCT_FORMATS = {"half": "e", "float": "f", "double": "d"}
_FUSABLE = ("fadd", "fsub", "fmul")


class Value:
    """A register or a constant. Its operators add instructions to its function."""

    __slots__ = ("builder", "is_constant", "text", "type")

    def __init__(self, builder: "Builder", type: Type, text: str, is_constant: bool = False) -> None:
        self.builder = builder
        self.type = type
        self.text = text
        self.is_constant = is_constant

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def __bool__(self) -> NoReturn:
        raise TypeError("a value is not known until the code runs; use only_if or select")

    @property
    def lanes(self) -> int:
        return self.type.lanes

    # Arithmetic

    def __add__(self, other: Operand) -> "Value":
        return self._binary("fadd" if self.type.is_float else "add", other)

    def __sub__(self, other: Operand) -> "Value":
        return self._binary("fsub" if self.type.is_float else "sub", other)

    def __mul__(self, other: Operand) -> "Value":
        return self._binary("fmul" if self.type.is_float else "mul", other)

    def __truediv__(self, other: Operand) -> "Value":
        return self._binary("fdiv", other)

    def __neg__(self) -> "Value":
        return self.builder._emit(self.type, f"fneg {self}")

    def __and__(self, other: Index) -> "Value":
        return self._binary("and", other)

    def __or__(self, other: Index) -> "Value":
        return self._binary("or", other)

    def __xor__(self, other: Index) -> "Value":
        return self._binary("xor", other)

    def __lshift__(self, other: Index) -> "Value":
        return self._binary("shl", other)

    def __rshift__(self, other: Index) -> "Value":
        return self._binary("ashr", other)

    def unsigned_shift_right(self, other: Index) -> "Value":
        return self._binary("lshr", other)

    def unsigned_divide(self, other: Index) -> "Value":
        return self._binary("udiv", other)

    def abs(self) -> "Value":
        return self._intrinsic("fabs")

    def sqrt(self) -> "Value":
        return self._intrinsic("sqrt")

    def floor(self) -> "Value":
        return self._intrinsic("floor")

    def ceil(self) -> "Value":
        return self._intrinsic("ceil")

    def copysign(self, other: Operand) -> "Value":
        return self._intrinsic("copysign", other)

    def maximum(self, other: Operand) -> "Value":
        """If one operand is NaN, the result is the other."""
        return self._intrinsic("maxnum" if self.type.is_float else "smax", other)

    def minimum(self, other: Operand) -> "Value":
        """If one operand is NaN, the result is the other."""
        return self._intrinsic("minnum" if self.type.is_float else "smin", other)

    def _binary(self, opcode: str, other: Operand) -> "Value":
        left, right = self.builder._matched(self, other)
        if self.builder.may_fuse and opcode in _FUSABLE:
            opcode += " contract"
        return self.builder._emit(left.type, f"{opcode} {left}, {right.text}")

    def _intrinsic(self, name: str, *others: Operand) -> "Value":
        operands = self.builder._matched(self, *others)
        result = operands[0].type
        return self.builder.call(f"llvm.{name}.{result.suffix}", result, operands)

    # Comparisons. As in Python, a NaN passes only the test for a difference.

    def __lt__(self, other: Operand) -> "Value":
        return self._compare("olt", "slt", other)

    def __le__(self, other: Operand) -> "Value":
        return self._compare("ole", "sle", other)

    def __gt__(self, other: Operand) -> "Value":
        return self._compare("ogt", "sgt", other)

    def __ge__(self, other: Operand) -> "Value":
        return self._compare("oge", "sge", other)

    def equals(self, other: Operand) -> "Value":
        return self._compare("oeq", "eq", other)

    def differs_from(self, other: Operand) -> "Value":
        return self._compare("une", "ne", other)

    def _compare(self, for_floats: str, for_integers: str, other: Operand) -> "Value":
        left, right = self.builder._matched(self, other)
        opcode = f"fcmp {for_floats}" if self.type.is_float else f"icmp {for_integers}"
        return self.builder._emit(I1.with_lanes(left.lanes), f"{opcode} {left}, {right.text}")

    # Conversions. They change the kind, and keep the lanes.

    def convert(self, target: Type) -> "Value":
        """The same number. A narrower float is rounded, and a narrower integer keeps the low bits."""
        source = self.type
        if source.kind == target.kind:
            return self
        if source.is_float != target.is_float:
            return self._cast("fptosi" if source.is_float else "sitofp", target)
        if source.bits < target.bits:
            return self._cast("fpext" if source.is_float else "sext", target)
        return self._cast("fptrunc" if source.is_float else "trunc", target)

    def zero_extend(self, target: Type) -> "Value":
        return self._cast("zext", target)

    def reinterpret(self, target: Type) -> "Value":
        return self._cast("bitcast", target)

    def _cast(self, opcode: str, target: Type) -> "Value":
        result = target.with_lanes(self.lanes)
        return self.builder._emit(result, f"{opcode} {self} to {result}")

    # Lanes. A scalar counts as a vector with one.

    def broadcast(self, lanes: int) -> "Value":
        if lanes == self.lanes:
            return self
        if self.lanes != 1:
            raise TypeError(f"{self.type} cannot be spread over {lanes} lanes")
        b, vector = self.builder, self.type.with_lanes(lanes)
        if self.is_constant:
            return Value(b, vector, f"splat ({self})", is_constant=True)
        first = b._emit(vector, f"insertelement {vector} poison, {self}, i32 0")
        return b._emit(vector, f"shufflevector {first}, {vector} poison, <{lanes} x i32> zeroinitializer")

    def lane(self, lane: int) -> "Value":
        if self.lanes == 1:
            return self
        return self.builder._emit(self.type.with_lanes(1), f"extractelement {self}, i32 {lane}")

    def some_lanes(self, first: int, count: int) -> "Value":
        if count == self.lanes:
            return self
        return self.builder._shuffle(self, self, range(first, first + count))

    def largest_lane(self) -> "Value":
        """For integers."""
        if self.lanes == 1:
            return self
        return self.builder.call(f"llvm.vector.reduce.smax.{self.type.suffix}", self.type.with_lanes(1), [self])

    def unordered_sum(self) -> "Value":
        """The sum of the lanes of floats, in the order that suits the processor."""
        if self.lanes == 1:
            return self
        b, scalar = self.builder, self.type.with_lanes(1)
        name = f"llvm.vector.reduce.fadd.{self.type.suffix}"
        return b.call(name, scalar, [b.constant(0.0, scalar), self], may_reorder=True)


class Memory:
    """An array of scalars of one type. Only the atomic operations need it to be aligned."""

    def __init__(self, start: Value, element: Type) -> None:
        self.builder = start.builder
        self.start = start
        self.element = element

    def address(self, index: Index) -> Value:
        if isinstance(index, int) and index == 0:
            return self.start
        offset = self.builder.as_value(index, I64)
        return self.builder._emit(POINTER, f"getelementptr {self.element}, {self.start}, {offset}")

    def starting_at(self, index: Index) -> "Memory":
        return Memory(self.address(index), self.element)

    def viewed_as(self, element: Type) -> "Memory":
        return Memory(self.start, element)

    def load(self, index: Index = 0, lanes: int = 1, mask: Value | None = None) -> Value:
        """The lanes that a mask leaves out are not read, and are 0."""
        b, loaded, address = self.builder, self.element.with_lanes(lanes), self.address(index)
        if mask is None:
            return b._emit(loaded, f"load {loaded}, {address}, align 1")
        alignment, zeros = b.constant(1, I32), b.constant(0, loaded)
        return b.call(f"llvm.masked.load.{loaded.suffix}.p0", loaded, [address, alignment, mask, zeros])

    def store(self, index: Index, value: Operand, lanes: int = 1, mask: Value | None = None) -> None:
        b, address = self.builder, self.address(index)
        stored = b.as_value(value, self.element).broadcast(lanes)
        if mask is None:
            b._emit(VOID, f"store {stored}, {address}, align 1")
        else:
            alignment = b.constant(1, I32)
            b.call(f"llvm.masked.store.{stored.type.suffix}.p0", VOID, [stored, address, alignment, mask])

    def stream(self, index: Index, value: Value, lanes: int) -> None:
        """Store past the cache, which saves reading the line first. The address must be a multiple of the size."""
        stored = self.builder.as_value(value, self.element).broadcast(lanes)
        alignment = min(lanes * self.element.bits // 8, 64)
        self.builder._emit(VOID, f"store {stored}, {self.address(index)}, align {alignment}, !nontemporal !{{i32 1}}")

    def prefetch(self, index: Index) -> None:
        """Ask for a line to read, in all levels of the cache. An index out of bounds cannot fault."""
        b = self.builder
        for_reading, all_levels, as_data = b.constant(0, I32), b.constant(3, I32), b.constant(1, I32)
        b.call("llvm.prefetch.p0", VOID, [self.address(index), for_reading, all_levels, as_data])

    def atomic_load(self, index: Index, ordering: Ordering) -> Value:
        instruction = f"load atomic {self.element}, {self.address(index)} {ordering}, align {self.element.bits // 8}"
        return self.builder._emit(self.element, instruction)

    def atomic_add(self, index: Index, amount: Index, ordering: Ordering) -> Value:
        """Returns the integer that was there before."""
        added = self.builder.as_value(amount, self.element)
        return self.builder._emit(self.element, f"atomicrmw add {self.address(index)}, {added} {ordering}")


def field_at(struct: Value, offset: int, type: Type) -> Memory:
    """The field that lies `offset` bytes into a C struct."""
    return Memory(struct, I8).starting_at(offset).viewed_as(type)


class Carried:
    """What a loop hands from one round to the next. The loop's body sets `next`.

    `value` is what the present round began with. After the loop, that is the round in which it was left.
    """

    def __init__(self, initial: Value, value: Value) -> None:
        self.initial = initial
        self.value = value
        self.next = value


class Branch:
    """Code that runs only if a condition holds."""

    def __init__(self, skipped_from: str) -> None:
        # The two blocks from which the code after the branch is reached
        self.skipped_from = skipped_from
        self.finished_in = skipped_from

    def result(self, value: Value, otherwise: Operand) -> Value:
        """A value of the branch, for the code after it. Ask for all of them before writing anything else."""
        b = value.builder
        default = b.as_value(otherwise, value.type)
        sources = f"[{value.text}, %{self.finished_in}], [{default.text}, %{self.skipped_from}]"
        return b._emit(value.type, f"phi {value.type} {sources}")


class _Loop(NamedTuple):
    label: str
    carried: list[Carried]


class Builder:
    """Writes one function. `Module.function` makes it."""

    def __init__(
        self, module: "Module", name: str, result: Type, parameters: Mapping[str, Type], may_fuse: bool
    ) -> None:
        self.module = module
        self.name = name
        self.result = result
        self.may_fuse = may_fuse
        self.arguments = {key: Value(self, type, f"%{key}") for key, type in parameters.items()}
        self._allocations: list[str] = []
        self._lines: list[str] = []
        self._serial_numbers = count()
        self._names = {"entry", *parameters}
        self._block = "entry"
        self._has_returned = False  # in the present block
        self._loops: list[_Loop] = []

    # Values

    def constant(self, number: float, type: Type) -> Value:
        """The number in every lane. For a pointer, it is an address."""
        if type.is_float:
            # LLVM reads every float as the bits of a double, which the narrower type must hold exactly.
            code = _STRUCT_FORMATS[type.kind]
            (rounded,) = struct.unpack(code, struct.pack(code, number))
            text = "0x" + struct.pack(">d", rounded).hex()
        elif not isinstance(number, int):
            raise TypeError(f"{number} is no {type.kind}")
        elif type.kind == POINTER.kind:
            text = f"inttoptr (i64 {number} to ptr)" if number else "null"
        else:
            text = f"{number:d}"
        return Value(self, type.with_lanes(1), text, is_constant=True).broadcast(type.lanes)

    def as_value(self, operand: Operand, type: Type) -> Value:
        """A number as a constant of this type. A value is only checked to be of its kind."""
        if not isinstance(operand, Value):
            return self.constant(operand, type)
        if operand.type.kind != type.kind:
            raise TypeError(f"expected {type.kind}, not {operand.type.kind}")
        return operand

    def address_of(self, function: str) -> Value:
        """A function of the module."""
        return Value(self, POINTER, f"@{function}", is_constant=True)

    def lane_numbers(self, lanes: int) -> Value:
        """0, 1, 2 and so on, as I32."""
        if lanes == 1:
            return self.constant(0, I32)
        numbers = ", ".join(f"i32 {lane}" for lane in range(lanes))
        return Value(self, I32.with_lanes(lanes), f"<{numbers}>", is_constant=True)

    def vector(self, scalars: Sequence[Value]) -> Value:
        if len(scalars) == 1:
            return scalars[0]
        vector = Value(self, scalars[0].type.with_lanes(len(scalars)), "poison")
        for lane, scalar in enumerate(scalars):
            vector = self._emit(vector.type, f"insertelement {vector}, {scalar}, i32 {lane}")
        return vector

    def joined(self, vectors: Sequence[Value]) -> Value:
        """Vectors of one type, end to end. Their number must be a power of two."""
        if len(vectors) == 1:
            return vectors[0]
        half = len(vectors) // 2
        low, high = self.joined(vectors[:half]), self.joined(vectors[half:])
        return self._shuffle(low, high, range(2 * low.lanes))

    def _shuffle(self, low: Value, high: Value, lanes: range) -> Value:
        mask = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        return self._emit(low.type.with_lanes(len(lanes)), f"shufflevector {low}, {high}, {mask}")

    def fence(self) -> None:
        """Make all earlier stores visible, streamed ones too, before any later one."""
        self._emit(VOID, "fence seq_cst")

    def select(self, condition: Value, if_true: Value, if_false: Operand) -> Value:
        lanes = max(condition.lanes, if_true.lanes)
        if_true, if_false = self._matched(if_true.broadcast(lanes), if_false)
        return self._emit(if_true.type, f"select {condition}, {if_true}, {if_false}")

    def allocate(self, element: Type, length: int) -> Memory:
        """An array on the stack, which lasts until the function returns."""
        start = self._register(POINTER)
        self._allocations.append(f"{start.text} = alloca {element}, i64 {length}, align 16")
        return Memory(start, element)

    def call(self, function: str | Value, result: Type, arguments: Sequence[Value], may_reorder: bool = False) -> Value:
        """Call a pointer, or by name a function of the module or the process."""
        if isinstance(function, str):
            self.module._declare(function, result, arguments)
        callee = f"@{function}" if isinstance(function, str) else function.text
        opcode = "call reassoc" if may_reorder else "call"
        return self._emit(result, f"{opcode} {result} {callee}({', '.join(map(str, arguments))})")

    # Control flow

    @contextmanager
    def loop(self, name: str = "loop") -> Iterator[None]:
        """Repeat the body until `leave_unless` ends it."""
        loop, entered_from = _Loop(self._unique(name), []), self._block
        self._lines.append(f"br label %{loop.label}")
        self._start_block(loop.label)
        header = len(self._lines) - 1
        self._loops.append(loop)
        yield
        self._loops.pop()
        for carried in loop.carried:
            sources = f"[{carried.initial.text}, %{entered_from}], [{carried.next.text}, %{self._block}]"
            self._lines[header] += f"\n{carried.value.text} = phi {carried.value.type} {sources}"
        self._lines.append(f"br label %{loop.label}")
        self._start_block(f"{loop.label}.end")

    @contextmanager
    def for_range(self, start: Index, stop: Index, step: int = 1, name: str = "loop") -> Iterator[Value]:
        """As `for index in range(start, stop, step)`, with a positive step and an I64 index."""
        with self.loop(name):
            index = self.carry(self.as_value(start, I64))
            has_more = Value(self, I1, f"%{self._loops[-1].label}.more")
            self._lines.append(f"{has_more.text} = icmp slt {index.value}, {self.as_value(stop, I64).text}")
            self.leave_unless(has_more)
            yield index.value
            index.next = index.value + step

    def carry(self, initial: Value) -> Carried:
        """A variable of the innermost loop. `initial` is a constant, or was computed before that loop."""
        carried = Carried(initial, self._register(initial.type))
        self._loops[-1].carried.append(carried)
        return carried

    def leave_unless(self, condition: Value) -> None:
        """Leave the innermost loop."""
        label = self._loops[-1].label
        rest = self._unique(f"{label}.body")
        self._lines.append(f"br {condition}, label %{rest}, label %{label}.end")
        self._start_block(rest)

    @contextmanager
    def only_if(self, condition: Value) -> Iterator[Branch]:
        label, branch = self._unique("if"), Branch(self._block)
        self._lines.append(f"br {condition}, label %{label}, label %{label}.end")
        self._start_block(label)
        yield branch
        branch.finished_in = self._block
        if not self._has_returned:
            self._lines.append(f"br label %{label}.end")
        self._start_block(f"{label}.end")

    def return_(self, result: "Operand | None" = None) -> None:
        """It ends every function, and may end the body of an `only_if`."""
        self._lines.append("ret void" if result is None else f"ret {self.as_value(result, self.result)}")
        self._has_returned = True

    def return_if(self, condition: Value, result: "Operand | None" = None) -> None:
        with self.only_if(condition):
            self.return_(result)

    # The text

    def _register(self, type: Type) -> Value:
        return Value(self, type, f"%v{next(self._serial_numbers)}")

    def _emit(self, result: Type, instruction: str) -> Value:
        value = self._register(result)
        self._lines.append(instruction if result is VOID else f"{value.text} = {instruction}")
        return value

    def _matched(self, first: Value, *others: Operand) -> list[Value]:
        """The operands as values of one type."""
        values = [first]
        lanes = first.type.lanes
        for other in others:
            value = self.as_value(other, first.type)
            values.append(value)
            lanes = max(lanes, value.type.lanes)
        return [value.broadcast(lanes) for value in values]

    def _unique(self, name: str) -> str:
        if name in self._names:
            name = f"{name}.{next(self._serial_numbers)}"
        self._names.add(name)
        return name

    def _start_block(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self._block = label
        self._has_returned = False

    def _definition(self) -> str:
        head = f"define {self.result} @{self.name}({', '.join(map(str, self.arguments.values()))}) {{"
        return "\n".join([head, "entry:", *self._allocations, *self._lines, "}"])


class Module:
    """Functions that are compiled together."""

    def __init__(self) -> None:
        self._functions: dict[str, Builder] = {}
        self._declarations: dict[str, str] = {}

    def function(self, name: str, result: Type, parameters: Mapping[str, Type], may_fuse: bool = False) -> Builder:
        """Begin a function. With `may_fuse`, a product and a sum may become one instruction that rounds once."""
        self._functions[name] = Builder(self, name, result, parameters, may_fuse)
        return self._functions[name]

    def source(self) -> str:
        declarations = [text for name, text in self._declarations.items() if name not in self._functions]
        definitions = [function._definition() for function in self._functions.values()]
        return "\n".join([*declarations, *definitions, ""])

    def _declare(self, name: str, result: Type, arguments: Sequence[Value]) -> None:
        if name not in self._declarations:
            types = ", ".join(str(argument.type) for argument in arguments)
            self._declarations[name] = f"declare {result} @{name}({types})"
