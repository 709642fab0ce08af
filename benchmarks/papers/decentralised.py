"""Ten agents on a ring, each with the images of one digit, fit one softmax model."""

from collections.abc import Iterator, Sequence

import numpy as np
from tqdm import tqdm

import trackopt
from benchmarks.papers import _common, _problems

AGENTS, PER_AGENT, POINTS, PENALTY = 10, 170, 50, 0.05
MIX = trackopt.mixing.Simulated(trackopt.mixing.ring(AGENTS))
RULES = {
    "decentralised SGD": trackopt.SGD(0.05),
    "DSGT": trackopt.DSGT(0.05, MIX),
    "GTAdam": trackopt.GTAdam(1e-3, MIX, eps=1e-4),
}


def distances(
    rule: trackopt.Rule, problem: _problems.Problem, steps: int, batch: int | None, seed: int
) -> Iterator[float]:
    """The agents' root mean square distance from the joint optimum, over its length."""
    random, x = np.random.default_rng(seed), np.zeros((AGENTS, problem.size))
    state = rule.init(x)
    for t in range(1, steps + 1):
        own = np.arange(PER_AGENT) if batch is None else random.integers(PER_AGENT, size=batch)
        state, x = rule.step(state, x, np.array([problem.grad(x[i], i * PER_AGENT + own) for i in range(AGENTS)]))
        x = x if hasattr(rule, "mix") else MIX(x)
        if t % (steps // POINTS) == 0:
            yield float(np.linalg.norm(x - problem.optimum) / np.linalg.norm(problem.optimum) / AGENTS**0.5)


def main(argv: Sequence[str] | None = None) -> None:
    parser = _common.parser(__doc__, seeds=3)
    parser.add_argument("--steps", type=int, default=6000)
    args = parser.parse_args(argv)
    features, labels = _problems.digits()
    by_digit = np.concatenate([np.flatnonzero(labels == digit)[:PER_AGENT] for digit in range(AGENTS)])
    problem = _problems.Softmax(features[by_digit], labels[by_digit], 650, PENALTY)
    figure, axes = _common.panels(1, 2)
    results: dict = {"full local gradients": {}, "batches of 32": {}}
    for panel, title, batch, seeds in zip(axes, results, (None, 32), (1, args.seeds), strict=True):
        for name, rule in tqdm(RULES.items(), title):
            results[title][name] = [list(distances(rule, problem, args.steps, batch, seed)) for seed in range(seeds)]
            _common.band(panel, args.steps // POINTS * np.arange(1, POINTS + 1), results[title][name], name)
        panel.set(title=title, xlabel="step", ylabel="relative distance from the optimum", yscale="log")
    axes[0].legend()
    rows = [
        [name, *(_common.spread((run[-1] for run in by[name]), ".2g") for by in results.values())] for name in RULES
    ]
    _common.print_table(["Rule", *results], rows)
    _common.finish(args.out, "decentralised", results, figure)


if __name__ == "__main__":
    main()
