"""The fused paths: edges, strides, stale plans, threads, and what they cost in calls and memory."""

import os
import subprocess
import sys
import threading
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch

import trackopt as to
from tests.support.backend import bits, values
from trackopt._engine.plan import Plan
from trackopt.backends.arrays import NUMPY
from trackopt.backends.arrays.torch import TORCH
from trackopt.backends.cpu import jit, reader, threads
from trackopt.backends.cpu import kernels as cpu
from trackopt.backends.cpu.source import CHUNK
from trackopt.backends.cuda import source as cuda_source
from trackopt.testing._agreement.problem import laid_out

DTYPES = ("float64", "float32", "float16", "bfloat16")
BLOCK = cuda_source.THREADS * cuda_source.WIDTH * 4
SIZES = (0, 1, 15, 16, 17, 1000, BLOCK - 1, BLOCK, BLOCK + 1, CHUNK - 1, CHUNK, CHUNK + 1, 5 * CHUNK + 3)


def test_step_is_fused(fused):
    assert to.AdaTrack().backend(fused.array([1])) == ("llvm" if fused.library.device == "cpu" else "cuda")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", ["plain", "offset", "gaps"])
def test_every_element_is_updated_once(fused, dtype, layout):
    rule, starts = to.SGD(1.0, momentum=0.5), [np.arange(size) % 100.0 for size in SIZES]
    grads = [fused.array(x % 7, dtype) for x in starts]
    params = [laid_out(fused.library, x, dtype, layout) for x in starts]
    state, params = fused.stepper(rule)(rule.init(params), params, grads)
    for i, (x, found) in enumerate(zip(starts, params, strict=True)):
        np.testing.assert_array_equal(values(found), x - x % 7)
        np.testing.assert_array_equal(values(state[f"momentum/{i}"]), x % 7)


@pytest.mark.parametrize(
    "view", [np.s_[1:-1, 2:-3], np.s_[::2, ::3], np.s_[3, :], np.s_[:, 4], np.s_[1:-1, :], np.s_[2, 2, ...]], ids=str
)
@pytest.mark.parametrize("shape", [(7, 9), (5, 2 * CHUNK + 9)], ids=str)
def test_nothing_outside_a_view_is_written(fused, view, shape):
    base, expected = fused.library.array(np.zeros(shape), "float32"), np.zeros(shape)
    g = np.arange(expected[view].size).reshape(expected[view].shape)
    _, x = fused.stepper(to.SGD(1.0))(to.SGD().init(base[view]), base[view], fused.array(g, "float32"))
    np.testing.assert_array_equal(values(x), -g)
    expected[view] = -g if fused.path == "step_inplace" else 0
    np.testing.assert_array_equal(values(base), expected)


def test_numpys_own_layouts():
    rule, g = to.SGD(1.0), np.arange(40.0)
    unaligned = np.zeros(8 * 40 + 1, np.uint8)[1:].view(np.float64)
    field = np.zeros(40, [("pad", "u1"), ("x", "f8")])["x"]
    for x in (unaligned, field, np.zeros(40)[::-1]):
        rule.step_inplace(rule.init(x), x, g)
        np.testing.assert_array_equal(x, -g)
    x = np.zeros((40, 40))
    rule.step_inplace(rule.init(x), x, np.broadcast_to(g, (40, 40)))
    assert (x == -g).all()


def test_interleaved_views_are_not_tied(fused):
    base = fused.library.array(np.zeros((4, 6)))
    params, rule = [base[:, ::2], base[:, 1::2]], to.SGD(1.0)
    _, params = fused.stepper(rule)(rule.init(params), params, [fused.array(np.full((4, 3), g)) for g in (1, 2)])
    assert [set(values(x).flat) for x in params] == [{-1}, {-2}]


