"""Runs a program on some tensors, a batch at a time: gather, compute, scatter."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from trackopt.backends.arrays import Array
from trackopt.backends.arrays.layout import BLOCK, BYTES, INDEX_PERIOD, Layout, shape_of_piece
from trackopt.backends.arrays.torch_internals import foreach_copy
from trackopt.backends.foreach.batches import Batch, Piece, batches_of, row_width
from trackopt.backends.foreach.instructions import instructions_for
from trackopt.backends.foreach.scratch import Action, Machine, Views, queue_of
from trackopt.backends.protocol import Launch, ScalarValues, SumValues, Task, do_nothing

# The values in a batch: few enough to stay in a CPU's cache, and on a GPU enough to hide the cost of each launch.
CPU_BATCH, DEVICE_BATCH = 2**18, 2**22


class _Staged(NamedTuple):
    """A batch in scratch memory.

    Attributes:
        operands: For each operand, the view that each piece is copied to or from.
        find_places: Tells each row where it is in its tensor.
    """

    batch: Batch
    views: Views
    operands: list[list[Tensor]]
    find_places: Action


class ForeachKernel:
    """It keeps views of the scratch memory, since making them would take more operators than the step itself."""

    def __init__(self, task: Task) -> None:
        self.task, self.width = task, row_width(task)
        self.real = torch.float64 if task.signature.double else torch.float32
        self.stored_places = [place for own in task.places for place in own[len(task.signature.loads) :]]
        self._of_thread = threading.local()

    def bind(self, arrays: list[Array], addresses: bytes, scalars: ScalarValues, idle: Sequence[int]) -> Launch:
        is_per_tensor = not isinstance(scalars, list)
        device = arrays[self.task.places[0][0]].device
        code = instructions_for(self.task.signature, is_per_tensor)
        with torch.inference_mode(False), torch.no_grad():
            known = vars(self._of_thread).setdefault("staged", {})
            if (key := (queue_of(device), is_per_tensor)) not in known:
                known[key] = self._staged(arrays, device, is_per_tensor)
            _, batches = known[key]
            numbers = _uploaded(scalars, self.real, device)
            n_rows = sum(staged.batch.n_rows for staged in batches)
            partials = torch.empty((len(code.sums), n_rows, 1), dtype=self.real, device=device) if code.sums else None
            actions: list[Action] = []
            first_row = 0
            for staged in batches:
                operands = self._operands(arrays, staged.batch)
                actions.append(partial(self._compute, staged, operands, numbers, is_per_tensor))
                if partials is None:
                    actions.append(self._scatter(staged, operands, set(idle)))
                else:
                    rows = partials[:, first_row : first_row + staged.batch.n_rows].unbind()
                    actions.append(partial(foreach_copy, rows, [staged.views.arrays[value] for value in code.sums]))
                first_row += staged.batch.n_rows
        actions.reverse()
        writes_inference_tensors = any(arrays[place].is_inference() for place in self.stored_places)
        sums = None if partials is None else _Sums(partials, self._first_rows(batches), idle)
        return partial(_finish, actions, writes_inference_tensors), sums

    def _staged(self, arrays: list[Array], device: torch.device, is_per_tensor: bool) -> tuple[Machine, list[_Staged]]:
        code = instructions_for(self.task.signature, is_per_tensor)
        batches = batches_of(self.task, self.width, CPU_BATCH if device.type == "cpu" else DEVICE_BATCH)
        machine = Machine(code, max(batch.n_rows for batch in batches), self.width, self.real, device)
        staged = []
        for batch in batches:
            views, operands = machine.views(batch.n_rows), []
            for operand, value in enumerate([*code.loads, *code.stores]):
                operands.append([self._view_for(views.arrays[value], arrays, own, operand) for own in batch.pieces])
            staged.append(_Staged(batch, views, operands, self._place_finder(batch, views, device)))
        for action in (staged[-1].find_places, *staged[-1].views.operators):
            action()  # so that an operator which the device lacks fails before any write
        return machine, staged

    def _view_for(self, matrix: Tensor, arrays: list[Array], piece: Piece, operand: int) -> Tensor:
        """Where a piece of one operand lies in a batch's matrix. Equal strides let a GPU copy all pieces at once."""
        offset = matrix.storage_offset() + piece.first_row * matrix.shape[1]
        if piece.part is None:
            like = self._part(arrays, piece, operand)
            return matrix.as_strided(like.shape, like.stride(), offset)
        layout = self.task.layouts[piece.tensor][operand]
        shape = shape_of_piece(layout.shape, piece.part)
        return matrix.as_strided(shape, _in_elements(layout._replace(shape=shape).contiguous()), offset)

    def _place_finder(self, batch: Batch, views: Views, device: torch.device) -> Action:
        if not views.needs_places:
            return do_nothing
        ends = [*[piece.first_row for piece in batch.pieces[1:]], batch.n_rows]
        places = []
        for piece in batch.pieces:
            first = piece.first_row * self.width
            shift, end = (piece.start - first) % INDEX_PERIOD, first + piece.size
            places.append((piece.tensor, shift, end))
        ends_on_host = torch.tensor(ends, dtype=torch.int32, device="cpu")
        places_on_host = torch.tensor(list(zip(*places, strict=True)), dtype=torch.int32, device="cpu")
        return partial(views.find_places, ends_on_host.to(device), places_on_host.to(device))

    def _operands(self, arrays: list[Array], batch: Batch) -> list[list[Tensor]]:
        """For each operand, its part in each piece."""
        n_operands = len(self.task.places[0])
        return [[self._part(arrays, piece, operand) for piece in batch.pieces] for operand in range(n_operands)]

    def _part(self, arrays: list[Array], piece: Piece, operand: int) -> Tensor:
        array = arrays[self.task.places[piece.tensor][operand]]
        if piece.part is not None:
            layout = self.task.layouts[piece.tensor][operand]
            return array.as_strided(layout.shape, _in_elements(layout))[piece.part]
        if piece.is_whole:
            return array
        values_per_element = BLOCK if self.task.signature.per_block[operand] else 1
        start, length = piece.start // values_per_element, -(-piece.size // values_per_element)
        return array.as_strided((length,), (1,), array.storage_offset() + start)

    def _compute(self, staged: _Staged, operands: list[list[Tensor]], numbers: Tensor, is_per_tensor: bool) -> None:
        """It writes only scratch memory."""
        views = staged.views
        staged.find_places()
        if is_per_tensor:
            torch.index_select(numbers, 1, views.owners, out=views.scalars)
        else:
            views.scalars.copy_(numbers)
        for targets, sources in zip(staged.operands, operands[: len(self.task.signature.loads)], strict=False):
            foreach_copy(targets, sources)
        for operator in views.operators:
            operator()

    def _scatter(self, staged: _Staged, operands: list[list[Tensor]], idle: set[int]) -> Action:
        n_loads = len(self.task.signature.loads)
        kept = [place for place, piece in enumerate(staged.batch.pieces) if piece.tensor not in idle]
        copies = [
            ([targets[place] for place in kept], [sources[place] for place in kept])
            for targets, sources in zip(operands[n_loads:], staged.operands[n_loads:], strict=True)
            if kept
        ]
        return lambda: [foreach_copy(*pair) for pair in copies]

    def _first_rows(self, batches: list[_Staged]) -> list[int]:
        """Each tensor's first row, counted over all the batches."""
        first_rows: dict[int, int] = {}
        before = 0
        for staged in batches:
            for piece in staged.batch.pieces:
                first_rows.setdefault(piece.tensor, before + piece.first_row)
            before += staged.batch.n_rows
        return list(first_rows.values())


