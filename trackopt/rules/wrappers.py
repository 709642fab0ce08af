"""Rules that are made of other rules."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any

from trackopt._protocol.rule import Branch, Rule, given_arrays, layers, require_rule
from trackopt._protocol.wrapper import Composite, Wrapper
from trackopt._recipe.checks import is_traced, require, require_count
from trackopt._recipe.passes import Assign, Factors, Gradient, Grads, Numbers, Pass, Scope, Skip, Sums, Update
from trackopt._recipe.recipe import DUE, EXTRA_STEPS, Recipe, Slot, own
from trackopt.backends.arrays import Array, Namespace
from trackopt.rules.adam import Adam
from trackopt.rules.decentralised import Decentralised

_HEADROOM = 32.0  # so that a rule can add up a thousand squares of a gradient that a guard lets through
_SAFE_NORM = 5e17  # with that headroom, float32 holds the square of a gradient of this length


@dataclass(frozen=True)
class Guarded(Wrapper):
    """Clips any rule's gradient, and skips a step whose gradient is not finite.

        norm = |g|        (over all leaves, in float64; with two gradients, of the rule's estimate)
        g *= min(1, max_norm/norm),  or if norm is not finite, nothing changes

    A step is also skipped if the gradient, after clipping, is so large that averages of its square would overflow.
    The state has `last_norm`, the latest norm before clipping, and `skipped`, the number of steps skipped so far.

    Args:
        rule: The rule to wrap. It supplies the `lr`.
        max_norm: The largest norm of the gradient that is not clipped. With None, nothing is clipped.
        patience: How many steps in a row may be skipped. One more raises an error. Under a tracer such as `jax.jit`,
            which cannot raise, that step is taken instead.
    """

    rule: Rule
    max_norm: float | None = None
    patience: int = 100

    own_carried = {"last_norm": 0.0, "skipped": 0.0, "skipped_in_a_row": 0.0}  # noqa: RUF012
    keeps_descent = keeps_rows = True

    def check(self) -> None:
        if self.max_norm is not None:
            require("max_norm", self.max_norm, bounds="(]")
        require_count("patience", self.patience, least=0)
        for layer in layers(self.rule):
            if isinstance(layer, Decentralised):
                raise ValueError(
                    f"Guarded cannot wrap {type(layer).__name__}: neighbours would wait for a skipped step"
                )

    @property
    def before(self) -> Sequence[Pass]:
        clipping = [] if self.max_norm is None else [Gradient(self.clipped)]
        return [Sums(self.sums, "all"), Numbers(self.settle), *clipping, Skip(self.out_of_patience)]

    def _adjusted(self, recipe: Recipe, inner: Recipe) -> Recipe:
        if self.max_norm is not None and inner.estimated_at() is None:
            raise ValueError(f"Guarded cannot clip for {inner.name}, which has no Gradient pass for its estimate")
        return recipe._replace(shared=(*self.own_carried, *inner.shared))

    def sums(self, xp: Namespace, k: Scope, x: Array, g: Array, s: Scope) -> Factors:
        g, h = g if type(g) is tuple else (g, None)
        sums = {"gg": (g, g)} if h is None else {"gg": (g, g), "hh": (h, h)}
        if self.max_norm is None or is_traced(self.max_norm) or self.max_norm > _SAFE_NORM:
            # The square has the dtype of the state. If it overflows this sum is NaN, and otherwise 0.
            sums["overflow"] = (xp.square(_HEADROOM * g), 0.0)
        return sums

    def settle(self, xp: Namespace, k: Scope) -> None:
        k.last_norm = xp.sqrt(k.gg)
        is_bad = ~xp.isfinite(k.gg + getattr(k, "hh", 0.0))
        if hasattr(k, "overflow"):
            is_bad = is_bad | (xp.isnan(k.overflow) & (self.max_norm is None or self.max_norm > _SAFE_NORM))
        k.skipped_in_a_row = xp.where(is_bad, k.skipped_in_a_row + 1, 0.0)
        k.gives_up = k.skipped_in_a_row > self.patience
        k.skip = is_bad & ~k.gives_up
        k.skipped = xp.where(k.skip, k.skipped + 1, k.skipped)
        if self.max_norm is not None:
            k.shrink = 1 / xp.maximum(k.last_norm / self.max_norm, 1.0)

    def out_of_patience(self) -> RuntimeError:
        return RuntimeError(
            f"the gradient is too large or not finite, and patience={self.patience} steps in a row were skipped"
        )

    def clipped(self, xp: Namespace, k: Scope, x: Array, g: Array, s: Scope) -> Array:
        return k.shrink * g


@dataclass(frozen=True)
class Averaged(Wrapper):
    """Keeps a running average of any rule's weights, which `eval_params` returns. Training is not changed.

        a += c*(x - a),  c = (power+1)/(t+power),  or with decay  c = max(1 - decay, 1/t)

    An iterate enters the average only at the start of the next step, or in `eval_params`. So if you mask or clamp the
    parameters after a step, the average includes that change. Until then, the state keeps the iterate's `c` as `due`.

    Args:
        rule: The rule to wrap. It supplies the `lr`. If it has a query point, `x` is its `eval_params`.
        power: Step `t` gets a weight of about `t**power` (Shamir and Zhang, 2013). A power of 0 gives the plain mean.
        decay: The share of the average that each step keeps. If it is given, `power` is not used.
    """

    rule: Rule
    power: float = 8
    decay: float | None = None

    own_slots = {"average": Slot(is_average=True)}  # noqa: RUF012
    own_carried = {DUE: 0.0, EXTRA_STEPS: 0.0}  # noqa: RUF012

    def check(self) -> None:
        require("power", self.power)
        if self.decay is not None:
            require("decay", self.decay, 0, 1, "[]")

    def _adjusted(self, recipe: Recipe, inner: Recipe) -> Recipe:
        at_rest = own(Numbers(self.scalars), Numbers(self.count_rest))
        return recipe._replace(rest=(*inner.rest, *at_rest), averages=("", *inner.averages))

    def begin(self, xp: Namespace, x: Array, s: Scope) -> None:
        s.average = x

    def point(self, xp: Namespace, k: Scope, x: Array, s: Scope) -> Array:
        s.average = s.average + k.due * (x - s.average)
        return s.average

    def point_share(self, k: Scope) -> float:
        return k.due

    def scalars(self, xp: Namespace, k: Scope) -> None:
        t = k.t + k.extra_steps  # the average's own count, which can be ahead of the rule's or behind it
        k.due = (self.power + 1) / (t + self.power) if self.decay is None else xp.maximum(1 / t, 1 - self.decay)

    def count_rest(self, xp: Namespace, k: Scope) -> None:
        k.extra_steps = k.extra_steps + 1

    def forget(self, xp: Namespace, k: Scope) -> None:
        k.due, k.extra_steps = 0.0, 1 - k.t


@dataclass(frozen=True)
class ScheduleFree(Wrapper):
    """Lets any rule train without a decay of `lr` (Defazio et al., 2024). Keep the warm-up, and drop the momentum.

        z += the rule's step from y
        x += c*(z - x),  c = top^2/(sum of top^2 so far),  top = the largest lr so far
        y = (1-beta)*z + beta*x

    The parameters hold `y`, the query point at which gradients are taken. The point to evaluate and export is `x`,
    which `eval_params` returns.

    Args:
        rule: The rule to wrap. It supplies the `lr`. With `AdamW(betas=(0, b2))` you get the paper's Schedule-Free
            AdamW.
        beta: How near `y` is to `x`. It takes the place of momentum.
        inner_momentum: Whether `rule` may have a momentum of its own as well. That often trains worse, so it is
            refused unless you ask for it.
    """

    rule: Rule
    beta: float = 0.9
    _: KW_ONLY
    inner_momentum: bool = field(default=False, metadata={"is_group_option": False})

    own_slots = {"z": Slot(is_average=True)}  # noqa: RUF012
    own_carried = {"top": 0.0, "weights": 0.0}  # noqa: RUF012
    scratch = ("y",)

    def check(self) -> None:
        require("beta", self.beta, 0, 1, "(]")
        with_momentum = [layer for layer in layers(self.rule) if layer.has_momentum]
        if with_momentum and not self.inner_momentum:
            raise ValueError(
                f"ScheduleFree takes the place of momentum, but its {type(with_momentum[0]).__name__} has one too: "
                "give that rule betas=(0, b2) or momentum=0, and OneCycleLR cycle_momentum=False; "
                "or pass inner_momentum=True to keep both"
            )

    @property
    def before(self) -> Sequence[Pass]:
        return [Numbers(self.scalars), Update(self.hold)]

    def _adjusted(self, recipe: Recipe, inner: Recipe) -> Recipe:
        if inner.point:
            raise ValueError(f"ScheduleFree cannot wrap {inner.name}, whose parameters are not the point to evaluate")
        if isinstance(self.rule, Adam) and "betas" not in given_arrays(self.rule) and self.rule.betas[0] == 0:
            # With b1 = 0, Adam's m is just g. So it becomes a scratch array, which each step starts at 0.
            return recipe._replace(
                slots={name: slot for name, slot in recipe.slots.items() if name != "rule.m"},
                scratch=(*recipe.scratch, "rule.m"),
                step=((1, Assign(lambda xp, k, x, g, s: setattr(s, "m", 0.0))), *recipe.step),
            )
        return recipe

    def __setstate__(self, state: dict[str, object]) -> None:
        """A pickle from release 0.2 has no `inner_momentum`. That release allowed any momentum, so it is True."""
        vars(self).update({"inner_momentum": True} | state)

    def point(self, xp: Namespace, k: Scope, x: Array, s: Scope) -> Array:
        """The paper's `x`. A weight that is exactly 0 has been masked, while its `z` has run on."""
        y = x
        return xp.where(y == 0, y, y + (1 - 1 / self.beta) * (s.z - y))

    def point_share(self, k: Scope) -> float:
        c = k.top**2 / k.weights if k.weights else 1.0
        return c / (1 - self.beta * (1 - c))

    def forget(self, xp: Namespace, k: Scope) -> None:
        k.top = k.weights = 0.0

    def begin(self, xp: Namespace, x: Array, s: Scope) -> None:
        s.z = x

    def scalars(self, xp: Namespace, k: Scope) -> None:
        k.top = xp.maximum(k.top, k.lr)
        k.weights = k.weights + k.top**2
        k.c = k.top**2 / xp.where(k.weights == 0, 1.0, k.weights)
        k.share = 1 - self.beta * (1 - k.c)

    def hold(self, xp: Namespace, k: Scope, x: Array, g: Grads, s: Scope) -> Array:
        s.y = x
        return x

    def update(self, xp: Namespace, k: Scope, x: Array, g: Grads, s: Scope) -> Array:
        move, apart = x - s.y, s.z - s.y
        s.z = s.z + move
        return s.y + (k.c * apart + k.share * move)


def thresholded(xp: Namespace, x: Array, by: Array) -> Array:
    """Soft thresholding: move `x` towards 0 by `by`, and stop at 0."""
    return x - xp.where(x > by, by, xp.where(x < -by, -by, x))


@dataclass(frozen=True)
class Proximal(Wrapper):
    """Adds the penalty `l1*|x|_1` to the loss, and gives exact zeros.

        x = sign(x)*max(|x| - lr*l1, 0)        (after the rule's step)

    A complex parameter is stepped as pairs of reals, so its penalty is on `|Re| + |Im|` and not on its modulus.

    Args:
        rule: The rule to wrap. It must be SGD without momentum, or an estimator such as SAGA or SVRG that steps with
            such an SGD. Any other rule is refused, because it would converge to the wrong point.
        l1: The strength of the penalty.
    """

    rule: Rule
    l1: float = 0.0

    def check(self) -> None:
        require("l1", self.l1)

    def _adjusted(self, recipe: Recipe, inner: Recipe) -> Recipe:
        if not inner.is_descent:
            raise ValueError(
                f"Proximal cannot wrap {inner.name} with these settings, since its step is not -lr times a gradient: "
                "use SGD without momentum, SAGA or SVRG, and put other wrappers outside"
            )
        return recipe._replace(l1=self.l1)

    def update(self, xp: Namespace, k: Scope, x: Array, g: Grads, s: Scope) -> Array:
        return thresholded(xp, x, k.lr * self.l1)


@dataclass(frozen=True)
class Compact(Wrapper):
    """Stores any rule's moving averages in 8 bits, and also the residual of half-precision weights.

    The rounding is dithered, so that an average which changes slowly does not get stuck. Tensors of fewer than 1,024
    values are stored exactly.

    Only the storage changes, and it also changes for any wrappers around `Compact`. The rule keeps its name, and can
    continue from a state that was stored exactly.

    Args:
        rule: The rule to wrap. It supplies the `lr`.
    """

    rule: Rule

    keeps_descent = keeps_rows = _is_transparent = True

    def _adjusted(self, recipe: Recipe, inner: Recipe) -> Recipe:
        return recipe._replace(is_compact=True)


@dataclass(frozen=True)
class Routed(Composite):
    """Gives each parameter one of several rules, for example to decay only some weights or to freeze others.

    The function `by` gives each parameter a label, and each label's rule sees only the parameters with that label.
    A wrapper around `Routed` sees all parameters except the frozen ones. The gradients of frozen parameters are never
    read, and may be None.

    Args:
        rules: A dict from each label to its rule, or to None to freeze the parameters with that label.
        by: A function `by(path, x)` that returns a parameter's label. `path` is the parameter's path, such as
            "layer/w", or in torch its name. The function may look at the shape and dtype of `x`.
    """

    rules: Mapping[Any, Rule | None]
    by: Callable[[str, Array], Hashable]

    _only_routes = True

    def check(self) -> None:
        if not isinstance(self.rules, Mapping) or not callable(self.by):
            raise TypeError("Routed takes a dict of rules by label, and a function by(path, x) that gives a label")
        object.__setattr__(self, "rules", dict(self.rules))
        names = list(map(str, self.rules))
        if len(set(names)) < len(names) or not all(name and "/" not in name for name in names):
            raise ValueError(f'labels must differ as strings, and not be empty or hold a "/", as in {names}')
        stepping = {label: rule for label, rule in self.rules.items() if rule is not None}
        for label, rule in stepping.items():
            require_rule(f"rules[{label!r}]", rule)
        if not stepping:
            raise ValueError("Routed needs a rule for at least one label")
        if len({(rule.second_gradient, rule.refreshes) for rule in stepping.values()}) > 1:
            raise ValueError(
                "the rules of Routed must all take their gradients in the same way: "
                "put the estimator outside, as in SVRG(rule=Routed(...))"
            )

    def children(self) -> tuple[Rule, ...]:
        return tuple([rule for rule in self.rules.values() if rule is not None])

    def __hash__(self) -> int:
        return hash((frozenset(self.rules.items()), self.by))

    def _name(self) -> str:
        names = sorted(f"{label}={rule and rule._name()}" for label, rule in self.rules.items())
        return f"Routed({','.join(names)})"

    def _branches(self) -> dict[str, Branch]:
        branches = {}
        for label, rule in self.rules.items():
            inner_branches = {"": Branch(None, ())} if rule is None else rule._branches()
            for inner_label, branch in inner_branches.items():
                pools = tuple(_joined(label, pool) for pool in branch.pools)
                branches[_joined(label, inner_label)] = Branch(branch.rule, pools)
        return branches

    @cached_property
    def _names(self) -> dict[Hashable, str]:
        """Each label's string, as spelt in `rules`. `by` may return an equal key that prints otherwise: 1 for True."""
        return {label: str(label) for label in self.rules}

    @cached_property
    def _keys(self) -> dict[str, Hashable]:
        return {name: label for label, name in self._names.items()}

    def _given_label(self, label: str) -> Hashable:
        return self._keys.get(label, label)

    def _label(self, path: str, x: Array) -> str:
        label = self.by(path, x)
        if label not in self.rules:
            raise ValueError(f"by gave {path!r} the label {label!r}, which is not among {list(self.rules)}")
        rule, name = self.rules[label], self._names[label]
        return _joined(name, rule._label(path, x)) if isinstance(rule, Composite) else name


def _joined(label: Hashable, inner: str) -> str:
    return f"{label}/{inner}" if inner else str(label)
