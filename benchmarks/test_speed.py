"""Times a step. `make bench` runs a selection, and `make bench-full` every rule on every path and load.

Between the rounds of each contender, torch's fused Adam and a plain copy take a turn. The ratios come from these
neighbouring turns, so that a machine whose speed drifts does not bend them.
"""

import subprocess
import sys
import time
from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from statistics import median
from typing import Any

import pytest
import torch

from benchmarks import contenders
from benchmarks.contenders import FUSED_ADAM, PEERS, RULES, Setting, Stepper
from benchmarks.loads import LOADS, SCALED, shapes_of
from trackopt.testing import missing_libraries

BUSY = "optimizer, torch's pool awake"
PATHS = {
    "cpu": [*product(("torch", "numpy"), ("in place", "pure", "reference")), ("torch", "optimizer"), ("torch", BUSY)],
    "cuda": [
        *product(("torch", "cupy"), ("in place", "pure", "reference", "ElementwiseKernel")),
        ("torch", "optimizer"),
    ],
}


def is_selected(load: str, dtype: str, name: str, library: str, path: str) -> bool:
    """What `make bench` runs."""
    compiles = "compiled" in name or "jit" in name  # for minutes, over many tensors
    if dtype == "bfloat16":
        return (name, path) == ("AdaTrack", "optimizer") or name == FUSED_ADAM
    if library == "peer":
        return not compiles or load in ("flat", "ResNet-34", "10 values")
    if (name, path) == ("Guarded", "optimizer"):
        return load in ("flat", "GPT-2")
    if name == "AdaTrack":
        return load == "flat" or path.startswith("optimizer") or (library != "torch" and path != "reference")
    return load == "flat" and ((library != "torch" and path == "in place") or (name, path) == ("RAT", "optimizer"))


def cases() -> Iterator[Any]:
    for device, load, dtype in product(PATHS, (*LOADS, *SCALED), ("float32", "bfloat16")):
        entries = [(name, "peer", "") for name in PEERS] + [(name, *path) for name in RULES for path in PATHS[device]]
        for name, library, path in entries:
            if path.startswith("optimizer") and RULES[name].second_gradient:
                continue  # its step is mostly the closure
            if load in SCALED and (dtype, name, path) != ("float32", "AdaTrack", "optimizer"):
                continue
            marks = [] if is_selected(load, dtype, name, library, path) else [pytest.mark.full]
            missing = missing_libraries().get("cupy") or missing_libraries().get("torch-cuda")
            marks += [pytest.mark.skip(f"no GPU: {missing}")] if device == "cuda" and missing else []
            yield pytest.param(device, load, dtype, name, library, path, marks=marks)


@lru_cache(maxsize=1)
def yardsticks(device: str, load: str, dtype: str) -> tuple[Setting, list[Stepper]]:
    setting = Setting(shapes_of(load, device), dtype, device)
    return setting, [PEERS[FUSED_ADAM](setting), *contenders.copies(setting)]


@pytest.mark.parametrize(("device", "load", "dtype", "name", "library", "path"), list(cases()))
def test_step(benchmark: Any, device: str, load: str, dtype: str, name: str, library: str, path: str) -> None:
    setting, others = yardsticks(device, load, dtype)
    contender = PEERS[name](setting) if library == "peer" else contenders.ours(name, library, path, setting)
    turns: list[list[float]] = [[] for _ in others]
    nudge = torch.zeros(2**18)

    def ready(stepper: Stepper) -> None:
        stepper.prepare()
        setting.wait()
        if path == BUSY:  # as right after a backward pass
            nudge.add_(1)
        elif device == "cpu" and setting.values > 2**16:
            time.sleep(0.015)  # torch's idle threads spin for some milliseconds, on cores that the next turn needs

    def step(stepper: Stepper = contender) -> None:
        stepper.step()
        setting.wait()

    def setup() -> None:
        for other, times in zip(others[: 1 if setting.values < 2**16 else None], turns, strict=False):
            ready(other)
            start = time.perf_counter()
            step(other)
            times.append(time.perf_counter() - start)
        ready(contender)

    is_slow = path == "reference" or name in ("torch RAdam", "torch Adam, default") or load == "GPT-2"
    rounds = 3000 if setting.values < 2**16 else 5 if is_slow else 41 if path.startswith("optimizer") else 13
    benchmark.group = f"{device}, {load}, {dtype}"
    benchmark.pedantic(step, setup=setup, rounds=rounds, warmup_rounds=3)
    fused, *copying = (median(times[3:]) for times in turns if times)
    # torch and optax keep Adam's state in the parameters' dtype: four arrays are read and three written.
    per_value = 7 * getattr(torch, dtype).itemsize if library == "peer" else contenders.bytes_moved(RULES[name], dtype)
    benchmark.extra_info.update(
        bytes=per_value * setting.values,
        fused_adam=fused,
        copy_bandwidth=8 * setting.values / min(copying) if copying else None,
    )


FIRST_STEP = """
import time, numpy as np, trackopt
rule, x = trackopt.RAT(), np.ones(1000, np.float32)
start = time.perf_counter()
rule.step(rule.init(x), x, x)
print(time.perf_counter() - start)
"""


def test_first_step(benchmark: Any) -> None:
    """In a new process, with the import of llvmlite, tracing and compilation."""
    seconds = []
    command = [sys.executable, "-c", FIRST_STEP]
    benchmark.pedantic(lambda: seconds.append(float(subprocess.check_output(command))), rounds=5)
    benchmark.extra_info["first_step"] = median(seconds)