def _in_elements(layout: Layout) -> tuple[int, ...]:
    return tuple(stride // BYTES[layout.dtype] for stride in layout.strides)


def _uploaded(scalars: ScalarValues, real: torch.dtype, device: torch.device) -> Tensor:
    """A row for each scalar, with a column for each tensor or one for all."""
    on_host = torch.from_numpy(np.atleast_2d(np.array(scalars, np.float64)).T.copy()).to(real)
    # CUDA has read the host's memory by the time that this returns. MPS would read it later, when it may be freed.
    return on_host.to(device, non_blocking=device.type == "cuda")


def _finish(actions: list[Action], writes_inference_tensors: bool) -> None:
    """Take the actions from the last to the first. Each may be repeated, until the next has begun."""
    with torch.inference_mode(writes_inference_tensors), torch.no_grad():
        while actions:
            actions[-1]()
            actions.pop()


@dataclass
class _Sums:
    """Three factors of each sum for each row, which the host multiplies and adds in float64."""

    partials: Tensor
    first_rows: list[int]
    idle: Sequence[int]

    def __call__(self) -> SumValues:
        return self.totals(self.partials.numpy(force=True))

    def totals(self, partials: np.ndarray) -> SumValues:
        with np.errstate(all="ignore"):
            peak_a, peak_b, scaled = partials.astype(np.float64).reshape(-1, 3, self.partials.shape[1]).swapaxes(0, 1)
            totals = np.add.reduceat((peak_a * scaled * peak_b).T, self.first_rows)
        totals[list(self.idle)] = 0
        return totals.reshape(-1).tolist()


def downloaded_together(waits: Sequence[Callable[[], SumValues]]) -> list[SumValues]:
    sums = cast(Sequence[_Sums], waits)
    flat = [own.partials.view(-1) for own in sums]
    parts = np.split(torch.cat(flat).numpy(force=True), np.cumsum([len(own) for own in flat[:-1]]))
    return [own.totals(part) for own, part in zip(sums, parts, strict=True)]
