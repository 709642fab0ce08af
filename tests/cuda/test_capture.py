"""`capturable=True` on CuPy: on a GPU if there is one, and on the host if not."""

import gc
from collections import Counter
from dataclasses import dataclass, field, fields, replace

import cupy
import numpy as np
import pytest

import trackopt as to
from tests.cuda import host
from tests.cuda.host import runtime
from tests.support.backend import assert_same_change, bits, values
from trackopt.testing._catalogue import catalogue

on_the_host = pytest.mark.skipif(not host.is_needed(), reason="a real runtime keeps no log")
REFUSED = {"SOAP": "find_bases", "DSGT": "all tensors", "GTAdam": "all tensors", "Bayes, covariance": "all tensors"}


@pytest.fixture(autouse=True)
def _on_a_stream_that_can_be_captured():
    with cupy.cuda.Stream(non_blocking=True):
        yield


def captured(action):
    stream = cupy.cuda.get_current_stream()
    stream.begin_capture()
    try:
        action()
    finally:
        graph = stream.end_capture()
    return graph


def drawn(seed, shapes=((40, 30), (7, 3)), dtype=np.float32):
    random = np.random.default_rng(seed)
    return [random.normal(size=shape).astype(dtype) for shape in shapes]


def on_device(tree):
    return to.convert(tree, cupy.zeros(1))


def overwrite(targets, sources):
    for target, source in zip(targets, sources, strict=True):
        target.set(source)


def test_a_guarded_compact_step_is_captured_once_and_equals_numpys_run():
    def rule_with(lr):
        return to.Compact(to.Guarded(to.AdamW(lr), max_norm=20.0))

    lr, start = cupy.full((), 0.5), drawn(0)
    rule, params, grads = rule_with(lr), on_device(start), on_device(start)
    state, expected = rule.init(params, capturable=True), (rule.init(start), start)
    graph = captured(lambda: rule.step_inplace(state, params, grads))
    assert state["step"] == 0 and bits(params) == bits(start)
    for step in range(1, 7):
        gradients = drawn(step)
        gradients[1][0, 0] = np.nan if step == 3 else step
        overwrite(grads, gradients)
        lr.fill(0.1 / step)
        gc.collect()
        others = [cupy.full(size, -1) for size in range(1, 200)]  # they would get any memory that the graph has lost
        graph.launch()
        assert all((own.get() == -1).all() for own in others)
        expected = rule_with(0.1 / step).step(*expected, gradients)
    found = to.convert((state, params), np.zeros(1))
    assert (found[0]["step"], found[0]["scalar/skipped"]) == (5, 1)
    assert [(key, a.dtype) for key, a in found[0].items()] == [(key, a.dtype) for key, a in expected[0].items()]
    assert found[0]["scalar/last_norm"] == pytest.approx(expected[0]["scalar/last_norm"], rel=1e-12)
    for arrays in zip(found[1], expected[1], start, strict=True):
        assert_same_change(*arrays, tolerance=1e-5)


@on_the_host
@pytest.mark.parametrize(
    ("make", "launches"),
    [(to.AdamW, 6), (lambda lr: to.Compact(to.Guarded(to.AdamW(lr), max_norm=20.0)), 16)],
    ids=["AdamW", "Guarded and compact"],
)
def test_a_steady_step_makes_no_upload_and_no_wait(make, launches):
    rule, params = make(cupy.full((), 0.1)), on_device(drawn(0, [(2000,)] * 20))
    state = rule.init(params, capturable=True)
    for _ in range(2):
        grads = [x.copy() for x in params]
        runtime.log.clear()
        rule.step_inplace(state, params, grads)
    counts = Counter(call.kind for call in runtime.log)
    assert (counts["launch"], counts["upload"], counts["download"], counts["wait"]) == (launches, 0, 0, 0)


def with_live_floats(rule, arrays):
    """The rule with each of its nonzero floats given as an array on the device, and listed in `arrays`."""

    def given(value):
        if isinstance(value, to.Rule):
            return with_live_floats(value, arrays)
        if type(value) is tuple:
            return tuple(map(given, value))
        if type(value) is not float or not 0 < value < np.inf:
            return value
        arrays.append(cupy.full((), value))
        return arrays[-1]

    return replace(rule, **{own.name: given(getattr(rule, own.name)) for own in fields(rule)})


def as_floats(rule):
    """The rule with the present values of those arrays."""
    inner = {"rule": as_floats(rule.rule)} if getattr(rule, "rule", None) else {}
    given = vars(rule).get("_given_arrays", {})
    plain = {
        name: tuple(n and float(n) for n in own) if type(own) is tuple else float(own) for name, own in given.items()
    }
    return replace(rule, **plain, **inner)


@pytest.mark.parametrize(
    "name",
    [
        name if name in ("AdaTrack", "Averaged", "Adafactor") else pytest.param(name, marks=pytest.mark.slow)
        for name in sorted(catalogue().keys() - {*REFUSED, "Muon"})  # CuPy cannot capture the products of Muon
    ],
)
def test_every_float_of_every_rule_is_live(name):
    arrays, start = [], drawn(0, dtype=np.float64)
    rule, params = with_live_floats(catalogue()[name][0], arrays), on_device(start)
    options = {"n_batches": 3} if name.startswith("SAG") else {}
    state = rule.init(params, params if rule.refreshes else None, capturable=True, **options)
    expected = as_floats(rule).init(start, start if rule.refreshes else None, **options), start
    g, h = on_device(start), on_device(start)
    graph = captured(lambda: rule.step_inplace(state, params, to.Paired(g, h) if rule.second_gradient else g))
    for step in range(1, 8):
        pair = drawn(step, dtype=np.float64), drawn(10 + step, dtype=np.float64)
        overwrite([*g, *h], [*pair[0], *pair[1]])
        for array in arrays:
            array *= 1.02 if name == "Adafactor" else 0.98  # its `d` must not fall below 1
        graph.launch()
        expected = as_floats(rule).step(*expected, to.Paired(*pair) if rule.second_gradient else pair[0])
    found = rule.eval_params(state, params)
    for own in zip(map(values, found), as_floats(rule).eval_params(*expected), start, strict=True):
        assert_same_change(*own, tolerance=1e-9)


