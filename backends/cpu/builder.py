"""Writes LLVM IR from Python expressions, in float64, for loops that no template can hold."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trackopt.backends.cpu.source import INSTRUCTIONS
from trackopt.backends.ir.trace import COMPARISONS, LEAVES, LIBM, LIBM_BINARY, LOGIC, REDUCTIONS, Node, Program

_INTRINSICS = {"abs": "fabs", "sqrt": "sqrt", "larger": "maxnum"}
_INTEGER = {"add": "add", "subtract": "sub", "multiply": "mul", "and": "and"}
_FUSING = ("add", "subtract", "multiply")


@dataclass(frozen=True)
class Value:
    """A register or a constant: an "i64", "double", "i1" or "ptr", or a vector of them."""

    builder: "Builder"
    text: str
    kind: str = "double"
    lanes: int = 1

    @property
    def type(self) -> str:
        return self.kind if self.lanes == 1 else f"<{self.lanes} x {self.kind}>"

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def __add__(self, other: Any) -> "Value":
        return self.builder.apply("add", self, other)

    def __sub__(self, other: Any) -> "Value":
        return self.builder.apply("subtract", self, other)

    def __mul__(self, other: Any) -> "Value":
        return self.builder.apply("multiply", self, other)

    def __and__(self, other: Any) -> "Value":
        return self.builder.apply("and", self, other)


@dataclass(frozen=True)
class Memory:
    """An array that the function was given."""

    start: Value
    kind: str  # of its elements; an "i32" is loaded as an "i64"

    def address(self, index: Any) -> Value:
        b = self.start.builder
        return b.emit(f"getelementptr {self.kind}, {self.start}, {b.value(index)}", "ptr")

    def load(self, index: Any, lanes: int = 1) -> Value:
        b, kind = self.start.builder, Value(self.start.builder, "", self.kind, lanes).type
        value = b.emit(f"load {kind}, {self.address(index)}, align 4", self.kind, lanes)
        return b.emit(f"sext {value} to i64", "i64") if self.kind == "i32" else value

    def store(self, index: Any, value: Any, lanes: int = 1) -> None:
        b = self.start.builder
        b.lines.append(f"store {b.widened(b.value(value), lanes)}, {self.address(index)}, align 8")

    def prefetch(self, index: Any) -> None:
        b = self.start.builder
        b.declarations.add("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        b.lines.append(f"call void @llvm.prefetch.p0({self.address(index)}, i32 0, i32 3, i32 1)")


Known = dict[Any, Value]  # the nodes of a program that have been computed
Body = Callable[[Value], Sequence[Value] | None]


class Builder:
    def __init__(self) -> None:
        self.lines: list[str] = ["entry:"]
        self.declarations: set[str] = set()
        self.block = "entry"

    def function(self, name: str, arguments: Sequence[Value]) -> str:
        head = f"define void @{name}({', '.join(map(str, arguments))}) {{"
        return "\n".join([*sorted(self.declarations), head, *self.lines, "ret void\n}"])

    def emit(self, instruction: str, kind: str = "double", lanes: int = 1) -> Value:
        self.lines.append(f"%v{len(self.lines)} = {instruction}")
        return Value(self, f"%v{len(self.lines) - 1}", kind, lanes)

    def value(self, value: Any) -> Value:
        return value if type(value) is Value else Value(self, repr(value), "i64" if type(value) is int else "double")

    def widened(self, value: Value, lanes: int) -> Value:
        if value.lanes == lanes:
            return value
        kind = f"<{lanes} x {value.kind}>"
        head = self.emit(f"insertelement {kind} poison, {value}, i32 0", value.kind, lanes)
        return self.emit(f"shufflevector {head}, {kind} poison, <{lanes} x i32> zeroinitializer", value.kind, lanes)

    def call(self, function: str, *operands: Value, lanes: int = 1) -> Value:
        result = Value(self, "", lanes=lanes).type
        self.declarations.add(f"declare {result} @{function}({', '.join(value.type for value in operands)})")
        return self.emit(f"call reassoc {result} @{function}({', '.join(map(str, operands))})", lanes=lanes)

    def apply(self, op: str, *given: Any) -> Value:
        """An operation of a program, or one on integers. Scalars are spread over the lanes of vectors."""
        lanes = max(self.value(value).lanes for value in given)
        operands = [self.widened(self.value(value), lanes) for value in given]
        if operands[0].kind == "i64":
            return self.emit(f"{_INTEGER[op]} {operands[0]}, {operands[1].text}", "i64")
        if op in _INTRINSICS:
            return self.call(f"llvm.{_INTRINSICS[op]}.{f'v{lanes}' * (lanes > 1)}f64", *operands, lanes=lanes)
        if op in (*LIBM, *LIBM_BINARY):
            if lanes == 1:
                return self.call(op, *operands)
            result = Value(self, "poison", lanes=lanes)
            for lane in range(lanes):
                part = self.call(op, *[self.emit(f"extractelement {value}, i32 {lane}") for value in operands])
                result = self.emit(f"insertelement {result}, {part}, i32 {lane}", lanes=lanes)
            return result
        types = {"T": "contract " * (op in _FUSING) + Value(self, "", "double", lanes).type}
        text = INSTRUCTIONS[op].format(*[a.text for a in operands], **types, B=Value(self, "", "i1", lanes).type)
        return self.emit(text, "i1" if op in (*COMPARISONS, *LOGIC) else "double", lanes)

    def across_lanes(self, value: Value) -> Value:
        if value.lanes == 1:
            return value
        return self.call(f"llvm.vector.reduce.fadd.v{value.lanes}f64", self.value(0.0), value)

    def loop(self, start: Any, stop: Any, body: Body, stride: int = 1, by: str = "add") -> list[Value]:
        """Run `body` on each index. Returns the sums of what it gives, or `by` "larger" the greatest."""
        if (start, stop) == (0, 1):
            return list(body(self.value(0)) or ())
        name, entered, start, stop = f"loop{len(self.lines)}", self.block, self.value(start), self.value(stop)
        index, head = Value(self, f"%{name}.i", "i64"), len(self.lines)
        self.lines += ["", f"%{name}.more = icmp slt {index}, {stop.text}"]
        self.lines.append(f"br i1 %{name}.more, label %{name}.body, label %{name}.end\n{name}.body:")
        self.block = f"{name}.body"
        terms = body(index) or ()
        totals = [Value(self, f"%{name}.total{i}", lanes=term.lanes) for i, term in enumerate(terms)]
        first = "zeroinitializer" if by == "add" else "0xFFF0000000000000"
        flows = [(total, first, self.apply(by, total, term)) for total, term in zip(totals, terms, strict=True)]
        self.lines[head] = f"br label %{name}\n{name}:" + "".join(
            f"\n{own.text} = phi {own.type} [{initial}, %{entered}], [{following.text}, %{self.block}]"
            for own, initial, following in (*flows, (index, start.text, index + stride))
        )
        self.lines.append(f"br label %{name}\n{name}.end:")
        self.block = f"{name}.end"
        return totals

    def evaluate(self, program: Program, inputs: Mapping[Node, Value], known: Known | None = None) -> Known:
        """Add all that these inputs decide. Called at each depth of a nest, it hoists whatever it can."""
        known = dict(known or {})
        for index, (op, *operands) in enumerate(program.nodes):
            if index in known or op in REDUCTIONS:
                continue
            if op in LEAVES:
                known |= {index: inputs[op, *operands]} if (op, *operands) in inputs else {}
            elif op == "divide" and ("inverse", index) in known and operands[0] in known:
                known[index] = known[operands[0]] * known["inverse", index]
            elif all(operand in known for operand in operands):
                known[index] = self.apply(op, *[known[operand] for operand in operands])
            elif op == "divide" and operands[1] in known and ("inverse", index) not in known:
                known["inverse", index] = self.apply("divide", 1.0, known[operands[1]])
        return known
