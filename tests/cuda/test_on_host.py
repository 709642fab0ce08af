"""What a step asks of the CUDA runtime, by the log that the host's runtime keeps."""

import ctypes
import gc
from collections import Counter
from functools import partial

import cupy
import numpy as np
import pytest
import torch

import trackopt as to
import trackopt.torch
from tests.cuda import host
from tests.cuda.conftest import TORCHS_STREAM
from tests.cuda.host import runtime
from tests.support.backend import bits
from trackopt import _functional
from trackopt.backends import cuda
from trackopt.backends.arrays.cupy import CUPY
from trackopt.backends.cuda import kernels, source

pytestmark = pytest.mark.skipif(not host.is_needed(), reason="a real runtime keeps no log")


@pytest.fixture(autouse=True)
def _without_plans_or_kernels():
    caches = (_functional.jobs.remembered, kernels.multi_tensor_kernel, kernels.elementwise_kernel, cuda.why_unusable)
    for cached in caches:
        cached.cache_clear()
    yield
    for cached in caches:
        cached.cache_clear()
    cupy.cuda.Stream.null.use()


def calls_of(action):
    runtime.log.clear()
    action()
    return list(runtime.log)


def mixed_params():
    return [cupy.ones(9, np.float32), cupy.ones(9, np.float64), cupy.ones((4, 6), np.float32)[:, ::2]]


def stepper(rule, params, path="step_inplace"):
    return partial(getattr(rule, path), rule.init(params), params, [x.copy() for x in params])


def streams_of_a_step(rule, path):
    """The streams that it used, and the user's, which is set with `use` and so is on no stack of CuPy's."""
    step, stream = stepper(rule, mixed_params(), path), cupy.cuda.Stream(non_blocking=True)
    cuda.why_unusable(0)
    stream.use()
    used = {call.stream for call in calls_of(step) if call.kind in ("launch", "upload", "download", "copy")}
    assert cupy.cuda.get_current_stream().ptr == stream.ptr
    return used, {stream.ptr}


@pytest.mark.parametrize("path", ["step", "step_inplace"])
@pytest.mark.parametrize("rule", [to.AdaTrack(), to.Guarded(to.AdaTrack(), 1.0)], ids=lambda rule: type(rule).__name__)
def test_all_work_is_on_the_users_stream(rule, path):
    used, users = streams_of_a_step(rule, path)
    assert used == users


def test_a_wrong_stream_is_seen(monkeypatch):
    monkeypatch.setattr(CUPY, "stream", lambda gpu: cupy.cuda.Stream.null)
    used, users = streams_of_a_step(to.AdaTrack(), "step_inplace")
    assert used != users


def devices_of_a_step():
    with cupy.cuda.Device(1):
        step = stepper(to.Guarded(to.AdaTrack(), 1.0), mixed_params())
    return {call.device for call in calls_of(step)}


def test_all_work_is_on_the_arrays_device():
    assert devices_of_a_step() == {1}
    assert cupy.cuda.Device().id == 0


def test_a_wrong_device_is_seen(monkeypatch):
    monkeypatch.setattr(CUPY, "layout", lambda array: type(CUPY).layout(CUPY, array)._replace(gpu=0))
    assert devices_of_a_step() != {1}


@pytest.mark.parametrize("is_planted", [False, True])
def test_a_misaligned_access_is_seen(monkeypatch, is_planted):
    text = source.multi_tensor_source
    if is_planted:
        monkeypatch.setattr(
            source, "multi_tensor_source", lambda own: text(own).replace("if (is_aligned(", "if (true || is_aligned(")
        )
    stepper(to.SGD(), [cupy.ones(10_000, np.float32)[1:]])()
    faults, runtime.faults[:] = runtime.faults.copy(), []
    assert faults == ["trackopt_many made a misaligned access"] * is_planted


