"""A rule's float fields as inputs of its programs, so that one trace serves all their values."""

import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

Compute = Callable[[Sequence[float]], float]  # from the values of the fields


class Assumption(NamedTuple):
    """A test of the fields that a trace has depended on. The trace serves the values that give the same outcome."""

    test: Callable[[Sequence[float]], object]
    outcome: bool


class Inputs:
    """The float fields during one trace.

    Attributes:
        assumptions: What other values must satisfy.
        followed: The positions of the fields that the rule has computed with or compared.
        is_faithful: False if the rule has noticed that its fields are not floats.
    """

    is_live = False

    def __init__(self, values: Sequence[float]) -> None:
        self.values = values
        self.assumptions: list[Assumption] = []
        self.followed: set[int] = set()
        self.is_faithful = True

    def formula(self, position: int) -> "Formula":
        return Formula(self, operator.itemgetter(position), position)

    def outcome_of(self, test: Callable[[Sequence[float]], object]) -> bool:
        outcome = bool(test(self.values))
        self.assumptions.append(Assumption(test, outcome))
        return outcome

    def pin(self, compute: Compute) -> float:
        """The present value of a formula. From now on the trace is valid for this value alone."""
        value = compute(self.values)
        self.assumptions.append(Assumption(lambda values: compute(values) == value, True))
        return value


class LiveInputs(Inputs):
    """Fields whose values are on a device, by position. A rule may compute with them, but not look at them."""

    is_live = True

    def __init__(self, names: Mapping[int, str]) -> None:
        super().__init__(())
        self.names = names

    def outcome_of(self, test: Callable[[Sequence[float]], object]) -> NoReturn:
        self.pin(test)  # type: ignore[arg-type]

    def pin(self, compute: Compute) -> NoReturn:
        # The formula runs on made-up values, only to learn which fields it reads, for the message.
        read: dict[int, float] = defaultdict(lambda: 0.5)
        with suppress(ArithmeticError):
            compute(read)  # type: ignore[arg-type]
        names = " and ".join(dict.fromkeys(self.names[position] for position in read))
        raise TypeError(f"it needs the value of {names} on the host, and that was given as an array on a GPU")


@dataclass(frozen=True)
class LiveFlag:
    """A comparison of live fields. It can be a condition in `where` and in logic, but not in an `if`."""

    inputs: Inputs
    compute: Compute

    def __bool__(self) -> bool:
        return self.inputs.outcome_of(self.compute)


def _is_operand(value: object) -> bool:
    return type(value) in (Formula, float, int, bool)


def _arithmetic(function: Callable[[float, float], float]) -> Callable[["Formula", "Formula | float"], "Formula"]:
    def apply(self: "Formula", other: "Formula | float") -> "Formula":
        if not _is_operand(other):
            return NotImplemented
        first, second = computation(self), computation(other)
        return Formula(self.inputs, lambda values: function(first(values), second(values)))

    return apply


def _reflected(function: Callable[[float, float], float]) -> Callable[["Formula", "Formula | float"], "Formula"]:
    return _arithmetic(lambda a, b: function(b, a))


def _comparison(function: Callable[[float, float], bool]) -> Callable[["Formula", "Formula | float"], bool]:
    def apply(self: "Formula", other: "Formula | float") -> bool:
        if not _is_operand(other):
            self.pinned()  # Python may fall back on comparing identities
            return NotImplemented
        first, second = computation(self), computation(other)

        def test(values: Sequence[float]) -> bool:
            return function(first(values), second(values))

        if self.inputs.is_live:
            return LiveFlag(self.inputs, test)  # type: ignore[return-value]
        return self.inputs.outcome_of(test)

    return apply


class Formula:
    """A number as a function of the fields, in float64.

    Arithmetic gives another formula, and a comparison or an `if` records an assumption. Any other use pins the value.
    """

    __array_ufunc__ = None

    def __init__(self, inputs: Inputs, compute: Compute, position: int | None = None) -> None:
        self.inputs, self.compute, self.position = inputs, compute, position

    __add__, __radd__ = _arithmetic(operator.add), _reflected(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub), _reflected(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul), _reflected(operator.mul)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _reflected(operator.truediv)
    __pow__, __rpow__ = _arithmetic(operator.pow), _reflected(operator.pow)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)  # type: ignore[assignment]

    def __neg__(self) -> "Formula":
        return self * -1

    def __abs__(self) -> "Formula":
        return applied(abs, self)  # type: ignore[return-value]

    def __bool__(self) -> bool:
        return self.inputs.outcome_of(computation(self))

    def pinned(self) -> float:
        return self.inputs.pin(self.compute)

    __float__ = pinned

    def __repr__(self) -> str:
        return repr(self.pinned())

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` asks for it, and would take another branch than for a float."""
        self.inputs.is_faithful = False
        return Formula


def computation(number: Formula | float) -> Compute:
    """The function that gives this number from the fields' values."""
    if type(number) is not Formula:
        constant = float(number)
        return lambda values: constant
    if number.position is not None:
        number.inputs.followed.add(number.position)
    return number.compute


def applied(function: Callable[[float], float], number: Formula | float) -> Formula | float:
    """A function such as `math.log` of a field, without pinning it."""
    if type(number) is not Formula:
        return function(float(number))
    compute = computation(number)
    return Formula(number.inputs, lambda values: function(compute(values)))
