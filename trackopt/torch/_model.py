"""The modules that an optimizer's parameters belong to."""

import gc
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any

from torch import Tensor, nn


def modules_of(params: Collection[Tensor], model: nn.Module | None) -> list[nn.Module]:
    """The modules that hold some of these parameters, directly or in a part, from the smallest to the largest.

    Without the model they are looked for among all objects. A forward hook would find them too late for a loaded
    checkpoint, and never in a compiled function.
    """
    candidates: Iterable[nn.Module]
    if model is None:
        # `isinstance` would wake up lazy proxies, and a module that another thread is making has no parts yet.
        candidates = [found for found in gc.get_objects() if issubclass(type(found), nn.Module)]
        candidates = [module for module in candidates if "_modules" in vars(module)]
    else:
        candidates = model.modules()
    holding = [module for module in candidates if any(param in params for param in parameters_in(module))]
    return sorted(holding, key=lambda module: len(list(nn.Module.modules(module))))


def parameters_in(module: nn.Module) -> list[Tensor]:
    """As `module.parameters()`, which some modules override."""
    return [param for part in nn.Module.modules(module) for param in part._parameters.values() if param is not None]


class LoadWatch:
    """Notes the parameters and buffers that `load_state_dict` writes into some modules. Its hooks go when it does."""

    def __init__(self, modules: Iterable[nn.Module], on_load: Callable[[nn.Module, list[str]], None]) -> None:
        self.on_load = on_load
        hook = _Hook(weakref.ref(self))
        handles = [nn.Module.register_load_state_dict_pre_hook(module, hook) for module in modules]
        weakref.finalize(self, lambda: [handle.remove() for handle in handles])


class _Hook:
    def __init__(self, watch: weakref.ref[LoadWatch]) -> None:
        self.watch = watch

    def __call__(self, module: nn.Module, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        if (watch := self.watch()) is not None:
            names = [
                name for name in (*module._parameters.keys(), *module._buffers.keys()) if prefix + name in state_dict
            ]
            watch.on_load(module, names)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model is not being trained. It gets a built-in that does nothing, and so needs no trackopt."""
        return getattr, ("", "format")
