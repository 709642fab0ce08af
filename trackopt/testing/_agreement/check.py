"""The self-check: every rule on every installed backend, against the reference."""

import json
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from trackopt._functional import path_taken
from trackopt._protocol.rule import Rule, routes_of
from trackopt.testing._agreement.agree import Agreement, Lacking, agreements, surveyed_dtypes, why_rule_fails
from trackopt.testing._agreement.compare import TOLERANCES
from trackopt.testing._agreement.functions import described, findings
from trackopt.testing._catalogue import Case, catalogue
from trackopt.testing._libraries import Library, missing_libraries, versions
from trackopt.testing._tables import table_row

STEPS = 6  # RAdam and RAT change branch at steps 6 and 5
# Half precision is the same code for every rule, and JAX compiles for long, so one rule stands for all.
IN_EVERY_DTYPE = ("AdaTrack", "Compact")


class Outcome(NamedTuple):
    """Of one rule, or one function, on one library. `status` is "agrees", "wrong" or "lacking"."""

    name: str
    library: str
    status: str
    message: str = ""
    errors: dict[str, float] | None = None  # the largest in each dtype


def check(
    cases: dict[str, Case] | None, libraries: list[Library], json_file: Path | None = None, lists_missing: bool = True
) -> bool:
    """Print the table, by default for all our rules, and say whether something ran and nothing was wrong."""
    print(versions(), end="\n\n")
    _print_libraries(libraries, next(iter(cases.values())).rule if cases else catalogue()[IN_EVERY_DTYPE[0]].rule)
    if lists_missing:
        for name, reason in missing_libraries().items():
            print(f"{name:<18}missing: {reason}")
    wide, narrow = TOLERANCES["float64"], TOLERANCES["float32"]
    print(f"\nLargest error against the NumPy reference, in float64 (limit {wide:g}) and other dtypes ({narrow:g})\n")
    widths = [19] + [18] * len(libraries)  # fixed, so that each row can be printed as soon as it is known
    print(table_row(["", *(library.name for library in libraries)], widths, bars=False))
    print(table_row(["", *["float64 other"] * len(libraries)], widths, bars=False))
    outcomes = [outcome for library in libraries for outcome in _of_functions(library)]
    for name, case in (cases or catalogue()).items():
        if cases and (fault := why_rule_fails(case.rule, case.params)):
            row = [Outcome(name, "the NumPy reference", "wrong", fault)]
        else:
            row = [_of_rule(name, case, library, bool(cases) or name in IN_EVERY_DTYPE) for library in libraries]
        print(table_row([name, *map(_cell, row)], widths[: len(row) + 1], bars=False), flush=True)
        outcomes += row
    if json_file:
        report = {"versions": versions(), "libraries": {own.name: own.version for own in libraries}}
        json_file.write_text(json.dumps({**report, "rows": [own._asdict() for own in outcomes]}, indent=1))
    return _print_verdict(outcomes)


def _print_verdict(outcomes: list[Outcome]) -> bool:
    agreed, lacking, wrong = (
        [own for own in outcomes if own.status == status] for status in ("agrees", "lacking", "wrong")
    )
    print()
    for label, listed in (("LACKING", lacking), ("FAILED", wrong)):
        for own in listed:
            print(f"{label} {own.name} on {own.library}: {own.message}")
    if wrong:
        print(f"{len(wrong)} failed.")
    elif not agreed:
        print("Nothing could be run.")
    elif lacking:
        print(f"All that ran agree. Lacking: {len(lacking)}.")
    else:
        print("All agree.")
    return bool(agreed) and not wrong


def _of_functions(library: Library) -> list[Outcome]:
    found = {own.function: own for dtype in surveyed_dtypes(library) for own in findings(library, dtype)}
    return [
        Outcome(name, library.name, "lacking" if own.is_lacking else "wrong", own.text) for name, own in found.items()
    ]


def _of_rule(name: str, case: Case, library: Library, in_every_dtype: bool) -> Outcome:
    try:
        runs = _run(case, library, in_every_dtype)
    except Lacking as error:
        return Outcome(name, library.name, "lacking", str(error))
    except Exception as error:  # a crash in one backend must not hide the others
        return Outcome(name, library.name, "wrong", described(error))
    errors = {run.dtype: run.error for run in sorted(runs, key=lambda run: run.error)}
    return Outcome(name, library.name, "agrees", errors=errors)


def _print_libraries(libraries: list[Library], rule: Rule) -> None:
    """List each library with the path that this rule takes on it."""
    recipes = [route.recipe for route in routes_of(rule).by_label.values()]
    for library in libraries:
        path = path_taken(recipes, [library.array([0], "float32")])
        print(f"{library.name:<18}{library.version:<14}{library.device:<6} {path}")


def _run(case: Case, library: Library, in_every_dtype: bool) -> list[Agreement]:
    if not library.has_kernels:  # every path runs the reference, so one will do
        library = replace(library, paths=library.paths[-1:])
    elif library.name == "numpy":  # its last path is the reference itself
        library = replace(library, paths=library.paths[:2])
    usual = ("float32",) if "jit" in library.paths else ("float64", "float32")
    dtypes = None if in_every_dtype else [dtype for dtype in usual if dtype in library.adapter.dtypes()]
    return agreements(case.rule, case.params, STEPS, dtypes, [library])


def _cell(outcome: Outcome) -> str:
    """The largest error in float64, and the largest in the other dtypes."""
    if outcome.errors is None:
        return "FAILED" if outcome.status == "wrong" else outcome.status
    wide = [error for dtype, error in outcome.errors.items() if dtype == "float64"]
    narrow = [error for dtype, error in outcome.errors.items() if dtype != "float64"]
    return f"{_largest(wide):<8}{_largest(narrow)}"


def _largest(errors: list[float]) -> str:
    if not errors:
        return "-"
    return f"{max(errors):.0e}" if max(errors) else "0"
