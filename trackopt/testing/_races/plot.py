"""Draws a race. Importing this module loads matplotlib."""

from collections.abc import Iterable
from math import inf

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from trackopt.testing._races.records import Entry

_LINE_STYLES = ("-", "--", ":")  # the next is taken when the ten colours are used up


def draw(entries: dict[str, Entry], baseline: str, target: float) -> Figure:
    """The tuned runs on the left, with a line at the baseline's loss `target`, and the tuning on the right."""
    figure = Figure(figsize=(12, 4.5), layout="constrained")
    curves, rates = figure.subplots(1, 2)
    finished = {name: entry for name, entry in entries.items() if entry.loss < inf}
    for number, (name, entry) in enumerate(finished.items()):
        color, linestyle = f"C{number}", _LINE_STYLES[number // 10 % len(_LINE_STYLES)]
        _draw_runs(curves, name, entry, color, linestyle)
        _draw_tuning(rates, name, entry, color, linestyle)
    if target < inf:
        curves.axhline(target, color="k", linewidth=0.7, label=f"{baseline}'s final loss")
    has_curves = any(run.steps for entry in finished.values() for run in entry.runs)
    lr_names = sorted({next(iter(entry.settings)) for entry in finished.values()})
    curves.set(title="tuned runs", xlabel="step" if has_curves else "", ylabel="loss")
    rates.set(title="tuning", xlabel=" or ".join(lr_names), ylabel="final loss", xscale="log")
    if finished:
        _zoom([curves, rates], finished.values())
        figure.legend(loc="outside right center")
    return figure


def _draw_runs(panel: Axes, name: str, entry: Entry, color: str, linestyle: str) -> None:
    """The median curve in a band from the least to the greatest, or a dot for each run that has only a final loss."""
    steps = max((run.steps for run in entry.runs), key=len)
    if steps:
        losses = [run.losses for run in entry.runs if run.steps == steps]
        panel.plot(steps, np.median(losses, axis=0), color=color, linestyle=linestyle)
        panel.fill_between(steps, np.min(losses, axis=0), np.max(losses, axis=0), color=color, alpha=0.12)
    else:
        panel.plot([name] * len(entry.runs), [run.loss for run in entry.runs], "o", color=color)


def _draw_tuning(panel: Axes, name: str, entry: Entry, color: str, linestyle: str) -> None:
    """The final loss against `lr`, for the runs that had the chosen values of the other settings."""
    lr_name, *others = entry.settings
    alike = [run for run in entry.tuning if all(run.settings.get(key) == entry.settings[key] for key in others)]
    points = sorted((run.settings[lr_name], run.loss) for run in alike)
    lrs, losses = [lr for lr, _ in points], [loss for _, loss in points]
    panel.plot(lrs, losses, marker=".", label=name, color=color, linestyle=linestyle)


def _zoom(panels: list[Axes], entries: Iterable[Entry]) -> None:
    """Show the range of the tuned runs after their first fifth. Early losses and near divergences would flatten it."""
    runs = [run for entry in entries for run in entry.runs if run.loss < inf]
    losses = [loss for run in runs for loss in run.losses[len(run.losses) // 5 :] if loss < inf]
    low, high = min(losses), max(losses)
    margin = max(high - low, abs(high) / 4) or 1.0
    for panel in panels:
        panel.grid(alpha=0.25)
        if low > 0 and high > 10 * low:
            panel.set(yscale="log", ylim=(low / 2, high * 2))
        else:
            panel.set(ylim=(low - margin / 10, high + margin / 10))
