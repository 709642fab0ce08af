"""The real DeepSpeed, on two CPU processes. Each of them runs this file as a module."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

import trackopt as to
import trackopt.torch as front
from tests.support.backend import assert_same_change
from tests.torch_front.common import flat, loss_of, small_model

ROOT = Path(__file__).parents[2]
# `make test-full` installs it apart, since Trainer and accelerate behave otherwise wherever it can be imported.
INSTALLED = ROOT / ".venv" / "deepspeed"
STAGES = (1, 2, 3)
ELEMENTWISE = {"torch's": partial(torch.optim.AdamW, lr=0.01), "NAT": partial(front.NAT, lr=0.01, weight_decay=0.1)}
REFUSED = {"Guarded": partial(front.Guarded, rule=to.Adam()), "IGT": partial(front.IGT, lr=0.1), "SOAP": front.SOAP}


def resumed_under_deepspeed(make, stage, folder):
    """The weights after six steps, with a save and a load after three."""
    import deepspeed

    config = {
        "train_micro_batch_size_per_gpu": 8,
        "gradient_clipping": 0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000},
    }
    for times in (range(3), range(3, 6)):
        model = small_model(torch.float32, seed=times[0])
        engine = deepspeed.initialize(model=model, optimizer=make(model.parameters()), config=config)[0]
        if times[0]:
            engine.load_checkpoint(folder)
        for t in times:
            engine.backward(loss_of(engine, 2 * t + engine.global_rank))
            engine.step()
        engine.save_checkpoint(folder)
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return flat(model)


@pytest.mark.slow
@pytest.mark.skipif(not INSTALLED.exists(), reason="make test-full installs DeepSpeed")
def test_zero_equals_one_process_and_resumes_or_is_refused(tmp_path):
    environment = {"PYTHONPATH": str(INSTALLED), "DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo"}
    environment["PATH"] = os.pathsep.join([str(INSTALLED / "bin"), os.environ["PATH"]])
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, "--nproc-per-node=2", "-m", __name__, tmp_path]
    subprocess.run(command, env=os.environ | environment, cwd=ROOT, check=True, timeout=900)
    results = torch.load(tmp_path / "results.pt")
    for name, make in ELEMENTWISE.items():
        model = small_model(torch.float32)
        start, optimizer = flat(model).numpy(), make(model.parameters())
        for t in range(6):
            optimizer.zero_grad()
            ((loss_of(model, 2 * t) + loss_of(model, 2 * t + 1)) / 2).backward()
            optimizer.step()
        for stage in STAGES:
            assert_same_change(results[name, stage], flat(model), start, 1e-5)
    assert all("but DeepSpeed shows it" in results[name, stage] for name in REFUSED for stage in STAGES)


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    found = {}
    for name, make in (ELEMENTWISE | REFUSED).items():
        for stage in STAGES:
            try:
                found[name, stage] = resumed_under_deepspeed(make, stage, sys.argv[1])
            except ValueError as error:
                found[name, stage] = str(error)
    if torch.distributed.get_rank() == 0:
        torch.save(found, Path(sys.argv[1], "results.pt"))
