"""Fits Muon and SOAP to a model: tells them its axes, and gives all but Muon's hidden matrices to another rule."""

import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from trackopt._protocol.rule import Rule, given_arrays, layers, require_rule
from trackopt._recipe.axes import Axes
from trackopt.rules._layouts import GivenAxes, axes_in_format
from trackopt.rules.adam import AdamW
from trackopt.rules.matrices import SOAP, Muon, WithAxes
from trackopt.rules.wrappers import Routed
from trackopt.torch import _structure
from trackopt.torch._groups.group import Group
from trackopt.torch._state.entry_state import axes_for

HIDDEN, REST = "hidden", "rest"


class _FoundAxes(Axes):
    """Axes that were read from the model. A `data_format`, such as an earlier checkpoint's, overrides them."""

    is_a_default = True


class _Weights:
    """What a model's parameters are, by name. It looks again for one that has been added."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.known = model, _structure.weights_of(model)

    def __getitem__(self, name: str) -> _structure.Weight:
        if name not in self.known:
            # What is known stays as it is, and a name that the model lacks is not looked for again.
            unknown = {name: _structure.Weight(axes=None, is_hidden=False)}
            self.known = unknown | _structure.weights_of(self.model) | self.known
        return self.known[name]

    def label(self, name: str, x: Tensor) -> str:
        return HIDDEN if self[name].is_hidden else REST


@dataclass(frozen=True)
class _AxesFromModel:
    """A rule's `axes` function. The axes that the user has `given` come before the model's.

    Attributes:
        takes_all: Whether the rule steps every parameter, and so flattens one that is not known to be a matrix.
    """

    weights: _Weights
    given: GivenAxes
    takes_all: bool

    def __call__(self, name: str, x: Tensor) -> Axes | None:
        given = self.given(name, x) if callable(self.given) else self.given
        if given is not None:
            return given
        found = self.weights[name].axes
        if found is None and self.takes_all:
            found = axes_in_format(x.ndim, "channels_first")
        return None if found is None else _FoundAxes(found.inputs, found.outputs)


def fitted(rule: Rule, model: nn.Module | None, rest: Rule | None) -> Rule:
    """The rule for a model that was given in place of its parameters."""
    require_rule("rule", rule)
    *wrappers, innermost = _chain(rule)
    if rest is not None:
        require_rule("rest", rest)
        if model is None or not isinstance(innermost, Muon):
            raise ValueError("rest is for Muon without Routed, and needs the model in place of its parameters")
    if model is None or not any(isinstance(layer, WithAxes) for layer in layers(rule)):
        return rule
    weights = _Weights(model)
    if not isinstance(innermost, Muon):
        return _with_axes(rule, weights)
    if not any(weight.is_hidden for weight in weights.known.values()):
        raise ValueError(
            f"Muon finds no hidden matrix in this {type(model).__name__}, only its input, its head, and weights that "
            "are parametrized or in layers of unknown types. To choose them yourself, give it parameters, or use "
            "trackopt.Routed"
        )
    if not any(weights[name].is_hidden for name, param in model.named_parameters() if param.requires_grad):
        warnings.warn("every hidden matrix that Muon finds is frozen, so only the rest's rule steps", stacklevel=4)
    hidden = _changed(_with_axes(innermost, weights), adjust_lr_fn=innermost.adjust_lr_fn or "match_rms_adamw")
    routed = Routed({HIDDEN: hidden, REST: rest or _default_rest(innermost)}, weights.label)
    for wrapper in reversed(wrappers):
        routed = _changed(wrapper, rule=routed)
    return routed


def _chain(rule: Rule | None) -> Iterator[Rule]:
    while rule is not None:
        yield rule
        rule = rule._wrapped()


def _changed(original: Any, **changes: object) -> Any:
    return replace(original, **{**given_arrays(original), **changes})


def _with_axes(rule: Rule, weights: _Weights) -> Rule:
    if isinstance(rule, WithAxes):
        return _changed(rule, axes=_AxesFromModel(weights, rule.axes, takes_all=isinstance(rule, SOAP)))
    if isinstance(rule, Routed):
        rules = {label: None if branch is None else _with_axes(branch, weights) for label, branch in rule.rules.items()}
        return _changed(rule, rules=rules)
    inner = rule._wrapped()
    return rule if inner is None else _changed(rule, rule=_with_axes(inner, weights))


def _default_rest(muon: Muon) -> Rule:
    """AdamW with Muon's settings. If Muon has no momentum, as under `ScheduleFree`, it has none either."""
    shared: Any = {
        name: given_arrays(muon).get(name, getattr(muon, name)) for name in ("lr", "weight_decay", "maximize")
    }
    return AdamW(**shared) if muon.has_momentum else AdamW(betas=(0.0, 0.999), **shared)


def describe_groups(groups: Sequence[Group]) -> list[str]:
    """Each group's rule and parameters. Names that differ only in their numbers share a line."""
    lines = []
    for group in groups:
        alike: dict[tuple[str, tuple[int, ...], Axes | None], list[str]] = {}
        for param, path in group.members.items():
            if param.requires_grad:
                axes = axes_for(group.recipe, param, path) if param.ndim > 1 else None
                alike.setdefault((re.sub(r"\b\d+\b", "*", path[1:]), tuple(param.shape), axes), []).append(path[1:])
        n_values = sum(param.numel() for param in group.members if param.requires_grad)
        lines.append(f"Group {group.number}: {group.template.name} on {n_values:,} values")
        for (pattern, shape, axes), names in alike.items():
            named = names[0] if len(names) == 1 else f"{pattern}, {len(names)} of"
            lines.append(f"    {named} {shape}" + (f", {axes}" if axes else ""))
    return lines
