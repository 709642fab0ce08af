"""The protocol that every optimizer is written in, and how it becomes a recipe."""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import Field
from functools import partial
from typing import ClassVar, Literal, NamedTuple

import numpy as np

from trackopt import _functional
from trackopt._recipe.axes import Axes
from trackopt._recipe.checks import checked_lr, holds_scalar_arrays, is_traced, plain
from trackopt._recipe.passes import (
    Assign,
    Factors,
    Gradient,
    Grads,
    Numbers,
    Pass,
    Scope,
    Skip,
    Sums,
    Update,
    Whole,
    scope,
)
from trackopt._recipe.recipe import (
    AxesOf,
    Givens,
    InitialArrays,
    Number,
    Passes,
    Recipe,
    Route,
    Routes,
    SecondGradient,
    Slot,
    Source,
    WhyUnfit,
    own,
)
from trackopt._recipe.source import CACHED, GIVEN, Given, Settings, copy_of, fields_of, form_of, given_in
from trackopt._state.codecs import PARAMS, RESIDUAL
from trackopt._state.keys import State
from trackopt._state.leaves import GRADIENTS
from trackopt._state.migrations import DIFFERENCE
from trackopt._state.tree import Tree
from trackopt.backends.arrays import Array, Namespace, is_array

LearningRate = float | Callable[[Number], Number]
_RESERVED = (PARAMS, RESIDUAL, DIFFERENCE, *GRADIENTS, "format", "step", "scalar", "rule", "query")
_SLOT_BY_KIND = {"exact": Slot(), "mean": Slot(holds="mean"), "square": Slot(holds="square")}
_PLAIN_TYPES = {float, bool, int, str}
AT_ANCHOR = own(Update(lambda xp, k, x, g, s: s.anchor))


class Branch(NamedTuple):
    """What a rule is for the parameters of one label: the same wrappers, without any `Routed`."""

    rule: "Rule | None"  # None if they are frozen
    pools: tuple[str, ...]


