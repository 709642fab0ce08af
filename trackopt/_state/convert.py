"""Moves trees between array libraries and devices."""

from trackopt._state import tree as trees
from trackopt._state.codecs import arithmetic_dtype
from trackopt._state.keys import is_host_key
from trackopt._state.leaves import check_array
from trackopt._state.recode import holds_codes
from trackopt._state.tree import Tree
from trackopt.backends.arrays import Array, adapter_for, is_array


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
    target, leaves, converted = adapter_for(like), trees.flatten(tree, "tree"), {}
    # A state may be anywhere in the tree, as in the pair that a step returns.
    states = [path.removesuffix("format") for path in leaves if path.endswith("/format")]
    states = [prefix for prefix in states if prefix + "step" in leaves]
    for path, array in leaves.items():
        name = trees.label("tree", path)
        source = adapter_for(array) if is_array(array) else target
        if source.owns(array) and any(path.startswith(at) and is_host_key(path[len(at) :]) for at in states):
            is_integer = "int" in source.dtype_name(array)
            converted[path] = target.host_scalar(*((int(array), "int64") if is_integer else (float(array), "float64")))
            continue
        if holds_codes(source, array) and any(map(path.startswith, states)):
            converted[path] = target.from_numpy(source.to_numpy(array), source.dtype_name(array), like)
            continue
        is_complex = source.is_complex(array)
        array = source.as_real(array) if is_complex else array
        check_array(source, array, name)
        dtype = source.dtype_name(array)
        if dtype == "float64" and target.widest() != "float64":
            raise TypeError(f"{name} is float64, which JAX would round: enable jax_enable_x64, or cast it first")
        if dtype not in target.dtypes():
            raise TypeError(f"{name} is {dtype}, which {target.name} does not have")
        # float32 holds every half-precision value, and every library can hand it over.
        converted[path] = target.from_numpy(source.to_numpy(source.cast(array, arithmetic_dtype(dtype))), dtype, like)
        converted[path] = target.as_complex(converted[path]) if is_complex else converted[path]
    return trees.rebuild(tree, converted)
