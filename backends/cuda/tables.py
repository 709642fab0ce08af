"""Fills a kernel's table without an upload, which a graph could not replay.

The words travel as the arguments of a small kernel, and a graph keeps those. That kernel also fetches the numbers that
are on the device, and makes every size 0 if the step is skipped. So the step's own kernels are the same in both modes.
"""

import cupy
import numpy as np

from trackopt.backends.protocol import DeviceScalars

PLAIN, ADDRESS, SIZE = range(3)  # a word itself, the address of one, or one that a skip makes 0
_PER_LAUNCH = 448  # a kernel's arguments may take 4 KB
_THREADS = 64
_WORDS = np.dtype([("words", np.int64, _PER_LAUNCH), ("kinds", np.uint8, _PER_LAUNCH)])
_FILL = cupy.RawKernel(
    f"""
struct Words {{ long long words[{_PER_LAUNCH}]; unsigned char kinds[{_PER_LAUNCH}]; }};

extern "C" __global__ void trackopt_fill(long long* table, long long count, const bool* skip, const Words given) {{
  for (int i = threadIdx.x; i < count; i += {_THREADS}) {{
    const long long word = given.words[i];
    const bool is_skipped = given.kinds[i] == {SIZE} && skip && *skip;
    table[i] = given.kinds[i] == {ADDRESS} ? *(const long long*)word : is_skipped ? 0 : word;
  }}
}}
""",
    "trackopt_fill",
)


def written(words: np.ndarray, kinds: np.ndarray | None = None, skip: cupy.ndarray | None = None) -> cupy.ndarray:
    """A new array of these 64-bit words."""
    table = cupy.empty(len(words), np.int64)
    skip_address = np.uint64(0 if skip is None else skip.data.ptr)
    for start in range(0, len(words), _PER_LAUNCH):
        part = slice(start, start + _PER_LAUNCH)
        count = len(words[part])
        given = np.zeros(1, _WORDS)
        given["words"][0, :count] = words[part]
        given["kinds"][0, :count] = PLAIN if kinds is None else kinds[part]
        _FILL((1,), (_THREADS,), (table[part], np.int64(count), skip_address, given))
    return table


def table_for(head: bytes, n_tensors: int, scalars: DeviceScalars) -> tuple[cupy.ndarray, int]:
    """A table, and the stride from one tensor's scalars to the next. `head` is `Chunks.table` and the addresses."""
    values = [own.astype(np.float64, copy=False) if isinstance(own, cupy.ndarray) else own for own in scalars.values]
    has_vectors = any(getattr(value, "ndim", 0) for value in values)
    rows = np.array(scalars.rows if has_vectors else [0])
    words = np.empty((len(rows), len(values)), np.int64)
    kinds = np.full(words.shape, PLAIN, np.uint8)
    for column, value in enumerate(values):
        if isinstance(value, cupy.ndarray):
            stride = value.strides[0] if value.ndim else 0
            words[:, column] = value.data.ptr + rows * stride
            kinds[:, column] = ADDRESS
        else:
            words[:, column] = np.float64(value).view(np.int64)
    head_kinds = np.full(len(head) // 8, PLAIN, np.uint8)
    sizes_at = 2 + n_tensors  # after the number of tensors and `Chunks.first`
    head_kinds[sizes_at : sizes_at + n_tensors] = SIZE
    table = written(np.append(np.frombuffer(head, np.int64), words), np.append(head_kinds, kinds), scalars.skip)
    scalar_stride = len(values) if len(rows) > 1 else 0
    return table, scalar_stride
