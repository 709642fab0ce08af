"""Keeps an average true to the model, beyond the step itself: running statistics, and restarts after a load."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
from torch import Tensor, nn

from trackopt._engine.commit import Write, commit
from trackopt._engine.engine import Job, cache_if_large
from trackopt.backends.arrays.torch_internals import direct_buffers, direct_parameters
from trackopt.torch import _model
from trackopt.torch._groups.group import Group, States
from trackopt.torch._modes import running_statistics
from trackopt.torch._modes.running_statistics import Statistic


class Averages:
    """One optimizer's averages. It looks for the modules when it first needs them, and if the parameters change."""

    def __init__(self, model: nn.Module | None) -> None:
        self.model = model
        self.is_in_eval_mode = False
        self.after_load: Callable[[], None] | None = None  # for an optimizer that cannot wait until its next step
        self._searched_for: list[list[Tensor]] = []
        self._statistics: list[Statistic] = []
        self._watch: _model.LoadWatch | None = None
        # What has been loaded since the last step. The buffers are given by their layer and their name.
        self.loaded_params: set[Tensor] = set()
        self.loaded_buffers: set[tuple[nn.Module, str]] = set()
        self.is_optimizer_loaded = False

    def statistics(self, groups: Sequence[Group]) -> list[Statistic]:
        if not any(group.recipe.point_share for group in groups):
            return []
        # A group makes a new list whenever its parameters change.
        if [id(group.listed) for group in groups] != list(map(id, self._searched_for)):
            params = {param for group in groups for param in group.listed}
            if params != {param for listed in self._searched_for for param in listed}:
                modules = _model.modules_of(params, self.model)
                self._statistics = running_statistics.statistics_in(modules, params, self.model)
                layers = [statistic.layer for statistic in self._statistics]
                self._watch = _model.LoadWatch(
                    dict.fromkeys(modules + layers), partial(_note_load, weakref.proxy(self)), self.after_load
                )
            self._searched_for = [group.listed for group in groups]
        return self._statistics

    def has_work_after_step(self, groups: Sequence[Group]) -> bool:
        for group in groups:
            if group.recipe.point_share:
                return True
        return self.is_optimizer_loaded

    def after_step(self, groups: Sequence[Group], states: States, tables: Mapping[Group, np.ndarray]) -> list[Write]:
        """The writes that end a step. `tables` has the new counts and carried numbers of the groups that took it."""
        writes: list[Write] = [partial(setattr, self, "is_optimizer_loaded", False)]
        if statistics := self.statistics(groups):
            # The statistics go with the oldest average, whose share is the least.
            shares = [group.least_point_share(table) for group, table in tables.items() if group.recipe.point_share]
            if shares:
                writes.append(running_statistics.taken_in(statistics, states, min(shares)))
        return writes

    def note_optimizer_load(self) -> None:
        self.is_optimizer_loaded = True
        self.loaded_params, self.loaded_buffers = set(), set()

    def restart_loaded(self, groups: Sequence[Group], states: States) -> None:
        """Start the averages of what has been loaded anew. The groups must be aligned."""
        writes: list[Write] = []
        for group in groups:
            rows = [row for row, param in enumerate(group.params) if param in self.loaded_params]
            if rows and group.recipe.forget:
                leaves = group.leaves_in(states)
                cache = cache_if_large(leaves, group.stage_caches, "forget")
                job = Job(group.route, leaves, count=0, lr=0.0, carried=[], cache=cache)
                run, forget_writes = group.prepared("forget", job, rows)
                table = group.counts.table_after(run, group.counts.table, reports={})
                writes += [*forget_writes, group.counts.writer(table)]
        for statistic in self._statistics:
            if (statistic.layer, statistic.name) in self.loaded_buffers:
                writes.append(partial(statistic.drop, states))
        commit([*writes, self.loaded_params.clear, self.loaded_buffers.clear])


def _note_load(averages: Averages, module: nn.Module, names: list[str]) -> None:
    """Note the tensors whose averages must restart.

    Two kinds of load restart nothing. One in eval mode is an edit, which `train` carries over to the averages. One
    that comes with a load of the optimizer resumes a run.
    """
    if not (averages.is_in_eval_mode or averages.is_optimizer_loaded):
        for name in names:
            if name in direct_buffers(module):
                averages.loaded_buffers.add((module, name))
            elif (param := direct_parameters(module)[name]) is not None:
                averages.loaded_params.add(param)
