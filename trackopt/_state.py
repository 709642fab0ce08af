"""The stored format of the functional state: a flat dict of arrays."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from trackopt._leaves import PARAMS, RESIDUAL, Columns, Leaves, check_array
from trackopt._tree import first_few
from trackopt.backends.adapter import Adapter, Array, adapter_for, is_array

if TYPE_CHECKING:
    from trackopt._rule import Rule

State = dict[str, Array]
FORMAT = 1
SCALAR = "scalar/"


def is_host_key(key: str) -> bool:
    return key in ("format", "step") or key.startswith(SCALAR)


def is_state(tree: Any) -> bool:
    return isinstance(tree, Mapping) and "format" in tree and "step" in tree


def host_entries(adapter: Adapter, count: Any, carried: Mapping[str, Any]) -> State:
    scalars = {SCALAR + name: adapter.host_scalar(value, "float64") for name, value in carried.items()}
    return {"format": adapter.host_scalar(FORMAT, "int64"), "step": adapter.host_scalar(count, "int64"), **scalars}


def slot_entries(paths: Any, columns: Columns) -> State:
    return {
        name + path: array
        for name, column in columns.items()
        if name != PARAMS
        for path, array in zip(paths, column, strict=True)
        if array is not None
    }


def check_format(version: Any) -> None:
    if version != FORMAT:
        raise ValueError(f"the state has format {version!r}, but this version of trackopt reads format {FORMAT}")


def read(rule: "Rule", state: Any, leaves: Leaves) -> tuple[Any, dict[str, Any], Columns]:
    """The step count, the carried numbers and the slot columns of the parameters in `leaves`."""
    if not is_state(state):
        raise TypeError('state must be what init returned, a dict with the keys "format" and "step"')
    adapter, paths = leaves.adapter, leaves.paths
    version = _number(state, "format", integer=True)
    if not is_array(version):
        check_format(version)
    keys: dict[str, list[Any]] = {name: [name + path for path in paths] for name in rule.slots}
    is_half = [adapter.owns(x) and adapter.is_half(x) for x in leaves.columns[PARAMS]]
    if any(is_half):
        keys[RESIDUAL] = [RESIDUAL + path if half else None for path, half in zip(paths, is_half, strict=True)]
    expected = {"format", "step", *(SCALAR + name for name in rule.carried)}
    expected.update(key for column in keys.values() for key in column if key is not None)
    if expected != set(state):
        for row, x in enumerate(leaves.columns[PARAMS]):
            check_array(adapter, x, leaves.label(PARAMS, row))
        problems = [f"{key!r} is missing" for key in sorted(expected - set(state))]
        problems += [f"{key!r} is not expected" for key in sorted(set(state) - expected, key=str)]
        raise ValueError(f"the state does not fit this {type(rule).__name__} and these params: {first_few(problems)}")
    columns = {name: [None if key is None else state[key] for key in column] for name, column in keys.items()}
    carried = {name: _number(state, SCALAR + name, integer=False) for name in rule.carried}
    return _number(state, "step", integer=True), carried, columns


def _number(state: Mapping[str, Array], key: str, integer: bool) -> Any:
    """A Python number, or the array while its library traces it."""
    value = state[key]
    if not is_array(value) or value.ndim:
        raise TypeError(f"state[{key!r}] must be a 0-d array, not {value!r}")
    adapter = adapter_for(value)
    dtype = adapter.dtype_name(value)
    if not (dtype in ("int32", "int64") if integer else dtype in ("float32", "float64")):
        raise TypeError(f"state[{key!r}] has dtype {dtype}, not {'int64' if integer else 'float64'}")
    if adapter.is_traced(value):
        return value
    if integer and int(value) < 0:
        raise ValueError(f"state[{key!r}] is negative: {int(value)}")
    return int(value) if integer else float(value)
