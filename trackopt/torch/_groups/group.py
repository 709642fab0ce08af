"""One parameter group as the engine sees it."""

from collections.abc import Collection, Hashable, Iterable, MutableMapping, Sequence
from operator import attrgetter, is_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trackopt._engine import engine
from trackopt._engine.capturable import is_on_a_gpu, why_no_device
from trackopt._engine.commit import Write
from trackopt._engine.engine import Cache, Job, cache_if_large
from trackopt._engine.run import Run
from trackopt._engine.sparse import sparse_rows
from trackopt._recipe.checks import checked_lr, plain
from trackopt._recipe.recipe import Recipe, Stage
from trackopt._state import migrations
from trackopt._state.codecs import EXPONENT, PARAMS, RESIDUAL
from trackopt._state.leaves import GRADIENTS, Columns, Leaves
from trackopt._state.tree import label
from trackopt.backends.arrays import Array
from trackopt.backends.arrays.torch import TORCH
from trackopt.backends.arrays.torch_devices import has_float64
from trackopt.torch import _shards, _views
from trackopt.torch._groups.template import Template
from trackopt.torch._state import entry_state
from trackopt.torch._state.counts import Counts, DeviceCounts, NumpyCounts
from trackopt.torch._state.entry_state import Entry, Given

Options = dict[str, Any]
States = MutableMapping[Tensor, Entry]
_ALL = slice(None)
_VALUES_PER_BATCH = 2**20
_storage_of = attrgetter("slots", "carried", "is_compact")


class _Members(NamedTuple):
    """A group's parameters after their entries have been made to fit. Those with new state are also `with_state`."""

    with_state: list[Tensor]
    without_state: list[Tensor]
    with_new_state: list[Tensor]


def _traits(value: object) -> object:
    """What tells whether a dense tensor has changed its layout. It is False for any other value."""
    return isinstance(value, Tensor) and not TORCH.is_sparse(value) and TORCH.traits(value)


def _with_ids_of_gpu_tensors(setting: object) -> object:
    """A setting that can be compared without waiting for the GPU."""
    if isinstance(setting, tuple | list):
        return tuple(map(_with_ids_of_gpu_tensors, setting))
    return f"tensor {id(setting)}" if is_on_a_gpu(setting) else plain(setting)


