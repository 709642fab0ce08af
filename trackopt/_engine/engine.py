"""One step, for every front: check, sum, settle and stage all jobs, and only then write."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trackopt._engine import overlap
from trackopt._engine.commit import Write, commit
from trackopt._engine.fused import Fused, PlanCache
from trackopt._engine.numbers import Frame
from trackopt._engine.reference import Row
from trackopt._engine.run import Job, Run
from trackopt._engine.sparse import Gathered, made_dense, sparse_rows
from trackopt._recipe.passes import Sums
from trackopt._state.leaves import GRADIENTS, Leaves

__all__ = ["Job", "Run", "prepared", "step"]


def step(
    jobs: Sequence[Job], inplace: bool, record: Callable[[list[Run]], list[Write]] | None = None, stage: str = "step"
) -> list[Run]:
    """Run a stage of the jobs' recipes. It happens whole or not at all, with the writes that `record` asks for."""
    runs, writes, gathered = prepared(jobs, inplace, stage)
    commit(writes if record is None else record(runs) + writes)
    for place, own in gathered.items():
        runs[place].columns = own.merged(runs[place].columns)
    return runs


def prepared(jobs: Sequence[Job], inplace: bool, stage: str) -> tuple[list[Run], list[Write], dict[int, Gathered]]:
    """Do all of a stage that can fail. Gives its runs, the writes that complete it, and each job's sparse rows."""
    jobs[0].leaves.adapter.refuse_capture()
    jobs, gathered = list(jobs), {}
    for place, job in enumerate(jobs):
        rows = sparse_rows(job.leaves) if job.fused is None else []
        if rows and job.route.recipe.takes_dense_step:
            jobs[place] = job._replace(leaves=made_dense(job.leaves, rows))
        elif rows:
            gathered[place] = Gathered(job.route.recipe, job.leaves, rows, inplace)
            jobs[place] = job._replace(leaves=gathered[place].leaves)
    runs = [Run(job, stage, inplace) for job in jobs]
    # In the stage "rest" the gradients are stand-ins that nothing reads, so they may lie in written memory.
    if _gradients_need_copies(runs, [own.sparse_part() for own in gathered.values()], inplace and stage != "rest"):
        runs = [Run(_with_copied_gradients(job), stage, inplace) for job in jobs]
    waiting = [run for run in runs if run.advance()]
    while waiting:
        # Inner rules first: a wrapper's pass has to wait for every job that it wraps.
        deepest = max([run.passes[run.place][0] for run in waiting])
        pools: dict[Any, list[Run]] = {}
        for run in waiting:
            level, own = run.passes[run.place]
            if level == deepest:
                pools.setdefault((run.job.route.pools[level], type(own), own.over), []).append(run)
        for (_, kind, over), pool in pools.items():
            _sum(pool, per_tensor=over == "tensor") if kind is Sums else _on_all_tensors(pool)
        waiting = [run for run in waiting if run.advance()]
    writes: list[Write] = []
    for run in runs:
        # Kernels go first, since a plain copy could overwrite a gradient that they read.
        place = len(writes) if run.fused is None else 0
        writes[place:place] = run.finish()
    for place, own in gathered.items():
        writes += own.writes() if inplace else []
        runs[place].programs = ()  # such a step cannot be repeated
    return runs, writes, gathered


def _gradients_need_copies(runs: list[Run], scattered: list[Leaves], inplace: bool) -> bool:
    """Refuse memory that cannot be stepped. A gradient may lie in written memory, or be a zero that has none."""
    found, parts = False, []
    for run in runs:
        if run.fused is not None and 0 in run.fused.addresses:
            found |= _has_virtual_zeros(run.fused)
        if inplace and (part := run.fused or overlap.located(run.leaves)):
            parts.append((part, run.job.idle))
    for leaves in scattered:
        if inplace and (part := overlap.located(leaves)):
            parts.append((part, ()))
    return (bool(parts) and overlap.gradients_at_risk(parts, runs[0].job.cache or PlanCache())) or found


def _has_virtual_zeros(fused: Fused) -> bool:
    found, leaves = False, fused.leaves
    for (name, row), address, layout in zip(fused.plan.cells, fused.addresses, fused.plan.layouts, strict=True):
        if address == 0 and layout.size:
            found = name in GRADIENTS and leaves.adapter.is_virtual_zero(leaves.columns[name][row])
            if not found:
                raise ValueError(f"{leaves.label(name, row)} has no memory: its storage was freed")
    return found


def _with_copied_gradients(job: Job) -> Job:
    leaves = job.leaves
    copies = {name: list(map(leaves.adapter.copy, own)) for name, own in leaves.columns.items() if name in GRADIENTS}
    return job._replace(leaves=leaves.with_columns(copies), fused=None)


def _sum(pool: list[Run], per_tensor: bool) -> None:
    pending = [run.start_sums() for run in pool]
    totals = [wait() for wait in pending]
    _add_shards(pool, totals)
    if not per_tensor:
        shared: Frame = {}
        for own in totals:
            for name, parts in own.items():
                shared[name] = shared.get(name, 0) + parts.sum()
        totals = [shared] * len(pool)
    for run, own in zip(pool, totals, strict=True):
        run.take_sums(own, per_tensor)


def _add_shards(pool: list[Run], totals: list[Frame]) -> None:
    """Turn each shard's sums into its whole tensor's, with one message for all shards that lie alike."""
    cells: dict[Any, list[tuple[np.ndarray, int]]] = {}
    for run, own in zip(pool, totals, strict=True):
        for row, shard in enumerate(run.leaves.shards):
            if shard is not None:
                cells.setdefault(shard.add_up, []).extend((sums, row) for sums in own.values())
    for add_up, members in cells.items():
        for (sums, row), whole in zip(members, add_up(np.array([s[row] for s, row in members])), strict=True):
            sums[row] = whole


def _on_all_tensors(pool: list[Run]) -> None:
    level, whole = pool[0].passes[pool[0].place]
    for run in pool:
        run.flush()
    with pool[0].context(0):
        by_run = [[Row(run.recipe, run.leaves, row, True, whole.copy) for row in run.rows] for run in pool]
        rows = [row for own in by_run for row in own]
        ks = [row.numbers(0, run.k[level]) for run, own in zip(pool, by_run, strict=True) for row in own]
        xs, gs, ss = map(list, zip(*[row.arguments(level) for row in rows], strict=True))
        inputs = {id(array) for row in rows for array in row.inputs}
        results = whole.function(rows[0].xp, ks, xs, gs, ss)
        if not isinstance(results, (list, tuple)) or len(results) != len(rows):
            raise TypeError(f"in {pool[0].recipe.name}, a pass over all tensors must return a list of the parameters")
        for row, result, s in zip(rows, results, ss, strict=True):
            row.take(level, whole, result, s)
        given = Counter(id(array) for row in rows for array in row.changed.values())
        foreign = inputs | {identity for identity, times in given.items() if times > 1}
        for row in rows:
            row.foreign = foreign
    for run, own in zip(pool, by_run, strict=True):
        run.take_rows(own)
