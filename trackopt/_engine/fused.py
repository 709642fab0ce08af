"""Runs traces as kernels, on arrays that fit a plan.

A plan holds layouts and never an address. Addresses are read on every step, so none can be stale, and new
gradient arrays cost no new plan.
"""

from collections.abc import Callable, Collection, Sequence
from math import prod
from typing import Any

import numpy as np

from trackopt._engine.calls import Call, plan_calls, runtime
from trackopt._engine.commit import Write
from trackopt._engine.numbers import Frame
from trackopt._engine.traces import Trace
from trackopt._state.codecs import PARAMS, arithmetic_dtype, codec_of, is_companion
from trackopt._state.leaves import GRADIENTS, Columns, Leaves
from trackopt.backends import cuda
from trackopt.backends.arrays import Adapter, Array
from trackopt.backends.cpu import kernels, reader
from trackopt.backends.ir.trace import Program


def why_no_kernel(adapter: Adapter, arrays: list[Array]) -> str | None:
    reason = adapter.why_no_kernel(arrays)
    for gpu, dtype in () if reason else {(layout.gpu, layout.dtype) for layout in map(adapter.layout, arrays)}:
        reason = reason or (kernels.why_no_kernel(dtype) if gpu is None else cuda.why_unusable(gpu))
    return reason


def kernel_name(adapter: Adapter, params: list[Array]) -> str:
    return " and ".join(sorted({runtime(adapter.layout(x)).NAME for x in params}))


class Plan:
    """Where checked arrays lie. It holds for all arrays with the same traits."""

    read_addresses: Callable[[list[Array]], list[int] | None]

    def __init__(self, leaves: Leaves, inplace: bool) -> None:
        self.adapter, self.inplace, self.columns = leaves.adapter, inplace, list(leaves.columns)
        self.shared_columns = [name for name in self.columns if not is_companion(name)]
        self.layouts, self.cells = list(map(self.adapter.layout, leaves.arrays())), leaves.cells()
        self.extents = [layout.extent() for layout in self.layouts]
        self.n_written = sum(column not in GRADIENTS for column, _ in self.cells)
        self.repeating = [place for place in range(self.n_written) if self.layouts[place].repeats_elements()]
        self.places: list[dict[str, int]] = [{} for _ in leaves.paths]
        for place, (column, row) in enumerate(self.cells):
            self.places[row][column] = place
        self.codec_of = [codec_of({name: self.layouts[at].dtype for name, at in row.items()}) for row in self.places]
        self.codecs = tuple(dict.fromkeys(self.codec_of))
        self.compiled: dict[tuple[Program, ...], tuple[list[Call], list[int], list[tuple[str, int, str]]]] = {}

    def compile(self, programs: tuple[Program, ...], is_last: bool) -> Any:
        """The calls, the places that they overwrite, and the column, row and dtype of each array that they fill."""
        layouts, work, overwritten, filled = list(self.layouts), [], [], []
        for row, reads in enumerate(self.places):
            variant, params, writes = self.codecs.index(self.codec_of[row]), layouts[reads[PARAMS]], {}
            for name, _ in programs[variant].stores:
                if is_last and self.inplace:
                    overwritten.append(reads[name])
                    writes[name] = reads[name]
                else:  # the results follow the step's own arrays
                    like = layouts[reads[name]] if is_last else params._replace(dtype=arithmetic_dtype(params.dtype))
                    filled.append((name, row, like.dtype))
                    writes[name] = len(layouts)
                    layouts.append(like.contiguous())
            if writes or programs[variant].sums:
                work.append((variant, row, reads, writes))
        self.compiled[programs] = plan_calls(self.adapter, programs, layouts, work), overwritten, filled
        return self.compiled[programs]


