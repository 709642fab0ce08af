"""Runs any single-agent rule on a finite sum."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from tqdm.auto import tqdm

from trackopt._linear.automatic import Automatic
from trackopt._linear.fit import WithRule
from trackopt._linear.model import LinearModel
from trackopt._minimize.bounds import Box
from trackopt._minimize.finite_sum import FiniteSum, WithGrad
from trackopt._protocol.rule import Rule, layers, require_rule
from trackopt._recipe.checks import plain, require, require_count
from trackopt._runs.result import Result
from trackopt._state.leaves import checked, leaves_of
from trackopt._state.tree import Tree
from trackopt.rules.decentralised import Decentralised
from trackopt.rules.online import Bayes

EPOCHS, BATCH_SIZE = 50, 32
MODEL_EPOCHS, MODEL_ROUNDS = 2000, 1000


def minimize(
    grad: Callable[[Tree, np.ndarray], Tree] | LinearModel,
    x0: Tree = None,
    *,
    n_samples: int | None = None,
    optimizer: Rule | None = None,
    batch_size: int | None = None,
    epochs: int | None = None,
    tol: float | None = None,
    seed: int | np.random.Generator | None = 0,
    bounds: object = None,
    callback: Callable[[Result], object] | None = None,
    progress: bool = False,
    max_table_bytes: int = 2**30,
) -> Result:
    """Minimise a mean over samples, in any array library: a `LinearModel`, or a function of your own.

    A model needs no other argument. Your own `grad` needs `x0`, `n_samples` and `optimizer`. With an `optimizer`,
    the full gradient is taken after each epoch, to decide whether to stop and to refresh SARAH, SPIDER and SVRG.

    Args:
        grad: A `LinearModel`, or `grad(x, indices)`: the mean gradient of the samples in a NumPy array of integers.
        x0: The start: an array, or a tree of them. It is left as it is.
        n_samples: The number of samples.
        optimizer: Any rule but a decentralised one. Without it, the rule, its step size and the sampling are chosen
            for the model.
        batch_size: The most samples in a step; with an `optimizer`, 32 by default. If it does not divide
            `n_samples`, all batches shrink alike.
        epochs: The most epochs to run, each of which draws `n_samples`. By default 50 for your own `grad`, and
            2,000 for a model. A small model without an `optimizer` gets more: as many as make 1,000 rounds.
        tol: Stop once `Result.grad_norm` is under this. By default 1e-6, or 1e-4 for a model without float64.
        seed: For the batches.
        bounds: For your own `grad`: `(lower, upper)`, each a number, None or a tree like `x0`; or SciPy's `Bounds`.
        callback: Gets the `Result` so far after each epoch, and may raise `StopIteration` to end the run.
        progress: Show a progress bar.
        max_table_bytes: The most memory that SAG's or SAGA's table of your own gradients may take.
    """
    if optimizer is not None or not isinstance(grad, LinearModel):
        _check_optimizer(optimizer, bounds)
    batch_size = None if batch_size is None else require_count("batch_size", batch_size)
    epochs = None if epochs is None else require_count("epochs", epochs, least=0)
    if tol is None:
        tol = 1e-4 if isinstance(grad, LinearModel) and grad._design.adapter.widest() != "float64" else 1e-6
    tol = plain(tol)
    require("tol", tol)
    run: WithGrad | WithRule | Automatic
    if isinstance(grad, LinearModel):
        start, default_epochs = _start_of(grad, x0, n_samples, bounds), MODEL_EPOCHS
        if optimizer is None:
            run = Automatic(grad, start, batch_size, tol, seed)
            default_epochs = max(default_epochs, MODEL_ROUNDS * run.round)
        else:
            run = WithRule(grad, start, optimizer, batch_size or BATCH_SIZE, tol, seed)
    else:
        assert optimizer is not None
        leaves, default_epochs = checked(leaves_of(x0, "x0" if x0 is None else "params")), EPOCHS
        n_samples = require_count("n_samples", n_samples)
        data = FiniteSum(grad, x0, leaves, optimizer, n_samples, batch_size or BATCH_SIZE, seed, callback is not None)
        if data.table_bytes() > max_table_bytes:
            raise ValueError(
                f"{type(optimizer).__name__} would keep {data.table_bytes():,} bytes for {data.n_batches:,} batches, "
                f"over max_table_bytes={max_table_bytes:,}; use larger batches, or SVRG, which keeps no table"
            )
        run = WithGrad(optimizer, data, x0, None if bounds is None else Box(bounds, leaves), tol)
    return _run_to_end(run, default_epochs if epochs is None else epochs, callback, progress)


def _run_to_end(
    run: WithGrad | WithRule | Automatic, epochs: int, callback: Callable[[Result], object] | None, progress: bool
) -> Result:
    """Advance until the result has a message, which says why the run has ended, or until the epochs are used up."""
    result = run.result
    with tqdm(total=epochs, unit="epoch", disable=not progress) as bar:
        while not result.message and result.epochs < epochs:
            result = run.advance(1 if callback else epochs - result.epochs)
            if progress:
                bar.set_postfix(grad_norm=f"{result.grad_norm:.3g}", refresh=False)
                bar.update(result.epochs - bar.n)
            try:
                if callback:
                    callback(result)
            except StopIteration:
                result = replace(result, message=result.message or "The callback stopped the run.")
    ran_out = f"The gradient's norm is still {result.grad_norm:.3g} after {epochs} epochs."
    return replace(result, message=result.message or ran_out)


def _start_of(model: LinearModel, x0: Tree, n_samples: int | None, bounds: object) -> np.ndarray | None:
    if n_samples not in (None, model.n_samples):
        raise ValueError(f"n_samples is {n_samples}, but the model has {model.n_samples}")
    if bounds is not None:
        raise ValueError("a LinearModel takes no bounds: give minimize its grad, with an x0 and an optimizer")
    start = None if x0 is None else model._matrix(x0, "x0")
    if start is not None and not np.isfinite(start).all():
        raise ValueError("x0 is not finite")
    return start


def _check_optimizer(rule: object, bounds: object) -> None:
    require_rule("optimizer", rule)
    assert isinstance(rule, Rule)
    for layer in layers(rule):
        if isinstance(layer, Decentralised):
            raise ValueError(f"{type(layer).__name__} is for many agents, and minimize runs one")
        if bounds is not None and (layer.has_query_point or isinstance(layer, Bayes)):
            raise ValueError(f"{layer._name()} takes no bounds: its state assumes that no step is clipped")
