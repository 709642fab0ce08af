"""`Compact` in the functional API and optax, and the residual of format 1."""

import io
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

import trackopt as to
from tests.support import user_rules
from tests.support.backend import assert_same_change, bits, exact, values
from trackopt.backends.arrays.numpy import numpy_dtype
from trackopt.optax import eval_params, transform
from trackopt.testing import assert_backends_agree
from trackopt.testing._catalogue import catalogue

RULES = {name: rule for name, (rule, params) in catalogue().items() if params is None and name != "Compact"}
START, TARGET = np.random.default_rng(0).normal(size=(2, 33, 35)).astype(np.float32)
FORMAT_1 = Path(__file__).parents[1] / "data" / "bfloat16-format-1.pt"


@dataclass(frozen=True)
class Staged(to.Rule):
    """Its means are finished before a whole-tensor pass, and one starts from the weights."""

    lr: float = 0.01
    slots = {"m": "mean", "near": "mean", "z": "exact"}  # noqa: RUF012

    @property
    def passes(self):
        return to.Update(self.update), to.Whole(lambda xp, k, x, g, s: x - k.lr * s.m / xp.sqrt(xp.mean(s.m * s.m)))

    def begin(self, xp, x, s):
        s.near = x

    def update(self, xp, k, x, g, s):
        s.m, s.near, s.z = 0.5 * s.m + g, 0.5 * (s.near + x), s.z + g
        return x


def descend(rule, x, steps=20, state=None, path="step"):
    def gradient(at):
        return (values(at) - TARGET).astype(np.float32)

    if state is None:
        table = rule.second_gradient == "table"
        state = rule.init(x, gradient(x) if rule.refreshes else None, n_batches=1 if table else None)
    last = np.zeros_like(TARGET)
    for _ in range(steps):
        g = gradient(x)
        h = last if rule.second_gradient == "table" else rule.second_gradient and gradient(rule.anchor(state, x))
        (state, x), last = getattr(rule, path)(state, x, to.Paired(g, h) if rule.second_gradient else g), g
    return state, x


@pytest.mark.parametrize("rule", [*RULES.values(), Staged()], ids=[*RULES, "Staged"])
def test_every_rule_moves_as_it_does_exactly(rule):
    found, expected = (descend(own, START)[1] - START for own in (to.Compact(rule), rule))
    assert np.linalg.norm(found - expected) <= 0.05 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    "rule",
    [
        to.Guarded(to.Compact(to.MARS()), 1.0),
        to.Compact(to.Averaged(to.SVRG(rule=to.Adam(0.01)))),
        to.Routed({0: to.Compact(to.Adam(0.01)), 1: to.Adam(0.01)}, lambda path, x: int("transposed" in path)),
        to.Compact(Staged()),
        to.Compact(user_rules.Factored()),
    ],
    ids=lambda rule: rule._name(),
)
def test_backends_agree_with_wrappers_and_whole_passes(rule):
    params = {"w": np.round(START * 8) / 8} if "Factored" in rule._name() else None  # it has no mean of nothing
    assert_backends_agree(rule, params, steps=3, dtypes=["bfloat16", "float64"], libraries=["numpy", "torch"])


def test_sums_read_codes_on_cuda():
    pytest.importorskip("cupy")
    assert_backends_agree(to.Compact(user_rules.ReadsItsMean()), steps=3, dtypes="float32", libraries=["numpy", "cupy"])


def test_bytes():
    x = {"w": np.ones(2**20, numpy_dtype("bfloat16")), "small": np.ones(1023, numpy_dtype("bfloat16"))}
    for rule, size in ((to.AdaTrack(), 12), (to.Compact(to.AdaTrack()), 5.0625), (to.Compact(to.AdamW()), 5.0625)):
        state = rule.init(x)
        assert 2 + sum(a.nbytes for key, a in state.items() if key.endswith("/w")) / 2**20 == size
        assert (state["m/small"].dtype, state["residual/small"].dtype) == (np.float32, np.int16)


def test_a_saved_state_resumes_bit_for_bit_in_any_library():
    rule, file = to.Compact(to.AdaTrack(0.01)), io.BytesIO()
    state, x = descend(rule, START.astype(np.float16), 5)
    np.savez(file, **to.convert(to.convert(to.convert(state, torch.ones(1)), jnp.ones(1)), np.ones(1)))
    loaded = dict(np.load(io.BytesIO(file.getvalue())))
    assert bits(descend(rule, x, 5, loaded)) == bits(descend(rule, x, 5, state))


