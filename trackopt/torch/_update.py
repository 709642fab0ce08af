"""Turns the parameter groups and their gradients into the jobs of one step."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from operator import attrgetter
from types import NoneType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trackopt._engine import engine
from trackopt._engine.commit import Write, commit
from trackopt._engine.engine import Job, Run
from trackopt._engine.repeat import repeat_of
from trackopt._recipe.passes import Skip
from trackopt._recipe.recipe import level_of
from trackopt.backends.arrays.torch import TORCH
from trackopt.torch._groups.group import Group, States
from trackopt.torch._groups.registry import Groups

Getter = Callable[[Tensor], Tensor | None]
_GRAD = (attrgetter("grad"),)


def update(
    groups: Groups,
    states: States,
    getters: Sequence[Getter] = _GRAD,
    also: Callable[[dict[Group, Run]], list[Write]] | None = None,
    stepped: Collection[Tensor] = (),
) -> None:
    """Step the followed groups.

    Args:
        getters: Each gives one of a parameter's gradients.
        also: Gives more writes for the same commit.
        stepped: The parameters that have already taken this step, in the backward pass.
    """
    if groups.repeat is not None and not stepped and _repeated(groups, states):
        return
    jobs: dict[Group, Job] = {}
    groups.repeat, resting = None, []
    for group in groups.all:
        if _has_gradient(group.params, getters) or _has_gradient(group.others, getters):
            jobs[group] = _job(groups, group, states, getters)
        elif group.members:
            resting.append(group)
    if not (jobs or stepped):
        return
    if resting:
        jobs |= _drawn_in(groups, resting, jobs, states, getters)
    _check_lockstep(jobs)

    def record(runs: list[Run]) -> list[Write]:
        by_group, writes, tables = dict(zip(jobs, runs, strict=True)), list[Write](), {}
        for group, run, reports in zip(jobs, runs, _reports(runs), strict=True):
            tables[group] = group.counts.table_after(run, group.counts.table, reports)
            if group.needs_views:  # the engine sees only the views
                writes.append(partial(TORCH.mark_written, [group.params[row] for row in run.rows]))
        if stepped or not all(run.skipped for run in runs):
            writes += _for_averages(groups, states, getters, by_group, stepped, tables)
        writes += [group.counts.writer(table) for group, table in tables.items()]
        return writes + also(by_group) if also else writes

    if not jobs:
        commit(record([]))
        return
    runs = engine.step(list(jobs.values()), True, record)
    if not (resting or also or any(group.needs_views for group in jobs)) and (repeat := repeat_of(runs)):
        groups.repeat = repeat, groups.all.copy()


def _for_averages(
    groups: Groups,
    states: States,
    getters: Sequence[Getter],
    runs: dict[Group, Run],
    stepped: Collection[Tensor],
    tables: dict[Group, np.ndarray],
) -> list[Write]:
    """Average what this step does not move: parameters without a gradient, and running statistics.

    It brings `tables`, the counts and carried numbers after the step, up to date.
    """
    writes: list[Write] = []
    averaged = {}
    for group in groups.all:
        run = runs.get(group)
        if not (group.members and group.recipe.point_share) or (run and run.skipped):
            continue
        job = run.job if run else None
        if run is None and group.recipe.rest and not all(param in stepped for param in group.members):
            job = _resting_job(groups, group, states, getters)
        if job is not None and group.recipe.rest:
            idle = job.idle if run else range(len(group.params))
            if resting := [row for row in idle if group.params[row] not in stepped]:
                rest, own = group.prepared("rest", job, resting)
                tables[group] = group.counts.table_after(rest, tables.get(group, group.counts.table))
                writes += own
        if group in tables or (stepped and group.is_aligned):
            averaged[group] = tables.get(group, group.counts.table)
    return writes + groups.averages.after_step(groups.all, states, averaged)


def _resting_job(groups: Groups, group: Group, states: States, getters: Sequence[Getter]) -> Job | None:
    """The job of a group without any gradient, if one of its parameters has state."""
    if not group.params:
        groups.align(group, states)
    return _job(groups, group, states, getters) if group.params else None


def _repeated(groups: Groups, states: States) -> bool:
    """Take the step as a repeat of the last one, if the groups are as they were."""
    (repeat, last), jobs, writes = groups.repeat, [], []  # type: ignore[misc]
    if groups.all != last:
        return False
    for group in last:
        params = group.params
        if group.members:
            entries: list[Any] = list(map(states.get, params))
            if not (group.is_aligned and group.counts.are_viewed_by(entries)):
                return False
            if group.others and _has_gradient(group.others, _GRAD):
                return False
            counts = group.counts
            arrays, steps = params.copy(), counts.steps.tolist()
            for key in group.slot_keys.values():
                for entry in entries:  # a comprehension would cost a small step a few per cent
                    arrays.append(entry.get(key))
            for key in group.companions.values():
                arrays += [entry[key] for entry in entries if key in entry]
            arrays.extend(map(_GRAD[0], params))
            if steps[0] == 0 or steps.count(steps[0]) < len(steps):
                return False
            jobs.append((group.recipe, arrays, steps[0], group.lr()))
            writes.append(partial(counts.steps.fill, steps[0] + 1))
    return repeat.step(jobs, writes)  # type: ignore[arg-type]


def _reports(runs: list[Run]) -> list[dict[str, float]]:
    """A guard reports the same to all its parameters, also to those that have joined it late."""
    keyed = [{name: (name, run.job.route.pools[level_of(name)]) for name in run.reports} for run in runs]
    largest: dict[Any, float] = {}
    for run, keys in zip(runs, keyed, strict=True):
        for name, key in keys.items():
            largest[key] = max(np.max(run.reports[name]), largest.get(key, 0))
    return [{name: largest[key] for name, key in keys.items()} for keys in keyed]


def _has_gradient(params: list[Tensor], getters: Sequence[Getter]) -> bool:
    for param in params:
        for get in getters:
            if get(param) is not None:
                return True
    return False


def _job(groups: Groups, group: Group, states: States, getters: Sequence[Getter]) -> Job:
    job = None
    if not (group.others and _has_gradient(group.others, getters)):
        gradients, idle = _gradients(group, getters)
        job = group.job(states, gradients, idle)
    if job is None:
        groups.align(group, states, {param for param in group.members if _has_gradient([param], getters)})
        gradients, idle = _gradients(group, getters)
        job = group.job_on(group.leaves_in(states, gradients), idle)
    if group.recipe.begin or group.has_differences:
        group.begin(states, idle)
    return job


def _gradients(group: Group, getters: Sequence[Getter]) -> tuple[list[list[Any]], Collection[int]]:
    """The columns of gradients, and the rows to leave alone. Such a row has its parameter, so that the plan fits."""
    columns = [list(map(getters[0], group.params))]
    if len(getters) == 1 and NoneType not in map(type, columns[0]):
        return columns, ()
    columns += [list(map(get, group.params)) for get in getters[1:]]
    idle, lockstep = set(), group.recipe.lockstep
    for row in {row for column in columns for row, gradient in enumerate(column) if gradient is None}:
        param = group.params[row]
        if columns[0][row] is None and columns[-1][row] is None and not (lockstep and param.requires_grad):
            idle.add(row)
        for column in columns:
            if column[row] is None:
                column[row] = param.detach() if row in idle else torch.zeros_like(param)
    return columns, idle


def _drawn_in(
    groups: Groups, resting: list[Group], jobs: dict[Group, Job], states: States, getters: Sequence[Getter]
) -> dict[Group, Job]:
    """The jobs of groups without a gradient that share their count, or a guard's reports, with one that has any."""
    templates, pools = {group.template for group in jobs}, {group.route.pools[0] for group in jobs}
    drawn = {}
    for group in resting:
        is_guarded = group.route.pools[0] in pools and any(type(step) is Skip for _, step in group.recipe.step)
        if is_guarded or (group.recipe.lockstep and group.template in templates):
            job = _resting_job(groups, group, states, getters)
            if job is not None:
                drawn[group] = job if group.template in templates else job._replace(idle=range(len(group.params)))
    return drawn


def _check_lockstep(jobs: dict[Group, Job]) -> None:
    firsts: dict[Any, tuple[Group, int]] = {}
    for group, job in jobs.items():
        if group.recipe.lockstep:
            steps, rows = group.counts.steps, [row for row in range(len(group.params)) if row not in job.idle]
            for row in rows[:1] if type(job.count) is int else rows:
                first, first_row = firsts.setdefault(group.template, (group, row))
                if steps[row] != first.counts.steps[first_row]:
                    raise RuntimeError(
                        f"{group.template.name} has one step count for all parameters, but {first.label(first_row)} "
                        f"has taken {first.counts.steps[first_row]:.0f} and {group.label(row)} {steps[row]:.0f}; "
                        "none can be unfrozen after the first step"
                    )
