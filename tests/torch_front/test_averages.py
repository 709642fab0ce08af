"""An average is that of the model: as the user left it, with its frozen weights and its running statistics."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.optim.swa_utils import AveragedModel

import trackopt as to
import trackopt.torch as front
from tests.support.backend import bits
from tests.torch_front.common import flat, loss_of, saved_and_loaded, small_model, step, train
from trackopt._engine import plan
from trackopt.torch._state import entry_state

MEAN = to.Averaged(to.Adam(0.05), power=0)
WAYS = {
    "model": lambda model, rule: front.Optimizer(model, rule),
    "module=": lambda model, rule: front.Optimizer(model.parameters(), rule, module=model),
    "parameters": lambda model, rule: front.Optimizer(model.parameters(), rule),
    "groups": lambda model, rule: front.Optimizer([{"params": [p]} for p in model.parameters()], rule),
}
every_way = pytest.mark.parametrize("make", WAYS.values(), ids=WAYS)


def normed_model(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 2), nn.BatchNorm1d(2, affine=False)
    )
    model.register_buffer("mask", torch.full((2,), -torch.inf))
    return model.double()


def floats_of(model):
    return {name: x.clone() for name, x in model.state_dict().items() if x.is_floating_point() and name != "mask"}


def prune(model, t):
    model[0].weight.detach()[:2] = 0


def clamp(model, t):
    for param in model.parameters():
        param.data.clamp_(-0.3, 0.3)


def freeze(model, t):
    if t == 3:
        model[0].requires_grad_(False).bias.fill_(-2)
    elif t > 3:
        model[0].weight.mul_(0.9)


def freeze_at_times(model, t):
    model[1].requires_grad_(t % 3 == 0)


@every_way
@pytest.mark.parametrize("edit", [lambda model, t: None, prune, clamp, freeze, freeze_at_times])
def test_it_equals_torchs_averaged_model(make, edit):
    model = normed_model()
    optimizer, control = make(model, MEAN), AveragedModel(model, use_buffers=True)
    for t in range(12):
        edit(train(model, optimizer, [t]), t)
        control.update_parameters(model)
    trained = bits(dict(model.state_dict()))
    optimizer.eval()
    torch.testing.assert_close(floats_of(model), floats_of(control.module), rtol=0, atol=1e-12)
    assert model.mask.isneginf().all() and (edit is not prune or not model[0].weight[:2].any())
    optimizer.train()
    assert bits(dict(model.state_dict())) == trained
    assert optimizer.state[model[0].weight]["step"] == (4 if edit is freeze else 12)


@every_way
def test_a_weight_that_is_unfrozen_late_has_been_in_the_model_all_along(make):
    model = normed_model()
    model[0].requires_grad_(False)
    optimizer, control = make(model, MEAN), AveragedModel(model, use_buffers=True)
    for t in range(8):
        model[0].requires_grad_(t >= 5)
        control.update_parameters(train(model, optimizer, [t]))
    optimizer.eval()
    torch.testing.assert_close(floats_of(model), floats_of(control.module), rtol=0, atol=1e-12)


@pytest.mark.parametrize("edit", [prune, freeze])
def test_also_in_the_backward_pass(edit):
    model = normed_model()
    optimizer, control = front.Optimizer(model, MEAN), AveragedModel(model, use_buffers=True)
    for t in range(8):
        if t % 2:
            model[1].bias.sum().backward()
        with optimizer.step_in_backward():
            loss_of(model, t).backward()
        edit(model, t)
        control.update_parameters(model)
    optimizer.eval()
    torch.testing.assert_close(floats_of(model), floats_of(control.module), rtol=0, atol=1e-12)


def test_a_skipped_step_enters_no_average():
    model = normed_model()
    optimizer, control = front.Guarded(model, MEAN), AveragedModel(model, use_buffers=True)
    for t in range(8):
        step(optimizer, lambda t=t: loss_of(model, t) * (torch.nan if t % 3 == 2 else 1))
        freeze(model, min(t, 3) if t <= 3 else 0)
        if t % 3 != 2:
            control.update_parameters(model)
    optimizer.eval()
    torch.testing.assert_close(floats_of(model), floats_of(control.module), rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    "rule", [to.ScheduleFree(to.SGD(0.1)), to.IGT(0.1), to.AutoBayes(0.1)], ids=lambda r: r._name()
)
def test_a_frozen_query_point_is_evaluated_as_the_others_saw_it(rule):
    model = small_model()
    optimizer = front.Optimizer(model, rule)
    for t in range(6):
        freeze(train(model, optimizer, [t]), min(t, 3) if t <= 3 else 0)
    trained = flat(model)
    optimizer.eval()
    assert (model[0].bias == -2).all() and not torch.equal(flat(model), trained)
    optimizer.train()
    assert torch.equal(flat(model), trained)


def test_schedule_free_brings_no_pruned_weight_back():
    model = small_model()
    optimizer = front.ScheduleFree(model, to.AdamW(0.05, (0, 0.99)))
    for t in range(9):
        prune(train(model, optimizer, [t]), t)
    optimizer.eval()
    assert not model[0].weight[:2].any() and model[0].weight[2:].all()


class Watching(nn.Module):
    """Its running statistic is its weight, so the statistic of the point to evaluate is that point."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(3, dtype=torch.float64))
        self.register_buffer("running_weight", self.weight.detach().clone())


