"""One job during one step: what it was given, how far it has come, and what it gives."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, Protocol

from trackopt._engine.capturable import LiveStep, is_on_a_gpu
from trackopt._engine.commit import Write
from trackopt._engine.lowered import LoweredStage
from trackopt._engine.numbers import Frame, first_frames
from trackopt._engine.plan import Plan
from trackopt._engine.schedule import CarriedRef, Map, Reduce, Skip, is_last
from trackopt._engine.traces import Trace, Untraced
from trackopt._recipe.recipe import Number, Route
from trackopt._state.leaves import Columns, Leaves, Shard
from trackopt.backends.arrays import Adapter, Array
from trackopt.backends.arrays.recycling import Spares
from trackopt.backends.cpu.reader import reader_of
from trackopt.backends.ir.trace import Program

# The names of some sums, and their values on each row in turn. Those are a vector if a library is tracing them.
NamedSums = tuple[list[str], Array]


class Run:
    """A job under way. A front makes it, the engine fills it in, and the front reads the results. It writes nothing.

    Args:
        arrays: The parameters, their state and their gradients, in the order of `Leaves.arrays`.
        count: The steps taken. It and the carried numbers may be vectors, with an entry for each row.
        carried: The carried numbers, in the order of `recipe.carried`.
        idle: The rows to leave alone, whose gradients are stand-ins.

    Attributes:
        skipped: Whether a guard has abandoned the step. Under a tracer it is an array.
        columns: The new arrays, unless the step is in place.
        guards: Those that were reached, each with `skipped` as it was before.
        compiled: The compiled plan that `arrays` fit. Without one, everything runs on the reference.
        spares: Holds the memory of earlier steps' results that are no longer used, for later results to take.
        launches: The kernels that complete the step.
        copies: The other writes that complete it.
    """

    may_fuse = True  # whether the job may run kernels
    live: LiveStep | None = None  # it is set if the numbers are on the device
    chosen_by_kernel: tuple[Array, ...] = ()  # the results for which a kernel has already done `unless_skipped`

    # The engine sets these as the step begins.
    adapter: Adapter
    inplace: bool
    lowered: LoweredStage
    frames: list[Frame]
    on_host: bool  # whether no library is tracing a number, and none is on a device
    # Whether the frames hold only Python's floats and booleans, under names that are the same on every step. That is
    # so until an operation has had to run as it is written, or has given vectors.
    has_plain_numbers: bool
    is_per_tensor: bool  # whether some numbers are vectors

    def __init__(
        self,
        route: Route,
        arrays: list[Array],
        count: Number,
        lr: Number,
        carried: Sequence[Number],
        idle: Collection[int] = (),
    ) -> None:
        self.route, self.recipe, self.arrays = route, route.recipe, arrays
        self.count, self.lr, self.carried = count, lr, carried
        self.idle, self.addresses = idle, b""
        self.compiled: CompiledPlan | None = None
        self.skipped: bool | Array = False
        self.has_stopped = self.has_new_columns = False
        self.guards: list[tuple[Skip, Number]] = []
        self.columns: Columns = {}
        self.launches: list[Write] = []
        self.copies: list[Write] = []
        self.spares: Spares | None = None
        self._given: Leaves | None = None
        self._leaves: Leaves | None = None

    def begin(self, adapter: Adapter, inplace: bool, on_host: bool) -> None:
        """It needs `lowered`, and `compiled` if there is one."""
        self.adapter, self.inplace, self.on_host = adapter, inplace, on_host
        has_float64 = on_host or type(self.count) is int
        if self.live is not None:
            self.on_host = on_host = False
            self.lr = self.live.real(self.lr) if is_on_a_gpu(self.lr) else self.lr
        self.frames = first_frames(self.lowered.schedule, self.count, self.lr, self.carried, has_float64)
        self.is_per_tensor = on_host and type(self.count) is not int
        self.has_plain_numbers = self.compiled is not None and on_host and not self.is_per_tensor

    @property
    def leaves(self) -> Leaves:
        """The arrays as columns, which a step that stays in kernels never needs."""
        if self._leaves is None:
            assert self.compiled is not None
            self._leaves = self.compiled.plan.leaves(self.arrays)
        return self._leaves

    @leaves.setter
    def leaves(self, leaves: Leaves) -> None:
        self._leaves = leaves

    @property
    def shards(self) -> Sequence[Shard | None]:
        return () if self._leaves is None else self._leaves.shards

    @property
    def given(self) -> Leaves:
        """The leaves that the step began with."""
        return self._given or self.leaves

    def take_columns(self, columns: Columns) -> None:
        """Go on with more arrays, or newer ones. The plan no longer fits."""
        self._given, self._leaves = self.given, self.leaves.with_columns(columns)
        self.compiled, self.arrays, self.has_new_columns = None, [], True

    def hand_to_library(self) -> None:
        """A library is tracing one of the numbers, so it must see all that follows."""
        self._leaves = self.leaves
        self.compiled, self.on_host, self.has_plain_numbers = None, False, False

    @property
    def rows(self) -> list[int]:
        return [row for row in range(len(self.leaves.paths)) if row not in self.idle]

    @property
    def numbers_adapter(self) -> Adapter:
        return self.adapter if self.live is None else self.live.device.adapter

    def in_library(self, number: Number) -> Number:
        """A number in a form that the parameters' library takes."""
        return number if self.live is None else self.live.device.in_library(number)

    def unless_skipped(self, new: Array, old: Array) -> Array:
        """Under a tracer a skip is data, and chooses between an old array and the new one."""
        if self.skipped is False or new is old:
            return new
        is_skipped = self.adapter.scalar(self.in_library(self.skipped), "bool", old)
        return self.adapter.function("where")(is_skipped, old, new)

    def new_count(self) -> Number:
        if type(self.skipped) is bool:
            return self.count + (0 if self.skipped else 1)
        return self.count + self.numbers_adapter.cast(~self.skipped, "int32")

    def new_carried(self) -> list[Number]:
        carried, frames = self.lowered.schedule.carried_out, self.frames
        if self.has_plain_numbers and not self.has_stopped:
            return [frames[frame][own] for _, own, frame, _ in carried]
        numbers = list(self.carried)
        reports = {ref.position: number for ref, number in self.reports().items()}
        for ref in carried:
            if ref.position in reports:
                numbers[ref.position] = reports[ref.position]
            elif not self.has_stopped:
                numbers[ref.position] = self._carried(ref, self.skipped)
        return numbers

    def reports(self) -> dict[CarriedRef, Number]:
        """The carried numbers of the guards that were reached, which stand even if the step is skipped."""
        return {ref: self._carried(ref, skipped) for guard, skipped in self.guards for ref in guard.reports}

    def _carried(self, ref: CarriedRef, skipped: Number) -> Number:
        old, new = self.carried[ref.position], self.frames[ref.frame][ref.own]
        if getattr(new, "ndim", 0) > getattr(old, "ndim", 0):
            raise TypeError(f"{self.recipe.name} carries a number for each tensor; keep that in a slot")
        if skipped is False:
            return new
        adapter = self.numbers_adapter
        return adapter.function("where")(skipped, *[adapter.host_scalar(n, adapter.widest()) for n in (old, new)])


