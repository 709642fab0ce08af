"""What a run reports."""

from dataclasses import dataclass, field
from math import isfinite

from trackopt._state.keys import State
from trackopt._state.tree import Tree

DIVERGED = 1e12  # the growth of the gradient's norm at which a run is given up


@dataclass(frozen=True)
class Result:
    """A run of `minimize`, with SciPy's names.

    Attributes:
        x: The rule's `eval_params`. After a divergence, the last finite point.
        success: For a `LinearModel`, whether `gap` is within `tol` of the least objective, relatively. For a `grad` of
            your own, whether `grad_norm` is under `tol`.
        message: Why the run ended.
        nit: The number of steps.
        njev: The number of batch gradients, those for full gradients included.
        epochs: The number of finished epochs, or the iterations of a method that takes all samples at once.
        grad_norm: The Euclidean norm of the full gradient at `x`: with L1 of the least subgradient, projected if
            there are bounds, and for a `LinearModel` in standardised units. It is NaN if the run ended within an epoch.
        fun: A `LinearModel`'s objective at `x`. None for a `grad` of your own.
        backend: "llvm" if whole epochs ran natively, "arrays" for iterations on all samples, and otherwise "step",
            with any reason.
        method: The rule's name, or what was chosen: "newton", "l-bfgs", "row span", "working sets" or "saga".
        gap: For a `LinearModel`, a bound on how far `fun` is above its least value. At worst it is `fun`.
        state: The state of the rule that was given as `optimizer`.
        params: The training point that belongs to `state`.
    """

    x: Tree
    success: bool
    message: str
    nit: int
    njev: int
    epochs: int
    grad_norm: float
    fun: float | None = None
    backend: str = "step"
    method: str = ""
    gap: float | None = None
    state: State | None = field(default=None, repr=False)
    params: Tree = field(default=None, repr=False)


def verdict(norm: float, first_norm: float, tol: float) -> str:
    """The message with which a run ends at this norm of the gradient. It is empty if the run goes on."""
    if not isfinite(norm):
        return "The full gradient is not finite: the run diverged, or grad gave NaN or inf."
    if norm > DIVERGED * max(first_norm, 1):
        return f"The run diverged: the gradient's norm grew to {norm:.3g}. Lower lr."
    return "The gradient's norm is under tol." if norm < tol else ""
