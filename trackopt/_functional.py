"""The functional API: flattens the trees into jobs, runs the engine and rebuilds them."""

from collections.abc import Mapping
from functools import lru_cache, partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from trackopt._engine import engine, fused, traces
from trackopt._engine.commit import Write
from trackopt._engine.engine import Job, Run
from trackopt._recipe.checks import checked_lr, require_count
from trackopt._recipe.recipe import Recipe, Routes
from trackopt._state import keys, migrations
from trackopt._state import state as states
from trackopt._state import tree as trees
from trackopt._state.adopt import adopted
from trackopt._state.codecs import PARAMS
from trackopt._state.keys import State
from trackopt._state.leaves import (
    ANCHOR_GRADS,
    GRADS,
    Leaves,
    blank_state,
    checked,
    complex_rows,
    leaves_of,
    matcher,
    require_fit,
    view_as_real,
)
from trackopt._state.tree import Tree
from trackopt.backends.arrays import NUMPY, adapter_for


class Paired(NamedTuple):
    """Two gradients of one batch, for the rules that need them.

    Attributes:
        grads: The gradient at the parameters.
        anchor_grads: The gradient at `rule.anchor(state, params)`. For SAG and SAGA, the gradient that this
            batch had when it was last drawn, or zeros.
    """

    grads: Tree
    anchor_grads: Tree


def by_label(routes: Routes, leaves: Leaves) -> dict[str, Leaves]:
    """The parameters of each label that has any and is not frozen, as real arrays."""
    parts = (
        {"": leaves.with_columns({PARAMS: leaves.columns[PARAMS].copy()})}
        if routes.label is None
        else _routed(routes, leaves)
    )
    for label, part in parts.items():
        recipe = routes.by_label[label].recipe
        for path, x in zip(part.paths, part.columns[PARAMS], strict=True) if recipe.why_unfit else ():
            require_fit(recipe, path, x)
        view_as_real(leaves.adapter, part.columns[PARAMS], complex_rows(leaves.adapter, part.columns[PARAMS]))
    return parts


def _routed(routes: Any, leaves: Leaves) -> dict[str, Leaves]:
    parts = {label: Leaves(leaves.adapter, [], {PARAMS: []}) for label in routes.by_label}
    for path, x in zip(leaves.paths, leaves.columns[PARAMS], strict=True):
        part = parts.get(routes.label(path[1:], x))
        if part is not None:
            part.paths.append(path)  # type: ignore[attr-defined]
            part.columns[PARAMS].append(x)
    return {label: part for label, part in parts.items() if part.paths}


def init(routes: Routes, params: Tree, full_grads: Tree, n_batches: int | None) -> State:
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
            traces.begin_run(route.recipe)
    for label, part in by_label(routes, leaves).items():
        route, shapes = routes.by_label[label], [tuple(x.shape) for x in checked(part).columns[PARAMS]]
        given = route.recipe.initial_arrays
        columns = blank_state(
            route.recipe, part, given(shapes, matcher(part.paths, shapes, leaves.paths)) if given else {}
        )
        if route.recipe.begin:
            (run,) = _stage("begin", {label: Job(route, part.with_columns(columns), 0, 0.0, route.recipe.carried)})
            columns |= run.columns
        state |= keys.slot_entries(part.paths, columns)
    state = keys.host_entries(leaves.adapter, keys.header(routes) | numbers) | state
    return state if full_grads is None else refresh(routes, state, params, full_grads)


@lru_cache(maxsize=64)
def _plan_cache(*likely_the_same_model: object) -> fused.PlanCache:
    return fused.PlanCache()


