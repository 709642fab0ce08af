"""The protocol for rules that run another rule, and add passes and state of their own."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from trackopt._protocol.rule import Branch, Rule, checked_slots, hooks_of, narrow_scratch_of, require_rule, routes_of
from trackopt._recipe.passes import Pass, Skip
from trackopt._recipe.recipe import InitialArrays, Recipe, SecondGradient, Slot, WhyUnfit, own
from trackopt._recipe.source import copy_of
from trackopt.backends.arrays import Array


class Composite(Rule):
    """A rule that is made of others. It has no `lr`, and what it needs and stores is read from its recipes."""

    def _recipes(self) -> list[Recipe]:
        return [route.recipe for route in routes_of(self).by_label.values()]

    @property
    def slots(self) -> tuple[str, ...]:
        return tuple({name: None for recipe in self._recipes() for name in recipe.slots})

    @property
    def carried(self) -> Mapping[str, float]:
        return {name: first for recipe in self._recipes() for name, first in recipe.carried.items()}

    @property
    def second_gradient(self) -> SecondGradient | None:
        return routes_of(self).any.second_gradient

    @property
    def lockstep(self) -> bool:
        return any(recipe.lockstep for recipe in self._recipes())

    @property
    def is_descent(self) -> bool:
        return all(recipe.is_descent for recipe in self._recipes())

    @property
    def steps_rows(self) -> bool:
        return all(recipe.steps_rows for recipe in self._recipes())

    @property
    def takes_dense_step(self) -> bool:
        return all(recipe.takes_dense_step for recipe in self._recipes())

    @property
    def accumulates_rounding(self) -> bool:
        return any(recipe.accumulates_rounding for recipe in self._recipes())

    @property
    def has_momentum(self) -> bool:
        return False


class Wrapper(Composite):
    """A rule that runs another one, with passes of its own before and after that rule's, in the same kernel.

    A subclass is a frozen dataclass with a field `rule`. It has no `lr`, since `k.lr` and `k.t` are those of `rule`.
    Its passes see its own slots and numbers, and never those of `rule`, which are stored with the prefix "rule.".
    `x` and `g` are shared by the wrapper and all the rules inside it.

    It may define these hooks of `Rule`: `check`, `why_unfit`, `scratch`, `initial_arrays`, `begin`, `point`,
    `point_share`, `forget` and `has_momentum`. It may also define `scalars`, `sums`, `settle` and `update`, which run
    after the step of `rule`.

    A wrapper's `slots` and `carried` include those of the rules inside it. So it declares its own state in `own_slots`
    and `own_carried`.
    """

    # Compact and Amended change how a rule runs, and not what it stores, so they are on its level and take its name.
    _is_transparent: ClassVar[bool] = False
    _comes_after_guards: ClassVar[bool] = False  # whether `before` waits until an inner guard has clipped the gradient

    @property
    def own_slots(self) -> Sequence[str] | Mapping[str, Slot | str]:
        """The arrays that the wrapper keeps for each parameter, in any form that `Rule.slots` accepts.

        If one is a `Slot` with `is_average`, `begin` also runs whenever the averages of the weights start anew.
        """
        return ()

    @property
    def own_carried(self) -> Mapping[str, float]:
        """The numbers that the wrapper keeps from step to step, as a dict of their initial values."""
        return {}

    @property
    def before(self) -> Sequence[Pass]:
        """The passes before the step of `rule`. If that rule takes two gradients, they see its estimate."""
        return ()

    @property
    def after(self) -> Sequence[Pass]:
        """The passes after the step of `rule`, which see the new `x`.

        By default they are those of `scalars`, `sums`, `settle` and `update` that are defined, and not in `before`.
        """
        default_hooks = (Rule.scalars, Rule.settle, Rule.update)
        used_before = [getattr(step, "function", None) for step in self.before]
        return [
            step
            for step in self.passes
            if getattr(step.function, "__func__", None) not in default_hooks and step.function not in used_before
        ]

    @property
    def keeps_descent(self) -> bool:
        """Whether the `is_descent` of `rule` still holds under the wrapper."""
        return False

    @property
    def keeps_rows(self) -> bool:
        """Whether a sparse gradient is handled as `rule` alone would handle it. If not, it is refused."""
        return False

    def children(self) -> tuple[Rule, ...]:
        inner = self._wrapped()
        return () if inner is None else (inner,)

    def gradient(self, x: Array, g: Array) -> Array:
        """Return the gradient after the `maximize` and the coupled weight decay of `rule`."""
        return self._inner.gradient(x, g)

    def __post_init__(self) -> None:
        kind = type(self)
        if kind.slots is not Composite.slots or kind.carried is not Composite.carried:
            raise TypeError(f"{kind.__name__} is a wrapper, so it names its state in own_slots and own_carried")
        if not hasattr(self, "rule"):
            raise TypeError(f"{kind.__name__} is a wrapper, so it needs a field named rule")
        require_rule("rule", self._inner)
        super().__post_init__()
        routes_of(self)  # so that a nesting which makes no sense is refused now

    @property
    def _inner(self) -> Rule:
        return self.rule  # type: ignore[attr-defined]

    def _wrapped(self) -> Rule | None:
        return self.rule  # type: ignore[attr-defined]

    def _name(self) -> str:
        return self._inner._name() if self._is_transparent else super()._name()

    def _label(self, path: str, x: Array) -> str:
        return self._inner._label(path, x)

    def _branches(self) -> dict[str, Branch]:
        branches = {}
        for label, (inner, pools) in self._inner._branches().items():
            pools = pools if self._is_transparent else ("", *pools)  # every label shares this wrapper
            if inner is None:  # the label is frozen
                branches[label] = Branch(None, pools)
            else:
                branches[label] = Branch(self if inner is self._inner else copy_of(self, rule=inner), pools)
        return branches

    def _recipe(self) -> Recipe:
        inner = self._inner._recipe()
        inner = inner if self._is_transparent else inner.nested()
        before, after, hooks = self.before, self.after, hooks_of(self)
        slots = checked_slots(self, self.own_slots, self.own_carried, [*before, *after])
        begins_anew = hooks.begin if any([slot.is_average for slot in slots.values()]) else ()  # noqa: C419
        recipe = inner._replace(
            name=self._name(),
            slots={**slots, **inner.slots},
            scratch=(*self.scratch, *inner.scratch),
            narrow_scratch=(*narrow_scratch_of(self), *inner.narrow_scratch),
            axes_of=hooks.axes_of or inner.axes_of,
            carried={**self.own_carried, **inner.carried},
            step=inner.around(before, own(*after), self._comes_after_guards),
            begin=(*inner.begin, *hooks.begin),
            restart=(*inner.restart, *hooks.restart),
            point=(*inner.point, *hooks.point),
            forget=(*inner.forget, *begins_anew, *hooks.forget),
            point_share=hooks.point_share or inner.point_share,
            initial_arrays=_both_initial_arrays(hooks.initial_arrays, inner.initial_arrays),
            why_unfit=_either_reason(hooks.why_unfit, inner.why_unfit),
            has_shaped_slots=inner.has_shaped_slots or any([slot.shape for slot in slots.values()]),  # noqa: C419
            lockstep=inner.lockstep or _couples_parameters([*before, *after]),
            is_descent=inner.is_descent and self.keeps_descent,
            steps_rows=inner.steps_rows and self.keeps_rows,
            takes_dense_step=inner.takes_dense_step and self.keeps_rows,
        )
        return self._adjusted(recipe, inner)

    def _adjusted(self, recipe: Recipe, inner: Recipe) -> Recipe:
        """Lets one of our wrappers refuse an inner rule, or set what has no public hook."""
        return recipe


def _couples_parameters(passes: Sequence[Pass]) -> bool:
    """Whether these passes need one count for all parameters. A guard's sum does not: it only decides on a skip."""
    return Skip not in map(type, passes) and any([getattr(step, "over", None) == "all" for step in passes])  # noqa: C419


def _both_initial_arrays(first: InitialArrays | None, second: InitialArrays | None) -> InitialArrays | None:
    if first is None or second is None:
        return first or second
    return lambda shapes, match: {**first(shapes, match), **second(shapes, match)}


def _either_reason(first: WhyUnfit | None, second: WhyUnfit | None) -> WhyUnfit | None:
    if first is None or second is None:
        return first or second
    return lambda x: first(x) or second(x)
