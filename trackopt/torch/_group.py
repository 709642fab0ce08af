"""One parameter group: its rule, its state, and its step as a job for the engine."""

from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trackopt import _engine, _scalars, _slots
from trackopt._leaves import GRADIENTS, PARAMS, RESIDUAL, Columns, Leaves, check_array
from trackopt._options import checked_lr, plain
from trackopt._rule import Rule
from trackopt._state import SCALAR
from trackopt.backends.torch_adapter import TORCH
from trackopt.torch import _options, _views

Options = dict[str, Any]
States = MutableMapping[Tensor, dict[str, Any]]
Given = Callable[[Tensor], Mapping[str, list[np.ndarray]]]
_data_ptr = Tensor.data_ptr


class Group:
    """Caches about one entry of `param_groups`. Users may change anything, so each is checked before use.

    The counters and carried numbers of all parameters lie in one array each, so that a step updates them in
    one operation. The tensors in `optimizer.state` are views of it.
    """

    def __init__(self, template: Rule, number: int) -> None:
        self.template = self.rule = template
        self.number = number
        # Our rules read the learning rate from `k` alone, so a schedule needs no new trace. Others may not.
        self.watched = [
            key for key in _options.options_of(template) if key != "lr" or not _options.is_ours(template)
        ]
        self.settings: list[Any] | None = None
        self.listed: list[Tensor] = []
        self.params: list[Tensor] = []
        self.paths: list[str] = []
        self.cache = _engine.PlanCache()
        self.numbers: dict[str, np.ndarray] = {}
        self.number_addresses: dict[str, list[int]] = {}
        self.has_residual = self.needs_views = False

    def follow(self, options: Options) -> None:
        """Take up what schedulers and users have changed in the group."""
        self.options = options
        self.lr = checked_lr(options["lr"])
        if type(self.lr) is not float:
            self.lr = float(self.lr)
        settings = [options[key] for key in self.watched]
        if settings != self.settings:
            settings = list(map(plain, settings))  # a list or a tensor could change under us
            if settings != self.settings:
                self.rule = _options.with_options(self.template, {**options, "lr": self.lr})
                self.settings, self.slots, self.carried = settings, self.rule.slots, list(self.rule.carried)
        listed = options["params"]
        if len(listed) != len(self.listed) or not all(map(is_, listed, self.listed)):
            names = options.get("param_names", ())
            prefix = f"group {self.number}/" if self.number else ""
            labels = names if len(names) == len(listed) else (f"{prefix}{i}" for i in range(len(listed)))
            unique = dict(reversed(list(zip(listed, labels, strict=True))))  # a tied weight is stepped once
            self.listed, self.params = list(listed), list(dict.fromkeys(listed))
            self.paths = [f"/{unique[param]}" for param in self.params]
            self.numbers = {}

    # State

    def align(self, states: States, given: Given, also: Iterable[int] = ()) -> None:
        """Make the state fit the parameters as they are now. A frozen one gets none, unless it is in `also`."""
        wanted = set(also)
        with torch.no_grad():
            for row, param in enumerate(self.params):
                entry = states.get(param)
                if entry and not any(
                    getattr(value, "is_meta", False) != param.is_meta for value in self._arrays(entry)
                ):
                    self._fit(row, entry, given)
                elif (param.requires_grad or row in wanted) and not torch.nn.parameter.is_lazy(param):
                    states[param] = self._fresh(row, given)
                    if self.rule.refreshes:
                        self.options["refreshed"] = False
        self.has_residual = any(map(_views.is_half, filter(states.get, self.params)))
        self.needs_views = any(map(_views.needs_view, self.params))
        self._gather_numbers(states)

    def _arrays(self, entry: Mapping[str, Any]) -> list[Tensor]:
        return [entry[name] for name in (*self.slots, RESIDUAL) if name in entry]

    def _fresh(self, row: int, given: Given) -> dict[str, Any]:
        param = self.params[row]
        leaves = Leaves(TORCH, [self.paths[row]], {PARAMS: [_views.local(param)]})
        check_array(TORCH, leaves.columns[PARAMS][0], leaves.label(PARAMS, 0))
        slots = _slots.initial(self.rule, leaves, given(param))
        numbers = {"step": 0, **{SCALAR + name: value for name, value in self.rule.carried.items()}}
        return {**numbers, **{name: _views.as_state(column[0], param) for name, column in slots.items()}}

    def _fit(self, row: int, entry: dict[str, Any], given: Given) -> None:
        param = self.params[row]
        needed = [
            "step",
            *(SCALAR + name for name in self.carried),
            *self.slots,
            *[RESIDUAL] * _views.is_half(param),
        ]
        missing = [name for name in needed if name not in entry]
        if missing:
            # A residual follows a cast, and schedulers switch momentum on. Zero is the right start for both.
            lost = [name for name in missing if name != RESIDUAL and name.rpartition(".")[2] != "momentum"]
            if lost and entry.get("step", 1) != 0:
                raise ValueError(
                    f"the state of {self.label(row)} has no {lost[0]!r}; "
                    "an option that adds state cannot be changed after the first step"
                )
            fresh = self._fresh(row, given)
            entry.update({name: fresh[name] for name in missing})
        if not _views.is_half(param):
            entry.pop(RESIDUAL, None)
        dtype = _views.state_dtype(param)
        for name in (*self.slots, *[RESIDUAL] * _views.is_half(param)):
            value = entry[name]
            if not isinstance(value, Tensor) or value.is_complex() != param.is_complex():
                continue  # the engine refuses it by name
            if value.shape != param.shape:
                entry[name] = value.to(param.device, dtype)
            elif (value.dtype, value.device) != (dtype, param.device) or _lies_otherwise(value, param):
                entry[name] = torch.empty_like(param, dtype=dtype).copy_(value)

    def _gather_numbers(self, states: States) -> None:
        entries = [states.get(param) or {} for param in self.params]
        firsts = {"step": 0, **{SCALAR + name: float(value) for name, value in self.rule.carried.items()}}
        if self.numbers.keys() == firsts.keys() and self._numbers_are_ours(
            entries, range(len(entries)), True
        ):
            return
        for key, first in firsts.items():
            array = self.numbers[key] = np.array(
                [type(first)(e.get(key, first)) for e in entries], type(first)
            )
            self.number_addresses[key] = [array.ctypes.data + 8 * row for row in range(len(array))]
            for row, entry in enumerate(entries):
                if entry:
                    entry[key] = torch.from_numpy(array[row, ...])

    def _numbers_are_ours(
        self, entries: Sequence[Any], rows: Sequence[int], skip_empty: bool = False
    ) -> bool:
        if skip_empty:
            rows, entries = [row for row in rows if entries[row]], [entry for entry in entries if entry]
        try:
            for key in self.numbers:
                ours = self.number_addresses[key]
                if [_data_ptr(entry[key]) for entry in entries] != (
                    ours if len(rows) == len(ours) else [ours[row] for row in rows]
                ):
                    return False
        except (KeyError, TypeError):
            return False
        return bool(self.numbers)

    def label(self, row: int) -> str:
        return f"params[{self.paths[row][1:]!r}]"

    def with_state(self, states: States) -> list[int]:
        return [row for row, param in enumerate(self.params) if states.get(param)]

    def leaves(self, states: States, rows: Sequence[int], gradients: Sequence[list[Tensor]] = ()) -> Leaves:
        everyone = len(rows) == len(self.params)
        params = self.params if everyone else [self.params[row] for row in rows]
        return self._leaves(params, list(map(states.get, params)), rows, gradients)

    def _leaves(
        self, params: list[Tensor], entries: list[Any], rows: Sequence[int], gradients: Sequence[list[Tensor]]
    ) -> Leaves:
        columns: Columns = {PARAMS: params}
        for name in self.slots:
            columns[name] = [entry[name] for entry in entries]
        if self.has_residual:
            columns[RESIDUAL] = [entry.get(RESIDUAL) for entry in entries]
        if self.needs_views:
            columns = {name: list(map(_views.local, column)) for name, column in columns.items()}
            gradients = [list(map(_views.local_gradient, column, params)) for column in gradients]
        columns.update(zip(GRADIENTS, gradients, strict=False))
        return Leaves(
            TORCH, self.paths if params is self.params else [self.paths[row] for row in rows], columns
        )

    def write(self, leaves: Leaves, columns: Columns) -> None:
        for name, column in columns.items():
            for target, values in zip(leaves.columns[name], column, strict=True):
                if target is not values:
                    TORCH.write(target, values)

    def begin(self, states: States, rows: Sequence[int]) -> None:
        """State is made at construction, but its first values must come from the weights that are stepped."""
        unstepped = [row for row in rows if self.numbers["step"][row] == 0]
        if unstepped and type(self.rule).begin is not Rule.begin:
            leaves = self.leaves(states, unstepped)
            with torch.no_grad():
                self.write(leaves, _slots.begun(self.rule, leaves))

    # Stepping

    def job(
        self, states: States, given: Given, rows: Sequence[int], gradients: Sequence[list[Tensor]]
    ) -> _engine.Job:
        everyone = len(rows) == len(self.params)
        params = self.params if everyone else [self.params[row] for row in rows]
        entries = list(map(states.get, params))
        runner: _engine.Runner | None = None
        if self._numbers_are_ours(entries, rows) and not self.rule.staged:
            try:
                leaves = self._leaves(params, entries, rows, gradients)
            except KeyError:
                pass
            else:
                runner = _engine.planned(self.rule, leaves, self.cache)
        counts = (
            (self.numbers["step"] if everyone else self.numbers["step"][rows]).tolist() if runner else [0]
        )
        if runner is None or 0 in counts:
            self.align(states, given, also=rows)
            self.begin(states, rows)
            leaves = self.leaves(states, rows, gradients)
            runner = _engine.prepare(self.rule, leaves, True, self.cache)
            counts = self.numbers["step"][rows].tolist()
        if not self.carried and counts.count(counts[0]) == len(counts):
            return _engine.Job(self.rule, leaves, runner, _scalars.on_host(self.rule, counts[0], self.lr, {}))
        histories = list(
            zip(counts, *(self.numbers[SCALAR + name][rows].tolist() for name in self.carried), strict=True)
        )
        distinct = {history: i for i, history in enumerate(dict.fromkeys(histories))}
        scopes = [
            _scalars.on_host(self.rule, count, self.lr, dict(zip(self.carried, carried, strict=True)))
            for count, *carried in distinct
        ]
        if len(scopes) == 1:
            return _engine.Job(self.rule, leaves, runner, scopes[0])
        return _engine.Job(
            self.rule, leaves, runner, _scalars.per_leaf(scopes, [distinct[h] for h in histories]), True
        )

    def count_step(self, rows: Sequence[int], k: _scalars.Scope) -> None:
        where = ... if len(rows) == len(self.params) else rows
        self.numbers["step"][where] += 1
        if self.carried:
            for name, value in _scalars.carried_from(self.rule, k).items():
                self.numbers[SCALAR + name][where] = value
        if self.needs_views:
            TORCH.mark_written([self.params[row] for row in rows])

    def carried_numbers(self, rows: Sequence[int]) -> dict[str, np.ndarray]:
        return {name: self.numbers[SCALAR + name][rows] for name in self.carried}


def _lies_otherwise(state: Tensor, param: Tensor) -> bool:
    """Whether `param` fills one block of memory in an order that `state` does not share."""
    if _views.is_distributed(param):
        return False
    order = TORCH.layout(_views.local(param)).order()
    return order is not None and TORCH.layout(_views.local(state)).order() != order
