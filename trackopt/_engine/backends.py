"""The back ends, and which of them serves each parameter."""

from trackopt._engine.kernels import Kernels
from trackopt._engine.reference import REFERENCE
from trackopt._engine.run import Backend, CompiledPlan
from trackopt._state.codecs import PARAMS
from trackopt._state.leaves import Leaves
from trackopt.backends.arrays import Adapter, Array
from trackopt.backends.arrays.adapter import OTHER_DEVICE
from trackopt.backends.cpu.kernels import Llvm
from trackopt.backends.cuda import Cuda
from trackopt.backends.foreach import Foreach

# The first that supports a device's arrays gets them. The reference supports all, so it stays last.
BACKENDS: list[Backend] = [Kernels(Llvm()), Kernels(Cuda()), Kernels(Foreach()), REFERENCE]


def backend_for(adapter: Adapter, arrays: list[Array]) -> Backend:
    """For arrays on one device."""
    return next(backend for backend in BACKENDS if backend.why_unsupported(adapter, arrays) is None)


def why_no_kernel(adapter: Adapter, arrays: list[Array]) -> str | None:
    """Why the reference has to serve these arrays, which lie on one device."""
    if backend_for(adapter, arrays) is not REFERENCE:
        return None
    reasons = [backend.why_unsupported(adapter, arrays) for backend in BACKENDS]
    return "; ".join(dict.fromkeys(reason for reason in reasons if reason and reason != OTHER_DEVICE)) or OTHER_DEVICE


def rows_by_device(adapter: Adapter, params: list[Array]) -> list[list[int]]:
    rows: dict[str, list[int]] = {}
    for row, x in enumerate(params):
        rows.setdefault(str(adapter.device(x)), []).append(row)
    return list(rows.values())


def compiled_plan_for(leaves: Leaves, inplace: bool) -> CompiledPlan | None:
    """For checked arrays. There is none if the reference has to serve any of them, since it then serves all."""
    if leaves.adapter.why_traced(leaves.arrays(), inplace):
        return None
    chosen = []
    for rows in rows_by_device(leaves.adapter, leaves.columns[PARAMS]):
        arrays = [column[row] for column in leaves.columns.values() for row in rows if column[row] is not None]
        chosen.append((backend_for(leaves.adapter, arrays), rows))
    if any(backend is REFERENCE for backend, _ in chosen):
        return None
    return CompiledPlan(leaves, inplace, chosen)


def addresses_if_planned(
    compiled: CompiledPlan | None, leaves: Leaves, arrays: list[Array], inplace: bool
) -> bytes | None:
    """The addresses of the leaves' arrays, if they would pass the same checks as those of an earlier plan."""
    if compiled is None or compiled.inplace != inplace or compiled.plan.columns != [*leaves.columns]:
        return None
    return None if leaves.adapter.why_traced(arrays, inplace) else compiled.read_addresses(arrays)