@pytest.mark.parametrize("method", ["step", "step_inplace", pytest.param("step_reference", marks=pytest.mark.slow)])
def test_every_way_to_step_keeps_the_numbers_on_the_device_and_can_skip(method):
    rule, start = to.Guarded(to.SGD(0.5, momentum=0.5)), drawn(0, [(6, 4), (5,)])
    params = on_device(start)
    params[0] = params[0].copy(order="F")
    found, expected = (rule.init(params, capturable=True), params), (rule.init(start), start)
    for step in range(1, 4):
        gradients = [g * np.float32(np.inf if step == 2 else 1) for g in drawn(step, [(6, 4), (5,)])]
        found, expected = getattr(rule, method)(*found, on_device(gradients)), rule.step(*expected, gradients)
    assert isinstance(found[0]["step"], cupy.ndarray) and (found[0]["step"], found[0]["scalar/skipped"]) == (2, 1)
    assert bits(found[1]) == bits(expected[1])


def test_adopt_moves_the_numbers_both_ways():
    rule, start = to.Guarded(to.AdamW()), drawn(0)
    saved, _ = rule.step(rule.init(start), start, start)
    state = rule.adopt(on_device(saved), capturable=True)
    assert isinstance(state["scalar/last_norm"], cupy.ndarray) and bits(state) == bits(saved)
    assert isinstance(rule.adopt(state)["step"], np.ndarray) and bits(rule.adopt(state)) == bits(saved)
    with pytest.raises(ValueError, match="CuPy arrays"):
        rule.adopt(saved, capturable=True)


@dataclass(frozen=True)
class Branching(to.Rule):
    lr: float = 0.1
    gain: float = 2.0
    table: dict = field(default_factory=dict)

    def update(self, xp, k, x, g, s):
        return x - k.lr * (self.gain * g if self.gain > 1 else g)


@dataclass(frozen=True)
class ReadsADict(Branching):
    def update(self, xp, k, x, g, s):
        return x - self.table["lr"] * g


@dataclass(frozen=True)
class Derives(Branching):
    def __post_init__(self):
        super().__post_init__()
        object.__setattr__(self, "rest", 1 - self.gain)

    def update(self, xp, k, x, g, s):
        return x - self.rest * g


@dataclass(frozen=True)
class AsksForTheType(Branching):
    def update(self, xp, k, x, g, s):
        return x - (self.gain if isinstance(self.gain, float) else 0.0) * g


@dataclass(frozen=True)
class Nested(to.Rule):
    lr: float = 0.1
    gains: tuple = ((1.0, 2.0), 3.0)

    def update(self, xp, k, x, g, s):
        return x - abs(self.gains[0][1]) * g * (self.gains[1] > 1)


def test_arrays_in_nested_tuples_are_live():
    inner, outer, x, g = cupy.full((), 2.0), cupy.full((), 3.0), cupy.zeros(3), cupy.ones(3)
    rule = Nested(gains=((1.0, inner), outer))
    state = rule.init(x, capturable=True)
    graph = captured(lambda: rule.step_inplace(state, x, g))
    for numbers in [(2, 3), (-5, 3), (9, 0)]:
        inner[...], outer[...] = numbers
        graph.launch()
    assert x.tolist() == [-7] * 3


def test_what_cannot_be_captured_is_refused_by_name():
    cases = {word: catalogue()[name] for name, word in REFUSED.items()}
    cases["function of the count"] = to.SGD(lambda count: 0.1), None
    cases["such as a dict"] = ReadsADict(table={"lr": 0.1}), None
    cases["patience is an array"] = to.Guarded(to.SGD(), patience=cupy.full((), 3)), None
    cases["computes rest once"] = Derives(gain=cupy.full((), 2.0)), None
    for word, (rule, start) in cases.items():
        with pytest.raises(ValueError, match=word):
            rule.init(on_device(start or drawn(0)), capturable=True)
    x, g = on_device(drawn(0, [(4, 2), (4, 2)]))
    rule, rows = to.SGD(), to.Rows(cupy.asarray([1]), g[:1])
    state, branching = rule.init(x, capturable=True), Branching(gain=cupy.full((), 2.0))
    its_state, on_host, before = branching.init(x, capturable=True), rule.init(x), bits(x)
    asking = AsksForTheType(gain=cupy.full((), 2.0))
    with pytest.raises(ValueError, match="asks for the type"):
        asking.step_inplace(asking.init(x, capturable=True), x, g)
    large = cupy.ones(2000, np.float32)
    exact = to.Adam().init(large, capturable=True)
    for word, action in {
        "converts the state": lambda: to.Compact(to.Adam()).step_inplace(exact, large, large.copy()),
        "is sparse": lambda: rule.step_inplace(state, x, rows),
        "in-place": lambda: rule.step(state, x, g),
        "capturable=True": lambda: rule.step_inplace(on_host, x, g),
        "value of gain": lambda: branching.step_inplace(its_state, x, g),
    }.items():
        with pytest.raises(RuntimeError, match=f"CUDA graph.*{word}"):
            captured(action)
    assert bits(x) == before
