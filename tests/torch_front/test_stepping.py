"""The torch front gives the rules' numbers, in all the ways that torch users step."""

import copy
import dataclasses
import inspect
import pickle
from functools import partial

import adabound
import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as schedulers
from torch.optim.optimizer import register_optimizer_step_post_hook

import trackopt as to
import trackopt.torch as front
from tests.engine.test_kernels import SIZES
from tests.support import oracles, problem
from tests.support.backend import assert_same_change, exact
from tests.torch_front import stub
from tests.torch_front.common import (
    RULES,
    every_rule,
    everything,
    flat,
    loss_of,
    rules_that,
    small_model,
    started,
    step,
    train,
)
from trackopt._engine.plan import Plan
from trackopt.testing._catalogue import catalogue
from trackopt.torch._groups.group_options import options_of
from trackopt.torch._named import Named
from trackopt.torch._optimizer import SWITCHES

one_gradient = rules_that(lambda rule: not rule.second_gradient)
independent = rules_that(lambda rule: not rule.lockstep and "Guarded" not in rule._name())
coupled = rules_that(lambda rule: rule.lockstep)


def assert_models_agree(model, other, tolerance=1e-10):
    start = flat(small_model(flat(other).dtype)).double()
    assert_same_change(flat(model).double(), flat(other).double(), start.numpy(), tolerance)


@pytest.mark.parametrize(
    "name",
    [
        n
        for n, (r, _) in oracles.CASES.items()
        if r.second_gradient != "table" and not callable(options_of(r).get("lr"))
    ],
)
@pytest.mark.parametrize("grouped", [False, True])
def test_it_equals_the_oracle(name, grouped):
    params = {key: nn.Parameter(torch.tensor(x)) for key, x in problem.split(problem.X0).items()}
    groups = [{"params": [item]} for item in params.items()] if grouped else params.items()
    optimizer, points = front.Optimizer(groups, oracles.CASES[name][0]), []

    def closure_at(t):
        def closure():
            for key, g in problem.split(problem.grad(problem.join(params), t)).items():
                params[key].grad = torch.tensor(g)

        return closure

    for t in oracles.TIMES:
        if optimizer.rule.refreshes and (t - 1) % problem.REFRESH_EVERY == 0:
            optimizer.refresh(closure_at(None))
        optimizer.step(closure_at(t))
        query = problem.join(params)
        optimizer.eval()
        points.append((query, problem.join(params)))
        optimizer.train()
    assert_same_change(points, oracles.expected(name), problem.X0)
    assert optimizer.backend() == "llvm"


@pytest.mark.parametrize("kind", Named.__subclasses__(), ids=lambda kind: kind.__name__)
def test_named_classes_mirror_their_rules(kind):
    def described(function):
        parameters = inspect.signature(function).parameters.values()
        return [
            (p.name, p.default, p.kind) for p in parameters if p.name not in ("params", "module", "rest", *SWITCHES)
        ]

    as_in_torch = {"ns_dtype": "bfloat16"} if kind is front.Muon else {}
    assert described(kind) == described(partial(kind.rule_type, **as_in_torch))
    assert "Args:" in kind.__doc__
    assert getattr(front, kind.rule_type.__name__) is kind
    rule = kind.rule_type(0.1, torch.clone) if kind in (front.DSGT, front.GTAdam) else catalogue()[kind.__name__].rule
    model, twin = small_model(bias=False), small_model(bias=False)
    optimizer = kind(model.parameters(), **{f.name: getattr(rule, f.name) for f in dataclasses.fields(rule)})
    train(twin, front.Optimizer(twin.parameters(), rule), range(3))
    assert torch.equal(flat(train(model, optimizer, range(3))), flat(twin))


def test_editors_see_the_same_signatures():
    assert stub.PATH.read_text() == stub.stub(), "run python -m tests.torch_front.stub"


def test_only_sag_and_saga_have_no_class():
    assert {kind.__name__ for kind in oracles.kinds()} - set(front.__all__) == {"SAG", "SAGA"}
    with pytest.raises(TypeError, match=r"use trackopt\.minimize"):
        front.Optimizer(small_model().parameters(), to.SAGA(0.1))
    with pytest.raises(TypeError, match="LambdaLR"):
        front.AdaTrack(small_model().parameters(), lambda count: 0.1)


