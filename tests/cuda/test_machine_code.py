"""What only the machine code shows: registers, spills and shared memory."""

from dataclasses import dataclass

import cupy
import numpy as np
import pytest
from cuda.pathfinder import find_nvidia_binary_utility

import trackopt as to
from benchmarks import machine_code
from trackopt.backends import cuda

pytestmark = pytest.mark.skipif(not find_nvidia_binary_utility("nvdisasm"), reason="nvdisasm is not installed")


@dataclass(frozen=True)
class ManySums(to.Rule):
    lr: float = 1e-4

    @property
    def passes(self):
        return to.Sums(self.sums, "all"), to.Update(self.update)

    def sums(self, xp, k, x, g, s):
        return {f"sum{i}": (g + i, x) for i in range(25)}

    def update(self, xp, k, x, g, s):
        return x - k.lr * g * sum(i * getattr(k, f"sum{i}") for i in range(25))


@pytest.mark.parametrize("rule", [to.AdamW(), to.AdaTrack()], ids=lambda rule: rule._name())
def test_the_compact_kernel_is_lean(rule):
    (figures,) = map(machine_code.figures_of, machine_code.signatures(to.Compact(rule), "bfloat16"))
    assert figures.registers <= 64 and figures.spills == 0 and figures.batches_of_loads == 1
    assert 50 < figures.instructions_per_value <= 135


def test_many_sums_fit_in_shared_memory():
    rule, (x, g) = ManySums(), np.random.default_rng(0).normal(size=(2, 3000))
    sums, _ = machine_code.signatures(rule, "float64")
    assert machine_code.figures_of(sums).shared_bytes == 2048
    _, found = rule.step(rule.init(cupy.asarray(x)), cupy.asarray(x), cupy.asarray(g))
    np.testing.assert_allclose(found.get(), rule.step_reference(rule.init(x), x, g)[1], rtol=1e-10)


def test_the_command(capsys):
    machine_code.main(["--rule", "Guarded", "--dtype", "float32"])
    assert [line.split()[1] for line in capsys.readouterr().out.splitlines()[-2:]] == ["sums", "update"]


def test_rocm_gets_no_kernel(monkeypatch):
    monkeypatch.setattr(cupy.cuda.runtime, "is_hip", True)
    assert "ROCm" in cuda.why_unusable.__wrapped__(0)
