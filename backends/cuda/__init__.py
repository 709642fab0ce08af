"""Writes, compiles and launches CUDA kernels."""

from collections.abc import Callable, Sequence
from functools import cache

from trackopt.backends.arrays import Adapter, Array
from trackopt.backends.arrays.adapter import OTHER_DEVICE
from trackopt.backends.protocol import DeviceNumbers, Kernel, SumValues, Task


class Cuda:
    """The compiler for CuPy arrays and torch's CUDA tensors. It imports CuPy only when it meets one."""

    name = "cuda"

    def why_unsupported(self, adapter: Adapter, arrays: Sequence[Array]) -> str | None:
        if reason := adapter.why_no_kernel(arrays):
            return reason
        gpu = adapter.layout(arrays[0]).gpu
        return OTHER_DEVICE if gpu is None else why_unusable(gpu)

    def compile(self, task: Task) -> Kernel:
        from trackopt.backends.cuda import kernels

        return kernels.Dense(task) if task.is_dense else kernels.Strided(task)

    def wait_for(self, sums: Sequence[Callable[[], SumValues]]) -> list[SumValues]:
        from trackopt.backends.cuda import kernels

        return kernels.downloaded_together(sums)


def numbers_on(adapter: Adapter, count: Array) -> DeviceNumbers:
    from trackopt.backends.cuda.numbers import CudaNumbers

    return CudaNumbers(adapter, count)


@cache
def why_unusable(gpu: int) -> str | None:
    """Why no kernel can run on this device. An installed CuPy may still lack NVRTC, its headers or a driver."""
    try:
        import cupy

        if cupy.cuda.runtime.is_hip:
            return "CUDA kernels use NVIDIA's own instructions, and this CuPy is for ROCm"
        cupy.cuda.Stream.from_external  # noqa: B018  # an old CuPy lacks it
        with cupy.cuda.Device(gpu):
            cupy.ElementwiseKernel("", "int8 out", "out = 0", "trackopt_probe")(size=1)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".strip().splitlines()[0]
        return f"CUDA kernels need the CuPy that the cuda12 and cuda13 extras install, and it gave {cause}"
    return None
