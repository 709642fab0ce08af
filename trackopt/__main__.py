"""`python -m trackopt check` and `python -m trackopt bench`."""

import argparse
import os
import pkgutil
import sys
from importlib.util import find_spec
from math import prod
from pathlib import Path

import trackopt
from trackopt.testing import Report, benchmark
from trackopt.testing._agreement.check import check
from trackopt.testing._agreement.problem import drawn
from trackopt.testing._catalogue import Case, catalogue
from trackopt.testing._libraries import KNOWN, Library, chosen_libraries
from trackopt.testing._speed.benchmark import title
from trackopt.testing._speed.loads import LOADS, load_of
from trackopt.testing._speed.report import LEGEND, heading


def rule_case(name: str) -> tuple[str, Case]:
    """One of ours by its name, or `module:Name` for a rule, or a class or function that makes one."""
    if name in catalogue():
        return name, catalogue()[name]
    if ":" not in name:
        raise argparse.ArgumentTypeError(f"give module:Name, or one of {', '.join(map(repr, catalogue()))}")
    if ".py:" in name:
        raise argparse.ArgumentTypeError(f"give the module's name and not its file's: {name.replace('.py:', ':')}")
    try:
        found = pkgutil.resolve_name(name)
        rule = found if isinstance(found, trackopt.Rule) or not callable(found) else found()
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"{name} gave {type(error).__name__}: {error}") from None
    if not isinstance(rule, trackopt.Rule):
        raise argparse.ArgumentTypeError(f"{name} is not a trackopt.Rule")
    return title(rule), Case(rule)


def shape(text: str) -> tuple[int, ...]:
    lengths = tuple(map(int, text.split("x")))
    if min(lengths) < 1:
        raise ValueError(text)
    return lengths


def new_file(text: str) -> Path:
    if not Path(text).parent.is_dir() or Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"no file can be written at {text}")
    return Path(text)


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="python -m trackopt")
    commands = top.add_subparsers(dest="command", required=True)
    checking = commands.add_parser("check", help="run rules on every installed backend, against the reference")
    timing = commands.add_parser("bench", help="time a rule on every installed backend, beside its peers")
    libraries = f"the names of array API modules; by default, those of {', '.join(KNOWN)} that are installed"
    for command, default in ((checking, "all of ours"), (timing, "AdaTrack")):
        command.add_argument("--rule", type=rule_case, help=f"a name of ours, or module:Name; by default {default}")
        command.add_argument("--library", nargs="+", metavar="MODULE", help=libraries)
        command.add_argument("--json", type=new_file, help="also write the rows to this file")
    checking.add_argument("--shapes", nargs="+", type=shape, help="your own, such as 768x3072 768")
    loads = timing.add_mutually_exclusive_group()
    loads.add_argument("--load", nargs="+", default=["flat"], help=f"any of {', '.join(map(repr, LOADS))}")
    loads.add_argument("--shapes", nargs="+", type=shape, help="your own, such as 768x3072 768")
    timing.add_argument("--dtype", default="float32", choices=trackopt.testing.TOLERANCES)
    timing.add_argument("--plot", type=new_file, help="also draw them, in a file such as speed.png")
    return top


def main() -> bool:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes three quarters of a GPU
    top = parser()
    arguments = top.parse_args()
    try:
        libraries = chosen_libraries(arguments.library)
        if arguments.command == "check":
            return check(cases_of(arguments), libraries, arguments.json, lists_missing=not arguments.library)
        if not arguments.shapes:
            for name in arguments.load:  # so that a wrong name is refused before anything is timed
                load_of(name, arguments.dtype)
    except (AssertionError, ValueError) as error:
        top.error(str(error))
    if arguments.plot and not find_spec("matplotlib"):
        top.error("--plot needs matplotlib, which the plot extra installs")
    if arguments.plot and arguments.plot.suffix.lower() not in (".png", ".jpg", ".svg", ".pdf"):
        top.error("--plot needs a file that ends in .png, .jpg, .svg or .pdf")
    return bench(arguments, libraries)


def cases_of(arguments: argparse.Namespace) -> dict[str, Case] | None:
    """Without `--rule`, those of ours that need certain shapes keep them."""
    if not arguments.shapes:
        return dict([arguments.rule]) if arguments.rule else None
    params = {str(number): drawn(own, number) for number, own in enumerate(arguments.shapes)}
    if arguments.rule:
        return {arguments.rule[0]: Case(arguments.rule[1].rule, params)}
    return {name: Case(case.rule, case.params or params) for name, case in catalogue().items()}


def bench(arguments: argparse.Namespace, libraries: list[Library]) -> bool:
    """Print a table for each load, and say whether every row ran."""
    _, case = arguments.rule or rule_case("AdaTrack")
    if arguments.shapes:
        loads = [arguments.shapes]
    elif case.params:
        loads = [case.params]
    else:
        loads = arguments.load
    report = Report()
    print(heading(libraries), end="\n\n")
    for load in loads:
        shapes = load_of(load, arguments.dtype).shapes.values()
        tensors = "one tensor" if len(shapes) == 1 else f"{len(shapes):,} tensors"
        print(f"The load has {sum(map(prod, shapes)):,} values in {tensors}.\n", flush=True)
        rows = benchmark(case.rule, load, dtype=arguments.dtype, libraries=arguments.library)
        print(rows, end="\n\n", flush=True)
        report += rows
    print(LEGEND, report.verdict(), sep="\n\n")
    if arguments.json:
        report.save_json(arguments.json)
    if arguments.plot:
        report.save_plot(arguments.plot)
    return not any(row.error for row in report)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
