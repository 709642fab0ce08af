"""The experiments and benchmarks run, at a small size."""

import json
import subprocess
import sys
from importlib import import_module
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import scipy.optimize
import torch

from benchmarks import features, first_gpu, gpu_steps, interfaces, linear, overhead, references, report, test_speed
from benchmarks.papers import _image_data, _image_models, _networks, _problems, bayes, images, race
from tests.support.backend import values
from trackopt.testing._libraries import PATHS, probe
from trackopt.testing._speed.loads import load_of

SMALL = {
    "autocast": "--seeds 1 --steps 10",
    "batch_norm": "--seeds 1 --steps 3",
    "bayes": "--seeds 1 --steps 200",
    "compact": "--seeds 1 --steps 3",
    "decentralised": "--seeds 1 --steps 50",
    "half_precision": "--seeds 1 --steps 5",
    "landscapes": "--rates 4 --steps 5",
    "online": "--seeds 1 --steps 40",
    "regret": "--seeds 2 --steps 200",
    "tracking_term": "--seeds 1 --steps 5",
    "variance_reduction": "--seeds 1 --passes 1",
}
SLOW = ("compact", "landscapes", "online", "variance_reduction")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow) if name in SLOW else name for name in SMALL]
)
def test_experiment(name, tmp_path, capsys):
    import_module(f"benchmarks.papers.{name}").main([*SMALL[name].split(), "--out", str(tmp_path)])
    assert json.loads((tmp_path / f"{name.replace('_', '-')}.json").read_text())
    assert "| --- |" in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("module", "options"),
    [
        (linear, "--only Wine Diabetes --limit=0.01"),
        (references, "--shrink=256 --rules Lion SOAP"),
        (overhead, "--rounds=1 --counts 2"),
        pytest.param(interfaces, "--rounds=1 --shrink=64", marks=pytest.mark.slow),
        pytest.param(features, "--rounds=1 --shrink=64", marks=pytest.mark.slow),
    ],
)
def test_the_benchmarks_against_other_packages(module, options, tmp_path, capsys):
    module.main([*options.split(), "--out", str(tmp_path)])
    assert "| --- |" in capsys.readouterr().out


def test_the_bayes_experiment_is_the_same_on_the_native_loop():
    problem = _problems.regression(10, 1, logistic=True)
    for rule in bayes.rules(problem).values():
        expected = list(_problems.run(rule, problem, 300, 1, 0, 100))
        np.testing.assert_allclose(list(bayes.run(rule, problem, 300, 0, 100)), expected, rtol=1e-9)


@pytest.mark.parametrize("kind", [_networks.GPT, _networks.Transformer])
def test_a_transformer_sees_earlier_bytes_alone(kind):
    torch.manual_seed(0)
    model, tokens = kind(6, 8), torch.tensor([[1, 2, 3, 4, 5, 6], [1, 2, 9, 4, 5, 6]])
    first, second = model(tokens)
    assert ((first - second).abs().amax(dim=1) > 1e-7).tolist() == [False] * 2 + [True] * 4


def test_the_race_runs_and_all_its_contenders_step(tmp_path, capsys):
    race.main(["--steps=3", "--seeds=1", "--problems=gpt", "--rules", "--workers=1", f"--out={tmp_path}"])
    assert "Steps to AdamW's" in capsys.readouterr().out
    params = {"w": np.ones((3, 2)), "b": np.ones(2)}
    for name in race.contenders(9):
        rule = race.maker(name, 9, {"b1": 0.9, "weight_decay": 0.0, "cooldown": 1.0})()
        state, moved = rule.step(*rule.step(rule.init(params), params, params), params)
        assert (rule.eval_params(state, moved)["w"] < 1).all()


@pytest.mark.parametrize(
    "make", [_problems.digits_network, _problems.digits_softmax, lambda: _problems.regression(5, 10, logistic=True)]
)
def test_gradients_of_the_problems(make):
    problem = make()
    x = np.random.default_rng(0).normal(size=problem.size) / 8
    assert scipy.optimize.check_grad(problem.loss, problem.grad, x, direction="random", rng=0) < 1e-4


@pytest.mark.parametrize(
    ("model", "parameters"),
    [(_image_models.resnet20, 272_474), (_image_models.resnet34, 21_282_122), (_image_models.vgg19, 20_035_018)],
)
def test_the_networks_have_their_usual_sizes(model, parameters):
    assert sum(p.numel() for p in model(10).parameters()) == parameters


