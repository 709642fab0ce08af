"""Steps each parameter during the backward pass, so that the gradients never exist all at once."""

import gc
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trackopt._data.leaves import GRADS, Leaves
from trackopt._recipe.passes import Sums, Whole
from trackopt._step import engine
from trackopt._step.commit import Write
from trackopt._step.engine import Job, Run
from trackopt._step.fused import PlanCache
from trackopt.backends.arrays.torch import TORCH
from trackopt.torch import _views
from trackopt.torch._group import Group, States


def _obstacles(group: Group) -> Iterator[str]:
    recipe = group.recipe
    if recipe.second_gradient:
        yield f"{recipe.name} needs two gradients"
    for _, step in recipe.step:
        if isinstance(step, Sums | Whole) and step.over == "all":
            yield f"{recipe.name} needs {'global sums' if isinstance(step, Sums) else 'all tensors at once'}"
    if recipe.lockstep:
        yield f"{recipe.name} steps all parameters together"
    if any(group.shards) or (torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1):
        yield "with several processes a gradient is not yet reduced when it is complete"
    if group.counts.shared:
        yield "the state is in shared memory"
    if any(param.requires_grad for param in group.others):
        yield "a lazy or meta parameter has no values yet"


def _has_grad_scaler() -> bool:
    """A scaled loss leaves no mark on its gradients, so this looks for the scaler itself."""
    return any(type(found) in _scaler_types() and found.is_enabled() for found in gc.get_referrers(*_scaler_types()))


def _scaler_types() -> list[type]:
    kinds: list[type] = [torch.amp.GradScaler]
    for kind in kinds:
        kinds += kind.__subclasses__()
    return kinds


def refusal(cause: str) -> RuntimeError:
    return RuntimeError(f"step_in_backward cannot be used, since {cause}; call backward() and then step()")


class _Stepped(torch.nn.Parameter):
    """What a parameter is from its step to the block's end. A checkpointed part must not be recomputed from it."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **(kwargs or {}))
        is_in_backward = torch._C._current_graph_task_id() != -1
        if is_in_backward and isinstance(result, Tensor) and function != Tensor.grad.__get__:  # type: ignore[union-attr]
            raise RuntimeError(
                "the backward pass reads a weight that step_in_backward has already stepped: a checkpointed part "
                "uses it without a gradient, or shares it with another part under use_reentrant=True"
            )
        return result


def _restore(stepped: set[Tensor]) -> None:
    for param in stepped:
        if type(param) is _Stepped:
            param.__class__ = torch.nn.Parameter  # type: ignore[assignment]


class InBackward:
    def __init__(self) -> None:
        self.scalers_seen: int | None = None
        self.is_open = False
        self.caches: dict[Tensor, PlanCache] = {}

    @contextmanager
    def stepping(self, groups: list[Group], states: States) -> Iterator[None]:
        # Each instance holds its type, so the slow search is needed only when that count has changed.
        scalers = sum(map(sys.getrefcount, _scaler_types()))
        if scalers != self.scalers_seen and _has_grad_scaler():
            gc.collect()
            if _has_grad_scaler():
                raise refusal("a GradScaler is in use, which must see all gradients before any step")
        self.scalers_seen = scalers
        groups, stepped = [group for group in groups if group.members], set[Tensor]()
        for group in groups:
            for obstacle in _obstacles(group):
                raise refusal(obstacle)
            group.lr()
        self.caches = {param: self.caches.get(param) or PlanCache() for group in groups for param in group.params}
        with ExitStack() as hooks:
            hooks.callback(_restore, stepped)
            for group in groups:
                group.begin(states)
                leaves = group.leaves_in(states)
                for row, param in enumerate(group.params):
                    if param.requires_grad:
                        step = partial(self._step, group, leaves, row, stepped)
                        hooks.callback(param.register_post_accumulate_grad_hook(step).remove)
            hooks.callback(setattr, self, "is_open", False)
            self.is_open = True
            yield

    def _step(self, group: Group, leaves: Leaves, row: int, stepped: set[Tensor], param: Any) -> None:
        if param.grad is None:
            return
        if param in stepped:
            raise RuntimeError(
                f"{group.label(row)} got a second gradient after its step; step_in_backward takes one backward pass"
            )
        columns = {name: [column[row]] for name, column in leaves.columns.items() if column[row] is not None}
        columns[GRADS] = [_views.local_gradient(param.grad, param)]
        counts = group.counts
        count, *carried = counts.table[:, row].tolist()
        alone, numbers = Leaves(TORCH, [group.paths[row]], columns), dict(zip(counts.names, carried, strict=True))

        def record(runs: list[Run]) -> list[Write]:
            return [
                partial(np.copyto, counts.table[:, row], [runs[0].count(), *runs[0].carried().values()]),
                partial(TORCH.mark_written, [param]),
                partial(stepped.add, param),
                partial(setattr, param, "grad", None),
            ]

        engine.step([Job(group.route, alone, int(count), group.lr(), numbers, self.caches[param])], True, record)
        if type(param) is torch.nn.Parameter:
            param.__class__ = _Stepped
