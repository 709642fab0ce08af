"""The step counts and carried numbers of a group's parameters."""

from collections import deque
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from itertools import starmap
from operator import call
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trackopt._engine.commit import Write
from trackopt._engine.engine import Run
from trackopt._recipe.recipe import Recipe
from trackopt._state.keys import SCALAR

_data_ptr = Tensor.data_ptr


def first_values(recipe: Recipe) -> dict[str, float]:
    return {"step": 0.0, **{SCALAR + name: float(value) for name, value in recipe.carried.items()}}


class Counts:
    """One table for all parameters, so that a step updates them at once.

    It has a row for the count and for each carried number. The tensors in `optimizer.state` are views of it,
    until a user replaces one. Those in shared memory stay there, and are read anew for each step.
    """

    def __init__(self, recipe: Recipe, entries: Sequence[dict[str, Any]]) -> None:
        firsts = first_values(recipe)
        self.names = list(recipe.carried)
        self.table = np.array([[float(entry.get(key, first)) for entry in entries] for key, first in firsts.items()])
        self.steps, self.addresses = self.table[0], {}
        self.shared: dict[tuple[int, int], Tensor] = {}
        for row, key in enumerate(firsts):
            views = [torch.from_numpy(self.table[row, place, ...]) for place in range(len(entries))]
            self.addresses[key] = list(map(_data_ptr, views))
            for place, entry in enumerate(entries):
                if isinstance(old := entry.get(key), Tensor) and old.is_cpu and old.is_shared():
                    self.shared[row, place] = old
                else:
                    entry[key] = views[place]

    def are_viewed_by(self, entries: Sequence[Any]) -> bool:
        try:
            for key, addresses in self.addresses.items():
                for entry, address in zip(entries, addresses, strict=True):
                    if _data_ptr(entry[key]) != address:
                        return False
        except (KeyError, TypeError, ValueError):
            return False
        return True

    def of(self, idle: Collection[int]) -> tuple[Any, dict[str, Any]]:
        """The count and the carried numbers: scalars if all rows but the idle ones agree, and else vectors."""
        firsts = []
        for values in self.table.tolist():
            if idle:
                values = [value for row, value in enumerate(values) if row not in idle] or values
            if values.count(values[0]) < len(values) and not np.isnan(values).all():
                steps, *carried = self.table.copy()
                return steps, dict(zip(self.names, carried, strict=True))
            firsts.append(values[0])
        return int(firsts[0]), dict(zip(self.names, firsts[1:], strict=True)) if self.names else {}

    def table_after(self, run: Run, before: np.ndarray, reports: Mapping[str, float] | None = None) -> np.ndarray:
        """A copy of a table with a run's numbers in it. What a guard `reports` goes to the idle parameters too."""
        table, idle, reports = before.copy(), list(run.job.idle), reports or {}
        count = run.count() if run.stage == "step" else run.job.count
        for row, (name, value) in enumerate({"": count, **run.carried(), **reports}.items()):
            if run.stage == "rest" and name not in run.recipe.numbers_of_averages:
                continue  # the table may already have this step's reports
            table[row] = value
            if idle and name not in reports:
                table[row, idle] = before[row, idle]
        return table

    def writer(self, table: np.ndarray) -> Write:
        if not self.shared:
            return partial(np.copyto, self.table, table)
        # A count is added to, since other processes may have stepped meanwhile. The iterator makes that happen once.
        changes = [
            (Tensor.fill_, number, table[at]) if at[0] else (Tensor.add_, number, int(table[at] - self.table[at]))
            for at, number in self.shared.items()
        ]
        return partial(deque, starmap(call, [*changes, (np.copyto, self.table, table)]), 0)
