"""Steps a rule on one library, path and dtype, and checks what each step must hold by itself."""

import hashlib
from collections.abc import Iterator

import numpy as np

from trackopt._state import recode
from trackopt._state.codecs import EXPONENT, PARAMS, RESIDUAL, arithmetic_dtype, exact_weight
from trackopt._state.convert import convert
from trackopt._state.keys import State, is_host_key
from trackopt._state.tree import Tree, flatten
from trackopt.backends.arrays import NUMPY, Array, adapter_for
from trackopt.backends.arrays.layout import CODES, overlapping_pairs
from trackopt.backends.arrays.words import Words
from trackopt.testing._agreement.problem import Problem
from trackopt.testing._libraries import Library, Step

# Arrays by names such as "params/w" and "state/m/w". All but the decoded ones are still in their own library.
Snapshot = dict[str, Array]


class Trajectory:
    """One run of a problem. `step_number` is that of the last snapshot."""

    def __init__(self, problem: Problem, library: Library, path: str, dtype: str) -> None:
        self.problem, self.rule = problem, problem.rule
        self.library, self.path, self.dtype = library, path, dtype
        self.step_number = 0

    def failure(self, leaf: str, fault: str) -> AssertionError:
        where = f"{type(self.rule).__name__} on {self.library.name}, {self.path}, {self.dtype}"
        return AssertionError(f"{where}: at step {self.step_number}, {leaf} {fault}")

    def snapshots(self, steps: int, check: bool) -> Iterator[Snapshot]:
        """The start, and then each step's result. With `check`, steps must be pure and resume bit for bit."""
        step = self.library.stepper(self.rule, self.path)
        params = self.problem.params(self.library, self.dtype)
        state = self.problem.init(self.library, self.dtype, params)
        yield self._snapshot(state, params)
        for number in range(1, steps + 1):
            self.step_number = number
            grads = self.problem.grads(self.library, self.dtype, number)
            if check:
                state, params = self._checked_step(step, state, params, grads, also_resume=number == steps // 2 + 1)
            else:
                state, params = step(state, params, grads)
            del grads
            yield self._snapshot(state, params)

    def _checked_step(
        self, step: Step, state: State, params: Tree, grads: Tree, also_resume: bool
    ) -> tuple[State, Tree]:
        resumed = self._step_a_copy(step, state, params, grads) if also_resume else None
        if self.path == "step_inplace":
            read_only = _by_name(grads=grads)
        else:
            read_only = _by_name(state=state, params=params, grads=grads)
        before = _digests(read_only)
        state, params = step(state, params, grads)
        self._require_same(before, _digests(read_only), "was changed by the step, which must be pure")
        outputs = _by_name(state=state, params=params)
        self._require_unshared(outputs | _by_name(grads=grads))
        if resumed:
            self._require_same(_digests(outputs), resumed, "differs when the step is resumed from a copy")
        return state, params

    def _step_a_copy(self, step: Step, state: State, params: Tree, grads: Tree) -> dict[str, bytes]:
        """The digests of a step from copies of the state and the parameters."""
        state = convert(state, self.library.like)
        params = self.problem.copy_params(self.library, self.dtype, flatten(params, PARAMS))
        state, params = step(state, params, grads)
        return _digests(_by_name(state=state, params=params))

    def _require_same(self, first: dict[str, bytes], second: dict[str, bytes], fault: str) -> None:
        for name, digest in first.items():
            if digest != second[name]:
                raise self.failure(name, fault)

    def _require_unshared(self, by_name: dict[str, Array]) -> None:
        adapter = self.library.adapter
        # JAX arrays cannot be written, so sharing does no harm.
        if "jit" in self.library.paths or not adapter.has_addresses([self.library.like]):
            return
        names = [name for name in by_name if not is_host_entry(name)]
        arrays = [by_name[name] for name in names]
        for first, second in overlapping_pairs(list(map(adapter.layout, arrays)), adapter.addresses(arrays)):
            raise self.failure(names[first], f"shares memory with {names[second]}")

    def _snapshot(self, state: State, params: Tree) -> Snapshot:
        arrays = _by_name(state=state, params=params)
        if self.rule.has_query_point:
            arrays |= _by_name(eval_params=self.rule.eval_params(state, params))
        for name, array in arrays.items():
            if not is_host_entry(name):
                self._require_library_and_dtype(name, array)
        return self._decoded(arrays)

    def _require_library_and_dtype(self, name: str, array: Array) -> None:
        adapter, is_state = self.library.adapter, name.startswith("state/")
        if not adapter.owns(array):
            raise self.failure(name, f"is a {type(array).__name__} of another library")
        found, expected = adapter.dtype_name(array), arithmetic_dtype(self.dtype) if is_state else self.dtype
        if found != expected and not (is_state and found in CODES):
            raise self.failure(name, f"has dtype {found}, not {expected}")

    def _decoded(self, arrays: dict[str, Array]) -> Snapshot:
        """Turn compact slots into real numbers, and add each weight's residual to it."""
        coded = [name for name, array in arrays.items() if recode.holds_codes(self.library.adapter, array)]
        for name in coded:
            slot, _, path = name.removeprefix("state/").partition("/")
            path = f"/{path}" if path else ""
            if slot == RESIDUAL:
                weights, residual = flat_on_host(arrays[PARAMS + path]), flat_on_host(arrays.pop(name))
                words = Words(NUMPY, "float32")
                exact = exact_weight(words, self.dtype, weights, residual.astype(np.int32), residual.dtype.name)
                arrays[PARAMS + path] = exact.reshape(tuple(arrays[PARAMS + path].shape))
            elif not slot.endswith(EXPONENT):
                exponents = arrays[f"state/{slot}{EXPONENT}{path}"]
                stored = {slot: flat_on_host(arrays[name]), slot + EXPONENT: flat_on_host(exponents)}
                arrays[name] = recode.as_reals(NUMPY, stored, slot, "float32").reshape(tuple(arrays[name].shape))
        return {name: array for name, array in arrays.items() if EXPONENT not in name}


def is_host_entry(name: str) -> bool:
    """Whether this is a count or a carried number, which need not be an array of the run's library."""
    return name.startswith("state/") and is_host_key(name.removeprefix("state/"))


def flat_on_host(array: Array) -> np.ndarray:
    adapter = adapter_for(array)
    return np.ravel(adapter.to_numpy(adapter.cast(array, "float32") if adapter.is_half(array) else array))


def _by_name(**trees: Tree) -> dict[str, Array]:
    return {name + path: array for name, tree in trees.items() for path, array in flatten(tree, name).items()}


def _digests(arrays: dict[str, Array]) -> dict[str, bytes]:
    return {name: hashlib.sha1(flat_on_host(array).data).digest() for name, array in arrays.items()}
