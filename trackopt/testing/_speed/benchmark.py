"""Times a rule on every installed library, device and path, beside its peers."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tqdm.auto import tqdm

from trackopt._protocol.rule import Rule, layers, require_rule
from trackopt._recipe.checks import require
from trackopt.backends.arrays.layout import ITEMSIZE
from trackopt.rules.wrappers import Compact
from trackopt.testing._libraries import Library, chosen_libraries
from trackopt.testing._speed import contenders
from trackopt.testing._speed.contenders import Contender
from trackopt.testing._speed.loads import Load, load_of
from trackopt.testing._speed.report import Report
from trackopt.testing._speed.timing import Bench, Timing, Trial, precision

LEAST_ROUNDS = 3
JAX_TENSORS, JAX_SHAPES = 500, 50  # beyond these XLA compiles for minutes


def benchmark(
    rule: Rule,
    params: Any = "flat",
    *,
    dtype: str | None = None,
    libraries: Sequence[Library | str] | None = None,
    seconds: float = 0.7,
    progress: bool = True,
) -> Report:
    """Time a step of any rule on every installed library, device and path, beside the peers that are installed.

    Each row's first step is checked against the reference on NumPy. A row that is wrong or fails has an `error` and
    no times, and the others go on.

    Args:
        rule: The rule.
        params: A tree of arrays, whose shapes are taken; a list of shapes; or the name of a load: "flat",
            "ResNet-34", "GPT-2", "2,000 tensors" or "10 values".
        dtype: The parameters' dtype. By default that of the first array in `params`, or float32.
        libraries: By default all of `installed_libraries()`, but JAX only up to 500 tensors of 50 shapes. Names
            will do.
        seconds: About how long each row is timed. It takes three rounds at least.
        progress: Show a progress bar, in a terminal or a notebook.
    """
    require_rule("rule", rule)
    if dtype is not None and dtype not in ITEMSIZE:
        raise ValueError(f"dtype must be one of {', '.join(ITEMSIZE)}, not {dtype!r}")
    require("seconds", seconds)
    load, report = load_of(params, dtype), Report()
    usable = [library for library in chosen_libraries(libraries) if load.dtype in library.adapter.dtypes()]
    if not usable:
        raise ValueError(f"none of the libraries has {load.dtype}")
    rows = [
        (library, *row)
        for library in sorted(usable, key=lambda own: own.device != "cpu")
        for row in _rows(rule, library)
    ]
    benches: dict[bool, Bench] = {}
    for library, name, path, make in (bar := tqdm(rows, unit="row", leave=False, disable=None if progress else True)):
        bar.set_description(f"{library.name}, {name if path == 'peer' else path}")
        on_gpu = library.device != "cpu"
        where = name, library.name, library.device, path, load.name, load.dtype
        is_long = len(load.shapes) > JAX_TENSORS or len(set(load.shapes.values())) > JAX_SHAPES
        if libraries is None and "jit" in library.paths and is_long:
            report.append(Timing(*where, skipped="XLA would compile for minutes; name the library to run it"))
            continue
        try:
            benches = benches if on_gpu in benches else {on_gpu: Bench(load, on_gpu)}
            with precision(library, load):
                trial = partial(Trial, benches[on_gpu], library, rule=None if path == "peer" else rule)
                report.append(_timed(trial(make(load)), seconds).timing(name, path))
        except Exception as error:  # one backend's failure must not hide the others
            report.append(Timing(*where, error=f"{type(error).__name__}: {error}"))
    return report


def title(rule: Rule) -> str:
    return rule._name() + ", compact" * any(isinstance(layer, Compact) for layer in layers(rule))


def _rows(rule: Rule, library: Library) -> list[tuple[str, str, Callable[[Load], Contender]]]:
    paths = list(library.paths)
    if library.adapter.name == "torch" and not rule.second_gradient and not callable(getattr(rule, "lr", None)):
        paths.insert(0, "optimizer")  # with two gradients, its step is mostly the closure
    rows: list[Any] = [(title(rule), path, partial(contenders.ours, rule, library, path)) for path in paths]
    return rows + [(name, "peer", partial(peer, library)) for name, peer in contenders.peers(library).items()]


def _timed(trial: Trial, seconds: float) -> Trial:
    end, rounds = time.perf_counter() + seconds, 0
    while rounds < LEAST_ROUNDS or time.perf_counter() < end:
        trial.rest()
        trial.run()
        rounds += 1
    return trial
