"""Calls a user's training function, or takes its result from the log."""

from collections.abc import Callable, Iterator, Mapping
from math import inf, isfinite
from pathlib import Path
from time import perf_counter
from typing import Any

from tqdm.auto import tqdm

from trackopt._protocol.rule import Rule
from trackopt._recipe.checks import plain
from trackopt.testing._races.log import Log, Outcome, key_of
from trackopt.testing._races.records import Run

Train = Callable[[Rule, int], object]


class Trainer:
    """Makes the runs of all the rules in a race.

    Attributes:
        bar: The progress bar. `race` sets it once all its arguments are checked.
        last_error: The last error of `train` that was counted as a divergence.
        has_ever_returned: Whether any run, logged or new, ended without an error.
    """

    bar: tqdm

    def __init__(self, train: Train, log: Path | None) -> None:
        self.train, self.log = train, Log(log, train)
        self.last_error: Exception | None = None
        self.has_ever_returned = False

    def run(self, name: str, rule: Rule, settings: dict[str, object], seed: int) -> Run:
        key = key_of(name, rule, settings, seed)
        if key not in self.log.outcomes:
            run = self._call_train(rule, settings, seed)
            if run.error:  # it is not logged, since its cause may be mended
                return run
            self.log.add(key, Outcome(run.steps, run.losses, run.seconds))
        self.has_ever_returned = True
        outcome = self.log.outcomes[key]
        return Run(settings, seed, outcome.steps, outcome.losses, outcome.seconds)

    def _call_train(self, rule: Rule, settings: dict[str, object], seed: int) -> Run:
        self.bar.set_postfix(settings, seed=seed)
        start, error = perf_counter(), ""
        try:
            result = self.train(rule, seed)
            if isinstance(result, Iterator):  # a generator trains only while it is read
                result = list(result)
        except (ArithmeticError, RuntimeError, ValueError) as raised:
            self.last_error = raised
            result, error = inf, f"{type(raised).__name__}: {raised}"
        seconds = perf_counter() - start
        steps, losses = _curve(result)
        self.bar.update()
        return Run(settings, seed, steps, losses, seconds, error)


def _curve(result: Any) -> tuple[list[float], list[float]]:
    """The steps and the losses in what `train` gave. A single loss has no step."""
    try:
        if isinstance(plain(result), int | float) or getattr(result, "shape", None) == ():
            steps, losses = [], [result]
        else:
            points = sorted(result.items()) if isinstance(result, Mapping) else list(enumerate(result, 1))
            steps, losses = map(list, zip(*points, strict=True))
        losses = [float(loss.item() if hasattr(loss, "item") else loss) for loss in losses]
        return list(map(float, steps)), [loss if isfinite(loss) else inf for loss in losses]
    except (TypeError, ValueError):
        raise TypeError(f"train must give a loss, a list of them or a dict of them by step, not {result!r}") from None
