"""Tunes several rules alike on a user's training function."""

from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path

from tqdm.auto import tqdm

from trackopt._protocol.rule import Rule
from trackopt._recipe.checks import plain, require, require_count
from trackopt.testing._races.search import Search
from trackopt.testing._races.standings import Race
from trackopt.testing._races.trainer import Train, Trainer
from trackopt.testing._races.tunable import Maker


def race(
    rules: Mapping[str, Rule | Maker] | Iterable[Rule],
    train: Train,
    seeds: int = 3,
    *,
    also_tune: Mapping[str, Mapping[str, Sequence[object]]] | None = None,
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
        refinements: How often the spacing is then halved, around the best.
        log: A JSON file that keeps every run, so that a second call goes on where the first stopped. It is
            refused if the code of `train`, or a variable that it reads, has changed since.
        progress: Show a progress bar.
    """
    seeds, reach = require_count("seeds", seeds), require_count("reach", reach)
    refinements = require_count("refinements", refinements, least=0)
    ratio, also_tune = plain(ratio), also_tune or {}
    require("ratio", ratio, 1, bounds="()")
    named = _by_name(rules)
    if unknown := also_tune.keys() - named.keys():
        raise ValueError(f"also_tune has {unknown.pop()!r}, which is not among the rules {list(named)}")
    trainer = Trainer(train, None if log is None else Path(log))
    searches = [Search(name, given, also_tune.get(name, {}), ratio, trainer) for name, given in named.items()]
    is_complete = True
    with tqdm(unit="run", disable=not progress) as bar:
        trainer.bar = bar
        try:
            for number, search in enumerate(searches, 1):
                bar.set_description(f"{search.name} ({number} of {len(searches)})")
                search.tune(reach, refinements)
                search.run_fresh_seeds(seeds)
        except KeyboardInterrupt:
            is_complete = False
    entries = {search.name: search.entry() for search in searches}
    return Race(entries, is_complete=is_complete, has_unchecked_log=trainer.log.is_of_unknown_train)


def _by_name(rules: Mapping[str, Rule | Maker] | Iterable[object] | Rule) -> dict[str, Rule | Maker]:
    named: dict[str, Rule | Maker] = {}
    if isinstance(rules, Mapping):
        named.update(rules)
    else:
        listed = [rules] if isinstance(rules, Rule) else list(rules)
        for rule in listed:
            if not isinstance(rule, Rule):
                raise TypeError(f"rules must be a dict by name, or hold rules such as trackopt.NAT(), not {rule!r}")
            if named.setdefault(rule._name(), rule) is not rule:
                raise ValueError(f"two rules are called {rule._name()}: give a dict of them by name")
    if not named:
        raise ValueError("rules is empty")
    return named