class Group:
    """Caches about one entry of `param_groups`. Users may change anything, so each is checked before use.

    Attributes:
        listed: The group's "params", as they were last seen.
        members: The group's parameters, each once, with their paths. A label without a rule has none.
        params: Those that have state. They are the rows of its jobs.
        others: The rest.
        is_aligned: Whether `align` has made the state fit the parameters and the recipe.
    """

    recipe: Recipe

    def __init__(self, template: Template, options: Options, number: int, is_capturable: bool = False) -> None:
        self.is_capturable = is_capturable
        self._unread_settings: object = None
        self.template, self.options, self.number = template, options, number
        self.settings: tuple[object, ...] | None = None
        self.listed: list[Tensor] = []
        self.members: dict[Tensor, str] = {}
        self.params: list[Tensor] = []
        self.others: list[Tensor] = []
        self.cache, self.is_aligned, self.needs_reblocking = Cache(), False, False
        self.sparse_traits: list[object] = []
        self.stage_caches: dict[Hashable, Cache] = {}
        self._aligned_to: list[object] = []
        self._devices: set[torch.device] = set()

    def lr(self) -> float:
        """The checked learning rate. Only a step needs it in range: a schedule may leave that range at its end."""
        return float(checked_lr(self.options["lr"]))

    def lr_or_zero(self) -> float:
        try:
            return self.lr()
        except ValueError:
            return 0.0

    def follow_settings(self, reads_device: bool = False) -> bool:
        """Take up the hyperparameters that schedulers and users have changed. Says whether there were any.

        A capturable step reads the tensors on the GPU for itself, so their values count only with `reads_device`.
        """
        settings, given = self.template.settings_of(self.options), {}
        if self.is_capturable:
            unread = _with_ids_of_gpu_tensors(settings)
            if unread == self._unread_settings and not reads_device:
                return False
            TORCH.refuse_capture("a hyperparameter has changed; take one step before the capture")
            if self.template.reads_own_lr and is_on_a_gpu(self.options["lr"]):
                given["lr"] = self.options["lr"]
            settings = unread, plain(settings)
        if settings == self.settings:
            return False
        settings = plain(settings)  # a list or a tensor could change under us
        route = self.template.route(settings, {**self.options, "lr": self.lr_or_zero(), **given})
        if self.is_aligned and _storage_of(route.recipe) != _storage_of(self.recipe):
            self.is_aligned = False
        self.route, self.recipe, self.settings = route, route.recipe, settings
        self._unread_settings = settings[0] if self.is_capturable else None
        return True

    def follow(self) -> bool:
        """Take up all that has changed in the group. Says whether that includes its parameters."""
        self.follow_settings()
        listed = self.options["params"]
        if len(listed) == len(self.listed) and all(map(is_, listed, self.listed)):
            return False
        members = {} if self.template.is_frozen else self._paths_of(listed)
        self.is_aligned, self.members, self.params, self.others = False, members, [], list(members)
        self.listed = list(listed)
        return True

    def _paths_of(self, listed: Sequence[Tensor]) -> dict[Tensor, str]:
        """Each parameter's path, from its name or else from its position."""
        names = self.options.get("param_names", ())
        if len(names) != len(listed):
            prefix = f"group {self.number}/" if self.number else ""
            names = [f"{prefix}{i}" for i in range(len(listed))]
        paths: dict[Tensor, str] = {}
        for param, name in zip(listed, names, strict=True):
            paths.setdefault(param, f"/{name}")  # a tied weight is stepped once
        return paths

    @torch.no_grad()
    def align(self, states: States, given: Given, wanted: Collection[Tensor] = ()) -> list[Tensor]:
        """Make the state fit the parameters as they are now, and give those whose state is new.

        A frozen or meta parameter gets none, unless it is `wanted`.
        """
        if self._is_still_aligned(states, wanted):
            return []
        was_aligned, self.is_aligned = self.is_aligned, False
        params, others, new = self._fit_entries(states, given, wanted)
        keys = self.template.keys
        self.slot_keys = {name: keys.get(name, name) for name in self.recipe.slots}
        entries = [states[param] for param in params]
        devices = {param.device for param in params}
        counts_type = self._counts_type(params, devices)
        can_keep_counts = (
            was_aligned
            and self._devices == devices
            and type(self.counts) is counts_type
            and self.counts.are_viewed_by(entries)
        )
        if not can_keep_counts:
            self.counts: Counts = counts_type(self.recipe, entries, params)
        self._devices = devices
        self.stage_caches.clear()
        self.params, self.others, self.paths = params, others, [self.members[param] for param in params]
        found = {key for entry in entries for key in entry}
        names = [*[name + EXPONENT for name in self.recipe.slots], RESIDUAL]
        self.companions = {name: keys.get(name, name) for name in names if keys.get(name, name) in found}
        self.row_of = {param: row for row, param in enumerate(params)}
        self.has_differences = migrations.DIFFERENCE in found
        self.needs_reblocking = self.recipe.is_compact and any(map(entry_state.slots_to_reblock, params, entries))
        self.needs_views = any(map(_views.needs_view, params))
        self.shards = list(map(_shards.shard_of, params)) if self.needs_views else []
        if self.recipe.begin:
            self._run_begin(states, [self.row_of[param] for param in new])
        self._aligned_to = [] if self.needs_views else self._all_that_aligning_reads(states)
        self.is_aligned = True
        return new

    def _fit_entries(self, states: States, given: Given, wanted: Collection[Tensor]) -> _Members:
        """Make, refit or drop each member's entry."""
        recipe, keys = self.recipe, self.template.keys
        own_keys = entry_state.own_keys(recipe, keys)
        members = _Members(with_state=[], without_state=[], with_new_state=[])
        for param, path in self.members.items():
            entry = states.get(param) or {}
            is_trained = (param.requires_grad and not param.is_meta) or param in wanted
            # State that has never been stepped follows its parameter through any change.
            is_unstepped = entry.get("step") == 0
            if is_unstepped and (not is_trained or entry_state.is_outgrown(recipe, keys, param, path, entry)):
                entry = states[param] = {key: value for key, value in entry.items() if key not in own_keys}
            if "step" not in entry:
                if not is_trained or torch.nn.parameter.is_lazy(param):
                    if not entry:
                        states.pop(param, None)
                    members.without_state.append(param)
                    continue
                if recipe.restart:
                    self.options["refreshed"] = False
                if not entry.keys() & own_keys:  # a user's own first values stand until the first step
                    members.with_new_state.append(param)
                entry = states[param] = entry_state.fresh(recipe, keys, param, path, given) | entry
            entry_state.fit(recipe, keys, param, path, given, entry)
            members.with_state.append(param)
        return members

    def _counts_type(self, params: list[Tensor], devices: set[torch.device]) -> type[Counts]:
        if self.is_capturable and params and why_no_device(TORCH, list(map(_views.local, params))) is None:
            return DeviceCounts
        return Counts if all(map(has_float64, devices)) else NumpyCounts

    def _is_still_aligned(self, states: States, wanted: Collection[Tensor]) -> bool:
        if not self.is_aligned or self.needs_views or self.has_differences or self.needs_reblocking:
            return False
        if any(param in wanted for param in self.others):
            return False
        entries = list(map(states.get, self.params))
        return self.counts.are_viewed_by(entries) and self._all_that_aligning_reads(states) == self._aligned_to

    def _all_that_aligning_reads(self, states: States) -> list[object]:
        """A summary of the parameters and their state. Comparing it takes a tenth of the time of aligning."""
        keys = entry_state.array_keys(self.recipe, self.template.keys)
        seen: list[object] = []
        for param in self.others:
            seen += param.requires_grad, param.device, type(param), param in states and list(states[param])
        for param in self.params:
            seen += param.requires_grad, *map(_traits, (param, *map(states[param].get, keys)))
        return seen

    def reblock(self, states: States) -> None:
        """Before a step, make blocks of codes run with their parameters' memory. The group must then be aligned."""
        self.is_aligned = False
        for param in self.params:
            entry_state.reblock(param, states[param])

    def label(self, row: int) -> str:
        return label(PARAMS, self.paths[row])

    def leaves(self, entries: Sequence[Array], gradients: Sequence[list[Tensor]] = (), rows: slice = _ALL) -> Leaves:
        """The arrays of some rows, whose entries and gradients these are."""
        params = self.params[rows]
        columns: Columns = {PARAMS: params}
        for name, key in self.slot_keys.items():
            columns[name] = [entry[key] for entry in entries]
        for name, key in self.companions.items():
            columns[name] = [entry.get(key) for entry in entries]
        if self.needs_views:
            columns = {name: list(map(_views.local, column)) for name, column in columns.items()}
            gradients = [list(map(_views.local_gradient, column, params)) for column in gradients]
        columns.update(zip(GRADIENTS, gradients))  # noqa: B905
        return Leaves(TORCH, self.paths[rows], columns, self.shards[rows])

    def leaves_in(self, states: States, gradients: Sequence[list[Tensor]] = ()) -> Leaves:
        return self.leaves([states[param] for param in self.params], gradients)

    def run_as_before(self, states: States, gradients: Sequence[list[Tensor]], idle: Collection[int]) -> Run | None:
        """A run for the last step's `Bound`, which checks the arrays. None if the state needs any attention first."""
        entries: list[Array] = list(map(states.get, self.params))
        if not (self.is_aligned and self.counts.are_viewed_by(entries)) or self.has_differences:
            return None
        count, carried = self.counts.of(idle)
        if self.recipe.begin and self._rows_to_begin(idle):
            return None
        arrays = self.params.copy()
        for key in self.slot_keys.values():
            for entry in entries:  # a comprehension would cost a small step a few per cent
                arrays.append(entry.get(key))
        for key in self.companions.values():
            arrays += [entry[key] for entry in entries if key in entry]
        for column in gradients:
            arrays += column
        return Run(self.route, arrays, count, self.lr(), carried, idle)

    def leaves_as_before(self, states: States, gradients: Sequence[list[Tensor]]) -> Leaves | None:
        """The arrays for this group's last kernels, if its state has not changed since."""
        entries = list(map(states.get, self.params))
        if not (self.is_aligned and self.counts.are_viewed_by(entries)):
            return None
        try:
            leaves = self.leaves(entries, gradients)
        except (AttributeError, KeyError):  # state is missing
            return None
        return leaves if self.cache.fits(leaves, inplace=True) or self._is_sparse_as_before(leaves) else None

    def _is_sparse_as_before(self, leaves: Leaves) -> bool:
        """The plan of a sparse step is for the gathered rows, so it cannot tell whether the state still fits."""
        if not sparse_rows(leaves):
            return False
        arrays = leaves._replace(columns={n: c for n, c in leaves.columns.items() if n not in GRADIENTS}).arrays()
        last, self.sparse_traits = self.sparse_traits, list(map(_traits, arrays))
        return last == self.sparse_traits

    def job_on(self, leaves: Leaves, idle: Collection[int]) -> Job:
        count, carried = self.counts.of(idle)
        return Job(self.route, leaves, count, self.lr(), carried, self.cache, idle)

    def batches(self, rows: Iterable[int]) -> list[slice]:
        """These rows, in slices that `job_for` can take. Each is small, so that its temporaries are too."""
        batches: list[slice] = []
        numbers, size, last_kind = self.counts.table.T.tolist(), 0, None
        for row in rows:
            param = self.params[row]
            kind = numbers[row], param.device, param.dtype
            size += param.numel()
            if kind == last_kind and batches[-1].stop == row and size <= _VALUES_PER_BATCH:
                batches[-1] = slice(batches[-1].start, row + 1)
            else:
                batches.append(slice(row, row + 1))
                size, last_kind = param.numel(), kind
        return batches

    def job_for(self, states: States, rows: slice, purpose: str, gradients: Sequence[list[Tensor]] = ()) -> Job:
        """A job for rows that have the same count and carried numbers, for a stage that needs no `lr`.

        Its plan is kept for the next job with the same rows and `purpose`.
        """
        leaves = self.leaves([states[param] for param in self.params[rows]], gradients, rows)
        columns = {
            name: [None if array is None else array.detach() for array in column]
            for name, column in leaves.columns.items()
            if any(array is not None for array in column)
        }
        count, *carried = self.counts.table[:, rows.start].tolist()
        cache = cache_if_large(leaves, self.stage_caches, (purpose, rows.start))
        return Job(self.route, leaves._replace(columns=columns), int(count), 0.0, carried, cache)

    def prepared(self, stage: Stage, job: Job, rows: Collection[int]) -> tuple[Run, list[Write]]:
        """A stage that reads no gradient, in place on some rows of a job: its run, and the writes that complete it."""
        idle = set(range(len(self.params))).difference(rows)
        count, carried = self.counts.of(idle)
        prepared = engine.prepare([job._replace(count=count, carried=carried, idle=idle)], inplace=True, stage=stage)
        return prepared.runs[0], prepared.writes

    def least_point_share(self, table: np.ndarray) -> float:
        """Over the parameters, the least share by which the last step has moved the point to evaluate."""
        assert self.recipe.point_share is not None
        distinct = {tuple(numbers) for count, *numbers in table.T.tolist() if count}
        shares = [self.recipe.point_share(dict(zip(self.counts.names, numbers, strict=True))) for numbers in distinct]
        return min(shares, default=1.0)

    def begin(self, states: States, idle: Collection[int] = ()) -> None:
        """Give unstepped state its first values again, since the weights may have changed after it was made."""
        if self.has_differences:
            for param in self.params:
                entry_state.settle_difference(states[param], param)
            self.has_differences = False
        if self.recipe.begin and (rows := self._rows_to_begin(idle)):
            self._run_begin(states, rows)

    def _run_begin(self, states: States, rows: list[int]) -> None:
        for batch in self.batches(rows):
            engine.step([self.job_for(states, batch, "begin")], inplace=True, stage="begin")

    def _rows_to_begin(self, idle: Collection[int]) -> list[int]:
        counts = self.counts.steps.tolist()
        if 0 not in counts or self.options.get("refreshed"):
            return []
        return [row for row, count in enumerate(counts) if count == 0 and row not in idle]
