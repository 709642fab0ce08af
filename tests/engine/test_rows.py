"""Sparse gradients, as `Rows` and as torch's sparse tensors."""

import jax
import numpy as np
import pytest
import torch
from torch import nn

import trackopt as to
import trackopt.torch as front
from tests.support import user_rules
from tests.support.backend import assert_same_change, bits, values
from tests.torch_front.common import everything, flat, saved_and_loaded
from trackopt.torch._groups.group import Group

START = np.arange(24.0).reshape(12, 2) / 8
INDICES = np.array([[7, 0, 7, 3, 11, 5], [1, 2, 4, 6, 7, 7]])  # nine distinct ones, which are padded to ten
VALUES = np.random.default_rng(0).integers(-9, 9, (2, 6, 2)) / 8
DENSE = np.zeros_like(START)
np.add.at(DENSE, INDICES, VALUES)
NAMED = np.isin(np.arange(12), INDICES)[:, None]


@pytest.mark.parametrize(
    ("rule", "dtype"),
    [
        (to.AdamW(0.1), "float64"),
        (to.Guarded(to.NAT(0.1), 0.5), "float64"),
        (user_rules.Lion(), "float32"),
        (to.Adagrad(1e-3), "bfloat16"),
    ],
    ids=["AdamW", "Guarded", "a user's", "bfloat16"],
)
def test_the_named_rows_take_a_dense_step_and_the_others_none(xp, rule, dtype):
    ends = []
    for gradient in (to.Rows(INDICES, xp.array(VALUES, dtype)), xp.array(DENSE, dtype)):
        params, step = {"table": xp.array(START, dtype), "bias": xp.array([1], dtype)}, xp.stepper(rule)
        state = rule.init(params)
        for _ in range(2):
            state, params = step(state, params, {"table": gradient, "bias": xp.array([2], dtype)})
        ends.append({key: values(array) for key, array in {**state, **params}.items()})
    for key, found in ends[0].items():
        expected = np.where(NAMED, ends[1][key], START if key == "table" else 0) if "table" in key else ends[1][key]
        np.testing.assert_allclose(found, expected, rtol=1e-12)


@pytest.mark.parametrize("indices", [[2, 2], np.array([2, 2], np.uint8), torch.tensor([2, 2])])
def test_indices_of_any_kind_and_a_vector(indices):
    rule, x = to.SGD(1.0), np.zeros(3)
    assert rule.step(rule.init(x), x, to.Rows(indices, np.ones(2)))[1].tolist() == [0, 0, -2]


def test_no_rows_is_a_step_that_moves_nothing(fused):
    rule, x = to.Adam(), fused.array(START)
    state, x = fused.stepper(rule)(rule.init(x), x, to.Rows([], fused.array(np.zeros((0, 2)))))
    assert state["step"] == 1 and (values(x) == START).all()


def test_a_guard_skips_bad_rows():
    rule, x = to.Guarded(to.Adam()), START.copy()
    for step in (rule.step, rule.step_inplace):
        state, moved = step(rule.init(x), x, to.Rows([1], np.full((1, 2), np.nan)))
        assert state["step"] == 0 and (moved == START).all()


def test_under_jit_an_index_out_of_range_shows():
    rule, x = to.SGD(), jax.numpy.ones((3, 2))
    assert np.isnan(jax.jit(rule.step)(rule.init(x), x, to.Rows(np.array([3]), x[:1]))[1]).any()


def embedded(kind, dtype=torch.float64, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(50, 4, sparse=True), nn.Linear(4, 1)).to(dtype)
    return model, kind(model[0].parameters() if kind is torch.optim.SparseAdam else model.parameters(), **options)


def train(model, optimizer, times):
    for t in times:
        optimizer.zero_grad()
        model(torch.randint(50, (3, 5 + t), generator=torch.Generator().manual_seed(t))).abs().sum().backward()
        optimizer.step()
    return flat(model)


@pytest.mark.filterwarnings("ignore:Sparse invariant")
@pytest.mark.parametrize(
    ("name", "options"), [("SGD", {}), ("Adagrad", {"lr_decay": 0.1}), ("SGD", {"maximize": True})]
)
def test_sgd_and_adagrad_are_torchs(name, options):
    found, expected = (train(*embedded(getattr(own, name), **options), range(9)) for own in (front, torch.optim))
    assert_same_change(found, expected, flat(embedded(front.SGD)[0]).numpy())


def test_adam_is_sparse_adam_but_for_eps():
    model, _ = embedded(front.Adam)
    start = flat(model).numpy()
    found = train(model, front.Adam(model[0].parameters(), eps=1e-20), range(9))
    assert_same_change(found, train(*embedded(torch.optim.SparseAdam, eps=1e-20), range(9)), start)


def test_adam_continues_a_checkpoint_of_sparse_adam():
    (model, theirs), (twin, other) = (embedded(torch.optim.SparseAdam, eps=1e-20) for _ in range(2))
    start, ours = train(model, theirs, range(3)).numpy(), front.Adam(model[0].parameters())
    ours.load_state_dict(saved_and_loaded(theirs.state_dict()))
    assert_same_change(train(model, ours, range(3, 6)), train(twin, other, range(6)), start)


