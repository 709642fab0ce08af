"""Under `jax.jit`, large tensors get a kernel where one can serve, and the reference elsewhere."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import trackopt as to
import trackopt.optax
from trackopt._engine.in_xla import LEAST_VALUES

SHAPES = {"large": (5, LEAST_VALUES + 1), "small": (7,)}
RULES = [
    to.AdaTrack(0.1, weight_decay=0.1),
    to.Adam(0.1, weight_decay=0.1),
    to.SGD(0.1),
    to.Guarded(to.AdamW(0.1), max_norm=1.0),
    to.Averaged(to.RMSprop(0.1)),
    to.AutoBayes(0.1),
]


def tree(seed, dtype=jnp.float32):
    random = np.random.default_rng(seed)
    return {name: jnp.asarray(random.normal(size=shape), dtype) for name, shape in SHAPES.items()}


def assert_close(actual, expected):
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(np.asarray(ours, np.float64), np.asarray(theirs, np.float64), 1e-4, 1e-5)


def n_kernels(function, *arguments):
    return jax.jit(function).lower(*arguments).as_text().count("custom_call @trackopt_")


@pytest.mark.parametrize("donated", [(), (0, 1)], ids=["kept", "donated"])
@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule._name())
def test_a_jitted_step_has_a_kernel_and_the_reference_s_results(rule, donated):
    run, expected = (rule.init(tree(0)), tree(0)), (rule.init(tree(0)), tree(0))
    assert n_kernels(rule.step, *run, tree(1)) == 1
    assert n_kernels(rule.step_reference, *run, tree(1)) == 0
    step, reference = jax.jit(rule.step, donate_argnums=donated), jax.jit(rule.step_reference)
    for seed in (1, 2, 3):
        run, expected = step(*run, tree(seed)), reference(*expected, tree(seed))
    assert_close(run, expected)


def test_inputs_that_are_not_donated_are_left_alone():
    rule, params = to.AdaTrack(0.1), tree(0)
    state = rule.init(params)
    jax.block_until_ready(jax.jit(rule.step)(state, params, params))
    assert_close((state, params), (rule.init(tree(0)), tree(0)))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_compact_kernel_has_numpy_s_results(dtype):
    rule, params = to.Compact(to.AdamW(0.01)), tree(0, dtype)
    run = rule.init(params), params
    expected, step = to.convert(run, np.zeros(1)), jax.jit(rule.step)
    for seed in (1, 2):
        run, expected = step(*run, tree(seed, dtype)), rule.step(*expected, to.convert(tree(seed, dtype), np.zeros(1)))
    assert np.mean(np.asarray(run[1]["large"]) == expected[1]["large"]) > 0.999
    assert np.mean(np.asarray(run[0]["m/large"]) == expected[0]["m/large"]) > 0.999


def test_a_skipped_step_changes_nothing():
    rule = to.Guarded(to.AdaTrack(0.1))
    step = jax.jit(rule.step, donate_argnums=(0, 1))
    state, params = step(rule.init(tree(0)), tree(0), tree(1))
    before = jax.tree.map(np.array, (state["rule.m/large"], params))
    state, params = step(state, params, tree(2) | {"small": jnp.full(7, jnp.nan)})
    np.testing.assert_equal(jax.tree.map(np.array, (state["rule.m/large"], params)), before)


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule._name())
def test_through_optax(rule):
    transform = optax.chain(trackopt.optax.transform(rule), optax.scale(1.0))

    def step(state, params, grads):
        updates, state = transform.update(grads, state, params)
        return state, optax.apply_updates(params, updates)

    run, expected = (transform.init(tree(0)), tree(0)), (rule.init(tree(0)), tree(0))
    step, reference = jax.jit(step, donate_argnums=(0, 1)), jax.jit(rule.step_reference)
    for seed in (1, 2, 3):
        run, expected = step(*run, tree(seed)), reference(*expected, tree(seed))
    assert_close(run[1], expected[1])


def two_steps(method, lr, params, grads):
    rule = to.AdaTrack(lr)

    def one(run, _):
        return getattr(rule, method)(*run, jax.tree.map(jnp.multiply, grads, run[1])), None

    return jax.lax.scan(one, (rule.init(params), params), length=2)[0][1]


@pytest.mark.parametrize(
    "transformed",
    [
        lambda f: f,
        lambda f: jax.grad(lambda *arguments: jnp.mean(f(*arguments)["large"] ** 2), (0, 1)),
        lambda f: lambda lr, *others: jax.vmap(f, (0, None, None))(jnp.stack([lr, 2 * lr]), *others),
        lambda f: lambda *arguments: jax.export.export(jax.jit(f))(*arguments).call(*arguments),
        jax.checkpoint,
    ],
    ids=["scan", "grad", "vmap", "export", "checkpoint"],
)
def test_jax_s_transformations(transformed):
    results = [
        jax.jit(transformed(lambda *arguments, method=method: two_steps(method, *arguments)))(0.01, tree(0), tree(1))
        for method in ("step", "step_reference")
    ]
    assert_close(*results)


SHARDED = """
import jax, numpy as np, trackopt
jax.config.update("jax_num_cpu_devices", 2)
sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "d"), jax.sharding.PartitionSpec("d"))
rule, on_host = trackopt.AdaTrack(0.1), np.linspace(1, 2, 2**17, dtype=np.float32)
x = jax.device_put(on_host, sharding)
step = jax.jit(rule.step)
state, moved = step(rule.init(x), x, x)
assert moved.sharding.is_equivalent_to(sharding, 1) and state["m"].sharding.is_equivalent_to(sharding, 1)
assert "all-gather" not in step.lower(state, x, x).compile().as_text()
np.testing.assert_allclose(moved, rule.step(rule.init(on_host), on_host, on_host)[1], rtol=1e-5)
"""


def test_sharded_arrays_stay_sharded():
    subprocess.run([sys.executable, "-c", SHARDED], check=True)
