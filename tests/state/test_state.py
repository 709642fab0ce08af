"""Trees, the stored format, and moving between libraries."""

from collections import OrderedDict, namedtuple
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import trackopt as to
from tests.support import oracles, problem
from tests.support.backend import assert_same_change, bits, values
from trackopt.testing import installed_libraries

FORMAT_1 = Path(__file__).parents[1] / "data" / "format-1.npz"
Layer = namedtuple("Layer", "w b")


def test_containers_and_key_order_are_kept():
    x = np.ones(2)
    params = OrderedDict(z=[x, (x, None)], a=Layer(x, {3: x}))
    state = to.Adam().init(params)
    assert [key for key in state if key.startswith("m/")] == ["m/a/0", "m/a/1/3", "m/z/0", "m/z/1/0"]
    _, new = to.Adam().step(state, params, params)
    assert (type(new), list(new), type(new["a"]), new["z"][1][1]) == (OrderedDict, ["z", "a"], Layer, None)


def test_leaves_match_by_path(xp):
    rule, random = to.AutoBayes(0.1), np.random.default_rng(0)
    x, g = ({name: random.normal(size=3) for name in "abc"} for _ in range(2))

    def run(order, other):
        params = {name: xp.array(x[name]) for name in order}
        state = dict(reversed(rule.init(params).items()))
        return bits(xp.stepper(rule)(state, params, {name: xp.array(g[name]) for name in other}))

    assert run("abc", "abc") == run("cab", "bca")


def test_ordinary_forms_of_numpy_input(tmp_path):
    rule = to.AdaTrack(0.1)
    expected = rule.step(rule.init(np.ones((2, 2))), np.ones((2, 2)), np.full((2, 2), 2.0))[1]
    mapped = np.memmap(tmp_path / "x", np.float64, "w+", shape=(2, 2))
    mapped[...] = 1
    for step in (rule.step, rule.step_reference):
        for x in (np.ones((2, 2)).view(np.matrix), mapped):
            np.testing.assert_array_equal(step(rule.init(x), x, x * 2)[1], expected)
        assert step(rule.init(np.float64(1)), np.float64(1), np.float64(2))[1] == expected[0, 0]
    np.testing.assert_array_equal(rule.step_inplace(rule.init(mapped), mapped, mapped * 2)[1], expected)


def through_npz(state, path):
    np.savez(path, **state)
    return np.load(f"{path}.npz")


def through(module):
    return lambda state, path: module.save_file(state, path) or module.load_file(path)


def through_torch(state, path):
    torch.save(state, path)
    return torch.load(path, weights_only=True)


@pytest.mark.parametrize(
    ("library", "saver"),
    [(np, through_npz), (np, through(safetensors.numpy)), (torch, through_torch), (torch, through(safetensors.torch))],
)
@pytest.mark.parametrize("path", ["step", "step_inplace", "step_reference"])
def test_state_passes_through_savers_as_it_is(library, saver, path, tmp_path):
    rule = to.AutoBayes(0.1, precondition=True)
    params, grads = ({"w": library.asarray(np.arange(6, dtype=np.float16).reshape(2, 3) + i).T} for i in (1, 2))
    state, params = getattr(rule, path)(rule.init(params), params, grads)
    loaded = saver(state, str(tmp_path / "state"))
    assert bits(dict(loaded)) == bits(state)
    assert bits(rule.step(loaded, params, grads)) == bits(rule.step(state, params, grads))


@pytest.mark.parametrize("name", sorted({key.partition(":")[0] for key in np.load(FORMAT_1)}))
@pytest.mark.parametrize("path", ["step", "step_inplace"])
def test_a_state_of_format_1_opens_whole(name, path):
    """The file has each rule's state and parameters after six steps. It is never rewritten."""
    rule, saved = oracles.CASES[name][0], np.load(FORMAT_1)
    state = {key.split(":", 2)[2]: saved[key] for key in saved if key.startswith(f"{name}:state:")}
    params = problem.split(saved[f"{name}:params"])
    assert (state["format"], state["step"]) == (1, 6)
    g = problem.split(problem.grad(problem.join(params), 7))
    if rule.second_gradient == "table":
        g = to.Paired(g, problem.split(problem.grad(oracles.expected(name)[2, 0], 4)))
    elif rule.second_gradient:
        g = to.Paired(g, problem.split(problem.grad(problem.join(rule.anchor(state, params)), 7)))
    state, params = getattr(rule, path)(state, params, g)
    assert (state["format"], state["step"], f"rule/{rule._name()}" in state) == (3, 7, True)
    found = [problem.join(params), problem.join(rule.eval_params(state, params))]
    assert_same_change(found, oracles.expected(name)[6], problem.X0)


@pytest.mark.parametrize("target", installed_libraries(), ids=lambda library: library.name)
@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
def test_a_run_continues_in_another_library(xp, target, dtype):
    rule, gradients = to.AutoBayes(0.1), [[1, 2], [-2, 1], [3, 0]]
    state, x = xp.run(rule, [1, -1], gradients[:2], dtype)
    if dtype not in target.adapter.dtypes():
        with pytest.raises(TypeError, match=f"is bfloat16, which {target.adapter.name} does not have"):
            to.convert(x, target.like)
        return
    expected = values(xp.run(rule, [1, -1], gradients, dtype)[1])
    with target.precision("float64"):
        moved, y = to.convert(state, target.like), to.convert(x, target.like)
        assert {key: values(a).tolist() for key, a in moved.items()} == {
            key: values(a).tolist() for key, a in state.items()
        }
        assert target.adapter.owns(y) and target.adapter.dtype_name(y) == dtype
        assert values(rule.step(moved, y, target.array(gradients[2], dtype))[1]) == pytest.approx(expected, abs=1e-12)


