"""Compact state of a `channels_last` weight has its blocks in the order of the weight's memory."""

import copy
import pickle
from pathlib import Path

import pytest
import torch

import trackopt.torch

# Release 0.2 saved this weight, its compact AdamW's state_dict, and the pickled optimizer, after four steps.
OLD = Path(__file__).parents[1] / "data" / "channels-last-format-2.pt"
SHAPE, LAST = (8, 16, 3, 3), torch.channels_last


def drawn(seed):
    """The channels differ much in size, so that a block of the wrong order would lose values."""
    sizes = 10 ** torch.linspace(-5, 0, 16)[:, None, None]
    return (torch.randn(SHAPE, generator=torch.Generator().manual_seed(seed)) * sizes).bfloat16()


def optimizer_of(weight):
    return trackopt.torch.AdamW([torch.nn.Parameter(weight)], lr=0.01, compact=True)


def stepped(optimizer, seeds, arranged=lambda x: x.contiguous(memory_format=LAST)):
    (weight,) = optimizer.param_groups[0]["params"]
    for seed in seeds:
        weight.grad = arranged(drawn(seed))
        optimizer.step()
    return weight.detach()


def values(optimizer):
    return optimizer.state_dict()["state"][0]


def assert_steps_alike(optimizer, contiguous):
    """In the channels that are within a thousandth of the largest, whose codes are exact in blocks of either order."""
    ours, expected = stepped(optimizer, [9]), stepped(contiguous, [9], torch.Tensor.contiguous)
    torch.testing.assert_close(ours[:, 6:], expected[:, 6:])


def test_it_is_the_contiguous_step_of_the_same_memory():
    def as_in_memory(x):
        return x.permute(0, 2, 3, 1).contiguous()

    ours = stepped(optimizer_of(drawn(0).contiguous(memory_format=LAST)), range(1, 5))
    assert ours.is_contiguous(memory_format=LAST)
    assert torch.equal(as_in_memory(ours), stepped(optimizer_of(as_in_memory(drawn(0))), range(1, 5), as_in_memory))


@pytest.mark.parametrize("by", ["state_dict", "pickle", "functional"])
def test_a_resumed_run_has_the_same_bits(by):
    optimizer = optimizer_of(drawn(0).contiguous(memory_format=LAST))
    resumed = optimizer_of(stepped(optimizer, range(1, 4)).clone())
    if by == "functional":
        resumed.from_functional(optimizer.to_functional().state)
    else:
        resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    if by == "pickle":
        resumed = pickle.loads(pickle.dumps(optimizer))
    assert torch.equal(stepped(resumed, range(4, 7)), stepped(optimizer, range(4, 7)))


@pytest.mark.parametrize("by", ["state_dict", "pickle"])
def test_state_of_format_2_keeps_its_values(by):
    saved = torch.load(OLD)
    optimizer = optimizer_of(saved["weight"].clone())
    optimizer.load_state_dict(copy.deepcopy(saved["state_dict"]))
    if by == "pickle":
        optimizer = pickle.loads(saved["pickle"].numpy().tobytes())
    torch.testing.assert_close(values(optimizer), saved["state_dict"]["state"][0], rtol=0, atol=0)
    control = optimizer_of(saved["weight"].contiguous())
    control.load_state_dict(saved["state_dict"])
    assert_steps_alike(optimizer, control)


def test_the_layout_may_change_between_steps():
    changed, control = optimizer_of(drawn(0)), optimizer_of(drawn(0))
    stepped(control, range(1, 4), torch.Tensor.contiguous)
    weight = stepped(changed, range(1, 4), torch.Tensor.contiguous)
    changed.param_groups[0]["params"][0].data = weight.contiguous(memory_format=LAST)
    torch.testing.assert_close(values(changed), values(control), rtol=0, atol=0)
    assert_steps_alike(changed, control)


def test_a_functional_state_with_blocks_of_the_other_order_keeps_its_values():
    optimizer, control = optimizer_of(drawn(0).contiguous(memory_format=LAST)), optimizer_of(drawn(0))
    stepped(optimizer, range(5, 8))
    stepped(control, range(1, 4), torch.Tensor.contiguous)
    _, state, params = control.to_functional()
    optimizer.from_functional(state, params)
    torch.testing.assert_close(values(optimizer), values(control), rtol=0, atol=0)
    assert_steps_alike(optimizer, control)
