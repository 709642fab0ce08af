"""Calls a rule on one leaf's values, which are arrays for the reference and symbols for a kernel."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from trackopt._leaves import ANCHOR_GRADS, GRADS, PARAMS, RESIDUAL
from trackopt._scalars import Scope, flat, nested
from trackopt.backends.adapter import Array, Namespace

if TYPE_CHECKING:
    from trackopt._rule import Rule

Values = Mapping[str, Array]  # by column, in the arithmetic dtype
Rounding = Callable[[Array], Array]  # to the parameters' half precision


def position(xp: Namespace, values: Values, round_half: Rounding) -> Array:
    """The parameters, with what rounding to half precision dropped from them."""
    x = values[PARAMS]
    if RESIDUAL not in values:
        return x
    exact = x + values[RESIDUAL]
    # A residual that no longer rounds away belongs to a weight that the user has since replaced.
    return xp.where(round_half(exact) == x, exact, x)


def split(x: Array, is_half: bool, round_half: Rounding) -> dict[str, Array]:
    """The inverse of `position`."""
    if not is_half:
        return {PARAMS: x}
    near = round_half(x)
    return {PARAMS: near, RESIDUAL: x - near}


def slots_of(rule: "Rule", values: Values) -> Scope:
    return nested({name: values[name] for name in rule.slots})


def assigned(rule: "Rule", s: Scope, values: Values) -> dict[str, Array]:
    """The slots that the rule has given new values."""
    now = flat(s)
    unknown = [name for name in now if name not in rule.slots]
    if unknown:
        raise AttributeError(f"{type(rule).__name__} sets s.{unknown[0]}, but its slots are {rule.slots}")
    return {name: value for name, value in now.items() if value is not values[name]}


def update(rule: "Rule", xp: Namespace, k: Scope, values: Values, round_half: Rounding) -> dict[str, Array]:
    """The new values of the columns that a step changes."""
    s = slots_of(rule, values)
    x = rule.update(xp, k, position(xp, values, round_half), _gradient(values), s)
    if x is None:
        raise TypeError(f"{type(rule).__name__}.update must return the new parameters")
    return {**split(x, RESIDUAL in values, round_half), **assigned(rule, s, values)}


def sums(rule: "Rule", xp: Namespace, k: Scope, values: Values, round_half: Rounding) -> Mapping[str, Any]:
    """The two factors of each sum."""
    return rule.sums(xp, k, position(xp, values, round_half), _gradient(values), slots_of(rule, values))


def _gradient(values: Values) -> Any:
    return (values[GRADS], values[ANCHOR_GRADS]) if ANCHOR_GRADS in values else values[GRADS]
