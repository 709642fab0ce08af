"""The ways in which optimizers lose digits, overflow or go wrong at zero."""

from dataclasses import replace
from decimal import Decimal, getcontext

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import trackopt as to
from tests.support import problem
from tests.support.backend import assert_same_change, exact, values
from tests.support.oracles import CASES
from trackopt.rules._parts import bias, rectification
from trackopt.testing._agreement.problem import Problem
from trackopt.testing._catalogue import catalogue

ADAM_FAMILY = (to.Adam, to.AdamW, to.AdaTrack, to.RAdam, to.RAT, to.AdaBound, to.MARS)
RULES = catalogue()


def test_bfloat16_keeps_small_updates(xp):
    _, x = xp.run(to.Adam(1e-4), [1], [[1]] * 1000, "bfloat16")
    assert values(x) == pytest.approx(0.9, abs=2**-9)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_follows_float32(xp, dtype):
    gradients = [[2.0**-10]] + [[0]] * 30
    state, x = xp.run(to.AdaTrack(), [1], gradients, dtype)
    wide_state, wide = xp.run(to.AdaTrack(), [1], gradients, "float32")
    assert_same_change(exact(x, state["residual"]), values(wide), 1, 1e-4)
    assert values(state["v"]) == pytest.approx(values(wide_state["v"]), rel=1e-6)
    assert values(state["v"]) == pytest.approx(1e-3 * 2.0**-20 * 0.999**30, rel=1e-5)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_an_edit_to_half_precision_weights_stands(xp, dtype):
    state, _ = xp.run(to.SGD(1e-4), [1, 1], [[1, 1]], dtype)
    assert values(state["residual"]).all()
    state, x = xp.stepper(to.SGD(1e-4))(state, xp.array([0, 1], dtype), xp.array([0, 0], dtype))
    assert values(x).tolist() == [0, 1]
    assert exact(x, state["residual"]) - values(x) == pytest.approx([0, -1e-4], abs=1e-7)


@pytest.mark.parametrize("beta", [0.7, 0.9, 0.999, 0.99999])
@pytest.mark.parametrize(("library", "dtype", "tolerance"), [(np, np.float64, 1e-13), (jnp, jnp.float32, 2e-5)])
def test_scalars_keep_their_digits(beta, library, dtype, tolerance):
    getcontext().prec = 60
    b = Decimal(beta)
    for t in (1, 2, 4, 5, 6, 10, 249, 251, 1000, 24_999, 25_001, 10**6):
        top = 2 / (1 - b) - 1
        rho = top - 2 * t * b**t / (1 - b**t)
        r = ((rho - 4) * (rho - 2) * top / ((top - 4) * (top - 2) * rho)).sqrt() if rho > 4 else 0
        with np.errstate(over="ignore"):
            adaptive, found = rectification(library, beta, library.asarray(t, dtype), 4)
        assert bool(adaptive) == (rho > 4)
        assert float(found) == pytest.approx(float(r), rel=tolerance, abs=0)
        assert float(bias(library, beta, library.asarray(t, dtype))) == pytest.approx(
            float(1 - b**t), rel=tolerance, abs=0
        )


@pytest.mark.parametrize("kind", [to.RAdam, to.RAT])
def test_jit_without_float64_follows_the_host(kind):
    rule = kind(0.1, betas=(0.9, 0.99999))
    x, y = jnp.zeros(3), np.zeros(3)
    state, host_state, step = rule.init(x), rule.init(y), jax.jit(rule.step)
    for g in np.random.default_rng(0).normal(size=(12, 3)):
        state, x = step(state, x, jnp.asarray(g, jnp.float32))
        host_state, y = rule.step(host_state, y, g)
    assert_same_change(x, y, 0, 1e-5)


def test_a_huge_gradient_still_steps_adam_by_lr(xp):
    _, x = xp.run(to.Adam(0.125), [1], [[1e20]], "float32")
    assert values(x) == pytest.approx(0.875, rel=1e-6)


@pytest.mark.parametrize("kind", ADAM_FAMILY)
def test_a_huge_gradient_overflows_nothing(xp, kind):
    state, x = xp.run(kind(), [1], [[1e20]] + [[1]] * 6, "float32")
    wide_state, wide = xp.run(kind(), [1], [[1e20]] + [[1]] * 6)
    assert_same_change(values(x), values(wide), 1, 1e-3)
    assert values(state["v"]) == pytest.approx(values(wide_state["v"]), rel=1e-5)


