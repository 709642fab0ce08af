"""The result of a race, and its table."""

from dataclasses import dataclass
from math import inf
from os import PathLike
from typing import Any

from trackopt.testing._races.records import Entry
from trackopt.testing._tables import markdown_table


@dataclass(frozen=True, repr=False)
class Race:
    """What `race` found. Printing it gives the table.

    Attributes:
        entries: By name.
        is_complete: False after Ctrl-C.
        has_unchecked_log: Whether runs came from a log that does not describe its `train`.
    """

    entries: dict[str, Entry]
    is_complete: bool = True
    has_unchecked_log: bool = False

    def table(self, baseline: str | None = None) -> str:
        """Markdown, with the best first. Curves also give the steps and seconds to the baseline's final loss.

        Args:
            baseline: A rule's name. By default the first.
        """
        baseline, target = self._target(baseline)
        has_curves = target < inf and any(run.steps for entry in self.entries.values() for run in entry.runs)
        header = ["Rule", "Final loss", "Range"]
        if has_curves:
            header += [f"Steps to {baseline}'s", "Seconds to it"]
        header.append("Tuned")
        rows, notes = [], []
        if not self.is_complete:
            notes.append("The race was interrupted.")
        if self.has_unchecked_log:
            notes.append("The log does not say which train it is of, so its runs may be another's.")
        for name, entry in sorted(self.entries.items(), key=lambda item: item[1].loss):
            if entry.runs:
                rows.append(_row(name, entry, target if has_curves else None))
                notes += _doubts(name, entry)
            elif self.is_complete:
                notes.append(f"{name} failed at every lr.{_first_error(entry)}")
            else:
                notes.append(f"{name} has no result.")
        table = markdown_table(header, rows)
        return "\n".join([table, "", *notes]) if notes else table

    def __repr__(self) -> str:
        return self.table()

    def plot(self, path: str | PathLike[str] | None = None, baseline: str | None = None) -> Any:
        """A matplotlib figure of the tuned runs, and of the loss against `lr`. It is saved if there is a path."""
        from trackopt.testing._races.plot import draw  # matplotlib is optional

        baseline, target = self._target(baseline)
        figure = draw(self.entries, baseline, target)
        if path is not None:
            figure.savefig(path, dpi=100)
        return figure

    def _target(self, baseline: str | None) -> tuple[str, float]:
        """The baseline's name and its final loss."""
        baseline = next(iter(self.entries)) if baseline is None else baseline
        if baseline not in self.entries:
            raise ValueError(f"the baseline {baseline!r} is not among {list(self.entries)}")
        return baseline, self.entries[baseline].loss


def _row(name: str, entry: Entry, target: float | None) -> list[str]:
    losses = [run.loss for run in entry.runs]
    row = [name, _number(entry.loss, if_infinite="failed"), f"{_number(min(losses))} to {_number(max(losses))}"]
    if target is not None:
        row.append(_number(entry.steps_to(target), if_infinite="never", form=",.0f"))
        row.append(_number(entry.seconds_to(target), if_infinite="never"))
    row.append(", ".join(f"{key} {_setting(value)}" for key, value in entry.settings.items()))
    return row


def _first_error(entry: Entry) -> str:
    return next((f" It raised {run.error}" for run in entry.runs or entry.tuning if run.error), "")


def _doubts(name: str, entry: Entry) -> list[str]:
    """The reasons not to trust a rule's row."""
    doubts = []
    if failed := sum(run.loss == inf for run in entry.runs):
        doubts.append(f"{name} failed on {failed} of {len(entry.runs)} seeds.{_first_error(entry)}")
    if entry.is_flat:
        doubts.append(f"{name} is not tuned: its loss was flat over the whole grid of lr.")
    elif entry.is_at_edge:
        doubts.append(f"The best lr of {name} may lie beyond the grid.")
    if errors := [run.error for run in entry.tuning if run.error]:
        doubts.append(
            f"{name} may not be tuned: {len(errors)} of {len(entry.tuning)} tuning runs raised, as {errors[0]}"
        )
    return doubts


def _number(value: float, if_infinite: str = "inf", form: str = ".4g") -> str:
    return if_infinite if value == inf else format(value, form)


def _setting(value: object) -> str:
    """A round number is shown in full, and any other with two digits."""
    if isinstance(value, float) and float(f"{value:.6g}") != value:
        return f"{value:.2g}"
    return str(value)
