"""The self-check: every rule on every installed backend, against the reference."""

from dataclasses import replace
from importlib.metadata import version
from platform import python_version

import trackopt
from trackopt._functional import path_taken
from trackopt._protocol.rule import Rule, routes_of
from trackopt.testing._agreement.agree import Agreement, assert_backends_agree
from trackopt.testing._agreement.compare import TOLERANCES
from trackopt.testing._catalogue import Case, catalogue
from trackopt.testing._libraries import Library, missing_libraries
from trackopt.testing._tables import table_row

STEPS = 6  # RAdam and RAT change branch at steps 6 and 5
# Half precision is the same code for every rule, and JAX compiles for long, so one rule stands for all.
IN_EVERY_DTYPE = ("AdaTrack", "Compact")


def check(cases: dict[str, Case] | None, libraries: list[Library]) -> bool:
    """Print the table, by default for all our rules, and say whether everything agreed."""
    print(f"trackopt {trackopt.__version__}, Python {python_version()}, llvmlite {version('llvmlite')}\n")
    _print_libraries(libraries, next(iter(cases.values())).rule if cases else catalogue()[IN_EVERY_DTYPE[0]].rule)
    wide, narrow = TOLERANCES["float64"], TOLERANCES["float32"]
    print(f"\nLargest error against the NumPy reference, in float64 (limit {wide:g}) and other dtypes ({narrow:g})\n")
    widths = [19] + [18] * len(libraries)  # fixed, so that each row can be printed as soon as it is known
    print(table_row(["", *(library.name for library in libraries)], widths, bars=False))
    failures: list[str] = []
    for name, case in (cases or catalogue()).items():
        cells = [name]
        for library in libraries:
            try:
                cells.append(_errors(_run(case, library, in_every_dtype=bool(cases) or name in IN_EVERY_DTYPE)))
            except Exception as error:  # a crash in one backend must not hide the others
                failures.append(f"FAILED {name} on {library.name}: {type(error).__name__}: {error}")
                cells.append("FAILED")
        print(table_row(cells, widths, bars=False), flush=True)
    print("", *failures, f"{len(failures)} failed." if failures else "All agree.", sep="\n")
    return not failures


def _print_libraries(libraries: list[Library], rule: Rule) -> None:
    """List each library with the path that this rule takes on it, and then those that are missing."""
    recipes = [route.recipe for route in routes_of(rule).by_label.values()]
    for library in libraries:
        path = path_taken(recipes, [library.array([0], "float32")])
        print(f"{library.name:<18}{library.version:<14}{library.device:<6} {path}")
    for name, reason in missing_libraries().items():
        print(f"{name:<18}missing: {reason}")


def _run(case: Case, library: Library, in_every_dtype: bool) -> list[Agreement]:
    if not library.has_kernels:  # every path runs the reference, so one will do
        library = replace(library, paths=library.paths[-1:])
    elif library.name == "numpy":  # its last path is the reference itself
        library = replace(library, paths=library.paths[:2])
    usual = ("float32",) if "jit" in library.paths else ("float64", "float32")
    dtypes = None if in_every_dtype else usual
    return assert_backends_agree(case.rule, case.params, steps=STEPS, dtypes=dtypes, libraries=[library])


def _errors(runs: list[Agreement]) -> str:
    """The largest error in float64, and the largest in the other dtypes."""
    wide = [run.error for run in runs if run.dtype == "float64"]
    narrow = [run.error for run in runs if run.dtype != "float64"]
    return f"{_largest(wide):<7}{_largest(narrow)}"


def _largest(errors: list[float]) -> str:
    if not errors:
        return "-"
    return f"{max(errors):.0e}" if max(errors) else "0"
