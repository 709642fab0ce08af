"""Checks that every installed backend runs a rule alike."""

from trackopt.testing._agree import TOLERANCES, Agreement, assert_backends_agree
from trackopt.testing._libraries import Library, installed_libraries, missing_libraries

__all__ = ["TOLERANCES", "Agreement", "Library", "assert_backends_agree", "installed_libraries", "missing_libraries"]
