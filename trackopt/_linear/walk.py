"""Takes a rule through draws from a linear model, a batch at a time, in any library."""

from itertools import pairwise

import numpy as np

from trackopt._functional import Paired
from trackopt._linear.design import Design, Weights
from trackopt._protocol.rule import Rule, routes_of
from trackopt._runs.draws import Draws
from trackopt._state.keys import State
from trackopt.backends.arrays import Array


class Walk:
    """Takes one rule through draws, with a call of `Rule.step` for each batch.

    Attributes:
        ridge: For each column of the weights, the multiple of them that is added to every gradient.
    """

    backend = "step"

    def __init__(self, design: Design, rule: Rule, ridge: np.ndarray | None = None) -> None:
        self.design, self.rule, self.ridge = design, rule, ridge
        self.last_residuals: dict[int, Array] = {}  # of each fixed batch, by its first sample

    def expect(self, chances: np.ndarray, batch_size: float) -> None:
        """Learn each sample's chance in a draw, and the draws in a step."""

    def run(self, state: State, x: Weights, draws: Draws) -> tuple[State, Weights]:
        """The state and the weights after these steps. The inputs stay as they are."""
        design, rule = self.design, self.rule
        ridge = None if self.ridge is None else design.tree(self.ridge)

        def gradient(residuals: Array, at: Weights) -> Weights:
            found = batch.gradient(residuals, weights)
            return found if ridge is None else {name: g + ridge[name] * at[name] for name, g in found.items()}

        with design.adapter.context(design.like, inplace=True):
            for first, last in pairwise(draws.starts.tolist()):
                batch, key = design.rows(draws.samples[first:last]), int(draws.samples[first])
                weights, residuals = draws.weights[first:last] * batch.weights, batch.residuals(x)
                grads: Weights | Paired = gradient(residuals, x)
                if routes_of(rule).any.n_batches:
                    grads = Paired(grads, gradient(self.last_residuals.get(key, 0 * residuals), x))
                    self.last_residuals[key] = residuals
                elif rule.second_gradient:
                    anchor = rule.anchor(state, x)
                    grads = Paired(grads, gradient(batch.residuals(anchor), anchor))
                state, x = rule.step(state, x, grads)
        return state, x
