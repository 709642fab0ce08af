"""The `torch.optim.Optimizer` that serves any rule. It holds no maths."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any, Self, TypeVar, overload

import torch
from torch.optim.optimizer import ParamsT, StateDict

from trackopt._engine.commit import commit
from trackopt._functional import path_taken
from trackopt._protocol.rule import Rule
from trackopt._recipe.axes import Axes
from trackopt._state import migrations
from trackopt._state.keys import FORMAT, State
from trackopt._state.tree import Tree
from trackopt.backends.arrays.torch_internals import (
    GLOBAL_STEP_POST_HOOKS,
    GLOBAL_STEP_PRE_HOOKS,
    get_eval_frame_callback,
    is_profiler_enabled,
)
from trackopt.torch import _matrix_rules, _shards, _views
from trackopt.torch._groups.group import Group, Options
from trackopt.torch._groups.registry import Groups
from trackopt.torch._integrations import callers
from trackopt.torch._integrations.compiler import uncompiled
from trackopt.torch._modes import on_device, query_point, running_statistics, two_gradients
from trackopt.torch._modes.closure_passes import Closure, Closures
from trackopt.torch._modes.in_backward import Block, InBackward
from trackopt.torch._state import exchange, loading, saving
from trackopt.torch._state.bookkeeping import CHOICE_KEY, FORMAT_KEY, ROUTE_KEY, add_missing_bookkeeping
from trackopt.torch._update import OptimizerStep

Loss = TypeVar("Loss")
SWITCHES = ("compact", "foreach", "fused", "capturable", "differentiable")


def _refuse_switches(options: Options, is_capturable: bool) -> None:
    if isinstance(options.get("axes"), Axes):
        raise ValueError("axes is no option of a group: give the rule a function axes(name, x), or the group a rule")
    if options.get("capturable") and not is_capturable:
        raise ValueError("capturable is set for the whole optimizer, and not for one group")
    if options.get("differentiable"):
        raise ValueError("differentiable must be False; differentiate the rule's functional step instead")


def _name_parameters(group: object, model: torch.nn.Module) -> None:
    """Give a new group the model's names, since torch refuses a mix of groups with and without names."""
    if not isinstance(group, dict) or "params" not in group or isinstance(group["params"], set):
        return  # torch refuses these, with its own message
    params = [group["params"]] if isinstance(group["params"], torch.Tensor) else list(group["params"])
    names: dict[torch.Tensor, str] = {param: name for name, param in model.named_parameters()}
    group["params"] = [
        (names.get(param, f"unnamed.{place}"), param) if isinstance(param, torch.Tensor) else param
        for place, param in enumerate(params)
    ]


