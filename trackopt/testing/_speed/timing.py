"""Times a contender, with a peer and the memory's limit taking turns between its rounds.

The ratios come from these neighbouring turns, so that a machine whose speed drifts does not bend them.
"""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from trackopt._protocol.rule import Rule
from trackopt._state.codecs import arithmetic_dtype
from trackopt.backends.arrays import Array, to_float64
from trackopt.testing._libraries import Library, probe
from trackopt.testing._speed import contenders
from trackopt.testing._speed.contenders import Contender
from trackopt.testing._speed.loads import Load

SMALL = 2**16  # fewer values stay in the cache and on one thread
_SAMPLES = 256  # of each tensor, for the check


class Timing(NamedTuple):
    """One row of a benchmark. Times are medians, in seconds, and what does not apply is None.

    Attributes:
        name: The rule or the peer.
        library: The array library.
        device: The device's name.
        path: The way of stepping. It is "peer" for a peer.
        load: The load's name.
        dtype: The parameters' dtype.
        seconds: A step, until the device has finished.
        host_seconds: On a GPU, until the call returns.
        device_seconds: On a GPU, between events before and after the step's work.
        bytes_per_parameter: Weight and state.
        bandwidth: The bytes that the step must read and write, each second.
        share_of_limit: The time of an in-place stream of as many arrays, over the step's.
        over_fused_adam: The step's time over that of torch's fused Adam on the same device, in float32 at least.
        error: What went wrong, in a row without times.
        skipped: Why a row was not run.
    """

    name: str
    library: str
    device: str
    path: str
    load: str
    dtype: str
    seconds: float | None = None
    host_seconds: float | None = None
    device_seconds: float | None = None
    bytes_per_parameter: float | None = None
    bandwidth: float | None = None
    share_of_limit: float | None = None
    over_fused_adam: float | None = None
    error: str | None = None
    skipped: str | None = None


class Runner:
    """A contender and its clock."""

    def __init__(self, contender: Contender, library: Library) -> None:
        self.contender, self.library = contender, library
        self.times: list[tuple[float, float, float | None]] = []
        self.events: Any = None
        if library.device != "cpu" and library.adapter.name in ("torch", "cupy"):
            cuda = import_module(library.adapter.name).cuda
            self.events = [
                cuda.Event(**({"enable_timing": True} if library.adapter.name == "torch" else {})) for _ in "ab"
            ]

    def run(self) -> None:
        events = self.events
        if events:
            events[0].record()
        start = time.perf_counter()
        self.contender.step()
        returned = time.perf_counter()
        if events:
            events[1].record()
        self.wait()
        self.times.append((time.perf_counter() - start, returned - start, events and self._between(*events)))

    def wait(self) -> None:
        if self.events:
            self.events[1].synchronize()
        elif "jit" in self.library.paths:
            import_module("jax").block_until_ready([self.contender.params(), self.contender.state()])

    def _between(self, first: Any, second: Any) -> float:
        is_torch = self.library.adapter.name == "torch"
        return (
            first.elapsed_time(second) if is_torch else import_module("cupy").cuda.get_elapsed_time(first, second)
        ) / 1e3

    def median(self, which: int = 0) -> Any:
        found = [own[which] for own in self.times]
        return None if None in found else median(found)  # type: ignore[type-var]


class Bench:
    """What the trials on one load and device share."""

    def __init__(self, load: Load, on_gpu: bool) -> None:
        self.load = load
        candidates = map(probe, ("torch-cuda", "cupy") if on_gpu else ("torch", "numpy"))
        self.libraries = [library for library in candidates if isinstance(library, Library)]
        self.yardstick: Runner | None = None
        self.limit: Runner | None = None
        self._expected: tuple[Any, Any] = (None, None)
        self._limit_of: Any = None
        if self.libraries and self.libraries[0].adapter.name == "torch":
            # Its half-precision state would lose small updates.
            library, wide = self.libraries[0], load._replace(dtype=arithmetic_dtype(load.dtype))
            self.yardstick = Runner(contenders.peers(library)[contenders.FUSED_ADAM](library, wide), library)

    def expected(self, rule: Rule) -> np.ndarray:
        """A sample of the parameters after one step of the reference on NumPy."""
        if self._expected[0] is not rule:
            numpy: Any = probe("numpy")
            load = self.load if self.load.dtype in numpy.adapter.dtypes() else self.load._replace(dtype="float32")
            reference = contenders.functional(rule, numpy, "step_reference", load)
            reference.step()
            self._expected = rule, _sample(reference.params(), numpy)
        return self._expected[1]

    def limit_for(self, passes: contenders.Traffic, n_bytes: int) -> Runner | None:
        library = next((library for library in reversed(self.libraries) if library.has_kernels), None)
        if self._limit_of != (passes, n_bytes) and library and self.load.values > SMALL:
            self.limit = None  # first, to free its memory
            self.limit, self._limit_of = Runner(contenders.limit(passes, n_bytes, library), library), (passes, n_bytes)
        return self.limit


