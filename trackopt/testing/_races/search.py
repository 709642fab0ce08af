"""Searches for one rule's best `lr` and other settings."""

from collections.abc import Mapping, Sequence
from math import inf

from trackopt._protocol.rule import Rule
from trackopt.testing._races.records import Entry, Run
from trackopt.testing._races.trainer import Trainer
from trackopt.testing._races.tunable import Choices, Maker, tunable

MOST_WIDENINGS = 12
_TUNING_SEED = 0
_FLAT = 1e-3  # losses that differ by less than this share cannot tell one lr from another


class Search:
    """One rule's tuning. A place on the grid is the power of `ratio` by which its first `lr` is multiplied.

    Attributes:
        options: The values to try for each setting other than `lr`.
        place: The best place so far.
        choices: The best of the options so far.
    """

    def __init__(
        self, name: str, given: Rule | Maker, options: Mapping[str, Sequence[object]], ratio: float, trainer: Trainer
    ) -> None:
        self.name, self.ratio, self.trainer = name, ratio, trainer
        self.options = {key: list(values) for key, values in options.items()}
        self.tunable = tunable(name, given)
        if "lr" in options or not all(self.options.values()):
            raise ValueError(f"also_tune[{name!r}] needs a value for each setting, and no lr, which is always tuned")
        self.place = 0.0
        self.choices: Choices = {}
        if not isinstance(given, Rule):  # a rule starts from its own fields, but a function may have no defaults
            self.choices = {key: values[0] for key, values in self.options.items()}
        self.is_at_edge = self.is_flat = False
        self.tuning: dict[str, Run] = {}
        self.runs: list[Run] = []
        for key, values in self.options.items():  # so that a wrong one is refused before any run
            for value in values:
                self._rule(0, {**self.choices, key: value})
        self._rule(0, self.choices)

    def tune(self, reach: int, refinements: int) -> None:
        self._widen(reach, is_first_grid=True)
        if self.trainer.last_error and not self.trainer.has_ever_returned:
            raise self.trainer.last_error  # it is a fault of `train`, and no divergence
        for key, values in self.options.items():
            candidates = [self.choices] + [{**self.choices, key: value} for value in values]
            self.choices = min(candidates, key=lambda choices: self._loss(self.place, choices))
        if self.options:
            self._widen(reach=1, is_first_grid=False)
        if self._loss_at(self.place) == inf:
            return
        for level in range(1, refinements + 1):
            spacing = 2**-level
            self.place = min((self.place, self.place - spacing, self.place + spacing), key=self._loss_at)

    def run_fresh_seeds(self, seeds: int) -> None:
        rule, settings = self._rule(self.place, self.choices), self._settings(self.place, self.choices)
        if self._loss_at(self.place) == inf:
            return
        for seed in range(1, seeds + 1):
            self.runs.append(self.trainer.run(self.name, rule, settings, seed))

    def entry(self) -> Entry:
        return Entry(
            rule=self._rule(self.place, self.choices),
            settings=self._settings(self.place, self.choices),
            runs=self.runs,
            tuning=list(self.tuning.values()),
            is_at_edge=self.is_at_edge,
            is_flat=self.is_flat,
        )

    def _widen(self, reach: int, is_first_grid: bool) -> None:
        """Try a grid around the best place, and add to it until its best is inside."""
        places = [self.place + offset for offset in sorted(range(-reach, reach + 1), key=abs)]
        for widening in range(MOST_WIDENINGS + 1):
            self.place = min(places, key=self._loss_at)
            losses = [self._loss_at(place) for place in places]
            is_flat = max(losses) < inf and max(losses) - min(losses) <= _FLAT * abs(min(losses))
            self.is_flat = is_flat and (is_first_grid or self.is_flat)  # around a tuned lr, it is only a wide optimum
            needs_lower = self.place == min(places) or min(losses) == inf
            self.is_at_edge = needs_lower or self.place == max(places)
            if self.is_at_edge:
                goes_down = needs_lower
            elif self.is_flat:  # it shows no direction, so it grows on each side in turn
                goes_down = widening % 2 == 1
            else:
                return
            places.append(min(places) - 1 if goes_down else max(places) + 1)

    def _lr(self, place: float) -> float:
        return self.tunable.first_lr * self.ratio**place

    def _settings(self, place: float, choices: Choices) -> dict[str, object]:
        return {self.tunable.lr_name: self._lr(place), **choices}

    def _rule(self, place: float, choices: Choices) -> Rule:
        rule = self.tunable.make(self._lr(place), choices)
        if not isinstance(rule, Rule):
            raise TypeError(f"the function for {self.name} must give a rule, not {rule!r}")
        return rule

    def _loss_at(self, place: float) -> float:
        return self._loss(place, self.choices)

    def _loss(self, place: float, choices: Choices) -> float:
        """The final loss on the tuning seed. Each setting is run once."""
        settings = self._settings(place, choices)
        key = str(settings)
        if key not in self.tuning:
            self.tuning[key] = self.trainer.run(self.name, self._rule(place, choices), settings, _TUNING_SEED)
        return self.tuning[key].loss
