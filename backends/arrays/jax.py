"""JAX arrays. They run the reference, which `jax.jit` fuses by itself."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from trackopt.backends.arrays.adapter import Adapter, Array


class JaxAdapter(Adapter):
    traces_indices = True

    def owns(self, array: object) -> bool:
        return isinstance(array, jax.Array)

    def dtype(self, name: str) -> np.dtype:
        return getattr(jnp, name)

    def device(self, array: Array) -> object:
        return None  # JAX places and checks devices itself

    def why_read_only(self, array: Array) -> str | None:
        return "is a JAX array, which is immutable"

    def is_traced(self, value: object) -> bool:
        return isinstance(value, jax.core.Tracer)

    def zeros_like(self, array: Array, dtype: str) -> Array:
        return jnp.zeros_like(array, self.dtype(dtype))

    def as_complex(self, parts: Array) -> Array:
        return jax.lax.complex(parts[..., 0], parts[..., 1])

    def copy(self, array: Array) -> Array:
        return jnp.copy(array)

    def result(self, array: Array, like: Array) -> Array:
        if self.is_traced(array) or self.is_traced(like) or array.sharding == like.sharding:
            return array
        return jax.device_put(array, like.sharding)

    def rounded(self, array: Array, dtype: str) -> Array:
        # XLA would drop the pair of casts as excess precision.
        return self.cast(jax.lax.optimization_barrier(self.cast(array, dtype)), "float32")

    def reinterpret(self, array: Array, dtype: str) -> Array:
        return jax.lax.bitcast_convert_type(array, self.dtype(dtype))

    def detached(self, array: Array) -> Array:
        return jax.lax.stop_gradient(array)

    def underivable(self, array: Array, message: str) -> Array:
        def refuse(*arguments: object) -> NoReturn:
            raise TypeError(message)

        same = jax.custom_jvp(lambda a: a)
        same.defjvp(refuse)
        return same(array) if self.is_traced(array) else array

    def distinct_while_traced(self, indices: Array, values: Array, n_rows: int) -> tuple[Array, Array, Array]:
        """Nothing can be raised, so an index out of range makes the nearest row NaN."""
        clipped = jnp.clip(indices.astype(self.index_dtype()), 0, n_rows - 1)
        values = jnp.where((clipped == indices).reshape(-1, *[1] * (values.ndim - 1)), values, jnp.nan)
        return *jnp.unique(clipped, return_inverse=True, size=indices.size, fill_value=n_rows), values

    def take_rows(self, array: Array, index: tuple[Array, ...]) -> Array:
        return array[index]

    def sum_rows(self, values: Array, places: Array, size: int) -> Array:
        return jax.ops.segment_sum(values, places, size)

    def with_rows(self, array: Array, index: tuple[Array, ...], values: Array) -> Array:
        return array.at[index].set(values, mode="drop")

    def wide_product(self, a: Array, b: Array) -> Array:
        return jnp.matmul(a, b, preferred_element_type=jnp.promote_types(a.dtype, "float32"))

    def context(self, like: Array, inplace: bool = False) -> AbstractContextManager[object]:
        return jax.default_matmul_precision("highest")  # the default on a GPU is TF32

    def choose(self, flag: Array, compute: Callable[[], dict[str, Array]], old: dict[str, Array]) -> dict[str, Array]:
        return jax.lax.cond(flag, compute, lambda: old)

    def widest(self, like: Array | None = None) -> str:
        return jax.dtypes.canonicalize_dtype(np.float64).name

    def host_scalar(self, value: Array | float, dtype: str) -> Array:
        return jnp.asarray(value, jax.dtypes.canonicalize_dtype(dtype))

    def to_numpy(self, array: Array) -> np.ndarray:
        return np.asarray(array)

    def from_numpy(self, values: np.ndarray, dtype: str, like: Array) -> Array:
        array = jnp.array(values, self.dtype(dtype))
        if self.is_traced(like) or not like.committed:
            return array
        fits_sharding = len(like.devices()) == 1 or array.shape == like.shape
        return jax.device_put(array, like.sharding) if fits_sharding else array


JAX = JaxAdapter(jnp)
