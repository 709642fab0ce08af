"""From a user's tree to a column of leaves, and back."""

from collections.abc import Callable
from typing import Any

import numpy as np

from trackopt import _tree
from trackopt._leaves import PARAMS, Leaves, check_array
from trackopt._tree import Tree
from trackopt.backends.adapter import adapter_for, is_array, to_float64
from trackopt.backends.numpy_adapter import NUMPY


def leaves_of(tree: Tree, name: str = PARAMS) -> Leaves:
    """A tree as a single column, with the adapter of its first leaf."""
    found = _tree.flatten(tree, name)
    if not found:
        raise ValueError(f"{name} holds no array")
    first = next(iter(found.values()))
    adapter = adapter_for(first) if is_array(first) else NUMPY  # the checks then name the leaf
    return Leaves(adapter, list(found), {name: adapter.plain(list(found.values()))})


def checked_leaves_of(tree: Tree, name: str = PARAMS) -> Leaves:
    leaves = leaves_of(tree, name)
    for path, array in zip(leaves.paths, leaves.columns[name], strict=True):
        check_array(leaves.adapter, array, _tree.label(name, path))
    return leaves


def tree_of(like: Tree, leaves: Leaves, column: list[Any]) -> Tree:
    return _tree.rebuild(like, dict(zip(leaves.paths, column, strict=True)))


def matcher(leaves: Leaves) -> Callable[[Tree, str], list[np.ndarray]]:
    """A function that turns a hyperparameter's tree into one float64 array for each parameter."""

    def match(tree: Tree, name: str) -> list[np.ndarray]:
        found = [tree] if list(leaves.paths) == [""] else _tree.match(tree, name, list(leaves.paths))
        arrays = []
        for path, value, x in zip(leaves.paths, found, leaves.columns[PARAMS], strict=True):
            array, shape = to_float64(value), tuple(x.shape)
            if array.ndim and array.shape != shape:
                raise ValueError(f"{_tree.label(name, path)} has shape {array.shape}, but its parameter has {shape}")
            arrays.append(np.broadcast_to(array, shape))
        return arrays

    return match
