"""Kernels equal the reference over shapes, strides, dtypes and hyperparameters."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import trackopt as to
from tests.cuda import host
from tests.support.backend import exact
from trackopt.backends.arrays.layout import Layout, overlapping_pairs
from trackopt.testing import installed_libraries

beta, small = st.floats(0, 0.999), st.sampled_from([0.0, 0.1]) | st.floats(0, 1)
common = {"lr": st.floats(0, 1), "weight_decay": small, "maximize": st.booleans()}
adaptive = {**common, "eps": st.floats(1e-8, 1)}
moments = {**adaptive, "betas": st.tuples(beta, beta), "decoupled_weight_decay": st.booleans()}
tracking = {**moments, "betas": st.lists(beta, min_size=2, max_size=3), "eps_root": small}
start = st.sampled_from(["zero", "first"])
plain_rules = st.one_of(
    *(st.builds(kind, **tracking, start=start) for kind in (to.AdaTrack, to.RAT)),
    st.builds(to.Adam, **moments, amsgrad=st.booleans()),
    st.builds(to.RAdam, **moments),
    st.builds(to.AdaBound, **moments, base_lr=st.floats(0.01, 1)),
    st.builds(to.SGD, **common, momentum=beta, dampening=small),
    st.builds(to.Adagrad, **adaptive, lr_decay=small),
    st.builds(to.RMSprop, **adaptive, alpha=st.floats(0.5, 0.99), momentum=small, centered=st.booleans()),
    st.builds(to.Adadelta, **adaptive, rho=beta),
)
rules = st.one_of(
    plain_rules,
    st.builds(to.Tracked, plain_rules, st.none() | beta, start),
    st.builds(to.IGT, st.floats(0, 1), beta, st.floats(0.01, 1)),
    st.builds(to.AutoBayes, st.floats(0, 1), st.booleans()),
    st.builds(to.MARS, st.floats(0, 1), gamma=small),
)


@st.composite
def views(draw, shape):
    """How to cut a view of this shape out of a larger array whose axes are in another order."""
    order = draw(st.permutations(range(len(shape))))
    cuts = [draw(st.tuples(st.integers(0, 2), st.integers(1, 3))) for _ in shape]
    outer = [first + stride * n for n, (first, stride) in zip(shape, cuts, strict=True)]
    return order, outer, (*(slice(first, None, stride) for first, stride in cuts), ...)


def lay(library, data, dtype, view):
    order, outer, index = view
    base = library.array(np.zeros([outer[axis] for axis in order]), dtype)
    array = library.adapter.xp.permute_dims(base, tuple(np.argsort(order).tolist()))[index]
    array[...] = library.array(data, dtype)
    return array


@pytest.mark.parametrize("library", [lib for lib in installed_libraries() if lib.has_kernels], ids=lambda lib: lib.name)
@given(
    rule=rules,
    shape=st.lists(st.integers(0, 9), max_size=4),
    dtype=st.sampled_from(["float64", "float32", "float16", "bfloat16"]),
    data=st.data(),
)
def test_paths_agree(library, rule, shape, dtype, data):
    if library.name == "cupy" and host.is_needed():  # each rule and dtype would be compiled for each layout
        rule, dtype = to.SGD(0.1, momentum=0.5), "float32"
    random = np.random.default_rng(0)
    x0, *gradients = random.integers(-128, 128, (7, *shape)) / 64
    x_view, g_view = data.draw(views(shape)), data.draw(views(shape))
    ends = {}
    for path in library.paths:
        x = lay(library, x0, dtype, x_view)
        state = rule.init(x)
        for g in gradients:
            state, x = getattr(rule, path)(state, x, lay(library, g, dtype, g_view))
        assert (library.adapter.dtype_name(x), list(x.shape)) == (dtype, shape)
        ends[path] = exact(x, state.get("residual"))
    tolerance = (1e-12 if dtype == "float64" else 1e-5) * (1 + abs(ends["step_reference"]).max(initial=0))
    for path in ("step", "step_inplace"):
        np.testing.assert_allclose(ends[path], ends["step_reference"], rtol=0, atol=tolerance)


@given(st.lists(st.tuples(st.slices(6), st.slices(6)), min_size=2, max_size=4))
def test_overlap_is_exact(indices):
    base = np.arange(36.0).reshape(6, 6)
    arrays = [base[index] for index in indices]
    found = overlapping_pairs([Layout(a.shape, a.strides, "float64") for a in arrays], [a.ctypes.data for a in arrays])
    expected = {(i, j) for j, b in enumerate(arrays) for i, a in enumerate(arrays[:j]) if set(a.flat) & set(b.flat)}
    assert set(found) == expected
