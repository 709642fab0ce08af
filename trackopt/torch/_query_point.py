"""Swaps the query point in the parameters for the point to evaluate, and back."""

import torch
from torch import Tensor

from trackopt import _slots
from trackopt._leaves import PARAMS
from trackopt.torch import _views
from trackopt.torch._checkpoint import QUERY
from trackopt.torch._group import Group, States


@torch.no_grad()
def to_eval(group: Group, states: States) -> None:
    for row in group.with_state(states):
        param = group.params[row]
        query = states[param][QUERY] = param.detach().clone()  # kept, since arithmetic would not undo exactly
        _views.local(param).copy_(_eval_point(group, states, row, query))
    group.options["training"] = False


@torch.no_grad()
def to_train(group: Group, states: States) -> None:
    for row in group.with_state(states):
        param = group.params[row]
        if QUERY in states[param]:
            query = states[param][QUERY].to(param.device, param.dtype)
            now, expected, z = (_views.local(param), _eval_point(group, states, row, query), _views.local(query))
            # Weights that were edited or loaded in eval mode take their query point along.
            now.copy_(torch.where(now == expected, z, now + (z - expected)))
            del states[param][QUERY]
    group.options["training"] = True


def _eval_point(group: Group, states: States, row: int, query: Tensor) -> Tensor:
    leaves = group.leaves(states, [row])
    leaves.columns[PARAMS] = [_views.local(query)]
    return _slots.eval_point(group.rule, leaves, group.numbers.carried_of([row]))[0]