@pytest.mark.parametrize("path", ["step", "step_inplace"])
@pytest.mark.parametrize(
    ("rule", "passes", "sums"),
    [(to.AdaTrack(), 1, 0), (to.Averaged(to.RAT()), 1, 0), (to.MARS(), 2, 1), (to.Guarded(to.AdamW(), 1.0), 2, 1)],
    ids=["AdaTrack", "Averaged", "MARS", "Guarded"],
)
def test_a_steady_step_uploads_and_launches_once_a_pass_and_waits_only_for_sums(rule, passes, sums, path):
    step = stepper(rule, [cupy.ones(size, np.float32) for size in range(1, 300, 7)], path)
    step()
    counts = Counter(call.kind for call in calls_of(step) if call.kind != "allocate")
    assert counts == Counter(upload=passes, launch=passes, download=sums, wait=sums)


def test_every_compile_comes_before_the_first_write(monkeypatch):
    rule, load = to.SGD(0.5, momentum=0.25), runtime._note
    params = [cupy.ones(5), cupy.ones((4, 6))[:, ::2], cupy.ones((3, 4, 5))[::2, ::2, ::2], cupy.ones(8)[::2]]
    step, before, seen = stepper(rule, params), bits(params), []

    def note(kind, *details, **named):
        if kind == "compile":
            seen.extend(ctypes.c_double.from_address(x.data.ptr).value for x in params)
        load(kind, *details, **named)

    monkeypatch.setattr(runtime, "_note", note)
    step()
    assert len(seen) > len(params) and set(seen) == {1.0}
    assert bits(params) != before


def test_a_cupy_that_cannot_compile_leaves_torch_on_foreach(torch_on_cuda, monkeypatch):
    def fail(*arguments, **options):
        raise OSError("libnvrtc.so.13: cannot open shared object file")

    monkeypatch.setattr(cupy, "ElementwiseKernel", fail)
    rule, x = to.SGD(0.5), torch.ones(3)
    assert rule.backend(x) == "foreach"
    with pytest.raises(ValueError, match=r"CUDA kernels need.*libnvrtc"):
        rule.init(x, capturable=True)
    assert rule.step_inplace(rule.init(x), x, torch.ones(3))[1].tolist() == [0.5] * 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_torch_tensors_use_torchs_stream_device_and_memory(torch_on_cuda, dtype):
    rule, noise = to.Guarded(to.AdaTrack(0.1), 1.0), torch.randn(3, 5000, generator=torch.Generator().manual_seed(0))
    params = [torch.nn.Parameter(x) for x in (noise[0].to(dtype, copy=True), noise[1].to(dtype, copy=True)[::2])]
    params[0].grad, params[1].grad = noise[2].to(dtype), noise[2].to(dtype)[::2]
    expected = [x.detach().clone() for x in params]
    optimizer, state = trackopt.torch.Optimizer(params, rule), rule.init(expected)
    assert optimizer.backend() == "cuda"
    gc.collect()
    cupy.get_default_memory_pool().free_all_blocks()
    for _ in range(3):
        calls = calls_of(optimizer.step)
        assert {(call.device, call.stream) for call in calls if call.kind == "launch"} == {(1, TORCHS_STREAM)}
        assert "allocate" not in {call.kind for call in calls}
        state, expected = rule.step_reference(state, expected, [x.grad for x in params])
    assert max(torch_on_cuda) >= params[1].nbytes  # the contiguous copy for its sum
    torch.testing.assert_close([x.detach() for x in params], expected)
    assert (cupy.cuda.Device().id, cupy.cuda.get_current_stream().ptr) == (0, 0)


def test_a_repeated_torch_step_is_one_upload_and_one_launch(torch_on_cuda):
    params = [torch.nn.Parameter(torch.ones(size)) for size in range(1, 50)]
    for x in params:
        x.grad = torch.ones_like(x)
    optimizer = trackopt.torch.SGD(params, 0.25)
    for _ in range(3):
        optimizer.step()
    assert [call.kind for call in calls_of(optimizer.step)] == ["upload", "launch"]
    assert not torch.cat(params).any()
