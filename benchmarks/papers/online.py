"""IGT and AutoBayes beside SGD, momentum and Adam, each with a tuned lr; and AutoBayes's two weaknesses."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from tqdm import tqdm

import trackopt
from benchmarks.papers import _common, _problems
from benchmarks.papers._problems import LeastSquares, Problem

POINTS = 40
METHODS: dict[str, Callable[[float, int], trackopt.Rule]] = {
    "SGD": lambda lr, steps: trackopt.SGD(lr),
    "momentum": lambda lr, steps: trackopt.SGD(lr, momentum=0.9),
    "Adam": lambda lr, steps: trackopt.Adam(lr),
    "Adam, decayed": lambda lr, steps: trackopt.Adam(lambda count: lr * (1 - count / steps)),
    "IGT": lambda lr, steps: trackopt.IGT(lr),
    "AutoBayes": lambda lr, steps: trackopt.AutoBayes(lr),
}


class Disturbed(LeastSquares):
    """Least squares whose optimum jumps at one step, or whose gradient is once multiplied."""

    def __init__(self, base: Problem, at: int, jump: float = 0, spike: float = 1) -> None:
        super().__init__(base.features, base.targets, base.size)
        self.base, self.at, self.jump, self.spike = base, at, jump, spike

    def start(self, seed: int) -> np.ndarray:
        self.calls, self.shift = 0, 0.0
        return super().start(seed)

    def grad(self, x: np.ndarray, indices: _problems.Indices = _problems.ALL) -> np.ndarray:
        self.calls += 1
        self.shift = self.jump * (self.calls > self.at)
        return self.base.grad(x - self.shift, indices) * (self.spike if self.calls == self.at else 1)

    def gap(self, x: np.ndarray) -> float:
        return self.base.gap(x - self.shift)


def gaps(problem: Problem, batch_size: int, steps: int, rule: trackopt.Rule, seed: int) -> list[float]:
    with np.errstate(all="ignore"):
        found = list(map(problem.gap, _problems.run(rule, problem, steps, batch_size, seed, steps // POINTS)))
    return np.nan_to_num(found, nan=np.inf, posinf=np.inf).tolist()


def end(curve: Sequence[float]) -> float:
    return float(np.mean(curve[-2:]))


def compare(steps: int, seeds: int, axes: list) -> dict:
    problems = {
        "least squares": (_problems.regression(50, 1e4, n=20_000), 8),
        "least squares, axis-aligned": (_problems.regression(50, 1e4, n=20_000, aligned=True), 8),
        "digits softmax": (_problems.digits_softmax(), 16),
        "digits network": (_problems.digits_network(), 16),
        "moving optimum": (Disturbed(_problems.regression(50, 100, n=20_000), at=steps * 3 // 4, jump=0.5), 8),
    }
    results: dict = {title: {} for title in problems}
    for panel, (title, (problem, batch_size)) in zip(axes, problems.items(), strict=False):
        rules = {name: partial(make, steps=steps) for name, make in METHODS.items()}
        for name, entry in _common.tuned(rules, partial(gaps, problem, batch_size, steps), seeds).items():
            runs = [run.losses for run in entry.runs]
            results[title][name] = {**entry.settings, "gaps": runs}
            _common.band(panel, steps // POINTS * np.arange(1, POINTS + 1), runs, name)
        panel.set(title=title, xlabel="step", ylabel="loss gap" if problem.least else "loss", yscale="log")
    axes[-1].legend(*axes[0].get_legend_handles_labels(), loc="center")
    axes[-1].axis("off")
    rows = [
        [name, *(f"{1000 * np.median([end(curve) for curve in by[name]['gaps']]):.3g}" for by in results.values())]
        for name in METHODS
    ]
    _common.print_table(["Final gap x 1,000", *results], rows)
    return results


def weaknesses(steps: int, seeds: int, axes: list) -> dict:
    problem, results = _problems.regression(10, 1), {"small lr": {}, "spike": {}}
    rates = [3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1]  # the curvature is 1, so these are lr * curvature
    spiked, at = Disturbed(problem, at=steps // 2, spike=1000), POINTS // 2
    rows = []
    for name in tqdm(("SGD", "AutoBayes"), "weaknesses"):
        make = METHODS[name]
        ends = [[end(gaps(problem, 8, 5 * steps, make(lr, steps), seed)) for lr in rates] for seed in range(seeds)]
        curves = np.array([gaps(spiked, 8, steps, make(0.03, steps), seed) for seed in range(seeds)])
        results["small lr"][name], results["spike"][name] = ends, curves
        _common.band(axes[0], rates, ends, name, marker=".")
        _common.band(axes[1], steps // POINTS * np.arange(1, POINTS + 1), curves, name)
        # Back to within a factor of 3 of its own level before the spike.
        back = curves[:, at:] < 3 * curves[:, at - 5 : at - 1].mean(axis=1, keepdims=True)
        delays = np.where(back.any(axis=1), (back.argmax(axis=1) + 1) * (steps // POINTS), np.inf)
        recovery = f"over {steps // 2}" if np.isinf(delays).all() else _common.spread(delays, ".0f")
        rows.append([name, *(f"{gap:.1e}" for gap in np.median(ends, axis=0)), recovery])
    axes[0].set(
        title=f"small steps, {5 * steps} of them",
        xlabel="lr x curvature",
        ylabel="final loss gap",
        xscale="log",
        yscale="log",
    )
    axes[1].set(title="one gradient 1,000 times too large", xlabel="step", ylabel="loss gap", yscale="log")
    axes[0].legend()
    _common.print_table(["Final gap at lr x curvature", *map(str, rates), "Steps to recover from the spike"], rows)
    return results


def main(argv: Sequence[str] | None = None) -> None:
    parser = _common.parser(__doc__, seeds=5)
    parser.add_argument("--steps", type=int, default=4000)
    args = parser.parse_args(argv)
    figure, axes = _common.panels(2, 3)
    _common.finish(args.out, "online", compare(args.steps, args.seeds, axes), figure)
    figure, axes = _common.panels(1, 2)
    _common.finish(args.out, "autobayes-weaknesses", weaknesses(args.steps, args.seeds, axes), figure)


if __name__ == "__main__":
    main()
