"""`success` is never true away from the optimum, however the data are scaled, shifted or repeated."""

import json
import tracemalloc

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse as sp
from scipy.special import softmax
from sklearn.datasets import load_digits

import trackopt as to
from trackopt._linear import automatic, working_sets

KINDS = ("plain", "scaled", "collinear", "repeated", "offset", "separable", "outlier", "one-hot")


def drawn(seed, shapes=((12, 30), (40, 5), (200, 8), (60, 25))):
    """The arguments of a `LinearModel`."""
    random = np.random.default_rng(seed)
    kind, loss = KINDS[seed % len(KINDS)], ("squared", "logistic", "softmax")[seed // len(KINDS) % 3]
    n, d = random.choice(shapes)
    X = random.normal(size=(n, d))
    scores = X @ random.normal(size=(d, 3)) / d**0.5 + (kind != "separable") * random.normal(size=(n, 3))
    y = {"squared": scores[:, 0], "logistic": scores[:, 0] > scores[:, 1], "softmax": scores.argmax(axis=1)}[loss]
    if loss == "squared":
        y = (y + random.choice([0, 1e4])) * 10.0 ** random.integers(-4, 5)
    if kind == "scaled":
        X *= 10 ** random.uniform(-7, 7, d)
    elif kind == "collinear":
        X = X * np.geomspace(1, 10 ** -random.uniform(2, 8), d) @ np.linalg.qr(random.normal(size=(d, d))).Q
    elif kind == "repeated":
        X[:, 1], X[:, 2], X[0] = X[:, 0], 0.1, X[1]
    elif kind == "offset":
        X += 10 ** random.uniform(0, 9, d)
    elif kind == "outlier":
        X[random.integers(n), random.integers(d)] = 10 ** random.uniform(4, 11)
    elif kind == "one-hot":
        X = np.eye(d)[X.argmax(axis=1)]
    l2, l1 = 10 ** random.uniform(-7, -1, 2) * random.choice([(0, 0), (0, 0), (1, 0), (0, 1), (1, 1)])
    weights = 10 ** random.uniform(-2, 2, n) * (np.arange(n) != 3) if random.random() < 0.3 else np.ones(n)
    options = {"intercept": random.random() < 0.8, "n_classes": {"logistic": 2, "softmax": 3}.get(loss)}
    return {"X": X, "y": y, "loss": loss, "l2": l2, "l1": l1, "sample_weight": weights, **options}


def losses_and_residuals(loss, z, y):
    if loss == "squared":
        return (z[:, 0] - y) ** 2 / 2, z - y[:, None]
    z = np.c_[0 * z, z] if loss == "logistic" else z
    is_true = y[:, None] == np.arange(z.shape[1])
    residuals = softmax(z, axis=1) - is_true
    return np.logaddexp.reduce(z - z[is_true][:, None], axis=1), residuals[:, loss == "logistic" :]


def objective(given, coef, intercept):
    """In extended precision."""
    coef = np.atleast_2d(coef).astype(np.longdouble)
    losses = losses_and_residuals(given["loss"], given["X"] @ coef.T + intercept, given["y"])[0]
    penalty = given["l2"] / 2 * (coef**2).sum() + given["l1"] * abs(coef).sum()
    return float(np.average(losses, weights=given["sample_weight"]) + penalty)


def least_by_scipy(given, start):
    """L-BFGS-B from a start, in units that an outlier does not set, and without L1 in whitened axes too."""
    X, y, l1, l2, shares = given["X"], given["y"], given["l1"], given["l2"], given["sample_weight"]
    shares, first = shares / shares.sum(), np.atleast_2d(start["coef"]).astype(np.float64)
    z = (X @ first.T.astype(np.longdouble) + start["intercept"]).astype(np.float64)
    centre, size = np.median(X, axis=0) * given["intercept"], objective(given, first, start["intercept"]) or 1.0
    spread = np.quantile(abs(X - centre), 0.8, axis=0)
    all_axes = [np.diag(1 / np.where(spread > 0, spread, 1))]
    if not l1:
        _, values, right = np.linalg.svd((X - centre) @ all_axes[0], full_matrices=False)
        is_real = values > 1e-12 * values[0]
        all_axes.append(all_axes[0] @ right[is_real].T / values[is_real] * len(X) ** 0.5)
    # With L1 each weight keeps a sign: its own, or the one that lowers the loss.
    pull = -(shares * losses_and_residuals(given["loss"], z, y)[1].T) @ (X - centre)
    signs = np.where(first != 0, np.sign(first), np.where(pull > 0, 1, -1))
    least, unit = np.inf, size**0.5 if given["loss"] == "squared" else 1.0
    for axes in all_axes:
        Z, shape = (X - centre) @ axes, (len(first), axes.shape[1] + 1)

        def value_and_gradient(flat, Z=Z, axes=axes, shape=shape):
            step = unit * flat.reshape(shape)
            coef = first + step[:, :-1] @ axes.T
            losses, r = losses_and_residuals(
                given["loss"], z + Z @ step[:, :-1].T + given["intercept"] * step[:, -1], y
            )
            gradient = np.c_[(shares * r.T) @ Z + (l2 * coef + l1 * signs) @ axes, given["intercept"] * shares @ r]
            value = shares @ losses + l2 / 2 * (coef**2).sum() + l1 * (signs * coef).sum()
            return value / size, gradient.ravel() * unit / size

        bounds = None
        if l1:
            edge, free = -first / axes.diagonal() / unit, np.full((len(first), 1), np.inf)
            lower, upper = (
                np.c_[np.where(signs > 0, edge, -np.inf), -free],
                np.c_[np.where(signs < 0, edge, np.inf), free],
            )
            bounds = scipy.optimize.Bounds(lower.ravel(), upper.ravel())
        options = {"ftol": 0, "gtol": 1e-12, "maxfun": 300}
        found = scipy.optimize.minimize(
            value_and_gradient, np.zeros(shape).ravel(), jac=True, method="L-BFGS-B", bounds=bounds, options=options
        )
        step = unit * found.x.reshape(shape).astype(np.longdouble)
        change = step[:, :-1] @ axes.T
        intercept = start["intercept"] + given["intercept"] * step[:, -1] - change @ centre
        least = min(least, objective(given, first + change, intercept))
    return least


def excess(given, result):
    """How far the result is above what SciPy finds, relatively. A least value of 0 is met within rounding."""
    zeros = {name: 0 * array for name, array in result.x.items()}
    value, least = objective(given, **result.x), min(least_by_scipy(given, start) for start in (result.x, zeros))
    return 0.0 if value <= 1e-13 * objective(given, **zeros) else value / least - 1


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("first", [0, *[pytest.param(first, marks=pytest.mark.slow) for first in range(48, 480, 48)]])
def test_success_is_true_only_at_the_optimum(first):
    successes = 0
    for seed in range(first, first + 48):
        given = drawn(seed)
        form = sp.csr_array if seed % 5 == 0 else np.asarray
        model = to.LinearModel(**{**given, "X": form(given["X"])})
        direct, by_saga = to.minimize(model), to.minimize(model, batch_size=1, epochs=300)
        assert all(excess(given, result) <= 1e-6 for result in (direct, by_saga) if result.success), seed
        successes += direct.success
    assert successes >= 44


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "seed", [seed if seed < 16 else pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 24)]
)
def test_tall_data_that_a_sample_starts_and_certifies(seed):
    given = drawn(seed, [(7000, 3)]) | {"l1": 0.0}
    result = to.minimize(to.LinearModel(**given))
    assert result.success and excess(given, result) <= 1e-6


