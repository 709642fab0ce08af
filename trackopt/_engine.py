"""One step, for every front: check, choose a path, sum, and stage the update. Writing comes last."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from trackopt import _element, _fused, _leaves, _scalars
from trackopt._fused import Fused, Plan
from trackopt._leaves import GRADIENTS, PARAMS, RESIDUAL, Columns, Leaves
from trackopt._reference import Reference, Row, committing, each_row, map_rows
from trackopt._scalars import Scope

if TYPE_CHECKING:
    from trackopt._rule import Rule

Totals = dict[str, Any]  # each sum as a vector, with an entry for each leaf


class Runner(Protocol):
    """`varied` says that some numbers in `k` are vectors, with an entry for each leaf."""

    def sums(self, k: Scope, varied: bool) -> Callable[[], Totals]:
        """Start the sums, and return a function that waits for them."""

    def stage(self, k: Scope, varied: bool) -> Callable[[], Columns]:
        """Do all that can fail. The function returned writes in place, or gives the new columns."""


class PlanCache:
    """Keeps the plan of the last step."""

    plan: Plan | None = None


class Job(NamedTuple):
    """A step of leaves that share their hyperparameters."""

    rule: "Rule"
    leaves: Leaves
    runner: Runner
    k: Scope
    varied: bool = False


def prepare(rule: "Rule", leaves: Leaves, inplace: bool, cache: PlanCache | None) -> Runner:
    """Check the arrays and choose their path. Without a cache it is the reference."""
    leaves.adapter.refuse_capture()
    return Staged(rule, leaves, inplace, cache) if rule.staged else _elementwise(rule, leaves, inplace, cache)


def planned(rule: "Rule", leaves: Leaves, inplace: bool, cache: PlanCache) -> Fused | None:
    """The short way: the last step's kernels, if these arrays would pass the same checks."""
    plan, adapter = cache.plan, leaves.adapter
    if plan is None or plan.inplace != inplace or plan.obstacle or rule._traces.obstacle:
        return None
    arrays = leaves.arrays()
    if adapter.passing_obstacle(arrays, inplace) or plan.columns != [*leaves.columns]:
        return None
    adapter.refuse_capture()
    addresses = plan.addresses_of(arrays)
    return None if addresses is None else _launchable(rule, leaves, arrays, addresses, plan)


def _elementwise(rule: "Rule", leaves: Leaves, inplace: bool, cache: PlanCache | None) -> Runner:
    adapter, arrays = leaves.adapter, leaves.arrays()
    if cache is not None and not adapter.passing_obstacle(arrays, inplace) and not rule._traces.obstacle:
        fused = planned(rule, leaves, inplace, cache)
        if fused:
            return fused
        cache.plan = plan = Plan(rule, leaves, inplace)
        if not plan.obstacle:
            return _launchable(rule, leaves, arrays, adapter.addresses(arrays), plan)
    _check(rule, leaves, inplace)
    return Reference(rule, leaves, inplace)


def _launchable(rule: "Rule", leaves: Leaves, arrays: list[Any], addresses: list[int], plan: Plan) -> Fused:
    fused = Fused(rule._traces, leaves, arrays, addresses, plan)
    if (0 in addresses and fused.has_virtual_zeros()) or (
        plan.guard and plan.guard.gradients_at_risk(leaves, addresses)
    ):
        leaves = _fused.with_copied_gradients(leaves)
        arrays = leaves.arrays()
        return _launchable(rule, leaves, arrays, leaves.adapter.addresses(arrays), Plan(rule, leaves, plan.inplace))
    return fused


def _check(rule: "Rule", leaves: Leaves, inplace: bool) -> None:
    _leaves.check(rule, leaves, inplace)
    if inplace:
        _leaves.check_unshared(leaves)


def settle(jobs: Sequence[Job], across_shards: Callable[[list[Totals]], None] | None = None) -> list[Job]:
    """The jobs, with their sums in `k`. A global sum runs over all of them."""
    pending = [job.runner.sums(job.k, job.varied) for job in jobs]
    totals = [wait() for wait in pending]
    if across_shards:
        across_shards(totals)
    per_tensor = jobs[0].rule.sums_over == "tensor"
    if not per_tensor:
        totals = [{name: sum(part[name].sum() for part in totals) for name in totals[0]}] * len(jobs)
    settled = []
    for job, own in zip(jobs, totals, strict=True):
        k = _scalars.settled(job.rule, job.leaves.adapter, job.k, own)
        if not job.varied and any(getattr(v, "ndim", 0) for v in _scalars.carried_from(job.rule, k).values()):
            raise TypeError(f"{type(job.rule).__name__} carries a number for each tensor; keep that in a slot")
        settled.append(job._replace(k=k, varied=job.varied or per_tensor))
    return settled


class Staged:
    """A pure elementwise step between a rule's `before` and `after`, which work on whole arrays."""

    def __init__(self, rule: "Rule", leaves: Leaves, inplace: bool, cache: PlanCache | None) -> None:
        _check(rule, leaves, inplace)
        self.rule, self.leaves, self.inplace = rule, leaves, inplace
        rows = each_row(leaves, lambda row: {**row.values, PARAMS: row.position()}, inplace)
        self.wide = {name: [row[name] for row in rows] for name in leaves.columns if name != RESIDUAL}
        with self._context():
            inner = leaves._replace(columns={**self.wide, **rule.before(leaves.adapter.xp, self.wide)})
            self.inner = _elementwise(rule, inner, False, cache)

    def _context(self) -> Any:
        return self.leaves.adapter.context(self.leaves.columns[PARAMS][0], self.inplace)

    def sums(self, k: Scope, varied: bool) -> Callable[[], Totals]:
        with self._context():
            return self.inner.sums(k, varied)

    def stage(self, k: Scope, varied: bool) -> Callable[[], Columns]:
        with self._context():
            stepped = self.inner.stage(k, varied)()
            stepped = {**stepped, **self.rule.after(self.leaves.adapter.xp, self.wide, stepped)}

        def narrow(row: Row) -> dict[str, Any]:
            new = {name: column[row.index] for name, column in stepped.items() if name not in GRADIENTS}
            return {**new, **_element.split(new[PARAMS], RESIDUAL in row.values, row.round_half)}

        return committing(self.leaves, map_rows(self.leaves, narrow, self.inplace), self.inplace)
