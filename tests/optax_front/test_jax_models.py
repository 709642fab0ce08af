"""JAX as its users write it: Flax, Equinox, orbax and optax's conventions, with optax.adamw as the control."""

from dataclasses import dataclass, fields, replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import torch
from flax import serialization
from flax.core import FrozenDict

import trackopt as to
from tests.support import oracles, problem
from tests.support.backend import assert_same_change, bits, values
from tests.support.flax import import_nnx
from trackopt.optax import TrackoptState, eval_params, transform

INPUTS = jnp.asarray(np.random.default_rng(0).normal(size=(8, 3)), jnp.float32)
OURS, THEIRS = transform(to.AdamW(0.01, weight_decay=0.1)), optax.adamw(0.01, weight_decay=0.1)


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(eqx.filter(tree, eqx.is_inexact_array))])


def through_orbax(tree, folder, like):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "checkpoint", tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "checkpoint", like)


def flax_model():
    nnx = import_nnx()
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Linear(3, 4, rngs=rngs), nnx.LayerNorm(4, rngs=rngs), nnx.Linear(4, 1, rngs=rngs))


def by_name(path, x):
    assert path.endswith(("kernel", "bias", "scale"))
    return path.endswith("kernel")


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (OURS, THEIRS),
        (transform(to.Guarded(to.Routed({True: to.Adam(0.01), False: to.Adam(0.01)}, by_name))), optax.adam(0.01)),
    ],
)
def test_flax_nnx_trains_and_resumes(tmp_path, ours, theirs):
    nnx = import_nnx()

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: jnp.mean((model(INPUTS) - 1) ** 2))(model))

    def run(optimizer, resumed):
        for leg in range(2):
            if leg == 0 or resumed:
                model = flax_model()
                both = model, nnx.Optimizer(model, optimizer, wrt=nnx.Param)
            if leg and resumed:
                nnx.update(both, through_orbax(saved, tmp_path, nnx.state(both)))  # noqa: F821
            for _ in range(3):
                step(*both)
            saved = nnx.state(both)  # noqa: F841
        return flat(nnx.state(model))

    assert (run(ours, True) == run(ours, False)).all()
    assert_same_change(run(ours, False), run(theirs, False), flat(nnx.state(flax_model())), 1e-4)


class Counted(eqx.Module):
    net: eqx.nn.MLP
    calls: jax.Array


def equinox_model():
    return Counted(eqx.nn.MLP(3, 1, 4, 1, key=jax.random.key(0)), jnp.zeros((), int))


def equinox_gradient(model):
    return eqx.filter_grad(lambda model: jnp.mean((jax.vmap(model.net)(INPUTS) - 1) ** 2))(model)


def test_equinox_trains_and_resumes_with_orbax(tmp_path):
    def run(optimizer, resumed):
        @eqx.filter_jit
        def step(model, state):
            updates, state = optimizer.update(equinox_gradient(model), state, model)
            return eqx.apply_updates(model, updates), state

        model = equinox_model()
        state = optimizer.init(eqx.filter(model, eqx.is_array if optimizer is OURS else eqx.is_inexact_array))
        like = jax.eval_shape(lambda: state)
        for t in range(6):
            model, state = step(model, through_orbax(state, tmp_path, like) if resumed and t == 3 else state)
        return flat(model)

    assert (run(OURS, True) == run(OURS, False)).all()
    assert_same_change(run(OURS, False), run(THEIRS, False), flat(equinox_model()), 1e-4)


@jax.tree_util.register_dataclass
@dataclass
class Layer:
    w: jax.Array
    b: jax.Array | None = None


TREES = {
    "dataclass": lambda: [Layer(jnp.ones(2)), {"last": Layer(jnp.ones(1), jnp.ones(()))}],
    "Equinox": lambda: eqx.filter(equinox_model(), eqx.is_inexact_array),
    "nnx.State": lambda: import_nnx().state(flax_model()),
    "FrozenDict": lambda: FrozenDict({"layer": {"w": jnp.ones(2)}, "b": jnp.ones(1)}),
}


@pytest.mark.parametrize("name", TREES)
def test_the_functional_api_takes_any_pytree_and_gives_the_same_kind(name):
    rule, start = to.Averaged(to.SVRG(0.1)), TREES[name]()

    def step(run, _):
        return rule.step(*run, to.Paired(run[1], rule.anchor(*run))), None

    (state, params), _ = jax.lax.scan(step, (rule.init(start, start), start), length=3)
    np.testing.assert_allclose(flat(params), 0.9**3 * flat(start), rtol=1e-5)
    for tree in (
        params,
        rule.eval_params(state, params),
        to.convert(params, np.ones(1)),
        to.clip_by_global_norm(params, 1),
    ):
        assert jax.tree.structure(tree) == jax.tree.structure(start)


