"""What the `xp` fixture gives a test."""

from dataclasses import dataclass

import numpy as np
import pytest

from trackopt._state import recode
from trackopt._state.tree import flatten
from trackopt.backends.arrays import adapter_for, to_float64
from trackopt.testing import Library


@dataclass
class Backend:
    library: Library
    path: str

    def array(self, values, dtype="float64"):
        if dtype not in self.library.adapter.dtypes():
            pytest.skip(f"{self.library.name} has no {dtype}")
        array = self.library.array(values, dtype)
        if isinstance(array, np.ndarray) and self.path != "step_inplace":
            array.flags.writeable = False
        return array

    def stepper(self, rule):
        return self.library.stepper(rule, self.path)

    def run(self, rule, x, gradients, dtype="float64"):
        """The last state and parameters after fixed gradients."""
        x, step = self.array(x, dtype), self.stepper(rule)
        state = rule.init(x)
        for g in gradients:
            state, x = step(state, x, self.array(g, dtype))
        return state, x


def values(array):
    return to_float64(array)


def exact(weights, residual):
    """The weights with their residual, if they have one."""
    if residual is None:
        return values(weights)
    return values(recode.exact_weights(adapter_for(weights), weights, residual))


def bits(tree):
    return {path: (values(leaf).tobytes(), str(leaf.dtype)) for path, leaf in flatten(tree, "tree").items()}


def assert_same_change(found, expected, start, tolerance=1e-10):
    """Compare moves, not positions, whose size would hide an error."""
    found, expected = np.asarray(found), np.asarray(expected)
    assert found.shape == expected.shape
    assert abs(expected - start).max() > 0
    np.testing.assert_allclose(found - start, expected - start, rtol=0, atol=tolerance * abs(expected - start).max())
