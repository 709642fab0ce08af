"""`minimize` and `estimate_constants`."""

import numpy as np
import pytest
import scipy.optimize
import scipy.special
import torch
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import Lasso, LogisticRegression

import trackopt as to
from tests.support.backend import values
from trackopt.testing import installed_libraries
from trackopt.testing._catalogue import catalogue

_random = np.random.default_rng(0)
A, B = _random.normal(size=(100, 4)), _random.normal(size=100)
SOLUTION = np.linalg.lstsq(A, B)[0]
CONVERGENT = (to.SVRG, to.SARAH, to.SAG, to.SAGA)


def grad(x, indices):
    return A[indices].T @ (A[indices] @ x - B[indices]) / len(indices)


def run(rule, gradient=grad, x0=None, **options):
    return to.minimize(gradient, np.zeros(4) if x0 is None else x0, n_samples=100, optimizer=rule, **options)


@pytest.mark.parametrize("kind", CONVERGENT)
def test_least_squares_to_rounding_with_a_ragged_batch(kind):
    result = run(kind(0.2), tol=1e-14, epochs=400)
    assert result.success
    assert abs(result.x - SOLUTION).max() < 1e-13


@pytest.mark.parametrize("kind", CONVERGENT)
def test_scikit_learns_logistic_regression(kind):
    features, labels = load_breast_cancer(return_X_y=True)
    features, n, penalty = (features - features.mean(axis=0)) / features.std(axis=0), len(labels), 0.05
    fitted = LogisticRegression(C=1 / (n * penalty), solver="newton-cholesky", tol=1e-14).fit(features, labels)

    def gradient(x, indices):
        errors = scipy.special.expit(features[indices] @ x["w"] + x["b"]) - labels[indices]
        return {"w": features[indices].T @ errors / len(indices) + penalty * x["w"], "b": errors.mean()}

    x0 = {"w": np.zeros(30), "b": np.zeros(())}
    result = to.minimize(gradient, x0, n_samples=n, optimizer=kind(0.2), batch_size=32, epochs=300, tol=1e-8)
    assert n % 32 and result.success
    assert abs(result.x["w"] - fitted.coef_[0]).max() < 1e-6
    assert abs(result.x["b"] - fitted.intercept_[0]) < 1e-6


@pytest.mark.parametrize(
    "name", [name for name, case in catalogue().items() if case.params is None and name != "Proximal"]
)
def test_every_rule_runs_and_success_is_honest(name):
    result = run(catalogue()[name].rule, x0=np.ones(4), epochs=5)
    norm = np.linalg.norm(grad(result.x, np.arange(100)))
    assert result.grad_norm == pytest.approx(norm)
    assert norm < np.linalg.norm(grad(np.ones(4), np.arange(100)))
    assert (result.success, result.nit, result.epochs) == (False, 20, 5)
    assert "after 5 epochs" in result.message


@pytest.mark.parametrize("library", installed_libraries(), ids=lambda library: library.name)
@pytest.mark.parametrize("rule", [to.SAGA(0.2), to.SVRG(rule=to.AdaTrack(0.01))], ids=["SAGA", "SVRG"])
def test_every_library_gives_the_same_run(library, rule):
    with library.precision("float64"):
        result = run(
            rule, lambda x, i: library.array(grad(values(x), i)), library.array(np.zeros(4)), epochs=3, bounds=(0, None)
        )
        assert library.adapter.owns(result.x)
        np.testing.assert_allclose(values(result.x), run(rule, epochs=3, bounds=(0, None)).x, rtol=0, atol=1e-13)


def test_a_gradient_function_may_use_autograd():
    def gradient(x, indices):
        x = x.detach().requires_grad_()
        return torch.autograd.grad((torch.tensor(A)[indices] @ x - torch.tensor(B)[indices]).square().mean() / 2, x)[0]

    result = run(to.SAGA(0.2), gradient, torch.zeros(4, dtype=torch.float64, requires_grad=True), epochs=200)
    assert result.success and not result.x.requires_grad


@pytest.mark.parametrize("rule", [to.SVRG(0.1), to.SARAH(0.1), to.IGT(0.1)], ids=lambda rule: rule._name())
def test_a_gradient_function_may_call_backward(rule):
    def gradient(x, indices):
        x.requires_grad_().grad = None
        ((torch.tensor(A)[indices] @ x - torch.tensor(B)[indices]).square().mean() / 2).backward()
        return x.grad

    result = run(rule, gradient, torch.zeros(4, dtype=torch.float64), epochs=3)
    np.testing.assert_allclose(result.x.detach(), run(rule, epochs=3).x, rtol=1e-10)


