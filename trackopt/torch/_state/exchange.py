"""Moves one parameter group between the torch front and the functional API."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from trackopt._engine.commit import Write, commit
from trackopt._protocol.rule import Rule, routes_of
from trackopt._state import keys, migrations
from trackopt._state import state as functional_state
from trackopt._state import tree as trees
from trackopt._state.codecs import EXPONENT, PARAMS
from trackopt._state.convert import convert
from trackopt._state.keys import State
from trackopt._state.leaves import Columns, check, leaves_of
from trackopt._state.tree import Tree
from trackopt.backends.arrays.torch import TORCH
from trackopt.torch import _views
from trackopt.torch._groups.group import Group, States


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


class _GroupAsTree(NamedTuple):
    """A group's rule, the real views of its parameters as a tree, and the path of each view in that tree."""

    rule: Rule
    tree: Tree
    paths: list[str]


def _as_tree(group: Group) -> _GroupAsTree:
    if any(map(_views.is_distributed, group.params)):
        raise ValueError("a group of DTensors has no functional form; gather it with torch.distributed.checkpoint")
    if not group.options.get("training", True):
        raise RuntimeError("the functional API holds the query point: call train() first")
    if not group.params:
        raise ValueError("the group has no parameter to train")
    rule = group.template.build({**group.options, "lr": group.lr_or_zero()})
    views = list(map(_views.local, group.params))
    if "param_names" not in group.options:
        return _GroupAsTree(rule, views, paths=[f"/{i}" for i in range(len(views))])
    if len(set(group.paths)) < len(views):
        raise ValueError("two parameters of the group have one name")
    by_name = {path[1:]: view for path, view in zip(group.paths, views, strict=True)}
    return _GroupAsTree(rule, by_name, group.paths)


def export(group: Group, states: States) -> Functional:
    rule, tree, paths = _as_tree(group)
    if not group.options.get("refreshed", True):
        raise RuntimeError("the rule has no full gradient yet: call refresh(closure) first")
    numbers = dict(zip(group.counts.addresses, group.counts.table, strict=True))
    for key, values in numbers.items():
        for row, value in enumerate(values):
            if value.tobytes() != values[0].tobytes():
                raise ValueError(
                    f"the functional state has one {key!r}, but {group.label(0)} has {values[0]:g} "
                    f"and {group.label(row)} has {value:g}"
                )
    group.begin(states)
    columns = {
        name: [array if array is None else TORCH.copy(array.detach()) for array in column]
        for name, column in group.leaves_in(states).columns.items()
    }
    common_numbers = {key: int(values[0]) if key == "step" else float(values[0]) for key, values in numbers.items()}
    state = keys.host_entries(TORCH, keys.header(routes_of(rule)) | common_numbers)
    params = dict(zip(tree, columns[PARAMS], strict=True)) if isinstance(tree, dict) else columns[PARAMS]
    return Functional(rule, state | keys.slot_entries(paths, columns), params)


def take(group: Group, states: States, state: State, params: Tree) -> None:
    """Check everything, and then write the state and, if they are given, the parameters."""
    rule, tree, paths = _as_tree(group)
    theirs, targets = leaves_of(tree), group.leaves_in(states)
    host = torch.empty(0, device="cpu")
    _, numbers = functional_state.read(routes_of(rule), convert(dict(state), host), {"": theirs})
    columns = {name: column for name, column in theirs.columns.items() if name != PARAMS}
    if params is not None:
        columns[PARAMS] = trees.match(convert(params, host), PARAMS, theirs.paths)
    place = {path: i for i, path in enumerate(theirs.paths)}
    devices = {place[path]: param.device for path, param in zip(paths, group.params, strict=True)}
    incoming: Columns = {
        name: [None if column[i] is None else column[i].to(device) for i, device in devices.items()]
        for name, column in columns.items()
    }
    for row, (new, old) in enumerate(zip(incoming.get(PARAMS, ()), targets.columns[PARAMS], strict=False)):
        if (new.shape, new.dtype) != (old.shape, old.dtype):
            raise ValueError(
                f"{targets.label(PARAMS, row)} is {new.dtype} {tuple(new.shape)}, not {old.dtype} {tuple(old.shape)}"
            )
    check(group.recipe, targets.with_columns(incoming), inplace=False)
    writes: list[Write] = []
    for name, column in incoming.items():
        for param, target, values in zip(group.params, targets.columns[name], column, strict=True):
            if values is None:
                continue
            if name.endswith(EXPONENT) and target.shape != values.shape:
                # Their shape says in which order the blocks of codes run, so it must come with the codes.
                target = target.view(values.shape)
                writes.append(partial(states[param].update, {group.companions[name]: target}))
            writes.append(partial(TORCH.write, target, values))
    table = np.array([[float(number)] * len(paths) for number in numbers.values()])
    writes.append(group.counts.writer(table))
    writes += [partial(states[param].pop, migrations.DIFFERENCE, None) for param in group.params]
    if group.recipe.restart:
        writes.append(partial(group.options.update, refreshed=True))
    commit(writes)