SCHEDULERS = {
    "Step": lambda o: schedulers.StepLR(o, 2),
    "MultiStep": lambda o: schedulers.MultiStepLR(o, [2, 5]),
    "Lambda": lambda o: schedulers.LambdaLR(o, lambda t: t / 4),
    "Multiplicative": lambda o: schedulers.MultiplicativeLR(o, lambda t: 0.9),
    "Exponential": lambda o: schedulers.ExponentialLR(o, 0.9),
    "Polynomial": lambda o: schedulers.PolynomialLR(o, 6),
    "Cosine": lambda o: schedulers.CosineAnnealingLR(o, 5),
    "Restarts": lambda o: schedulers.CosineAnnealingWarmRestarts(o, 3),
    "OneCycle": lambda o: schedulers.OneCycleLR(o, 0.1, total_steps=8),
    "OneCycle, linear": lambda o: schedulers.OneCycleLR(o, 0.1, total_steps=8, anneal_strategy="linear"),
    "OneCycle, three phases": lambda o: schedulers.OneCycleLR(
        o, 0.1, total_steps=8, three_phase=True, anneal_strategy="linear"
    ),
    "Linear, to 0": lambda o: schedulers.LinearLR(o, 1.0, 0.0, 7),
    "Cyclic": lambda o: schedulers.CyclicLR(o, 0.01, 0.1, 3),
    "Sequential": lambda o: schedulers.SequentialLR(o, [schedulers.LinearLR(o), schedulers.ConstantLR(o)], [3]),
    "Chained": lambda o: schedulers.ChainedScheduler([schedulers.LinearLR(o), schedulers.StepLR(o, 3)]),
    "Plateau": lambda o: schedulers.ReduceLROnPlateau(o, patience=1),
    "SWA": lambda o: torch.optim.swa_utils.SWALR(o, 0.05),
}


def scheduled(make, scheduler):
    model = small_model()
    optimizer = make([{"params": model[0].parameters(), "lr": 0.03}, {"params": model[2].parameters()}])
    schedule = SCHEDULERS[scheduler](optimizer)
    for t in range(8):
        train(model, optimizer, [t])
        schedule.step(*[1.0] * (scheduler == "Plateau"))
        if t in (3, 7):  # after the last step, lr may be below 0
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    return model


@pytest.mark.filterwarnings("error", "ignore:The epoch parameter")  # torch 2.8's own SequentialLR passes it
@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_every_scheduler(scheduler, name):
    assert_models_agree(*(scheduled(getattr(module, name), scheduler) for module in (front, torch.optim)))


def test_a_scheduler_reaches_a_wrapped_rule_and_leaves_b3_alone():
    wrapped = scheduled(lambda groups: front.Tracked(groups, to.Adam(), beta=0.9), "OneCycle")
    assert_models_agree(wrapped, scheduled(lambda groups: front.AdaTrack(groups, betas=(0.9, 0.999, 0.9)), "OneCycle"))


@pytest.mark.filterwarnings("ignore:This overload")
def test_adabound_takes_each_groups_own_base_lr():
    assert_models_agree(*(scheduled(partial(kind, gamma=0.5), "Step") for kind in (front.AdaBound, adabound.AdaBound)))


def test_a_users_rule_that_reads_its_own_lr_follows_the_schedule():
    @dataclasses.dataclass(frozen=True)
    class Plain(to.Rule):
        lr: float = 1e-3

        def update(self, xp, k, x, g, s):
            return x - self.lr * g

    assert_models_agree(scheduled(lambda g: front.Optimizer(g, Plain()), "Step"), scheduled(torch.optim.SGD, "Step"))


def test_tensor_hyperparameters_are_read_on_every_step():
    def run(kind):
        model, lr, beta = (
            small_model(),
            torch.tensor(0.1, dtype=torch.float64),
            torch.tensor(0.9, dtype=torch.float64),
        )
        optimizer = kind(model.parameters(), lr=lr)
        optimizer.param_groups[0]["betas"] = [beta, torch.tensor(0.5, dtype=torch.float64)]
        for t in range(4):
            train(model, optimizer, [t])
            lr /= 2
            beta -= 0.1
        return model

    assert_models_agree(run(front.Adam), run(torch.optim.Adam))


