"""Tunes several rules alike on a user's training function."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields, replace
from inspect import signature
from math import inf, isfinite
from os import PathLike
from pathlib import Path
from time import perf_counter
from typing import Any

from tqdm.auto import tqdm

from trackopt._protocol.rule import Rule, layers, require_rule
from trackopt._recipe.checks import plain, require, require_count
from trackopt.rules.wrappers import Routed
from trackopt.testing._races.log import Log, key_of
from trackopt.testing._races.standings import Entry, Race, Run

Maker = Callable[..., Rule]
Train = Callable[[Rule, int], Any]
MOST_WIDENINGS = 12
_TUNING_SEED = 0
_FLAT = 1e-3  # losses that differ by less than this share cannot tell one lr from another


def race(
    rules: Mapping[str, Rule | Maker] | Iterable[Rule],
    train: Train,
    seeds: int = 3,
    *,
    also_tune: Mapping[str, Mapping[str, Sequence[Any]]] | None = None,
    ratio: float = 10**0.5,
    reach: int = 2,
    refinements: int = 1,
    log: str | PathLike[str] | None = None,
    progress: bool = True,
) -> Race:
    """Tune each rule's `lr` on seed 0, then run it on the seeds from 1 on.

    A run that is not finite, or that raises an arithmetic, runtime or value error, counts as diverged. Ctrl-C ends
    the race and returns what is finished.

    Args:
        rules: Rules, or a dict of them by name. The search starts at a rule's own `lr`, and scales a schedule or
            all the rules of `Routed` by one factor. In a dict, a function `make(lr=1e-3, ...)` may stand for a rule.
        train: `train(rule, seed)` gives the final loss, or a curve: a list of losses, or a dict of them by step.
            Lower is better, and the last one counts.
        seeds: The number of runs of each tuned rule.
        also_tune: For a rule's name, the values to try for other fields or keywords, as in
            `{"AdamW": {"weight_decay": [0, 0.1]}}`. Each is tuned in turn, and then `lr` again.
        ratio: Between neighbours on the grid of `lr`.
        reach: The grid's first points on each side of the start. It is widened while its best is at an edge.
        refinements: How often the spacing is then halved, round the best.
        log: A JSON file that keeps every run, so that a second call goes on where the first stopped. It is
            refused if the code of `train`, or a variable that it reads, has changed since.
        progress: Show a progress bar.
    """
    seeds, reach = require_count("seeds", seeds), require_count("reach", reach)
    refinements, ratio, also_tune = require_count("refinements", refinements, least=0), plain(ratio), also_tune or {}
    require("ratio", ratio, 1, bounds="()")
    named = _named(rules)
    for name in also_tune.keys() - named.keys():
        raise ValueError(f"also_tune has {name!r}, which is not among the rules {list(named)}")
    runner = _Runner(train, None if log is None else Path(log))
    searches = [_Search(name, given, also_tune.get(name, {}), ratio, runner) for name, given in named.items()]
    is_complete = True
    with tqdm(unit="run", disable=not progress) as runner.bar:
        try:
            for number, search in enumerate(searches, 1):
                runner.bar.set_description(f"{search.name} ({number} of {len(searches)})")
                search.tune(reach, refinements)
                search.finish(seeds)
        except KeyboardInterrupt:
            is_complete = False
    return Race({search.name: search.entry() for search in searches}, is_complete, runner.log.is_of_unknown_train)


def _named(rules: Any) -> dict[str, Any]:
    if not isinstance(rules, Mapping):
        listed, rules = [rules] if isinstance(rules, Rule) else list(rules), {}
        for rule in listed:
            if not isinstance(rule, Rule):
                raise TypeError(f"rules must be a dict by name, or hold rules such as trackopt.NAT(), not {rule!r}")
            if rules.setdefault(rule._name(), rule) is not rule:
                raise ValueError(f"two rules are called {rule._name()}: give a dict of them by name")
    if not rules:
        raise ValueError("rules is empty")
    return dict(rules)


class _Runner:
    bar: Any

    def __init__(self, train: Train, log: Path | None) -> None:
        self.train, self.log, self.has_ever_returned = train, Log(log, train), False
        self.error: Exception | None = None

    def __call__(self, name: str, rule: Rule, settings: dict[str, Any], seed: int) -> Run:
        key = key_of(name, rule, settings, seed)
        if key not in self.log.results:
            self.bar.set_postfix(settings, seed=seed)
            start, error = perf_counter(), ""
            try:
                result = self.train(rule, seed)
                result = list(result) if hasattr(result, "__next__") else result
            except (ArithmeticError, RuntimeError, ValueError) as raised:
                self.error, result, error = raised, inf, f"{type(raised).__name__}: {raised}"
            seconds, (steps, losses) = perf_counter() - start, _curve(result)
            self.bar.update()
            if error:  # it is not kept, since its cause may be mended
                return Run(settings, seed, steps, losses, seconds, error)
            self.log.add(key, (steps, losses, seconds))
        self.has_ever_returned = True
        return Run(settings, seed, *self.log.results[key])


def _curve(result: Any) -> tuple[list[float], list[float]]:
    """The steps and the losses. One loss has no step."""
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


class _Search:
    """One rule's tuning. A place on the grid is the power of `ratio` by which its first `lr` is multiplied."""

    def __init__(self, name: str, given: Any, others: Mapping[str, Sequence[Any]], ratio: float, run: _Runner) -> None:
        self.name, self.others, self.ratio, self.run = name, {k: list(v) for k, v in others.items()}, ratio, run
        self.lr_name, self.start, self.make = _maker(name, given)
        self.place, self.is_at_edge, self.is_flat = 0.0, False, False
        if "lr" in others or not all(self.others.values()):
            raise ValueError(f"also_tune[{name!r}] needs a value for each setting, and no lr, which is always tuned")
        self.chosen = {} if isinstance(given, Rule) else {key: values[0] for key, values in self.others.items()}
        self.tuning: dict[str, Run] = {}
        self.runs: list[Run] = []
        for key, values in self.others.items():  # so that a wrong one is refused before any run
            for value in values:
                self.rule(0, {**self.chosen, key: value})
        self.rule(0, self.chosen)

    def settings(self, place: float, chosen: dict[str, Any]) -> dict[str, Any]:
        return {self.lr_name: self.start * self.ratio**place, **chosen}

    def rule(self, place: float, chosen: dict[str, Any]) -> Rule:
        rule = self.make(self.start * self.ratio**place, chosen)
        if not isinstance(rule, Rule):
            raise TypeError(f"the function for {self.name} must give a rule, not {rule!r}")
        return rule

    def loss(self, place: float, chosen: dict[str, Any] | None = None) -> float:
        chosen = self.chosen if chosen is None else chosen
        settings = self.settings(place, chosen)
        if str(settings) not in self.tuning:
            self.tuning[str(settings)] = self.run(self.name, self.rule(place, chosen), settings, _TUNING_SEED)
        return self.tuning[str(settings)].loss

    def tune(self, reach: int, refinements: int) -> None:
        self.widen(reach)
        if self.run.error and not self.run.has_ever_returned:
            raise self.run.error  # it is a fault of `train`, and no divergence
        for key, values in self.others.items():
            options = [self.chosen, *[{**self.chosen, key: value} for value in values]]
            self.chosen = min(options, key=lambda chosen: self.loss(self.place, chosen))
        if self.others:
            self.widen(1, is_first=False)
        for level in range(1, refinements + 1) if self.loss(self.place) < inf else ():
            self.place = min((self.place, self.place - 2**-level, self.place + 2**-level), key=self.loss)

    def widen(self, reach: int, is_first: bool = True) -> None:
        places = [self.place + offset for offset in sorted(range(-reach, reach + 1), key=abs)]
        for widening in range(MOST_WIDENINGS + 1):
            self.place, losses = min(places, key=self.loss), list(map(self.loss, places))
            # A flat grid shows no direction, so it grows on each side in turn.
            is_flat = max(losses) < inf and max(losses) - min(losses) <= _FLAT * abs(min(losses))
            self.is_flat = is_flat and (is_first or self.is_flat)  # round a tuned lr, it is only a wide optimum
            goes_down = self.place == min(places) or self.loss(self.place) == inf
            self.is_at_edge = goes_down or self.place == max(places)
            if not (self.is_at_edge or self.is_flat):
                return
            goes_down = goes_down if self.is_at_edge else widening % 2 == 1
            places.append(min(places) - 1 if goes_down else max(places) + 1)

    def finish(self, seeds: int) -> None:
        rule, settings = self.rule(self.place, self.chosen), self.settings(self.place, self.chosen)
        for seed in range(1, seeds + 1) if self.loss(self.place) < inf else ():
            self.runs.append(self.run(self.name, rule, settings, seed))

    def entry(self) -> Entry:
        settings = self.settings(self.place, self.chosen)
        rule, tuning = self.rule(self.place, self.chosen), list(self.tuning.values())
        return Entry(rule, settings, self.runs, tuning, self.is_at_edge, self.is_flat)


