"""`compact=True` and `step_in_backward`."""

import copy
import sys
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.checkpoint import checkpoint

import trackopt as to
import trackopt.torch as front
from tests.engine.test_kernels import in_a_new_process
from tests.support.backend import assert_same_change, bits, exact, values
from tests.torch_front.common import RULES, everything, flat, loss_of, saved_and_loaded, small_model, step, train


def wide_model(dtype, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 301), nn.Tanh(), nn.Linear(301, 2)).to(dtype)


def run(dtype=torch.bfloat16, steps=4, kind=front.AdamW, **options):
    model = wide_model(dtype)
    optimizer = kind(model.parameters(), **options)
    return train(model, optimizer, range(steps)), optimizer


def dtypes(optimizer, param):
    return {key: value.dtype for key, value in optimizer.state[param].items() if value.ndim}


@pytest.mark.filterwarnings("ignore:Complex modules", "ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.complex64])
def test_a_compact_checkpoint_resumes_bit_for_bit(dtype):
    model, optimizer = run(dtype, compact=True)
    assert (optimizer.backend(), dtypes(optimizer, model[0].weight)["exp_avg_sq"]) == ("llvm", torch.uint8)
    saved, other = saved_and_loaded(optimizer.state_dict()), wide_model(dtype, 1)
    resumed = front.AdamW(other.parameters(), compact=True)
    resumed.load_state_dict(saved)
    other.load_state_dict(model.state_dict())
    assert torch.equal(flat(train(other, resumed, range(4, 8))), flat(train(model, optimizer, range(4, 8))))
    if not dtype.is_complex:
        assert {(a.dtype, a.shape) for a in saved["state"][0].values() if a.ndim} == {(torch.bfloat16, (301, 4))}


def test_every_way_to_ask_is_the_functional_rule():
    kinds = (
        lambda params: front.AdamW(params, compact=True),
        lambda params: front.AdamW([{"params": params, "compact": True}]),
        lambda params: front.Compact(params, to.AdamW()),
        lambda params: front.Routed(params, {0: to.AdamW()}, lambda path, x: 0, compact=True),
    )
    runs = [run(kind=kind) for kind in kinds]
    assert all(torch.equal(flat(model), flat(runs[0][0])) for model, _ in runs)
    (model, optimizer), (rule, state, params) = runs[0], runs[0][1].to_functional()
    train(model, optimizer, [4])
    state, params = rule.step(state, params, [p.grad for p in model.parameters()])
    assert bits([state, params]) == bits(list(optimizer.to_functional()[1:]))
    runs[1][1].from_functional(state, params)
    assert everything(*runs[1])[0] == everything(model, optimizer)[0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("other", [front.AdamW, torch.optim.AdamW])
def test_checkpoints_move_between_compact_and_exact(dtype, other):
    model, optimizer = run(dtype, compact=True)
    before, exact_one = bits(optimizer.state_dict()["state"]), other(model.parameters())
    exact_one.load_state_dict(optimizer.state_dict())
    assert dtypes(exact_one, model[0].weight)["exp_avg"].is_floating_point
    again = front.AdamW(model.parameters(), compact=True)
    again.load_state_dict(exact_one.state_dict())
    if other is front.AdamW or dtype == torch.float32:
        assert bits(again.state_dict()["state"]) == before
    assert dtypes(again, model[0].weight) == dtypes(optimizer, model[0].weight)
    assert torch.isfinite(flat(train(train(model, exact_one, [4]), again, [5]))).all()


def test_storage_follows_the_group_a_cast_and_a_new_option():
    model, optimizer = run(torch.float32, kind=front.SGD, lr=0.01)
    weight, group = model[0].weight, optimizer.param_groups[0]
    for change, expected in (
        (lambda: group.update(compact=True), {}),
        (lambda: group.update(momentum=0.9), {"momentum_buffer": torch.int8, "momentum_buffer:exponent": torch.uint8}),
        (
            model.bfloat16,
            {"momentum_buffer": torch.int8, "momentum_buffer:exponent": torch.uint8, "residual": torch.int8},
        ),
        (lambda: group.update(compact=False), {"momentum_buffer": torch.float32, "residual": torch.int16}),
    ):
        change()
        train(model, optimizer, range(3))
        assert dtypes(optimizer, weight) == expected


def test_channels_last_changes_no_bit_of_exact_state():
    ends = []
    for layout in (torch.contiguous_format, torch.channels_last):
        torch.manual_seed(0)
        param = nn.Parameter(torch.randn(90, 85, 3, 3).bfloat16().to(memory_format=layout))
        optimizer = front.Adam([param])
        for _ in range(3):
            param.grad = param.detach().square()
            optimizer.step()
        ends.append(bits([param.detach(), optimizer.state[param]]))
    assert ends[0] == ends[1]


@pytest.mark.parametrize("weights_first", [False, True])
def test_a_float32_residual_of_format_1_migrates(weights_first):
    saved = torch.load(Path(__file__).parents[1] / "data" / "bfloat16-format-1.pt")
    param = nn.Parameter(saved["weights"].clone() if weights_first else torch.ones(40, 30).bfloat16())
    optimizer = front.AdaTrack([param])
    optimizer.load_state_dict(saved["optimizer"])
    optimizer.load_state_dict(saved_and_loaded(optimizer.state_dict()))
    param.data.copy_(saved["weights"])
    param.grad = saved["gradient"]
    optimizer.step()
    assert_same_change(
        exact(param, optimizer.state[param]["residual"]), values(saved["next"]), values(saved["weights"]), 0
    )
    assert set(optimizer.state[param]) == {"step", "exp_avg", "exp_avg_sq", "residual"}


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.twice, self.rare, self.last = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2)
        self.is_reentrant = False

    def forward(self, x, takes_rare=False):
        x = self.rare(x) if takes_rare else x.requires_grad_()
        for _ in range(2):
            x = checkpoint(self.twice, x, use_reentrant=self.is_reentrant).tanh()
        return self.last(x)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", RULES)
def test_stepping_in_backward_equals_stepping_after_it_or_is_refused(name):
    ends, rule = [], RULES[name]
    is_coupled = rule.second_gradient or rule.lockstep or name in ("Guarded", "DSGT, alone")
    for in_backward in (False, True)[bool(is_coupled) :]:
        model = Tied().double()
        optimizer = front.Optimizer(model.parameters(), rule)
        if is_coupled:
            before = everything(model, optimizer)
            with pytest.raises(
                RuntimeError, match=r"cannot be used, since .*(two gradients|global sums|together|at once)"
            ):
                optimizer.step_in_backward().__enter__()
            assert everything(model, optimizer) == before
            return
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, 6, cycle_momentum=False)
        for t in range(5):
            batch = torch.randn(8, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(t))
            model(batch[:4], takes_rare=t % 2).square().sum().backward()
            if in_backward:
                with optimizer.step_in_backward():
                    model(batch[4:]).square().sum().backward()
                assert all(param.grad is None for param in model.parameters())
            else:
                model(batch[4:]).square().sum().backward()
                optimizer.step()
                optimizer.zero_grad()
            schedule.step()
        ends.append(everything(model, optimizer))
    assert ends[0] == ends[1]


