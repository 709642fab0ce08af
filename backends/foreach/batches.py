"""Packs tensors into batches that fit the scratch memory.

A batch is a matrix. Each piece of a tensor starts on a new row, so a row belongs to one tensor.
"""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from trackopt.backends.arrays.layout import BLOCK, Index, pieces_of, shape_of_piece
from trackopt.backends.protocol import Task

_WIDEST_ROW = 1024


class Piece(NamedTuple):
    """Some values of a tensor, which follow `start` others in the order in which it is walked.

    Attributes:
        part: Its index in the tensor, if that is not dense.
    """

    tensor: int
    start: int
    size: int
    part: Index | None
    is_whole: bool
    first_row: int = 0


class Batch(NamedTuple):
    pieces: list[Piece]
    n_rows: int


def row_width(task: Task) -> int:
    """Wide rows leave fewer partial sums, and narrow ones less padding."""
    if task.signature.program.is_blocked:
        return BLOCK
    mean_size = sum(task.sizes) // len(task.sizes)
    return min(_WIDEST_ROW, max(BLOCK, 2 ** (mean_size.bit_length() - 4)))


def batches_of(task: Task, width: int, capacity: int) -> list[Batch]:
    """Each has at most `capacity` values, except for a strided tensor with blocks of codes, which cannot be cut."""
    batches = [Batch([], 0)]
    for tensor, size in enumerate(task.sizes):
        for piece in _pieces(task, tensor, size, capacity):
            n_rows = -(-piece.size // width)
            if batches[-1].pieces and (batches[-1].n_rows + n_rows) * width > capacity:
                batches.append(Batch([], 0))
            pieces, first_row = batches[-1]
            pieces.append(piece._replace(first_row=first_row))
            batches[-1] = Batch(pieces, first_row + n_rows)
    return batches


def _pieces(task: Task, tensor: int, size: int, capacity: int) -> Iterator[Piece]:
    if task.is_dense:
        for start in range(0, size, capacity):
            yield Piece(tensor, start, min(capacity, size - start), None, is_whole=size <= capacity)
    elif task.signature.program.is_blocked:
        yield Piece(tensor, 0, size, (...,), is_whole=True)
    else:
        shape = task.layouts[tensor][0].shape
        for part in pieces_of(shape, capacity):
            yield Piece(tensor, 0, prod(shape_of_piece(shape, part)), part, is_whole=size <= capacity)