class Fused:
    """Arrays that fit a plan. It keeps them alive for as long as it knows their addresses."""

    __slots__ = ("addresses", "arrays", "leaves", "plan")

    def __init__(self, plan: Plan, leaves: Leaves, arrays: list[Array], addresses: list[int]) -> None:
        self.plan, self.leaves, self.arrays, self.addresses = plan, leaves, arrays, addresses

    def sums(self, trace: Trace, frames: Sequence[Frame], varied: bool, idle: Collection[int]) -> Callable[[], Frame]:
        """Start the sums, and return a function that waits for them. Each has an entry for each leaf."""
        calls = (self.plan.compiled.get(trace.programs) or self.plan.compile(trace.programs, False))[0]
        launches = [call.bind(self.addresses, trace, frames, varied, idle) for call in calls]
        for run, _ in launches:
            run()

        def collect() -> Frame:
            names = [name for name, *_ in trace.programs[0].sums]
            totals = np.zeros((len(self.leaves.paths), len(names)))
            for call, (_, sums) in zip(calls, launches, strict=True):
                totals[call.rows] = sums() if sums else 0
            return dict(zip(names, totals.T, strict=True))

        return collect

    def stage(
        self, trace: Trace, frames: Sequence[Frame], varied: bool, idle: Collection[int], is_last: bool
    ) -> tuple[Columns, list[Write]]:
        """New columns, and the writes that fill them or update the old ones."""
        plan, addresses, results = self.plan, self.addresses, {}
        calls, overwritten, filled = plan.compiled.get(trace.programs) or plan.compile(trace.programs, is_last)
        writes: list[Write] = []
        if filled:
            columns, params = self.leaves.columns, self.leaves.columns[PARAMS]
            arrays = [
                plan.adapter.empty_like((columns[name] if is_last else params)[row], dtype)
                for name, row, dtype in filled
            ]
            addresses = addresses + plan.adapter.addresses(arrays)
            for (name, row, _), array in zip(filled, arrays, strict=True):
                if name not in results:
                    results[name] = list(columns.get(name, params))
                results[name][row] = array
        elif overwritten:
            if idle:
                overwritten = [place for place in overwritten if plan.cells[place][1] not in idle]
            writes.append(lambda: plan.adapter.mark_written(list(map(self.arrays.__getitem__, overwritten))))
        for call in calls:
            writes.append(call.bind(addresses, trace, frames, varied, idle)[0])
        return results, writes


class PlanCache:
    """The plans of the last step: one for its own arrays, and one after each whole-tensor pass."""

    def __init__(self) -> None:
        self.plans: dict[int, Plan] = {}
        self.overlap: tuple[Any, list[int]] = (None, [])  # what the last check of overlaps saw and found

    def known(self, leaves: Leaves, inplace: bool, phase: int = 0) -> Fused | None:
        """The last step's plan, if these arrays would pass the same checks."""
        plan, arrays = self.plans.get(phase), leaves.arrays()
        if plan is None or plan.inplace != inplace or plan.columns != [*leaves.columns]:
            return None
        addresses = None if leaves.adapter.why_traced(arrays, inplace) else plan.read_addresses(arrays)
        return None if addresses is None else Fused(plan, leaves, arrays, addresses)

    def planned(self, leaves: Leaves, inplace: bool, phase: int = 0) -> Fused | None:
        """A new plan for checked arrays, if kernels can serve them."""
        adapter, arrays = leaves.adapter, leaves.arrays()
        if adapter.why_traced(arrays, inplace) or why_no_kernel(adapter, arrays):
            return None
        plan = Plan(leaves, inplace)
        read = reader.reader_of(adapter, arrays)
        plan.read_addresses = lambda own: None if (found := read(own)) is None else list(memoryview(found).cast("Q"))
        self.plans[phase] = plan
        return Fused(plan, leaves, arrays, adapter.addresses(arrays))


def cache_if_large(leaves: Leaves) -> PlanCache | None:
    """For a stage that runs seldom. A kernel needs no temporary arrays, which is worth a compilation for large ones."""
    size = sum([prod(getattr(x, "shape", ())) for x in leaves.columns[PARAMS]])
    return PlanCache() if size >= 2**16 and not leaves.adapter.is_compiling() else None
