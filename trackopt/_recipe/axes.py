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
        return f"Axes({inputs=}, {outputs=}" + (")" if self.parts == 1 else f", parts={self.parts})")

    def for_shape(self, shape: Sequence[int]) -> "Axes":
        """The same axes in rising order and without negative ones, if they fit this shape. Equal parts are a count."""
        rank, named = len(shape), (*self.inputs, *self.outputs)
        if not all(-rank <= axis < rank for axis in named) or len({axis % rank for axis in named}) < len(named):
            raise ValueError(f"{self} does not name different axes of the shape {tuple(shape)}")
        inputs, outputs = (sorted([axis % rank for axis in own]) for own in (self.inputs, self.outputs))
        n_outputs, parts = prod([shape[axis] for axis in outputs]), self.parts
        if n_outputs % parts if isinstance(parts, int) else sum(parts) != n_outputs:
            raise ValueError(f"the parts of {self} do not make up the {n_outputs} outputs of the shape {tuple(shape)}")
        return Axes(inputs, outputs, parts if isinstance(parts, int) or len(set(parts)) > 1 else len(parts))

    def stacked(self, rank: int) -> tuple[int, ...]:
        """The other axes of a weight with this many."""
        named = [axis % rank for axis in (*self.inputs, *self.outputs)]
        return tuple([axis for axis in range(rank) if axis not in named])