class Rule(Settings):
    """The base class of all optimizers. A rule holds hyperparameters, and the maths that updates one element.

    A subclass is a frozen dataclass with an `lr` field. It names its `slots`, the arrays that it keeps for each
    parameter, and defines `update`. All other hooks are optional.

    In every hook, `xp` is an array API namespace, `k` holds the step's numbers, `x` is a parameter, `g` is its
    gradient, and `s` holds its slots. A hook assigns to `k` and `s`, as in `s.m = ...`, and never writes into an array.
    """

    # Using a rule

    def init(
        self, params: Tree, full_grads: Tree = None, *, n_batches: int | None = None, capturable: bool = False
    ) -> State:
        """Return the state before the first step.

        Args:
            params: An array, or dicts, lists, tuples and JAX pytrees of arrays.
            full_grads: The full gradient at `params`, for SARAH, SPIDER and SVRG.
            n_batches: The number of batches in the data, for SAG and SAGA.
            capturable: Whether to keep the step count and the carried numbers on the parameters' CUDA device.
                `step_inplace` then never waits for the device, and can be captured in a graph.
        """
        return _functional.init(routes_of(self), params, full_grads, n_batches, capturable)

    def step(self, state: State, params: Tree, grads: Tree) -> tuple[State, Tree]:
        """Return the next state and parameters, and leave the inputs unchanged. It uses a kernel wherever it can."""
        return _functional.step(routes_of(self), state, params, grads, inplace=False)

    def step_inplace(self, state: State, params: Tree, grads: Tree) -> tuple[State, Tree]:
        """Take the same step as `step`, but write the results into `state` and `params`, and return those."""
        return _functional.step(routes_of(self), state, params, grads, inplace=True)

    def step_reference(self, state: State, params: Tree, grads: Tree) -> tuple[State, Tree]:
        """Take the same step as `step`, but run the rule's Python code as it is written, and never a kernel."""
        return _functional.step_from_scratch(routes_of(self), state, params, grads, inplace=False, fuse=False)

    def eval_params(self, state: State, params: Tree) -> Tree:
        """Return the parameters to evaluate or export.

        For most rules they are `params` itself. Some rules, such as `ScheduleFree`, take their gradients at a query
        point that is not the one to evaluate, and `params` then holds that query point.
        """
        return _functional.eval_params(routes_of(self), state, params)

    def anchor(self, state: State, params: Tree) -> Tree:
        """Return a copy of the point at which to take the batch's second gradient."""
        return _functional.anchor(routes_of(self), state, params)

    def refresh(self, state: State, params: Tree, full_grads: Tree) -> State:
        """Return a new state that is restarted from the full gradient at `params`."""
        return _functional.refresh(routes_of(self), state, params, full_grads)

    def adopt(self, state: State, params: Tree = None, *, capturable: bool = False) -> State:
        """Return a copy of another rule's state, or of an earlier release's, that this rule can continue from.

        The slots must have the same names. If you give `params`, the arrays are also converted to this rule's storage,
        compact or exact, which the next step would otherwise do. `capturable` means the same as in `init`.
        """
        return _functional.adopt(routes_of(self), state, params, capturable)

    def backend(self, params: Tree) -> str:
        """Return the name of the back end that runs the elementwise passes on these parameters.

        It is "llvm", "cuda" or "foreach". If none of them can run the passes, it is "reference: " and the reason.
        """
        return _functional.backend(routes_of(self), params)

    # Writing a rule

    @property
    def slots(self) -> Sequence[str] | Mapping[str, Slot | str]:
        """The arrays that the rule keeps for each parameter.

        Give a tuple of their names, or a dict from each name to a `Slot`, or to "mean", "square" or "exact". A subclass
        may set this as a plain class attribute.
        """
        return ()

    @property
    def scratch(self) -> Sequence[str] | Mapping[str, str | None]:
        """The names of temporary arrays in `s`, which one pass hands to a later one. They are not stored in the state.

        They have the shape of `x`. A `Whole` pass may also assign one with axes of length 1, which is broadcast without
        taking more memory. To choose their dtypes, give a dict from each name to "bfloat16", or to None for the dtype
        of the state.
        """
        return ()

    @property
    def carried(self) -> Mapping[str, float]:
        """The float64 numbers in `k` that are kept from step to step, as a dict of their initial values."""
        return {}

    @property
    def sums_over(self) -> Literal["all", "tensor"] | None:
        """Whether the `sums` run over "all" parameters or over each "tensor" by itself. It is None without sums."""
        return None

    @property
    def passes(self) -> Sequence[Pass]:
        """The passes that a step runs, in order.

        By default they are `scalars`, then `sums` and `settle` if `sums_over` is set, and then `update`.
        """
        if self.sums_over:
            return Numbers(self.scalars), Sums(self.sums, self.sums_over), Numbers(self.settle), Update(self.update)
        return Numbers(self.scalars), Update(self.update)

    @property
    def lockstep(self) -> bool:
        """Whether all parameters share one step count. In torch, a missing gradient then counts as zero.

        By default they do if one of the rule's own passes runs over all of them.
        """
        return any(getattr(step, "over", None) == "all" for step in self.passes)

    @property
    def second_gradient(self) -> SecondGradient | None:
        """Where the second gradient `h` comes from, if the rule takes a pair `(g, h)` in place of `g`.

        With "previous" or "snapshot", `h` is taken at the point in the slot "anchor". The rule sets that slot on every
        step for "previous", and at each refresh for "snapshot". With "table", the caller stores each batch's last
        gradient and passes it as `h`, and the rule carries the number "n_batches".
        """
        return None

    @property
    def accumulates_rounding(self) -> bool:
        """Whether rounding errors in `g - h` add up over the steps.

        If they do, the torch optimizer refuses a model whose forward and backward passes run in half precision.
        """
        return False

    @property
    def is_descent(self) -> bool:
        """Whether a step is `x - lr*g`, where `g` is the gradient or an estimate of it. `Proximal` needs that."""
        return False

    @property
    def has_momentum(self) -> bool:
        """Whether the rule steps along an average of gradients. By default it does if a slot holds a "mean".

        `ScheduleFree` refuses such a rule, unless it is given `inner_momentum=True`.
        """
        declared = self.slots.values() if isinstance(self.slots, Mapping) else ()
        return any(getattr(slot, "holds", slot) == "mean" for slot in declared)

    @property
    def steps_rows(self) -> bool:
        """Whether a sparse gradient may update only the rows that it lists, and leave the others and their slots alone.

        By default it may if the rule is elementwise, carries no number and has no second gradient or query point.
        """
        is_elementwise = all(type(step) in (Numbers, Gradient, Update) for step in self.passes)
        return is_elementwise and not (self.carried or self.second_gradient or type(self).point is not Rule.point)

    @property
    def takes_dense_step(self) -> bool:
        """Whether a sparse gradient is made dense, so that every row takes the ordinary step."""
        return False

    def check(self) -> None:
        """Raise an error if a hyperparameter is invalid. The base class has already checked `lr`."""

    def why_unfit(self, x: Array) -> str | None:
        """Return the reason why the rule cannot step a parameter of this shape or dtype, or None if it can.

        It is called before any state is made.
        """
        return None

    def axes_of(self, path: str, x: Array) -> Axes | None:
        """Return a parameter's axes. Define this if a `Whole` pass needs them. The pass finds them as `k.axes`.

        It may look at the shape and dtype of `x`, and may raise `ValueError` to refuse the parameter.
        """
        return None

    def begin(self, xp: Namespace, x: Array, s: Scope) -> None:
        """Set the slots that do not start at zero."""

    def scalars(self, xp: Namespace, k: Scope) -> None:
        """Compute the step's numbers in float64, and assign them to `k`.

        `k` already has `k.lr`, the carried numbers, and the step count `k.t`, which is 1 on the first step.
        """

    def sums(self, xp: Namespace, k: Scope, x: Array, g: Grads, s: Scope) -> Factors:
        """Return the inner products that the step needs, as in `{"gg": (g, g)}`. Assignments to `s` are discarded."""
        return {}

    def settle(self, xp: Namespace, k: Scope) -> None:
        """Compute further numbers from the sums. `k` now has each sum under its name, as in `k.gg`."""

    def update(self, xp: Namespace, k: Scope, x: Array, g: Grads, s: Scope) -> Array:
        """Assign the new slots, and return the new `x`."""
        raise TypeError(f"{type(self).__name__} must define update, or passes of its own")

    def gradient(self, x: Array, g: Array) -> Array:
        """Return the gradient after `maximize` and coupled weight decay. This is the one that `Tracked` tracks."""
        return g

    def point(self, xp: Namespace, k: Scope, x: Array, s: Scope) -> Array:
        """Return the point to evaluate, from the slots and the carried numbers. Define this if `x` is a query point."""
        return x

    def point_share(self, k: Scope) -> float:
        """Return the share by which the last step moved the point, from the carried numbers in `k`.

        Define this if a step has the form `point += share*(x - point)`. In torch, running statistics such as
        BatchNorm's are then averaged with the same share, so that they match the point.
        """
        return 1.0

    def forget(self, xp: Namespace, k: Scope) -> None:
        """Reset the carried numbers so that `point` returns `x`. Define this together with `point`.

        It is called when new weights have been loaded.
        """

    def restart(self, xp: Namespace, x: Array, g: Array, s: Scope) -> None:
        """Set the slots from the full gradient `g`. Define this if the rule needs `refresh`."""

    def default_lr(self, size: int) -> float:
        """Return the learning rate for parameters with `size` values. Define this if `lr` may be None."""
        raise TypeError(f"{type(self).__name__} needs an lr")

    def learning_rate(self, count: Number, size: int) -> Number:
        """Return `k.lr` for the step that follows `count` steps, on parameters with `size` values."""
        lr = self.lr  # type: ignore[attr-defined]
        if lr is None:
            return self.default_lr(size)
        return lr(count) if callable(lr) else lr

    def initial_arrays(
        self, shapes: list[tuple[int, ...]], match: Callable[[Tree, str], list[np.ndarray]]
    ) -> Mapping[str, list[np.ndarray]]:
        """Return the initial values of the slots that are filled from array hyperparameters, as a list for each slot.

        Each list has an array for each leaf of the parameters, and `shapes` has those leaves' shapes.
        `match(tree, name)` turns the hyperparameter `name`, whose value is `tree`, into such a list.
        """
        return {}

    # Derived from the above

    @property
    def has_query_point(self) -> bool:
        """Whether `eval_params` differs from the parameters."""
        return any(route.recipe.point for route in routes_of(self).by_label.values())

    @property
    def refreshes(self) -> bool:
        """Whether the rule needs full gradients."""
        return bool(routes_of(self).any.restart)

    def children(self) -> tuple["Rule", ...]:
        """Return the rules that this one runs, which are a wrapper's `rule` or the rules of `Routed`."""
        return ()

    def is_on(self, name: str) -> bool:
        """Return whether the numeric field `name` is in use. In a hook, branch on this and not on the field itself.

        A field is in use if it is not 0, or if it was given as an array, whose value may change later.
        """
        return name in given_arrays(self) or bool(getattr(self, name))

    def __post_init__(self) -> None:
        for field in fields_of(type(self)):
            given = getattr(self, field.name)
            is_plain = type(given) is type(field.default) and type(given) in _PLAIN_TYPES
            if not is_plain or field.name == "lr":
                self._normalise_field(field, given)
        self.check()

    def _normalise_field(self, field: Field[object], given: Array) -> None:
        if field.name == "lr" and (hasattr(given, "named_parameters") or isinstance(given, Iterator)):
            name = type(self).__name__  # a model can be called, and so would pass for a schedule
            raise TypeError(f"trackopt.{name} is a rule, and takes no parameters; in torch, use trackopt.torch.{name}")
        """Check a field and store it as plain Python values. If it came as arrays, also remember those."""
        if type(field.default) is tuple and is_array(given) and given.ndim == 1:
            given = tuple(given[i] for i in range(given.shape[0]))  # views, which follow the array
        value = plain(given)
        if type(field.default) is bool and value not in (True, False):
            raise TypeError(f"{field.name} must be True or False, not {value!r}")
        if field.name == "lr" and not callable(value) and not (value is None and field.default is None):
            value = checked_lr(value)
        if value is not given:
            object.__setattr__(self, field.name, value)
        if type(given) is not float and holds_scalar_arrays(given):
            self.__dict__[GIVEN] = Given({**given_arrays(self), field.name: given})

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != CACHED}

    # Wrappers override these

    _only_routes: ClassVar[bool] = False

    def _name(self) -> str:
        """Such as "SARAH(Adam)". Saved state is recognised by it, so a field `rule` shows in any rule's name."""
        inner = getattr(self, "rule", None)
        return type(self).__name__ + (f"({inner._name()})" if isinstance(inner, Rule) else "")

    def _wrapped(self) -> "Rule | None":
        """The rule that this one runs, and takes its `lr` from. A rule that only holds another in a field has none."""
        return None

    def _branches(self) -> dict[str, Branch]:
        return {"": Branch(self, ("",))}

    def _label(self, path: str, x: Array) -> str:
        return ""

    def _given_label(self, label: str) -> Hashable:
        """The key of `Routed.rules` that a label stands for. Those of nested ones stay joined by "/"."""
        inner = self._wrapped()
        return label if inner is None else inner._given_label(label)

    def _recipe(self) -> Recipe:
        second, passes, hooks = self.second_gradient, self.passes, hooks_of(self)
        slots = checked_slots(self, self.slots, self.carried, passes)
        has_anchor = second in ("previous", "snapshot")
        return Recipe(
            name=type(self).__name__,
            slots=slots,
            scratch=tuple(self.scratch),
            narrow_scratch=narrow_scratch_of(self),
            axes_of=hooks.axes_of,
            carried=self.carried,
            step=own(*passes),
            begin=hooks.begin,
            restart=hooks.restart,
            point=hooks.point,
            point_share=hooks.point_share,
            forget=hooks.forget,
            at_anchor=AT_ANCHOR if has_anchor else (),
            learning_rate=self.learning_rate,
            initial_arrays=hooks.initial_arrays,
            why_unfit=hooks.why_unfit,
            has_shaped_slots=any([slot.shape for slot in slots.values()]),  # noqa: C419
            lockstep=self.lockstep,
            accumulates_rounding=self.accumulates_rounding,
            second_gradient=second,
            anchor="anchor" if has_anchor else None,
            is_descent=self.is_descent,
            steps_rows=self.steps_rows,
            takes_dense_step=self.takes_dense_step,
            n_batches="n_batches" if second == "table" else None,
        )


