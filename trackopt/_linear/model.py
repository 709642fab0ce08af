"""The public linear model."""

from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from trackopt._linear import data
from trackopt._linear.design import Design, Weights
from trackopt._linear.losses import LOSSES
from trackopt._linear.objective import Objective
from trackopt._recipe.checks import plain, require, require_one_of
from trackopt.backends.arrays import NUMPY, Array, to_float64


class LinearModel:
    """Least squares, or logistic or softmax regression, for `minimize`.

        sum(w*loss(X@coef' + intercept, y))/sum(w) + l2/2*|coef|^2 + l1*|coef|_1

    `coef` has the shape `(features,)`, or `(classes, features)` for softmax.

    Args:
        X: A row for each sample: any library's array, a data frame, or one of SciPy's sparse matrices.
        y: Numbers for the squared loss; 0 and 1, or -1 and 1, for the logistic; classes from 0 on for softmax.
        loss: "squared", which is half the square, "logistic" or "softmax".
        l2: The strength of the ridge penalty.
        l1: The strength of the lasso penalty.
        sample_weight: `w`, which is 1 by default.
        intercept: Whether to fit one. It has no penalty.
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
    ) -> None:
        require_one_of("loss", loss, list(LOSSES))
        self.loss, self.l2, self.l1, self.intercept = loss, plain(l2), plain(l1), plain(intercept)
        require("l2", self.l2)
        require("l1", self.l1)
        if self.intercept not in (True, False):
            raise TypeError(f"intercept must be True or False, not {intercept!r}")
        adapter, features = data.features(X)
        self.n_samples, self.n_features = features.shape
        weights = data.weights(sample_weight, self.n_samples)
        targets = data.targets(y, loss, weights, self.intercept)
        design = Design(
            adapter,
            features,
            constant=float(self.intercept),
            targets=None,
            weights=weights / weights.mean(),
            loss=LOSSES[loss],
        )
        self._design = design._replace(targets=design.array(targets))
        is_single = adapter is not NUMPY and adapter.dtype_name(X) == "float32"
        self._dtype = "float32" if is_single else adapter.widest()

    def objective(self, x: Weights) -> float:
        """The formula above, at `{"coef": ..., "intercept": ...}`."""
        return Objective.of(self._design, self.l1, self.l2).at(self._matrix(x)).value

    def grad(self, x: Weights, indices: Array | Sequence[int] | slice | None = None) -> Weights:
        """The gradient of all but the `l1` term, on these samples or on all. `minimize` takes it as a `grad`."""
        design, matrix = self._design, self._matrix(x)
        if indices is not None:
            design = design.rows(np.arange(self.n_samples)[indices])
        with design.adapter.context(design.like, inplace=True):
            found = design.gradient(design.residuals(design.tree(matrix)), design.weights / len(design.weights))
        return self._tree(design.matrix(found) + self.l2 * matrix * (np.arange(design.shape[1]) < self.n_features))

    def _matrix(self, x: Weights, name: str = "x") -> np.ndarray:
        """A user's weights as a matrix, once their keys and shapes are checked."""
        shapes = {key: tuple(array.shape) for key, array in self._design.tree(np.zeros(())).items()}
        for key, shape in shapes.items():
            if not isinstance(x, Mapping) or key not in x or to_float64(x[key]).shape != shape:
                raise ValueError(f"{name} must be a dict whose {key!r} has the shape {shape}")
        return self._design.matrix(x)

    def _tree(self, matrix: np.ndarray) -> Weights:
        """The weights as users get them, which is always with an intercept."""
        design = self._design._replace(constant=1.0)
        tree = design.tree(matrix if self.intercept else np.pad(matrix, ((0, 0), (0, 1))))
        return {name: design.adapter.copy(design.adapter.cast(array, self._dtype)) for name, array in tree.items()}
