"""Checks that a step in place writes each element once, and overwrites no gradient before reading it."""

from array import array
from collections.abc import Callable, Collection, Sequence
from itertools import pairwise
from typing import NamedTuple

from trackopt._engine.plan import Plan
from trackopt._state.leaves import GRADIENTS, Leaves
from trackopt.backends.arrays.layout import overlapping_pairs
from trackopt.backends.cpu import intervals

_NULL = bytes(8)


class Located(NamedTuple):
    """One job's arrays in memory."""

    leaves: Leaves
    plan: Plan
    addresses: bytes

    @property
    def written(self) -> bytes:
        return self.addresses[: 8 * self.plan.n_written]

    def label(self, place: int) -> str:
        return self.leaves.label(*self.plan.cells[place])


def _numbers(addresses: bytes) -> Sequence[int]:
    return memoryview(addresses).cast("Q")


def located(leaves: Leaves) -> Located | None:
    """Arrays that no kernel serves, with their addresses. Those that have none are checked by identity."""
    adapter, arrays = leaves.adapter, leaves.arrays()
    if adapter.has_addresses(arrays):
        return Located(leaves, Plan(leaves), array("Q", adapter.addresses(arrays)).tobytes())
    seen: dict[int, tuple[str, int]] = {}
    for cell, each in zip(leaves.cells(), arrays, strict=True):
        if cell[0] not in GRADIENTS and seen.setdefault(id(each), cell) != cell:
            raise _refusal(leaves.label(*seen[id(each)]), leaves.label(*cell))
    return None


def has_null_address(plan: Plan, addresses: bytes) -> bool:
    return _NULL in addresses and bool(places_without_memory(plan, addresses))


def places_without_memory(plan: Plan, addresses: bytes) -> list[int]:
    return [place for place, address in enumerate(_numbers(addresses)) if not address and plan.layouts[place].size]


class WrittenMemory:
    """What a step in place writes. Making it raises if two of those arrays overlap.

    Attributes:
        edges: Where written memory starts and ends, in turn, and a last start beyond every address.
    """

    def __init__(self, jobs: Sequence[Located]) -> None:
        self.plans, self.written = [job.plan for job in jobs], [job.written for job in jobs]
        spans = sorted(
            (address + first, address + end)
            for job in jobs
            for address, (first, end) in zip(_numbers(job.written), job.plan.extents, strict=False)
            if end > first
        )
        _refuse_repeated_elements(jobs)
        if any(later[0] < earlier[1] for earlier, later in pairwise(spans)):  # they may only be interleaved
            _refuse_shared_elements(jobs)
        self.edges = array("q")
        for first, end in spans:
            if self.edges and first <= self.edges[-1]:
                self.edges[-1] = max(self.edges[-1], end)
            else:
                self.edges.extend((first, end))
        self.edges.append(2**63 - 1)
        self.finders = [self._finder(plan, idle=()) for plan in self.plans]

    def is_that_of(self, jobs: Sequence[Located]) -> bool:
        return self.plans == [job.plan for job in jobs] and self.written == [job.written for job in jobs]

    def is_safe_for(self, job: int, addresses: bytes, idle: Collection[int]) -> bool:
        """Whether a job's arrays write this memory, and none of their gradients lies in it."""
        if not addresses.startswith(self.written[job]):
            return False
        find = self._finder(self.plans[job], idle) if idle else self.finders[job]
        return find(addresses) is None

    def _finder(self, plan: Plan, idle: Collection[int]) -> Callable[[bytes], object]:
        return intervals.finder(self.edges, b"".join([own for row, own in plan.gradient_extents if row not in idle]))


def _refuse_repeated_elements(jobs: Sequence[Located]) -> None:
    for job in jobs:
        if job.plan.repeating:
            raise ValueError(f"{job.label(job.plan.repeating[0])} is a view that repeats elements; copy it first")


def _refuse_shared_elements(jobs: Sequence[Located]) -> None:
    owners = [(job, place) for job in jobs for place in range(job.plan.n_written)]
    layouts = [job.plan.layouts[place] for job, place in owners]
    for pair in overlapping_pairs(layouts, [address for job in jobs for address in _numbers(job.written)]):
        (first, first_place), (second, second_place) = owners[pair[0]], owners[pair[1]]
        raise _refusal(first.label(first_place), second.label(second_place))


def _refusal(first: str, second: str) -> ValueError:
    return ValueError(
        f"{first} and {second} share memory, so an in-place step would write it twice; "
        "list a tied weight once, with the sum of its gradients"
    )
