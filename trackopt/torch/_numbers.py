"""The step counts and carried numbers of a group's parameters."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trackopt import _scalars
from trackopt._rule import Rule
from trackopt._state import SCALAR

_data_ptr = Tensor.data_ptr


def first_values(rule: Rule) -> dict[str, Any]:
    return {"step": 0, **{SCALAR + name: float(value) for name, value in rule.carried.items()}}


class Numbers:
    """One array for each number, so that a step updates all parameters at once.

    The tensors in `optimizer.state` are views of these arrays, until a user replaces one.
    """

    def __init__(self, rule: Rule, entries: Sequence[dict[str, Any]]) -> None:
        """Take over the numbers of each parameter's state, which is empty for a frozen one."""
        self.arrays: dict[str, np.ndarray] = {}
        self.addresses: dict[str, list[int]] = {}
        for key, first in first_values(rule).items():
            kind = type(first)
            array = self.arrays[key] = np.array([kind(entry.get(key, first)) for entry in entries], kind)
            self.addresses[key] = [array.ctypes.data + array.itemsize * row for row in range(len(array))]
            for row, entry in enumerate(entries):
                if entry:
                    entry[key] = torch.from_numpy(array[row, ...])
        self.counts = self.arrays["step"]
        self.carried = {name: self.arrays[SCALAR + name] for name in rule.carried}
        self._one = np.ones((), self.counts.dtype)

    def serve(self, entries: Sequence[Any], rows: Sequence[int]) -> bool:
        """Whether the tensors in these rows' entries are still views of our arrays."""
        try:
            for key, addresses in self.addresses.items():
                for row, entry in zip(rows, entries):  # noqa: B905
                    if _data_ptr(entry[key]) != addresses[row]:
                        return False
        except (KeyError, TypeError):
            return False
        return True

    def counts_of(self, rows: Sequence[int]) -> list[int]:
        return (self.counts if len(rows) == len(self.counts) else self.counts[rows]).tolist()

    def carried_of(self, rows: Sequence[int]) -> Mapping[str, np.ndarray]:
        return {name: array[rows] for name, array in self.carried.items()}

    def scalars(self, rule: Rule, lr: float, rows: Sequence[int], counts: list[int]) -> tuple[_scalars.Scope, bool]:
        """The step's `k`, and whether it holds vectors because the rows' histories differ."""
        if not self.carried and counts.count(counts[0]) == len(counts):
            return _scalars.on_host(rule, counts[0], lr, {}), False
        histories = list(zip(counts, *(array.tolist() for array in self.carried_of(rows).values()), strict=True))
        distinct = {history: i for i, history in enumerate(dict.fromkeys(histories))}
        scopes = [
            _scalars.on_host(rule, count, lr, dict(zip(self.carried, carried, strict=True)))
            for count, *carried in distinct
        ]
        if len(scopes) == 1:
            return scopes[0], False
        return _scalars.per_leaf(scopes, [distinct[history] for history in histories]), True

    def count_step(self, rule: Rule, rows: Sequence[int], k: _scalars.Scope) -> None:
        if len(rows) == len(self.counts):
            self.counts += self._one
        else:
            self.counts[rows] += 1
        if self.carried:
            for name, value in _scalars.carried_from(rule, k).items():
                self.carried[name][rows] = value