RANDOM = np.random.default_rng(0)
DURATIONS, STARTS, TIMES = RANDOM.uniform(1, 40, 300), 1.7e9 + RANDOM.uniform(0, 3e7, 300), np.linspace(1, 20, 300)


@pytest.mark.parametrize("batch_size", [None, 1])
@pytest.mark.parametrize(
    ("X", "y", "same_span"),
    [
        (np.c_[STARTS, STARTS + DURATIONS], DURATIONS, np.c_[STARTS - 1.7e9, STARTS + DURATIONS - STARTS]),
        (TIMES[:, None] ** np.arange(1, 9), np.sin(TIMES / 2), np.polynomial.legendre.legvander(TIMES / 10 - 1, 8)),
    ],
    ids=["start and end times", "a polynomial"],
)
def test_nearly_collinear_least_squares(X, y, same_span, batch_size):
    y, basis = y + np.random.default_rng(1).normal(size=300) / 10, np.c_[same_span, np.ones(300)]
    least = np.mean((basis @ np.linalg.lstsq(basis, y)[0] - y) ** 2) / 2
    result = to.minimize(to.LinearModel(X, y, "squared"), batch_size=batch_size, epochs=200)
    assert result.success == (result.fun == pytest.approx(least, rel=1e-6)) and (result.success or batch_size)


