"""MLX arrays, whose namespace lacks the standard's `device` and `copy` keywords. They run the reference."""

from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace

import mlx.core as mx
import numpy as np

from trackopt.backends.arrays.adapter import Adapter, Array

_STANDARD = {
    "linalg": SimpleNamespace(
        vector_norm=mx.linalg.norm,
        diagonal=partial(mx.diagonal, axis1=-2, axis2=-1),
        eigh=partial(mx.linalg.eigh, stream=mx.cpu),
        qr=partial(mx.linalg.qr, stream=mx.cpu),
    ),
    "sign": lambda array: mx.where(mx.isnan(array), array, mx.sign(array)),  # MLX's own gives 0 for NaN
    "argsort": lambda array, axis=-1, stable=True: mx.argsort(array, axis),
}


class MlxAdapter(Adapter):
    def function(self, name: str) -> object:
        return _STANDARD.get(name) or getattr(mx, name)

    def dtype(self, name: str) -> mx.Dtype:
        return mx.bool_ if name == "bool" else getattr(mx, name)

    def device(self, array: Array) -> object:
        return None  # its memory is shared by all devices

    def widest(self, like: Array | None = None) -> str:
        return "float64" if mx.default_device() == mx.cpu else "float32"

    def has_addresses(self, arrays: Sequence[Array]) -> bool:
        return False

    def zeros_like(self, array: Array, dtype: str) -> Array:
        return mx.zeros(array.shape, self.dtype(dtype))

    def copy(self, array: Array) -> Array:
        return mx.array(array)

    def cast(self, array: Array, dtype: str) -> Array:
        return array.astype(self.dtype(dtype))

    def reinterpret(self, array: Array, dtype: str) -> Array:
        return array.view(self.dtype(dtype))

    def count_up(self, size: int, like: Array) -> Array:
        return mx.arange(size, dtype=mx.int32)

    def scalar(self, value: Array | float, dtype: str, like: Array) -> Array:
        return mx.array(value, self.dtype(dtype))

    def put_rows(self, target: Array, index: tuple[Array, ...], values: Array) -> None:
        target[index] = values

    def to_numpy(self, array: Array) -> np.ndarray:
        return np.array(array)

    def from_numpy(self, values: np.ndarray, dtype: str, like: Array) -> Array:
        return mx.array(np.array(values), self.dtype(dtype))


MLX = MlxAdapter(mx)
