"""One adapter for each array library, and how to find an array's."""

from functools import cache

import array_api_compat as compat
import numpy as np

from trackopt.backends.arrays.adapter import Adapter, Array, Namespace
from trackopt.backends.arrays.numpy import NUMPY
from trackopt.backends.arrays.other import OtherAdapter

__all__ = ["ARRAY_TYPES", "NUMPY", "Adapter", "Array", "Namespace", "adapter_for", "is_array", "to_float64"]


def adapter_for(array: Array) -> Adapter:
    """The adapter of the library that made `array`. Only that library is imported."""
    kind = type(array)
    if kind not in ARRAY_TYPES:
        ARRAY_TYPES[kind] = _find(array)
    return ARRAY_TYPES[kind]


def is_array(value: object) -> bool:
    return type(value) in ARRAY_TYPES or compat.is_array_api_obj(value)


def to_float64(value: Array | float) -> np.ndarray:
    """Any library's array, a number or nested lists, as a NumPy array of its own."""
    if is_array(value):
        adapter = adapter_for(value)
        value = adapter.to_numpy(adapter.cast(value, "float32") if adapter.is_half(value) else value)
    if np.iscomplexobj(value):
        raise TypeError("complex values are not supported")
    return np.array(value, np.float64)


ARRAY_TYPES: dict[type, Adapter] = {}  # the adapter of each array type seen so far
_other = cache(OtherAdapter)


def _find(array: Array) -> Adapter:
    adapter: Adapter
    if compat.is_numpy_array(array):
        adapter = NUMPY
    elif compat.is_torch_array(array):
        from trackopt.backends.arrays.torch import TORCH as adapter
    elif compat.is_cupy_array(array):
        from trackopt.backends.arrays.cupy import CUPY as adapter
    elif compat.is_jax_array(array):
        from trackopt.backends.arrays.jax import JAX as adapter
    elif compat.is_dask_array(array):
        from trackopt.backends.arrays.dask import DASK as adapter
    elif type(array).__module__ == "mlx.core":
        from trackopt.backends.arrays.mlx import MLX as adapter
    else:
        adapter = _other(compat.array_namespace(array))
    return adapter
