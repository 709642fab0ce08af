"""Our paths and their peers, each set up to take one step at a time."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle
from math import prod
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch

import trackopt
import trackopt.torch
from benchmarks.loads import Shapes
from trackopt._data.codecs import PARAMS, codec_for
from trackopt._data.leaves import GRADIENTS
from trackopt._rule import routes_of
from trackopt._step.traces import rehearsal
from trackopt.backends.arrays.layout import ITEMSIZE
from trackopt.testing._catalogue import catalogue
from trackopt.testing._libraries import probe

RULES = {name: rule for name, (rule, params) in catalogue().items() if params is None and name != "Routed"}
RULES |= {
    "SGD, plain": trackopt.SGD(),
    "SARAH(AdaTrack)": trackopt.SARAH(rule=trackopt.AdaTrack()),
    # With a mix that only copies: the cost of the stages around the kernel, without any messages.
    **{kind.__name__: kind(0.01, lambda array: array) for kind in (trackopt.DSGT, trackopt.GTAdam)},
}


class Stepper(NamedTuple):
    step: Callable[[], object]
    prepare: Callable[[], object] = lambda: None  # not timed: it puts other gradient arrays in place


class Setting(NamedTuple):
    shapes: Shapes
    dtype: str
    device: str

    @property
    def values(self) -> int:
        return sum(map(prod, self.shapes))

    def tensors(self) -> list[torch.Tensor]:
        noise = torch.randn(2**16 + 1, device=self.device).to(getattr(torch, self.dtype))
        return [noise.repeat(-(-prod(s) // len(noise)))[: prod(s)].reshape(s).clone() for s in self.shapes]

    def arrays(self, library: str) -> list[Any]:
        if library == "torch":
            return self.tensors()
        return trackopt.convert(self.tensors(), probe(library).like)

    def wait(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()


def bytes_moved(rule: trackopt.Rule, dtype: str) -> int:
    """For each value, over all passes: read from the rule's own programs."""
    programs = [trace.programs[0] for trace in rehearsal(routes_of(rule).any, codec=codec_for(dtype))]
    names = [name for program in programs for name in (*program.loads, *dict(program.stores))]
    return sum(ITEMSIZE[dtype] if name in (PARAMS, *GRADIENTS) else max(ITEMSIZE[dtype], 4) for name in names)


def functional(rule: trackopt.Rule, library: str, path: str, setting: Setting) -> Stepper:
    params, first, second = (setting.arrays(library) for _ in range(3))
    state = rule.init(
        params, first if rule.refreshes else None, n_batches=9 if rule.second_gradient == "table" else None
    )
    pairs = [trackopt.Paired(first, second), trackopt.Paired(second, first)]
    run, gradients = [state, params], cycle(pairs if rule.second_gradient else [first, second])
    method = getattr(rule, {"pure": "step", "reference": "step_reference"}.get(path, "step_inplace"))

    def step() -> None:
        run[:] = method(*run, next(gradients))

    trackopt._functional._plan_cache.cache_clear()
    if path == "ElementwiseKernel":  # the plan that is made now is kept
        with mock.patch("trackopt._step.calls.is_dense", return_value=False):
            step()
    return Stepper(step)


def torch_optimizer(make: Callable[[Any], torch.optim.Optimizer], setting: Setting, compiled: bool = False) -> Stepper:
    params, gradients = list(map(torch.nn.Parameter, setting.tensors())), cycle([setting.tensors(), setting.tensors()])
    optimizer = make(params)

    def prepare() -> None:
        for param, gradient in zip(params, next(gradients), strict=True):
            param.grad = gradient

    torch.compiler.reset()
    return Stepper(torch.compile(optimizer.step) if compiled else optimizer.step, prepare)


def optax_adam(setting: Setting) -> Stepper:
    import jax
    import optax

    adam, params = optax.adam(1e-3), setting.arrays("jax")
    run, gradients = [adam.init(params), params], cycle([setting.arrays("jax"), setting.arrays("jax")])

    @partial(jax.jit, donate_argnums=(0, 1))
    def update(state: Any, params: Any, grads: Any) -> tuple[Any, Any]:
        updates, state = adam.update(grads, state)
        return state, optax.apply_updates(params, updates)

    def step() -> None:
        run[:] = jax.block_until_ready(update(*run, next(gradients)))

    return Stepper(step)


def copies(setting: Setting) -> list[Stepper]:
    """Ways to copy as many float32 values as the load has. The fastest sets the limit."""
    source, target = (torch.ones(setting.values, device=setting.device) for _ in range(2))
    ways = [Stepper(partial(target.copy_, source))]
    if setting.device == "cpu":
        n = torch.get_num_threads()
        pool, parts = ThreadPoolExecutor(n), [np.array_split(tensor.numpy(), n) for tensor in (target, source)]
        ways.append(Stepper(lambda: list(pool.map(np.copyto, *parts))))
    return ways


def clipped_adamw(params: list[torch.Tensor]) -> torch.optim.Optimizer:
    optimizer = torch.optim.AdamW(params, fused=True)
    optimizer.register_step_pre_hook(lambda *_: [torch.nn.utils.clip_grad_norm_(params, 1.0), None][1])
    return optimizer


FUSED_ADAM = "torch Adam, fused"
PEERS: dict[str, Callable[[Setting], Stepper]] = {
    FUSED_ADAM: partial(torch_optimizer, partial(torch.optim.Adam, fused=True)),
    "torch AdamW, fused, clipped": partial(torch_optimizer, clipped_adamw),
    "torch Adam, default": partial(torch_optimizer, torch.optim.Adam),
    "torch Adam, compiled": partial(torch_optimizer, torch.optim.Adam, compiled=True),
    "torch RAdam": partial(torch_optimizer, torch.optim.RAdam),
    "optax Adam, jit": optax_adam,
}


def ours(name: str, library: str, path: str, setting: Setting) -> Stepper:
    if path.startswith("optimizer"):
        return torch_optimizer(partial(trackopt.torch.Optimizer, rule=RULES[name]), setting)
    return functional(RULES[name], library, path, setting)
