"""Checkpoints lose nothing, and runs move in from torch's Adam and out to the functional API."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import trackopt as to
import trackopt.torch as front
from tests.support import problem, user_rules
from tests.support.backend import assert_same_change, bits, values
from tests.support.oracles import COVARIANCE
from tests.torch_front.common import (
    RULES,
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
from trackopt.testing import installed_libraries

FORMAT_1 = Path(__file__).parents[1] / "data" / "torch-format-1.pt"
with_query_point = rules_that(lambda rule: rule.has_query_point)


@every_rule
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_resume_is_bit_for_bit_and_shares_nothing(rule, dtype):
    if dtype == torch.bfloat16 and rule.accumulates_rounding:
        pytest.skip("the rule refuses half precision")
    model, optimizer = started(rule, dtype)
    twin, resumed = started(rule, dtype, steps=1, seed=1)
    checkpoint = saved_and_loaded({"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    untouched = bits(checkpoint["optimizer"]["state"])
    twin.load_state_dict(checkpoint["model"])
    resumed.load_state_dict(checkpoint["optimizer"])
    assert everything(train(twin, resumed, range(4)), resumed) == everything(
        train(model, optimizer, range(4)), optimizer
    )
    assert bits(checkpoint["optimizer"]["state"]) == untouched


@pytest.mark.parametrize("name", torch.load(FORMAT_1, weights_only=True))
def test_a_checkpoint_of_format_1_opens_whole(name):
    """The file has each rule's run after three steps. It is never rewritten."""
    saved = torch.load(FORMAT_1, weights_only=True)[name]
    rule = user_rules.Lion() if name == "Lion" else RULES[name]
    model, optimizer = started(rule, steps=0, seed=1)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    expected = flat(started(rule, steps=5)[0])
    assert_same_change(flat(train(model, optimizer, [3, 4])), expected, flat(small_model()).numpy())