@pytest.mark.parametrize("path", ["step", "step_inplace"])
def test_state_moves_between_compact_and_exact(path):
    rule, start = to.AdamW(0.01), START.astype(numpy_dtype("bfloat16"))
    state, x = None, start.copy()
    for own in (rule, to.Compact(rule), rule, to.Compact(rule)):
        state, x = descend(own, x, 5, state, path)
        assert {key: a.dtype for key, a in state.items()} == {key: a.dtype for key, a in own.init(x).items()}
    expected_state, expected = descend(rule, start)
    moves = exact(x, state["residual"]) - values(start), exact(expected, expected_state["residual"]) - values(start)
    assert np.linalg.norm(moves[0] - moves[1]) <= 0.05 * np.linalg.norm(moves[1])
    assert bits(to.Compact(to.Guarded(rule)).adopt(state)["rule.v:exponent"]) == bits(state["v:exponent"])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state.pop("v:exponent"), "'v:exponent' is missing"),
        (lambda state: state.update({"m:exponent": state["m:exponent"][1:]}), r"m:exponent'\] has shape \(36,\)"),
        (lambda state: state.update(v=state["v"].view(np.int8)), r"state\['v'\] has dtype int8, but .* needs uint8"),
    ],
)
def test_damaged_codes_are_refused(damage, message):
    rule = to.Compact(to.Adam())
    state, x = descend(rule, START, 2)
    damage(state)
    with pytest.raises((TypeError, ValueError), match=message):
        rule.step(state, x, x)


def test_an_unknown_kind_of_slot_is_refused():
    with pytest.raises(TypeError, match='"mean", "square", "exact"'):
        dataclass(frozen=True)(type("Wrong", (Staged,), {"slots": {"m": "average"}}))().init(START)


def test_half_precision_keeps_its_derivative_and_codes_refuse_one():
    def moved(rule, x, g):
        return rule.step(rule.init(x), x, g)[1]

    x, rule = torch.ones(1024, dtype=torch.bfloat16, requires_grad=True), to.SGD(0.25, momentum=0.5)
    assert torch.autograd.grad(moved(rule, x, x).sum(), x)[0].unique().tolist() == [0.75]
    ones = jnp.ones(1024, jnp.bfloat16)
    assert set(jax.grad(lambda y: moved(rule, y, y).sum())(ones).tolist()) == {0.75}
    with pytest.raises(TypeError, match="compact step cannot be differentiated"):
        moved(to.Compact(rule), x, x)
    with pytest.raises(TypeError, match="compact step cannot be differentiated"):
        jax.grad(jax.jit(lambda y: moved(to.Compact(rule), y, y).sum()))(ones)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_optax_follows_step(dtype):
    rule, x = to.Averaged(to.Compact(to.SGD(2.0**-6, 0.5))), {"w": jnp.asarray(START, dtype), "b": jnp.ones(2, dtype)}
    optimizer, g = transform(rule), jax.tree.map(lambda a: jnp.round(4 * a), x)
    run, other = (rule.init(x), x), (optimizer.init(x), x)
    for _ in range(4):
        run = jax.jit(rule.step)(*run, g)
        updates, state = jax.jit(optimizer.update)(g, *other)
        other = state, optax.apply_updates(other[1], updates)
    assert other[0].state["rule.momentum"]["w"].dtype == jnp.int8
    np.testing.assert_allclose(values(eval_params(rule, *other)["w"]), values(rule.eval_params(*run)["w"]), atol=1e-6)


@pytest.mark.parametrize("path", ["step", "step_inplace", "scan"])
def test_a_float32_residual_of_format_1_migrates(path):
    """The file has AdaTrack's run after three steps, and its exact weights after one more. It is never rewritten."""
    saved, rule = torch.load(FORMAT_1), to.AdaTrack(1e-4)
    state, x, g = saved["state"], saved["weights"], saved["gradient"]
    start = values(x) + values(state["residual"])
    if path == "scan":
        state, x, g = to.convert((state, x, g), jnp.ones(1))
        (state, x), _ = jax.lax.scan(lambda run, _: (rule.step(*run, g), None), (rule.adopt(state), x), length=1)
        found = exact(x, state["residual"])
    else:
        state, x = getattr(rule, path)(state, x, g)
        found = exact(x, state["residual"])
    assert_same_change(found, values(saved["next"]), start, 3e-3 if path == "scan" else 0)
