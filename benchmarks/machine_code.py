"""Compiles a rule's CUDA kernels without a GPU, and prints what their machine code shows."""

import argparse
import io
import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from cuda.pathfinder import find_nvidia_binary_utility
from cupy.cuda import compiler, nvrtc

import trackopt
from benchmarks.papers import _common
from trackopt.__main__ import rule_case
from trackopt._engine.analysis import trace_all_segments
from trackopt._engine.traces import Untraced
from trackopt._protocol.rule import routes_of
from trackopt._state.codecs import LEAST_COMPACT, PARAMS, arithmetic_dtype, codec_for
from trackopt._state.leaves import GRADIENTS
from trackopt.backends.cuda import source
from trackopt.backends.ir.signature import Signature


class Figures(NamedTuple):
    """The last three are of the hot loop. A batch is a run of loads with no branch between them."""

    registers: int
    shared_bytes: int
    spills: int
    batches_of_loads: int
    instructions_per_value: float


def signatures(rule: trackopt.Rule, dtype: str) -> Iterator[Signature]:
    """Those of a step's kernels, for a large tensor."""
    recipe = routes_of(rule).any
    codec = codec_for(recipe, dtype, LEAST_COMPACT)
    traces = trace_all_segments(recipe, codec=codec)
    if isinstance(traces, Untraced):
        raise ValueError(f"{rule._name()} has no kernels: {traces.reason}")
    dtypes = dict.fromkeys((PARAMS, *GRADIENTS), dtype) | codec.dtypes
    for trace in traces:
        (program,) = trace.programs
        loads, stores = (
            tuple(dtypes.get(name, arithmetic_dtype(dtype)) for name in names)
            for names in (program.loads, dict(program.stores))
        )
        yield Signature(program, dtype, loads, stores)


def figures_of(signature: Signature, architecture: str = "sm_90") -> Figures:
    program = compiler._NVRTCProgram(source.multi_tensor_source(signature), method="cubin")
    log, options = io.StringIO(), (*source.OPTIONS, f"-arch={architecture}", "--ptxas-options=-v")
    if nvrtc.getVersion() >= (12, 9):
        options += ("--no-cache",)  # a cached result comes without its log
    cubin, _ = program.compile(options, log)
    registers, shared = (
        re.findall(pattern, log.getvalue()) for pattern in (r"Used (\d+) registers", r"(\d+) bytes smem")
    )
    loop = _hot_loop(_disassembled(cubin))
    loads_and_branches = "".join("L" if re.search(r"\bLDG?\b", line) else " " if "BRA" in line else "" for line in loop)
    values_per_turn = source.WIDTH * max(1, sum(map(_is_wide_load, loop)) // _n_wide_loads(signature))
    return Figures(
        registers=int(registers[0]),
        shared_bytes=sum(map(int, shared)),
        spills=sum(bool(re.search(r"\b(LDL|STL)\b", line)) for line in loop),
        batches_of_loads=len(loads_and_branches.split()),
        instructions_per_value=len(loop) / values_per_turn,
    )


def _n_wide_loads(signature: Signature) -> int:
    """For one pack of each array. A pack of float64 takes two."""
    pairs = zip(signature.loads, signature.per_block, strict=False)
    return sum(2 if dtype == "float64" else 1 for dtype, is_per_block in pairs if not is_per_block)


def _is_wide_load(line: str) -> bool:
    return "LDG" in line and "STRONG" in line  # how `__ldca` shows


def _disassembled(cubin: bytes) -> list[str]:
    """Its labels and instructions."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin + b"\0")  # CuPy drops the last byte, as if it ended a string
        command = [find_nvidia_binary_utility("nvdisasm") or "nvdisasm", "--print-code", str(path)]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return re.findall(r"^\.L_x_\d+:|(?<=\*/ {3}).*;", text, re.MULTILINE)


def _hot_loop(lines: list[str]) -> list[str]:
    """The instructions of the loop that has the most wide loads."""
    loops = []
    for end, line in enumerate(lines):
        target = re.search(r"BRA.*(\.L_x_\d+)", line)
        if target and f"{target[1]}:" in lines[:end]:
            loops.append([own for own in lines[lines.index(f"{target[1]}:") : end + 1] if own.endswith(";")])
    return max(loops, key=lambda loop: (sum(map(_is_wide_load, loop)), -len(loop)))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rule", type=rule_case, default="AdamW", help="a name of ours, or module:Name")
    parser.add_argument("--compact", action="store_true", help="wrap the rule in Compact")
    parser.add_argument("--dtype", default="bfloat16", choices=["float64", "float32", "bfloat16", "float16"])
    parser.add_argument("--architecture", default="sm_90")
    args = parser.parse_args(argv)
    rule = trackopt.Compact(args.rule[1].rule) if args.compact else args.rule[1].rule
    rows = [
        ["sums" if signature.program.sums else "update", *figures_of(signature, args.architecture)]
        for signature in signatures(rule, args.dtype)
    ]
    header = ["Kernel", "Registers", "Shared bytes", "Spills", "Batches of loads", "Instructions a value"]
    _common.print_table(header, rows)


if __name__ == "__main__":
    main()
