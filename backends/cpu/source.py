"""Writes a program as LLVM IR: a loop that draws chunks from a shared counter.

    void kernel(i64* chunks, ptr* arrays, double* scalars, i64 scalar_stride, i64* counters, double* partials)

`chunks` is `Chunks.table`. `arrays` and `scalars` have a row for each tensor; a stride of 0 shares one row
of scalars. `partials` gets a row of sums for each chunk. `counters` has the chunks drawn and those finished. A
call returns when all are finished, whichever thread drew them, and a later one touches no array.

The vectors are written out, not left to the optimiser. That needs no promise about aliasing, so one kernel
serves pure and in-place steps, and it fixes the order of every sum whatever the processor.
"""

import os

from trackopt.backends.arrays.layout import BLOCK, BYTES, CODES, INDEX_PERIOD
from trackopt.backends.ir.signature import Signature
from trackopt.backends.ir.trace import LIBM, LIBM_BINARY, Node
from trackopt.backends.ir.words import ARITHMETIC

CHUNK = INDEX_PERIOD
LANES = 16
PREFETCH_BYTES = 2048  # the hardware stops prefetching at each page; a prefetch past the end cannot fault

_STORED = {"float64": "double", "float32": "float", "float16": "half", "bfloat16": "i16"}
_STORED |= {dtype: f"i{8 * size}" for dtype, size in CODES.items()}
INSTRUCTIONS = {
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
    "word_add": "add {W} {0}, {1}",
    "word_subtract": "sub {W} {0}, {1}",
    "word_multiply": "mul {W} {0}, {1}",
    "word_and": "and {W} {0}, {1}",
    "word_or": "or {W} {0}, {1}",
    "word_left": "shl {W} {0}, {1}",
    "word_right": "ashr {W} {0}, {1}",
    "word_less": "icmp slt {W} {0}, {1}",
    "word_where": "select {B} {0}, {W} {1}, {W} {2}",
    "whole": "fptosi {T} {0} to {W}",
}
_INTRINSICS = {"abs": "fabs", "sqrt": "sqrt", "word_maximum": "smax", "word_minimum": "smin"}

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
        self.lanes, self.mask = 1, ""  # a mask says which lanes of a last, short block exist
        self.is_uniform: list[bool] = []  # for each node, whether a block has one value of it
        for op, *operands in self.program.nodes:
            is_derived = op in (*ARITHMETIC, "real") and all(self.is_uniform[i] for i in operands)
            is_loaded = op == "load" and operands[0] in self.program.per_block
            self.is_uniform.append(is_derived or is_loaded or op in ("word", "block_max"))

    def source(self) -> str:
        dtypes = (*self.signature.loads, *self.signature.stores)
        self.arrays = [self.entry("ptr", "%arrays", "%array.row", i) for i in range(len(dtypes))]
        doubles = [self.entry("double", "%scalars", "%scalar.row", i) for i in range(self.program.n_scalars)]
        self.scalars = [d if self.signature.double else self.emit(f"fptrunc double {d} to float") for d in doubles]
        width, last = (BLOCK, BLOCK) if self.program.is_blocked else (LANES, 1)
        wide = self.loop("wide", width, entered_from="found", start="%start")
        tail = self.loop("tail", last, entered_from="wide.end", start="%wide.stop")
        for position, vectors in enumerate(zip(tail, wide, strict=True)):
            total, *parts = [
                self.emit(f"extractelement <{lanes} x double> {vector}, i32 {lane}")
                for vector, lanes in zip(vectors, (last, width), strict=True)
                for lane in range(lanes)
            ]
            for part in parts:
                total = self.emit(f"fadd double {total}, {part}")
            place = self.place("double", "%partials", "%partial.row", position)
            self.lines.append(f"store double {total}, ptr {place}")
        sizes = {"chunk": CHUNK, "lanes": width, "n_arrays": len(dtypes), "n_sums": len(wide)}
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
        self.mask = ""
        if name == "tail" and lanes > 1:
            left = self.emit(f"trunc i64 {self.emit(f'sub i64 %tail.stop, {index}')} to i32")
            self.mask = self.emit(f"icmp slt {self.vector('i32')} {self.ramp()}, {self.splat('i32', left)}")
        values: list[str] = []
        for node, is_uniform in zip(self.program.nodes, self.is_uniform, strict=True):
            self.lanes = 1 if is_uniform and node[0] != "block_max" else lanes
            values.append(scalars[node[1]] if node[0] == "scalar" else self.evaluate(node, values, index))
        targets = self.arrays[len(self.program.loads) :]
        for (own, stored), dtype, array in zip(self.program.stores, self.signature.stores, targets, strict=True):
            self.lanes = 1 if own in self.program.per_block else lanes
            self.store(self.operand(stored, values), dtype, self.address(own, dtype, array, index))
        self.lanes = lanes
        for total, (_, *factors) in zip(sums, self.program.sums, strict=True):
            a, b = (self.convert(self.operand(factor, values), self.dtype, "float64") for factor in factors)
            product = self.masked("double", self.emit(f"fmul {doubles} {a}, {b}"))
            self.lines.append(f"{total}.next = fadd {doubles} {total}, {product}")
        self.lines += [f"{index}.next = add i64 {index}, {lanes}", f"br label %{name}\n{name}.end:"]
        return sums

    def address(self, name: str, dtype: str, array: str, index: str) -> str:
        index = self.emit(f"udiv i64 {index}, {BLOCK}") if name in self.program.per_block else index
        return self.emit(f"getelementptr {_STORED[dtype]}, ptr {array}, i64 {index}")

    def load(self, dtype: str, place: str) -> str:
        kind = self.vector(_STORED[dtype])
        if self.mask and self.lanes > 1:
            arguments = {"ptr": place, "i32": "1", self.vector("i1"): self.mask, kind: "zeroinitializer"}
            value = self.call(f"llvm.masked.load.{self.suffix(_STORED[dtype])}.p0", kind, list(arguments.items()))
        else:
            for line in range(0, self.lanes * BYTES[dtype] if self.lanes > 1 else 0, 64):
                self.prefetch(place, line)
            value = self.emit(f"load {kind}, ptr {place}, align 1")
        if dtype in CODES:
            return self.emit(f"{'zext' if dtype == 'uint8' else 'sext'} {kind} {value} to {self.vector('i32')}")
        return self.convert(value, dtype, self.dtype)

    def store(self, value: str, dtype: str, place: str) -> None:
        kind = self.vector(_STORED[dtype])
        if dtype in CODES:
            value = self.emit(f"trunc {self.vector('i32')} {value} to {kind}")
        else:
            value = self.convert(value, self.dtype, dtype)
        if self.mask and self.lanes > 1:
            arguments = {kind: value, "ptr": place, "i32": "1", self.vector("i1"): self.mask}
            self.call(f"llvm.masked.store.{self.suffix(_STORED[dtype])}.p0", "void", list(arguments.items()))
        else:
            self.lines.append(f"store {kind} {value}, ptr {place}, align 1")

    def operand(self, node: int, values: list[str]) -> str:
        """A node's value, in as many lanes as are being computed."""
        if not self.is_uniform[node] or self.lanes == 1:
            return values[node]
        kind = self.real if self.program.nodes[node][0] == "real" else "i32"
        return self.splat(kind, self.emit(f"extractelement <1 x {kind}> {values[node]}, i32 0"))

    def evaluate(self, node: Node, values: list[str], index: str) -> str:
        op, reals, words = node[0], self.vector(self.real), self.vector("i32")
        if op == "load":
            position = self.program.loads.index(node[1])
            dtype = self.signature.loads[position]
            return self.load(dtype, self.address(node[1], dtype, self.arrays[position], index))
        if op == "word":
            return f"<i32 {node[1]}>"
        if op == "index":
            first = self.emit(f"and i32 {self.emit(f'trunc i64 {index} to i32')}, {INDEX_PERIOD - 1}")
            return self.emit(f"add {words} {self.splat('i32', first)}, {self.ramp()}")
        operands = [self.operand(i, values) for i in node[1:]]
        if op == "bits":
            return self.emit(
                f"bitcast {self.vector('float')} {self.convert(operands[0], self.dtype, 'float32')} to {words}"
            )
        if op == "real":
            return self.convert(
                self.emit(f"bitcast {words} {operands[0]} to {self.vector('float')}"), "float32", self.dtype
            )
        if op == "block_max":
            function = f"llvm.vector.reduce.smax.{self.suffix('i32')}"
            top = self.call(function, "i32", [(words, self.masked("i32", operands[0]))])
            return self.emit(f"bitcast i32 {top} to <1 x i32>")
        if op in _INTRINSICS:
            kind = "i32" if op in ARITHMETIC else self.real
            typed = [(self.vector(kind), operand) for operand in operands]
            return self.call(f"llvm.{_INTRINSICS[op]}.{self.suffix(kind)}", self.vector(kind), typed)
        if op in (*LIBM, *LIBM_BINARY):
            result = "poison"
            for lane in range(self.lanes):
                parts = [self.emit(f"extractelement {reals} {operand}, i32 {lane}") for operand in operands]
                part = self.call(
                    op if self.signature.double else f"{op}f", self.real, [(self.real, part) for part in parts]
                )
                result = self.emit(f"insertelement {reals} {result}, {self.real} {part}, i32 {lane}")
            return result
        return self.emit(INSTRUCTIONS[op].format(*operands, T=reals, W=words, B=self.vector("i1")))

    def convert(self, value: str, source: str, target: str) -> str:
        if source == target:
            return value
        floats, words, halves = self.vector("float"), self.vector("i32"), self.vector("i16")
        if source == "bfloat16":
            bits = self.words("shl", self.emit(f"zext {halves} {value} to {words}"), 16)
            return self.convert(self.emit(f"bitcast {words} {bits} to {floats}"), "float32", target)
        if target == "bfloat16":  # the codec has rounded it
            top = self.words("lshr", self.emit(f"bitcast {floats} {value} to {words}"), 16)
            return self.emit(f"trunc {words} {top} to {halves}")
        op = "fpext" if source < target else "fptrunc"
        return self.emit(f"{op} {self.vector(_STORED[source])} {value} to {self.vector(_STORED[target])}")

    def prefetch(self, place: str, offset: int) -> None:
        ahead = self.emit(f"getelementptr i8, ptr {place}, i64 {PREFETCH_BYTES + offset}")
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

    def ramp(self) -> str:
        return f"<{', '.join(f'i32 {lane}' for lane in range(self.lanes))}>"

    def masked(self, kind: str, value: str) -> str:
        if not self.mask:
            return value
        vector = self.vector(kind)
        return self.emit(f"select {self.vector('i1')} {self.mask}, {vector} {value}, {vector} zeroinitializer")

    def suffix(self, kind: str) -> str:
        return f"v{self.lanes}" + {"double": "f64", "float": "f32", "half": "f16"}.get(kind, kind)

    def call(self, function: str, result: str, operands: list[tuple[str, str]]) -> str:
        self.declarations.add(f"declare {result} @{function}({', '.join(kind for kind, _ in operands)})")
        text = f"call {result} @{function}({', '.join(map(' '.join, operands))})"
        if result == "void":
            self.lines.append(text)
        return "" if result == "void" else self.emit(text)

    def place(self, kind: str, table: str, row: str, column: int) -> str:
        return self.emit(f"getelementptr {kind}, ptr {table}, i64 {self.emit(f'add i64 {row}, {column}')}")

    def entry(self, kind: str, table: str, row: str, column: int) -> str:
        return self.emit(f"load {kind}, ptr {self.place(kind, table, row, column)}")
