"""The array libraries and devices of this machine."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from trackopt._engine.backends import why_no_kernel
from trackopt._protocol.rule import Rule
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

    def stepper(self, rule: Rule, path: str, donate: bool = False) -> Callable[..., Any]:
        """The function that steps on a path. With `donate`, "jit" may reuse the memory of state and parameters."""
        if path == "jit":
            return import_module("jax").jit(rule.step, donate_argnums=(0, 1) if donate else ())
        return getattr(rule, path)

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
    fused = why_no_kernel(adapter_for(like), [like]) is None
    return Library("torch-cuda", torch.__version__, torch.cuda.get_device_name(), like, has_kernels=fused)


def _cupy() -> Library:
    import cupy

    like = cupy.zeros(1)
    return Library(
        "cupy", cupy.__version__, cupy.cuda.runtime.getDeviceProperties(like.device.id)["name"].decode(), like
    )


def _jax(platform: str) -> Library:
    import jax

    device = jax.devices(platform)[0]
    name, kind = ("jax", "cpu") if platform == "cpu" else ("jax-cuda", device.device_kind)
    return Library(name, jax.__version__, kind, jax.device_put(np.zeros(1, np.float32), device), ("step", "jit"), False)


def _strict() -> Library:
    import array_api_strict as xp

    return Library("array-api-strict", xp.__version__, "cpu", xp.zeros(1), ("step", "step_inplace"), False)


_CUPY = "a GPU and the cuda13 or cuda12 extra"
KNOWN: dict[str, tuple[Callable[[], Library], str]] = {
    "numpy": (_numpy, "`pip install numpy`"),
    "torch": (partial(_torch, "cpu"), "`pip install torch`"),
    "cupy": (_cupy, _CUPY),
    "torch-cuda": (partial(_torch, "cuda"), f"a CUDA build of torch, {_CUPY}"),
    "jax": (partial(_jax, "cpu"), "`pip install jax`"),
    "jax-cuda": (partial(_jax, "cuda"), "a GPU and `pip install 'jax[cuda13]'`"),
    "array-api-strict": (_strict, "`pip install array-api-strict`"),
}


@cache
def probe(name: str) -> Library | str:
    """The library, or why it is missing and how to get it."""
    load, remedy = KNOWN[name]
    try:
        return load()
    except Exception as error:  # a broken installation can raise anything
        return f"{next(iter(str(error).strip().splitlines()), type(error).__name__)}; it needs {remedy}"


def installed_libraries() -> list[Library]:
    """Every library and device that works here."""
    return [found for found in map(probe, KNOWN) if isinstance(found, Library)]


def missing_libraries() -> dict[str, str]:
    """For each of the others, why it is missing and how to get it. It does not start JAX, which would fill a GPU."""
    plugins = [module for module in ("jax_cuda12_plugin", "jax_cuda13_plugin") if find_spec(module)]
    missing = {name: found for name in KNOWN if "jax" not in name and isinstance(found := probe(name), str)}
    if not find_spec("jax"):
        missing["jax"] = f"JAX is not installed; it needs {KNOWN['jax'][1]}"
    if not (find_spec("jax") and plugins):
        missing["jax-cuda"] = f"JAX has no CUDA plugin; it needs {KNOWN['jax-cuda'][1]}"
    return missing


def chosen_libraries(libraries: Sequence[Library | str] | None) -> list[Library]:
    """All that are installed, or those asked for. One that is absent is a failure, so that no check passes unrun."""
    chosen = []
    for library in installed_libraries() if libraries is None else libraries:
        found = probe(library) if isinstance(library, str) and library in KNOWN else library
        if not isinstance(found, Library):
            cause = (
                f"{library} is missing: {found}" if library in KNOWN else f"{library!r} is none of {', '.join(KNOWN)}"
            )
            raise AssertionError(f"nothing can be run, since {cause}")
        chosen.append(found)
    if not chosen:
        raise AssertionError("nothing can be run, since no library was given")
    return chosen
