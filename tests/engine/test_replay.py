"""A step that runs an earlier step's `Bound` again gives what a step from scratch gives, and refuses what that does."""

import copy
from collections import OrderedDict, namedtuple

import numpy as np
import pytest
import torch

import trackopt as to
from tests.support.backend import bits
from trackopt import _functional
from trackopt._engine import engine, numbers
from trackopt._protocol.rule import routes_of
from trackopt.testing._catalogue import catalogue

Pair = namedtuple("Pair", "first second")
TREES = {
    "array": lambda new: new(3),
    "dict out of order": lambda new: {"w": new(2, 3), "b": new(3), 0: new()},
    "nested": lambda new: [{"w": new(2, 3), "none": None}, (new(3), [new(0)]), {}],
    "other containers": lambda new: {"z": OrderedDict(w=new(2, 3), b=new(2)), "a": Pair(new(1), new(4))},
}
LABELLED = to.Routed({2: to.AutoBayes(0.1), 1: to.Averaged(to.Adam()), 0: None}, lambda path, x: x.ndim)


def drawn(tree, seed, library=np, dtype="float64"):
    random = np.random.default_rng(seed)
    return tree(lambda *shape: library.asarray(random.normal(size=shape).astype(dtype)))


def from_scratch(rule, inplace):
    return lambda *arguments: _functional.step_from_scratch(routes_of(rule), *arguments, inplace, fuse=True)


def assert_replays(monkeypatch, rule, tree, inplace, **kind):
    def run(step, is_replay):
        params = drawn(tree, 0, **kind)
        n_batches = 3 if rule.second_gradient == "table" else None
        state = rule.init(params, drawn(tree, 1, **kind) if rule.refreshes else None, n_batches=n_batches)
        for t in range(6):
            if t == 3 and is_replay:
                monkeypatch.setattr(engine, "step", None)
            g, h = drawn(tree, t, **kind), drawn(tree, t + 9, **kind)
            state, params = step(state, params, to.Paired(g, h) if rule.second_gradient else g)
        return list(state), bits(state), repr(params)

    expected = run(from_scratch(copy.copy(rule), inplace), is_replay=False)
    assert run(rule.step_inplace if inplace else rule.step, is_replay=True) == expected


@pytest.mark.parametrize("name", catalogue())
@pytest.mark.parametrize("inplace", [False, True])
def test_every_rule_is_replayed(monkeypatch, name, inplace):
    rule, like = catalogue()[name]
    like = like or {"b": np.ones(3), "a": np.ones((3, 2))}
    assert_replays(monkeypatch, rule, lambda new: {key: new(*x.shape) for key, x in like.items()}, inplace)


@pytest.mark.parametrize("tree", TREES)
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("kind", [{}, {"library": torch}, {"dtype": "float16"}], ids=["numpy", "torch", "half"])
def test_every_tree_is_replayed(monkeypatch, tree, inplace, kind):
    assert_replays(monkeypatch, to.Guarded(LABELLED, 1.0), TREES[tree], inplace, **kind)


def test_tensors_of_several_codecs_are_replayed(monkeypatch):
    assert_replays(monkeypatch, to.Compact(to.Adam()), lambda new: [new(2000), new(3)], False, dtype="float32")


@pytest.mark.parametrize("name", [name for name, (rule, _) in catalogue().items() if not rule.second_gradient])
def test_the_torch_front_replays_every_rule(monkeypatch, name):
    rule, like = catalogue()[name]
    params = [torch.tensor(x, requires_grad=True) for x in (like or {"a": np.ones((3, 2)), "b": np.ones(3)}).values()]
    optimizer = to.torch.Optimizer([{"params": params[:1]}, {"params": params[1:]}], rule)
    for t in range(4):
        if t == 2 and not optimizer._groups.all[0].recipe.initial_arrays:
            monkeypatch.setattr(engine, "step", None)
        for param in params:
            param.grad = torch.full_like(param, t + 1.0)
        optimizer.step()
    assert [optimizer.state[param]["step"] for param in params] == [4] * len(params)


# A covariance is an array that can change, so that rule derives its numbers as it is written.
@pytest.mark.parametrize("name", [name for name in catalogue() if "covariance" not in name])
def test_the_numbers_of_every_rule_are_compiled(monkeypatch, name):
    rule, like = catalogue()[name]
    x = np.ones((3, 2)) if like is None else like
    state = rule.init(x, x if rule.refreshes else None, n_batches=3 if rule.second_gradient == "table" else None)
    monkeypatch.setattr(numbers, "derived_on_host", None)
    for _ in range(3):
        state, _ = rule.step(state, x, to.Paired(x, x) if rule.second_gradient else x)
    assert state["step"] == 3


def read_only(array):
    array.flags.writeable = False
    return array


