"""`LinearModel` under `minimize`: its optimum, its native loop and its data."""

import _thread
import threading
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.sparse as sp
from sklearn import linear_model
from sklearn.datasets import load_breast_cancer

import trackopt as to
from tests.cuda import host
from tests.support import user_rules
from tests.support.backend import assert_same_change, values
from trackopt._linear import epoch, fit, native
from trackopt._linear.walk import Walk
from trackopt.testing import installed_libraries

N, D = 150, 19  # a vector of features, and a tail
_random = np.random.default_rng(0)
X = _random.integers(-4, 9, (N, D)) * (_random.random((N, D)) < 0.4) / 4
X[:, 3] = X[7] = 0
_scores = X[:, :3] + _random.normal(size=(N, 3)) / 2
Y = {"squared": _scores[:, 0] + 3, "logistic": _scores[:, 0] > 0.3, "softmax": _scores.argmax(axis=1)}
UNEVEN = 10 ** _random.uniform(0, 3, N)
TIGHTEST = 1e-16  # the weights' error is about the root of the objective's
FORMS = {"dense": np.asarray, "sparse": sp.csr_array}


def model(loss="logistic", l2=0.01, l1=0.0, form="dense", **options):
    return to.LinearModel(FORMS[form](X), Y[loss], loss, l2, l1, **options)


def joined(x):
    return np.concatenate([values(x["coef"]).ravel(), values(x["intercept"]).ravel()])


@cache
def scikit_learns(loss, l2, l1, intercept, rows=N):
    options = {"l1_ratio": l1 / (l1 + l2), "fit_intercept": intercept, "tol": 1e-12, "max_iter": 10**5}
    if loss == "squared":
        fitted = linear_model.ElasticNet(l1 + l2, **options)
    else:
        fitted = linear_model.LogisticRegression(C=1 / (rows * (l1 + l2)), solver="saga", random_state=0, **options)
        fitted.set_params(**{"penalty": "elasticnet"} if fitted.get_params().get("penalty") == "l2" else {})
    fitted.fit(X[:rows], Y[loss][:rows])
    return joined({"coef": fitted.coef_, "intercept": np.resize(fitted.intercept_, 3 if loss == "softmax" else 1)})


@pytest.mark.filterwarnings("ignore:.*(Coordinate descent|did not converge)")
@pytest.mark.parametrize("loss", Y)
@pytest.mark.parametrize(("l2", "l1"), [(0.02, 0), (0, 0.02), (0.01, 0.02)])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("batch_size", [None, 1], ids=["direct", "saga"])
def test_the_optimum_and_its_zeros_are_scikit_learns(loss, l2, l1, form, intercept, batch_size):
    problem = model(loss, l2, l1, form, intercept=intercept)
    result = to.minimize(problem, batch_size=batch_size, tol=TIGHTEST)
    expected = scikit_learns(loss, l2, l1, intercept)
    assert result.success and result.fun == pytest.approx(problem.objective(result.x))
    assert result.method == ("saga" if batch_size else "working sets" if l1 else "newton")
    np.testing.assert_allclose(joined(result.x), expected, atol=1e-7)
    assert ((joined(result.x) == 0) == (expected == 0)).all()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("loss", ["logistic", "softmax"])
def test_weights_from_1_to_1000(loss, form):
    fitted = linear_model.LogisticRegression(C=100 / UNEVEN.sum(), solver="newton-cg", tol=1e-13)
    result = to.minimize(model(loss, form=form, sample_weight=UNEVEN), tol=TIGHTEST)
    np.testing.assert_allclose(result.x["coef"], fitted.fit(X, Y[loss], UNEVEN).coef_.squeeze(), atol=1e-7)


@pytest.mark.parametrize("form", FORMS)
def test_unscaled_real_data(form):
    features, labels = load_breast_cancer(return_X_y=True)
    fitted = linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-14).fit(features, labels)
    result = to.minimize(to.LinearModel(FORMS[form](features), labels, l2=1 / len(labels)))
    assert result.success and abs(result.x["coef"] - fitted.coef_[0]).max() < 1e-3