@independent
def test_a_late_gradient_gets_its_own_first_step(rule):
    early, late, alone = (nn.Parameter(torch.ones(3, dtype=torch.float64)) for _ in range(3))
    optimizer, single = front.Optimizer([early, late], rule), front.Optimizer([alone], rule)
    if rule.refreshes:
        optimizer.refresh(lambda: (early.square().sum() + late.square().sum()).backward())
    for t in range(9):
        step(optimizer, lambda t=t: early.square().sum() + (late.square().sum() if t >= 2 else 0))
        if t >= 2:
            step(single, lambda: alone.square().sum())
    assert torch.equal(late, alone)
    assert [int(optimizer.state[p]["step"]) for p in (early, late)] == [9, 7]


@coupled
def test_coupled_rules_read_a_missing_gradient_as_zero(rule):
    def run(loss):
        a, b = (nn.Parameter(torch.ones(3)) for _ in range(2))
        optimizer = front.Optimizer([{"params": [a]}, {"params": [b]}], rule)
        for t in range(4):
            step(optimizer, lambda t=t: a.square().sum() + (b.square().sum() if t % 2 else loss(b)))
        with pytest.raises(RuntimeError, match="no new group after its first step"):
            optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]})
        return torch.cat([a, b])

    assert torch.equal(run(lambda b: 0), run(lambda b: 0 * b.sum()))


@every_rule
def test_frozen_parameters_stay_and_cost_no_state(rule):
    model = small_model()
    model[0].requires_grad_(False)
    optimizer = front.Optimizer(model.parameters(), rule)
    train(model, optimizer, range(2))
    assert torch.equal(flat(model[0]), flat(small_model()[0]))
    assert set(optimizer.state) == set(model[2].parameters())
    model.requires_grad_(True)
    if rule.refreshes:
        with pytest.raises(RuntimeError, match=r"call refresh\(closure\)"):
            train(model, optimizer, [2])
    if rule.lockstep:
        with pytest.raises(RuntimeError, match="none can be unfrozen"):
            train(model, optimizer, [2])
        return
    train(model, optimizer, [2])
    assert [int(optimizer.state[p]["step"]) for p in model.parameters()] == [1, 1, 3, 3]


def test_add_param_group():
    def run(kind):
        model = small_model()
        optimizer = kind(model[0].parameters())
        train(model, optimizer, range(2))
        model.zero_grad()
        optimizer.add_param_group({"params": model[2].parameters(), "lr": 0.1, "amsgrad": True})
        return train(model, optimizer, range(3)), optimizer

    (model, optimizer), (expected, _) = run(front.AdamW), run(torch.optim.AdamW)
    assert_models_agree(model, expected)
    with pytest.raises(ValueError, match=r"betas\[0\]"):
        optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))], "betas": (1.5, 0.9)})
    assert len(optimizer.param_groups) == 2


def test_bayes_counts_every_group_for_its_default_lr():
    model = small_model()
    optimizer = front.Bayes(model[0].parameters(), smoothness=1, variance=1)
    optimizer.add_param_group({"params": model[2].parameters()})
    assert [group["lr"] for group in optimizer.param_groups] == [4 / (1 + 2 * 37)] * 2
    optimizer.param_groups[0]["lr"] = 1e-5
    optimizer.add_param_group({"params": nn.Parameter(torch.ones(3))})
    assert [group["lr"] for group in optimizer.param_groups] == [1e-5, 4 / 81, 4 / 81]


def test_hooks_and_the_profiler_see_each_step_once():
    _, optimizer = started(to.AdaTrack())
    seen = []
    with (
        optimizer.register_step_pre_hook(lambda *_: seen.append("pre")),
        register_optimizer_step_post_hook(lambda *_: seen.append("post")),
    ):
        assert optimizer.step(lambda: seen.append("closure") or 7) == 7
    assert seen == ["pre", "closure", "post"]
    with torch.profiler.profile() as profile:
        optimizer.step()
    assert sum(event.name.startswith("Optimizer.step#") for event in profile.events()) == 1


