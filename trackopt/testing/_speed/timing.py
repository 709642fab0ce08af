"""Times a contender, with a peer and the memory's limit taking turns between its rounds.

The ratios come from these neighbouring turns, so that a machine whose speed drifts does not bend them.
"""

import time
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np

from trackopt._protocol.rule import Rule
from trackopt._state.codecs import arithmetic_dtype
from trackopt.backends.arrays import Array, to_float64
from trackopt.testing._agreement.functions import described
from trackopt.testing._libraries import Library, installed_among, require_library
from trackopt.testing._speed import contenders
from trackopt.testing._speed.contenders import Contender
from trackopt.testing._speed.loads import Load
from trackopt.testing._speed.turns import Action, CudaDevice, Device, JaxDevice, Stopwatch, nothing, take_turns

SMALL = 2**16  # fewer values stay in the cache and on one thread
LEAST_ROUNDS = 3
_SECONDS_TO_SETTLE = 0.015  # for torch's idle threads to stop spinning
_SAMPLES = 256  # of each tensor, for the check
_ROUNDING = {"float64": 2.0**-51, "float32": 2.0**-22, "float16": 2.0**-10, "bfloat16": 2.0**-7}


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
        device_seconds: On a GPU, the time of the step's work when all of it is already queued.
        bytes_per_parameter: Weight and state.
        bandwidth: The bytes that the step must read and write, each second.
        share_of_limit: The step's speed, as a fraction of a loop that only moves the same bytes.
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

    @property
    def limit(self) -> float | None:
        """The bandwidth of that loop, in the turns that it took with this row."""
        return self.bandwidth / self.share_of_limit if self.bandwidth and self.share_of_limit else None

    @property
    def fused_adam_seconds(self) -> float | None:
        """Fused Adam's time, in the turns that it took with this row."""
        return self.seconds / self.over_fused_adam if self.seconds and self.over_fused_adam else None


def _stopwatch(contender: Contender, library: Library) -> Stopwatch:
    device: Device
    if library.device != "cpu" and library.adapter.name in ("torch", "cupy"):
        device = CudaDevice(library.adapter.name)
    elif "jit" in library.paths:
        device = JaxDevice(lambda: [contender.params(), contender.state()])
    else:
        device = Device()
    return Stopwatch(contender.step, contender.prepare, device)


class Bench:
    """What the trials on one load and device share.

    Attributes:
        fused_adam: torch's, which every trial is compared with. It is None without torch.
    """

    def __init__(self, load: Load, on_gpu: bool) -> None:
        self.load = load
        self.libraries = installed_among(("torch-cuda", "cupy") if on_gpu else ("torch", "numpy"))
        self.fused_adam: Stopwatch | None = None
        # Trials of one rule follow each other, so only the last of each of these is kept.
        self._expected_rule: Rule | None = None
        self._expected = np.zeros(0)
        self._limit_key: tuple[contenders.Traffic, int] | None = None
        self._limit: Stopwatch | None = None
        if self.libraries and self.libraries[0].adapter.name == "torch":
            torch = self.libraries[0]
            wide = load._replace(dtype=arithmetic_dtype(load.dtype))  # half-precision state would lose small updates
            self.fused_adam = _stopwatch(contenders.peers(torch)[contenders.FUSED_ADAM](torch, wide), torch)

    def expected(self, rule: Rule) -> np.ndarray:
        """A sample of the parameters after one step of the reference on NumPy."""
        if self._expected_rule is not rule:
            numpy = require_library("numpy")
            load = self.load if self.load.dtype in numpy.adapter.dtypes() else self.load._replace(dtype="float32")
            try:
                reference = contenders.functional(rule, numpy, "step_reference", load)
                reference.step()
            except Exception as error:  # the library of this row is not to blame
                raise AssertionError(f"it fails on the NumPy reference: {described(error)}") from error
            self._expected_rule, self._expected = rule, _sample(reference.params(), numpy)
        return self._expected

    def limit_for(self, passes: contenders.Traffic, n_bytes: int) -> Stopwatch | None:
        """A loop that only moves these bytes. There is none for a load that stays in the cache."""
        library = next((library for library in reversed(self.libraries) if library.has_kernels), None)
        if self._limit_key != (passes, n_bytes) and library and self.load.values > SMALL:
            self._limit = None  # first, to free its memory
            self._limit = _stopwatch(contenders.limit(passes, n_bytes, library), library)
            self._limit_key = passes, n_bytes
        return self._limit


