"""A small model, and one way to step every kind of optimizer."""

import copy
import io

import pytest
import torch
from torch import nn

import trackopt as to
import trackopt.torch
from tests.support import user_rules
from tests.support.backend import bits
from trackopt.testing._catalogue import catalogue

RULES = {
    name: rule
    for name, (rule, params) in catalogue().items()
    if params is None and rule.second_gradient != "table" and name != "Routed"
}
RULES |= {
    "SARAH(AdaTrack)": to.SARAH(rule=to.AdaTrack(0.01)),
    "MARS, exact": to.MARS(exact=True),
    "DSGT, alone": to.DSGT(0.01, torch.clone),
    "SOAP": to.SOAP(0.01, precondition_frequency=2),
    "Orthogonal": user_rules.Orthogonal(),
    "Averaged(Guarded(SVRG))": to.Averaged(to.Guarded(to.SVRG(0.01))),
    "Centred": user_rules.Centred(),
}
every_rule = pytest.mark.parametrize("rule", RULES.values(), ids=RULES)


def rules_that(condition):
    chosen = {name: rule for name, rule in RULES.items() if condition(rule)}
    return pytest.mark.parametrize("rule", chosen.values(), ids=chosen)


def small_model(dtype=torch.float64, seed=0, bias=True):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 5, bias), nn.Tanh(), nn.Linear(5, 2, bias)).to(dtype)


def loss_of(model, t):
    """The loss of batch `t`."""
    dtype = next(model.parameters()).dtype
    batch = torch.randn(8, 6, generator=torch.Generator().manual_seed(t)).to(dtype)
    return (model(batch[:, :4]) - batch[:, 4:]).abs().square().mean()


def step(optimizer, loss):
    """One step on `loss()`, after a first refresh if the rule needs one."""

    def closure():
        optimizer.zero_grad()
        value = loss()
        value.backward()
        return value

    if not all(group.get("refreshed", True) for group in optimizer.param_groups):
        optimizer.refresh(closure)
    return optimizer.step(closure)


def train(model, optimizer, times):
    for t in times:
        step(optimizer, lambda t=t: loss_of(model, t))
    return model


def started(rule, dtype=torch.float64, steps=3, seed=0):
    model = small_model(dtype, seed)
    optimizer = trackopt.torch.Optimizer(model.named_parameters(), rule)
    return train(model, optimizer, range(steps)), optimizer


def flat(model):
    return torch.cat([p.detach().reshape(-1) for p in model.parameters()])


def everything(model, optimizer):
    """All that a refused call must leave as it was."""
    groups = [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]
    return bits([dict(model.state_dict()), [optimizer.state.get(p) for p in model.parameters()]]), copy.deepcopy(groups)


def saved_and_loaded(checkpoint):
    file = io.BytesIO()
    torch.save(checkpoint, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)
