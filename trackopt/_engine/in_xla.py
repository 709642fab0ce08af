"""Runs a step's last `Map` on JAX's traced arrays, with a kernel for each large tensor."""

from contextvars import ContextVar
from math import prod

from trackopt._engine.plan import exact_storage
from trackopt._engine.reference import ArrayLeaf, Reference, as_columns, context_of, number_of_row
from trackopt._engine.run import Run
from trackopt._engine.schedule import Map
from trackopt._engine.traces import Trace, Untraced, storage_of
from trackopt._state.codecs import EXACT, PARAMS, Values, arithmetic_dtype, codec_of, is_channels_last
from trackopt._state.leaves import Columns
from trackopt.backends.arrays import Array
from trackopt.backends.cpu.kernels import has_instructions_for
from trackopt.backends.ir.signature import Signature

LEAST_VALUES = 2**15  # XLA's own code is as fast on fewer
# optax adds a step's change to the old parameters, so XLA would have to copy those before a kernel overwrote them.
KEEPS_PARAMS = ContextVar("whether the caller goes on using the old parameters", default=False)


class InXla(Reference):
    """The reference, except that the last `Map` of a step may run as kernels."""

    def map(self, run: Run, operation: Map, trace: Trace | Untraced, columns: Columns) -> None:
        if not (operation.is_last and operation.stage == "step") or isinstance(trace, Untraced) or run.has_new_columns:
            return super().map(run, operation, trace, columns)
        outputs = {}
        for row in run.rows:
            with context_of(run, row):
                outputs[row] = _in_kernel(run, operation, row) or _as_written(run, operation, row)
        columns.update(as_columns(run.recipe, run.leaves, outputs))


IN_XLA = InXla()


def _as_written(run: Run, operation: Map, row: int) -> Values:
    leaf = ArrayLeaf(run.recipe, run.leaves, row, whole=False, copies=False)
    leaf.run(operation, run.frames)
    return leaf.outputs(operation)


def _in_kernel(run: Run, operation: Map, row: int) -> Values | None:
    """None if this tensor is left to XLA."""
    adapter = run.adapter
    arrays = {name: column[row] for name, column in run.leaves.columns.items() if column[row] is not None}
    dtypes = {name: adapter.dtype_name(array) for name, array in arrays.items()}
    size = prod(arrays[PARAMS].shape)
    if type(size) is not int or size < LEAST_VALUES or not any(map(adapter.is_traced, arrays.values())):
        return None
    if not has_instructions_for(dtypes.values()) or is_channels_last({n: a.shape for n, a in arrays.items()}):
        return None
    storage = storage_of(exact_storage(run.leaves).columns, (codec_of(dtypes),))
    trace = run.lowered.segment_trace(run.recipe, operation, run.frames, storage)
    if isinstance(trace, Untraced) or trace.shaped:
        return None
    keeps_params = KEEPS_PARAMS.get()
    if keeps_params and run.skipped is not False:  # a skipped kernel writes nothing, so it must work in place
        return None

    from trackopt.backends.xla.handler import argument_columns
    from trackopt.backends.xla.primitive import kernel_or_reference

    (program,) = trace.programs
    by_xla: Values = {}
    after: list[Array] = []
    if keeps_params and codec_of(dtypes) == EXACT and PARAMS not in program.without_store(PARAMS).loads:
        # XLA adds the change to the parameters in place, and then the kernel overwrites the slots that it read.
        program = program.without_store(PARAMS)
        by_xla = {PARAMS: _as_written(run, operation, row)[PARAMS]}
        after = [arrays[PARAMS] + (by_xla[PARAMS] - arrays[PARAMS])]  # XLA merges this with the caller's own sum
    if not program.stores:
        return None
    stored = [name for name, _ in program.stores]
    loaded_dtypes = tuple(dtypes[name] for name in program.loads)
    stored_dtypes = tuple(dtypes[name] for name in stored)
    signature = Signature(program, dtypes[PARAMS], loaded_dtypes, stored_dtypes)
    numbers = [number_of_row(run.frames[frame][name], row) for frame, name in trace.named[0]]
    dtype = arithmetic_dtype(dtypes[PARAMS])
    scalars = adapter.xp.stack([adapter.xp.asarray(n, dtype) for n in (*numbers, *trace.constants[0], run.skipped)])

    def reference() -> list[Array]:
        outputs = _as_written(run, operation, row)
        return [run.unless_skipped(outputs.get(name, arrays[name]), arrays[name]) for name in stored]

    arguments = [*[arrays[name] for name in argument_columns(program)], scalars]
    n_kept = int(keeps_params and PARAMS in stored)
    results = kernel_or_reference(signature, arguments, after, reference, n_kept)
    run.chosen_by_kernel += tuple(results)
    return by_xla | dict(zip(stored, results, strict=True))
