"""Guarded, Averaged and Routed, round every rule and each other, in the functional API and optax."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import trackopt as to
import trackopt.optax
from tests.support import problem, user_rules
from tests.support.backend import Backend, assert_same_change, bits, values
from tests.support.oracles import CASES, by_rank
from trackopt import _functional
from trackopt.testing._libraries import probe

NUMPY = Backend(probe("numpy"), "step_inplace")
RULES = {name: rule for name, (rule, _) in CASES.items() if "-" not in name or name in ("Bayes-full", "MARS-exact")}
RULES |= {kind.__name__: kind() for kind in (user_rules.Centred, user_rules.Factored, user_rules.Orthogonal)}
SINGLE = {name: rule for name, rule in RULES.items() if not isinstance(rule, to.DSGT | to.GTAdam)}
MAX_NORM = 3.0  # some of the problem's gradients are longer, and some shorter


def rules(chosen, condition=lambda rule: True):
    return pytest.mark.parametrize("rule", [pytest.param(r, id=name) for name, r in chosen.items() if condition(r)])


class Clipping:
    """A backend that clips by hand."""

    def __init__(self, xp):
        self.array, self.xp, self.norms = xp.array, xp, []

    def stepper(self, rule):
        def step(state, params, grads):
            self.norms.append(np.linalg.norm(problem.join(grads)))
            return rule.step_reference(state, params, to.clip_by_global_norm(grads, MAX_NORM))

        return step


@rules(SINGLE, lambda rule: not rule.second_gradient)
def test_guarded_equals_clipping_and_then_stepping(fused, rule):
    by_hand, guarded = Clipping(NUMPY), to.Guarded(rule, MAX_NORM)
    assert_same_change(problem.trajectory(guarded, fused), problem.trajectory(rule, by_hand), problem.X0)
    assert min(by_hand.norms) < MAX_NORM < max(by_hand.norms)
    assert guarded.backend(fused.array([1])).startswith("reference") == isinstance(rule, user_rules.Centred)


@pytest.mark.parametrize("kind", [to.SARAH, to.ROOTSGD, to.SVRG, to.SAGA, to.SAG])
def test_with_two_gradients_the_estimate_is_clipped(kind):
    outside, inside = to.Guarded(kind(0.2), 0.5), kind(rule=to.Guarded(to.SGD(0.2), 0.5))
    points = problem.trajectory(outside, NUMPY)
    assert (points == problem.trajectory(inside, NUMPY)).all()
    assert np.linalg.norm(np.diff(points[:, 0], axis=0), axis=1).max() == pytest.approx(0.1)


@pytest.mark.parametrize("rule", [to.SPIDER(0.2, 9.0), to.STORM(1.0, 1e9, lr=200.0)], ids=["SPIDER", "STORM"])
def test_rules_with_their_own_estimate_are_clipped_too(rule):
    points = problem.trajectory(to.Guarded(rule, 0.5), NUMPY)[:, 0]
    assert np.linalg.norm(np.diff(points, axis=0), axis=1) == pytest.approx(0.1)


def start(rule, xp, dtype="float64"):
    params, ones = (
        {name: xp.array(x, dtype) for name, x in problem.split(a).items()} for a in (problem.X0, np.ones(9))
    )
    return rule.init(
        params, ones if rule.refreshes else None, n_batches=3 if rule.second_gradient == "table" else None
    ), params


def gradient(rule, xp, t, bad=None, dtype="float64"):
    g, h = (problem.grad(problem.X0 * scale, t) for scale in (1, 0.5))
    if bad is not None:
        (h if rule.second_gradient and t % 2 else g)[-1] = bad
    g, h = ({name: xp.array(x, dtype) for name, x in problem.split(whole).items()} for whole in (g, h))
    return to.Paired(g, h) if rule.second_gradient else g


def without_reports(state):
    return {key: array for key, array in state.items() if "skipped" not in key and "last_norm" not in key}


def assert_skips_leave_no_trace(rule, xp, dtype):
    step, (state, params), (clean_state, clean) = xp.stepper(rule), start(rule, xp, dtype), start(rule, xp, dtype)
    for t in range(4):
        before = bits([without_reports(state), params])
        state, params = step(state, params, gradient(rule, xp, t, (np.nan, np.inf, -np.inf)[t % 3], dtype))
        assert bits([without_reports(state), params]) == before
        state, params = step(state, params, gradient(rule, xp, t, dtype=dtype))
        clean_state, clean = step(clean_state, clean, gradient(rule, xp, t, dtype=dtype))
    assert bits([without_reports(state), params]) == bits([without_reports(clean_state), clean])
    assert state["step"] == 4
    return state


@rules(SINGLE)
def test_a_skipped_step_leaves_no_trace(fused, rule):
    assert assert_skips_leave_no_trace(to.Guarded(rule, MAX_NORM), fused, "float64")["scalar/skipped"] == 4


@pytest.mark.parametrize(
    "rule",
    [
        to.Guarded(to.AutoBayes(0.1)),
        to.Averaged(to.Tracked(to.Guarded(to.Adam()))),
        to.SAGA(rule=to.Guarded(to.IGT(0.1), 1)),
    ],
    ids=lambda rule: rule._name(),
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_skip_reaches_the_wrappers_round_the_guard(xp, rule, dtype):
    assert_skips_leave_no_trace(rule, xp, dtype)


def test_a_pure_skip_shares_no_memory_with_its_inputs():
    rule, x = to.Guarded(to.Adam()), np.ones(2)
    state = rule.init(x)
    rule.step_inplace(*rule.step(state, x, x * np.nan), x)
    assert (x == 1).all() and not state["rule.m"].any()


def test_reports_and_patience(xp):
    rule = to.Guarded(to.SGD(1.0), patience=2)
    nan = [np.nan, 0]
    state, x = xp.run(rule, [0, 0], [nan, nan, [3, 4], nan, nan])
    assert (values(x).tolist(), state["step"], state["scalar/skipped"]) == ([-3, -4], 1, 4)
    assert xp.run(rule, [0, 0], [[3, 4]])[0]["scalar/last_norm"] == 5
    if xp.path == "jit":
        assert np.isnan(xp.stepper(rule)(state, x, xp.array(nan))[1][0])
        return
    before = bits([state, x])
    with pytest.raises(RuntimeError, match="not finite, and patience=2 steps in a row"):
        xp.stepper(rule)(state, x, xp.array(nan))
    assert bits([state, x]) == before


def test_the_norm_is_taken_in_float64(fused):
    _, x = fused.run(to.Guarded(to.SGD(1.0), 5), [0, 0], [[3e30, 4e30]], "float32")
    assert values(x) == pytest.approx([-3, -4])


@pytest.mark.parametrize("between", [lambda rule: rule, to.Averaged, to.Guarded], ids=["", "Averaged", "Guarded"])
def test_tracking_sees_the_gradient_that_an_inner_guard_clipped(xp, between):
    gradients = [[1e9, 0], [0.3, 0.4], [-3, 4]]
    found = xp.run(to.Tracked(between(to.Guarded(to.Adam(), 1))), [0, 0], gradients)[1]
    assert_same_change(values(found), values(xp.run(to.AdaTrack(), [0, 0], [[1, 0], [0.3, 0.4], [-0.6, 0.8]])[1]), 0)


@pytest.mark.parametrize("max_norm", [None, np.inf, 1e30])
@pytest.mark.parametrize(("inner", "size"), [(to.Adam(0.1), 1e22), (to.Adagrad(), 1e19), (to.Adafactor(), 1e22)])
def test_a_gradient_that_would_overflow_the_state_is_skipped(xp, inner, size, max_norm):
    rule, clean = to.Guarded(inner, max_norm), [[1, 2], [2, -1]]
    state, x = xp.run(rule, [1, 1], [[size, 1]] * 4 + clean, "float32")
    assert state["scalar/skipped"] == 4 and bits(x) == bits(xp.run(rule, [1, 1], clean, "float32")[1])
    assert xp.run(rule, [1, 1], [[size, 1]], "float64")[0]["scalar/skipped"] == 0


def test_a_traced_max_norm_clips_what_would_overflow():
    def skips(max_norm, x):
        rule = to.Guarded(to.Adam(), max_norm)
        return rule.step(rule.init(x), x, 1e18 * x)[0]["scalar/skipped"]

    assert [jax.jit(skips)(max_norm, jnp.ones(1)) for max_norm in (1.0, np.inf)] == [0, 1]


@rules(RULES)
@pytest.mark.parametrize("power", [0, 3])
def test_averaged_changes_no_training_and_averages_the_eval_points(rule, power):
    plain, averaged = problem.trajectory(rule, NUMPY), problem.trajectory(to.Averaged(rule, power), NUMPY)
    assert (averaged[:, 0] == plain[:, 0]).all()
    times = np.arange(1, problem.STEPS + 1)
    weights = times * (times + 1) * (times + 2) if power else np.ones_like(times)
    assert_same_change(averaged[-1, 1], np.average(plain[:, 1], axis=0, weights=weights), problem.X0)


def test_the_average_of_half_precision_weights_is_float32(xp):
    rule = to.Averaged(to.SGD(1e-4), power=0)
    x = xp.array([1], "bfloat16")
    assert values(rule.eval_params(rule.init(x), x)) == 1
    state, _ = xp.run(rule, [1], [[1]] * 100, "bfloat16")  # the last iterate is still due
    assert values(state["average"]) == pytest.approx(0.995, abs=1e-5)


@rules(RULES, lambda rule: rule is not RULES["Bayes-full"])
@pytest.mark.parametrize("path", ["step", "step_inplace", "step_reference"])
def test_each_label_runs_as_if_it_were_alone(rule, path):
    routed = to.Routed({"a": rule, "b": rule, "unused": rule}, lambda path, x: path)
    ends = []
    for own, names in ((routed, "ab"), (rule, "a"), (rule, "b")):

        def part(tree, names=names):
            return to.Paired(*map(part, tree)) if isinstance(tree, to.Paired) else {n: tree[n] for n in names}

        params = part(problem.split(problem.X0.copy()))
        state = own.init(
            params, params if own.refreshes else None, n_batches=3 if own.second_gradient == "table" else None
        )
        for t in range(4):
            state, params = getattr(own, path)(state, params, part(gradient(own, NUMPY, t)))
        ends.append(own.eval_params(state, params))
    assert bits(ends[0]) == bits(ends[1] | ends[2])


def by_name(path, x):
    return "frozen" if path.startswith("embed") else "plain" if path.endswith("/b") else "decayed"


MASKED = to.Routed({"decayed": to.SGD(0.5, weight_decay=1), "plain": to.SGD(1.0), "frozen": None}, by_name)


@pytest.mark.parametrize("frozen_gradient", [np.nan, None])
def test_learning_rates_decay_masks_and_frozen_leaves(xp, frozen_gradient):
    def tree(embed, w, b):
        return {"embed": embed and xp.array([embed], "float32"), "layer": {"w": xp.array([w]), "b": xp.array([b])}}

    rule, params = to.Averaged(to.Guarded(MASKED, 5)), tree(7, 2, 2)
    state, params = xp.stepper(rule)(rule.init(params), params, tree(frozen_gradient, 6, 8))
    assert bits(params) == bits(tree(7, -0.5, -2)) == bits(rule.eval_params(state, params))
    assert not any("embed" in key for key in state)
    assert (state["step"], state["scalar/rule.last_norm"]) == (1, 10)


def test_a_guard_inside_routed_has_its_own_norm_and_count(xp):
    inner = to.Routed(
        {"a": to.Guarded(to.SGD(1.0), 1), "b": to.SGD(lambda count: count + 1.0)}, lambda path, x: path[0]
    )
    rule = to.Routed({True: inner, False: to.Guarded(to.SGD(lambda count: count + 1.0))}, lambda path, x: path != "c")
    params = {name: xp.array([0]) for name in ("a1", "a2", "b", "c")}
    state = rule.init(params)
    for c in (np.nan, 1):
        grads = {name: xp.array([g]) for name, g in zip(("a1", "a2", "b", "c"), (3, 4, 1, c), strict=True)}
        state, params = xp.stepper(rule)(state, params, grads)
    assert [values(params[name]).item() for name in grads] == pytest.approx([-1.2, -1.6, -3, -1])
    assert [int(state[key]) for key in ("step", "step/True/a", "step/False", "scalar/skipped/False")] == [2, 2, 1, 1]


def test_a_gradient_may_be_the_parameter_of_another_label():
    rule = to.Routed({"0": to.SGD(1.0), "1": to.SGD(1.0), "2": user_rules.Centred(1.0)}, lambda path, x: path)
    a, b, c = params = [np.full(1, value) for value in (1.0, 10.0, 100.0)]
    rule.step_inplace(rule.init(params), params, [c, a, b])
    assert np.concatenate(params) == pytest.approx([-99, 9, 90], abs=1e-3)
    with pytest.raises(ValueError, match=r"params\['0'\] and params\['2'\] share memory"):
        rule.step_inplace(rule.init([a, b, a]), [a, b, a], [c, c, c])


def test_routed_is_a_value():
    other_order = to.Routed(dict(reversed(MASKED.rules.items())), by_name)
    assert (other_order, hash(other_order)) == (pickle.loads(pickle.dumps(MASKED)), hash(MASKED))
    assert MASKED.init({"w": np.ones(1)}).keys() == other_order.init({"w": np.ones(1)}).keys()


class Unestimated(to.SGD):
    second_gradient = "table"
    carried = {"n_batches": 1.0}  # noqa: RUF012

    def update(self, xp, k, x, g, s):
        return x - (g[0] - g[1])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: to.Guarded(to.Adam(), 0), "max_norm must be in"),
        (lambda: to.Guarded(to.Adam(), patience=1.5), "patience must be an integer"),
        (lambda: to.Guarded(to.Routed({0: to.GTAdam(0.1, abs)}, by_rank)), "cannot wrap GTAdam"),
        (lambda: to.Guarded(Unestimated(), 1), "cannot clip for Unestimated"),
        (lambda: to.Tracked(Unestimated()), "cannot wrap Unestimated"),
        (lambda: to.Averaged(to.Adam(), -1), "power must be in"),
        (lambda: to.Averaged(to.Adam(), decay=2), "decay must be in"),
        (lambda: to.SVRG(rule=to.Averaged(to.SAGA(0.1))), "hands on one gradient"),
        (lambda: to.Routed({0: to.SVRG(0.1), 1: to.Adam()}, by_rank), "put the estimator outside"),
        (lambda: to.Routed({0: None}, by_rank), "at least one label"),
        (lambda: to.Routed({0: to.Adam}, by_rank), r"rules\[0\] must be a rule"),
        (lambda: to.Routed({0: to.Adam(), "0": None}, by_rank), "labels must differ"),
        (lambda: to.Routed([to.Adam()], by_rank), "takes a dict"),
        (lambda: to.Routed({0: to.Adam()}, by_rank).init({"w": np.ones(1)}), "gave 'w' the label 1"),
    ],
)
def test_what_makes_no_sense_is_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.parametrize(
    "inner",
    [
        to.AdamW(),
        to.SGD(momentum=0.9),
        to.RMSprop(momentum=0.9),
        to.Lion(),
        to.AdEMAMix(betas=(0, 0.99, 0.999)),
        to.Guarded(to.Routed({1: to.SGD(), 2: to.Muon()}, by_rank)),
        user_rules.ReadsItsMean(),
    ],
    ids=lambda rule: rule._name(),
)
def test_schedule_free_refuses_an_inner_momentum_unless_it_is_asked_for(inner):
    with pytest.raises(ValueError, match="takes the place of momentum"):
        to.ScheduleFree(inner)
    assert to.ScheduleFree(inner, inner_momentum=True).has_query_point


@pytest.mark.parametrize(
    "inner", [to.NAT(betas=(0, 0.9)), to.RMSprop(), to.Lion(betas=(0, 0.9)), to.Muon(momentum=0), to.Tracked(to.SGD())]
)
def test_schedule_free_takes_a_rule_without_momentum(inner):
    assert to.ScheduleFree(inner).has_query_point


def test_without_an_estimate_either_gradient_causes_a_skip():
    assert_skips_leave_no_trace(to.Guarded(Unestimated()), NUMPY, "float64")


def test_in_optax_they_equal_its_own_parts():
    rules = {"decayed": to.AdamW(0.1, weight_decay=0.1), "plain": to.SGD(0.1, 0.9), "frozen": None}
    rule = to.Averaged(to.Guarded(to.Routed(rules, by_name), 1), power=0)
    parts = {"decayed": optax.adamw(0.1, weight_decay=0.1), "plain": optax.sgd(0.1, 0.9), "frozen": optax.set_to_zero()}
    routed = optax.multi_transform(parts, {"embed": "frozen", "layer": {"w": "decayed", "b": "plain"}})
    runs = []
    for optimizer in (
        optax.apply_if_finite(optax.chain(optax.clip_by_global_norm(1), routed), 9),
        to.optax.transform(rule),
    ):
        params = {"embed": jnp.ones(1), "layer": {"w": jnp.ones(2), "b": jnp.ones(1)}}
        state, points = optimizer.init(params), []
        for g in (2, -0.1, np.nan, 0.3):
            grads = {"embed": jnp.zeros(1), "layer": jax.tree.map(lambda x, g=g: g * x, params["layer"])}
            updates, state = jax.jit(optimizer.update)(grads, state, params)
            params = optax.apply_updates(params, updates)
            points.append(np.concatenate(jax.tree.leaves(params)))
        runs.append(np.array(points))
    assert_same_change(runs[1], runs[0], 1, 1e-4)
    average = np.concatenate(jax.tree.leaves(to.optax.eval_params(rule, state, params)))
    assert_same_change(average, runs[1][[0, 1, 3]].mean(axis=0), 1, 1e-5)


def test_labels_keep_their_own_numbers_under_schedule_free(xp):
    def ends(rule, names):
        params, step = {name: xp.array([1]) for name in names}, xp.stepper(rule)
        state = rule.init(params)
        for t in range(5):
            state, params = step(state, params, {name: xp.array([np.cos(t)]) for name in names})
        return {name: values(x).item() for name, x in rule.eval_params(state, params).items()}

    rules = {"a": to.SGD(0.1), "b": to.SGD(0.001)}
    alone = ends(to.ScheduleFree(rules["a"]), "a") | ends(to.ScheduleFree(rules["b"]), "b")
    assert ends(to.ScheduleFree(to.Routed(rules, lambda path, x: path)), "ab") == pytest.approx(alone, abs=1e-14)


def test_a_weight_enters_the_average_as_the_user_left_it(xp):
    rule, x, left = to.Averaged(to.Guarded(to.SGD(1.0)), power=0), xp.array([0, 0]), []
    state, step = rule.init(x), xp.stepper(rule)
    for g in ([-1, -1], [-2, 3], [1, -5]):
        state, x = step(state, x, xp.array(g))
        left.append(np.clip(values(x), -1, 2) * [0, 1])
        x = xp.array(left[-1])
    assert values(rule.eval_params(state, x)).tolist() == pytest.approx(np.mean(left, axis=0), abs=1e-15)


def test_in_optax_a_leaf_without_a_gradient_is_still_averaged():
    rule, params = to.Guarded(to.Averaged(to.SGD(1.0), power=0)), {"a": jnp.zeros(()), "b": jnp.zeros(())}
    optimizer = to.optax.transform(rule)
    state = optimizer.init(params)
    for a, b in ((1.0, 1.0), (1.0, 1.0), (1.0, None), (np.nan, None), (1.0, None)):
        updates, state = jax.jit(optimizer.update)({"a": a, "b": b}, state, params)
        params = {name: x if updates[name] is None else x + updates[name] for name, x in params.items()}
    assert to.optax.eval_params(rule, state, params) == pytest.approx({"a": -2.5, "b": -1.75})


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_large_parameters_take_every_stage_in_a_kernel_and_get_the_references_bits(monkeypatch, dtype):
    def run():
        rule = to.Compact(to.Averaged(to.SVRG(rule=to.IGT(0.1))))
        x, g = (NUMPY.array(a, dtype) for a in np.random.default_rng(0).normal(size=(2, 2**16 + 3)))
        state = rule.init(x, g)
        for _ in range(2):
            state, x = rule.step(state, x, to.Paired(g, x))
        return bits([rule.eval_params(state, x), rule.anchor(state, x), rule.refresh(state, x, x)])

    in_kernels = run()
    monkeypatch.setattr(_functional, "stage_cache", lambda stage, job: None)
    assert in_kernels == run()


def test_proximal_steps_a_complex_parameter_as_pairs_of_reals():
    rule, z = to.Proximal(to.SGD(1.0), l1=0.5), np.array([2 + 0.25j])
    assert rule.step(rule.init(z), z, 0 * z)[1] == 1.5
