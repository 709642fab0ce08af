"""Finds a weight's axes, and turns a stack of weights into a stack of matrices and back."""

import re
from collections.abc import Callable
from math import prod
from typing import Literal

from trackopt._recipe.axes import Axes
from trackopt._recipe.recipe import Shape
from trackopt.backends.arrays import Array, Namespace

DataFormat = Literal["channels_first", "channels_last"]
GivenAxes = Axes | Callable[[str, Array], Axes | None] | None
_FLAX_WEIGHTS = ("kernel", "lora_a", "lora_b")
# The three-axis kernels of Flax's attention, by the name of their layer
_ATTENTION_AXES = {**dict.fromkeys(("query", "key", "value"), Axes(0, (1, 2))), "out": Axes((0, 1), 2)}


def axes_in_format(rank: int, data_format: DataFormat) -> Axes:
    """The axes of a weight that is laid out as a convolution is. A vector is one column or one row."""
    if data_format == "channels_first":
        return Axes(range(1, rank), range(min(rank, 1)))
    return Axes(range(rank - 1), rank - 1) if rank > 1 else Axes(range(rank), ())


def axes_by_name(path: str, shape: Shape) -> Axes:
    """Flax's layout for a leaf named "kernel", and otherwise torch's."""
    names = ["", "", *[name for name in re.split(r"[/.]", path) if name]]  # padded, so that names[-2] exists
    if names[-2] in _FLAX_WEIGHTS and names[-1] in ("value", "raw_value"):  # the array in a variable of Flax NNX
        names.pop()
    is_flax = names[-1] in _FLAX_WEIGHTS
    if len(shape) == 4 and is_flax and names[-2] in ("query", "key", "value") and min(shape) > 1:
        raise ValueError(
            f"its shape {shape} could be the attention of scanned layers or a convolution. Give the rule axes, "
            'such as trackopt.Axes(inputs=1, outputs=(2, 3)), or data_format="channels_last" for a convolution'
        )
    if len(shape) == 3 and is_flax and names[-2] in _ATTENTION_AXES:
        return _ATTENTION_AXES[names[-2]]
    data_format: DataFormat = "channels_last" if is_flax else "channels_first"
    if len(shape) == 3 and min(shape) > 1:
        stack = Axes(1, 2) if is_flax else Axes(2, 1)
        raise ValueError(
            f"its shape {shape} could be a stack of matrices or a convolution. Give the rule "
            f"axes=lambda path, x: trackopt.{stack} if x.ndim == 3 else None for a stack, "
            f'or data_format="{data_format}" for a convolution'
        )
    return axes_in_format(len(shape), data_format)


def reshaped(xp: Namespace, array: Array, shape: Shape) -> Array:
    """Reshape only if the shape differs. A needless view would force a copy of the pass's result."""
    return array if tuple(array.shape) == tuple(shape) else xp.reshape(array, shape)


class Matrices:
    """The matrices in a weight of one shape. Their sides keep the weight's order of axes, so most need no copy.

    Attributes:
        count: How many a weight holds. Parts of unequal sizes count as one.
        sides: The shape of each.
        output_side: 0 if the rows are the outputs, and 1 if the columns are.
    """

    def __init__(self, shape: Shape, axes: Axes) -> None:
        stacked, inputs, outputs = axes.stacked(len(shape)), axes.inputs, axes.outputs
        self.output_side = 1 if inputs and outputs and inputs[0] < outputs[0] else 0
        self.n_parts = axes.parts if isinstance(axes.parts, int) else 1
        self.shape = tuple(shape)
        self.is_single = not stacked and self.n_parts == 1
        self.order = (*stacked, *inputs, *outputs) if self.output_side else (*stacked, *outputs, *inputs)
        n_inputs = prod([shape[axis] for axis in inputs])
        n_outputs = prod([shape[axis] for axis in outputs]) // self.n_parts
        self.count = prod([shape[axis] for axis in stacked]) * self.n_parts
        self.sides = (n_inputs, n_outputs) if self.output_side else (n_outputs, n_inputs)

    def of(self, xp: Namespace, weights: Array) -> Array:
        """From a stack of weights, all their matrices along one axis."""
        count, (rows, columns) = weights.shape[0] * self.count, self.sides
        if list(self.order) != sorted(self.order):
            weights = xp.permute_dims(weights, (0, *[1 + axis for axis in self.order]))
        if self.output_side and self.n_parts > 1:
            side_by_side = reshaped(xp, weights, (count // self.n_parts, rows, self.n_parts, columns))
            weights = xp.permute_dims(side_by_side, (0, 2, 1, 3))
        return reshaped(xp, weights, (count, rows, columns))

    def as_weights(self, xp: Namespace, matrices: Array) -> Array:
        """The reverse of `of`."""
        count = matrices.shape[0]
        if self.output_side and self.n_parts > 1:
            by_part = reshaped(xp, matrices, (count // self.n_parts, self.n_parts, *self.sides))
            matrices = xp.permute_dims(by_part, (0, 2, 1, 3))
        weights = reshaped(xp, matrices, (count // self.count, *[self.shape[axis] for axis in self.order]))
        if list(self.order) == sorted(self.order):
            return weights
        return xp.permute_dims(weights, (0, *[1 + self.order.index(axis) for axis in range(len(self.order))]))
