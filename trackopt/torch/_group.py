"""One parameter group as the engine sees it."""

from collections.abc import Iterable, MutableMapping, Sequence
from operator import is_, itemgetter
from typing import Any

import torch
from torch import Tensor

from trackopt import _engine, _slots
from trackopt._leaves import ANCHOR_GRADS, GRADS, PARAMS, RESIDUAL, Columns, Leaves
from trackopt._options import checked_lr, plain
from trackopt._rule import Rule
from trackopt._tree import label
from trackopt.backends.torch_adapter import TORCH
from trackopt.torch import _entries, _options, _views
from trackopt.torch._entries import Entry, Given
from trackopt.torch._numbers import Numbers

Options = dict[str, Any]
States = MutableMapping[Tensor, Entry]


class Group:
    """Caches about one entry of `param_groups`. Users may change anything, so each is checked before use."""

    def __init__(self, template: Rule, number: int, given: Given = lambda param: {}) -> None:
        self.template = self.rule = template
        self.number, self.given = number, given
        # Our rules read the learning rate from `k` alone, so a schedule needs no new trace. Others may not.
        watched = [key for key in _options.options_of(template) if key != "lr" or not template._is_builtin]
        self.read_settings = (
            itemgetter(*watched) if len(watched) > 1 else lambda options: tuple(map(options.get, watched))
        )
        self.settings: tuple[Any, ...] | None = None
        self.listed: list[Tensor] = []
        self.params: list[Tensor] = []
        self.paths: list[str] = []
        self.cache = _engine.PlanCache()
        self.numbers = Numbers(template, [])
        self.has_residual = self.needs_views = False

    def follow(self, options: Options) -> None:
        """Take up what schedulers and users have changed in the group."""
        self.options = options
        self.lr = float(checked_lr(options["lr"]))
        settings = self.read_settings(options)
        if settings != self.settings:
            settings = plain(settings)  # a list or a tensor could change under us
            if settings != self.settings:
                rule = _options.with_options(self.template, {**options, "lr": self.lr})
                if rule.second_gradient != self.template.second_gradient:
                    raise ValueError("no group or checkpoint can change how many gradients the optimizer takes")
                self.rule, self.settings, self.slots = rule, settings, rule.slots
                if self.rule.carried.keys() != self.numbers.carried.keys():
                    self.cache.plan = None
        listed = options["params"]
        if len(listed) != len(self.listed) or not all(map(is_, listed, self.listed)):
            names = options.get("param_names", ())
            prefix = f"group {self.number}/" if self.number else ""
            labels = names if len(names) == len(listed) else (f"{prefix}{i}" for i in range(len(listed)))
            unique: dict[Tensor, str] = {}
            for param, name in zip(listed, labels, strict=True):
                unique.setdefault(param, f"/{name}")  # a tied weight is stepped once
            self.listed, self.params, self.paths = list(listed), list(unique), list(unique.values())
            self.cache.plan = None

    def align(self, states: States, also: Iterable[int] = ()) -> None:
        """Make the state fit the parameters as they are now. A frozen one gets none, unless it is in `also`."""
        wanted = set(also)
        for row, (param, path) in enumerate(zip(self.params, self.paths, strict=True)):
            if _entries.is_usable(states.get(param), param):
                _entries.fit(self.rule, param, path, self.given, states[param])
            elif (param.requires_grad or row in wanted) and not torch.nn.parameter.is_lazy(param):
                states[param] = _entries.fresh(self.rule, param, path, self.given)
                if self.rule.refreshes:
                    self.options["refreshed"] = False
        self.has_residual = any(RESIDUAL in states.get(param, ()) for param in self.params)
        self.needs_views = any(map(_views.needs_view, self.params))
        rows, entries = self.with_state(states), [states.get(param) or {} for param in self.params]
        fits = len(self.numbers.counts) == len(entries) and self.rule.carried.keys() == self.numbers.carried.keys()
        if not (fits and self.numbers.serve([entries[row] for row in rows], rows)):
            self.numbers = Numbers(self.rule, entries)

    def label(self, row: int) -> str:
        return label(PARAMS, self.paths[row])

    def with_state(self, states: States) -> list[int]:
        return [row for row, param in enumerate(self.params) if states.get(param)]

    def leaves(self, states: States, rows: Sequence[int], gradients: Sequence[list[Tensor]] = ()) -> Leaves:
        return self._gather(states, rows, gradients)[0]

    def _gather(
        self, states: States, rows: Sequence[int], gradients: Sequence[list[Tensor]]
    ) -> tuple[Leaves, list[Any]]:
        params, paths = self.params, self.paths
        if len(rows) != len(params):
            params, paths = [params[row] for row in rows], [paths[row] for row in rows]
        entries: list[Any] = list(map(states.get, params))
        columns: Columns = {PARAMS: params}
        for name in self.slots:
            columns[name] = column = []
            for entry in entries:  # a comprehension would cost a small step a few per cent
                column.append(entry[name])
        if self.has_residual:
            columns[RESIDUAL] = [entry.get(RESIDUAL) for entry in entries]
        if self.needs_views:
            columns = {name: list(map(_views.local, column)) for name, column in columns.items()}
            gradients = [list(map(_views.local_gradient, column, params)) for column in gradients]
        if gradients:
            columns[GRADS] = gradients[0]
            if len(gradients) > 1:
                columns[ANCHOR_GRADS] = gradients[1]
        return Leaves(TORCH, paths, columns), entries

    def begin(self, states: States, rows: Sequence[int]) -> None:
        """State is made at construction, but its first values must come from the weights that are stepped."""
        unstepped = [row for row in rows if self.numbers.counts[row] == 0]
        if unstepped and not self.options.get("refreshed"):
            leaves = self.leaves(states, unstepped)
            with torch.no_grad():
                leaves.write(_slots.begun(self.rule, leaves))

    def job(self, states: States, rows: Sequence[int], gradients: Sequence[list[Tensor]]) -> _engine.Job:
        """The step of these rows. While nothing has changed, it goes straight to the last step's kernels."""
        runner: _engine.Runner | None = None
        if self.cache.plan is not None and not self.rule.staged:
            try:
                leaves, entries = self._gather(states, rows, gradients)
            except (AttributeError, KeyError, TypeError):  # state is missing
                pass
            else:
                if self.numbers.serve(entries, rows) and 0 not in (counts := self.numbers.counts_of(rows)):
                    runner = _engine.planned(self.rule, leaves, True, self.cache)
        if runner is None:
            self.align(states, also=rows)
            self.begin(states, rows)
            leaves, counts = self.leaves(states, rows, gradients), self.numbers.counts_of(rows)
            runner = _engine.prepare(self.rule, leaves, True, self.cache)
        return _engine.Job(self.rule, leaves, runner, *self.numbers.scalars(self.rule, self.lr, rows, counts))