DAMAGE = {
    "has 'exp_avg_sq' of shape": lambda c: c["state"][3].update(exp_avg_sq=torch.zeros(1)),
    "has no 'exp_avg_sq'": lambda c: c["state"][3].pop("exp_avg_sq"),
    r"params\['2.bias'\] is missing": lambda c: c["state"].pop(3),
    "dtype torch.bfloat16": lambda c: c["state"][3].update(exp_avg_sq=c["state"][3]["exp_avg_sq"].bfloat16()),
    "dtype torch.int64": lambda c: c["state"][3].update(exp_avg_sq=c["state"][3]["exp_avg_sq"].long()),
    "no dense tensor": lambda c: c["state"][3].update(exp_avg_sq="text"),
    "step count": lambda c: c["state"][3].update(step=torch.tensor(-1)),
    "has no 'residual'": lambda c: c["param_groups"][0].update(trackopt_half=[3]),
    "'2.bias' in the place of '0.weight'": lambda c: c["param_groups"][0].update(param_names=["2.bias", "a", "b", "c"]),
    "in no group": lambda c: c["state"].update({9: {}}),
    r"betas\[0\]": lambda c: c["param_groups"][0].update(betas=(1.5, 0.9)),
    "has no 'eps'": lambda c: c["param_groups"][0].pop("eps"),
    "has format 4": lambda c: c["param_groups"][0].update(trackopt_format=4),
    "is of RAT": lambda c: c["param_groups"][0].update(trackopt_rule="RAT"),
    "has 3 parameters": lambda c: c["param_groups"][0]["params"].pop(),
    "has 0 parameter groups": lambda c: c["param_groups"].clear(),
    "must be a dict": lambda c: c.pop("state"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_checkpoint_changes_nothing(message):
    checkpoint = saved_and_loaded(started(to.AdaTrack(0.5), steps=5)[1].state_dict())
    DAMAGE[message](checkpoint)
    model, optimizer = started(to.AdaTrack())
    before = everything(model, optimizer)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(checkpoint)
    assert everything(model, optimizer) == before


def test_named_parameters_load_by_name_and_hooks_run():
    model, optimizer = started(to.AdaTrack())
    other, seen = front.AdaTrack(list(model.named_parameters())[::-1]), []
    other.register_load_state_dict_pre_hook(lambda _, checkpoint: checkpoint["inner"])
    other.register_load_state_dict_post_hook(seen.append)
    other.load_state_dict({"inner": optimizer.state_dict()})
    assert all(bits(other.state[p]) == bits(optimizer.state[p]) for p in model.parameters())
    assert seen == [other]


def test_a_parameter_that_was_frozen_when_saved_starts_fresh():
    model = small_model()
    model[0].requires_grad_(False)
    optimizer = front.AdaTrack(model.parameters())
    checkpoint = saved_and_loaded(train(model, optimizer, range(2)) and optimizer.state_dict())
    resumed = front.AdaTrack(model.requires_grad_(True).parameters())
    resumed.load_state_dict(checkpoint)
    train(model, resumed, [2])
    assert [int(resumed.state[p]["step"]) for p in model.parameters()] == [1, 1, 3, 3]


@pytest.mark.parametrize("ours", [front.Adam, front.AdamW])
@pytest.mark.parametrize("theirs", [torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.parametrize("options", [{}, {"amsgrad": True, "fused": True, "maximize": True}])
def test_torchs_adam_continues(ours, theirs, options):
    model = small_model()
    optimizer = theirs(model.parameters(), 0.01, (0.8, 0.9), weight_decay=0.1, **options)
    twin = copy.deepcopy(train(model, optimizer, range(3)))
    resumed = ours(twin.parameters())
    resumed.load_state_dict(saved_and_loaded(optimizer.state_dict()))
    assert_same_change(
        flat(train(twin, resumed, range(4))), flat(train(model, optimizer, range(4))), flat(small_model()).numpy()
    )


@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.9, 0.999, 0.9)])
def test_torchs_adam_continues_under_adatrack(betas):
    param = nn.Parameter(torch.zeros(1, dtype=torch.float64))
    optimizer = torch.optim.AdamW([param], 0.1, weight_decay=0)
    for g in (1, -2):
        step(optimizer, lambda g=g: g * param.sum())
    resumed, start = front.AdaTrack([param], betas=betas), param.item()
    resumed.load_state_dict(optimizer.state_dict())
    step(resumed, lambda: 3 * param.sum())
    assert param.item() - start == pytest.approx(0.7980524138 - 0.9471366693, abs=1e-9)  # AdaTrack's own third step


def test_half_precision_adam_state_is_widened_and_other_optimizers_are_refused():
    model = small_model(torch.bfloat16)
    ours = front.AdaTrack(model.parameters())
    for theirs, message in (
        (torch.optim.RAdam(model.parameters()), "is of RAdam"),
        (torch.optim.Adam(model.parameters(), amsgrad=True), "amsgrad"),
    ):
        with pytest.raises(ValueError, match=message):
            ours.load_state_dict(theirs.state_dict())
    theirs = torch.optim.Adam(model.parameters())
    train(model, theirs, range(2))
    ours.load_state_dict(theirs.state_dict())
    train(model, ours, [2])
    assert (ours.state[model[0].weight]["exp_avg_sq"].dtype, ours.state[model[0].weight]["step"]) == (torch.float32, 3)


@rules_that(lambda rule: not isinstance(rule, to.DSGT))
@pytest.mark.parametrize("library", installed_libraries(), ids=lambda library: library.name)
def test_a_run_goes_on_in_another_library_and_comes_back(rule, library):
    model, optimizer = started(rule)

    def gradient(params):
        probe = small_model()
        probe.load_state_dict(to.convert(params, torch.zeros(1)))
        loss_of(probe, 3).backward()
        return to.convert({name: p.grad for name, p in probe.named_parameters()}, library.like)

    with library.precision("float64"):
        rule, state, params = optimizer.to_functional()
        state, params = to.convert(state, library.like), to.convert(params, library.like)
        grads = (
            to.Paired(gradient(params), gradient(rule.anchor(state, params)))
            if rule.second_gradient
            else gradient(params)
        )
        twin, returned = started(rule, steps=0, seed=1)
        returned.from_functional(*rule.step(state, params, grads))
    assert_same_change(
        flat(train(twin, returned, [4])), flat(train(model, optimizer, [3, 4])), flat(small_model()).numpy()
    )


def test_a_covariance_survives_another_order_of_leaves():
    params = {
        name: nn.Parameter(torch.tensor(x)) for name, x in zip("za", problem.split(problem.X0).values(), strict=True)
    }
    optimizer = front.Bayes(params.items(), 0.1, smoothness=3, covariance=COVARIANCE)
    for _ in range(3):
        rule, state, before = optimizer.to_functional()
        step(optimizer, lambda: sum(p.pow(3).sum() for p in params.values()))
    _, after = rule.step(state, before, {name: p.grad for name, p in params.items()})
    for name, param in params.items():
        assert_same_change(values(after[name]), values(param), values(before[name]))


def test_the_functional_state_is_checked_both_ways():
    model, optimizer = started(to.AdaTrack())
    _, state, params = optimizer.to_functional()
    train(model, optimizer, [3])
    before = everything(model, optimizer)
    with pytest.raises(ValueError, match=r"state\['v/2.weight'\] has shape"):
        optimizer.from_functional({**state, "v/2.weight": np.zeros(5)}, params)
    with pytest.raises(ValueError, match=r"params\['2.weight'\]"):
        optimizer.from_functional(state, {**params, "2.weight": np.zeros(5)})
    assert everything(model, optimizer) == before
    step(optimizer, model[0].bias.sum)
    with pytest.raises(ValueError, match=r"params\['0.weight'\] has 4 and params\['0.bias'\] has 5"):
        optimizer.to_functional()


@with_query_point
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_switching_modes_changes_no_bit(rule, dtype):
    model, optimizer = started(rule, dtype, steps=0)
    for t in range(5):
        train(model, optimizer, [t])
        rule, state, params = optimizer.to_functional()
        optimizer.eval().eval()
        assert bits(dict(model.state_dict())) == bits(rule.eval_params(state, params))
        assert bits(dict(model.state_dict())) != bits(params) or t == 0
        with pytest.raises(RuntimeError, match=r"eval mode: call train\(\)"):
            optimizer.step()
        optimizer.train().train()
    assert everything(model, optimizer) == everything(*started(rule, dtype, steps=5))


@with_query_point
@pytest.mark.parametrize("saved_in", ["train", "eval"])
@pytest.mark.parametrize("loaded_in", ["train", "eval"])
def test_a_checkpoint_of_either_mode_resumes(rule, saved_in, loaded_in):
    model, optimizer = started(rule)
    weights, checkpoint = saved_and_loaded((getattr(optimizer, saved_in)().state_dict(), model.state_dict()))[::-1]
    twin, resumed = started(rule, steps=2, seed=1)
    getattr(resumed, loaded_in)().load_state_dict(checkpoint)
    twin.load_state_dict(weights)
    assert everything(train(twin, resumed.train(), [3, 4]), resumed) == everything(*started(rule, steps=5))


@with_query_point
def test_an_edit_in_eval_mode_stands(rule):
    model, optimizer = started(rule)
    optimizer.eval()
    model[0].bias.detach().fill_(5)
    optimizer.train().eval()
    assert values(model[0].bias) == pytest.approx(5, abs=1e-14)


def test_it_loads_its_own_checkpoint_after_changes_in_mid_run():
    model = small_model()
    model[2].bias.requires_grad_(False)
    igt, adam = front.IGT(model[2].parameters(), 0.1), front.Adam(model.parameters(), amsgrad=True)
    train(train(model, adam, [0]), igt, [0])
    igt.eval().add_param_group({"params": model[0].parameters()})
    model.requires_grad_(True)
    adam.param_groups[0]["amsgrad"] = False
    for optimizer in (igt, adam):
        optimizer.load_state_dict(saved_and_loaded(optimizer.state_dict()))
        train(model, optimizer.train(), [1])
        assert optimizer.state[model[2].weight]["step"] == 2


def test_unstepped_sgd_with_dampening_goes_to_torchs_and_back():
    model, twin = small_model(), small_model()
    options = {"lr": 0.1, "momentum": 0.9, "dampening": 0.5}
    ours, theirs = front.SGD(model.parameters(), **options), torch.optim.SGD(model.parameters())
    theirs.load_state_dict(saved_and_loaded(ours.state_dict()))
    ours.load_state_dict(saved_and_loaded(ours.state_dict()))
    train(model, theirs, range(2))
    ours.load_state_dict(saved_and_loaded(theirs.state_dict()))
    expected = flat(train(twin, torch.optim.SGD(twin.parameters(), **options), range(4)))
    assert_same_change(flat(train(model, ours, [2, 3])), expected, flat(small_model()).numpy())
    template = get_optimizer_state_dict(model, front.SGD(model.parameters(), **options))
    assert template["state"]["0.weight"].keys() == {"step", "momentum_buffer"}
