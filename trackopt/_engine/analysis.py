"""What can be told of a recipe without any array, by tracing its schedule on made-up numbers."""

from trackopt._engine import sharing
from trackopt._engine.element import NEW
from trackopt._engine.lowered import lowered_stage, schedule_of
from trackopt._engine.numbers import derived_on_host, first_frames
from trackopt._engine.schedule import Map, Reduce, Scalars, Whole
from trackopt._engine.traces import Trace, Untraced, storage_of
from trackopt._recipe.recipe import Recipe, Stage
from trackopt._recipe.source import TracedFields
from trackopt._state.codecs import EXACT, PARAMS, Codec
from trackopt._state.leaves import GRADIENTS, GRADS


def first_columns(recipe: Recipe, stage: Stage = "step") -> tuple[str, ...]:
    """The columns that a stage starts from, without the companions of a codec."""
    columns = (PARAMS, *recipe.slots)
    if stage == "step" and recipe.second_gradient:
        return *columns, *GRADIENTS
    if stage in ("step", "restart"):
        return *columns, GRADS
    return columns


def trace_all_segments(recipe: Recipe, stage: Stage = "step", codec: Codec = EXACT) -> list[Trace] | Untraced:
    """The trace of each `Map` and `Reduce` of a stage, or why one of them has none."""
    if recipe.source.is_traced:
        return Untraced("a hyperparameter is being traced")
    lowered, columns, traces = lowered_stage(recipe, stage), first_columns(recipe, stage), []
    frames = first_frames(lowered.schedule, count=0, lr=1.0, carried=list(map(float, recipe.carried.values())))
    for operation in lowered.schedule.operations:
        if isinstance(operation, Scalars):
            frames.append(derived_on_host(operation.derive.pass_in(recipe).function, frames[operation.derive.frame]))
        elif isinstance(operation, Whole):  # it may set any scratch array
            columns = tuple(dict.fromkeys([*columns, *[NEW + name for name in recipe.scratch]]))
        elif isinstance(operation, Map | Reduce):
            trace = lowered.segment_trace(recipe, operation, frames, storage_of(columns, (codec,)))
            if isinstance(trace, Untraced):
                return trace
            traces.append(trace)
            (program,) = trace.programs
            if isinstance(operation, Reduce):
                frames.append(frames[operation.passes[-1].frame] | {name: 1.0 for name, *_ in program.sums})
            columns = tuple(dict.fromkeys([*columns, *dict(program.stores)]))
    return traces


def _segments_of_step(recipe: Recipe) -> list[Trace] | Untraced:
    traces = recipe.source.kept.get("segments") or trace_all_segments(recipe)
    recipe.source.kept["segments"] = traces
    return traces


def why_untraced(recipe: Recipe) -> str | None:
    """Why one of a step's elementwise passes can have no kernel."""
    traces = _segments_of_step(recipe)
    return traces.reason if isinstance(traces, Untraced) else None


def is_elementwise(recipe: Recipe) -> bool:
    """Whether those passes would do the same to a part of a tensor as to the whole."""
    traces = _segments_of_step(recipe)
    return not isinstance(traces, Untraced) and not any(trace.shaped for trace in traces)


def only_adds_to_params(recipe: Recipe) -> bool:
    """Whether a step is `x + change`, where neither the change nor the state depends on `x`."""
    traces = trace_all_segments(recipe)
    if isinstance(traces, Untraced) or schedule_of(recipe).has_whole_pass:
        return False
    *earlier, last = [trace.programs[0] for trace in traces]
    reads_x = [False] * len(last.nodes)
    is_shifted_x = reads_x.copy()
    for index, (op, *operands) in enumerate(last.nodes):
        if op in ("load", "scalar"):
            reads_x[index] = is_shifted_x[index] = operands == [PARAMS]
        else:
            reads_x[index] = any(reads_x[operand] for operand in operands)
            is_shifted_x[index] = op in ("add", "subtract") and is_shifted_x[operands[0]] and not reads_x[operands[1]]
    stores_are_free = all(is_shifted_x[node] if name == PARAMS else not reads_x[node] for name, node in last.stores)
    return stores_are_free and not any(PARAMS in program.loads for program in earlier)


def begin_run(recipe: Recipe) -> None:
    """Forget all traces, in case a global variable has changed. At its first run, refuse a rule that is not pure."""
    kept = recipe.source.kept
    is_known_pure = "is pure" in kept
    kept.clear()
    sharing.variants_of.cache_clear()
    if not is_known_pure:
        trace_all_segments(recipe)
    kept["is pure"] = True


def reads_mutable_fields(recipe: Recipe) -> bool:
    """Whether an elementwise or a `Numbers` pass may read a field that can change, such as a dict."""
    source = recipe.source
    fields = TracedFields(source.floats.__getitem__)
    try:
        remade = source.remake(fields)._replace(source=source._replace(form=object(), kept={}))
        traced = [trace_all_segments(remade, stage) for stage in ("step", "begin", "restart", "point")]
    except Exception:
        return True
    return fields.has_read_mutable or Untraced in map(type, traced)
