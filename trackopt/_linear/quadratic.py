"""The minimum of a convex quadratic plus an L1 penalty.

Coordinate descent finds which weights are not 0. It is slow among correlated ones, so those are then solved for.
"""

import ctypes
from collections.abc import Callable
from functools import cache

import numpy as np

from trackopt._linear.objective import least_subgradient
from trackopt.backends.cpu import jit
from trackopt.backends.cpu.builder import DOUBLE, I64, POINTER, VOID, Memory, Module

_LANES, _SWEEPS = 8, 20
_MOST_ROUNDS = 20
_DAMPING = 1e-9  # of the diagonal. It leaves a singular Hessian's inverse the digits to drop rows from.


@cache
def _sweeps() -> Callable[..., None]:
    """`sweeps(count, size, l1, hessian, x, gradient)` changes `x` and its `gradient` in place."""
    module, arrays = Module(), ("hessian", "x", "gradient")
    parameters = {"count": I64, "size": I64, "l1": DOUBLE} | dict.fromkeys(arrays, POINTER)
    b = module.function("sweeps", VOID, parameters, may_fuse=True)
    count, size, l1 = (b.arguments[name] for name in ("count", "size", "l1"))
    hessian, x, gradient = (Memory(b.arguments[name], DOUBLE) for name in arrays)
    with b.for_range(0, count), b.for_range(0, size) as j:
        row, old = hessian.starting_at(j * size), x.load(j)
        curvature = row.load(j)
        pull = old * curvature - gradient.load(j)
        new = (pull.abs() - l1).maximum(0.0).copysign(pull) / curvature
        with b.only_if(new.differs_from(old)):
            x.store(j, new)
            change, whole = new - old, size & -_LANES
            with b.for_range(0, whole, _LANES) as i:
                gradient.store(i, gradient.load(i, _LANES) + change.broadcast(_LANES) * row.load(i, _LANES), _LANES)
            with b.for_range(whole, size) as i:
                gradient.store(i, gradient.load(i) + change * row.load(i))
    b.return_()
    prototype = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_double, *[ctypes.c_void_p] * 3)
    return jit.compile_function(module.source(), "sweeps", prototype)


def least_of_quadratic(
    hessian: np.ndarray, first_gradient: np.ndarray, start: np.ndarray, l1: float, rest: float
) -> np.ndarray:
    """The quadratic has this gradient at `start`. Its Hessian must be positive definite and in C order.

    It may stop when the share `rest` of the least subgradient is left.
    """
    x, gradient, size = start.copy(), first_gradient.copy(), len(start)

    def violation() -> float:
        return float(np.abs(least_subgradient(np, x, gradient, l1)).max(initial=0))

    enough = max(1e-10 * l1, rest * violation())
    for _ in range(_MOST_ROUNDS):
        for _ in range(1 + size // (6 * _SWEEPS)):  # together they cost about as much as a solve
            _sweeps()(_SWEEPS, size, l1, hessian.ctypes.data, x.ctypes.data, gradient.ctypes.data)
            if violation() <= enough:
                return x + 0.0  # without a negative zero
        is_settled = _solve_on_support(hessian, x, gradient, l1)
        gradient = first_gradient + hessian @ (x - start)
        if is_settled and np.abs(gradient[x == 0]).max(initial=0) <= l1 * (1 + 1e-10):
            break
    return x + 0.0


def _solve_on_support(hessian: np.ndarray, x: np.ndarray, gradient: np.ndarray, l1: float) -> bool:
    """Move `x` towards the least point with its signs, and say whether it got there.

    Each weight that would change its sign stops at 0 and leaves, and the others go on without it.
    """
    used = np.flatnonzero(x)
    first, matrix = x[used], hessian[used[:, None], used]
    pull = gradient[used] + l1 * np.sign(first)
    try:
        step = -np.linalg.solve(matrix, pull)
        leaving, share = _first_to_leave(first, step)
        end = first + share * step
        if leaving is not None:
            inverse = np.linalg.inv(matrix + np.diag(_DAMPING * matrix.diagonal()))
            end = _without_leavers(inverse, end, -(1 - share) * inverse @ pull, leaving)
    except np.linalg.LinAlgError:
        return False
    moved = end - first
    if pull @ moved + moved @ matrix @ moved / 2 <= 0:  # unless rounding has spoiled it
        x[used] = end
    return leaving is None


def _first_to_leave(x: np.ndarray, step: np.ndarray) -> tuple[int | None, float]:
    """The weight that reaches 0 first, and the share of the step that takes it there."""
    shares = np.where(x * step < 0, -x / step, np.inf)
    first = int(shares.argmin()) if len(x) else None
    return (None, 1.0) if first is None or shares[first] > 1 else (first, shares[first])


def _without_leavers(inverse: np.ndarray, x: np.ndarray, step: np.ndarray, leaving: int | None) -> np.ndarray:
    """Follow `step`, and hold each weight at 0 once it gets there.

    The inverse for the weights that stay is `inverse - taken' @ taken`.
    """
    taken, has_left = np.empty_like(inverse), np.zeros(len(x), bool)
    for count in range(len(x)):
        if leaving is None:
            break
        has_left[leaving] = True
        column = inverse[leaving] - taken[:count, leaving] @ taken[:count]
        taken[count] = column / np.sqrt(column[leaving])
        step = step - column * (step[leaving] / column[leaving])
        x[has_left] = step[has_left] = 0
        leaving, share = _first_to_leave(x, step)
        x, step = x + share * step, (1 - share) * step
    return x
