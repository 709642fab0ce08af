"""Prints the tables and draws the plot of a saved run: `python -m benchmarks.report results/speed.json`."""

import json
import sys
from pathlib import Path

from trackopt.testing import Report, Timing


def main(path: Path) -> None:
    saved = json.loads(path.read_text())
    extras, cpu = [result["extra_info"] for result in saved["benchmarks"]], saved["machine_info"]["cpu"]
    report = Report(Timing(**extra) for extra in extras if "seconds" in extra)
    print(f"{cpu['brand_raw']}, {cpu['count']} cores\n\n{report}")
    for extra in extras:
        if "first_step" in extra:
            print(f"\nFirst step in a new process, with compilation: {extra['first_step']:.2f} s")
    report.save_plot(path.with_suffix(".png"))
    print(f"\nWrote {path.with_suffix('.png')}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