@one_gradient
def test_grad_scaler_autocast_accumulation_and_clipping(rule):
    def run(scaler):
        model = small_model(torch.float32)
        optimizer = front.Optimizer(model.parameters(), rule)
        for t in range(4):
            for part in range(2):
                with torch.autocast("cpu", torch.bfloat16):
                    loss = loss_of(model, 2 * t + part)
                scaler.scale(loss).backward()
            if t == 1 and scaler.is_enabled():
                model[0].bias.grad[0] = torch.inf
            before = everything(model, optimizer)
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            if t != 1 or scaler.is_enabled():
                scaler.step(optimizer)
            scaler.update()
            assert (everything(model, optimizer) == before) == (t == 1)
            optimizer.zero_grad()
        return flat(model)

    assert torch.equal(run(torch.amp.GradScaler("cpu")), run(torch.amp.GradScaler("cpu", enabled=False)))


@every_rule
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda both: pickle.loads(pickle.dumps(both))])
def test_a_copy_goes_on_by_itself(rule, clone):
    model, optimizer = started(rule)
    twin, twin_optimizer = clone((model, optimizer))
    twin.zero_grad()
    train(model, optimizer, range(3))
    assert everything(train(twin, twin_optimizer, range(3)), twin_optimizer) == everything(model, optimizer)


@every_rule
def test_a_model_that_is_cast_or_reloaded_after_construction(rule):
    model = small_model(torch.float32, seed=1)
    optimizer = front.Optimizer(model.parameters(), rule)
    model.double().load_state_dict(small_model().state_dict())
    assert torch.equal(flat(train(model, optimizer, range(3))), flat(started(rule)[0]))


def test_a_model_that_leaves_the_meta_device_or_is_lazy():
    model = nn.Sequential(nn.LazyLinear(2))
    optimizer = front.AdaTrack(model.parameters())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    assert optimizer.state[model[0].weight]["exp_avg"].shape == (2, 3)
    param = nn.Parameter(torch.ones(3, device="meta"))
    optimizer = front.SGD([param], 1.0, momentum=0.5)
    torch.utils.swap_tensors(param, nn.Parameter(torch.ones(3)))
    step(optimizer, param.sum)
    assert not param.any()


@every_rule
def test_nothing_goes_stale_between_steps(rule):
    def run(disturb):
        model = small_model()
        optimizer, left = front.Optimizer(model.parameters(), rule), []
        for t in range(6):
            train(model, optimizer, [t])
            param, entry = model[0].weight, optimizer.state[model[0].weight]
            if disturb:
                left.append((param.data, param.data.clone()))
                param.data = (
                    param.data.t().clone(memory_format=torch.contiguous_format).t()
                    if t % 2
                    else param.data.clone(memory_format=torch.contiguous_format)
                )
                for key in list(entry)[t % 2 :: 2]:
                    entry[key] = entry[key].clone()
        assert all(torch.equal(*pair) for pair in left)
        assert optimizer.state[param]["step"] == 6
        return model

    assert_models_agree(run(True), run(False))


def test_clearing_the_state_starts_again():
    model, optimizer = started(to.AdaTrack())
    optimizer.state.clear()
    model.load_state_dict(small_model().state_dict())
    assert torch.equal(flat(train(model, optimizer, range(3))), flat(started(to.AdaTrack())[0]))


def test_channels_last_stays_on_the_dense_kernel_and_keeps_its_plan(monkeypatch):
    def run(kind):
        torch.manual_seed(0)
        model, images = nn.Conv2d(3, 4, 3).double(), torch.randn(2, 3, 5, 5).double()
        optimizer = kind(model.parameters())
        for t in range(5):
            if t == 1:
                model.to(memory_format=torch.channels_last)
            if t == 3:
                monkeypatch.setattr(Plan, "__init__", None)
            step(optimizer, lambda: model(images).square().mean())
        return flat(model)

    monkeypatch.setattr("trackopt.backends.cpu.kernels.Strided", None)
    torch.testing.assert_close(run(front.Adam), run(torch.optim.Adam), rtol=0, atol=1e-14)


