"""Runs any single-agent rule on a finite sum."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
from tqdm.auto import tqdm

from trackopt._linear.automatic import Automatic
from trackopt._linear.direct import Direct, chosen_run
from trackopt._linear.fit import WithRule
from trackopt._linear.model import LinearModel
from trackopt._linear.reports import Report
from trackopt._minimize.bounds import Box
from trackopt._minimize.finite_sum import FiniteSum, WithGrad
from trackopt._protocol.rule import Rule, layers, require_rule
from trackopt._recipe.checks import plain, require, require_count
from trackopt._runs.result import Result
from trackopt._state.codecs import PARAMS
from trackopt._state.keys import State
from trackopt._state.leaves import Leaves, leaves_of
from trackopt._state.tree import Tree, flatten
from trackopt.backends.arrays import is_array
from trackopt.rules.decentralised import Decentralised
from trackopt.rules.online import Bayes

Run = WithGrad | WithRule | Automatic | Direct
EPOCHS, BATCH_SIZE, TOL = 50, 32, 1e-6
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
    resume: Result | None = None,
    max_table_bytes: int = 2**30,
) -> Result:
    """Minimise a mean over samples, in any array library: a `LinearModel`, or a function of your own.

    A model needs no other argument. Your own `grad` needs `x0`, `n_samples` and `optimizer`. With an `optimizer`,
    the full gradient is taken after each epoch, to decide whether to stop and to refresh SARAH, SPIDER and SVRG.

    Args:
        grad: A `LinearModel`, or `grad(x, indices)`: the mean gradient of the samples in a NumPy array of integers.
        x0: The start: an array, or a tree of them. It is left as it is. Your own `grad` may have complex unknowns.
        n_samples: The number of samples.
        optimizer: Any rule but a decentralised one. Without it, a method is chosen for the model.
        batch_size: The most samples in a step; with an `optimizer`, 32 by default. If it does not divide
            `n_samples`, all batches shrink alike. Without an `optimizer`, any value chooses SAGA on single samples.
        epochs: The most epochs to run, each of which draws `n_samples`. By default 50 for your own `grad`, and
            2,000 for a model. A method that takes all samples at once counts its iterations.
        tol: For a model, how far above its least value the objective may be, relatively. For your own `grad`, the
            gradient's norm at which to stop. By default 1e-6.
        seed: For the batches.
        bounds: For your own `grad`: `(lower, upper)`, each a number, None or a tree like `x0`; or SciPy's `Bounds`.
        callback: Gets the `Result` so far after each epoch, and may raise `StopIteration` to end the run.
        progress: Show a progress bar.
        resume: An earlier run with the same `optimizer`, to go on from in place of `x0`, on the same or on new data.
        max_table_bytes: The most memory that SAG's or SAGA's table of your own gradients may take.
    """
    if optimizer is not None or not isinstance(grad, LinearModel):
        _check_optimizer(optimizer, bounds)
    batch_size = None if batch_size is None else require_count("batch_size", batch_size)
    epochs = None if epochs is None else require_count("epochs", epochs, least=0)
    tol = TOL if tol is None else plain(tol)
    require("tol", tol)
    x0, state = (x0, None) if resume is None else _resumed(resume, optimizer, x0)
    run: Run
    if isinstance(grad, LinearModel):
        start = _start_of(grad, x0, n_samples, bounds, "x0" if resume is None else "resume.params")
        default_epochs = MODEL_EPOCHS
        callback = callback and np.errstate(**np.geterr())(callback)  # it keeps the user's own settings
        with np.errstate(all="ignore"):  # chances overflow to their limits, and a divergence is reported
            report = Report(grad, grad._problem(), tol)
            if optimizer is not None:
                run = WithRule(report, start, state, optimizer, batch_size or BATCH_SIZE, seed)
            else:
                run = chosen_run(report, start, batch_size is not None, seed)
            if isinstance(run, Automatic):
                default_epochs = max(default_epochs, MODEL_ROUNDS * run.round)
            return _run_to_end(run, default_epochs if epochs is None else epochs, callback, progress)
    assert optimizer is not None
    leaves = _unknowns(x0)
    n_samples = require_count("n_samples", n_samples)
    data = FiniteSum(grad, x0, leaves, optimizer, n_samples, batch_size or BATCH_SIZE, seed, callback is not None)
    if data.table_bytes() > max_table_bytes:
        raise ValueError(
            f"{type(optimizer).__name__} would keep {data.table_bytes():,} bytes for {data.n_batches:,} batches, "
            f"over max_table_bytes={max_table_bytes:,}; use larger batches, or SVRG, which keeps no table"
        )
    run = WithGrad(optimizer, data, state, None if bounds is None else Box(bounds, leaves), tol)
    return _run_to_end(run, EPOCHS if epochs is None else epochs, callback, progress)


def _unknowns(x0: Tree) -> Leaves:
    if any(isinstance(leaf, int | float | complex) and not is_array(leaf) for leaf in flatten(x0, "x0").values()):
        raise TypeError("x0 must be an array or a tree of arrays, but has Python numbers; convert it with np.asarray")
    return leaves_of(x0, "x0" if x0 is None else PARAMS)


def _run_to_end(run: Run, epochs: int, callback: Callable[[Result], object] | None, progress: bool) -> Result:
    """Advance until the result has a message, which says why the run has ended, or until the epochs are used up."""
    result = run.result
    with tqdm(total=epochs, unit="epoch") if progress else nullcontext() as bar:
        while not result.message and result.epochs < epochs:
            result = run.advance(1 if callback or progress else epochs - result.epochs)
            if bar is not None:
                bar.set_postfix(grad_norm=f"{result.grad_norm:.3g}", refresh=False)
                bar.update(result.epochs - bar.n)
            try:
                if callback:
                    callback(result)
            except StopIteration:
                result = replace(result, message=result.message or "The callback stopped the run.")
    if result.message:
        return result
    spent = f"{epochs} {'iterations' if result.backend == 'arrays' else 'epochs'}"
    uncertified = "" if result.fun is None else ", and the objective is not certified within tol"
    return replace(result, message=f"The gradient's norm is still {result.grad_norm:.3g} after {spent}{uncertified}.")


def _resumed(earlier: Result, rule: Rule | None, x0: Tree) -> tuple[Tree, State]:
    if not isinstance(earlier, Result):
        raise TypeError(f"resume must be a Result of minimize, not {type(earlier).__name__}")
    if rule is None or earlier.state is None:
        raise ValueError("resume needs an optimizer, in both runs. Without one, start from the earlier x as x0")
    if x0 is not None:
        raise ValueError("give x0 or resume, not both")
    if rule.refreshes or rule.second_gradient == "table":
        kept = "full gradient" if rule.refreshes else "table of gradients"
        raise ValueError(
            f"{rule._name()} cannot resume: its {kept} belongs to the earlier data. Give the earlier x as x0"
        )
    return earlier.params, rule.adopt(earlier.state, earlier.params)


def _start_of(model: LinearModel, x0: Tree, n_samples: int | None, bounds: object, name: str) -> np.ndarray | None:
    if n_samples not in (None, model.n_samples):
        raise ValueError(f"n_samples is {n_samples}, but the model has {model.n_samples}")
    if bounds is not None:
        raise ValueError("a LinearModel takes no bounds: give minimize its grad, with an x0 and an optimizer")
    if name != "x0" and ("intercept" in x0) != model.intercept:
        raise ValueError("one of the two runs' models has an intercept, and the other has none")
    start = None if x0 is None else model._matrix(x0, name)
    if start is not None and not np.isfinite(start).all():
        raise ValueError(f"{name} is not finite")
    return start


def _check_optimizer(rule: object, bounds: object) -> None:
    if rule is None:
        raise TypeError("a grad of your own needs an optimizer, such as optimizer=trackopt.SAGA(lr=0.1)")
    require_rule("optimizer", rule)
    assert isinstance(rule, Rule)
    for layer in layers(rule):
        if isinstance(layer, Decentralised):
            raise ValueError(f"{type(layer).__name__} is for many agents, and minimize runs one")
        if bounds is not None and (layer.has_query_point or isinstance(layer, Bayes)):
            raise ValueError(f"{layer._name()} takes no bounds: its state assumes that no step is clipped")
