"""Lets a checkpoint be a snapshot without copying all of the state when it is taken."""

import weakref
from typing import NamedTuple

from torch import Tensor

from trackopt.torch import _views
from trackopt.torch._state.entry_state import Entry


class _Loan(NamedTuple):
    """A checkpoint's view of `entry[key]`."""

    view: weakref.ref[Tensor]
    entry: Entry
    key: str


class Loans:
    """The live tensors that a checkpoint shares, where its other values are copies.

    Such a checkpoint is a snapshot. Most are dropped before the next step, so its tensors are copied only then.
    """

    def __init__(self) -> None:
        self.lent: list[_Loan] = []

    def lend(self, entry: Entry, key: str) -> Tensor:
        tensor = entry[key]
        if tensor.ndim == 0 or (tensor.is_cpu and not _views.is_distributed(tensor) and tensor.is_shared()):
            return tensor.clone()  # the live tensor must keep its memory
        view = tensor.detach()
        self.lent.append(_Loan(weakref.ref(view), entry, key))
        return view

    def end(self) -> None:
        """Call this before a write. Checkpoints that are still held keep the memory, and the state gets copies."""
        held = {(id(loan.entry), loan.key): loan for loan in self.lent if loan.view() is not None}
        for _, entry, key in held.values():
            if isinstance(entry.get(key), Tensor):
                entry[key] = entry[key].clone()
        self.forget()

    def forget(self) -> None:
        self.lent = []
