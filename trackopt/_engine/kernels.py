"""The back end that runs traced programs as the kernels of a `Compiler`."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from operator import call
from typing import NamedTuple, cast

import numpy as np

from trackopt._engine.plan import picker
from trackopt._engine.run import NamedSums, Request, Run
from trackopt._engine.schedule import Map, Reduce
from trackopt._engine.traces import Trace, Untraced
from trackopt._state.codecs import PARAMS, arithmetic_dtype
from trackopt._state.leaves import Columns
from trackopt.backends.arrays import Adapter, Array
from trackopt.backends.arrays.layout import Layout, channels_last_axes
from trackopt.backends.arrays.recycling import Recycler, Spares
from trackopt.backends.cpu.reader import AddressReader, reader_of
from trackopt.backends.ir.signature import Signature
from trackopt.backends.ir.trace import Program
from trackopt.backends.protocol import (
    Compiler,
    DeviceNumbers,
    DeviceScalars,
    Kernel,
    Launch,
    ScalarValues,
    SumValues,
    Task,
    do_nothing,
)


class Kernels:
    def __init__(self, compiler: Compiler) -> None:
        self.compiler, self.name = compiler, compiler.name

    def why_unsupported(self, adapter: Adapter, arrays: list[Array]) -> str | None:
        return self.compiler.why_unsupported(adapter, arrays)

    def compile(self, request: Request) -> "_Calls":
        return _Calls(self.compiler, request)


class _Call(NamedTuple):
    """One kernel, which of the trace's programs it runs, and on which rows."""

    kernel: Kernel
    variant: int
    rows: list[int]


class _Kind(NamedTuple):
    """What the tensors of one call have in common. A tensor that is not dense is `alone`, under its row's number."""

    signature: Signature
    variant: int
    device: str
    alone: int | None
    is_aligned: bool


class _NewColumn(NamedTuple):
    """The rows of a column that the kernels fill, or None for all, and where their arrays are among the new ones."""

    name: str
    rows: list[int] | None
    arrays: slice


def is_dense(program: Program, layouts: list[Layout]) -> bool:
    """Whether walking through each array's memory visits the same indices in one order, which for blocks is C's."""
    orders = [layout.order() for layout in layouts]
    if program.is_blocked:
        return all(order is not None and list(order) == sorted(order) for order in orders)
    return orders[0] is not None and orders.count(orders[0]) == len(orders)


