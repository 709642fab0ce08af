"""A small use of each feature in the manual's table of libraries. Each gives a result to compare with NumPy's."""

from pathlib import Path

import numpy as np
import pytest

import trackopt as to
from trackopt.backends.arrays import adapter_for, to_float64

PAGE = Path(__file__).parents[2] / "docs" / "libraries.md"
START, GRADIENT = np.random.default_rng(0).normal(size=(2, 6, 4)).astype(np.float32)


def _stepped(rule, like, start=START, gradient=GRADIENT, path="step"):
    x = to.convert(start, like)
    state = rule.init(x)
    for g in (gradient, gradient[::-1, ::-1]):
        state, x = getattr(rule, path)(state, x, to.convert(g, like))
    return x


def _sparse(like):
    rule, x = to.Adam(0.1), to.convert(START, like)
    indices = adapter_for(like).from_numpy(np.array([4, 1, 4]), "int32", like)
    return rule.step(rule.init(x), x, to.Rows(indices, x[:3, :]))[1]


def _minimized(like):
    target = to.convert(START, like)
    return to.minimize(lambda x, _: x - target, 0 * target, n_samples=2, optimizer=to.SVRG(0.5), epochs=2).x


def _fitted(like):
    model = to.LinearModel(to.convert(START, like), to.convert(GRADIENT[:, 0], like), "squared", l2=0.1)
    return to.minimize(model).x["coef"]


FEATURES = {
    "`step`": lambda like: _stepped(to.Guarded(to.AdaTrack(0.1), 1.0), like),
    "`step_inplace`": lambda like: _stepped(to.AdaTrack(0.1), like, path="step_inplace"),
    "float16": lambda like: _stepped(to.SGD(0.25), like, START.astype(np.float16), GRADIENT.astype(np.float16)),
    "Complex": lambda like: abs(_stepped(to.Adam(0.1), like, START + 1j * GRADIENT, GRADIENT - 1j * START)),
    "`Rows`": _sparse,
    "`Compact`": lambda like: _stepped(to.Compact(to.Adam(0.1)), like, *np.tile([START, GRADIENT], 50)),
    "Muon": lambda like: _stepped(to.Muon(), like),
    "SOAP": lambda like: _stepped(to.SOAP(), like),
    "`minimize`": _minimized,
    "`LinearModel`": _fitted,
}
CAUSES = {"`step_inplace`": "use step", "float16": "float16, which .* does not have", "SOAP": r"lacks .* linalg\.eigh"}


def table():
    """What the manual says of each feature, by the name of the library's row."""
    header, _, *rows = (
        [cell.strip() for cell in line.strip("|").split("|")]
        for line in PAGE.read_text().splitlines()
        if line.startswith("|")
    )
    return {row[0]: dict(zip(header[1:], row[1:], strict=True)) for row in rows}


def assert_as_in_the_table(row, like):
    claims = table()[row]
    assert to.AdaTrack().backend(like).partition(":")[0] == claims["Path"]
    for name, feature in FEATURES.items():
        if claims[name] == "yes":
            found = feature(like)
            assert type(found) is type(like), name
            np.testing.assert_allclose(to_float64(found), to_float64(feature(np.zeros(1))), 1e-4, 1e-5, err_msg=name)
        else:
            with pytest.raises((AttributeError, TypeError, ValueError), match=CAUSES[name]):
                feature(like)
