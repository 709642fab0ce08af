"""Many steps on a linear model as one native loop, round the traced programs of a loss and a rule.

A step takes its samples' margins, the loss's derivative at them, and then the rule's stages on every weight. All
arrays of the weights' shape are `cells`, each with a row for each class and a column for each feature. The
intercept is the last feature.
"""

import ctypes
from collections.abc import Callable, Mapping
from functools import lru_cache, partial, reduce
from operator import add
from typing import Any, NamedTuple

from trackopt.backends.cpu import jit
from trackopt.backends.cpu.builder import Builder, Known, Memory, Value
from trackopt.backends.ir.trace import REDUCTIONS, Program

LANES = 16
# Cells that the loop knows. The last two, like those in `per_feature`, have one row.
GRADIENTS = ("grads", "anchor_grads")
PARAMS, RIDGE, SHARE, VISITED = "params", "the ridge", "the share", "the last visit"

_SIZES = ("first_step", "last_step", "n_features", "n_classes", "row_stride", "feature_stride", "last_draw")
_ARRAYS = {
    **dict.fromkeys(("starts", "samples", "row_starts", "first_rows"), "i64"),
    "indices": "i32",
    **dict.fromkeys(("weights", "rates", "n_batches", "values", "constant", "targets", "table"), "double"),
    **dict.fromkeys(("cells", "numbers", "constants", "margins", "residuals"), "double"),
}


class Stage(NamedTuple):
    """A program, and where it finds each scalar: under a name, or at a place in `constants`."""

    program: Program
    scalars: tuple[str | int, ...]
    prefix: str  # of the names under which later stages find its numbers or sums
    is_on_numbers: bool


class Epoch(NamedTuple):
    """What one loop is compiled for."""

    loss: Stage  # it loads "margin" and "target", and stores "residual"
    stages: tuple[Stage, ...]
    carried: tuple[tuple[str, str], ...]  # each entry of `numbers` after the count: its first name and its last
    cells: tuple[str, ...]  # in the order of `first_rows`
    per_feature: tuple[str, ...]
    anchor: str | None  # the cells at which a second gradient is taken
    has_table: bool
    has_intercept: bool
    has_one_class: bool
    is_sparse: bool
    is_lazy: bool  # whether a step visits only its samples' features, and scales "n_batches" by their SHARE
    is_direct: bool  # whether a step has one sample, whose gradient needs no cells


@lru_cache(maxsize=64)
def compiled(epoch: Epoch) -> Callable[[Mapping[str, Any]], None]:
    """A function of the sizes and contiguous NumPy arrays, by name. It checks nothing."""
    prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(_SIZES), *[ctypes.c_void_p] * len(_ARRAYS))
    kernel = jit.compile_function(_Writer(epoch).source(), "epoch", prototype)
    return lambda given: kernel(*[given[name] for name in _SIZES], *[given[name].ctypes.data for name in _ARRAYS])


Visit = Callable[[Value, Any, int], list[Value] | None]  # gets a feature, the sample's value of it, and the lanes