class Hooks(NamedTuple):
    """The optional hooks that a rule defines, as its recipe holds them."""

    begin: Passes
    restart: Passes
    point: Passes
    forget: Passes
    point_share: Callable[[Mapping[str, float]], float] | None
    initial_arrays: InitialArrays | None
    why_unfit: WhyUnfit | None
    axes_of: AxesOf | None


def hooks_of(rule: Rule) -> Hooks:
    kind = type(rule)
    return Hooks(
        begin=() if kind.begin is Rule.begin else own(Assign(lambda xp, k, x, g, s: rule.begin(xp, x, s))),
        restart=() if kind.restart is Rule.restart else own(Assign(lambda xp, k, x, g, s: rule.restart(xp, x, g, s))),
        point=() if kind.point is Rule.point else own(Update(lambda xp, k, x, g, s: rule.point(xp, k, x, s))),
        forget=() if kind.forget is Rule.forget else own(Numbers(rule.forget)),
        point_share=None if kind.point_share is Rule.point_share else lambda k: rule.point_share(scope(k)),
        initial_arrays=None if kind.initial_arrays is Rule.initial_arrays else rule.initial_arrays,
        why_unfit=None if kind.why_unfit is Rule.why_unfit else rule.why_unfit,
        axes_of=None if kind.axes_of is Rule.axes_of else rule.axes_of,
    )


