"""A rule's stages that are not part of a step: first values, refreshes and the point to evaluate."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from trackopt import _element, _scalars
from trackopt._leaves import GRADS, PARAMS, RESIDUAL, Columns, Leaves, state_dtype
from trackopt._reference import Row, map_rows
from trackopt.backends.adapter import Array, Namespace
from trackopt.backends.layout import HALF

if TYPE_CHECKING:
    from trackopt._rule import Rule


def initial(rule: "Rule", leaves: Leaves, given: Mapping[str, list[np.ndarray]]) -> Columns:
    """The slot columns for the parameters in `leaves`. `given` has the slots that hyperparameters fill."""
    adapter, params = leaves.adapter, leaves.columns[PARAMS]
    dtypes = list(map(adapter.dtype_name, params))
    slots: Columns = {}
    for name in rule.slots:
        slots[name] = [
            adapter.from_numpy(given[name][i], state_dtype(dtype), x)
            if name in given
            else adapter.zeros_like(x, state_dtype(dtype))
            for i, (x, dtype) in enumerate(zip(params, dtypes, strict=True))
        ]
    if any(dtype in HALF for dtype in dtypes):
        slots[RESIDUAL] = [
            adapter.zeros_like(x, "float32") if dtype in HALF else None for x, dtype in zip(params, dtypes, strict=True)
        ]
    return {**slots, **begun(rule, leaves._replace(columns={PARAMS: params, **slots}))}


def begun(rule: "Rule", leaves: Leaves) -> Columns:
    """The slots, after the rule has set those that do not start at zero. Empty if it has none."""
    return _after(rule, leaves, lambda xp, x, g, s: rule.begin(xp, x, s)) if rule._defines("begin") else {}


def refreshed(rule: "Rule", leaves: Leaves) -> Columns:
    """New arrays for all slots, restarted from a full gradient."""
    return _after(rule, leaves, rule.restart)


def eval_point(rule: "Rule", leaves: Leaves, carried: Mapping[str, Any]) -> list[Array]:
    k = _scalars.nested(carried)

    def point(row: Row) -> dict[str, Array]:
        values = row.guarded()
        x = _element.position(row.xp, values, row.round_half)
        return {PARAMS: rule.point(row.xp, row.numbers(k), x, _element.slots_of(rule, values))}

    return map_rows(leaves, point)[PARAMS]


def _after(rule: "Rule", leaves: Leaves, stage: Callable[[Namespace, Array, Array, _scalars.Scope], None]) -> Columns:
    def run(row: Row) -> dict[str, Array]:
        values = row.guarded()
        s = _element.slots_of(rule, values)
        stage(row.xp, _element.position(row.xp, values, row.round_half), values.get(GRADS), s)
        return {name: values[name] for name in rule.slots} | _element.assigned(rule, s, values)

    return map_rows(leaves, run)
