"""Reads from a model's modules which of its weights are hidden matrices, and how their axes lie.

Names mislead: T5's embedding is called `shared`, and `multihead_attn` contains "head". So this goes by the types of
the modules, by tied weights, and by what a Hugging Face model says of itself.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import starmap
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from trackopt._recipe.axes import Axes
from trackopt.backends.arrays.torch_internals import direct_parameters
from trackopt.torch._model import parameters_in

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_BLOCKS = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
_MOST_COLOURS = 4  # a layer with this few channels on one side reads or gives the data itself
_MOST_FUSED = 12  # a hidden layer may fuse this many outputs that are each as wide as its input


class Weight(NamedTuple):
    """`axes` is None for a parameter that is not known to be a matrix."""

    axes: Axes | None
    is_hidden: bool


def weights_of(model: nn.Module) -> dict[str, Weight]:
    """What each parameter is, by its name in `named_parameters`."""
    for name, param in model.named_parameters():
        if is_lazy(param):
            raise ValueError(f"{name!r} is lazy, and the model's matrices are found by their shapes: run it once first")
    axes: dict[Tensor, Axes] = {}
    for path, module in model.named_modules():
        for name, direct in direct_parameters(module).items():
            if direct is not None and (found := _axes_in(module, path, name, direct)) is not None:
                axes.setdefault(direct, found)
    read_widths = {param.shape[found.inputs[0]] for param, found in axes.items()}
    outer = {param for module in _outer_modules(model, read_widths) for param in parameters_in(module)}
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
    if type(param) is not nn.Parameter or param.is_meta:
        return None
    return param.data_ptr() or None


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
    if is_packed or (name == "weight" and _is_layer(module)) or path.endswith((".lora_A", ".lora_B")):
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


def _outer_modules(model: nn.Module, read_widths: set[int]) -> Iterator[nn.Module]:
    """Those that read the model's input, give its output, or choose among experts."""
    modules = list(model.modules())
    tables = [module for module in modules if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
    yield from tables
    yield from [module for module in modules if isinstance(module, nn.AdaptiveLogSoftmaxWithLoss)]
    yield from _routers_among(modules)
    # With peft, a layer and its adapters count as one.
    adapted = {part: module for module in modules if hasattr(module, "base_layer") for part in module.modules()}
    adapters = set(adapted) - {module.base_layer for module in adapted.values()}
    layers = _layers_among(modules, adapters)
    convolutions = [layer for layer in layers if isinstance(layer, _CONVOLUTIONS)]
    if convolutions and convolutions[0].in_channels <= _MOST_COLOURS:
        yield convolutions[0]

    transformers = [module for module in modules if _is_transformers_model(module)]
    in_transformers = _parts_of(transformers)
    repeated = list(_repeated_blocks(modules))
    blocks = repeated + [
        block for part in in_transformers if isinstance(part, nn.ModuleList) for block in _blocks_in(part)
    ]
    in_blocks = _parts_of(blocks)

    # A head lies outside the blocks, or ends one, as in an ensemble.
    block_ends = {layer for block in blocks for layer in _layers_among(block.modules(), adapters)[-1:]}
    vocabularies = {table.num_embeddings for table in tables} - read_widths
    heads = {
        layer
        for layer in layers
        if (layer not in in_blocks or layer in block_ends) and _gives_an_output(layer, read_widths, vocabularies)
    }
    # The last layer outside all blocks is a head whatever its width, unless a known head follows it.
    candidates = [layer for layer in layers if layer in heads or not (layer in in_blocks or layer in in_transformers)]
    heads.update(candidates[-1:])
    yield from [adapted.get(head, head) for head in heads]

    in_repeated = _parts_of(repeated)
    for module in transformers:
        yield from _outer_modules_of_transformers(module, in_repeated)


def _layers_among(modules: Iterable[nn.Module], adapters: set[nn.Module]) -> list[nn.Module]:
    return [module for module in modules if _is_layer(module) and module not in adapters]


def _parts_of(modules: Iterable[nn.Module]) -> set[nn.Module]:
    return {part for module in modules for part in module.modules()}


def _is_transformers_model(module: nn.Module) -> bool:
    return hasattr(type(module), "base_model_prefix")


def _gives_an_output(layer: Any, read_widths: set[int], vocabularies: set[int]) -> bool:
    """No other layer has inputs that fit its outputs, whole or in the parts of a fused weight."""
    if isinstance(layer, nn.Linear):
        n_in, n_out = layer.in_features, layer.out_features
    elif _is_inputs_first(layer):
        n_in, n_out = layer.nx, layer.nf
    else:
        n_in, n_out = layer.in_channels, layer.out_channels
        if max(layer.kernel_size) > 1:  # its outputs may be flattened for the next layer
            return n_out <= _MOST_COLOURS < n_in
    is_fused = n_out > n_in and (n_out / 2 in read_widths or (n_out % n_in == 0 and n_out <= _MOST_FUSED * n_in))
    return n_out in vocabularies or n_out <= _MOST_COLOURS < n_in or not (n_out in read_widths or is_fused)


def _routers_among(modules: list[nn.Module]) -> Iterator[nn.Module]:
    for module in modules:
        children = dict(module.named_children())
        names = ("router", "gate") if "experts" in children else ("router",)
        yield from [children[name] for name in names if name in children]


def _outer_modules_of_transformers(model: Any, in_repeated: set[nn.Module]) -> Iterator[nn.Module]:
    for getter in (model.get_input_embeddings, model.get_output_embeddings):
        with suppress(NotImplementedError, AttributeError):  # models of images and sound may have neither
            if isinstance(found := getter(), nn.Module):
                yield found
    if model.base_model is not model:
        # What lies beside the backbone is the head for a task, except for a decoder's repeated blocks.
        for child in model.children():
            parts = list(child.modules())
            if not any(part is model.base_model or _is_transformers_model(part) for part in parts):
                yield from [part for part in parts if in_repeated.isdisjoint(part.modules())]


def _blocks_in(container: nn.Module) -> list[nn.Module]:
    """The children that have several layers, not counting LoRA's."""

    def is_own_layer(name: str, module: nn.Module) -> bool:
        return _is_layer(module) and "lora_" not in name

    return [child for child in container.children() if sum(starmap(is_own_layer, child.named_modules())) > 1]


def _repeated_blocks(modules: list[nn.Module]) -> Iterator[nn.Module]:
    """torch's attention and transformer blocks, and any block that a container has several times."""

    def form(block: nn.Module) -> object:
        return type(block), *[(name, param.shape) for name, param in block.named_parameters()]

    for module in modules:
        if isinstance(module, _BLOCKS):
            yield module
        elif isinstance(module, nn.ModuleList | nn.Sequential | nn.ModuleDict):
            blocks = _blocks_in(module)
            counts = Counter(map(form, blocks))
            yield from [block for block in blocks if counts[form(block)] > 1]