def test_a_gradient_that_overlaps_the_parameters_is_read_first(fused):
    base, rule = fused.library.array(np.arange(101.0)), to.SGD(1.0)
    _, x = fused.stepper(rule)(rule.init(base[1:]), base[1:], base[:-1])
    assert (values(x) == 1).all()


def test_a_plan_never_goes_stale(fused):
    """Between steps the arrays are replaced, re-laid and recast, and the settings change."""
    random, rule = np.random.default_rng(0), to.AdaTrack(0.1)
    x, y = fused.array(np.ones((6, 6))), np.ones((6, 6))
    state, expected, left_behind = rule.init(x), rule.init(y), []
    for _ in range(30):
        left_behind += [(array, values(array)) for array in (x, state["m"])]
        x, state["m"] = (
            laid_out(fused.library, values(a), "float64", random.choice(["plain", "transposed", "gaps"]))
            for a in (x, state["m"])
        )
        g = random.integers(-9, 9, (6, 6)) / 8
        rule = replace(rule, eps=random.uniform(), weight_decay=random.choice([0, 0.5]))
        grads = laid_out(
            fused.library, g, random.choice(fused.library.adapter.dtypes()), random.choice(["plain", "transposed"])
        )
        state, x = fused.stepper(rule)(state, x, grads)
        expected, y = rule.step_reference(expected, y, g)
        np.testing.assert_allclose(values(x), y, rtol=0, atol=1e-13)
    assert all((values(array) == then).all() for array, then in left_behind)


def test_a_lazily_negated_gradient_is_negative():
    rule, x, z = to.SGD(1.0), torch.zeros(3), torch.full((3,), 1j)
    state, _ = rule.step_inplace(rule.init(x), x, z.imag)
    rule.step_inplace(state, x, z.conj().imag)
    assert not x.any()


def test_new_numbers_and_gradients_cost_no_compilation_and_no_plan(monkeypatch):
    rule, params = to.AdaTrack(), [np.ones(5), np.ones(7)]
    state, _ = rule.step_inplace(rule.init(params), params, [np.ones(5), np.ones(7)])
    monkeypatch.setattr(cpu, "compile_kernel", None)
    monkeypatch.setattr(Plan, "__init__", None)
    kept = []
    for lr in (0.5, 0.0, 1.0):
        kept.append([np.ones(5), np.ones(7)])
        replace(rule, lr=lr, betas=(lr / 2, 0.5), eps=lr + 1).step_inplace(state, params, kept[-1])
    assert state["step"] == 4


@pytest.mark.parametrize(("rule", "calls"), [(to.AdaTrack(), 2), (to.MARS(), 4), (to.SARAH(rule=to.AdaTrack()), 2)])
def test_one_call_for_each_pass_and_dtype(monkeypatch, rule, calls):
    params = [np.ones(10 + i, ("float32", "float64")[i % 2]) for i in range(200)]
    grads = [x.copy() for x in params]
    launched, launch = [], cpu.Dense.bind
    monkeypatch.setattr(cpu.Dense, "bind", lambda *args: launched.append(1) or launch(*args))
    state = rule.init(params, grads if rule.refreshes else None)
    rule.step_inplace(state, params, to.Paired(grads, grads) if rule.refreshes else grads)
    assert len(launched) == calls


@pytest.mark.parametrize("rule", [to.AdaTrack(), to.AutoBayes(0.1), to.MARS()], ids=lambda r: type(r).__name__)
@pytest.mark.parametrize("stride", [1, 2])
def test_in_place_allocates_nothing_of_the_parameters_size(rule, stride):
    x, g = np.ones(stride * 2**23, np.float32)[::stride], np.ones(2**23, np.float32)
    state, _ = rule.step_inplace(rule.init(x), x, g)
    tracemalloc.start()
    rule.step_inplace(state, x, g)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 10