class _Writer:
    def __init__(self, epoch: Epoch) -> None:
        b = self.b = Builder()
        self.epoch = epoch
        self.size = {name: Value(b, f"%{name}", "i64") for name in _SIZES}
        self.at = {name: Memory(Value(b, f"%{name}", "ptr"), kind) for name, kind in _ARRAYS.items()}
        self.n_classes = 1 if epoch.has_one_class else self.size["n_classes"]
        self.gradients = GRADIENTS[: 1 + bool(epoch.anchor or epoch.has_table)]
        self.first_rows = {name: self.at["first_rows"].load(place) for place, name in enumerate(epoch.cells)}
        self.constant = self.at["constant"].load(0)

    def source(self) -> str:
        self.b.loop(self.size["first_step"], self.size["last_step"], self.step)
        return self.b.function("epoch", [*self.size.values(), *[memory.start for memory in self.at.values()]])

    def step(self, step: Value) -> None:
        b, at, epoch = self.b, self.at, self.epoch
        self.batch = at["starts"].load(step), at["starts"].load(step + 1)
        if epoch.is_direct:
            self.take_residuals(self.batch[0])
        else:
            b.loop(*self.batch, self.add_gradients)
        self.t = at["numbers"].load(0) + 1.0
        numbers = {"t": self.t, "lr": at["rates"].load(step), "n_batches": at["n_batches"].load(step)}
        numbers |= {first: at["numbers"].load(place) for place, (first, _) in enumerate(epoch.carried, 1)}
        for stage in epoch.stages:
            numbers |= {stage.prefix + name: value for name, value in self.run(stage, numbers).items()}
        for place, name in enumerate(["t", *[last for _, last in epoch.carried]]):
            at["numbers"].store(place, numbers[name])

    # Walking

    def cell(self, name: str, feature: Value, row: Any = 0) -> Value:
        offset = feature * self.size["feature_stride"] if self.epoch.is_lazy else feature
        rows = self.first_rows[name] + row
        return offset + (rows if self.epoch.is_lazy else rows * self.size["row_stride"])

    def load(self, name: str, feature: Value, row: Any, lanes: int) -> Value:
        return self.at["cells"].load(self.cell(name, feature, row), lanes)

    def store(self, name: str, feature: Value, row: Any, lanes: int, value: Any) -> None:
        self.at["cells"].store(self.cell(name, feature, row), value, lanes)

    def each_feature(self, draw: Value | None, visit: Visit) -> list[Value]:
        """The sums of what `visit` gives, over a drawn sample's features, or without one over all."""
        b, at, count = self.b, self.at, self.size["n_features"]
        sample = None if draw is None else at["samples"].load(draw)
        if sample is not None and self.epoch.is_sparse:
            parts = [b.loop(*self.row_of(sample), lambda p: visit(at["indices"].load(p), at["values"].load(p), 1))]
        else:
            row, whole = sample and sample * count, count & -LANES

            def dense(lanes: int, j: Value) -> Any:
                return visit(j, row and at["values"].load(row + j, lanes), lanes)

            parts = [b.loop(0, whole, partial(dense, LANES), LANES), b.loop(whole, count, partial(dense, 1))]
        parts += [visit(count, self.constant, 1) or []] if self.epoch.has_intercept else []
        return [reduce(add, map(b.across_lanes, terms)) for terms in zip(*parts, strict=True)]

    def row_of(self, sample: Value) -> tuple[Value, Value]:
        return self.at["row_starts"].load(sample), self.at["row_starts"].load(sample + 1)

    def later_sample(self, draw: Value, ahead: int) -> Value:
        later = draw + ahead
        is_drawn = self.b.emit(f"icmp sle {later}, {self.size['last_draw'].text}", "i1")
        return self.at["samples"].load(self.b.emit(f"select {is_drawn}, {later}, {draw}", "i64"))

    def prefetch(self, draw: Value) -> None:
        """Samples come in random order. Each address here needs the line that the draw before has asked for."""
        at, far = self.at, self.later_sample(draw, 3)
        for name in ("targets", *["table"] * self.epoch.has_table):
            at[name].prefetch(far * self.n_classes)

        def entries(p: Value) -> None:
            at["values"].prefetch(p)
            at["indices"].prefetch(p)

        def cells(p: Value) -> None:
            feature = at["indices"].load(p)
            for name in (PARAMS, self.epoch.cells[-1]):  # they may lie in two lines
                at["cells"].prefetch(self.cell(name, feature))

        if self.epoch.is_sparse:
            at["row_starts"].prefetch(far)
            self.b.loop(*self.row_of(self.later_sample(draw, 2)), entries, 8)
            self.b.loop(*self.row_of(self.later_sample(draw, 1)), cells)

    # The gradient

    def take_residuals(self, draw: Value) -> None:
        """Fill `residuals` with the weighted derivatives by the margins: a row for `g`, and one for `h`."""
        b, at = self.b, self.at
        self.prefetch(draw)
        row, weight = at["samples"].load(draw) * self.n_classes, at["weights"].load(draw)

        def margin(cells: str, k: Value) -> None:
            (total,) = self.each_feature(draw, lambda j, value, lanes: [value * self.load(cells, j, k, lanes)])
            at["margins"].store(k, total)

        def keep(which: int, k: Value, residual: Value) -> None:
            at["residuals"].store(k + self.n_classes * which, weight * residual)
            if self.epoch.has_table:
                at["residuals"].store(k + self.n_classes, weight * at["table"].load(row + k))
                at["table"].store(row + k, residual)

        for which, cells in enumerate(filter(None, (PARAMS, self.epoch.anchor))):
            b.loop(0, self.n_classes, partial(margin, cells))
            self.each_residual(row, partial(keep, which))

    def each_residual(self, row: Value, keep: Callable[[Value, Value], None]) -> None:
        b, program = self.b, self.epoch.loss.program
        known = b.evaluate(program, self.scalars(self.epoch.loss, {}))

        def of_class(node: int, k: Value) -> list[Value]:
            loads = {
                ("load", "margin"): self.at["margins"].load(k),
                ("load", "target"): self.at["targets"].load(row + k),
            }
            return [b.evaluate(program, loads, known)[node]]

        for index, (op, *operands) in enumerate(program.nodes):
            if op in REDUCTIONS:
                by = "add" if op == "sum" else "larger"
                (total,) = b.loop(0, self.n_classes, partial(of_class, operands[0]), by=by)
                known = b.evaluate(program, {}, {**known, index: total})
        b.loop(0, self.n_classes, lambda k: keep(k, *of_class(program.stores[0][1], k)))

    def gradient(self, which: int, value: Value, k: Value) -> Value:
        return value * self.at["residuals"].load(k + self.n_classes * which)

    def add_gradients(self, draw: Value) -> None:
        def add_to_cells(j: Value, value: Value, lanes: int, k: Value) -> None:
            for which, name in enumerate(self.gradients):
                self.store(name, j, k, lanes, self.load(name, j, k, lanes) + self.gradient(which, value, k))

        self.take_residuals(draw)
        self.each_feature(draw, lambda *feature: self.b.loop(0, self.n_classes, partial(add_to_cells, *feature)))

    # The rule

    def scalars(self, stage: Stage, numbers: Mapping[str, Value]) -> dict[Any, Value]:
        return {
            ("scalar", place): numbers[source] if isinstance(source, str) else self.at["constants"].load(source)
            for place, source in enumerate(stage.scalars)
            if isinstance(source, int) or source in numbers
        }

    def run(self, stage: Stage, numbers: dict[str, Value]) -> dict[str, Value]:
        """The numbers or the sums that it gives."""
        b, epoch, program = self.b, self.epoch, stage.program
        shared = {name: value for name, value in numbers.items() if name != "n_batches" or not epoch.is_lazy}
        known = b.evaluate(program, self.scalars(stage, shared))
        if stage.is_on_numbers:
            return {name: known[node] for name, node in program.stores}
        upcoming = self.later_sample(self.batch[0], 1) * self.size["n_features"]

        def visit(j: Value, value: Value, lanes: int) -> list[Value]:
            if lanes > 1 and epoch.is_direct:
                for line in range(0, lanes, 8):
                    self.at["values"].prefetch(upcoming + j + line)
            inputs = {("load", name): self.load(name, j, 0, lanes) for name in epoch.per_feature}
            if epoch.is_lazy:
                inputs |= self.scalars(stage, {"n_batches": numbers["n_batches"] * self.load(SHARE, j, 0, 1)})
            return b.loop(
                0, self.n_classes, partial(self.element, stage, b.evaluate(program, inputs, known), j, value, lanes)
            )

        def visit_once(j: Value, value: Value, lanes: int) -> None:
            is_new = b.apply("not_equal", self.load(VISITED, j, 0, 1), self.t)
            b.loop(0, b.emit(f"zext {is_new} to i64", "i64"), lambda _: visit(j, value, lanes))  # once or not at all
            self.store(VISITED, j, 0, 1, self.t)

        if epoch.is_lazy and not epoch.is_direct:
            totals = b.loop(*self.batch, lambda draw: self.each_feature(draw, visit_once))
        else:
            totals = self.each_feature(self.batch[0] if epoch.is_direct else None, visit)
        return {name: total for (name, *_), total in zip(program.sums, totals, strict=True)}

    def element(self, stage: Stage, known: Known, j: Value, value: Value, lanes: int, k: Value) -> list[Value]:
        epoch, program = self.epoch, stage.program
        loads = {name: self.load(name, j, k, lanes) for name in epoch.cells if name in program.loads}
        for which, (name, point) in enumerate(zip(self.gradients, (PARAMS, epoch.anchor), strict=False)):
            loads[name] = self.gradient(which, value, k) if epoch.is_direct else self.load(name, j, k, lanes)
            if RIDGE in epoch.cells and point:
                loads[name] += self.load(RIDGE, j, 0, lanes) * self.load(point, j, k, lanes)
            if stage is epoch.stages[-1] and not epoch.is_direct:
                self.store(name, j, k, lanes, 0.0)
        known = self.b.evaluate(program, {("load", name): loaded for name, loaded in loads.items()}, known)
        for name, node in program.stores:
            self.store(name, j, k, lanes, known[node])
        return [self.b.widened(known[a] * known[b], lanes) for _, a, b in program.sums]
