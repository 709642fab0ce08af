"""Checks that every installed backend runs a rule alike, and times them."""

from trackopt.testing._agree import TOLERANCES, Agreement, assert_backends_agree
from trackopt.testing._benchmark import benchmark
from trackopt.testing._libraries import Library, installed_libraries, missing_libraries
from trackopt.testing._report import Report
from trackopt.testing._timing import Timing

__all__ = [
    "TOLERANCES",
    "Agreement",
    "Library",
    "Report",
    "Timing",
    "assert_backends_agree",
    "benchmark",
    "installed_libraries",
    "missing_libraries",
]
