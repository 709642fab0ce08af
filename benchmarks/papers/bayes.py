"""Figure 1 of Le Roux et al.: Bayes converges at a constant step, where SGD and momentum plateau."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.special import expit
from tqdm import tqdm

import trackopt
from benchmarks.papers import _common, _problems
from trackopt._linear.native import NativeWalk
from trackopt._runs.draws import Draws

LR, POINTS = 0.05, 200
CASES = {"linear": (1, False), "logistic": (1, True), "linear, condition 100": (100, False)}


def rules(problem: _problems.Problem) -> dict[str, trackopt.Rule]:
    """Bayes is given what the paper assumes to be known: the Hessian's range and the noise, at the optimum."""
    best, rows = problem.optimum, problem.features
    chances = expit(rows @ best)
    weights = chances * (1 - chances) if isinstance(problem, _problems.Logistic) else np.ones(problem.n)
    low, *_, high = np.linalg.eigvalsh(rows.T * weights @ rows / problem.n)
    noise = np.cov([problem.grad(best, np.array([i])) for i in range(problem.n)], rowvar=False)
    return {
        "SGD": trackopt.SGD(LR),
        # Damped, so that it averages gradients and its step is the same size; undamped, it diverges.
        "momentum": trackopt.SGD(LR, momentum=0.9, dampening=0.9),
        "Bayes": trackopt.Bayes(LR, smoothness=high, strong_convexity=low, variance=np.trace(noise) / problem.size),
    }


def run(rule: trackopt.Rule, problem: _problems.Problem, steps: int, seed: int, every: int) -> Iterator[np.ndarray]:
    """On the native loop. The paper draws with replacement and plots within epochs, so this goes below `minimize`."""
    loss = "logistic" if isinstance(problem, _problems.Logistic) else "squared"
    walk = NativeWalk(trackopt.LinearModel(problem.features, problem.targets, loss, intercept=False)._design, rule)
    samples = np.random.default_rng(seed).integers(problem.n, size=steps)
    draws = Draws(samples, np.ones(steps), np.arange(steps + 1), np.ones(steps))
    x = {"coef": problem.start(seed)}
    state = rule.init(x)
    for first in range(0, steps - every + 1, every):
        state, x = walk.run(state, x, draws.part(first, first + every))
        yield x["coef"]


def main(argv: Sequence[str] | None = None) -> None:
    parser = _common.parser(__doc__, seeds=5)
    parser.add_argument("--steps", type=int, default=50_000)
    args = parser.parse_args(argv)
    every = args.steps // POINTS
    figure, axes = _common.panels(1, len(CASES))
    results, rows = {}, []
    for panel, (case, (condition, logistic)) in zip(axes, CASES.items(), strict=True):
        gaps = results[case] = {}
        for seed in tqdm(range(args.seeds), case):
            problem = _problems.regression(10, condition, seed, logistic=logistic)
            for name, rule in rules(problem).items():
                points = run(rule, problem, args.steps, seed, every)
                gaps.setdefault(name, []).append(list(map(problem.gap, points)))
        for name, runs in gaps.items():
            _common.band(panel, every * np.arange(1, POINTS + 1), runs, name)
        panel.set(title=case, xlabel="step", ylabel="loss gap", xscale="log", yscale="log")
        ends = {name: np.mean(np.array(runs)[:, -POINTS // 10 :], axis=1) for name, runs in gaps.items()}
        gain = np.minimum(ends["SGD"], ends["momentum"]) / ends["Bayes"]
        rows.append([case, *(_common.spread(end, ".2g") for end in ends.values()), _common.spread(gain)])
    axes[0].legend()
    _common.print_table(["Problem", *gaps, "Gain"], rows)
    _common.finish(args.out, "bayes", results, figure)


if __name__ == "__main__":
    main()
