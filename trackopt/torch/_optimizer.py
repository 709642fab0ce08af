"""The `torch.optim.Optimizer` that serves any rule. It holds no maths."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import cache, partial
from math import prod
from operator import attrgetter
from types import NoneType
from typing import Any, Self, overload

import numpy as np
import torch
from torch import Tensor
from torch._C._autograd import _profiler_enabled
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.optim.optimizer import ParamsT, _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from trackopt import _driver, _engine, _leaves, _slots
from trackopt._leaves import PARAMS, Leaves
from trackopt._rule import Rule
from trackopt._state import State
from trackopt._tree import Tree
from trackopt.backends.adapter import is_array
from trackopt.backends.torch_adapter import TORCH
from trackopt.torch import _checkpoint, _closure, _functional, _options, _query_point, _views
from trackopt.torch._closure import Closure, Gradients
from trackopt.torch._entries import Given
from trackopt.torch._group import Group

_grad = attrgetter("grad")


class Optimizer(torch.optim.Optimizer):
    """Steps a model with any `trackopt.Rule`, yours too, on the fused kernels.

    The rule's numeric hyperparameters become entries of `param_groups`, where groups and schedulers can
    change them.

    Args:
        params: Parameters, named parameters or groups, as for any torch optimizer.
        rule: The rule, with the default hyperparameters.
        module: For rules of two gradients: the model, whose buffers must count a batch once. Without it,
            the modules that a closure runs are found by a global forward hook.
    """

    def __init__(self, params: ParamsT, rule: Rule, *, module: torch.nn.Module | None = None) -> None:
        self._construct(params, rule, module, unset=())

    def _construct(self, params: ParamsT, rule: Rule, module: torch.nn.Module | None, unset: Sequence[str]) -> None:
        """`unset` names options that each group derives for itself, such as AdaBound's `base_lr`."""
        if not isinstance(rule, Rule):
            raise TypeError(f"rule must be a rule such as trackopt.AdaTrack(), not {rule!r}")
        if rule.second_gradient == "table":
            raise TypeError(f"{type(rule).__name__} needs a table of gradients: use trackopt.minimize")
        defaults = _options.options_of(rule)
        if callable(defaults["lr"]):
            raise TypeError("in torch, lr is a number or a tensor; for a function use lr_scheduler.LambdaLR")
        rule._check_purity(TORCH)
        self.rule, self.module = rule, module
        super().__init__(params, defaults | {name: None for name in unset if name in defaults})
        self._reset_caches()
        self._admit_groups()

    def _reset_caches(self) -> None:
        self._groups: list[Group] = []
        self._passes = _closure.Passes()
        self._unshared: list[int] = []
        self._is_paired = bool(self.rule.second_gradient)
        # Rules that couple parameters step them all together, reading a missing gradient as zero.
        self._in_lockstep = self.rule.sums_over == "all" or self.rule.staged

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "rule": self.rule, "module": self.module}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._reset_caches()

    # Groups and their state

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters. Rules that couple all parameters refuse this after their first step."""
        if not hasattr(self, "_groups"):  # under construction
            super().add_param_group(param_group)
            return
        if self._in_lockstep and any(int(entry.get("step", 0)) for entry in self.state.values()):
            raise RuntimeError(f"{self._name} couples all parameters, so it takes no new group after its first step")
        self._require_training("add_param_group()")
        super().add_param_group(param_group)
        try:
            self._admit_groups()
        except Exception:
            for param in self.param_groups.pop()["params"]:
                self.state.pop(param, None)
            raise

    def _admit_groups(self) -> None:
        size = sum(prod(_views.real_shape(p)) for p in self._trainable() if not torch.nn.parameter.is_lazy(p))
        for options in self.param_groups:
            if options["lr"] is None:
                options["default_lr"] = True
            if options.get("default_lr"):
                options["lr"] = self.rule.learning_rate(0, size)
            for key, value in _checkpoint.bookkeeping(self.rule).items():
                options.setdefault(key, value)
        # Now and not at the first step, or torch.distributed.checkpoint would take a step to make the state.
        for group in self._aligned_groups():
            for key, value in _options.options_of(group.rule).items():
                if group.options[key] is None:
                    group.options[key] = value

    def _followed_groups(self) -> list[Group]:
        if len(self._groups) != len(self.param_groups):
            self._groups = [Group(self.rule, number) for number in range(len(self.param_groups))]
        for group in self._groups:
            group.follow(self.param_groups[group.number])
        return self._groups

    def _aligned_groups(self) -> list[Group]:
        groups, given = self._followed_groups(), self._given()
        for group in groups:
            group.align(self.state, given)
        return groups

    def _trainable(self) -> list[Tensor]:
        return list(dict.fromkeys(p for options in self.param_groups for p in options["params"] if p.requires_grad))

    def _given(self) -> Given:
        """For each parameter, the slots that array hyperparameters fill."""
        if type(self.rule).initial_arrays is Rule.initial_arrays:
            return _nothing_given

        @cache
        def by_param() -> dict[Tensor, dict[str, list[np.ndarray]]]:
            params = self._trainable()
            shapes = list(map(_views.real_shape, params))
            arrays = self.rule.initial_arrays(shapes, partial(self._match, params))
            if arrays and any(map(_views.is_distributed, params)):
                raise ValueError(f"{self._name} takes no arrays as hyperparameters for DTensor parameters")
            return {p: {name: [column[i]] for name, column in arrays.items()} for i, p in enumerate(params)}

        return lambda param: by_param().get(param, {})

    def _match(self, params: list[Tensor], tree: Tree, name: str) -> list[np.ndarray]:
        """A hyperparameter's arrays: a list in the order of the parameters, or a dict by their names."""
        names = {p: path for group in self._groups for p, path in zip(group.params, group.paths, strict=True)}
        paths = [names[p] if isinstance(tree, Mapping) else f"/{i}" for i, p in enumerate(params)]
        leaves = Leaves(TORCH, paths, {PARAMS: list(map(_views.local, params))})
        return _driver.matcher(leaves)([tree] if is_array(tree) else tree, name)

    @property
    def _name(self) -> str:
        return _options.describe(self.rule)

    # Stepping

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], Any]) -> Any: ...
    def step(self, closure: Closure | None = None) -> Any:
        """Take one step, and return the closure's result.

        A rule of two gradients needs the closure, and calls it twice. It must compute the loss of one and the
        same batch, call `backward()` and return the loss.
        """
        # torch's wrapper for hooks and the profiler costs as much as half of a small step, and so does its
        # guard against compilation. Each is paid for only when it has something to do.
        if torch.compiler.is_compiling() or get_eval_frame_callback() is not None:
            return self._step_uncompiled(closure)
        hooked = self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks
        if hooked or _global_optimizer_pre_hooks or _global_optimizer_post_hooks or _profiler_enabled():
            return self._step_observed() if closure is None else self._step_observed(closure)
        return self._step(closure)

    step.hooked = True  # type: ignore[attr-defined]

    def _step(self, closure: Closure | None = None) -> Any:
        self._require_training("step()")
        if self._is_paired:
            return self._paired_step(closure)
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._update(self._followed_groups(), None)
        return loss

    _step_observed = torch.optim.Optimizer.profile_hook_step(_step)
    _step_uncompiled = torch.compiler.disable(_step_observed)

    def _update(self, groups: list[Group], gradients: list[list[Gradients]] | None) -> None:
        """Check and stage every group, and only then write."""
        work, jobs, given = [], [], self._given()
        for group in groups:
            columns = gradients[group.number] if gradients else [list(map(_grad, group.params))]
            rows, columns = self._present(group, columns)
            if rows:
                work.append((group, rows))
                jobs.append(group.job(self.state, given, rows, columns))
        if len(jobs) > 1:
            self._check_unshared(jobs)
        if self._in_lockstep:
            self._check_lockstep(work)
        if self.rule.sums_over and jobs:
            params = [[group.params[row] for row in rows] if group.needs_views else [] for group, rows in work]
            jobs = _engine.settle(jobs, partial(_views.sum_across_shards, params))
        staged = []
        for job in jobs:
            staged.append((job.k, job.runner.stage(job.k, job.varied)))
        for (group, rows), (k, commit) in zip(work, staged):  # noqa: B905
            group.numbers.count_step(group.rule, rows, k)  # first: Ctrl-C is raised only once a kernel has finished
            if group.needs_views:
                TORCH.mark_written([group.params[row] for row in rows])
            commit()

    def _present(self, group: Group, columns: list[Gradients]) -> tuple[Sequence[int], list[Any]]:
        """The rows to step, and their gradients."""
        if len(columns) == 1 and NoneType not in map(type, columns[0]):
            return range(len(group.params)), columns
        rows = [
            row
            for row, param in enumerate(group.params)
            if any(column[row] is not None for column in columns) or (self._in_lockstep and param.requires_grad)
        ]
        return rows, [
            [torch.zeros_like(group.params[row]) if column[row] is None else column[row] for row in rows]
            for column in columns
        ]

    def _check_unshared(self, jobs: list[_engine.Job]) -> None:
        """Each job has checked its own arrays; this finds two groups that share memory."""
        params = [x for job in jobs for x in job.leaves.columns[PARAMS]]
        addresses = TORCH.addresses(params)
        if addresses != self._unshared:
            _leaves.check_unshared(Leaves(TORCH, [p for job in jobs for p in job.leaves.paths], {PARAMS: params}))
            self._unshared = addresses

    def _check_lockstep(self, work: list[tuple[Group, Sequence[int]]]) -> None:
        if self.rule.staged and any(_views.is_distributed(p) for group, _ in work for p in group.params):
            raise ValueError(f"{self._name} mixes whole tensors, so it cannot step DTensor parameters")
        counts = [group.numbers.counts[rows] for group, rows in work]
        for (group, rows), own in zip(work, counts, strict=True):
            for odd in np.flatnonzero(own != counts[0][0])[:1]:
                first, first_rows = work[0]
                raise RuntimeError(
                    f"{self._name} has one step count for all parameters, but {first.label(first_rows[0])} has taken "
                    f"{counts[0][0]} and {group.label(rows[odd])} {own[odd]}; none can be unfrozen after the first step"
                )

    def backend(self) -> str:
        """The path that steps take: "llvm", "cuda", or "reference: " and the reason."""
        with torch.no_grad():
            return self.rule.backend([_views.local(p) for options in self.param_groups for p in options["params"]])

    # Rules of two gradients

    def _paired_step(self, closure: Closure | None) -> Any:
        groups, params, guard = self._before_passes(closure, "step")
        assert closure is not None
        if not all(options.get("refreshed", True) for options in self.param_groups):
            raise RuntimeError(f"{self._name} starts from a full gradient: call refresh(closure) before step(closure)")
        anchors = {p: self.state[p]["anchor"] for p in params if p.requires_grad}
        buffers = _closure.Buffers()
        with self._passes.undone_on_failure(params, buffers):
            loss, *both = self._passes.paired(closure, params, anchors, buffers, guard, self.module)
            g, h = (dict(zip(params, column, strict=True)) for column in both)
            self._update(groups, [[[g[p] for p in group.params], [h[p] for p in group.params]] for group in groups])
        if self.rule.second_gradient == "previous" and not self._in_lockstep:
            with torch.no_grad():
                for param, anchor in anchors.items():
                    if g[param] is None and h[param] is None:  # it stood still, so its previous point is here
                        anchor.copy_(param)
        return loss

    def refresh(self, closure: Closure) -> Any:
        """Restart SARAH, SPIDER or SVRG from a full gradient, and return the closure's result.

        The closure must leave the gradient of the whole data, or of a large batch, in `.grad`. It is called
        once, and buffers such as BatchNorm's statistics are put back afterwards.
        """
        if not self.rule.refreshes:
            raise TypeError(f"{self._name} takes no full gradient")
        groups, params, guard = self._before_passes(closure, "refresh")
        buffers, updates = _closure.Buffers(), []
        with self._passes.undone_on_failure(params, buffers):
            loss, _ = self._passes.single(closure, params, buffers, guard, self.module)
            buffers.restore()
            for group in groups:
                rows = group.with_state(self.state)
                found = [group.params[row] for row in rows]
                leaves = group.leaves(
                    self.state, rows, [[torch.zeros_like(p) if p.grad is None else p.grad for p in found]]
                )
                _leaves.check(group.rule, leaves, inplace=True)
                with torch.no_grad():
                    updates.append((group, leaves, _slots.refreshed(group.rule, leaves)))
        for group, leaves, slots in updates:
            leaves.write(slots)
            group.options["refreshed"] = True
        return loss

    def _before_passes(self, closure: Closure | None, method: str) -> tuple[list[Group], list[Tensor], Any]:
        if closure is None:
            raise RuntimeError(
                f"{self._name} takes its gradients itself: call {method}(closure), with a closure that "
                "computes the loss, calls backward() and returns the loss"
            )
        groups = self._aligned_groups()
        for group in groups:
            group.begin(self.state, group.with_state(self.state))
        params = [param for group in groups for param in group.params]
        if not self.rule.accumulates_rounding:
            return groups, params, nullcontext()
        if any(_views.is_half(param) for param in params):
            raise _closure.half_precision_refusal(self._name, "weights")
        return (groups, params, _closure.HalfPrecisionGuard(self._name, {param.device.type for param in params}))

    # Rules with a query point

    def train(self) -> Self:
        """Put the query point back into the parameters. It does nothing for a rule without one."""
        if not all(options.get("training", True) for options in self.param_groups):
            for group in self._aligned_groups():
                _query_point.to_train(group, self.state)
        return self

    def eval(self) -> Self:
        """Put the point to validate or export into the parameters. It does nothing for most rules."""
        if any(options.get("training") for options in self.param_groups):
            for group in self._aligned_groups():
                if group.options["training"]:
                    _query_point.to_eval(group, self.state)
        return self

    def _require_training(self, action: str) -> None:
        for options in self.param_groups:
            if not options.get("training", True):
                raise RuntimeError(f"{self._name} is in eval mode: call train() before the forward pass and {action}")

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        """The state as tensors and plain values, which `torch.load(weights_only=True)` accepts."""
        self._aligned_groups()
        checkpoint = super().state_dict()
        for options in checkpoint["param_groups"]:
            for key in options["params"]:
                checkpoint["state"][key] = dict(checkpoint["state"].get(key) or _checkpoint.unstarted())
        return checkpoint

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Validate a checkpoint and load a copy of it. If it is wrong or damaged, nothing changes.

        Adam, AdamW and AdaTrack also continue a checkpoint of `torch.optim.Adam` or `AdamW`.
        """
        # torch's own method would cast float32 state to the weights' dtype, and alias the rest.
        state_dict = dict(state_dict)
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = hook(self, state_dict) or state_dict
        state, groups = _checkpoint.restored(self.rule, self.param_groups, state_dict)
        self.__setstate__({"state": defaultdict(dict, state), "param_groups": groups})
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def to_functional(self, group: int = 0) -> _functional.Functional:
        """A copy of one group as `(rule, state, params)`, which `trackopt.convert` takes to any library."""
        return _functional.export(self._aligned_groups()[group], self.state)

    def from_functional(self, state: State, params: Tree = None, group: int = 0) -> None:
        """Write a functional state of any library into one group, and `params` into its parameters."""
        _functional.adopt(self._aligned_groups()[group], self.state, state, params)


def _nothing_given(param: Tensor) -> dict[str, list[np.ndarray]]:
    return {}
