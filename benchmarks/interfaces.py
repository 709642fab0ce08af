"""Large steps through each interface, each in turns with the peer that its target names."""

import gc
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
import optax
import torch

import trackopt
import trackopt.optax
import trackopt.torch
from benchmarks.gpu_steps import on_foreach
from benchmarks.papers import _common
from trackopt._recipe.passes import Scope
from trackopt.backends.arrays import Array, Namespace
from trackopt.backends.cpu import jit, kernels
from trackopt.testing._speed.loads import LOADS
from trackopt.testing._speed.turns import Stopwatch, take_turns

Shapes = list[tuple[int, ...]]
Step = Callable[[], object]
Make = Callable[[Shapes], Step]
SHAPES: dict[str, Callable[[], Shapes]] = {
    "flat": LOADS["flat"],
    "ResNet-34": LOADS["ResNet-34"],
    "6 blocks of GPT-2": lambda: LOADS["GPT-2"]()[2 : 2 + 6 * 12],
    "small MLP": lambda: [(500, 784), (500,), *[(500, 500), (500,)] * 4],
    "300 odd tensors": lambda: [(7 + n % 13, 31 + n % 17) for n in range(300)],
    "embedding": lambda: [(500_000, 64)],
}


@dataclass(frozen=True)
class WithFunction(trackopt.Rule):
    """Adam, with one of the C library's functions in the place of its division."""

    function: str
    lr: float = 1e-3

    slots = ("m", "v")

    def update(self, xp: Namespace, k: Scope, x: Array, g: Array, s: Scope) -> Array:
        s.m, s.v = 0.9 * s.m + 0.1 * g, 0.999 * s.v + 0.001 * g * g
        if self.function == "atan2":
            return x - k.lr * xp.atan2(s.m, xp.sqrt(s.v))
        return x - k.lr * (xp.tanh(s.m) if self.function == "tanh" else s.m * xp.exp(-s.v))


@dataclass(frozen=True)
class RowScaled(trackopt.Rule):
    """Momentum, with one step size for each row."""

    lr: float = 1e-3

    slots = {"m": "mean", "rows": trackopt.Slot(lambda shape: (shape[0], *[1] * (len(shape) - 1)))}  # noqa: RUF012

    def update(self, xp: Namespace, k: Scope, x: Array, g: Array, s: Scope) -> Array:
        s.m = 0.9 * s.m + 0.1 * g
        return x - k.lr * s.m / (1 + s.rows)


def tensors(shapes: Shapes, seed: int) -> list[torch.Tensor]:
    generator = torch.Generator().manual_seed(seed)
    return [0.1 * torch.randn(shape, generator=generator) for shape in shapes]


def in_torch(make: Callable[..., torch.optim.Optimizer], shapes: Shapes, **to: object) -> Step:
    def converted(seed: int) -> list[torch.Tensor]:
        return [x.to(**(to if x.ndim == 4 else {"dtype": to.get("dtype")})) for x in tensors(shapes, seed)]

    params = list(map(torch.nn.Parameter, converted(0)))
    for param, gradient in zip(params, converted(1), strict=True):
        param.grad = gradient
    return make(params).step


def our_class(rule: trackopt.Rule, **to: object) -> Make:
    return partial(in_torch, partial(trackopt.torch.Optimizer, rule=rule), **to)


fused_adam = partial(in_torch, partial(torch.optim.Adam, fused=True))


def functional(convert: Callable[[torch.Tensor], Array], shapes: Shapes) -> Step:
    rule, (params, grads) = trackopt.AdaTrack(), (list(map(convert, tensors(shapes, seed))) for seed in (0, 1))
    run = [rule.init(params), params]
    return lambda: run.__setitem__(slice(None), rule.step(*run, grads))


def jitted(init: Callable[..., object], step: Callable[..., object], shapes: Shapes) -> Step:
    params, grads = ([jax.numpy.array(x.numpy()) for x in tensors(shapes, seed)] for seed in (0, 1))
    run, step = [init(params), params], jax.jit(step, donate_argnums=(0, 1))
    return lambda: run.__setitem__(slice(None), jax.block_until_ready(step(*run, grads)))


def under_jit(rule: trackopt.Rule) -> Make:
    return partial(jitted, rule.init, rule.step)


def in_optax(transform: optax.GradientTransformation) -> Make:
    def step(state: optax.OptState, params: list[Array], grads: list[Array]) -> tuple[optax.OptState, list[Array]]:
        updates, state = transform.update(grads, state, params)
        return state, optax.apply_updates(params, updates)

    return partial(jitted, transform.init, step)


@contextmanager
def _only_avx2() -> Iterator[None]:
    features = jit.cpu_features()
    fewer = type(features)(
        {name: has and not name.startswith(("avx512", "avx10", "evex")) for name, has in features.items()}
    )
    with mock.patch.multiple(jit, cpu_name=lambda: "haswell", cpu_features=lambda: fewer, _engines=_avx2_engines()):
        kernels.compile_kernel.cache_clear()
        yield
    kernels.compile_kernel.cache_clear()


@cache
def _avx2_engines() -> dict[str, object]:
    return {}  # machine code must never be freed


def with_avx2(make: Make, shapes: Shapes) -> Step:
    step = make(shapes)
    with _only_avx2():
        step()
    return step


