"""Matches array hyperparameters, such as Bayes's variances, to a model's parameters."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from trackopt._recipe.recipe import Recipe
from trackopt._state.leaves import matcher
from trackopt._state.tree import Tree
from trackopt.backends.arrays import is_array
from trackopt.torch import _views

# For one parameter, the first values of some slots, by name. Each is a column with a single row.
InitialSlots = dict[str, list[np.ndarray]]


def initial_slots(recipe: Recipe, paths: Mapping[Tensor, str]) -> dict[Tensor, InitialSlots]:
    """For each of the rule's trainable parameters, the slots that array hyperparameters fill."""
    shapes = list(map(_views.real_shape, paths))

    def match(tree: Tree, name: str) -> list[np.ndarray]:
        """`tree` is a list in the order of the parameters, or a dict by their names."""
        keys = list(paths.values()) if isinstance(tree, Mapping) else [f"/{i}" for i in range(len(paths))]
        return matcher(keys, shapes)([tree] if is_array(tree) else tree, name)

    arrays = recipe.initial_arrays(shapes, match) if recipe.initial_arrays else {}
    return {param: {name: [column[i]] for name, column in arrays.items()} for i, param in enumerate(paths)}
