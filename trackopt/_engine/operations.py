"""Carries out each kind of operation. Each function takes the step's runs last, and changes no given array."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from trackopt._engine import numbers
from trackopt._engine.backends import addresses_if_planned, compiled_plan_for
from trackopt._engine.capturable import LiveStep
from trackopt._engine.commit import commit
from trackopt._engine.element import NEW
from trackopt._engine.in_xla import IN_XLA
from trackopt._engine.numbers import Frame, is_set
from trackopt._engine.owners import on_stacks
from trackopt._engine.plan import exact_storage
from trackopt._engine.reference import REFERENCE, as_columns, context_of, leaf_of, on_each_leaf, written_recipe
from trackopt._engine.run import CompiledPlan, Executable, NamedSums, Run
from trackopt._engine.schedule import Map, Reduce, Scalars, Skip, Whole
from trackopt._engine.traces import Storage, Trace, Untraced
from trackopt._recipe.recipe import Number
from trackopt._state.leaves import GRADIENTS, Columns
from trackopt.backends.arrays import Array

_ON_REFERENCE: Sequence[Executable] = (REFERENCE,)


def run_scalars(job: int, operation: Scalars, runs: Sequence[Run]) -> None:
    run = runs[job]
    if run.has_stopped:
        return
    frames = run.frames
    frame = frames[operation.derive.frame]
    if run.has_plain_numbers:
        derive = run.lowered.compiled_scalars.get(operation.number)
        if derive is None and operation.number not in run.lowered.compiled_scalars:
            derive = run.lowered.compile_scalars(run.recipe, operation, frames)
        try:
            if derive is not None:
                frames.append(derive(frame))
                return
        except (ArithmeticError, ValueError):  # NumPy goes on with inf or NaN, as a kernel would
            pass
        run.has_plain_numbers = False
    if run.live is not None:
        frames.append(_derived_on_device(run, run.live, operation))
        return
    function = operation.derive.pass_in(run.recipe).function
    if run.on_host:
        frames.append(numbers.derived_on_host(function, frame))
    else:
        frames.append(numbers.derived_in_library(run.adapter, function, frame))


def _derived_on_device(run: Run, live: LiveStep, operation: Scalars) -> Frame:
    frame, trace = run.frames[operation.derive.frame], _live_trace(run, live, operation, None)
    if isinstance(trace, Untraced):
        function = operation.derive.pass_in(live.recipe_for(live.device.adapter)).function
        return numbers.derived_in_library(live.device.adapter, function, frame)
    scalars = [*[frame[name] for _, name in trace.named[0]], *trace.constants[0]]
    return frame | live.device.derived(trace.programs[0], trace.flags, scalars)


def _live_trace(
    run: Run, live: LiveStep, operation: Scalars | Map | Reduce, storage: Storage | None
) -> Trace | Untraced:
    trace = live.trace(operation, run.frames, storage)
    if isinstance(trace, Untraced):
        run.adapter.refuse_capture(trace.reason)
    return trace


def run_skip(job: int, operation: Skip, runs: Sequence[Run]) -> None:
    run = runs[job]
    if run.has_stopped:
        return
    frame = run.frames[operation.guard.frame]
    run.guards.append((operation, run.skipped))
    if not run.on_host:
        flag: Array = frame["skip"]
        if run.live is not None:
            flag = run.numbers_adapter.host_scalar(flag, "bool")
            flag = flag.any() if flag.ndim else flag
        run.skipped = flag if run.skipped is False else flag | run.skipped
    elif frame["skip"] is False and frame["gives_up"] is False:
        pass  # the usual case, which needs no call
    elif is_set(frame["gives_up"]):
        raise operation.guard.pass_in(run.recipe).function()
    elif is_set(frame["skip"]):
        run.skipped = run.has_stopped = True


def _executables_for(run: Run, segment: Map | Reduce) -> tuple[Trace | Untraced, Sequence[Executable]]:
    """A segment's trace, and what runs it on the run's arrays."""
    compiled, lowered = run.compiled, run.lowered
    trace: Trace | Untraced | None
    if compiled is None:
        if run.adapter.is_compiling():
            return Untraced("torch.compile cannot follow the tracer"), _ON_REFERENCE
        trace = lowered.segment_trace(run.recipe, segment, run.frames, exact_storage(run.leaves))
        if run.may_fuse and run.adapter.name == "jax.numpy":
            return trace, (IN_XLA,)
        return trace, _ON_REFERENCE
    storage = compiled.plan.storage
    trace = lowered.compiled_segments.get((segment.number, storage)) if run.has_plain_numbers else None
    if run.live is not None:
        trace = _live_trace(run, run.live, segment, storage)
    elif trace is None:
        trace = lowered.segment_trace(run.recipe, segment, run.frames, storage, run.has_plain_numbers)
        if (segment.number, storage) not in lowered.compiled_segments:  # its next trace may have other sums
            run.has_plain_numbers = False
    if type(trace) is not Trace or (trace.shaped and run.shards):
        return trace, _ON_REFERENCE
    executables = compiled.executables.get(trace.programs)
    if executables is None:
        if not trace.shaped or compiled.plan.has_shapes_for(trace):
            executables = compiled.compile(trace, run.arrays, segment)
        else:
            executables = compiled.executables[trace.programs] = [REFERENCE]
    return trace, executables


def _go_on_with(run: Run, columns: Columns, after: Map | Whole, compiled: CompiledPlan | None) -> None:
    """Take an operation's new arrays, and plan for them if `compiled` has served the ones before."""
    run.take_columns(columns)
    if compiled is None:
        return
    arrays, later = run.leaves.arrays(), compiled.later.get(after.number)
    addresses = addresses_if_planned(later, run.leaves, arrays, run.inplace)
    if addresses is None and (later := compiled_plan_for(run.leaves, run.inplace)) is not None:
        compiled.later[after.number], addresses = later, later.read_addresses(arrays)
    if addresses is not None:
        run.compiled, run.arrays, run.addresses = later, arrays, addresses


