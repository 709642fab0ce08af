"""Checks that every installed backend runs a rule alike, times them, and races rules."""

from trackopt.testing._agreement.agree import Agreement, assert_backends_agree
from trackopt.testing._agreement.compare import TOLERANCES
from trackopt.testing._libraries import Library, installed_libraries, missing_libraries
from trackopt.testing._races.race import race
from trackopt.testing._races.records import Entry, Run
from trackopt.testing._races.standings import Race
from trackopt.testing._speed.benchmark import benchmark
from trackopt.testing._speed.report import Report
from trackopt.testing._speed.timing import Timing

__all__ = [
    "TOLERANCES",
    "Agreement",
    "Entry",
    "Library",
    "Race",
    "Report",
    "Run",
    "Timing",
    "assert_backends_agree",
    "benchmark",
    "installed_libraries",
    "missing_libraries",
    "race",
]
