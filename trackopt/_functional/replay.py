"""Takes a step whose trees and state are laid out like those of an earlier one, with that step's `Bound`."""

from collections.abc import Sequence
from functools import partial
from itertools import repeat
from operator import is_

import numpy as np

from trackopt._engine.backends import BACKENDS
from trackopt._engine.bound import Bound
from trackopt._engine.commit import Write
from trackopt._engine.plan import picker
from trackopt._engine.run import Run
from trackopt._functional.jobs import Jobs, advance, free_spares_with, labels_of, remembered
from trackopt._functional.structure import structure_of
from trackopt._recipe.checks import checked_lr
from trackopt._recipe.recipe import Number, Routes
from trackopt._state.codecs import PARAMS, is_companion
from trackopt._state.keys import FORMAT, RULE, SCALAR, State
from trackopt._state.leaves import GRADIENTS, GRADS
from trackopt._state.tree import Tree
from trackopt.backends.arrays import ARRAY_TYPES, Array, adapter_for
from trackopt.backends.cpu.reader import reader_of


class Replay:
    """Where each array of a step was found. It keeps none of them.

    All arrays are first gathered into one list: the leaves of the parameters, the slots, and the gradients' leaves.
    """

    def __init__(self, routes: Routes, taken: Jobs, params: Tree, grads: Tree, bound: Bound) -> None:
        self.bound, self.inplace, self.labels = bound, bound.inplace, taken.labels
        self.params, self.grads = structure_of(params), structure_of(grads)
        self.n_keys, self.n_params = len(taken.state), len(self.params.paths)
        self.rule_key = RULE + routes.name
        self._find_arrays(taken, is_paired=bool(routes.any.second_gradient))
        self.number_keys = list(taken.numbers)
        self.number_dtypes = ["float64" if key.startswith(SCALAR) else "int64" for key in self.number_keys]
        self.counts_at = [at for at, dtype in enumerate(self.number_dtypes) if dtype == "int64"]
        self.pick_numbers = picker([*self.number_keys, "format"])
        self.host = adapter_for(taken.state["step"])
        self.read_numbers = reader_of(self.host, self.pick_numbers(taken.state))
        self.item = type(taken.state["step"]).item
        self.may_be_in_a_graph = self.inplace and hasattr(taken.jobs[0].leaves.columns[PARAMS][0], "grad_fn")
        self.label_of_each: list[str] = []

    def _find_arrays(self, taken: Jobs, is_paired: bool) -> None:
        cells = [[(name, job.leaves.paths[row]) for name, row in job.leaves.cells()] for job in taken.jobs]
        slots = [(name, path) for own in cells for name, path in own if name not in (PARAMS, *GRADIENTS)]
        if is_paired:  # each path starts with "/0" or "/1", which is its gradient's position in the pair
            gradients = [(GRADIENTS[int(path[1])], path[2:]) for path in self.grads.paths]
        else:
            gradients = [(GRADS, path) for path in self.grads.paths]
        gathered = [*[(PARAMS, path) for path in self.params.paths], *slots, *gradients]
        place_of = {cell: place for place, cell in enumerate(gathered)}
        places = [[place_of[cell] for cell in own] for own in cells]
        self.pick_slots = picker([name + path for name, path in slots])
        # For each job, what picks its arrays. None if they are all that were gathered, in that order.
        self.pickers = [None if own == list(range(len(gathered))) else picker(own) for own in places]
        self.frozen = sorted(set(range(len(gathered))).difference(*places))
        self.param_places = [[place_of[PARAMS, path] for path in job.leaves.paths] for job in taken.jobs]
        self.are_params_in_order = self.param_places == [list(range(self.n_params))]
        self.slot_keys = [
            {name: [name + path for path in job.leaves.paths] for name in job.leaves.columns} for job in taken.jobs
        ]
        # A codec's column has None in the rows of other codecs.
        all_keys = [key for own in self.slot_keys for name in own if is_companion(name) for key in own[name]]
        self.absent_keys = [key for key in all_keys if key not in taken.state]

    def gathered(self, state: State, params: Tree, grads: Tree) -> list[Array] | None:
        arrays: list[Array] = []
        if not self.params.collect(params, arrays):
            return None
        arrays += self.pick_slots(state)
        if not self.grads.collect(grads, arrays):
            return None
        for place in self.frozen:  # the engine checks the others
            if type(arrays[place]) not in ARRAY_TYPES:
                return None
        return arrays

    def step(self, routes: Routes, state: State, params: Tree, grads: Tree) -> tuple[State, Tree] | None:
        """None if anything differs, or is wrong. Nothing has then been written."""
        if self.host.is_compiling() or type(state) is not dict:
            return None
        if len(state) != self.n_keys or self.rule_key not in state:
            return None
        try:
            arrays, stored = self.gathered(state, params, grads), [*self.pick_numbers(state)]
        except KeyError:
            return None
        if arrays is None or self.host.why_traced(stored, inplace=False) or self.read_numbers(stored) is None:
            return None
        numbers = [*map(self.item, stored)]
        if numbers.pop() != FORMAT:
            return None
        for at in self.counts_at:
            if numbers[at] < 0:
                return None
        if routes.label and labels_of(routes, self.params.paths, arrays[: self.n_params]) != self.label_of_each:
            return None
        if self.may_be_in_a_graph and any(getattr(x, "grad_fn", None) for x in arrays[: self.n_params]):
            return None
        runs = self._runs(routes, arrays, numbers)
        if runs is None:
            return None
        if self.inplace:
            self.bound.run(runs, partial(self._number_writes, stored, numbers))
            return state, params
        self.bound.run(runs)
        advance(numbers, self.labels, runs)
        return self._new_state(state, numbers, runs), self._new_params(params, arrays, runs)

    def _runs(self, routes: Routes, arrays: list[Array], numbers: list[Number]) -> list[Run] | None:
        runs = []
        for job, (label, count_at, carried_at, _) in enumerate(self.labels):
            pick = self.pickers[job]
            carried = [*map(numbers.__getitem__, carried_at)] if carried_at else ()
            own = arrays if pick is None else [*pick(arrays)]
            runs.append(Run(routes.by_label[label], own, numbers[count_at], 0.0, carried))
        if not self.bound.admit(runs):
            return None
        for job, run in enumerate(runs):  # only now, so that a schedule is asked once
            lr = run.lr = checked_lr(run.recipe.learning_rate(run.count, self.labels[job].size))
            if type(lr) is not float and type(lr) is not int:  # it is being traced
                return None
        return runs

    def _number_writes(self, stored: list[Array], numbers: list[Number], runs: Sequence[Run]) -> list[Write]:
        advance(numbers, self.labels, runs)
        return [*map(partial, repeat(self.host.write_number), stored, numbers)]

    def _new_state(self, state: State, numbers: list[Number], runs: list[Run]) -> State:
        new = state.copy()
        new.update(zip(self.number_keys, map(self.host.host_scalar, numbers, self.number_dtypes)))  # noqa: B905
        for job, run in enumerate(runs):
            if run.spares is not None:
                free_spares_with(new["step"], [run])
            for name, column in run.columns.items():
                if name != PARAMS:
                    new.update(zip(self.slot_keys[job][name], column))  # noqa: B905
        for key in self.absent_keys:
            new.pop(key, None)
        return new

    def _new_params(self, params: Tree, arrays: list[Array], runs: list[Run]) -> Tree:
        if self.are_params_in_order:
            return self.params.build(params, iter(runs[0].columns[PARAMS]))
        new = arrays[: self.n_params]
        for job, run in enumerate(runs):
            for row, x in enumerate(run.columns[PARAMS]):
                new[self.param_places[job][row]] = x
        return self.params.build(params, iter(new))