def run_map(job: int, operation: Map, runs: Sequence[Run]) -> None:
    """A `Map` that is not the last. It fills new arrays at once."""
    run = runs[job]
    if run.has_stopped or _stop_if_idle(run):
        return
    trace, executables = _executables_for(run, operation)
    columns: Columns = {}
    for executable in executables:
        executable.map(run, operation, trace, columns)
    commit(run.launches)
    run.launches = []
    _go_on_with(run, columns, operation, run.compiled)


def _stop_if_idle(run: Run) -> bool:
    """A job without a row to step is there for a guard's reports alone."""
    run.has_stopped = len(run.idle) == len(run.leaves.paths)
    return run.has_stopped


def run_last_map(job: int, operation: Map, runs: Sequence[Run]) -> None:
    """Do all that can still fail, and leave in the run the writes that complete it."""
    run = runs[job]
    if run.has_stopped:
        if not run.inplace:
            run.columns = _copies_of_given(run)
        return
    trace, executables = _executables_for(run, operation)
    columns: Columns = {}
    for executable in executables:
        executable.map(run, operation, trace, columns)
    if run.has_new_columns:
        columns = _finished_earlier(run, trace) | columns
    if run.skipped is not False:
        if not run.inplace:  # the choice reads what the kernels give, which is in new arrays
            commit(run.launches)
        columns = _unless_skipped(run, columns)
    if not run.inplace:
        run.columns = columns
    elif columns:
        old, rows = run.given.columns, run.rows
        pairs = [(old[name][row], column[row]) for name, column in columns.items() for row in rows]
        run.copies += [run.adapter.writer(target, values) for target, values in pairs if target is not values]


def _copies_of_given(run: Run) -> Columns:
    kept = {name: column for name, column in run.given.columns.items() if name not in GRADIENTS}
    return {name: [None if a is None else run.adapter.copy(a) for a in column] for name, column in kept.items()}


def _finished_earlier(run: Run, trace: Trace | Untraced) -> Columns:
    """The slots that an earlier operation has computed, and the last one does not store."""
    stored = dict(trace.programs[0].stores) if isinstance(trace, Trace) else {}
    columns = run.leaves.columns
    return {name: columns[NEW + name] for name in run.recipe.slots if NEW + name in columns and name not in stored}


def _unless_skipped(run: Run, columns: Columns) -> Columns:
    old, done = run.given.columns, {id(array) for array in run.chosen_by_kernel}

    def chosen(new: Array, kept: Array) -> Array:
        return new if done and id(new) in done else run.unless_skipped(new, kept)

    return {name: list(map(chosen, column, old[name])) for name, column in columns.items()}


def run_reduce(members: Sequence[tuple[int, Reduce]], runs: Sequence[Run]) -> None:
    """The sums of jobs that share a rule. All are started before any is waited for."""
    started = []
    for job, operation in members:
        run = runs[job]
        if not run.has_stopped:
            started.append((run, operation, _start_sums(run, operation)))
    taken, has_shards = [], False
    for run, _, wait in started:
        taken.append(wait())
        has_shards = has_shards or bool(run.shards)
    if has_shards:
        taken = _with_other_shards([run for run, _, _ in started], taken)
    totals = _over_all(taken) if members[0][1].over == "all" else None
    for (run, operation, _), (names, values) in zip(started, taken):  # noqa: B905
        sums = _per_tensor(run, operation, names, values) if totals is None else totals
        run.frames.append(run.frames[operation.passes[-1].frame] | sums)
        if (run.compiled is None or len(started) > 1) and any(map(run.adapter.is_traced, sums.values())):
            run.hand_to_library()


