"""Groups tensors into as few kernel calls as their layouts allow.

A plan holds layouts and never an address. Addresses are read on every step, so none can be stale, and new
gradient arrays cost no new plan.
"""

import struct
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from trackopt.backends import cpu
from trackopt.backends.adapter import Adapter
from trackopt.backends.layout import Layout
from trackopt.backends.signature import Launch, Signature
from trackopt.backends.trace import Program

Leaf = Mapping[str, int]  # the position of each of one tensor's arrays in the step's list of arrays


class Call(NamedTuple):
    """One kernel call, short of its addresses and scalars."""

    kernel: Any  # a runtime's Dense or Strided
    leaves: list[int]
    pick: Callable[[Sequence[int]], tuple[int, ...]]
    pack_addresses: Callable[..., bytes]
    pack_scalars: Callable[..., bytes]

    def bind(self, addresses: Sequence[int], scalars: Sequence[Any], varied: bool) -> Launch:
        """`varied` says that some scalars are arrays, with one value for each tensor."""
        table = self.pack_addresses(*self.pick(addresses))
        if not varied:
            return self.kernel.bind(table, self.pack_scalars(*scalars), 0)
        rows = np.empty((len(self.leaves), len(scalars)))
        for column, value in enumerate(scalars):
            rows[:, column] = value[self.leaves] if np.ndim(value) else value
        return self.kernel.bind(table, rows.tobytes(), len(scalars))


def runtime(layout: Layout) -> Any:
    """The module that launches kernels on this array's device."""
    if layout.gpu is None:
        return cpu
    from trackopt.backends import cuda

    return cuda


def is_dense(layouts: Sequence[Layout]) -> bool:
    """Whether walking through each array's memory visits the same indices in the same order."""
    order = layouts[0].order()
    return order is not None and all(layout.order() == order for layout in layouts[1:])


def plan_calls(
    adapter: Adapter, layouts: Sequence[Layout], leaves: Sequence[tuple[Program, int, Leaf, Leaf]]
) -> list[Call]:
    """The calls that run a program on each leaf: (program, leaf number, where it reads, where it writes)."""
    groups: dict[tuple[Any, ...], list[tuple[int, list[int]]]] = {}
    for program, number, reads, writes in leaves:
        params = layouts[reads["params"]]
        if params.size == 0:
            continue
        places = [reads[name] for name in program.loads] + [writes[name] for name, _ in program.stores]
        dtypes = tuple(layouts[place].dtype for place in places)
        signature = Signature(program, params.dtype, dtypes[: len(program.loads)], dtypes[len(program.loads) :])
        alone = None if is_dense([layouts[place] for place in places]) else number
        groups.setdefault((signature, params.gpu, alone), []).append((number, places))
    calls = []
    for (signature, _, alone), members in groups.items():
        used = [[layouts[place] for place in places] for _, places in members]
        device = runtime(used[0][0])
        flat = [place for _, places in members for place in places]
        calls.append(
            Call(
                (device.Dense if alone is None else device.Strided)(signature, adapter, used),
                [number for number, _ in members],
                itemgetter(*flat) if len(flat) > 1 else itemgetter(slice(flat[0], flat[0] + 1)),
                struct.Struct(f"{len(flat)}P").pack,
                struct.Struct(f"{signature.program.n_scalars}d").pack,
            )
        )
    return calls
