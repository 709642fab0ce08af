"""Every example in the README and the manual runs."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from trackopt.testing import missing_libraries

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "docs" / "examples"


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def output(*arguments, cwd):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True, timeout=500
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "page", [p for p in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if blocks(p)], ids=lambda p: p.name
)
def test_page(page, tmp_path, monkeypatch):
    """The blocks hold their own assertions."""
    monkeypatch.chdir(tmp_path)
    names = {"__name__": __name__}
    for block in blocks(page):
        exec(compile(block, str(page), "exec"), names)
    assert "trackopt" in names


def test_the_demo(tmp_path):
    printed = output(EXAMPLES / "digits.py", cwd=tmp_path)
    assert "Path: llvm" in printed
    assert float(re.search(r"([\d.]+)% of 450 held-out", printed)[1]) >= 96


@pytest.mark.slow  # it downloads a model
@pytest.mark.parametrize("options", [[], ["--compact"]], ids=["float32", "compact"])
def test_fine_tuning_lowers_the_loss(tmp_path, options):
    (tmp_path / "my.txt").write_text("Gradient tracking follows the café's owl.\r\n" * 20, encoding="utf-8-sig")
    printed = output(EXAMPLES / "finetune_gpt2.py", "my.txt", "--steps=2", "--block=8", *options, cwd=tmp_path)
    before, after = map(float, re.search(r"([\d.]+) before, ([\d.]+) after", printed).groups())
    assert after < before


@pytest.mark.slow
def test_fine_tuning_needs_a_token_to_predict(tmp_path):
    with pytest.raises(AssertionError, match="--block must be at least 2"):
        output(EXAMPLES / "finetune_gpt2.py", __file__, "--block=1", cwd=tmp_path)


@pytest.mark.slow
def test_torchrun(tmp_path):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    printed = output(*launcher, EXAMPLES / "distributed.py", cwd=tmp_path)
    assert [float(distance) < 1e-3 for distance in re.findall(r"ends (\S+) from", printed)] == [True, True]
    assert "sent 256 bytes a step" in printed


@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_the_readmes_lines_run_on_other_libraries(name):
    if name in missing_libraries():
        pytest.skip(f"{name}: {missing_libraries()[name]}")
    names = {}
    exec(blocks(ROOT / "README.md")[0].replace("import numpy as xp", f"import {name} as xp"), names)
    assert abs(names["params"]["w"] - 1).max() < 1e-5
