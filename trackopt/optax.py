"""trackopt's rules as optax transformations."""

from collections.abc import Container
from contextvars import copy_context
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from trackopt import _functional
from trackopt._engine.analysis import only_adds_to_params
from trackopt._engine.in_xla import KEEPS_PARAMS
from trackopt._protocol.rule import Rule, require_rule, routes_of
from trackopt._state import keys as state_keys
from trackopt._state import migrations
from trackopt._state import tree as trees
from trackopt._state.codecs import RESIDUAL, is_companion
from trackopt._state.keys import State
from trackopt._state.tree import Tree
from trackopt.backends.arrays import Array
from trackopt.backends.arrays.jax import JAX

__all__ = ["TrackoptState", "adopt", "eval_params", "transform"]

HALF = "half"
# Near zero a half-precision update is coarser than its weight, so `apply_updates` cannot land where the rule stepped.
# The state stores that rounding error under this name, and corrects for it on the next step.
MISSED = "missed"
ByPath = dict[str, Array]  # the leaves of a tree
Nested = dict[str, Tree]  # what a `TrackoptState` holds


class TrackoptState(NamedTuple):
    """The optax state of a rule.

    Attributes:
        state: The counts and carried numbers, under their keys in the functional state; each slot, as a tree like the
            parameters; and under "half" what half-precision parameters and `Compact` need.
    """

    state: dict[str, Tree]


def transform(rule: Rule) -> optax.GradientTransformationExtraArgs:
    """A rule as a whole optimizer, like `optax.adam`: its updates include the learning rate and the sign.

    Give a schedule as the rule's `lr`. `update` needs `params` if the rule reads them, as weight decay does, in half
    precision and with `Compact`.
    """
    require_rule("rule", rule)
    if rule.second_gradient:
        raise TypeError(f"{rule._name()} needs two gradients, which optax cannot give it; call its step")
    routes = routes_of(rule)

    def init(params: Tree) -> TrackoptState:
        given = _by_path(params)
        for path, x in given.items():
            if isinstance(x, jax.ShapeDtypeStruct):
                given[path] = jnp.zeros_like(x)
        leaves = _floating(given)
        if not leaves:
            # This is an unused label, or the placeholder of `tree_map_params`. That function takes each array
            # returned here for a part of the state that is not shaped like the parameters.
            numbers = state_keys.host_entries(JAX, state_keys.header(routes) | state_keys.first_numbers(routes))
            return TrackoptState(_nested(rule, numbers, params) | {HALF: jnp.zeros(())})
        return _state_for(rule, rule.init(leaves), params)

    def update(
        updates: Tree, state: TrackoptState, params: Tree = None, **extra_args: object
    ) -> tuple[Tree, TrackoptState]:
        grads = _floating(_by_path(updates))
        if not grads:
            return updates, state
        if migrations.is_flat_in_optax(state.state):
            state = adopt(rule, state, updates if params is None else params)
        flat = _flat(state.state)
        if params is not None:
            given = _by_path(params)
            with_gradient = trees.pick(given, "params", paths=list(grads), known=list(given))
            leaves = _floating(dict(zip(grads, with_gradient, strict=True)))
        elif all(only_adds_to_params(route.recipe) for route in routes.by_label.values()) and not state.state.get(HALF):
            leaves = trees.Ordered((path, jnp.zeros_like(g)) for path, g in grads.items())
        else:
            raise ValueError(f"this {routes.name} needs the parameters: call update(grads, state, params)")
        context = copy_context()
        context.run(KEEPS_PARAMS.set, True)
        new_state, moved = context.run(rule.step, _state_of(flat, leaves), _as_stepped(flat, leaves), grads)
        changes = {}
        for path, x in leaves.items():
            changes[path] = moved[path].astype(jnp.promote_types(x.dtype, grads[path].dtype)) - x
            if f"{MISSED}/{path}" in flat:
                # The barriers keep XLA from simplifying away the roundings that `apply_updates` will make.
                changes[path] = jax.lax.optimization_barrier(changes[path])
                landed = jax.lax.optimization_barrier((x + changes[path]).astype(x.dtype))
                new_state[f"{MISSED}/{path}"] = jnp.where(jnp.isfinite(landed), moved[path] - landed, 0)
        if params is not None and any(route.recipe.rest for route in routes.by_label.values()):
            new_state |= _averaged_at_rest(rule, flat, new_state, params, grads)
        return _replaced(updates, changes), TrackoptState(_refilled(state.state, new_state))

    return optax.GradientTransformationExtraArgs(init, update)


