"""The modules that an optimizer's parameters belong to."""

import gc
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import compress

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from trackopt.backends.arrays import torch_internals
from trackopt.backends.arrays.torch_internals import direct_buffers, direct_parameters


def modules_of(params: Collection[Tensor], model: nn.Module | None) -> list[nn.Module]:
    """The modules that hold some of these parameters, directly or in a part, from the smallest to the largest.

    Without the model they are looked for among all objects. A forward hook would find them too late for a loaded
    checkpoint, and never in a compiled function.
    """
    candidates = _all_modules(next(iter(params))) if model is None else model.modules()
    holding = [module for module in candidates if any(param in params for param in parameters_in(module))]
    return sorted(holding, key=lambda module: len(list(nn.Module.modules(module))))


def _all_modules(param: Tensor) -> list[nn.Module]:
    """Every module that the garbage collector tracks. If `gc.freeze` hides the parameter, hidden ones are included."""
    objects = gc.get_objects()
    if gc.get_freeze_count() and id(param) not in map(id, objects):
        gc.unfreeze()
        objects = gc.get_objects()
        gc.freeze()
    # This loop runs in C. It has a million objects to look at once the usual libraries are imported.
    module_types = set(subclasses_of(nn.Module))
    modules = compress(objects, map(module_types.__contains__, map(type, objects)))
    return list(filter(torch_internals.is_module_initialised, modules))  # another thread may be making one


def wholly_of(modules: Iterable[nn.Module], params: Collection[Tensor]) -> list[nn.Module]:
    """The modules whose trainable parameters are all in `params`. Others may also hold another optimizer's model."""
    return [module for module in modules if all(p in params for p in parameters_in(module) if p.requires_grad)]


def subclasses_of(base: type) -> list[type]:
    """The class itself, and all that derive from it."""
    kinds = [base]
    for kind in kinds:  # the list grows while it is walked
        kinds += type.__subclasses__(kind)
    return kinds


def parameters_in(module: nn.Module) -> list[Tensor]:
    """As `module.parameters()`, which some modules override."""
    parts = nn.Module.modules(module)
    return [param for part in parts for param in direct_parameters(part).values() if param is not None]


class LoadWatch:
    """Reports the parameters and buffers that `load_state_dict` writes into some modules.

    Its hooks are removed when it is garbage-collected.
    """

    def __init__(
        self,
        modules: Collection[nn.Module],
        on_load: Callable[[nn.Module, list[str]], None],
        after_load: Callable[[], None] | None,
    ) -> None:
        self.on_load, self.after_load = on_load, after_load
        hook = _Hook(weakref.ref(self))
        handles = [torch_internals.register_load_pre_hook(module, hook) for module in modules]
        if after_load is not None:
            after_hook = _AfterHook(hook.watch)
            handles += [nn.Module.register_load_state_dict_post_hook(module, after_hook) for module in modules]
        weakref.finalize(self, _remove_hooks, handles)


def _remove_hooks(handles: list[RemovableHandle]) -> None:
    for handle in handles:
        handle.remove()


def _fits(saved: object, tensor: Tensor | None) -> bool:
    """Whether torch will load it. It refuses another shape, and leaves that tensor as it is."""
    return isinstance(saved, Tensor) and tensor is not None and (is_lazy(tensor) or saved.shape == tensor.shape)


class _Hook:
    def __init__(self, watch: weakref.ref[LoadWatch]) -> None:
        self.watch = watch

    def __call__(self, module: nn.Module, state_dict: Mapping[str, object], prefix: str, *others: object) -> None:
        if (watch := self.watch()) is not None:
            tensors = dict(direct_parameters(module).items()) | dict(direct_buffers(module).items())
            names = [name for name, tensor in tensors.items() if _fits(state_dict.get(prefix + name), tensor)]
            watch.on_load(module, names)

    def __reduce__(self) -> tuple[object, ...]:
        """A copy of the model is not being trained. It gets a built-in that does nothing, and so needs no trackopt."""
        return getattr, ("", "format")


class _AfterHook(_Hook):
    def __call__(self, *arguments: object) -> None:
        if (watch := self.watch()) is not None and watch.after_load is not None:
            watch.after_load()

    def __reduce__(self) -> tuple[object, ...]:
        """This built-in returns None, as torch asks of such a hook."""
        return getattr, ({}, "__setitem__")
