"""The one description of a parameter's state, and the one way to make arrays conform to it."""

from collections.abc import Callable, Mapping
from math import prod
from typing import NamedTuple

from trackopt._recipe.axes import Axes
from trackopt._recipe.recipe import Recipe, Shape
from trackopt._state import recode
from trackopt._state.codecs import EXPONENT, RESIDUAL, Values, arithmetic_dtype, codec_for
from trackopt.backends.arrays import Adapter, Array
from trackopt.backends.arrays.layout import CODES


class ArraySpec(NamedTuple):
    """One array of a parameter's state.

    Attributes:
        is_like_params: Whether it is shaped and sharded like the parameter.
        is_optional: Whether it may be absent in the middle of a run, and then starts at 0.
    """

    shape: Shape
    dtype: str
    is_like_params: bool
    is_optional: bool

    @property
    def holds_codes(self) -> bool:
        return self.dtype in CODES


class StateSpec(NamedTuple):
    """The arrays that a parameter keeps, by name, and the dtype of the values that they stand for."""

    arrays: Mapping[str, ArraySpec]
    dtype: str


def spec_of(recipe: Recipe, params_dtype: str, shape: Shape, whole_shape: Shape, axes: Axes | None) -> StateSpec:
    """The state of a parameter. The two shapes differ if this process has only a shard of it."""
    dtype, arrays = arithmetic_dtype(params_dtype), {}
    for name, slot in recipe.slots.items():
        if slot.shape is None:
            arrays[name] = ArraySpec(shape, dtype, is_like_params=True, is_optional=slot.optional)
        else:
            slot_shape = tuple(slot.shape(whole_shape, axes) if slot.takes_axes else slot.shape(whole_shape))
            is_optional = slot.optional or 0 in slot_shape
            arrays[name] = ArraySpec(slot_shape, dtype, is_like_params=False, is_optional=is_optional)
    for name, code in codec_for(recipe, params_dtype, prod(whole_shape)).dtypes.items():
        if name == RESIDUAL:  # it comes and goes with a cast of the weights
            arrays[name] = ArraySpec(shape, code, is_like_params=True, is_optional=True)
        elif name.endswith(EXPONENT):
            is_optional = arrays[name.removesuffix(EXPONENT)].is_optional
            n_blocks = recode.count_blocks(prod(shape))
            arrays[name] = ArraySpec((n_blocks,), code, is_like_params=False, is_optional=is_optional)
        else:
            arrays[name] = arrays[name]._replace(dtype=code)
    return StateSpec(arrays, dtype)


def names_in_any_storage(recipe: Recipe) -> list[str]:
    """Every name that an array of this recipe's state may have, whether it is compact or exact."""
    return [*recipe.slots, *[name + EXPONENT for name in recipe.slots], RESIDUAL]


def conform(
    spec: StateSpec, adapter: Adapter, arrays: Values, label: Callable[[str], str], channels_last: bool = False
) -> Values:
    """The same state, with codes where the spec has codes, and values where it has values.

    An array that is already stored rightly is passed on as it is. So is one that is missing from the spec or has the
    wrong shape, for the checks of a step to name. `label` gives an array's name for a message, and `channels_last`
    the order of the blocks of new codes.
    """
    new = {name: array for name, array in arrays.items() if name != RESIDUAL or RESIDUAL in spec.arrays}
    for name in [name for name in new if name in spec.arrays and not name.endswith(EXPONENT)]:
        wanted = spec.arrays[name]
        if not adapter.owns(new[name]):
            continue
        if recode.is_decodable(adapter, new, name):
            if adapter.dtype_name(new[name]) == wanted.dtype:
                continue
            new[name] = recode.as_reals(adapter, new, name, spec.dtype)
        elif name + EXPONENT in new or recode.holds_codes(adapter, new[name]):
            if not _is_zero(adapter, new[name]):
                if name + EXPONENT not in new:
                    raise ValueError(f"{label(name)} holds 8-bit codes, but {name + EXPONENT!r} is missing")
                raise altered_codes(label(name))
            new[name] = adapter.cast(new[name], spec.dtype)
        new.pop(name + EXPONENT, None)
        if wanted.holds_codes and adapter.why_unsupported(new[name]) is None:
            new |= recode.as_codes(adapter, new[name], name, wanted.dtype, channels_last)
    return new


def _is_zero(adapter: Adapter, array: Array) -> bool:
    """Zeros mean the same as codes and as values, so a user may reset a slot with either."""
    return not adapter.is_traced(array) and not adapter.xp.any(array != 0)


def altered_codes(name: str) -> ValueError:
    return ValueError(
        f"{name} held 8-bit codes, which lose their meaning when they are cast, scaled or resized. "
        "Edit the values in an exact state or in a state_dict(), and load that"
    )