@pytest.mark.parametrize(("x_scale", "x_shift", "y_scale"), [(1e-9, 0, 1), (1e9, 0, 1), (1, 1e6, 1), (1, 0, 1e-9)])
def test_success_does_not_depend_on_units(x_scale, x_shift, y_scale):
    result = to.minimize(to.LinearModel(X * x_scale + x_shift, Y["squared"] * y_scale, "squared"))
    expected = np.linalg.lstsq(np.c_[X, np.ones(N)], Y["squared"])[0][:-1]
    assert result.success
    np.testing.assert_allclose(result.x["coef"] * x_scale / y_scale, expected, atol=1e-5)


@pytest.mark.parametrize("value", [1e5, 9999999, 999999999])
@pytest.mark.parametrize("form", FORMS)
def test_one_huge_value_whose_loss_is_flat_hides_nothing(value, form):
    row = Y["logistic"].argmax()
    fitted = linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-12)
    fitted.fit(np.delete(X, row, 0), np.delete(Y["logistic"], row))
    result = to.minimize(to.LinearModel(FORMS[form](edited(X, (row, 0), value)), Y["logistic"], l2=1 / N))
    assert result.success and abs(result.x["coef"] - fitted.coef_[0]).max() < 1e-4


@pytest.mark.parametrize("loss", Y)
def test_the_gradient_is_the_objectives(loss):
    problem = model(loss, sample_weight=UNEVEN)
    like = to.minimize(problem, epochs=0).x

    def tree(x):
        return {
            "coef": x[: like["coef"].size].reshape(like["coef"].shape),
            "intercept": x[like["coef"].size :].squeeze(),
        }

    x = _random.normal(size=len(joined(like)))
    assert (
        scipy.optimize.check_grad(lambda x: problem.objective(tree(x)), lambda x: joined(problem.grad(tree(x))), x)
        < 1e-5
    )


@dataclass(frozen=True)
class OwnPair(to.Rule):
    lr: float = 0.05

    slots, second_gradient = ("anchor",), "previous"

    def update(self, xp, k, x, g, s):
        s.anchor = x
        return x - k.lr * (2 * g[0] - g[1])


NATIVE = [
    to.SGD(lambda count: 0.1 / (1 + count / 99), 0.5),
    to.RAT(0.01),
    to.AdEMAMix(0.01, beta3_warmup=30),
    to.Bayes(smoothness=3, variance=1),
    to.Bayes(0.02, smoothness=3, variance={"coef": 1.0, "intercept": 2.0}),
    to.AutoBayes(0.01, precondition=True),
    to.Averaged(to.SVRG(0.05)),
    to.ScheduleFree(to.SGD(0.05)),
    to.SPIDER(0.05, 0.3),
    to.STORM(),
    to.SAG(rule=to.Adam(0.001)),
    to.SAGA(0.05),
    user_rules.EveryOperation(),
    OwnPair(),
]


@pytest.mark.parametrize("rule", NATIVE, ids=lambda rule: rule._name())
@pytest.mark.parametrize(("loss", "batch_size", "form"), [("softmax", 1, "dense"), ("logistic", 7, "sparse")])
def test_the_native_loop_takes_the_steps_of_step(rule, loss, batch_size, form, monkeypatch):
    form = "dense" if type(rule) is to.SAGA else form  # its sparse steps are others
    problem = to.LinearModel(FORMS[form](X[:40]), Y[loss][:40], loss, 0.1, sample_weight=UNEVEN[:40] ** 0.2)
    found = to.minimize(problem, optimizer=rule, batch_size=batch_size, epochs=2)
    monkeypatch.setattr(fit, "walk_for", Walk)
    expected = to.minimize(problem, optimizer=rule, batch_size=batch_size, epochs=2)
    assert (found.backend, expected.backend, found.nit) == ("llvm", "step", expected.nit)
    assert_same_change(joined(found.x), joined(expected.x), 0, 1e-9)


