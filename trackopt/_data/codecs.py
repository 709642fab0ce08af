"""How values are stored. A codec is array API code, so the reference runs it and kernels include it."""

from collections.abc import Callable, Mapping

from trackopt.backends.arrays import Array, Namespace
from trackopt.backends.arrays.layout import HALF

PARAMS, RESIDUAL = "params", "residual"
COMPANIONS = (RESIDUAL,)  # the arrays that codecs add to the state, each for some leaves only

Values = dict[str, Array]  # by name, in the arithmetic dtype
Rounding = Callable[[Array], Array]  # to the parameters' dtype


class Codec:
    """Stores every value as it is."""

    companions: Mapping[str, str] = {}  # the dtype of each

    def decode(self, xp: Namespace, stored: Values, round_half: Rounding) -> Values:
        return stored

    def encode(self, values: Values, round_half: Rounding) -> Values:
        return values


class _Residual(Codec):
    """Half-precision parameters, with what rounding dropped from them."""

    companions = {RESIDUAL: "float32"}  # noqa: RUF012

    def decode(self, xp: Namespace, stored: Values, round_half: Rounding) -> Values:
        values = dict(stored)
        near, exact = values[PARAMS], values[PARAMS] + values.pop(RESIDUAL)
        # A residual that no longer rounds away belongs to a weight that the user has since replaced.
        return {**values, PARAMS: xp.where(round_half(exact) == near, exact, near)}

    def encode(self, values: Values, round_half: Rounding) -> Values:
        if PARAMS not in values:
            return values
        near = round_half(values[PARAMS])
        return {**values, PARAMS: near, RESIDUAL: values[PARAMS] - near}


EXACT, _WITH_RESIDUAL = Codec(), _Residual()


def codec_for(params_dtype: str) -> Codec:
    return _WITH_RESIDUAL if params_dtype in HALF else EXACT


def arithmetic_dtype(params_dtype: str) -> str:
    return "float32" if params_dtype in HALF else params_dtype
