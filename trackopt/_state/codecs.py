"""How values are stored. A codec is written once, on integer words, so the reference runs it and kernels include it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trackopt._recipe.recipe import Recipe
from trackopt.backends.arrays import Array
from trackopt.backends.arrays.layout import BYTES, CODES, HALF

PARAMS, RESIDUAL = "params", "residual"
EXPONENT = ":exponent"  # follows a coded slot's name, for the array that has a byte for each of its blocks
LEAST_COMPACT = 1024  # smaller tensors stay exact

Values = dict[str, Array]
Words = Any  # the `Words` of `backends.arrays.words` for arrays, or of `backends.ir.words` for a kernel's symbols

_CODE_OF = {"mean": "int8", "square": "uint8"}
_OCTAVES = {"int8": 15, "uint8": 31}
_SPARE_BITS = {"bfloat16": 16, "float16": 13}  # the low bits of a float32's mantissa that the dtype lacks
# The bits of a float32. Its size is the bits of its magnitude, which are ordered as the magnitudes are.
_SIGN, _SIZE, _NAN = -(2**31), 2**31 - 1, 0x7FC00000
_LARGEST_CODED = 0x7F700000
_OCTAVE = 1 << 23  # adding it to a size doubles the value
_LOWEST_BASE = 3  # so that even the least code is a normal float32, which no library flushes
_FLOAT16_NORMAL = 2.0**-14
# The dither has the 20 bits that a code drops. Over steps and over elements it advances by irrational shares of that.
_DITHER_BITS, _PER_STEP, _PER_ELEMENT, _PER_ARRAY = 20, 0x9E377, 0xC13FB, 0x6A09F


def is_companion(name: str) -> bool:
    """Whether it is an array that codecs add to the state, for some leaves only."""
    return name == RESIDUAL or name.endswith(EXPONENT)


def is_channels_last(shapes: Mapping[str, tuple[int, ...]]) -> bool:
    """Whether one leaf's blocks run as if its second axis were the last. Its exponents then have two axes."""
    return any([name.endswith(EXPONENT) and len(shape) == 2 for name, shape in shapes.items()])  # noqa: C419


def unused_slots(shapes: Mapping[str, tuple[int, ...]]) -> list[str]:
    """The slots that one leaf does without."""
    return [name for name, shape in shapes.items() if shape == (0,) and shapes[PARAMS] != (0,)]


def phase_after(count: Array | int) -> Array | int:
    """Where the dither starts, in the step that follows `count` others."""
    return (count * _PER_STEP) & (2**_DITHER_BITS - 1)


@dataclass(frozen=True)
class Codec:
    """One leaf's storage: its dtype if that is half precision, and the dtype of each array that holds codes."""

    half: str
    codes: tuple[tuple[str, str], ...]
    empty: tuple[str, ...] = ()  # the `unused_slots`

    @property
    def dtypes(self) -> dict[str, str]:
        exponents = {name + EXPONENT: "uint8" for name, _ in self.codes if name != RESIDUAL}
        return {**dict(self.codes), **exponents}

    @property
    def companions(self) -> list[str]:
        return [name for name in self.dtypes if is_companion(name)]

    def decode(self, w: Words, stored: Values) -> Values:
        """The real values that the stored arrays stand for."""
        values = dict(stored)
        for name, dtype in self.codes:
            if name == RESIDUAL:
                values[PARAMS] = exact_weight(w, self.half, values[PARAMS], values.pop(name), dtype)
            else:
                values[name] = decoded(w, dtype, values[name], values.pop(name + EXPONENT))
        return values

    def encode(self, w: Words, values: Values, phase: Array | None) -> Values:
        """The arrays to store for the values that are given. Only 8-bit codes need the `phase`."""
        stored = dict(values)
        for salt, (name, dtype) in enumerate(self.codes):
            if name == RESIDUAL and PARAMS in values:
                stored[PARAMS], stored[name] = _split_weight(w, self.half, values[PARAMS], dtype, phase, salt)
            elif name in values:
                stored[name], stored[name + EXPONENT] = encoded(w, dtype, values[name], phase, salt)
        return stored


EXACT = Codec("", ())


def codec_for(recipe: Recipe, params_dtype: str, size: int) -> Codec:
    """The storage that a recipe asks for."""
    is_compact = recipe.is_compact and size >= LEAST_COMPACT
    dtypes = {}
    if is_compact:
        dtypes = {name: _CODE_OF.get(slot.holds, "") for name, slot in recipe.slots.items() if not slot.shape}
    residual = {RESIDUAL: "int8" if is_compact else "int16"} if params_dtype in HALF else {}
    return codec_of({PARAMS: params_dtype, **dtypes, **residual})


def codec_of(dtypes: Mapping[str, str], empty: Sequence[str] = ()) -> Codec:
    """The storage that a leaf's arrays have."""
    codes = [(name, dtype) for name, dtype in dtypes.items() if dtype in CODES and not name.endswith(EXPONENT)]
    return Codec(dtypes[PARAMS] if dtypes[PARAMS] in HALF else "", tuple(codes), tuple(empty))


def arithmetic_dtype(params_dtype: str) -> str:
    return "float32" if params_dtype in HALF else params_dtype


