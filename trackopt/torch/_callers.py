"""Refuses a rule that the engine which drives the optimizer would silently break.

Such an engine hands each optimizer a part of the model, with no sign that there is more. So before the first step
we look at who is calling.
"""

import sys
from collections.abc import Iterator
from traceback import walk_stack

from trackopt._recipe.passes import Sums, Whole
from trackopt._step import traces
from trackopt.torch._group import Group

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


def check(groups: list[Group]) -> None:
    modules = {frame.f_globals.get("__name__") for frame, _ in walk_stack(sys._getframe())}
    engines = [engine for module, engine in _SHARING.items() if module in modules]
    for group in groups:
        is_fsdp1 = any(hasattr(p, "_fsdp_flattened") or hasattr(p, "_is_flat_param") for p in group.members)
        for engine, cuts_tensors in engines + [("FSDP1", True)] * is_fsdp1:
            for need in _needs(group, cuts_tensors):
                raise ValueError(
                    f"{group.template.name} has {need}, but {engine} shows it only a share of the parameters; "
                    "use DDP or FSDP2"
                )


def _needs(group: Group, cuts_tensors: bool) -> Iterator[str]:
    recipe = group.recipe
    for _, step in recipe.step:
        if isinstance(step, Sums | Whole) and (step.over == "all" or cuts_tensors):
            scope = "global" if step.over == "all" else "per-tensor"
            yield f"{scope} sums" if isinstance(step, Sums) else "a pass over whole tensors"
    if recipe.second_gradient:
        yield "an anchor"
    if recipe.point:
        yield "a query point"
    if cuts_tensors and isinstance(traces.rehearsal(recipe), str):
        yield "maths that is not elementwise"