class Trial:
    """Checks a contender's first step, and then times it in rounds. A round is `rest` and then `run`.

    Args:
        rule: What the contender runs, or None for a peer.
        pause: What comes before each turn. By default torch's idle threads get the time to stop spinning.
    """

    def __init__(
        self, bench: Bench, library: Library, contender: Contender, rule: Rule | None, pause: Action | None = None
    ) -> None:
        self.load, self.library, self.contender = bench.load, library, contender
        self.stopwatch = _stopwatch(contender, library)
        passes = contenders.traffic(rule, self.load.dtype)
        self.n_bytes = contenders.moved_bytes(rule, self.load.dtype) * self.load.values
        self.fused_adam, self.limit = bench.fused_adam, bench.limit_for(passes, self.n_bytes)
        self.others = [other for other in (self.fused_adam, self.limit) if other]
        if pause is None:
            uses_threads = library.device == "cpu" and self.load.values > SMALL
            pause = partial(time.sleep, _SECONDS_TO_SETTLE) if uses_threads else nothing
        self.pause = pause
        self._check_first_step(bench, rule)
        self.rest()  # one round warms up, and does not count
        self.run()
        for stopwatch in (self.stopwatch, *self.others):
            stopwatch.laps.clear()

    def rest(self) -> None:
        """Give fused Adam and the limit their turns, and get ready for the contender's."""
        take_turns(self.others, self.pause)
        self.stopwatch.prepare()
        self.pause()

    def run(self) -> None:
        self.stopwatch.run()

    def run_for(self, seconds: float) -> None:
        end = time.perf_counter() + seconds
        while len(self.stopwatch.laps) < LEAST_ROUNDS or time.perf_counter() < end:
            take_turns([*self.others, self.stopwatch], self.pause)

    def timing(self, name: str, path: str) -> Timing:
        lap = self.stopwatch.median()
        return untimed(name, self.library, path, self.load)._replace(
            seconds=lap.seconds,
            host_seconds=None if self.library.device == "cpu" else lap.host_seconds,
            device_seconds=lap.device_seconds,
            bytes_per_parameter=self.contender.stored_bytes(self.library) / self.load.values,
            bandwidth=self.n_bytes / lap.seconds,
            share_of_limit=self.limit.median().seconds / lap.seconds if self.limit else None,
            over_fused_adam=lap.seconds / self.fused_adam.median().seconds if self.fused_adam else None,
        )

    def _check_first_step(self, bench: Bench, rule: Rule | None) -> None:
        start = _sample(self.contender.params(), self.library)
        take_turns([self.stopwatch])
        found = _sample(self.contender.params(), self.library)
        expected = None if rule is None else bench.expected(rule)
        if not np.isfinite(found).all():
            raise AssertionError("its first step is not finite")
        if expected is not None:
            excess = abs(found - expected) - _ROUNDING[self.load.dtype] * abs(expected)
            if not excess.max(initial=0) <= 1e-3 * abs(expected - start).max(initial=0):
                raise AssertionError(f"its first step is {excess.max():.2g} away from the NumPy reference's")


def untimed(name: str, library: Library, path: str, load: Load) -> Timing:
    """A row that only says what it is about."""
    return Timing(name=name, library=library.name, device=library.device, path=path, load=load.name, dtype=load.dtype)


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
