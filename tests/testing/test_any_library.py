"""The self-check on array libraries that we have never seen."""

import json
import sys
from dataclasses import dataclass

import dask.array as da
import mlx.core as mx
import numpy as np
import pytest
from dask.callbacks import Callback

import trackopt as to
from tests.support.namespaces import namespace
from trackopt.__main__ import main
from trackopt.testing import assert_backends_agree, benchmark

# Each fault's function, and what the message says of its smallest input.
FAULTS = [
    ("sqrt", lambda a: np.where(a == 0, np.nan, np.sqrt(a)), r"\[0\] it gives nan"),
    ("sqrt", lambda a: np.sqrt(a) * (1.01 if a.size > 4096 else 1), "4,097 values"),
    ("sqrt", lambda a: np.sqrt(np.where(a < 1e-12, 0, a)), r"\[9\.9+\d*e-14\] it gives 0,"),
    ("sign", lambda a: np.where(a >= 0, 1, -1).astype(a.dtype), r"\[0\] it gives 1, and NumPy 0"),
    ("exp", lambda a: np.exp(a.astype(np.float32)).astype(a.dtype), "float64"),
    ("log1p", lambda a: np.log(1 + a), "e-14"),
    ("maximum", lambda a, b: np.maximum(abs(a), b), r"\[-1\] and \[0\]"),
    ("sum", lambda a, **options: np.sum(a[:1024] if a.ndim else a, **options), "1,025 values"),
    ("where", lambda flag, a, b: np.where(flag, b, a), r"\[1\] and \[0\]"),
    ("matmul", lambda a, b: np.matmul(a.astype(np.float16), b).astype(a.dtype), "the input"),
    ("argsort", lambda a, stable: len(a) - 1 - np.argsort(a[::-1], stable=True), "it gives"),
    ("__truediv__", lambda a, b: a / (b + 1e-8), r"\[0\] and \[0\]"),
    ("__rsub__", lambda a, b: a - b, "with 0.1 on its left"),
    ("minimum", np.fmin, "and NumPy nan"),
    ("sqrt", lambda a: np.sqrt(a).astype(np.float64), "the dtype float64"),
    ("sqrt", lambda a: np.sqrt(a, out=a), "writes into its input"),
    ("sqrt", lambda a: np.sqrt(a).ravel("F").reshape(a.shape), "as the rows of a matrix"),
    ("mean", lambda a, **options: np.sum(a, **options) / a.size, "axis=1"),
    ("mT", lambda a: a.reshape(a.mT.shape), "at index 1"),
]
TITLES = {"__truediv__": "the operator /", "__rsub__": "the operator -", "mT": "the attribute mT"}


@pytest.mark.parametrize(("name", "fault", "evidence"), FAULTS, ids=[name for name, *_ in FAULTS])
def test_a_planted_fault_is_named(name, fault, evidence):
    function = TITLES.get(name, name)
    with pytest.raises(AssertionError, match=rf"on faulty, {function} is wrong .*{evidence}"):
        assert_backends_agree(to.AdaTrack(), libraries=[namespace("faulty", **{name: fault})])


@pytest.mark.parametrize("rule", [to.Guarded(to.AdaTrack(), 1.0), to.Muon()], ids=lambda rule: rule._name())
def test_a_right_library_passes(rule):
    runs = assert_backends_agree(rule, libraries=[namespace("right"), "numpy"], dtypes=["float32", "float64"])
    assert {run.path for run in runs if run.library == "right"} == {"step", "step_inplace"}


def test_a_library_without_dlpack_is_read_through_numpys_protocol():
    assert assert_backends_agree(to.Adam(), libraries=[namespace("plain", __dlpack__=None, __array__=np.asarray)])
    with pytest.raises(AssertionError, match=r"cannot go to closed and back: .* neither by DLPack nor by __array__"):
        assert_backends_agree(to.Adam(), libraries=[namespace("closed", __dlpack__=None)])


