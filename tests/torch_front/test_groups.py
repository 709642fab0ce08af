"""A rule for each group, wrappers across groups, and what groups cost."""

import copy
import gc
import pickle
import weakref
from dataclasses import dataclass
from enum import Enum
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import trackopt as to
import trackopt.torch as front
from tests.engine.test_interrupts import run_lines
from tests.support import user_rules
from tests.support.backend import assert_same_change, bits
from tests.torch_front.common import (
    every_rule,
    everything,
    flat,
    loss_of,
    rules_that,
    saved_and_loaded,
    small_model,
    started,
    step,
    train,
)
from trackopt._engine import plan, sharing

START = flat(small_model()).numpy()


def by_name(name, x):
    return "frozen" if name == "0.bias" else "matrices" if x.ndim == 2 else "rest"


ROUTED = to.Routed({"matrices": user_rules.Orthogonal(0.05), "rest": to.AdamW(0.01), "frozen": None}, by_name)


def with_group_rules(model):
    matrices = {"params": [model[0].weight, model[2].weight], "rule": user_rules.Orthogonal(0.05)}
    return front.Optimizer([matrices, {"params": [model[2].bias]}], to.AdamW(0.01))


def with_routes(model):
    return front.Optimizer(model.named_parameters(), ROUTED)


@pytest.mark.parametrize("make", [with_group_rules, with_routes])
def test_each_group_takes_its_own_rule_and_schedule(make):
    def run(make_all):
        model = small_model()
        optimizers = make_all(model)
        schedules = [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5) for optimizer in optimizers]
        for t in range(4):
            model.zero_grad()
            loss_of(model, t).backward()
            for stepper in (*optimizers, *schedules):
                stepper.step()
        return flat(model)

    def apart(model):
        matrices = front.Optimizer([model[0].weight, model[2].weight], user_rules.Orthogonal(0.05))
        return [matrices, torch.optim.AdamW([model[2].bias], 0.01)]

    assert_same_change(run(lambda model: [make(model)]), run(apart), START)


@pytest.mark.parametrize("make", [with_group_rules, with_routes])
def test_groups_with_rules_are_saved_as_plain_data(make):
    model, twin = small_model(), small_model(seed=1)
    optimizer, resumed = make(model), make(twin)
    checkpoint = saved_and_loaded(train(model, optimizer, range(2)) and optimizer.state_dict())
    assert [(group["trackopt_rule"], group["lr"]) for group in checkpoint["param_groups"][:2]] == [
        ("Orthogonal", 0.05),
        ("AdamW", 0.01),
    ]
    twin.load_state_dict(model.state_dict())
    resumed.load_state_dict(checkpoint)
    runs = [
        (model, optimizer),
        (twin, resumed),
        copy.deepcopy((model, optimizer)),
        pickle.loads(pickle.dumps((model, optimizer))),
    ]
    ends = [everything(train(*run, range(2)), run[1]) for run in runs]
    assert all(end == ends[0] for end in ends)


def test_routed_makes_a_group_of_each_label():
    model = small_model()
    optimizer = front.Routed(model[0].named_parameters("0"), ROUTED.rules, by_name)
    optimizer.add_param_group({"params": model[2].named_parameters("2"), "lr": 0.5})
    found = [(group["route"], group["lr"], *group["param_names"]) for group in optimizer.param_groups]
    assert found == [
        ("matrices", 0.05, "0.weight"),
        ("frozen", 0, "0.bias"),
        ("matrices", 0.5, "2.weight"),
        ("rest", 0.5, "2.bias"),
    ]
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
    train(model, optimizer, range(2))
    assert model[0].bias not in optimizer.state and torch.equal(model[0].bias, small_model()[0].bias)


def test_what_groups_cannot_do_is_refused():
    model = small_model()
    with pytest.raises(ValueError, match=r"give the optimizer model\.named_parameters"):
        front.Optimizer(model.parameters(), ROUTED)
    with pytest.raises(TypeError, match="rule must be a rule"):
        front.Adam([{"params": model.parameters(), "rule": "muon"}])
    with pytest.raises(ValueError, match="how many gradients"):
        front.Adam([{"params": model.parameters(), "rule": to.STORM()}])
    optimizer = with_group_rules(model)
    with pytest.raises(ValueError, match="more than one parameter group"):
        optimizer.add_param_group({"params": model[0].weight})
    with pytest.raises(ValueError, match="is of AdamW, which Orthogonal cannot continue"):
        optimizer.load_state_dict(front.AdamW([{"params": g["params"]} for g in optimizer.param_groups]).state_dict())
    optimizer.param_groups[1]["rule"] = to.SGD()
    with pytest.raises(ValueError, match="cannot be changed"):
        optimizer.step()