def test_sums_have_the_same_bits_for_any_number_of_threads(monkeypatch):
    random, rule, results = np.random.default_rng(0), to.AutoBayes(0.1), []
    params, grads = ([random.normal(size=size) for size in (17 * CHUNK + 5, 3, CHUNK)] for _ in range(2))
    for limit in (1, 2, 3, 7):
        monkeypatch.setattr(threads, "default_limit", lambda limit=limit: limit)
        results.append(bits(rule.step(*rule.step(rule.init(params), params, grads), params)))
    assert all(result == results[0] for result in results)


def test_sums_accumulate_in_float64(xp):
    g = np.r_[2.0**70, np.full(1000, 2.0**50)]  # float32 could neither hold these squares nor add them
    x = xp.array(np.zeros_like(g), "float32")
    state, _ = xp.stepper(to.STORM())(to.STORM().init(x), x, to.Paired(xp.array(g, "float32"), xp.array(g, "float32")))
    assert float(state["scalar/squares"]) == 2.0**140 + 1000 * 2.0**100


def test_threads_can_step_their_own_runs_at_once():
    rule, runs = to.SGD(1.0), [np.zeros(5 * CHUNK, np.float32) for _ in range(4)]

    def run(x):
        state = rule.init(x)
        for _ in range(20):
            rule.step_inplace(state, x, np.ones_like(x))

    workers = [threading.Thread(target=run, args=(x,)) for x in runs]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert all((x == -20).all() for x in runs)


