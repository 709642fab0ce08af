from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

from tests.cuda.host import runtime
from trackopt import _functional
from trackopt.backends.arrays import torch as torch_arrays
from trackopt.backends.arrays.torch import TORCH, TorchAdapter

TORCHS_STREAM = 0x7000
collect_ignore_glob = [] if find_spec("cupy") else ["test_*.py"]


@pytest.fixture
def torch_on_cuda(monkeypatch, request):
    """CPU tensors pass for those of device 1. It gives the sizes of the blocks that CuPy takes from torch.

    Those without an axis stay the host's, as counts do, unless the test's module has `COUNTS_ON_DEVICE`. As in torch,
    what a capture allocates is not freed.
    """
    taken, kept, empty = [], [], torch.empty

    def allocate(size, *, device="cpu", **options):
        taken.extend([size] * (device == "cuda:1"))
        tensor = empty(size, **options)
        kept.extend([tensor] * (TORCHS_STREAM in runtime._capturing))
        return tensor

    def layout(array):
        is_on_device = array.ndim or hasattr(request.module, "COUNTS_ON_DEVICE")
        return TorchAdapter.layout(TORCH, array)._replace(gpu=1 if is_on_device else None)

    monkeypatch.setattr(TORCH, "layout", layout)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda gpu: SimpleNamespace(cuda_stream=TORCHS_STREAM))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: TORCHS_STREAM in runtime._capturing)
    monkeypatch.setattr(torch_arrays, "is_cuda_initialized", lambda: True)
    monkeypatch.setattr(torch, "empty", allocate)
    _functional.jobs.remembered.cache_clear()
    yield taken
    _functional.jobs.remembered.cache_clear()
