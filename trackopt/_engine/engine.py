"""A step from scratch, for every front: check the jobs, bind them, and run them. Only then is anything written."""

from array import array
from collections.abc import Collection, Hashable, Sequence
from contextlib import nullcontext
from math import prod
from typing import NamedTuple

from trackopt._engine import overlap
from trackopt._engine.backends import addresses_if_planned, compiled_plan_for
from trackopt._engine.bound import Bound, Record
from trackopt._engine.capturable import LiveStep, why_not_capturable
from trackopt._engine.commit import Write, commit
from trackopt._engine.lowered import lowered_stage
from trackopt._engine.overlap import Located, WrittenMemory
from trackopt._engine.run import CompiledPlan, Run
from trackopt._engine.sparse import Gathered, made_dense, sparse_rows
from trackopt._recipe.recipe import Number, Route, Stage
from trackopt._state.codecs import PARAMS
from trackopt._state.leaves import GRADIENTS, GRADS, Leaves, check
from trackopt.backends.arrays import Array
from trackopt.backends.protocol import DeviceNumbers


class Cache:
    """What a job's next step can use again, if its arrays are laid out alike."""

    compiled: CompiledPlan | None = None
    memory: WrittenMemory | None = None

    def fits(self, leaves: Leaves, inplace: bool) -> bool:
        return addresses_if_planned(self.compiled, leaves, leaves.arrays(), inplace) is not None


def n_values(leaves: Leaves) -> int:
    """How many the parameters have. They need not have been checked yet."""
    return sum([prod(getattr(x, "shape", ())) for x in leaves.columns[PARAMS]])


def cache_if_large(leaves: Leaves, caches: dict[Hashable, Cache], key: Hashable) -> Cache | None:
    """For a stage that runs seldom. A kernel needs no temporary arrays, which is worth a compilation for large ones."""
    if n_values(leaves) < 2**16 or leaves.adapter.is_compiling():
        return None
    return caches.setdefault(key, Cache())


class Job(NamedTuple):
    """Leaves that share their hyperparameters. The numbers are those of a `Run`.

    Attributes:
        cache: Without one, the job runs on the reference.
        device: What computes the numbers, if they are on a GPU. All jobs of a step then have the same.
    """

    route: Route
    leaves: Leaves
    count: Array
    lr: Number
    carried: Sequence[Number]
    cache: Cache | None = None
    idle: Collection[int] = ()
    device: DeviceNumbers | None = None


class Step(NamedTuple):
    """A run for each job, the writes that complete them, and what takes the next step, if anything can."""

    runs: list[Run]
    writes: list[Write]
    bound: Bound | None
    gathered: dict[int, Gathered]


def step(jobs: Sequence[Job], inplace: bool, record: Record | None = None, stage: Stage = "step") -> Step:
    """Run a stage of the jobs' recipes. It happens whole or not at all, with the writes that `record` asks for."""
    with nullcontext() if jobs[0].device is None else jobs[0].device.context():
        taken = prepare(jobs, inplace, stage)
        commit(taken.writes if record is None else record(taken.runs) + taken.writes)
    for job, rows in taken.gathered.items():
        taken.runs[job].columns = rows.merged(taken.runs[job].columns)
    return taken


def prepare(jobs: Sequence[Job], inplace: bool, stage: Stage) -> Step:
    """Do all of a stage that can fail."""
    _refuse_capture(jobs, is_step_in_place=inplace and stage == "step")
    runs, gathered, dense = [], {}, []
    for place, job in enumerate(jobs):
        run = _begun_if_known(job, inplace, stage)
        if run is None and (rows := sparse_rows(job.leaves)):
            if job.route.recipe.takes_dense_step:
                job = job._replace(leaves=made_dense(job.leaves, rows))
            else:
                gathered[place] = Gathered(job.route.recipe, job.leaves, rows, inplace)
                job = job._replace(leaves=gathered[place].leaves)
        runs.append(run or _begun(job, inplace, stage))
        dense.append(job)
    needs_copies = any([_has_virtual_zeros(run) for run in runs])  # noqa: C419  # a list, so that every run is checked
    memory = None
    if inplace and stage != "rest":  # that stage has stand-ins for gradients, in written memory
        memory, is_safe = _written_memory(runs, list(gathered.values()), jobs[0].cache or Cache())
        needs_copies = needs_copies or not is_safe
    if needs_copies:
        runs = [_begun(_with_copied_gradients(job), inplace, stage) for job in dense]
    bound = Bound(runs, memory)
    writes = bound.prepare(runs)
    if inplace:
        for rows_of_job in gathered.values():
            writes += rows_of_job.writes()
    # A `Bound` takes the next step's arrays as they are, so it cannot serve any that were replaced or are sharded.
    is_as_given = [own is given and not given.leaves.shards for own, given in zip(dense, jobs, strict=True)]
    can_run_again = bound.can_run_again and all(is_as_given) and not needs_copies and jobs[0].device is None
    return Step(runs, writes, bound if can_run_again else None, gathered)


