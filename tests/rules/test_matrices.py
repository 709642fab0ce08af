"""Muon, SOAP and Adafactor on the shapes of real models."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import jax
import numpy as np
import pytest
import pytorch_optimizer
import torch
from torch import nn

import trackopt as to
import trackopt.torch as front
from tests.support.backend import assert_same_change, values
from trackopt.testing import assert_backends_agree

MATRIX_RULES = [to.Muon(0.1), to.SOAP(0.1, precondition_frequency=2)]


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape)


def end_of(rule, x, gradients):
    state = rule.init(x)
    for g in gradients:
        state, x = rule.step(state, x, g)
    return x


def in_torch(kind, gradients, **options):
    param = nn.Parameter(torch.zeros_like(gradients[0]))
    optimizer = kind([param], **options)
    for g in gradients:
        param.grad = g.clone()
        optimizer.step()
    return values(param)


@pytest.mark.parametrize("rule", MATRIX_RULES, ids=["Muon", "SOAP"])
def test_a_convolution_is_flattened_in_either_layout(rule):
    gradients = noise(6, 12, 3, 2, 2)
    expected = end_of(rule, np.zeros((12, 12)), gradients.reshape(6, 12, 12)).reshape(12, 3, 2, 2)
    assert_same_change(end_of(rule, np.zeros((12, 3, 2, 2)), gradients), expected, 0)
    as_in_flax = replace(rule, data_format="channels_last")
    found = end_of(as_in_flax, np.zeros((2, 2, 3, 12)), gradients.transpose(0, 3, 4, 2, 1))
    assert_same_change(found.transpose(3, 2, 0, 1), expected, 0, 1e-7)


@pytest.mark.parametrize("shape", [(9, 9), (9, 40), (40, 9), (1, 9)])
@pytest.mark.parametrize("ns_steps", [0, 1, 2, 5, 6, 11])
def test_muons_iteration_is_the_polynomial_of_the_singular_values(shape, ns_steps):
    left, singular, right = np.linalg.svd(noise(*shape), full_matrices=False)
    singular = singular * 0.4 ** np.arange(len(singular))
    g, singular = (left * singular) @ right, singular / np.linalg.norm(singular)
    for _ in range(ns_steps):
        singular = 3.4445 * singular - 4.775 * singular**3 + 2.0315 * singular**5
    found = end_of(to.Muon(1.0, ns_steps=ns_steps), np.zeros(shape), [g])
    assert_same_change(found, -(max(1, shape[0] / shape[1]) ** 0.5) * (left * singular) @ right, 0)


@pytest.mark.parametrize("shape", [(4, 4), (4, 9)])
def test_many_iterations_do_not_overflow(shape):
    x = end_of(to.Muon(1.0, ns_coefficients=(3.0, -3.2, 1.2), ns_steps=99), np.zeros(shape, "f4"), noise(1, *shape))
    assert np.linalg.svdvals(x) == pytest.approx(1, abs=0.25)


def test_muons_scale_follows_the_outputs():
    gradients = noise(2, 8, 2)
    found = end_of(to.Muon(data_format="channels_last"), np.zeros((2, 8)), gradients.transpose(0, 2, 1))
    assert_same_change(found.T, end_of(to.Muon(), np.zeros((8, 2)), gradients), 0)


def test_muon_refuses_a_vector_and_says_what_to_do():
    with pytest.raises(ValueError, match=r"Muon cannot step params\['bias'\]: it has the shape \(4,\).*the model"):
        front.Muon(nn.Conv2d(4, 4, 3).named_parameters())
    with pytest.raises(ValueError, match=r"cannot step params\['b'\]"):
        to.Guarded(to.Muon()).init({"b": np.ones(3)})


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="torch has it from 2.9")
@pytest.mark.parametrize("ns_dtype", [None, "bfloat16"])
@pytest.mark.parametrize("shape", [(48, 32), (32, 128)])
def test_muon_is_torchs_but_for_rounding(ns_dtype, shape):
    gradients = torch.tensor(noise(20, *shape)).float()
    found, expected = in_torch(front.Muon, gradients, ns_dtype=ns_dtype), in_torch(torch.optim.Muon, gradients)
    assert np.linalg.norm(found - expected) < 0.03 * np.linalg.norm(expected)


@pytest.mark.parametrize("shape", [(32, 32), (32, 128), (1, 50)])
def test_bfloat16_changes_a_step_by_about_two_per_cent(shape):
    gradients = torch.tensor(noise(10, *shape)).float()
    found, expected = ([in_torch(front.Muon, [g], ns_dtype=own) for g in gradients] for own in ("bfloat16", None))
    assert np.linalg.norm(np.subtract(found, expected)) < 0.025 * np.linalg.norm(expected)


def test_the_torch_class_iterates_in_bfloat16_unless_told_and_a_group_may_differ():
    g = torch.tensor(noise(12, 30)).float()
    params = [nn.Parameter(torch.zeros_like(g)) for _ in range(2)]
    optimizer = front.Muon([{"params": params[:1]}, {"params": params[1:], "ns_dtype": None}])
    params[0].grad = params[1].grad = g
    optimizer.step()
    for param, rule in zip(params, (to.Muon(ns_dtype="bfloat16"), to.Muon()), strict=True):
        assert torch.equal(param, end_of(rule, torch.zeros_like(g), [g]))
    assert not torch.equal(*params)


def test_muon_iterates_in_bfloat16_on_every_library(xp):
    if "bfloat16" not in xp.library.adapter.dtypes():
        pytest.skip("it has no bfloat16")
    gradients = noise(2, 6, 4)
    found = values(xp.run(to.Muon(ns_dtype="bfloat16"), np.zeros((6, 4)), gradients, "float32")[1])
    expected = end_of(to.Muon(), np.zeros((6, 4)), gradients)
    assert 0.003 < np.linalg.norm(found - expected) / np.linalg.norm(expected) < 0.04


def test_muon_keeps_full_precision_where_torch_may_reduce_it():
    gradients = torch.tensor(noise(2, 64, 128)).float()
    expected = in_torch(front.Muon, gradients.double(), ns_dtype=None)
    torch.set_float32_matmul_precision("medium")
    try:
        assert_same_change(in_torch(front.Muon, gradients, ns_dtype=None), expected, 0, 1e-4)
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(("shape", "longest"), [((7, 7), 99), ((30, 5), 10), ((5, 30), 10), ((9,), 99)])
def test_soap_follows_the_published_package_through_its_refreshes(shape, longest):
    gradients = torch.tensor(noise(45, *shape))
    expected = in_torch(pytorch_optimizer.SOAP, gradients, max_precondition_dim=longest)
    assert_same_change(in_torch(front.SOAP, gradients, max_precond_dim=longest), expected, 0, 1e-5)  # its QR is float32


def test_soap_is_the_same_everywhere_while_gradients_span_only_a_part():
    rule = to.SOAP(0.1, precondition_frequency=2, precondition_1d=True)
    params = {"thin": np.ones((24, 2)), "vector": np.ones(9), "scalar": np.ones(()), "empty": np.ones((0, 3))}
    assert assert_backends_agree(rule, params, steps=6, dtypes="float64", libraries=["numpy", "torch"])


def test_soap_starts_from_a_zero_gradient():
    gradients = noise(8, 4, 3) * (np.arange(8) > 0)[:, None, None]
    found = end_of(to.SOAP(0.1, (0.9, 0.95), eps=0, weight_decay=0), np.zeros((4, 3)), gradients)
    assert_same_change(found, end_of(to.Adam(0.1, (0.9, 0.95), eps=0), np.zeros((4, 3)), gradients[1:]), 0)


def test_under_jit_soap_factorises_only_in_a_branch():
    rule, x = to.SOAP(), jax.numpy.ones((3, 2))
    equations = jax.make_jaxpr(rule.step)(rule.init(x), x, x).eqns
    assert [equation.primitive.name for equation in equations].count("cond") == 2
    assert not any(" qr[" in str(equation) for equation in equations if equation.primitive.name != "cond")


def test_soap_parameters_with_different_counts_refresh_at_their_own_times():
    gradients = torch.tensor(noise(9, 4, 4))
    early, late = (nn.Parameter(torch.zeros(4, 4).double()) for _ in range(2))
    optimizer = front.SOAP([early, late], precondition_frequency=3)
    for t, g in enumerate(gradients):
        early.grad, late.grad = g, g if t > 1 else None
        optimizer.step()
    for param, own in ((early, gradients), (late, gradients[2:])):
        assert_same_change(values(param), in_torch(front.SOAP, own, precondition_frequency=3), 0)


@pytest.mark.parametrize("shape", [(300, 500), (2, 70_000), (3, 4, 5, 6), (1, 1)])
@pytest.mark.parametrize("scale", [1, 1e-9])
def test_adafactor_is_torchs_across_chunks_and_ranks(shape, scale):
    gradients = scale * torch.tensor(noise(3, *shape))
    assert_same_change(in_torch(front.Adafactor, gradients), in_torch(torch.optim.Adafactor, gradients), 0)


@pytest.mark.parametrize(("rule", "arrays"), [(to.Adafactor(), 0.25), (to.Muon(), 1.25)], ids=["Adafactor", "Muon"])
def test_a_steps_temporary_memory(rule, arrays):
    params, grads = ([np.ones((64, 512), np.float32) for _ in range(40)] for _ in range(2))
    state = rule.init(params)
    rule.step_inplace(state, params, grads)
    tracemalloc.start()
    rule.step_inplace(state, params, grads)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < arrays * sum(x.nbytes for x in params)


def test_threads_do_not_share_the_buffers_of_strided_arrays():
    def end(seed):
        return end_of(to.Adafactor(), np.ones((300, 500)), np.random.default_rng(seed).normal(size=(8, 300, 500)))

    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(end, range(4))), list(map(end, range(4))))


@pytest.mark.parametrize("rule", MATRIX_RULES, ids=["Muon", "SOAP"])
def test_compact_storage(rule):
    x, gradients = np.zeros((40, 40), np.float32), noise(12, 40, 40).astype(np.float32)
    found, expected = end_of(to.Compact(rule), x, gradients), end_of(rule, x, gradients)
    assert to.Compact(rule).init(x)["m"].dtype == np.int8
    assert 0 < np.linalg.norm(found - expected) < 0.2 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (to.Muon, {"adjust_lr_fn": "rms"}, 'adjust_lr_fn must be None, "original", "match_rms_adamw" or'),
        (to.Muon, {"ns_coefficients": (1, 2)}, "3 numbers"),
        (to.Muon, {"ns_steps": 100}, "ns_steps must be in"),
        (to.SOAP, {"precondition_frequency": 0}, "precondition_frequency must be"),
        (to.SOAP, {"data_format": "NHWC"}, "data_format must be"),
        (to.Adafactor, {"eps": 1e-8}, "eps must be a pair"),
        (to.ScheduleFree, {"rule": to.IGT(0.1)}, "cannot wrap IGT"),
    ],
)
def test_refusals(kind, options, message):
    with pytest.raises(ValueError, match=message):
        kind(**options)


def test_a_pass_over_all_tensors_cannot_be_conditional():
    @dataclass(frozen=True)
    class Wrong(to.Rule):
        lr: float = 0.1
        passes = (to.Whole(max, "all", when="due"),)

    with pytest.raises(ValueError, match="has `when`"):
        Wrong().init(np.ones(1))
