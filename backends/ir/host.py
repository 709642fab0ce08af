"""Writes a program on a step's numbers as a Python function on floats, which are quicker than NumPy's scalars."""

import math
from collections.abc import Callable
from contextvars import copy_context
from functools import lru_cache

import numpy as np

from trackopt.backends.ir.expressions import COMMON_EXPRESSIONS
from trackopt.backends.ir.trace import LIBM, LIBM_BINARY, Program

# The branch that a `where` drops may overflow. Running in a copy of this context is much cheaper than np.errstate.
with np.errstate(all="ignore"):
    QUIET = copy_context()

Numbers = dict[str, float]
_FROM_MATH = ("sqrt", "floor", "ceil", "pow", "copysign", "fmod")
# NumPy's last bit can differ from the C library's, and a number must not depend on whether it is one of a vector.
_FROM_NUMPY = [name for name in (*LIBM, *LIBM_BINARY) if name not in _FROM_MATH]
_EXPRESSIONS = {
    **COMMON_EXPRESSIONS,
    "abs": "abs({0})",
    "logical_and": "{0} and {1}",
    "logical_or": "{0} or {1}",
    "logical_xor": "{0} is not {1}",
    "where": "{1} if {0} else {2}",
    "sqrt": "sqrt({0})",
    **{name: name + "({0}, {1})" for name in ("pow", "copysign", "fmod")},
    **{name: "float(quietly(" + name + ", {0}))" for name in _FROM_NUMPY if name in LIBM},
    **{name: "float(quietly(" + name + ", {0}, {1}))" for name in _FROM_NUMPY if name in LIBM_BINARY},
    "floor": "copysign(floor({0}), {0})",  # Python's gives an int, which has no sign at 0
    "ceil": "copysign(ceil({0}), {0})",
}
_FUNCTIONS = {name: getattr(math, name) for name in _FROM_MATH} | {name: getattr(np, name) for name in _FROM_NUMPY}


@lru_cache(maxsize=1024)
def compile_numbers(
    program: Program, names: tuple[str, ...], flags: frozenset[str]
) -> Callable[..., Callable[[Numbers], Numbers]]:
    """A function that takes the program's constants and returns `derive`.

    `derive(k)` returns a copy of the numbers `k`, with the program's results added.
    It raises `ArithmeticError` or `ValueError` where NumPy would give inf or NaN.

    Args:
        names: The numbers that the program's first scalars are. Its other scalars are the constants.
        flags: The results that are booleans.
    """
    constants = [f"c{position}" for position in range(len(names), program.n_scalars)]
    lines = ["quietly = QUIET.copy().run"] if any(op in _FROM_NUMPY for op, *_ in program.nodes) else []
    values: list[str] = []  # the variable that holds each node
    for index, (op, *operands) in enumerate(program.nodes):
        if op == "scalar" and operands[0] >= len(names):
            values.append(f"c{operands[0]}")
            continue
        if op == "scalar":
            lines.append(f"v{index} = k[{names[operands[0]]!r}]")
        else:
            lines.append(f"v{index} = " + _EXPRESSIONS[op].format(*[values[operand] for operand in operands]))
        values.append(f"v{index}")
    lines.append("k = k.copy()")
    for name, node in program.stores:
        lines.append(f"k[{name!r}] = {values[node]} != 0" if name in flags else f"k[{name!r}] = {values[node]}")
    body = "".join(f"        {line}\n" for line in lines)
    source = (
        f"def with_constants({', '.join(constants)}):\n    def derive(k):\n{body}        return k\n    return derive"
    )
    namespace = {**_FUNCTIONS, "QUIET": QUIET}
    exec(compile(source, "<the numbers of a step>", "exec"), namespace)
    return namespace["with_constants"]
