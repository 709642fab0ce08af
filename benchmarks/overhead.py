"""The fixed cost of a step: small arrays beside Adam written by hand in NumPy, and how the cost grows."""

import gc
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

import trackopt
import trackopt.torch
from benchmarks.papers import _common
from trackopt.testing._speed.turns import Stopwatch, take_turns

Step = Callable[[], object]
Arrays = dict[str, np.ndarray]


def arrays(count: int, seed: int) -> Arrays:
    random = np.random.default_rng(seed)
    return {f"layer{index}": random.normal(size=10) for index in range(count)}


def adam_by_hand(count: int) -> Step:
    """The textbook's lines, on one array, or in a loop over several."""
    xs, gs = list(arrays(count, 0).values()), list(arrays(count, 1).values())
    ms, vs, t = [np.zeros(10) for _ in xs], [np.zeros(10) for _ in xs], 0

    def step() -> None:
        nonlocal t
        t += 1
        for i, g in enumerate(gs):
            ms[i] = m = 0.9 * ms[i] + 0.1 * g
            vs[i] = v = 0.999 * vs[i] + 0.001 * g * g
            xs[i] = xs[i] - 1e-3 * (m / (1 - 0.9**t)) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)

    return step


def functional(rule: trackopt.Rule, count: int, method: str = "step", as_tree: bool = False) -> Step:
    params, grads = arrays(count, 0), arrays(count, 1)
    x, g = (params, grads) if as_tree or count > 1 else (params["layer0"], grads["layer0"])
    state, take = rule.init(x), getattr(rule, method)

    def step() -> None:
        nonlocal state, x
        state, x = take(state, x, g)

    return step


def in_torch(count: int, groups: int = 1) -> Step:
    params = [torch.nn.Parameter(torch.from_numpy(x)) for x in arrays(count, 0).values()]
    for param, g in zip(params, arrays(count, 1).values(), strict=True):
        param.grad = torch.from_numpy(g)
    return trackopt.torch.Adam([{"params": params[first::groups]} for first in range(groups)]).step


def labelled(count: int) -> Step:
    rules = {f"layer{index}": trackopt.Adam() for index in range(count)}
    return functional(trackopt.Guarded(trackopt.Routed(rules, lambda path, x: path)), count)


def schedule(count: int) -> float:
    return 1e-3 / (1 + count) ** 0.5


# A name, the number of arrays of 10 values, and what makes the step from that number
SMALL: list[tuple[str, int, Callable[[int], Step]]] = [
    ("Adam", 1, partial(functional, trackopt.Adam())),
    ("Adam, in a dict", 1, partial(functional, trackopt.Adam(), as_tree=True)),
    ("Adam, `step_inplace`", 1, partial(functional, trackopt.Adam(), method="step_inplace")),
    ("Adam, with a schedule", 1, partial(functional, trackopt.Adam(schedule))),
    ("AdaTrack", 1, partial(functional, trackopt.AdaTrack())),
    ("RAT", 1, partial(functional, trackopt.RAT())),
    ("AutoBayes (global sums)", 1, partial(functional, trackopt.AutoBayes(1e-3))),
    ("MARS (a sum for each tensor)", 1, partial(functional, trackopt.MARS())),
    ("Averaged(Adam)", 1, partial(functional, trackopt.Averaged(trackopt.Adam()))),
    ("ScheduleFree(AdamW)", 1, partial(functional, trackopt.ScheduleFree(trackopt.AdamW(betas=(0.0, 0.999))))),
    ("Guarded(AdamW)", 1, partial(functional, trackopt.Guarded(trackopt.AdamW(), 1.0))),
    ("Averaged(Guarded(AdamW))", 1, partial(functional, trackopt.Averaged(trackopt.Guarded(trackopt.AdamW(), 1.0)))),
    ("Routed(Adam)", 1, partial(functional, trackopt.Routed({1: trackopt.Adam()}, lambda path, x: x.ndim))),
    ("Adam, in torch", 1, in_torch),
    ("Adam, 40 arrays", 40, partial(functional, trackopt.Adam())),
]
GROWING: dict[str, Callable[[int], Step]] = {
    "arrays": partial(functional, trackopt.Adam()),
    "labels": labelled,
    "tensors, in torch": in_torch,
    "groups, in torch": lambda count: in_torch(count, groups=count),
}


def seconds(steps: Sequence[Step], rounds: int, calls: int) -> list[float]:
    """The median time of each step. They take turns, `calls` at a time, after a round that is not timed."""
    gc.collect()

    def repeatedly(step: Step) -> None:
        for _ in range(calls):
            step()

    stopwatches = [Stopwatch(partial(repeatedly, step)) for step in steps]
    for stopwatch in stopwatches:
        stopwatch.work()
    for _ in range(rounds):
        take_turns(stopwatches)
    return [stopwatch.median().seconds / calls for stopwatch in stopwatches]


def main(argv: Sequence[str] | None = None) -> None:
    parser = _common.parser(__doc__)
    parser.add_argument("--rounds", type=int, default=101)
    parser.add_argument("--counts", type=int, nargs="+", default=[10, 100, 1000])
    args = parser.parse_args(argv)
    small = {name: seconds([make(count), adam_by_hand(count)], args.rounds, 50) for name, count, make in SMALL}
    rows = [[name, f"{1e6 * own:.1f}", f"{1e6 * peer:.1f}", f"{own / peer:.2f}"] for name, (own, peer) in small.items()]
    _common.print_table(["Step", "µs", "Adam by hand, µs", "Ratio"], rows)
    growth = {}
    for name, make in GROWING.items():
        times = [seconds([make(count)], 1 + args.rounds // 4, 1 + 1000 // count)[0] for count in args.counts]
        growth[name] = [own / count for own, count in zip(times, args.counts, strict=True)]
    rows = [[name, *[f"{1e6 * each:.2f}" for each in own]] for name, own in growth.items()]
    _common.print_table(["µs for each of", *[f"{count:,}" for count in args.counts]], rows)
    _common.finish(args.out, "overhead", {"small": small, "growth": growth})


if __name__ == "__main__":
    main()
