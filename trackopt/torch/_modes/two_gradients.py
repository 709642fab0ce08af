"""`step(closure)` and `refresh(closure)` for the rules that take their gradients themselves."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trackopt._engine import engine
from trackopt._engine.commit import Write, commit
from trackopt._engine.run import Run
from trackopt._state.codecs import PARAMS
from trackopt._state.tree import label
from trackopt.backends.arrays.torch import TORCH
from trackopt.torch import _shards, _views
from trackopt.torch._groups.group import Group, States
from trackopt.torch._groups.registry import Groups
from trackopt.torch._modes import closure_passes
from trackopt.torch._modes.closure_passes import Closure, Closures
from trackopt.torch._update import OptimizerStep


def step(closures: Closures, groups: Groups, states: States, closure: Closure | None) -> object:
    closure, params, guard = _prepared(closures, groups.all, states, closure, "step")
    for group in groups.all:
        if not group.options.get("refreshed", True):
            name = group.template.name
            raise RuntimeError(f"{name} starts from a full gradient: call refresh(closure) before step(closure)")
    anchors = {
        param: states[param][group.slot_keys[group.recipe.anchor or ""]]
        for group in groups.all
        for param in group.params
        if param.requires_grad
    }
    undo: list[Write] = []

    def conclude(runs: Sequence[Run]) -> list[Write]:
        """For a parameter that had no gradient, the previous point is now its current one."""
        is_taken = not all(run.skipped for run in runs)
        still = [
            param
            for group in groups.all
            if is_taken and group.recipe.second_gradient == "previous" and not group.recipe.lockstep
            for param in group.params
            if param in anchors and gradients[param] is None and anchor_gradients[param] is None
        ]
        return [*[partial(TORCH.write, anchors[param], param) for param in still], undo.clear]

    try:
        passes = closures.paired(closure, params, anchors, guard, undo)
        gradients = dict(zip(params, passes.at_params, strict=True))
        anchor_gradients = dict(zip(params, passes.at_anchor, strict=True))
        OptimizerStep(groups, states, getters=(gradients.get, anchor_gradients.get), more_writes=conclude).take()
    except BaseException:
        commit(undo)
        raise
    return passes.loss


def refresh(closures: Closures, groups: Groups, states: States, closure: Closure | None) -> Any:
    closure, params, guard = _prepared(closures, groups.all, states, closure, "refresh")
    undo: list[Write] = []
    try:
        loss = closures.single(closure, params, guard, undo)
        writes: list[Write] = []
        prepared = []  # it keeps alive the arrays whose addresses the writes have
        for group in groups.all:
            if group.recipe.restart:
                for rows in group.batches(range(len(group.params))):
                    gradients = [torch.zeros_like(x) if x.grad is None else x.grad for x in group.params[rows]]
                    job = group.job_for(states, rows, "refresh", [gradients])
                    prepared.append(engine.prepare([job], inplace=True, stage="restart"))
                    writes += prepared[-1].writes
                writes.append(partial(group.options.update, refreshed=True))
        commit([*writes, undo.clear])
    except BaseException:
        commit(undo)
        raise
    return loss


def _prepared(
    closures: Closures, groups: list[Group], states: States, closure: Closure | None, method: str
) -> tuple[Closure, list[Tensor], AbstractContextManager[object]]:
    """The closure, all parameters, and the context that guards a pass against half precision."""
    name = next(group for group in groups if not group.template.is_frozen).template.name
    if closure is None:
        raise RuntimeError(
            f"{name} takes its gradients itself: call {method}(closure), with a closure that computes the loss, "
            "calls backward() and returns the loss"
        )
    for group in groups:
        for param, path in group.members.items():
            if torch.nn.parameter.is_lazy(param):
                raise RuntimeError(
                    f"{label(PARAMS, path)} is lazy, and {name} needs its value: run the model once first"
                )
        group.begin(states)
    _shards.reshard(closures.module, groups)
    params = [param for group in groups for param in group.members]
    if not any(group.recipe.accumulates_rounding for group in groups):
        return closure, params, nullcontext()
    if any(map(_views.is_half, params)):
        raise closure_passes.half_precision_refusal(name, "weights")
    return closure, params, closure_passes.HalfPrecisionGuard(name)