def narrow_scratch_of(rule: Rule) -> tuple[str, ...]:
    scratch = rule.scratch
    if type(scratch) is tuple or not isinstance(scratch, Mapping):
        return ()
    if not all([dtype in (None, "bfloat16") for dtype in scratch.values()]):  # noqa: C419
        raise ValueError(f'in {type(rule).__name__}, the dtype of a scratch array must be None or "bfloat16"')
    return tuple([name for name, dtype in scratch.items() if dtype])


def require_rule(name: str, rule: object) -> None:
    if hasattr(rule, "param_groups"):
        raise TypeError(
            f"{name} must be a rule such as trackopt.Adam(), not a torch optimizer. "
            "Wrap the rule first, as in trackopt.torch.Optimizer(model, trackopt.Averaged(trackopt.Adam()))"
        )
    if not isinstance(rule, Rule):
        raise TypeError(f"{name} must be a rule such as trackopt.Adam(), not {rule!r}")
    if not getattr(getattr(rule, "__dataclass_params__", None), "frozen", False):
        raise TypeError(f"{type(rule).__name__} must be a @dataclass(frozen=True), or its kernel could hold old values")


def checked_slots(
    rule: Rule, declared: Sequence[str] | Mapping[str, Slot | str], carried: Collection[str], passes: Sequence[Pass]
) -> dict[str, Slot]:
    """Refuse a rule that is defined wrongly, and give a `Slot` for each that it has declared."""
    kind, name = type(rule), type(rule).__name__
    require_rule("rule", rule)
    slots = {}
    forms = declared if isinstance(declared, Mapping) else dict.fromkeys(declared, "exact")
    for slot, form in forms.items():
        found = _SLOT_BY_KIND.get(form) if isinstance(form, str) else form
        if type(found) is not Slot or found.holds not in _SLOT_BY_KIND or isinstance(declared, str):
            raise TypeError(
                f'{name}.slots must be a tuple of names, such as ("m",), '
                'or a dict of "mean", "square", "exact" or trackopt.Slot'
            )
        if not (found.shape is None or callable(found.shape)):
            raise TypeError(f"in {name}, the shape of the slot {slot!r} must be a function, not {found.shape!r}")
        slots[slot] = found
    if isinstance(rule.scratch, str):
        raise TypeError(f'{name}.scratch must be a tuple of names, such as ("u",)')
    for slot in (*slots, *rule.scratch):
        if slot in _RESERVED or not slot.isidentifier():
            raise ValueError(f"{name} cannot have a slot named {slot!r}")
    if carried and not all(map(str.isidentifier, carried)):
        raise ValueError(f"the carried numbers of {name} need names that are identifiers, not {list(carried)}")
    has_unused_sums = kind.sums is not Rule.sums and Sums not in map(type, passes)
    if has_unused_sums and kind.sums_over is Rule.sums_over and kind.passes is Rule.passes:
        raise TypeError(f'{name} defines sums, so it must set sums_over to "all" or "tensor"')
    for step in passes:
        if type(step) is not Numbers and type(step) is not Update:
            _check_pass(name, step, [*slots, *rule.scratch])
    return slots


