import gc
import signal
from contextlib import suppress

import pytest

from tests.cuda import host
from tests.cuda.host import runtime
from tests.support.backend import Backend
from trackopt.testing._libraries import KNOWN, PATHS, probe

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts a background job with it ignored

if host.is_needed():
    runtime.install()

with suppress(ImportError):  # the first run on a GPU may have neither
    import jax

    jax.config.update("jax_num_cpu_devices", 4)  # for sharding
with suppress(ImportError):
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
    settings.load_profile("seeded")

OTHER_PATHS = {"jax": ("step", "jit"), "jax-cuda": ("step", "jit"), "array-api-strict": ("step", "step_inplace")}


@pytest.fixture(autouse=True)
def _no_faults_on_the_host():
    yield
    found, runtime.faults[:] = runtime.faults.copy(), []
    assert not found


@pytest.fixture(autouse=True, scope="module")
def _small_heap():
    """A worker gathers millions of objects, through which each optimizer without a model would search for it."""
    gc.collect()
    gc.freeze()


def _backend(name, path):
    library = probe(name)
    if isinstance(library, str):
        pytest.skip(f"{name}: {library}")
    with library.precision("float64"):
        yield Backend(library, path)


@pytest.fixture(
    params=[
        (name, path)
        for name in KNOWN
        if name != "jax-cuda" or not host.is_needed()
        for path in OTHER_PATHS.get(name, PATHS)
    ],
    ids="-".join,
)
def xp(request):
    """Every library, on each of its paths."""
    yield from _backend(*request.param)


@pytest.fixture(params=[(name, path) for name in KNOWN if name not in OTHER_PATHS for path in PATHS[:2]], ids="-".join)
def fused(request):
    """The libraries and paths that run kernels."""
    yield from _backend(*request.param)


# JAX, and CuPy on the host, compile for each rule. In these sweeps their cases are slow, but for a few rules'.
_QUICK_RULES = {"AdaTrack", "AutoBayes", "SARAH", "Lion", "Muon", "Compact"}
_ON_HOST = ("cupy-",) * host.is_needed()
_SLOW_BACKENDS = {
    "test_whole_trajectory": ("jax-step-", *_ON_HOST),
    "test_a_nan_gradient_stays_visible": ("jax-step-", "jax-jit-"),
    "test_a_zero_lr_moves_nothing": _ON_HOST,
    "test_guarded_equals_clipping_and_then_stepping": _ON_HOST,
    "test_a_skipped_step_leaves_no_trace": _ON_HOST,
    "test_the_named_rows_take_a_dense_step_and_the_others_none": _ON_HOST,
    "test_decay_and_momentum_of_sgd_and_adagrad_reach_every_row": _ON_HOST,
    "test_a_gradient_that_would_overflow_the_state_is_skipped": _ON_HOST,
    "test_tracking_sees_the_gradient_that_an_inner_guard_clipped": _ON_HOST,
    "test_a_skip_reaches_the_wrappers_round_the_guard": _ON_HOST,
    "test_a_run_goes_on_in_another_library_and_comes_back": ("jax-", *_ON_HOST),
}


def pytest_itemcollected(item):
    backends = _SLOW_BACKENDS.get(item.originalname)
    if backends and item.callspec.id.startswith(backends) and item.callspec.id.rpartition("-")[2] not in _QUICK_RULES:
        item.add_marker(pytest.mark.slow)
