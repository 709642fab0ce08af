"""`race`, on made-up losses whose best settings are known."""

import json
from functools import cache
from math import inf, log10, nan

import numpy as np
import pytest
import torch

import trackopt as to
from trackopt._protocol.rule import layers
from trackopt.testing import race


def valley(best=0.1):
    return lambda rule, seed: 1 + seed / 100 + log10(rule.lr / best) ** 2


def quietly(*arguments, **options):
    return race(*arguments, progress=False, **options)


@pytest.mark.parametrize("best", [1e-8, 1e-3, 0.018, 100])
def test_the_grid_widens_to_the_best_lr_and_the_seeds_are_fresh(best):
    entry = quietly([to.Adam()], valley(best)).entries["Adam"]
    assert abs(log10(entry.rule.lr / best)) <= 1 / 8 and not entry.is_at_edge
    assert ({run.seed for run in entry.tuning}, [run.seed for run in entry.runs]) == ({0}, [1, 2, 3])


def test_a_loss_that_falls_for_ever_is_given_up_and_one_that_is_flat_is_not_followed():
    assert "may lie beyond the grid" in quietly([to.SGD()], lambda rule, seed: -rule.lr).table()
    flat = quietly([to.SGD()], lambda rule, seed: 1)
    assert flat.entries["SGD"].rule == to.SGD() and "SGD is not tuned" in flat.table()


@pytest.mark.parametrize("best", [1e-6, 10])
def test_a_flat_first_grid_is_widened_both_ways(best):
    result = quietly([to.SGD()], lambda rule, seed: min(valley(best)(rule, seed), 3))
    assert result.entries["SGD"].rule.lr == pytest.approx(best) and "not tuned" not in result.table()


def test_the_table_says_that_tuning_runs_raised():
    def train(rule, seed):
        if rule.lr > 2e-3:
            raise RuntimeError("out of memory")
        return valley()(rule, seed)

    assert "2 of 7 tuning runs raised, as RuntimeError: out of memory" in quietly([to.SGD()], train).table()


def trained_on(data, config):
    def helper(rule):
        return log10(rule.lr / config["best"]) ** 2

    return lambda rule, seed: helper(rule) + float(data.sum())


@pytest.mark.parametrize(
    ("other", "what"),
    [
        (lambda rule, seed: 1.0, "the code of train"),
        (trained_on(np.zeros(3), {"best": 0.1}), "data in train"),
        (trained_on(np.ones(3), {"best": 1.0}), "config in helper"),
    ],
)
def test_the_log_of_another_train_is_refused_and_kept(other, what, tmp_path):
    log = tmp_path / "log.json"
    first = quietly([to.SGD()], trained_on(np.ones(3), {"best": 0.1}), log=log)
    with pytest.raises(ValueError, match=f"the log of another train, since {what}"):
        quietly([to.SGD()], other, log=log)
    again = quietly([to.SGD()], trained_on(np.ones(3), {"best": 0.1}), log=log)
    assert again.entries["SGD"].runs == first.entries["SGD"].runs  # the seconds too


SCALE = 1


class Model:
    def scale(self):
        return SCALE


@cache
def cached_scale():
    return SCALE


@pytest.mark.parametrize("train", [lambda rule, seed: Model().scale(), lambda rule, seed: cached_scale()])
def test_the_log_sees_what_methods_and_cached_helpers_read(train, tmp_path, monkeypatch):
    quietly([to.SGD()], train, log=tmp_path / "log.json")
    monkeypatch.setitem(globals(), "SCALE", 2)
    with pytest.raises(ValueError, match="since SCALE in"):
        quietly([to.SGD()], train, log=tmp_path / "log.json")


def test_another_schedule_runs_again(tmp_path):
    def train(rule, seed):
        return log10(rule.lr(1) / 0.1) ** 2 + rule.lr(0)

    losses = [
        quietly({"a": to.SGD(schedule)}, train, log=tmp_path / "log.json").entries["a"].loss
        for schedule in (lambda count: 0.1, lambda count: 0.1 * count)
    ]
    assert losses == pytest.approx([0.1, 0])


def test_a_log_that_names_no_train_is_used_and_the_table_says_so(tmp_path):
    log = tmp_path / "log.json"
    quietly([to.SGD()], valley(), log=log)
    log.write_text(json.dumps({"race": json.loads(log.read_text())["race"]}))
    assert "does not say which train" in quietly([to.SGD()], pytest.fail, log=log).table()


@pytest.mark.parametrize("runs", [[], None, {"a": None}, {"a": [1]}, {"a": [[], [], 1]}, {"a": [[1], ["x"], 1]}])
def test_a_damaged_log_is_refused_by_name(runs, tmp_path):
    (tmp_path / "log.json").write_text(json.dumps({"race": runs}))
    with pytest.raises(ValueError, match=r"log\.json is not the log of a race, or is damaged"):
        quietly([to.SGD()], pytest.fail, log=tmp_path / "log.json")


def test_wrappers_routes_and_schedules_are_scaled_as_a_whole():
    routed = to.Routed({0: to.Muon(0.02), 1: to.SGD(), 2: to.AdamW(lambda count: 2e-3), 3: None}, max)
    result = quietly({"all": to.Guarded(routed)}, lambda rule, seed: abs(log10(rule.rule.rules[0].lr / 0.2)))
    rates = [layer.lr for layer in layers(result.entries["all"].rule) if hasattr(layer, "lr")]
    assert [*rates[:2], rates[2](0)] == pytest.approx([0.2, 0.01, 0.02])
    assert "lr factor 10" in result.table()