def _start_sums(run: Run, operation: Reduce) -> Callable[[], NamedSums]:
    trace, executables = _executables_for(run, operation)
    if len(executables) == 1:
        return executables[0].reduce(run, operation, trace)
    waits = [executable.reduce(run, operation, trace) for executable in executables]

    def wait_for_all() -> NamedSums:
        parts = [wait() for wait in waits]
        return parts[0][0], np.sum([values for _, values in parts], axis=0).tolist()

    return wait_for_all


def _over_all(taken: list[NamedSums]) -> Frame:
    totals: Frame = {}
    for names, values in taken:
        if len(taken) == 1 and len(values) == len(names):
            return dict(zip(names, values))  # noqa: B905
        for first, name in enumerate(names):
            parts = values[first :: len(names)]
            total = sum(parts) if isinstance(parts, list | tuple) else parts.sum()
            totals[name] = totals[name] + total if name in totals else total
    return totals


def _per_tensor(run: Run, operation: Reduce, names: list[str], values: Array) -> Frame:
    is_one_tensor = len(values) == len(names)
    if is_one_tensor and run.has_plain_numbers and not operation.may_be_carried:  # its sums need no vectors
        return dict(zip(names, values))  # noqa: B905
    run.is_per_tensor, run.has_plain_numbers = True, False
    values = np.array(values) if isinstance(values, list | tuple) else values
    return {name: values[first :: len(names)] for first, name in enumerate(names)}


def _with_other_shards(runs: list[Run], taken: list[NamedSums]) -> list[NamedSums]:
    """Turn each shard's sums into its whole tensor's, with one message for all shards that lie alike."""
    taken = [(names, list(values)) for names, values in taken]
    cells: dict[Callable[[np.ndarray], np.ndarray], list[tuple[list[Number], int]]] = {}
    for run, (names, values) in zip(runs, taken, strict=True):
        for row, shard in enumerate(run.shards):
            if shard is not None:
                places = range(row * len(names), (row + 1) * len(names))
                cells.setdefault(shard.add_up, []).extend((values, place) for place in places)
    for add_up, members in cells.items():
        wholes = add_up(np.array([values[place] for values, place in members]))
        for (values, place), whole in zip(members, wholes.tolist(), strict=True):
            values[place] = whole
    return taken


def run_whole(job: int, operation: Whole, runs: Sequence[Run]) -> None:
    """A `Whole` that takes each tensor by itself."""
    run = runs[job]
    if run.has_stopped or _stop_if_idle(run):
        return
    flag = True if operation.when is None else run.frames[operation.passes[0].frame][operation.when]
    if not run.on_host or is_set(flag):
        compiled = run.compiled
        run.arrays = []  # so that an array is freed as soon as the pass has replaced it
        if operation.is_declared:
            columns = on_stacks(run, operation, flag, job)
        else:
            columns = on_each_leaf(run, operation, whole=True, copies=operation.copy, flag=flag)
        _go_on_with(run, columns, operation, compiled)


def run_whole_on_all(members: Sequence[tuple[int, Whole]], runs: Sequence[Run]) -> None:
    """One call of the first job's function, on the tensors of all jobs that share its rule."""
    pool = [(runs[job], operation) for job, operation in members if not runs[job].has_stopped]
    if not pool:
        return
    first, first_operation = pool[0]
    (ref,) = first_operation.passes
    step, copies = ref.pass_in(written_recipe(first)), first_operation.copy
    with context_of(first, 0):
        by_run = [[leaf_of(run, row, whole=True, copies=copies) for row in run.rows] for run, _ in pool]
        leaves, ks = [leaf for own in by_run for leaf in own], []
        for (run, operation), own in zip(pool, by_run, strict=True):
            ks += [leaf.numbers(run.frames, operation.passes[0].frame) for leaf in own]
        xs, gs, ss = map(list, zip(*[leaf.arguments(ref.level) for leaf in leaves], strict=True))
        inputs = {id(array) for leaf in leaves for array in leaf.inputs}
        results = step.function(leaves[0].xp, ks, xs, gs, ss)
        if not isinstance(results, (list, tuple)) or len(results) != len(leaves):
            raise TypeError(f"in {first.recipe.name}, a pass over all tensors must return a list of the parameters")
        for leaf, result, s in zip(leaves, results, ss, strict=True):
            leaf.take(ref.level, step, result, s)
        times_given = Counter(id(array) for leaf in leaves for array in leaf.changed.values())
        foreign = inputs | {identity for identity, times in times_given.items() if times > 1}
    for (run, operation), own in zip(pool, by_run, strict=True):
        outputs = {}
        for leaf in own:
            leaf.foreign = foreign
            with context_of(run, leaf.row):
                outputs[leaf.row] = leaf.outputs(operation)
        _go_on_with(run, as_columns(run.recipe, run.leaves, outputs), operation, run.compiled)