def sparse(kind: Callable[..., torch.optim.Optimizer], shapes: Shapes) -> Step:
    """4,096 rows, which are other ones on each step."""
    (shape,), generator = shapes, torch.Generator().manual_seed(0)
    param, values = torch.nn.Parameter(*tensors(shapes, 0)), tensors([(4096, shape[1])], 1)[0]
    optimizer = kind([param])

    def step() -> None:
        indices = torch.randint(shape[0], (1, 4096), generator=generator)
        param.grad = torch.sparse_coo_tensor(indices, values, shape, check_invariants=False)
        optimizer.step()

    return step


def whole_run(size: int, by_minimize: bool, shapes: Shapes) -> Step:
    """Steps on a quadratic, with one batch."""
    centre, rule, steps = np.linspace(0, 1, size), trackopt.Adam(), 20 if size > 10**4 else 500

    def by_hand() -> None:
        x = np.zeros(size)
        state = rule.init(x)
        for _ in range(steps):
            rule.step_inplace(state, x, x - centre)

    options = {"n_samples": 1, "optimizer": rule, "epochs": steps, "tol": 0, "progress": False}
    return partial(trackopt.minimize, lambda x, _: x - centre, np.zeros(size), **options) if by_minimize else by_hand


def rest() -> None:
    time.sleep(0.015)  # until torch's threads stop spinning


class Row(NamedTuple):
    """`pause` comes before each turn."""

    name: str
    load: str
    ours: Make
    peer_name: str
    peer: Make
    target: float
    pause: Step = rest


def rows() -> Iterator[Row]:
    numpy_step, torch_step = partial(functional, torch.Tensor.numpy), partial(functional, torch.clone)
    fused, adam, large = ("fused Adam", fused_adam), ("optax's Adam", in_optax(optax.adam(1e-3))), list(SHAPES)[:3]
    compact = our_class(trackopt.Compact(trackopt.AdamW()), dtype=torch.bfloat16)
    square = torch.ones(400, 400)
    for load in large:
        yield Row("`step`, NumPy", load, numpy_step, *fused, 1.4)
        yield Row("`step`, torch", load, torch_step, "`step`, NumPy", numpy_step, 1.3)
    for load in (*large, "small MLP"):
        yield Row("right after a product", load, our_class(trackopt.AdaTrack()), *fused, 1, lambda: square @ square)
    for load in large:
        for rule in (trackopt.AdaTrack(), trackopt.AdamW()):
            yield Row(f"{type(rule).__name__}, `jax.jit`", load, under_jit(rule), *adam, 1)
            yield Row(f"{type(rule).__name__}, optax", load, in_optax(trackopt.optax.transform(rule)), *adam, 1.3)
    for load in large:
        yield Row("compact bfloat16", load, compact, *fused, 0.9)
        if jit.cpu_features().get("avx512f"):
            yield Row("compact bfloat16, AVX2", load, partial(with_avx2, compact), *fused, 1.4)
    last = partial(compact, memory_format=torch.channels_last)
    yield Row("compact, `channels_last`", "ResNet-34", last, "contiguous", compact, 1.3)
    for load in large:
        yield Row("Adafactor", load, our_class(trackopt.Adafactor()), *fused, 2)
    for load in large[1:]:
        yield Row("a slot for each row", load, our_class(RowScaled()), *fused, 2)
    foreach = partial(in_torch, partial(torch.optim.Adam, foreach=True))
    for load in (*large, "300 odd tensors"):
        yield Row(
            "foreach path", load, partial(on_foreach, our_class(trackopt.AdaTrack())), "foreach Adam", foreach, 1.5
        )
    for function in ("exp", "tanh", "atan2"):
        yield Row(f"a rule with `{function}`", large[2], our_class(WithFunction(function)), *fused, 3)
    ours, theirs = partial(sparse, trackopt.torch.Adam), partial(sparse, torch.optim.SparseAdam)
    yield Row("sparse Adam", "embedding", ours, "`SparseAdam`", theirs, 0.7)
    for size in (100, 10**6):
        ours, theirs = partial(whole_run, size, True), partial(whole_run, size, False)
        yield Row("`minimize`", f"{size:,} values", ours, "`step_inplace`", theirs, 2)


def seconds(row: Row, rounds: int, shrink: int) -> list[float]:
    """Ours and the peer's, after three rounds that are not timed."""
    gc.collect()
    shapes = [(max(1, first // shrink), *others) for first, *others in SHAPES.get(row.load, list)()]
    stopwatches = [Stopwatch(make(shapes)) for make in (row.ours, row.peer)]
    for _ in range(3 + rounds):
        take_turns(stopwatches, row.pause)
    for stopwatch in stopwatches:
        del stopwatch.laps[:3]
    return [stopwatch.median().seconds for stopwatch in stopwatches]


def time_rows(name: str, description: str, rows: Iterator[Row], argv: Sequence[str] | None) -> None:
    parser = _common.parser(description)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--shrink", type=int, default=1, help="divides every first axis")
    parser.add_argument("--only", nargs="+", default=[""], help="the rows whose names hold one of these words")
    args = parser.parse_args(argv)
    results, table = {}, []
    for row in rows:
        if any(word in row.name for word in args.only):
            own, peer = results[f"{row.name}: {row.load}"] = seconds(row, args.rounds, args.shrink)
            table.append([row.name, row.load, f"{1e3 * own:.3g}", row.peer_name, f"{own / peer:.2f}", row.target])
    _common.print_table(["Work", "Load", "ms", "Peer", "Ratio", "Target"], table)
    _common.finish(args.out, name, results)


def main(argv: Sequence[str] | None = None) -> None:
    time_rows("interfaces", __doc__, rows(), argv)


if __name__ == "__main__":
    main()
