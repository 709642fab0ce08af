"""Runs a rule on every library, path and dtype, beside the reference on NumPy."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from trackopt._data.codecs import PARAMS, RESIDUAL, arithmetic_dtype
from trackopt._data.convert import convert
from trackopt._data.state import is_host_key
from trackopt._data.tree import Tree, flatten
from trackopt._rule import Rule
from trackopt.backends.arrays import Array, to_float64
from trackopt.backends.arrays.layout import HALF, ITEMSIZE, overlapping_pairs
from trackopt.testing._libraries import Library, installed_libraries, probe
from trackopt.testing._problem import Problem

TOLERANCES = {"float64": 1e-10, "float32": 1e-4, "float16": 1e-4, "bfloat16": 1e-4}
"""The largest error that counts as agreement, relative to how far the parameters or the slot have moved.

Half precision has float32's, because its arithmetic is float32 and a weight is compared with its residual.
"""
_EPS = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}

Snapshot = dict[str, np.ndarray]


class Agreement(NamedTuple):
    """One run that agreed with the reference.

    Attributes:
        library: The library's name.
        path: The way of stepping.
        dtype: The parameters' dtype.
        error: The largest error over all steps and leaves, on the scale of `TOLERANCES`.
    """

    library: str
    path: str
    dtype: str
    error: float


def assert_backends_agree(
    rule: Rule,
    params: Tree = None,
    *,
    steps: int = 8,
    dtypes: Iterable[str] = tuple(ITEMSIZE),
    libraries: Sequence[Library] | None = None,
    seed: int = 0,
) -> list[Agreement]:
    """Check a rule on every installed library, path and dtype.

    Each run must follow `step_reference` on NumPy, in its parameters, its state and its `eval_params`, and
    keep library, dtype and shape. A pure step must leave its inputs alone, give the same bits twice and
    return no memory of the gradients. A copy of the state, taken half way, must resume bit for bit.

    Backends share a rule's formula, so this cannot find a wrong one. Test that against an oracle.

    Args:
        rule: The rule.
        params: NumPy parameters, for a rule that needs certain shapes. By default a tree of awkward shapes
            and strides.
        steps: The length of each run.
        dtypes: The dtypes to run, where a library has them.
        libraries: By default all of `installed_libraries()`.
        seed: For parameters and gradients.

    Returns:
        The runs, each with its largest error.

    Raises:
        AssertionError: It names the library, path and dtype, and the first step and leaf that differ.
    """
    numpy, agreements = probe("numpy"), []
    assert isinstance(numpy, Library)
    for dtype in dtypes:
        if dtype not in TOLERANCES:
            raise ValueError(f"dtypes must be among {', '.join(TOLERANCES)}, not {dtype!r}")
        # Without ml_dtypes NumPy has no bfloat16, and its float32 run is the same thing.
        baseline_dtype = dtype if dtype in numpy.adapter.dtypes() else "float32"
        baselines: dict[bool, tuple[Problem, list[Snapshot]]] = {}
        for library in installed_libraries() if libraries is None else libraries:
            few = not library.has_kernels
            if few not in baselines:
                problem = Problem(rule, params, few, seed)
                baselines[few] = (
                    problem,
                    list(_Run(problem, numpy, "step_reference", baseline_dtype).snapshots(steps)),
                )
            problem, expected = baselines[few]
            for path in library.paths if dtype in library.adapter.dtypes() else ():
                with library.precision(dtype):
                    run = _Run(problem, library, path, dtype)
                    errors = [
                        run.compare(*both, expected[0]) for both in zip(run.snapshots(steps), expected, strict=True)
                    ]
                agreements.append(Agreement(library.name, path, dtype, max(errors)))
    return agreements


class _Run:
    def __init__(self, problem: Problem, library: Library, path: str, dtype: str) -> None:
        self.problem, self.rule, self.library, self.path, self.dtype = (problem, problem.rule, library, path, dtype)
        self.step_number = 0

    def fail(self, leaf: str, problem: str) -> AssertionError:
        where = f"{type(self.rule).__name__} on {self.library.name}, {self.path}, {self.dtype}"
        return AssertionError(f"{where}: at step {self.step_number}, {leaf} {problem}")

    def snapshots(self, steps: int) -> Iterator[Snapshot]:
        library, step = self.library, self.library.stepper(self.rule, self.path)
        params = self.problem.params(library, self.dtype)
        state = self.problem.init(library, self.dtype, params)
        yield self.snapshot(state, params)
        for self.step_number in range(1, steps + 1):
            grads = self.problem.grads(library, self.dtype, self.step_number)
            inputs = (
                _named(grads=grads) if self.path == "step_inplace" else _named(state=state, params=params, grads=grads)
            )
            before = _values(inputs)
            twin = None
            if self.step_number == steps // 2 + 1:
                twin = convert(state, library.like), self.relaid(params)
            state, params = step(state, params, grads)
            self.require_same(before, _values(inputs), "was changed by the step, which must be pure")
            outputs = _named(state=state, params=params)
            self.require_unshared(outputs, _named(grads=grads))
            if twin:
                resumed = dict(zip(("state", PARAMS), step(*twin, grads), strict=True))
                self.require_same(
                    _values(outputs), _values(_named(**resumed)), "differs when the step is resumed from a copy"
                )
            yield self.snapshot(state, params)

    def relaid(self, params: Tree) -> Tree:
        """A copy of the parameters in the run's own layouts, since a sum's last bits depend on those."""
        values = {path: to_float64(x) for path, x in flatten(params, PARAMS).items()}
        return self.problem.tree(self.library, self.dtype, values, role=0)

    def snapshot(self, state: Any, params: Tree) -> Snapshot:
        arrays = _named(state=state, params=params)
        if self.rule.has_query_point:
            arrays |= _named(eval_params=self.rule.eval_params(state, params))
        for name, array in arrays.items():
            kind, _, key = name.partition("/")
            if kind == "state" and is_host_key(key):
                continue
            dtype = arithmetic_dtype(self.dtype) if kind == "state" else self.dtype
            if not self.library.adapter.owns(array):
                raise self.fail(name, f"is a {type(array).__name__} of another library")
            if self.library.adapter.dtype_name(array) != dtype:
                raise self.fail(name, f"has dtype {self.library.adapter.dtype_name(array)}, not {dtype}")
        values = _values(arrays)
        for path in self.problem.start if self.dtype in HALF else ():
            weight, residual = values[PARAMS + path], values.pop(f"state/{RESIDUAL}{path}", 0.0)
            if (np.abs(residual) > _EPS[self.dtype] * (abs(weight) + 2.0**-14)).any():
                raise self.fail(PARAMS + path, "has a residual larger than its rounding")
            values[PARAMS + path] = weight + residual
        return values

    def compare(self, found: Snapshot, expected: Snapshot, start: Snapshot) -> float:
        if found.keys() != expected.keys():
            raise self.fail(min(found.keys() ^ expected.keys()), "is in one run and not in the other")
        tolerance, worst = TOLERANCES[self.dtype], 0.0
        moved: dict[str, float] = defaultdict(float)
        for name, wanted in expected.items():
            moved[_family(name)] = max(moved[_family(name)], abs(wanted - start[name]).max(initial=0))
        for name, wanted in expected.items():
            if found[name].shape != wanted.shape:
                raise self.fail(name, f"has shape {found[name].shape}, not {wanted.shape}")
            if not np.isfinite(wanted).all():
                raise self.fail(name, "is not finite on the reference, so nothing can be compared")
            if not wanted.size:
                continue
            # Each step may round the value the other way; an evaluation point is also rounded to its dtype.
            rounding = (self.step_number + 1) * _EPS[arithmetic_dtype(self.dtype)]
            rounding += _EPS[self.dtype] if name.startswith("eval_params") else 0
            scale = moved[_family(name)] + rounding / tolerance * abs(wanted).max()
            errors = abs(found[name] - wanted) / (scale or 1.0)
            if not errors.max() <= tolerance:
                at = np.unravel_index(np.argmax(np.nan_to_num(errors, nan=np.inf)), wanted.shape)
                raise self.fail(
                    f"{name}{list(map(int, at)) or ''}",
                    f"is {found[name][at]:.12g}, but {wanted[at]:.12g} on the NumPy reference "
                    f"(error {errors[at]:.2g}, tolerance {tolerance:g})",
                )
            worst = max(worst, float(errors.max()))
        return worst

    def require_same(self, first: Snapshot, second: Snapshot, problem: str) -> None:
        for name, values in first.items():
            if values.tobytes() != second[name].tobytes():
                raise self.fail(name, problem)

    def require_unshared(self, outputs: dict[str, Array], grads: dict[str, Array]) -> None:
        adapter = self.library.adapter
        if "jit" in self.library.paths:  # JAX arrays cannot be written, so sharing does no harm
            return
        named = {name: a for name, a in (outputs | grads).items() if not is_host_key(name.removeprefix("state/"))}
        arrays, names = list(named.values()), list(named)
        for a, b in overlapping_pairs(list(map(adapter.layout, arrays)), adapter.addresses(arrays)):
            raise self.fail(names[a], f"shares memory with {names[b]}")


def _family(name: str) -> str:
    """The parameters, or one slot, over all leaves: a single element can stand still by chance."""
    parts = name.split("/")
    return (
        parts[0] if parts[0] != "state" else name if is_host_key(name.removeprefix("state/")) else "/".join(parts[:2])
    )


def _named(**trees: Tree) -> dict[str, Array]:
    return {name + path: array for name, tree in trees.items() for path, array in flatten(tree, name).items()}


def _values(arrays: dict[str, Array]) -> Snapshot:
    return {name: to_float64(array) for name, array in arrays.items()}
