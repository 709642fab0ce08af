"""Moves one parameter group between the torch front and the functional API."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from trackopt import _columns, _leaves, _state, _tree
from trackopt._convert import convert
from trackopt._leaves import PARAMS, Columns
from trackopt._rule import Rule
from trackopt._state import State
from trackopt._tree import Tree
from trackopt.backends.torch_adapter import TORCH
from trackopt.torch import _options, _views
from trackopt.torch._group import Group, States


class Functional(NamedTuple):
    """A group's run as the functional API takes it. Complex tensors have a last axis of two reals.

    Attributes:
        rule: The rule, with the group's current hyperparameters.
        state: A copy of the state.
        params: A copy of the parameters that have state: a dict if they are named, and otherwise a list.
    """

    rule: Rule
    state: State
    params: Tree


def _params_tree(group: Group, rows: Sequence[int]) -> tuple[Tree, list[str]]:
    """The group's real views as a tree, and each one's path in it."""
    if any(map(_views.is_distributed, group.params)):
        raise ValueError("a group of DTensors has no functional form; gather it with torch.distributed.checkpoint")
    if not group.options.get("training", True):
        raise RuntimeError("the functional API holds the query point: call train() first")
    views = [_views.local(group.params[row]) for row in rows]
    if "param_names" not in group.options:
        return views, [f"/{i}" for i in range(len(rows))]
    paths = [group.paths[row] for row in rows]
    if len(set(paths)) < len(paths):
        raise ValueError("two parameters of the group have one name")
    return {path[1:]: view for path, view in zip(paths, views, strict=True)}, paths


def export(group: Group, states: States) -> Functional:
    rows = group.with_state(states)
    tree, paths = _params_tree(group, rows)
    if not rows:
        raise ValueError("the group has no parameter to train")
    if not group.options.get("refreshed", True):
        raise RuntimeError("the rule has no full gradient yet: call refresh(closure) first")
    for key, values in group.numbers.arrays.items():
        for row in rows:
            if values[row].tobytes() != values[rows[0]].tobytes():
                raise ValueError(
                    f"the functional state has one {key!r}, but {group.label(rows[0])} has {values[rows[0]]} "
                    f"and {group.label(row)} has {values[row]}"
                )
    group.begin(states, rows)
    columns = {
        name: [array if array is None else TORCH.copy(array.detach()) for array in column]
        for name, column in group.leaves(states, rows).columns.items()
    }
    carried = {name: float(values[0]) for name, values in group.numbers.carried_of(rows).items()}
    state = _state.host_entries(TORCH, int(group.numbers.counts[rows[0]]), carried)
    params = dict(zip(tree, columns[PARAMS], strict=True)) if isinstance(tree, dict) else columns[PARAMS]
    rule = _options.with_options(group.template, {**group.options, "lr": group.lr})
    return Functional(rule, state | _state.slot_entries(paths, columns), params)


def adopt(group: Group, states: States, state: State, params: Tree) -> None:
    """Check everything, and then write the state and, if they are given, the parameters."""
    rows = group.with_state(states)
    tree, paths = _params_tree(group, rows)
    ours = _columns.leaves_of(tree)
    count, carried, columns = _state.read(group.rule, convert(dict(state), like=torch.empty(0, device="cpu")), ours)
    if params is not None:
        columns[PARAMS] = _tree.match(convert(params, like=torch.empty(0, device="cpu")), PARAMS, list(ours.paths))
    order = [ours.paths.index(path) for path in paths]
    targets = group.leaves(states, rows)
    incoming: Columns = {
        name: [
            None if column[i] is None else column[i].to(x.device)
            for i, x in zip(order, targets.columns[PARAMS], strict=True)
        ]
        for name, column in columns.items()
    }
    for row, (new, old) in enumerate(zip(incoming.get(PARAMS, ()), targets.columns[PARAMS], strict=False)):
        if (new.shape, new.dtype) != (old.shape, old.dtype):
            raise ValueError(
                f"{targets.label(PARAMS, row)} is {new.dtype} {tuple(new.shape)}, not {old.dtype} {tuple(old.shape)}"
            )
    _leaves.check(group.rule, targets._replace(columns={**targets.columns, **incoming}), inplace=False)
    targets.write(incoming)
    group.numbers.counts[rows] = count
    for name, value in carried.items():
        group.numbers.carried[name][rows] = value
    if "refreshed" in group.options:
        group.options["refreshed"] = True
