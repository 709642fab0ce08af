"""Slots of any shape, and passes over whole tensors, as users write them."""

import numpy as np
import pytest

import trackopt as to
from tests.protocol.test_user_rules import rule_with
from tests.support import problem
from tests.support.backend import assert_same_change, bits, values
from tests.support.user_rules import Factored, Orthogonal
from trackopt.backends.cpu import kernels


def expected(move):
    x, points = problem.X0, []
    for t in range(1, problem.STEPS + 1):
        x = x - 0.1 * problem.join({name: move(name, g, t) for name, g in problem.split(problem.grad(x, t)).items()})
        points.append((x, x))
    return points


def test_a_factored_slot(xp):
    squares = []

    def move(name, g, t):
        if name == "b":
            squares.append(g * g)
            mean = np.mean(squares, axis=0)
            g = g / np.sqrt(np.outer(mean.sum(axis=1), mean.sum(axis=0)) / mean.sum())
        return g / np.sqrt(1 + np.sum(g * g))

    assert_same_change(problem.trajectory(Factored(), xp), expected(move), problem.X0)
    state = Factored().init(xp.array(np.ones((5, 7))))
    assert (tuple(state["rows"].shape), tuple(state["columns"].shape), "direction" in state) == ((5,), (7,), False)


def test_a_matrix_product(xp):
    momenta = {"a": 0, "b": 0}

    def move(name, g, t):
        m = momenta[name] = 0.9 * momenta[name] + g
        if name == "a":
            return m / (1 + np.linalg.norm(m))
        u, singular, vh = np.linalg.svd(m / (1 + np.linalg.norm(m)), full_matrices=False)
        return u * (1.5 * singular - 0.5 * singular**3) @ vh

    assert_same_change(problem.trajectory(Orthogonal(), xp), expected(move), problem.X0)


@pytest.mark.parametrize("rule", [Factored(), Orthogonal()], ids=["Factored", "Orthogonal"])
def test_the_elementwise_passes_round_a_whole_one_are_fused(monkeypatch, rule):
    launched, bind, params = [], kernels.Dense.bind, [np.ones((3, 2)) for _ in range(9)]
    monkeypatch.setattr(kernels.Dense, "bind", lambda *args: launched.append(1) or bind(*args))
    rule.step_inplace(rule.init(params), params, [np.ones((3, 2))] * 9)
    assert (rule.backend(params), len(launched)) == ("llvm", 2)


def test_update_alone_may_use_a_slot_of_another_shape(xp):
    def update(xp, k, x, g, s):
        s.total = s.total + xp.sum(g * g)
        return x - g / xp.sqrt(s.total)

    rule = rule_with(update, slots={"total": to.Slot(lambda shape: ())})
    state, x = xp.run(rule, [0, 0], [[3, 4]], "float32")
    assert (values(state["total"]).tolist(), values(x)) == (25, pytest.approx([-0.6, -0.8]))


def test_a_pass_over_all_tensors_sees_k_and_the_slots(xp):
    def share(xp, ks, xs, gs, ss):
        largest = xp.max(xp.stack([xp.max(g) for g in gs]))
        for s in ss:
            s.seen = s.seen + largest
        return [x - k.lr * k.t * s.seen for k, x, s in zip(ks, xs, ss, strict=True)]

    rule = rule_with(None, slots={"seen": to.Slot(lambda shape: ())}, passes=[to.Whole(share, "all")])
    params = [xp.array([0]), xp.array([[0, 0]])]
    state = rule.init(params)
    for _ in range(2):
        state, params = xp.stepper(rule)(state, params, [xp.array([1]), xp.array([[2, 3]])])
    assert [values(x).tolist() for x in params] == [[-7.5], [[-7.5, -7.5]]]


def test_each_pass_sees_the_numbers_of_its_own_place(xp):
    def double(xp, k):
        k.lr = 2 * k.lr

    move = to.Update(lambda xp, k, x, g, s: x - k.lr * g)
    assert values(xp.run(rule_with(None, passes=[move, to.Numbers(double), move]), [0], [[1]])[1]) == -1.5


@pytest.mark.parametrize("copy", [True, False])
def test_results_that_are_views_of_the_inputs(fused, copy):
    def swap(xp, k, x, g, s):
        s.m, x = x.mT, s.m.mT
        s.last = g
        return x

    rule = rule_with(None, slots=("m", "last"), passes=[to.Whole(swap, copy=copy)])
    x, g = fused.array([[1, 2], [3, 4]]), fused.library.array(np.ones((2, 2)))
    state, x = fused.stepper(rule)(*fused.stepper(rule)(rule.init(x), x, g), g)
    g[...] = 0
    assert (values(x).tolist(), values(state["m"]).any(), values(state["last"]).all()) == (
        [[1, 2], [3, 4]],
        False,
        True,
    )


def test_a_leaf_that_a_whole_pass_leaves_alone_keeps_its_residual(xp):
    halve = to.Whole(lambda xp, k, x, g, s: x / 2 if x.ndim else x, copy=False)
    rule = rule_with(None, passes=[halve, to.Update(lambda xp, k, x, g, s: x - 2.0**-12)])
    params = [xp.array(1, "bfloat16"), xp.array([1], "bfloat16")]
    state = rule.init(params)
    for _ in range(16):
        state, params = xp.stepper(rule)(state, params, params)
    assert values(params[0]) == 1 - 2.0**-8


def test_a_whole_pass_cannot_write_into_the_callers_arrays(fused):
    def scribble(xp, k, x, g, s):
        g *= 2
        s.m += g
        return x - s.m

    rule, x, g = rule_with(None, slots=("m",), passes=[to.Whole(scribble)]), fused.array([0]), fused.array([1])
    state = rule.init(x)
    before = bits([state, x, g])
    new, y = rule.step(state, x, g)
    assert (bits([state, x, g]), values(new["m"]), values(y)) == (before, 2, -2)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"passes": [to.Whole(lambda xp, k, x, g, s: x[:1])]}, r"gave params the shape \(1,\)"),
        ({"passes": [to.Whole(lambda xp, k, x, g, s: None)]}, "must return the new parameters"),
        ({"passes": [to.Whole(lambda xp, k, x, g, s: x[0], "all")]}, "must return a list"),
        ({"passes": [to.Whole(abs, "some")]}, 'over "all" or "tensor"'),
        ({"passes": [abs]}, "is not a Numbers"),
        ({"slots": {"m": (3,)}}, "or trackopt.Slot"),
    ],
)
def test_mistakes_are_named(fused, attributes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fused.run(rule_with(None, **attributes), [1, 1], [[1, 1]])


def test_a_slot_of_its_own_shape_is_checked_on_every_step():
    x = np.ones(3)
    narrow, wide = (rule_with(lambda xp, k, x, g, s: x - g, slots={"s": to.Slot(lambda _, n=n: (n,))}) for n in (1, 2))
    state, _ = narrow.step_inplace(narrow.init(x), x, np.ones(3))
    with pytest.raises(ValueError, match=r"state\['s'\] has shape \(1,\), but its parameter needs \(2,\)"):
        wide.step_inplace(state, x, np.ones(3))
