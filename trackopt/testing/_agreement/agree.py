"""Runs a rule on every library, path and dtype, beside the reference on NumPy."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from trackopt._protocol.rule import Rule
from trackopt._recipe.checks import require_count
from trackopt._state import recode
from trackopt._state.codecs import EXPONENT, PARAMS, RESIDUAL, arithmetic_dtype, exact_weight
from trackopt._state.convert import convert
from trackopt._state.keys import is_host_key
from trackopt._state.tree import Tree, flatten
from trackopt.backends.arrays import NUMPY, Array, adapter_for, to_float64
from trackopt.backends.arrays.layout import CODES, HALF, ITEMSIZE, overlapping_pairs
from trackopt.backends.arrays.words import Words
from trackopt.testing._agreement.problem import Problem
from trackopt.testing._libraries import Library, chosen_libraries, probe

TOLERANCES = {"float64": 1e-10, "float32": 1e-4, "float16": 1e-4, "bfloat16": 1e-4}
"""The largest error that counts as agreement, relative to how far the parameters or the slot have moved.

Half precision has float32's, because its arithmetic is float32 and a weight is compared with its residual.
"""
_EPS = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}

_KEPT = 2**21  # a reference run of more values, over all its steps, is run again beside each path and not kept
_BLOCK = 2**18  # values that are compared at a time

_CODES_APART = 1000  # a last bit that differs can tip one of so many values over to the next code

Snapshot = dict[str, Array]  # they stay in their own library until they are compared, unless they were decoded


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
    dtypes: Iterable[str] | None = None,
    libraries: Sequence[Library | str] | None = None,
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
        dtypes: The dtypes to run, where a library has them. By default all that any has.
        libraries: By default all of `installed_libraries()`. Names will do.
        seed: For parameters and gradients.

    Returns:
        The runs, each with its largest error.

    Raises:
        AssertionError: It names the library, path and dtype, and the first step and leaf that differ. It is also
            raised for a library that is not installed, or a dtype that none of the libraries has.
    """
    numpy, chosen, steps, agreements = probe("numpy"), chosen_libraries(libraries), require_count("steps", steps), []
    assert isinstance(numpy, Library)
    present = [dtype for dtype in ITEMSIZE if any(dtype in library.adapter.dtypes() for library in chosen)]
    for dtype in present if dtypes is None else [dtypes] if isinstance(dtypes, str) else dtypes:
        if dtype not in TOLERANCES:
            raise ValueError(f"dtypes must be among {', '.join(TOLERANCES)}, not {dtype!r}")
        if dtype not in present:
            raise AssertionError(f"nothing can be run in {dtype}, which none of {[own.name for own in chosen]} has")
        # Without ml_dtypes NumPy has no bfloat16, and its float32 run is the same thing.
        baseline_dtype = dtype if dtype in numpy.adapter.dtypes() else "float32"
        kept: dict[bool, list[Snapshot]] = {}
        for library in chosen:
            few = not library.has_kernels
            problem = Problem(rule, params, few, seed)
            for path in library.paths if dtype in library.adapter.dtypes() else ():
                reference = _Run(problem, numpy, "step_reference", baseline_dtype).snapshots(
                    steps, check=few not in kept and path == library.paths[0]
                )
                if few not in kept and problem.size * steps <= _KEPT:
                    kept[few] = list(reference)
                with library.precision(dtype):
                    error = _Run(problem, library, path, dtype).follow(iter(kept.get(few, reference)), steps)
                agreements.append(Agreement(library.name, path, dtype, error))
    if not agreements:
        raise AssertionError("nothing was run: no dtype or no path was given")
    return agreements