def _jobs(
    routes: Routes, state: State, leaves: Leaves, gradients: Mapping[str, Tree], inplace: bool | None = None
) -> tuple[dict[str, Job], State, dict[str, Any]]:
    """A job for each label, and what `states.read` gives. They run kernels only if `inplace` is given."""
    adapter, parts, jobs = leaves.adapter, by_label(routes, leaves), {}
    state, numbers = states.read(routes, state, parts)
    complex_paths = [leaves.paths[row] for row in complex_rows(adapter, leaves.columns[PARAMS])]
    for name, tree in gradients.items():
        found = trees.flatten(tree, name)
        found |= {path: adapter.as_real(g) for path in complex_paths if adapter.is_complex(g := found.get(path))}
        for part in parts.values():
            part.columns[name] = adapter.plain(trees.pick(found, name, part.paths, leaves.paths))
    for label, part in parts.items():
        route, count, lr, cache = routes.by_label[label], numbers[keys.count_key(label)], 0.0, None
        size = sum([prod(getattr(x, "shape", ())) for x in part.columns[PARAMS]])
        if gradients:
            lr = checked_lr(route.recipe.learning_rate(count, size))
        if inplace is not None and not adapter.is_compiling():
            cache = _plan_cache(adapter, inplace, size, *part.columns, *part.paths)
        carried = {name: numbers[keys.carried_key(route, name)] for name in route.recipe.carried}
        jobs[label] = Job(route, part, count, lr, carried, cache)
    return jobs, state, numbers


def step(routes: Routes, state: State, params: Tree, grads: Tree, inplace: bool, fuse: bool) -> tuple[State, Tree]:
    leaves = leaves_of(params)
    jobs, stored, numbers = _jobs(routes, state, leaves, _gradients(routes, grads), inplace if fuse else None)
    if not jobs:
        return state, params
    if inplace:
        _check_writable(state, stored, numbers, params, leaves, jobs)
        engine.step(list(jobs.values()), True, partial(_record, state, stored, list(jobs), numbers))
        return state, params
    runs = engine.step(list(jobs.values()), False)
    return {**stored, **_new_numbers(list(jobs), numbers, runs), **_new_slots(runs)}, _new_params(params, leaves, runs)


def _new_numbers(labels: list[str], old: Mapping[str, Any], runs: list[Run]) -> State:
    numbers = dict(old)
    for i, run in enumerate(runs):
        count = numbers[keys.count_key(labels[i])] = run.count()
        if labels[i]:  # the largest count, in a form that a tracer can follow
            numbers["step"] = numbers["step"] + (count - numbers["step"]) * (count > numbers["step"])
        for name, value in run.carried().items():
            numbers[keys.carried_key(run.job.route, name)] = value
    return keys.host_entries(runs[0].leaves.adapter, numbers)


def _record(state: State, stored: State, labels: list[str], old: Mapping[str, Any], runs: list[Run]) -> list[Write]:
    new = _new_numbers(labels, old, runs)
    writes: list[Write] = [partial(adapter_for(stored[key]).write, stored[key], new[key]) for key in new]
    if stored is not state:  # its format or its storage has changed
        writes += [partial(state.update, stored), *[partial(state.pop, key, None) for key in state.keys() - stored]]
    return writes


def _gradients(routes: Routes, grads: Tree) -> dict[str, Tree]:
    second = routes.any.second_gradient
    if isinstance(grads, Paired) and not second:
        raise TypeError(f"{routes.name} takes one gradient, not a Paired")
    if second and not isinstance(grads, Paired):
        h = "the batch's last gradient" if second == "table" else "the gradient at its anchor"
        raise TypeError(f"{routes.name} needs trackopt.Paired(grads, h), where h is {h}")
    return {GRADS: grads.grads, ANCHOR_GRADS: grads.anchor_grads} if second else {GRADS: grads}


def _check_writable(
    state: State, stored: State, numbers: Mapping[str, Any], params: Tree, given: Leaves, jobs: Mapping[str, Job]
) -> None:
    """What the engine's checks cannot see: the counters, and scalars that `plain` has turned into arrays."""
    if not isinstance(state, dict):
        raise TypeError(f"step_inplace needs the state as a dict, not a {type(state).__name__}: pass dict(state)")
    named = [("state", f"/{key}", stored[key]) for key in numbers]
    for row in complex_rows(given.adapter, given.columns[PARAMS]):
        named.append(
            (
                PARAMS,
                given.paths[row],
                trees.flatten(params, PARAMS)[given.paths[row]]
                if given.columns[PARAMS][row].ndim == 0
                else given.columns[PARAMS][row],
            )
        )
    for _, leaves, *_ in jobs.values():
        for row, x in enumerate(leaves.columns[PARAMS]):
            path = leaves.paths[row]
            if leaves.adapter is NUMPY and getattr(x, "ndim", 1) == 0:
                own = [("state", f"/{name}{path}", state.get(name + path)) for name in leaves.columns]
                own.append((PARAMS, path, trees.flatten(params, PARAMS)[path]))
                named += [entry for entry in own if isinstance(entry[2], np.generic)]
            elif getattr(x, "grad_fn", None) is not None and leaves.adapter.is_traced(x):
                raise ValueError(f"{leaves.label(PARAMS, row)} is part of an autograd graph; use step to extend it")
    for name, path, array in named:
        problem = adapter_for(array).why_read_only(array)
        if problem:
            raise ValueError(f"{trees.label(name, path)} {problem}; use step, which writes nothing")


