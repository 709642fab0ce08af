"""Many steps on a linear model as one native loop, around the traced programs of a loss and a rule.

A step takes its samples' margins, the loss's derivative at them, and then the rule's stages on every weight. All
arrays of the weights' shape are `cells`, each with a row for each class and a column for each feature. The
intercept is the last feature.
"""

import ctypes
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from math import inf
from typing import NamedTuple

import numpy as np

from trackopt.backends.cpu import jit
from trackopt.backends.cpu.builder import DOUBLE, I32, I64, POINTER, VOID, Index, Memory, Module, Operand, Value
from trackopt.backends.cpu.hoisting import Evaluation
from trackopt.backends.ir.trace import REDUCTIONS, Program

LANES = 16
# Cells that the loop knows. The last two, like those in `per_feature`, have one row.
GRADIENTS = ("grads", "anchor_grads")
PARAMS, RIDGE, SHARE, VISITED = "params", "the ridge", "the share", "the last visit"

DOUBLES_PER_LINE = 8  # of the cache
_SIZES = ("first_step", "last_step", "n_features", "n_classes", "row_stride", "feature_stride", "last_draw")
_ARRAYS = {
    **dict.fromkeys(("starts", "samples", "row_starts", "first_rows"), I64),
    "indices": I32,
    **dict.fromkeys(("weights", "rates", "n_batches", "values", "constant", "targets", "table"), DOUBLE),
    **dict.fromkeys(("cells", "numbers", "constants", "margins", "residuals"), DOUBLE),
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
def compiled(epoch: Epoch) -> Callable[[Mapping[str, object]], None]:
    """A function of the sizes and contiguous NumPy arrays, by name. It checks nothing."""
    module = Module()
    _EpochWriter(module, epoch).write()
    prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(_SIZES), *[ctypes.c_void_p] * len(_ARRAYS))
    kernel = jit.compile_function(module.source(), "epoch", prototype)

    def run(given: Mapping[str, object]) -> None:
        sizes = [given[name] for name in _SIZES]
        arrays = [np.asarray(given[name]) for name in _ARRAYS]
        kernel(*sizes, *[array.ctypes.data for array in arrays])

    return run


class _Features(NamedTuple):
    """Neighbouring features, one in each lane."""

    first: Value
    lanes: int
    of_sample: Value | None  # a sample's values of them, if the loop is over a sample's features


class _Step(NamedTuple):
    first_draw: Value
    stop_draw: Value
    numbers: dict[str, Value]  # by name; each stage adds its own


# The bodies of loops. Each returns its terms of the loop's sums.
_Body = Callable[[Value], Sequence[Value]]
_Visit = Callable[[_Features], Sequence[Value]]


