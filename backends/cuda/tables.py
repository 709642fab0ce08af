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
    table, flag = cupy.empty(len(words), np.int64), np.uint64(0 if skip is None else skip.data.ptr)
    for start in range(0, len(words), _PER_LAUNCH):
        own, given = slice(start, start + _PER_LAUNCH), np.zeros(1, _WORDS)
        count = len(words[own])
        given["words"][0, :count], given["kinds"][0, :count] = words[own], PLAIN if kinds is None else kinds[own]
        _FILL((1,), (_THREADS,), (table[own], np.int64(count), flag, given))
    return table


def table_for(head: bytes, n_tensors: int, scalars: DeviceScalars) -> tuple[cupy.ndarray, int]:
    """A table, and the stride from one tensor's scalars to the next. `head` is `Chunks.table` and the addresses."""
    values = [own.astype(np.float64, copy=False) if isinstance(own, cupy.ndarray) else own for own in scalars.values]
    rows = np.array(scalars.rows if any(getattr(own, "ndim", 0) for own in values) else [0])
    words, kinds = np.empty((len(rows), len(values)), np.int64), np.full((len(rows), len(values)), PLAIN, np.uint8)
    for column, value in enumerate(values):
        if isinstance(value, cupy.ndarray):
            words[:, column], kinds[:, column] = value.data.ptr + rows * sum(value.strides), ADDRESS
        else:
            words[:, column] = np.float64(value).view(np.int64)
    first_kinds = np.full(len(head) // 8, PLAIN, np.uint8)
    first_kinds[2 + n_tensors : 2 + 2 * n_tensors] = SIZE
    table = written(np.append(np.frombuffer(head, np.int64), words), np.append(first_kinds, kinds), scalars.skip)
    return table, len(values) if len(rows) > 1 else 0
