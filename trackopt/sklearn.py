"""A scikit-learn estimator on `LinearModel`."""

import warnings
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from scipy.special import expit, log_expit, log_softmax, softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from trackopt._linear import data
from trackopt._linear.model import LinearModel
from trackopt._minimize.minimize import minimize

__all__ = ["LogisticRegression"]


class LogisticRegression(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """scikit-learn's `LogisticRegression`, with its objective and attributes, fitted by `trackopt.minimize`.

    Args:
        C: The inverse strength of the penalty. `np.inf` is none.
        l1_ratio: The penalty's share of L1: 0 is L2, 1 is L1, and between them is the elastic net.
        tol: The gradient's norm at which to stop, in standardised units.
        fit_intercept: Whether to fit one.
        class_weight: A weight for each class, or "balanced".
        random_state: For the sampling. None is a fixed seed, so that fits repeat.
        max_iter: The most epochs. None is `minimize`'s own cap.
        verbose: Show a progress bar.
        warm_start: Start from the last fit.
        solver: Accepted, so that no other line need change. It changes nothing.
        n_jobs: Likewise.
        penalty: The older spelling: "l2", "l1" or None override `l1_ratio`, and "elasticnet" uses it.
    """

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        "C": [Interval(Real, 0, None, closed="right")],
        "l1_ratio": [Interval(Real, 0, 1, closed="both"), None],
        "tol": [Interval(Real, 0, None, closed="left")],
        **{name: ["boolean"] for name in ("fit_intercept", "warm_start")},
        "class_weight": [dict, StrOptions({"balanced"}), None],
        "random_state": ["random_state"],
        "max_iter": [Interval(Integral, 0, None, closed="left"), None],
        "verbose": ["verbose"],
        "solver": [str],
        "n_jobs": [Integral, None],
        "penalty": [StrOptions({"l1", "l2", "elasticnet"}), None],
    }

    def __init__(
        self,
        C: float = 1.0,
        l1_ratio: float | None = 0.0,
        *,
        tol: float = 1e-6,
        fit_intercept: bool = True,
        class_weight: Any = None,
        random_state: Any = None,
        max_iter: int | None = None,
        verbose: int = 0,
        warm_start: bool = False,
        solver: str = "saga",
        n_jobs: int | None = None,
        penalty: str | None = "elasticnet",
    ) -> None:
        self.C, self.l1_ratio, self.tol, self.fit_intercept = C, l1_ratio, tol, fit_intercept
        self.class_weight, self.random_state, self.max_iter = class_weight, random_state, max_iter
        self.verbose, self.warm_start, self.solver, self.n_jobs, self.penalty = (
            verbose,
            warm_start,
            solver,
            n_jobs,
            penalty,
        )

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Two classes get the logistic loss, and more get softmax."""
        self._validate_params()
        X, y = validate_data(
            self, data.canonical(X) if data.is_sparse(X) else X, y, accept_sparse="csr", dtype=np.float64
        )
        check_classification_targets(y)
        classes, labels = np.unique(y, return_inverse=True)
        weights = data.weights(
            np.full(len(y), sample_weight) if isinstance(sample_weight, Real) else sample_weight, len(y)
        )
        if self.class_weight is not None:
            weights = (
                weights * compute_class_weight(self.class_weight, classes=classes, y=y, sample_weight=weights)[labels]
            )
        if len(classes) < 2:
            raise ValueError(f"y needs at least 2 classes, but has only one class: {classes[0]}")
        for absent in np.setdiff1d(classes, y[weights > 0]) if weights.any() else ():
            raise ValueError(f"every sample of the class {absent} has a weight of zero")
        strength = 0.0 if self.penalty is None else 1 / (self.C * weights.sum() or 1)
        share = {"l1": 1.0, "l2": 0.0}.get(self.penalty or "", self.l1_ratio or 0.0)
        loss: Any = "logistic" if len(classes) == 2 else "softmax"
        model = LinearModel(X, labels, loss, strength * (1 - share), strength * share, weights, self.fit_intercept)
        rows, x0 = 1 if len(classes) == 2 else len(classes), None
        if self.warm_start and hasattr(self, "coef_") and self.coef_.shape == (rows, X.shape[1]):
            x0 = {
                name: last[0] if rows == 1 else last
                for name, last in (("coef", self.coef_), ("intercept", self.intercept_))
            }
        seed = 0 if self.random_state is None else check_random_state(self.random_state).randint(2**31)
        result = minimize(model, x0, epochs=self.max_iter, tol=self.tol, seed=seed, progress=bool(self.verbose))
        if not result.success:
            warnings.warn(f"{result.message} Raise max_iter or tol, or lower C.", ConvergenceWarning, stacklevel=2)
        self.classes_, self.n_iter_ = classes, np.array([result.epochs], np.int32)
        self.coef_: np.ndarray = np.atleast_2d(result.x["coef"])
        self.intercept_: np.ndarray = np.atleast_1d(result.x["intercept"])
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """The margins: one for each class, or with two classes the second's."""
        check_is_fitted(self, "coef_")
        X = validate_data(self, data.canonical(X) if data.is_sparse(X) else X, accept_sparse="csr", reset=False)
        margins = X @ self.coef_.T + self.intercept_
        return margins[:, 0] if len(self.coef_) == 1 else margins

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest class."""
        z = self.decision_function(X)
        return self.classes_[(z > 0).astype(int) if z.ndim == 1 else z.argmax(axis=1)]

    def predict_proba(self, X: Any) -> np.ndarray:
        """A column for each of `classes_`."""
        z = self.decision_function(X)
        return expit(np.c_[-z, z]) if z.ndim == 1 else softmax(z, axis=1)

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Their logarithms."""
        z = self.decision_function(X)
        return log_expit(np.c_[-z, z]) if z.ndim == 1 else log_softmax(z, axis=1)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags
