"""What a run reports."""

from dataclasses import dataclass, field
from math import isfinite

from trackopt._state.keys import State
from trackopt._state.tree import Tree

DIVERGED = 1e12  # the growth of the gradient's norm at which a run is given up


@dataclass(frozen=True)
class Result:
    """The result of `minimize`. Its fields have SciPy's names where SciPy has one.

    Attributes:
        x: The solution, which is the rule's `eval_params`. If the run diverged, it is the last finite point.
        success: For a `LinearModel`, whether `gap` is at most `tol` times the objective's minimum. For a `grad` of
            your own, whether `grad_norm` is under `tol`.
        message: Why the run ended.
        nit: The number of steps.
        njev: The number of batch gradients, including those that were taken to compute full gradients.
        epochs: The number of finished epochs, or of iterations for a method that takes all samples at once.
        grad_norm: The Euclidean norm of the full gradient at `x`. With an L1 penalty, it is the norm of the smallest
            subgradient. With bounds, the gradient is projected first. For a `LinearModel` it is in standardised units.
            It is NaN if the run ended in the middle of an epoch.
        fun: A `LinearModel`'s objective at `x`. It is None for a `grad` of your own.
        backend: How the run was computed. It is "llvm" if whole epochs ran in compiled code, and "arrays" if each
            iteration took all samples at once. Otherwise it is "step", which may be followed by the reason.
        method: The name of the rule that you gave, or of the method that `minimize` chose. That is "newton", "l-bfgs",
            "row span", "working sets" or "saga".
        gap: For a `LinearModel`, an upper bound on how far `fun` is above its minimum. At worst it equals `fun`.
        state: The state of the rule that was given as `optimizer`.
        params: The parameters that belong to `state`. They differ from `x` if the rule has a query point.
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
