"""Matches array hyperparameters, such as Bayes's variances, to a model's parameters."""

from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor
from torch.nn.parameter import is_lazy

from trackopt import _columns
from trackopt._leaves import PARAMS, Leaves
from trackopt._rule import Rule
from trackopt._tree import Tree
from trackopt.backends.adapter import is_array
from trackopt.backends.torch_adapter import TORCH
from trackopt.torch import _views
from trackopt.torch._group import Group


class GivenArrays:
    """For each parameter, the slots that array hyperparameters fill. They are computed for all at once."""

    def __init__(self, rule: Rule, groups: Sequence[Group]) -> None:
        self.rule, self.groups = rule, groups
        self._pending: dict[Tensor, dict[str, list[np.ndarray]]] = {}

    def __call__(self, param: Tensor) -> dict[str, list[np.ndarray]]:
        if not self.rule._defines("initial_arrays"):
            return {}
        if param not in self._pending:
            self._pending = self._by_param()
        return self._pending.pop(param, {})

    def _by_param(self) -> dict[Tensor, dict[str, list[np.ndarray]]]:
        names = {
            p: path
            for g in self.groups
            for p, path in zip(g.params, g.paths, strict=True)
            if p.requires_grad and not is_lazy(p)
        }

        def match(tree: Tree, name: str) -> list[np.ndarray]:
            """`tree` is a list in the order of the trainable parameters, or a dict by their names."""
            paths = list(names.values()) if isinstance(tree, Mapping) else [f"/{i}" for i in range(len(names))]
            leaves = Leaves(TORCH, paths, {PARAMS: list(map(_views.local, names))})
            return _columns.matcher(leaves)([tree] if is_array(tree) else tree, name)

        arrays = self.rule.initial_arrays(list(map(_views.real_shape, names)), match)
        if arrays and any(map(_views.is_distributed, names)):
            raise ValueError(f"{type(self.rule).__name__} takes no arrays as hyperparameters for DTensor parameters")
        return {p: {name: [column[i]] for name, column in arrays.items()} for i, p in enumerate(names)}