def _dither(w: Words, like: Array, phase: Array, salt: int) -> Array:
    return (w.index(like) * _PER_ELEMENT + (w.whole(phase) + salt * _PER_ARRAY)) & (2**_DITHER_BITS - 1)


def _folded(w: Words, size: Array, half_least: Array) -> Array:
    """Maps all below the least normal value into the octave under it, where dropping bits gives subnormals' grid."""
    return w.maximum(size, w.bits(w.real(size) * 0.5 + half_least))


def _unfolded(w: Words, size: Array, least: Array) -> Array:
    """The reverse of `_folded`."""
    real = w.real(size)
    return w.bits(real - w.real(w.maximum(w.bits(least - real), 0)))


# A half-precision weight and its residual are the upper and lower bits of one float32.


def _weight_size(w: Words, half: str, bits: Array) -> Array:
    size = bits & _SIZE
    return _folded(w, size, _FLOAT16_NORMAL / 2) if half == "float16" else size


def _weight(w: Words, half: str, size: Array, signed: Array) -> Array:
    return w.real((_unfolded(w, size, _FLOAT16_NORMAL) if half == "float16" else size) | (signed & _SIGN))


def _shifted(word: Array, bits: int) -> Array:
    """Shift left by `bits`, or right if that is negative."""
    if bits == 0:
        return word
    return word << bits if bits > 0 else word >> -bits


def exact_weight(w: Words, half: str, near: Array, residual: Array, dtype: str) -> Array:
    """The float32 weight that a half-precision weight and its residual stand for.

    A residual is at most half of the weight's last place, so it never undoes a user's edit.
    """
    bits, low = w.bits(near), _shifted(residual, _SPARE_BITS[half] - 8 * BYTES[dtype])
    is_finite_and_not_zero = (bits & _SIZE) + _OCTAVE > _OCTAVE  # from infinity up, the sum wraps around
    low = w.where(is_finite_and_not_zero, low, 0)
    exact = _weight(w, half, _weight_size(w, half, bits) + low, bits) if half == "float16" else w.real(bits + low)
    return w.with_derivative_of(near, exact)


def _split_weight(w: Words, half: str, exact: Array, dtype: str, phase: Array, salt: int) -> tuple[Array, Array]:
    bits, spare = w.bits(exact), _SPARE_BITS[half]
    size, dropped = w.minimum(_weight_size(w, half, bits), _NAN), spare - 8 * BYTES[dtype]
    if dropped > 0:
        size = size + (_dither(w, size, phase, salt) >> _DITHER_BITS - dropped)
    near = (size + 2 ** (spare - 1)) & -(2**spare)  # a tie goes away from zero, so that its residual fits
    return w.with_derivative_of(exact, _weight(w, half, near, bits)), _shifted(size - near, -dropped)


def nearest_bfloat16(w: Words, exact: Array) -> Array:
    return _split_weight(w, "bfloat16", exact, "int16", phase=None, salt=0)[0]


def residual_of(w: Words, half: str, near: Array, exact: Array) -> Array:
    """The 16-bit residual that takes `near` to `exact`, or as close as it can."""
    spare = _SPARE_BITS[half]
    distance = _weight_size(w, half, w.bits(exact)) - _weight_size(w, half, w.bits(near))
    limit = 2 ** (spare - 1)
    return w.minimum(w.maximum(distance, -limit), limit - 1) << (16 - spare)


# A slot's code is a float with 3 bits of mantissa, and an exponent that counts from its block's base.


def _base(w: Words, exponents: Array, like: Array) -> Array:
    return w.spread((exponents + _LOWEST_BASE) << 23, like)


def _cap(w: Words, size: Array) -> Array:
    """The largest size to code, so that rounding up leaves a finite size finite and a NaN a NaN.

    The mask leaves infinity and NaN above `_LARGEST_CODED`, and puts every finite size below it.
    """
    return w.maximum(size & _NAN, _LARGEST_CODED)


def decoded(w: Words, dtype: str, codes: Array, exponents: Array) -> Array:
    base = _base(w, exponents, codes)
    unsigned = codes & 127 if dtype == "int8" else codes
    size = _unfolded(w, (unsigned << _DITHER_BITS) + base, w.real(base + _OCTAVE))
    return w.real(size | (codes & _SIGN) if dtype == "int8" else size)


def encoded(w: Words, dtype: str, real: Array, phase: Array, salt: int) -> tuple[Array, Array]:
    bits = w.bits(w.without_derivative(real))
    size = bits & _SIZE if dtype == "int8" else w.where(real < 0, _NAN, bits & _SIZE)
    largest = w.block_max(size)
    top = (w.minimum(largest, _cap(w, largest)) + (2**_DITHER_BITS - 1)) >> 23  # the dither may round it up
    exponents = w.maximum(top - (_OCTAVES[dtype] + _LOWEST_BASE), 0)
    base = _base(w, exponents, size)
    folded = w.minimum(_folded(w, size, w.real(base)), _cap(w, size))
    codes = (folded - base + _dither(w, size, phase, salt)) >> _DITHER_BITS
    if dtype == "int8":
        return codes | ((bits >> 24) & -128), exponents
    # A square that was stored as 0 would lengthen a step without bound.
    return w.maximum(codes, w.minimum(size, 1)), exponents
