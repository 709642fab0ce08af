"""A benchmark's rows as a table, as JSON and as a plot."""

import json
import os
import platform
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import trackopt
from trackopt.backends.cpu.threads import default_limit
from trackopt.testing._libraries import Library, versions
from trackopt.testing._speed.timing import Timing
from trackopt.testing._tables import markdown_table


class _Column(NamedTuple):
    heading: str
    field: str  # of `Timing`
    show: Callable[[float], str]

    def cell(self, row: Timing) -> str:
        value = getattr(row, self.field)
        return "" if value is None else self.show(value)


_COLUMNS = (
    _Column("ms", "seconds", lambda seconds: f"{seconds * 1e3:.4g}"),
    _Column("host ms", "host_seconds", lambda seconds: f"{seconds * 1e3:.3g}"),
    _Column("device ms", "device_seconds", lambda seconds: f"{seconds * 1e3:.3g}"),
    _Column("bytes a parameter", "bytes_per_parameter", "{:.3g}".format),
    _Column("GB/s", "bandwidth", lambda bandwidth: f"{bandwidth / 1e9:.3g}"),
    _Column("limit GB/s", "limit", lambda bandwidth: f"{bandwidth / 1e9:.3g}"),
    _Column("share of limit", "share_of_limit", "{:.2f}".format),
    _Column("fused Adam ms", "fused_adam_seconds", lambda seconds: f"{seconds * 1e3:.4g}"),
    _Column("time / fused Adam", "over_fused_adam", "{:.2f}".format),
)


class _Panel(NamedTuple):
    title: str
    field: str  # of `Timing`
    scale: str
    is_ratio: bool  # a ratio gets a line at 1


_PANELS = (
    _Panel("time, s", "seconds", scale="log", is_ratio=False),
    _Panel("bytes a parameter", "bytes_per_parameter", scale="linear", is_ratio=False),
    _Panel("share of limit", "share_of_limit", scale="linear", is_ratio=True),
    _Panel("time / fused Adam", "over_fused_adam", scale="log", is_ratio=True),
)
LEGEND = """\
The limit is the speed of a loop that only moves the same bytes as the step. It is left out for a small load.
The limit, and torch's fused Adam if it is installed, are timed in turns with each row, so that drift cancels out.
Fused Adam's own row is compared with a second fused Adam, and so shows the noise in the ratios."""


def heading(libraries: list[Library]) -> str:
    releases = ", ".join(f"{library.name} {library.version}" for library in libraries)
    return f"{versions()}\n{releases}\nThreads for a large step on the CPU: {default_limit()}"


def _label(row: Timing) -> str:
    return row.name if row.path == "peer" else f"{row.name}: {row.library}, {row.path}"


def _timed(rows: list[Timing]) -> list[Timing]:
    return [row for row in rows if row.seconds]


def _table(title: str, rows: list[Timing]) -> str:
    columns = [column for column in _COLUMNS if any(getattr(row, column.field) for row in rows)]
    header = [title, *(column.heading for column in columns)]
    return markdown_table(header, [[_label(row), *(column.cell(row) for column in columns)] for row in rows])


def _result(row: Timing) -> str:
    text = f"a step took {1e3 * (row.seconds or 0.0):.3g} ms"
    if row.over_fused_adam:
        text += f", which is {row.over_fused_adam:.2f} times fused Adam's time"
    if row.share_of_limit:
        text += f", at {row.share_of_limit:.0%} of the memory's speed"
    return text


class Report(list[Timing]):
    """The rows of a benchmark. Printed, it is a Markdown table for each load and device."""

    def _groups(self) -> dict[str, list[Timing]]:
        """The rows by their table's title, with the CPU's tables first."""
        groups: dict[str, list[Timing]] = {}
        for row in sorted(self, key=lambda row: row.device != "cpu"):
            groups.setdefault(f"{row.load}, {row.dtype}, {row.device}", []).append(row)
        return groups

    def __str__(self) -> str:
        paragraphs = []
        for title, rows in self._groups().items():
            paragraphs.append(_table(title, _timed(rows)))
            paragraphs += [f"FAILED {_label(row)}: {row.error}" for row in rows if row.error]
            paragraphs += dict.fromkeys(f"Skipped {row.library}: {row.skipped}" for row in rows if row.skipped)
        return "\n\n".join(paragraphs)

    def verdict(self) -> str:
        """For each table, a sentence on the rule's quickest row, and one on its torch optimizer if that is another."""
        sentences = []
        for title, rows in self._groups().items():
            own = [row for row in _timed(rows) if row.path != "peer"]
            if not own:
                sentences.append(f"The rule did not run ({title}).")
                continue
            best = min(own, key=lambda row: row.seconds or 0.0)
            sentences.append(f"{best.name} was quickest with {best.library}'s {best.path} ({title}): {_result(best)}.")
            for row in own:
                if row.path == "optimizer" and row is not best:
                    sentences.append(f"As a torch optimizer, {_result(row)}.")
        return "\n".join(sentences)

    def save_json(self, path: str | Path) -> None:
        """Write the rows, with the versions and the machine."""
        machine = {"platform": platform.platform(), "cores": os.cpu_count(), "python": platform.python_version()}
        report = {"trackopt": trackopt.__version__, "machine": machine, "rows": [row._asdict() for row in self]}
        Path(path).write_text(json.dumps(report, indent=1))

    def save_plot(self, path: str | Path) -> None:
        """Draw them. It needs matplotlib, which the `plot` extra installs."""
        from matplotlib.figure import Figure

        groups = {title: _timed(rows) for title, rows in self._groups().items() if _timed(rows)}
        heights = [len(rows) + 1 for rows in groups.values()] or [1]
        figure = Figure(figsize=(14, 1 + sum(0.17 * height + 0.3 for height in heights)), layout="constrained")
        grid = figure.subplots(
            len(heights), len(_PANELS), sharex="col", sharey="row", height_ratios=heights, squeeze=False
        )
        for axes, (title, rows) in zip(grid, groups.items(), strict=False):
            colors = ["0.5" if row.path == "peer" else "C0" for row in rows]
            for panel, measure in zip(axes, _PANELS, strict=True):
                values = [getattr(row, measure.field) or float("nan") for row in rows]
                panel.scatter(values, range(len(rows)), c=colors, s=18)
                if measure.is_ratio:
                    panel.axvline(1, color="k", lw=0.8)
                panel.set(xscale=measure.scale, ylim=(len(rows) - 0.4, -0.6))
                panel.set_title(measure.title, loc="right", fontsize=8)
                panel.tick_params(labelbottom=True, labelsize=8)
                panel.tick_params(which="minor", labelbottom=False)
                panel.grid(alpha=0.25)
            axes[0].set_yticks(range(len(rows)), list(map(_label, rows)))
            axes[0].set_title(title, loc="left", fontsize=9, fontweight="bold")
        figure.savefig(path, dpi=90)