def test_a_step_draws_one_batch_and_an_epoch_every_sample():
    calls = []
    result = run(to.SARAH(0.1), lambda x, indices: calls.append(indices) or grad(x, indices), epochs=1)
    assert result.njev == len(calls) == 4 + 2 * 4 + 4
    assert all((g == h).all() for g, h in zip(calls[4:12:2], calls[5:12:2], strict=True))
    assert sorted(np.concatenate(calls[4:12:2])) == list(range(100))


def test_every_sample_has_the_same_weight():
    result = run(to.SGD(1.0), lambda x, indices: A[indices].mean(axis=0), epochs=1)
    np.testing.assert_allclose(result.x, -4 * A.mean(axis=0))


@pytest.mark.parametrize("n", [3, 32, 33, 64, 65])
@pytest.mark.parametrize("kind", [to.SVRG, to.SARAH, to.SGD])
def test_a_short_batch_lengthens_no_step(kind, n):
    centres = np.linspace(-1, 1, n) * (kind is not to.SGD)

    def gradient(x, indices):
        return x - centres[indices].mean()

    assert to.minimize(gradient, np.ones(1), n_samples=n, optimizer=kind(1.5), batch_size=min(32, n - 1)).success


@pytest.mark.parametrize(
    "rule", [to.Guarded(to.SAGA(0.2), 0.1), to.SAGA(rule=to.Routed({0: to.Guarded(to.SGD(0.2))}, lambda *_: 0))]
)
def test_a_skipped_step_stays_out_of_the_table(rule):
    calls = []
    result = run(
        rule, lambda x, i: calls.append(0) or grad(x, i) * (np.nan if len(calls) in (6, 15) else 1), epochs=400
    )
    assert result.success and abs(result.x - SOLUTION).max() < 1e-5


@pytest.mark.parametrize("frozen_gradient", [None, np.ones(1)])
def test_a_frozen_leaf_has_no_say_in_success(frozen_gradient):
    rule = to.SVRG(rule=to.Routed({"w": to.SGD(0.2), "f": None}, lambda path, x: path))
    result = run(rule, lambda x, i: {"w": grad(x["w"], i), "f": frozen_gradient}, {"w": np.zeros(4), "f": np.ones(1)})
    assert result.success and result.x["f"] == 1


def test_it_returns_the_eval_point_and_leaves_x0_and_the_buffer_alone():
    x0, buffer = np.zeros(4), np.zeros(4)
    result = run(to.IGT(0.1), lambda x, indices: np.ones(4), x0, epochs=1, batch_size=25)
    np.testing.assert_allclose(result.x, -0.4)
    reusing = run(to.SAGA(0.1), lambda x, indices: np.copyto(buffer, grad(x, indices)) or buffer, x0, epochs=3)
    assert (reusing.x == run(to.SAGA(0.1), epochs=3).x).all()
    assert not x0.any()


@pytest.mark.parametrize("kind", CONVERGENT)
@pytest.mark.parametrize("bounds", [(0, 0.05), (np.zeros(4), np.full(4, 0.05)), scipy.optimize.Bounds(0, 0.05)])
def test_bounds(kind, bounds):
    result = run(kind(0.2), x0=np.full(4, 9.0), bounds=bounds, tol=1e-10, epochs=300)
    assert result.success
    np.testing.assert_allclose(result.x, scipy.optimize.lsq_linear(A, B, (0, 0.05), "bvls").x, rtol=0, atol=1e-9)


@pytest.mark.filterwarnings("ignore:overflow")
def test_divergence_and_nan_end_the_run_at_a_finite_point():
    for lr in (30, 1e200):
        result = run(to.SGD(lr), epochs=1000)
        assert not result.success and "diverged" in result.message and result.epochs < 10
        assert np.isfinite(result.x).all()
    points = []
    result = run(to.SGD(0.1), lambda x, i: points.append(x) or grad(x, i) * (np.nan if len(points) == 7 else 1))
    assert (result.success, result.nit) == (False, 2)
    assert "NaN" in result.message and (result.x == points[-1]).all()


