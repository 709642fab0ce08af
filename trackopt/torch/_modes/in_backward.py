"""Steps each parameter during the backward pass, so that the gradients never exist all at once."""

import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import islice
from traceback import walk_stack
from types import TracebackType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trackopt._engine import engine
from trackopt._engine.commit import Write
from trackopt._engine.engine import Cache
from trackopt._engine.lowered import schedule_of
from trackopt._engine.run import Run
from trackopt._engine.schedule import Reduce
from trackopt.backends.arrays import torch_internals
from trackopt.backends.arrays.torch import TORCH
from trackopt.torch._groups.group import Group
from trackopt.torch._groups.registry import Groups
from trackopt.torch._integrations.compiler import uncompiled
from trackopt.torch._model import subclasses_of


def _obstacles(group: Group) -> Iterator[str]:
    recipe, distributed = group.recipe, torch.distributed
    if recipe.second_gradient:
        yield f"{recipe.name} needs two gradients"
    for operation in schedule_of(recipe).beyond_elements:
        if operation.over == "all":
            yield f"{recipe.name} needs {'global sums' if isinstance(operation, Reduce) else 'all tensors at once'}"
    if recipe.lockstep:
        yield f"{recipe.name} steps all parameters together"
    is_one_of_several = distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1
    if any(group.shards) or is_one_of_several:
        yield "with several processes a gradient is not yet reduced when it is complete"
    if group.is_capturable:
        yield "the optimizer is capturable, and the hooks keep the counts on the host"
    if group.counts.shared:
        yield "the state is in shared memory"
    if any(param.requires_grad for param in group.others):
        yield "a lazy or meta parameter has no values yet"


def _has_grad_scaler() -> bool:
    """A scaled loss leaves no mark on its gradients, so this looks for the scaler itself."""
    return any(type(found) in _scaler_types() and found.is_enabled() for found in gc.get_referrers(*_scaler_types()))


def _scaler_types() -> list[type]:
    return subclasses_of(torch.amp.GradScaler)


def _refusal(cause: str) -> RuntimeError:
    return RuntimeError(f"step_in_backward cannot be used, since {cause}; call backward() and then step()")


class _Stepped(torch.nn.Parameter):
    """The class of a parameter from its step to the block's end. It refuses code that needs it unstepped."""

    @classmethod
    @uncompiled
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch_internals.disable_subclass_overrides():
            result = function(*args, **(kwargs or {}))
        is_in_backward = torch_internals.is_in_backward()
        if function == Tensor.grad.__get__:  # type: ignore[union-attr]
            if not is_in_backward and not _is_harmless_read():
                raise RuntimeError(
                    "step_in_backward has already used and freed this gradient, so it is too late to clip or read it; "
                    "for that, call backward() and then step()"
                )
        elif is_in_backward and isinstance(result, Tensor):
            raise RuntimeError(
                "the backward pass reads a weight that step_in_backward has already stepped: a checkpointed part "
                "uses it without a gradient, or shares it with another part under use_reentrant=True"
            )
        return result


def _is_harmless_read() -> bool:
    """Whether it is `zero_grad` that asks for a gradient, or the compiler, which looks at every tensor's."""
    return any(
        frame.f_code.co_name == "zero_grad"
        or frame.f_globals.get("__name__", "").startswith(torch_internals.FAKE_TENSOR_PACKAGE)
        for frame, _ in islice(walk_stack(sys._getframe()), 8)
    )


def _restore(stepped: set[Tensor]) -> None:
    for param in stepped:
        if type(param) is _Stepped:
            param.__class__ = torch.nn.Parameter  # type: ignore[assignment]


class InBackward:
    """What one optimizer keeps from block to block.

    Attributes:
        scaler_references: The number of references to the `GradScaler` types, when no scaler was last found in use.
        stepped: The parameters that the block has stepped, until the step that ends it has been taken.
    """

    def __init__(self) -> None:
        self.scaler_references: int | None = None
        self.is_open = False
        self.stepped: set[Tensor] = set()
        self.caches: dict[Tensor, Cache] = {}

    def refuse_grad_scaler(self) -> None:
        # Each instance holds its type, so the slow search is needed only when that count has changed.
        references = sum(map(sys.getrefcount, _scaler_types()))
        if references != self.scaler_references and _has_grad_scaler():
            gc.collect()
            if _has_grad_scaler():
                raise _refusal("a GradScaler is in use, which must see all gradients before any step")
        self.scaler_references = references

    def refuse_inside(self, method: str) -> None:
        if self.is_open:
            raise RuntimeError(f"{method} cannot be called inside step_in_backward, whose step is under way")