@pytest.mark.parametrize("rule", [to.Adam(0.01), to.SARAH(rule=to.NAT(0.01)), to.MARS(), to.Guarded(to.SGD(0.1), 0.2)])
def test_a_model_runs_as_its_grad_does(rule):
    problem = model("softmax", sample_weight=UNEVEN)
    found = to.minimize(problem, optimizer=rule, epochs=3)
    zeros = {"coef": np.zeros((3, D)), "intercept": np.zeros(3)}
    expected = to.minimize(problem.grad, zeros, n_samples=N, optimizer=rule, epochs=3)
    assert_same_change(joined(found.x), joined(expected.x), 0, 1e-9)
    assert found.backend.startswith("step: it ") == isinstance(rule, to.MARS | to.Guarded)


@pytest.mark.parametrize("rule", [None, to.SAGA(0.05), to.SVRG(0.05), to.SARAH(0.02)], ids=str)
@pytest.mark.parametrize(("form", "batch_size"), [("sparse", 1), ("sparse", 4), ("dense", 4)])
def test_l1_under_each_estimator(rule, form, batch_size):
    x0 = {"coef": np.ones((3, D)), "intercept": np.zeros(3)}
    result = to.minimize(model("softmax", 0.01, 0.02, form), x0, optimizer=rule, batch_size=batch_size, tol=1e-14)
    expected = scikit_learns("softmax", 0.01, 0.02, True)
    np.testing.assert_allclose(joined(result.x), expected, atol=1e-6)
    assert result.success and ((joined(result.x) == 0) == (expected == 0)).all()


@pytest.mark.parametrize("kind", [to.SAGA, to.SVRG])
def test_a_sparse_step_visits_only_its_own_features(kind):
    problem = model(l1=0.001, form="sparse")
    run = fit.WithRule(fit.Report(problem, problem._problem(), 0), np.ones((1, D + 1)), None, kind(0.1), 1, 0)
    draw = run.batches.epoch().part(0, 1)
    _, x = run.walk.run(run.state, run.x, draw)
    assert ((x["coef"] != 1) == (X[draw.samples[0]] != 0))[X.any(axis=0)].all()
    assert run.walk.table.size == N * (kind is to.SAGA)


@pytest.mark.parametrize(
    "library",
    [
        pytest.param(own, marks=[pytest.mark.slow] * (own.name == "cupy" and host.is_needed()))
        for own in installed_libraries()
    ],
    ids=lambda library: library.name,
)
@pytest.mark.parametrize(
    ("rows", "l1", "method"), [(N, 0.02, "working sets"), (N, 0.02, "saga"), (N, 0, "newton"), (12, 0, "row span")]
)
def test_every_library_finds_the_optimum(library, rows, l1, method):
    with library.precision("float64"):
        problem = to.LinearModel(library.array(X[:rows]), Y["softmax"][:rows], "softmax", 0.01, l1)
        result = to.minimize(problem, batch_size=50 if method == "saga" else None, tol=1e-12)
    assert result.success and result.method == method and library.adapter.owns(result.x["coef"])
    np.testing.assert_allclose(joined(result.x), scikit_learns("softmax", 0.01, l1, True, rows), atol=1e-4)


def test_a_callback_sees_every_epoch_and_changes_nothing():
    seen, settings = [], {"epochs": 200, "tol": 0, "batch_size": 1}
    watched = to.minimize(model(), **settings, callback=lambda result: seen.append(result.epochs))
    assert seen == list(range(1, 201)) and not watched.success and "after 200 epochs" in watched.message
    np.testing.assert_allclose(joined(watched.x), joined(to.minimize(model(), **settings).x), atol=1e-12)
    assert to.minimize(model(), watched.x).epochs == 0


@pytest.mark.parametrize("l1", [0, 0.01])
def test_a_callback_sees_every_iteration_and_changes_nothing(l1):
    seen = []
    watched = to.minimize(model(l1=l1), callback=seen.append)
    assert [own.epochs for own in seen] == list(range(1, watched.epochs + 1)) and watched.success
    assert all(own.fun - own.gap <= watched.fun <= own.fun for own in seen)
    assert (joined(watched.x) == joined(to.minimize(model(l1=l1)).x)).all()


def test_a_callback_has_the_users_own_floating_point_settings():
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        to.minimize(model(), callback=lambda result: np.ones(1) / 0)