def test_convert_copies_and_never_rounds():
    x = np.ones(2)
    to.convert(x, torch.ones(1)).zero_()
    to.convert(x, x).fill(0)
    assert x.all()
    with pytest.raises(TypeError, match=r"tree\['w'\] is float64, which jax.numpy does not have.*jax_enable_x64"):
        to.convert({"w": x}, jnp.ones(1))


def test_array_hyperparameters_are_copied_into_the_state():
    variance = np.ones(2)
    state = to.Bayes(smoothness=1, variance=variance).init(np.zeros(2))
    variance[...] = 5
    assert state["variance"].tolist() == [1, 1]


@pytest.mark.parametrize("scale", [1, 1e30, 1e-20])
def test_clip_by_global_norm(xp, scale):
    grads = {"a": xp.array([3 * scale], "float32"), "b": [xp.array([[4 * scale]], "float32"), xp.array([], "float32")]}
    clipped = to.clip_by_global_norm(grads, np.float64(2.5 * scale))
    assert [values(clipped["a"]).item(), values(clipped["b"][0]).item()] == pytest.approx(
        [1.5 * scale, 2 * scale], rel=1e-6, abs=0
    )
    assert clipped["a"].dtype == grads["a"].dtype
    assert bits(to.clip_by_global_norm(grads, 6 * scale)) == bits(grads)


def test_clipping_at_the_edges(xp):
    assert values(to.clip_by_global_norm(xp.array([0, 0]), 1)).tolist() == [0, 0]
    assert values(to.clip_by_global_norm(xp.array([60000] * 4, "float16"), 1)).tolist() == [0.5] * 4
    for bad in (np.nan, np.inf):
        assert np.isnan(values(to.clip_by_global_norm([xp.array([1]), xp.array([bad])], 1)[0]))
    with pytest.raises(ValueError, match="max_norm"):
        to.clip_by_global_norm(xp.array([1]), -1)


def test_convert_takes_the_pair_that_a_step_returns():
    rule, x = to.IGT(0.1), np.ones(2)
    state, params = to.convert(rule.step(rule.init(x), x, x), torch.ones(1))
    assert (state["step"].dtype, rule.eval_params(state, params).tolist()) == (torch.int64, [0.9, 0.9])


def test_another_rules_state_is_refused_unless_it_is_adopted(xp):
    state, x = xp.run(to.Adagrad(), [1], [[2]])
    with pytest.raises(ValueError, match=r"is of Adagrad, not of RMSprop; rule\.adopt"):
        xp.stepper(to.RMSprop())(state, x, x)
    adopted = to.RMSprop().adopt(state)
    assert values(xp.stepper(to.RMSprop())(adopted, x, xp.array([0]))[0]["v"]) == 4 * 0.99
    assert values(state["v"]) == 4


@pytest.mark.parametrize(
    "heir",
    [
        to.AdaTrack(0.1),
        to.AdaTrack(0.1, (0.9, 0.999, 0.9)),
        to.Guarded(to.AdaTrack(0.1)),
        to.Guarded(to.Routed({1: to.AdaTrack(0.1), 2: None}, oracles.by_rank)),
    ],
)
@pytest.mark.parametrize("first", [to.Adam(0.1), to.Guarded(to.Guarded(to.Adam(0.1)))])
def test_adams_run_is_handed_over(first, heir):
    x = np.zeros(1)
    state = first.init(x)
    for g in (1, -2):
        state, x = first.step(state, x, np.full(1, g, float))
    moved = heir.step(heir.adopt(state), x, np.full(1, 3.0))[1] - x
    assert moved == pytest.approx(0.7980524138 - 0.9471366693, abs=1e-9)  # AdaTrack's own third step


class Accumulating(to.SGD):
    carried = {"total": 0.0}  # noqa: RUF012

    def scalars(self, xp, k):
        k.lr = k.total = k.total + 1


@pytest.mark.parametrize("rule", [to.IGT(0.1), to.AutoBayes(0.1), Accumulating()], ids=lambda rule: rule._name())
@pytest.mark.parametrize("outer", [lambda rule: rule, to.Averaged], ids=["", "Averaged"])
@pytest.mark.parametrize("wrap", [to.Guarded, lambda rule: to.Routed({1: rule, 2: None}, oracles.by_rank)])
def test_wrappers_without_slots_come_and_go_and_nothing_is_lost(rule, outer, wrap):
    plain, wrapped, x = outer(rule), outer(wrap(rule)), np.ones(2)
    state = plain.init(x)
    for _ in range(3):
        state, x = plain.step(state, x, x)
    adopted, y = wrapped.step(wrapped.adopt(state), x, x)
    assert bits([plain.adopt(adopted), y]) == bits(plain.step(state, x, x))


def test_slots_that_do_not_fit_are_not_adopted():
    with pytest.raises(ValueError, match=r"SGD has the slots \['momentum'\], and cannot adopt Adam's \['m', 'v'\]"):
        to.SGD(momentum=0.9).adopt(to.Adam().init(np.ones(1)))


def test_an_adopted_state_of_format_1_fits_a_loop_of_jax():
    rule, x = to.Adam(), jnp.ones(2)
    old = {key: array for key, array in rule.init(x).items() if key != "rule/Adam"} | {"format": jnp.array(1)}
    (state, x), _ = jax.lax.scan(lambda run, _: (rule.step(*run, x), None), (rule.adopt(old), x), length=3)
    assert (state["format"], state["step"], jax.jit(rule.step)(old, x, x)[0].keys()) == (3, 3, state.keys())
