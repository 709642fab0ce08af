"""`capturable=True` in the torch classes, on CPU tensors that pass for a GPU's. Only our own launches are recorded."""

import copy
import pickle
from collections import Counter
from contextlib import contextmanager

import cupy
import pytest
import torch

import trackopt as to
import trackopt.torch as front
from tests.cuda import host
from tests.cuda.conftest import TORCHS_STREAM
from tests.cuda.host import runtime
from tests.cuda.test_capture import captured
from tests.support.backend import bits
from trackopt.backends.arrays.torch import TORCH

pytestmark = [
    pytest.mark.skipif(not host.is_needed(), reason="test_on_gpu.py has the real thing"),
    pytest.mark.usefixtures("torch_on_cuda"),
]
COUNTS_ON_DEVICE = True
SHAPES = [(40, 30), (7, 3), (2, 5)]


@contextmanager
def on_torchs_stream():
    with cupy.cuda.Device(1), TORCH.stream(1):
        assert cupy.cuda.get_current_stream().ptr == TORCHS_STREAM
        yield


def capture(optimizer):
    with on_torchs_stream():
        return captured(optimizer.step)


def replay(graph):
    with on_torchs_stream():
        graph.launch()


def drawn(seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator, dtype=torch.float64) for shape in SHAPES]


def started(rule, capturable):
    params = list(map(torch.nn.Parameter, drawn(0)))
    for param in params:
        param.grad = torch.zeros_like(param)
    groups = [{"params": params[:2]}, {"params": params[2:], "lr": torch.tensor(0.03)}]
    return front.Optimizer(groups, rule, capturable=capturable), params


def feed(params, seed, scale=1.0):
    for param, gradient in zip(params, drawn(seed), strict=True):
        if param.grad is not None:
            param.grad.copy_(gradient * scale)


def assert_alike(found, expected):
    (ours, params), (theirs, others) = found, expected
    torch.testing.assert_close(params, others, rtol=0, atol=1e-12)
    torch.testing.assert_close(ours.state_dict()["state"], theirs.state_dict()["state"], rtol=1e-12, atol=1e-12)


def test_replays_follow_a_scheduler_and_tensors_and_skip_a_nan():
    runs = []
    for is_captured in (True, False):
        beta, max_norm = torch.tensor(0.9), torch.tensor(20.0)
        rule = to.Guarded(to.Averaged(to.AdamW(torch.tensor(0.1), betas=(beta, 0.99))), max_norm)
        optimizer, params = started(rule, is_captured)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        feed(params, 1)
        optimizer.step()
        graph = capture(optimizer) if is_captured else None
        for step in range(2, 8):
            feed(params, step, torch.nan if step == 4 else 1.0)
            replay(graph) if is_captured else optimizer.step()
            scheduler.step()
            beta *= 0.9
            max_norm *= 0.5
            if step == 5:
                held = optimizer.eval().state_dict()
                optimizer.train()
                before = bits(held["state"])
        assert bits(held["state"]) == before and optimizer.state[params[0]]["step"] == 6
        runs.append((optimizer.eval(), params))
    assert_alike(*runs)
    assert runs[0][0].state_dict()["param_groups"] == runs[1][0].state_dict()["param_groups"]


@pytest.mark.parametrize(
    "rule",
    [
        to.Guarded(to.AdamW(0.1), 20.0),
        to.Muon(0.1, momentum=torch.tensor(0.5)),
        *[
            pytest.param(own, marks=pytest.mark.slow)
            for own in (to.Adafactor(), to.AutoBayes(0.1), to.MARS(), to.IGT(0.1))
        ],
    ],
    ids=lambda rule: type(rule).__name__,
)
def test_both_modes_agree_while_gradients_come_and_go(rule):
    runs = []
    for capturable in (True, False):
        optimizer, params = started(rule, capturable)
        for step, missing in enumerate([(), (0,), (), (2,), (), ()]):
            for row, param in enumerate(params):
                param.grad = None if row in missing else torch.zeros_like(param)
            feed(params, step)
            optimizer.step()
        runs.append((optimizer, params))
    assert_alike(*runs)


def test_a_steady_step_reads_nothing_from_the_device(monkeypatch):
    optimizer, _ = started(to.Guarded(to.AdamW(torch.tensor(0.1), betas=(torch.tensor(0.9), 0.99)), 20.0), True)
    optimizer.step()
    runtime.log.clear()
    for name in ("item", "numpy", "tolist", "__float__", "__bool__", "cpu"):
        monkeypatch.setattr(torch.Tensor, name, None)
    optimizer.step()
    monkeypatch.undo()
    assert Counter(call.kind for call in runtime.log).keys() <= {"launch", "copy"}


