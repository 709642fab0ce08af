"""The file that keeps a race's finished runs."""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from trackopt.testing._races.fingerprint import digest, digests_of_function


class Outcome(NamedTuple):
    """What the log keeps of one run."""

    steps: list[float]
    losses: list[float]
    seconds: float


class Log:
    """Finished runs by key. Without a path it keeps them for this race alone.

    Attributes:
        digests: What is known of `train`, by the name of each part. A file with other digests is refused.
        is_of_unknown_train: Whether the file has runs but no digests, so that its `train` cannot be checked.
    """

    def __init__(self, path: Path | None, train: Callable[..., object]) -> None:
        self.path, self.train = path, train
        self.outcomes: dict[str, Outcome] = {}
        self.is_of_unknown_train = False
        if path is None:
            return
        self.digests = digests_of_function(train, "train")
        if path.exists():
            self._resume(path)
        self._save(path)  # now, so that a wrong path costs no run

    def add(self, key: str, outcome: Outcome) -> None:
        self.outcomes[key] = outcome
        if self.path is not None:
            # What a run itself changes, such as a counter or a cache, is no setting of `train`.
            now = digests_of_function(self.train, "train")
            self.digests = {name: before for name, before in self.digests.items() if now.get(name) == before}
            self._save(self.path)

    def _resume(self, path: Path) -> None:
        self.outcomes, saved = _read(path)
        if not self.outcomes:
            return
        if saved is None:
            self.is_of_unknown_train = True
            return
        changed = [name for name, before in saved.items() if self.digests.get(name) != before]
        if changed:
            raise ValueError(
                f"{path} is the log of another train, since {', '.join(changed)} changed; delete it or give another"
            )
        self.digests = saved or self.digests

    def _save(self, path: Path) -> None:
        content = {"race": self.outcomes, "train": None if self.is_of_unknown_train else self.digests}
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_name(path.name + ".partial")
        unfinished.write_text(json.dumps(content))
        unfinished.replace(path)


def _read(path: Path) -> tuple[dict[str, Outcome], dict[str, str] | None]:
    """The file's runs, and the digests of its `train` if it has them."""
    try:
        saved = json.loads(path.read_text(encoding="utf-8-sig"))
        outcomes = {}
        for key, (steps, losses, seconds) in saved["race"].items():
            if len(losses) != max(len(steps), 1):
                raise ValueError(key)
            outcomes[key] = Outcome(list(map(float, steps)), list(map(float, losses)), float(seconds))
        return outcomes, None if saved.get("train") is None else dict(saved["train"])
    except (AttributeError, KeyError, TypeError, ValueError):
        raise ValueError(f"{path} is not the log of a race, or is damaged; delete it or give another") from None


def key_of(name: str, rule: object, settings: Mapping[str, object], seed: int) -> str:
    """A run's key in the log."""
    text = f"{name}, seed {seed}, {settings}: {rule}"
    if " at 0x" not in text:
        return text
    # A function, such as a schedule, prints as its address. That differs in each process, so a digest replaces it.
    without_addresses = re.sub(r" at 0x\w+", "", text)
    return f"{without_addresses} {digest(rule)}"
