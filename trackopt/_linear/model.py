"""The public linear model."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Literal

import numpy as np

from trackopt._linear import data
from trackopt._linear.design import Design, Weights, on_host
from trackopt._linear.features import Features
from trackopt._linear.losses import LOSSES
from trackopt._linear.problem import Problem
from trackopt._recipe.checks import plain, require, require_count, require_one_of
from trackopt.backends.arrays import Array, to_float64


class LinearModel:
    """Least squares, or logistic or softmax regression, for `minimize`.

        sum(w*loss(X@coef' + intercept, y))/sum(w) + l2/2*|coef|^2 + l1*|coef|_1

    This formula is the objective. `coef` has the shape `(features,)`, or `(classes, features)` for softmax.

    Args:
        X: The features, with a row for each sample. It may be any library's array, a data frame, or one of SciPy's
            sparse matrices.
        y: The targets. They are any numbers for the squared loss, and 0 and 1, or -1 and 1, for the logistic loss.
            For softmax they are the classes 0, 1, 2 and so on.
        loss: One of "squared", "logistic" and "softmax". The squared loss is half the square of the error.
        l2: The strength of the ridge penalty.
        l1: The strength of the lasso penalty.
        sample_weight: Each sample's weight `w`, which is 1 by default.
        intercept: Whether to fit an intercept. It is never penalised.
        n_classes: The number of classes. Give it if some class may have no sample in `y`, as in one chunk of a stream.
    """

    def __init__(
        self,
        X: object,
        y: object,
        loss: Literal["squared", "logistic", "softmax"] = "logistic",
        l2: float = 0.0,
        l1: float = 0.0,
        sample_weight: object = None,
        intercept: bool = True,
        *,
        n_classes: int | None = None,
    ) -> None:
        require_one_of("loss", loss, list(LOSSES))
        self.loss, self.l2, self.l1, self.intercept = loss, plain(l2), plain(l1), plain(intercept)
        require("l2", self.l2)
        require("l1", self.l1)
        if self.intercept not in (True, False):
            raise TypeError(f"intercept must be True or False, not {intercept!r}")
        if n_classes is not None:
            n_classes = require_count("n_classes", n_classes, least=2)
            if loss == "squared" or (loss == "logistic" and n_classes > 2):
                raise ValueError(f"the {loss} loss cannot have n_classes={n_classes}")
        adapter, features = data.features(X)
        self.n_samples, self.n_features = features.shape
        weights = data.weights(sample_weight, self.n_samples)
        targets = data.targets(y, loss, weights, self.intercept, n_classes)
        design = Design(
            adapter,
            features,
            constant=float(self.intercept),
            targets=None,
            weights=weights / weights.mean(),
            loss=LOSSES[loss],
        )
        self._given = design._replace(targets=design.array(targets))
        is_single = adapter.dtype_name(design.like) == "float32"
        if data.is_sparse(X):  # its copy is always float64, so ask the original
            is_single = X.dtype == np.float32  # type: ignore[attr-defined]
        self._dtype = "float32" if is_single else adapter.widest(design.like)
        self._checksum = data.checksum(features) if isinstance(features, np.ndarray) else None

    @cached_property
    def _design(self) -> Design:
        """For steps on batches, which need a float32 `X` widened."""
        return self._given.widened()

    def _problem(self) -> Problem:
        """The objective for one run."""
        given = self._given
        if self._checksum is not None and data.checksum(given.features) != self._checksum:
            raise ValueError("X has changed since the LinearModel was made from it: make a new one, or give it a copy")
        features = Features.of(given.adapter, given.features, given.constant)
        return Problem(features, on_host(given.targets), given.weights, given.loss, self.l1, self.l2)

    def objective(self, x: Weights) -> float:
        """Return the objective at the weights `x`, which are a dict `{"coef": ..., "intercept": ...}`."""
        problem = self._problem()
        with np.errstate(all="ignore"):
            matrix = problem.from_users(self._matrix(x))
            return problem.value(matrix, problem.margins(matrix))

    def grad(self, x: Weights, indices: Array | Sequence[int] | slice | None = None) -> Weights:
        """Return the gradient of the objective without its `l1` term, on the samples in `indices` or on all of them.

        You can pass this method to `minimize` as its `grad`.
        """
        design, matrix = self._design, self._matrix(x)
        if indices is not None:
            design = design.rows(np.arange(self.n_samples)[indices])
        with design.adapter.context(design.like, inplace=True):
            found = design.gradient(design.residuals(design.tree(matrix)), design.weights / len(design.weights))
        is_penalised = np.arange(design.shape[1]) < self.n_features
        return self._tree(design.matrix(found) + self.l2 * matrix * is_penalised)

    def _matrix(self, x: Weights, name: str = "x") -> np.ndarray:
        """A user's weights as a matrix, once their keys and shapes are checked."""
        shapes = {key: tuple(array.shape) for key, array in self._given.tree(np.zeros(())).items()}
        for key, shape in shapes.items():
            if not isinstance(x, Mapping) or key not in x or to_float64(x[key]).shape != shape:
                raise ValueError(f"{name} must be a dict whose {key!r} has the shape {shape}")
        return self._given.matrix(x)

    def _tree(self, matrix: np.ndarray) -> Weights:
        """The weights as users get them, which is always with an intercept."""
        design = self._given._replace(constant=1.0)
        tree = design.tree(matrix if self.intercept else np.pad(matrix, ((0, 0), (0, 1))))
        return {name: design.adapter.copy(design.adapter.cast(array, self._dtype)) for name, array in tree.items()}
