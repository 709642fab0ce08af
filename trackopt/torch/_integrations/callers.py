"""What only an optimizer's callers can tell it. It looks at them when it is made or loaded, and before its first step.

A sharding engine hands each optimizer a part of the model, with no sign that there is more. A trainer saves the model
without asking the optimizer whether it holds the right point.
"""

import sys
from collections.abc import Iterator
from importlib import import_module
from traceback import walk_stack
from typing import Any

from trackopt._engine.analysis import why_not_elementwise
from trackopt._engine.programs import schedule_of
from trackopt._engine.schedule import Reduce
from trackopt.torch import _views
from trackopt.torch._groups.group import Group
from trackopt.torch._state.saving import ROUTE_KEY

# By module: the engine, and whether it also flattens and cuts the tensors.
_SHARING = {
    "torch.distributed.optim.zero_redundancy_optimizer": ("ZeRO", False),
    "torch.distributed.optim.apply_optimizer_in_backward": ("an optimizer for each parameter", False),
    "fairscale.optim.oss": ("fairscale's OSS", False),
    "deepspeed.runtime.zero.stage_1_and_2": ("DeepSpeed", True),
    "deepspeed.runtime.zero.stage3": ("DeepSpeed", True),
    "deepspeed.runtime.bf16_optimizer": ("DeepSpeed", True),
    "deepspeed.runtime.fp16.fused_optimizer": ("DeepSpeed", True),
}
# By a trainer's module, that of its callback.
_CALLBACKS = {
    "transformers.trainer": "trackopt.torch.huggingface",
    "lightning.pytorch.trainer.trainer": "trackopt.torch.lightning",
    "pytorch_lightning.trainer.trainer": "trackopt.torch.pytorch_lightning",
}


def meet(optimizer: Any, groups: list[Group]) -> None:
    """Refuse a rule that a caller would silently break, and give a caller what it lacks."""
    frames = {frame.f_globals.get("__name__", ""): frame for frame, _ in walk_stack(sys._getframe(1))}
    engines = [engine for module, engine in _SHARING.items() if module in frames]
    for group in groups:
        is_fsdp1 = any(map(_views.is_of_fsdp1, group.members))
        for engine, cuts_tensors in engines + [("FSDP1", True)] * is_fsdp1:
            for need in _needs(group, cuts_tensors):
                raise ValueError(
                    f"{group.template.name} has {need}, but {engine} shows it only a share of the parameters; "
                    "use DDP or FSDP2"
                )
    if ("ZeRO", False) in engines and any(ROUTE_KEY in group.options for group in groups):
        raise ValueError(
            "Routed makes a group of each label, but ZeRO shows it only a share of the parameters; "
            'give ZeRO groups that each have a "rule"'
        )
    for module in frames.keys() & _CALLBACKS.keys() if any(group.recipe.point for group in groups) else ():
        import_module(_CALLBACKS[module]).EvalPointCallback.add_to(frames[module].f_locals["self"])
    wrapper = frames["accelerate.optimizer"].f_locals.get("self") if "accelerate.optimizer" in frames else None
    if wrapper is not None:  # it forwards only torch's methods
        wrapper.refresh, wrapper.step_in_backward = optimizer.refresh, optimizer.step_in_backward


def is_called_by_distributed_checkpoint() -> bool:
    """It takes a `state_dict()` also as a template, and loads only the keys that this has."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in walk_stack(sys._getframe(1))]
    return any(module.startswith("torch.distributed.checkpoint") for module in modules)


def _needs(group: Group, cuts_tensors: bool) -> Iterator[str]:
    recipe = group.recipe
    for operation in schedule_of(recipe).beyond_elements:
        if operation.over == "all" or cuts_tensors:
            scope = "global" if operation.over == "all" else "per-tensor"
            yield f"{scope} sums" if isinstance(operation, Reduce) else "a pass over whole tensors"
    if recipe.second_gradient:
        yield "an anchor"
    if recipe.point:
        yield "a query point"
    if cuts_tensors and why_not_elementwise(recipe):
        yield "maths that is not elementwise"