@dataclass(frozen=True)
class OnlyForTorch(to.Rule):
    lr: float = 0.1

    def update(self, xp, k, x, g, s):
        return x - k.lr * g.sign()


@pytest.mark.parametrize(("command", "subject"), [("check", "FAILED OnlyForTorch"), ("bench", "it fails")])
def test_a_rules_own_fault_is_not_blamed_on_a_library(command, subject, monkeypatch, capsys):
    options = ["--library", "torch", "--rule", f"{__name__}:OnlyForTorch", "--shapes", "5"]
    monkeypatch.setattr(sys, "argv", ["trackopt", command, *options])
    assert not main()
    assert f"{subject} on the NumPy reference: AttributeError" in capsys.readouterr().out


@dataclass(frozen=True)
class OnlyForMatrices(to.Rule):
    lr: float = 1e-3

    def update(self, xp, k, x, g, s):
        return x - k.lr * (g @ (g.mT @ g))


@pytest.mark.parametrize("command", ["check", "bench"])
def test_a_rule_is_run_only_on_the_shapes_that_were_given(command, monkeypatch):
    options = ["--library", "numpy", "--rule", f"{__name__}:OnlyForMatrices", "--shapes", "4x3"]
    monkeypatch.setattr(sys, "argv", ["trackopt", command, *options])
    assert main()


def test_mlx_passes_in_its_default_dtypes():
    assert len({run.dtype for run in assert_backends_agree(to.AdaTrack(), libraries=[mx])}) > 2


def test_dask_steps_without_computing_and_agrees():
    rule, x, computed = to.NAT(), da.ones((40, 40), chunks=20), []
    with Callback(start=computed.append):
        state, moved = rule.step(rule.init(x), x, x)
    assert not computed and to.convert(state, np.zeros(1))["m"].shape == moved.shape
    assert assert_backends_agree(rule, libraries=["dask.array"], steps=2, dtypes="float32")
    with pytest.raises(ValueError, match="is lazy"):
        rule.step_inplace(state, x, x)
    with pytest.raises(AttributeError, match=r"dask\.array lacks the function linalg\.eigh"):
        to.SOAP().step(to.SOAP().init(x), x, x)
    with pytest.raises(AssertionError, match=r"lacks something that this rule needs.*eigh"):
        assert_backends_agree(to.SOAP(), libraries=[da], dtypes="float32")


def test_a_real_gradient_of_a_complex_parameter_is_refused():
    with pytest.raises(ValueError, match="complex"):
        to.Adam().step(to.Adam().init(z := np.zeros(5, complex)), z, np.ones(5))


def test_a_module_without_arrays_is_refused():
    with pytest.raises(AssertionError, match=r"json\.zeros does not make arrays"):
        assert_backends_agree(to.SGD(), libraries=["json"])


@pytest.mark.parametrize(("rule", "status"), [("Adam", "agrees"), ("Lion", "lacking")])
def test_the_command_tells_lacking_from_wrong(rule, status, monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(sys.modules, "partial", namespace("partial", sign=None, __matmul__=None))
    arguments = ["check", "--library", "partial", "--rule", rule, "--shapes", "3x4", "5", "--json", str(tmp_path / "a")]
    monkeypatch.setattr(sys, "argv", ["trackopt", *arguments])
    assert main() == (status == "agrees")
    rows = {row["name"]: row["status"] for row in json.loads((tmp_path / "a").read_text())["rows"]}
    assert rows == dict.fromkeys(["sign", "the operator @", "linalg.eigh", "linalg.qr"], "lacking") | {rule: status}
    assert "LACKING sign on partial" in (output := capsys.readouterr().out) and "FAILED" not in output


def test_the_benchmark_takes_one():
    report = benchmark(to.Adam(), [(100,)], libraries=[namespace("right")], seconds=0, progress=False)
    assert all(row.seconds for row in report) and "Adam was quickest with right's step" in report.verdict()
