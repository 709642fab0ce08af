"""A scikit-learn estimator on `LinearModel`."""

import warnings
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, ClassVar, Literal, Self

import numpy as np
from scipy.special import expit, log_expit, log_softmax, softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model._base import SparseCoefMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.extmath import safe_sparse_dot
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from trackopt._linear import data
from trackopt._linear.design import Weights
from trackopt._linear.model import LinearModel
from trackopt._minimize.minimize import minimize

__all__ = ["LogisticRegression"]


class LogisticRegression(ClassifierMixin, SparseCoefMixin, BaseEstimator):  # type: ignore[misc]
    """scikit-learn's `LogisticRegression`, with its objective and attributes, fitted by `trackopt.minimize`.

    Args:
        C: The inverse of the penalty's strength. With `np.inf` there is no penalty.
        l1_ratio: The share of the penalty that is L1. 0 gives L2, 1 gives L1, and a value between gives an elastic net.
        tol: How far the objective may end above its minimum, as a fraction of that minimum.
        fit_intercept: Whether to fit an intercept.
        class_weight: A dict with a weight for each class, or "balanced".
        random_state: The seed for drawing samples. None stands for a fixed seed, so that fits are repeatable.
        max_iter: The largest number of iterations, or of epochs for SAGA. With None, `minimize` uses its own limit.
        verbose: Whether to show a progress bar.
        warm_start: Whether to start from the weights of the last fit.
        solver: It is ignored, and accepted only so that code written for scikit-learn runs unchanged.
        n_jobs: It is also accepted and ignored.
        penalty: The older way to choose the penalty. "l2", "l1" and None override `l1_ratio`, and "elasticnet" uses it.
        alpha: The penalty's strength, which is `1/C`, as in scikit-learn 1.10. Give it in place of `C`.
        dual: It is accepted and ignored, since the optimum is the same.
        intercept_scaling: It is accepted and ignored, since the intercept is never penalised.
        multi_class: It must be "auto" or "deprecated", which is its default up to scikit-learn 1.7. It is ignored.
    """

    _parameter_constraints: ClassVar[dict[str, list[object]]] = {
        "C": [Interval(Real, 0, None, closed="right"), StrOptions({"deprecated"})],
        "l1_ratio": [Interval(Real, 0, 1, closed="both"), None],
        "tol": [Interval(Real, 0, None, closed="left")],
        "fit_intercept": ["boolean"],
        "warm_start": ["boolean"],
        "class_weight": [dict, StrOptions({"balanced"}), None],
        "random_state": ["random_state"],
        "max_iter": [Interval(Integral, 0, None, closed="left"), None],
        "verbose": ["verbose"],
        "solver": [str],
        "n_jobs": [Integral, None],
        "penalty": [StrOptions({"l1", "l2", "elasticnet", "deprecated"}), None],
        "alpha": [Interval(Real, 0, None, closed="left")],
        "dual": ["boolean", StrOptions({"deprecated"})],
        "multi_class": [StrOptions({"deprecated", "auto"})],
        "intercept_scaling": [Interval(Real, 0, None, closed="neither"), StrOptions({"deprecated"})],
    }

    def __init__(
        self,
        C: float = 1.0,
        l1_ratio: float | None = 0.0,
        *,
        tol: float = 1e-6,
        fit_intercept: bool = True,
        class_weight: Mapping[Any, float] | str | None = None,
        random_state: int | np.random.RandomState | None = None,
        max_iter: int | None = None,
        verbose: int = 0,
        warm_start: bool = False,
        solver: str = "saga",
        n_jobs: int | None = None,
        penalty: str | None = "elasticnet",
        alpha: float = 1.0,
        dual: bool = False,
        intercept_scaling: float = 1,
        multi_class: str = "deprecated",
    ) -> None:
        self.C = C
        self.l1_ratio = l1_ratio
        self.tol = tol
        self.fit_intercept = fit_intercept
        self.class_weight = class_weight
        self.random_state = random_state
        self.max_iter = max_iter
        self.verbose = verbose
        self.warm_start = warm_start
        self.solver = solver
        self.n_jobs = n_jobs
        self.penalty = penalty
        self.alpha = alpha
        self.dual = dual
        self.intercept_scaling = intercept_scaling
        self.multi_class = multi_class

    def fit(self, X: object, y: object, sample_weight: object = None) -> Self:
        """Fit the model, with the logistic loss for two classes and with softmax for more."""
        self._validate_params()
        features, targets = validate_data(
            self, _checked_if_sparse(X), y, accept_sparse=True, dtype=[np.float64, np.float32], ensure_all_finite=False
        )
        check_classification_targets(targets)
        classes, labels = np.unique(targets, return_inverse=True)
        if isinstance(sample_weight, Real):
            sample_weight = np.full(len(labels), sample_weight)
        weights = data.weights(sample_weight, len(labels))
        if self.class_weight is not None:
            with np.errstate(divide="ignore"):  # to balance a class without weight
                by_class = compute_class_weight(self.class_weight, classes=classes, y=targets, sample_weight=weights)
            weights = data.weights(weights * np.where(weights > 0, by_class[labels], 0), len(labels))
        if len(classes) < 2:
            raise ValueError(f"y needs at least 2 classes, but has only one class: {classes[0]}")
        l2, l1 = self._penalties(weights.sum())
        loss: Literal["logistic", "softmax"] = "logistic" if len(classes) == 2 else "softmax"
        model = LinearModel(
            features,
            labels,
            loss,
            l2=l2,
            l1=l1,
            sample_weight=weights,
            intercept=self.fit_intercept,
            n_classes=len(classes),
        )
        x0 = self._last_fit(len(classes), model.n_features) if self.warm_start else None
        seed = 0 if self.random_state is None else check_random_state(self.random_state).randint(2**31)
        result = minimize(model, x0, epochs=self.max_iter, tol=self.tol, seed=seed, progress=bool(self.verbose))
        if not result.success:
            advice = " Raise max_iter." if result.epochs == self.max_iter else ""
            warnings.warn(f"The fit did not converge. {result.message}{advice}", ConvergenceWarning, stacklevel=2)
        self.classes_, self.n_iter_ = classes, np.array([result.epochs], np.int32)
        self.coef_: Any = np.atleast_2d(result.x["coef"])
        self.intercept_: np.ndarray = np.atleast_1d(result.x["intercept"])
        return self

    def _penalties(self, total_weight: float) -> tuple[float, float]:
        """`LinearModel`'s `l2` and `l1`. Its loss is a mean over the samples, where scikit-learn's is a sum."""
        C = 1.0 if isinstance(self.C, str) else self.C
        if self.alpha != 1 and C != 1:
            raise ValueError(f"give C or alpha, not both: C={C!r}, alpha={self.alpha!r}")
        if self.penalty is None:
            return 0.0, 0.0
        strength = self.alpha / (C * total_weight)
        l1_share = {"l1": 1.0, "l2": 0.0}.get(self.penalty, self.l1_ratio or 0.0)
        return strength * (1 - l1_share), strength * l1_share

    def _last_fit(self, n_classes: int, n_features: int) -> Weights | None:
        """The last fit's weights as a start, if they have the shape that this one needs."""
        rows = 1 if n_classes == 2 else n_classes
        if not hasattr(self, "coef_") or self.coef_.shape != (rows, n_features):
            return None
        coef = self.coef_.toarray() if data.is_sparse(self.coef_) else self.coef_
        if rows == 1:
            return {"coef": coef[0], "intercept": self.intercept_[0]}
        return {"coef": coef, "intercept": self.intercept_}

    def decision_function(self, X: object) -> np.ndarray:
        """Return each sample's margin for each class. With two classes, return only that of the second."""
        check_is_fitted(self, "coef_")
        features = validate_data(self, _checked_if_sparse(X), accept_sparse="csr", reset=False)
        margins = safe_sparse_dot(features, self.coef_.T, dense_output=True) + self.intercept_
        return margins[:, 0] if self.coef_.shape[0] == 1 else margins

    def predict(self, X: object) -> np.ndarray:
        """Return each sample's most likely class."""
        z = self.decision_function(X)
        return self.classes_[(z > 0).astype(int) if z.ndim == 1 else z.argmax(axis=1)]

    def predict_proba(self, X: object) -> np.ndarray:
        """Return each sample's probabilities, with a column for each of `classes_`."""
        z = self.decision_function(X)
        return expit(np.c_[-z, z]) if z.ndim == 1 else softmax(z, axis=1)

    def predict_log_proba(self, X: object) -> np.ndarray:
        """Return the logarithm of `predict_proba`."""
        z = self.decision_function(X)
        return log_expit(np.c_[-z, z]) if z.ndim == 1 else log_softmax(z, axis=1)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


def _checked_if_sparse(X: object) -> object:
    """A sparse matrix has its indices checked before scikit-learn converts it, since SciPy's loops trust them."""
    return data.checked_sparse(X) if data.is_sparse(X) else X
