"""Writes a program as LLVM IR: a loop that draws chunks from a shared counter.

    void kernel(i64* chunks, ptr* arrays, double* scalars, i64 scalar_stride, i64* counters, double* partials)

`chunks` is `Chunks.table`. `arrays` and `scalars` have a row for each tensor; a stride of 0 shares one row
of scalars. `partials` gets a row of sums for each chunk. `counters` has the chunks drawn and those finished. A
call returns when all are finished, whichever thread drew them, and a later one touches no array.

The vectors are written out, not left to the optimiser. That needs no promise about aliasing, so one kernel
serves pure and in-place steps, and it fixes the order of every sum whatever the processor.
"""

import os

from trackopt.backends.ir.signature import Signature
from trackopt.backends.ir.trace import LIBM, LIBM_BINARY, Node

CHUNK = 65_536
LANES = 16
PREFETCH_BYTES = 2048  # the hardware stops prefetching at each page; a prefetch past the end cannot fault

_STORED = {"float64": "double", "float32": "float", "float16": "half", "bfloat16": "i16"}
_INSTRUCTIONS = {
    "add": "fadd {T} {0}, {1}",
    "subtract": "fsub {T} {0}, {1}",
    "multiply": "fmul {T} {0}, {1}",
    "divide": "fdiv {T} {0}, {1}",
    "negative": "fneg {T} {0}",
    "less": "fcmp olt {T} {0}, {1}",
    "less_equal": "fcmp ole {T} {0}, {1}",
    "greater": "fcmp ogt {T} {0}, {1}",
    "greater_equal": "fcmp oge {T} {0}, {1}",
    "equal": "fcmp oeq {T} {0}, {1}",
    "not_equal": "fcmp une {T} {0}, {1}",
    "logical_and": "and {B} {0}, {1}",
    "logical_or": "or {B} {0}, {1}",
    "logical_xor": "xor {B} {0}, {1}",
    "where": "select {B} {0}, {T} {1}, {T} {2}",
}
_INTRINSICS = {"abs": "fabs", "sqrt": "sqrt"}

_YIELD = "SwitchToThread" if os.name == "nt" else "sched_yield"

_KERNEL = """
declare i32 @{give_way}()
define void @kernel(ptr %chunks, ptr %arrays, ptr %scalars, i64 %stride, ptr %drawn, ptr %partials) {{
entry:
  %tensors = load i64, ptr %chunks
  %first = getelementptr i64, ptr %chunks, i64 1
  %total.at = getelementptr i64, ptr %first, i64 %tensors
  %total = load i64, ptr %total.at
  %sizes = getelementptr i64, ptr %total.at, i64 1
  %finished = getelementptr i64, ptr %drawn, i64 1
  br label %draw
draw:
  %previous = phi i64 [0, %entry], [%tensor, %tail.end]
  %chunk = atomicrmw add ptr %drawn, i64 1 monotonic
  %left = icmp slt i64 %chunk, %total
  br i1 %left, label %seek, label %wait
seek:
  %tensor = phi i64 [%previous, %draw], [%following, %seek]
  %following = add i64 %tensor, 1
  %bound.at = getelementptr i64, ptr %first, i64 %following
  %bound = load i64, ptr %bound.at
  %beyond = icmp sge i64 %chunk, %bound
  br i1 %beyond, label %seek, label %found
found:
  %base.at = getelementptr i64, ptr %first, i64 %tensor
  %base = load i64, ptr %base.at
  %size.at = getelementptr i64, ptr %sizes, i64 %tensor
  %size = load i64, ptr %size.at
  %within = sub i64 %chunk, %base
  %start = mul i64 %within, {chunk}
  %limit = add i64 %start, {chunk}
  %short = icmp slt i64 %size, %limit
  %tail.stop = select i1 %short, i64 %size, i64 %limit
  %wide.stop = and i64 %tail.stop, -{lanes}
  %array.row = mul i64 %tensor, {n_arrays}
  %scalar.row = mul i64 %tensor, %stride
  %partial.row = mul i64 %chunk, {n_sums}
{body}
  atomicrmw add ptr %finished, i64 1 release
  br label %draw
wait:
  %so.far = load atomic i64, ptr %finished acquire, align 8
  %busy = icmp slt i64 %so.far, %total
  br i1 %busy, label %pause, label %done
pause:
  call i32 @{give_way}()
  br label %wait
done:
  ret void
}}
"""


