"""Turns trees and a state into a job for each label, and the finished runs back into those."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from trackopt._engine.backends import BACKENDS
from trackopt._engine.engine import Cache, Job, cache_if_large, n_values
from trackopt._engine.run import Run
from trackopt._functional import on_device
from trackopt._recipe.checks import checked_lr
from trackopt._recipe.recipe import Number, Routes, Stage
from trackopt._state import keys
from trackopt._state import state as states
from trackopt._state import tree as trees
from trackopt._state.codecs import PARAMS
from trackopt._state.keys import State
from trackopt._state.leaves import Leaves, complex_rows, require_fit, view_as_real
from trackopt._state.tree import Tree
from trackopt.backends.arrays import Array


class Label(NamedTuple):
    """Where one label's job finds its numbers, among the state's counts and carried numbers.

    Attributes:
        size: The values in its parameters, on which a default `lr` may depend.
    """

    name: str
    count_at: int
    carried_at: list[int]
    size: int


class Jobs(NamedTuple):
    """A job for each label that has parameters to step.

    Attributes:
        state: The given one, or a new one if that had to be converted to the storage that the rule asks for.
        numbers: The state's counts and carried numbers, by key.
    """

    jobs: list[Job]
    labels: list[Label]
    state: State
    numbers: dict[str, Number]

    def numbers_after(self, runs: Sequence[Run]) -> dict[str, Number]:
        numbers = list(self.numbers.values())
        advance(numbers, self.labels, runs)
        return dict(zip(self.numbers, numbers, strict=True))


def by_label(routes: Routes, leaves: Leaves) -> dict[str, Leaves]:
    """The parameters of each label that has any and is not frozen, as real arrays."""
    params = leaves.columns[PARAMS]
    rows_of: dict[str, list[int]] = {label: [] for label in routes.by_label}
    for row, label in enumerate(labels_of(routes, leaves.paths, params)):
        if label in rows_of:
            rows_of[label].append(row)
    parts = {}
    for label, rows in rows_of.items():
        paths, column = [leaves.paths[row] for row in rows], [params[row] for row in rows]
        recipe = routes.by_label[label].recipe
        if recipe.why_unfit:
            for path, x in zip(paths, column, strict=True):
                require_fit(recipe, path, x)
        view_as_real(leaves.adapter, column, complex_rows(leaves.adapter, column))
        if rows:
            parts[label] = Leaves(leaves.adapter, paths, {PARAMS: column})
    return parts


def labels_of(routes: Routes, paths: Sequence[str], params: Sequence[Tree]) -> list[str]:
    if routes.label is None:
        return [""] * len(paths)
    return [routes.label(path[1:], x) for path, x in zip(paths, params, strict=True)]


class Remembered:
    """What outlives a rule, for the new one that each step brings if a loop calls `dataclasses.replace`.

    Attributes:
        caches: By label, or by stage.
    """

    def __init__(self) -> None:
        self.caches: dict[Hashable, Cache] = {}
        self.replays: list[Any] = []


remembered: Callable[[tuple[object, ...]], Remembered] = lru_cache(maxsize=128)(lambda key: Remembered())


def stage_cache(stage: Stage, job: Job) -> Cache | None:
    """What the same stage has planned before, for what is likely the same model."""
    leaves, recipe = job.leaves, job.route.recipe
    if leaves.adapter.is_compiling():
        return None
    kept = remembered((*BACKENDS, leaves.adapter, recipe.name, recipe.is_compact, *leaves.paths))
    return cache_if_large(leaves, kept.caches, stage)


def jobs_of(
    routes: Routes,
    state: State,
    leaves: Leaves,
    gradients: Mapping[str, Tree],
    *,
    fuse: bool = False,
    inplace: bool = False,
) -> Jobs:
    """With `fuse` each job gets a cache, which lets it run kernels. Steps in place have caches of their own."""
    adapter, parts = leaves.adapter, by_label(routes, leaves)
    device = on_device.numbers_for(state, parts)
    state, numbers = states.read(routes, state, parts, unread=device is not None)
    if device is not None:
        numbers = {key: device.view(number) for key, number in numbers.items()}
    _add_gradients(leaves, list(parts.values()), gradients)
    sizes = [n_values(part) for part in parts.values()]
    caches = None
    if fuse and not adapter.is_compiling():
        likely_the_same_model = adapter, inplace, routes.name, routes.any.is_compact, sum(sizes), *leaves.paths
        caches = remembered((*BACKENDS, *likely_the_same_model)).caches
    jobs, labels, positions = [], [], {key: position for position, key in enumerate(numbers)}
    for (name, part), size in zip(parts.items(), sizes, strict=True):
        route = routes.by_label[name]
        count_key, carried_keys = keys.count_key(name), [keys.carried_key(route, own) for own in route.recipe.carried]
        labels.append(Label(name, positions[count_key], [positions[key] for key in carried_keys], size))
        count, carried = numbers[count_key], [numbers[key] for key in carried_keys]
        lr: Number = 0.0
        if gradients and device is not None:
            lr = on_device.learning_rate(route.recipe, adapter, count, size)
        elif gradients:
            lr = checked_lr(route.recipe.learning_rate(count, size))
        cache = None if caches is None else caches.setdefault(name, Cache())
        jobs.append(Job(route, part, count, lr, carried, cache, device=device))
    return Jobs(jobs, labels, state, numbers)


def _add_gradients(leaves: Leaves, parts: list[Leaves], gradients: Mapping[str, Tree]) -> None:
    adapter, paths = leaves.adapter, [path for part in parts for path in part.paths]
    complex_paths = [leaves.paths[row] for row in complex_rows(adapter, leaves.columns[PARAMS])]
    for name, tree in gradients.items():
        found = trees.flatten(tree, name)
        found |= {path: adapter.as_real(g) for path in complex_paths if adapter.is_complex(g := found.get(path))}
        column = adapter.plain(trees.pick(found, name, paths, leaves.paths)) if parts else []
        start = 0
        for part in parts:
            part.columns[name] = column[start : start + len(part.paths)]
            start += len(part.paths)


def advance(numbers: list[Number], labels: Sequence[Label], runs: Sequence[Run]) -> None:
    """Bring the state's numbers up to date with a step. The first is the largest count."""
    for job, run in enumerate(runs):
        _, count_at, carried_at, _ = labels[job]
        count = numbers[count_at] = run.new_count()
        if count_at:
            # This is max(numbers[0], count), in a form that a tracer can follow.
            numbers[0] = numbers[0] + (count - numbers[0]) * (count > numbers[0])
        if carried_at:
            for position, number in enumerate(run.new_carried()):
                numbers[carried_at[position]] = number


def free_spares_with(count: Array, runs: Sequence[Run]) -> None:
    """Free the recycled memory when this count is freed, so that it lasts only as long as the newest state."""
    for run in runs:
        if run.spares is not None:
            run.spares.free_with(count)


def new_slots(runs: Sequence[Run]) -> State:
    return {key: a for run in runs for key, a in keys.slot_entries(run.leaves.paths, run.columns).items()}


def new_params(like: Tree, leaves: Leaves, runs: Sequence[Run]) -> Tree:
    arrays = dict(zip(leaves.paths, leaves.columns[PARAMS], strict=True))
    new = {path: x for run in runs for path, x in zip(run.leaves.paths, run.columns[PARAMS], strict=True)}
    for row in complex_rows(leaves.adapter, leaves.columns[PARAMS]):
        if leaves.paths[row] in new:
            new[leaves.paths[row]] = leaves.adapter.as_complex(new[leaves.paths[row]])
    return trees.rebuild(like, arrays | new)
