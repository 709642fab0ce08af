"""Writes, compiles and launches CUDA kernels."""

from functools import cache


@cache
def why_unusable(gpu: int) -> str | None:
    """Why no kernel can run on this device. An installed CuPy may still lack NVRTC, its headers or a driver."""
    try:
        import cupy

        cupy.cuda.Stream.from_external  # noqa: B018
        with cupy.cuda.Device(gpu):
            cupy.ElementwiseKernel("", "int8 out", "out = 0", "trackopt_probe")(size=1)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".strip().splitlines()[0]
        return f"CUDA kernels need the CuPy that the cuda12 and cuda13 extras install, and it gave {cause}"
    return None
