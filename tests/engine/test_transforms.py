"""The functional step under autograd, vmap, compilers and sharding."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import trackopt as to
from tests.support.backend import assert_same_change, exact, values
from trackopt.testing._catalogue import catalogue

RULES = {name: rule for name, (rule, params) in catalogue().items() if params is None}
RULES["AutoBayes, preconditioned"] = to.AutoBayes(0.1, precondition=True)


def two_steps(rule, x, g):
    full = g if rule.refreshes else None
    state = rule.init(x, full, n_batches=2 if rule.second_gradient == "table" else None)
    for grads in (g, g * g):
        state, x = rule.step(state, x, to.Paired(grads, grads / 2) if rule.second_gradient else grads)
    return rule.eval_params(state, x)


@pytest.mark.parametrize("name", RULES)
def test_derivatives_are_right_and_finite_at_zero(name):
    rule, x = RULES[name], torch.tensor([1.0, -2.0], dtype=torch.float64, requires_grad=True)
    g = torch.tensor([0.7, 1.3], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x, g: two_steps(rule, x, g), (x, g))
    zero = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.grad(two_steps(rule, x, zero).sum(), zero)[0].isfinite().all()
    assert jnp.isfinite(jax.jit(jax.grad(lambda g: two_steps(rule, jnp.ones(2), g).sum()))(jnp.zeros(2))).all()


def test_the_learning_rate_can_be_differentiated():
    lr = torch.tensor(0.1, requires_grad=True)
    two_steps(to.SGD(lr), torch.ones(1), torch.full((1,), 2.0)).backward()
    assert lr.grad == -6
    assert jax.grad(lambda lr: two_steps(to.SGD(lr), jnp.ones(()), jnp.full((), 2.0)))(0.1) == -6


def test_backend_says_why_torch_is_on_the_reference():
    rule, x = to.Adam(), torch.ones(2, requires_grad=True)
    assert rule.backend(x) == "reference: the tensors are under autograd"
    assert rule.backend(torch.ones(2, device="meta")) == "reference: meta tensors have no kernel"
    with torch.no_grad():
        assert rule.backend(x) == "llvm"


@pytest.mark.parametrize("name", ["AdaTrack", "RAT", "AutoBayes", "MARS"])
def test_vmap(name):
    x, g = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)
    expected = [two_steps(RULES[name], *row) for row in zip(x, g, strict=True)]
    for vmap, array in ((torch.vmap, torch.tensor), (jax.vmap, jnp.array)):
        assert_same_change(
            values(vmap(lambda x, g: two_steps(RULES[name], x, g))(array(x), array(g))), expected, x, 1e-4
        )


def test_forward_mode_autograd():
    with torch.autograd.forward_ad.dual_level():
        g = torch.autograd.forward_ad.make_dual(torch.ones(1), torch.ones(1))
        assert torch.autograd.forward_ad.unpack_dual(two_steps(to.SGD(1.0), torch.ones(1), g)).tangent == -3


@pytest.mark.parametrize(
    ("rule", "dtype", "backend"),
    [
        (to.RAT(1e-4), torch.bfloat16, "inductor"),
        pytest.param(to.AutoBayes(0.1), torch.float32, "aot_eager", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("path", ["step", "step_inplace"])
def test_torch_compile(rule, dtype, backend, path):
    torch.compiler.reset()
    ends = []
    for step in (getattr(rule, path), torch.compile(getattr(rule, path), backend=backend, fullgraph=True)):
        x = {"w": torch.ones(3, dtype=dtype)}
        state = rule.init(x)
        for t in range(7):
            state, x = step(state, x, {"w": torch.tensor([1, -2, t], dtype=dtype)})
        assert state["step"] == 7
        ends.append(exact(x["w"], state.get("residual/w")))
    assert_same_change(ends[1], ends[0], 1, 1e-3 if dtype == torch.bfloat16 else 1e-5)


def test_an_in_place_step_invalidates_a_pending_backward():
    rule, x = to.SGD(), torch.ones(2, requires_grad=True)
    loss = (x * x).sum()
    rule.step_inplace(rule.init(x), x, torch.ones(2))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with pytest.raises(ValueError, match="part of an autograd graph"):
        rule.step_inplace(rule.init(x), x * 2, torch.ones(2))


def test_the_state_fits_scan_and_donation():
    rule, x = to.AutoBayes(0.1), jnp.ones(3, jnp.bfloat16)
    (state, end), _ = jax.lax.scan(lambda run, _: (rule.step(*run, run[1]), None), (rule.init(x), x), length=5)
    assert (state["step"], end.dtype) == (5, jnp.bfloat16)
    rule = to.SVRG(0.1)
    state, _ = jax.jit(rule.step, donate_argnums=0)(rule.init(x, x), x, to.Paired(x, x))
    assert state["step"] == 1


@pytest.mark.parametrize("name", ["AdaTrack", "AutoBayes", "MARS", "SARAH"])
@pytest.mark.parametrize("jit", [False, True])
def test_sharded_jax_arrays_keep_their_sharding(name, jit):
    rule, mesh = RULES[name], Mesh(np.reshape(jax.devices("cpu"), (2, 2)), ("rows", "columns"))
    specs = {"both": PartitionSpec("rows", "columns"), "one": PartitionSpec(None, "rows"), "none": PartitionSpec()}
    shardings = {key: NamedSharding(mesh, spec) for key, spec in specs.items()}
    x, g = np.random.default_rng(0).normal(size=(2, 4, 6)).astype(np.float32)
    ends = []
    for place in (lambda a: dict.fromkeys(specs, a), lambda a: jax.device_put(dict.fromkeys(specs, a), shardings)):
        params, grads = place(x), place(g)
        state = rule.init(params, grads if rule.refreshes else None)
        step = jax.jit(rule.step) if jit and ends else rule.step
        for _ in range(2):
            state, params = step(state, params, to.Paired(grads, grads) if rule.refreshes else grads)
        ends.append(values(params["both"]))
    for key, sharding in shardings.items():
        for array in (params[key], *(state[f"{slot}/{key}"] for slot in rule.slots)):
            assert array.sharding.is_equivalent_to(sharding, 2)
    assert_same_change(ends[1], ends[0], x, 1e-4)


def test_mixing_keeps_full_precision_where_tf32_is_allowed():
    rule, start = catalogue()["DSGT"]
    x = {key: jnp.asarray(leaf, jnp.float32) for key, leaf in start.items()}
    with jax.default_matmul_precision("tensorfloat32"):
        lines = jax.jit(rule.step).lower(rule.init(x), x, x).as_text().splitlines()
    products = [line for line in lines if "dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)

    x, ends = {key: torch.tensor(leaf, dtype=torch.float32) for key, leaf in start.items()}, []
    for precision in ("medium", "highest"):
        torch.set_float32_matmul_precision(precision)
        with torch.autocast("cpu", enabled=precision == "medium"):
            ends.append(rule.step(rule.init(x), x, x)[1])
    torch.testing.assert_close(*ends, rtol=1e-6, atol=1e-6)


def test_a_norm_under_autograd_takes_every_label_off_its_kernel():
    rule = to.Guarded(to.Routed({"a": to.SGD(1.0), "b": to.SGD(1.0)}, lambda path, x: path), 1.0)
    params, grads = (
        {"a": torch.zeros(3), "b": torch.zeros(1)},
        {"a": torch.ones(3), "b": torch.ones(1).requires_grad_()},
    )
    moved = rule.step(rule.init(params), params, grads)[1]["a"]
    moved.sum().backward()
    assert (moved.tolist(), grads["b"].grad.item()) == ([-0.5] * 3, 0.375)


def test_compact_state_that_is_sharded_on_its_last_axis_gathers_only_exponents():
    sharding = NamedSharding(Mesh(jax.devices(), "d"), PartitionSpec(None, "d"))
    rule, on_host = to.Compact(to.AdamW()), np.random.default_rng(0).normal(size=(16, 256)).astype(np.float32)
    x = jax.device_put(on_host, sharding)
    step = jax.jit(rule.step).lower(rule.init(x), x, x).compile()
    exchanged = re.findall(r"\[([\d,]*)\]\S* (?:all-gather|all-reduce|all-to-all|collective-permute)", step.as_text())
    assert set(exchanged) <= {"16,8"}
    found, expected = step(rule.init(x), x, x)[0], rule.step(rule.init(on_host), on_host, on_host)[0]
    np.testing.assert_array_equal(found["m:exponent"], expected["m:exponent"])