def test_only_one_gradient_is_alive_at_a_time():
    model, optimizer = run(steps=0, compact=True)
    control, seen = copy.deepcopy(model), []
    for param in model.parameters():
        param.register_post_accumulate_grad_hook(
            lambda own: (
                seen.append(weakref.ref(own.grad)) or seen.append(sum(p.grad is not None for p in model.parameters()))
            )
        )
    for t in range(3):
        with optimizer.step_in_backward():
            loss_of(model, t).backward()
    assert set(seen[1::2]) == {1} and not any(gradient() is not None for gradient in seen[::2])
    assert torch.equal(flat(model), flat(train(control, front.AdamW(control.parameters(), compact=True), range(3))))


def test_a_gradient_that_comes_twice_is_refused_and_the_hooks_go():
    model = Tied()
    model.is_reentrant, optimizer = True, front.Adam(model.named_parameters())
    with pytest.raises(RuntimeError, match="use_reentrant=True"), optimizer.step_in_backward():
        model(torch.ones(4)).sum().backward()
    before = flat(model)
    model(torch.ones(4)).sum().backward()
    assert torch.equal(flat(model), before)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_stepped_weight_is_never_used_to_recompute(is_reentrant):
    a, w = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1))
    loss = (checkpoint(lambda x: x * w.detach(), a, use_reentrant=is_reentrant) * w).sum()
    with pytest.raises(RuntimeError, match="has already stepped"), front.SGD([a, w], 0.5).step_in_backward():
        loss.backward()
    assert (a.item(), type(w)) == (1, nn.Parameter)


