"""The package works from outside the checkout, as a wheel and from a git URL."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
STEP = """
import sys, numpy as np, trackopt, trackopt.testing
assert trackopt.__file__.startswith(sys.prefix), trackopt.__file__
opt, x = trackopt.AdaTrack(0.1), np.ones(3)
print(opt.backend(x), *opt.step(opt.init(x), x, x)[1].round(6))
"""
MINE = """
import dataclasses, namespaces, trackopt

__getattr__ = namespaces.namespace("mine").__getattr__

@dataclasses.dataclass(frozen=True)
class Signum(trackopt.Rule):
    lr: float = 1e-3
    slots = ("m",)

    def update(self, xp, k, x, g, s):
        s.m = 0.9 * s.m + 0.1 * g
        return x - k.lr * xp.sign(s.m)
"""


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def checkout(tmp_path):
    """The working tree as git gives it where there are no symbolic links: the link is a file with its target."""
    folder = tmp_path / "checkout"
    for name in ("trackopt", "backends"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__", "backends"))
    (folder / "trackopt" / "backends").write_text("../backends")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    return folder


def steps_after_installing(requirement, folder):
    python = folder / "venv" / "bin" / "python"
    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=folder)
    run(sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-compile", requirement, cwd=folder)
    return run(python, "-c", STEP, cwd=folder).split() == ["llvm", "0.8", "0.8", "0.8"]


def test_a_wheel(checkout, tmp_path):
    run(sys.executable, "-m", "build", "--outdir", tmp_path, cwd=checkout)
    (wheel,) = tmp_path.glob("*.whl")
    names = set(zipfile.ZipFile(wheel).namelist())
    assert {
        "trackopt/py.typed",
        "trackopt/backends/cpu/kernels.py",
        "trackopt/torch/_named.pyi",
        "trackopt/torch/__init__.py",
    } <= names
    assert all(name.startswith("trackopt") for name in names)
    assert steps_after_installing(wheel, tmp_path)
    assert_commands_take_a_new_rule_and_library(tmp_path)


def assert_commands_take_a_new_rule_and_library(folder):
    shutil.copy(ROOT / "tests" / "support" / "namespaces.py", folder)
    (folder / "mine.py").write_text(MINE)
    python, options = folder / "venv" / "bin" / "python", ["--rule", "mine:Signum", "--library", "mine", "numpy"]
    assert "All that ran agree" in run(python, "-m", "trackopt", "check", *options, cwd=folder)
    assert "Signum was quickest" in run(python, "-m", "trackopt", "bench", *options, "--shapes", "100", cwd=folder)


def test_a_git_url(checkout, tmp_path):
    link = checkout / "trackopt" / "backends"
    link.unlink()
    link.symlink_to("../backends")
    for command in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-mtest"],
    ):
        run("git", *command, cwd=checkout)
    assert steps_after_installing(f"git+{checkout.as_uri()}", tmp_path)
