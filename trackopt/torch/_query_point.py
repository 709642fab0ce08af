"""Swaps the query point in the parameters for the point to evaluate, and back."""

from functools import partial

import torch

from trackopt._data.codecs import PARAMS
from trackopt._step.commit import Write, commit
from trackopt.backends.arrays.torch import TORCH
from trackopt.torch import _storage, _views
from trackopt.torch._entries import QUERY
from trackopt.torch._group import Group, States


def to_eval(groups: list[Group], states: States) -> None:
    """Each parameter is written as soon as its point is known, to save memory, and put back after a failure."""
    undo: list[Write] = []
    writes: list[Write] = []
    try:
        for group in groups:
            group.begin(states)
            leaves = group.leaves_in(states)
            for row, param in enumerate(group.params):
                query = param.detach().clone()  # kept, since arithmetic would not undo exactly
                point = group.computed("point", leaves, row)[PARAMS]
                undo.append(partial(TORCH.write, param, query))
                writes.append(partial(states[param].update, {QUERY: query}))
                TORCH.write(_views.local(param), point)
            writes.append(partial(group.options.update, training=False))
        commit([*writes, undo.clear])
    except BaseException:
        commit(undo)
        raise


def to_train(groups: list[Group], states: States) -> None:
    writes: list[Write] = []
    for group in groups:
        leaves = group.leaves_in(states)
        averages = [name for name, slot in group.recipe.slots.items() if slot.is_average]
        queries = [_views.local(states[p].get(QUERY, p).to(p.device, p.dtype)) for p in group.params]
        at_queries = leaves.with_columns({PARAMS: queries})
        for row, param in enumerate(group.params):
            if QUERY in states[param]:
                if _storage.DROPPED in states[param]:  # it was dropped from the query point
                    _storage.code_dropped(states[param], queries[row])
                now, expected = _views.local(param), group.computed("point", at_queries, row)[PARAMS]
                moved = [(now, queries[row])]
                if not now.is_meta and not torch.equal(now, expected):
                    # Weights that were edited or loaded in eval mode take their query point and averages along.
                    moved += [(leaves.columns[name][row],) * 2 for name in averages]
                    moved = [(target, torch.where(now == expected, z, now + (z - expected))) for target, z in moved]
                writes += [partial(TORCH.write, *pair) for pair in moved]
                writes.append(partial(states[param].pop, QUERY, None))
        writes.append(partial(group.options.update, training=True))
    commit(writes)
