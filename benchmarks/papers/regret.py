"""The slopes of the AdaTrack paper's two regret bounds, on `|x - c_t|_1` over the box [-1, 1]^5, with `c_t` = +-0.5."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from tqdm import tqdm

import trackopt
from benchmarks.papers import _common

CHANGES = 1 / 3  # the moving optimum flips T^(1/3) times, for which the claimed slope is 2/3


def losses(rule: trackopt.Rule, centres: np.ndarray) -> np.ndarray:
    """Each step's loss for each seed. The propositions ask for a `b1` that decays and a constant `b3`."""
    x = np.zeros(centres.shape[1:])
    state, found = rule.init(x), []
    for count, centre in enumerate(centres):
        if count < 4000:  # by then b1 is below float64's resolution
            rule = replace(rule, betas=(0.9 * 0.99**count, *rule.betas[1:]))
        found.append(abs(x - centre).sum(axis=-1))
        rule.step_inplace(state, x, np.sign(x - centre))
        np.clip(x, -1, 1, out=x)
    return np.array(found)


def adatrack(lr: float | Callable[[int], float]) -> trackopt.Rule:
    return trackopt.AdaTrack(lr, betas=(0.9, 0.999, 0.9))


def static(horizons: np.ndarray, seeds: int) -> dict[str, np.ndarray]:
    # Unequal chances: with equal ones every point in between is as good, and any rule would pass.
    is_high = np.random.default_rng(0).random((horizons[-1], seeds, 5)) < 0.7
    centres, highs = is_high - 0.5, is_high.cumsum(axis=0)[horizons - 1]
    best = np.minimum(highs, horizons[:, None, None] - highs).sum(axis=-1)
    rules = {
        "AdaTrack, lr 0.5/sqrt(t)": adatrack(lambda count: 0.5 / (count + 1) ** 0.5),
        "Adam, lr 0.5/sqrt(t)": trackopt.Adam(lambda count: 0.5 / (count + 1) ** 0.5),
        "AdaTrack, lr 0.05": adatrack(0.05),
    }
    return {
        name: (losses(rule, centres).cumsum(axis=0)[horizons - 1] - best).T
        for name, rule in tqdm(rules.items(), "static")
    }


def dynamic(horizons: np.ndarray, seeds: int) -> dict[str, np.ndarray]:
    regrets: dict[str, list] = {}
    for horizon in tqdm(horizons, "dynamic"):
        # Each seed and coordinate flips at its own times, once in each block.
        phases = np.random.default_rng(horizon).uniform(0, 2, (seeds, 5))
        centres = (np.arange(horizon)[:, None, None] * horizon ** (CHANGES - 1) + phases) // 1 % 2 - 0.5
        for name, lr in (("lr 1/sqrt(T), as stated", horizon**-0.5), ("lr sqrt(P/T)", horizon ** (CHANGES / 2 - 0.5))):
            regrets.setdefault(f"AdaTrack, {name}", []).append(losses(adatrack(lr), centres).sum(axis=0))
    return {name: np.array(found).T for name, found in regrets.items()}


def main(argv: Sequence[str] | None = None) -> None:
    parser = _common.parser(__doc__, seeds=20)
    parser.add_argument("--steps", type=int, default=100_000, help="the longest horizon; the shortest is a hundredth")
    args = parser.parse_args(argv)
    horizons = np.geomspace(args.steps / 100, args.steps, 7).round().astype(int)
    results = {"static": static(horizons, args.seeds), "dynamic": dynamic(horizons, args.seeds)}
    figure, axes = _common.panels(1, 2)
    rows = []
    for panel, (kind, regrets), claim in zip(axes, results.items(), (1 / 2, (1 + CHANGES) / 2), strict=True):
        for name, runs in regrets.items():
            _common.band(panel, horizons, runs, name, marker=".")
            slopes = np.polyfit(np.log(horizons), np.log(runs.T), 1)[0]
            rows.append([kind, name, f"{claim:.3f}", _common.spread(slopes, ".3f")])
        first = np.median(next(iter(regrets.values()))[:, 0])
        panel.plot(horizons, first * (horizons / horizons[0]) ** claim, "k:", label=f"claimed slope, {claim:.2f}")
        panel.set(title=f"{kind} regret", xlabel="T", ylabel="regret", xscale="log", yscale="log")
        panel.legend()
    _common.print_table(["Regret", "Rule", "Claimed slope", "Slope"], rows)
    _common.finish(args.out, "regret", results, figure)


if __name__ == "__main__":
    main()