class Trial:
    """Checks a contender's first step, and then times it a round at a time: `rest`, `run`, and in the end `timing`.

    Args:
        rule: What the contender runs, or None for a peer.
        pause: What comes before each turn. By default torch's idle threads get the time to stop spinning.
    """

    def __init__(
        self,
        bench: Bench,
        library: Library,
        contender: Contender,
        rule: Rule | None,
        pause: Callable[[], object] | None = None,
    ) -> None:
        self.load, self.own, passes = (
            bench.load,
            Runner(contender, library),
            contenders.traffic(rule, bench.load.dtype),
        )
        self.n_bytes = contenders.moved_bytes(rule, self.load.dtype) * self.load.values
        self.yardstick, self.limit = bench.yardstick, bench.limit_for(passes, self.n_bytes)
        self.pause = pause or (
            lambda: time.sleep(0.015) if library.device == "cpu" and self.load.values > SMALL else None
        )
        start = _sample(contender.params(), library)
        contender.prepare()
        self.own.run()
        _check(start, _sample(contender.params(), library), rule and bench.expected(rule), self.load.dtype)
        self.rest()
        self.own.run()
        for runner in filter(None, (self.own, self.yardstick, self.limit)):
            runner.times.clear()

    def rest(self) -> None:
        for runner in filter(None, (self.yardstick, self.limit, self.own)):
            runner.contender.prepare()
            self.pause()
            if runner is not self.own:
                runner.run()

    def run(self) -> None:
        self.own.run()

    def timing(self, name: str, path: str) -> Timing:
        library, seconds = self.own.library, self.own.median()
        return Timing(
            *(name, library.name, library.device, path, self.load.name, self.load.dtype),
            seconds=seconds,
            host_seconds=None if library.device == "cpu" else self.own.median(1),
            device_seconds=self.own.median(2),
            bytes_per_parameter=self.own.contender.stored_bytes(library) / self.load.values,
            bandwidth=self.n_bytes / seconds,
            share_of_limit=self.limit.median() / seconds if self.limit else None,
            over_fused_adam=seconds / self.yardstick.median() if self.yardstick else None,
        )


def precision(library: Library, load: Load) -> AbstractContextManager[object]:
    return library.precision(load.dtype) if load.dtype == "float64" else nullcontext()


def _sample(arrays: list[Array], library: Library) -> np.ndarray:
    """Values from all over each tensor, with its last."""
    xp, parts = library.adapter.xp, []
    for array in arrays[:: max(1, len(arrays) // 200)]:
        flat = xp.reshape(array, (-1,))
        if flat.shape[0]:
            stride = max(1, flat.shape[0] // _SAMPLES)
            parts.append(to_float64(library.adapter.copy(flat[(flat.shape[0] - 1) % stride :: stride])))
    return np.concatenate(parts or [np.zeros(0)])


def _check(start: np.ndarray, found: np.ndarray, expected: Any, dtype: str) -> None:
    if not np.isfinite(found).all():
        raise AssertionError("its first step is not finite")
    if expected is not None:
        rounding = {"float64": 2.0**-51, "float32": 2.0**-22, "float16": 2.0**-10, "bfloat16": 2.0**-7}[dtype]
        excess = abs(found - expected) - rounding * abs(expected)
        if not excess.max(initial=0) <= 1e-3 * abs(expected - start).max(initial=0):
            raise AssertionError(f"its first step is {excess.max():.2g} away from the NumPy reference's")