def in_a_new_process(code, **environment):
    prelude = "import os, sys, threading, numpy as np, trackopt\nrule = trackopt.SGD(1.0)\n"
    environment = {**{k: v for k, v in os.environ.items() if k != "OMP_NUM_THREADS"}, **environment}
    done = subprocess.run(
        [sys.executable, "-c", prelude + code], env=environment, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_threads_can_take_their_first_steps_together():
    code = """
import gc
barrier, ends = threading.Barrier(6), []
def run(size):
    x = np.zeros(size)
    state = rule.init(x)
    barrier.wait()
    for _ in range(3):
        rule.step_inplace(state, x, np.ones(size))
        barrier.wait()
        gc.collect()
    ends.append(x[0])
sys.setswitchinterval(1e-6)
threads = [threading.Thread(target=run, args=(size,)) for size in range(1, 7)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
print(*ends)
"""
    assert in_a_new_process(code) == ["-3.0"] * 6


def test_a_float32_function_that_the_c_library_lacks():
    code = """
import dataclasses, llvmlite.binding
llvmlite.binding.add_symbol("hypotf", 0)
@dataclasses.dataclass(frozen=True)
class Hypot(trackopt.Rule):
    lr: float = 1.0
    def update(self, xp, k, x, g, s):
        return xp.hypot(x, g)
x = np.full(20, 3, np.float32)
print(Hypot().backend(x), *set(Hypot().step(Hypot().init(x), x, x + 1)[1]))
"""
    assert in_a_new_process(code) == ["llvm", "5.0"]


def test_import_loads_no_heavy_library():
    assert in_a_new_process("print(*{'torch', 'jax', 'cupy', 'optax', 'llvmlite', 'scipy'} & set(sys.modules))") == []
    assert in_a_new_process("print(trackopt.testing.__name__, hasattr(trackopt, 'Adamm'))") == [
        "trackopt.testing",
        "False",
    ]


def test_thread_limits_are_kept():
    step = "rule.step_inplace(rule.init(x), x, x + 1); print(threading.active_count())\n"
    assert in_a_new_process("x = np.zeros(2**20)\n" + step, OMP_NUM_THREADS="1") == ["1"]
    code = "import torch\nx = torch.zeros(2**20)\n" + "".join(
        f"torch.set_num_threads({n})\n{step}print(torch.get_num_threads())\n" for n in (1, 2)
    )
    assert in_a_new_process(code) == ["1", "1", "1", "2"]  # torch's own threads serve


def test_a_forked_child_steps_on_threads_of_its_own():
    code = """
trackopt.backends.cpu.threads.default_limit = lambda: 2
x = np.zeros(2**20)
state, _ = rule.step_inplace(rule.init(x), x, np.ones(2**20))
if os.fork() == 0:
    rule.step_inplace(state, x, np.ones(2**20))
    print(*set(x), threading.active_count(), flush=True)
    os._exit(0)
os.wait()
"""
    assert in_a_new_process(code) == ["-2.0", "2"]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_rounds_as_the_reference_does(fused, dtype):
    """Every half-precision value, moved by steps that end on and beside the ties."""
    x = values(np.arange(2**16, dtype=np.uint16).view(to.backends.arrays.numpy.numpy_dtype(dtype)))
    x = x[~(abs(x) < 1e-30)] if fused.library.device != "cpu" else x  # CuPy flushes float32 subnormals
    rule = to.SGD(1.0)
    for share in (2.0**-8, 2.0**-11, 3 * 2.0**-9, -0.77):
        with np.errstate(all="ignore"):
            g = fused.array(share * 2.0 ** np.floor(np.log2(abs(x))), "float32")
            params = fused.array(x, dtype)
        _, expected = rule.step_reference(rule.init(params), params, g)
        np.testing.assert_array_equal(values(fused.stepper(rule)(rule.init(params), params, g)[1]), values(expected))


def test_float16_without_f16c_runs_the_reference(monkeypatch):
    monkeypatch.setattr(jit, "cpu_features", lambda: {"f16c": False})
    assert "F16C" in to.SGD().backend(np.ones(1, np.float16))
    assert to.SGD().backend(np.ones(1, np.float32)) == "llvm"


@pytest.mark.huge
def test_more_values_than_an_int32_counts():
    n, rule = 2**31 + 1, to.SGD(0.5)
    x, g = np.ones(n, np.float16), np.ones(n, np.float16)
    rule.step_inplace(rule.init(x), x, g)
    assert x.view(np.uint16).min() == x.view(np.uint16).max() == np.float16(0.5).view(np.uint16)


def test_numpys_reader_sees_every_change():
    square, others = np.ones((4, 4))[1:, 1:], [np.ones(()), np.ones((0, 2)), np.ones((2, 1, 3), np.float16)]
    read, twin, frozen = reader.reader_of(NUMPY, [*others, square]), np.ones((5, 4))[2:, :3], square[...]
    assert read([*others, twin]) == np.uint64([array.ctypes.data for array in (*others, twin)]).tobytes()
    frozen.flags.writeable = False
    changed = [square.T, square[:2], square.copy(), square[None], square.view(np.int64), square.view(">f8"), frozen]
    changed += [np.ma.masked_array(square), torch.ones(3, 3), None]
    assert [read([*others, array]) for array in changed] == [None] * len(changed)


@pytest.mark.parametrize("native", [True, False])
def test_torchs_reader_sees_every_change(monkeypatch, native):
    if not native:
        monkeypatch.setattr(reader, "describer", lambda kind: None)
    elif not reader.describer(torch.Tensor):
        pytest.skip("this torch lacks DLPack's C exchange API")
    square, others = (
        torch.ones(4, 4)[1:, 1:],
        [torch.ones(()), torch.ones(0, 2), torch.nn.Parameter(torch.ones(2, 1, 3))],
    )
    read = reader.reader_of(TORCH, [*others, square])
    twin = torch.ones(5, 4)[2:, :3]
    assert read([*others, twin]) == np.uint64([array.data_ptr() for array in (*others, twin)]).tobytes()
    changed = [
        square.t(),
        square[:2],
        square.clone(),
        square[None],
        square.view(torch.int32),
        torch.ones(4, 4).half()[1:, 1:],
    ]
    changed += [
        square.to_sparse(),
        torch.ones(4, 4, device="meta")[1:, 1:],
        torch.nn.Parameter(square),
        np.ones((3, 3)),
        None,
    ]
    assert [read([*others, array]) for array in changed] == [None] * len(changed)
    assert read(others) is None
