"""What a race records of each run and of each rule."""

from itertools import pairwise
from math import inf
from statistics import median, median_low
from typing import Any, NamedTuple

from trackopt._protocol.rule import Rule


class Run(NamedTuple):
    """One call of `train`.

    Attributes:
        settings: The `lr` and what else was tuned.
        seed: The seed that it was given.
        steps: Where the losses were taken. It is empty if `train` gave one loss.
        losses: The loss at each of those steps. One that is not finite is stored as infinity.
        seconds: The time that the whole call took.
        error: What it raised, if anything.
    """

    settings: dict[str, Any]
    seed: int
    steps: list[float]
    losses: list[float]
    seconds: float
    error: str = ""

    @property
    def loss(self) -> float:
        """The final loss."""
        return self.losses[-1]

    def steps_to(self, target: float) -> float:
        """Where the curve, joined by straight lines, first reaches a loss; or infinity."""
        if self.loss == inf:
            return inf
        if self.steps and self.losses[0] <= target:
            return self.steps[0]
        for (start, above), (end, below) in pairwise(zip(self.steps, self.losses, strict=False)):
            if below <= target:
                return end - (end - start) * (target - below) / (above - below)
        return inf


class Entry(NamedTuple):
    """One rule's part in a race.

    Attributes:
        rule: The tuned rule.
        settings: What was chosen.
        runs: One for each fresh seed. There is none if every setting diverged, or the race was stopped first.
        tuning: The runs that chose the settings.
        is_at_edge: Whether the best `lr` was still the grid's last when the widening was given up.
        is_flat: Whether every `lr` of the widened grid gave much the same loss, so that none was really chosen.
    """

    rule: Rule
    settings: dict[str, Any]
    runs: list[Run]
    tuning: list[Run]
    is_at_edge: bool = False
    is_flat: bool = False

    @property
    def loss(self) -> float:
        """The median final loss."""
        return median([run.loss for run in self.runs] or [inf])

    def steps_to(self, target: float) -> float:
        """The median steps to a loss."""
        return median_low([run.steps_to(target) for run in self.runs] or [inf])

    def seconds_to(self, target: float) -> float:
        """The median time to a loss, if a run's steps take equally long."""
        times = [run.seconds * run.steps_to(target) / run.steps[-1] if run.steps else inf for run in self.runs]
        return median_low(times or [inf])