@pytest.mark.parametrize(
    "rule",
    [to.Averaged(to.SGD(0.1)), to.ScheduleFree(to.SGD(0.1), 0.8), to.IGT(0.1, 0.5, 0.5), to.Guarded(to.AutoBayes(0.1))],
    ids=lambda rule: rule._name(),
)
def test_statistics_are_averaged_with_the_weights_own_shares(rule):
    model = Watching()
    optimizer = front.Optimizer(model, rule)
    optimizer.state[model.weight]["average/running_weight"] = model.running_weight.clone()
    for t in range(9):
        model.weight.grad = torch.cos(t + torch.arange(3.0).double())
        twin, rehearsal = copy.deepcopy((model, optimizer))
        twin.weight.grad = model.weight.grad
        rehearsal.step()
        model.running_weight.copy_(twin.weight.detach())
        optimizer.step()
    optimizer.eval()
    torch.testing.assert_close(model.running_weight, model.weight.detach(), rtol=1e-12, atol=0)


def test_other_models_are_left_alone_and_a_compiled_function_is_seen():
    model, other = normed_model(), normed_model(1)
    both = nn.ModuleList([model, other])
    optimizer, control = front.Optimizer(model.parameters(), MEAN), AveragedModel(model, use_buffers=True)
    forward = torch.compile(lambda x: both[0](x) + both[1](x), backend="eager", fullgraph=True)
    for t in range(4):
        step(optimizer, lambda t=t: forward(torch.randn(8, 4).double() + t).exp().mean())
        control.update_parameters(model)
    untouched = bits(dict(other.state_dict()))
    optimizer.eval()
    torch.testing.assert_close(floats_of(model), floats_of(control.module), rtol=0, atol=1e-12)
    assert bits(dict(other.state_dict())) == untouched


def test_a_model_is_found_after_the_collector_has_frozen_it():
    model = normed_model()
    gc.freeze()
    optimizer = front.Optimizer(model.parameters(), MEAN)
    assert "average/running_mean" in optimizer.state[train(model, optimizer, [0])[1].weight]


def test_statistics_that_are_renewed_in_eval_mode_stand():
    model = normed_model()
    optimizer = front.Optimizer(model, MEAN)
    train(model, optimizer, range(4))
    optimizer.eval()
    torch.optim.swa_utils.update_bn([torch.randn(9, 4).double()], model)
    renewed = floats_of(model)
    optimizer.train().eval()
    torch.testing.assert_close(floats_of(model), renewed, rtol=0, atol=0)