class Block:
    """One use of `step_in_backward`. `torch.compile` is kept out of every method that the user's code reaches.

    Args:
        prepare: Does what precedes any step, and refuses one that cannot be taken.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, groups: Groups, kept: InBackward, prepare: Callable[[], None]
    ) -> None:
        self.optimizer, self.groups, self.kept, self.prepare = optimizer, groups, kept, prepare

    @uncompiled
    def __enter__(self) -> None:
        kept, states = self.kept, self.optimizer.state
        kept.refuse_inside("step_in_backward")
        self.prepare()
        kept.refuse_grad_scaler()
        groups = [group for group in self.groups.aligned(self.optimizer.param_groups, states) if group.members]
        for group in groups:
            self._require_possible(group)
            if group.needs_reblocking:
                self.groups.align_for_step(group, states)
        kept.caches = {param: kept.caches.get(param) or Cache() for group in groups for param in group.params}
        self.stepped: set[Tensor] = set()
        with ExitStack() as hooks:
            hooks.callback(_restore, self.stepped)
            for group in groups:
                group.begin(states)
                for param in group.params:
                    if param.requires_grad:
                        hooks.callback(param.register_post_accumulate_grad_hook(partial(self._step, group)).remove)
            hooks.callback(setattr, kept, "is_open", False)
            kept.is_open = True
            self.hooks = hooks.pop_all()

    @uncompiled
    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.hooks.close()
        if error is not None:
            self._say_what_was_stepped(error)
            return
        try:
            self.kept.stepped = self.stepped
            self.optimizer.step()  # for what only earlier passes reached, and for averages, schedulers and hooks
        finally:
            self.kept.stepped = set()
        self.optimizer.zero_grad()

    def _say_what_was_stepped(self, error: BaseException) -> None:
        if self.stepped:
            note = f"step_in_backward has already stepped {len(self.stepped)} of {len(self.kept.caches)} parameters."
            if len(error.args) == 1 and isinstance(error.args[0], str):
                error.args = (f"{error.args[0]}\n{note}",)  # a loop that prints the message and goes on shows no notes
            else:
                error.add_note(note)

    def _require_possible(self, group: Group) -> None:
        self._refuse_pre_hooks()
        for obstacle in _obstacles(group):
            raise _refusal(obstacle)
        group.lr()

    def _refuse_pre_hooks(self) -> None:
        if torch_internals.has_step_pre_hooks(self.optimizer):
            raise _refusal("a step pre-hook expects all gradients")

    @uncompiled
    def _step(self, group: Group, param: Any) -> None:
        if param.grad is None:
            return
        states = self.optimizer.state
        if param in self.stepped:
            raise RuntimeError(
                f"{group.label(group.row_of[param])} got a second gradient after its step; "
                "step_in_backward takes one backward pass"
            )
        # The block may have changed a hyperparameter, added a hook or taken a checkpoint.
        self._refuse_pre_hooks()
        self.groups.loans.end()
        if group.follow_settings():
            self.groups.align(group, states)
            self._require_possible(group)
        row, counts = group.row_of[param], group.counts

        def record(runs: Sequence[Run]) -> list[Write]:
            return [
                partial(np.copyto, counts.table[:, row], [runs[0].new_count(), *runs[0].new_carried()]),
                partial(TORCH.mark_written, [param]),
                partial(self.stepped.add, param),
                partial(setattr, param, "grad", None),
            ]

        job = group.job_for(states, slice(row, row + 1), "step", [[param.grad]])
        engine.step([job._replace(lr=group.lr(), cache=self.kept.caches[param])], inplace=True, record=record)
        if type(param) is torch.nn.Parameter:
            param.__class__ = _Stepped
