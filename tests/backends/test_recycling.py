"""A pure step's large results take the memory of dead ones, and never that of a living one."""

import gc
import tracemalloc

import numpy as np
import pytest
import torch

import trackopt as to
from trackopt.backends.cpu.kernels import LEAST_STREAMED_BYTES

SIZE = 2**17 + 3
LIBRARIES = pytest.mark.parametrize("library", [np.asarray, torch.from_numpy], ids=["numpy", "torch"])


def normal(seed, size=SIZE):
    return np.random.default_rng(seed).normal(size=size).astype(np.float32)


def address(array):
    return np.asarray(array).ctypes.data


@LIBRARIES
def test_a_run_goes_round_two_sets_of_memory(library):
    rule, params, grads = to.AdaTrack(), library(normal(0)), library(normal(1))
    state, seen = rule.init(params), set()
    for step in range(12):
        state, params = rule.step(state, params, grads)
        if step >= 2:
            seen |= {address(params), address(state["m"]), address(state["v"])}
        np.empty(SIZE, np.float32)  # it would take a block that had gone back to malloc
    assert len(seen) == 6


@LIBRARIES
@pytest.mark.parametrize(
    "hold",
    [lambda a: a, lambda a: a[5::7], lambda a: np.asarray(a)[1:], lambda a: memoryview(np.asarray(a)), np.from_dlpack],
    ids=["itself", "view", "numpy view", "buffer", "dlpack"],
)
def test_what_is_held_keeps_its_values(library, hold):
    rule, params, held = to.Guarded(to.AdaTrack(0.1)), library(normal(0)), []
    state = rule.init(params)
    for step in range(12):
        state, params = rule.step(state, params, library(normal(step) * (np.nan if step == 7 else 1)))
        if step % 3:
            view = hold(params if step % 2 else state["rule.v"])
            held.append((view, np.asarray(view).copy()))
            del view
    for view, values in held:
        np.testing.assert_array_equal(np.asarray(view), values)


@LIBRARIES
def test_the_spares_are_one_step_s_results_and_go_with_the_state(library):
    rule, params, grads, n_bytes = to.Adam(), library(normal(0)), library(normal(1)), 4 * SIZE
    state = rule.init(params)
    rule.step(state, params, grads)
    tracemalloc.start()
    try:
        history = []
        for _ in range(8):
            state, params = rule.step(state, params, grads)
            history.append((state, params))
        history.clear()
        assert tracemalloc.get_traced_memory()[0] < 6.5 * n_bytes
        del state
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 1.5 * n_bytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("rule", [to.AdaTrack(), to.Compact(to.AdamW())], ids=["exact", "compact"])
def test_results_that_are_stored_past_the_cache_are_the_same(rule):
    size = LEAST_STREAMED_BYTES // 4 + 77
    params, grads = normal(0, size), normal(1, size)
    in_place = rule.init(params), params.copy()
    state = rule.init(params)
    for _ in range(3):
        state, params = rule.step(state, params, grads)
        rule.step_inplace(*in_place, grads)
    np.testing.assert_equal((state, params), in_place)
