"""The array libraries and devices of this machine."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from typing import Any

import numpy as np

from trackopt._rule import Rule
from trackopt.backends.arrays import Adapter, Array, adapter_for

PATHS = ("step", "step_inplace", "step_reference")


@dataclass(frozen=True)
class Library:
    """An array library on one device.

    Attributes:
        name: Such as "numpy" or "torch-cuda".
        version: The library's version.
        device: The device's name.
        like: An array there, for `trackopt.convert`.
        paths: The ways to step: methods of a rule, and "jit" for `step` under `jax.jit`.
        has_kernels: Whether `step` is fused here.
    """

    name: str
    version: str
    device: str
    like: Array
    paths: tuple[str, ...] = PATHS
    has_kernels: bool = True

    @property
    def adapter(self) -> Adapter:
        return adapter_for(self.like)

    def array(self, values: Any, dtype: str = "float64") -> Array:
        """A new array of this library."""
        return self.adapter.from_numpy(np.asarray(values, np.float64), dtype, self.like)

    def stepper(self, rule: Rule, path: str) -> Callable[..., Any]:
        """The function that steps on a path."""
        return import_module("jax").jit(rule.step) if path == "jit" else getattr(rule, path)

    def precision(self, dtype: str) -> AbstractContextManager[object]:
        """What a run in this dtype needs. JAX gets 64 bits for float64 alone, as it does from its users."""
        return import_module("jax").enable_x64(dtype == "float64") if "jit" in self.paths else nullcontext()


def _numpy() -> Library:
    return Library("numpy", np.__version__, "cpu", np.zeros(1))


def _torch(device: str) -> Library:
    import torch

    if device == "cpu":
        return Library("torch", torch.__version__, "cpu", torch.zeros(1, device="cpu"))
    if not torch.cuda.is_available():
        raise RuntimeError("torch sees no GPU")
    like = torch.zeros(1, device="cuda")
    fused = adapter_for(like).why_no_kernel([like]) is None
    return Library("torch-cuda", torch.__version__, torch.cuda.get_device_name(), like, has_kernels=fused)


def _cupy() -> Library:
    import cupy

    like = cupy.zeros(1)
    return Library(
        "cupy", cupy.__version__, cupy.cuda.runtime.getDeviceProperties(like.device.id)["name"].decode(), like
    )


def _jax() -> Library:
    import jax

    return Library("jax", jax.__version__, jax.default_backend(), jax.numpy.zeros(1), ("step", "jit"), False)


def _strict() -> Library:
    import array_api_strict as xp

    return Library("array-api-strict", xp.__version__, "cpu", xp.zeros(1), ("step", "step_inplace"), False)


_CUPY = "a GPU and `pip install cupy-cuda13x ml_dtypes` (or cupy-cuda12x)"
KNOWN: dict[str, tuple[Callable[[], Library], str]] = {
    "numpy": (_numpy, "`pip install numpy`"),
    "torch": (partial(_torch, "cpu"), "`pip install torch`"),
    "cupy": (_cupy, _CUPY),
    "torch-cuda": (partial(_torch, "cuda"), f"a CUDA build of torch, {_CUPY}"),
    "jax": (_jax, "`pip install jax`"),
    "array-api-strict": (_strict, "`pip install array-api-strict`"),
}


@cache
def probe(name: str) -> Library | str:
    """The library, or why it is missing and how to get it."""
    load, remedy = KNOWN[name]
    try:
        return load()
    except (ImportError, RuntimeError) as error:
        return f"{str(error).strip().splitlines()[0]}; it needs {remedy}"


def installed_libraries() -> list[Library]:
    """Every library and device that works here."""
    return [found for found in map(probe, KNOWN) if isinstance(found, Library)]


def missing_libraries() -> dict[str, str]:
    """For each of the others, why it is missing and how to get it."""
    return {name: found for name in KNOWN if isinstance(found := probe(name), str)}