PARAMS = {"w": jnp.ones((2, 3)), "b": [jnp.ones(3)]}


@pytest.mark.parametrize(
    "optimizer", [THEIRS, OURS, optax.chain(optax.clip(1), OURS)], ids=["control", "ours", "chained"]
)
def test_optaxs_conventions(optimizer):
    state = optimizer.init(PARAMS)
    shapes = jax.eval_shape(lambda: PARAMS)
    assert bits(jax.tree.leaves(optimizer.init(shapes))) == bits(jax.tree.leaves(state))
    specs = {"w": "rows", "b": ["whole"]}
    mapped = optax.tree_map_params(optimizer, lambda _, spec: spec, state, specs, transform_non_params=lambda _: None)
    assert sorted(jax.tree.leaves(mapped)) == ["rows", "rows", "whole", "whole"]
    expected, state = optimizer.update(PARAMS, state, PARAMS)
    for restored in (jax.device_get(state), serialization.from_bytes(state, serialization.to_bytes(state))):
        found, after = optimizer.update(
            jax.device_get(PARAMS), restored, jax.device_get(PARAMS), value=1.0, grad=PARAMS
        )
        assert jax.tree.structure(after) == jax.tree.structure(state)
        np.testing.assert_allclose(flat(found), flat(expected), rtol=1e-3)


@pytest.mark.parametrize("name", [name for name, (rule, _) in oracles.CASES.items() if not rule.second_gradient])
def test_params_may_be_left_out_if_the_rule_does_not_read_them(name):
    optimizer, x = transform(oracles.CASES[name][0]), jax.tree.map(jnp.asarray, problem.split(problem.X0))
    _, state = optimizer.update(x, optimizer.init(x), x)
    try:
        found, _ = optimizer.update(x, state)
    except ValueError as error:
        assert "needs the parameters" in str(error) and name not in ("Adam", "SGD", "AdaTrack", "RAT", "Guarded", "IGT")
    else:
        np.testing.assert_allclose(flat(found), flat(optimizer.update(x, state, x)[0]), atol=1e-6)


def injected(rule, prefix=""):
    """The rule's numbers by name, and a function that puts others in their place."""
    own = {prefix + f.name: getattr(rule, f.name) for f in fields(rule)}
    inner = injected(rule.rule, prefix + "rule_") if getattr(rule, "rule", None) else ({}, None)
    numbers = {name: value for name, value in own.items() if type(value) in (int, float)}
    numbers.pop("max_precond_dim", None)  # it sets shapes
    if prefix and getattr(rule, "is_descent", False):  # Proximal must see that there is none
        numbers.pop(prefix + "momentum", None)
    numbers |= {f"{prefix}beta{i}": beta for i, beta in enumerate(own.get(prefix + "betas", ()))}

    def build(given):
        changes = {name.removeprefix(prefix): given[name] for name in own.keys() & numbers.keys()}
        changes |= (
            {"betas": [given[f"{prefix}beta{i}"] for i in range(len(rule.betas))]} if hasattr(rule, "betas") else {}
        )
        return replace(rule, **changes, **({"rule": inner[1](given)} if inner[1] else {}))

    return numbers | inner[0], build


@pytest.mark.parametrize("name", [name for name, (rule, _) in oracles.CASES.items() if not rule.second_gradient])
@pytest.mark.slow
def test_any_numeric_hyperparameter_can_be_traced(name):
    numbers, build = injected(oracles.CASES[name][0])

    def make(**given):
        return transform(build(given))

    with jax.enable_x64(True):
        params, given = jax.tree.map(jnp.asarray, problem.split(problem.X0)), jax.tree.map(jnp.asarray, numbers)
        state, points = make(**given).init(params), []
        update = jax.jit(lambda given, *arguments: make(**given).update(*arguments))
        for t in oracles.TIMES:
            updates, state = update(given, problem.split(problem.grad(problem.join(params), t)), state, params)
            params = optax.apply_updates(params, updates)
            points.append(problem.join(params))
    assert_same_change(points, oracles.expected(name)[:, 0], problem.X0, 1e-7)