def test_a_frozen_intercept_under_l1():
    rule = to.SAGA(rule=to.Routed({"coef": to.SGD(0.1), "intercept": None}, lambda path, x: path))
    result = to.minimize(model(l1=0.02), optimizer=rule, epochs=3)
    assert result.x["intercept"] == 0 and result.x["coef"].any() and not result.success


def test_a_divergence_ends_at_a_finite_point():
    result = to.minimize(model("squared"), optimizer=to.SGD(1e3), batch_size=1)
    assert not result.success and "diverged" in result.message and np.isfinite(joined(result.x)).all()


def test_a_field_that_changes_and_numbers_that_cannot_be_traced():
    @dataclass(frozen=True)
    class Switched(to.Rule):
        lr: float
        options: dict

        def scalars(self, xp, k):
            k.step = k.lr * self.options["on"] * (self.options["always"] or bool(k.t > 0))

        def update(self, xp, k, x, g, s):
            return x - k.step * g

    for always in (True, False):
        rule = Switched(0.1, {"on": 1.0, "always": always})
        result = to.minimize(
            model(), optimizer=rule, epochs=3, callback=lambda _, rule=rule: rule.options.update(on=0.0)
        )
        assert (result.backend == "llvm") == always
        assert_same_change(joined(result.x), joined(to.minimize(model(), optimizer=to.SGD(0.1), epochs=1).x), 0)


def test_an_interrupt_is_seen_within_an_epoch_and_new_numbers_compile_nothing(monkeypatch):
    calls, compiled = [], epoch.compiled
    expected = to.minimize(model(), optimizer=to.Adam(0.1), batch_size=1, epochs=1)
    monkeypatch.setattr(epoch.jit, "compile_function", None)
    monkeypatch.setattr(native, "_VISITS_A_CALL", 300)
    assert (joined(to.minimize(model(), optimizer=to.Adam(0.1), batch_size=1, epochs=1).x) == joined(expected.x)).all()
    assert threading.current_thread() is threading.main_thread()
    monkeypatch.setattr(
        epoch, "compiled", lambda own: lambda given: (calls.append(compiled(own)(given)), _thread.interrupt_main())
    )
    with pytest.raises(KeyboardInterrupt):
        to.minimize(model(l2=0.3), optimizer=replace(to.Adam(0.2), eps=0.1), batch_size=1)
    assert len(calls) == 1


def untidy():
    """Unsorted, with repeats and explicit zeros."""
    rows = [np.r_[np.flatnonzero(row)[::-1], np.flatnonzero(row), 3] for row in X]
    halves = np.concatenate([row[own] / 2 for row, own in zip(X, rows, strict=True)])
    return sp.csr_matrix((halves, np.concatenate(rows), np.cumsum([0, *map(len, rows)])), X.shape)


@pytest.mark.filterwarnings("ignore:Constructing a DIA")
def test_ordinary_data_in_any_form():
    def solved(features, y=Y["logistic"]):
        return joined(to.minimize(to.LinearModel(features, y, l2=0.01, l1=0.01)).x).tolist()

    frame = pd.DataFrame(X).astype({0: "Float64", 3: int})
    for features in (frame, X.tolist(), np.asfortranarray(X), X.astype(">f8"), np.repeat(X, 2, 1)[:, ::2]):
        assert solved(features) == solved(X)
    assert solved(X.astype(np.float32)) == pytest.approx(solved(X), abs=1e-7)
    assert solved((4 * X).astype(np.int8)) == solved(4 * X)
    for y in (pd.Series(Y["logistic"]), 2 * Y["logistic"] - 1, Y["logistic"][:, None], Y["logistic"].tolist()):
        assert solved(X, y) == solved(X)
    messy = untidy()
    kinds = (sp.csc_matrix, sp.coo_array, sp.lil_array, sp.dok_array, sp.bsr_array, sp.dia_array)
    for features in (messy, messy.tocoo(), *[kind(X) for kind in kinds]):
        assert solved(features) == solved(sp.csr_array(X))
        assert solved(features.astype(np.float32)) == solved(sp.csr_array(X, dtype=np.float32))
    assert (messy.indices == untidy().indices).all()


