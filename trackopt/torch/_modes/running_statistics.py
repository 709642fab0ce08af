"""Averages of running statistics, such as BatchNorm's, to go with the averages of the weights.

Other buffers are left alone, since a mask of -inf would become NaN. Each average is kept in the entry of a parameter
near its buffer, so that it is saved, copied and matched by name as that parameter's state is.
"""

from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from trackopt._engine.commit import Write
from trackopt.backends.arrays.torch import TORCH
from trackopt.backends.arrays.torch_internals import direct_buffers, direct_parameters, foreach_lerp
from trackopt.torch import _model, _views
from trackopt.torch._groups.group import States

_AVERAGE, _QUERY = "average/", "query/"  # each stands before a buffer's name, in the key of an entry


def is_key(key: object) -> bool:
    return isinstance(key, str) and key.startswith((_AVERAGE, _QUERY))


class Statistic(NamedTuple):
    """A buffer, and where its average is kept."""

    layer: nn.Module
    name: str
    owner: Tensor
    path: str  # its name in the smallest module that has both it and the owner

    @property
    def buffer(self) -> Tensor | None:
        """It is looked up each time, since `module.to` replaces it."""
        buffer = direct_buffers(self.layer)[self.name]
        return None if buffer is None or is_lazy(buffer) or buffer.is_meta else buffer

    def kept(self, states: States, kind: str) -> Tensor | None:
        """The average or the training value on the buffer's device, if there is one and it still fits."""
        kept, buffer = states.get(self.owner, {}).get(kind + self.path), self.buffer
        if kept is None or buffer is None:
            return None
        kept = torch.as_tensor(kept, dtype=_views.state_dtype(buffer), device=buffer.device)
        return kept if kept.shape == buffer.shape else None

    def keep(self, states: States, kind: str, values: Tensor) -> None:
        states[self.owner][kind + self.path] = values

    def drop(self, states: States, kind: str = _AVERAGE) -> None:
        states.get(self.owner, {}).pop(kind + self.path, None)


def statistics_in(modules: Sequence[nn.Module], params: Collection[Tensor], model: nn.Module | None) -> list[Statistic]:
    """The statistics that this optimizer averages. The modules must come from the smallest to the largest.

    No two optimizers may swap one buffer. So a layer goes with its first trained parameter or, if it has none, with
    that of the module around it. An optimizer that trains all of its `model` takes the rest too.
    """
    found: dict[tuple[nn.Module, str], Statistic] = {}
    for module in modules:
        owner = next(param for param in _model.parameters_in(module) if param.requires_grad or param in params)
        if owner not in params:
            continue
        takes_all = module is model and bool(_model.wholly_of([module], params))
        layers = [("", module)]
        for child_name, child in nn.Module.named_children(module):
            if takes_all or _has_only_untrained_statistics(child, params):
                layers += nn.Module.named_modules(child, prefix=child_name)
        for prefix, layer in layers:
            for name in _running_buffers(layer):
                found.setdefault((layer, name), Statistic(layer, name, owner, f"{prefix}.{name}" if prefix else name))
    return list(found.values())


def _running_buffers(layer: nn.Module) -> list[str]:
    named = [(name, buffer) for name, buffer in direct_buffers(layer).items() if name.startswith("running_")]
    return [name for name, buffer in named if buffer is not None and buffer.is_floating_point()]


def _has_only_untrained_statistics(module: nn.Module, params: Collection[Tensor]) -> bool:
    """Whether its only parameters are frozen ones of its normalising layers. Any others may be another model's."""
    return all(
        _running_buffers(layer) and not (param.requires_grad or param in params)
        for layer in nn.Module.modules(module)
        for param in direct_parameters(layer).values()
        if param is not None
    )


def taken_in(statistics: Sequence[Statistic], states: States, share: float) -> Write:
    """The write that moves each average towards its buffer. One that is new starts at its buffer."""
    cells: list[tuple[Tensor, str]] = []
    averages: list[Tensor] = []
    targets: list[Tensor] = []
    for statistic in statistics:
        target, key = direct_buffers(statistic.layer)[statistic.name], _AVERAGE + statistic.path
        average = states.get(statistic.owner, {}).get(key)
        if average is None or target is None or not _are_alike(average, target):
            # The average is new, or the model has been cast or moved.
            if (buffer := statistic.buffer) is None:
                continue
            target, kept = buffer.to(_views.state_dtype(buffer)), statistic.kept(states, _AVERAGE)
            average = target if kept is None else kept
        cells.append((statistic.owner, key))
        averages.append(average)
        targets.append(target)
    with torch.no_grad():
        new = foreach_lerp(averages, targets, share) if cells else ()

    def write() -> None:
        for (owner, key), average in zip(cells, new, strict=True):
            states[owner][key] = average

    return write


def _are_alike(a: object, b: object) -> bool:
    return (
        type(a) is Tensor and type(b) is Tensor and a.dtype is b.dtype and a.shape == b.shape and a.device == b.device
    )


def to_eval(statistics: Sequence[Statistic], states: States) -> list[Write]:
    """The writes that set each buffer's training value aside, and put its average into it."""
    writes: list[Write] = []
    for statistic in statistics:
        buffer, average = statistic.buffer, statistic.kept(states, _AVERAGE)
        if buffer is not None and average is not None and statistic.kept(states, _QUERY) is None:
            writes += [partial(statistic.keep, states, _QUERY, buffer.clone()), partial(TORCH.write, buffer, average)]
    return writes


def to_train(statistics: Sequence[Statistic], states: States) -> list[Write]:
    """The writes that undo `to_eval`. A buffer that was changed in eval mode is kept, and becomes the average."""
    writes: list[Write] = []
    for statistic in statistics:
        buffer, average, query = statistic.buffer, statistic.kept(states, _AVERAGE), statistic.kept(states, _QUERY)
        if buffer is not None and average is not None and query is not None:
            if torch.equal(buffer, average.to(buffer.dtype)):
                writes.append(partial(TORCH.write, buffer, query))
            else:
                writes.append(partial(statistic.keep, states, _AVERAGE, buffer.to(average.dtype, copy=True)))
        writes.append(partial(statistic.drop, states, _QUERY))
    return writes