@every_rule
def test_views_and_odd_sizes(rule):
    base = torch.ones(41, dtype=torch.float64)
    params = [nn.Parameter(x) for x in (base[:34:2], base[35], base[36:36], base[37:])]
    plain = [nn.Parameter(p.detach().clone()) for p in params]
    for group in (params, plain):
        optimizer = front.Optimizer(group, rule)
        for _ in range(3):
            step(optimizer, lambda group=group: sum(p.square().sum() for p in group))
    torch.testing.assert_close(params, plain, rtol=0, atol=1e-14)
    assert (base[1:35:2] == 1).all()
    assert (base[37:] != 1).all()


@every_rule
@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_tied_weights_are_stepped_once_or_refused(rule):
    twice, once, base = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(3)), torch.ones(5)
    step(front.Optimizer([twice, twice], rule), twice.sum)
    step(front.Optimizer([once], rule), once.sum)
    assert torch.equal(twice, once)
    a, b = nn.Parameter(base[:3]), nn.Parameter(base[2:])
    for groups in ([("a", a), ("b", b)], [{"params": [("a", a)]}, {"params": [("b", b)]}]):
        with pytest.raises(ValueError, match=r"params\['a'\] and params\['b'\] share memory"):
            step(front.Optimizer(groups, rule), lambda: a.sum() + b.sum())
    assert (base == 1).all()


@every_rule
@pytest.mark.parametrize("fault", ["sparse index", "state shape", "gradient shape", "lr"])
def test_a_refusal_in_the_last_group_writes_nothing(rule, fault):
    model = small_model()
    optimizer = front.Optimizer([{"params": model[i].named_parameters(str(i))} for i in (0, 2)], rule)
    train(model, optimizer, range(2))
    weight = model[2].weight
    if fault == "state shape":
        if not rule.slots:
            pytest.skip("the rule has no state")
        optimizer.state[weight][next(iter(optimizer._groups.all[-1].slot_keys.values()))] = torch.zeros(
            5, dtype=torch.float64
        )
    if fault == "lr":
        optimizer.param_groups[1]["lr"] = float("inf")

    def closure():
        optimizer.zero_grad()
        loss_of(model, 0).backward()
        if fault == "sparse index":
            weight.grad = torch.sparse_coo_tensor([[2]], weight.grad[:1], weight.shape, check_invariants=False)
        if fault == "gradient shape":
            weight.grad.data = weight.grad.data[0]

    before = everything(model, optimizer)
    message = {"sparse index": r"grads\['2.weight'\] (is a sparse|has the index 2)", "lr": "lr must be"}.get(
        fault, r"2.weight'\] has shape \(5,\)"
    )
    with pytest.raises((TypeError, ValueError), match=message):
        optimizer.step(closure)
    assert everything(model, optimizer) == before


def test_integer_parameters_and_late_options_are_refused():
    param = torch.ones(2, dtype=torch.int64)
    param.grad = torch.ones(2, dtype=torch.int64)
    with pytest.raises(TypeError, match=r"params\['0'\] has dtype int64"):
        front.Adam([param]).step()
    model, optimizer = started(to.AdaTrack())
    optimizer.param_groups[0]["betas"] = (0.9, 0.999, 0.5)
    with pytest.raises(ValueError, match="has no 'e'; an option that adds state"):
        train(model, optimizer, [0])


@every_rule
def test_gradients_are_never_written_or_kept(rule):
    def run(reuse):
        param, buffer = nn.Parameter(torch.ones(2)), torch.zeros(2)
        optimizer = front.Optimizer([param], rule)
        for g in (1, 3, 7):

            def closure(g=g):
                param.grad = (buffer if reuse else buffer.clone()).copy_(g * param.detach())

            if rule.refreshes and g == 1:
                optimizer.refresh(closure)
            expected = g * param.detach()
            optimizer.step(closure)
            assert torch.equal(param.grad, expected)
        return param

    assert torch.equal(run(True), run(False))


@every_rule
def test_zero_lr_and_nan(rule):
    model = small_model()
    optimizer = front.Optimizer(model.parameters(), rule)
    for group in optimizer.param_groups:
        group["lr"] = 0.0
    assert torch.equal(flat(train(model, optimizer, range(6))), flat(small_model()))
    optimizer.param_groups[0]["lr"] = np.float32(0.1)
    step(optimizer, lambda: model[2].bias.sum() * torch.nan)
    assert model[2].bias.isnan().all() != ("Guarded" in rule._name())