def _new_slots(runs: list[Run]) -> State:
    return {key: a for run in runs for key, a in keys.slot_entries(run.leaves.paths, run.columns).items()}


def _new_params(like: Tree, leaves: Leaves, runs: list[Run]) -> Tree:
    arrays = dict(zip(leaves.paths, leaves.columns[PARAMS], strict=True))
    new = {path: x for run in runs for path, x in zip(run.leaves.paths, run.columns[PARAMS], strict=True)}
    for row in complex_rows(leaves.adapter, leaves.columns[PARAMS]):
        if leaves.paths[row] in new:
            new[leaves.paths[row]] = leaves.adapter.as_complex(new[leaves.paths[row]])
    return trees.rebuild(like, arrays | new)


def _stage(stage: str, jobs: Mapping[str, Job]) -> list[Run]:
    """Run a stage other than the step, into new arrays."""
    planned = [job._replace(cache=fused.cache_if_large(job.leaves)) for job in jobs.values()]
    return engine.step(planned, False, stage=stage) if jobs else []


def adopt(routes: Routes, state: State, params: Tree) -> State:
    if params is None:
        return adopted(routes, state)
    state, _ = states.read(routes, adopted(routes, state), by_label(routes, leaves_of(params)))
    spent = migrations.spent_differences(state)
    return {key: array for key, array in state.items() if key not in spent}


def rest(routes: Routes, state: State, params: Tree) -> State:
    """The arrays of the state that change in a step in which these parameters have no gradient."""
    jobs = _jobs(routes, state, leaves_of(params), {})[0]
    return _new_slots(_stage("rest", {label: job for label, job in jobs.items() if job.route.recipe.rest}))


def refresh(routes: Routes, state: State, params: Tree, full_grads: Tree) -> State:
    if not routes.any.restart:
        raise TypeError(f"{routes.name} takes no full gradient")
    jobs, state, _ = _jobs(routes, state, leaves_of(params), {GRADS: full_grads})
    new = _new_slots(_stage("restart", jobs))
    # Every array is new, so that stepping the result in place leaves the old state whole.
    return {key: new[key] if key in new else adapter_for(old).copy(old) for key, old in state.items()}


def anchor(routes: Routes, state: State, params: Tree) -> Tree:
    if routes.any.anchor is None:
        raise TypeError(f"{routes.name} has no anchor")
    leaves = leaves_of(params)
    return _new_params(params, leaves, _stage("at_anchor", _jobs(routes, state, leaves, {})[0]))


def eval_params(routes: Routes, state: State, params: Tree) -> Tree:
    leaves = leaves_of(params)
    jobs = _jobs(routes, state, leaves, {})[0]
    moved = {label: job for label, job in jobs.items() if job.route.recipe.point}
    return _new_params(params, leaves, _stage("point", moved)) if moved else params


def backend(routes: Routes, params: Tree) -> str:
    parts = by_label(routes, leaves_of(params))
    arrays = [x for part in parts.values() for x in checked(part).columns[PARAMS]]
    return path_taken([routes.by_label[label].recipe for label in parts], arrays)


def path_taken(recipes: list[Recipe], params: list[Any]) -> str:
    if not params:
        return "reference: every parameter is frozen"
    adapter = adapter_for(params[0])
    reason = adapter.why_traced(params, False) or fused.why_no_kernel(adapter, params)
    reason = reason or next((found for found in map(traces.rehearsal, recipes) if isinstance(found, str)), None)
    return f"reference: {reason}" if reason else fused.kernel_name(adapter, params)