def llvm_source(signature: Signature) -> str:
    return _Writer(signature).source()


class _Writer:
    def __init__(self, signature: Signature) -> None:
        self.signature, self.program = signature, signature.program
        self.dtype = "float64" if signature.double else "float32"
        self.real = _STORED[self.dtype]
        self.lines: list[str] = []
        self.declarations: set[str] = set()
        self.lanes = 1

    def source(self) -> str:
        dtypes = (*self.signature.loads, *self.signature.stores)
        self.arrays = [self.entry("ptr", "%arrays", "%array.row", i) for i in range(len(dtypes))]
        doubles = [self.entry("double", "%scalars", "%scalar.row", i) for i in range(self.program.n_scalars)]
        self.scalars = [d if self.signature.double else self.emit(f"fptrunc double {d} to float") for d in doubles]
        wide = self.loop("wide", LANES, entered_from="found", start="%start")
        tail = self.loop("tail", 1, entered_from="wide.end", start="%wide.stop")
        for position, (lanes, last) in enumerate(zip(wide, tail, strict=True)):
            total = self.emit(f"extractelement <1 x double> {last}, i32 0")
            for lane in range(LANES):
                part = self.emit(f"extractelement <{LANES} x double> {lanes}, i32 {lane}")
                total = self.emit(f"fadd double {total}, {part}")
            place = self.place("double", "%partials", "%partial.row", position)
            self.lines.append(f"store double {total}, ptr {place}")
        sizes = {"chunk": CHUNK, "lanes": LANES, "n_arrays": len(dtypes), "n_sums": len(wide)}
        kernel = _KERNEL.format(**sizes, give_way=_YIELD, body="\n".join(self.lines))
        return "\n".join(sorted(self.declarations)) + kernel

    def loop(self, name: str, lanes: int, entered_from: str, start: str) -> list[str]:
        """One pass from `start` to `%name.stop`. Returns the vectors that hold its sums."""
        self.lanes = lanes
        index, doubles = f"%{name}.i", self.vector("double")
        scalars = [self.splat(self.real, scalar) for scalar in self.scalars]
        sums = [f"%{name}.sum{j}" for j in range(len(self.program.sums))]
        self.lines += [
            f"br label %{name}\n{name}:",
            f"{index} = phi i64 [{start}, %{entered_from}], [{index}.next, %{name}.body]",
            *(f"{s} = phi {doubles} [zeroinitializer, %{entered_from}], [{s}.next, %{name}.body]" for s in sums),
            f"%{name}.more = icmp slt i64 {index}, %{name}.stop",
            f"br i1 %{name}.more, label %{name}.body, label %{name}.end\n{name}.body:",
        ]
        values: list[str] = []
        for node in self.program.nodes:
            values.append(scalars[node[1]] if node[0] == "scalar" else self.evaluate(node, values, index))
        targets = self.arrays[len(self.program.loads) :]
        for (_, stored), dtype, array in zip(self.program.stores, self.signature.stores, targets, strict=True):
            value = self.convert(values[stored], self.dtype, dtype)
            place = self.emit(f"getelementptr {_STORED[dtype]}, ptr {array}, i64 {index}")
            self.lines.append(f"store {self.vector(_STORED[dtype])} {value}, ptr {place}, align 1")
        for total, (_, *factors) in zip(sums, self.program.sums, strict=True):
            a, b = (self.convert(values[factor], self.dtype, "float64") for factor in factors)
            self.lines.append(f"{total}.next = fadd {doubles} {total}, {self.emit(f'fmul {doubles} {a}, {b}')}")
        self.lines += [f"{index}.next = add i64 {index}, {lanes}", f"br label %{name}\n{name}.end:"]
        return sums

    def evaluate(self, node: Node, values: list[str], index: str) -> str:
        op, reals = node[0], self.vector(self.real)
        if op == "load":
            position = self.program.loads.index(node[1])
            dtype = self.signature.loads[position]
            place = self.emit(f"getelementptr {_STORED[dtype]}, ptr {self.arrays[position]}, i64 {index}")
            if self.lanes > 1:
                self.prefetch(place)
            value = self.emit(f"load {self.vector(_STORED[dtype])}, ptr {place}, align 1")
            return self.convert(value, dtype, self.dtype)
        operands = [values[i] for i in node[1:]]
        if op == "round_half":
            half = self.signature.params
            return self.convert(self.convert(operands[0], self.dtype, half), half, self.dtype)
        if op in _INTRINSICS:
            function = f"llvm.{_INTRINSICS[op]}.v{self.lanes}f{self.dtype[-2:]}"
            return self.call(function, reals, operands)
        if op in (*LIBM, *LIBM_BINARY):
            result = "poison"
            for lane in range(self.lanes):
                parts = [self.emit(f"extractelement {reals} {operand}, i32 {lane}") for operand in operands]
                part = self.call(op if self.signature.double else f"{op}f", self.real, parts)
                result = self.emit(f"insertelement {reals} {result}, {self.real} {part}, i32 {lane}")
            return result
        return self.emit(_INSTRUCTIONS[op].format(*operands, T=reals, B=self.vector("i1")))

    def convert(self, value: str, source: str, target: str) -> str:
        if source == target:
            return value
        floats, words, halves = self.vector("float"), self.vector("i32"), self.vector("i16")
        if source == "bfloat16":
            bits = self.words("shl", self.emit(f"zext {halves} {value} to {words}"), 16)
            return self.convert(self.emit(f"bitcast {words} {bits} to {floats}"), "float32", target)
        if target == "bfloat16":  # to nearest, ties to even; the carry could turn a NaN into something else
            bits = self.emit(f"bitcast {floats} {value} to {words}")
            bias = self.words("add", self.words("and", self.words("lshr", bits, 16), 1), 0x7FFF)
            top = self.words("lshr", self.emit(f"add {words} {bits}, {bias}"), 16)
            is_nan = self.emit(f"fcmp uno {floats} {value}, {value}")
            nan = self.splat("i32", "32704")
            top = self.emit(f"select {self.vector('i1')} {is_nan}, {words} {nan}, {words} {top}")
            return self.emit(f"trunc {words} {top} to {halves}")
        op = "fpext" if source < target else "fptrunc"
        return self.emit(f"{op} {self.vector(_STORED[source])} {value} to {self.vector(_STORED[target])}")

    def prefetch(self, place: str) -> None:
        ahead = self.emit(f"getelementptr i8, ptr {place}, i64 {PREFETCH_BYTES}")
        self.declarations.add("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        self.lines.append(f"call void @llvm.prefetch.p0(ptr {ahead}, i32 0, i32 3, i32 1)")

    def emit(self, instruction: str) -> str:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def vector(self, kind: str) -> str:
        return f"<{self.lanes} x {kind}>"

    def splat(self, kind: str, value: str) -> str:
        vector = self.vector(kind)
        head = self.emit(f"insertelement {vector} poison, {kind} {value}, i32 0")
        return self.emit(f"shufflevector {vector} {head}, {vector} poison, {self.vector('i32')} zeroinitializer")

    def words(self, op: str, value: str, constant: int) -> str:
        return self.emit(f"{op} {self.vector('i32')} {value}, {self.splat('i32', str(constant))}")

    def call(self, function: str, kind: str, operands: list[str]) -> str:
        self.declarations.add(f"declare {kind} @{function}({', '.join(kind for _ in operands)})")
        return self.emit(f"call {kind} @{function}({', '.join(f'{kind} {o}' for o in operands)})")

    def place(self, kind: str, table: str, row: str, column: int) -> str:
        return self.emit(f"getelementptr {kind}, ptr {table}, i64 {self.emit(f'add i64 {row}, {column}')}")

    def entry(self, kind: str, table: str, row: str, column: int) -> str:
        return self.emit(f"load {kind}, ptr {self.place(kind, table, row, column)}")