class _Calls:
    """One operation on some rows, as few kernel calls as their dtypes, devices and layouts allow.

    Results that are not written in place go into new arrays, which follow the step's own in its list of arrays.
    """

    def __init__(self, compiler: Compiler, request: Request) -> None:
        plan, rows, trace, arrays, in_place, is_last, recycles = request
        programs = trace.programs
        self.compiler, self.plan = compiler, plan
        self.n_rows, self.sum_names = len(plan.paths), programs[0].sum_names
        variants = {row: plan.storage.codecs.index(plan.codecs[row]) for row in rows}
        rows_storing: dict[str, list[int]] = {}
        for row in rows:
            for name, _ in programs[variants[row]].stores:
                rows_storing.setdefault(name, []).append(row)
        self.layouts = plan.layouts.copy()
        self.new_columns: list[_NewColumn] = []
        self.likes: list[int] = []  # for each new array, the place of the one whose shape and device it has
        self.stored_at: dict[tuple[str, int], int] = {}
        for name, own in rows_storing.items():
            if in_place:
                self.stored_at |= {(name, row): plan.places[row][name] for row in own}
            else:
                self._add_column(name, own, is_last, is_narrow=name in trace.narrow)
        self.overwritten = list(self.stored_at.values()) if in_place else []
        self.pick_overwritten = picker(self.overwritten)
        self.makers = self._makers(arrays, recycles)
        self.recycled = {len(plan.layouts) + at for at, maker in enumerate(self.makers) if type(maker) is Recycler}
        self.spares = Spares([maker for maker in self.makers if type(maker) is Recycler]) if self.recycled else None
        self.read_new_addresses: AddressReader | None = None
        self.calls = self._compiled(programs, variants)
        self.is_one_call = [len(each.rows) for each in self.calls] == [self.n_rows]

    def _makers(self, arrays: list[Array], recycles: bool) -> list[Callable[[], Array]]:
        maker_for = self.plan.adapter.recycling_maker if recycles else self.plan.adapter.maker
        new_layouts = self.layouts[len(self.plan.layouts) :]
        return [maker_for(arrays[like], new.dtype) for like, new in zip(self.likes, new_layouts, strict=True)]

    def _add_column(self, name: str, rows: list[int], is_last: bool, is_narrow: bool) -> None:
        arrays = slice(len(self.likes), len(self.likes) + len(rows))
        self.new_columns.append(_NewColumn(name, None if len(rows) == self.n_rows else rows, arrays))
        for row in rows:
            self.likes.append(self.plan.places[row][name if is_last else PARAMS])
            like = self.plan.layouts[self.likes[-1]].contiguous()
            self.stored_at[name, row] = len(self.layouts)
            if is_last:
                self.layouts.append(like)
            else:
                dtype = "bfloat16" if is_narrow else arithmetic_dtype(like.dtype)
                self.layouts.append(like._replace(dtype=dtype).contiguous())

    def _compiled(self, programs: tuple[Program, ...], variants: dict[int, int]) -> list[_Call]:
        groups: dict[_Kind, dict[int, list[int]]] = {}
        for row, variant in variants.items():
            program, reads = programs[variant], self.plan.places[row]
            params = self.layouts[reads[PARAMS]]
            if not params.size or not (program.stores or program.sums):
                continue
            loads = [reads[name] for name in program.loads]
            stores = [self.stored_at[name, row] for name, _ in program.stores]
            operands = loads + stores
            signature = Signature(program, params.dtype, self._dtypes(loads), self._dtypes(stores))
            alone = None if is_dense(program, self._operand_layouts(signature, row, operands)) else row
            # Recycled arrays are aligned. One with an element for each block is never streamed, so it need not be.
            streamable = [at for at, per_block in zip(operands, signature.per_block, strict=True) if not per_block]
            is_aligned = bool(stores) and self.recycled.issuperset(set(stores).intersection(streamable))
            kind = _Kind(signature, variant, self.plan.devices[row], alone, is_aligned)
            groups.setdefault(kind, {})[row] = operands
        calls = []
        for kind, places in groups.items():
            layouts = [self._operand_layouts(kind.signature, row, own) for row, own in places.items()]
            task = Task(
                kind.signature,
                self.plan.adapter,
                [*places.values()],
                layouts,
                is_dense=kind.alone is None,
                has_aligned_results=kind.is_aligned,
            )
            calls.append(_Call(self.compiler.compile(task), kind.variant, list(places)))
        return calls

    def _operand_layouts(self, signature: Signature, row: int, places: list[int]) -> list[Layout]:
        """As a kernel sees them: with the parameter's shape, and with the axes in the order of its blocks."""
        shape, layouts = self.layouts[self.plan.places[row][PARAMS]].shape, []
        for place, is_per_block in zip(places, signature.per_block, strict=True):
            layout = self.layouts[place]
            if not is_per_block and layout.shape != shape:
                layout = layout.broadcast_to(shape) or layout
            if not is_per_block and self.plan.is_channels_last[row]:
                layout = layout.permuted(channels_last_axes(len(shape)))
            layouts.append(layout)
        return layouts

    def _dtypes(self, places: list[int]) -> tuple[str, ...]:
        return tuple([self.layouts[place].dtype for place in places])

    def map(self, run: Run, operation: Map, trace: Trace | Untraced, columns: Columns) -> None:
        arrays, addresses = run.arrays, run.addresses
        if self.likes:
            new = [*map(call, self.makers)]
            if self.read_new_addresses is None:
                self.read_new_addresses = reader_of(run.adapter, new)
            if self.spares:
                run.spares = self.spares
            arrays, addresses = arrays + new, addresses + self.read_new_addresses(new)  # type: ignore[operator]
            for name, rows, own in self.new_columns:
                if rows is None:
                    columns[name] = new[own]
                else:  # the other rows keep their arrays, or get them from another back end
                    old = run.leaves.columns
                    column = columns.setdefault(name, list(old.get(name, old[PARAMS])))
                    for row, array in zip(rows, new[own], strict=True):
                        column[row] = array
        elif self.overwritten:
            written = self._overwritten_except(run.idle, arrays) if run.idle else self.pick_overwritten(arrays)
            run.launches.append(partial(run.adapter.mark_written, written))
        for each in self.calls:
            run.launches.append(_launch(each, run, trace, arrays, addresses)[0])

    def _overwritten_except(self, idle: Collection[int], arrays: list[Array]) -> list[Array]:
        return [arrays[place] for place in self.overwritten if self.plan.cells[place][1] not in idle]

    def reduce(self, run: Run, operation: Reduce, trace: Trace | Untraced) -> Callable[[], NamedSums]:
        waits = []
        for each in self.calls:
            start, wait = _launch(each, run, trace, run.arrays, run.addresses)
            start()
            waits.append(wait)
        return partial(self._sums, waits) if run.live is None else partial(self._sums_on, run.live.device, waits)

    def _sums_on(self, device: DeviceNumbers, waits: list[Callable[[], SumValues] | None]) -> NamedSums:
        parts = [(each.rows, wait()) for each, wait in zip(self.calls, waits, strict=True) if wait is not None]
        if self.is_one_call and len(parts) == 1:
            return self.sum_names, parts[0][1]
        return self.sum_names, device.joined(parts, self.n_rows, len(self.sum_names))

    def _sums(self, waits: list[Callable[[], SumValues] | None]) -> NamedSums:
        if self.is_one_call and waits[0] is not None:
            return self.sum_names, waits[0]()
        sums = np.zeros((self.n_rows, len(self.sum_names)))
        started = [(each.rows, wait) for each, wait in zip(self.calls, waits, strict=True) if wait is not None]
        if started:
            for (rows, _), values in zip(started, self.compiler.wait_for([wait for _, wait in started]), strict=True):
                sums[rows] = np.reshape(values, (len(rows), -1))
        return self.sum_names, sums.reshape(-1).tolist()


def _launch(each: _Call, run: Run, trace: Trace | Untraced, arrays: list[Array], addresses: bytes) -> Launch:
    assert type(trace) is Trace
    kernel, variant, rows = each
    idle: Sequence[int] = ()
    if run.idle:
        idle = [position for position, row in enumerate(rows) if row in run.idle]
        if len(idle) == len(rows):
            return do_nothing, None
    frames, scalars = run.frames, []
    for frame, name in trace.named[variant]:
        scalars.append(frames[frame][name])
    scalars += trace.constants[variant]
    if run.live is not None:
        is_in_place = arrays is run.arrays and bool(trace.programs[variant].stores)
        skip = run.skipped if is_in_place and run.skipped is not False else None
        return kernel.bind(arrays, addresses, cast(ScalarValues, DeviceScalars(scalars, rows, skip)), idle)
    return kernel.bind(arrays, addresses, _by_tensor(scalars, rows) if run.is_per_tensor else scalars, idle)


def _by_tensor(scalars: list[Array], rows: list[int]) -> np.ndarray:
    matrix, picked = np.empty((len(rows), len(scalars))), np.array(rows)
    for column, value in enumerate(scalars):
        matrix[:, column] = value[picked] if getattr(value, "ndim", 0) else value
    return matrix
