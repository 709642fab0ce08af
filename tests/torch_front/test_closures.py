"""The two passes of a rule with two gradients differ in the weights and in nothing else."""

import random
import threading
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import trackopt as to
import trackopt.torch as front
from tests.torch_front.common import everything, flat, loss_of, rules_that, small_model, started, step, train

paired = rules_that(lambda rule: rule.second_gradient)


def with_batch_norm():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 2))


@paired
@pytest.mark.parametrize("give_module", [False, True])
def test_randomness_is_replayed_and_a_batch_counts_once(rule, give_module):
    model, draws = with_batch_norm(), []
    optimizer = front.Optimizer(model.parameters(), rule, module=model if give_module else None)
    train(model, optimizer, [0])
    assert model[1].num_batches_tracked == 1
    twin = with_batch_norm()
    twin.load_state_dict(model.state_dict())
    torch.manual_seed(5)
    expected, following = loss_of(twin, 1), torch.rand(1)

    def loss():
        draws.append((random.random(), np.random.rand()))  # noqa: NPY002
        return loss_of(model, 1)

    torch.manual_seed(5)
    assert step(optimizer, loss) == expected
    assert torch.rand(1) == following
    assert draws == [draws[0]] * 2
    torch.testing.assert_close(dict(model.named_buffers()), dict(twin.named_buffers()), rtol=0, atol=0)


def test_dropout_cancels_at_the_anchor():
    model = with_batch_norm()
    optimizer = front.SARAH(model.parameters(), lr=0.0)
    train(model, optimizer, [0])
    full = optimizer.state[model[0].weight]["v"].clone()
    train(model, optimizer, range(1, 4))
    assert torch.equal(optimizer.state[model[0].weight]["v"], full)


@paired
@pytest.mark.parametrize("failing_call", [1, 2])
@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_closure_that_raises_changes_nothing(rule, failing_call, error):
    model, calls = with_batch_norm(), []
    optimizer = front.Optimizer(model.parameters(), rule)
    before = everything(train(model, optimizer, range(2)), optimizer)

    def loss():
        calls.append(loss_of(model, 2))
        if len(calls) == failing_call:
            raise error
        return calls[-1]

    with pytest.raises(error):
        step(optimizer, loss)
    assert everything(model, optimizer) == before


@paired
def test_errors_say_what_to_do(rule):
    _, optimizer = started(rule, steps=0)
    with pytest.raises(RuntimeError, match=r"call step\(closure\)"):
        optimizer.step()
    with pytest.raises((RuntimeError, TypeError), match=r"call refresh\(closure\)|takes no full gradient"):
        (optimizer.step if rule.refreshes else optimizer.refresh)(lambda: None)


def test_autocasts_weight_cache_is_not_stale():
    def run(cache_enabled):
        model = small_model(torch.float32)
        optimizer = front.SVRG(model.parameters(), lr=0.1)
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=cache_enabled):
            return flat(train(model, optimizer, range(4)))

    assert torch.equal(run(True), run(False))


@rules_that(lambda rule: rule.accumulates_rounding)
def test_half_precision_is_refused_where_the_estimate_drifts(rule):
    model, optimizer = started(rule, torch.float32)
    before = everything(model, optimizer)
    with pytest.raises(RuntimeError, match="half-precision autocast"):
        step(optimizer, torch.autocast("cpu", torch.bfloat16)(lambda: (model[2].weight @ model[0].weight).sum()))
    with pytest.raises(RuntimeError, match="half-precision autocast or casts"):
        step(optimizer, lambda: model[0].weight.half().square().sum())
    assert everything(model, optimizer) == before
    with pytest.raises(RuntimeError, match="half-precision weights"):
        started(rule, torch.bfloat16)


@paired
def test_a_closure_may_accumulate_or_not_clear(rule):
    def run(clear):
        model = small_model()
        optimizer = front.Optimizer(model.parameters(), rule)

        def closure():
            clear(model)
            for part in range(2):
                loss_of(model, part).backward()

        for t in range(3):
            if rule.refreshes and not t:
                optimizer.refresh(closure)
            optimizer.step(closure)
        return flat(model)

    expected = run(nn.Module.zero_grad)
    assert torch.equal(run(lambda model: None), expected)
    assert torch.equal(run(lambda model: model.zero_grad(set_to_none=False)), expected)


def test_gradients_accumulated_outside_the_closure_are_not_dropped_silently():
    model, optimizer = started(to.STORM())
    optimizer.zero_grad()
    loss_of(model, 0).backward()
    before, pending = everything(model, optimizer), model[0].weight.grad.clone()
    with pytest.raises(RuntimeError, match="accumulated outside the closure"):
        optimizer.step(lambda: loss_of(model, 1).backward())
    assert everything(model, optimizer) == before
    assert torch.equal(model[0].weight.grad, pending)
    # A closure that clears them says that they are not wanted.
    assert torch.equal(flat(train(model, optimizer, [3])), flat(started(to.STORM(), steps=4)[0]))


def test_an_outside_gradient_is_refused_also_where_the_last_one_was():
    param = nn.Parameter(torch.ones(1))
    optimizer = front.STORM([param])
    for _ in range(50):
        step(optimizer, param.sum)
        optimizer.zero_grad()
        param.sum().backward()
        with pytest.raises(RuntimeError, match="accumulated outside the closure"):
            optimizer.step(lambda: param.sum().backward())


def test_the_model_of_another_thread_is_left_alone():
    (model, optimizer), other = started(to.STORM()), nn.BatchNorm1d(1)

    def loss():
        thread = threading.Thread(target=other, args=(torch.randn(4, 1),))
        thread.start()
        thread.join()
        return loss_of(model, 0)

    step(optimizer, loss)
    assert other.num_batches_tracked == 2


def test_svrgs_snapshot_stays_with_its_full_gradient():
    param = nn.Parameter(torch.ones(1))
    optimizer = front.SVRG([param], 0.5)
    optimizer.refresh(lambda: (param**2 / 2).backward())
    param.detach().fill_(3)
    step(optimizer, lambda: param**2 / 2)
    assert param == 1.5


def test_an_expanded_buffer_and_a_load_between_steps():
    model, optimizer = started(to.STORM(), steps=0)
    model.register_buffer("positions", torch.arange(3).expand(2, 3))
    for t in range(3):
        optimizer.step(lambda t=t: loss_of(model, t).backward())
        optimizer.load_state_dict(optimizer.state_dict())
    assert torch.equal(flat(model), flat(started(to.STORM())[0]))


def test_a_compiled_function_may_refresh_and_step():
    def run(compile_function):
        model = small_model()
        optimizer = front.SVRG(model, 0.1)

        def iteration(t):
            optimizer.refresh(lambda: loss_of(model, t).backward())
            step(optimizer, lambda: loss_of(model, t + 1))

        for t in range(2):
            compile_function(iteration)(t)
        return flat(model)

    graphs = []
    assert torch.equal(
        run(partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph)), run(lambda f: f)
    )
    assert not graphs


def test_a_function_that_was_compiled_before_counts_a_batch_once():
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
    forward = torch.compile(lambda x: model(x).exp().mean(), backend="eager")
    forward(batch := torch.randn(8, 4))
    step(front.ROOTSGD(model.parameters(), 0.1), lambda: forward(batch))
    assert model[1].num_batches_tracked == 2
