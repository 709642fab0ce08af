"""The functional API: flattens the trees into jobs, runs the engine and rebuilds them."""

from collections.abc import Iterator, Sequence
from functools import partial
from math import prod

import numpy as np

from trackopt._engine import analysis, backends, engine
from trackopt._engine.commit import Write
from trackopt._engine.engine import Job
from trackopt._engine.run import Run
from trackopt._functional import on_device
from trackopt._functional.jobs import Jobs, by_label, free_spares_with, jobs_of, new_params, new_slots, stage_cache
from trackopt._functional.paired import Paired, gradient_trees
from trackopt._functional.replay import replay_of, replays_of_like_rules
from trackopt._recipe.checks import require_count
from trackopt._recipe.recipe import Recipe, Routes, Stage
from trackopt._state import keys, migrations
from trackopt._state import state as states
from trackopt._state import tree as trees
from trackopt._state.adopt import adopted
from trackopt._state.codecs import PARAMS, codec_for
from trackopt._state.keys import State
from trackopt._state.leaves import GRADS, Leaves, blank_state, checked, complex_rows, leaves_of, matcher
from trackopt._state.tree import Tree
from trackopt.backends.arrays import ARRAY_TYPES, NUMPY, Array, adapter_for

__all__ = ["Paired", "by_label"]

_MOST_REPLAYS = 16  # one rule may step several models in turn, as in a GAN


def init(routes: Routes, params: Tree, full_grads: Tree, n_batches: int | None, capturable: bool) -> State:
    if routes.any.restart and full_grads is None:
        raise TypeError(f"{routes.name} starts from a full gradient: call init(params, full_grads)")
    if (n_batches is None) != (routes.any.n_batches is None):
        raise TypeError(f"{routes.name} {'needs' if n_batches is None else 'takes no'} n_batches in init")
    leaves, numbers = leaves_of(params), keys.first_numbers(routes)
    state: State = {}
    for route in routes.by_label.values():
        if route.recipe.n_batches:
            numbers[keys.carried_key(route, route.recipe.n_batches)] = require_count("n_batches", n_batches)
        if not leaves.adapter.is_compiling():
            analysis.begin_run(route.recipe)
    for label, part in by_label(routes, leaves).items():
        route, shapes = routes.by_label[label], [tuple(x.shape) for x in checked(part).columns[PARAMS]]
        given = {}
        if route.recipe.initial_arrays:
            given = dict(route.recipe.initial_arrays(shapes, matcher(part.paths, shapes, leaves.paths)))
        columns = blank_state(route.recipe, part, given)
        if route.recipe.begin:
            (run,) = _stage("begin", [Job(route, part.with_columns(columns), 0, 0.0, [*route.recipe.carried.values()])])
            columns |= run.columns
        state |= keys.slot_entries(part.paths, columns)
    state = keys.host_entries(leaves.adapter, keys.header(routes) | numbers) | state
    state = state if full_grads is None else refresh(routes, state, params, full_grads)
    return on_device.moved(routes, state, _stepped_params(routes, params)) if capturable else state


def _stepped_params(routes: Routes, params: Tree) -> list[Array]:
    return [x for part in by_label(routes, leaves_of(params)).values() for x in part.columns[PARAMS]]


def step(routes: Routes, state: State, params: Tree, grads: Tree, inplace: bool) -> tuple[State, Tree]:
    """With the `Bound` of an earlier step if one fits, and otherwise from scratch."""
    if not routes.replays and _may_be_replayed(state):
        routes.replays[:] = replays_of_like_rules(routes)
    for replay in routes.replays:
        if replay.inplace is inplace and (result := replay.step(routes, state, params, grads)):
            return result
    return step_from_scratch(routes, state, params, grads, inplace, fuse=True)


def _may_be_replayed(state: State) -> bool:
    count = state.get("step") if type(state) is dict else None
    return type(count) in ARRAY_TYPES and not adapter_for(count).is_traced(count)


