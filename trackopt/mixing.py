"""Weights for decentralised rules, and agents simulated on one machine."""

from collections.abc import Sequence
from math import prod

import numpy as np
from numpy.typing import ArrayLike

from trackopt._recipe.checks import require_count
from trackopt.backends.arrays import Array, adapter_for, to_float64

__all__ = ["Simulated", "checked_weights", "complete", "grid", "metropolis", "ring"]

MAX_AGENTS = 4096


def metropolis(adjacency: Array | ArrayLike) -> np.ndarray:
    """Return a graph's Metropolis weights.

    An edge has the weight `1/(1 + max(deg_i, deg_j))`, where `deg_i` is the number of neighbours of agent `i`. The
    diagonal makes each row add up to 1.

    Args:
        adjacency: The symmetric matrix of 0 and 1 that describes a connected graph. Its diagonal is ignored.
    """
    matrix = _square(adjacency, "adjacency")
    if not np.isin(matrix, (0, 1)).all():
        raise ValueError("adjacency must hold only 0 and 1")
    if (matrix != matrix.T).any():
        raise ValueError("adjacency is not symmetric; Metropolis weights need an undirected graph")
    np.fill_diagonal(matrix, 0)
    degrees = matrix.sum(axis=1)
    weights = matrix / (1 + np.maximum.outer(degrees, degrees))
    return checked_weights(weights + np.diag(1 - weights.sum(axis=1)))


def ring(n: int) -> np.ndarray:
    """Return the Metropolis weights for `n` agents in a circle."""
    step = np.roll(np.eye(_checked_agents("n", n), dtype=bool), 1, axis=1)
    return metropolis(step | step.T)


def grid(rows: int, columns: int) -> np.ndarray:
    """Return the Metropolis weights for a grid that does not wrap around. Agents are numbered row by row."""
    n = _checked_agents("rows * columns", require_count("rows", rows) * require_count("columns", columns))
    row, column = np.divmod(np.arange(n), columns)
    return metropolis(abs(row[:, None] - row) + abs(column[:, None] - column) == 1)


def complete(n: int) -> np.ndarray:
    """Return the weights for `n` agents that all talk to each other. Mixing with them takes the plain mean."""
    return metropolis(np.ones((_checked_agents("n", n), n)))


def checked_weights(weights: Array | ArrayLike) -> np.ndarray:
    """Return `weights` in float64. Raise an error unless repeated mixing with them brings all agents to their mean."""
    matrix = _square(weights, "weights")
    if not (matrix >= 0).all():
        raise ValueError("weights must be numbers that are not negative")
    slack = 1e-6 if str(getattr(weights, "dtype", "")).endswith("float32") else 1e-12
    for axis, line in ((1, "row"), (0, "column")):
        sums = matrix.sum(axis=axis)
        worst = int(np.argmax(abs(sums - 1)))
        if abs(sums[worst] - 1) > slack:
            raise ValueError(f"weights are not doubly stochastic: {line} {worst} adds up to {sums[worst]}")
    hops = _hops(matrix > 0)
    if (hops < 0).any():
        raise ValueError(f"the graph is disconnected: agent 0 cannot reach agent {np.argmin(hops)}")
    sources, targets = np.nonzero(matrix)
    period = np.gcd.reduce(hops[sources] + 1 - hops[targets])  # the common divisor of all cycles' lengths
    if period != 1:
        raise ValueError("weights are periodic, so the agents would never agree: give each agent some weight")
    return matrix


class Simulated:
    """A `mix` for agents on one machine, in any array library. Each leaf's first axis indexes the agents.

    Args:
        weights: A doubly stochastic matrix. Agent `i` gets the sum of `weights[i, j] * array[j]`.
    """

    def __init__(self, weights: Array | ArrayLike) -> None:
        self.weights = checked_weights(weights)

    def __call__(self, array: Array) -> Array:
        adapter, n = adapter_for(array), len(self.weights)
        if tuple(array.shape[:1]) != (n,):
            raise ValueError(f"each leaf needs a first axis of {n} agents, but one has shape {tuple(array.shape)}")
        weights = adapter.from_numpy(self.weights, adapter.dtype_name(array), array)
        with adapter.context(array):
            rows = array if array.ndim == 2 else adapter.xp.reshape(array, (n, prod(array.shape[1:])))
            mixed = adapter.function("matmul")(weights, rows)
        return mixed if array.ndim == 2 else adapter.xp.reshape(mixed, array.shape)

    def many(self, arrays: Sequence[Array]) -> list[Array]:
        """Return the average over neighbours of each array. Each result is a new array."""
        return list(map(self, arrays))


def _checked_agents(name: str, n: int) -> int:
    if require_count(name, n) > MAX_AGENTS:
        raise ValueError(f"{name} is {n}, but weights are a dense matrix, for at most {MAX_AGENTS} agents")
    return n


def _square(matrix: Array | ArrayLike, name: str) -> np.ndarray:
    shape = tuple(matrix.shape) if hasattr(matrix, "shape") else np.shape(matrix)
    if len(shape) != 2 or shape[0] != shape[1]:
        raise ValueError(f"{name} must be a square matrix, not of shape {shape}")
    _checked_agents(f"the size of {name}", shape[0])
    return to_float64(matrix)


def _hops(linked: np.ndarray) -> np.ndarray:
    """Each agent's distance from agent 0, or -1 where there is no path."""
    hops = np.full(len(linked), -1)
    frontier, distance = np.arange(len(linked)) == 0, 0
    while frontier.any():
        hops[frontier] = distance
        frontier, distance = linked[frontier].any(axis=0) & (hops < 0), distance + 1
    return hops
