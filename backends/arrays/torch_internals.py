"""The private names of torch that trackopt uses, each with the reason why no public name serves.

Check this file against every new release of torch. The only other private names in use are the tables of hooks that
`trackopt.torch.Optimizer` inherits from its base class.

What a step calls is bound here without a wrapper, since each Python call adds about 1% to a small step.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch._C._autograd import _profiler_enabled
from torch._C._dynamo import eval_frame
from torch.autograd import forward_ad
from torch.optim.optimizer import Optimizer, _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils.hooks import RemovableHandle

# Tracing, compiling and profiling

# The public `torch.jit.is_tracing` wraps this and takes over twice as long, on every step.
is_jit_tracing = torch._C._is_tracing
# No public function tells whether a `TorchDispatchMode`, such as that of fake tensors, is active.
count_dispatch_modes = torch._C._len_torch_dispatch_stack
# It is not None anywhere under `torch.compile`. The public `is_compiling` is False after a graph break.
get_eval_frame_callback = eval_frame.get_eval_frame_callback
# No public function tells whether a profiler is recording.
is_profiler_enabled = _profiler_enabled
# The package in which the compiler inspects real tensors to make fake ones. It has no public name.
FAKE_TENSOR_PACKAGE = "torch._subclasses"

_is_func_transform_active = torch._C._are_functorch_transforms_active


def is_transform_active() -> bool:
    """Whether a `torch.func` transform or forward-mode autograd is active. Neither has a public way to ask."""
    return _is_func_transform_active() or forward_ad._current_level >= 0


# The library through which the OpenMP that torch runs on can be found. No public name leads to its threads.
LIBRARY_PATH = torch._C.__file__


# Autograd, autocast and subclasses

# The public `torch.autograd.graph.increment_version` wraps this and takes 40% longer, on every step.
increment_version = torch._C._increment_version
# The public `torch.is_autocast_enabled` answers for one type of device at a time.
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
# The public `torch.autocast(enabled=False)` also serves one type of device at a time.
disable_autocast = torch._C._DisableAutocast
# The public `Tensor.__torch_function__` would do the same, but `Parameter` switches it off.
disable_subclass_overrides = torch._C.DisableTorchFunctionSubclass


def is_in_backward() -> bool:
    """Whether this thread is running a backward pass. Only a `ModuleTracker` object tells that in public."""
    return torch._C._current_graph_task_id() != -1


def version_of(tensor: Tensor) -> int:
    """The number of in-place writes to a tensor. The public API can increment it, but cannot read it."""
    return tensor._version


# Tensors


def onednn_has_bfloat16() -> bool:
    """Whether torch's library for the CPU multiplies in bfloat16, with the instructions that it may use."""
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


# The foreach operators have no public names.
foreach_copy = torch._foreach_copy_


def is_view(tensor: Tensor) -> bool:
    """Whether it is a view of another tensor. No public attribute tells."""
    return tensor._base is not None


def is_sole_user_of_storage(tensor: Tensor) -> bool:
    """Whether it fills its storage and shares it with no other tensor. The count of references is not public."""
    storage = tensor.untyped_storage()
    references = torch._C._storage_Use_Count(storage._cdata)  # the tensor has one, and `storage` another
    return references <= 2 and storage.nbytes() == tensor.nbytes


def is_zero_tensor(tensor: Tensor) -> bool:
    """Whether it is one of autograd's tensors of zeros, which have no memory. They have no public test."""
    return tensor._is_zerotensor()


def indices_and_values(sparse: Tensor) -> tuple[Tensor, Tensor]:
    """The parts of a COO tensor. The public methods refuse one with repeated indices, as gradients have."""
    return sparse._indices(), sparse._values()


# It interpolates a whole list of tensors in one launch. The foreach functions have no public names.
foreach_lerp = torch._foreach_lerp


# Optimizers

# Hooks for all optimizers can be registered in public, but not listed. torch changes these dicts in place.
GLOBAL_STEP_PRE_HOOKS = _global_optimizer_pre_hooks
GLOBAL_STEP_POST_HOOKS = _global_optimizer_post_hooks


def has_step_pre_hooks(optimizer: Optimizer) -> bool:
    """Whether any hook runs before its step. An optimizer's own hooks cannot be listed in public either."""
    return bool(optimizer._optimizer_step_pre_hooks or GLOBAL_STEP_PRE_HOOKS)


# Modules

# What DDP, `torch.compile`, FSDP1 and activation checkpointing add to the names of parameters. No public list has them.
WRAPPER_ATTRIBUTES = ("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


def is_module_initialised(module: nn.Module) -> bool:
    """Whether `Module.__init__` has run. Until then the public methods raise."""
    return "_modules" in vars(module)


def direct_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    """The module's live table of parameters. Some modules override the public `named_parameters`."""
    return module._parameters


def direct_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's live table of buffers. The public `named_buffers` can be overridden, and `setattr` runs hooks."""
    return module._buffers


def register_load_pre_hook(module: nn.Module, hook: Callable[..., None]) -> RemovableHandle:
    """As the public `register_load_state_dict_pre_hook`, which a scripted module refuses though it runs the hooks."""
    return nn.Module._register_load_state_dict_pre_hook(module, hook, with_module=True)


# Sharding


def is_flattened_by_fsdp1(param: Tensor) -> bool:
    """FSDP1 leaves no public mark on the parameters that it has flattened."""
    return hasattr(param, "_fsdp_flattened") or hasattr(param, "_is_flat_param")


def modules_with_distributed_state() -> list[nn.Module]:
    """The modules that `fully_shard` and its like have taken over. No public name finds them without the model."""
    from torch.distributed._composable_state import _module_state_mapping

    return list(_module_state_mapping)