class Executable(Protocol):
    """A back end's form of one `Map` or `Reduce`, for some rows of a plan. It keeps no array."""

    def map(self, run: Run, operation: Map, trace: Trace | Untraced, columns: Columns, /) -> None:
        """Put the new arrays of its rows into `columns`. What is still to be written goes into `run.launches`."""

    def reduce(self, run: Run, operation: Reduce, trace: Trace | Untraced, /) -> Callable[[], NamedSums]:
        """Start the sums, and return a function that waits for them. Those of other rows are 0."""


class Request(NamedTuple):
    """One operation, for a back end to compile.

    Attributes:
        rows: Those that the back end serves.
        trace: It has a program for each of the plan's codecs.
        arrays: Some that fit the plan. They must not be kept.
        in_place: Whether the results overwrite the arrays of their columns. Otherwise they are new arrays.
        is_last: Whether they are the step's results, and not values for a later operation.
        recycles: Whether new arrays are asked for so often that they should get the memory of earlier ones.
    """

    plan: Plan
    rows: list[int]
    trace: Trace
    arrays: list[Array]
    in_place: bool
    is_last: bool
    recycles: bool


class Backend(Protocol):
    """Runs the elementwise operations of a schedule."""

    @property
    def name(self) -> str: ...

    def why_unsupported(self, adapter: Adapter, arrays: list[Array], /) -> str | None:
        """Why it cannot serve these arrays, which lie on one device. None if it can."""

    def compile(self, request: Request, /) -> Executable: ...


class CompiledPlan:
    """A plan, the back end of each of its rows, and what those have compiled for it.

    Attributes:
        read_addresses: Gives the addresses of arrays that fit the plan, and None for any others.
        executables: By a trace's programs.
        later: By an operation's number, the last compiled plan for the arrays that it left.
    """

    def __init__(self, leaves: Leaves, inplace: bool, backends: list[tuple[Backend, list[int]]]) -> None:
        self.plan, self.inplace, self.backends = Plan(leaves), inplace, backends
        self.read_addresses = reader_of(leaves.adapter, leaves.arrays())
        self.executables: dict[tuple[Program, ...], list[Executable]] = {}
        self.later: dict[int, CompiledPlan] = {}

    def compile(self, trace: Trace, arrays: list[Array], segment: Map | Reduce) -> list[Executable]:
        gives_results = is_last(segment)
        in_place = self.inplace and gives_results
        recycles = gives_results and type(segment) is Map and segment.stage == "step"
        executables = [
            backend.compile(Request(self.plan, rows, trace, arrays, in_place, gives_results, recycles))
            for backend, rows in self.backends
        ]
        self.executables[trace.programs] = executables
        return executables
