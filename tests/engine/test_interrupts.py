"""A call that is interrupted or fails, at any point, has happened whole or not at all."""

import copy
import linecache
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import trackopt as to
import trackopt.torch as front
from tests.engine.test_kernels import in_a_new_process
from tests.support import user_rules
from tests.support.backend import bits
from tests.torch_front.common import everything, step
from trackopt.backends.cpu.source import CHUNK

OURS = str(Path(to.__file__).parent)
# Counted from either end, since the writes are the last few of many lines.
places = st.floats(0, 1, exclude_max=True) | st.integers(-80, -1)
errors = st.sampled_from([KeyboardInterrupt, MemoryError])


def run_lines(call, fail_at=None, error=None):
    """Count the lines of trackopt that `call` runs, and raise `error` before one of them."""
    seen = 0

    def trace(frame, event, argument):
        nonlocal seen
        if not frame.f_code.co_filename.startswith(OURS):
            return None
        # A tracer can raise between a block and its __exit__, where the interpreter itself never does.
        if event == "line" and not Path(frame.f_code.co_filename).name.startswith("jit") and not is_with(frame):
            seen += 1
            if seen - 1 == fail_at:
                raise error
        return trace

    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(None)
    return seen


def is_with(frame):

    return linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip().startswith("with ")


def assert_whole_or_not_taken(make, act, look, place, error):
    act(make())  # so that the runs below find the same caches
    twin, subject = make(), make()
    before, lines = look(twin), run_lines(lambda: act(twin))
    after, fail_at = look(twin), int(place * lines) if place >= 0 else max(lines + place, 0)
    assert before != after
    with suppress(error):
        run_lines(lambda: act(subject), fail_at, error)
    assert look(subject) in (before, after)
    if look(subject) == before:  # and it has left nothing behind that would spoil a second try
        act(subject)
        assert look(subject) == after


ROUTED = to.Routed({1: to.AutoBayes(0.1), 2: user_rules.Orthogonal()}, lambda path, x: x.ndim)
FUNCTIONAL = [to.AdaTrack(), to.Guarded(ROUTED, 1.0), user_rules.Centred()]
FUNCTIONAL.append(pytest.param(to.DSGT(0.1, np.negative), marks=pytest.mark.slow))


@pytest.mark.parametrize("rule", FUNCTIONAL, ids=lambda rule: type(rule).__name__)
@given(place=places, error=errors)
def test_a_step_in_place(rule, place, error):
    def make():
        params = [
            np.ones(3),
            np.ones((2, 2), np.float32),
            np.ones(5, np.float16),
            np.ones(2 * CHUNK + 6, np.float32)[::2],
        ]
        return rule.init(params), params, [np.full_like(x, 0.5) for x in params]

    assert_whole_or_not_taken(make, lambda run: rule.step_inplace(*run), bits, place, error)


def started(rule, prepare=lambda optimizer: None):
    """Two groups, two dtypes and buffers."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 2))
    model.extra = nn.Parameter(torch.ones(2, dtype=torch.float64))
    groups = [{"params": [model.extra, *model[:2].parameters()]}, {"params": model[2].parameters()}]
    optimizer = front.Optimizer(groups, rule)
    for t in range(2):
        step(optimizer, lambda t=t: loss(model, t))
    prepare(optimizer)
    return model, optimizer


def loss(model, t):
    batch = torch.randn(8, 4, generator=torch.Generator().manual_seed(t))
    return model(batch).square().mean() + model.extra.square().sum()


def refresh(run):
    run[1].refresh(lambda: loss(run[0], 5).backward())


def load(run):
    run[1].load_state_dict(CHECKPOINT)


def edit_in_eval_mode(optimizer):
    optimizer.eval().param_groups[0]["params"][0].detach().zero_()


CHECKPOINT = copy.deepcopy(started(to.AutoBayes(0.3))[1].state_dict())
CALLS = {
    "step": (to.AdaTrack(), lambda run: run[1].step()),
    "guarded step": (to.Averaged(to.Guarded(to.AutoBayes(0.1), 1.0)), lambda run: run[1].step()),
    "closure": (to.SARAH(0.1), lambda run: step(run[1], lambda: loss(run[0], 5))),
    "refresh": (to.SVRG(0.1), refresh),
    "eval": (to.IGT(0.1), lambda run: run[1].eval()),
    "train": (to.Averaged(to.IGT(0.1)), lambda run: run[1].train(), edit_in_eval_mode),
    "load": (to.AutoBayes(0.1), load),
}


QUICK_CALLS = ("step", "eval")


@pytest.mark.parametrize(
    "name", [name if name in QUICK_CALLS else pytest.param(name, marks=pytest.mark.slow) for name in CALLS]
)
@settings(max_examples=40)
@given(place=places, error=errors)
def test_the_torch_front(name, place, error):
    rule, act, *prepare = CALLS[name]
    assert_whole_or_not_taken(lambda: started(rule, *prepare), act, lambda run: everything(*run), place, error)
    assert torch.is_grad_enabled()


def test_an_interrupt_frees_no_memory_under_a_helper():
    code = """
import signal
trackopt.backends.cpu.threads.default_limit = lambda: 2
signal.signal(signal.SIGALRM, signal.default_int_handler)
x, g, interrupted = np.zeros(10**7, np.float32), np.ones(10**7, np.float32), 0
state, _ = rule.step_inplace(rule.init(x), x, g)
rule.step(state, x, g)
for i, delay in enumerate(np.random.default_rng(0).uniform(1e-6, 4e-4, 200)):
    try:
        signal.setitimer(signal.ITIMER_REAL, delay)
        (rule.step_inplace if i % 2 else rule.step)(state, x, g)
        signal.setitimer(signal.ITIMER_REAL, 0)
    except KeyboardInterrupt:
        interrupted += 1
print(interrupted > 100, x.min() == x.max() == -state["step"])
"""
    assert in_a_new_process(code) == ["True", "True"]


def test_a_fork_while_another_thread_compiles():
    code = """
import signal
x = np.zeros(3)
def compile_many():
    for dtype in ("float16", "float32", "float64"):
        for kind in (trackopt.RAT, trackopt.MARS, trackopt.AdaBound, trackopt.RAdam):
            kind().step(kind().init(x.astype(dtype)), x.astype(dtype), x)
compiling = threading.Thread(target=compile_many)
compiling.start()
codes = []
while compiling.is_alive():
    if os.fork() == 0:
        signal.alarm(20)
        os._exit(int(rule.step(rule.init(x), x, x + 1)[1][0] != -1))
    codes.append(os.wait()[1])
print(len(codes) > 1, any(codes))
"""
    assert in_a_new_process(code) == ["True", "False"]
