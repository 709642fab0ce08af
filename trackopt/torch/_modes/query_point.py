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


def to_eval(groups: Sequence[Group], states: States, also: list[Write]) -> None:
    """Each parameter is written as soon as its point is known, to save memory, and put back after a failure."""
    undo: list[Write] = []
    writes = also.copy()
    unmoved = left_as_they_are(groups)
    try:
        for group in [group for group in groups if group.options.get("training")]:
            group.begin(states)
            for param in group.params:
                query = param.detach().clone()  # kept, since arithmetic would not undo exactly
                undo.append(partial(TORCH.write, param, query))
                writes.append(partial(states[param].update, {QUERY: query}))
            for rows in group.batches(row for row, param in enumerate(group.params) if param not in unmoved):
                engine.step([group.job_for(states, rows, "eval")], True, stage="point")
                TORCH.mark_written(group.params[rows])  # the engine may have seen only views
            writes.append(partial(group.options.update, training=False))
        commit([*writes, undo.clear])
    except BaseException:
        commit(undo)
        raise


def left_as_they_are(groups: Sequence[Group]) -> set[Tensor]:
    """The frozen weights beside which the others have trained on. `Averaged` follows those by itself."""
    most_steps = max([count for group in groups for count in group.counts.steps], default=0)
    return {
        param
        for group in groups
        for param, count in zip(group.params, group.counts.steps, strict=True)
        if not (param.requires_grad or group.recipe.rest) and count < most_steps
    }


def to_train(groups: Sequence[Group], states: States, also: list[Write]) -> None:
    writes = also.copy()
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
    (run,) = engine.step([job._replace(leaves=job.leaves.with_columns({PARAMS: queries}))], False, stage="point").runs
    averages = [job.leaves.columns[name] for name, slot in group.recipe.slots.items() if slot.is_average]
    nows = map(_views.local, params)
    for now, query, expected, *own_averages in zip(nows, queries, run.columns[PARAMS], *averages, strict=True):
        if now.is_meta or torch.equal(now, expected) or torch.equal(now, query):
            yield now, query
            continue
        # Weights that were edited or loaded in eval mode take their query point and averages along.
        for target, old in [(now, query), *zip(own_averages, own_averages, strict=True)]:
            yield target, torch.where(now == expected, old, now + (old - expected))