def step_from_scratch(
    routes: Routes, state: State, params: Tree, grads: Tree, inplace: bool, fuse: bool
) -> tuple[State, Tree]:
    leaves = leaves_of(params)
    taken = jobs_of(routes, state, leaves, gradient_trees(routes, grads), fuse=fuse, inplace=inplace)
    if not taken.jobs:
        return state, params
    if not leaves.adapter.is_compiling() and taken.state is not state:  # torch 2.8 cannot compile `is` on dicts
        leaves.adapter.refuse_capture("it converts the state's storage; first call rule.adopt(state, params, ...)")
    if inplace:
        _check_writable(state, params, leaves, taken)
    record = partial(_record, state, taken) if inplace else None
    runs, _, bound, _ = engine.step(taken.jobs, inplace, record)
    if bound is not None and (replay := replay_of(routes, taken, state, params, grads, bound)):
        for replays in (routes.replays, replays_of_like_rules(routes)):
            replays[:] = [replay, *replays[: _MOST_REPLAYS - 1]]
    if inplace:
        return state, params
    if (device := taken.jobs[0].device) is None:
        numbers = keys.host_entries(leaves.adapter, taken.numbers_after(runs))
    else:
        with device.context():
            numbers = on_device.new_entries(device, taken.numbers_after(runs))
    free_spares_with(numbers["step"], runs)
    return {**taken.state, **numbers, **new_slots(runs)}, new_params(params, leaves, runs)


def _record(state: State, taken: Jobs, runs: Sequence[Run]) -> list[Write]:
    """The writes that bring the caller's state up to date, in a step in place."""
    stored = taken.state
    new = keys.host_entries(runs[0].numbers_adapter, taken.numbers_after(runs))
    targets = stored if runs[0].live is None else taken.numbers
    writes: list[Write] = [partial(adapter_for(targets[key]).write, targets[key], new[key]) for key in new]
    if runs[0].numbers_adapter.is_compiling() or stored is not state:  # its format or its storage may have changed
        writes.append(partial(state.update, stored))
        writes += [partial(state.pop, key, None) for key in state if key not in stored]
    return writes


def _check_writable(state: State, params: Tree, given: Leaves, taken: Jobs) -> None:
    if not isinstance(state, dict):
        raise TypeError(f"step_inplace needs the state as a dict, not a {type(state).__name__}: pass dict(state)")
    if given.adapter is not NUMPY:
        for job in taken.jobs:
            for row, x in enumerate(job.leaves.columns[PARAMS]):
                if getattr(x, "grad_fn", None) is not None and given.adapter.is_traced(x):
                    name = job.leaves.label(PARAMS, row)
                    raise ValueError(f"{name} is part of an autograd graph; use step to extend it")
    for tree, path, array in _written_unseen(state, params, given, taken):
        problem = adapter_for(array).why_read_only(array)
        if problem:
            raise ValueError(f"{trees.label(tree, path)} {problem}; use step, which writes nothing")


def _written_unseen(state: State, params: Tree, given: Leaves, taken: Jobs) -> Iterator[tuple[str, str, Array]]:
    """What the engine's checks cannot see: the counters, complex arrays, and scalars that were turned into arrays."""
    for key in taken.numbers:
        yield "state", f"/{key}", taken.state[key]
    column = given.columns[PARAMS]
    rows = complex_rows(given.adapter, column)
    has_scalars = given.adapter is NUMPY and any([getattr(x, "ndim", 1) == 0 for x in column])  # noqa: C419
    as_given = trees.flatten(params, PARAMS) if rows or has_scalars else {}
    for row in rows:
        yield PARAMS, given.paths[row], as_given[given.paths[row]]
    if has_scalars:
        for job in taken.jobs:
            for path in job.leaves.paths:
                arrays = [("state", f"/{name}{path}", state.get(name + path)) for name in job.leaves.columns]
                arrays.append((PARAMS, path, as_given[path]))
                yield from (entry for entry in arrays if isinstance(entry[2], np.generic))


