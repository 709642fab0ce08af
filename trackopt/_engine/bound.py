"""The schedules of a step's jobs, bound to their arrays' layouts. Running it again is the fast path."""

from collections.abc import Callable, Sequence
from functools import partial

from trackopt._engine import operations
from trackopt._engine.commit import Write, commit
from trackopt._engine.lowered import lowered_stage
from trackopt._engine.overlap import Located, WrittenMemory, has_null_address
from trackopt._engine.run import Run
from trackopt._engine.schedule import Map, Operation, Reduce, Scalars, Skip, Whole

Action = Callable[[Sequence[Run]], None]
Record = Callable[[Sequence[Run]], list[Write]]  # a front's own writes, such as its counts, for the same commit


class Bound:
    """The plans and the order of operations of one step. It keeps no array and no rule, and threads may share it.

    Args:
        memory: What a step in place writes.
    """

    def __init__(self, runs: Sequence[Run], memory: WrittenMemory | None) -> None:
        self.adapter, self.stage, self.inplace = runs[0].adapter, runs[0].lowered.stage, runs[0].inplace
        self.jobs = [(run.compiled, run.lowered) for run in runs]
        self.memory, self.actions = memory, _actions(runs)

    @property
    def can_run_again(self) -> bool:
        """A job on the reference cannot, since it has no plan to tell whether new arrays are like the old."""
        return all(compiled is not None for compiled, _ in self.jobs)

    def admit(self, runs: Sequence[Run]) -> bool:
        """Give each run its plan and its addresses, if all have the same schedules and layouts and pass every check.

        Their hyperparameters and arrays may be new. If it says False, the step has to be taken from scratch.
        """
        adapter, memory, is_memory_safe = self.adapter, self.memory, True
        for job, (compiled, known) in enumerate(self.jobs):
            run = runs[job]
            lowered = run.recipe.source.kept.get(self.stage)
            if lowered is not known:
                is_new = lowered is None
                lowered = lowered_stage(run.recipe, self.stage)
                if lowered.schedule is not known.schedule or run.recipe.has_shaped_slots or run.recipe.source.is_traced:
                    return False
                if is_new:
                    lowered.follow(known, run.recipe.source)
            if compiled is None or adapter.why_traced(run.arrays, self.inplace):
                return False
            addresses = compiled.read_addresses(run.arrays)
            if addresses is None or has_null_address(compiled.plan, addresses):
                return False
            if memory is not None and not memory.is_safe_for(job, addresses, run.idle):
                is_memory_safe = False
            run.lowered, run.compiled, run.addresses = lowered, compiled, addresses
        return is_memory_safe or self._admit_other_memory(runs)

    def _admit_other_memory(self, runs: Sequence[Run]) -> bool:
        """A step in place may be on another model with the same layouts."""
        assert self.memory is not None
        jobs = [Located(run.leaves, plan, run.addresses) for run, plan in zip(runs, self.memory.plans, strict=True)]
        self.memory = memory = WrittenMemory(jobs)
        return all(memory.is_safe_for(job, run.addresses, run.idle) for job, run in enumerate(runs))

    def run(self, runs: Sequence[Run], record: Record | None = None) -> None:
        """Take a step with runs that fit, and whose numbers are on the host. It happens whole or not at all."""
        self.adapter.refuse_capture()
        for run in runs:
            run.begin(self.adapter, self.inplace, on_host=True)
        writes = self.prepare(runs)
        commit(writes if record is None else record(runs) + writes)

    def prepare(self, runs: Sequence[Run]) -> list[Write]:
        """Do all that can fail, and return the writes that complete the step."""
        for action in self.actions:
            action(runs)
        if len(runs) == 1:
            return runs[0].launches + runs[0].copies
        writes = []
        for run in runs:
            writes += run.launches
        for run in runs:  # after every kernel, since a copy could overwrite a gradient that one of them reads
            writes += run.copies
        return writes


def _actions(runs: Sequence[Run]) -> list[Action]:
    """The operations of all jobs in one order. Those that several jobs share come when all have reached them.

    Jobs share an operation if they are in one pool at its level. See `Route.pools`.
    """
    actions: list[Action] = []
    remaining = [list(reversed(run.lowered.schedule.operations)) for run in runs]
    waiting = list(range(len(runs)))
    while waiting:
        for job in waiting:
            while remaining[job] and (alone := _function_for_one(remaining[job][-1])) is not None:
                actions.append(partial(alone, job, remaining[job].pop()))
        waiting = [job for job in waiting if remaining[job]]
        # Inner rules first: a wrapper's pass has to wait for every job that it wraps.
        levels = {job: remaining[job][-1].passes[-1].level for job in waiting}  # type: ignore[union-attr]
        deepest = max([0, *levels.values()])
        sums: dict[object, list[tuple[int, Reduce]]] = {}
        wholes: dict[object, list[tuple[int, Whole]]] = {}
        for job in [job for job in waiting if levels[job] == deepest]:
            shared, pool = remaining[job].pop(), runs[job].route.pools[deepest]
            if isinstance(shared, Reduce):
                sums.setdefault((pool, shared.over), []).append((job, shared))
            elif isinstance(shared, Whole):
                wholes.setdefault(pool, []).append((job, shared))
        actions += [partial(operations.run_reduce, members) for members in sums.values()]
        actions += [partial(operations.run_whole_on_all, members) for members in wholes.values()]
    return actions


def _function_for_one(operation: Operation) -> Callable[..., None] | None:
    """None for an operation that jobs take together."""
    if type(operation) is Scalars:
        return operations.run_scalars
    if type(operation) is Map:
        return operations.run_last_map if operation.is_last else operations.run_map
    if type(operation) is Skip:
        return operations.run_skip
    return operations.run_whole if type(operation) is Whole and operation.over == "tensor" else None