def _check_pass(name: str, step: Pass, arrays: list[str]) -> None:
    if type(step) not in (Numbers, Sums, Update, Gradient, Whole, Skip):
        raise TypeError(f"{name}.passes has {step!r}, which is not a Numbers, Sums, Update, Gradient or Whole")
    if isinstance(step, Whole):
        for option in ("when", "reads", "writes", "stacked"):
            if getattr(step, option) not in (None, False) and step.over == "all":
                raise ValueError(f'a pass of {name} has `{option}`, so it must run over "tensor"')
        for option, allowed in (("reads", ["x", "g", *arrays]), ("writes", ["x", *arrays])):
            names = getattr(step, option)
            if names is not None and (type(names) is not tuple or not all(array in allowed for array in names)):
                raise ValueError(f"in {name}, the {option} of a pass must be a tuple among {allowed}, not {names!r}")
    if isinstance(step, (Sums, Whole)) and step.over not in ("all", "tensor"):
        raise ValueError(f'a pass of {name} must run over "all" or "tensor", not {step.over!r}')


def given_arrays(rule: Rule) -> Mapping[str, object]:
    """The original arrays of the numeric fields that were given in torch or JAX. They may change, or be traced."""
    return rule.__dict__.get(GIVEN, {})


def recipe_of(rule: Rule) -> Recipe:
    """The recipe of a rule without `Routed`. It refers to the rule."""
    floats: list[float] = []
    given = [value for layer in layers(rule) for name, value in given_arrays(layer).items() if name != "lr"]
    form = form_of(rule, floats)
    source = Source(
        form,
        floats,
        is_traced=bool(given) and is_traced(given),
        remake=lambda fields: fields.copy_of(rule)._recipe(),
        kept={},
        given=partial(_givens, rule),
    )
    return rule._recipe()._replace(source=source)