def replays_of_like_rules(routes: Routes) -> list[Replay]:
    """One list for all rules that keep the same state. A rule that looks at its parameters' shapes shares none."""
    key: list[object] = [*BACKENDS, routes.name, routes.any.second_gradient]
    for label, (recipe, pools) in routes.by_label.items():
        if recipe.why_unfit or recipe.has_shaped_slots:
            return []
        key += label, pools, recipe.is_compact, recipe.shared, *recipe.slots.items(), *recipe.carried
    return remembered(tuple(key)).replays


def replay_of(routes: Routes, taken: Jobs, state: State, params: Tree, grads: Tree, bound: Bound) -> Replay | None:
    """None unless the step took every array just as it was given. A NumPy scalar, for one, is converted first."""
    host = adapter_for(taken.state["step"])
    numbers = [taken.state[key] for key in (*taken.numbers, "format")]
    are_numbers_plain = all(map(host.owns, numbers)) and host.why_no_kernel(numbers) is None
    if taken.state is not state or not are_numbers_plain or any(isinstance(n, np.generic) for n in numbers):
        return None
    replay = Replay(routes, taken, params, grads, bound)
    arrays = replay.gathered(state, params, grads)
    if arrays is None:
        return None
    for job, pick in zip(taken.jobs, replay.pickers, strict=True):
        if not all(map(is_, arrays if pick is None else pick(arrays), job.leaves.arrays())):
            return None
    replay.label_of_each = labels_of(routes, replay.params.paths, arrays[: replay.n_params])
    return replay
