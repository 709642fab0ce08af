"""The scratch memory, and one kernel's operators on views of it."""

import threading
from collections.abc import Callable
from functools import partial
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from trackopt.backends.foreach.instructions import END, SHIFT, Extent, Instructions, Value

Action = Callable[[], object]
_ALIGNMENT = 64
# The small arrays that follow those of the program's values. The places take three, and the scalars one each.
_ROW_NUMBERS, _PIECE_NUMBERS, _PLACES, _SCALARS = 0, 1, 2, 5


class Scratch:
    """A thread's kernels run one after another on a stream, so they share it. It is freed with the last of them."""

    def __init__(self, n_bytes: int, device: torch.device) -> None:
        self.memory = torch.empty(n_bytes, dtype=torch.uint8, device=device)


class _Scratches(threading.local):
    def __init__(self) -> None:
        self.by_queue: WeakValueDictionary[object, Scratch] = WeakValueDictionary()


_SCRATCHES = _Scratches()


def queue_of(device: torch.device) -> object:
    """What runs operators on this device in order."""
    return device if device.type == "cpu" else torch.accelerator.current_stream(device)


def _scratch_with(n_bytes: int, device: torch.device) -> Scratch:
    """Sizes are powers of two, so the older ones that kernels still hold add up to less than the newest."""
    scratch = _SCRATCHES.by_queue.get(queue_of(device))
    if scratch is None or scratch.memory.numel() < n_bytes:
        scratch = _SCRATCHES.by_queue[queue_of(device)] = Scratch(2 ** (n_bytes - 1).bit_length(), device)
    return scratch


class Machine:
    """A program's values as views of the scratch memory, for batches of at most `n_rows`."""

    def __init__(self, code: Instructions, n_rows: int, width: int, real: torch.dtype, device: torch.device) -> None:
        self.code, self.width, self.real = code, width, real
        self.n_scalars = sum(value.op == "scalar" for value in code.values)
        words = [value.operands[0] for value in code.values if value.op == "word"]
        self.words = dict(zip(words, torch.tensor(words, device="cpu").to(torch.int32).to(device), strict=True))
        # The memory has the registers, and then the small arrays, which have at most one element for each row.
        self.register_bytes = n_rows * width * real.itemsize
        self.small_bytes = -(-8 * n_rows // _ALIGNMENT) * _ALIGNMENT
        self.small = [at for at, value in enumerate(code.values) if at not in code.registers and value.op != "scalar"]
        n_small = len(self.small) + _SCALARS + self.n_scalars
        self.scratch = _scratch_with(code.n_registers * self.register_bytes + n_small * self.small_bytes, device)
        self._for_rows: dict[int, Views] = {}

    def views(self, n_rows: int) -> "Views":
        if n_rows not in self._for_rows:
            self._for_rows[n_rows] = Views(self, n_rows)
        return self._for_rows[n_rows]

    def register(self, number: int, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
        return self._view(number * self.register_bytes, dtype, shape)

    def small_array(self, number: int, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
        return self._view(self.code.n_registers * self.register_bytes + number * self.small_bytes, dtype, shape)

    def _view(self, start: int, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
        return self.scratch.memory[start : start + torch.Size(shape).numel() * dtype.itemsize].view(dtype).view(shape)


class Views:
    """The arrays and the operators for a batch with some number of rows.

    Attributes:
        scalars: A row for each. It has a column for each row of the batch, or a single one.
        places: For each row of the batch, its tensor, its `SHIFT` and its `END`.
    """

    def __init__(self, machine: Machine, n_rows: int) -> None:
        values, after = machine.code.values, len(machine.small)
        is_per_tensor = any(value.op == "scalar" and value.extent == Extent.ROWS for value in values)
        self.row_numbers = machine.small_array(after + _ROW_NUMBERS, torch.int32, (n_rows,))
        self.piece_numbers = machine.small_array(after + _PIECE_NUMBERS, torch.int32, (n_rows,))
        self.places = machine.small_array(after + _PLACES, torch.int32, (3, n_rows))
        self.owners = self.places[0]
        scalars_shape = (machine.n_scalars, n_rows if is_per_tensor else 1)
        self.scalars = machine.small_array(after + _SCALARS, machine.real, scalars_shape)
        self.needs_places = is_per_tensor or any(value.op in (SHIFT, END) for value in values)
        self.arrays = [self._array(machine, at, value, n_rows) for at, value in enumerate(values)]
        self.operators: list[Action] = [
            partial(value.operator, *[self.arrays[operand] for operand in value.operands], out=array)
            for value, array in zip(values, self.arrays, strict=True)
            if value.operator
        ]

    def _array(self, machine: Machine, at: int, value: Value, n_rows: int) -> Tensor:
        if at in machine.code.registers:
            return machine.register(machine.code.registers[at], value.dtype, (n_rows, machine.width))
        shape = (n_rows, 1) if value.extent == Extent.ROWS else ()
        if value.op == "word":
            return machine.words[value.operands[0]]
        if value.op == "scalar":
            return self.scalars[value.operands[0]].view(shape)
        if value.op in (SHIFT, END):
            return self.places[1 if value.op == SHIFT else 2].view(shape)
        return machine.small_array(machine.small.index(at), value.dtype, shape)

    def find_places(self, ends: Tensor, places_of_pieces: Tensor) -> None:
        """Fill `places`. `ends` has the row after each piece, and `places_of_pieces` a column for each piece."""
        torch.arange(len(self.row_numbers), out=self.row_numbers, device=self.row_numbers.device)
        torch.searchsorted(ends, self.row_numbers, right=True, out_int32=True, out=self.piece_numbers)
        torch.index_select(places_of_pieces, 1, self.piece_numbers, out=self.places)
