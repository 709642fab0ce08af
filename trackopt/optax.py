"""trackopt's rules as optax transformations."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from trackopt._data import state as states
from trackopt._data.codecs import COMPANIONS
from trackopt._data.tree import Ordered
from trackopt._rule import Rule, routes_of

__all__ = ["TrackoptState", "eval_params", "transform"]


class TrackoptState(NamedTuple):
    """The optax state of a rule.

    Attributes:
        state: The rule's functional state. Its paths are the parameters' JAX key paths, joined by "/".
    """

    state: states.State


def transform(rule: Rule) -> optax.GradientTransformation:
    """A rule as a whole optimizer, like `optax.adam`: its updates include the learning rate and the sign.

    `update` needs `params`. Put it last in a chain, and give a schedule as the rule's `lr`.
    """
    if not isinstance(rule, Rule):
        raise TypeError(f"rule must be a rule such as trackopt.AdaTrack(), not {rule!r}")
    if rule.second_gradient:
        raise TypeError(f"{type(rule).__name__} needs two gradients, which optax cannot give it; call its step")

    def init(params: Any) -> TrackoptState:
        leaves = _by_path(params)
        return TrackoptState(rule.init(leaves) if leaves else {})

    def update(updates: Any, state: TrackoptState, params: Any = None) -> tuple[Any, TrackoptState]:
        if params is None:
            raise ValueError("a trackopt rule needs the parameters: call update(grads, state, params)")
        leaves = _by_path(params)
        if not leaves:  # an unused label of multi_transform
            return updates, state
        grads = _by_path(updates)
        stepped, moved = rule.step(state.state, leaves, grads)
        # In half precision the difference of neighbouring values is exact, so apply_updates lands on `moved`.
        dtypes = {path: jnp.promote_types(x.dtype, grads.get(path, x).dtype) for path, x in leaves.items()}
        changes = {path: moved[path].astype(dtypes[path]) - x for path, x in leaves.items()}
        return _replaced(params, changes), TrackoptState(stepped)

    return optax.GradientTransformation(init, update)


def eval_params(rule: Rule, state: Any, params: Any) -> Any:
    """The point to evaluate or export. With IGT and AutoBayes, `params` is only where gradients are taken.

    Args:
        rule: The rule that was given to `transform`.
        state: The optimizer's whole state; the rule's part may be nested in chains and wrappers.
        params: All parameters. Those that the rule does not step are returned as they are.
    """
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, TrackoptState))
    found = [node.state for node in nodes if isinstance(node, TrackoptState) and _is_state_of(rule, node.state)]
    if not found:
        raise ValueError(f"the state holds no state of this {type(rule).__name__}")
    if not rule.has_query_point:
        return params
    if len(found) > 1:
        raise ValueError(f"the state holds {len(found)} states of {type(rule).__name__}: pass each label's in turn")
    leaves, stepped = _by_path(params), {key.partition("/")[2] for key in found[0] if not states.is_host_key(key)}
    return _replaced(
        params, leaves | rule.eval_params(found[0], {path: x for path, x in leaves.items() if path in stepped})
    )


def _is_state_of(rule: Rule, state: states.State) -> bool:
    if not state or states.rule_of(state):
        return states.RULE + routes_of(rule).name in state
    names = {key if states.is_host_key(key) else key.partition("/")[0] for key in state}  # format 1 names no rule
    return names - {"format", *COMPANIONS} == {*rule.slots, *states.first_numbers(routes_of(rule))}


def _path(keys: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(keys, simple=True, separator="/")


def _by_path(tree: Any) -> dict[str, jax.Array]:
    """Any pytree, with its registered classes and masked nodes, as a flat dict."""
    leaves = Ordered()
    for keys, leaf in jax.tree.leaves_with_path(tree):
        if _path(keys) in leaves:
            raise ValueError(f"two leaves have the path {_path(keys)!r}; rename one")
        leaves[_path(keys)] = jnp.asarray(leaf)
    return leaves


def _replaced(tree: Any, leaves: dict[str, jax.Array]) -> Any:
    return jax.tree.map_with_path(lambda keys, _: leaves[_path(keys)], tree)