def running(make, steps, seed=0, rule=None):
    model = normed_model(seed)
    optimizer = make(model, rule or to.Averaged(to.Adam(0.05)))
    for t in range(steps):
        freeze_at_times(train(model, optimizer, [t]), t)
    return model.requires_grad_(True), optimizer


def end_of(model, optimizer, times=range(5, 8)):
    train(model, optimizer.train(), times)
    optimizer.eval()
    return bits(dict(model.state_dict()))


@every_way
@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("times", [(), range(5, 8)], ids=["at once", "later"])
def test_a_checkpoint_resumes_in_either_order(make, mode, order, times):
    model, optimizer = running(make, 5)
    checkpoints = saved_and_loaded([getattr(optimizer, mode)().state_dict(), model.state_dict()])
    twin, resumed = running(WAYS["model"] if make is WAYS["parameters"] else make, 2, seed=1)
    for owner, checkpoint in list(zip((resumed, twin), checkpoints, strict=True))[::order]:
        owner.load_state_dict(checkpoint)
    assert end_of(twin, resumed, times) == end_of(model, optimizer, times)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("option", ["strict", "flatten_optimizer_state_dict", "full_state_dict"])
@pytest.mark.parametrize("rule", [MEAN, to.IGT(0.1)], ids=lambda rule: rule._name())
def test_a_distributed_checkpoint_keeps_the_statistics_and_counts(rule, option, tmp_path, request):
    if torch.__version__ < "2.10" and rule is MEAN and option == "flatten_optimizer_state_dict":
        request.applymarker(pytest.mark.xfail(raises=KeyError, reason="it asks the checkpoint for every live key"))
    options, runs = StateDictOptions(**{option: True}), []
    for steps, move in ((5, dcp.save), (0, dcp.load)):
        runs.append(running(WAYS["parameters"], steps, seed=steps, rule=rule))
        both = dict(zip(("model", "optimizer"), get_state_dict(*runs[-1], options=options), strict=True))
        move(both, checkpoint_id=tmp_path)
    set_state_dict(*runs[1], model_state_dict=both["model"], optim_state_dict=both["optimizer"], options=options)
    assert end_of(*runs[1]) == end_of(*runs[0])


@every_way
@pytest.mark.parametrize("kind", [to.Averaged, to.ScheduleFree])
@pytest.mark.parametrize("times", [(), range(5, 8)], ids=["at once", "later"])
def test_weights_that_are_loaded_in_train_mode_restart_the_average(make, kind, times):
    model, other = normed_model(), normed_model(1)
    optimizer = make(model, kind(to.SGD(0.1)))
    train(model, optimizer, range(4))
    step(optimizer, lambda: loss_of(model, 4) * torch.nan)
    model.load_state_dict(other.state_dict())
    assert end_of(model, optimizer, times) == end_of(other, make(other, kind(to.SGD(0.1))), times)


@pytest.mark.parametrize("rule", [MEAN, to.IGT(0.1), to.AutoBayes(0.1)], ids=lambda rule: rule._name())
def test_loaded_weights_are_what_a_copy_evaluates(rule):
    model = normed_model()
    optimizer = front.Optimizer(model, rule)
    train(model, optimizer, range(4)).load_state_dict(normed_model(1).state_dict())
    model, optimizer = copy.deepcopy((model, optimizer))
    optimizer.eval()
    torch.testing.assert_close(floats_of(model), floats_of(normed_model(1)), rtol=0, atol=0)


def test_a_load_that_is_refused_restarts_nothing():
    (model, optimizer), control = running(WAYS["model"], 4), running(WAYS["model"], 4)
    with pytest.raises(RuntimeError, match="size mismatch"):
        model.load_state_dict({"3.bias": torch.ones(7)}, strict=False)
    assert end_of(model, optimizer, ()) == end_of(*control, ())


