"""Times pieces of work in turns, so that a machine whose speed drifts does not bend their ratios."""

import time
from collections.abc import Callable, Iterable
from importlib import import_module
from statistics import median
from typing import NamedTuple

Action = Callable[[], object]
_CYCLES_A_SECOND = 2e9  # about a GPU's fastest clock


def nothing() -> None:
    pass


class Device:
    """Where work runs. This base class is the CPU, whose work is done when the call returns."""

    has_clock = False

    def hold(self, seconds: float) -> None:
        """Keep a device with a clock from starting on what it is given next, for about this long."""

    def mark_start(self) -> None:
        """It is called just before the work."""

    def wait(self) -> None:
        """It is called just after the work, and returns when that has finished."""

    def seconds(self) -> float | None:
        """The device's own measure of the last work, if it has a clock."""
        return None


class JaxDevice(Device):
    """Waits for the arrays that `results` gives."""

    def __init__(self, results: Action) -> None:
        self.results, self.jax = results, import_module("jax")

    def wait(self) -> None:
        self.jax.block_until_ready(self.results())


class CudaDevice(Device):
    """Times with the events of "torch" or "cupy"."""

    has_clock = True

    def __init__(self, library_name: str) -> None:
        self.cuda, self.is_torch = import_module(library_name).cuda, library_name == "torch"
        if self.is_torch:
            self.start, self.end = self.cuda.Event(enable_timing=True), self.cuda.Event(enable_timing=True)
        else:
            self.start, self.end = self.cuda.Event(), self.cuda.Event()

    def hold(self, seconds: float) -> None:
        if self.is_torch:
            self.cuda._sleep(int(seconds * _CYCLES_A_SECOND))  # torch has no public way
        else:
            self.cuda.get_current_stream().launch_host_func(time.sleep, seconds)

    def mark_start(self) -> None:
        self.start.record()

    def wait(self) -> None:
        self.end.record()
        self.end.synchronize()

    def seconds(self) -> float:
        if self.is_torch:
            return self.start.elapsed_time(self.end) / 1e3
        return self.cuda.get_elapsed_time(self.start, self.end) / 1e3


class Lap(NamedTuple):
    seconds: float  # until the device has finished
    host_seconds: float  # until the call returns
    device_seconds: float | None


class Stopwatch:
    """Times one piece of work again and again.

    Args:
        work: What is timed.
        prepare: What comes before each turn, untimed.
        device: By default the CPU.
    """

    def __init__(self, work: Action, prepare: Action = nothing, device: Device | None = None) -> None:
        self.work, self.prepare, self.device = work, prepare, device or Device()
        self.laps: list[Lap] = []

    def run(self) -> None:
        """On a GPU, every second turn is queued while the device is held, so that its events time the device alone."""
        is_held = self.device.has_clock and len(self.laps) % 2 == 1
        if is_held:
            self.device.hold(2 * self.laps[-1].host_seconds + 1e-4)
        self.device.mark_start()
        start = time.perf_counter()
        self.work()
        returned = time.perf_counter()
        self.device.wait()
        finished = time.perf_counter()
        self.laps.append(Lap(finished - start, returned - start, self.device.seconds() if is_held else None))

    def median(self) -> Lap:
        on_device = [lap.device_seconds for lap in self.laps if lap.device_seconds is not None]
        free = [lap for lap in self.laps if lap.device_seconds is None]
        return Lap(
            seconds=median(lap.seconds for lap in free),
            host_seconds=median(lap.host_seconds for lap in free),
            device_seconds=median(on_device) if on_device else None,
        )


def take_turns(stopwatches: Iterable[Stopwatch], pause: Action = nothing) -> None:
    """One round, in which each prepares, pauses and then times its work once."""
    for stopwatch in stopwatches:
        stopwatch.prepare()
        pause()
        stopwatch.run()
