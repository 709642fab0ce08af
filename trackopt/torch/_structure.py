"""Reads from a model's modules which of its weights are hidden matrices, and how their axes lie.

Names mislead: T5's embedding is called `shared`, and `multihead_attn` contains "head". So this goes by the types of
the modules, by tied weights, and by what a Hugging Face model says of itself.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from trackopt._recipe.axes import Axes
from trackopt.backends.arrays.torch_internals import direct_parameters
from trackopt.torch._model import parameters_in

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_BLOCKS = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
_MOST_COLOURS = 4  # a first convolution with no more input channels reads the data itself


class Weight(NamedTuple):
    """`axes` is None for a parameter that is not known to be a matrix."""

    axes: Axes | None
    is_hidden: bool


def weights_of(model: nn.Module) -> dict[str, Weight]:
    """By the names of `named_parameters`."""
    for name, param in model.named_parameters():
        if is_lazy(param):
            raise ValueError(f"{name!r} is lazy, and the model's matrices are found by their shapes: run it once first")
    axes: dict[Tensor, Axes] = {}
    for path, module in model.named_modules():
        for name, direct in direct_parameters(module).items():
            if direct is not None and (own := _axes_in(module, path, name, direct)) is not None:
                axes.setdefault(direct, own)
    outer = {param for module in _outer_modules(model) for param in parameters_in(module)}
    outer_memory = {_memory_of(param) for param in outer} - {None}

    def is_hidden(param: Tensor) -> bool:
        return (
            param in axes
            and _is_matrix(param, axes[param])
            and not (param in outer or _memory_of(param) in outer_memory)
        )

    return {name: Weight(axes.get(param), is_hidden(param)) for name, param in model.named_parameters()}


def _memory_of(param: Tensor) -> int | None:
    """Weights may be tied by their memory alone."""
    return param.data_ptr() or None if type(param) is nn.Parameter and not param.is_meta else None


def _is_matrix(param: Tensor, axes: Axes) -> bool:
    """A depthwise convolution, or a layer with one output, mixes nothing."""
    return param.shape[axes.inputs[0]] > 1 and param.shape[axes.outputs[0]] > 1


def _is_inputs_first(module: nn.Module) -> bool:
    """GPT-2's linear layer."""
    return any(kind.__name__ == "Conv1D" for kind in type(module).__mro__) and hasattr(module, "nf")


def _is_layer(module: nn.Module) -> bool:
    return isinstance(module, (nn.Linear, *_CONVOLUTIONS, *_TRANSPOSED)) or _is_inputs_first(module)


def _axes_in(module: nn.Module, path: str, name: str, param: Tensor) -> Axes | None:
    if param.ndim < 2:
        return None
    others = range(2, param.ndim)
    if name == "weight" and (isinstance(module, _TRANSPOSED) or _is_inputs_first(module)):
        return Axes((0, *others), 1)
    is_packed = isinstance(module, nn.MultiheadAttention | nn.RNNBase | nn.RNNCellBase) and "weight" in name
    if is_packed or (name == "weight" and _is_layer(module)):
        return Axes((1, *others), 0)
    if param.ndim == 3 and "bias" not in name and _is_of_experts(module, path, param):
        return _axes_of_experts(module, name, param)
    return None


def _is_of_experts(module: nn.Module, path: str, param: Tensor) -> bool:
    if "expert" in f"{type(module).__name__} {path.rpartition('.')[2]}".lower():
        return True
    return len(param) in [getattr(module, name, None) for name in ("num_experts", "n_experts", "num_local_experts")]


def _axes_of_experts(module: nn.Module, name: str, param: Tensor) -> Axes:
    """Most are stacks of `nn.Linear`'s weights. Some have their inputs first, which the model's width shows."""
    has_inputs_first = getattr(module, "is_transposed", False)
    width = getattr(module, "hidden_size", None) or getattr(module, "hidden_dim", None)
    if not hasattr(module, "is_transposed") and param.shape[1:].count(width) == 1:
        writes_the_width = any(word in name for word in ("down", "out", "w2"))
        has_inputs_first = (param.shape[1] == width) != writes_the_width
    return Axes(1, 2) if has_inputs_first else Axes(2, 1)


def _outer_modules(model: nn.Module) -> Iterator[nn.Module]:
    """Those that read the model's input or give its output."""
    modules = list(model.modules())
    tables = [module for module in modules if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
    yield from tables
    described = [module for module in modules if hasattr(type(module), "base_model_prefix")]
    for module in described:
        yield from _outer_modules_of_transformers(module)
    layers = [module for module in modules if _is_layer(module)]
    convolutions = [layer for layer in layers if isinstance(layer, _CONVOLUTIONS)]
    yield from [first for first in convolutions[:1] if first.in_channels <= _MOST_COLOURS]
    inner = {part for module in (*described, *_blocks_among(modules)) for part in module.modules()}
    # With peft, a layer and its adapters count as one.
    adapted = {part: module for module in modules if hasattr(module, "base_layer") for part in module.modules()}
    loose = [adapted.get(layer, layer) for layer in layers if layer not in inner]
    yield from loose[-1:]
    vocabularies = {table.num_embeddings for table in tables} - {table.embedding_dim for table in tables}
    yield from [layer for layer in loose if getattr(layer, "out_features", None) in vocabularies]


def _outer_modules_of_transformers(model: Any) -> Iterator[nn.Module]:
    for getter in (model.get_input_embeddings, model.get_output_embeddings):
        with suppress(NotImplementedError, AttributeError):  # models of images and sound may have neither
            if isinstance(found := getter(), nn.Module):
                yield found
    if model.base_model is not model:  # what lies beside the backbone is the head for a task
        for child in model.children():
            if not any(
                part is model.base_model or hasattr(type(part), "base_model_prefix") for part in child.modules()
            ):
                yield child


def _blocks_among(modules: list[nn.Module]) -> Iterator[nn.Module]:
    """torch's own, and any of which a container has several alike. A head is never inside one."""

    def form(block: nn.Module) -> object:
        return type(block), *[(name, param.shape) for name, param in block.named_parameters()]

    for module in modules:
        if isinstance(module, _BLOCKS):
            yield module
        elif isinstance(module, nn.ModuleList | nn.Sequential | nn.ModuleDict):
            blocks = [child for child in module.children() if sum(map(_is_layer, child.modules())) > 1]
            counts = Counter(map(form, blocks))
            yield from [block for block in blocks if counts[form(block)] > 1]