class _EpochWriter:
    def __init__(self, module: Module, epoch: Epoch) -> None:
        parameters = dict.fromkeys(_SIZES, I64) | dict.fromkeys(_ARRAYS, POINTER)
        self.b = module.function("epoch", VOID, parameters, may_fuse=True)
        self.epoch = epoch
        self.sizes = {name: self.b.arguments[name] for name in _SIZES}
        self.arrays = {name: Memory(self.b.arguments[name], element) for name, element in _ARRAYS.items()}
        self.n_classes: Index = 1 if epoch.has_one_class else self.sizes["n_classes"]
        self.gradients = GRADIENTS if epoch.anchor or epoch.has_table else GRADIENTS[:1]
        self.first_rows = {name: self.arrays["first_rows"].load(place) for place, name in enumerate(epoch.cells)}
        self.intercept_feature = self.arrays["constant"].load(0)

    def write(self) -> None:
        with self.b.for_range(self.sizes["first_step"], self.sizes["last_step"], name="step") as index:
            self.take_step(index)
        self.b.return_()

    def take_step(self, index: Value) -> None:
        arrays, epoch = self.arrays, self.epoch
        first_draw, stop_draw = arrays["starts"].load(index), arrays["starts"].load(index + 1)
        if epoch.is_direct:
            self.take_residuals(first_draw)
        else:
            with self.b.for_range(first_draw, stop_draw, name="draw") as draw:
                self.take_residuals(draw)
                self.sum_over_features(draw, self.add_to_gradients)

        numbers = {
            "t": arrays["numbers"].load(0) + 1.0,
            "lr": arrays["rates"].load(index),
            "n_batches": arrays["n_batches"].load(index),
        }
        for place, (first_name, _) in enumerate(epoch.carried, 1):
            numbers[first_name] = arrays["numbers"].load(place)
        for stage in epoch.stages:
            for name, value in self.run_stage(stage, _Step(first_draw, stop_draw, numbers)).items():
                numbers[stage.prefix + name] = value
        arrays["numbers"].store(0, numbers["t"])
        for place, (_, last_name) in enumerate(epoch.carried, 1):
            arrays["numbers"].store(place, numbers[last_name])

    # Cells

    def cell_index(self, name: str, feature: Value, row: Index = 0) -> Value:
        if self.epoch.is_lazy:
            return feature * self.sizes["feature_stride"] + (self.first_rows[name] + row)
        return feature + (self.first_rows[name] + row) * self.sizes["row_stride"]

    def load_cells(self, name: str, features: _Features, row: Index = 0) -> Value:
        return self.arrays["cells"].load(self.cell_index(name, features.first, row), features.lanes)

    def store_cells(self, name: str, features: _Features, row: Index, value: Operand) -> None:
        self.arrays["cells"].store(self.cell_index(name, features.first, row), value, features.lanes)

    # Loops

    def sum_over(self, start: Index, stop: Index, body: _Body, step: int = 1) -> Sequence[Value]:
        totals = []
        with self.b.for_range(start, stop, step) as index:
            for term in body(index):
                total = self.b.carry(self.b.constant(0.0, term.type))
                total.next = total.value + term
                totals.append(total.value)
        return totals

    @contextmanager
    def each_class(self) -> Iterator[Value]:
        if self.epoch.has_one_class:
            yield self.b.constant(0, I64)
        else:
            with self.b.for_range(0, self.n_classes, name="class") as k:
                yield k

    def sum_over_classes(self, body: _Body) -> Sequence[Value]:
        if self.epoch.has_one_class:
            return body(self.b.constant(0, I64))
        return self.sum_over(0, self.n_classes, body)

    def reduce_over_classes(self, reduction: str, term_of: Callable[[Value], Value]) -> Value:
        with self.each_class() as k:
            term = term_of(k)
            if self.epoch.has_one_class:
                return term
            total = self.b.carry(self.b.constant(0.0 if reduction == "sum" else -inf, DOUBLE))
            total.next = total.value + term if reduction == "sum" else total.value.maximum(term)
        return total.value

    def sum_over_features(self, draw: Value | None, visit: _Visit) -> list[Value]:
        """Visit a drawn sample's features, or without a draw all of them."""
        sample = None if draw is None else self.arrays["samples"].load(draw)
        if sample is not None and self.epoch.is_sparse:
            parts = [self.sum_over_sparse_row(sample, visit)]
        else:
            parts = self.sum_over_dense_row(sample, visit)
        if self.epoch.has_intercept:
            parts.append(visit(_Features(self.sizes["n_features"], 1, self.intercept_feature)))
        totals = []
        for first, *others in zip(*parts, strict=True):
            total = first.unordered_sum()
            for other in others:
                total += other.unordered_sum()
            totals.append(total)
        return totals

    def sum_over_sparse_row(self, sample: Value, visit: _Visit) -> Sequence[Value]:
        def visit_entry(entry: Value) -> Sequence[Value]:
            return visit(_Features(self.feature_of(entry), 1, self.arrays["values"].load(entry)))

        return self.sum_over(*self.entries_of(sample), visit_entry)

    def sum_over_dense_row(self, sample: Value | None, visit: _Visit) -> list[Sequence[Value]]:
        """The sums over whole vectors of features, and those over the rest."""
        n_features = self.sizes["n_features"]
        row_start = None if sample is None else sample * n_features
        wide_stop = n_features & -LANES

        def visit_lanes(lanes: int, first: Value) -> Sequence[Value]:
            values = None if row_start is None else self.arrays["values"].load(row_start + first, lanes)
            return visit(_Features(first, lanes, values))

        wide = self.sum_over(0, wide_stop, partial(visit_lanes, LANES), LANES)
        tail = self.sum_over(wide_stop, n_features, partial(visit_lanes, 1))
        return [wide, tail]

    # Samples

    def entries_of(self, sample: Value) -> tuple[Value, Value]:
        """Where its sparse row starts and stops."""
        return self.arrays["row_starts"].load(sample), self.arrays["row_starts"].load(sample + 1)

    def feature_of(self, entry: Value) -> Value:
        return self.arrays["indices"].load(entry).convert(I64)

    def later_sample(self, draw: Value, ahead: int) -> Value:
        """The sample of the draw that is `ahead` draws later. Past the last draw, it is the present sample."""
        later = draw + ahead
        return self.arrays["samples"].load(self.b.select(later <= self.sizes["last_draw"], later, draw))

    def prefetch_later_samples(self, draw: Value) -> None:
        """Samples come in random order, so prefetch three draws ahead. Each level reads what the last draw fetched."""
        arrays, farthest = self.arrays, self.later_sample(draw, 3)
        arrays["targets"].prefetch(farthest * self.n_classes)
        if self.epoch.has_table:
            arrays["table"].prefetch(farthest * self.n_classes)
        if not self.epoch.is_sparse:
            return
        arrays["row_starts"].prefetch(farthest)
        with self.b.for_range(*self.entries_of(self.later_sample(draw, 2)), DOUBLES_PER_LINE) as entry:
            arrays["values"].prefetch(entry)
            arrays["indices"].prefetch(entry)
        with self.b.for_range(*self.entries_of(self.later_sample(draw, 1))) as entry:
            feature = self.feature_of(entry)
            for name in (PARAMS, self.epoch.cells[-1]):  # they may lie in two lines
                arrays["cells"].prefetch(self.cell_index(name, feature))

    # The gradient

    def take_residuals(self, draw: Value) -> None:
        """Fill `residuals` with the weighted derivatives by the margins: a row for each of the gradients."""
        arrays, epoch = self.arrays, self.epoch
        self.prefetch_later_samples(draw)
        first_target = arrays["samples"].load(draw) * self.n_classes
        weight = arrays["weights"].load(draw)
        points = (PARAMS, epoch.anchor) if epoch.anchor else (PARAMS,)
        for which, point in enumerate(points):
            with self.each_class() as k:
                arrays["margins"].store(k, self.margin(draw, point, k))
            loss = self.reduced_loss(first_target)
            ((_, residual_node),) = loss.program.stores
            with self.each_class() as k:
                residual = self.loss_of_class(loss, first_target, residual_node, k)
                arrays["residuals"].store(k + self.n_classes * which, weight * residual)
                if epoch.has_table:  # the second gradient is the one from the sample's last visit
                    arrays["residuals"].store(k + self.n_classes, weight * arrays["table"].load(first_target + k))
                    arrays["table"].store(first_target + k, residual)

    def margin(self, draw: Value, point: str, k: Value) -> Value:
        def product(features: _Features) -> list[Value]:
            assert features.of_sample is not None
            return [features.of_sample * self.load_cells(point, features, k)]

        (total,) = self.sum_over_features(draw, product)
        return total

    def reduced_loss(self, first_target: Value) -> Evaluation:
        """All of the loss's program that the classes share."""
        stage = self.epoch.loss
        loss = Evaluation(stage.program).with_scalars(self.scalars_of(stage, {}))
        for position, (op, *operands) in enumerate(stage.program.nodes):
            if op in REDUCTIONS:
                total = self.reduce_over_classes(op, partial(self.loss_of_class, loss, first_target, operands[0]))
                loss = loss.with_nodes({position: total})
        return loss

    def loss_of_class(self, loss: Evaluation, first_target: Value, node: int, k: Value) -> Value:
        loads = {"margin": self.arrays["margins"].load(k), "target": self.arrays["targets"].load(first_target + k)}
        return loss.with_loads(loads)[node]

    def sample_gradient(self, which: int, features: _Features, k: Value) -> Value:
        assert features.of_sample is not None
        return features.of_sample * self.arrays["residuals"].load(k + self.n_classes * which)

    def add_to_gradients(self, features: _Features) -> list[Value]:
        with self.each_class() as k:
            for which, name in enumerate(self.gradients):
                total = self.load_cells(name, features, k) + self.sample_gradient(which, features, k)
                self.store_cells(name, features, k, total)
        return []

    # The rule

    def scalars_of(self, stage: Stage, numbers: Mapping[str, Value]) -> dict[int, Value]:
        """Its constants, and those of its other scalars that are among these numbers."""
        scalars = {}
        for place, source in enumerate(stage.scalars):
            if isinstance(source, int):
                scalars[place] = self.arrays["constants"].load(source)
            elif source in numbers:
                scalars[place] = numbers[source]
        return scalars

    def run_stage(self, stage: Stage, step: _Step) -> dict[str, Value]:
        """The numbers or the sums that it gives."""
        epoch, program = self.epoch, stage.program
        shared_numbers = dict(step.numbers)
        if epoch.is_lazy:
            del shared_numbers["n_batches"]  # each feature has its own
        for_step = Evaluation(program).with_scalars(self.scalars_of(stage, shared_numbers))
        if stage.is_on_numbers:
            return {name: for_step[node] for name, node in program.stores}
        next_row_start = self.later_sample(step.first_draw, 1) * self.sizes["n_features"]

        def visit(features: _Features) -> Sequence[Value]:
            if features.lanes > 1 and epoch.is_direct:
                for line in range(0, features.lanes, DOUBLES_PER_LINE):
                    self.arrays["values"].prefetch(next_row_start + features.first + line)
            loads = {name: self.load_cells(name, features) for name in epoch.per_feature}
            scalars = {}
            if epoch.is_lazy:
                n_batches = step.numbers["n_batches"] * self.load_cells(SHARE, features)
                scalars = self.scalars_of(stage, {"n_batches": n_batches})
            for_features = for_step.with_inputs(scalars, loads)
            return self.sum_over_classes(partial(self.run_on_weights, stage, for_features, features))

        def visit_once(features: _Features) -> list[Value]:
            t = step.numbers["t"]
            with self.b.only_if(self.load_cells(VISITED, features).differs_from(t)) as first_visit:
                terms = visit(features)
            terms = [first_visit.result(term, otherwise=0.0) for term in terms]
            self.store_cells(VISITED, features, 0, t)
            return terms

        totals: Sequence[Value]
        if epoch.is_direct:
            totals = self.sum_over_features(step.first_draw, visit)
        elif epoch.is_lazy:  # the samples of a batch may share features
            visit_sample = partial(self.sum_over_features, visit=visit_once)
            totals = self.sum_over(step.first_draw, step.stop_draw, visit_sample)
        else:
            totals = self.sum_over_features(None, visit)
        return {name: total for (name, _, _), total in zip(program.sums, totals, strict=True)}

    def run_on_weights(self, stage: Stage, for_features: Evaluation, features: _Features, k: Value) -> list[Value]:
        """Run the stage on the weights of one class. Returns their terms of its sums."""
        epoch, program = self.epoch, stage.program
        loads = {name: self.load_cells(name, features, k) for name in epoch.cells if name in program.loads}
        for which, (name, point) in enumerate(zip(self.gradients, (PARAMS, epoch.anchor), strict=False)):
            if epoch.is_direct:
                loads[name] = self.sample_gradient(which, features, k)
            else:
                loads[name] = self.load_cells(name, features, k)
            if RIDGE in epoch.cells and point:
                loads[name] += self.load_cells(RIDGE, features) * self.load_cells(point, features, k)
            if stage is epoch.stages[-1] and not epoch.is_direct:
                self.store_cells(name, features, k, 0.0)  # the next step adds to it
        values = for_features.with_loads(loads)
        for name, node in program.stores:
            self.store_cells(name, features, k, values[node])
        return [(values[left] * values[right]).broadcast(features.lanes) for _, left, right in program.sums]
