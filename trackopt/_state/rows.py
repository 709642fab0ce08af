"""Gradients for some rows of a parameter."""

from typing import NamedTuple

from trackopt.backends.arrays import Array


class Rows(NamedTuple):
    """In a tree of gradients, stands for one that is zero outside some rows. Only those rows are stepped.

    Attributes:
        indices: Integers, in any shape. The values of repeated ones are added.
        values: A row for each index: its shape is that of `indices`, and then the parameter's without its first axis.
    """

    indices: Array
    values: Array
