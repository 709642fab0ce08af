"""Takes a rule through draws from a linear model of NumPy's, in the native loop."""

from collections.abc import Iterable
from itertools import pairwise
from math import ceil
from typing import Any

import numpy as np

from trackopt._linear import epoch
from trackopt._linear.data import is_sparse
from trackopt._linear.design import Design, Weights, as_state, with_values
from trackopt._linear.epoch import DOUBLES_PER_LINE, GRADIENTS, PARAMS, RIDGE, SHARE, VISITED, Epoch
from trackopt._linear.stages import Stages
from trackopt._linear.walk import Walk
from trackopt._protocol.rule import Rule, has_schedule, innermost_of, routes_of
from trackopt._recipe.checks import checked_lr
from trackopt._recipe.source import can_change
from trackopt._runs.draws import Draws
from trackopt._state.keys import SCALAR, State
from trackopt.backends.arrays import NUMPY
from trackopt.backends.ir.trace import Tracer, Untraceable
from trackopt.rules._amendments import PENALTIES, Penalised
from trackopt.rules.two_gradients import SAGA, SVRG

_VISITS_A_CALL = 10**7  # of a weight. Ctrl-C is seen between calls.
_MEANS = ("rule.mean", "rule.full")


def walk_for(design: Design, rule: Rule, ridge: np.ndarray | None = None) -> Walk:
    """The native walk wherever it can serve."""
    try:
        return NativeWalk(design, rule, ridge)
    except Untraceable as reason:
        walk = Walk(design, rule, ridge)
        walk.backend = f"step: {reason}"
        return walk


class NativeWalk(Walk):
    """On sparse rows, SAGA and SVRG visit only a step's own features. That needs `expect` to be called first.

    The terms that every step has for every feature, the mean and the penalties, are then divided by the chance of
    a visit, which keeps the optimum a fixed point (Pedregosa, Leblond and Lacoste-Julien, 2017).
    """

    backend = "llvm"

    def __init__(self, design: Design, rule: Rule, ridge: np.ndarray | None = None) -> None:
        super().__init__(design, rule, ridge)
        if design.adapter is not NUMPY:
            raise Untraceable("the arrays are not NumPy's")
        if routes_of(rule).label:
            raise Untraceable("it has several rules")
        self.recipe, X = routes_of(rule).any, design.features
        self.trace()
        inner = rule.rule if isinstance(rule, Penalised) else None
        has_decay = getattr(innermost_of(rule), "weight_decay", 0)
        self.is_lazy = is_sparse(X) and isinstance(inner, SAGA | SVRG) and inner.is_descent and not has_decay
        self.has_schedule = has_schedule(rule)
        self.table = np.zeros(design.targets.shape if self.recipe.n_batches else 0)
        self.data = {"values": X, "indices": np.zeros(0), "row_starts": np.zeros(0)}
        if is_sparse(X):
            self.pattern = with_values(X, np.ones(X.nnz))
            self.data = {
                "values": X.data,
                "indices": X.indices.astype(np.int32),
                "row_starts": X.indptr.astype(np.int64),
            }
        self.layouts: dict[bool, _Cells] = {}

    def trace(self) -> None:
        self.stages, xp = Stages(self.recipe), _OverClasses()
        residual = self.design.loss.residual(xp, xp.load("margin"), xp.load("target"))
        program, _, constants = xp.finish({"residual": residual}, {})
        self.loss = self.stages.stage(program, [], list(map(float, constants)))

    def expect(self, chances: np.ndarray, batch_size: float) -> None:
        if self.is_lazy:
            share = np.append(chances @ self.pattern, 1.0)[: self.design.shape[1]]
            self.share = share if batch_size == 1 else 1 - (1 - np.minimum(share, 1)) ** batch_size
            self.is_absent = self.share == 0
            self.share[self.is_absent] = 1

    def run(self, state: State, x: Weights, draws: Draws) -> tuple[State, Weights]:
        design, recipe = self.design, self.recipe
        if can_change(recipe.source.form):  # such a field may have changed
            self.trace()
        is_direct = draws.steps == len(draws.samples) and (self.is_lazy or not is_sparse(design.features))
        if is_direct not in self.layouts:
            self.layouts[is_direct] = _Cells(self, is_direct)
        cells = self.layouts[is_direct]
        count, keys = int(state["step"]), [SCALAR + name for name in self.stages.carried]
        numbers = np.array([count, *[state[key] for key in keys]], np.float64)
        cells.fill(state, x)
        rates = np.empty(draws.steps)
        arguments = {
            **self.data,
            **cells.arguments,
            **draws._asdict(),
            "weights": draws.weights * design.weights[draws.samples],
            "last_draw": len(draws.samples) - 1,
            "numbers": numbers,
            "table": self.table,
            "constants": np.array(self.stages.constants),
            "rates": rates,
        }
        kernel = epoch.compiled(self.signature(cells, is_direct))
        size = design.shape[0] * design.shape[1]
        for first, last in pairwise(self.cuts(draws)):
            counts = range(count + first, count + last) if self.has_schedule else [count]
            rates[first:last] = [checked_lr(recipe.learning_rate(taken, size)) for taken in counts]
            kernel(arguments | {"first_step": first, "last_step": last})
        slots, x = cells.read(dict(self.stages.stages[-1].program.stores))
        carried = {key: np.array(number) for key, number in zip(keys, numbers[1:], strict=True)}
        return {**state, **slots, **carried, "step": np.array(count + draws.steps)}, x

    def cuts(self, draws: Draws) -> list[int]:
        """The steps at which the calls start, and the end."""
        X, (classes, columns) = self.design.features, self.design.shape
        each_step = 0 if self.is_lazy else classes * columns
        if self.has_schedule:
            each_step += 300  # for the call of the schedule in Python
        if is_sparse(X):  # a long row may be drawn far more often than the others
            by_draws = np.append(0, np.cumsum(np.diff(X.indptr)[draws.samples] + 10))[draws.starts]
        else:
            by_draws = draws.starts * (columns + 10)
        visits = classes * by_draws + each_step * np.arange(draws.steps + 1)
        return np.unique([*visits.searchsorted(np.arange(0, visits[-1], _VISITS_A_CALL)), draws.steps]).tolist()

    def signature(self, cells: "_Cells", is_direct: bool) -> Epoch:
        design, recipe = self.design, self.recipe
        return Epoch(
            loss=self.loss,
            stages=tuple(self.stages.stages),
            carried=tuple(self.stages.carried.values()),
            cells=tuple(cells.views),
            per_feature=cells.per_feature,
            anchor=recipe.anchor,
            has_table=bool(recipe.n_batches),
            has_intercept=bool(design.constant),
            has_one_class=design.shape[0] == 1,
            is_sparse=is_sparse(design.features),
            is_lazy=self.is_lazy,
            is_direct=is_direct,
        )


