"""Where AdaTrack's tracking term matters, on a digits network: its size beside Adam's term, and its effect."""

from collections.abc import Sequence

import numpy as np
from tqdm import tqdm

import trackopt
from benchmarks.papers import _common, _problems

LR = 1e-3
USUAL = {"loss scale": 1, "batch size": 32, "b3": 0.9}
VARIED = {"loss scale": (1, 1e2, 1e3, 1e4, 1e5), "batch size": (1, 8, 32, 256), "b3": (0, 0.5, 0.9, 0.99)}


def outcome(setting: dict, steps: int, seed: int) -> tuple[float, float]:
    """The tracking term's mean norm over that of Adam's term, and AdaTrack's final loss over Adam's."""
    problem, adam = _problems.digits_network(), trackopt.Adam(LR)
    tracking = trackopt.AdaTrack(LR, betas=(0.9, 0.999, setting["b3"]))
    x, y, zero = problem.start(seed), problem.start(seed), np.zeros(problem.size)
    state, adam_state, sizes = tracking.init(x), adam.init(y), []
    for t, batch in enumerate(np.random.default_rng(seed).integers(problem.n, size=(steps, setting["batch size"]))):
        g = setting["loss scale"] * problem.grad(x, batch)
        if t % 20 == 0:  # both moves from AdaTrack's own state; their difference is the tracking term
            plain = adam.step(adam.adopt({key: state[key] for key in state if key != "e"}), zero, g)[1]
            sizes.append(np.linalg.norm(tracking.step(state, zero, g)[1] - plain) / np.linalg.norm(plain))
        tracking.step_inplace(state, x, g)
        adam.step_inplace(adam_state, y, setting["loss scale"] * problem.grad(y, batch))
    return float(np.mean(sizes)), problem.loss(x) / problem.loss(y)


def main(argv: Sequence[str] | None = None) -> None:
    parser = _common.parser(__doc__, seeds=5)
    parser.add_argument("--steps", type=int, default=2000)
    args = parser.parse_args(argv)
    figure, axes = _common.panels(2, 3, width=4)
    results, rows = {}, []
    for column, (name, values) in enumerate(VARIED.items()):
        found = [
            [outcome({**USUAL, name: v}, args.steps, seed) for v in values] for seed in tqdm(range(args.seeds), name)
        ]
        sizes, ratios = results[name] = np.moveaxis(found, -1, 0)
        for panel, runs, label in zip(
            axes[column::3], (sizes, ratios), ("tracking term / Adam's term", "final loss / Adam's"), strict=True
        ):
            _common.band(panel, values, runs, label, marker=".")
            panel.set(xlabel=name, ylabel=label, xscale="linear" if name == "b3" else "log")
            if abs(runs - 1).max() > 0.01:
                panel.set(yscale="log")
            else:
                panel.set(ylim=(0.99, 1.01))
        rows += [
            [f"{name} {v:g}", _common.spread(s, ".2g"), _common.spread(r, ".4f")]
            for v, s, r in zip(values, sizes.T, ratios.T, strict=True)
        ]
    _common.print_table(["Setting", "Tracking term / Adam's term", "Final loss / Adam's"], rows)
    _common.finish(args.out, "tracking-term", results, figure)


if __name__ == "__main__":
    main()
