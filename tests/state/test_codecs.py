"""What codes keep and lose, on arrays and in kernels."""

from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import trackopt as to
from tests.support.backend import exact, values
from trackopt._state import codecs, recode
from trackopt.backends.arrays import NUMPY
from trackopt.backends.arrays.numpy import numpy_dtype

SIZE = codecs.LEAST_COMPACT + 13
LARGEST = float(np.finfo(np.float32).max)
EDGES = [0.0, -0.0, np.nan, np.inf, -np.inf, LARGEST, -LARGEST, 2.0**-126, 1e-45, 1.0, 2 - 2.0**-23, 1.875 * 2.0**127]
floats = st.lists(st.floats(width=32) | st.sampled_from(EDGES), min_size=1, max_size=70).map(np.float32)


@dataclass(frozen=True)
class Keeper(to.Rule):
    lr: float = 0.0
    slots = {"m": "mean", "v": "square"}  # noqa: RUF012

    def update(self, xp, k, x, g, s):
        s.m, s.v = g, xp.abs(g)
        return x


def round_trip(reals, dtype):
    return recode.as_reals(NUMPY, recode.as_codes(NUMPY, reals, "m", dtype), "m", "float32")


@given(floats, st.sampled_from(["int8", "uint8"]))
def test_a_code_is_a_neighbour_of_its_value(reals, dtype):
    reals = abs(reals) if dtype == "uint8" else reals
    found, finite = round_trip(reals, dtype), np.isfinite(reals)
    assert (np.isfinite(found) == finite).all() and (found[np.isinf(reals)] == reals[np.isinf(reals)]).all()
    assert not found[reals == 0].any() and (np.signbit(found) == np.signbit(reals))[finite].all()
    assert dtype == "int8" or (found[reals > 0] > 0).all()
    for first in range(0, len(reals), 32):
        own, kept = (a[first : first + 32].astype(np.float64) for a in (reals, found))
        top = np.nan_to_num(abs(own), nan=2.0**128, posinf=2.0**128).max()
        least = max(top * 2.0 ** {"int8": -16, "uint8": -32}[dtype], 2.0**-126)
        own, kept = own[np.isfinite(own)], kept[np.isfinite(own)]
        assert (abs(kept - own) <= np.maximum(abs(own) / 8, least)).all()


@given(floats, st.sampled_from(["int8", "uint8"]))
def test_codes_are_bfloat16_values_and_coding_them_again_loses_nothing(reals, dtype):
    once = round_trip(reals, dtype)
    np.testing.assert_array_equal(round_trip(once.astype(numpy_dtype("bfloat16")).astype(np.float32), dtype), once)


def test_a_long_array_is_recoded_in_pieces_as_a_step_codes_it():
    rule, g = to.Compact(Keeper()), np.random.default_rng(0).normal(size=600_013).astype(np.float32)
    state = rule.step(rule.init(g), g, g)[0]
    codes = recode.as_codes(NUMPY, g, "m", "int8")
    assert all(np.array_equal(codes[name], state[name]) for name in ("m", "m:exponent"))
    np.testing.assert_allclose(recode.as_reals(NUMPY, state, "m", "float32"), g, rtol=1 / 8, atol=1e-4)


def test_a_negative_square_is_not_a_number():
    assert np.isnan(round_trip(np.float32([-1, -0.0]), "uint8")).tolist() == [True, False]


@given(floats, st.integers(0, 31), st.sampled_from(["float32", "float64"]))
def test_the_kernel_gives_the_references_codes(reals, tail, dtype):
    rule, g = to.Compact(Keeper()), np.resize(reals, codecs.LEAST_COMPACT + tail).astype(dtype)
    fused, reference = (step(rule.init(g), g, g)[0] for step in (rule.step, rule.step_reference))
    assert all(fused[key].tobytes() == reference[key].tobytes() for key in reference)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_library_gives_numpys_codes(xp, dtype):
    random = np.random.default_rng(0)
    size = 70_001 if xp.library.name in ("numpy", "torch") else SIZE
    gradients = (random.integers(-255, 256, (3, size)) * 2.0 ** random.integers(-20, 5, size)).astype(np.float32)
    gradients[2, -40:-34] = 0, np.nan, np.inf, -np.inf, 2.0**127, 2.0**-126
    gradients = values(xp.array(gradients, dtype)).astype(np.float32)  # a cast may change the sign of a NaN
    # Its products are exact, so that a library that fuses them with the sums has the same reals.
    for rule in map(to.Compact, (Keeper(), to.SGD(2.0**-12, momentum=0.5))):
        x = np.ones(size, numpy_dtype(dtype))
        expected = rule.init(x)
        for g in gradients[: 3 if type(rule.rule) is Keeper else 2]:
            expected, x = rule.step_reference(expected, x, g)
        found = xp.run(rule, np.ones(size), gradients[: expected["step"]], dtype)[0]
        assert {key: values(a).tobytes() for key, a in found.items()} == {
            k: values(a).tobytes() for k, a in expected.items()
        }


