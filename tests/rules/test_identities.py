"""What the theory says of the online, two-gradient and decentralised rules."""

import numpy as np
import pytest

import trackopt as to
from tests.support import oracles, problem
from tests.support.backend import assert_same_change, values
from trackopt import mixing


def test_bayes_is_the_papers_equations_3_to_6(xp):
    noise, smoothness, lr = oracles.COVARIANCE, 3.0, 0.1
    first, second = np.random.default_rng(0).normal(size=(2, 9))
    delta = -lr * first  # Eq. 3: the first posterior is N(g, C)
    widening = smoothness**2 / 4 * (delta @ delta)  # Eq. 4
    inverse = np.linalg.inv(2 * noise + widening * np.eye(9))
    mean = inverse @ (noise @ (first + smoothness / 2 * delta) + (noise + widening * np.eye(9)) @ second)  # Eq. 5
    covariance = inverse @ (noise @ noise + widening * noise)  # Eq. 6
    state, x = xp.run(to.Bayes(lr, smoothness=smoothness, covariance=noise), np.zeros(9), [first, second])
    assert_same_change(values(x), delta - lr * mean, 0)
    basis = values(state["basis"])
    assert_same_change(basis * values(state["P"]) @ basis.T, covariance, 0)


@pytest.mark.parametrize(
    ("given", "noise"),
    [
        ({"variance": 0.5}, 0.5 * np.eye(9)),
        ({"variance": oracles.VARIANCES}, np.diag(oracles.VARIANCES)),
        ({"covariance": oracles.COVARIANCE}, oracles.COVARIANCE),
    ],
)
def test_bayes_is_the_dense_kalman_filter_over_a_long_run(given, noise):
    rule, x, found = to.Bayes(0.02, smoothness=3, strong_convexity=0.2, **given), problem.X0, []
    state = rule.init(x)
    for t in range(1, 2001):
        state, x = rule.step(state, x, problem.grad(x, t))
        found.append(x)
    assert_same_change(found, list(oracles.kalman(0.02, 3, 0.2, noise, steps=2000)), problem.X0)


def test_root_sgd_is_igt_on_a_quadratic_with_additive_noise(fused):
    root, igt = to.ROOTSGD(0.1), to.IGT(0.1)
    x, z = fused.array(problem.X0), fused.array(problem.X0)
    root_state, igt_state = root.init(x), igt.init(z)
    for noise in np.random.default_rng(0).normal(size=(30, 9)):
        g, h, at_z = (fused.array(problem.grad(values(p), None) + noise) for p in (x, root.anchor(root_state, x), z))
        root_state, x = fused.stepper(root)(root_state, x, to.Paired(g, h))
        igt_state, z = fused.stepper(igt)(igt_state, z, at_z)
        assert_same_change(values(igt.eval_params(igt_state, z)), values(x), problem.X0)


@pytest.mark.parametrize("tail", [1, 0.2])
def test_igt_knows_the_true_gradient_of_a_noiseless_quadratic(tail):
    rule, z = to.IGT(0.1, 0.5, tail), problem.X0
    state = rule.init(z)
    for _ in range(30):
        true = problem.grad(rule.eval_params(state, z), None)
        state, z = rule.step(state, z, problem.grad(z, None))
        np.testing.assert_allclose(state["v"], true, rtol=0, atol=1e-12)


def test_storms_small_case(xp):
    rule, x = to.STORM(k=0.1, w=7, c=200), xp.array(0)
    state = rule.init(x)
    for centre in (1, 3):
        state, x = xp.stepper(rule)(state, x, to.Paired(x - centre, rule.anchor(state, x) - centre))
    assert float(state["v"]) == pytest.approx(-1.95, abs=1e-14)


def test_the_small_case_of_mars(xp):
    state, _ = xp.run(to.MARS(), 0, [0.1, 0.3])
    first, _ = xp.run(to.MARS(), 0, [0.1])
    assert (float(state["m"]) - 0.95 * float(first["m"])) / 0.05 == pytest.approx(0.395, abs=1e-14)


def test_all_agents_mix_at_once(xp):
    _, x = xp.run(to.DSGT(0.0, mixing.Simulated(mixing.complete(2))), [0, 2], [[5, 5]])
    assert values(x).tolist() == [1, 1]