@rules_that(lambda rule: not rule.second_gradient and not isinstance(rule, to.DSGT))
def test_a_guard_takes_one_norm_across_groups(rule):
    def run(guarded):
        model = small_model()
        optimizer = front.Optimizer(
            [{"params": model[i].parameters()} for i in (0, 2)], to.Guarded(rule, 0.5) if guarded else rule
        )
        for t in range(5):
            optimizer.zero_grad()
            loss_of(model, t).backward()
            if t == 2:
                model[0].zero_grad()
            if not guarded:
                present = [p for p in model.parameters() if p.grad is not None]
                for p, g in zip(present, to.clip_by_global_norm([p.grad for p in present], 0.5), strict=True):
                    p.grad = g
            optimizer.step()
        return flat(model)

    assert_same_change(run(True), run(False), START)


def test_every_parameter_has_the_guards_reports():
    a, b, c = params = [nn.Parameter(torch.ones(1)) for _ in range(3)]
    optimizer = front.Guarded([{"params": [a, b]}, {"params": [c]}], to.Adam(), patience=2)
    for loss in (lambda: a * torch.nan, lambda: 3 * b, lambda: c * torch.inf, lambda: b * torch.nan):
        step(optimizer, loss)
    found = [[float(optimizer.state[p][key]) for p in params] for key in ("step", "scalar/skipped")]
    assert found == [[0, 1, 0], [3, 3, 3]]
    optimizer.add_param_group({"params": (late := nn.Parameter(torch.ones(1)))})
    step(optimizer, late.sum)
    assert optimizer.state[late]["scalar/skipped"] == 3
    for _ in range(2):
        step(optimizer, lambda: a * torch.nan)
    with pytest.raises(RuntimeError, match="patience=2"):
        step(optimizer, lambda: a * torch.nan)


def test_groups_share_a_guard_only_if_they_share_the_rule():
    shared, params = to.Guarded(to.SGD(1.0), 1), [nn.Parameter(torch.zeros(1)) for _ in range(3)]
    rules = (shared, shared, to.Guarded(to.SGD(1.0), 1))
    optimizer = front.Adam([{"params": p, "rule": rule} for p, rule in zip(params, rules, strict=True)])
    step(optimizer, lambda: 3 * params[0] + 4 * params[1] + 9 * params[2])
    assert [p.item() for p in params] == pytest.approx([-0.6, -0.8, -1])


@every_rule
def test_a_step_without_gradients_changes_nothing(rule):
    model, optimizer = started(rule)
    before = everything(model, optimizer)
    optimizer.zero_grad()
    optimizer.step(lambda: None)
    assert everything(model, optimizer) == before


@rules_that(lambda rule: not rule.lockstep and not rule.second_gradient and "Guarded" not in rule._name())
@pytest.mark.slow
def test_gradients_that_come_and_go_cost_no_plan(monkeypatch, rule):
    random = np.random.default_rng(0)
    together, apart = ([nn.Parameter(torch.ones(2, n).double()) for n in range(1, 21)] for _ in range(2))
    schedule = [[i for i in range(20) if t == 0 or random.random() < 0.8] for t in range(6)]
    for i, param in enumerate(apart):
        optimizer = front.Optimizer([param], rule)
        for _ in range(sum(i in present for present in schedule)):
            step(optimizer, lambda param=param: param.pow(3).sum())
    optimizer = front.Optimizer(together, rule)
    for present in schedule:
        step(optimizer, lambda present=present: sum(together[i].pow(3).sum() for i in present))
        if not isinstance(rule, to.Adafactor | to.SOAP):  # what they hand to their kernels changes too
            monkeypatch.setattr(plan.Plan, "__init__", None)
    torch.testing.assert_close(together, apart, rtol=0, atol=1e-14)


def test_a_scheduler_that_moves_betas_costs_no_trace_and_one_recipe(monkeypatch):
    params = [nn.Parameter(torch.ones(2)) for _ in range(20)]
    optimizer = front.AdamW([{"params": [param]} for param in params])
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, list(np.linspace(0.1, 0.2, 20)), total_steps=9)
    for _ in range(4):
        step(optimizer, lambda: sum(params).sum())
        schedule.step()
        monkeypatch.setattr(sharing, "attempt", None)
        monkeypatch.setattr(plan.Plan, "__init__", None)
    assert len({id(group.recipe) for group in optimizer._groups.all}) == 1


def test_a_rule_that_reads_its_own_lr_anywhere_follows_it():
    @dataclass(frozen=True)
    class InScalars(to.SGD):
        def scalars(self, xp, k):
            k.lr = self.lr

    param = nn.Parameter(torch.zeros(1))
    optimizer = front.Optimizer([param], to.Guarded(InScalars()))
    for optimizer.param_groups[0]["lr"] in (1.0, 2.0):
        step(optimizer, param.sum)
    assert param == -3


