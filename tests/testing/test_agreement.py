"""All backends agree on every rule, and the helper that says so sees what it must."""

import random
import subprocess
import sys
import tracemalloc
from dataclasses import dataclass

import mlx.core as mx
import numpy as np
import pytest

import trackopt as to
from tests.cuda import host
from tests.support import oracles, problem, user_rules
from tests.support.backend import Backend, assert_same_change
from trackopt.backends.cpu import kernels as cpu
from trackopt.backends.cpu import source as llvm_source
from trackopt.testing import Library, assert_backends_agree, installed_libraries
from trackopt.testing._agreement.check import check
from trackopt.testing._catalogue import catalogue
from trackopt.testing._libraries import probe

NUMPY = [probe("numpy")]
CASES = {
    **catalogue(),
    "AdaTrack, three arrays": (to.AdaTrack(0.01, (0.9, 0.99, 0.5), eps_root=1e-4, start="first", weight_decay=0.1),),
    "AutoBayes, preconditioned": (to.AutoBayes(0.01, precondition=True),),
    "SARAH(Tracked(Adam))": (to.SARAH(rule=to.Tracked(to.Adam(0.01))),),
    "MARS, exact": (to.MARS(exact=True),),
    "Bayes, diagonal": (oracles.CASES["Bayes-diagonal"][0], problem.split(np.arange(9) / 8)),
    **{
        kind.__name__: (kind(), problem.split(np.arange(9) / 8))
        for kind in (user_rules.Factored, user_rules.Orthogonal)
    },
    "Guarded(Averaged(Tracked(Factored)))": (
        to.Guarded(to.Averaged(to.Tracked(user_rules.Factored())), 1),
        problem.split(np.arange(9) / 8),
    ),
    **{kind.__name__: (kind(),) for kind in (user_rules.EveryOperation, user_rules.Centred, user_rules.Normalised)},
}


QUICK = ("AdaTrack", "AutoBayes", "SARAH", "Muon", "Lion", "EveryOperation")  # the oracles hold all in every library


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in CASES]
)
def test_backends_agree(name):
    # On the host CuPy compiles for long, so it has only the runs of tests/cuda.
    libraries = [library for library in installed_libraries() if library.name != "cupy" or not host.is_needed()]
    runs = assert_backends_agree(*CASES[name], steps=6, dtypes="float32", libraries=libraries)
    assert {run.library for run in runs} == {library.name for library in libraries}
    others = {"float64", "float16", "bfloat16"}
    if name not in ("AdaTrack", "AutoBayes", "SARAH", "DSGT", "Compact"):
        # Half precision is shared code, and the oracles hold every library in float64.
        libraries, others = [library for library in libraries if library.has_kernels], {"float64", "bfloat16"}
    runs = assert_backends_agree(*CASES[name], steps=6, dtypes=others, libraries=libraries)
    assert {run.dtype for run in runs} == others


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_backends_agree_in_half_precision(name):
    libraries = [library for library in installed_libraries() if library.name != "cupy" or not host.is_needed()]
    runs = assert_backends_agree(*CASES[name], steps=6, dtypes=("float16", "bfloat16"), libraries=libraries)
    assert {run.dtype for run in runs} == {"float16", "bfloat16"}


def test_the_self_check_has_every_rule():
    assert {type(rule) for rule, _ in catalogue().values()} == {*oracles.kinds(), to.Compact}  # it has no maths


@pytest.fixture
def plant(monkeypatch):
    """Edits the source of the CPU kernels."""

    def replace(old, new, only_if=""):
        def source(signature, access):
            text = llvm_source.llvm_source(signature, access)
            return text.replace(old, new) if only_if in text else text

        monkeypatch.setattr(cpu, "llvm_source", source)
        forget()

    def forget():
        cpu.compile_kernel.cache_clear()
        to._functional.jobs.remembered.cache_clear()

    yield replace
    forget()