def adopt(rule: Rule, state: Tree, params: Tree, like: Tree = None) -> Tree:
    """An optimizer's state that an earlier release saved, in the structure that `update` keeps.

    `update` takes the old structure too, but not inside `lax.scan` or `optax.MultiSteps`, which need it back.

    Args:
        rule: The rule that was given to `transform`.
        state: The optimizer's whole state; the rule's part may be nested in chains and wrappers.
        params: All parameters.
        like: The result of the optimizer's `init`, if `state` is the plain dicts and lists that orbax restores
            without a template.
    """
    routes = routes_of(rule)

    def adopted(node: Tree) -> Tree:
        if not isinstance(node, TrackoptState):
            return node
        flat = _flat(node.state)
        if not migrations.could_be_of(routes, flat):
            return node
        paths = {key.partition("/")[2] for key in flat if not state_keys.is_host_key(key)}
        leaves = _floating_at(params, paths)
        missed = {key: array for key, array in flat.items() if key.startswith(f"{MISSED}/")}
        new = rule.adopt({key: flat[key] for key in flat if key not in missed}, leaves or None) | missed
        if migrations.is_flat_in_optax(node.state):
            return _state_for(rule, new, params)
        return TrackoptState(_refilled(node.state, new))

    if like is None:
        return jax.tree.map(adopted, state, is_leaf=_is_ours)

    def restored(keys: tuple[object, ...], node: Tree) -> Tree:
        saved = state
        for key in keys:
            name = _path((key,))
            saved = saved[int(name)] if isinstance(saved, list | tuple) else saved[name]
        if not _is_ours(node):
            return jnp.asarray(saved)
        new = adopted(TrackoptState(saved["state"]))
        return TrackoptState(_refilled(node.state, _flat(new.state))) if new.state else node

    return jax.tree.map_with_path(restored, like, is_leaf=_is_ours)


def _is_ours(node: object) -> bool:
    return isinstance(node, TrackoptState)


def _state_for(rule: Rule, flat: State, params: Tree) -> TrackoptState:
    """The optax form of a functional state."""
    leaves = _by_path(params)
    missed = {f"{MISSED}/{path}": jnp.zeros_like(leaves[path]) for path in _paths_with(flat, [RESIDUAL])}
    return TrackoptState(_nested(rule, flat | missed, params))


def _averaged_at_rest(rule: Rule, before: State, after: State, params: Tree, grads: ByPath) -> State:
    """The new averages of the leaves that have state but no gradient. A skipped step leaves them as they were."""
    paths = _paths_with(before, rule.slots) - grads.keys()
    leaves = _floating_at(params, paths)
    if not leaves:
        return {}
    averages = _functional.rest(routes_of(rule), _state_of(before, leaves), _as_stepped(before, leaves))
    return {key: jnp.where(after["step"] > before["step"], array, before[key]) for key, array in averages.items()}


def eval_params(rule: Rule, state: Tree, params: Tree) -> Tree:
    """The point to evaluate or export. With IGT, AutoBayes and `Averaged`, it is not `params`.

    Args:
        rule: The rule that was given to `transform`.
        state: The optimizer's whole state; the rule's part may be nested in chains and wrappers.
        params: All parameters. Those that the rule does not step are returned as they are.
    """
    flats = [_flat(node.state) for node in jax.tree.leaves(state, is_leaf=_is_ours) if _is_ours(node)]
    found = [flat for flat in flats if migrations.could_be_of(routes_of(rule), flat)]
    if not found:
        raise ValueError(f"the state holds no state of this {rule._name()}")
    if not rule.has_query_point:
        return params
    found = [flat for flat in found if _paths_with(flat, rule.slots)] or found
    if len(found) > 1:
        raise ValueError(f"the state holds {len(found)} states of {rule._name()}: pass each label's in turn")
    paths = _paths_with(found[0], (*rule.slots, RESIDUAL))
    leaves = _floating_at(params, paths)
    return _replaced(params, rule.eval_params(_state_of(found[0], leaves), _as_stepped(found[0], leaves)))


def _by_path(tree: Tree) -> ByPath:
    """The leaves of a pytree in JAX's order. It may have registered classes and masked nodes."""
    leaves = trees.Ordered()
    for keys, leaf in jax.tree.leaves_with_path(tree, is_leaf=trees.is_box):
        path = _path(keys)
        if path in leaves:
            raise ValueError(f"two leaves have the path {path!r}; rename one")
        for array in jax.tree.leaves(leaf):  # a box holds one array, or none
            leaves[path] = array
    return leaves


