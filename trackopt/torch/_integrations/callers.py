"""Finds out from the call stack which tools drive an optimizer: when it is made or loaded, and before its first step.

A sharding engine hands each optimizer a part of the model, with no sign that there is more. A trainer saves the model
without asking the optimizer whether it holds the right point.
"""

import sys
from collections.abc import Iterator
from importlib import import_module
from traceback import walk_stack
from types import FrameType
from typing import NamedTuple

import torch

from trackopt._engine.analysis import is_elementwise
from trackopt._engine.lowered import schedule_of
from trackopt._engine.schedule import Reduce
from trackopt.backends.arrays.torch_internals import is_flattened_by_fsdp1
from trackopt.torch._groups.group import Group
from trackopt.torch._state.bookkeeping import ROUTE_KEY


class _ShardingEngine(NamedTuple):
    """A tool that gives an optimizer a share of the parameters. Some also flatten and cut the tensors."""

    name: str
    cuts_tensors: bool


_ZERO = _ShardingEngine("ZeRO", cuts_tensors=False)
_DEEPSPEED = _ShardingEngine("DeepSpeed", cuts_tensors=True)
_FSDP1 = _ShardingEngine("FSDP1", cuts_tensors=True)  # it never calls the optimizer, but it marks the parameters
_ENGINES_BY_MODULE = {
    "torch.distributed.optim.zero_redundancy_optimizer": _ZERO,
    "torch.distributed.optim.apply_optimizer_in_backward": _ShardingEngine(
        "an optimizer for each parameter", cuts_tensors=False
    ),
    "fairscale.optim.oss": _ShardingEngine("fairscale's OSS", cuts_tensors=False),
    "deepspeed.runtime.zero.stage_1_and_2": _DEEPSPEED,
    "deepspeed.runtime.zero.stage3": _DEEPSPEED,
    "deepspeed.runtime.bf16_optimizer": _DEEPSPEED,
    "deepspeed.runtime.fp16.fused_optimizer": _DEEPSPEED,
}
# For the module of each trainer, the module of our callback for it.
_CALLBACKS = {
    "transformers.trainer": "trackopt.torch.huggingface",
    "lightning.pytorch.trainer.trainer": "trackopt.torch.lightning",
    "pytorch_lightning.trainer.trainer": "trackopt.torch.pytorch_lightning",
}


def inspect_call_stack(optimizer: torch.optim.Optimizer, groups: list[Group]) -> None:
    """Refuse a rule that a caller would silently break, and give a caller what it lacks."""
    frames = {frame.f_globals.get("__name__", ""): frame for frame, _ in walk_stack(sys._getframe(1))}
    _refuse_broken_rules([engine for module, engine in _ENGINES_BY_MODULE.items() if module in frames], groups)
    if any(group.recipe.point for group in groups):
        for module in frames.keys() & _CALLBACKS.keys():
            trainer = frames[module].f_locals["self"]
            import_module(_CALLBACKS[module]).EvalPointCallback.add_to(trainer)
    if "accelerate.optimizer" in frames:
        _extend_accelerate_wrapper(frames["accelerate.optimizer"], optimizer)


def _refuse_broken_rules(engines: list[_ShardingEngine], groups: list[Group]) -> None:
    for group in groups:
        is_under_fsdp1 = any(map(is_flattened_by_fsdp1, group.members))
        group_engines = [*engines, _FSDP1] if is_under_fsdp1 else engines
        for engine in group_engines:
            for trait in _traits_broken_by_sharding(group, engine.cuts_tensors):
                raise ValueError(
                    f"{group.template.name} has {trait}, but {engine.name} shows it only a share of the parameters; "
                    "use DDP or FSDP2"
                )
    if _ZERO in engines and any(ROUTE_KEY in group.options for group in groups):
        raise ValueError(
            "Routed makes a group of each label, but ZeRO shows it only a share of the parameters; "
            'give ZeRO groups that each have a "rule"'
        )


def _extend_accelerate_wrapper(frame: FrameType, optimizer: torch.optim.Optimizer) -> None:
    """accelerate's wrapper forwards only the methods that torch's optimizers have, so give it our others."""
    wrapper = frame.f_locals.get("self")
    if wrapper is not None:
        for method in ("refresh", "step_in_backward"):
            setattr(wrapper, method, getattr(optimizer, method))


def is_called_by_distributed_checkpoint() -> bool:
    """torch.distributed.checkpoint also loads into a `state_dict()`, and reads only the keys that it finds there."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in walk_stack(sys._getframe(1))]
    return any(module.startswith("torch.distributed.checkpoint") for module in modules)


def _traits_broken_by_sharding(group: Group, cuts_tensors: bool) -> Iterator[str]:
    recipe = group.recipe
    for operation in schedule_of(recipe).beyond_elements:
        is_global = operation.over == "all"
        if not (is_global or cuts_tensors):
            continue
        if isinstance(operation, Reduce):
            yield "global sums" if is_global else "per-tensor sums"
        else:
            yield "a pass over whole tensors"
    if recipe.second_gradient:
        yield "an anchor"
    if recipe.point:
        yield "a query point"
    if cuts_tensors and not is_elementwise(recipe):
        yield "maths that is not elementwise"
