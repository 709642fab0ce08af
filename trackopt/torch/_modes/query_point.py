"""Swaps the query point in the parameters for the point to evaluate, and back."""

from collections.abc import Sequence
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
            for row, param in enumerate(group.params):
                query = param.detach().clone()  # kept, since arithmetic would not undo exactly
                undo.append(partial(TORCH.write, param, query))
                writes.append(partial(states[param].update, {QUERY: query}))
                if param not in unmoved:
                    engine.step([group.job_for_one(states, row)], True, stage="point")
                    TORCH.mark_written([param])  # the engine may have seen only a view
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
        for row, param in enumerate(group.params):
            if QUERY in states[param]:
                writes += [partial(TORCH.write, *pair) for pair in _restored(group, states, row)]
                writes.append(partial(states[param].pop, QUERY, None))
        writes.append(partial(group.options.update, training=True))
    commit(writes)


def _restored(group: Group, states: States, row: int) -> list[tuple[Tensor, Tensor]]:
    """Each tensor that `train` writes for one parameter, with its values."""
    param = group.params[row]
    now, query = _views.local(param), _views.local(states[param][QUERY].to(param.device, param.dtype))
    entry_state.settle_difference(states[param], query)
    job = group.job_for_one(states, row)
    (run,) = engine.step([job._replace(leaves=job.leaves.with_columns({PARAMS: [query]}))], False, stage="point").runs
    (expected,) = run.columns[PARAMS]
    if now.is_meta or torch.equal(now, expected) or torch.equal(now, query):
        return [(now, query)]
    # Weights that were edited or loaded in eval mode take their query point and averages along.
    averages = [job.leaves.columns[name][0] for name, slot in group.recipe.slots.items() if slot.is_average]
    pairs = [(now, query), *zip(averages, averages, strict=True)]
    return [(target, torch.where(now == expected, old, now + (old - expected))) for target, old in pairs]
