"""Takes one job through its passes. Elementwise passes wait until a result is needed, and then run as one."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trackopt._engine import numbers
from trackopt._engine.commit import Write, commit
from trackopt._engine.element import NEW, Segment
from trackopt._engine.fused import Fused, PlanCache
from trackopt._engine.numbers import Frame
from trackopt._engine.reference import Row, as_columns
from trackopt._engine.traces import Trace, traced
from trackopt._recipe.passes import Numbers, Skip, Sums, Whole
from trackopt._recipe.recipe import NESTED, Recipe, Route, level_of
from trackopt._state.codecs import EXACT, PARAMS, is_companion
from trackopt._state.leaves import GRADIENTS, Columns, Leaves, check
from trackopt.backends.ir.trace import Program


class Job(NamedTuple):
    """Leaves that share their hyperparameters. `count` and the carried numbers may have an entry for each."""

    route: Route
    leaves: Leaves
    count: Any  # the steps taken
    lr: Any
    carried: Mapping[str, Any]
    cache: PlanCache | None = None  # without one the job runs on the reference
    idle: Collection[int] = ()  # rows to leave alone, whose gradients are stand-ins
    fused: Fused | None = None  # if the caller has already asked the cache


class Run:
    """A job under way. It writes nothing itself.

    Attributes:
        skipped: Whether a guard has abandoned the step. Under a tracer it is an array.
        reports: The carried numbers of the guards that were reached, which stand even then.
        columns: After `finish`, the new arrays, unless the step is in place.
    """

    skipped: Any = False
    reports: Mapping[str, Any] = {}
    columns: Columns = {}  # noqa: RUF012
    programs: tuple[Program, ...] = ()  # those of the last segment, if it was fused
    place = phase = 0

    def __init__(self, job: Job, stage: str, inplace: bool) -> None:
        route, leaves, count, lr, carried, cache, _, fused = self.job = job
        self.recipe: Recipe = route.recipe
        self.stage, self.inplace, self.leaves, adapter = stage, inplace, leaves, leaves.adapter
        self.passes = getattr(route.recipe, stage)
        self.pending: dict[int, Frame] = {}  # the place and the numbers of each elementwise pass that waits
        given = (count, lr, *carried.values())
        self.on_host = fused is not None or not (route.recipe.source.is_traced or any(map(adapter.is_traced, given)))
        self.varied = type(count) is np.ndarray
        self.k = numbers.first_frames(len(route.pools), count, lr, carried, self.on_host)
        self.first_k = self.k.copy()
        if fused is None and cache is not None and self.on_host:
            fused = cache.known(leaves, inplace)
        if fused is None or route.recipe.has_shaped_slots:  # those shapes can depend on hyperparameters
            check(route.recipe, leaves, inplace)
            if fused is None and cache is not None and self.on_host:
                fused = cache.planned(leaves, inplace)
        self.fused = fused

    def advance(self) -> bool:
        """Go on to the end, or to a pass that other jobs may take part in. Says whether it is such a pass."""
        passes, k = self.passes, self.k
        while self.place < len(passes):
            level, step = passes[self.place]
            kind = type(step)
            if kind is Numbers and self.on_host:
                k[level] = numbers.derived_on_host(step.function, k[level])
            elif kind is Numbers:
                k[level] = numbers.derived_in_library(self.leaves.adapter, step.function, k[level])
            elif kind is Sums or (kind is Whole and step.over == "all"):
                return True
            elif kind is Whole and not self.rows:  # the job is here for a guard's reports alone
                self.place, self.pending = len(passes), {}
            elif kind is Whole:
                flag = True if step.when is None else k[level][step.when]
                if not self.on_host or np.any(flag):
                    self.flush()
                    segment = Segment(self.stage, (self.place,), False)
                    was_fused, self.fused = self.fused is not None, None  # or it would keep replaced arrays alive
                    self._renew(self._on_reference(segment, [k[level]], True, step.copy, flag), was_fused)
            elif kind is Skip:
                self._skip(level)
            else:
                self.pending[self.place] = k[level]
            self.place += 1
        return False

    @property
    def rows(self) -> list[int]:
        return [row for row in range(len(self.leaves.paths)) if row not in self.job.idle]

    def start_sums(self) -> Callable[[], Frame]:
        """A function that waits for the sums at hand. Each has an entry for each leaf."""
        frames = {**self.pending, self.place: self.k[self.passes[self.place][0]]}
        segment, frames_used = Segment(self.stage, tuple(frames), False), list(frames.values())
        trace = self._trace(segment, frames_used)
        if self.fused is not None and type(trace) is Trace:
            return self.fused.sums(trace, frames_used, self.varied, self.job.idle)
        adapter, totals = self.leaves.adapter, {}
        for index in self.rows:
            with self.context(index):
                row = Row(self.recipe, self.leaves, index, *[type(trace) is not Trace] * 2)
                for name, factors in row.run(segment, frames_used).items():
                    if name not in totals:
                        totals[name] = [0.0] * len(self.leaves.paths)
                    totals[name][index] = row.inner_product(*factors)
        return lambda: {name: numbers.vector(adapter, parts) for name, parts in totals.items()}

    def take_sums(self, totals: Frame, per_tensor: bool) -> None:
        level = self.passes[self.place][0]
        self.k[level] = {**self.k[level], **totals}
        self.varied = self.varied or per_tensor
        self.on_host = self.on_host and not any(map(self.leaves.adapter.is_traced, totals.values()))
        self.place += 1

    def flush(self) -> None:
        """Run the passes that wait, into new arrays."""
        if self.pending:
            columns, writes = self._staged(is_last=False)
            commit(writes)
            self._renew(columns, self.fused is not None)

    def take_rows(self, rows: Sequence[Row]) -> None:
        """Go on from what a pass over all tensors has made of them."""
        segment, outputs = Segment(self.stage, (self.place,), False), {}
        for row in rows:
            with self.context(row.index):
                outputs[row.index] = row.outputs(segment)
        self._renew(as_columns(self.recipe, self.leaves, outputs), self.fused is not None)
        self.place += 1

    def finish(self) -> list[Write]:
        """Do all that can still fail, and return the writes that complete the job."""
        old, adapter = self.job.leaves.columns, self.leaves.adapter
        if self.skipped is True:
            kept = {} if self.inplace else {name: column for name, column in old.items() if name not in GRADIENTS}
            self.columns = {name: [a if a is None else adapter.copy(a) for a in own] for name, own in kept.items()}
            return []
        columns, writes = self._staged(is_last=True)
        if self.phase:  # slots that an earlier segment has finished
            stored = dict(self.programs[0].stores) if self.programs else {}
            finished = [name for name in self.recipe.slots if NEW + name in self.leaves.columns and name not in stored]
            columns = {name: self.leaves.columns[NEW + name] for name in finished} | columns
        if self.skipped is not False:
            columns = {name: list(map(self._unless_skipped, own, old[name])) for name, own in columns.items()}
        if not self.inplace:
            self.columns = columns
        for name, column in columns.items() if self.inplace else ():
            pairs = [(old[name][row], column[row]) for row in self.rows]
            writes += [adapter.writer(target, values) for target, values in pairs if target is not values]
        return writes

    def count(self) -> Any:
        """The job's count after the step."""
        if type(self.skipped) is bool:
            return self.job.count + (not self.skipped)
        return self.job.count + self.leaves.adapter.cast(~self.skipped, "int32")

    def carried(self) -> dict[str, Any]:
        """The job's carried numbers after the step."""
        return {name: self.reports[name] if name in self.reports else self._carried(name) for name in self.job.carried}

    def context(self, row: int) -> Any:
        return self.leaves.adapter.context(self.leaves.columns[PARAMS][row], self.inplace)

    def _trace(self, segment: Segment, frames: list[Frame]) -> Trace | str:
        if self.fused is not None:
            return traced(self.recipe, segment, frames, self.fused.plan.shared_columns, self.fused.plan.codecs)
        if self.leaves.adapter.is_compiling():
            return "a compiler would read the tracer"
        return traced(self.recipe, segment, frames, [n for n in self.leaves.columns if not is_companion(n)], (EXACT,))

    def _staged(self, is_last: bool) -> tuple[Columns, list[Write]]:
        segment, frames = Segment(self.stage, tuple(self.pending), is_last), list(self.pending.values())
        frames += numbers.last_frames(self.recipe, self.stage, self.job.count, self.first_k) if is_last else []
        trace, self.pending = self._trace(segment, frames), {}
        if self.fused is not None and type(trace) is Trace:
            self.programs = trace.programs if is_last else ()
            return self.fused.stage(trace, frames, self.varied, self.job.idle, is_last)
        return self._on_reference(segment, frames, *[type(trace) is not Trace] * 2), []

    def _on_reference(
        self, segment: Segment, frames: list[Frame], whole: bool, copies: bool, flag: Any = True
    ) -> Columns:
        outputs = {}
        for index in self.rows:
            with self.context(index):
                row = Row(self.recipe, self.leaves, index, whole, copies)
                row.run_if(flag[index] if getattr(flag, "ndim", 0) else flag, segment, frames)
                outputs[row.index] = row.outputs(segment)
            for name in () if segment.is_last else outputs[index].keys() & self.leaves.columns.keys():
                self.leaves.columns[name][index] = outputs[index][name]  # frees this run's earlier value at once
        return as_columns(self.recipe, self.leaves, outputs)

    def _renew(self, columns: Columns, is_fused: bool) -> None:
        leaves = self.leaves = self.leaves.with_columns(columns)
        self.phase += 1
        cache, where = self.job.cache, (leaves, self.inplace, self.phase)
        if is_fused and cache:
            self.fused = cache.known(*where) or cache.planned(*where)

    def _skip(self, level: int) -> None:
        own = {name: self._carried(name) for name in self.job.carried if level_of(name) == level}
        self.reports, flag = {**self.reports, **own}, self.k[level]["skip"]
        if not self.on_host:
            self.skipped = flag if self.skipped is False else flag | self.skipped
        elif np.any(flag):
            self.skipped, self.place = True, len(self.passes)

    def _carried(self, name: str) -> Any:
        old, new = self.job.carried[name], self.k[level_of(name)][name.replace(NESTED, "")]
        if getattr(new, "ndim", 0) > getattr(old, "ndim", 0):
            raise TypeError(f"{self.recipe.name} carries a number for each tensor; keep that in a slot")
        if type(self.skipped) is bool:
            return old if self.skipped else new
        adapter = self.leaves.adapter
        return adapter.function("where")(self.skipped, *[adapter.host_scalar(n, adapter.widest()) for n in (old, new)])

    def _unless_skipped(self, new: Any, old: Any) -> Any:
        adapter = self.leaves.adapter
        return new if new is old else adapter.function("where")(adapter.scalar(self.skipped, "bool", old), old, new)
