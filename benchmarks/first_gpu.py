"""All that a first GPU needs, in ten minutes and one report: `python -m benchmarks.first_gpu`.

It runs from a checkout that is not installed, needs no network, and goes on past a failure.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from itertools import repeat
from pathlib import Path

ROOT = Path(__file__).parents[1]
# They need pytest and the array libraries, and none of the peers that the other tests compare with.
TESTS = [
    "tests/cuda",
    "tests/protocol",
    *(f"tests/engine/test_{name}.py" for name in ("kernels", "passes", "bad_input")),
]
PACKAGES = {  # by the name that it is imported with
    "numpy": "numpy",
    "array_api_compat": "array-api-compat",
    "array_api_strict": "array-api-strict",
    "llvmlite": "llvmlite",
    "tqdm": "tqdm",
    "cupy": "CuPy",
    "torch": "torch",
    "pytest": "pytest",
}


def stages(on_host: bool) -> list[tuple[int, dict[str, list[str]]]]:
    """Each stage's time limit in seconds, and the commands of the parts that run side by side in it."""
    if on_host:
        module = ["-m", "tests.cuda.host", "trackopt"]
        libraries = ["--library", "cupy"]
        loads = ["--shapes", "64x64", "1000"]
    else:
        module = ["-m", "trackopt"]
        libraries = ["--library", "cupy", "torch-cuda"]
        loads = ["--load", "flat", "GPT-2", "2,000 tensors", "10 values"]
    selection = ["-k", "cupy or cuda", "--continue-on-collection-errors", "-p", "no:cacheprovider"]
    pytest = [sys.executable, "-m", "pytest", *selection, "--quiet", "--tb=short", "-rfE"]
    checks = {  # they mostly wait for NVRTC
        "Self-check": [sys.executable, *module, "check", *libraries],
        "Tests": [*pytest, *TESTS],
    }
    if not on_host and (sanitizer := shutil.which("compute-sanitizer")):
        edges = ["tests/cuda/test_kernels.py", "-k", "sizes_round or alignment or negative or Compact"]
        for tool in ("memcheck", "racecheck"):
            checks[f"compute-sanitizer, {tool}"] = [sanitizer, f"--tool={tool}", "--error-exitcode=1", *pytest, *edges]
    steps = [sys.executable, "-m", "benchmarks.gpu_steps", *(["--device=cpu", "--shrink=16"] if on_host else [])]
    benchmark = [sys.executable, *module, "bench", *libraries, *loads]
    return [(330, checks), (100, {"Steps beside torch's": steps}), (150, {"Benchmark": benchmark})]


def run(command: list[str], limit: int) -> tuple[str, str]:
    environment = {**os.environ, "PYTHONUNBUFFERED": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    start = time.monotonic()
    try:
        done = subprocess.run(
            command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=limit
        )
    except subprocess.TimeoutExpired as late:
        return f"STOPPED after {limit} s", (late.stdout or b"").decode(errors="replace")
    outcome = f"FAILED with status {done.returncode}" if done.returncode else "passed"
    return f"{outcome} in {time.monotonic() - start:.0f} s", done.stdout.decode(errors="replace")


def main(argv: list[str] | None = None) -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("results/first-gpu.md"))
    parser.add_argument("--on-host", action="store_true", help="rehearse without a GPU, on CuPy over host memory")
    arguments, outcomes = parser.parse_args(argv), []
    if missing := [name for module, name in PACKAGES.items() if find_spec(module) is None]:
        print(f"Nothing was run. Install {', '.join(missing)} first.")
        return False
    if not (arguments.on_host or shutil.which("compute-sanitizer")):
        print("compute-sanitizer is not installed, and is left out.")
    arguments.report.parent.mkdir(parents=True, exist_ok=True)
    with arguments.report.open("w") as report:
        report.write(f"# trackopt on {'the host, as a rehearsal' if arguments.on_host else 'a GPU'}\n")
        for limit, parts in stages(arguments.on_host):
            print(f"Running: {', '.join(parts)}", flush=True)
            with ThreadPoolExecutor() as pool:
                for name, (outcome, output) in zip(parts, pool.map(run, parts.values(), repeat(limit)), strict=True):
                    print(f"{name}: {outcome}", flush=True)
                    outcomes.append(outcome)
                    print(f"\n## {name}: {outcome}\n\n```\n{output.strip()}\n```", file=report, flush=True)
    print(f"Wrote {arguments.report}")
    return all(outcome.startswith("passed") for outcome in outcomes)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
