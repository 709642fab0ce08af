"""The results of a race, as data, a table and a plot."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import inf
from os import PathLike
from statistics import median, median_low
from typing import Any, NamedTuple

import numpy as np

from trackopt._protocol.rule import Rule


class Run(NamedTuple):
    """One call of `train`.

    Attributes:
        settings: The `lr` and what else was tuned.
        seed: The seed that it was given.
        steps: Where the losses were taken. It is empty if `train` gave one loss.
        losses: Infinity stands for all that is not finite.
        seconds: The whole call's.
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
        """The last one."""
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
        rows = [["Rule", "Final loss", "Range", *[f"Steps to {baseline}'s", "Seconds to it"] * has_curves, "Tuned"]]
        notes = [] if self.is_complete else ["The race was interrupted."]
        if self.has_unchecked_log:
            notes.append("The log does not say which train it is of, so its runs may be another's.")
        for name, entry in sorted(self.entries.items(), key=lambda item: item[1].loss):
            losses = [run.loss for run in entry.runs]
            error = next((f" It raised {run.error}" for run in entry.runs or entry.tuning if run.error), "")
            if not losses:
                notes.append(f"{name} failed at every lr.{error}" if self.is_complete else f"{name} has no result.")
                continue
            row = [name, _figure(entry.loss, "failed"), " to ".join(map(_figure, (min(losses), max(losses))))]
            if has_curves:
                row += [_figure(entry.steps_to(target), "never", 0), _figure(entry.seconds_to(target), "never")]
            rows.append([*row, ", ".join(f"{key} {_short(value)}" for key, value in entry.settings.items())])
            notes += [f"{name} failed on {losses.count(inf)} of {len(losses)} seeds.{error}"] * (inf in losses)
            notes += _doubts_about_tuning(name, entry)
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        rows.insert(1, ["-" * width for width in widths])
        lines = ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows]
        return "\n".join(lines + [""] * bool(notes) + notes)

    def __repr__(self) -> str:
        return self.table()

    def plot(self, path: str | PathLike[str] | None = None, baseline: str | None = None) -> Any:
        """A matplotlib figure of the tuned runs, and of the loss against `lr`. It is saved if there is a path."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=(12, 4.5), layout="constrained")
        curves, rates = figure.subplots(1, 2)
        finished = {name: entry for name, entry in self.entries.items() if entry.loss < inf}
        for number, (name, entry) in enumerate(finished.items()):
            style: Any = {"color": f"C{number}", "linestyle": ("-", "--", ":")[number // 10 % 3]}
            longest = max(entry.runs, key=lambda run: len(run.steps))
            if longest.steps:
                losses = [run.losses for run in entry.runs if run.steps == longest.steps]
                curves.plot(longest.steps, np.median(losses, axis=0), **style)
                curves.fill_between(longest.steps, np.min(losses, 0), np.max(losses, 0), color=f"C{number}", alpha=0.12)
            else:
                curves.plot([name] * len(entry.runs), [run.loss for run in entry.runs], "o", color=f"C{number}")
            lr_name, *others = entry.settings
            alike = [run for run in entry.tuning if all(run.settings.get(k) == entry.settings[k] for k in others)]
            points = sorted((run.settings[lr_name], run.loss) for run in alike)
            rates.plot(*zip(*points, strict=True), marker=".", label=name, **style)
        baseline, target = self._target(baseline)
        if target < inf:
            curves.axhline(target, color="k", linewidth=0.7, label=f"{baseline}'s final loss")
        has_curves = any(run.steps for entry in finished.values() for run in entry.runs)
        curves.set(title="tuned runs", xlabel="step" * has_curves, ylabel="loss")
        rates.set(
            title="tuning",
            xlabel=" or ".join(sorted({next(iter(entry.settings)) for entry in finished.values()})),
            ylabel="final loss",
            xscale="log",
        )
        if finished:
            runs = [run for entry in finished.values() for run in entry.runs if run.loss < inf]
            _frame([curves, rates], [loss for run in runs for loss in run.losses[len(run.losses) // 5 :] if loss < inf])
            figure.legend(loc="outside right center")
        if path is not None:
            figure.savefig(path, dpi=100)
        return figure

    def _target(self, baseline: str | None) -> tuple[str, float]:
        baseline = next(iter(self.entries)) if baseline is None else baseline
        if baseline not in self.entries:
            raise ValueError(f"the baseline {baseline!r} is not among {list(self.entries)}")
        return baseline, self.entries[baseline].loss


def _doubts_about_tuning(name: str, entry: Entry) -> list[str]:
    doubts = []
    if entry.is_flat:
        doubts.append(f"{name} is not tuned: its loss was flat over the whole grid of lr.")
    elif entry.is_at_edge:
        doubts.append(f"The best lr of {name} may lie beyond the grid.")
    if errors := [run.error for run in entry.tuning if run.error]:
        doubts.append(
            f"{name} may not be tuned: {len(errors)} of {len(entry.tuning)} tuning runs raised, as {errors[0]}"
        )
    return doubts


def _frame(panels: Sequence[Any], losses: list[float]) -> None:
    """Show the range of these losses, or first steps and near divergences would flatten it."""
    low, high = min(losses), max(losses)
    margin = max(high - low, abs(high) / 4) or 1.0
    for panel in panels:
        panel.grid(alpha=0.25)
        if low > 0 and high > 10 * low:
            panel.set(yscale="log", ylim=(low / 2, high * 2))
        else:
            panel.set(ylim=(low - margin / 10, high + margin / 10))


def _figure(value: float, otherwise: str = "inf", decimals: int | None = None) -> str:
    return otherwise if value == inf else f"{value:.4g}" if decimals is None else f"{value:,.{decimals}f}"


def _short(value: Any) -> str:
    return f"{value:.2g}" if isinstance(value, float) and float(f"{value:.6g}") != value else str(value)
