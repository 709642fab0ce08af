"""Local processes over gloo equal one process."""

import os
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import trackopt as to
import trackopt.torch as front
from tests.support.backend import assert_same_change
from tests.torch_front import processes
from tests.torch_front.processes import AGENT_RULES, GUARDED, IN_ZERO, RULES, STEPS, new_model

pytestmark = pytest.mark.xdist_group("processes")
SIZES = [2, pytest.param(3, marks=pytest.mark.slow)]
START = parameters_to_vector(new_model().parameters()).detach().numpy()


def launch(task, size, folder, survivors=None):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    commands = [[sys.executable, "-m", processes.__name__, task, str(rank), str(size), folder] for rank in range(size)]
    running = [subprocess.Popen(command, env=environment, cwd=Path(__file__).parents[2]) for command in commands]
    try:
        codes = [process.wait(300) for process in running]
    finally:
        for process in running:
            process.kill()
    assert not any(codes[:survivors])
    return [torch.load(folder / f"{task}-{size}-{rank}.pt") for rank in range(survivors or size)]


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    """The folder, and each rank's results, of one run of all engines on so many processes."""

    @cache
    def run(size):
        folder = tmp_path_factory.mktemp("processes")
        with suppress(AssertionError):  # or every test would launch them again
            return folder, launch("engines", size, folder)

    return lambda size: run(size) or pytest.fail("a process failed; the first such test has its output")


@cache
def alone(name):
    model = new_model()
    return processes.train(model, front.Optimizer(model.parameters(), RULES[name]), range(STEPS))


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("engine", ["DDP", "ZeRO", "FSDP2"])
@pytest.mark.parametrize("name", RULES)
def test_processes_equal_one(ran, size, engine, name):
    for results in ran(size)[1]:
        if engine == "ZeRO" and name not in IN_ZERO:
            assert "but ZeRO shows it only a share of the parameters" in results[engine, name]
        else:
            assert_same_change(results[engine, name], alone(name), START, 1e-9)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", processes.SHARED_OUT)
def test_each_process_does_its_share_of_the_products(ran, size, name):
    expected, all_products = processes.shared_out(name)
    for results in ran(size)[1]:
        weights, products = results["shared out", name]
        torch.testing.assert_close(weights, expected, rtol=0, atol=1e-9)
        assert 0.65 < size * products / all_products < 1.35


@pytest.mark.parametrize("name", GUARDED)
def test_a_guard_clips_and_skips_across_shards(ran, name):
    model = new_model()
    expected = processes.train(model, front.Optimizer(model.parameters(), GUARDED[name]), range(4))
    for results in ran(2)[1]:
        assert_same_change(results["guarded", name], expected, START, 1e-9)


def test_fsdp2_takes_an_older_optimizer_and_never_uses_stale_weights(ran):
    for results in ran(2)[1]:
        assert_same_change(results["accelerate"], alone("AdaTrack"), START, 1e-9)
        torch.testing.assert_close(results["validated"], processes.validated(new_model()), rtol=1e-9, atol=0)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("keeps_params", [True, False])
def test_fsdp1_takes_elementwise_rules_only(ran, size, keeps_params):
    for results in ran(size)[1]:
        assert_same_change(results["FSDP1", "AdaTrack", keeps_params], alone("AdaTrack"), START, 1e-9)
        for name in ("MARS", "AutoBayes", "Centred"):
            assert "but FSDP1 shows it" in results["FSDP1", name, keeps_params]


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("through", ["full", "files"])
@pytest.mark.parametrize("name", processes.FSDP1_CHECKPOINTS)
def test_fsdp1_resumes_bit_for_bit(ran, size, name, through):
    for results in ran(size)[1]:
        assert torch.equal(*results["FSDP1 resumed", name, through])


@pytest.mark.parametrize("size", SIZES)
def test_replicated_parameters_count_once(ran, size):
    for results in ran(size)[1]:
        torch.testing.assert_close(
            results["mixed"], processes.mixed_parameters(lambda x, _: x.clone()), rtol=0, atol=1e-12
        )


@pytest.mark.parametrize("size", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_a_checkpoint_of_two_processes_resumes(ran, size):
    for results in launch("resume", size, ran(2)[0]):
        for name in RULES:
            assert_same_change(results[name], alone(name), START, 1e-9)
        # Other shards have other blocks, whose smallest values may round otherwise.
        (loaded, ended), (saved, expected) = results["compact"], ran(2)[1][0]["compact FSDP2"]
        for key, array in saved.items():
            torch.testing.assert_close(loaded[key], array, rtol=0, atol=2.0**-15 * array.abs().max().item())
        apart, moved = (
            (end["weight"] - start["weight"]).float().norm() for end, start in ((ended, expected), (ended, saved))
        )
        assert apart < 0.2 * moved


@pytest.mark.parametrize("size", SIZES)
def test_compact_replicas_and_resumed_shards_have_the_same_bits(ran, size):
    for results in ran(size)[1]:
        torch.testing.assert_close(results["compact DDP"], ran(size)[1][0]["compact DDP"], rtol=0, atol=0)
        torch.testing.assert_close(results["compact resumed"], results["compact FSDP2"], rtol=0, atol=0)
        assert "is not yet reduced" in results["in backward"]


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", AGENT_RULES)
def test_real_agents_equal_simulated_ones(ran, size, name):
    def gradient(x, t, rank):
        model = new_model()
        vector_to_parameters(torch.tensor(x), model.parameters())
        loss = processes.loss_of(model, t, rank, size)
        return parameters_to_vector(torch.autograd.grad(loss, list(model.parameters()))).numpy()

    rule, x = AGENT_RULES[name](0.01, to.mixing.Simulated(to.mixing.grid(1, size))), np.tile(START, (size, 1))
    state = rule.init(x)
    for t in range(STEPS):
        state, x = rule.step(state, x, np.array([gradient(x[rank], t, rank) for rank in range(size)]))
    ranks = ran(size)[1]
    assert_same_change([results[name].numpy() for results in ranks], x, START, 1e-9)
    assert ranks[0][name, "sent"] == (STEPS * {"DSGT": 2, "GTAdam": 1}[name], STEPS * 2 * START.nbytes)
    assert all("differ in their weights, shapes or dtypes" in results["mismatch"] for results in ranks)


@pytest.mark.slow
def test_when_an_agent_is_killed_the_others_raise_and_keep_their_state(tmp_path):
    for results in launch("death", 3, tmp_path, survivors=2):
        assert results["unchanged"]
        assert results["waited"] < processes.TIMEOUT + 5
