"""What the direct methods have in common."""

from abc import ABC, abstractmethod

import numpy as np

from trackopt._linear import certificates
from trackopt._linear.problem import EPS, Position, Problem


class Solver(ABC):
    """A running method that takes all samples at once.

    Attributes:
        gap: A bound on how far the objective is above its least value.
        is_stuck: Whether it can get no further.
        n_idle: The number of iterations whose gain was under the objective's rounding.
    """

    def __init__(self, problem: Problem, start: np.ndarray | None, tol: float) -> None:
        self.problem, self.tol = problem, tol
        self.iterations = self.n_idle = 0
        self.is_stuck = False
        self.at = problem.start(start)
        self.gap = self.at.value
        if self.at.x is not problem.null.x and problem.gradient_norm(self.at) ** 2 < tol:
            self.gap = certificates.gap_at(problem, self.at, self.allowed_gap())

    @property
    @abstractmethod
    def method(self) -> str: ...

    @abstractmethod
    def _iterate(self) -> None:
        """Move `at`, and set `gap`."""

    def iterate(self) -> None:
        self._iterate()
        self.iterations += 1

    def count_if_idle(self, new: Position | None) -> None:
        """Call it with the result of a line search, before `at` moves there."""
        if new is None or new.value >= self.at.value * (1 - 4 * EPS):
            self.n_idle += 1

    def allowed_gap(self) -> float:
        return certificates.allowed_gap(self.problem, self.at, self.tol)

    @property
    def has_ended(self) -> bool:
        return self.is_stuck or self.gap <= self.allowed_gap()

    def position(self) -> tuple[Position, float]:
        """Where it is in the problem that it was given, and the gap there."""
        return self.at, self.gap
