"""Groups tensors into as few kernel calls as their layouts allow."""

import struct
from collections.abc import Callable, Collection, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from trackopt._engine.numbers import Frame
from trackopt._engine.traces import Trace
from trackopt._state.codecs import PARAMS
from trackopt.backends.arrays import Adapter
from trackopt.backends.arrays.layout import Layout
from trackopt.backends.cpu import kernels as cpu
from trackopt.backends.ir.signature import Launch, Signature
from trackopt.backends.ir.trace import Program

Places = Mapping[str, int]  # the position of each of one tensor's arrays in the step's list of arrays


class Call(NamedTuple):
    """One kernel call, short of its addresses and scalars."""

    kernel: Any  # a runtime's Dense or Strided
    variant: int  # which of the trace's programs it runs
    rows: list[int]
    pick: Callable[[Sequence[int]], Sequence[int]]
    pack_addresses: Callable[..., bytes]
    pack_scalars: Callable[..., bytes]

    def bind(
        self, addresses: Sequence[int], trace: Trace, frames: Sequence[Frame], varied: bool, idle: Collection[int]
    ) -> Launch:
        """`varied` says that some numbers are vectors, with an entry for each row. `idle` rows are left alone."""
        if idle:
            idle = [position for position, row in enumerate(self.rows) if row in idle]
            if len(idle) == len(self.rows):
                return tuple, None
        table = self.pack_addresses(*self.pick(addresses))
        scalars = [frames[place][name] for place, name in trace.named[self.variant]] + trace.constants[self.variant]
        if not varied:
            return self.kernel.bind(table, self.pack_scalars(*scalars), 0, idle)
        rows, own = np.empty((len(self.rows), len(scalars))), np.array(self.rows)
        for column, value in enumerate(scalars):
            rows[:, column] = value[own] if np.ndim(value) else value
        return self.kernel.bind(table, rows.tobytes(), len(scalars), idle)


def runtime(layout: Layout) -> Any:
    """The module that launches kernels on this array's device."""
    if layout.gpu is None:
        return cpu
    from trackopt.backends.cuda import kernels as cuda

    return cuda


def is_dense(program: Program, layouts: Sequence[Layout]) -> bool:
    """Whether walking through each array's memory visits the same indices in one order, which for blocks is C's."""
    orders = [layout.order() for layout in layouts]
    if program.is_blocked:
        return all(order is not None and list(order) == sorted(order) for order in orders)
    return orders[0] is not None and orders.count(orders[0]) == len(orders)


def plan_calls(
    adapter: Adapter,
    programs: Sequence[Program],
    layouts: Sequence[Layout],
    work: Sequence[tuple[int, int, Places, Places]],
) -> list[Call]:
    """The calls for some work: which program, on which row, where it reads and where it writes."""
    groups: dict[tuple[Any, ...], list[tuple[int, list[int]]]] = {}
    for variant, row, reads, writes in work:
        program, params = programs[variant], layouts[reads[PARAMS]]
        if params.size == 0:
            continue
        places = [reads[name] for name in program.loads] + [writes[name] for name, _ in program.stores]
        dtypes = tuple(layouts[place].dtype for place in places)
        signature = Signature(program, params.dtype, dtypes[: len(program.loads)], dtypes[len(program.loads) :])
        alone = None if is_dense(program, [layouts[place] for place in places]) else row
        groups.setdefault((signature, variant, params.gpu, alone), []).append((row, places))
    calls = []
    for (signature, variant, _, alone), members in groups.items():
        used = [[layouts[place] for place in places] for _, places in members]
        device = runtime(used[0][0])
        flat = [place for _, places in members for place in places]
        calls.append(
            Call(
                (device.Dense if alone is None else device.Strided)(signature, adapter, used),
                variant,
                [row for row, _ in members],
                itemgetter(*flat) if len(flat) > 1 else itemgetter(slice(flat[0], flat[0] + 1)),
                struct.Struct(f"{len(flat)}P").pack,
                struct.Struct(f"{signature.program.n_scalars}d").pack,
            )
        )
    return calls