@pytest.mark.parametrize("is_first", [lambda name: "weight" in name, lambda name: name.startswith("3")])
def test_two_optimizers_average_each_statistic_once(is_first):
    model = normed_model()
    parts = [[p for name, p in model.named_parameters() if is_first(name) == side] for side in (True, False)]
    optimizers, control = [front.Optimizer(part, MEAN) for part in parts], AveragedModel(model, use_buffers=True)
    for t in range(6):
        model.zero_grad()
        loss_of(model, t).backward()
        [optimizer.step() for optimizer in optimizers]
        control.update_parameters(model)
        [optimizer.eval() for optimizer in optimizers]
        torch.testing.assert_close(floats_of(model), floats_of(control.module), rtol=0, atol=1e-12)
        [optimizer.train() for optimizer in optimizers]


def test_a_pickle_of_schedule_free_from_before_the_refusal_keeps_its_momentum():
    model = small_model()
    optimizer = front.ScheduleFree(model, to.AdamW(), inner_momentum=True)
    del vars(optimizer.rule)["inner_momentum"]
    assert torch.equal(
        flat(train(*pickle.loads(pickle.dumps((model, optimizer))), [0])), flat(train(model, optimizer, [0]))
    )


def test_only_the_part_that_is_loaded_restarts_and_an_earlier_load_of_the_optimizer_does_not_count():
    (model, optimizer), (twin, other) = running(WAYS["model"], 4), running(WAYS["model"], 4)
    optimizer.load_state_dict(optimizer.state_dict())
    train(model, optimizer, [4]), train(twin, other, [4])
    model.load_state_dict({"3.bias": torch.ones(2)}, strict=False)
    optimizer.eval(), other.eval()
    assert (model[3].bias == 1).all() and torch.equal(model[3].weight, twin[3].weight)


def test_the_model_keeps_no_optimizer_alive_and_its_copies_are_free():
    model, optimizer = running(WAYS["model"], 3)
    expected = end_of(*copy.deepcopy((model, optimizer)))
    pickled = pickle.dumps(model)
    assert b"trackopt" not in pickled
    for other in (copy.deepcopy(model), pickle.loads(pickled)):
        other.load_state_dict(normed_model(1).state_dict())
    assert end_of(model, optimizer) == expected
    gc.disable()
    try:
        optimizer = weakref.ref(optimizer)
        assert optimizer() is None and not any(part._load_state_dict_pre_hooks for part in model.modules())
    finally:
        gc.enable()


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch 2.16 has no TorchScript")
@pytest.mark.filterwarnings("ignore:`torch.jit.script")
def test_a_scripted_model():
    models = normed_model(), torch.jit.script(normed_model())
    for model in models:
        end_of(model, front.Averaged(model, to.SGD(0.1)))
    torch.testing.assert_close(*map(floats_of, models), rtol=0, atol=1e-12)


def test_eval_hands_no_freed_storage_to_a_kernel():
    param = nn.Parameter(torch.ones(2**16))
    optimizer = front.Optimizer([param], MEAN)
    step(optimizer, param.sum)
    optimizer.state[param]["average"].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="its storage was freed"):
        optimizer.eval()


def test_a_second_switch_plans_nothing_and_still_sees_a_new_dtype(monkeypatch):
    x = torch.nn.Parameter(torch.zeros(300, 300))
    optimizer = front.Averaged([x], to.SGD(1.0), power=0)
    for _ in range(3):
        x.grad = torch.ones_like(x)
        optimizer.step()
    optimizer.eval().train()
    with monkeypatch.context() as patch:
        patch.setattr(entry_state, "fit", None)
        patch.setattr(plan.Plan, "__init__", None)
        optimizer.eval()
        assert x.unique().tolist() == [-2]
        optimizer.train()
    x.data = x.data.double()
    optimizer.eval()
    assert x.unique().tolist() == [-2] and optimizer.state[x]["average"].dtype == torch.float64