@pytest.mark.parametrize("shape", [(), (3,)])
def test_numpy_scalars_promote_nothing(xp, shape):
    rule = to.AdaTrack(np.float64(0.1), np.array([0.9, 0.999]), np.float32(0.5), weight_decay=np.array(0.25))
    assert rule == to.AdaTrack(0.1, (0.9, 0.999), 0.5, weight_decay=0.25)
    x = xp.array(np.ones(shape), "float32")
    state, y = xp.stepper(replace(rule, lr=lambda count: np.float64(0.1)))(rule.init(x), x, xp.array(np.ones(shape)))
    assert type(y) is type(x)
    assert (y.dtype, y.shape, state["m"].dtype) == (x.dtype, x.shape, x.dtype)
    assert values(y) == pytest.approx(1 - 0.1 * (1.25 / 1.75 + 1.25), rel=1e-6)


@pytest.mark.parametrize("name", [name for name in CASES if name not in ("DSGT", "GTAdam", "Tracked-Adam", "Routed")])
def test_a_zero_lr_moves_nothing(fused, name):
    def stopped(rule):
        if isinstance(rule, to.Routed):
            return replace(rule, rules={label: stopped(own) for label, own in rule.rules.items()})
        return replace(rule, rule=stopped(rule.rule)) if getattr(rule, "rule", None) else replace(rule, lr=0.0)

    assert (problem.trajectory(stopped(CASES[name][0]), fused) == problem.X0).all()


def test_autobayes_stays_put_when_lr_falls_to_zero(xp):
    points = problem.trajectory(to.AutoBayes(lambda count: 0.1 * (count < 5), precondition=True), xp)[:, 1]
    np.testing.assert_allclose(points[4:], np.broadcast_to(points[4], (10, 9)), rtol=0, atol=1e-14)


def _one_step(xp, name, edit):
    """Two steps on gradients that `edit` has changed."""
    rule, params = RULES[name]
    setup = Problem(rule, params or {"a": np.ones((3, 2))}, few=True, seed=0)
    params = setup.params(xp.library, "float32")
    grads = setup.tree(xp.library, "float32", lambda path: edit(np.ones_like(setup.start[path])), setup.grad_layouts)
    state = rule.init(
        params, grads if rule.refreshes else None, n_batches=2 if rule.second_gradient == "table" else None
    )
    step = xp.stepper(rule)
    for _ in range(2):
        state, params = step(state, params, to.Paired(grads, grads) if rule.second_gradient else grads)
    return state, params


@pytest.mark.parametrize("name", [name for name in RULES if name != "Guarded"])
def test_a_nan_gradient_stays_visible(xp, name):
    _, params = _one_step(xp, name, lambda g: np.where(np.arange(g.size).reshape(g.shape) == 0, np.nan, g))
    assert np.isnan(values(params["tall" if "tall" in params else "a"])[0, 0])


@pytest.mark.parametrize("name", RULES)
def test_zero_gradients_stay_finite(fused, name):
    state, params = _one_step(fused, name, np.zeros_like)
    assert all(np.isfinite(values(leaf)).all() for leaf in (*state.values(), *params.values()))


@pytest.mark.parametrize("noise", [{"variance": 0}, {"variance": (0, 0)}, {"covariance": np.zeros((2, 2))}])
def test_bayes_without_noise_is_sgd(xp, noise):
    _, x = xp.run(to.Bayes(0.5, smoothness=1, **noise), [0, 0], [[0, 0], [0, 0], [1, 2], [4, 8]])
    assert values(x) == pytest.approx([-2.5, -5], abs=1e-14)


def test_gradients_in_one_buffer_act_as_fresh_ones(xp):
    if "jit" in xp.library.paths:
        pytest.skip("JAX arrays cannot be reused as buffers")
    rule, x, buffer = to.MARS(), xp.array([1]), xp.library.array([0])
    state = rule.init(x)
    for g in (1.0, 3.0, 7.0):
        buffer[...] = g / 16
        state, x = xp.stepper(rule)(state, x, buffer)
        assert values(buffer) == g / 16
    assert values(x) == values(xp.run(rule, [1], [[1 / 16], [3 / 16], [7 / 16]])[1])


def test_an_anchor_is_no_view_of_the_parameters_or_the_state():
    rule, x, full = to.SVRG(0.1), np.ones(3), np.ones(3)
    state = rule.init(x, full)
    arrays = [x, full, rule.anchor(state, x), state["anchor"], state["full"], *rule.refresh(state, x, full).values()]
    assert not any(np.shares_memory(a, b) for i, a in enumerate(arrays) for b in arrays[:i])


def test_the_schedule_gets_python_ints_from_zero(xp):
    if xp.path == "jit":
        pytest.skip("the count is traced")
    seen = []
    xp.run(to.SGD(lambda count: seen.append(count) or 0.1), [1], [[1]] * 3)
    assert seen == [0, 1, 2]
    assert {type(count) for count in seen} == {int}
