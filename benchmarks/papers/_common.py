"""What every experiment does with its results."""

import argparse
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from trackopt import Rule
from trackopt.testing import Entry, race
from trackopt.testing._races.trainer import Train
from trackopt.testing._races.tunable import Maker
from trackopt.testing._tables import markdown_table


def parser(description: str | None, seeds: int | None = None) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    arguments.add_argument("--out", type=Path, default=Path("results"), help="folder for JSON and plots")
    if seeds:
        arguments.add_argument("--seeds", type=int, default=seeds, help="runs of each setting")
    return arguments


def save_json(path: Path, results: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + ".partial")
    partial.write_text(json.dumps(results, default=lambda value: value.tolist()))
    partial.replace(path)


def panels(rows: int, columns: int, width: float = 4.6) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(width * columns, 3.6 * rows), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False).flat)
    for panel in axes:
        panel.grid(alpha=0.25)
    return figure, axes


def band(panel: Axes, x: Sequence[float], runs: ArrayLike, label: str, **style: object) -> None:
    """The median over seeds, in a band from the least to the greatest."""
    (line,) = panel.plot(x, np.median(runs, axis=0), label=label, **style)
    panel.fill_between(x, np.min(runs, axis=0), np.max(runs, axis=0), color=line.get_color(), alpha=0.15, lw=0)


def finish(out: Path, name: str, results: object, figure: Figure | None = None) -> None:
    save_json(out / f"{name}.json", results)
    if figure is not None:
        figure.savefig(out / f"{name}.png", dpi=100)
    print(f"\nWrote {out / name}.json" + (" and .png" if figure else ""))


def spread(values: Iterable[float], form: str = ".3g") -> str:
    """The median over seeds, and the range."""
    values = list(values)
    if len(values) == 1:
        return format(values[0], form)
    return f"{np.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print it in the form that the manual's pages have."""
    print("\n" + markdown_table(header, rows, aligned=False))


def tuned(rules: Mapping[str, Rule | Maker], train: Train, seeds: int) -> dict[str, Entry]:
    """A race over decades from 1e-3, refined to an eighth of one."""
    result = race(rules, train, seeds, ratio=10, reach=3, refinements=3)
    if not result.is_complete:
        raise KeyboardInterrupt
    return result.entries