def _maker(name: str, given: Any) -> tuple[str, float, Callable[[float, dict[str, Any]], Rule]]:
    """What the grid's number is called, its first value, and a function from it and other settings to the rule."""
    if not isinstance(given, Rule):
        if not callable(given):
            raise TypeError(f"rules[{name!r}] must be a rule, or a function from lr to a rule, not {given!r}")
        parameters = signature(given).parameters
        own = parameters.get("lr", next(iter(parameters.values()), None))
        first = own.default if own and type(own.default) is float else 1e-3
        return "lr", first, lambda lr, chosen: given(lr=lr, **chosen) if "lr" in parameters else given(lr, **chosen)
    require_rule(name, given)
    rates = [getattr(layer, "lr", None) for layer in layers(given) if layer._wrapped() is None]
    if not all(rates):
        raise ValueError(f"{name} needs an lr above 0 for the search to start from")
    is_one_number = not any(map(callable, rates)) and len(set(rates)) == 1
    start: Any = rates[0] if is_one_number else 1.0

    def make(lr: float, chosen: dict[str, Any]) -> Rule:
        for key in chosen.keys() - {field for layer in layers(given) for field in _fields(layer)}:
            raise ValueError(f"{name} has no field {key!r} to tune")
        return _changed(given, lr / start, chosen)

    return "lr" if is_one_number else "lr factor", start, make


def _fields(rule: Any) -> set[str]:
    return {field.name for field in fields(rule)} - {"lr", "rule"}


def _changed(rule: Any, factor: float, chosen: dict[str, Any]) -> Rule:
    if isinstance(rule, Routed):
        return replace(rule, rules={key: own and _changed(own, factor, chosen) for key, own in rule.rules.items()})
    own = {key: value for key, value in chosen.items() if key in _fields(rule)}
    if rule._wrapped() is not None:
        return replace(rule, rule=_changed(rule.rule, factor, chosen), **own)
    return replace(rule, lr=(lambda count: factor * rule.lr(count)) if callable(rule.lr) else factor * rule.lr, **own)
