"""Shares a declared whole-tensor pass among the processes that hold the shards: each stack has one owner.

In each round every process sends its shards of one stack to each owner, runs the pass on the stack that it owns, and
sends the results back. All processes make the same plan, from the whole shapes alone.
"""

from collections.abc import Sequence
from itertools import accumulate, zip_longest
from math import prod

from trackopt._engine.reference import as_columns, context_of, number_of_row
from trackopt._engine.run import Run
from trackopt._engine.schedule import Whole
from trackopt._engine.stacks import Stack, StackedPass, rows_where
from trackopt._recipe.recipe import Shape
from trackopt._state.codecs import PARAMS, Values
from trackopt._state.leaves import Columns, Processes, Team
from trackopt.backends.arrays import Array


def on_stacks(run: Run, operation: Whole, flag: Array, job: int) -> Columns:
    """The results of a declared pass, on the rows that are not idle and whose `flag` is true."""
    work = StackedPass(run, operation)
    rows, traced_flag = rows_where(run, flag)
    outputs: dict[int, Values] = {row: {} for row in run.rows}
    shared: dict[Processes, list[Stack]] = {}
    for stack in work.stacks(rows):
        team = None if stack.kind.shard is None else stack.kind.shard.team
        if team is not None and operation.writes is not None and traced_flag is True:
            shared.setdefault(team.processes, []).append(stack)
        elif getattr(traced_flag, "ndim", 0):
            for row in stack.rows:
                work.run_here(stack._replace(rows=[row]), number_of_row(traced_flag, row), outputs)
        else:
            work.run_here(stack, traced_flag, outputs)
    for processes, stacks in shared.items():
        for owned in zip_longest(*_dealt(stacks, processes.size, first=job)):
            with context_of(run, stacks[0].rows[0]):
                _round(work, processes, owned, outputs)
    return as_columns(run.recipe, run.leaves, outputs)


def _cost(stack: Stack) -> int:
    """Roughly the cost of multiplying the stack's matrices."""
    shape, axes = stack.kind.shape, stack.kind.axes
    if axes is None:
        n_inputs, n_outputs = prod(shape[1:]), prod(shape[:1])
    else:
        n_inputs = prod([shape[axis] for axis in axes.inputs])
        n_outputs = prod([shape[axis] for axis in axes.outputs])
    return len(stack.rows) * prod(shape) * min(n_inputs, n_outputs)


def _dealt(stacks: list[Stack], n_processes: int, first: int) -> list[list[Stack]]:
    """The stacks of each process. From the costliest down, each goes to the process that has the least work so far.

    Ties are broken starting from the process `first`, so that groups of one tensor do not all go to the same one.
    """
    owned: list[list[Stack]] = [[] for _ in range(n_processes)]
    loads = {(first + turn) % n_processes: 0 for turn in range(n_processes)}
    for stack in sorted(stacks, key=_cost, reverse=True):
        owner = min(loads, key=loads.__getitem__)
        owned[owner].append(stack)
        loads[owner] += _cost(stack)
    return owned


def _team(stack: Stack) -> Team:
    assert stack.kind.shard is not None and stack.kind.shard.team is not None
    return stack.kind.shard.team


def _round(work: StackedPass, processes: Processes, owned: Sequence[Stack | None], outputs: dict[int, Values]) -> None:
    """`owned` has the stack of each process. A slot with its own shape is whole on all, so it is only sent back."""
    mine, everyone = owned[processes.rank], range(processes.size)
    sent = [name for name in work.reads if not work.has_own_shape(name)]
    like = work.leaves.columns[PARAMS][next(filter(None, owned)).rows[0]]

    def shapes_and_dtypes(stack: Stack | None, names: list[str], rank: int) -> list[tuple[Shape, str]]:
        if stack is None:
            return []
        return [(_part_shape(work, stack, name, rank), work.dtype_of(name, stack.kind)) for name in names]

    outgoing = [[work.stacked(name, stack) for name in sent] if stack else [] for stack in owned]
    parts = processes.exchange(outgoing, [shapes_and_dtypes(mine, sent, rank) for rank in everyone], like)
    outgoing = [[] for _ in everyone]
    if mine is not None:
        team, xp = _team(mine), work.adapter.xp
        given = {name: work.stacked(name, mine) for name in work.reads if work.has_own_shape(name)}
        given |= {name: xp.concat([own[at] for own in parts], axis=1 + team.axis) for at, name in enumerate(sent)}
        del parts
        results = given | work.results(mine, given)
        if unset := [name for name in work.writes if name not in results]:
            raise AttributeError(f"in {work.recipe.name}, a pass has {unset[0]!r} among its writes, but did not set it")
        edges = [0, *accumulate(team.lengths)]
        for rank in everyone:
            index = (*[slice(None)] * (1 + team.axis), slice(edges[rank], edges[rank + 1]))
            outgoing[rank] = [results[n] if work.has_own_shape(n) else results[n][index] for n in work.writes]
    expected = [shapes_and_dtypes(stack, work.writes, processes.rank) for stack in owned]
    returned = processes.exchange(outgoing, expected, like)
    for stack, arrays in zip(owned, returned, strict=True):
        if stack is not None:
            work.keep(stack, dict(zip(work.writes, arrays, strict=True)), outputs)


def _part_shape(work: StackedPass, stack: Stack, column: str, rank: int) -> Shape:
    """What one process holds of a stack's column."""
    shape, team = work.shape_of(column, stack), _team(stack)
    if work.has_own_shape(column):
        return shape
    axis = 1 + team.axis  # the stack's own axis comes first
    return *shape[:axis], team.lengths[rank], *shape[axis + 1 :]