def test_inject_hyperparams_switches_decay_and_momentum_on():
    def ours(decay, momentum):
        return transform(to.SGD(0.1, momentum, weight_decay=decay))

    def theirs(decay, momentum):
        return optax.chain(optax.add_decayed_weights(decay), optax.sgd(0.1, momentum))

    ends = []
    for make in (ours, theirs):
        optimizer, x = optax.inject_hyperparams(make)(decay=0.0, momentum=optax.linear_schedule(0, 0.9, 3)), jnp.ones(2)
        state = optimizer.init(x)
        for t in range(4):
            state.hyperparams["decay"] = jnp.asarray(0.1 * t)
            updates, state = (jax.jit(optimizer.update) if t % 2 else optimizer.update)(x * x, state, x)
            x = x + updates
        ends.append(x)
    assert_same_change(*ends, 1, 1e-5)


def test_a_hyperparameter_can_be_differentiated():
    def moved(decay, x):
        rule = to.AdamW(0.5, (decay, 0.5), weight_decay=decay)
        return rule.step(rule.init(x), x, x)[1].sum()

    assert jax.grad(moved)(0.1, jnp.full(1, 3.0)) == pytest.approx(-1.5, rel=1e-5)
    decay = torch.tensor(0.1, requires_grad=True)
    assert torch.autograd.grad(moved(decay, torch.full((1,), 3.0)), decay)[0] == pytest.approx(-1.5, rel=1e-5)


def test_bfloat16_follows_the_functional_step_through_zero():
    rule, random = to.Adam(0.05), np.random.default_rng(0)
    optimizer, x = transform(rule), jnp.asarray(random.normal(size=1000) / 20, jnp.bfloat16)

    @jax.jit
    def step(state, y, g):
        updates, state = optimizer.update(g, state, y)
        return state, optax.apply_updates(y, updates)

    own, state, y, missed, own_step = rule.init(x), optimizer.init(x), x, 0, jax.jit(rule.step)
    for g in jnp.asarray(random.normal(size=(100, 1000)), jnp.bfloat16):
        (own, x), (state, y) = own_step(own, x, g), step(state, y, g)
        missed += (x != y).sum()
    assert missed and (x == y + state.state["half"]["missed"]).all()
    assert eval_params(rule, state, y) is y


def test_an_optax_state_of_format_1_goes_on():
    rule, x = to.IGT(0.1), {"w": jnp.ones(2)}
    old = {key: array for key, array in rule.init(x).items() if key != "rule/IGT"} | {"format": jnp.array(1)}
    ends = []
    for state in (TrackoptState(jax.device_get(old)), transform(rule).init(x)):
        for _ in range(3):
            updates, state = jax.jit(transform(rule).update)(x, state, x)
        ends.append(bits([updates, eval_params(rule, state, x)]))
    assert ends[0] == ends[1]


def test_complex_parameters_step_as_in_torch(xp):
    start, *gradients = np.random.default_rng(0).normal(size=(4, 3, 2, 2)) @ [1, 1j]
    param = torch.tensor(start, requires_grad=True)
    control, rule = torch.optim.AdamW([param], 0.1), to.AdamW(0.1)
    x = {"z": to.convert(start.T, xp.library.like).mT, "real": xp.array([1])}
    state = rule.init(x)
    if (xp.library.name, xp.path) == ("array-api-strict", "step_inplace"):
        with pytest.raises(ValueError, match="has no real view of it"):
            rule.step_inplace(state, x, x)
        return
    for g in gradients:
        param.grad = torch.tensor(g)
        control.step()
        state, x = xp.stepper(rule)(state, x, {"z": to.convert(g, xp.library.like), "real": xp.array([1])})
    np.testing.assert_allclose(to.convert(x["z"], start), param.detach().numpy(), rtol=1e-13)
    assert values(state["m/z"]).shape == (3, 2, 2)
    assert np.linalg.norm(to.convert(to.clip_by_global_norm(x["z"], 1), start)) == pytest.approx(1)


def test_complex_parameters_in_optax_and_a_complex_gradient_for_a_real_one():
    optimizer, z = transform(to.Adam(0.5)), jnp.array([1 + 1j])
    np.testing.assert_allclose(optimizer.update(jnp.array([3 - 4j]), optimizer.init(z), z)[0], [-0.5 + 0.5j], rtol=1e-5)
    with pytest.raises(TypeError, match="grads has dtype complex64"):
        to.SGD().step(to.SGD().init(z.real), z.real, z)