def test_a_load_keeps_the_mode_and_fills_the_tensors():
    saved, params = started(to.AdamW(0.5, betas=(0.25, 0.99)), False)
    feed(params, 1)
    saved.step()
    lr, beta = torch.tensor(0.1), torch.tensor(0.9)
    optimizer, others = started(to.AdamW(lr, betas=(beta, 0.99)), True)
    optimizer.load_state_dict(saved.state_dict())
    assert (lr, beta) == (0.5, 0.25) and optimizer.param_groups[0]["lr"] is lr
    with torch.no_grad():
        torch._foreach_copy_(others, params)
    optimizer = copy.deepcopy(optimizer)
    others = [param for group in optimizer.param_groups for param in group["params"]]
    for param, other in zip(params, others, strict=True):
        other.grad = param.grad
    optimizer.state_dict()
    replay(capture(optimizer))
    saved.step()
    assert_alike((optimizer, others), (saved, params))


def test_what_cannot_be_captured_is_refused_by_name():
    for rule, word in [(to.SOAP(), "find_bases"), (to.STORM(), "closure twice")]:
        with pytest.raises(ValueError, match=word):
            started(rule, True)
    with pytest.raises(ValueError, match="whole optimizer"):
        started(to.SGD(), False)[0].add_param_group({"params": [], "capturable": True})
    optimizer, params = started(to.SGD(), True)
    with pytest.raises(RuntimeError, match="capturable"), optimizer.step_in_backward():
        pass
    params[1].grad = None
    with pytest.raises(RuntimeError, match=r"params\['1'\] has no gradient"):
        capture(optimizer)
    optimizer, _ = started(to.SGD(), True)
    torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    cycling, _ = started(to.SGD(torch.tensor(0.1), 0.9), True)
    torch.optim.lr_scheduler.OneCycleLR(cycling, 0.1, 10)
    cycling.step()
    for refused, word in [
        (cycling, "cycle_momentum=False"),
        (optimizer, "scheduler"),
        (started(to.Averaged(to.SGD()), True)[0], "first step"),
        (started(to.SGD(), False)[0], "capturable=True"),
    ]:
        with pytest.raises(RuntimeError, match=word):
            capture(refused)


def test_groups_that_share_a_tensor_get_their_own_values_from_a_load():
    def made(lr, capturable):
        return front.AdamW([{"params": [torch.nn.Parameter(x)]} for x in drawn(0)], lr, capturable=capturable)

    saved, optimizer = made(0.5, False), made(torch.tensor(0.1), True)
    saved.param_groups[1]["lr"] = 0.25
    optimizer.load_state_dict(saved.state_dict())
    assert [group["lr"].item() for group in optimizer.param_groups] == [0.5, 0.25, 0.5]


def test_a_load_of_the_model_between_replays_restarts_the_average_then():
    runs = []
    for is_captured in (True, False):
        model = torch.nn.ParameterDict({str(n): x for n, x in enumerate(drawn(0))})
        params, first = list(model.values()), copy.deepcopy(model.state_dict())
        for param in params:
            param.grad = torch.ones_like(param)
        optimizer = front.Averaged(model, to.SGD(0.1), capturable=is_captured)
        optimizer.step()
        graph = capture(optimizer) if is_captured else None
        for step in range(6):
            replay(graph) if is_captured else optimizer.step()
            if step == 1:
                model.load_state_dict(first)
        pickle.loads(pickle.dumps(model)).load_state_dict(first)
        runs.append((optimizer.eval(), params))
    assert_alike(*runs)


def test_a_decay_that_starts_at_zero_and_betas_in_one_tensor_are_live_beside_a_frozen_label():
    runs = []
    for capturable in (True, False):
        decay, betas, params = torch.tensor(0.0), torch.tensor([0.9, 0.99]), list(map(torch.nn.Parameter, drawn(0)))
        rules = {0: to.AutoBayes(0.1), 1: to.Adam(0.1, betas), 2: None}
        routed = to.Routed(rules, lambda name, x: SHAPES.index(x.shape))
        optimizer = front.Optimizer(params, routed, capturable=capturable)
        optimizer.param_groups[0]["weight_decay"] = decay
        for step in range(4):
            for param, gradient in zip(params, drawn(step), strict=True):
                param.grad = gradient
            optimizer.step()
            decay += 0.25
            betas *= 0.5
        assert optimizer.param_groups[1]["betas"][0] == 0.9 / 16
        runs.append((optimizer, params))
    assert_alike(*runs)
