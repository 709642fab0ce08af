"""The self-check: every rule on every installed backend, against the reference."""

from dataclasses import replace
from importlib.metadata import version
from platform import python_version

import trackopt
from trackopt._functional import path_taken
from trackopt._protocol.rule import routes_of
from trackopt.testing._agreement.agree import TOLERANCES, assert_backends_agree
from trackopt.testing._catalogue import Case, catalogue
from trackopt.testing._libraries import Library, missing_libraries

STEPS = 6  # RAdam and RAT change branch at steps 6 and 5
# Half precision is the same code for every rule, and JAX compiles for long, so one rule stands for all.
IN_EVERY_DTYPE = ("AdaTrack", "Compact")


def check(cases: dict[str, Case] | None, libraries: list[Library]) -> bool:
    """Print the table, by default for all our rules, and say whether everything agreed."""
    print(f"trackopt {trackopt.__version__}, Python {python_version()}, llvmlite {version('llvmlite')}\n")
    for library in libraries:
        rule = next(iter(cases.values())).rule if cases else catalogue()[IN_EVERY_DTYPE[0]].rule
        path = path_taken(
            [route.recipe for route in routes_of(rule).by_label.values()], [library.array([0], "float32")]
        )
        print(f"{library.name:<18}{library.version:<14}{library.device:<6} {path}")
    for name, reason in missing_libraries().items():
        print(f"{name:<18}missing: {reason}")
    wide, narrow = TOLERANCES["float64"], TOLERANCES["float32"]
    print(f"\nLargest error against the NumPy reference, in float64 (limit {wide:g}) and other dtypes ({narrow:g})\n")
    print(f"{'':<19}" + "".join(f"{library.name:<18}" for library in libraries).rstrip())
    failures: list[str] = []
    for name, case in (cases or catalogue()).items():
        cells = [_cell(name, case, library, bool(cases) or name in IN_EVERY_DTYPE, failures) for library in libraries]
        print(f"{name:<19}" + "".join(f"{cell:<18}" for cell in cells).rstrip(), flush=True)
    print("", *failures, f"{len(failures)} failed." if failures else "All agree.", sep="\n")
    return not failures


def _cell(name: str, case: Case, library: Library, in_every_dtype: bool, failures: list[str]) -> str:
    usual = ("float32",) if "jit" in library.paths else ("float64", "float32")
    dtypes = None if in_every_dtype else usual
    # One of the paths that are all the reference will do, and on NumPy that is what the others are held to.
    paths = library.paths[-1:] if not library.has_kernels else library.paths[: 2 if library.name == "numpy" else None]
    try:
        runs = assert_backends_agree(*case, steps=STEPS, dtypes=dtypes, libraries=[replace(library, paths=paths)])
    except Exception as error:  # a crash in one backend must not hide the others
        failures.append(f"FAILED {name} on {library.name}: {type(error).__name__}: {error}")
        return "FAILED"
    by_width = ([run.error for run in runs if (run.dtype == "float64") == wide] for wide in (True, False))
    return "".join(f"{max(errors):<7.0e}".replace("0e+00", "0    ") if errors else "-      " for errors in by_width)