def test_a_run_resumes_follows_a_cast_and_aligns_only_then(monkeypatch):
    (model, optimizer), (twin, other) = embedded(front.AdamW), embedded(front.AdamW)
    train(model, optimizer, range(3))
    twin.load_state_dict(model.state_dict())
    other.load_state_dict(saved_and_loaded(optimizer.state_dict()))
    assert torch.equal(train(model.float(), optimizer, range(3, 6)), train(twin.float(), other, range(3, 6)))
    monkeypatch.setattr(Group, "align", None)
    train(model, optimizer, range(3))


def test_in_the_backward_pass():
    (model, optimizer), (twin, other) = embedded(front.Adam), embedded(front.Adam)
    with optimizer.step_in_backward():
        model(torch.tensor([1, 1, 4])).sum().backward()
    twin(torch.tensor([1, 1, 4])).sum().backward()
    other.step()
    assert torch.equal(flat(model), flat(twin))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_a_gradient_that_is_sparse_in_every_axis(dtype):
    param, gradient = nn.Parameter(torch.ones(3, 4, dtype=dtype)), torch.eye(3, 4, dtype=dtype)
    param.grad = gradient.to_sparse()
    front.SGD([param], lr=0.5).step()
    assert torch.equal(param, 1 - gradient / 2)
    front.SGD([param], lr=0.5, weight_decay=1).step()
    assert torch.equal(param, (1 - gradient / 2 - gradient) / 2)


MOVING_EVERY_ROW = [
    ("SGD", {"weight_decay": 0.1}),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
    ("Adagrad", {"weight_decay": 0.1}),
]


@pytest.mark.parametrize(("name", "options"), MOVING_EVERY_ROW)
def test_decay_and_momentum_of_sgd_and_adagrad_reach_every_row(xp, name, options):
    rule, ends = to.Guarded(getattr(to, name)(0.1, **options), 0.5), []
    for gradient in (to.Rows(INDICES, xp.array(VALUES)), xp.array(DENSE)):
        x, step = xp.array(START), xp.stepper(rule)
        state, x = step(rule.init(x), x, xp.array(START))
        ends.append(bits(step(state, x, gradient)))
    assert ends[0] == ends[1]


@pytest.mark.parametrize(("name", "options"), MOVING_EVERY_ROW)
def test_that_equals_torchs_step_on_a_dense_table(name, options):
    model, ours = embedded(getattr(front, name), lr=0.1, **options)
    twin, theirs = embedded(getattr(torch.optim, name), lr=0.1, **options)
    start, twin[0].sparse = flat(model).numpy(), False
    assert_same_change(train(model, ours, range(5)), train(twin, theirs, range(5)), start)


@pytest.mark.parametrize(
    "rule",
    [
        to.AdaTrack(start="first"),
        to.Adan(),
        to.Adafactor(),
        to.MARS(),
        to.IGT(0.1),
        to.AutoBayes(0.1),
        to.Averaged(to.Adam()),
        to.ScheduleFree(to.SGD()),
        to.Proximal(to.SGD(), 0.1),
        user_rules.Centred(),
    ],
    ids=lambda rule: rule._name(),
)
def test_a_rule_that_needs_every_row_refuses_by_name(rule):
    model, optimizer = embedded(front.Optimizer, rule=rule)
    before = everything(model, optimizer)
    with pytest.raises(TypeError, match=rf"grads\['0'\] is a sparse gradient, which {type(rule).__name__}"):
        train(model, optimizer, [0])
    assert everything(model, optimizer) == before


@pytest.mark.parametrize(
    ("rule", "gradient", "message"),
    [
        (to.Adam(), to.Rows([600], np.ones((1, 2))), "the index 600, but its parameter has 600 rows"),
        (to.Adam(), to.Rows([-1], np.ones((1, 2))), "the index -1"),
        (to.Adam(), to.Rows([0.0], np.ones((1, 2))), "must be integers"),
        (to.Adam(), to.Rows([True], np.ones((1, 2))), "must be integers"),
        (to.Adam(), to.Rows([0, 1], np.ones((1, 2))), "do not fit"),
        (to.Adam(), to.Rows([0], np.ones((1, 1))), "do not fit"),
        (to.Adam(), to.Rows([0], torch.ones(1, 2)), "among numpy arrays"),
        (to.Compact(to.Adam()), to.Rows([0], np.ones((1, 2))), "coded in blocks"),
        (to.ROOTSGD(0.1), to.Paired(np.ones((600, 2)), to.Rows([0], np.ones((1, 2)))), "ROOTSGD cannot take"),
    ],
)
def test_bad_rows_change_nothing(rule, gradient, message):
    x = np.ones((600, 2))
    state = rule.init(x)
    before = bits([state, x])
    with pytest.raises((TypeError, ValueError), match=message):
        rule.step_inplace(state, x, gradient)
    assert bits([state, x]) == before


def test_tied_tables_are_refused():
    x, rows = np.ones((3, 2)), to.Rows([0], np.ones((1, 2)))
    with pytest.raises(ValueError, match="share memory"):
        to.SGD().step_inplace(to.SGD().init([x, x]), [x, x], [rows, rows])
