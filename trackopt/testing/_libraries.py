"""The array libraries and devices of this machine."""

import os
import platform
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from typing import NamedTuple

import llvmlite.binding
import numpy as np
from numpy.typing import ArrayLike

import trackopt
from trackopt._engine.backends import why_no_kernel
from trackopt._protocol.rule import Rule
from trackopt._state.keys import State
from trackopt._state.tree import Tree
from trackopt.backends.arrays import Adapter, Array, Namespace, adapter_for, is_array

PATHS = ("step", "step_inplace", "step_reference")
Step = Callable[[State, Tree, Tree], tuple[State, Tree]]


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

    def array(self, values: ArrayLike, dtype: str = "float64") -> Array:
        """A new array of this library."""
        return self.adapter.from_numpy(np.asarray(values, np.float64), dtype, self.like)

    def stepper(self, rule: Rule, path: str, donate: bool = False) -> Step:
        """The function that steps on a path. With `donate`, "jit" may reuse the memory of state and parameters."""
        if path == "jit":
            return import_module("jax").jit(rule.step, donate_argnums=(0, 1) if donate else ())
        return getattr(rule, path)

    def precision(self, dtype: str) -> AbstractContextManager[object]:
        """The context for a run in this dtype. JAX's 64-bit mode is on for float64 alone, as its users have it."""
        return import_module("jax").enable_x64(dtype == "float64") if "jit" in self.paths else nullcontext()


def versions() -> str:
    """The first line of a report."""
    software = f"trackopt {trackopt.__version__}, Python {platform.python_version()}, llvmlite {version('llvmlite')}"
    return f"{software}, on {platform.machine()} ({llvmlite.binding.get_host_cpu_name()}) with {os.cpu_count()} cores"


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
    device = cupy.cuda.runtime.getDeviceProperties(like.device.id)["name"].decode()
    return Library("cupy", cupy.__version__, device, like)


def _jax(kind_of_device: str) -> Library:
    import jax

    device = jax.devices(kind_of_device)[0]
    name, kind = ("jax", "cpu") if kind_of_device == "cpu" else ("jax-cuda", device.device_kind)
    like = jax.device_put(np.zeros(1, np.float32), device)
    return Library(name, jax.__version__, kind, like, paths=("step", "jit"), has_kernels=False)


def _strict() -> Library:
    import array_api_strict as xp

    paths = ("step", "step_inplace")
    return Library("array-api-strict", xp.__version__, "cpu", xp.zeros(1), paths=paths, has_kernels=False)


class Known(NamedTuple):
    """A library that may be installed."""

    load: Callable[[], Library]
    needs: str  # what a user must install


class Missing(NamedTuple):
    """A known library that does not work here."""

    reason: str  # with the way to get it


_CUPY = "a GPU and the cuda13 or cuda12 extra"
KNOWN = {
    "numpy": Known(_numpy, "`pip install numpy`"),
    "torch": Known(partial(_torch, "cpu"), "`pip install torch`"),
    "cupy": Known(_cupy, _CUPY),
    "torch-cuda": Known(partial(_torch, "cuda"), f"a CUDA build of torch, {_CUPY}"),
    "jax": Known(partial(_jax, "cpu"), "`pip install jax`"),
    "jax-cuda": Known(partial(_jax, "cuda"), "a GPU and `pip install 'jax[cuda13]'`"),
    "array-api-strict": Known(_strict, "`pip install array-api-strict`"),
}


@cache
def _load(name: str) -> Library | Missing:
    known = KNOWN[name]
    try:
        return known.load()
    except Exception as error:  # a broken installation can raise anything
        lines = str(error).strip().splitlines()
        cause = lines[0] if lines else type(error).__name__
        return Missing(f"{cause}; it needs {known.needs}")


def library_of(namespace: Namespace) -> Library:
    """Any array API library, on its default device."""
    name = namespace.__name__
    like = namespace.zeros(1, dtype=namespace.float32) if hasattr(namespace, "zeros") else None
    if not is_array(like):
        raise AssertionError(f"nothing can be run, since {name}.zeros does not make arrays with __array_namespace__")
    adapter, package = adapter_for(like), sys.modules.get(name.partition(".")[0])
    if adapter.name in KNOWN:
        return require_library(adapter.name)
    _require_round_trip(name, adapter, like)
    release = getattr(namespace, "__version__", None) or getattr(package, "__version__", "")
    paths = PATHS[:2] if adapter.has_addresses([like]) and not adapter.why_read_only(like) else PATHS[:1]
    device = "cpu" if adapter.device(like) is None else str(adapter.device(like))
    return Library(name, release, device, like, paths, has_kernels=False)


def _require_round_trip(name: str, adapter: Adapter, like: Array) -> None:
    """Every comparison takes values into the library and back, so a fault there would be blamed on every function."""
    values = np.array([[1.5, -2.0, 0.0]], np.float32)
    try:
        returned = adapter.to_numpy(adapter.from_numpy(values, "float32", like))
    except Exception as error:  # a library that we do not know can raise anything
        cause = f"{type(error).__name__}: {error}"
        raise AssertionError(f"nothing can be run, since values cannot go to {name} and back: {cause}") from None
    if not np.array_equal(returned, values):
        raise AssertionError(f"nothing can be run, since {name}.asarray turns {values.tolist()} into {returned!r}")


def probe(name: str) -> Library | str:
    """The library, or the reason for a test to skip it."""
    found = _load(name)
    return found.reason if isinstance(found, Missing) else found


def require_library(name: str) -> Library:
    """A known library, or a module, by name. Its absence is a failure, so that no check passes without having run."""
    if name not in KNOWN:
        try:
            return library_of(import_module(name))
        except ImportError as error:
            known = ", ".join(KNOWN)
            raise AssertionError(
                f"nothing can be run, since {name!r} is none of {known}, and no module: {error}"
            ) from None
    found = _load(name)
    if isinstance(found, Missing):
        raise AssertionError(f"nothing can be run, since {name} is missing: {found.reason}")
    return found


def installed_among(names: Iterable[str]) -> list[Library]:
    return [found for found in map(_load, names) if isinstance(found, Library)]


def installed_libraries() -> list[Library]:
    """Every library and device that works here."""
    return installed_among(KNOWN)


def missing_libraries() -> dict[str, str]:
    """For each of the others, why it is missing and how to get it. It does not start JAX, which would fill a GPU."""
    has_jax = find_spec("jax") is not None
    has_cuda_plugin = any(map(find_spec, ("jax_cuda12_plugin", "jax_cuda13_plugin")))
    missing = {}
    for name in KNOWN:
        if "jax" not in name and isinstance(found := _load(name), Missing):
            missing[name] = found.reason
    if not has_jax:
        missing["jax"] = f"JAX is not installed; it needs {KNOWN['jax'].needs}"
    if not (has_jax and has_cuda_plugin):
        missing["jax-cuda"] = f"JAX has no CUDA plugin; it needs {KNOWN['jax-cuda'].needs}"
    return missing


def _library_for(given: Library | str | Namespace) -> Library:
    if isinstance(given, Library):
        return given
    return require_library(given) if isinstance(given, str) else library_of(given)


def chosen_libraries(libraries: Sequence[Library | str | Namespace] | None) -> list[Library]:
    """The libraries that were asked for, or all that are installed."""
    chosen = installed_libraries() if libraries is None else list(map(_library_for, libraries))
    if not chosen:
        raise AssertionError("nothing can be run, since no library was given")
    return chosen
