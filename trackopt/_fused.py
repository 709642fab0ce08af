"""Runs a rule's traces as kernels."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from trackopt import _leaves
from trackopt._leaves import GRADIENTS, RESIDUAL, Columns, Leaves, WriteGuard
from trackopt._scalars import Scope
from trackopt._traces import Trace, Traces
from trackopt.backends import cpu, plan
from trackopt.backends.adapter import Adapter, Array
from trackopt.backends.plan import Call

if TYPE_CHECKING:
    from trackopt._rule import Rule


def obstacle(adapter: Adapter, arrays: list[Array]) -> str | None:
    """Why no kernel can serve arrays such as these."""
    return adapter.obstacle(arrays) or cpu.obstacle(
        {layout.dtype for layout in map(adapter.layout, arrays) if layout.gpu is None}
    )


class Plan:
    """The outcome of checking a step's arrays. It holds for as long as their traits stay the same."""

    def __init__(self, rule: "Rule", leaves: Leaves, inplace: bool) -> None:
        _leaves.check(rule, leaves, inplace)
        adapter, arrays = leaves.adapter, leaves.arrays()
        self.columns, self.inplace = list(leaves.columns), inplace
        self.obstacle = obstacle(adapter, arrays)
        if self.obstacle:
            return
        self.layouts, self.addresses_of = list(map(adapter.layout, arrays)), adapter.reader(arrays)
        self.cells = leaves.cells()
        self.places: list[dict[str, int]] = [{} for _ in leaves.paths]
        for place, (column, row) in enumerate(self.cells):
            self.places[row][column] = place
        self.precisions = sorted({RESIDUAL in places for places in self.places})
        self.guard = WriteGuard(leaves, self.layouts) if inplace else None
        self._by_programs: dict[tuple[Any, ...], tuple[list[tuple[bool, Call]], list[int]]] = {}
        self._by_stage: dict[str, tuple[Traces, list[tuple[Trace, Call]], list[int]]] = {}

    def calls(self, adapter: Adapter, traces: Traces, stage: str) -> tuple[list[tuple[Trace, Call]], list[int]]:
        """A stage's calls, and the places of the arrays that it gives new values."""
        known = self._by_stage.get(stage)
        if known is None or known[0] is not traces:
            traced = {is_half: traces.get(stage, is_half) for is_half in self.precisions}
            programs = tuple(trace.program for trace in traced.values())
            if programs not in self._by_programs:
                self._by_programs[programs] = self._build(adapter, traced)
            calls, written = self._by_programs[programs]
            known = self._by_stage[stage] = (traces, [(traced[half], call) for half, call in calls], written)
        return known[1], known[2]

    def _build(self, adapter: Adapter, traced: dict[bool, Trace]) -> tuple[list[tuple[bool, Call]], list[int]]:
        layouts, work = list(self.layouts), []
        written: list[int] = []
        for row, reads in enumerate(self.places):
            program = traced[RESIDUAL in reads].program
            writes = {name: reads[name] for name, _ in program.stores}
            written += writes.values()
            if not self.inplace:  # the results follow the step's own arrays
                for name in writes:
                    writes[name] = len(layouts)
                    layouts.append(layouts[reads[name]].contiguous())
            work.append((program, row, reads, writes))
        calls = plan.plan_calls(adapter, layouts, work)
        return [(RESIDUAL in self.places[call.leaves[0]], call) for call in calls], written


class Fused:
    """A step on arrays that fit `plan`. It keeps them alive for as long as it knows their addresses."""

    def __init__(self, traces: Traces, leaves: Leaves, arrays: list[Array], addresses: list[int], plan: Plan) -> None:
        self.traces, self.leaves, self.arrays, self.plan = traces, leaves, arrays, plan
        self.addresses = addresses

    def has_virtual_zeros(self) -> bool:
        """Whether a gradient is a zero without memory, as autograd can make. Any other such array is refused."""
        found = False
        for (name, row), address, layout in zip(self.plan.cells, self.addresses, self.plan.layouts, strict=True):
            if address == 0 and layout.size:
                found = name in GRADIENTS and self.leaves.adapter.is_virtual_zero(self.leaves.columns[name][row])
                if not found:
                    raise ValueError(f"{self.leaves.label(name, row)} has no memory: its storage was freed")
        return found

    def sums(self, k: Scope, varied: bool) -> Callable[[], dict[str, Any]]:
        calls, _ = self.plan.calls(self.leaves.adapter, self.traces, "sums")
        pending = [call.bind(self.addresses, trace.scalars(k), varied)() for trace, call in calls]

        def collect() -> dict[str, Any]:
            names = [name for name, *_ in self.traces.get("sums", False).program.sums]
            totals = np.zeros((len(self.leaves.paths), len(names)))
            for (_, call), result in zip(calls, pending, strict=True):
                assert result is not None
                totals[call.leaves] = result()
            return dict(zip(names, totals.T, strict=True))

        return collect

    def stage(self, k: Scope, varied: bool) -> Callable[[], Columns]:
        adapter, arrays, addresses = self.leaves.adapter, self.arrays, self.addresses
        calls, written = self.plan.calls(adapter, self.traces, "update")
        results: Columns = {}
        if not self.plan.inplace:
            fresh = [adapter.empty_like(arrays[place]) for place in written]
            addresses = addresses + adapter.addresses(fresh)
            for place, array in zip(written, fresh, strict=True):
                name, row = self.plan.cells[place]
                if name not in results:
                    results[name] = list(self.leaves.columns[name])
                results[name][row] = array
        launches = []
        for trace, call in calls:
            launches.append(call.bind(addresses, trace.scalars(k), varied))

        def commit() -> Columns:
            if self.plan.inplace:
                adapter.mark_written(list(map(arrays.__getitem__, written)))
            for launch in launches:
                launch()
            return results

        return commit


def with_copied_gradients(leaves: Leaves) -> Leaves:
    copies = {
        name: list(map(leaves.adapter.copy, leaves.columns[name])) for name in GRADIENTS if name in leaves.columns
    }
    return leaves._replace(columns={**leaves.columns, **copies})


def kernel_name(adapter: Adapter, params: list[Array]) -> str:
    return " and ".join(sorted({plan.runtime(adapter.layout(x)).NAME for x in params}))
