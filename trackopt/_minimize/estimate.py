"""Estimates the constants that the Bayes optimizer needs."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

import numpy as np

from trackopt._recipe.checks import require_count
from trackopt._state.codecs import PARAMS
from trackopt._state.leaves import checked, leaves_of, matcher, tree_of
from trackopt._state.tree import Tree, label

Batch = TypeVar("Batch")


class Constants(NamedTuple):
    """What `estimate_constants` found.

    Attributes:
        smoothness: The largest magnitude of an eigenvalue of the batches' mean Hessian.
        variance: The variance of a batch's gradient, averaged over all coordinates.
        variances: The same for each coordinate, as a tree like the parameters.
    """

    smoothness: float
    variance: float
    variances: Tree


def estimate_constants(
    grad: Callable[[Tree, Batch], Tree], params: Tree, batches: Iterable[Batch], *, iterations: int = 20, seed: int = 0
) -> Constants:
    """Estimate `smoothness` and `variance` for `Bayes`, at one point.

    Trust both as orders of magnitude. They hold at `params` alone, while Bayes wants a bound on the Hessian
    everywhere and the noise near the optimum. From `n` batches, one coordinate's variance has a relative error
    of about `sqrt(2/(n-1))`. The smoothness comes from power iteration on differences of gradients, which
    approaches from below: double it. It costs `(iterations + 1) * n` gradients.

    Args:
        grad: `grad(params, batch)`. It must give the same result for the same arguments, so no dropout.
        params: The point, in float32 or float64.
        batches: At least two batches, of the size that training will use.
        iterations: Steps of power iteration.
        seed: For the first direction.
    """
    batches, leaves = list(batches), checked(leaves_of(params))
    require_count("the number of batches", len(batches), least=2)
    adapter, arrays = leaves.adapter, leaves.columns[PARAMS]
    as_numpy = matcher(leaves.paths, [x.shape for x in arrays])
    for path, x in zip(leaves.paths, arrays, strict=True):
        if adapter.is_half(x):
            raise TypeError(f"{label(PARAMS, path)} is too coarse for finite differences; cast it to float32")
    ends = np.cumsum([np.prod(x.shape, dtype=int) for x in arrays])[:-1]

    def joined(tree: Tree) -> np.ndarray:
        return np.concatenate([array.ravel() for array in as_numpy(tree, "the gradient")])

    def as_tree(vector: np.ndarray) -> Tree:
        parts = zip(np.split(vector, ends), arrays, strict=True)
        return tree_of(
            params, leaves, [adapter.from_numpy(p.reshape(x.shape), adapter.dtype_name(x), x) for p, x in parts]
        )

    def moments(point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        tree, mean, squares = as_tree(point), np.zeros_like(point), np.zeros_like(point)
        for seen, batch in enumerate(batches, 1):  # Welford's recurrence, so no gradient is kept
            surprise = joined(grad(tree, batch)) - mean
            if not np.isfinite(surprise).all():
                raise ValueError(f"the gradient of batch {seen - 1} is not finite")
            mean += surprise / seen
            squares += surprise**2 * (seen - 1) / seen
        return mean, squares / (len(batches) - 1)

    here = joined(params)
    mean, variances = moments(here)
    eps = max(float(adapter.xp.finfo(x.dtype).eps) for x in arrays)
    reach = eps**0.5 * (1 + float(np.linalg.norm(here)))
    direction, smoothness = np.random.default_rng(seed).standard_normal(len(here)), 0.0
    for _ in range(require_count("iterations", iterations)):
        direction = (moments(here + reach * direction / np.linalg.norm(direction))[0] - mean) / reach
        smoothness = float(np.linalg.norm(direction))
        if smoothness == 0:
            break
    return Constants(smoothness, float(variances.mean()), as_tree(variances))
