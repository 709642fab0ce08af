"""What people and their tools do to an optimizer, with torch's own as the control."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
import pytorch_optimizer
import torch
import torch.distributed.checkpoint as dcp
from omegaconf import OmegaConf
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict

import trackopt as to
import trackopt.torch as front
from tests.support import user_rules
from tests.support.backend import assert_same_change, bits
from tests.torch_front.common import every_rule, flat, rules_that, saved_and_loaded, small_model, started, step, train

START = flat(small_model()).numpy()
DATA = Path(__file__).parents[1] / "data"


def assert_as_torch(run, name="AdamW"):
    assert_same_change(flat(run(getattr(front, name))), flat(run(getattr(torch.optim, name))), START)


@pytest.mark.parametrize("damage", [{"lr": -1.0}, {"lr": None}, {"betas": (2, 2)}, {"amsgrad": True}, {"eps": "1e-8"}])
def test_saving_never_fails(damage):
    model, optimizer = started(to.Adam())
    optimizer.param_groups[0].update(damage)
    assert bits(saved_and_loaded(optimizer.state_dict())["state"][0]) == bits(optimizer.state[model[0].weight])
    with pytest.raises((TypeError, ValueError)):
        optimizer.step()


@every_rule
@pytest.mark.parametrize("change", ["replaced", "resized", "frozen"])
@pytest.mark.slow
def test_state_that_was_never_stepped_follows_its_parameter(rule, change):
    model, other = small_model(), nn.Sequential(nn.Linear(3, 7), nn.Linear(7, 1))
    optimizer = front.Optimizer((other if change == "replaced" else model).parameters(), rule)
    if change == "replaced":
        optimizer.param_groups[0]["params"] = list(model.parameters())
    elif change == "resized":
        weight, model[0].weight.data = model[0].weight.data, torch.ones(9, 9)
        optimizer.load_state_dict(optimizer.state_dict())
        model[0].weight.data = weight
    else:
        model.requires_grad_(False)
        assert not optimizer.state_dict()["state"] and not optimizer.state
        model.requires_grad_(True)
    optimizer.load_state_dict(saved_and_loaded(optimizer.state_dict()))
    assert set(optimizer.state) == set(model.parameters())
    assert torch.equal(flat(train(model, optimizer, range(3))), flat(started(rule)[0]))


def test_a_group_that_was_removed_is_not_saved():
    model = small_model()
    optimizer = front.Adam([{"params": model[i].parameters()} for i in (0, 2)])
    train(model, optimizer, [0])
    optimizer.param_groups.pop(0)
    assert len(optimizer.state_dict()["state"]) == 2


@pytest.mark.parametrize("guarded", [False, True])
def test_tools_reset_and_grow_the_moments_by_torchs_names(guarded):
    def run(kind):
        model = small_model()
        optimizer = (
            front.Guarded(model.parameters(), to.AdamW())
            if guarded and kind is front.AdamW
            else kind(model.parameters())
        )
        train(model, optimizer, range(2))
        optimizer.state[model[0].weight]["exp_avg"] = torch.zeros_like(model[0].weight)
        optimizer.state[model[0].bias]["exp_avg_sq"].mul_(4)
        # As Gaussian splatting does: a new parameter takes over the old one's entry.
        entry, model[2].bias = optimizer.state.pop(model[2].bias), nn.Parameter(model[2].bias.detach().clone())
        optimizer.param_groups[0]["params"][3], optimizer.state[model[2].bias] = model[2].bias, entry
        return train(model, optimizer, range(2))

    assert_as_torch(run)


@pytest.mark.parametrize(("ours", "theirs"), [(front.AdaTrack, torch.optim.Adam), (front.RAT, torch.optim.RAdam)])
def test_the_papers_rules_are_no_one_way_door(ours, theirs):
    model = small_model(torch.float32)
    model[0].bias.requires_grad_(False)
    optimizer = theirs(model.parameters())
    for t, kind in enumerate((ours, theirs, ours)):
        train(model, optimizer, [t])
        checkpoint, moments = saved_and_loaded(optimizer.state_dict()), bits(optimizer.state[model[2].bias]["exp_avg"])
        optimizer = kind(model.requires_grad_(True).parameters()) if t else kind(model.parameters())
        optimizer.load_state_dict(checkpoint)
        assert bits(optimizer.state[model[2].bias]["exp_avg"]) == moments
    assert [int(optimizer.state[p]["step"]) for p in model.parameters()] == [3, 1, 3, 3]


def test_a_guard_may_join_or_leave_a_run():
    model = small_model()
    optimizer = torch.optim.AdamW(model.parameters())
    for t, heir in enumerate((front.Guarded(model.parameters(), to.AdamW(), 1e9), front.AdamW(model.parameters()))):
        train(model, optimizer, [t])
        heir.load_state_dict(optimizer.state_dict())
        optimizer = heir
    assert_same_change(flat(train(model, optimizer, [2])), flat(started(to.AdamW())[0]), START)


@pytest.mark.parametrize("other", ["NAdam", "Adamax", "RMSprop", "Rprop", "ASGD", "Adafactor"])
@pytest.mark.parametrize("kind", [front.Adam, front.RAdam, front.SGD, front.Adadelta])
def test_another_class_is_not_taken_for_ours(other, kind):
    model = small_model()
    with pytest.raises(ValueError, match="cannot continue"):
        kind(model.parameters()).load_state_dict(getattr(torch.optim, other)(model.parameters()).state_dict())


def test_values_from_a_config_are_saved_as_plain_numbers():
    config = OmegaConf.create({"betas": [0.8, 0.9], "weight_decay": 0})

    def run(kind):
        model = small_model()
        groups = [
            {"params": model[0].parameters(), **config},
            {"params": model[2].parameters(), "eps": np.float32(0.5)},
        ]
        optimizer = kind(groups, lr=torch.full((1, 1), 0.125), **config, foreach=False, capturable=False)
        if kind is front.AdamW:
            saved = saved_and_loaded(optimizer.state_dict())["param_groups"]
            assert [(type(g["lr"]), type(g["eps"]), g["betas"]) for g in saved] == [(float, float, (0.8, 0.9))] * 2
        return train(model, optimizer, range(3))

    assert_same_change(flat(run(front.AdamW)), flat(run(torch.optim.AdamW)), START, 1e-6)


def test_tensors_that_change_in_place_act_under_the_generic_class():
    def run(make):
        model, (lr, *betas) = small_model(), [torch.tensor(value, dtype=torch.float64) for value in (0.1, 0.9, 0.5)]
        optimizer = make(model.parameters(), lr, tuple(betas))
        for t in range(3):
            train(model, optimizer, [t])
            lr /= 2
            betas[0] -= 0.1
        return flat(model)

    assert_same_change(run(lambda params, *given: front.Guarded(params, to.Adam(*given))), run(torch.optim.Adam), START)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_what_others_keep_in_our_state_is_kept(dtype):
    model, optimizer = started(to.AdaTrack(), dtype, steps=0)
    optimizer.state.clear()
    optimizer.state[model[0].weight].update(
        slow=model[0].weight.detach().clone(), notes={"seen": 3}, mask=torch.ones(2).bool()
    )
    optimizer.state["global"], optimizer.param_groups[0]["name"] = {"calls": 1}, "body"
    train(model, optimizer, range(2))
    twin, resumed = started(to.AdaTrack(), dtype, steps=0)
    resumed.load_state_dict(saved_and_loaded(optimizer.state_dict()))
    assert bits({**resumed.state[twin[0].weight], "notes": None}) == bits(
        {**optimizer.state[model[0].weight], "notes": None}
    )
    kept = resumed.state[twin[0].weight]["notes"], resumed.state["global"], resumed.param_groups[0]["name"]
    assert kept == ({"seen": 3}, {"calls": 1}, "body")


def test_lookahead_resumes():
    def run(kind):
        model = small_model()
        for times in (range(3), range(3, 8)):
            optimizer = pytorch_optimizer.Lookahead(kind(model.parameters()), k=2, pullback_momentum="none")
            if times[0]:
                optimizer.load_state_dict(saved)  # noqa: F821
            train(model, optimizer, times)
            saved = optimizer.state_dict()  # noqa: F841
        return model

    assert_as_torch(run)


def hogwild(param, optimizer):
    for _ in range(2):
        step(optimizer, param.sum)


@pytest.mark.parametrize("name", ["Adam", "Adagrad"])
def test_processes_share_a_count_in_shared_memory(name):
    def run(kind):
        param = nn.Parameter(torch.zeros(1).share_memory_())
        optimizer = kind([param], 0.5)
        step(optimizer, param.sum)
        for value in optimizer.state[param].values():
            value.share_memory_()
        for _ in range(2):
            worker = torch.multiprocessing.get_context("fork").Process(target=hogwild, args=(param, optimizer))
            worker.start()
            worker.join(60)
        return param.item(), optimizer.state[param]["step"].item()

    assert run(getattr(front, name)) == pytest.approx(run(getattr(torch.optim, name)))


@rules_that(lambda rule: not hasattr(rule, "weight_decay") and rule._name() != "STORM" and "AdamW" not in rule._name())
def test_a_groups_weight_decay_acts_under_every_rule(rule):
    def run(in_group):
        param = nn.Parameter(torch.tensor([1.0, -2.0], dtype=torch.float64))
        optimizer = front.Optimizer([{"params": [param], "weight_decay": 0.5 * in_group}], rule)
        for _ in range(4):
            step(optimizer, lambda: param.sin().sum() + (not in_group) * param.square().sum() / 4)
        return param.detach()

    assert_same_change(run(True), run(False), np.array([1, -2]))


def test_a_groups_maximize_acts_too():
    param = nn.Parameter(torch.zeros(1))
    step(front.Optimizer([{"params": [param], "maximize": True}], user_rules.Lion(1.0)), param.sum)
    assert param == 1


@pytest.mark.parametrize(
    ("saved", "ours"), [("module.", ""), ("", "_orig_mod."), ("module._orig_mod.", "_orig_mod."), ("net.", "model.")]
)
def test_names_match_whatever_wraps_the_model(saved, ours):
    model = small_model()
    optimizer = front.Adam([(saved + name, p) for name, p in model.named_parameters()])
    other = front.Adam([(ours + name, p) for name, p in model.named_parameters()][::-1])
    other.load_state_dict(train(model, optimizer, [0]) and optimizer.state_dict())
    assert all(bits(other.state[p]) == bits(optimizer.state[p]) for p in model.parameters())
    unnamed = front.Adam(model.parameters())
    unnamed.load_state_dict(optimizer.state_dict())
    assert unnamed.state_dict()["param_groups"][0]["param_names"] == optimizer.param_groups[0]["param_names"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("flatten", [False, True])
def test_distributed_checkpoints_in_one_process(tmp_path, flatten):
    options, (model, optimizer) = StateDictOptions(flatten_optimizer_state_dict=flatten), started(to.AdaTrack())
    dcp.save({"optimizer": get_optimizer_state_dict(model, optimizer, options=options)}, checkpoint_id=tmp_path)
    twin = copy.deepcopy(model)
    twin.zero_grad()
    resumed = front.AdaTrack(twin.named_parameters())
    loaded = {"optimizer": get_optimizer_state_dict(twin, resumed, options=options)}
    dcp.load(loaded, checkpoint_id=tmp_path)
    set_optimizer_state_dict(twin, resumed, loaded["optimizer"], options=options)
    assert torch.equal(flat(train(twin, resumed, [3])), flat(train(model, optimizer, [3])))


@pytest.mark.filterwarnings("ignore")
def test_format_1_opens_from_a_distributed_checkpoint_and_a_pickle(tmp_path):
    """Both are never rewritten. They have AdaTrack's run after three steps."""
    expected = flat(started(to.AdaTrack(), steps=5)[0])
    model, optimizer = pickle.loads((DATA / "torch-format-1.pickle").read_bytes())
    weights = copy.deepcopy(model.state_dict())
    assert_same_change(flat(train(model, optimizer, [3, 4])), expected, START)
    model.load_state_dict(weights)
    dcp_to_torch_save(DATA / "dcp-format-1", tmp_path / "whole.pt")
    optimizer = front.AdaTrack(model.parameters())
    set_optimizer_state_dict(model, optimizer, torch.load(tmp_path / "whole.pt")["optimizer"])
    assert_same_change(flat(train(model, optimizer, [3, 4])), expected, START)


