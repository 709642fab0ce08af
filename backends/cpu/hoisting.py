"""Evaluates a float64 program through a nest of loops, each node as far out as its inputs allow."""

from collections.abc import Mapping

from trackopt.backends.cpu.builder import DOUBLE, Value
from trackopt.backends.cpu.lowering import lower
from trackopt.backends.ir.trace import LEAVES, REDUCTIONS, Program


class Evaluation:
    """The nodes of a program that have been computed, by their position.

    Each depth of a nest extends the evaluation of the depth outside it, which stays as it was. A divisor that is
    known before its dividend is inverted at once, so that the inner loop only multiplies.
    """

    def __init__(self, program: Program) -> None:
        self.program = program
        self._values: dict[int, Value] = {}
        self._inverse_divisors: dict[int, Value] = {}  # by the position of the division

    def __getitem__(self, position: int) -> Value:
        return self._values[position]

    def with_scalars(self, scalars: Mapping[int, Value]) -> "Evaluation":
        return self.with_inputs(scalars, {})

    def with_loads(self, loads: Mapping[str, Value]) -> "Evaluation":
        return self.with_inputs({}, loads)

    def with_inputs(self, scalars: Mapping[int, Value], loads: Mapping[str, Value]) -> "Evaluation":
        given = {}
        for position, node in enumerate(self.program.nodes):
            if node[0] == "scalar" and node[1] in scalars:
                given[position] = scalars[node[1]]
            elif node[0] == "load" and node[1] in loads:
                given[position] = loads[node[1]]
        return self.with_nodes(given)

    def with_nodes(self, given: Mapping[int, Value]) -> "Evaluation":
        """Write the code for all that these nodes decide. A reduction is never computed: it must be given."""
        extended = Evaluation(self.program)
        extended._values = {**given, **self._values}
        extended._inverse_divisors = dict(self._inverse_divisors)
        for position, (op, *operands) in enumerate(self.program.nodes):
            if position not in extended._values and op not in LEAVES and op not in REDUCTIONS:
                extended._compute_if_ready(position, op, operands)
        return extended

    def _compute_if_ready(self, position: int, op: str, operands: list[int]) -> None:
        values = self._values
        if position in self._inverse_divisors:
            if operands[0] in values:
                values[position] = values[operands[0]] * self._inverse_divisors[position]
        elif all(operand in values for operand in operands):
            values[position] = lower(op, [values[operand] for operand in operands], DOUBLE)
        elif op == "divide" and operands[1] in values:
            divisor = values[operands[1]]
            self._inverse_divisors[position] = divisor.builder.constant(1.0, DOUBLE) / divisor