class Optimizer(torch.optim.Optimizer):
    """Steps a model with any `trackopt.Rule`, yours too, on the fused kernels.

    The rule's numeric hyperparameters become entries of `param_groups`, where groups and schedulers can
    change them. A group's key "rule" gives it another rule, and `Routed` makes a group of each label.

    Args:
        params: The model, which tells the optimizer its parameters, their names and its buffers. Or parameters, named
            parameters or groups, as for any torch optimizer.
        rule: The rule, with the default hyperparameters.
        rest: Given the model, Muon takes its hidden matrices, and this rule the other parameters. By default it is
            AdamW with Muon's `lr` and decay.
        module: The model, if `params` are only its parameters. Without it, the rules that need buffers look for the
            modules themselves.
        compact: Store the state as `trackopt.Compact` does. A group may set its own.
        foreach: Accepted, and kept in the groups for torch's own classes. It changes nothing here.
        fused: Likewise.
        capturable: Keep the counts on the CUDA device, so that a step never waits for it and can be captured in a
            graph. Hyperparameters that are tensors on that device are read by each replay.
        differentiable: Must be False. The functional `step` can be differentiated.
    """

    def __init__(
        self,
        params: ParamsT | torch.nn.Module,
        rule: Rule,
        *,
        rest: Rule | None = None,
        module: torch.nn.Module | None = None,
        compact: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        switches = dict(zip(SWITCHES, (compact, foreach, fused, capturable, differentiable), strict=True))
        self._construct(params, rule, rest, module, switches)

    def _construct(
        self,
        params: ParamsT | torch.nn.Module,
        rule: Rule,
        rest: Rule | None,
        module: torch.nn.Module | None,
        switches: Options,
        derived_per_group: Collection[str] = (),
    ) -> None:
        """The options in `derived_per_group` stay None in `defaults`, so that each group computes its own value."""
        model = None
        if isinstance(params, torch.nn.Module) and not isinstance(params, torch.nn.ParameterList):
            model, params = params, params.named_parameters()
            if module is None:
                module = model
        rule = _matrix_rules.fitted(rule, model, rest)
        self._start(rule, module, group_rules=[], is_capturable=bool(switches["capturable"]))
        defaults: Options = {}
        for template in reversed(self._groups.templates[0].values()):  # the first label's values win
            defaults |= {key: None if key in derived_per_group else value for key, value in template.defaults.items()}
        _refuse_switches(switches, self._groups.is_capturable)
        self._is_built = False  # torch adds the groups one by one, and they are admitted together
        super().__init__(params, defaults | switches)
        self._is_built = True
        self._groups.admit(self, first=0)

    def _start(self, rule: Rule, module: torch.nn.Module | None, group_rules: list[Rule], is_capturable: bool) -> None:
        self._groups, self._closures = Groups([rule, *group_rules], module, is_capturable), Closures(module)
        if is_capturable:  # a replay runs none of our code, so the averages of loaded weights restart at once
            self._groups.averages.after_load = partial(Optimizer._before_writing, weakref.proxy(self))
        self.rule, self.module = rule, module
        self._in_backward = InBackward()
        self._takes_two_gradients = bool(rule.second_gradient)
        self._has_inspected_callers = False
        self._is_built = True

    def __repr__(self) -> str:
        """torch's text, and for several rules or a rule with axes, which parameters each has."""
        groups = self._groups.followed(self.param_groups)
        if not any(ROUTE_KEY in group.options or group.recipe.axes_of for group in groups):
            return super().__repr__()
        settings = [line for line in super().__repr__().splitlines() if not line.startswith("    param_names: ")]
        return "\n".join([settings[0], *_matrix_rules.describe_groups(groups), "", *settings[1:]])

    def __getstate__(self) -> dict[str, Any]:
        self._restart_averages_if_possible()
        ours = {"rule": self.rule, "module": self.module, "group_rules": self._groups.rules[1:]}
        return {**super().__getstate__(), **ours}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({key: value for key, value in state.items() if key != "group_rules"})
        if "rule" in state:
            is_capturable = bool(self.defaults.get("capturable"))
            self._start(state["rule"], state["module"], state.get("group_rules", []), is_capturable)
            for options in self.param_groups:
                self._upgrade_unpickled(options)
        self._groups.averages.is_in_eval_mode = not self._is_training()

    def _upgrade_unpickled(self, options: Options) -> None:
        """Bring a group and its parameters' entries to the current format, in place."""
        template, version = self._groups.template_of(options), options[FORMAT_KEY]
        for param in options["params"]:
            if param in self.state:
                entry = self.state[param]
                self.state[param] = migrations.upgraded_entry(template.recipe, template.keys, entry, version)
        add_missing_bookkeeping(options, template)
        options[FORMAT_KEY] = FORMAT
        if ROUTE_KEY in options:
            rule = self._groups.rules[options.get(CHOICE_KEY, 0)]
            options[ROUTE_KEY] = rule._given_label(str(options[ROUTE_KEY]))

    # Groups and their state

    def add_param_group(self, param_group: Options) -> None:
        """Add parameters. Rules that couple all parameters refuse this after their first step."""
        first = len(self.param_groups)
        _refuse_switches(param_group if isinstance(param_group, dict) else {}, self._groups.is_capturable)
        if self.module is not None and self.param_groups and "param_names" in self.param_groups[0]:
            _name_parameters(param_group, self.module)
        self.param_groups += self._groups.expand(param_group, self.defaults, self.param_groups)
        try:
            if self._is_built:
                self._groups.admit(self, first)
        except BaseException:
            while len(self.param_groups) > first:
                for param in self.param_groups.pop()["params"]:
                    self.state.pop(param, None)
            raise

    def _aligned_groups(self) -> list[Group]:
        return self._groups.aligned(self.param_groups, self.state)

    def _before_writing(self) -> None:
        """Stop sharing memory with checkpoints, and restart the averages of weights that have been loaded."""
        loans, averages = self._groups.loans, self._groups.averages
        if loans.lent:
            loans.end()
        if averages.loaded_params or averages.loaded_buffers:
            averages.restart_loaded(self._aligned_groups(), self.state)

    def _before_stepping(self) -> None:
        self._require_training()
        self._before_writing()

    # Stepping

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], Loss]) -> Loss: ...
    def step(self, closure: Closure | None = None) -> object:
        """Take one step, and return the closure's result.

        A rule of two gradients needs the closure, and calls it twice. It must compute the loss of one and the
        same batch, call `backward()` and return the loss.
        """
        # torch's wrapper for hooks and the profiler costs as much as half of a small step, and so does its
        # guard against compilation. Each is paid for only when it has something to do.
        if torch.compiler.is_compiling() or get_eval_frame_callback() is not None:
            return self._step_uncompiled(closure)
        hooked = self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks
        if hooked or GLOBAL_STEP_PRE_HOOKS or GLOBAL_STEP_POST_HOOKS or is_profiler_enabled():
            return self._step_observed() if closure is None else self._step_observed(closure)
        return self._step(closure)

    # This tells torch not to add its wrapper.
    step.hooked = True  # type: ignore[attr-defined]

    def _step(self, closure: Closure | None = None) -> object:
        if not self._has_inspected_callers:
            callers.inspect_call_stack(self, self._groups.followed(self.param_groups))
            self._has_inspected_callers = True
        self._before_stepping()
        if self._in_backward.is_open:
            raise RuntimeError("step_in_backward takes the place of step; it leaves no gradients to clip or to step on")
        if self._takes_two_gradients:
            self._aligned_groups()
            return two_gradients.step(self._closures, self._groups, self.state, closure)
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
            self._before_stepping()
        self._groups.followed(self.param_groups)
        step_type = on_device.CapturableStep if self._groups.is_capturable else OptimizerStep
        step_type(self._groups, self.state, stepped=self._in_backward.stepped).take()
        return loss

    _step_observed = torch.optim.Optimizer.profile_hook_step(_step)
    _step_uncompiled = torch.compiler.disable(_step_observed)

    def backend(self) -> str:
        """The path that steps take: "llvm", "cuda", "foreach", or "reference: " and the reason."""
        groups = [group for group in self._groups.followed(self.param_groups) if group.members]
        params = [_views.local(param) for group in groups for param in group.members]
        return path_taken([group.recipe for group in groups], params)

    @uncompiled
    def refresh(self, closure: Callable[[], Loss]) -> Loss:
        """Restart SARAH, SPIDER or SVRG from a full gradient, and return the closure's result.

        The closure must leave the gradient of the whole data, or of a large batch, in `.grad`. It is called
        once, and buffers such as BatchNorm's statistics are put back afterwards.
        """
        self._before_stepping()
        if not any(group.recipe.restart for group in self._aligned_groups()):
            raise TypeError(f"{self.rule._name()} takes no full gradient")
        return two_gradients.refresh(self._closures, self._groups, self.state, closure)

    @uncompiled
    def step_in_backward(self) -> AbstractContextManager[None]:
        """Within it, `backward()` steps each parameter as soon as its gradient is complete, and frees the gradient.

        It replaces `step` and `zero_grad`, for one backward pass. Gradients from earlier passes are included.
        """
        return Block(self, self._groups, self._in_backward, self._before_stepping)

    # Rules with a query point

    @uncompiled
    def train(self) -> Self:
        """Put the query point back into the parameters. It does nothing for a rule without one."""
        if not self._is_training():
            groups, averages = self._before_switching(), self._groups.averages
            writes = running_statistics.to_train(averages.statistics(groups), self.state)
            query_point.to_train(groups, self.state, [*writes, partial(setattr, averages, "is_in_eval_mode", False)])
        return self

    @uncompiled
    def eval(self) -> Self:
        """Put the point to validate or export into the parameters. It does nothing for most rules."""
        if any(options.get("training") for options in self.param_groups):
            self._in_backward.refuse_inside("eval")
            self._has_inspected_callers = False  # another trainer may take over
            groups, averages = self._before_switching(), self._groups.averages
            unmoved = query_point.left_as_they_are(groups)
            moved = [statistic for statistic in averages.statistics(groups) if statistic.owner not in unmoved]
            writes = running_statistics.to_eval(moved, self.state)
            query_point.to_eval(groups, self.state, [*writes, partial(setattr, averages, "is_in_eval_mode", True)])
        return self

    def _before_switching(self) -> list[Group]:
        self._before_writing()
        groups = self._aligned_groups()
        _shards.reshard(self.module, groups)
        return groups

    def _is_training(self) -> bool:
        return all(options.get("training", True) for options in self.param_groups)

    def _require_training(self) -> None:
        for options in self.param_groups:
            if not options.get("training", True):
                raise RuntimeError(
                    f"{self.rule._name()} is in eval mode: call train() before the forward pass and the step"
                )

    # Checkpoints

    def state_dict(self) -> StateDict:
        """The state as tensors and plain values, which `torch.load(weights_only=True)` accepts. It never fails.

        Its tensors are the live ones, as in torch. If the state has codes or an average, or is capturable, it is
        a snapshot instead.
        """
        self._restart_averages_if_possible()
        self._align_if_possible()
        live_state, template_of = self.state, self._groups.template_of
        recipes = {param: template_of(options).recipe for options in self.param_groups for param in options["params"]}
        try:  # torch's method reads `self.state`, so the entries to save stand there for its duration
            of_other_tools = {key: entry for key, entry in live_state.items() if not torch.is_tensor(key)}
            loans = None if self._groups.is_capturable else self._groups.loans
            entries = saving.entries_to_save(live_state, recipes, loans)
            self.state = defaultdict(dict, entries | of_other_tools)
            return saving.with_bookkeeping(
                super().state_dict(), template_of, may_be_loaded_into=callers.is_called_by_distributed_checkpoint
            )
        finally:
            self.state = live_state

    def _restart_averages_if_possible(self) -> None:
        """Restart the averages of loaded weights now, since a checkpoint or a copy would not know of the load."""
        if self._groups.averages.loaded_params or self._groups.averages.loaded_buffers:
            with suppress(TypeError, ValueError, KeyError):
                self._before_writing()

    def _align_if_possible(self) -> None:
        with suppress(TypeError, ValueError, KeyError):  # the next step will report what is wrong
            self._aligned_groups()

    def share_memory(self) -> None:
        """Move the state, with its counts, into shared memory, for Hogwild."""
        self._before_writing()
        for group in self._aligned_groups():
            for param in group.params:
                for value in filter(torch.is_tensor, self.state[param].values()):
                    value.share_memory_()

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Validate a checkpoint and load a copy of it. If it is wrong or damaged, nothing changes.

        A rule that `torch.optim` has also continues the checkpoints of that class.
        """
        # torch's own method would cast float32 state to the weights' dtype, and alias the rest.
        self._in_backward.refuse_inside("load_state_dict")
        state_dict = dict(state_dict)
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = hook(self, state_dict) or state_dict
        state, groups, copies = loading.restored(self.param_groups, self._groups.template_of, state_dict)
        if self._groups.is_capturable:
            copies += on_device.keep_live_tensors(self.param_groups, groups)
        swap = partial(self.__setstate__, {"state": defaultdict(dict, state), "param_groups": groups})
        commit([swap, self._groups.loans.forget, self._groups.averages.note_optimizer_load, *copies])
        self._align_if_possible()
        callers.inspect_call_stack(self, self._groups.followed(self.param_groups))
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def to_functional(self, group: int = 0) -> exchange.Functional:
        """A copy of one group as `(rule, state, params)`, which `trackopt.convert` takes to any library."""
        self._before_writing()
        return exchange.export(self._aligned_groups()[group], self.state)

    def from_functional(self, state: State, params: Tree = None, group: int = 0) -> None:
        """Write a functional state of any library into one group, and `params` into its parameters."""
        self._before_writing()
        exchange.take(self._aligned_groups()[group], self.state, state, params)
        self._groups.averages.note_optimizer_load()
