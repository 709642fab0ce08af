"""The float64 stage of a step: a rule's numbers `k`, from the step count, the learning rate and the sums."""

from collections.abc import Mapping, Sequence
from contextvars import copy_context
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from trackopt.backends.adapter import Adapter, Array, Namespace

if TYPE_CHECKING:
    from trackopt._rule import Rule

# The branch that a `where` drops may overflow. Entering this context is much cheaper than np.errstate.
with np.errstate(all="ignore"):
    _QUIET = copy_context()


class Scope:
    """Named values: a step's numbers or a leaf's slots. Unlike a SimpleNamespace, torch.compile can follow it."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...


def nested(values: Mapping[str, Any]) -> Scope:
    """`{"m": a, "rule.v": b}` as a scope with `.m` and `.rule.v`."""
    top = Scope()
    for name, value in values.items():
        scope = top
        *outer, last = name.split(".")
        for part in outer:
            if not hasattr(scope, part):
                setattr(scope, part, Scope())
            scope = getattr(scope, part)
        setattr(scope, last, value)
    return top


def flat(scope: Scope) -> dict[str, Any]:
    values = {}
    for name, value in vars(scope).items():
        if isinstance(value, Scope):
            values.update({f"{name}.{inner}": item for inner, item in flat(value).items()})
        else:
            values[name] = value
    return values


def is_flag(value: Any) -> bool:
    return isinstance(value, bool) or str(getattr(value, "dtype", "")).endswith("bool")


class Differentiable:
    """A library's namespace, with a square root whose derivative at 0 is 0, where it would spread NaN."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter

    def __getattr__(self, name: str) -> Any:
        return self._adapter.function(name)

    def sqrt(self, a: Array) -> Array:
        root = self._adapter.xp.sqrt
        return self.where(a == 0, 0.0, root(self.where(a == 0, 1.0, a))) if self._adapter.is_traced(a) else root(a)


def on_host(rule: "Rule", count: int, lr: float, carried: Mapping[str, float]) -> Scope:
    """A step's numbers before its sums, as NumPy float64 scalars."""
    k = nested({name: np.float64(value) for name, value in carried.items()}) if carried else Scope()
    k.t, k.lr = np.float64(count + 1), np.float64(lr)
    _QUIET.copy().run(rule.scalars, np, k)
    return k


def opened(rule: "Rule", adapter: Adapter, count: Any, lr: Any, carried: Mapping[str, Any]) -> Scope:
    """As `on_host`, but in the arrays' own library if that is tracing one of the inputs."""
    if not any(map(adapter.is_traced, (count, lr, *carried.values()))):
        return on_host(rule, count, lr, carried)
    xp, k = _in_library(adapter, {**carried, "t": count + 1, "lr": lr})
    rule.scalars(xp, k)
    return k


def settled(rule: "Rule", adapter: Adapter, k: Scope, totals: Mapping[str, Any]) -> Scope:
    """`k` with the sums, and what the rule makes of them."""
    values = {**flat(k), **totals}
    if any(map(adapter.is_traced, values.values())):
        xp, k = _in_library(adapter, values)
        rule.settle(xp, k)
    else:
        k = nested(values)
        _QUIET.copy().run(rule.settle, np, k)
    return k


def carried_from(rule: "Rule", k: Scope) -> dict[str, Any]:
    return {name: attrgetter(name)(k) for name in rule.carried}


def per_leaf(scopes: Sequence[Scope], choice: Sequence[int]) -> Scope:
    """One scope of vectors, in which leaf `i` has the numbers of `scopes[choice[i]]`."""
    rows = list(map(flat, scopes))
    return nested({name: np.array([row[name] for row in rows])[choice] for name in rows[0]})


def _in_library(adapter: Adapter, values: Mapping[str, Any]) -> tuple[Namespace, Scope]:
    widest = adapter.widest()
    arrays = {
        name: adapter.copy(adapter.host_scalar(v, "bool" if is_flag(v) else widest)) for name, v in values.items()
    }
    return Differentiable(adapter), nested(arrays)
