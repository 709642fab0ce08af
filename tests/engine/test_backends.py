"""A back end is one new file, and one line in the list."""

import array_api_strict as strict
import numpy as np
import pytest
import torch

import trackopt as to
from tests.support.backend import values
from tests.support.interpreter import Interpreted, Interpreter
from trackopt._engine import backends, reference
from trackopt._engine.kernels import Kernels
from trackopt.testing._catalogue import catalogue


@pytest.fixture(autouse=True)
def _with_the_interpreter():
    backends.BACKENDS.insert(0, Kernels(Interpreter()))
    yield
    del backends.BACKENDS[0]


@pytest.mark.parametrize("name", catalogue())
@pytest.mark.parametrize("method", ["step", "step_inplace"])
def test_it_runs_every_rule(monkeypatch, name, method):
    rule, start = catalogue()[name]
    start = start or {"a": np.arange(6.0).reshape(3, 2) / 8, "b": np.array([1.0, -2.0, 0.5])}
    bound, bind = [], Interpreted.bind
    monkeypatch.setattr(Interpreted, "bind", lambda *arguments: bound.append(1) or bind(*arguments))

    def run(step):
        random, params = np.random.default_rng(0), {key: x.copy() for key, x in start.items()}
        state = rule.init(params, start if rule.refreshes else None, n_batches=3 if name.startswith("SAG") else None)
        for _ in range(4):
            g, h = ({key: random.normal(size=x.shape) for key, x in start.items()} for _ in range(2))
            state, params = step(state, params, to.Paired(g, h) if rule.second_gradient else g)
        return params

    found, expected = run(getattr(rule, method)), run(rule.step_reference)
    assert rule.backend(start) == "interpreter" and len(bound) >= 4
    for key in start:
        np.testing.assert_allclose(found[key], expected[key], rtol=0, atol=1e-12)


def test_it_serves_a_library_that_had_no_kernel(monkeypatch):
    rule, x = to.Guarded(to.SGD(1.0, momentum=0.5), max_norm=5.0), strict.zeros(2)
    state = rule.init(x)
    monkeypatch.setattr(reference, "ArrayLeaf", None)
    for _ in range(3):
        state, x = rule.step(state, x, strict.asarray([6.0, 8.0]))
    assert (rule.backend(x), values(x).tolist()) == ("interpreter", [-12.75, -17])


def test_what_it_declines_goes_to_the_next():
    assert [to.SGD().backend(x) for x in (np.ones(1, np.float16), torch.ones(1))] == ["llvm", "llvm"]
    assert to.Compact(to.Adam()).backend(np.ones(2000)) == "llvm"
    assert backends.BACKENDS[-1] is reference.REFERENCE
    assert "does not know torch" in to.SGD().backend(torch.ones(1, device="meta"))
