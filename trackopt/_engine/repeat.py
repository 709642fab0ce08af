"""Repeats the engine's last step with new numbers and gradients.

A small step is mostly Python, and most of that decides again what it decided last time. This keeps the decisions
of a step in place whose jobs were one kernel each, and declines whenever one of them might not hold.
"""

from collections.abc import Sequence
from functools import partial
from operator import itemgetter

import numpy as np

from trackopt._engine.commit import Write, commit
from trackopt._engine.element import Segment
from trackopt._engine.numbers import derived_on_host, last_frames
from trackopt._engine.overlap import reads_written
from trackopt._engine.run import Run
from trackopt._engine.traces import Trace, traced
from trackopt._recipe.passes import Assign, Gradient, Numbers, Update
from trackopt._recipe.recipe import Recipe
from trackopt.backends.arrays import Array

_SIMPLE = {Numbers, Update, Gradient, Assign}


def _outline(recipe: Recipe) -> list[tuple[int, type]]:
    return [(level, type(step)) for level, step in recipe.step]


class _Part:
    def __init__(self, run: Run) -> None:
        assert run.fused is not None and run.programs
        self.plan, self.recipe, self.levels = run.fused.plan, run.recipe, len(run.k)
        self.written, self.programs = run.fused.addresses[: self.plan.n_written], run.programs
        self.calls, overwritten, _ = self.plan.compiled[self.programs]
        self.overwritten = itemgetter(overwritten[0], *overwritten)
        places = [place for place, (_, kind) in enumerate(_outline(run.recipe)) if kind is not Numbers]
        self.segment = Segment("step", tuple(places), True)


class Repeat:
    def __init__(self, runs: Sequence[Run]) -> None:
        self.parts, self.adapter = list(map(_Part, runs)), runs[0].leaves.adapter
        edges = runs[0].job.cache.overlap[1]  # type: ignore[union-attr]
        self.edges = [0, 1, *edges]  # a gradient without memory has the address 0

    def step(self, jobs: Sequence[tuple[Recipe, list[Array], int, float]], writes: list[Write]) -> bool:
        """Step and make the `writes`, or do nothing and say so. A job is a recipe, its arrays, its count and its lr."""
        if self.adapter.why_traced((), True):
            return False
        self.adapter.refuse_capture()
        for part, (recipe, arrays, count, lr) in zip(self.parts, jobs):  # noqa: B905
            plan = part.plan
            addresses = plan.read_addresses(arrays)
            if addresses is None or addresses[: plan.n_written] != part.written:
                return False
            if reads_written(plan, addresses, self.edges):
                return False
            if recipe is not part.recipe and _outline(recipe) != _outline(part.recipe):
                return False
            k, frames = [{"t": np.float64(count + 1), "lr": np.float64(lr)}] * part.levels, []
            for level, step in recipe.step:
                if type(step) is Numbers:
                    k[level] = derived_on_host(step.function, k[level])
                else:
                    frames.append(k[level])
            if recipe.is_compact:
                frames += last_frames(recipe, "step", count, ())
            trace = traced(recipe, part.segment, frames, plan.shared_columns, plan.codecs)
            if type(trace) is not Trace or trace.programs != part.programs:
                return False
            writes.append(partial(self.adapter.mark_written, part.overwritten(arrays)))
            for call in part.calls:
                writes.append(call.bind(addresses, trace, frames, False, ())[0])
        commit(writes)
        return True


def repeat_of(runs: Sequence[Run]) -> Repeat | None:
    """For a finished step in place, if it can be repeated."""
    for run in runs:
        recipe, is_plain = run.recipe, run.programs and not (run.varied or run.job.idle)
        if not is_plain or recipe.carried or recipe.has_shaped_slots or {type(s) for _, s in recipe.step} - _SIMPLE:
            return None
    return Repeat(runs)
