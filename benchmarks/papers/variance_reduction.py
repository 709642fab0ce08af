"""The two-gradient rules beside SGD, Adam and AdaTrack, each with a tuned constant lr; and the paper's Table 1."""

import time
from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np

import trackopt
from benchmarks.papers import _common, _problems
from benchmarks.papers._problems import Problem

BATCH = 32
METHODS: dict[str, Callable[[float], trackopt.Rule]] = {
    **{name: getattr(trackopt, name) for name in ("SGD", "Adam", "AdaTrack", "MARS", "SARAH")},
    "SPIDER": lambda lr: trackopt.SPIDER(lr, radius=0.1),
    "ROOT-SGD": trackopt.ROOTSGD,
    "STORM": lambda k: trackopt.STORM(k, c=0.1 / k**2),  # a then starts near 0.1, whatever k is
    **{name: getattr(trackopt, name) for name in ("SVRG", "SAG", "SAGA")},
}


def trace(problem: Problem, passes: int, rule: trackopt.Rule, seed: int) -> np.ndarray:
    """After each epoch: the passes over the data that the rule has needed, the seconds, and the gap.

    `minimize` takes a full gradient after each epoch to test for convergence. It is charged, in passes and in
    time, only to the rules that are refreshed with it.
    """
    calls_per_pass = -(-problem.n // BATCH)
    stamps, rows, uncharged = [], [], [0.0]

    def grad(x: np.ndarray, indices: np.ndarray) -> np.ndarray:
        stamps.append(time.process_time())
        return problem.grad(x, indices)

    def record(result: trackopt.Result) -> None:
        free = 0 if rule.refreshes else 1
        now = time.process_time()
        uncharged[0] += free * (now - stamps[-calls_per_pass])
        begun = stamps[free * calls_per_pass]
        # The last full gradient has not been used yet.
        used = result.njev / calls_per_pass - (result.epochs + 1 if free else 1)
        rows.append((used, now - begun - uncharged[0], problem.gap(result.x)))
        uncharged[0] += time.process_time() - now
        if used >= passes:
            raise StopIteration

    options = {"n_samples": problem.n, "batch_size": BATCH, "epochs": passes, "tol": 0, "seed": seed}
    with np.errstate(all="ignore"):
        result = trackopt.minimize(grad, problem.start(seed), optimizer=rule, callback=record, **options)
    return np.array(rows) if "callback" in result.message else np.array([[passes, np.nan, np.inf]])


def table_1() -> list[list]:
    """Counted on a run, not declared."""
    problem, rows = _problems.regression(4, 1, n=10 * BATCH), []
    for name, make in METHODS.items():
        rule, x = make(0.01), problem.start(0)
        result = trackopt.minimize(
            problem.grad, x, n_samples=problem.n, optimizer=rule, batch_size=BATCH, epochs=1, tol=0
        )
        has_table = rule.second_gradient == "table"
        state = rule.init(x, x if rule.refreshes else None, n_batches=10 if has_table else None)
        arrays = sum(array.shape == x.shape for array in state.values())
        stored = f"{arrays}, and one for each batch" if has_table else str(arrays)
        rows.append([name, (result.njev - 2 * 10) // result.nit, stored])
    return rows


def main(argv: Sequence[str] | None = None) -> None:
    parser = _common.parser(__doc__, seeds=3)
    parser.add_argument("--passes", type=int, default=60, help="gradient evaluations, in passes over the data")
    args = parser.parse_args(argv)
    problems = {"digits softmax": _problems.digits_softmax(), "digits network": _problems.digits_network()}
    figure, axes = _common.panels(2, 2, width=6)
    results: dict = {title: {} for title in problems}
    for row, (title, problem) in enumerate(problems.items()):
        traced = cache(partial(trace, problem, args.passes))
        entries = _common.tuned(METHODS, lambda rule, seed, traced=traced: traced(rule, seed)[-1, 2], args.seeds)
        for number, (name, entry) in enumerate(entries.items()):
            runs = [traced(entry.rule, run.seed) for run in entry.runs]
            results[title][name] = {**entry.settings, "runs": runs}
            whole = np.array([run for run in runs if len(run) == max(map(len, runs))])
            for column in (0, 1):
                style = {"linestyle": "--" if number < 4 else "-", "color": "k" if number == 0 else f"C{number - 1}"}
                _common.band(
                    axes[2 * row + column], np.median(whole[..., column], axis=0), whole[..., 2], name, **style
                )
        for panel, cost in zip(axes[2 * row :], ("gradient evaluations / n", "CPU seconds"), strict=False):
            panel.set(title=title, xlabel=cost, ylabel="optimality gap" if problem.least else "loss", yscale="log")
    axes[2].set_ylim(top=0.3), axes[3].set_ylim(top=0.3)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right center")
    rows = [
        [*counted, *(f"{np.median([run[-1, 2] for run in by[counted[0]]['runs']]):.3g}" for by in results.values())]
        for counted in table_1()
    ]
    _common.print_table(["Rule", "Gradients a step", "Stored arrays", "Softmax: gap", "Network: loss"], rows)
    _common.finish(args.out, "variance-reduction", results, figure)


if __name__ == "__main__":
    main()