def lines_to_build(rule, n, one_by_one):
    groups = [{"params": [nn.Parameter(torch.ones(1))]} for _ in range(n)]

    def build():
        optimizer = front.Optimizer(groups[:1] if one_by_one else groups, rule)
        for group in groups[1:] if one_by_one else ():
            optimizer.add_param_group(group)

    return run_lines(build)


@pytest.mark.parametrize(
    ("rule", "one_by_one"),
    [(to.Adam(), True), (to.AutoBayes(0.1), True), (to.Bayes(smoothness=1, variance=1), False)],
    ids=["Adam", "AutoBayes", "Bayes"],
)
def test_the_work_for_groups_is_linear(rule, one_by_one):
    assert lines_to_build(rule, 400, one_by_one) < 4.1 * lines_to_build(rule, 100, one_by_one)


@every_rule
def test_a_deleted_model_is_freed_at_once(rule):
    started(rule)
    gc.disable()
    try:
        model, optimizer = started(rule)
        gone = [weakref.ref(a) for p in model.parameters() for a in (p, p.grad, *optimizer.state[p].values())]
        del model, optimizer
        assert not any(reference() is not None for reference in gone)
    finally:
        gc.enable()


def test_a_wrapped_group_goes_to_the_functional_api():
    model = small_model()
    optimizer = front.Averaged(model.named_parameters(), to.Guarded(ROUTED, 0.5))
    train(model, optimizer, range(2))
    rule, state, params = optimizer.to_functional(1)
    assert rule == to.Averaged(to.Guarded(to.AdamW(0.01), 0.5))
    optimizer.eval()
    assert bits(rule.eval_params(state, params)) == bits({"2.bias": model[2].bias})


def test_a_groups_own_rule_cannot_leave_the_guard():
    a, b = small_model()[0].parameters()
    with pytest.raises(ValueError, match="SGD would run without the guard"):
        front.Guarded([{"params": [a]}, {"params": [b], "rule": to.SGD()}], to.Adam())
    optimizer = front.Optimizer([a], to.Averaged(to.Guarded(to.Adam())))
    with pytest.raises(ValueError, match="without the guard"):
        optimizer.add_param_group({"params": [b], "rule": to.SGD()})
    optimizer.add_param_group({"params": [b], "rule": to.Guarded(to.SGD())})
    step(optimizer, lambda: a.sum() + b.sum() * torch.nan)
    assert b.isfinite().all()


@pytest.mark.parametrize("is_asked_for", [False, True])
def test_a_scheduler_puts_no_momentum_into_schedule_free_unasked(is_asked_for):
    model = small_model()
    optimizer = front.ScheduleFree(model.parameters(), to.AdamW(betas=(0, 0.99)), inner_momentum=is_asked_for)
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, 10)
    if is_asked_for:
        assert train(model, optimizer, [0]) and optimizer.state[model[0].bias]["exp_avg"].any()
    else:
        with pytest.raises(ValueError, match="cycle_momentum=False"):
            train(model, optimizer, [0])


@pytest.mark.parametrize("kind", [front.AdamW, partial(front.Optimizer, rule=to.Guarded(to.SGD()))])
def test_the_model_stands_for_its_named_parameters(kind):
    model, twin = small_model(), small_model()
    optimizer = kind(model)
    assert (optimizer.module, optimizer.param_groups[0]["param_names"]) == (model, [*dict(model.named_parameters())])
    assert torch.equal(flat(train(model, optimizer, range(2))), flat(train(twin, kind(twin.parameters()), range(2))))
    model.append(torch.nn.Linear(2, 2))
    optimizer.add_param_group({"params": model[3].parameters()})
    assert optimizer.param_groups[1]["param_names"] == ["3.weight", "3.bias"]
    listed = kind(torch.nn.ParameterList(twin.parameters()))
    assert listed.module is None and "param_names" not in listed.param_groups[0]


class Kind(Enum):
    MATRIX, VECTOR = 2, 1


@pytest.mark.parametrize("labels", [(True, False), (2, 0), tuple(Kind)])
def test_a_groups_route_is_its_label(labels):
    model = small_model()
    rule = to.Averaged(to.Routed(dict.fromkeys(labels, to.Adam()), lambda name, x: labels[2 - x.ndim]))
    optimizer = front.Optimizer(model, rule)
    for _ in range(2):
        assert all(group["route"] is label for group, label in zip(optimizer.param_groups, labels, strict=True))
        optimizer.load_state_dict(saved_and_loaded(optimizer.state_dict()))
