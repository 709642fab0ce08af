"""Moves trees between array libraries and devices."""

from trackopt._state import tree as trees
from trackopt._state.codecs import arithmetic_dtype
from trackopt._state.keys import is_host_key
from trackopt._state.leaves import check_array
from trackopt._state.recode import holds_codes
from trackopt._state.tree import Tree
from trackopt.backends.arrays import Adapter, Array, adapter_for, is_array


def convert(tree: Tree, like: Array) -> Tree:
    """A copy of parameters or of a state, in the library and on the device of `like`.

    Every dtype and value is kept. A state's counter and carried numbers stay on the host; in JAX without
    64-bit mode they get 32 bits.

    Args:
        tree: Parameters, gradients, a state, or a tree of those.
        like: Any array of the target library, on the target device.
    """
    if not is_array(like):
        raise TypeError(f"like must be an array, not a {type(like).__name__}")
    target, leaves = adapter_for(like), trees.flatten(tree, "tree")
    # A state may be anywhere in the tree, as in the pair that a step returns.
    prefixes = [path.removesuffix("format") for path in leaves if path.endswith("/format")]
    state_prefixes = [prefix for prefix in prefixes if prefix + "step" in leaves]
    converted = {}
    for path, array in leaves.items():
        source = adapter_for(array) if is_array(array) else target
        state_keys = [path.removeprefix(prefix) for prefix in state_prefixes if path.startswith(prefix)]
        if source.owns(array) and any(map(is_host_key, state_keys)):
            converted[path] = _converted_number(source, target, array)
        elif state_keys and holds_codes(source, array):
            converted[path] = target.from_numpy(source.to_numpy(array), source.dtype_name(array), like)
        else:
            converted[path] = _converted_values(source, target, array, like, trees.label("tree", path))
    return trees.rebuild(tree, converted)


def _converted_number(source: Adapter, target: Adapter, number: Array) -> Array:
    if "int" in source.dtype_name(number):
        return target.host_scalar(int(number), "int64")
    return target.host_scalar(float(number), "float64")


def _converted_values(source: Adapter, target: Adapter, array: Array, like: Array, name: str) -> Array:
    is_complex = source.is_complex(array)
    if is_complex:
        array = source.as_real(array)
    check_array(source, array, name)
    dtype = source.dtype_name(array)
    if dtype == "float64" and target.widest(like) != "float64":
        cure = "enable jax_enable_x64, or cast it first" if target.name == "jax.numpy" else "cast it first"
        raise TypeError(f"{name} is float64, which {target.name} does not have on this device: {cure}")
    if dtype not in target.dtypes():
        raise TypeError(f"{name} is {dtype}, which {target.name} does not have")
    # float32 holds every half-precision value, and every library can hand it over.
    on_host = source.to_numpy(source.cast(array, arithmetic_dtype(dtype)))
    converted = target.from_numpy(on_host, dtype, like)
    return target.as_complex(converted) if is_complex else converted
