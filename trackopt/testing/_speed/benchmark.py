"""Times a rule on every installed library, device and path, beside its peers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from tqdm.auto import tqdm

from trackopt._protocol.rule import Rule, layers, require_rule
from trackopt._recipe.checks import require
from trackopt._state.tree import Tree
from trackopt.backends.arrays import Namespace
from trackopt.backends.arrays.layout import ITEMSIZE
from trackopt.rules.wrappers import Compact
from trackopt.testing._libraries import Library, chosen_libraries
from trackopt.testing._speed import contenders
from trackopt.testing._speed.contenders import Contender
from trackopt.testing._speed.loads import Load, load_of
from trackopt.testing._speed.report import Report
from trackopt.testing._speed.timing import Bench, Timing, Trial, precision, untimed

JAX_TENSORS, JAX_SHAPES = 500, 50  # beyond these XLA compiles for minutes


class _Candidate(NamedTuple):
    """What one row of the report will time."""

    library: Library
    name: str
    path: str
    make: Callable[[Load], Contender]


def benchmark(
    rule: Rule,
    params: Tree = "flat",
    *,
    dtype: str | None = None,
    libraries: Sequence[Library | str | Namespace] | None = None,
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
        libraries: By default all of `installed_libraries()`, but JAX only up to 500 tensors of 50 shapes. Each may
            be a name, or any array API namespace or its module's name.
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
    usable.sort(key=lambda library: library.device != "cpu")
    candidates = [candidate for library in usable for candidate in _candidates(rule, library)]
    is_long_for_xla = len(load.shapes) > JAX_TENSORS or len(set(load.shapes.values())) > JAX_SHAPES
    benches: dict[bool, Bench] = {}  # only the current device's, by whether it is a GPU
    bar = tqdm(candidates, unit="row", leave=False, disable=None if progress else True)
    for candidate in bar:
        library, name, path = candidate.library, candidate.name, candidate.path
        bar.set_description(f"{library.name}, {name if path == 'peer' else path}")
        row, on_gpu = untimed(name, library, path, load), library.device != "cpu"
        if libraries is None and "jit" in library.paths and is_long_for_xla:
            report.append(row._replace(skipped="XLA would compile for minutes; name the library to run it"))
            continue
        try:
            if on_gpu not in benches:
                benches = {on_gpu: Bench(load, on_gpu)}
            report.append(_timed(candidate, benches[on_gpu], rule, seconds))
        except Exception as error:  # one backend's failure must not hide the others
            report.append(row._replace(error=f"{type(error).__name__}: {error}"))
    return report


def title(rule: Rule) -> str:
    is_compact = any(isinstance(layer, Compact) for layer in layers(rule))
    return f"{rule._name()}, compact" if is_compact else rule._name()


def _candidates(rule: Rule, library: Library) -> list[_Candidate]:
    paths = list(library.paths)
    if library.adapter.name == "torch" and not rule.second_gradient and not callable(getattr(rule, "lr", None)):
        paths.insert(0, "optimizer")  # with two gradients, its step is mostly the closure
    ours = [_Candidate(library, title(rule), path, partial(contenders.ours, rule, library, path)) for path in paths]
    peers = contenders.peers(library)
    return ours + [_Candidate(library, name, "peer", partial(peer, library)) for name, peer in peers.items()]


def _timed(candidate: _Candidate, bench: Bench, rule: Rule, seconds: float) -> Timing:
    with precision(candidate.library, bench.load):
        contender = candidate.make(bench.load)
        trial = Trial(bench, candidate.library, contender, rule=None if candidate.path == "peer" else rule)
        trial.run_for(seconds)
        return trial.timing(candidate.name, candidate.path)
