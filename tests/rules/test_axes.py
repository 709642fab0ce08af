"""Stacks, fused weights and Flax's layouts in Muon and SOAP."""

from dataclasses import replace

import jax
import numpy as np
import optax
import pytest
import torch
from flax import linen

import trackopt as to
import trackopt.optax
from tests.support.backend import assert_same_change
from tests.support.flax import import_nnx
from trackopt.backends.arrays import torch_products
from trackopt.testing import assert_backends_agree

RULES = pytest.mark.parametrize("rule", [to.Muon(0.1), to.SOAP(0.1, precondition_frequency=2)], ids=["Muon", "SOAP"])


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape)


def end_of(rule, gradients):
    x = np.zeros_like(gradients[0])
    state = rule.init(x)
    for g in gradients:
        state, x = rule.step(state, x, g)
    return x


@RULES
@pytest.mark.parametrize("axes", [(2, 1), (1, 2), (0, 2), (-1, 0)])
def test_each_matrix_of_a_stack_is_stepped_by_itself(rule, axes):
    gradients = noise(6, 3, 4, 5)
    (stacked,) = {0, 1, 2} - {axis % 3 for axis in axes}
    alone = replace(rule, axes=to.Axes(*np.argsort(np.argsort(np.mod(axes, 3)))))
    expected = [end_of(alone, own) for own in np.moveaxis(gradients, 1 + stacked, 0)]
    assert_same_change(end_of(replace(rule, axes=to.Axes(*axes)), gradients), np.stack(expected, stacked), 0, 1e-8)


@pytest.mark.parametrize("outputs", [0, 1])
@pytest.mark.parametrize(("kind", "parts"), [(to.Muon, 3), (to.Muon, (8, 2, 2)), (to.SOAP, 3), (to.SOAP, [4, 4, 4])])
def test_each_part_of_a_fused_weight_is_stepped_by_itself(kind, parts, outputs):
    gradients = np.moveaxis(noise(4, 12, 5), 1, 1 + outputs)
    pieces = np.split(gradients, parts if type(parts) is int else np.cumsum(parts)[:-1], axis=1 + outputs)
    expected = [end_of(kind(0.1, axes=to.Axes(1 - outputs, outputs)), own) for own in pieces]
    found = end_of(kind(0.1, axes=lambda path, x: to.Axes(1 - outputs, outputs, parts)), gradients)
    assert_same_change(found, np.concatenate(expected, outputs), 0, 1e-8)


@RULES
def test_every_library_agrees_on_stacks(rule):
    axes = {"experts": to.Axes(2, 1, parts=2), "heads": to.Axes(0, 2), "empty": to.Axes(2, 1)}
    params = {"experts": np.ones((2, 6, 4)), "heads": np.ones((4, 2, 3)), "empty": np.ones((0, 2, 2))}
    params |= {"a": np.ones((3, 4)), "b": np.ones((3, 4))}
    rule, libraries = replace(rule, axes=lambda path, x: axes.get(path)), ["numpy", "torch", "array-api-strict"]
    assert assert_backends_agree(rule, params, steps=4, dtypes="float64", libraries=libraries)


class Layers(linen.Module):
    @linen.compact
    def __call__(self, image):
        x = linen.Conv(6, (3, 3), use_bias=False)(image).reshape(1, -1, 6)
        x = linen.MultiHeadDotProductAttention(2, qkv_features=8, use_bias=False)(x)
        return linen.Dense(20, use_bias=False)(x) + self.param("experts", linen.initializers.normal(), (3, 4, 20)).sum()


@pytest.mark.skipif(not hasattr(optax.contrib, "MuonDimensionNumbers"), reason="this optax has only matrices")
def test_flax_layers_and_stacks_equal_optaxs_muon():
    MuonDimensionNumbers = optax.contrib.MuonDimensionNumbers
    params = Layers().init(jax.random.key(0), np.ones((1, 4, 4, 3), np.float32))["params"]
    projections = dict.fromkeys(("query", "key", "value"), MuonDimensionNumbers(0, (1, 2)))
    attention = projections | {"out": MuonDimensionNumbers((0, 1), 2)}
    numbers = {
        "Conv_0": {"kernel": MuonDimensionNumbers((0, 1, 2), 3)},
        "MultiHeadDotProductAttention_0": {name: {"kernel": own} for name, own in attention.items()},
        "Dense_0": {"kernel": MuonDimensionNumbers(0, 1)},
        "experts": MuonDimensionNumbers(1, 2),
    }
    # optax corrects the bias of Nesterov's two terms apart, so the two agree only without it.
    ours = to.Muon(0.1, 0, nesterov=False, axes=lambda path, x: to.Axes(1, 2) if path == "experts" else None)
    theirs = optax.contrib.muon(0.1, nesterov=False, muon_weight_dimension_numbers=numbers)
    moves = []
    for transform in (trackopt.optax.transform(ours), theirs):
        random, state, update = np.random.default_rng(0), transform.init(params), jax.jit(transform.update)
        for _ in range(3):
            grads = jax.tree.map(lambda x, random=random: random.normal(size=x.shape).astype(np.float32), params)
            updates, state = update(grads, state, params)
        moves.append(jax.tree.leaves(updates))
    for found, expected in zip(*moves, strict=True):
        assert_same_change(found, expected, 0, 1e-4)


