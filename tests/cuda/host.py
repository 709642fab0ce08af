"""Stands in for CuPy where there is no GPU, so that the real launch code runs.

Every kernel is compiled by NVRTC for sm_90, and then run as g++ compiles the same source. The threads of a
block are coroutines that yield at `__syncthreads`. That checks arithmetic, indexing, argument layout, the
alignment of wide loads and the reduction. It cannot check streams, races or the driver's launch.
"""

import ctypes
import hashlib
import subprocess
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import cupy
import numpy as np
from cuda import pathfinder
from cuda.bindings import nvrtc
from cupy._core import _carray, _kernel, _scalar

from trackopt.backends.cuda import source as cuda_source

PRELUDE = """
#include <math.h>
#include <string.h>
#include <ucontext.h>
#define __device__
#define __global__
#define __ldca(from) (*(from))
#define __shared__ static
#define __launch_bounds__(n)
#define __stwb(to, value) (*(to) = (value))
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(8) uint2 { unsigned x, y; };
static struct { unsigned x; } threadIdx, blockIdx;
static ucontext_t scheduler, threads[1024];
static void __syncthreads() { swapcontext(&threads[threadIdx.x], &scheduler); }
static float __uint_as_float(unsigned b) { float v; memcpy(&v, &b, 4); return v; }
static unsigned __float_as_uint(float v) { unsigned b; memcpy(&b, &v, 4); return b; }
static float from_float16(unsigned short b) { _Float16 h; memcpy(&h, &b, 2); return h; }
static unsigned short to_float16(float v) { _Float16 h = v; unsigned short b; memcpy(&b, &h, 2); return b; }
"""
GRID = """
static const long long* table; static long long stride; static double* partials; static unsigned running;
static char stacks[1024][1 << 14];
static void thread() { trackopt_many(table, stride, partials); --running; }
extern "C" void launch(unsigned blocks, unsigned width, const long long* t, long long s, double* p, int barriers) {
  table = t; stride = s; partials = p;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    running = width;
    for (threadIdx.x = 0; threadIdx.x < width; ++threadIdx.x) {
      if (!barriers) { thread(); continue; }
      ucontext_t* context = &threads[threadIdx.x];
      getcontext(context);
      context->uc_stack = {stacks[threadIdx.x], 0, sizeof stacks[0]};
      context->uc_link = &scheduler;
      makecontext(context, thread, 0);
    }
    while (running)
      for (threadIdx.x = 0; threadIdx.x < width; ++threadIdx.x) swapcontext(&scheduler, &threads[threadIdx.x]);
  }
}
"""


def compile_with_nvrtc(source, options, output="CUBIN"):
    status, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    options = [option.encode() for option in (*options, "-arch=sm_90", "-ftz=true", "--std=c++17")]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    kind = output if status == nvrtc.nvrtcResult.NVRTC_SUCCESS else "ProgramLog"
    result = b" " * getattr(nvrtc, f"nvrtcGet{kind}Size")(program)[1]
    getattr(nvrtc, f"nvrtcGet{kind}")(program, result)
    nvrtc.nvrtcDestroyProgram(program)
    assert kind == output, result.decode()
    return result


@cache
def compile_for_host(source, folder):
    library = folder / f"{hashlib.sha256(source.encode()).hexdigest()}.so"
    checks = ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error", "-fno-strict-aliasing"]
    command = ["g++", "-O1", "-ffp-contract=off", *checks, "-shared", "-fPIC", "-xc++", "-", "-o", library]
    subprocess.run(command, input=PRELUDE + source.replace(cuda_source.FLOAT16, ""), text=True, check=True)
    return ctypes.CDLL(str(library))


class DeviceArray(np.ndarray):
    @property
    def data(self):
        return SimpleNamespace(ptr=self.ctypes.data)

    def get(self, stream):
        return np.array(self)


def fake_cupy(folder):
    launches = []

    class RawKernel:
        def __init__(self, code, name, options):
            self.code, self.options, self.host = code, options, None
            assert f"\n{name}(" in code

        def compile(self):
            if self.host is None:
                compile_with_nvrtc(self.code, self.options)
                self.host = compile_for_host(self.code + GRID, folder)

        def __call__(self, grid, block, arguments):
            table, stride, partials = arguments
            assert (table.dtype, stride.dtype, partials.dtype) == (np.int64, np.int64, np.float64)
            launches.append("multi-tensor")
            pointers = (
                ctypes.c_void_p(table.ctypes.data),
                ctypes.c_int64(stride),
                ctypes.c_void_p(partials.ctypes.data),
            )
            self.host.launch(*grid, *block, *pointers, "__syncthreads" in self.code)

    class ElementwiseKernel:
        def __init__(self, *arguments, **options):
            self.real, self.options = cupy.ElementwiseKernel(*arguments, **options), options["options"]
            self.params = self.real.params[:-1]  # the last is CuPy's indexer
            compile_with_nvrtc(self.whole_source(), (*self.options, *cupy_includes()))
            declared = "".join(f"auto& {p.name} = (({p.ctype}*)arrays[{j}])[i];" for j, p in enumerate(self.params))
            loop = f"for (long i = 0; i < n; ++i) {{ {declared} {self.real.operation}; }}"
            self.host = compile_for_host(
                f'{self.real.preamble} extern "C" void run(void** arrays, long n) {{ {loop} }}', folder
            )

        def whole_source(self):
            kinds = [(3, _scalar.CScalar) if p.name.startswith("k") else (1, cupy.ndarray) for p in self.params]
            infos = [
                _kernel._ArgInfo(*kind, np.dtype(p.dtype), 2, False, True)
                for kind, p in zip(kinds, self.params, strict=True)
            ]
            infos.append(_kernel._ArgInfo(2, _carray.Indexer, None, 2, True, True))
            real = self.real
            code = _kernel._get_elementwise_kernel_code(
                tuple(infos), _kernel._TypeMap(()), real.params, real.operation, real.name, real.preamble
            )
            return "#include <cupy/carray.cuh>\n" + code

        def __call__(self, *arguments):
            assert [a.dtype for a in arguments] == [np.dtype(p.dtype) for p in self.params]
            launches.append("elementwise")
            flat = [np.array(a, order="C") for a in np.broadcast_arrays(*arguments)]
            self.host.run((ctypes.c_void_p * len(flat))(*(a.ctypes.data for a in flat)), ctypes.c_long(flat[0].size))
            for target, result in list(zip(arguments, flat, strict=True))[self.real.nin :]:
                target[...] = result

    def ndarray(shape, dtype, pointer, strides):
        memory, offset = pointer
        return np.ndarray(shape, dtype, memory, offset, strides)  # NumPy checks that the view fits the memory

    cuda = SimpleNamespace(
        Device=nullcontext,
        UnownedMemory=lambda address, size, owner, gpu: (ctypes.c_char * size).from_address(address),
        MemoryPointer=lambda memory, offset: (memory, offset),
    )
    return SimpleNamespace(
        RawKernel=RawKernel,
        ElementwiseKernel=ElementwiseKernel,
        cuda=cuda,
        ndarray=ndarray,
        asarray=np.array,
        zeros=np.zeros,
        empty=lambda shape, dtype: np.full(shape, np.nan, dtype).view(DeviceArray),
        ascontiguousarray=lambda array: np.array(array, order="C").view(DeviceArray),
        launches=launches,
    )


@cache
def cupy_includes():
    include = Path(cupy.__file__).parent / "_core" / "include"
    folders = [include, include / "cupy/_cccl/libcudacxx", pathfinder.find_nvidia_header_directory("cudart")]
    return [f"-I{folder}" for folder in folders]