def _refuse_capture(jobs: Sequence[Job], is_step_in_place: bool) -> None:
    adapter = jobs[0].leaves.adapter
    if jobs[0].device is None or not is_step_in_place:
        adapter.refuse_capture()
        return
    for job in jobs:
        if reason := why_not_capturable(job.route.recipe):
            adapter.refuse_capture(f"it is a step of {job.route.recipe.name}, and {reason}")
        if rows := sparse_rows(job.leaves):
            adapter.refuse_capture(f"{job.leaves.label(GRADS, next(iter(rows)))} is sparse")


def _is_on_host(job: Job) -> bool:
    numbers = (job.count, job.lr, *job.carried)
    return not (job.route.recipe.source.is_traced or any(map(job.leaves.adapter.is_traced, numbers)))


def _run_of(job: Job, stage: Stage) -> Run:
    run = Run(job.route, job.leaves.arrays(), job.count, job.lr, job.carried, job.idle)
    run.may_fuse = job.cache is not None
    if job.device is not None:
        run.live = LiveStep(run.recipe, job.device)
    run.leaves, run.lowered = job.leaves, lowered_stage(run.recipe, stage, job.leaves.adapter.is_compiling())
    return run


def _begun_if_known(job: Job, inplace: bool, stage: Stage) -> Run | None:
    """Arrays that fit the last step's plan have passed their checks."""
    compiled = job.cache.compiled if job.cache else None
    if compiled is None or not _is_on_host(job):
        return None
    run = _run_of(job, stage)
    addresses = addresses_if_planned(compiled, job.leaves, run.arrays, inplace)
    if addresses is None:
        return None
    if run.recipe.has_shaped_slots:  # those shapes can depend on hyperparameters
        check(run.recipe, job.leaves, inplace)
    run.compiled, run.addresses = compiled, addresses
    run.begin(job.leaves.adapter, inplace, on_host=True)
    return run


def _begun(job: Job, inplace: bool, stage: Stage) -> Run:
    run = _begun_if_known(job, inplace, stage)
    if run is not None:
        return run
    check(job.route.recipe, job.leaves, inplace)
    run, on_host = _run_of(job, stage), _is_on_host(job)
    if job.cache is not None and on_host and (compiled := compiled_plan_for(job.leaves, inplace)) is not None:
        job.cache.compiled = run.compiled = compiled
        run.addresses = array("Q", job.leaves.adapter.addresses(run.arrays)).tobytes()
    elif job.device is not None:
        job.leaves.adapter.refuse_capture("no kernel serves these arrays")
    run.begin(job.leaves.adapter, inplace, on_host)
    return run


def _has_virtual_zeros(run: Run) -> bool:
    """Whether a gradient stands for zeros, and has no memory. Any other array without memory is refused."""
    if run.compiled is None or not overlap.has_null_address(run.compiled.plan, run.addresses):
        return False
    for place in overlap.places_without_memory(run.compiled.plan, run.addresses):
        name, row = run.compiled.plan.cells[place]
        if name not in GRADIENTS or not run.adapter.is_virtual_zero(run.arrays[place]):
            raise ValueError(f"{run.leaves.label(name, row)} has no memory: its storage was freed")
    return True


def _written_memory(runs: list[Run], gathered: list[Gathered], cache: Cache) -> tuple[WrittenMemory | None, bool]:
    """Refuse arrays that overlap. Gives what the step writes, and whether every gradient lies outside that."""
    jobs: list[Located] = []
    idle: list[Collection[int]] = []
    for run in runs:
        job = Located(run.leaves, run.compiled.plan, run.addresses) if run.compiled else overlap.located(run.leaves)
        if job is not None:
            jobs.append(job)
            idle.append(run.idle)
    for rows in gathered:
        if (job := overlap.located(rows.sparse_part())) is not None:
            jobs.append(job)
            idle.append(())
    if not jobs:
        return None, True
    memory = cache.memory
    if memory is None or not memory.is_that_of(jobs):
        memory = cache.memory = WrittenMemory(jobs)
    return memory, all(memory.is_safe_for(place, job.addresses, idle[place]) for place, job in enumerate(jobs))


def _with_copied_gradients(job: Job) -> Job:
    leaves = job.leaves
    copies = {name: list(map(leaves.adapter.copy, own)) for name, own in leaves.columns.items() if name in GRADIENTS}
    return job._replace(leaves=leaves.with_columns(copies))
