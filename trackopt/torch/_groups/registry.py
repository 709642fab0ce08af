"""An optimizer's parameter groups together: which rule each has, and how a new one is admitted."""

from collections.abc import Collection, Iterable
from functools import partial
from math import prod
from types import NoneType, SimpleNamespace
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from trackopt._engine.bound import Bound
from trackopt._engine.capturable import refusal, why_not_capturable
from trackopt._protocol.rule import Rule, layers, require_rule
from trackopt._recipe.recipe import EXTRA_STEPS
from trackopt._state.keys import SCALAR
from trackopt.rules.wrappers import Guarded
from trackopt.torch import _views
from trackopt.torch._groups import group_options
from trackopt.torch._groups.group import Group, Options, States
from trackopt.torch._groups.template import Template
from trackopt.torch._integrations import callers
from trackopt.torch._modes.averages import Averages
from trackopt.torch._state.array_settings import InitialSlots, initial_slots
from trackopt.torch._state.bookkeeping import CHOICE_KEY, ROUTE_KEY, RULE_KEY, bookkeeping
from trackopt.torch._state.loans import Loans


class _Unnamed:
    """Stands for the name of a parameter that has none. Any use of it raises."""

    def _refuse(self, *arguments: object) -> NoReturn:
        raise ValueError(
            "Routed's function reads a parameter's name: give the optimizer model.named_parameters(), or the model"
        )

    __eq__ = __hash__ = __contains__ = __getattr__ = __getitem__ = __str__ = __len__ = _refuse


class LastStep(NamedTuple):
    """What takes the next step, if the `groups` are the same, and the same ones among them have gradients."""

    bound: Bound
    groups: list[Group]
    stepping: list[Group]
    resting: list[Group]
    has_lockstep: bool


