"""The `torch.optim.Optimizer` that serves any rule. It holds no maths."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, Self, overload

import torch
from torch._C._autograd import _profiler_enabled
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.optim.optimizer import ParamsT, _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from trackopt._rule import Rule
from trackopt._state import State
from trackopt._tree import Tree
from trackopt.backends.torch_adapter import TORCH
from trackopt.torch import _checkpoint, _functional, _options, _query_point, _two_gradients, _views
from trackopt.torch._closure import Closure, Passes
from trackopt.torch._given import GivenArrays
from trackopt.torch._group import Group
from trackopt.torch._update import Updater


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

    _passes: Passes

    def __init__(self, params: ParamsT, rule: Rule, *, module: torch.nn.Module | None = None) -> None:
        self._construct(params, rule, module, unset=())

    def _construct(self, params: ParamsT, rule: Rule, module: torch.nn.Module | None, unset: Sequence[str]) -> None:
        """`unset` names options that each group derives for itself, such as AdaBound's `base_lr`."""
        if not isinstance(rule, Rule):
            raise TypeError(f"rule must be a rule such as trackopt.AdaTrack(), not {rule!r}")
        if rule.second_gradient == "table":
            raise TypeError(f"{type(rule).__name__} needs a table of gradients: use trackopt.minimize")
        defaults = _options.options_of(rule)
        if callable(defaults["lr"]) or _options.sets_its_own_lr(rule):
            raise TypeError("in torch, lr is a number or a tensor; for a function use lr_scheduler.LambdaLR")
        rule._check_purity(TORCH)
        self.rule, self.module = rule, module
        super().__init__(params, defaults | {name: None for name in unset if name in defaults})
        self._reset_caches()
        self._admit_groups()

    def _reset_caches(self) -> None:
        self._groups: list[Group] = []
        self._updater = Updater(self.rule)
        vars(self).setdefault("_passes", Passes(self.module))  # it outlives a load, as the gradients do
        self._is_paired = bool(self.rule.second_gradient)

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
        if self._updater.in_lockstep and any(int(entry.get("step", 0)) for entry in self.state.values()):
            raise RuntimeError(f"{self._name} couples all parameters, so it takes no new group after its first step")
        super().add_param_group(param_group)
        try:
            self._admit_groups()
        except Exception:
            for param in self.param_groups.pop()["params"]:
                self.state.pop(param, None)
            raise

    def _admit_groups(self) -> None:
        for options in self.param_groups:
            if options["lr"] is None or ("default_lr" in options and options["lr"] == options["default_lr"]):
                options["lr"] = options["default_lr"] = self.rule.learning_rate(0, self._size())
            for key, value in _checkpoint.bookkeeping(self.rule).items():
                options.setdefault(key, value)
        # Now and not at the first step, or torch.distributed.checkpoint would take a step to make the state.
        for group in self._aligned_groups():
            for key, value in _options.options_of(group.rule).items():
                if group.options[key] is None:
                    group.options[key] = value

    def _size(self) -> int:
        trainable = {param for options in self.param_groups for param in options["params"] if param.requires_grad}
        if any(map(torch.nn.parameter.is_lazy, trainable)):
            raise ValueError(
                f"the default lr of {self._name} needs the size of every parameter: run the model once first"
            )
        return sum(prod(_views.real_shape(param)) for param in trainable)

    def _followed_groups(self) -> list[Group]:
        if len(self._groups) != len(self.param_groups):
            self._groups = []
            given = GivenArrays(self.rule, self._groups)
            self._groups += [Group(self.rule, number, given) for number in range(len(self.param_groups))]
        for group in self._groups:
            group.follow(self.param_groups[group.number])
        return self._groups

    def _aligned_groups(self) -> list[Group]:
        groups = self._followed_groups()
        for group in groups:
            group.align(self.state)
        return groups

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
        self._require_training()
        if self._is_paired:
            return _two_gradients.step(self._updater, self._passes, self._aligned_groups(), self.state, closure)
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
            self._require_training()
        self._updater.update(self._followed_groups(), self.state)
        return loss

    _step_observed = torch.optim.Optimizer.profile_hook_step(_step)
    _step_uncompiled = torch.compiler.disable(_step_observed)

    def backend(self) -> str:
        """The path that steps take: "llvm", "cuda", or "reference: " and the reason."""
        with torch.no_grad():
            return self.rule.backend([_views.local(p) for options in self.param_groups for p in options["params"]])

    def refresh(self, closure: Closure) -> Any:
        """Restart SARAH, SPIDER or SVRG from a full gradient, and return the closure's result.

        The closure must leave the gradient of the whole data, or of a large batch, in `.grad`. It is called
        once, and buffers such as BatchNorm's statistics are put back afterwards.
        """
        if not self.rule.refreshes:
            raise TypeError(f"{self._name} takes no full gradient")
        return _two_gradients.refresh(self._passes, self._aligned_groups(), self.state, closure)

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

    def _require_training(self) -> None:
        for options in self.param_groups:
            if not options.get("training", True):
                raise RuntimeError(f"{self._name} is in eval mode: call train() before the forward pass and the step")

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        """The state as tensors and plain values, which `torch.load(weights_only=True)` accepts."""
        self._aligned_groups()
        return _checkpoint.completed(super().state_dict())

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