def test_one_agents_dsgt_is_sgd(xp):
    gradients = np.random.default_rng(0).normal(size=(5, 1, 3))
    ends = [
        xp.run(rule, np.ones((1, 3)), gradients)[1]
        for rule in (to.DSGT(0.1, mixing.Simulated(mixing.ring(1))), to.SGD(0.1))
    ]
    assert_same_change(*map(values, ends), 1, 1e-15)


def test_tracking_removes_the_bias_of_decentralised_sgd():
    random, mix = np.random.default_rng(0), mixing.Simulated(mixing.ring(6))
    curvatures, centres = random.uniform(0.5, 2, (6, 2)), random.normal(size=(6, 2))
    optimum = (curvatures * centres).sum(axis=0) / curvatures.sum(axis=0)
    rule, x, plain = to.DSGT(0.1, mix), np.zeros((6, 2)), np.zeros((6, 2))
    state = rule.init(x)
    for _ in range(400):
        g = curvatures * (x - centres)
        state, x = rule.step(state, x, g)
        np.testing.assert_allclose(state["s"].mean(axis=0), g.mean(axis=0), rtol=0, atol=1e-13)
        plain = mix(plain - 0.1 * curvatures * (plain - centres))
    assert abs(x - optimum).max() < 1e-12
    assert abs(plain - optimum).max() > 1e-2


def test_metropolis_weights():
    path = [[2 / 3, 1 / 3, 0], [1 / 3, 1 / 3, 1 / 3], [0, 1 / 3, 2 / 3]]
    np.testing.assert_allclose(mixing.grid(1, 3), path)
    np.testing.assert_allclose(mixing.metropolis([[1, 1, 0], [1, 0, 1], [0, 1, 0]]), path)
    np.testing.assert_allclose(mixing.ring(4)[0], [1 / 3, 1 / 3, 0, 1 / 3])
    np.testing.assert_allclose(mixing.grid(2, 3)[0], [5 / 12, 1 / 4, 0, 1 / 3, 0, 0])
    np.testing.assert_allclose(mixing.ring(2), mixing.complete(2))
    np.testing.assert_allclose(mixing.complete(5), 0.2)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: mixing.metropolis(np.kron(np.eye(2), np.ones((2, 2)))), "disconnected: agent 0 cannot reach agent 2"),
        (lambda: mixing.metropolis([[0, 1], [0, 0]]), "not symmetric"),
        (lambda: mixing.metropolis([[0, 2], [2, 0]]), "only 0 and 1"),
        (lambda: mixing.Simulated([[0.5, 0.5], [0.2, 0.8]]), "not doubly stochastic: column"),
        (lambda: mixing.Simulated([[1.5, -0.5], [-0.5, 1.5]]), "not negative"),
        (lambda: mixing.Simulated([[0, 1], [1, 0]]), "periodic"),
        (lambda: mixing.Simulated(np.ones((2, 3))), "square"),
        (lambda: mixing.Simulated(mixing.ring(3))(np.ones((2, 3))), "first axis of 3 agents"),
        (lambda: mixing.ring(10**9), "at most 4096 agents"),
        (lambda: mixing.ring(0), "n must be"),
    ],
)
def test_bad_graphs_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_mix_that_fails_writes_nothing():
    calls = []

    def mix(array):
        calls.append(array)
        return array if len(calls) == 1 else array[:1]

    rule, x = to.DSGT(0.1, mix), np.ones(2)
    state = rule.init(x)
    with pytest.raises(ValueError, match="mix turned the shape"):
        rule.step_inplace(state, x, np.ones(2))
    assert (x.tolist(), state["s"].tolist(), state["step"]) == ([1, 1], [0, 0], 0)


@pytest.mark.parametrize(("curvature", "diverges"), [(18, False), (20, True)])
def test_adatrack_diverges_beyond_lr_times_curvature_19(curvature, diverges):
    rule, x = to.AdaTrack(1.0), np.ones(1)
    state = rule.init(x)
    for _ in range(500):
        state, x = rule.step(state, x, curvature * x)
    assert (abs(x) > 1e6) == diverges
