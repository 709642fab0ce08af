"""`benchmark` and the command line, at sizes that say nothing of speed."""

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import trackopt as to
from trackopt.backends.arrays.torch import TORCH
from trackopt.testing import benchmark
from trackopt.testing._speed import contenders, turns
from trackopt.testing._speed.loads import load_of

ROOT = Path(__file__).parents[2]
QUICK = {"seconds": 0, "progress": False}
NEW_RULE = """
import dataclasses, trackopt

@dataclasses.dataclass(frozen=True)
class Signum(trackopt.Rule):
    lr: float = 0.01
    slots = ("m",)

    def update(self, xp, k, x, g, s):
        s.m = 0.9 * s.m + g
        return x - k.lr * xp.sign(s.m)
"""


def test_loads_and_bytes():
    assert load_of("gpt2", "float32").values == 124_439_808
    for rule, dtype, n_bytes in (
        (to.AdaTrack(), "float32", 28),
        (to.AdaTrack(), "bfloat16", 26),
        (to.Compact(to.AdaTrack()), "bfloat16", 12),
        (to.SVRG(0.1), "float32", 20),
        (to.Guarded(to.AdamW(), 1.0), "float32", 32),
    ):
        passes = contenders.traffic(rule, dtype)
        assert contenders.moved_bytes(rule, dtype) == n_bytes
        limit = contenders.traffic(contenders.Stream(passes), "float32")
        assert [tuple(map(len, own)) for own in limit] == [tuple(map(len, own)) for own in passes]


def test_every_library_and_path_is_timed_beside_the_peers():
    rows = {(row.library, row.name, row.path): row for row in benchmark(to.RAT(), [(3, 4), (5,)], **QUICK)}
    assert not [row for row in rows.values() if row.error or not row.seconds > 0]
    assert {("jax", "optax Adam, jit", "peer"), ("torch", "torch Adam, fused", "peer")} < rows.keys()
    assert {("torch", "RAT", "optimizer"), ("jax", "RAT", "jit"), ("numpy", "RAT", "step_inplace")} < rows.keys()
    assert {row.bytes_per_parameter for row in rows.values()} == {12}
    on_cpu = rows["numpy", "RAT", "step"]
    assert (on_cpu.device, rows["jax", "RAT", "jit"].device, on_cpu.device_seconds) == ("cpu", "cpu", None)


def test_a_gpu_has_the_hosts_time_and_the_devices():
    pytest.importorskip("cupy")
    rows = benchmark(to.RAT(), [(3, 4), (5,)], libraries=["cupy"], **QUICK)
    (on_gpu,) = [row for row in rows if row.path == "step_inplace"]
    assert on_gpu.host_seconds > 0 and on_gpu.device_seconds > 0


def test_a_wrong_backend_gets_no_time_and_the_others_go_on(monkeypatch):
    monkeypatch.setattr(TORCH.xp, "sqrt", torch.square)
    report = benchmark(to.Adam(), [(50,)], libraries=["torch"], **QUICK)
    assert [(row.path, row.seconds) for row in report if row.error] == [("step_reference", None)]
    assert "FAILED Adam: torch, step_reference: AssertionError: its first step is" in str(report)


@pytest.mark.parametrize(
    "params", [{"w": np.ones((2, 3)), "b": [np.ones(3)]}, torch.nn.Linear(2, 3).parameters(), [[2, 3], [np.int64(3)]]]
)
def test_shapes_come_from_any_ordinary_form(params):
    assert load_of(params, "float32").values == 9


def test_a_models_dtype_is_the_default():
    model = torch.nn.Linear(64, 32, bias=False, dtype=torch.bfloat16)
    row = benchmark(to.Compact(to.Adam()), model.parameters(), libraries=["torch"], **QUICK)[0]
    assert (row.name, row.load, row.dtype, row.bytes_per_parameter) == ("Adam, compact", "1 tensor", "bfloat16", 5.0625)


def test_jax_is_left_out_where_it_would_compile_for_minutes():
    report = benchmark(to.SGD(), [(size,) for size in range(1, 52)], **QUICK)
    assert {row.library for row in report if row.skipped} == {row.library for row in report if "jax" in row.library}
    assert "Skipped jax: XLA would compile for minutes" in str(report)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rule": to.Adam}, "rule must be a rule"),
        ({"params": "gpt3"}, "there is no load 'gpt3'"),
        ({"params": []}, "at least one value"),
        ({"dtype": "int8"}, "dtype must be one of"),
        ({"libraries": ["tensorflow"]}, "'tensorflow' is none of"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((TypeError, ValueError, AssertionError), match=message):
        benchmark(**{"rule": to.Adam(), "params": [(3,)], **arguments})


def command(folder, *arguments):
    (folder / "mine.py").write_text(NEW_RULE)
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    return subprocess.run(
        [sys.executable, "-m", "trackopt", *arguments], cwd=folder, env=environment, capture_output=True, text=True
    )


def test_bench_takes_a_users_rule_and_writes_json_and_a_plot(tmp_path):
    arguments = "bench --rule mine:Signum --shapes 300x300 7 --library numpy --json s.json --plot s.png"
    done = command(tmp_path, *arguments.split())
    assert done.returncode == 0 and "| Signum: numpy, step_inplace " in done.stdout
    rows = json.loads((tmp_path / "s.json").read_text())["rows"]
    assert all(row["bytes_per_parameter"] == 8 and row["share_of_limit"] > 0 for row in rows)
    assert list(rows[0]) == list(to.testing.Timing._fields) and (tmp_path / "s.png").stat().st_size


def test_check_takes_a_users_rule(tmp_path):
    done = command(tmp_path, "check", "--rule", "mine:Signum", "--library", "numpy")
    assert done.returncode == 0 and "numpy" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--rule mine:Other", "has no attribute 'Other'"),
        ("--json nowhere/s.json", "no file can be written"),
        ("--plot s.txt", "ends in .png"),
    ],
)
def test_the_command_refuses_before_it_times(tmp_path, arguments, message):
    done = command(tmp_path, "bench", *arguments.split())
    assert done.returncode == 2 and message in done.stderr


def test_a_rule_that_fails_everywhere_is_reported_row_by_row():
    @dataclasses.dataclass(frozen=True)
    class Diverging(to.Rule):
        lr: float = 1.0

        def update(self, xp, k, x, g, s):
            return x + float("inf")

    report = benchmark(Diverging(), [(3,)], libraries=["numpy"], **QUICK)
    assert [row.error for row in report] == ["AssertionError: its first step is not finite"] * 3


def test_a_devices_clock_runs_only_while_the_work_is_already_queued():
    held = []

    class Clocked(turns.Device):
        has_clock = True

        def hold(self, seconds):
            held.append(seconds)

        def seconds(self):
            return 7.0

    stopwatch = turns.Stopwatch(lambda: None, device=Clocked())
    for _ in range(3):
        stopwatch.run()
    assert [lap.device_seconds for lap in stopwatch.laps] == [None, 7, None]
    assert held[0] > 2 * stopwatch.laps[0].host_seconds
    assert stopwatch.median() == (*map(np.median, zip(*[lap[:2] for lap in stopwatch.laps[::2]], strict=True)), 7)
