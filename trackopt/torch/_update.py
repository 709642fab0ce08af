"""Turns the parameter groups and their gradients into the jobs of one step.

What happens to a parameter without a gradient:

- If it has no state, as when it has always been frozen, it is among `group.others`, and in no job.
- If it is trainable and its rule is in lockstep, it steps with a gradient of zeros.
- If others of its group have a gradient, it is an idle row of the group's job.
- If none has, the group is resting. It then has no job, unless it shares a guard or a count with a group that steps.

Under `Averaged`, one that does not step then takes the stage "rest", which keeps its average up with the others.
"""

from collections.abc import Callable, Collection, Hashable, Sequence
from functools import partial
from operator import attrgetter
from types import NoneType

import numpy as np
import torch
from torch import Tensor

from trackopt._engine import engine
from trackopt._engine.commit import Write, commit
from trackopt._engine.engine import Job
from trackopt._engine.lowered import schedule_of
from trackopt._engine.run import Run
from trackopt._recipe.recipe import level_of
from trackopt._state.leaves import Leaves
from trackopt.backends.arrays import Array
from trackopt.backends.arrays.torch import TORCH
from trackopt.torch._groups.group import Group, States
from trackopt.torch._groups.registry import Groups, LastStep

Getter = Callable[[Tensor], Tensor | None]
_GRAD = (attrgetter("grad"),)


class OptimizerStep:
    """One step of the followed groups.

    Args:
        getters: Each gives one of a parameter's gradients.
        more_writes: Gives more writes for the same commit.
        stepped: The parameters that have already taken this step, in the backward pass.
    """

    def __init__(
        self,
        groups: Groups,
        states: States,
        getters: Sequence[Getter] = _GRAD,
        more_writes: Callable[[Sequence[Run]], list[Write]] | None = None,
        stepped: Collection[Tensor] = (),
    ) -> None:
        self.groups, self.states, self.getters = groups, states, getters
        self.more_writes, self.stepped = more_writes, stepped
        self.stepping: list[Group] = []  # the group of each run

    def take(self) -> None:
        last = self.groups.last_step
        if last is None or self.stepped or not self._run_again(last):
            self._take_from_scratch()

    def _run_again(self, last: LastStep) -> bool:
        """Step with the last step's `Bound`, if the same groups have gradients and their state is as it was."""
        if self.groups.all != last.groups:
            return False
        for group in last.resting:
            if self._has_gradient(group.members):
                return False
        runs = []
        for group in last.stepping:
            if not self._has_gradient(group.params) or (group.others and self._has_gradient(group.others)):
                return False
            run = group.run_as_before(self.states, *self._gradients(group))
            if run is None:
                return False
            runs.append(run)
        self.stepping = last.stepping
        if last.has_lockstep:
            _check_lockstep(self.stepping, runs)
        if not last.bound.admit(runs):
            return False
        last.bound.run(runs, self._record)
        return True

    def _take_from_scratch(self) -> None:
        groups, jobs, resting = self.groups, {}, []
        groups.last_step = None
        for group in groups.all:
            if self._has_gradient(group.members):
                jobs[group] = self._job(group)
            elif group.members:
                resting.append(group)
        if not (jobs or self.stepped):
            return
        joining = self._jobs_without_gradients(resting, jobs) if resting else {}
        self.stepping, all_jobs = [*jobs, *joining], [*jobs.values(), *joining.values()]
        _check_lockstep(self.stepping, all_jobs)
        if not all_jobs:
            commit(self._record([]))
            return
        bound = engine.step(all_jobs, inplace=True, record=self._record).bound
        if bound is not None and not joining and not any(group.needs_views for group in jobs):
            has_lockstep = any(group.recipe.lockstep for group in jobs)
            groups.last_step = LastStep(bound, groups.all.copy(), self.stepping, resting, has_lockstep)

    def _record(self, runs: Sequence[Run]) -> list[Write]:
        """The writes that keep the counts, the carried numbers and the averages up with these runs."""
        writes: list[Write] = []
        tables: dict[Group, np.ndarray] = {}
        reports = None
        is_taken = bool(self.stepped)
        has_averages = self.groups.averages.has_work_after_step(self.groups.all)
        for job, run in enumerate(runs):
            group = self.stepping[job]
            counts = group.counts
            if counts.names or counts.shared or run.idle or run.is_per_tensor or has_averages or group.is_capturable:
                if run.guards and reports is None:
                    reports = _common_reports(runs)
                tables[group] = counts.table_after(run, counts.table, reports[job] if reports else {})
            else:  # the usual case: all rows have one count, and nothing else to record
                writes.append(partial(counts.steps.fill, run.new_count()))
            is_taken = is_taken or not run.skipped
            if group.needs_views:  # the engine sees only the views
                writes.append(partial(TORCH.mark_written, [group.params[row] for row in run.rows]))
        if is_taken and has_averages:
            writes += self._for_averages(dict(zip(self.stepping, runs, strict=True)), tables)
        for group, table in tables.items():
            writes.append(group.counts.writer(table))
        if self.more_writes:
            writes += self.more_writes(runs)
        return writes

    def _for_averages(self, runs: dict[Group, Run], tables: dict[Group, np.ndarray]) -> list[Write]:
        """Average what this step does not move: parameters without a gradient, and running statistics.

        It brings `tables`, the counts and carried numbers after the step, up to date.
        """
        writes: list[Write] = []
        averaged = {}
        for group in self.groups.all:
            run = runs.get(group)
            if not (group.members and group.recipe.point_share) or (run and run.skipped):
                continue
            job = self._job_for_rest(group, run) if group.recipe.rest else None
            without_gradient = run.idle if run else range(len(group.params))
            if job is not None and (rows := [r for r in without_gradient if group.params[r] not in self.stepped]):
                rest, rest_writes = group.prepared("rest", job, rows)
                tables[group] = group.counts.table_after(rest, tables.get(group, group.counts.table), reports={})
                writes += rest_writes
            if group in tables or (self.stepped and group.is_aligned):
                averaged[group] = tables.get(group, group.counts.table)
        return writes + self.groups.averages.after_step(self.groups.all, self.states, averaged)

    def _job_for_rest(self, group: Group, run: Run | None) -> Job | None:
        """The group's job, if any of its parameters may have stood still."""
        if run is not None:
            return group.job_on(run.given, run.idle) if run.idle else None
        if all(param in self.stepped for param in group.members):
            return None
        return self._job_if_stateful(group)

    def _job_if_stateful(self, group: Group) -> Job | None:
        """The job of a group without any gradient, if one of its parameters has state."""
        if not group.params:
            self.groups.align(group, self.states)
        return self._job(group) if group.params else None

    def _jobs_without_gradients(self, resting: list[Group], jobs: dict[Group, Job]) -> dict[Group, Job]:
        """Those of the resting groups that share their count, or a guard's reports, with a group that steps."""
        templates, pools = {group.template for group in jobs}, {group.route.pools[0] for group in jobs}
        joining = {}
        for group in resting:
            is_guarded = group.route.pools[0] in pools and schedule_of(group.recipe).can_skip
            if is_guarded or (group.recipe.lockstep and group.template in templates):
                job = self._job_if_stateful(group)
                if job is None:
                    continue
                if group.template not in templates:  # it joins only for the guard's reports
                    job = job._replace(idle=range(len(group.params)))
                joining[group] = job
        return joining

    def _has_gradient(self, params: Collection[Tensor]) -> bool:
        for param in params:
            for get in self.getters:
                if get(param) is not None:
                    return True
        return False

    def _job(self, group: Group) -> Job:
        job = group.job_on(*self._leaves(group))
        if group.recipe.begin or group.has_differences:
            group.begin(self.states, job.idle)
        return job

    def _leaves(self, group: Group) -> tuple[Leaves, Collection[int]]:
        """The group's arrays, after its state has been made to fit, and its idle rows."""
        if not (group.needs_reblocking or (group.others and self._has_gradient(group.others))):
            gradients, idle = self._gradients(group)
            if (leaves := group.leaves_as_before(self.states, gradients)) is not None:
                return leaves, idle
        wanted = {param for param in group.members if self._has_gradient([param])}
        self.groups.align_for_step(group, self.states, wanted)
        gradients, idle = self._gradients(group)
        return group.leaves_in(self.states, gradients), idle

    def _gradients(self, group: Group) -> tuple[list[list[Array]], Collection[int]]:
        """The columns of gradients, and the rows to leave alone. Those get their parameter, to fit the plan."""
        columns = [list(map(self.getters[0], group.params))]
        if len(self.getters) == 1 and NoneType not in map(type, columns[0]):
            return columns, ()
        columns += [list(map(get, group.params)) for get in self.getters[1:]]
        idle, lockstep = set(), group.recipe.lockstep
        for row in {row for column in columns for row, gradient in enumerate(column) if gradient is None}:
            param = group.params[row]
            has_no_gradient = columns[0][row] is None and columns[-1][row] is None  # there are one or two columns
            if has_no_gradient and not (lockstep and param.requires_grad):
                idle.add(row)
            for column in columns:
                if column[row] is None:
                    column[row] = param.detach() if row in idle else torch.zeros_like(param)
        return columns, idle


