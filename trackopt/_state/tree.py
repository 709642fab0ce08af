"""Trees of arrays: dicts, lists, tuples and the classes that JAX knows. A leaf has a path, such as "/layer/w"."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

from trackopt._state.rows import Rows
from trackopt.backends.arrays import ARRAY_TYPES, Array

Tree = Any
MAX_DEPTH = 64


class Ordered(dict[str, Array]):
    """A dict whose own order counts, because it stands for a tree that was flattened elsewhere."""


class _RegisteredNode(NamedTuple):
    """A node of a class that is registered with JAX. A child's key is None if it adds nothing to the path."""

    children: list[tuple[str | None, Tree]]
    unflatten: Callable[[list[Tree]], Tree]


def is_box(node: object) -> bool:
    """Whether it is a variable of Flax. It adds nothing to a path, since Flax passes a tree with and without them."""
    return isinstance(node, getattr(sys.modules.get("flax.nnx"), "Variable", ()))


def _registered(node: Tree) -> _RegisteredNode | None:
    """The node as JAX takes it apart, or None for a leaf or a plain container."""
    jax = sys.modules.get("jax")
    if jax is None or type(node) in (dict, list, tuple, Ordered) or jax.tree_util.all_leaves([node]):
        return None
    if isinstance(node, (dict, list, tuple)) and (hasattr(node, "_fields") or type(node).__module__ == "collections"):
        return None
    found, definition = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    if [keys for keys, _ in found] == [()]:
        return None
    children = [(None if is_box(node) else jax.tree_util.keystr(keys, simple=True), child) for keys, child in found]
    return _RegisteredNode(children, definition.unflatten)


def _below(path: str, key: str | None) -> str:
    return path if key is None else f"{path}/{key}"


def flatten(tree: Tree, name: str) -> dict[str, Array]:
    """The leaves by path, in an order that no dict's own order affects. None is an empty branch."""
    leaves: dict[str, Array] = {}
    _collect(tree, "", name, leaves, [])
    return leaves


def _collect(node: Tree, path: str, name: str, leaves: dict[str, Array], ancestors: list[Tree]) -> None:
    children: Iterable[tuple[object, Tree]]
    if type(node) not in ARRAY_TYPES and node is not None and (registered := _registered(node)):
        children = registered.children
    elif isinstance(node, (list, tuple)) and type(node) is not Rows:
        children = enumerate(node)
    elif isinstance(node, Mapping):
        for key in node:
            if not isinstance(key, (str, Integral)):
                raise TypeError(f"{label(name, path)} has the key {key!r}; keys must be strings or integers")
        keys = node if type(node) is Ordered else sorted(node, key=lambda key: (isinstance(key, str), key))
        children = [(key, node[key]) for key in keys]
    else:
        if node is not None:
            if path in leaves:
                raise ValueError(f"two leaves of {name} have the path {path[1:]!r}; rename one")
            leaves[path] = node
        return
    if any(node is ancestor for ancestor in ancestors):
        raise ValueError(f"{label(name, path)} contains itself")
    if len(ancestors) >= MAX_DEPTH:
        raise ValueError(f"{name} is nested more than {MAX_DEPTH} deep, at {path[1:60]!r}...")
    ancestors.append(node)
    for key, child in children:
        below = path if key is None else f"{path}/{key}"
        if type(child) in ARRAY_TYPES and below not in leaves:  # the usual case, without a call
            leaves[below] = child
        else:
            _collect(child, below, name, leaves, ancestors)
    ancestors.pop()


def rebuild(like: Tree, leaves: Mapping[str, object], path: str = "") -> Tree:
    """A tree with the containers and key order of `like`."""
    if type(like) in ARRAY_TYPES:
        return leaves[path]
    if like is not None and (registered := _registered(like)):
        return registered.unflatten([rebuild(child, leaves, _below(path, key)) for key, child in registered.children])
    if isinstance(like, (list, tuple)):
        items = [rebuild(child, leaves, f"{path}/{i}") for i, child in enumerate(like)]
        return type(like)(*items) if hasattr(like, "_fields") else type(like)(items)
    if isinstance(like, Mapping):
        entries = {key: rebuild(like[key], leaves, f"{path}/{key}") for key in like}
        if type(like) is dict or not isinstance(like, dict):
            return entries
        same_kind = like.copy()
        same_kind.update(entries)
        return same_kind
    return None if like is None else leaves[path]


def match(tree: Tree, name: str, paths: Sequence[str], known: Sequence[str] = ()) -> list[Array]:
    """As `pick`, for a tree that has not been flattened yet."""
    return pick(flatten(tree, name), name, paths, known)


def pick(leaves: dict[str, Array], name: str, paths: Sequence[str], known: Sequence[str] = ()) -> list[Array]:
    """The leaves at the parameters' `paths`. Any others must be at the `known` paths of other parameters."""
    if list(leaves) == paths:
        return list(leaves.values())
    problems = [f"{label(name, path)} is missing" for path in paths if path not in leaves]
    problems += [f"{label(name, path)} has no parameter" for path in sorted(leaves.keys() - {*paths, *known})]
    if problems:
        raise ValueError(f"{name} does not match params: {first_few(problems)}")
    return [leaves[path] for path in paths]


def label(name: str, path: str) -> str:
    return f"{name}[{path[1:]!r}]" if path else name


def first_few(problems: list[str]) -> str:
    return "; ".join(problems[:4]) + (f"; and {len(problems) - 4} more" if len(problems) > 4 else "")
