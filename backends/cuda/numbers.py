"""A step's numbers as CuPy arrays, for a step that neither uploads nor waits, and so can be captured in a graph."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import array_api_compat.cupy as xp
import cupy
import numpy as np

from trackopt.backends.arrays import Adapter, Array
from trackopt.backends.arrays.cupy import CupyAdapter
from trackopt.backends.cuda import source, tables
from trackopt.backends.cuda.kernels import as_library, view
from trackopt.backends.ir.trace import Program


class _OnDevice(CupyAdapter):
    def host_scalar(self, value: Array | float, dtype: str) -> Array:
        return value.astype(dtype, copy=False) if isinstance(value, cupy.ndarray) else cupy.full((), value, dtype)


@cache
def _kernel_for(program: Program, flags: frozenset[str]) -> cupy.ElementwiseKernel:
    *arguments, preamble = source.numbers_source(program, flags)
    return cupy.ElementwiseKernel(*arguments, "trackopt_numbers", preamble=preamble, options=source.OPTIONS)


class CudaNumbers:
    """See `DeviceNumbers`.

    Args:
        owner: The array that holds the step's count. What a captured step allocates lives as long as that.
    """

    adapter: Adapter = _OnDevice(xp)

    def __init__(self, library: Adapter, owner: Array) -> None:
        self.library, self.owner, self.gpu = library, owner, library.layout(owner).gpu or 0
        self._copies: dict[int, tuple[Array, Array]] = {}  # by a number's id, that number and its copy

    @contextmanager
    def context(self) -> Iterator[None]:
        with as_library(self.library, self.gpu), self.library.keeping_captured_memory(self.owner):
            yield

    def view(self, array: Array) -> Array:
        if self.adapter.owns(array):
            return array
        return view(self.library.layout(array), self.library.addresses([array])[0], owner=array)

    def in_library(self, number: Array) -> Array:
        if not self.adapter.owns(number) or self.library.owns(number):
            return number
        if id(number) not in self._copies:
            dtype, device = self.library.dtype(number.dtype.name), self.library.device(self.owner)
            copy = self.library.xp.empty(number.shape, dtype=dtype, device=device)
            self.view(copy)[...] = number
            self._copies[id(number)] = number, copy
        return self._copies[id(number)][1]

    def derived(self, program: Program, flags: frozenset[str], scalars: Sequence[Array]) -> dict[str, Array]:
        if not program.stores:
            return {}
        scalars = [own.astype(np.float64, copy=False) if self.adapter.owns(own) else float(own) for own in scalars]
        shape = max([getattr(own, "shape", ()) for own in scalars], key=len)
        results = {name: cupy.empty(shape, bool if name in flags else np.float64) for name, _ in program.stores}
        _kernel_for(program, flags)(*scalars, *results.values())
        return results

    def mask(self, rows: Collection[int], n_rows: int) -> Array:
        return tables.written(np.isin(np.arange(n_rows), list(rows)).astype(np.int64)) != 0

    def joined(self, parts: Sequence[tuple[list[int], Array]], n_rows: int, n_sums: int) -> Array:
        sums = cupy.zeros((n_rows, n_sums))
        for rows, values in parts:
            are_consecutive = rows[-1] - rows[0] + 1 == len(rows)
            index = slice(rows[0], rows[-1] + 1) if are_consecutive else tables.written(np.array(rows, np.int64))
            sums[index] = values.reshape(len(rows), n_sums)
        return sums.reshape(-1)