def test_the_callers_dicts_are_the_groups():
    def run(kind):
        model = small_model()
        groups, late = [{"params": model[0].parameters()}], {"params": model[2].parameters()}
        kind(groups)
        optimizer = kind(groups)
        optimizer.add_param_group(late)
        groups[0]["lr"], late["lr"] = 0.1, late["lr"] / 2
        return train(model, optimizer, range(2))

    assert_as_torch(run)


def test_an_optimizer_made_of_anothers_groups_resumes():
    model, optimizer = started(to.IGT(0.1))
    optimizer = front.SGD(optimizer.param_groups)
    optimizer.load_state_dict(optimizer.state_dict())
    assert "training" not in optimizer.param_groups[0]
    assert not torch.equal(flat(model), flat(train(model, optimizer, [0])))


def test_entries_can_be_started_afresh():
    model, optimizer = started(to.AdamW())
    checkpoint = optimizer.state_dict()
    for state, counts in (({**checkpoint["state"], 3: {}}, [3, 3, 3, 0]), ({}, [0] * 4)):
        optimizer.load_state_dict({**checkpoint, "state": state})
        assert [optimizer.state[p]["step"] for p in model.parameters()] == counts


def test_a_rule_in_the_place_of_an_optimizer_says_which_to_take():
    model = torch.nn.Linear(2, 2)
    for given in (model, model.parameters()):
        with pytest.raises(TypeError, match=r"use trackopt\.torch\.NAT"):
            to.NAT(given)
    with pytest.raises(TypeError, match=r"not a torch optimizer\. Wrap the rule first"):
        to.Averaged(front.Adam(model))