def test_it_catches_a_kernel_that_skips_its_tail(plant):
    plant("%tail.more = icmp slt", "%tail.more = icmp sgt")
    with pytest.raises(AssertionError, match=r"AdaTrack on numpy, step, float64: at step 1, (params|state)/"):
        assert_backends_agree(to.AdaTrack())


def test_it_catches_a_rule_with_hidden_state():
    @dataclass(frozen=True)
    class Noisy(to.Rule):
        lr: float = 0.1

        def update(self, xp, k, x, g, s):
            return x - k.lr * (g + random.random())

    with pytest.raises(AssertionError, match=r"Noisy on numpy, step_reference, float64: at step 5, params/.* resumed"):
        assert_backends_agree(Noisy())


def test_it_catches_a_step_that_writes_into_its_input():
    class Scribbler(to.SGD):
        def step(self, state, params, grads):
            return self.step_inplace(state, params, grads)

    with pytest.raises(AssertionError, match=r"at step 1, state/step was changed by the step"):
        assert_backends_agree(Scribbler())


def test_it_catches_a_lost_dtype():
    class Widening(to.SGD):
        def step(self, state, params, grads):
            state, params = super().step(state, params, grads)
            return state, {**params, "tail": params["tail"].astype(np.float64)}

    with pytest.raises(AssertionError, match="at step 1, params/tail has dtype float64, not float32"):
        assert_backends_agree(Widening(), libraries=NUMPY)


def test_it_catches_state_that_shares_the_gradients():
    class Keeper(to.MARS):
        def step(self, state, params, grads):
            state, params = super().step(state, params, grads)
            return {**state, "g_prev/tail": grads["tail"]}, params

    with pytest.raises(AssertionError, match="state/g_prev/tail shares memory with grads/tail"):
        assert_backends_agree(Keeper(), libraries=NUMPY)


def test_the_self_check_names_the_rule_and_backend_of_a_planted_fault(plant, capsys):
    plant("fadd", "fsub", only_if="llvm.sqrt")
    assert not check(None, NUMPY)
    output = capsys.readouterr().out
    assert "FAILED RAT on numpy" in output
    assert "FAILED SGD" not in output


def test_the_self_check_command_names_what_is_missing(tmp_path):
    for name in ("torch", "jax", "cupy", "array_api_strict", "ml_dtypes"):
        (tmp_path / f"{name}.py").write_text(f"raise ImportError('No module named {name}')")
    command = [sys.executable, "-m", "trackopt", "check"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "All agree." in done.stdout
    assert "`pip install torch`" in done.stdout


@pytest.mark.parametrize("name", ["AdaTrack", "Guarded", "AutoBayes", "SVRG", "Adafactor", "Muon", "SOAP"])
def test_mlx_runs_the_reference(name):
    rule, ones = oracles.CASES[name][0], mx.ones(1)
    found = problem.trajectory(rule, Backend(Library("mlx", "", "cpu", ones), "step"))
    assert_same_change(found, problem.trajectory(rule, Backend(NUMPY[0], "step")), problem.X0, 1e-5)
    assert rule.backend(ones) == "reference: mlx.core arrays have no kernel"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"libraries": ["array-api-strict"], "dtypes": ["bfloat16"]}, "nothing can be run in bfloat16"),
        ({"libraries": ["mxnet"]}, "'mxnet' is none of"),
        ({"libraries": []}, "no library was given"),
        ({"dtypes": []}, "nothing was run"),
    ],
)
def test_it_does_not_pass_with_nothing_run(arguments, message):
    with pytest.raises(AssertionError, match=message):
        assert_backends_agree(to.SGD(), **arguments)


def test_asking_what_is_missing_does_not_start_jax():
    code = "import sys, trackopt.testing as t; t.missing_libraries(); print('jax' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_it_holds_a_few_copies_of_a_large_layer():
    layer = np.ones((768, 3072), np.float32)
    tracemalloc.start()
    assert_backends_agree(to.AdaTrack(), {"w": layer}, steps=3, dtypes="float32", libraries=["numpy"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 32 * layer.nbytes
