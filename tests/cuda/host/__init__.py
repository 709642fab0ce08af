"""Runs the real CuPy without a GPU, on host memory.

`runtime` replaces CuPy's calls of the CUDA runtime and driver. Kernels are NVRTC's own PTX, which `ptx` translates to
C++. Work runs at once and in order, so this shows no race and no speed.
"""

import ctypes
from functools import cache
from importlib.util import find_spec


@cache
def is_needed():
    """CuPy itself cannot be asked, since its calls must be replaced before it is imported."""
    if not find_spec("cupy"):
        return False
    try:
        return ctypes.CDLL("libcuda.so.1").cuInit(0) != 0
    except OSError:
        return True
