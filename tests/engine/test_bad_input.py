"""Refusals name the leaf and the cause, and come before any write."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import trackopt as to
from tests.support.backend import bits, values
from trackopt._state.tree import MAX_DEPTH


def started(xp, dtype="float32"):
    """A run that has taken a step, so that there is a plan to go stale. The faults are put in its last leaf."""
    rule = to.AdaTrack()

    def tree():
        return {"a": xp.array(np.ones(4), dtype), "layer": {"w": xp.array(np.ones((2, 3)), dtype)}}

    params = tree()
    return rule, *xp.stepper(rule)(rule.init(params), params, tree()), tree()


def refused(xp, rule, state, params, grads, error, message):
    before = bits([params["a"], state.get("m/a"), state.get("step")])
    with pytest.raises(error, match=message):
        xp.stepper(rule)(state, params, grads)
    assert bits([params["a"], state.get("m/a"), state.get("step")]) == before


@pytest.mark.parametrize("shape", [(3,), (), (1, 3), (3, 2), (1, 2, 3)])
def test_nothing_is_broadcast(xp, shape):
    rule, state, params, grads = started(xp)
    wrong = xp.array(np.ones(shape), "float32")
    refused(xp, rule, state, params, {**grads, "layer": {"w": wrong}}, ValueError, r"grads\['layer/w'\] has shape")
    refused(xp, rule, {**state, "v/layer/w": wrong}, params, grads, ValueError, r"state\['v/layer/w'\] has shape")


def test_trees_must_match(xp):
    rule, state, params, grads = started(xp)
    refused(xp, rule, state, params, {"a": grads["a"]}, ValueError, r"grads\['layer/w'\] is missing")
    refused(xp, rule, state, params, {**grads, "layer": {"w": None}}, ValueError, r"grads\['layer/w'\] is missing")
    refused(xp, rule, state, params, {**grads, "b": grads["a"]}, ValueError, r"grads\['b'\] has no parameter")
    refused(xp, to.SGD(momentum=0.9), state, params, grads, ValueError, "is of AdaTrack, not of SGD")
    refused(xp, to.AdaTrack(start="first"), state, params, grads, ValueError, "'e/a' is missing")
    refused(xp, rule, {**state, "e/a": state["m/a"]}, params, grads, ValueError, "'e/a' is not expected")
    refused(xp, rule, state, params, to.Paired(grads, grads), TypeError, "takes one gradient")


def test_state_must_be_sound(xp):
    rule, state, params, grads = started(xp)
    wide = xp.array(np.ones((2, 3)))
    refused(xp, rule, {**state, "m/layer/w": wide}, params, grads, TypeError, r"'m/layer/w'\] has dtype float64")
    refused(xp, rule, {**state, "step": xp.array(1)}, params, grads, TypeError, r"state\['step'\] has dtype float64")
    if xp.path != "jit":
        refused(xp, rule, {**state, "format": np.array(4)}, params, grads, ValueError, "has format 4")
        refused(xp, rule, {**state, "step": np.array(-1)}, params, grads, ValueError, "is negative")


@pytest.mark.parametrize("dtype", ["int32", "bool"])
def test_only_floats_are_stepped(xp, dtype):
    rule, state, params, grads = started(xp)
    wrong = xp.library.adapter.cast(grads["layer"]["w"], dtype)
    refused(
        xp, rule, state, params, {**grads, "layer": {"w": wrong}}, TypeError, rf"grads\['layer/w'\] has dtype {dtype}"
    )
    refused(
        xp, rule, state, {**params, "layer": {"w": wrong}}, grads, TypeError, rf"params\['layer/w'\] has dtype {dtype}"
    )
    with pytest.raises(TypeError, match=rf"params\['w'\] has dtype {dtype}"):
        rule.init({"w": wrong})


@pytest.mark.parametrize(
    ("library", "wrong", "message"),
    [
        (np, np.ma.masked_array(np.ones(3)), "is a masked array"),
        (np, np.ones(3, ">f8"), "has dtype float64 in foreign byte order"),
        (np, torch.ones(3), "is a torch.Tensor among numpy arrays"),
        (np, 1.0, "is a float, not an array"),
        (np, "text", "is a str, not an array"),
        (torch, np.ones(3), "is a numpy.ndarray among torch arrays"),
        (torch, torch.ones(4).to_sparse(), "has indices of shape"),
        (torch, torch.ones(3, device="meta"), "is on meta"),
    ],
)
@pytest.mark.parametrize("path", ["step", "step_inplace", "step_reference"])
def test_foreign_gradients(library, wrong, message, path):
    rule, params, good = to.Adam(), [library.ones(3), library.ones(3)], library.ones(3)
    state, params = getattr(rule, path)(rule.init(params), params, [good, good])
    before = bits([state, params])
    with pytest.raises((TypeError, ValueError), match=rf"grads\['1'\] {message}"):
        getattr(rule, path)(state, params, [good, wrong])
    assert bits([state, params]) == before


def test_in_place_needs_writable_arrays():
    rule, params = to.Adam(), [np.ones(3), np.ones(3)]
    grads = [np.ones(3), np.ones(3)]
    state, _ = rule.step_inplace(rule.init(params), params, grads)
    before = bits([state, params])
    for array, name in (
        (params[1], r"params\['1'\]"),
        (state["v/1"], r"state\['v/1'\]"),
        (state["step"], r"state\['step'\]"),
    ):
        array.flags.writeable = False
        with pytest.raises(ValueError, match=f"{name} is read-only"):
            rule.step_inplace(state, params, grads)
        array.flags.writeable = True
    assert bits([state, params]) == before
    for x, message in (
        (jnp.ones(3), "immutable"),
        (np.float64(1), "NumPy scalar"),
        (torch.ones(1).expand(3), "repeats"),
    ):
        with pytest.raises(ValueError, match=message):
            rule.step_inplace(rule.init(x), x, x)


def test_in_place_refuses_tied_weights(xp):
    base = xp.library.array(np.ones(10))
    rule, ones = to.SGD(1.0), xp.array(np.ones(6))
    for params in ({"a": base[:6], "b": base[4:]}, dict.fromkeys("ab", base[:6])):
        if xp.path == "step_inplace":
            refused(
                xp,
                rule,
                rule.init(params),
                params,
                dict.fromkeys("ab", ones),
                ValueError,
                r"\['a'\] and params\['b'\] share",
            )
        else:  # a pure step writes nothing, so these are just equal starts
            assert not values(xp.stepper(rule)(rule.init(params), params, dict.fromkeys("ab", ones))[1]["b"]).any()


def test_in_place_refuses_state_that_shares_memory():
    rule, x = to.Adam(), np.ones(3)
    state, _ = rule.step_inplace(rule.init(x), x, np.ones(3))
    with pytest.raises(ValueError, match=r"state\['m'\] and state\['v'\] share memory"):
        rule.step_inplace({**state, "v": state["m"]}, x, np.ones(3))


def test_freed_storage_is_not_written():
    rule, x, g = to.SGD(), torch.ones(3), torch.ones(3)
    state, _ = rule.step_inplace(rule.init(x), x, g)
    g.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="grads has no memory"):
        rule.step_inplace(state, x, g)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: to.AdaTrack(betas=(1.5, 0.9)), r"betas\[0\] must be in \[0, 1\), not 1.5"),
        (lambda: to.AdaTrack(betas=(0.9, 0.9, 1.0)), r"betas\[2\]"),
        (lambda: to.Adam(betas=(0.9, 0.9, 0.9)), "betas must be 2 numbers"),
        (lambda: to.Adam(betas=0.9), "betas must be 2 numbers"),
        (lambda: to.Adam(lr=float("nan")), "lr must be in"),
        (lambda: to.Adam(lr=-1), "lr must be in"),
        (lambda: to.Adam(lr="1e-3"), "lr must be a number"),
        (lambda: to.Adam(lr=None), "lr must be a number"),
        (lambda: to.Adam(eps=-1), "eps must be in"),
        (lambda: to.Adam(amsgrad="false"), "amsgrad must be True or False"),
        (lambda: to.AdamW(weight_decay=float("inf")), "weight_decay must be in"),
        (lambda: to.RAT(start="last"), "start must be"),
        (lambda: to.SGD(nesterov=True), "nesterov needs"),
        (lambda: to.AdaBound(lr=lambda count: 0.1), "needs base_lr"),
        (lambda: to.AdaBound(lr=0), "needs base_lr"),
        (lambda: to.Tracked(to.Adam), "rule must be a rule"),
        (lambda: to.Guarded(to.Tracked(to.DSGT(0.1, abs))), "cannot wrap DSGT"),
        (lambda: to.SARAH(rule=to.MARS(exact=True)), "cannot wrap MARS"),
        (lambda: to.SARAH(0.1, to.Adam()), "either lr or a rule"),
        (lambda: to.SARAH(), "either lr or a rule"),
        (lambda: to.IGT(0.1, tail=0), "tail must be in"),
        (lambda: to.SPIDER(0.1, 0), "radius must be in"),
        (lambda: to.DSGT(0.1, np.eye(2)), "mix must be a function"),
        (lambda: to.Bayes(smoothness=1), "either variance or covariance"),
        (lambda: to.Bayes(smoothness=1, strong_convexity=2, variance=1), "strong_convexity must be in"),
        (lambda: to.Bayes(smoothness=1, variance=(1, -1)).init(np.ones(2)), "variance must be finite and not negative"),
        (
            lambda: to.Bayes(smoothness=1, variance={"w": np.ones(3)}).init({"w": np.ones(2)}),
            r"variance\['w'\] has shape",
        ),
        (lambda: to.Bayes(smoothness=1, covariance=[[1, 0.5], [0, 1]]), "covariance is not symmetric"),
        (
            lambda: to.Bayes(smoothness=1, covariance=[[1, 2], [2, 1]]).init(np.ones(2)),
            "covariance is not positive semi-definite",
        ),
        (
            lambda: to.Bayes(smoothness=1, covariance=np.eye(3)).init(np.ones(2)),
            "has 3 rows, but the parameters have 2",
        ),
        (lambda: to.Bayes(smoothness=1, covariance=np.broadcast_to(1.0, (10**6, 10**6))), "at most 4096"),
        (lambda: to.SARAH(0.1).init(np.ones(2)), r"call init\(params, full_grads\)"),
        (lambda: to.Adam().init(np.ones(2), np.ones(2)), "takes no full gradient"),
        (lambda: to.SAGA(0.1).init(np.ones(2)), "needs n_batches"),
        (lambda: to.SAGA(0.1).init(np.ones(2), n_batches=0), "n_batches must be in"),
        (lambda: to.STORM().step(to.STORM().init(np.ones(2)), np.ones(2), np.ones(2)), "needs trackopt.Paired"),
        (lambda: to.Adam().anchor({}, np.ones(2)), "has no anchor"),
        (lambda: to.Adam().step(np.ones(2), {}, np.ones(2)), "holds no array"),
        (lambda: to.Adam().step(np.ones(2), np.ones(2), np.ones(2)), "state must be what init returned"),
        (
            lambda: to.Adam().init({"a/b": np.ones(1), "a": {"b": np.ones(1)}}),
            "two leaves of params have the path 'a/b'",
        ),
        (lambda: to.Adam().init({0: np.ones(1), "0": np.ones(1)}), "two leaves"),
        (lambda: to.Adam().init({1.5: np.ones(1)}), "keys must be strings or integers"),
    ],
)
def test_wrong_arguments(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.parametrize("lr", [float("nan"), -0.1, np.ones(2), None])
def test_a_schedule_is_checked_on_every_step(fused, lr):
    _, state, params, grads = started(fused)
    refused(fused, to.AdaTrack(lambda count: lr), state, params, grads, (TypeError, ValueError), "lr must be")


def test_cycles_and_deep_trees_are_refused_at_once():
    cycle = {"w": np.ones(1), "more": []}
    cycle["more"] += [cycle, cycle]
    with pytest.raises(ValueError, match=r"params\['more/0'\] contains itself"):
        to.SGD().init(cycle)
    deep = np.ones(1)
    for _ in range(MAX_DEPTH):
        deep = [deep]
    to.SGD().init(deep)
    with pytest.raises(ValueError, match="nested more than 64 deep"):
        to.SGD().init([deep])


def test_a_rule_that_fails_on_the_last_leaf_writes_nothing():
    @dataclass(frozen=True)
    class Fussy(to.Rule):
        lr: float = 0.1

        def update(self, xp, k, x, g, s):
            if x.shape == (2,):
                raise ZeroDivisionError
            return x - g

    params = [np.ones(1), np.ones(2)]
    state = Fussy().init(params)
    with pytest.raises(ZeroDivisionError):
        Fussy().step_inplace(state, params, [np.ones(1), np.ones(2)])
    assert (params[0], state["step"]) == (1, 0)