def _common_reports(runs: Sequence[Run]) -> list[dict[int, float]]:
    """A guard reports the same to all its parameters, also to those that have joined it late."""
    largest: dict[Hashable, float] = {}
    keys_by_run = []
    for run in runs:
        keys = {}
        for ref, value in run.reports().items():
            key = ref.name, run.route.pools[level_of(ref.name)]
            keys[ref.position] = key
            largest[key] = max(value if type(value) is float else np.max(value), largest.get(key, 0))
        keys_by_run.append(keys)
    return [{position: largest[key] for position, key in keys.items()} for keys in keys_by_run]


def _check_lockstep(groups: Sequence[Group], jobs: Sequence[Job | Run]) -> None:
    """Refuse a step in which the parameters of a rule with one count have different counts."""
    firsts: dict[Hashable, tuple[Group, int]] = {}
    for group, job in zip(groups, jobs, strict=True):
        if not group.recipe.lockstep:
            continue
        steps = group.counts.steps
        for row in range(len(group.params)):
            if row in job.idle:
                continue
            first, first_row = firsts.setdefault(group.template, (group, row))
            if steps[row] != first.counts.steps[first_row]:
                raise RuntimeError(
                    f"{group.template.name} has one step count for all parameters, but {first.label(first_row)} "
                    f"has taken {first.counts.steps[first_row]:.0f} and {group.label(row)} {steps[row]:.0f}; "
                    "none can be unfrozen after the first step"
                )
            if type(job.count) is int:  # the group's other rows have the same
                break
