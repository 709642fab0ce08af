"""The estimator, beside scikit-learn's own."""

import numpy as np
import pandas as pd
import pytest
from sklearn import linear_model
from sklearn.datasets import load_breast_cancer, load_iris
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from trackopt.sklearn import LogisticRegression

X, Y = load_iris(return_X_y=True)
NAMES = np.array(["setosa", "versicolor", "virginica"])[Y]


@pytest.mark.filterwarnings("ignore")
def test_scikit_learns_own_checks():
    results = check_estimator(LogisticRegression(tol=1e-11))
    assert sum(result["status"] == "passed" for result in results) > 50


@pytest.mark.parametrize("labels", [NAMES, NAMES == "virginica"], ids=["three", "two"])
@pytest.mark.parametrize(
    "options", [{}, {"C": 0.1, "class_weight": "balanced"}, {"fit_intercept": False, "random_state": 3}], ids=str
)
def test_it_predicts_as_scikit_learns(labels, options):
    frame, weights = pd.DataFrame(X, columns=list("abcd")), 1 + np.arange(len(X)) % 5
    ours = LogisticRegression(**options, tol=1e-15).fit(frame, labels, weights)
    theirs = linear_model.LogisticRegression(**options, solver="newton-cg", tol=1e-13).fit(frame, labels, weights)
    for name in ("coef_", "intercept_"):
        np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-6, strict=True)
    for name in ("decision_function", "predict_proba", "predict_log_proba"):
        np.testing.assert_allclose(getattr(ours, name)(frame), getattr(theirs, name)(frame), atol=1e-5, strict=True)
    assert (ours.predict(frame) == theirs.predict(frame)).all()


@pytest.mark.parametrize(
    ("old", "new"), [({"penalty": "l1", "solver": "liblinear"}, {"l1_ratio": 1}), ({"penalty": None}, {"C": np.inf})]
)
def test_the_older_spelling_of_the_penalty(old, new):
    fits = [LogisticRegression(**options).fit(X[50:], Y[50:]).coef_ for options in (old, new, {})]
    assert (fits[0] == fits[1]).all() and (fits[0] != fits[2]).all()


def test_in_a_search_over_a_pipeline():
    grid = {"logisticregression__C": [1e-3, 10], "logisticregression__l1_ratio": [0.5, 1]}
    search = GridSearchCV(make_pipeline(StandardScaler(), LogisticRegression()), grid, cv=3).fit(X, NAMES)
    assert search.best_params_["logisticregression__C"] == 10 and search.best_score_ > 0.9


def test_a_cap_warns_and_a_warm_start_goes_on():
    estimator = LogisticRegression(max_iter=2, warm_start=True)
    with pytest.warns(ConvergenceWarning, match="after 2 iterations"):
        estimator.fit(X, Y)
    assert estimator.set_params(max_iter=None).fit(X, Y).fit(X, Y).n_iter_ == 0


def test_scikit_learns_default_parameters_and_alpha():
    ours = LogisticRegression(**linear_model.LogisticRegression().get_params()).fit(X, Y)
    assert (ours.coef_ == LogisticRegression(tol=1e-4).fit(X, Y).coef_).all()
    has_alpha = "alpha" in linear_model.LogisticRegression().get_params()  # from scikit-learn 1.10 on
    theirs = linear_model.LogisticRegression(**{"alpha": 4} if has_alpha else {"C": 0.25}, tol=1e-12, max_iter=1000)
    ours = LogisticRegression(alpha=4, tol=1e-12)
    np.testing.assert_allclose(ours.fit(X, Y).coef_, theirs.fit(X, Y).coef_, atol=1e-4)
    with pytest.raises(ValueError, match="C or alpha"):
        LogisticRegression(C=2, alpha=0.1).fit(X, Y)


@pytest.mark.parametrize("labels", [Y, Y == 2], ids=["three", "two"])
@pytest.mark.filterwarnings("error:The fit did not converge")
def test_a_class_without_weight_has_no_chance(labels):
    weights = 1.0 * (Y != 2)
    ours = LogisticRegression(tol=1e-12).fit(X, labels, weights)
    theirs = linear_model.LogisticRegression(tol=1e-12, max_iter=1000).fit(X, labels, weights)
    np.testing.assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-4)


def test_balanced_classes_of_which_one_has_no_weight():
    assert LogisticRegression(class_weight="balanced").fit(X, Y, Y > 0).score(X[50:], Y[50:]) > 0.9


def test_float32_and_sparse_coefficients():
    fitted = LogisticRegression(l1_ratio=1, warm_start=True).fit(single := X.astype(np.float32), Y)
    expected = fitted.predict_proba(single)
    assert fitted.coef_.dtype == expected.dtype == np.float32
    np.testing.assert_allclose(fitted.sparsify().predict_proba(single), expected, atol=1e-5)
    np.testing.assert_allclose(fitted.fit(single, Y).predict_proba(single), expected, atol=1e-3)


def test_a_warm_start_in_other_units_gives_the_cold_fit():
    features, labels = load_breast_cancer(return_X_y=True)
    warm = LogisticRegression(warm_start=True).fit(StandardScaler().fit_transform(features), labels)
    assert (warm.fit(features, labels).coef_ == LogisticRegression().fit(features, labels).coef_).all()
