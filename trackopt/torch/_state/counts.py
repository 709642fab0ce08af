"""The step counts and carried numbers of a group's parameters."""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from functools import partial
from operator import attrgetter, call

import numpy as np
import torch
from torch import Tensor

from trackopt._engine.commit import Write
from trackopt._engine.run import Run
from trackopt._recipe.recipe import Number, Recipe
from trackopt._state.keys import SCALAR
from trackopt.backends.arrays import Array
from trackopt.backends.arrays.torch import TORCH


def first_values(recipe: Recipe) -> dict[str, float]:
    return {"step": 0.0, **{SCALAR + name: float(value) for name, value in recipe.carried.items()}}


class Counts:
    """One table for all parameters, so that a step updates them at once.

    It has a row for the count and for each carried number. The tensors in `optimizer.state` are views of it,
    until a user replaces one. Those in shared memory stay there, and are read anew for each step.
    """

    address_of: Callable[[Array], int] = staticmethod(Tensor.data_ptr)

    def __init__(self, recipe: Recipe, entries: Sequence[dict[str, Array]], params: Sequence[Tensor]) -> None:
        firsts = first_values(recipe)
        self.names, self.addresses = list(recipe.carried), {}
        self.shared: dict[tuple[int, int], Tensor] = {}  # the tensors in shared memory, by their cell of the table
        table = np.array([[float(entry.get(key, first)) for entry in entries] for key, first in firsts.items()])
        for row, (key, views) in enumerate(zip(firsts, self._views_of(table, params), strict=True)):
            self.addresses[key] = list(map(self.address_of, views))
            for place, entry in enumerate(entries):
                if isinstance(old := entry.get(key), Tensor) and old.is_cpu and old.is_shared():
                    self.shared[row, place] = old
                else:
                    entry[key] = views[place]

    def _views_of(self, table: np.ndarray, params: Sequence[Tensor]) -> Sequence[Sequence[Array]]:
        """Keep the table, and give a view of each of its cells."""
        self.table, self.steps = table, table[0]
        return [[self._view(row[place, ...]) for place in range(len(row))] for row in table]

    _view = staticmethod(torch.from_numpy)

    def are_viewed_by(self, entries: Sequence[Array]) -> bool:
        address_of = self.address_of
        try:
            for key, addresses in self.addresses.items():
                for entry, address in zip(entries, addresses, strict=True):
                    if address_of(entry[key]) != address:
                        return False
        except (AttributeError, KeyError, TypeError, ValueError):
            return False
        return True

    def of(self, idle: Collection[int]) -> tuple[Number, list[Number]]:
        """The count and the carried numbers: scalars if all rows but the idle ones agree, and else vectors."""
        if not (idle or self.names):
            counts = self.steps.tolist()
            if counts.count(counts[0]) == len(counts):
                return int(counts[0]), []
            return self.steps.copy(), []
        firsts = []
        for values in self.table.tolist():
            if idle:
                values = [value for row, value in enumerate(values) if row not in idle] or values
            if values.count(values[0]) < len(values) and not np.isnan(values).all():
                steps, *carried = self.table.copy()
                return steps, carried
            firsts.append(values[0])
        return int(firsts[0]), firsts[1:]

    def table_after(self, run: Run, before: np.ndarray, reports: dict[int, float]) -> np.ndarray:
        """A copy of a table with a run's numbers in it.

        Args:
            reports: The numbers of a guard, by their position among the carried ones. Idle parameters get them too.
        """
        table, stage = before.copy(), run.lowered.stage
        if stage == "step":
            table[0] = run.new_count()
        if self.names:
            for position, number in enumerate(run.new_carried()):
                # For the stage "rest", the table may already have this step's reports.
                if stage != "rest" or self.names[position] in run.recipe.numbers_of_averages:
                    table[1 + position] = number
        if run.idle:
            idle = list(run.idle)
            table[:, idle] = before[:, idle]
        for position, number in reports.items():
            table[1 + position] = number
        return table

    def writer(self, table: np.ndarray) -> Write:
        if not self.shared:
            return partial(self.table.__setitem__, ..., table)
        writes: list[Write] = []
        for (row, place), number in self.shared.items():
            if row == 0:  # a count is added to, since other processes may have stepped meanwhile
                writes.append(partial(number.add_, int(table[row, place] - self.table[row, place])))
            else:
                writes.append(partial(number.fill_, table[row, place]))
        writes.append(partial(np.copyto, self.table, table))
        # A write may be called twice, and an addition must not be repeated. So this one uses up an iterator.
        return partial(deque, map(call, writes), maxlen=0)


class NumpyCounts(Counts):
    """For a device without float64. Trainers move every tensor of the state there, so the views are NumPy's."""

    address_of = staticmethod(attrgetter("ctypes.data"))
    _view = staticmethod(np.asarray)  # type: ignore[assignment]


class DeviceCounts(Counts):
    """For `capturable=True`. The table is on the GPU, where a graph's replays change it, so each look at it waits.

    Attributes:
        last_seen: The table as it was last read or written by the host.
    """

    def __init__(self, recipe: Recipe, entries: Sequence[dict[str, Array]], params: Sequence[Tensor]) -> None:
        TORCH.refuse_capture("the optimizer's state has changed; take one step before the capture")
        super().__init__(recipe, entries, params)

    def _views_of(self, table: np.ndarray, params: Sequence[Tensor]) -> Sequence[Sequence[Array]]:
        self.last_seen, self.on_device = table, torch.tensor(table, device=params[0].device)
        return [row.unbind() for row in self.on_device]

    @property
    def table(self) -> np.ndarray:  # type: ignore[override]
        TORCH.refuse_capture("it reads the step counts")
        self.last_seen = self.on_device.numpy(force=True).copy()
        return self.last_seen

    @property
    def steps(self) -> np.ndarray:
        return self.table[0]

    def writer(self, table: np.ndarray) -> Write:
        uploaded = torch.tensor(table, device=self.on_device.device)

        def write() -> None:
            self.on_device.copy_(uploaded)
            self.last_seen = table

        return write
