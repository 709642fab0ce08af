"""The step under `capturable=True`, whose counts and numbers stay on the GPU.

A step that needs to see them, as the first one of some rules does, reads them and runs as any other. A capture of such
a step is refused.
"""

from collections.abc import Collection, Hashable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from trackopt._engine import capturable, engine
from trackopt._engine.capturable import is_on_a_gpu
from trackopt._engine.commit import Write
from trackopt._engine.engine import Job
from trackopt._engine.lowered import schedule_of
from trackopt._engine.run import Run
from trackopt._recipe.checks import plain
from trackopt._recipe.recipe import level_of
from trackopt._state.leaves import Leaves
from trackopt.backends.arrays.torch import TORCH
from trackopt.torch import _views
from trackopt.torch._groups.group import Group, Options
from trackopt.torch._state.counts import DeviceCounts
from trackopt.torch._update import OptimizerStep

Stepping = dict[Group, tuple[Leaves, Collection[int]]]  # for each group that has a gradient, its arrays and idle rows


class CapturableStep(OptimizerStep):
    def take(self) -> None:
        stepping = {group: self._leaves(group) for group in self.groups.all if self._has_gradient(group.members)}
        self._require_one_gpu(stepping)
        for hazard in self._hazards_of_replay(stepping):
            TORCH.refuse_capture(hazard)
        reason = next(self._reasons_to_read_counts(stepping), None) if stepping else "nothing has a gradient"
        if reason is None:
            self._take_on_device(stepping)
            return
        TORCH.refuse_capture(reason)
        for group in self.groups.all:
            group.follow_settings(reads_device=True)
        self._take_from_scratch()

    def _require_one_gpu(self, groups: Collection[Group]) -> None:
        devices = {group.counts.on_device.device if type(group.counts) is DeviceCounts else None for group in groups}
        if None in devices or len(devices) > 1:
            params = [_views.local(param) for group in groups for param in group.params]
            reason = capturable.why_no_device(TORCH, params)
            raise capturable.refusal(next(iter(groups)).template.name, reason or "its state is on another device")

    def _hazards_of_replay(self, stepping: Stepping) -> Iterator[str]:
        """What is right in this step, and would be wrong in a replay."""
        for group in self.groups.all:
            idle = stepping[group][1] if group in stepping else range(len(group.params))
            for row in idle:
                if group.params[row].requires_grad:
                    yield f"{group.label(row)} has no gradient, and no replay would move it"
            if "initial_lr" in group.options and not is_on_a_gpu(group.options["lr"]):
                yield "a scheduler has set lr, and replays see a new one only if lr is a tensor on the GPU"
            if "max_momentum" in group.options:
                yield "a scheduler cycles the momentum, which no replay would see; give it cycle_momentum=False"

    def _reasons_to_read_counts(self, stepping: Stepping) -> Iterator[str]:
        """Why this step cannot run on the device alone.

        It is safe to judge by the counts that were last seen: no step on the device changes what is asked of them here.
        """
        if self.groups.averages.statistics(self.groups.all):
            yield "it averages running statistics, such as BatchNorm's, on the host's schedule"
        common: dict[Hashable, set[float]] = {}  # for each number that all parameters should share, its values
        for group in self.groups.all:
            if group not in stepping:
                if group.params:
                    yield f"no parameter of group {group.number} has a gradient"
                continue
            _, idle = stepping[group]
            recipe, seen = group.recipe, _counts_of(group).last_seen
            if idle and (recipe.rest or recipe.lockstep):
                yield f"{group.label(min(idle))} has been frozen, and {recipe.name} goes on counting for it"
            if any(group.shards) and schedule_of(recipe).beyond_elements:
                yield f"{recipe.name} needs the other processes' shards"
            is_first = recipe.begin and any(row not in idle for row in np.flatnonzero(seen[0] == 0).tolist())
            if is_first or group.has_differences:
                yield f"the first step of {recipe.name} sets up its state; take one before the capture"
            if recipe.lockstep:
                common.setdefault(group.template, set()).update(seen[0].tolist())
            for position, name in enumerate(recipe.carried):
                if name in recipe.shared:  # as bits, since a norm may be NaN
                    pool = group.route.pools[level_of(name)]
                    common.setdefault((name, pool), set()).update(seen[1 + position].view("int64").tolist())
        if any(len(values) > 1 for values in common.values()):
            yield "some parameters have joined late; take one step before the capture"

    def _take_on_device(self, stepping: Stepping) -> None:
        self.stepping, jobs = list(stepping), []
        device = capturable.numbers_for(TORCH, _counts_of(self.stepping[0]).on_device, [])
        assert device is not None
        for group, (leaves, idle) in stepping.items():
            count, *rows = device.view(_counts_of(group).on_device)
            names = group.recipe.carried
            carried = [row[0] if name in group.recipe.shared else row for name, row in zip(names, rows, strict=True)]
            lr = group.options["lr"] if is_on_a_gpu(group.options["lr"]) else group.lr()
            jobs.append(Job(group.route, leaves, count, lr, carried, group.cache, idle, device))
        engine.step(jobs, inplace=True, record=self._record_on_device)

    def _record_on_device(self, runs: Sequence[Run]) -> list[Write]:
        writes = self.groups.averages.after_step(self.groups.all, self.states, {})
        for group, run in zip(self.stepping, runs, strict=True):
            assert run.live is not None
            device, adapter = run.live.device, run.numbers_adapter
            is_idle = device.mask(run.idle, len(group.params)) if run.idle else None
            names, table = ["step", *group.recipe.carried], device.view(_counts_of(group).on_device)
            for name, row, number in zip(names, table, [run.new_count(), *run.new_carried()], strict=True):
                if is_idle is not None and name not in group.recipe.shared:
                    number = adapter.xp.where(is_idle, row, number)
                writes.append(partial(adapter.write, row, number))
            if group.needs_views:
                writes.append(partial(TORCH.mark_written, [group.params[row] for row in run.rows]))
        return writes


def _counts_of(group: Group) -> DeviceCounts:
    assert type(group.counts) is DeviceCounts
    return group.counts


def keep_live_tensors(current: Sequence[Options], loaded: Sequence[Options]) -> list[Write]:
    """Keep the hyperparameters that are tensors on the GPU, since a graph reads them at their addresses.

    They are put into the `loaded` groups. The writes that are returned fill them with the loaded values.
    """
    writes: list[Write] = []
    filled: dict[int, float] = {}

    def kept(ours: object, saved: object) -> object:
        if isinstance(ours, tuple | list) and isinstance(saved, tuple | list) and len(ours) == len(saved):
            return tuple(map(kept, ours, saved)) if any(map(is_on_a_gpu, ours)) else saved
        if not (isinstance(ours, Tensor) and is_on_a_gpu(ours) and isinstance(value := plain(saved), int | float)):
            return saved
        if filled.setdefault(id(ours), value) != value:  # groups that share it were saved with different values
            return torch.full_like(ours, value)
        writes.append(partial(ours.detach().fill_, value))
        return ours

    for ours, options in zip(current, loaded, strict=True):
        options |= {key: kept(ours[key], options[key]) for key in ours.keys() & options.keys() - {"params"}}
    return writes