class _OverClasses(Tracer):
    """Traces a loss. Its reductions run over one sample's classes."""

    def max(self, a: Any, axis: int, keepdims: bool) -> Any:
        return self.emit("max", a.index)

    def sum(self, a: Any, axis: int, keepdims: bool) -> Any:
        return self.emit("sum", a.index)


def _aligned_zeros(size: int) -> np.ndarray:
    """An array of float64 that starts at the start of a cache line."""
    memory = np.zeros(size + DOUBLES_PER_LINE)
    first = -(memory.ctypes.data // memory.itemsize) % DOUBLES_PER_LINE
    return memory[first : first + size]


class _Cells:
    """The weights and slots in one block. For lazy steps all of a feature's lie together, in one or two cache lines."""

    def __init__(self, walk: NativeWalk, is_direct: bool) -> None:
        self.walk, (classes, columns) = walk, walk.design.shape
        self.per_feature = PENALTIES if type(walk.rule) is Penalised else ()
        heights = {name: 1 if name in self.per_feature else classes for name in (PARAMS, *walk.recipe.slots)}
        if not is_direct:
            gradients = GRADIENTS if walk.recipe.second_gradient else GRADIENTS[:1]
            heights |= dict.fromkeys(gradients, classes)
        if walk.ridge is not None:
            heights[RIDGE] = 1
        if walk.is_lazy:
            heights[SHARE] = 1
            if not is_direct:
                heights[VISITED] = 1
        firsts = np.cumsum([0, *heights.values()])
        n_rows = int(firsts[-1])
        if walk.is_lazy:
            stride = n_rows
            memory = _aligned_zeros(columns * stride)
            block = memory.reshape(columns, stride).T
        else:
            stride = ceil(columns / DOUBLES_PER_LINE) * DOUBLES_PER_LINE  # so that each row starts a cache line
            memory = _aligned_zeros(n_rows * stride)
            block = memory.reshape(n_rows, stride)[:, :columns]
        self.views = {name: block[first:last] for name, (first, last) in zip(heights, pairwise(firsts), strict=True)}
        self.arguments = {
            "cells": memory,
            "first_rows": firsts,
            "row_stride": stride,
            "feature_stride": stride,
            "margins": np.empty(classes),
            "residuals": np.empty(2 * classes),
            "targets": walk.design.targets,
            "constant": np.array(walk.design.constant, np.float64),
            "n_classes": classes,
            "n_features": walk.design.features.shape[1],
        }

    def fill(self, state: State, x: Weights) -> None:
        walk = self.walk
        for name, view in self.views.items():
            if name == PARAMS or name in walk.recipe.slots:
                matrix = walk.design.matrix(x if name == PARAMS else {key: state[f"{name}/{key}"] for key in x})
                np.divide(matrix[: len(view)], self.divisor(name), out=view)
            elif name == RIDGE:
                view[...] = walk.ridge
            elif name == SHARE:
                view[...] = walk.share
            else:
                view[...] = 0
        if walk.is_lazy and walk.is_absent.any():  # no step would shrink these
            is_penalised = (self.views["l1"][0] > 0) | (self.views["l2"][0] > 0)
            self.views[PARAMS][:, walk.is_absent & is_penalised] = 0

    def divisor(self, name: str) -> np.ndarray | int:
        """Lazy steps hold the penalties and the mean divided by each feature's chance of a visit."""
        return self.walk.share if self.walk.is_lazy and name in (*PENALTIES, *_MEANS) else 1

    def read(self, stored: Iterable[str]) -> tuple[State, Weights]:
        trees = {name: self.walk.design.tree(self.views[name] * self.divisor(name)) for name in stored}
        x = trees.pop(PARAMS)
        return as_state(trees), x