def _stage(stage: Stage, jobs: list[Job]) -> list[Run]:
    """Run a stage other than the step, into new arrays."""
    planned = [job._replace(cache=stage_cache(stage, job)) for job in jobs]
    return engine.step(planned, inplace=False, stage=stage).runs if jobs else []


def adopt(routes: Routes, state: State, params: Tree, capturable: bool) -> State:
    state = adopted(routes, state)
    if params is not None:
        state, _ = states.read(routes, state, by_label(routes, leaves_of(params)))
        spent = migrations.spent_differences(state)
        state = {key: array for key, array in state.items() if key not in spent}
    if not capturable:
        return state
    slots = [array for key, array in state.items() if not keys.is_host_key(key)]
    if params is None and not slots:
        raise TypeError(f"the state of {routes.name} has no array that tells its device, so adopt needs the params")
    return on_device.moved(routes, state, slots if params is None else _stepped_params(routes, params))


def rest(routes: Routes, state: State, params: Tree) -> State:
    """The arrays of the state that change in a step in which these parameters have no gradient."""
    jobs = jobs_of(routes, state, leaves_of(params), {}).jobs
    return new_slots(_stage("rest", [job for job in jobs if job.route.recipe.rest]))


def refresh(routes: Routes, state: State, params: Tree, full_grads: Tree) -> State:
    if not routes.any.restart:
        raise TypeError(f"{routes.name} takes no full gradient")
    taken = jobs_of(routes, state, leaves_of(params), {GRADS: full_grads})
    new = new_slots(_stage("restart", taken.jobs))
    # Every array is new, so that stepping the result in place leaves the old state whole.
    return {key: new[key] if key in new else adapter_for(old).copy(old) for key, old in taken.state.items()}


def anchor(routes: Routes, state: State, params: Tree) -> Tree:
    if routes.any.anchor is None:
        raise TypeError(f"{routes.name} has no anchor")
    leaves = leaves_of(params)
    return new_params(params, leaves, _stage("at_anchor", jobs_of(routes, state, leaves, {}).jobs))


def eval_params(routes: Routes, state: State, params: Tree) -> Tree:
    leaves = leaves_of(params)
    moved = [job for job in jobs_of(routes, state, leaves, {}).jobs if job.route.recipe.point]
    return new_params(params, leaves, _stage("point", moved)) if moved else params


def backend(routes: Routes, params: Tree) -> str:
    parts = by_label(routes, leaves_of(params))
    arrays = [x for part in parts.values() for x in checked(part).columns[PARAMS]]
    return path_taken([routes.by_label[label].recipe for label in parts], arrays)


def path_taken(recipes: list[Recipe], params: list[Array]) -> str:
    """The names of the back ends that would step these parameters, or why the reference would."""
    if not params:
        return "reference: every parameter is frozen"
    adapter = adapter_for(params[0])
    by_device = [[params[row] for row in rows] for rows in backends.rows_by_device(adapter, params)]
    if reason := adapter.why_traced(params, inplace=False):
        return f"reference: {reason}"
    # A back end may decline the codes that the state will have.
    kinds = {(adapter.dtype_name(x), prod(x.shape)) for x in params}
    codes = {code for recipe in recipes for kind in kinds for code in codec_for(recipe, *kind).dtypes.values()}
    by_device = [[*arrays, *[adapter.zeros((1,), code, arrays[0]) for code in codes]] for arrays in by_device]
    for arrays in by_device:
        if reason := backends.why_no_kernel(adapter, arrays):
            return f"reference: {reason}"
    for recipe in recipes:
        if reason := analysis.why_untraced(recipe):
            return f"reference: {reason}"
    return " and ".join(sorted({backends.backend_for(adapter, arrays).name for arrays in by_device}))
