"""How a weight's axes make matrices."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from operator import index
from typing import Any


def _as_tuple(name: str, value: Any) -> tuple[int, ...]:
    try:
        return tuple([index(item) for item in value]) if isinstance(value, Sequence) else (index(value),)
    except TypeError:
        raise TypeError(f"the {name} of Axes must be an integer or several, not {value!r}") from None


@dataclass(frozen=True, init=False, repr=False)
class Axes:
    """Which axes of a weight are its inputs and its outputs. The others are a stack, whose matrices are independent.

    Args:
        inputs: An axis, or several that are flattened into one. Negative ones count from the last.
        outputs: Likewise.
        parts: For a fused weight, the number of equal matrices that lie side by side in its outputs, or their sizes.
    """

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    parts: int | tuple[int, ...]

    def __init__(
        self, inputs: int | Sequence[int], outputs: int | Sequence[int], parts: int | Sequence[int] = 1
    ) -> None:
        sizes = _as_tuple("parts", parts)
        if not sizes or min(sizes) < 1:
            raise ValueError(f"the parts of Axes must be a count or sizes of at least 1, not {parts!r}")
        object.__setattr__(self, "inputs", _as_tuple("inputs", inputs))
        object.__setattr__(self, "outputs", _as_tuple("outputs", outputs))
        object.__setattr__(self, "parts", sizes if isinstance(parts, Sequence) else sizes[0])

    def __repr__(self) -> str:
        inputs, outputs = (own[0] if len(own) == 1 else own for own in (self.inputs, self.outputs))
        if self.parts == 1:
            return f"Axes({inputs=}, {outputs=})"
        return f"Axes({inputs=}, {outputs=}, parts={self.parts})"

    def for_shape(self, shape: Sequence[int]) -> "Axes":
        """The same axes in rising order and without negative ones, if they fit this shape. Equal parts are a count."""
        rank, named = len(shape), (*self.inputs, *self.outputs)
        if not all(-rank <= axis < rank for axis in named) or len({axis % rank for axis in named}) < len(named):
            raise ValueError(f"{self} does not name different axes of the shape {tuple(shape)}")
        inputs = sorted([axis % rank for axis in self.inputs])
        outputs = sorted([axis % rank for axis in self.outputs])
        n_outputs, parts = prod([shape[axis] for axis in outputs]), self.parts
        do_parts_fit = n_outputs % parts == 0 if isinstance(parts, int) else sum(parts) == n_outputs
        if not do_parts_fit:
            raise ValueError(f"the parts of {self} do not make up the {n_outputs} outputs of the shape {tuple(shape)}")
        if not isinstance(parts, int) and len(set(parts)) == 1:
            parts = len(parts)
        return Axes(inputs, outputs, parts)

    def stacked(self, rank: int) -> tuple[int, ...]:
        """The axes that are neither inputs nor outputs, in a weight of this rank."""
        named = [axis % rank for axis in (*self.inputs, *self.outputs)]
        return tuple([axis for axis in range(rank) if axis not in named])
