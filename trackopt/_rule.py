"""The protocol that every optimizer is written in."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import cached_property
from typing import Any, Literal

import numpy as np

from trackopt import _driver
from trackopt._leaves import GRADIENTS, PARAMS, RESIDUAL, Columns
from trackopt._options import checked_lr, plain
from trackopt._scalars import Scope
from trackopt._state import State
from trackopt._traces import Traces
from trackopt._tree import Tree
from trackopt.backends.adapter import Adapter, Array, Namespace

LearningRate = float | Callable[[Any], Any]
_RESERVED = (PARAMS, RESIDUAL, *GRADIENTS, "format", "step", "scalar", "query")


class Rule(ABC):
    """An optimizer: hyperparameters and the maths of one element.

    A subclass is a frozen dataclass with an `lr` field. It names its `slots` and defines `update`; all other
    stages are optional. In each of them `xp` is an array API namespace, `k` holds the step's numbers, `x` is
    a parameter, `g` its gradient and `s` holds its slots. Stages assign to `k` and `s`, as in `s.m = ...`,
    and never write into an array.
    """

    # Using a rule

    def init(self, params: Tree, full_grads: Tree = None, *, n_batches: int | None = None) -> State:
        """The state before the first step.

        Args:
            params: An array, or dicts, lists and tuples of arrays.
            full_grads: The full gradient at `params`, for SARAH, SPIDER and SVRG.
            n_batches: The number of batches in the data, for SAG and SAGA.
        """
        return _driver.init(self, params, full_grads, n_batches)

    def step(self, state: State, params: Tree, grads: Tree) -> tuple[State, Tree]:
        """The next state and parameters, from a kernel wherever one can serve. The inputs stay as they are."""
        return _driver.step(self, state, params, grads, inplace=False, fuse=True)

    def step_inplace(self, state: State, params: Tree, grads: Tree) -> tuple[State, Tree]:
        """The numbers of `step`, written into `state` and `params`, which it returns."""
        return _driver.step(self, state, params, grads, inplace=True, fuse=True)

    def step_reference(self, state: State, params: Tree, grads: Tree) -> tuple[State, Tree]:
        """As `step`, but it runs the rule as it is written and never a kernel."""
        return _driver.step(self, state, params, grads, inplace=False, fuse=False)

    def eval_params(self, state: State, params: Tree) -> Tree:
        """The point to evaluate or export. It is `params` itself unless they hold a query point."""
        return _driver.eval_params(self, state, params)

    def anchor(self, state: State, params: Tree) -> Tree:
        """A copy of the point at which to take the batch's second gradient."""
        return _driver.anchor(self, state, params)

    def refresh(self, state: State, params: Tree, full_grads: Tree) -> State:
        """A new state, restarted from the full gradient at `params`."""
        return _driver.refresh(self, state, params, full_grads)

    def backend(self, params: Tree) -> str:
        """The path that `step` takes: "llvm", "cuda", or "reference: " and the reason."""
        return _driver.backend(self, params)

    # Writing a rule

    @property
    def slots(self) -> tuple[str, ...]:
        """The names of the arrays that each parameter keeps. A class attribute will do."""
        return ()

    @property
    def carried(self) -> Mapping[str, float]:
        """The float64 numbers in `k` that last from step to step, with their first values."""
        return {}

    @property
    def sums_over(self) -> Literal["all", "tensor"] | None:
        """What `sums` run over: all parameters, or each tensor by itself. None if there are no sums."""
        return None

    @property
    def second_gradient(self) -> Literal["previous", "snapshot", "table"] | None:
        """Where `h` comes from, if `g` is a pair `(g, h)`.

        With "previous" and "snapshot" it is taken at the slot "anchor", which the rule sets on every step or
        at a refresh. With "table" the caller stores it, and the rule carries "n_batches".
        """
        return None

    @property
    def accumulates_rounding(self) -> bool:
        """Whether errors in `g - h` add up from step to step, which rules out half-precision passes."""
        return False

    def check(self) -> None:  # noqa: B027
        """Raise if a hyperparameter is wrong. The base class has checked `lr`."""

    def begin(self, xp: Namespace, x: Array, s: Scope) -> None:  # noqa: B027
        """Set the slots that do not start at zero."""

    def scalars(self, xp: Namespace, k: Scope) -> None:  # noqa: B027
        """Derive numbers, in float64, from `k.t` (1 on the first step), `k.lr` and the carried ones."""

    def sums(self, xp: Namespace, k: Scope, x: Array, g: Any, s: Scope) -> Mapping[str, tuple[Any, Any]]:
        """Name the inner products that the step needs, as `{"gg": (g, g)}`. Assignments to `s` are dropped."""
        return {}

    def settle(self, xp: Namespace, k: Scope) -> None:  # noqa: B027
        """Derive numbers from the sums, which `k` now has by name."""

    @abstractmethod
    def update(self, xp: Namespace, k: Scope, x: Array, g: Any, s: Scope) -> Array:
        """Assign the new slots, and return the new `x`."""

    def gradient(self, x: Array, g: Array) -> Array:
        """The gradient that the rule descends, after `maximize` and coupled decay. `Tracked` tracks it."""
        return g

    def point(self, xp: Namespace, k: Scope, x: Array, s: Scope) -> Array:
        """Define it if `x` is a query point: the point to evaluate, from the slots and the carried numbers."""
        return x

    def restart(self, xp: Namespace, x: Array, g: Array, s: Scope) -> None:  # noqa: B027
        """Define it if the rule is refreshed: set the slots from the full gradient `g`."""

    def learning_rate(self, count: Any, size: int) -> Any:
        """`k.lr`, after `count` steps on `size` values."""
        lr = self.lr  # type: ignore[attr-defined]
        return lr(count) if callable(lr) else lr

    # For maths that is not elementwise

    @property
    def staged(self) -> bool:
        """Whether `before` and `after` run."""
        return False

    def before(self, xp: Namespace, arrays: Columns) -> Columns:
        """Replace inputs of the step. `arrays` has a list of leaves for "params", "grads" and each slot."""
        return {}

    def after(self, xp: Namespace, arrays: Columns, stepped: Columns) -> Columns:
        """Replace results of the step. `arrays` is what `before` was given."""
        return {}

    def initial_arrays(
        self, shapes: list[tuple[int, ...]], match: Callable[[Tree, str], list[np.ndarray]]
    ) -> Mapping[str, list[np.ndarray]]:
        """The slots that array hyperparameters fill. `match(tree, name)` gives a tree's array for each leaf."""
        return {}

    def slot_shape(self, slot: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of a slot. Only `before` and `after` may use one that is not its parameter's."""
        return shape

    # Derived from the above

    @property
    def has_query_point(self) -> bool:
        """Whether `eval_params` differs from the parameters."""
        return self._defines("point")

    @property
    def refreshes(self) -> bool:
        """Whether the rule needs full gradients."""
        return self._defines("restart")

    def _defines(self, hook: str) -> bool:
        return getattr(type(self), hook) is not getattr(Rule, hook)

    @property
    def _is_builtin(self) -> bool:
        return type(self).__module__.startswith("trackopt.rules.")

    def __post_init__(self) -> None:
        for field in fields(self):  # type: ignore[arg-type]
            value = plain(getattr(self, field.name))
            if isinstance(field.default, bool) and value not in (True, False):
                raise TypeError(f"{field.name} must be True or False, not {value!r}")
            if field.name == "lr" and not callable(value) and not (value is None and field.default is None):
                value = checked_lr(value)
            object.__setattr__(self, field.name, value)
        self.check()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_traces"}

    @cached_property
    def _traces(self) -> Traces:
        name = type(self).__name__
        if not getattr(getattr(self, "__dataclass_params__", None), "frozen", False):
            raise TypeError(f"{name} must be a @dataclass(frozen=True), or its kernel could hold old values")
        if isinstance(self.slots, str):
            raise TypeError(f"{name}.slots must be a tuple of names, such as ({self.slots!r},)")
        for slot in self.slots:
            if slot in _RESERVED or not all(map(str.isidentifier, slot.split("."))):
                raise ValueError(f"{name} cannot have a slot named {slot!r}")
        if self._defines("sums") and not self._defines("sums_over"):
            raise TypeError(f'{name} defines sums, so it must set sums_over to "all" or "tensor"')
        return Traces(self)

    def _check_purity(self, adapter: Adapter) -> None:
        """Tracing finds a rule that would write into the caller's arrays, whichever path is to run."""
        if not adapter.is_compiling():
            _ = self._traces
