"""Stands in for a hyperparameter while a rule is traced, so that one trace serves all its values."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

Compute = Callable[[Sequence[float]], Any]
Branches = list[tuple[Compute, bool]]  # each condition that was tested, and its outcome


def _operator(function: Callable[[Any, Any], Any], reflected: bool = False) -> Callable[["Formula", Any], Any]:
    def apply(self: "Formula", other: Any) -> Any:
        if type(other) not in (Formula, float, int, bool):
            return NotImplemented
        a, b = (computation(other), self.compute) if reflected else (self.compute, computation(other))
        return Formula(lambda numbers: function(a(numbers), b(numbers)), self.numbers, self.branches)

    return apply


class Formula:
    """A number as a function of the hyperparameters. It has no `__float__`, so it cannot be frozen unseen."""

    __array_ufunc__ = None

    def __init__(self, compute: Compute, numbers: Sequence[float], branches: Branches) -> None:
        self.compute, self.numbers, self.branches = compute, numbers, branches

    __add__, __radd__ = _operator(operator.add), _operator(operator.add, True)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, True)
    __mul__, __rmul__ = _operator(operator.mul), _operator(operator.mul, True)
    __truediv__, __rtruediv__ = _operator(operator.truediv), _operator(operator.truediv, True)
    __pow__, __rpow__ = _operator(operator.pow), _operator(operator.pow, True)
    __lt__, __le__, __gt__, __ge__ = map(_operator, (operator.lt, operator.le, operator.gt, operator.ge))
    __eq__, __ne__ = _operator(operator.eq), _operator(operator.ne)

    def __neg__(self) -> Any:
        return self * -1

    def __repr__(self) -> str:
        raise TypeError("a formula has no text")

    def __bool__(self) -> bool:
        outcome = bool(self.compute(self.numbers))
        self.branches.append((self.compute, outcome))
        return outcome

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for isinstance
        return type(self.compute(self.numbers))


def computation(number: Any) -> Compute:
    return number.compute if type(number) is Formula else lambda numbers: number


def inputs_of(computations: Iterable[Compute], numbers: Sequence[float]) -> set[int]:
    """The places of the numbers that they depend on."""
    unread = dict(enumerate(numbers))

    class Taking:
        def __getitem__(self, place: int) -> float:
            return unread.pop(place, numbers[place])

    for compute in computations:
        compute(Taking())  # type: ignore[arg-type]
    return set(range(len(numbers))) - unread.keys()


def formulas(numbers: Sequence[float], branches: Branches) -> list[Formula]:
    """A stand-in for each number. Every `if` on them is noted in `branches`."""
    return [Formula(operator.itemgetter(i), numbers, branches) for i in range(len(numbers))]