def test_what_the_block_replaces_is_refused_inside_it():
    model, optimizer = run(steps=0)
    with optimizer.step_in_backward():
        loss = loss_of(model, 0)
        loss.backward()
        assert flat(model).isfinite().all()
        with pytest.raises(RuntimeError, match="takes the place of step"):
            optimizer.step()
        with pytest.raises(RuntimeError, match="got a second gradient"):
            loss_of(model, 1).backward()
    optimizer.register_step_pre_hook(print)
    with pytest.raises(RuntimeError, match="pre-hook"):
        optimizer.step_in_backward().__enter__()


@pytest.mark.parametrize("is_late", [False, True])
def test_a_grad_scaler_is_refused(is_late):
    model = small_model()
    optimizer = front.Adam(model.parameters())
    if is_late:
        with optimizer.step_in_backward():
            loss_of(model, 0).backward()
    scaler, before = torch.amp.GradScaler("cpu"), flat(model)
    with pytest.raises(RuntimeError, match="GradScaler"), optimizer.step_in_backward():
        scaler.scale(loss_of(model, 0)).backward()
    assert torch.equal(flat(model), before)


@pytest.mark.parametrize("change", [{"weight_decay": 0.5}, {"momentum": 0.9}, {"lr": 0.5}])
def test_a_setting_that_changes_in_the_block_acts(change):
    (model, optimizer), (twin, other) = (run(torch.float32, 1, front.SGD, lr=0.1) for _ in range(2))
    optimizer.zero_grad()
    with optimizer.step_in_backward():
        optimizer.param_groups[0].update(change)
        loss_of(model, 1).backward()
        model.zero_grad()
    other.param_groups[0].update(change)
    assert everything(model, optimizer) == everything(train(twin, other, [1]), other)


@pytest.mark.parametrize(
    "call",
    [lambda o: o.eval(), lambda o: o.load_state_dict(o.state_dict()), lambda o: o.step_in_backward().__enter__()],
)
def test_what_cannot_act_in_the_block_is_refused_before_any_step(call):
    model, optimizer = run(torch.float32, 2, front.Averaged, rule=to.Adam())
    before = everything(model, optimizer)
    with pytest.raises(RuntimeError, match="inside step_in_backward"), optimizer.step_in_backward():
        call(optimizer)
        loss_of(model, 0).backward()
    assert everything(model, optimizer) == before


@pytest.mark.parametrize("clip", [nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_])
def test_clipping_in_the_block_is_refused(clip):
    model, optimizer = run(steps=0)
    with pytest.raises(RuntimeError, match="too late to clip"), optimizer.step_in_backward():
        loss_of(model, 0).backward()
        clip(model.parameters(), 1.0)


def test_a_global_pre_hook_is_refused():
    model, optimizer = run(steps=0)
    before = flat(model)
    with register_optimizer_step_pre_hook(lambda *arguments: None):
        with pytest.raises(RuntimeError, match="pre-hook"), optimizer.step_in_backward():
            loss_of(model, 0).backward()
        assert torch.equal(flat(model), before)


def test_a_backward_pass_that_fails_says_what_was_stepped():
    model, optimizer = run(steps=0)
    with pytest.raises(ZeroDivisionError, match="already stepped 2 of 4 parameters"), optimizer.step_in_backward():
        hidden = model[0](torch.ones(4).bfloat16())
        hidden.register_hook(lambda gradient: 1 / 0)
        model[2](hidden).sum().backward()


def test_the_compiler_traces_none_of_the_block():
    (model, optimizer), graphs = run(torch.float32, 0), []

    def iteration(batch):
        with optimizer.step_in_backward():
            model(batch[:, :4]).sub(batch[:, 4:]).abs().square().mean().backward()

    compiled = torch.compile(iteration, backend=lambda graph, inputs: graphs.append(graph) or graph)
    for t in range(4):
        compiled(torch.randn(8, 6, generator=torch.Generator().manual_seed(t)))
    assert len(graphs) <= 1 and torch.equal(flat(model), flat(run(torch.float32)[0]))


def test_a_torch_without_distributed(monkeypatch):
    model, optimizer = run(steps=0)
    monkeypatch.setattr(torch.distributed, "is_available", lambda: False)
    monkeypatch.delattr(torch.distributed, "is_initialized")
    with optimizer.step_in_backward():
        loss_of(model, 0).backward()
    assert optimizer.state[model[0].weight]["step"] == 1


def edited(edit, rows=64, dtype=torch.float32, compact=True):
    """A parameter whose values and moments are edited after two steps, as in pruning and densification."""
    param = nn.Parameter(torch.ones(rows, 16, dtype=dtype))
    optimizer = front.Adam([param], 0.1, compact=compact)
    for _ in range(2):
        step(optimizer, lambda: (param * torch.arange(rows)[:, None]).sum())
    entry, param.grad = optimizer.state[param], None
    entry.update({key: edit(entry[key]) for key in entry.keys() & {"exp_avg", "exp_avg_sq", "residual"}})
    param.data = edit(param.data).to(dtype) if entry["exp_avg"].shape != param.shape else param.data
    return param, optimizer


