"""torch's own table of optimizer cases, with its classes as the control."""

import copy
import re
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.testing._internal.common_optimizers import _get_optim_inputs_including_global_cliquey_kwargs, optim_db

import trackopt.torch as front
from tests.torch_front.common import flat, saved_and_loaded, small_model, train

ENTRIES = [entry for entry in optim_db if hasattr(front, entry.optim_cls.__name__)]
REAL_ONLY = ("Adafactor", "Muon")
CASES = [
    pytest.param(entry.optim_cls, case.kwargs, id=f"{entry.optim_cls.__name__}-{case.desc}")
    for entry in ENTRIES
    for case in _get_optim_inputs_including_global_cliquey_kwargs("cpu", torch.float32, entry)
]
ERRORS = [
    pytest.param(entry.optim_cls, case, id=f"{entry.optim_cls.__name__}-{case.optimizer_error_input.desc}")
    for entry in ENTRIES
    for case in entry.optim_error_inputs_func(device="cpu", dtype=torch.float32)
]
# The manual lists these differences: torch's limits on tensors as hyperparameters, and Muon's on convolutions.
ONLY_TORCH_REFUSES = "as a Tensor is not supported|both floats or both Tensors|only supports 2D"


def ours(kind):
    return getattr(front, kind.__name__)


@pytest.fixture(autouse=True)
def _muon_in_full_precision(monkeypatch):
    """torch's Muon casts with `bfloat16()`, or in later releases with `to(dtype=torch.bfloat16)`."""
    to = torch.Tensor.to

    def keeping_precision(tensor, *arguments, **options):
        return tensor.clone() if options.get("dtype") is torch.bfloat16 else to(tensor, *arguments, **options)

    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    monkeypatch.setattr(torch.Tensor, "to", keeping_precision)


def optimizer_of(model, kind, **options):
    return kind(model.parameters(), **options, **{"ns_dtype": None} if kind is front.Muon else {})


def made(kind, options, dtype=torch.float32):
    model = small_model(dtype, bias=kind.__name__ != "Muon")
    return model, optimizer_of(model, kind, **copy.deepcopy(options))


def assert_same_move(model, other, dtype=torch.float32):
    start = flat(small_model(dtype, bias=model[0].bias is not None))
    move = flat(other) - start
    torch.testing.assert_close(flat(model) - start, move, rtol=0, atol=1e-4 * float(move.abs().max()) + 2e-7)


def test_the_table_has_our_classes():
    assert {"SGD", "Adagrad", "RMSprop", "Adadelta", "Adam", "AdamW", "RAdam", "Adafactor"} <= {
        e.optim_cls.__name__ for e in ENTRIES
    }


@pytest.mark.filterwarnings("ignore:Complex modules")
@pytest.mark.parametrize(("kind", "options"), CASES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_the_same_run_and_state(kind, options, dtype):
    if options.get("differentiable"):
        with pytest.raises(ValueError, match="differentiable must be False"):
            made(ours(kind), options)
        return
    if dtype.is_complex and kind.__name__ in REAL_ONLY:
        with pytest.raises(ValueError, match="it is complex"):
            made(ours(kind), options, dtype)
        return
    control = {**options, "fused": False} if dtype.is_complex and options.get("fused") else options
    (model, optimizer), (twin, theirs) = made(ours(kind), options, dtype), made(kind, control, dtype)
    assert_same_move(train(model, optimizer, range(7)), train(twin, theirs, range(7)), dtype)
    assert theirs.param_groups[0].keys() <= optimizer.param_groups[0].keys()
    for param, other in zip(model.parameters(), twin.parameters(), strict=True):
        assert {key for key, value in optimizer.state[param].items() if value.numel()} == {"step", *theirs.state[other]}
        for key, value in theirs.state[other].items():
            torch.testing.assert_close(optimizer.state[param][key], value, check_dtype=key != "step")


@pytest.mark.parametrize(("kind", "options"), [case for case in CASES if not case.values[1].get("differentiable")])
@pytest.mark.parametrize("first", [0, 1], ids=["from ours", "from torch's"])
def test_a_checkpoint_goes_there_and_back(kind, options, first):
    (model, optimizer), (twin, theirs) = made((ours(kind), kind)[first], options), made(kind, options)
    for leg in range(3):
        train(model, optimizer, range(3 * leg, 3 * leg + 3))
        checkpoint, optimizer = optimizer.state_dict(), optimizer_of(model, (kind, ours(kind))[(first + leg) % 2])
        optimizer.load_state_dict(saved_and_loaded(checkpoint))
    assert_same_move(model, train(twin, theirs, range(9)))


@pytest.mark.parametrize(("kind", "case"), ERRORS)
def test_the_same_errors(kind, case):
    given = case.optimizer_error_input
    for each in (kind, ours(kind)):
        params = [nn.Parameter(torch.ones(1, 1))] if given.params is None else copy.deepcopy(given.params)
        expected = (pytest.warns if issubclass(case.error_type, Warning) else pytest.raises)(case.error_type)
        if each is not kind and re.search(ONLY_TORCH_REFUSES, case.error_regex):
            expected = nullcontext()
        elif each is not kind and "complex parameters" in case.error_regex:
            expected = pytest.raises(ValueError, match="it is complex")
        with expected:
            optimizer = each(params, **given.kwargs)
            if "complex parameters" in case.error_regex:
                optimizer.step()