def test_the_kernels_of_nnx_have_flaxs_layout():
    nnx = import_nnx()
    model = nnx.Dict(
        attention=nnx.MultiHeadAttention(2, 6, 8, rngs=nnx.Rngs(0)), conv=nnx.Conv(3, 5, (2, 2), rngs=nnx.Rngs(0))
    )
    state = to.SOAP().init(nnx.state(model, nnx.Param))
    sides = [(state[key].shape[0], state["R" + key[1:]].shape[0]) for key in state if key[0] == "L" and "kernel" in key]
    assert sorted(sides) == [(6, 8), (6, 8), (6, 8), (8, 6), (12, 5)]


@RULES
@pytest.mark.parametrize(
    ("name", "stack", "layout"), [("w", (2, 1), "channels_first"), ("kernel", (1, 2), "channels_last")]
)
def test_three_axes_are_refused_with_lines_that_settle_them(rule, name, stack, layout):
    params = {name: np.ones((2, 3, 4))}
    with pytest.raises(ValueError, match=rf"cannot step params\['{name}'\].*could be a stack") as refusal:
        rule.init(params)
    for line in (
        str(refusal.value).partition("Give the rule ")[2].removesuffix(" for a convolution").split(" for a stack, or ")
    ):
        settled = eval(f"replace(rule, {line})", {"replace": replace, "rule": rule, "trackopt": to})
        assert settled.data_format == layout or settled.axes_of(name, params[name]) == to.Axes(*stack)
        settled.init(params)
    rule.init({name: np.ones((4, 3, 1))})


@pytest.mark.parametrize(
    ("kind", "axes", "message"),
    [
        (to.Muon, to.Axes(2, 1), "does not name different axes"),
        (to.Muon, to.Axes(1, -1), "does not name different axes"),
        (to.Muon, to.Axes(1, 0, parts=4), "do not make up the 6 outputs"),
        (to.Muon, lambda path, x: (1, 0), r"returned \(1, 0\)"),
        (to.SOAP, to.Axes(1, 0, parts=(4, 2)), "only equal ones"),
    ],
)
def test_axes_that_do_not_fit_are_refused(kind, axes, message):
    with pytest.raises(ValueError, match=rf"params\['w'\].*{message}"):
        kind(axes=axes).init({"w": np.ones((6, 5))})


@pytest.mark.parametrize(("name", "scale"), [("original", 1), ("spectral_unclamped", 0.5), ("match_rms_adamw", 0.8)])
def test_the_scales(name, scale):
    gradients = noise(1, 4, 16)
    assert_same_change(end_of(to.Muon(adjust_lr_fn=name), gradients), scale * end_of(to.Muon(), gradients), 0)


def test_the_derivative_through_muon_is_finite_at_a_zero_row():
    rule, x = to.Muon(), jax.numpy.ones((4, 3))
    derivative = jax.jit(jax.grad(lambda g: rule.step(rule.init(x), x, g)[1].sum()))
    for g in (noise(4, 3) * [[1], [0], [1], [1]], np.zeros((4, 3))):
        assert np.isfinite(derivative(g.astype(np.float32))).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_soap_leaves_a_row_without_a_gradient_where_it_is(dtype):
    gradients = noise(25, 30, 6).astype(dtype)
    gradients[:, 3::4] = gradients[:, :, 2] = 0
    x = end_of(to.SOAP(0.1), gradients)
    assert not x[3::4].any() and not x[:, 2].any() and x[0, 0]


def test_symmetric_products_from_their_upper_blocks(monkeypatch):
    monkeypatch.setattr(torch_products, "_LEAST_WIDTH", 1)
    for shape in [(10, 10), (9, 40), (40, 3)]:
        rule, g = to.Muon(), noise(*shape)
        found = rule.step(rule.init(x := torch.zeros(shape).double()), x, torch.tensor(g))[1]
        assert_same_change(found, end_of(rule, [g]), 0)


def test_without_instructions_for_bfloat16_no_product_is_in_it(monkeypatch):
    monkeypatch.setattr(torch_products, "_cpu_has_bfloat16", lambda: False)
    monkeypatch.setattr(torch, "bmm", None)
    rule, g = to.Muon(ns_dtype="bfloat16"), noise(8, 20)
    found = rule.step(rule.init(x := torch.zeros(8, 20)), x, torch.tensor(g).float())[1]
    assert_same_change(found, end_of(to.Muon(), [g]), 0, 0.05)


def test_flaxs_scanned_attention_is_refused_and_its_lora_has_its_layout():
    with pytest.raises(ValueError, match="attention of scanned layers"):
        to.Muon().init({"query": {"kernel": np.ones((3, 8, 2, 4))}})
    assert to.Muon().axes_of("/layer/lora_a/value", np.ones((16, 2))) == to.Axes(0, 1)


def test_soaps_derivative_where_its_gradients_do_not_span_a_side():
    def end(gradients):
        rule, x = to.SOAP(0.02, precondition_frequency=1), torch.ones(6, 3, dtype=torch.float64)
        state = rule.init(x)
        for g in gradients:
            state, x = rule.step(state, x, g)
        return x

    gradients = torch.randn(3, 6, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    assert torch.autograd.gradcheck(end, gradients.requires_grad_(), fast_mode=True, raise_exception=False)
