"""Runs programs with torch's own operators, on the devices that have no kernel of ours.

torch has no foreach form of `where`, of comparisons or of operations on bits, and on MPS its foreach operators loop
over the tensors. So one foreach copy gathers each operand of many tensors into scratch memory, each node of the program
is one operator on all of that, and a foreach copy scatters each result.
"""

from collections.abc import Callable, Sequence

from trackopt.backends.arrays import Adapter, Array
from trackopt.backends.arrays.adapter import OTHER_DEVICE
from trackopt.backends.protocol import Kernel, SumValues, Task


class Foreach:
    """The compiler for torch tensors on any device. It imports torch only when it meets one."""

    name = "foreach"

    def why_unsupported(self, adapter: Adapter, arrays: Sequence[Array]) -> str | None:
        if adapter.name != "torch":
            return OTHER_DEVICE
        from trackopt.backends.arrays.torch import why_not_plain

        return why_not_plain(arrays)

    def compile(self, task: Task) -> Kernel:
        from trackopt.backends.foreach.kernel import ForeachKernel

        return ForeachKernel(task)

    def wait_for(self, sums: Sequence[Callable[[], SumValues]]) -> list[SumValues]:
        from trackopt.backends.foreach.kernel import downloaded_together

        return downloaded_together(sums)
