"""`step(closure)` and `refresh(closure)` for the rules that take their gradients themselves."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from trackopt import _leaves, _slots
from trackopt.torch import _closure, _options, _views
from trackopt.torch._closure import Closure, Passes
from trackopt.torch._group import Group, States
from trackopt.torch._update import Updater


def step(updater: Updater, passes: Passes, groups: list[Group], states: States, closure: Closure | None) -> Any:
    rule = updater.rule
    closure, params, guard = _prepared(groups, states, closure, "step")
    if not all(group.options.get("refreshed", True) for group in groups):
        name = _options.describe(rule)
        raise RuntimeError(f"{name} starts from a full gradient: call refresh(closure) before step(closure)")
    anchors = {param: states[param]["anchor"] for param in params if param.requires_grad}
    with passes.undone_on_failure(params) as buffers:
        loss, *both = passes.paired(closure, params, anchors, buffers, guard)
        g, h = (dict(zip(params, column, strict=True)) for column in both)
        updater.update(groups, states, [[[by[p] for p in group.params] for by in (g, h)] for group in groups])
    if rule.second_gradient == "previous" and not updater.in_lockstep:
        with torch.no_grad():
            for param, anchor in anchors.items():
                if g[param] is None and h[param] is None:  # it stood still, so its previous point is here
                    anchor.copy_(param)
    return loss


def refresh(passes: Passes, groups: list[Group], states: States, closure: Closure | None) -> Any:
    closure, params, guard = _prepared(groups, states, closure, "refresh")
    updates = []
    with passes.undone_on_failure(params) as buffers:
        loss = passes.single(closure, params, buffers, guard)
        for group in groups:
            rows = group.with_state(states)
            found = [group.params[row] for row in rows]
            leaves = group.leaves(states, rows, [[torch.zeros_like(p) if p.grad is None else p.grad for p in found]])
            _leaves.check(group.rule, leaves, inplace=True)
            with torch.no_grad():
                updates.append((group, leaves, _slots.refreshed(group.rule, leaves)))
    for group, leaves, slots in updates:
        leaves.write(slots)
        group.options["refreshed"] = True
    return loss


def _prepared(
    groups: list[Group], states: States, closure: Closure | None, method: str
) -> tuple[Closure, list[Tensor], Any]:
    """The closure, all parameters, and the context that guards a pass against half precision."""
    rule = groups[0].template
    name = _options.describe(rule)
    if closure is None:
        raise RuntimeError(
            f"{name} takes its gradients itself: call {method}(closure), with a closure that computes the loss, "
            "calls backward() and returns the loss"
        )
    for group in groups:
        for row, param in enumerate(group.params):
            if torch.nn.parameter.is_lazy(param):
                raise RuntimeError(f"{group.label(row)} is lazy, and {name} needs its value: run the model once first")
        group.begin(states, group.with_state(states))
    params = [param for group in groups for param in group.params]
    if not rule.accumulates_rounding:
        return closure, params, nullcontext()
    if any(map(_views.is_half, params)):
        raise _closure.half_precision_refusal(name, "weights")
    return closure, params, _closure.HalfPrecisionGuard(name)
