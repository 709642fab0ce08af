"""A benchmark's rows as a table, as JSON and as a plot."""

import json
import os
import platform
from collections.abc import Callable
from itertools import groupby
from pathlib import Path
from typing import Any

import trackopt
from trackopt.testing._speed.timing import Timing

_COLUMNS: dict[str, tuple[str, Callable[[float], str]]] = {
    "ms": ("seconds", lambda seconds: f"{seconds * 1e3:.4g}"),
    "host ms": ("host_seconds", lambda seconds: f"{seconds * 1e3:.3g}"),
    "device ms": ("device_seconds", lambda seconds: f"{seconds * 1e3:.3g}"),
    "bytes a parameter": ("bytes_per_parameter", "{:.3g}".format),
    "GB/s": ("bandwidth", lambda bandwidth: f"{bandwidth / 1e9:.3g}"),
    "share of limit": ("share_of_limit", "{:.2f}".format),
    "time / fused Adam": ("over_fused_adam", "{:.2f}".format),
}
LEGEND = """\
The ratios come from turns taken between each row's own rounds, so drift in the machine's speed cancels out.
Fused Adam's row against itself shows their noise. The limit is an in-place stream of as many arrays and bytes."""


def _label(row: Timing) -> str:
    return row.name if row.path == "peer" else f"{row.name}: {row.library}, {row.path}"


class Report(list[Timing]):
    """The rows of a benchmark. Printed, it is a Markdown table for each load and device."""

    def _groups(self) -> dict[str, list[Timing]]:
        rows = sorted(self, key=lambda row: row.device != "cpu")
        order = list(dict.fromkeys(f"{row.load}, {row.dtype}, {row.device}" for row in rows))
        rows.sort(key=lambda row: order.index(f"{row.load}, {row.dtype}, {row.device}"))
        return {title: list(own) for title, own in groupby(rows, lambda row: f"{row.load}, {row.dtype}, {row.device}")}

    def __str__(self) -> str:
        tables = []
        for title, rows in self._groups().items():
            timed = [row for row in rows if row.seconds]
            columns = {head: own for head, own in _COLUMNS.items() if any(getattr(row, own[0]) for row in timed)}
            cells = [[title, *columns]]
            for row in timed:
                values = [(getattr(row, field), show) for field, show in columns.values()]
                cells.append([_label(row), *("" if value is None else show(value) for value, show in values)])
            widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
            cells.insert(1, ["-" * width for width in widths])
            lines = ["| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in cells]
            tables += ["\n".join(lines), *(f"FAILED {_label(row)}: {row.error}" for row in rows if row.error)]
            tables += dict.fromkeys(f"Skipped {row.library}: {row.skipped}" for row in rows if row.skipped)
        return "\n\n".join(tables)

    def save_json(self, path: str | Path) -> None:
        """Write the rows, with the versions and the machine."""
        machine = {"platform": platform.platform(), "cores": os.cpu_count(), "python": platform.python_version()}
        report = {"trackopt": trackopt.__version__, "machine": machine, "rows": [row._asdict() for row in self]}
        Path(path).write_text(json.dumps(report, indent=1))

    def save_plot(self, path: str | Path) -> None:
        """Draw them. It needs matplotlib, which the `plot` extra installs."""
        from matplotlib.figure import Figure

        groups = {title: timed for title, rows in self._groups().items() if (timed := [r for r in rows if r.seconds])}
        measures = {
            "seconds": "time, s",
            "bytes_per_parameter": "bytes a parameter",
            "share_of_limit": "share of limit",
        }
        measures["over_fused_adam"] = "time / fused Adam"
        heights = [len(rows) + 1 for rows in groups.values()] or [1]
        figure = Figure(figsize=(14, 1 + sum(0.17 * height + 0.3 for height in heights)), layout="constrained")
        grid: Any = figure.subplots(
            len(heights), len(measures), sharex="col", sharey="row", height_ratios=heights, squeeze=False
        )
        for axes, (title, rows) in zip(grid, groups.items(), strict=False):
            for panel, (field, name) in zip(axes, measures.items(), strict=True):
                values = [getattr(row, field) or float("nan") for row in rows]
                panel.scatter(values, range(len(rows)), c=["0.5" if row.path == "peer" else "C0" for row in rows], s=18)
                if field in ("share_of_limit", "over_fused_adam"):
                    panel.axvline(1, color="k", lw=0.8)
                panel.set(
                    xscale="log" if field in ("seconds", "over_fused_adam") else "linear", ylim=(len(rows) - 0.4, -0.6)
                )
                panel.set_title(name, loc="right", fontsize=8)
                panel.tick_params(labelbottom=True, labelsize=8)
                panel.tick_params(which="minor", labelbottom=False)
                panel.grid(alpha=0.25)
            axes[0].set_yticks(range(len(rows)), list(map(_label, rows)))
            axes[0].set_title(title, loc="left", fontsize=9, fontweight="bold")
        figure.savefig(path, dpi=90)