class Groups:
    """Kept beside `param_groups`, which stay plain data: a group names its rule by its place in `rules`."""

    def __init__(self, rules: list[Rule], model: torch.nn.Module | None, is_capturable: bool) -> None:
        self.is_capturable = is_capturable
        self.averages, self.loans = Averages(model), Loans()
        self.rules: list[Rule] = []
        self.templates: list[dict[str, Template]] = []  # for each rule, by label
        self.all: list[Group] = []
        self.last_step: LastStep | None = None
        self._may_hold_stale_state = False
        self._added_param_ids: set[int] = set()
        self._unused_initial_slots: dict[Tensor, InitialSlots] = {}
        for rule in rules:
            self._choose(rule)

    def _choose(self, rule: Rule) -> int:
        """The rule's place in `rules`. A new rule is checked and added."""
        for choice in reversed(range(len(self.rules))):
            if self.rules[choice] is rule:
                return choice
        require_rule("rule", rule)
        choice = len(self.rules)
        templates = {
            label: Template(branch_rule, tuple((choice, pool) for pool in pools))
            for label, (branch_rule, pools) in rule._branches().items()
        }
        if self.rules and rule.second_gradient != self.rules[0].second_gradient:
            raise ValueError("no group or checkpoint can change how many gradients the optimizer takes")
        if self.is_capturable:
            _require_capturable(rule, templates.values())
        # Slices and not `append`, so that the lists come back into line after an interrupt between the two.
        self.templates[choice:], self.rules[choice:] = [templates], [rule]
        return choice

    def template_of(self, options: Options) -> Template:
        templates = self.templates[options.get(CHOICE_KEY, 0)]
        return templates[""] if "" in templates else templates[str(options[ROUTE_KEY])]

    def _group(self, options: Options, number: int) -> Group:
        return Group(self.template_of(options), options, number, self.is_capturable)

    def followed(self, param_groups: list[Options]) -> list[Group]:
        """The groups, brought up to date with whatever the user has changed in `param_groups`."""
        groups = self.all
        if len(groups) > len(param_groups):
            self._may_hold_stale_state = True
            del groups[len(param_groups) :]
        for number, options in enumerate(param_groups):
            if number == len(groups) or groups[number].options is not options:
                groups[number : number + 1] = [self._group(options, number)]
            if "rule" in options and options["rule"] is not self.rules[options.get(CHOICE_KEY, 0)]:
                raise ValueError("a group's rule is chosen when the group is added, and cannot be changed")
            self._may_hold_stale_state |= groups[number].follow()
        return groups

    def aligned(self, param_groups: list[Options], states: States) -> list[Group]:
        """The followed groups, after their state has been made to fit their parameters."""
        for group in self.followed(param_groups):
            if self.is_capturable:
                group.follow_settings(reads_device=True)
            self.align(group, states)
        return self.all

    def align(self, group: Group, states: States, wanted: Collection[Tensor] = (), is_new: bool = False) -> None:
        """Make one group's state fit its parameters. A frozen parameter gets state only if it is `wanted`."""
        if self._may_hold_stale_state:  # parameters were replaced, as accelerate does for FSDP2
            listed = {param for other in self.all for param in other.listed}
            for param in [key for key in states if torch.is_tensor(key) and key not in listed]:
                if states[param].get("step") == 0:
                    del states[param]
            self._may_hold_stale_state = False
        self.last_step = None
        had_no_state = set() if is_new else set(group.others)
        with_new_state = group.align(states, partial(self._take_initial_slots, group), wanted)
        unfrozen = had_no_state.intersection(with_new_state)
        if unfrozen and group.recipe.averages:
            self._join_averages(group, states, [group.row_of[param] for param in unfrozen])

    def _take_initial_slots(self, group: Group, param: Tensor) -> InitialSlots:
        """The slots that array hyperparameters fill. They are computed for all of the rule's parameters at once."""
        if group.recipe.initial_arrays and param not in self._unused_initial_slots:
            paths = {
                member: path
                for other in self.all
                if other.template is group.template
                for member, path in other.members.items()
                if member.requires_grad and not is_lazy(member)
            }
            self._unused_initial_slots |= initial_slots(group.recipe, paths)
        return self._unused_initial_slots.pop(param, {})

    def align_for_step(self, group: Group, states: States, wanted: Collection[Tensor] = ()) -> None:
        self.align(group, states, wanted)
        if group.needs_reblocking:
            group.reblock(states)
            self.align(group, states, wanted)

    def _join_averages(self, group: Group, states: States, rows: list[int]) -> None:
        """A weight that was frozen from the start has been part of the model for as many steps as the others."""
        counts = [
            float(entry["step"]) + float(entry.get(SCALAR + other.recipe.averages[0] + EXTRA_STEPS, 0))
            for other in self.all
            if other.recipe.averages
            for entry in map(states.get, other.members)
            if entry and "step" in entry
        ]
        table = group.counts.table.copy()
        for prefix in group.recipe.averages:
            table[1 + group.counts.names.index(prefix + EXTRA_STEPS), rows] = max(counts)
        group.counts.writer(table)()

    def expand(self, user_group: Options, defaults: Options, param_groups: list[Options]) -> list[Options]:
        """The groups that a user's group stands for: one for each label of its rule."""
        # torch checks and normalises the dict. It is shown one group, since it would compare it with all of them.
        stand_in = SimpleNamespace(defaults={}, param_groups=param_groups[:1])
        torch.optim.Optimizer.add_param_group(stand_in, user_group)  # type: ignore[arg-type]
        # As in torch, the user's dict becomes the group, unless it holds a rule, which a group must not.
        options = dict(user_group) if "rule" in user_group else user_group
        if RULE_KEY in options:  # it was another optimizer's group
            for key in (CHOICE_KEY, ROUTE_KEY, "training", "refreshed"):
                options.pop(key, None)
        self._refuse_repeated(options["params"], param_groups)
        choice = self._choose(options.pop("rule", self.rules[0]))
        rule, templates = self.rules[choice], self.templates[choice]
        if choice and _is_guarded(self.rules[0]) and not _is_guarded(rule):
            raise ValueError(
                f"a group's rule replaces the optimizer's, so {rule._name()} would run without the guard; "
                "write Guarded(Routed(...)) for one guard around several rules, or wrap the group's rule in Guarded"
            )
        # Schedulers that cycle the momentum look for it in every group.
        common: Options = {key: defaults[key] for key in ("betas", "momentum", "compact") if key in defaults}
        if choice:
            options[CHOICE_KEY] = choice
        if "" not in templates:
            return _split_by_label(options, rule, templates, common)
        group_defaults = {**common, **templates[""].defaults} if choice else defaults
        for key, value in group_defaults.items():
            options.setdefault(key, value)
        return [options]

    def _refuse_repeated(self, params: list[Tensor], param_groups: list[Options]) -> None:
        """The ids spare most new groups a search. A known id proves nothing, since its group may have been removed."""
        if not self._added_param_ids.isdisjoint(map(id, params)):
            listed = {param for options in param_groups for param in options["params"]}
            if not listed.isdisjoint(params):
                raise ValueError("some parameters appear in more than one parameter group")
        self._added_param_ids.update(map(id, params))

    def admit(self, optimizer: torch.optim.Optimizer, first: int) -> None:
        """Complete the groups from `first` on, and make their state."""
        param_groups, states = optimizer.param_groups, optimizer.state
        if len(self.all) < first:
            self.followed(param_groups[:first])
        new = [self._group(options, first + i) for i, options in enumerate(param_groups[first:])]
        for template in dict.fromkeys(group.template for group in new):
            peers = (group for group in self.all[:first] if group.template is template)
            if template.recipe.lockstep and _have_stepped(peers, states):
                raise RuntimeError(
                    f"{template.name} couples all parameters, so it takes no new group after its first step"
                )
            if template.defaults["lr"] is None:
                _set_default_lr(template, [g.options for g in (*self.all[:first], *new) if g.template is template])
        self.all[first:] = new
        for group in new:
            group.options |= bookkeeping(group.template)
            if NoneType in map(type, group.options.values()):  # such as AdaBound's base_lr, which each group derives
                derived = group_options.options_of(group.template.build(group.options))
                group.options |= {key: value for key, value in derived.items() if group.options.get(key, 0) is None}
            group.follow()
            group.lr()  # it raises for a value out of range
        callers.inspect_call_stack(optimizer, new)
        # Now and not at the first step, or torch.distributed.checkpoint would take a step to make the state.
        for group in new:
            self.align(group, states, is_new=True)
        self._unused_initial_slots.clear()


