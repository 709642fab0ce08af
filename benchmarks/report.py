"""Prints the table and draws the plot of a saved run: `python -m benchmarks.report results/speed.json`."""

import json
import sys
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from benchmarks.papers._common import print_table


class Row(NamedTuple):
    group: str
    label: str
    is_peer: bool
    seconds: float
    bandwidth: float  # in GB/s
    over_limit: float  # the time over that of a copy of as many bytes; NaN where that says nothing
    over_fused: float


def row_of(result: dict[str, Any]) -> Row:
    params, extra, seconds = result["params"], result["extra_info"], result["stats"]["median"]
    is_peer = params["library"] == "peer"
    label = params["name"] if is_peer else f"{params['name']}: {params['library']}, {params['path']}"
    over_limit = seconds * (extra["copy_bandwidth"] or np.nan) / extra["bytes"]
    return Row(
        result["group"],
        label,
        is_peer,
        seconds,
        extra["bytes"] / seconds / 1e9,
        over_limit,
        seconds / extra["fused_adam"],
    )


def print_group(group: str, rows: list[Row]) -> None:
    peers = {row.label: row.over_fused for row in rows if row.is_peer} | {"torch Adam, fused": 1.0}
    cells = [
        [
            row.label,
            f"{row.seconds * 1e3:.3g}",
            f"{row.bandwidth:.3g}",
            f"{row.over_limit:.2f}".replace("nan", "-"),
            *(f"{row.over_fused / peer:.3g}" for peer in peers.values()),
        ]
        for row in rows
    ]
    print_table([group, "ms", "GB/s", "Time / limit", *(f"/ {peer}" for peer in peers)], cells)


def plot(groups: dict[str, list[Row]], path: Path) -> None:
    measures = {
        "seconds": "time, s",
        "bandwidth": "bandwidth, GB/s",
        "over_limit": "time / limit",
        "over_fused": "time / fused Adam's",
    }
    figure = Figure(figsize=(14, 1 + sum(0.16 * len(rows) + 0.4 for rows in groups.values())), layout="constrained")
    heights = [len(rows) for rows in groups.values()]
    grid = figure.subplots(len(groups), len(measures), sharex="col", sharey="row", height_ratios=heights, squeeze=False)
    for axes, (group, rows) in zip(grid, groups.items(), strict=True):
        for panel, measure in zip(axes, measures, strict=True):
            colours = ["0.5" if row.is_peer else "C0" for row in rows]
            panel.scatter([getattr(row, measure) for row in rows], range(len(rows)), c=colours, s=18)
            panel.set(xscale="linear" if measure == "bandwidth" else "log", ylim=(len(rows) - 0.4, -0.6))
            panel.grid(alpha=0.25)
            if measure.startswith("over"):
                panel.axvline(1, color="k", lw=0.8)
        axes[0].set_yticks(range(len(rows)), [row.label for row in rows], fontsize=8)
        axes[0].set_title(group, loc="left", fontsize=9, fontweight="bold")
    for top, bottom, title in zip(grid[0], grid[-1], measures.values(), strict=True):
        top.set_title(title, loc="right", fontsize=9)
        top.tick_params(labelbottom=True)
        bottom.set_xlabel(title)
    figure.savefig(path, dpi=90)


def main(path: Path) -> None:
    saved = json.loads(path.read_text())
    steps = [row_of(result) for result in saved["benchmarks"] if "bytes" in result["extra_info"]]
    groups = {group: list(rows) for group, rows in groupby(steps, key=lambda row: row.group)}
    cpu = saved["machine_info"]["cpu"]
    print(f"{cpu['brand_raw']}, {cpu['count']} cores")
    for group, rows in groups.items():
        print_group(group, rows)
    for result in saved["benchmarks"]:
        if "first_step" in result["extra_info"]:
            print(f"\nFirst step in a new process, with compilation: {result['extra_info']['first_step']:.2f} s")
    plot(groups, path.with_suffix(".png"))
    print(f"\nWrote {path.with_suffix('.png')}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
