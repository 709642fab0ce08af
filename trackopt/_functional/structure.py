"""A tree's containers, remembered so that the next tree like it is taken apart and built without making any path."""

from collections.abc import Iterator
from itertools import islice

from trackopt._functional.paired import Paired
from trackopt._state import tree as trees
from trackopt._state.tree import Tree
from trackopt.backends.arrays import ARRAY_TYPES, Array


class Structure:
    """The base class is a single array. No structure looks at the leaves themselves.

    Attributes:
        paths: Those of the leaves, in the order in which `collect` gives them and `build` takes them.
    """

    def __init__(self, tree: Tree, path: str) -> None:
        self.paths = [path]

    def collect(self, tree: Tree, leaves: list[Array]) -> bool:
        """Append the leaves of a tree, and say whether it has this structure."""
        leaves.append(tree)
        return True

    def build(self, like: Tree, leaves: Iterator[Array]) -> Tree:
        return next(leaves)


class _Plain(Structure):
    """A dict, a list or a tuple."""

    def __init__(self, tree: Tree, path: str) -> None:
        self.kind, self.size = type(tree), len(tree)
        self.keys = list(tree) if self.kind is dict else None
        items = tree.items() if self.kind is dict else enumerate(tree)
        children = [structure_of(child, f"{path}/{key}") for key, child in items]
        self.paths = [path for child in children for path in child.paths]
        self.children = None if all(type(child) is Structure for child in children) else children

    def collect(self, tree: Tree, leaves: list[Array]) -> bool:
        if type(tree) is not self.kind or len(tree) != self.size:
            return False
        if self.keys is not None:
            if [*tree] == self.keys:
                tree = tree.values()
            elif all(map(tree.__contains__, self.keys)):
                tree = map(tree.__getitem__, self.keys)
            else:
                return False
        if self.children is None:
            leaves += tree
            return True
        for child, branch in zip(self.children, tree):  # noqa: B905, SIM110
            if not child.collect(branch, leaves):
                return False
        return True

    def build(self, like: Tree, leaves: Iterator[Array]) -> Tree:
        items: Iterator[Tree] | list[Tree]
        if self.children is None:
            items = islice(leaves, self.size)
        else:
            branches = like if self.keys is None else map(like.__getitem__, self.keys)
            items = [child.build(branch, leaves) for child, branch in zip(self.children, branches)]  # noqa: B905
        if self.keys is None:
            return self.kind(items)
        built = like.copy()  # for its order of keys
        built.update(zip(self.keys, items))  # noqa: B905
        return built


class _Other(Structure):
    """None, or a container that only the general functions on trees know."""

    def __init__(self, tree: Tree, path: str) -> None:
        self.kind, self.own_paths = type(tree), list(trees.flatten(tree, "tree"))
        self.paths = [path + own for own in self.own_paths]

    def collect(self, tree: Tree, leaves: list[Array]) -> bool:
        if type(tree) is not self.kind:
            return False
        try:
            found = trees.flatten(tree, "tree")
        except (TypeError, ValueError):  # a step from scratch says it with the tree's name and path
            return False
        leaves += found.values()
        return [*found] == self.own_paths

    def build(self, like: Tree, leaves: Iterator[Array]) -> Tree:
        return trees.rebuild(like, dict(zip(self.own_paths, leaves, strict=False)))


def structure_of(tree: Tree, path: str = "") -> Structure:
    """That of a tree which `flatten` has accepted."""
    if type(tree) in ARRAY_TYPES:
        return Structure(tree, path)
    return _Plain(tree, path) if type(tree) in (dict, list, tuple, Paired) else _Other(tree, path)
