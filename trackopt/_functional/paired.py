"""The gradients of a rule that takes two."""

from typing import NamedTuple

from trackopt._recipe.recipe import Routes
from trackopt._state.leaves import ANCHOR_GRADS, GRADS
from trackopt._state.tree import Tree


class Paired(NamedTuple):
    """Two gradients of one batch, for the rules that need them.

    Attributes:
        grads: The gradient at the parameters.
        anchor_grads: The gradient at `rule.anchor(state, params)`. For SAG and SAGA, the gradient that this
            batch had when it was last drawn, or zeros.
    """

    grads: Tree
    anchor_grads: Tree


def gradient_trees(routes: Routes, grads: Tree) -> dict[str, Tree]:
    """The tree of each column of gradients."""
    second = routes.any.second_gradient
    if isinstance(grads, Paired) and not second:
        raise TypeError(f"{routes.name} takes one gradient, not a Paired")
    if second and not isinstance(grads, Paired):
        h = "the batch's last gradient" if second == "table" else "the gradient at its anchor"
        raise TypeError(f"{routes.name} needs trackopt.Paired(grads, h), where h is {h}")
    return {GRADS: grads.grads, ANCHOR_GRADS: grads.anchor_grads} if second else {GRADS: grads}
