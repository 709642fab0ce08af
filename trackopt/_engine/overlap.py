"""Holds that a step in place writes each element once, and no gradient before it is read."""

from bisect import bisect_right
from collections.abc import Collection, Sequence
from itertools import pairwise

from trackopt._engine.fused import Fused, Plan, PlanCache
from trackopt._state.leaves import GRADIENTS, Leaves
from trackopt.backends.arrays.layout import overlapping_pairs

Part = tuple[Fused, Collection[int]]  # a job's arrays, and its idle rows


def located(leaves: Leaves) -> Fused | None:
    """Arrays that no kernel serves, with their addresses. Those that have none are checked by identity."""
    adapter, arrays = leaves.adapter, leaves.arrays()
    if adapter.has_addresses(arrays):
        return Fused(Plan(leaves, True), leaves, arrays, adapter.addresses(arrays))
    seen: dict[int, tuple[str, int]] = {}
    for cell, array in zip(leaves.cells(), arrays, strict=True):
        if cell[0] not in GRADIENTS and seen.setdefault(id(array), cell) != cell:
            raise _refusal(leaves.label(*seen[id(array)]), leaves.label(*cell))
    return None


def gradients_at_risk(parts: Sequence[Part], cache: PlanCache) -> bool:
    """Raise if written arrays overlap, and say whether a gradient lies among them."""
    written = [(part.plan, part.addresses[: part.plan.n_written]) for part, _ in parts]
    seen, edges = cache.overlap
    if written != seen:
        edges = _edges([part for part, _ in parts])
        cache.overlap = (written, edges)
    return any(reads_written(part.plan, part.addresses, edges, idle) for part, idle in parts)


def reads_written(plan: Plan, addresses: list[int], edges: list[int], idle: Collection[int] = ()) -> bool:
    for place in range(plan.n_written, len(addresses)):
        address, (first, end) = addresses[place], plan.extents[place]
        after = bisect_right(edges, address + first)
        if (after % 2 or edges[after] < address + end) and end > first and plan.cells[place][1] not in idle:
            return True
    return False


def _edges(parts: Sequence[Fused]) -> list[int]:
    """Where written memory starts and ends, in turn, and a last start beyond every address."""
    spans = sorted(
        (at + first, at + end)
        for part in parts
        for at, (first, end) in zip(part.addresses[: part.plan.n_written], part.plan.extents, strict=False)
        if end > first
    )
    for part in parts:
        for place in part.plan.repeating:
            raise ValueError(f"{_label(part, place)} is a view that repeats elements; copy it first")
    if any(later[0] < earlier[1] for earlier, later in pairwise(spans)):  # they may only be interleaved
        owners = [(part, place) for part in parts for place in range(part.plan.n_written)]
        layouts = [part.plan.layouts[place] for part, place in owners]
        for a, b in overlapping_pairs(layouts, [part.addresses[place] for part, place in owners]):
            raise _refusal(_label(*owners[a]), _label(*owners[b]))
    edges: list[int] = []
    for first, end in spans:
        if edges and first <= edges[-1]:
            edges[-1] = max(edges[-1], end)
        else:
            edges += [first, end]
    return [*edges, 2**64]


def _label(part: Fused, place: int) -> str:
    return part.leaves.label(*part.plan.cells[place])


def _refusal(first: str, second: str) -> ValueError:
    return ValueError(
        f"{first} and {second} share memory, so an in-place step would write it twice; "
        "list a tied weight once, with the sum of its gradients"
    )