def _path(keys: tuple[object, ...]) -> str:
    return jax.tree_util.keystr(keys, simple=True, separator="/")


def _replaced(tree: Tree, leaves: ByPath, keep_others: bool = True) -> Tree:
    """The tree with these leaves at their paths. Its other leaves stay, or become None."""

    def new(keys: tuple[object, ...], leaf: Tree) -> Tree:
        if _path(keys) in leaves:
            return _boxed_like(leaf, leaves[_path(keys)])
        return leaf if keep_others else None

    return jax.tree.map_with_path(new, tree, is_leaf=trees.is_box)


def _boxed_like(leaf: Tree, array: Array) -> Tree:
    """The array, in a box of Flax if the leaf is one."""
    return jax.tree.map(lambda _: array, leaf)


def _floating(leaves: ByPath) -> ByPath:
    """The leaves that can be trained, as JAX arrays."""
    numeric = [(path, x) for path, x in leaves.items() if hasattr(x, "dtype") or isinstance(x, float | complex)]
    return trees.Ordered(
        (path, jnp.asarray(x)) for path, x in numeric if jnp.issubdtype(getattr(x, "dtype", type(x)), jnp.inexact)
    )


def _floating_at(params: Tree, paths: Container[str]) -> ByPath:
    return _floating({path: x for path, x in _by_path(params).items() if path in paths})


def _slot(flat: State, name: str) -> ByPath:
    return {path: flat[f"{name}/{path}"] for path in _paths_with(flat, [name])}


def _paths_with(flat: State, names: Container[str]) -> set[str]:
    """The paths of the leaves that have one of these slots."""
    return {key.partition("/")[2] for key in flat if key.partition("/")[0] in names}


def _nested(rule: Rule, flat: State, params: Tree) -> Nested:
    """The functional state with each slot as a tree like the parameters. `_flat` is the inverse."""

    def tree(name: str) -> Tree:
        return _replaced(params, _slot(flat, name), keep_others=False)

    names = {key.partition("/")[0] for key in flat}
    half = {name: tree(name) for name in sorted(names) if is_companion(name) or name == MISSED}
    return _numbers_in(flat) | {name: tree(name) for name in rule.slots} | {HALF: half}


def _numbers_in(state: Nested) -> Nested:
    """The header, the counts and the carried numbers of a flat or a nested state."""
    return {key: value for key, value in state.items() if state_keys.is_host_key(key)}


def _trees_in(nested: Nested) -> dict[str, Tree]:
    """Each slot's tree, including those under "half"."""
    half = nested[HALF] if isinstance(nested.get(HALF), dict) else {}
    return {name: tree for name, tree in nested.items() if name != HALF and not state_keys.is_host_key(name)} | half


def _flat(nested: Nested) -> State:
    """The functional state, with one key for each slot of each leaf."""
    flat = nested
    if not migrations.is_flat_in_optax(nested):
        flat = _numbers_in(nested)
        for name, tree in _trees_in(nested).items():
            flat |= {f"{name}/{path}": array for path, array in _by_path(tree).items()}
    return {key: jnp.asarray(jax.tree.leaves(value)[0]) for key, value in flat.items()}  # a value may be in a box


def _refilled(nested: Nested, flat: State) -> Nested:
    """The arrays of `flat` in the trees of `nested`. Flax keeps its numbers in boxes too."""

    def refill(name: str, tree: Tree) -> Tree:
        if name == HALF:
            return {slot: refill(slot, part) for slot, part in tree.items()} if isinstance(tree, dict) else tree
        return _replaced(tree, _slot(flat, name))

    # A number that an earlier release lacked is boxed as the count is.
    numbers = {key: _boxed_like(nested.get(key, nested["step"]), number) for key, number in _numbers_in(flat).items()}
    return numbers | {name: refill(name, tree) for name, tree in nested.items() if not state_keys.is_host_key(name)}


def _state_of(flat: State, leaves: ByPath) -> State:
    """The part of the state that the rule needs for these leaves."""
    state = {}
    for key, array in flat.items():
        name, _, path = key.partition("/")
        if state_keys.is_host_key(key) or (name != MISSED and path in leaves):
            state[key] = array
    return state


def _as_stepped(flat: State, leaves: ByPath) -> ByPath:
    """The parameters where the rule left them: with the rounding error of `apply_updates` added back."""
    return trees.Ordered(
        (path, x + flat[f"{MISSED}/{path}"] if f"{MISSED}/{path}" in flat else x) for path, x in leaves.items()
    )