@rules_that(lambda rule: not rule.accumulates_rounding)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_follows_float32(rule, dtype):
    ends = []
    for kind in (dtype, torch.float32):
        param = nn.Parameter(torch.ones(2, dtype=kind))
        optimizer = front.Optimizer([param], rule)
        optimizer.param_groups[0]["lr"] = 1e-4
        for t in range(20):
            step(optimizer, lambda param=param, t=t: param.sum() * (1 if t % 2 else 2.0**-10))
        assert param.dtype == kind
        assert all(
            optimizer.state[param][key].dtype == torch.float32 for key in optimizer._groups.all[0].slot_keys.values()
        )
        ends.append(torch.tensor(exact(param.detach(), optimizer.state[param].get("residual"))))
    assert torch.equal(*ends)
    assert (ends[0] < 1).all() or isinstance(rule, to.Adadelta)


def test_extreme_values():
    param = nn.Parameter(torch.ones(()))
    step(front.Adam([param], np.float64(0.125)), lambda: param * 1e20)
    assert (param.item(), param.dtype) == (pytest.approx(0.875), torch.float32)
    ends = [
        train(m, kind(m.parameters(), 0.1, (0.9, 0.99999)), range(8))
        for kind, m in ((front.RAdam, small_model(torch.float32)), (torch.optim.RAdam, small_model(torch.float32)))
    ]
    assert_models_agree(*ends, 1e-4)


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "RMSprop", "Adadelta", "Adam", "AdamW", "RAdam"])
def test_complex_parameters_step_as_torchs_do(name):
    def run(kind):
        model = nn.Linear(4, 2, dtype=torch.complex128)
        torch.manual_seed(0)
        model.reset_parameters()
        return flat(train(model, kind(model.parameters(), weight_decay=0.1), range(7)))

    torch.testing.assert_close(run(getattr(front, name)), run(getattr(torch.optim, name)), rtol=0, atol=1e-14)


def test_a_pending_backward_is_invalidated():
    model, optimizer = started(to.AdaTrack())
    loss = loss_of(model, 0)
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("name", ["AdaTrack", "AutoBayes", "SARAH"])
@pytest.mark.parametrize("what", ["model", "step", "loop"])
def test_torch_compile(name, what):
    torch.compiler.reset()
    model = small_model()
    optimizer = front.Optimizer(model.parameters(), RULES[name])
    if what == "model":
        model.compile(backend="aot_eager")
    if what == "step":
        optimizer.step = torch.compile(optimizer.step, backend="aot_eager")
    (torch.compile(train, backend="aot_eager") if what == "loop" else train)(model, optimizer, range(3))
    assert_models_agree(model, started(RULES[name])[0])


def test_autograds_zero_without_memory_is_a_gradient():
    param = nn.Parameter(torch.ones(3))
    optimizer = front.SGD([param], 0.5)
    for loss in (param.sum, lambda: param.sgn().sum(), param.sum):
        step(optimizer, loss)
    assert not param.any()


def test_what_the_front_could_not_honour_is_refused():
    class OwnSchedule(to.SGD):
        def learning_rate(self, count, size):
            return 1 / size

    with pytest.raises(TypeError, match="LambdaLR"):
        front.Optimizer(small_model().parameters(), to.Tracked(OwnSchedule()))
    with pytest.raises(ValueError, match="how many gradients"):
        front.MARS([{"params": small_model().parameters(), "exact": True}])
    with pytest.raises(ValueError, match="run the model once"):
        front.Bayes(nn.LazyLinear(2).parameters(), smoothness=1, variance=1)
    with pytest.raises(RuntimeError, match="run the model once"):
        front.STORM(nn.LazyLinear(2).parameters()).step(list)
    _, optimizer = started(to.IGT(0.1))
    with pytest.raises(RuntimeError, match="eval mode"):
        optimizer.step(optimizer.eval)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_every_element_is_updated_once(dtype):
    starts = [(torch.arange(size + 1) % 100).to(dtype)[1:] for size in SIZES]  # each begins unaligned
    params = list(map(nn.Parameter, starts))
    expected = [x - x % 7 for x in starts]
    for param in params:
        param.grad = param.detach() % 7
    front.SGD(params, 1.0, momentum=0.5).step()
    assert all(map(torch.equal, params, expected))
