"""The modules that an optimizer's parameters belong to."""

import gc
import weakref
from collections.abc import Callable, Collection, Iterable
from itertools import compress
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy


def modules_of(params: Collection[Tensor], model: nn.Module | None) -> list[nn.Module]:
    """The modules that hold some of these parameters, directly or in a part, from the smallest to the largest.

    Without the model they are looked for among all objects. A forward hook would find them too late for a loaded
    checkpoint, and never in a compiled function.
    """
    candidates: Iterable[nn.Module]
    if model is None:
        # This loop runs in C. It has a million objects to look at once the usual libraries are imported.
        objects = _objects_as_old_as(next(iter(params)))
        found = compress(objects, map(set(subclasses_of(nn.Module)).__contains__, map(type, objects)))
        candidates = [module for module in found if "_modules" in vars(module)]  # another thread may be making one
    else:
        candidates = model.modules()
    holding = [module for module in candidates if any(param in params for param in parameters_in(module))]
    return sorted(holding, key=lambda module: len(list(nn.Module.modules(module))))


def _objects_as_old_as(param: Tensor) -> list[Any]:
    """All that the collector tracks. What `gc.freeze` has hidden is included if the parameter is among it."""
    objects = gc.get_objects()
    if gc.get_freeze_count() and id(param) not in map(id, objects):
        gc.unfreeze()
        objects = gc.get_objects()
        gc.freeze()
    return objects


def wholly_of(modules: Iterable[nn.Module], params: Collection[Tensor]) -> list[nn.Module]:
    """Those whose trainable parameters are all among these. A larger one may also hold another optimizer's model."""
    return [module for module in modules if all(p in params for p in parameters_in(module) if p.requires_grad)]


def subclasses_of(base: type) -> list[type]:
    """The class itself, and all that derive from it."""
    kinds = [base]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    return kinds


def parameters_in(module: nn.Module) -> list[Tensor]:
    """As `module.parameters()`, which some modules override."""
    return [param for part in nn.Module.modules(module) for param in part._parameters.values() if param is not None]


class LoadWatch:
    """Notes the parameters and buffers that `load_state_dict` writes into some modules. Its hooks go when it does."""

    def __init__(self, modules: Iterable[nn.Module], on_load: Callable[[nn.Module, list[str]], None]) -> None:
        self.on_load = on_load
        hook = _Hook(weakref.ref(self))
        # A scripted module refuses the public method, though it runs the hooks.
        handles = [nn.Module._register_load_state_dict_pre_hook(module, hook, with_module=True) for module in modules]
        weakref.finalize(self, lambda: [handle.remove() for handle in handles])


def _fits(saved: object, tensor: Tensor | None) -> bool:
    """Whether torch will load it. It refuses another shape, and leaves that tensor as it is."""
    return isinstance(saved, Tensor) and tensor is not None and (is_lazy(tensor) or saved.shape == tensor.shape)


class _Hook:
    def __init__(self, watch: weakref.ref[LoadWatch]) -> None:
        self.watch = watch

    def __call__(self, module: nn.Module, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        if (watch := self.watch()) is not None:
            tensors = dict(module._parameters.items()) | dict(module._buffers.items())
            names = [name for name, tensor in tensors.items() if _fits(state_dict.get(prefix + name), tensor)]
            watch.on_load(module, names)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model is not being trained. It gets a built-in that does nothing, and so needs no trackopt."""
        return getattr, ("", "format")
