"""Steps all parameter groups together: it checks and stages each, and only then writes."""

from collections.abc import Sequence
from functools import partial
from operator import attrgetter
from types import NoneType
from typing import Any

import numpy as np
import torch

from trackopt import _engine, _leaves
from trackopt._leaves import PARAMS, Leaves
from trackopt._rule import Rule
from trackopt.backends.torch_adapter import TORCH
from trackopt.torch import _views
from trackopt.torch._closure import Gradients
from trackopt.torch._group import Group, States

_grad = attrgetter("grad")


class Updater:
    def __init__(self, rule: Rule) -> None:
        self.rule, self.has_sums = rule, bool(rule.sums_over)
        # Rules that couple parameters step them all together, reading a missing gradient as zero.
        self.in_lockstep = rule.sums_over == "all" or rule.staged
        self._unshared: list[int] = []

    def update(self, groups: list[Group], states: States, gradients: list[list[Gradients]] | None = None) -> None:
        """`gradients` has each group's columns. By default there is one, from `.grad`."""
        work, jobs = [], []
        for group in groups:
            columns: list[Any] = gradients[group.number] if gradients else [list(map(_grad, group.params))]
            rows: Sequence[int] = range(len(group.params))
            if gradients or NoneType in map(type, columns[0]):
                rows, columns = self._present(group, columns)
            if rows:
                work.append((group, rows))
                jobs.append(group.job(states, rows, columns))
        if len(jobs) > 1:
            self._check_unshared(jobs)
        if self.in_lockstep:
            self._check_lockstep(work)
        if self.has_sums and jobs:
            params = [[group.params[row] for row in rows] if group.needs_views else [] for group, rows in work]
            jobs = _engine.settle(jobs, partial(_views.sum_across_shards, params))
        commits = []
        for job in jobs:
            commits.append(job.runner.stage(job.k, job.varied))
        for i, (group, rows) in enumerate(work):
            group.numbers.count_step(group.rule, rows, jobs[i].k)  # first: Ctrl-C is raised only after a kernel ends
            if group.needs_views:
                TORCH.mark_written([group.params[row] for row in rows])
            commits[i]()

    def _present(self, group: Group, columns: list[Gradients]) -> tuple[Sequence[int], list[Any]]:
        """The rows to step, and their gradients."""
        rows = [
            row
            for row, param in enumerate(group.params)
            if any(column[row] is not None for column in columns) or (self.in_lockstep and param.requires_grad)
        ]
        return rows, [
            [torch.zeros_like(group.params[row]) if column[row] is None else column[row] for row in rows]
            for column in columns
        ]

    def _check_unshared(self, jobs: list[_engine.Job]) -> None:
        """Each job has checked its own arrays; this finds two groups that share memory."""
        params = [x for job in jobs for x in job.leaves.columns[PARAMS]]
        addresses = TORCH.addresses(params)
        if addresses != self._unshared:
            _leaves.check_unshared(Leaves(TORCH, [p for job in jobs for p in job.leaves.paths], {PARAMS: params}))
            self._unshared = addresses

    def _check_lockstep(self, work: list[tuple[Group, Sequence[int]]]) -> None:
        name = type(self.rule).__name__
        if self.rule.staged and any(_views.is_distributed(p) for group, _ in work for p in group.params):
            raise ValueError(f"{name} works on whole tensors, so it cannot step DTensor parameters")
        for group, rows in work:
            first, first_row = work[0][0], work[0][1][0]
            count, counts = first.numbers.counts[first_row], group.numbers.counts_of(rows)
            if counts.count(count) < len(counts):
                odd = int(np.argmax(np.not_equal(counts, count)))
                raise RuntimeError(
                    f"{name} has one step count for all parameters, but {first.label(first_row)} has taken {count} "
                    f"and {group.label(rows[odd])} {counts[odd]}; none can be unfrozen after the first step"
                )