def _have_stepped(groups: Iterable[Group], states: States) -> bool:
    """For the groups of a rule in lockstep, where the first entry speaks for all."""
    entries = (states.get(param) for group in groups for param in group.options["params"])
    return bool(next((entry.get("step") for entry in entries if entry), 0))


def _require_capturable(rule: Rule, templates: Iterable[Template]) -> None:
    for template in templates:
        reason = "it calls its closure twice" if rule.second_gradient else why_not_capturable(template.recipe)
        if reason and not template.is_frozen:
            raise refusal(template.name, reason)


def _split_by_label(options: Options, rule: Rule, templates: dict[str, Template], common: Options) -> list[Options]:
    """A group for each label of a routed rule that has some of the parameters."""
    params = options["params"]
    names = options.get("param_names") or [_Unnamed()] * len(params)
    labels = [rule._label(name, param) for name, param in zip(names, params, strict=True)]
    groups = []
    for label, template in templates.items():
        places = [place for place, param_label in enumerate(labels) if param_label == label]
        if places:
            group = {**common, **template.defaults, **options, ROUTE_KEY: rule._given_label(label)}
            for key in ("params", "param_names"):
                if key in options:
                    group[key] = [options[key][place] for place in places]
            groups.append(group)
    return groups


def _is_guarded(rule: Rule) -> bool:
    """Whether every parameter that it steps is under a guard."""
    stepping = [branch.rule for branch in rule._branches().values() if branch.rule is not None]
    return all(any(isinstance(layer, Guarded) for layer in layers(branch_rule)) for branch_rule in stepping)


def _set_default_lr(template: Template, groups: list[Options]) -> None:
    trainable = {param for options in groups for param in options["params"] if param.requires_grad}
    if any(map(is_lazy, trainable)):
        raise ValueError(
            f"the default lr of {template.name} needs the size of every parameter: run the model once first"
        )
    lr = template.recipe.learning_rate(0, sum(prod(_views.real_shape(param)) for param in trainable))
    for options in groups:
        if options["lr"] is None or options["lr"] == options.get("default_lr"):
            options["lr"] = options["default_lr"] = lr
