"""Figure 2 of the AdaTrack paper: Rosenbrock and Rastrigin, and the share of learning rates that succeed."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np

import trackopt
from benchmarks.papers import _common

NAMES = ("SGD", "Adam", "AdaBound", "RAdam", "AdaTrack", "RAT")
# A run succeeds if its last steps all stay this close to the optimum. Rastrigin's next minimum is 1 away.
NEAR, LAST = 0.1, 20


def rosenbrock(x: jax.Array) -> jax.Array:
    return (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2


def rastrigin(x: jax.Array) -> jax.Array:
    return 20 + (x**2 - 10 * jnp.cos(2 * jnp.pi * x)).sum(axis=0)


# The start, the optimum and the window to draw.
FUNCTIONS = {rosenbrock: ((-2, 2), (1, 1), (-2.3, 2, -1, 3.5)), rastrigin: ((-2, 3.5), (0, 0), (-4.5, 4.5, -4.5, 4.5))}


def path(name: str, function: Callable, clip: bool, steps: int, lr: jax.Array) -> jax.Array:
    rule = trackopt.AdaBound(lr, base_lr=1) if name == "AdaBound" else getattr(trackopt, name)(lr)
    if name == "AdaBound":  # its default, base_lr = lr, which the constructor cannot take from a traced lr
        object.__setattr__(rule, "base_lr", lr)

    def step(run: tuple, _: None) -> tuple:
        g = jax.grad(function)(run[1])
        return rule.step(*run, trackopt.clip_by_global_norm(g, 1) if clip else g), run[1]

    start = jnp.array(FUNCTIONS[function][0], float)
    return jax.lax.scan(step, (rule.init(start), start), length=steps + 1)[1]


@jax.enable_x64(True)
def main(argv: Sequence[str] | None = None) -> None:
    parser = _common.parser(__doc__)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--rates", type=int, default=2000, help="learning rates, log-spaced from 1e-4 to 10")
    args = parser.parse_args(argv)
    rates = np.geomspace(1e-4, 10, args.rates)
    figure, axes = _common.panels(2, 2, width=5.5)
    results: dict = {}
    for panel, (function, clip) in zip(axes, product(FUNCTIONS, (True, False)), strict=True):
        (_, optimum, window), title = FUNCTIONS[function], f"{function.__name__.title()}, {'' if clip else 'un'}clipped"
        grid = np.meshgrid(np.linspace(*window[:2], 300), np.linspace(*window[2:], 300))
        panel.contour(*grid, np.log1p(function(jnp.array(grid))), 12, colors="0.8", linewidths=0.6)
        results[title] = {}
        for name in NAMES:
            paths = np.asarray(jax.jit(jax.vmap(partial(path, name, function, clip, args.steps)))(rates))
            with np.errstate(all="ignore"):
                misses = np.nan_to_num(np.linalg.norm(paths[:, -LAST:] - optimum, axis=2).max(axis=1), nan=np.inf)
                lengths = np.linalg.norm(np.diff(paths, axis=1), axis=2).sum(axis=1)
            # Drawn: the shortest run that succeeds, or else the closest of those that do not bounce about.
            succeeds = misses < NEAR
            best = np.where(succeeds, lengths, np.inf) if succeeds.any() else np.where(lengths < 20, misses, np.inf)
            best = best.argmin()
            results[title][name] = {"share": succeeds.mean(), "drawn lr": rates[best], "miss": misses[best]}
            (line,) = panel.plot(*paths[best].T, lw=1.1, alpha=0.8, label=name)
            panel.plot(*paths[best, -1], "o", color=line.get_color())
        panel.plot(*optimum, "k+", markersize=14)
        panel.set(title=f"{title}: each rule's best run", xlim=window[:2], ylim=window[2:])
        panel.grid(False)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right center")
    _common.print_table(
        ["Rule", *results], [[name, *(f"{by[name]['share']:.2%}" for by in results.values())] for name in NAMES]
    )
    _common.finish(args.out, "landscapes", results, figure)


if __name__ == "__main__":
    main()
