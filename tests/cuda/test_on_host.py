"""The CUDA sources and their launch code, without a GPU: NumPy's memory passes for a device's."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest

import trackopt as to
from tests import user_rules
from tests.backend import assert_same_change, bits
from tests.cuda import host
from trackopt import _functional
from trackopt._rule import routes_of
from trackopt._step.traces import rehearsal
from trackopt.backends.arrays.numpy import NUMPY, NumpyAdapter
from trackopt.backends.cuda import kernels as cuda
from trackopt.backends.cuda import source as cuda_source
from trackopt.backends.ir.signature import Signature
from trackopt.testing import assert_backends_agree
from trackopt.testing._catalogue import catalogue
from trackopt.testing._libraries import probe

FUSED = [replace(probe("numpy"), name="cuda on the host", paths=("step", "step_inplace"))]
CASES = {**catalogue(), **{kind.__name__: (kind(),) for kind in (user_rules.EveryOperation, user_rules.Normalised)}}
IN_EVERY_DTYPE = ("AdaTrack", "AutoBayes", "EveryOperation")


def forget():
    for cached in (_functional._plan_cache, cuda.multi_tensor_kernel, cuda.elementwise_kernel):
        cached.cache_clear()


@pytest.fixture
def launches(monkeypatch, tmp_path):
    fake = host.fake_cupy(tmp_path)
    monkeypatch.setattr(cuda, "cupy", fake)
    monkeypatch.setattr(NUMPY, "layout", lambda array: NumpyAdapter.layout(NUMPY, array)._replace(gpu=0))
    monkeypatch.setattr(NUMPY, "stream", nullcontext)
    forget()
    yield fake.launches
    forget()


@pytest.mark.parametrize("name", CASES)
def test_both_kernels_compile_and_equal_the_reference(launches, name):
    dtypes = ("float64", "float32", "float16", "bfloat16") if name in IN_EVERY_DTYPE else ("float32",)
    assert CASES[name][0].backend(np.ones(1)) == "cuda"
    assert_backends_agree(*CASES[name], steps=6, dtypes=dtypes, libraries=FUSED)
    assert "multi-tensor" in launches
    assert "elementwise" in launches or CASES[name][-1] is not None


def test_many_tensors_take_one_launch_a_pass(launches):
    rule, block = to.MARS(), cuda_source.THREADS * cuda_source.WIDTH * 4
    sizes = [0, 1, 3, 4, 5, block - 1, block, block + 1, 8 * block + 1, *range(100, 150)]
    params = [np.arange(size, dtype=np.float32) % 7 for size in sizes]
    state = rule.init(params)
    assert bits(rule.step(state, params, params)) == bits(rule.step_reference(state, params, params))
    assert launches == ["multi-tensor"] * 2


def test_alignment_changes_no_bit_of_a_sum(launches):
    rule, g, ends = to.AutoBayes(0.1), np.random.default_rng(0).normal(size=50_000), []
    for offset in (0, 1):
        moved = np.zeros(len(g) + 1)[offset:][: len(g)]
        moved[...] = g
        ends.append(bits(rule.step(rule.init(g), g, moved)))
    assert ends[0] == ends[1]


def test_negative_strides(launches):
    rule, x = to.SGD(1.0), np.zeros(9)
    rule.step_inplace(rule.init(x), x[::-1], np.arange(9.0))
    assert x.tolist() == list(range(-8, 1))


def test_loads_are_wide_and_float32_stays_float32():
    program = rehearsal(routes_of(to.AdaTrack()).any)[0].programs[0]
    signature = Signature(program, "float32", ("float32",) * 4, ("float32",) * 3)
    ptx = host.compile_with_nvrtc(cuda_source.multi_tensor_source(signature), cuda_source.OPTIONS, "PTX").decode()
    lines = [line.split()[0] for line in ptx.splitlines() if line.strip()]
    assert sum(op.startswith("ld") and ".v4." in op for op in lines) >= 4
    assert sum(op.startswith("st") and ".v4." in op for op in lines) >= 3
    assert not [op for op in lines if op.endswith(".f64") and not op.startswith(("ld", "cvt"))]
    assert ".local" not in ptx


@pytest.mark.parametrize("name", [name for name, case in catalogue().items() if name in ("DSGT", "GTAdam")])
def test_rules_with_whole_passes_reach_the_elementwise_kernel(launches, name):
    rule, params = CASES[name]
    params = {key: np.asfortranarray(x) for key, x in params.items()}
    state, x = rule.init(params), params
    expected_state, expected = state, params
    for _ in range(3):
        state, x = rule.step(state, x, params)
        expected_state, expected = rule.step_reference(expected_state, expected, params)
        x = {key: np.asfortranarray(leaf) for key, leaf in x.items()}
    assert "elementwise" in launches
    for key, start in params.items():
        assert_same_change(x[key], expected[key], start)
