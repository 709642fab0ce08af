"""What half-precision autocast does to the estimate of each rule that takes `g - h`.

A rule trains a digits network on float32 gradients. Beside it runs a copy that sees the same points and batches
through autocast. The table gives the distance between their estimates, over the norm of the true gradient.
SGD's line is the rounding of a single gradient, which mixed-precision training accepts.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from tqdm import tqdm

import trackopt
from benchmarks.papers import _common, _problems

LR = 0.05
# Each rule, and its estimate, from the state after a step and that step's gradients.
RULES: dict[str, tuple[trackopt.Rule, Callable[[dict, Tensor, Tensor], Tensor]]] = {
    "SGD": (trackopt.SGD(LR), lambda state, g, h: g),
    "SVRG": (trackopt.SVRG(LR), lambda state, g, h: g - h + state["full"]),
    "MARS, exact": (trackopt.MARS(3e-4, exact=True), lambda state, g, h: state["m"]),
    "STORM": (trackopt.STORM(), lambda state, g, h: state["v"]),
    "STORM, c=0.1": (trackopt.STORM(c=0.1), lambda state, g, h: state["v"]),  # a small `a`, as late in a long run
    "ROOT-SGD": (trackopt.ROOTSGD(LR), lambda state, g, h: state["v"]),
    "SPIDER": (trackopt.SPIDER(LR, 0.1), lambda state, g, h: state["v"]),
    "SARAH": (trackopt.SARAH(LR), lambda state, g, h: state["v"]),
}


def measured_steps(steps: int) -> list[int]:
    """A hundredth of the run, a tenth and its end, as far as the run is long enough to have them."""
    return [step for step in (steps // 100, steps // 10, steps) if step]


def errors(name: str, dtype: torch.dtype, steps: int, seed: int) -> Iterator[float]:
    (rule, estimate), problem = RULES[name], _problems.digits_network()
    features, labels = torch.tensor(problem.features).float(), torch.tensor(problem.targets)

    def grad(x: Tensor, batch: Tensor | slice, half: bool) -> Tensor:
        x = x.detach().requires_grad_()
        with torch.autocast("cpu", dtype, enabled=half):
            first, second = problem.layers(x)
            scores = (features[batch] @ first).tanh() @ second
        loss = torch.nn.functional.cross_entropy(scores.float(), labels[batch])
        return torch.autograd.grad(loss, x)[0] + problem.penalty * x.detach()

    x, everything = torch.tensor(problem.start(seed)).float(), slice(None)
    states = [rule.init(x, grad(x, everything, half) if rule.refreshes else None) for half in (False, True)]
    for t, batch in enumerate(torch.randint(problem.n, (steps, 128), generator=torch.Generator().manual_seed(seed)), 1):
        estimates, moved = [], []
        for half in (False, True):
            g = grad(x, batch, half)
            h = grad(rule.anchor(states[half], x), batch, half) if rule.second_gradient else g
            states[half], point = rule.step(states[half], x, trackopt.Paired(g, h) if rule.second_gradient else g)
            estimates.append(estimate(states[half], g, h))
            moved.append(point)
        if t in measured_steps(steps):
            yield float((estimates[1] - estimates[0]).norm() / grad(x, everything, False).norm())
        x = moved[0]


def main(argv: Sequence[str] | None = None) -> None:
    parser = _common.parser(__doc__, seeds=3)
    parser.add_argument("--steps", type=int, default=1000, help="steps after the one refresh")
    args = parser.parse_args(argv)
    results, rows = {}, []
    for name in tqdm(RULES):
        results[name] = {
            str(dtype): [list(errors(name, dtype, args.steps, seed)) for seed in range(args.seeds)]
            for dtype in (torch.bfloat16, torch.float16)
        }
        by_time = [list(zip(*runs, strict=True)) for runs in results[name].values()]
        rows.append([name, *(_common.spread(cell, ".2g") for cell in (*by_time[0], by_time[1][-1]))])
    times = (f"bfloat16, step {step}" for step in measured_steps(args.steps))
    _common.print_table(["Rule", *times, f"float16, step {args.steps}"], rows)
    _common.finish(args.out, "autocast", results)


if __name__ == "__main__":
    main()