ALTERATIONS = {
    "float rows appended": lambda a: torch.cat([a, torch.zeros(4, 16)]),
    "rows appended": lambda a: torch.cat([a, torch.zeros_like(a[:4])]),
    "cast": lambda a: a.float(),
    "scaled": lambda a: a * 0.5,
    "pruned to an exact size": lambda a: a[:20].clone(),
    "pruned within a block": lambda a: a[1:].clone(),
}


@pytest.mark.parametrize("name", ALTERATIONS)
def test_altered_codes_are_never_read_as_values(name):
    param, optimizer = edited(ALTERATIONS[name])
    before = param.detach().clone()
    with pytest.raises(ValueError, match=r"'exp_avg' of params\['0'\] held 8-bit codes"):
        step(optimizer, param.sum)
    with pytest.raises(ValueError, match=r"held 8-bit codes|of dtype torch\.int8"):
        front.Adam([param]).load_state_dict(optimizer.state_dict())
    assert torch.equal(param, before)


@pytest.mark.parametrize(
    "zeros", [torch.zeros_like, lambda a: torch.zeros(a.shape), lambda a: torch.zeros_like(a[:20])]
)
def test_a_compact_slot_can_be_reset_with_zeros(zeros):
    runs = [edited(zeros, compact=compact) for compact in (True, False)]
    moves = []
    for param, optimizer in runs:
        before = param.detach().clone()
        step(optimizer, param.sum)
        moves.append(param.detach() - before)
    torch.testing.assert_close(*moves)


def test_a_residual_that_is_cast_keeps_its_value():
    runs = [edited(edit, dtype=torch.bfloat16, compact=False) for edit in (torch.clone, lambda a: a.float())]
    for param, optimizer in runs:
        step(optimizer, param.sum)
    assert bits([runs[0][0].detach(), runs[0][1].state[runs[0][0]]]) == bits(
        [runs[1][0].detach(), runs[1][1].state[runs[1][0]]]
    )


@pytest.mark.parametrize(
    ("dtype", "rule"),
    [(torch.float32, to.Compact(to.AdamW())), (torch.bfloat16, to.AdamW()), (torch.float32, to.Averaged(to.AdamW()))],
    ids=["compact", "bfloat16", "Averaged"],
)
def test_a_held_checkpoint_that_cannot_be_live_is_a_snapshot(dtype, rule):
    model, optimizer = run(dtype, 1, front.Optimizer, rule=rule)
    held = [optimizer.state_dict(), optimizer.state_dict()]
    before = bits(held[0]["state"])
    train(model, optimizer, range(3))
    assert bits(held[0]["state"]) == bits(held[1]["state"]) == before
    assert everything(model, optimizer)[0] != everything(*run(dtype, 1, front.Optimizer, rule=rule))[0]


PEAK = """
import torch, trackopt.torch as front
def peak(action):
    def status(name):
        return next(1024 * int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(name))
    open("/proc/self/clear_refs", "w").write("5")
    start = status("VmRSS")
    action()
    return status("VmHWM") - start
def tensor(size, dtype):
    param = torch.ones(size, dtype=dtype, requires_grad=True)
    param.grad = torch.ones_like(param)
    return param
def resume(param):
    optimizer = front.AdamW([param])
    optimizer.load_state_dict(torch.load(FILE))
    optimizer.step()
def average(param):
    optimizer = front.Averaged([param], trackopt.AdamW(), compact=True)
    optimizer.step(), optimizer.step(), optimizer.eval()
for size in (2**17, 2**24):  # the first round compiles and imports
    param, half = tensor(size, torch.float32), tensor(size, torch.bfloat16)
    saved = torch.optim.AdamW([param])
    saved.step(), torch.save(saved.state_dict(), FILE)
    peaks = [peak(lambda: resume(param)), peak(lambda: average(param)), peak(lambda: average(half))]
print(*[own / size for own in peaks])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_no_peak_undoes_the_saving(tmp_path):
    code = f"FILE = {str(tmp_path / 'saved.pt')!r}" + PEAK
    resuming, *averaging = map(float, in_a_new_process(code, MALLOC_MMAP_THRESHOLD_="131072"))
    assert 8 < resuming <= 17 and all(7 < peak < 12 for peak in averaging), (resuming, averaging)
