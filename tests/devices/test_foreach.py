"""The foreach back end, forced onto CPU tensors. `on_stand_in.py` has it on a device."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import trackopt as to
import trackopt.torch
from tests.support import user_rules
from tests.support.backend import bits
from trackopt._engine import backends
from trackopt.backends.foreach import kernel, scratch
from trackopt.testing import assert_backends_agree
from trackopt.testing._catalogue import catalogue
from trackopt.testing._libraries import probe

CASES = {**catalogue(), **{kind.__name__: (kind(),) for kind in (user_rules.EveryOperation, user_rules.Normalised)}}
BATCH = 2**12


@pytest.fixture(autouse=True)
def _forced(monkeypatch):
    (foreach,) = [backend for backend in backends.BACKENDS if backend.name == "foreach"]
    before = backends.BACKENDS.copy()
    backends.BACKENDS.insert(0, foreach)
    monkeypatch.setattr(kernel, "CPU_BATCH", BATCH)
    yield
    backends.BACKENDS[:] = before


@pytest.mark.parametrize("name", CASES)
def test_it_equals_the_reference(name):
    dtypes = None if name in ("AdaTrack", "Compact", "AutoBayes", "EveryOperation") else "float32"
    assert CASES[name][0].backend(torch.ones(1, 1)) == "foreach"
    library = replace(probe("torch"), paths=("step", "step_inplace"))
    assert_backends_agree(*CASES[name], steps=4, dtypes=dtypes, libraries=[library])


def awkward(dtype, seed):
    """Sizes round a row and a batch, and tensors that are cut in each way."""
    generator = torch.Generator().manual_seed(seed)
    shapes = [(0,), (), (31,), (33,), (1025,), (BATCH,), (3 * BATCH + 1,), (2**16 + 70,), (3, 2 * BATCH), (9, 40, 3, 3)]
    tensors = [torch.randn(shape, generator=generator).to(dtype) for shape in [*shapes, shapes[-2], (70, 200)]]
    *plain, last, strided, transposed = tensors
    return [*plain, last.contiguous(memory_format=torch.channels_last), strided[:, ::2], transposed.T]


def trained(rule, dtype, without_gradient=()):
    params = list(map(torch.nn.Parameter, awkward(dtype, 0)))
    optimizer = trackopt.torch.Optimizer(params, rule)
    for step in range(4):
        for row, (param, gradient) in enumerate(zip(params, awkward(dtype, 1 + step), strict=True)):
            param.grad = None if step == 1 and row in without_gradient else gradient
        optimizer.step()
    return optimizer.backend(), [param.detach() for param in params]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("rule", [to.Lion(0.1), to.Compact(to.SGD(0.1, 0.9))], ids=["exact", "compact"])
def test_it_gives_the_bits_of_the_kernel(rule, dtype):
    name, found = trained(rule, dtype, without_gradient=(2, 6))
    del backends.BACKENDS[0]
    other, expected = trained(rule, dtype, without_gradient=(2, 6))
    assert (name, other) == ("foreach", "llvm") and bits(found) == bits(expected)


@pytest.mark.parametrize("rule", [to.Guarded(to.AdamW(0.1), 1.0), to.Adafactor(), to.AutoBayes(0.1)], ids=str)
def test_sums_over_pieces_and_idle_rows(rule):
    found = trained(rule, torch.float64, without_gradient=(2, 6))[1]
    del backends.BACKENDS[0]
    torch.testing.assert_close(found, trained(rule, torch.float64, without_gradient=(2, 6))[1], rtol=0, atol=1e-11)


@pytest.mark.parametrize("size", [1e30, 1e-30])
def test_a_sum_beyond_float32_is_right(size):
    rule, x = to.Guarded(to.SGD(1.0), max_norm=size / 10), torch.zeros(100)
    state, _ = rule.step(rule.init(x), x, torch.full((100,), size))
    assert state["scalar/last_norm"].item() == pytest.approx(10 * size, rel=1e-6, abs=0)


def test_an_interrupt_in_any_copy_leaves_one_whole_step(monkeypatch):
    rule, copy, calls = to.SGD(1.0, momentum=0.5), kernel.foreach_copy, []

    def interrupted(targets, sources):
        copy(targets, sources)
        calls.append(None)
        if len(calls) == when:
            raise KeyboardInterrupt

    monkeypatch.setattr(kernel, "foreach_copy", interrupted)
    for when in range(1, 16):  # noqa: B007
        x = torch.zeros(3 * BATCH)
        state = rule.init(x)
        calls.clear()
        with pytest.raises(KeyboardInterrupt):
            rule.step_inplace(state, x, torch.ones_like(x))
        assert (x.unique().tolist(), state["step"]) == ([-1], 1)


def test_all_memory_is_taken_before_the_first_write(monkeypatch):
    rule, x = to.Compact(to.AdaTrack()), torch.zeros(4 * BATCH, dtype=torch.bfloat16)
    state, g, finish, allocated = rule.init(x), torch.ones_like(x), kernel._finish, []

    def profiled(*arguments):
        with torch.profiler.profile(profile_memory=True) as profile:
            finish(*arguments)
        allocated.extend(event.cpu_memory_usage for event in profile.events())

    monkeypatch.setattr(kernel, "_finish", profiled)
    rule.step_inplace(state, x, g)
    assert len(allocated) > 100 and max(allocated) == 0


def test_it_steps_in_and_out_of_inference_mode():
    rule, x = to.SGD(1.0), torch.zeros(77)
    state = rule.init(x)
    with torch.inference_mode():
        rule.step_inplace(state, x, torch.ones(77))
    rule.step_inplace(state, x, torch.ones(77))
    np.testing.assert_array_equal(x, -2)
    with torch.inference_mode():
        x = torch.zeros(77)
    np.testing.assert_array_equal(rule.step_inplace(state, x, torch.ones(77))[1], -1)


def test_scratch_memory_does_not_grow_with_the_model(monkeypatch):
    asked, take = [], scratch._scratch_with
    monkeypatch.setattr(
        scratch, "_scratch_with", lambda n_bytes, device: asked.append(n_bytes) or take(n_bytes, device)
    )
    for size in (2 * BATCH, 50 * BATCH):
        rule, x = to.AdaTrack(), torch.zeros(size)
        rule.step_inplace(rule.init(x), x, torch.ones(size))
    assert asked[0] == asked[1] < 10 * 4 * BATCH