@pytest.mark.parametrize("given", [to.AdamW(), lambda lr, weight_decay: to.AdamW(lr, weight_decay=weight_decay)])
def test_other_settings_are_tuned_and_then_lr_again(given):
    def train(rule, seed):
        return log10(rule.lr / (0.01 if rule.weight_decay == 1 else 0.001)) ** 2 - 5 * (rule.weight_decay == 1)

    entry = quietly({"a": given}, train, also_tune={"a": {"weight_decay": [0, 1, 2]}}).entries["a"]
    assert entry.settings == pytest.approx({"lr": 0.01, "weight_decay": 1})


@pytest.mark.parametrize("failure", [lambda: nan, lambda: [1.0, -inf], lambda: 1 / 0])
def test_divergence_is_survived(failure):
    def train(rule, seed):
        return failure() if isinstance(rule, to.SGD) or rule.lr > 2e-5 or seed == 3 else valley(1e-6)(rule, seed)

    result = quietly([to.Adam(), to.SGD()], train)
    assert result.entries["Adam"].rule.lr == pytest.approx(1e-6)
    assert "SGD failed at every lr" in result.table() and "Adam failed on 1 of 3" in result.table()


def test_a_failed_seed_shows_its_error_and_reaches_nothing():
    def train(rule, seed):
        return [2, 1 + seed / 10] if isinstance(rule, to.SGD) or not seed else [0, nan] if seed == 1 else 1 / 0

    result = quietly({"a": to.SGD(), "b": lambda eps=0.1, lr=0.1: to.Adam(lr, eps=eps)}, train, seeds=2)
    assert (result.entries["b"].steps_to(1), result.entries["b"].rule.eps) == (inf, 0.1)
    assert result.entries["a"].steps_to(result.entries["a"].loss) < 2 and "ZeroDivisionError" in result.table()


def test_a_fault_in_train_is_raised():
    with pytest.raises(RuntimeError, match="size"):
        quietly([to.Adam()], lambda rule, seed: torch.ones(2) @ torch.ones(3))
    with pytest.raises(TypeError, match="train must give a loss"):
        quietly([to.Adam()], lambda rule, seed: None)


def test_an_interrupted_race_keeps_its_results_and_goes_on_from_its_log(tmp_path):
    calls, rules = [], [to.Adam(0.1), to.SGD(0.1)]

    def train(rule, seed):
        calls.append((rule, seed))
        if len(calls) == 14:
            raise KeyboardInterrupt
        return valley()(rule, seed)

    first = quietly(rules, train, log=tmp_path / "log.json")
    assert not first.is_complete and first.entries["Adam"].loss == 1.02 and "SGD has no result" in str(first)
    second = quietly(rules, train, log=tmp_path / "log.json")
    assert second.is_complete and second.entries["SGD"].loss == 1.02
    assert len(calls) == len(set(calls)) + 1


@pytest.mark.parametrize("form", [list, np.array, torch.tensor, iter, lambda curve: dict(enumerate(curve, 1))])
def test_steps_to_the_baseline_from_any_form_of_curve(form, tmp_path):
    def train(rule, seed):
        return form([10.0 - step * (1 if isinstance(rule, to.SGD) else 2) for step in range(1, 6)])

    result = quietly([to.SGD(), to.Adam()], train)
    assert (result.entries["Adam"].steps_to(5), result.entries["SGD"].steps_to(0)) == (2.5, inf)
    lines = result.table("Adam").splitlines()
    assert "Steps to Adam's" in lines[0] and "Adam" in lines[2] and "never" in lines[3]


@pytest.mark.parametrize("train", [valley(), lambda rule, seed: [9, valley()(rule, seed)]])
def test_plot_and_progress(train, tmp_path, capsys):
    figure = race([to.SGD(), to.Adam()], train).plot(tmp_path / "race.png")
    assert (tmp_path / "race.png").exists() and len(figure.axes[1].lines) == 2
    assert "Adam (2 of 2)" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("rules", "options", "message"),
    [
        ([], {}, "empty"),
        ([to.SGD], {}, "hold rules such as"),
        ([to.SGD(), to.SGD(0.1)], {}, "two rules are called SGD"),
        ([to.SGD(0.0)], {}, "an lr above 0"),
        ({"a": lambda lr: lr}, {}, "must give a rule"),
        ([to.SGD()], {"also_tune": {"Adam": {}}}, "not among the rules"),
        ([to.SGD()], {"also_tune": {"SGD": {"betas": [0]}}}, "no field 'betas'"),
        ([to.SGD()], {"also_tune": {"SGD": {"momentum": [0, 2]}}}, "momentum must be"),
        ([to.SGD()], {"also_tune": {"SGD": {"momentum": []}}}, "needs a value"),
        ([to.SGD()], {"log": __file__}, "not the log of a race"),
        ([to.SGD()], {"seeds": 0}, "seeds must be"),
    ],
)
def test_bad_input_is_refused_before_any_run(rules, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        quietly(rules, pytest.fail, **options)
