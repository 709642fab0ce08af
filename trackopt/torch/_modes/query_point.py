"""Swaps the query point in the parameters for the point to evaluate, and back."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from trackopt._engine import engine
from trackopt._engine.commit import Write, commit
from trackopt._state.codecs import PARAMS
from trackopt.backends.arrays.torch import TORCH
from trackopt.torch import _views
from trackopt.torch._groups.group import Group, States
from trackopt.torch._state import entry_state
from trackopt.torch._state.entry_state import QUERY


def to_eval(groups: Sequence[Group], states: States, more_writes: list[Write]) -> None:
    """Each parameter is written as soon as its point is known, to save memory, and put back after a failure."""
    undo: list[Write] = []
    writes = more_writes.copy()
    unmoved = left_as_they_are(groups)
    try:
        for group in [group for group in groups if group.options.get("training")]:
            group.begin(states)
            for param in group.params:
                query = param.detach().clone()  # kept, since arithmetic would not undo exactly
                undo.append(partial(TORCH.write, param, query))
                writes.append(partial(states[param].update, {QUERY: query}))
            for rows in group.batches(row for row, param in enumerate(group.params) if param not in unmoved):
                engine.step([group.job_for(states, rows, "eval")], inplace=True, stage="point")
                TORCH.mark_written(group.params[rows])  # the engine may have seen only views
            writes.append(partial(group.options.update, training=False))
        commit([*writes, undo.clear])
    except BaseException:
        commit(undo)
        raise


def left_as_they_are(groups: Sequence[Group]) -> set[Tensor]:
    """The weights that were frozen while others went on training. `eval` does not move them.

    Those under `Averaged` are not among them, since it keeps their averages up to date.
    """
    most_steps = max([count for group in groups for count in group.counts.steps], default=0)
    return {
        param
        for group in groups
        for param, count in zip(group.params, group.counts.steps, strict=True)
        if not (param.requires_grad or group.recipe.rest) and count < most_steps
    }


def to_train(groups: Sequence[Group], states: States, more_writes: list[Write]) -> None:
    writes = more_writes.copy()
    for group in [group for group in groups if not group.options.get("training", True)]:
        for rows in group.batches(row for row, param in enumerate(group.params) if QUERY in states[param]):
            writes += [partial(TORCH.write, *pair) for pair in _restored(group, states, rows)]
            writes += [partial(states[param].pop, QUERY, None) for param in group.params[rows]]
        writes.append(partial(group.options.update, training=True))
    commit(writes)


def _restored(group: Group, states: States, rows: slice) -> Iterator[tuple[Tensor, Tensor]]:
    """Each tensor that `train` writes for these parameters, with its values."""
    params = group.params[rows]
    queries = [_views.local(states[param][QUERY].to(param.device, param.dtype)) for param in params]
    for param, query in zip(params, queries, strict=True):
        entry_state.settle_difference(states[param], query)
    job = group.job_for(states, rows, "train")
    job_at_queries = job._replace(leaves=job.leaves.with_columns({PARAMS: queries}))
    (run,) = engine.step([job_at_queries], inplace=False, stage="point").runs
    averages = [job.leaves.columns[name] for name, slot in group.recipe.slots.items() if slot.is_average]
    weights = map(_views.local, params)
    # `expected` is what `eval` put into the weight.
    for weight, query, expected, *row_averages in zip(weights, queries, run.columns[PARAMS], *averages, strict=True):
        if weight.is_meta or torch.equal(weight, expected) or torch.equal(weight, query):
            yield weight, query
            continue
        # Weights that were edited or loaded in eval mode take their query point and averages along.
        yield weight, _moved_along(query, weight, expected)
        for average in row_averages:
            yield average, _moved_along(average, weight, expected)


def _moved_along(values: Tensor, weight: Tensor, expected: Tensor) -> Tensor:
    """The values, shifted by as much as the weight was edited. They stay exact where it was not."""
    return torch.where(weight == expected, values, weight + (values - expected))