class _Run:
    def __init__(self, problem: Problem, library: Library, path: str, dtype: str) -> None:
        self.problem, self.rule, self.library, self.path, self.dtype = (problem, problem.rule, library, path, dtype)
        self.step_number = 0

    def fail(self, leaf: str, problem: str) -> AssertionError:
        where = f"{type(self.rule).__name__} on {self.library.name}, {self.path}, {self.dtype}"
        return AssertionError(f"{where}: at step {self.step_number}, {leaf} {problem}")

    def follow(self, expected: Iterator[Snapshot], steps: int) -> float:
        """The largest error beside the reference. Only one step of each is held at a time."""
        found = self.snapshots(steps, check=True)
        start = next(expected)
        worst = self.compare(next(found), start, start)
        return max([worst, *(self.compare(next(found), next(expected), start) for _ in range(steps))])

    def snapshots(self, steps: int, check: bool) -> Iterator[Snapshot]:
        library, step = self.library, self.library.stepper(self.rule, self.path)
        params = self.problem.params(library, self.dtype)
        run = [self.problem.init(library, self.dtype, params), params]
        del params
        yield self.snapshot(*run)
        for self.step_number in range(1, steps + 1):
            grads = self.problem.grads(library, self.dtype, self.step_number)
            run = list(
                self.checked_step(step, run, grads, self.step_number == steps // 2 + 1) if check else step(*run, grads)
            )
            del grads
            yield self.snapshot(*run)

    def checked_step(self, step: Any, run: list[Any], grads: Tree, resume: bool) -> tuple[Any, Tree]:
        resumed = resume and _digests(
            _named(**_run(*step(convert(run[0], self.library.like), self.relaid(run[1]), grads)))
        )
        inputs = _named(grads=grads) if self.path == "step_inplace" else _named(**_run(*run), grads=grads)
        before, stepped = _digests(inputs), step(*run, grads)
        self.require_same(before, _digests(inputs), "was changed by the step, which must be pure")
        self.require_unshared(_named(**_run(*stepped)), _named(grads=grads))
        if resumed:
            self.require_same(
                _digests(_named(**_run(*stepped))), resumed, "differs when the step is resumed from a copy"
            )
        return stepped

    def relaid(self, params: Tree) -> Tree:
        """A copy of the parameters in the run's own layouts, since a sum's last bits depend on those."""
        leaves = flatten(params, PARAMS)
        return self.problem.tree(self.library, self.dtype, lambda path: to_float64(leaves[path]), role=0)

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
            if self.library.adapter.dtype_name(array) not in (dtype, *(CODES if kind == "state" else ())):
                raise self.fail(name, f"has dtype {self.library.adapter.dtype_name(array)}, not {dtype}")
        for name in [name for name in arrays if recode.holds_codes(self.library.adapter, arrays[name])]:
            own, _, path = name.removeprefix("state/").partition("/")
            path = path and f"/{path}"
            if own == RESIDUAL:
                weights, residual = _on_host(arrays[PARAMS + path]), _on_host(arrays.pop(name))
                exact = exact_weight(
                    Words(NUMPY, "float32"), self.dtype, weights, residual.astype(np.int32), residual.dtype.name
                )
                arrays[PARAMS + path] = exact.reshape(tuple(arrays[PARAMS + path].shape))
            elif not own.endswith(EXPONENT):
                coded = {own: _on_host(arrays[name]), own + EXPONENT: _on_host(arrays[f"state/{own}{EXPONENT}{path}"])}
                arrays[name] = recode.as_reals(NUMPY, coded, own, "float32").reshape(tuple(arrays[name].shape))
        return {name: array for name, array in arrays.items() if EXPONENT not in name}

    def compare(self, found: Snapshot, expected: Snapshot, start: Snapshot) -> float:
        if found.keys() != expected.keys():
            raise self.fail(min(found.keys() ^ expected.keys()), "is in one run and not in the other")
        tolerance, worst = TOLERANCES[self.dtype], 0.0
        moved: dict[str, float] = defaultdict(float)
        largest: dict[str, float] = defaultdict(float)
        errors: dict[str, tuple[float, int, float, float]] = {}  # the largest, where it is, and the two values
        for name in expected:
            shape, offset = tuple(expected[name].shape), 0
            if tuple(found[name].shape) != shape:
                raise self.fail(name, f"has shape {tuple(found[name].shape)}, not {shape}")
            for own, wanted, first in zip(
                *(_blocks(snapshot[name]) for snapshot in (found, expected, start)), strict=True
            ):
                if not np.isfinite(wanted).all():
                    raise self.fail(name, "is not finite on the reference, so nothing can be compared")
                moved[_family(name)] = max(moved[_family(name)], abs(wanted - first).max())
                largest[name], error = (
                    max(largest[name], abs(wanted).max()),
                    np.nan_to_num(abs(own - wanted), nan=np.inf),
                )
                at = int(error.argmax())
                if self.problem.is_compact and len(error) > _CODES_APART and np.isfinite(error[at]):
                    at = int(error.argsort()[-1 - len(error) // _CODES_APART])
                errors[name] = max(errors.get(name, (-1, 0, 0, 0)), (error[at], offset + at, own[at], wanted[at]))
                offset += len(own)
        for name, (size, at, own_value, wanted_value) in errors.items():
            # Each step may round the value the other way; an evaluation point is also rounded to its dtype.
            rounding = (self.step_number + 1) * _EPS[arithmetic_dtype(self.dtype)]
            rounding += _EPS[self.dtype] if name.startswith("eval_params") else 0
            if self.problem.is_compact and self.dtype in HALF and name.startswith(PARAMS):
                rounding += self.step_number * _EPS[self.dtype] / 256  # one code of an 8-bit residual
            relative = float(size) / (float(moved[_family(name)] + rounding / tolerance * largest[name]) or 1.0)
            if relative > tolerance:
                raise self.fail(
                    f"{name}{list(map(int, np.unravel_index(at, tuple(expected[name].shape)))) or ''}",
                    f"is {own_value:.12g}, but {wanted_value:.12g} on the NumPy reference "
                    f"(error {relative:.2g}, tolerance {tolerance:g})",
                )
            worst = max(worst, relative)
        return worst

    def require_same(self, first: dict[str, bytes], second: dict[str, bytes], problem: str) -> None:
        for name, digest in first.items():
            if digest != second[name]:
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


def _run(state: Any, params: Tree) -> dict[str, Tree]:
    return {"state": state, PARAMS: params}


def _on_host(array: Array) -> np.ndarray:
    adapter = adapter_for(array)
    return np.ravel(adapter.to_numpy(adapter.cast(array, "float32") if adapter.is_half(array) else array))


def _blocks(array: Array) -> Iterator[np.ndarray]:
    flat = _on_host(array)
    return (flat[first : first + _BLOCK].astype(np.float64) for first in range(0, len(flat), _BLOCK))


def _digests(arrays: dict[str, Array]) -> dict[str, bytes]:
    return {name: hashlib.sha1(_on_host(array).data).digest() for name, array in arrays.items()}
