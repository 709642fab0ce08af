"""Kernels read slots that broadcast, and the C library's functions take vectors."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch

import trackopt as to
from trackopt.backends.arrays import adapter_for


@dataclass(frozen=True)
class Scaled(to.Rule):
    axes: tuple[int, ...]
    lr: float = 0.1

    @property
    def slots(self):
        return {
            "m": "mean",
            "scale": to.Slot(lambda shape: [n if at in self.axes else 1 for at, n in enumerate(shape)]),
        }

    def update(self, xp, k, x, g, s):
        s.m = 0.9 * s.m + g
        return x - k.lr * s.m * s.scale


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("axes", [(), (0,), (1,), (0, 2), (1, 3)])
@pytest.mark.parametrize("shape", [(3, 5), (7, 40_001), (20_001, 17), (4, 33, 19), (3, 4, 5, 6), (0, 4)])
def test_a_slot_that_broadcasts_is_read_in_a_kernel(shape, axes, order):
    rule, random = Scaled(axes), np.random.default_rng(0)
    params, grads = (np.asarray(random.normal(size=shape), np.float32, order=order) for _ in range(2))
    state = rule.init(params)
    state["scale"][...] = random.normal(size=state["scale"].shape)
    assert rule.backend(params) == "llvm"
    expected = rule.step_reference(state, params, grads)
    np.testing.assert_equal(rule.step(state, params, grads), expected)
    np.testing.assert_equal(rule.step_inplace(state, params, grads), expected)


@pytest.mark.parametrize("library", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("shape", [(5, 7), (4099, 1031), (3, 1500, 1000), (1, 2**22 + 1)])
def test_mean_squares(shape, library):
    values = np.random.default_rng(0).random(shape, np.float32)
    array = library(values)
    for means, axis in zip(adapter_for(array).mean_squares(array), (-1, -2), strict=True):
        np.testing.assert_allclose(means, np.mean(values.astype(float) ** 2, axis, keepdims=True), rtol=1e-5)


@dataclass(frozen=True)
class Calling(to.Rule):
    name: str
    lr: float = 1.0

    def update(self, xp, k, x, g, s):
        return xp.atan2(x, g) if self.name == "atan2" else getattr(xp, self.name)(g)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["exp", "tanh", "atan2", "log1p", "sin"])
def test_a_function_s_value_does_not_depend_on_its_place(name, dtype):
    special = [0.0, -0.0, np.inf, -np.inf, np.nan, 1e-30, 80.0, -80.0]
    grads = np.tile(np.array([*special, *np.random.default_rng(0).normal(size=29)], dtype), 3)
    rule, params = Calling(name), np.ones_like(grads)
    _, actual = rule.step(rule.init(params), params, grads)
    _, expected = rule.step_reference(rule.init(params), params, grads)
    np.testing.assert_array_equal(actual[:37], actual[74:])
    np.testing.assert_allclose(actual, expected, rtol=6 * np.finfo(dtype).eps)


@pytest.mark.parametrize("shape", [(5, 7), (301, 403)])
def test_the_sums_of_adafactor_do_not_depend_on_the_parameter_s_layout(shape):
    rule, (params, grads) = to.Adafactor(), np.random.default_rng(0).normal(size=(2, *shape))
    ends = [rule.step(rule.init(params), own, grads) for own in (params, np.asfortranarray(params))]
    np.testing.assert_equal(*ends)