# Each changes the state, the parameters or the gradients of a run that has been replayed.
CHANGES = {
    "a missing slot": lambda s, p, g: s.pop("rule.m/w"),
    "a key too many": lambda s, p, g: s.update(extra=np.ones(1)),
    "a renamed key": lambda s, p, g: s.update(extra=s.pop("rule.m/w")),
    "another rule": lambda s, p, g: s.update({"rule/SGD": s.pop("rule/Guarded(Adam)")}),
    "a later format": lambda s, p, g: s["format"].fill(99),
    "an earlier format": lambda s, p, g: s["format"].fill(2),
    "a negative count": lambda s, p, g: s["step"].fill(-1),
    "a count that is a float": lambda s, p, g: s.update(step=np.array(3.0)),
    "a count that is no array": lambda s, p, g: s.update(step=3),
    "a count that is a NumPy scalar": lambda s, p, g: s.update(step=np.int64(3)),
    "a read-only count": lambda s, p, g: read_only(s["step"]),
    "a carried vector": lambda s, p, g: s.update({"scalar/skipped": np.zeros(1)}),
    "a slot of another shape": lambda s, p, g: s.update({"rule.m/w": np.ones(6)}),
    "a slot of another dtype": lambda s, p, g: s.update({"rule.m/w": np.ones((2, 3), np.float32)}),
    "a slot twice": lambda s, p, g: s.update({"rule.m/w": s["rule.v/w"]}),
    "a reshaped weight": lambda s, p, g: p.update(w=p["w"].reshape(3, 2)),
    "a read-only weight": lambda s, p, g: read_only(p["w"]),
    "a masked weight": lambda s, p, g: p.update(w=np.ma.masked_array(p["w"])),
    "a transposed weight": lambda s, p, g: p.update(w=np.asfortranarray(p["w"])),
    "a new weight": lambda s, p, g: p.update(c=np.ones(1)),
    "another order of keys": lambda s, p, g: p.update(w=p.pop("w")),
    "a missing gradient": lambda s, p, g: g.pop("w"),
    "a gradient of None": lambda s, p, g: g.update(w=None),
    "a gradient in a list": lambda s, p, g: g.update(w=[g["w"]]),
    "a gradient of torch's": lambda s, p, g: g.update(w=torch.ones(2, 3)),
    "a gradient of integers": lambda s, p, g: g.update(w=np.ones((2, 3), int)),
    "a gradient that is written": lambda s, p, g: g.update(w=s["rule.m/w"]),
    "a gradient that is not finite": lambda s, p, g: g["w"].fill(np.inf),
    "sparse rows": lambda s, p, g: g.update(w=to.Rows([1], np.ones((1, 3)))),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("inplace", [False, True])
def test_every_check_stands_on_every_step(change, inplace):
    def outcome(step):
        params, grads = (drawn(lambda new: {"w": new(2, 3), "b": new(3)}, seed) for seed in (0, 1))
        state = rule.init(params)
        for _ in range(3):
            state, params = step(state, params, grads)
        CHANGES[change](state, params, grads)
        try:
            return repr(step(state, params, grads))
        except (TypeError, ValueError) as error:
            return repr([error, state, params])

    rule = to.Guarded(to.Adam(), 1.0)
    assert outcome(rule.step_inplace if inplace else rule.step) == outcome(from_scratch(copy.copy(rule), inplace))
    assert routes_of(rule).replays


def test_a_label_that_changes_is_seen():
    labels, x = {"w": "stepped", "b": "frozen"}, {"w": np.ones(2), "b": np.ones(2)}
    rule = to.Routed({"stepped": to.Adam(), "frozen": None}, lambda path, x: labels[path])
    state = rule.init(x)
    for _ in range(3):
        rule.step(state, x, x)
    labels["b"] = "stepped"
    with pytest.raises(ValueError, match="'m/b' is missing"):
        rule.step(state, x, x)


def test_a_schedule_is_asked_once_and_checked_on_every_step():
    rates = iter([1.0, 2.0, 3.0, 4.0, 5.0, -1.0])
    rule, x = to.SGD(lambda count: next(rates)), np.zeros(2)
    state = rule.init(x)
    for g in (*[np.ones(2)] * 4, np.ones(4)[::2]):
        state, x = rule.step(state, x, g)
    assert x.tolist() == [-15, -15]
    with pytest.raises(ValueError, match="lr must be in"):
        rule.step(state, x, np.ones(2))


def test_one_rule_replays_several_models_in_turn(monkeypatch):
    rule = to.SGD(1.0, momentum=0.5)
    runs = [(rule.init(x), x) for x in (np.zeros(2), np.zeros(2), np.zeros(3))]
    for t in range(4):
        if t == 2:
            monkeypatch.setattr(engine, "step", None)
        for state, x in runs:
            rule.step_inplace(state, x, np.ones_like(x))
    assert [x[0] for _, x in runs] == [-6.125] * 3


def test_a_new_rule_for_each_step_is_replayed(monkeypatch):
    x = np.zeros(2)
    state, _ = to.SGD(1.0, 0.5).step_inplace(to.SGD(1.0, 0.5).init(x), x, np.ones(2))
    monkeypatch.setattr(engine, "step", None)
    to.SGD(2.0, 0.25, maximize=True).step_inplace(state, x, np.ones(2))
    assert x.tolist() == [0.5, 0.5]


def test_another_order_of_keys_is_replayed_and_kept(monkeypatch):
    rule, x = to.SGD(1.0), {"a": np.zeros(1), "b": [np.zeros(1)]}
    state, _ = rule.step(rule.init(x), x, x)
    monkeypatch.setattr(engine, "step", None)
    _, moved = rule.step(state, dict(reversed(x.items())), {"b": [np.ones(1)], "a": np.full(1, 2.0)})
    assert list(moved.items()) == [("b", [-1]), ("a", -2)]


def test_a_replay_keeps_the_graph_of_tensors_under_autograd():
    rule, x, g = to.SGD(0.5), torch.ones(2), torch.ones(2)
    state = rule.init(x)
    for _ in range(3):
        rule.step(state, x, g)
    rule.step(state, x, g.requires_grad_())[1].sum().backward()
    assert g.grad.tolist() == [-0.5, -0.5]
