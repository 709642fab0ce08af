"""Every rule against an independent version of it, on every backend and path."""

import jax
import numpy as np
import optax
import pytest

import trackopt as to
from tests.support import oracles, problem
from tests.support.backend import assert_same_change, values
from tests.support.oracles import CASES


@pytest.mark.parametrize("name", CASES)
def test_whole_trajectory(xp, name):
    assert_same_change(problem.trajectory(CASES[name][0], xp), oracles.expected(name), problem.X0)


def test_every_rule_has_an_oracle():
    public = {kind for kind in vars(to).values() if isinstance(kind, type) and issubclass(kind, to.Rule)}
    assert oracles.kinds() == public - {to.Rule, to.Wrapper, to.Compact}  # they have no maths


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (to.AdaTrack(0.1), "0.8000000010 0.9471366693 0.7980524138 0.7537872412 0.7687686972 0.6929930903"),
        (
            to.AdaTrack(0.1, start="first"),
            "0.9000000010 1.0945050903 0.9753101337 0.9522429838 0.9832460266 0.9200726747",
        ),
        (
            to.AdaTrack(0.1, (0.9, 0.999, 0.5)),
            "0.8000000010 1.0032770201 0.7546671980 0.7524297466 0.8309017156 0.6891600772",
        ),
        (to.RAT(0.1), "0.8000000000 0.9684210526 0.7794911633 0.7036551645 0.7334520431 0.6921549963"),
    ],
)
def test_tracking_check_values(xp, rule, expected):
    x, step = xp.array(1), xp.stepper(rule)
    state = rule.init(x)
    for g, wanted in zip((1, -2, 3, 0.5, -1, 2), expected.split(), strict=True):
        state, x = step(state, x, xp.array(g))
        assert float(x) == pytest.approx(float(wanted), abs=1e-10)


@pytest.mark.parametrize(
    ("rule", "query", "point"),
    [
        (to.Bayes(0.1, smoothness=2, variance=0.5), (0.8269608496, -1.4408261503), None),
        (to.Bayes(0.1, smoothness=2, variance=(0.5, 2)), (0.8267869656, -1.4517092490), None),
        (to.Bayes(0.1, smoothness=2, covariance=[[1, 0.6], [0.6, 2]]), (0.8253459982, -1.4502840669), None),
        (to.AutoBayes(0.1), (0.5744678448, -1.6872194136), (0.8212878301, -1.4969734110)),
        (to.AutoBayes(0.1, precondition=True), (0.7374807529, -1.4658451084), (0.8680815111, -1.3108270927)),
    ],
)
def test_online_check_values(xp, rule, query, point):
    state, x = xp.run(rule, (1, -1), [(1, 2), (-2, 1), (3, 0), (0.5, -1)])
    assert values(x) == pytest.approx(query, abs=1e-10)
    assert values(rule.eval_params(state, x)) == pytest.approx(point or query, abs=1e-10)


def test_adamw_with_an_optax_schedule_equals_optax(xp):
    with jax.enable_x64(True):
        schedule = optax.warmup_cosine_decay_schedule(0.0, 0.1, 3, problem.STEPS)
        peer = optax.adamw(schedule, weight_decay=0.1)
        x, state, expected = problem.X0, peer.init(problem.X0), []
        for t in oracles.TIMES:
            updates, state = peer.update(problem.grad(x, t), state, x)
            x = np.asarray(x + updates)
            expected.append(x)
        found = problem.trajectory(to.AdamW(schedule, weight_decay=0.1), xp)
    # optax computes the warm-up in float32 from its own int32 counter.
    assert_same_change(found[:, 0], expected, problem.X0, 1e-7)


def test_nat_does_not_change_with_the_scale_of_the_loss(fused):
    gradients = np.random.default_rng(0).normal(size=(30, 4))
    ends = [values(fused.run(to.NAT(0.1, eps=0), np.zeros(4), scale * gradients)[1]) for scale in (1, 1e-6, 1e6)]
    assert_same_change(ends[1:], ends[:1] * 2, 0)


def test_nat_decays_as_adamw_does():
    ends = [
        rule.step(rule.init(x), x, 0 * x)[1]
        for x in [np.ones(1)]
        for rule in (to.NAT(weight_decay=0.1), to.AdamW(weight_decay=0.1))
    ]
    assert ends[0] == ends[1] == 1 - 1e-4


def test_nat_trains_under_a_summed_loss_where_adatrack_diverges():
    rows, ends = 3 * np.random.default_rng(0).normal(size=(2048, 4)), []
    for rule in (to.NAT(0.01), to.AdaTrack(0.01)):
        x = np.zeros(4)
        state = rule.init(x)
        for _ in range(600):
            state, x = rule.step(state, x, 2 * rows.T @ rows @ np.clip(x - 1, -1e99, 1e99))
        ends.append(abs(x - 1).max())
    assert ends[0] < 1e-3 and ends[1] > 1e6


def test_adatrack_stores_adams_two_arrays():
    x = np.zeros(3)
    assert to.AdaTrack().init(x).keys() == {"format", "rule/AdaTrack", "step", "m", "v"}
    assert to.ScheduleFree(to.AdamW(betas=(0, 0.99))).slots == ("z", "rule.v")
    assert "e" in to.AdaTrack(betas=(0.9, 0.999, 0.9)).init(x)