def run_images(recipe, folder, *more):
    images.main([recipe, "--made-up=4", "--batch-size=2", "--seeds=1", "--device=cpu", f"--out={folder}", *more])
    return json.loads((folder / f"{recipe}-made-up-4.json").read_text())


@pytest.mark.parametrize("recipe", images.RECIPES)
def test_every_recipe_runs(recipe, tmp_path):
    chosen = [] if recipe == "fashion-mnist" else ["--optimizers=RAT", "--decays=coupled"]
    results = run_images(recipe, tmp_path, "--epochs=1", *chosen)
    assert all(np.isfinite(runs[0][0]["loss"]) for by_name in results.values() for runs in by_name.values())


def test_an_interrupted_run_resumes_exactly(tmp_path, monkeypatch):
    options = ("--epochs=3", "--optimizers=AdaTrack", "--decays=decoupled")
    whole, accuracy, epochs = run_images("cifar10-resnet20", tmp_path / "whole", *options), images.accuracy, []

    def interrupted_once(*args):
        epochs.append(1)
        if len(epochs) == 2:
            raise KeyboardInterrupt
        return accuracy(*args)

    monkeypatch.setattr(images, "accuracy", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        run_images("cifar10-resnet20", tmp_path, *options)
    assert run_images("cifar10-resnet20", tmp_path, *options) == whole
    assert len(epochs) == 4


def test_augmentation_shifts_and_flips():
    image = torch.arange(1, 13).reshape(1, 1, 1, 12).expand(200, 3, 12, 12)
    middles = _image_data.augmented(image, torch.Generator().manual_seed(0))[:, 0, 6, 5:7]
    assert {tuple(pair) for pair in middles.tolist()} == {
        pair for i in range(2, 11) for pair in ((i, i + 1), (i + 1, i))
    }


def test_a_benchmark_run_becomes_a_table_and_a_plot(tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # it would switch the timing off
    saved = tmp_path / "speed.json"
    selection = ["-k", "values and float32 and AdaTrack and numpy", f"--benchmark-json={saved}"]
    subprocess.run(
        [sys.executable, "-m", "pytest", "benchmarks", *selection], cwd=Path(__file__).parents[2], check=True
    )
    report.main(saved)
    assert "| AdaTrack: numpy, step_inplace " in capsys.readouterr().out
    assert saved.with_suffix(".png").exists()


@pytest.mark.parametrize("name", test_speed.RULES)
def test_every_contender_of_the_full_benchmark_steps(name):
    load, paths = load_of([(3,), (2, 2)], "bfloat16"), [*product(("numpy", "torch"), PATHS), ("torch", "optimizer")]
    for library, path in paths[: -1 if test_speed.RULES[name].second_gradient else None]:
        contender = test_speed.contender_for(name, probe(library), path, load)
        for _ in range(2):
            contender.prepare()
            contender.step()
        assert all(np.isfinite(values(x)).all() for x in contender.params())


def test_the_first_gpu_run_goes_on_past_a_failure_and_a_hang(tmp_path, monkeypatch):
    stages = [(1, {"Hangs": ["-c", "while 1: 0"]}), (20, {"Fails": ["-c", "1 / 0"], "Works": ["-c", "print(6 * 7)"]})]
    stages = [(limit, {name: [sys.executable, *own] for name, own in parts.items()}) for limit, parts in stages]
    monkeypatch.setattr(first_gpu, "stages", lambda on_host: stages)
    monkeypatch.setattr(first_gpu, "PACKAGES", {})
    assert not first_gpu.main(["--report", str(tmp_path / "report.md")])
    text = (tmp_path / "report.md").read_text()
    assert all(part in text for part in ("Fails: FAILED", "ZeroDivisionError", "Hangs: STOPPED", "Works: passed", "42"))


def test_the_first_gpu_run_cannot_take_ten_minutes():
    assert sum(limit for limit, _ in first_gpu.stages(False)) < 600


def test_the_first_gpu_run_names_a_missing_package_at_once(monkeypatch, capsys):
    monkeypatch.setattr(first_gpu, "PACKAGES", {"numpy": "numpy", "no_such_module": "its-package"})
    monkeypatch.setattr(first_gpu, "stages", None)
    assert not first_gpu.main([]) and "Install its-package" in capsys.readouterr().out


def test_the_steps_for_a_gpu_run_on_the_cpu(capsys):
    assert gpu_steps.main(["--device=cpu", "--shrink=128", "--rounds=1"])
    assert "| Adafactor |" in capsys.readouterr().out