def test_callback_and_progress(capsys):
    seen = []

    def callback(result):
        seen.append(result.epochs)
        if result.epochs == 3:
            raise StopIteration

    result = run(to.SGD(0.1), callback=callback, progress=True)
    assert (seen, result.success, result.message) == ([1, 2, 3], False, "The callback stopped the run.")
    assert "3/50" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("rule", "options", "message"),
    [
        (to.IGT(0.1), {"bounds": (0, 1)}, "IGT takes no bounds"),
        (to.AutoBayes(0.1), {"bounds": (0, 1)}, "AutoBayes takes no bounds"),
        (to.Bayes(smoothness=1, variance=1), {"bounds": (0, 1)}, "Bayes takes no bounds"),
        (to.DSGT(0.1, abs), {}, "for many agents"),
        (to.SGD(), {"bounds": (1, 0)}, "lower is above upper"),
        (to.SGD(), {"bounds": [(0, 1), (0, 1)]}, r"tuple \(lower, upper\)"),
        (to.SGD(), {"bounds": ((0, 1), (0, 1)), "x0": np.zeros(2)}, "must be a number, None or an array"),
        (to.SGD(), {"batch_size": 0}, "batch_size must be"),
        (to.SGD(), {"x0": np.full(4, np.nan)}, "x0 is not finite"),
        (to.SGD(), {"gradient": lambda x, indices: x[:1]}, "grad's result has shape"),
    ],
)
def test_refusals(rule, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run(rule, **options)


def test_a_huge_table_is_refused_before_anything_runs():
    with pytest.raises(ValueError, match="SAGA would keep 8,000,000,000,000,000 bytes"):
        to.minimize(None, np.zeros(1000), n_samples=10**12, optimizer=to.SAGA(0.1), batch_size=1)


@pytest.mark.parametrize("library", installed_libraries(), ids=lambda library: library.name)
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_estimated_constants(library, dtype):
    batches = np.arange(100).reshape(20, 5)
    with library.precision(dtype):
        found = to.estimate_constants(
            lambda x, batch: {"x": library.array(grad(values(x["x"]), batch), dtype)},
            {"x": library.array(np.ones(4), dtype)},
            batches,
            iterations=40,
        )
    variances = np.var([grad(np.ones(4), batch) for batch in batches], axis=0, ddof=1)
    assert found.smoothness == pytest.approx(np.linalg.eigvalsh(A.T @ A / 100)[-1], rel=0.01)
    assert found.variance == pytest.approx(variances.mean(), rel=1e-6)
    assert values(found.variances["x"]) == pytest.approx(variances, rel=1e-6)


def test_estimating_at_the_edges():
    assert to.estimate_constants(lambda x, batch: np.ones(2), np.zeros(2), "ab")[:2] == (0, 0)
    with pytest.raises(ValueError, match="number of batches"):
        to.estimate_constants(grad, np.zeros(4), [[0]])
    with pytest.raises(ValueError, match="batch 0 is not finite"):
        to.estimate_constants(lambda x, batch: x + np.nan, np.zeros(4), "ab")


def test_bounds_for_some_leaves_and_an_infinite_gradient_at_one():
    x0, bounds = {"w": np.zeros(1), "b": np.zeros(1)}, ({"w": 0.0, "b": None}, None)
    result = run(to.SGD(0.5), lambda x, indices: {name: leaf + 1 for name, leaf in x.items()}, x0, bounds=bounds)
    assert result.success and (result.x["w"], result.x["b"]) == (0, pytest.approx(-1, abs=1e-6))
    assert not run(to.SGD(0.1), lambda x, indices: x + np.inf, bounds=(0, 1)).success


@pytest.mark.parametrize("kind", [to.SAGA, to.SVRG])
def test_l1_with_a_gradient_of_ones_own(kind):
    expected = Lasso(0.1, fit_intercept=False, tol=1e-14).fit(A, B).coef_
    for rule in (to.Proximal(kind(0.2), 0.1), kind(rule=to.Routed({0: to.Proximal(to.SGD(0.2), 0.1)}, lambda *_: 0))):
        result = run(rule, tol=1e-10, epochs=300)
        assert result.success and result.fun is None and 0 < np.count_nonzero(expected) < 4
        np.testing.assert_allclose(result.x, expected, rtol=1e-7)
    assert not run(to.Proximal(kind(0.2), 0.1), x0=SOLUTION, epochs=0).success


@pytest.mark.parametrize("rule", [to.SGD(0.1, 0.9), to.Adam(), to.SAGA(rule=to.Adam()), to.Averaged(to.SGD())])
def test_proximal_refuses_a_rule_that_would_settle_wrongly(rule):
    with pytest.raises(ValueError, match=f"Proximal cannot wrap {type(rule).__name__}"):
        to.Proximal(rule, 0.1)


def test_a_single_batch_takes_one_gradient_a_step():
    result, x = run(to.SGD(0.1), batch_size=100, epochs=5), np.zeros(4)
    for _ in range(5):
        x = x - 0.1 * grad(x, np.arange(100))
    assert result.njev == 6 and result.x == pytest.approx(x)


def test_an_average_does_not_change_where_svrg_is_refreshed():
    points = [[], []]
    for seen, rule in zip(points, (to.SVRG(0.2), to.Averaged(to.SVRG(0.2))), strict=True):
        run(rule, lambda x, indices, seen=seen: seen.append(x.tobytes()) or grad(x, indices), epochs=3)
    assert set(points[0]) <= set(points[1])


@pytest.mark.parametrize("batch_size", [2, 8])
@pytest.mark.parametrize("rule", [to.AdaTrack(0.1), to.SAGA(0.1), to.SVRG(0.1), to.MARS(0.1)], ids=lambda r: r._name())
def test_grad_may_write_every_result_into_one_buffer(rule, batch_size):
    centres, buffer = np.random.default_rng(0).normal(size=(8, 3)), np.empty(3)

    def run(out):
        def grad(x, indices):
            return np.subtract(x, centres[indices].mean(axis=0), out=out)

        return to.minimize(grad, np.ones(3), n_samples=8, optimizer=rule, batch_size=batch_size, epochs=5, seed=0).x

    np.testing.assert_array_equal(run(buffer), run(None))


WAVES, SIGNAL = A + 1j * A[::-1, ::-1], B + 1j * B[::-1]


@pytest.mark.parametrize("like", [np.zeros(1), torch.zeros(1)], ids=["numpy", "torch"])
@pytest.mark.parametrize("kind", [to.SVRG, to.SAGA])
def test_complex_least_squares(like, kind):
    def gradient(x, indices):
        waves, signal = to.convert([WAVES[indices], SIGNAL[indices]], like)
        return {"z": waves.conj().T @ (waves @ x["z"] - signal) / len(indices), "real": x["real"] - 1}

    seen, x0 = [], to.convert({"z": np.zeros(4, complex), "real": np.zeros(2)}, like)
    result = run(kind(0.2), gradient, x0, callback=lambda so_far: seen.append(so_far.x["z"].dtype))
    assert result.success and set(seen) == {x0["z"].dtype}
    np.testing.assert_allclose(result.x["z"], np.linalg.lstsq(WAVES, SIGNAL)[0], atol=1e-5)
    np.testing.assert_allclose(result.x["real"], 1, atol=1e-5)


def test_a_complex_run_resumes_and_equals_step():
    rule, z, options = to.Adam(0.1), SIGNAL[:3], {"n_samples": 1, "epochs": 1}
    first = to.minimize(lambda z, _: z, z, optimizer=rule, **options)
    second = to.minimize(lambda z, _: z, optimizer=rule, resume=first, **options)
    state, z = rule.step(rule.init(z), z, z)
    state, z = rule.step(state, z, z)
    np.testing.assert_array_equal(second.x, z)
    np.testing.assert_array_equal(second.state["m"], state["m"])


@pytest.mark.parametrize(
    ("rule", "gradient", "options", "message"),
    [
        (to.Adam(), lambda z, _: z.real, {}, "the result of grad must be complex"),
        (to.Adam(), lambda z, _: z, {"bounds": (0, 1)}, "complex unknowns take no bounds"),
        (to.Proximal(to.SGD(0.1), 0.1), lambda z, _: z, {}, "not its modulus"),
        (to.Muon(), lambda z, _: z, {}, "it is complex"),
    ],
)
def test_what_complex_unknowns_refuse(rule, gradient, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run(rule, gradient, WAVES, **options)


def test_the_habits_of_scipys_users_get_advice():
    with pytest.raises(TypeError, match="needs an optimizer, such as"):
        run(None)
    with pytest.raises(TypeError, match=r"x0 .* np\.asarray"):
        run(to.SGD(), x0=[0.0] * 4)
    with pytest.raises(TypeError, match="complex if, and only if, x0's is"):
        run(to.SGD(), lambda x, _: x + 1j)
