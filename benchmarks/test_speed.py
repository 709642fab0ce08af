"""Times steps with the code of `python -m trackopt bench`, under pytest-benchmark.

`make bench` runs a selection, and `make bench-full` every rule on every path and load.
"""

import gc
import subprocess
import sys
from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import product
from statistics import median
from typing import Any
from unittest import mock

import numpy as np
import pytest
import torch

import trackopt
import trackopt.torch
from trackopt._functional.jobs import remembered
from trackopt.testing import Library
from trackopt.testing._catalogue import catalogue
from trackopt.testing._libraries import PATHS, probe
from trackopt.testing._speed import contenders
from trackopt.testing._speed.contenders import FUSED_ADAM, Contender
from trackopt.testing._speed.loads import LOADS, Load, load_of, small_tensors
from trackopt.testing._speed.timing import SMALL, Bench, Trial

RULES = {name: rule for name, (rule, params) in catalogue().items() if params is None}
RULES |= {
    "SGD, plain": trackopt.SGD(),
    "SARAH(AdaTrack)": trackopt.SARAH(rule=trackopt.AdaTrack()),
    # With a mix that does nothing: the cost of the passes round it, without any messages.
    **{kind.__name__: kind(0.01, lambda array: array) for kind in (trackopt.DSGT, trackopt.GTAdam)},
}
SCALED = {"flat / 10": lambda: [(2**25 // 10,)], "20,000 tensors": partial(small_tensors, 20_000)}
AWAKE = "optimizer, torch's pool awake"


def clipped_adamw(library: Library, load: Load) -> Contender:
    adamw = contenders.torch_peer("AdamW", library, load, fused=True)
    return adamw._replace(step=lambda: (torch.nn.utils.clip_grad_norm_(adamw.params(), 1.0), adamw.step()))


def eight_bit(module: str, library: Library, load: Load) -> Contender:
    return contenders.in_torch(pytest.importorskip(module).AdamW8bit, library, load)


PEERS = {
    FUSED_ADAM: partial(contenders.torch_peer, "Adam", fused=True),
    "torch AdamW, fused, clipped": clipped_adamw,
    "torch Adam, default": partial(contenders.torch_peer, "Adam"),
    "torch Adam, compiled": partial(contenders.torch_peer, "Adam", compiled=True),
    "torch RAdam": partial(contenders.torch_peer, "RAdam"),
    "bitsandbytes AdamW8bit": partial(eight_bit, "bitsandbytes.optim"),
    "torchao AdamW8bit": partial(eight_bit, "torchao.optim"),
    "optax Adam, jit": contenders.optax_adam,
}


def disturbed(rule: trackopt.Rule, library: Library, path: str, load: Load) -> Contender:
    """The optimizer in an ordinary run that is not steady. Its first step is, for the check."""
    schedules, random = [], np.random.default_rng(0)

    def make(params: list[Any]) -> torch.optim.Optimizer:
        groups = [{"params": params[i::200]} for i in range(200)] if "200 groups" in path else params
        schedules.append(trackopt.torch.Optimizer(groups, rule))
        return schedules[0]

    contender = contenders.in_torch(make, library, load)

    def prepare() -> None:
        contender.prepare()
        if contender.state()[0] and "OneCycleLR" in path:
            schedules[1:] = schedules[1:] or [torch.optim.lr_scheduler.OneCycleLR(schedules[0], 0.01, 10**5)]
            schedules[1].step()
        for param in contender.params() if contender.state()[0] and "missing" in path else ():
            param.grad = None if random.random() < 0.2 else param.grad

    return contender._replace(prepare=prepare)


DISTURBED = {
    "2,000 tensors": ("a fifth missing", "OneCycleLR", "200 groups", "200 groups, OneCycleLR"),
    "10 values": ("OneCycleLR",),
}


def contender_for(name: str, library: Library, path: str, load: Load) -> Contender:
    remembered.cache_clear()
    if path == "peer":
        torch.compiler.reset()
        return PEERS[name](library, load)
    if path.removeprefix("optimizer, ") in DISTURBED.get(load.name, ()):
        return disturbed(RULES[name], library, path, load)
    return contenders.ours(
        RULES[name], library, {AWAKE: "optimizer", "ElementwiseKernel": "step_inplace"}.get(path, path), load
    )


def is_selected(load: str, dtype: str, name: str, library: str, path: str) -> bool:
    """What `make bench` runs."""
    if "8bit" in name:
        return (load, dtype) == ("flat", "float32")
    if (name, path) == ("Compact", "optimizer"):
        return load in ("flat", "ResNet-34", "GPT-2")
    if dtype == "bfloat16":
        return (name, path) == ("AdaTrack", "optimizer") or name == FUSED_ADAM
    if "clipped" in name or (name, path) == ("Guarded", "optimizer"):
        return load in ("flat", "GPT-2")
    if path == "peer":  # the last two compile for minutes over many tensors
        return load in ("flat", "10 values") or not ("RAdam" in name or "compiled" in name or "jit" in name)
    if name == "AdaTrack":
        return load == "flat" or path.startswith("optimizer") or ("torch" not in library and path != "step_reference")
    return load == "flat" and (
        ("torch" not in library and path == "step_inplace") or (name, path) == ("RAT", "optimizer")
    )


def cases() -> Iterator[Any]:
    for (torch_name, other), load, dtype in product(
        (("torch", "numpy"), ("torch-cuda", "cupy")), (*LOADS, *SCALED), ("float32", "bfloat16")
    ):
        on_gpu = other == "cupy"
        paths = [*product((torch_name, other), (*PATHS, *["ElementwiseKernel"] * on_gpu)), (torch_name, "optimizer")]
        paths += [] if on_gpu else [("torch", AWAKE)]
        entries = [
            (name, ("jax-cuda" if on_gpu else "jax") if "optax" in name else torch_name, "peer") for name in PEERS
        ]
        entries += [(name, *path) for name in RULES for path in paths]
        entries += [("AdaTrack", torch_name, f"optimizer, {how}") for how in DISTURBED.get(load, ())]
        for name, library, path in entries:
            if path.startswith("optimizer") and RULES[name].second_gradient:
                continue  # its step is mostly the closure
            if load not in SCALED or (dtype, name, path) == ("float32", "AdaTrack", "optimizer"):
                marks = [] if is_selected(load, dtype, name, library, path) else [pytest.mark.full]
                yield pytest.param(load, dtype, name, library, path, marks=marks)


@lru_cache(maxsize=1)
def bench_for(load: str, dtype: str, on_gpu: bool) -> Bench:
    return Bench(load_of(SCALED[load](), dtype, load) if load in SCALED else load_of(load, dtype), on_gpu)


@pytest.mark.parametrize(("load", "dtype", "name", "library_name", "path"), list(cases()))
def test_step(benchmark: Any, load: str, dtype: str, name: str, library_name: str, path: str) -> None:
    library = probe(library_name)
    if isinstance(library, str):
        pytest.skip(library)
    gc.collect()  # the last trial's arrays hang in cycles
    bench = bench_for(load, dtype, library.device != "cpu")
    contender = contender_for(name, library, path, bench.load)
    if path == "ElementwiseKernel":  # the plan that is made now is kept
        with mock.patch("trackopt._engine.kernels.is_dense", return_value=False):
            contender_for(name, library, path, bench.load).step()
    pause = partial(torch.zeros(2**18).add_, 1) if path == AWAKE else None  # as right after a backward pass
    trial = Trial(bench, library, contender, None if path == "peer" else RULES[name], pause)
    is_slow = (
        path == "step_reference" or name in ("torch RAdam", "torch Adam, default") or "8bit" in name or load == "GPT-2"
    )
    rounds = 3000 if bench.load.values < SMALL else 5 if is_slow else 31 if path.startswith("optimizer") else 11
    benchmark.pedantic(trial.run, setup=trial.rest, rounds=rounds)
    benchmark.extra_info.update(trial.timing(name, path)._asdict())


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