@pytest.mark.parametrize("batch_size", [None, 1])
@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
def test_a_constant_column_gets_no_coefficient(form, batch_size):
    X = np.c_[np.full(50_000, 0.1), np.random.default_rng(0).normal(size=(50_000, 2))]
    result = to.minimize(to.LinearModel(form(X[:, :2]), X[:, 1] + X[:, 2], "squared"), batch_size=batch_size)
    assert result.success and result.x["coef"][0] == 0


@pytest.mark.parametrize("shape", [(100, 30), (30, 100)])
def test_the_columns_units_change_nothing(shape):
    random = np.random.default_rng(0)
    X, y, scales = random.normal(size=shape), random.normal(size=shape[0]), 10 ** random.uniform(-6, 6, shape[1])
    plain, scaled = (to.minimize(to.LinearModel(own, y, "squared")) for own in (X, X * scales))
    assert plain.success and scaled.success and plain.epochs == scaled.epochs
    np.testing.assert_allclose(scaled.x["coef"] * scales, plain.x["coef"], atol=1e-9)


def test_a_wide_lasso_has_fewer_weights_than_samples():
    random = np.random.default_rng(0)
    X = random.normal(size=(64, 6829)) + random.normal(size=(64, 1))
    result = to.minimize(to.LinearModel(X, X[:, :9].sum(axis=1) + random.normal(size=64), "squared", l1=1e-3))
    assert result.success and result.method == "working sets" and np.count_nonzero(result.x["coef"]) < 64


def test_saga_takes_over_from_a_working_set_that_grows_too_large(monkeypatch):
    random = np.random.default_rng(0)
    model = to.LinearModel(random.normal(size=(300, 80)), random.normal(size=300), "squared", l1=1e-3)
    expected = to.minimize(model)
    monkeypatch.setattr(working_sets, "MOST_WEIGHTS", 40)
    result = to.minimize(model)
    assert result.success and result.method == "saga" and result.fun == pytest.approx(expected.fun, rel=1e-6)


def test_data_that_change_under_the_model_are_refused():
    X = np.random.default_rng(0).normal(size=(3000, 4))
    model, first = to.LinearModel(X, X[:, 0] > 0, l2=0.1), X.copy()
    for changed in (first[::-1], first[:, ::-1], np.where(first == first[7, 2], 0, first)):
        X[:] = changed
        with pytest.raises(ValueError, match="X has changed"):
            to.minimize(model)
    X[:] = first
    assert json.dumps(to.minimize(model).success) == "true"


def test_float32_is_not_copied_and_gives_float32():
    X = np.random.default_rng(0).standard_normal((40_000, 100), np.float32)
    tracemalloc.start()
    result = to.minimize(to.LinearModel(X, X[:, 0] > X[:, 1], l2=1e-2))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.success and result.x["coef"].dtype == np.float32 and peak < X.nbytes / 2


def test_an_optimum_that_float32_cannot_hold_is_no_success():
    X = (1e7 + np.random.default_rng(0).integers(0, 9, (100, 3))).astype(np.float32)
    result = to.minimize(to.LinearModel(X, (X - 1e7) @ [0.3, 0.7, 0.1] + np.arange(100) % 2 / 100, "squared"))
    assert not result.success and "float32 cannot hold" in result.message


@pytest.mark.parametrize("rows", [600, 1500])
def test_separable_digits_with_rare_pixels(rows):
    X, y = load_digits(return_X_y=True)
    result = to.minimize(to.LinearModel(X[:rows], y[:rows], "softmax"))
    assert result.success and result.fun < 1e-12 and abs(result.x["coef"]).max() < 1e6


@pytest.mark.parametrize("loss", ["logistic", "softmax"])
def test_a_code_for_missing_values(loss):
    for seed in range(10):
        random = np.random.default_rng(seed)
        X, y = random.integers(0, 100, (1000, 2)), random.integers(2 + (loss == "softmax"), size=1000)
        X[:5, 0], y[:5] = 999_999_999, 0
        assert to.minimize(to.LinearModel(X, y, loss, l2=1e-3)).success, seed


@pytest.mark.parametrize("near_entering", [0.7, 0.999])
def test_sparse_features_that_saga_sets_aside_can_come_back(near_entering, monkeypatch):
    monkeypatch.setattr(automatic, "NEAR_ENTERING", near_entering)
    monkeypatch.setattr(automatic, "VISITS_A_ROUND", 1)
    X = sp.csr_array(sp.random(300, 2000, density=0.02, random_state=0))
    model = to.LinearModel(X, X[:, :50].sum(axis=1) > 0.4, l1=3e-4)
    result = to.minimize(model, batch_size=1)
    assert result.success and result.fun == pytest.approx(to.minimize(model).fun, rel=1e-6)
