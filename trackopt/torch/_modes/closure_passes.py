"""Runs a closure at the anchor and at the parameters, so that the two passes differ in the weights alone."""

import random
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from trackopt._engine.commit import Write, commit
from trackopt.backends.arrays.torch_internals import direct_buffers, version_of
from trackopt.torch import _model, _views

Closure = Callable[[], object]
Gradients = list[Tensor | None]


class PairedPasses(NamedTuple):
    """The closure's result at the parameters, and its gradients there and at the anchor."""

    loss: object
    at_params: Gradients
    at_anchor: Gradients


class HalfPrecisionGuard(TorchFunctionMode):
    """Refuses a pass whose gradients go through half precision: by autocast, FSDP2's mixed precision or a cast."""

    def __init__(self, rule_name: str) -> None:
        super().__init__()
        self.rule_name = rule_name

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        first = result[0] if isinstance(result, tuple) and result else result
        if isinstance(first, Tensor) and first.requires_grad and first.dtype in (torch.float16, torch.bfloat16):
            raise half_precision_refusal(self.rule_name, "autocast or casts")
        return result


def half_precision_refusal(rule_name: str, cause: str) -> RuntimeError:
    return RuntimeError(
        f"{rule_name} cannot run with half-precision {cause}: g - h is then mostly rounding, which its estimate "
        "adds up. Run the closure in float32, or use SVRG or MARS"
    )


class Buffers:
    """Remembers modules' buffers, such as BatchNorm's statistics, so that a pass can be undone."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()  # a global hook also sees the models of other threads
        # By module and name: the buffer, and a copy of its values.
        self.saved: dict[torch.nn.Module, dict[str, tuple[Tensor, Tensor]]] = {}

    def remember(self, root: torch.nn.Module, inputs: object = None) -> None:
        if root not in self.saved and threading.get_ident() == self.thread:
            for module in root.modules():
                if module not in self.saved:
                    buffers = module.named_buffers(recurse=False)
                    self.saved[module] = {name: (buffer, buffer.clone()) for name, buffer in buffers}

    @contextmanager
    def watching(self, module: torch.nn.Module | None, owners: Iterable[torch.nn.Module]) -> Iterator[None]:
        """Remember the buffers of `module`, or else of the parameters' `owners` and of every module that runs."""
        if module is not None:
            self.remember(module)
            yield
        else:
            for owner in owners:  # compiled code calls no hook that came after it
                self.remember(owner)
            with torch.nn.modules.module.register_module_forward_pre_hook(torch.compiler.disable(self.remember)):
                yield

    @torch.no_grad()
    def restore(self) -> None:
        for module, buffers in self.saved.items():
            for name, (buffer, values) in buffers.items():
                if buffer.shape == values.shape and (buffer.is_sparse or 0 not in buffer.stride()):  # not expanded
                    buffer.copy_(values)
                direct_buffers(module)[name] = buffer


@contextmanager
def _replayable_randomness(params: Sequence[Tensor]) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    gpus = {param.device for param in params if param.device.type != "cpu"}
    device_type = next(iter(gpus)).type if gpus else "cuda"
    try:
        with torch.random.fork_rng([gpu.index or 0 for gpu in gpus], device_type=device_type):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002


@torch.no_grad()
def _assign(params: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for param, value in zip(params, values, strict=True):
        param.copy_(value)
    torch.clear_autocast_cache()  # it holds casts of the weights that were there


def _gradients(closure: Closure, params: Sequence[Tensor], probe: Tensor | None = None) -> tuple[object, Gradients]:
    """The closure's result and gradients.

    `probe` is a parameter whose gradient the user has left uncleared. It is given a gradient of NaN, which shows
    whether the closure clears gradients itself.
    """
    for param in params:
        param.grad = None
    marker = None
    if probe is not None:
        marker = probe.grad = torch.full_like(probe, torch.nan)
    with torch.enable_grad():
        loss = closure()
    if probe is not None and marker is not None and probe.grad is marker and _views.local(marker).isnan().all():
        raise RuntimeError(
            "gradients were accumulated outside the closure, and cannot be taken again at the anchor. "
            "Accumulate inside the closure, or call zero_grad() before the step"
        )
    return loss, [param.grad for param in params]


def _set_gradients(params: Sequence[Tensor], gradients: Gradients) -> None:
    for param, gradient in zip(params, gradients, strict=True):
        param.grad = gradient


class Closures:
    """The closure calls of one optimizer. `undo` gets the writes that put back weights, buffers and gradients."""

    def __init__(self, module: torch.nn.Module | None) -> None:
        self.module = module
        # By the id of each parameter: the gradient that the last pass left, and that tensor's version then.
        self._last_gradients: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        self._found_owners: list[torch.nn.Module] | None = None

    def paired(
        self,
        closure: Closure,
        params: Sequence[Tensor],
        anchors: dict[Tensor, Tensor],
        guard: AbstractContextManager[object],
        undo: list[Write],
    ) -> PairedPasses:
        """The loss and gradients at the parameters, and the gradients at the anchor.

        The anchor comes first, so that what stays in the model is from the pass at the parameters.
        """
        probe = next((param for param in params if self._has_pending_gradient(param)), None)
        buffers, moved = self._begin(params, undo), list(anchors)
        undo.append(partial(_assign, moved, [param.detach().clone() for param in moved]))
        _assign(moved, list(anchors.values()))
        with buffers.watching(self.module, self._owners(params)), _replayable_randomness(params), guard:
            _, at_anchor = _gradients(closure, params, probe)
        commit(undo[-1:])  # this puts the weights back
        undo.pop()  # and this frees their copies
        # Copies, since the next pass may write into the same memory, as DDP's bucket views do.
        at_anchor = [None if h is None else h.clone() for h in at_anchor]
        buffers.restore()
        loss, at_params = _gradients(closure, params)
        self._end(params)
        return PairedPasses(loss, at_params, at_anchor)

    def single(
        self, closure: Closure, params: Sequence[Tensor], guard: AbstractContextManager[object], undo: list[Write]
    ) -> object:
        """The loss of a pass that leaves its gradients, and no trace in the buffers."""
        buffers = self._begin(params, undo)
        with buffers.watching(self.module, self._owners(params)), guard:
            loss, _ = _gradients(closure, params)
        buffers.restore()
        self._end(params)
        return loss

    def _owners(self, params: Sequence[Tensor]) -> Iterator[torch.nn.Module]:
        """The modules that these parameters make up. They are looked for once, and only if this is iterated."""
        if self._found_owners is None:
            self._found_owners = _model.wholly_of(_model.modules_of(set(params), model=None), set(params))
        yield from self._found_owners

    def _begin(self, params: Sequence[Tensor], undo: list[Write]) -> Buffers:
        buffers = Buffers()
        undo += [buffers.restore, partial(_set_gradients, params, [param.grad for param in params])]
        undo.append(partial(setattr, self, "_last_gradients", self._last_gradients))
        return buffers

    def _end(self, params: Sequence[Tensor]) -> None:
        self._last_gradients = {id(p): (weakref.ref(p.grad), version_of(p.grad)) for p in params if p.grad is not None}

    def _has_pending_gradient(self, param: Tensor) -> bool:
        """Whether the user has accumulated a nonzero gradient since our last pass."""
        gradient = param.grad
        if gradient is None or gradient.is_sparse:
            return False
        if id(param) in self._last_gradients:
            last, version = self._last_gradients[id(param)]
            if last() is gradient and version == version_of(gradient):
                return False
        return bool(_views.local(gradient).any())
