"""Rules as optax transformations."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import trackopt as to
from tests.support import oracles, problem
from tests.support.backend import assert_same_change
from trackopt.optax import eval_params, transform


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def run(optimizer, steps=problem.STEPS):
    """The state and parameters after each step, under jit."""
    params = jax.tree.map(jnp.asarray, problem.split(problem.X0))
    state, update = optimizer.init(params), jax.jit(optimizer.update)
    for t in range(1, steps + 1):
        updates, state = update(problem.split(problem.grad(problem.join(params), t)), state, params)
        params = optax.apply_updates(params, updates)
        yield state, params


@pytest.mark.parametrize("name", [name for name, (rule, _) in oracles.CASES.items() if not rule.second_gradient])
def test_it_equals_the_oracle(name):
    rule = oracles.CASES[name][0]
    found = [(problem.join(x), problem.join(eval_params(rule, state, x))) for state, x in run(transform(rule))]
    assert_same_change(found, oracles.expected(name), problem.X0, 1e-7 if callable(getattr(rule, "lr", 0)) else 1e-10)


WRAPPERS = {
    "chain": lambda adam: optax.chain(optax.clip_by_global_norm(1.0), adam(optax.cosine_decay_schedule(0.1, 10))),
    "multi_transform": lambda adam: optax.multi_transform(
        {"x": adam(0.1), "y": optax.sgd(0.1), "unused": adam(1.0)}, {"a": "x", "b": "y"}
    ),
    "MultiSteps": lambda adam: optax.MultiSteps(adam(0.1), 3),
    "inject_hyperparams": lambda adam: optax.inject_hyperparams(lambda lr: adam(lr))(
        lr=optax.linear_schedule(0.1, 0.01, 10)
    ),
    "apply_if_finite": lambda adam: optax.apply_if_finite(adam(0.1), 2),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_it_stands_in_for_optaxs_adam(name):
    ours, theirs = (
        [problem.join(x) for _, x in run(WRAPPERS[name](adam))]
        for adam in (lambda lr: transform(to.Adam(lr)), optax.adam)
    )
    assert_same_change(ours, theirs, problem.X0, 1e-6)  # optax's schedules are float32 with its int32 count


def test_eval_params_finds_a_nested_rule():
    rule = to.IGT(0.05)
    inner = optax.multi_transform({"x": optax.chain(transform(rule)), "y": transform(to.Adam())}, {"a": "x", "b": "y"})
    *_, (state, params) = run(optax.MultiSteps(inner, 2), 6)
    point = jax.jit(lambda *args: eval_params(rule, *args))(state, params)
    own = state.inner_opt_state.inner_states["x"].inner_state[0].state
    np.testing.assert_allclose(point["a"], params["a"] - 3 * own["w"]["a"], rtol=1e-14)
    assert (point["b"] == params["b"]).all()
    with pytest.raises(ValueError, match="no state of this AutoBayes"):
        eval_params(to.AutoBayes(0.1), state, params)


@pytest.mark.parametrize(
    "wrap",
    [lambda inner: inner, lambda inner: optax.MultiSteps(inner, 1), lambda inner: optax.apply_if_finite(inner, 1)],
)
def test_bfloat16_and_registered_classes(wrap):
    @jax.tree_util.register_dataclass
    @dataclass
    class Model:
        weight: jax.Array
        absent: None = None

    optimizer, ones = wrap(transform(to.Adam(1e-4))), Model(jnp.ones(2, jnp.bfloat16))

    @jax.jit
    def step(state, params):
        updates, state = optimizer.update(ones, state, params)
        return state, optax.apply_updates(params, updates)

    params = ones
    with jax.enable_x64(False):
        state = optimizer.init(ones)
        for _ in range(1000):
            state, params = step(state, params)
    assert params.weight.dtype == jnp.bfloat16
    assert params.weight.tolist() == pytest.approx([0.9, 0.9], abs=2**-9)


def test_refusals():
    with pytest.raises(TypeError, match="SARAH needs two gradients"):
        transform(to.SARAH(0.1))
    optimizer, x = transform(to.AdamW()), jnp.ones(2)
    with pytest.raises(ValueError, match="needs the parameters"):
        optimizer.update(x, optimizer.init(x))


def test_a_covariance_follows_jaxs_order_of_leaves():
    rule, params = to.Bayes(0.1, smoothness=3, covariance=np.diag(np.arange(1.0, 12))), [jnp.ones(1)] * 11
    optimizer, state, expected = transform(rule), rule.init(params), params
    own = optimizer.init(params)
    for g in (1.0, 3.0):
        updates, own = optimizer.update([jnp.full(1, g)] * 11, own, params)
        params, (state, expected) = (
            optax.apply_updates(params, updates),
            rule.step(state, expected, [jnp.full(1, g)] * 11),
        )
    np.testing.assert_allclose(params, expected, rtol=1e-13)


def test_two_states_of_one_rule_are_told_apart_by_the_caller():
    rules = {"a": to.IGT(0.1), "b": to.IGT(0.2)}
    ((state, params),) = run(
        optax.multi_transform({n: transform(rule) for n, rule in rules.items()}, {n: n for n in rules}), 1
    )
    with pytest.raises(ValueError, match="2 states of IGT"):
        eval_params(rules["a"], state, params)
    point = eval_params(rules["a"], state.inner_states["a"], params)
    np.testing.assert_allclose(point["a"], (problem.X0 - 0.1 * problem.grad(problem.X0, 1))[:3])
