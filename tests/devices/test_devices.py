"""Devices without float64."""

import subprocess
import sys
from pathlib import Path

import array_api_strict as strict
import numpy as np
import pytest

import trackopt as to
from tests.support.backend import values


@pytest.mark.slow
def test_on_a_stand_in_for_a_gpu():
    command = [sys.executable, "-m", "pytest", "--quiet", "--tb=short", "-p", "no:cacheprovider"]
    done = subprocess.run([*command, Path(__file__).with_name("on_stand_in.py")], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.skipif(strict.__version__ < "2.6", reason="it has no such device")
@pytest.mark.parametrize("rule", [to.Guarded(to.AdamW(), 1.0), to.AutoBayes(0.1), to.Adafactor()], ids=str)
def test_sums_and_clipping_in_another_library(rule):
    start = np.arange(6, dtype=np.float32).reshape(2, 3)
    x = strict.asarray(start, device=strict.Device("no_float64"))
    found = rule.step(rule.init(x), x, to.clip_by_global_norm(x, 5.0))[1]
    np.testing.assert_allclose(
        values(found), rule.step(rule.init(start), start, to.clip_by_global_norm(start, 5.0))[1], 1e-6
    )