def innermost_of(rule: Rule) -> Rule:
    """The layer that has the `lr`, in a rule without `Routed`."""
    *_, innermost = layers(rule)
    return innermost


def has_schedule(rule: Rule) -> bool:
    """Whether `k.lr` may depend on the step count, in a rule without `Routed`."""
    innermost = innermost_of(rule)
    return callable(getattr(innermost, "lr", None)) or type(innermost).learning_rate is not Rule.learning_rate


def _givens(rule: Rule) -> Givens:
    innermost = innermost_of(rule)
    return Givens(
        arrays=list(given_in(rule, [])),
        lr=given_arrays(innermost).get("lr"),
        has_schedule=has_schedule(rule),
        has_default_lr=getattr(innermost, "lr", None) is None,
        derived=[name for layer in layers(rule) if given_arrays(layer) for name in _derived_floats(layer)],
    )


def _derived_floats(rule: Rule) -> list[str]:
    """The names of the floats that the rule computed when it was made, and did not get as arguments."""
    arguments = [field.name for field in fields_of(type(rule)) if field.init]
    return [name for name, value in vars(copy_of(rule)).items() if type(value) is float and name not in arguments]


def routes_of(rule: Rule) -> Routes:
    routes = rule.__dict__.get(CACHED)
    if routes is None:
        # The recipes refer to a copy. Otherwise the rule would be in a reference cycle, which delays freeing it.
        copy = copy_of(rule)
        branches = copy._branches()
        by_label = {label: Route(recipe_of(b.rule), b.pools) for label, b in branches.items() if b.rule is not None}
        label = None if "" in branches else copy._label
        first = next(iter(by_label.values())).recipe
        routes = rule.__dict__[CACHED] = Routes(copy._name(), by_label, label, first, replays=[])
    return routes


def layers(rule: Rule) -> Iterator[Rule]:
    """The rule and all that it wraps or routes to, from the outside in. `Routed` itself is left out."""
    if not rule._only_routes:
        yield rule
    for child in rule.children():
        yield from layers(child)