def test_codes_do_not_depend_on_the_threads(monkeypatch):
    rule, g, ends = to.Compact(to.Adam()), np.random.default_rng(0).normal(size=600_001).astype(np.float32), []
    for limit in (1, 3):
        monkeypatch.setattr(NUMPY, "thread_limit", lambda limit=limit: limit)
        ends.append([array.tobytes() for array in rule.step(rule.init(g), g, g)[0].values()])
    assert ends[0] == ends[1]


def stored_over_true_root():
    """6,000 steps after a third of the gradients have grown 3 times, and a third have shrunk 10 times."""
    random, size = np.random.default_rng(0), 4096
    scale, change = np.exp(random.normal(size=size)), random.choice([1, 3, 0.1], size)
    rules = to.Compact(to.Adam(0.0)), to.Adam(0.0)
    x = np.zeros(size, np.float32)
    states = [rule.init(x) for rule in rules]
    for t in range(12_000):
        g = (random.normal(size=size) * scale * (change if t >= 6000 else 1)).astype(np.float32)
        for rule, state in zip(rules, states, strict=True):
            rule.step_inplace(state, x, g)
    return np.sqrt(recode.as_reals(NUMPY, states[0], "v", "float32") / states[1]["v"])


@pytest.mark.parametrize("is_dithered", [True, False])
def test_a_slow_average_follows_only_with_the_dither(monkeypatch, is_dithered):
    if not is_dithered:
        monkeypatch.setattr(codecs, "_dither", lambda w, like, phase, salt: w.index(like) * 0 + 2**19)
    ratio = stored_over_true_root()
    assert ((abs(ratio - 1) <= 0.25).mean() >= 0.98) == is_dithered
    assert (abs(np.median(ratio) - 1) <= 0.03) == is_dithered


@given(floats)
def test_bfloat16_and_its_residual_are_any_float32(reals):
    rule, x = to.SGD(1.0), np.zeros(len(reals), numpy_dtype("bfloat16"))
    for step in (rule.step, rule.step_reference):
        state, near = step(rule.init(x), x, -reals)
        kept = (abs(reals) >= 2.0**-133) & (abs(reals) < 2.0**127 * (2 - 2.0**-8))
        assert (exact(near, state["residual"]) == reals)[kept].all()
        assert (np.isnan(values(near)) == np.isnan(reals)).all() and np.isinf(values(near)[np.isinf(reals)]).all()


@pytest.mark.parametrize(
    ("dtype", "start", "change"),
    [
        ("bfloat16", 1.5, 2.0**-20),
        ("bfloat16", 1.001, -(2.0**-20)),
        ("float16", 1.0, 2.0**-21),
        ("float16", 2.0**-14, -(2.0**-35)),
    ],
)
@pytest.mark.parametrize("wrap", [lambda rule: rule, to.Compact], ids=["16 bits", "8 bits"])
def test_updates_far_below_the_last_place_add_up(dtype, start, change, wrap):
    rule, x = wrap(to.SGD(-change if change < 0 else change)), np.full(SIZE, start, numpy_dtype(dtype))
    state, first, g = rule.init(x), values(x), np.full(SIZE, -np.sign(change), np.float32)
    for _ in range(6000):
        rule.step_inplace(state, x, g)
    assert (values(x) != first).all()
    np.testing.assert_allclose(exact(x, state["residual"]) - first, 6000 * change, rtol=0.02)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("code", ["int16", "int8"])
def test_no_residual_moves_an_edited_weight(dtype, code):
    rule = to.SGD(0.0) if code == "int16" else to.Compact(to.SGD(0.0))
    weights = np.arange(2**16, dtype=np.uint16).view(numpy_dtype(dtype))
    for residual in (np.iinfo(code).min, -1, np.iinfo(code).max):
        state = rule.init(weights) | {"residual": np.full(2**16, residual, code)}
        for step in (rule.step, rule.step_reference):
            with np.errstate(invalid="ignore"):
                np.testing.assert_array_equal(
                    values(step(state, weights, np.zeros(2**16, np.float32))[1]), values(weights)
                )