def test_a_weight_counts_as_repeats():
    counts = np.arange(N) % 3
    repeated = to.LinearModel(X.repeat(counts, 0), Y["logistic"].repeat(counts), l2=0.01)
    ends = [joined(to.minimize(problem, tol=TIGHTEST).x) for problem in (model(sample_weight=counts), repeated)]
    np.testing.assert_allclose(*ends, atol=1e-9)


@pytest.mark.parametrize(
    "features", [np.zeros((4, 2)), sp.csr_array((4, 2)), np.ones((1, 1))], ids=["zeros", "empty", "one"]
)
@pytest.mark.parametrize("intercept", [True, False])
def test_data_with_nothing_to_learn(features, intercept):
    result = to.minimize(to.LinearModel(features, np.full(features.shape[0], 2), "squared", intercept=intercept))
    assert result.success and result.fun == pytest.approx(0 if intercept or features.shape[0] == 1 else 2, abs=1e-9)


def edited(array, place, value):
    array = np.array(array, float)
    array[place] = value
    return array


def without_values(indptr):
    matrix = sp.csr_array((len(indptr) - 1, 3))
    matrix.indptr[:] = indptr
    return matrix


def out_of_range(kind, name):
    matrix = kind(X)
    getattr(matrix, name)[5] = 10**6
    return matrix


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"X": edited(X, (4, 2), np.nan)}, "X has NaN.* in row 4, column 2"),
        ({"X": sp.csr_array(edited(X, (8, 0), -np.inf))}, "X has NaN.* in row 8, column 0"),
        ({"X": out_of_range(sp.csr_array, "indices")}, "indices out of range"),
        ({"X": out_of_range(sp.csc_array, "indptr")}, "indices out of range"),
        ({"X": out_of_range(sp.coo_array, "row")}, "indices out of range"),
        ({"X": without_values([0, 10**8, 0, 0, 0])}, "indptr must not fall"),
        ({"y": Y["softmax"], "loss": "softmax", "n_classes": 2}, "but n_classes is 2"),
        ({"n_classes": 3}, "cannot have n_classes=3"),
        ({"X": X[0]}, "a row for each sample"),
        ({"X": X[:0]}, "a row for each sample"),
        ({"X": X + 0j}, "X must hold real numbers"),
        ({"X": pd.DataFrame({"a": ["x"] * N})}, "X must hold real numbers"),
        ({"X": np.ma.masked_equal(X, 1)}, "masked"),
        ({"y": Y["logistic"][1:]}, "y must have one value for each of X's 150 rows"),
        ({"y": edited(Y["logistic"], 9, np.nan)}, r"y\[9\] is nan"),
        ({"y": edited(Y["logistic"], 9, 2)}, r"y\[9\] is 2, but the labels"),
        ({"y": edited(Y["softmax"], 9, 0.5), "loss": "softmax"}, r"y\[9\] is 0.5"),
        ({"y": edited(Y["softmax"], 9, 1e12), "loss": "softmax"}, "no sample of class 3"),
        ({"y": np.ones(N)}, "no sample of class 0"),
        ({"sample_weight": edited(UNEVEN, 2, -1)}, r"sample_weight\[2\] is -1"),
        ({"sample_weight": np.zeros(N)}, "every sample_weight is zero"),
        ({"loss": "hinge"}, "loss must be"),
        ({"l1": -1}, "l1 must be"),
    ],
)
def test_bad_data_is_refused_by_name(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        to.LinearModel(**{"X": X, "y": Y["logistic"], **options})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": to.Adam()}, "Adam cannot fit an l1"),
        ({"optimizer": to.Proximal(to.SGD(), 0.1)}, "give l1 to the LinearModel"),
        ({"x0": np.zeros(D)}, "x0 must be a dict"),
        ({"x0": {"coef": np.full(D, np.nan), "intercept": 0}}, "not finite"),
        ({"bounds": (0, 1)}, "takes no bounds"),
    ],
)
def test_refusals_of_minimize(options, message):
    with pytest.raises(ValueError, match=message):
        to.minimize(model(l1=0.1), **options)
