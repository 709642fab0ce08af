"""Both CUDA kernels, on the real CuPy: on a GPU if there is one, and on the host if not."""

from dataclasses import replace

import cupy
import numpy as np
import pytest
from cupy.cuda import compiler

import trackopt as to
from tests.support import user_rules
from tests.support.backend import assert_same_change, bits
from trackopt._engine.analysis import trace_all_segments
from trackopt._protocol.rule import routes_of
from trackopt.backends.cuda import kernels, source
from trackopt.backends.ir.signature import Signature
from trackopt.testing import assert_backends_agree
from trackopt.testing._catalogue import catalogue
from trackopt.testing._libraries import probe

CASES = {**catalogue(), **{kind.__name__: (kind(),) for kind in (user_rules.EveryOperation, user_rules.Normalised)}}
# Half precision is the same code for every rule.
DTYPES = {
    "AdaTrack": None,
    "Compact": None,
    "AutoBayes": ("float64", "float16"),
    "EveryOperation": ("float64", "float32"),
}


@pytest.fixture
def launched(monkeypatch):
    names, once = [], kernels._Kernel.once
    monkeypatch.setattr(kernels._Kernel, "once", lambda own, *a: names.append(type(own).__name__) or once(own, *a))
    return names


@pytest.mark.parametrize("name", CASES)
def test_both_kernels_equal_the_reference(launched, name):
    dtypes, library = DTYPES.get(name, "float32"), probe("cupy")
    assert CASES[name][0].backend(cupy.ones((1, 1))) == "cuda"
    fused = library.paths[:2] if name in DTYPES else ("step_inplace",)  # on the host, each path compiles for seconds
    libraries = [replace(library, paths=fused), replace(library, paths=("step_reference",), has_kernels=False)]
    assert_backends_agree(*CASES[name], steps=4, dtypes=dtypes, libraries=libraries)
    assert "Dense" in launched
    assert "Strided" in launched or CASES[name][-1] is not None


@pytest.mark.parametrize("name", ["DSGT", "GTAdam"])
def test_rules_with_their_own_shapes_reach_the_elementwise_kernel(launched, name):
    rule, start = CASES[name]
    grads = {key: cupy.asarray(x) for key, x in start.items()}
    found, expected = (rule.init(grads), grads), (rule.init(start), start)
    grads = {key: x.copy(order="F") for key, x in grads.items()}
    for _ in range(3):
        found = rule.step(found[0], found[1], grads)
        expected = rule.step_reference(*expected, start)
    assert "Strided" in launched
    for key, x in start.items():
        assert_same_change(found[1][key].get(), expected[1][key], x)


def test_sizes_round_a_block_take_one_launch_a_pass(launched):
    rule, block = to.MARS(), source.THREADS * source.WIDTH * 4
    sizes = [0, 1, 3, 4, 5, block - 1, block, block + 1, 8 * block + 1, *range(100, 150)]
    start = [np.arange(size, dtype=np.float64) % 7 for size in sizes]
    params = list(map(cupy.asarray, start))
    found, expected = rule.step(rule.init(params), params, params), rule.step_reference(rule.init(start), start, start)
    assert launched == ["Dense"] * 2
    for x, *arrays in zip(found[1][2:], expected[1][2:], start[2:], strict=True):
        assert_same_change(x.get(), *arrays)


def test_alignment_changes_no_bit_of_a_sum():
    rule, g, ends = to.AutoBayes(0.1), cupy.asarray(np.random.default_rng(0).normal(size=50_000)), []
    for offset in (0, 1):
        moved = cupy.zeros(len(g) + 1)[offset:][: len(g)]
        moved[...] = g
        ends.append(bits(rule.step(rule.init(g), g, moved)))
    assert ends[0] == ends[1]


def test_negative_strides():
    rule, x = to.SGD(1.0), cupy.zeros(9)
    rule.step_inplace(rule.init(x), x[::-1], cupy.asarray(np.arange(9.0)))
    assert x.tolist() == list(range(-8, 1))


def test_loads_are_wide_and_float32_stays_float32():
    program = trace_all_segments(routes_of(to.AdaTrack()).any)[0].programs[0]
    text = source.multi_tensor_source(Signature(program, "float32", ("float32",) * 4, ("float32",) * 3))
    ptx = compiler._NVRTCProgram(text).compile((*source.OPTIONS, "-arch=compute_90"))[0].decode()
    lines = [line.split()[0] for line in ptx.splitlines() if line.strip()]
    assert sum(op.startswith("ld") and ".v4." in op for op in lines) >= 4
    assert sum(op.startswith("st") and ".v4." in op for op in lines) >= 3
    assert not [op for op in lines if op.endswith(".f64") and not op.startswith(("ld", "cvt"))]
    assert ".local" not in ptx


def test_the_counter_stays_on_the_host_and_capture_is_refused():
    rule, x, g = to.AdaTrack(), cupy.ones(8, np.float32), cupy.ones(8, np.float32)
    state, _ = rule.step_inplace(rule.init(x), x, g)
    assert isinstance(state["step"], np.ndarray)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        with pytest.raises(RuntimeError, match="CUDA graph"):
            rule.step_inplace(state, x, g)
        stream.end_capture()
    assert state["step"] == 1
