"""What only a GPU can show. The `xp` and `fused` fixtures run the other tests there."""

import pytest
import torch

import trackopt as to
import trackopt.torch
from trackopt.testing import missing_libraries


def needs(name):
    return pytest.mark.skipif(name in missing_libraries(), reason=f"{name}: {missing_libraries().get(name)}")


@needs("torch-cuda")
@pytest.mark.parametrize("stride", [1, 2])
def test_the_kernel_runs_on_torchs_stream(stride):
    rule, x = to.SGD(1.0), torch.zeros(stride * 2**20, device="cuda")[::stride]
    g = torch.zeros(2**20, device="cuda")
    state, _ = rule.step_inplace(rule.init(x), x, g)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        g.fill_(1)
        rule.step_inplace(state, x, g)
        assert (x == -1).all()


@needs("torch-cuda")
def test_the_torch_front_follows_a_model_to_the_gpu_and_by_default_refuses_capture():
    model = torch.nn.Linear(3, 1)
    optimizer = trackopt.torch.AdaTrack(model.parameters())
    for device in ("cpu", "cuda"):
        model.to(device)(torch.ones(3, device=device)).backward()
        optimizer.step()
    state = optimizer.state[model.weight]
    assert (optimizer.backend(), state["exp_avg"].is_cuda, state["step"].is_cpu, state["step"]) == (
        "cuda",
        True,
        True,
        2,
    )
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="CUDA graph"):
        optimizer.step()


@needs("torch-cuda")
@pytest.mark.parametrize(
    "make", [to.AdamW, lambda lr: to.Guarded(to.Averaged(to.AdamW(lr)), 1.0), to.Muon, to.Adafactor]
)
def test_a_whole_training_step_is_captured(make):
    def run(is_captured):
        torch.manual_seed(0)
        model, batch = torch.nn.Linear(64, 64, bias=False, device="cuda"), torch.randn(8, 64, device="cuda")
        lr = torch.tensor(0.01, device="cuda")
        optimizer = trackopt.torch.Optimizer(model.parameters(), make(lr), capturable=is_captured)

        def step():
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()

        with torch.cuda.stream(torch.cuda.Stream()):
            step()
        torch.cuda.synchronize()
        if is_captured:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                step()
        for _ in range(5):
            lr *= 0.8
            graph.replay() if is_captured else step()
        return model.weight.detach(), optimizer.state[model.weight]["step"].item()

    torch.testing.assert_close(run(True), run(False))
