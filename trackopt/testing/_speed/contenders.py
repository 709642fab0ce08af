"""Our paths, their peers and the memory's limit, each set up to take one step at a time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from itertools import cycle
from math import prod
from typing import Literal, NamedTuple, Protocol

from trackopt._engine.analysis import trace_all_segments
from trackopt._engine.lowered import schedule_of
from trackopt._engine.traces import Untraced
from trackopt._functional import Paired
from trackopt._protocol.rule import Rule, routes_of
from trackopt._recipe.passes import Pass, Scope, Sums, Update
from trackopt._recipe.recipe import Recipe
from trackopt._state.codecs import EXPONENT, LEAST_COMPACT, PARAMS, Codec, arithmetic_dtype, codec_for
from trackopt._state.leaves import ANCHOR_GRADS, GRADIENTS, GRADS
from trackopt._state.tree import Tree, flatten
from trackopt.backends.arrays import Array, Namespace, is_array
from trackopt.backends.arrays.layout import BYTES
from trackopt.testing._agreement.problem import first_state
from trackopt.testing._libraries import Library
from trackopt.testing._speed.loads import Load, load_of

Traffic = tuple[tuple[tuple[str, ...], tuple[str, ...]], ...]  # for each pass, the arrays that it reads and writes


class Contender(NamedTuple):
    """An optimizer with parameters and gradients of its own."""

    step: Callable[[], object]
    params: Callable[[], list[Array]]
    state: Callable[[], list[Array]]  # a peer's may also hold plain numbers
    prepare: Callable[[], object] = lambda: None  # not timed: it puts other gradient arrays in place

    def stored_bytes(self, library: Library) -> int:
        arrays = [a for a in (*self.params(), *self.state()) if is_array(a) and a.ndim]
        arrays = [part for a in arrays for part in _parts(a)]
        return sum(prod(a.shape) * BYTES.get(library.adapter.dtype_name(a), 1) for a in arrays)


class TorchOptimizer(Protocol):
    """What is used of `torch.optim.Optimizer`, which cannot be named here without importing torch."""

    @property
    def state(self) -> Mapping[Array, Mapping[str, Array]]: ...

    def step(self) -> object: ...


def _parts(array: Array) -> list[Array]:
    """What a tensor subclass, such as torchao's, really holds."""
    names = array.__tensor_flatten__()[0] if hasattr(array, "__tensor_flatten__") else ()
    return [getattr(array, name) for name in names] or [array]


def functional(rule: Rule, library: Library, path: str, load: Load) -> Contender:
    params, first, second = (load.tree(library, seed) for seed in range(3))
    state = first_state(rule, params, lambda: first)
    gradients = cycle([Paired(first, second), Paired(second, first)] if rule.second_gradient else [first, second])
    method = library.stepper(rule, path, donate=True)

    def step() -> None:
        nonlocal state, params
        state, params = method(state, params, next(gradients))

    return Contender(step, params=lambda: list(flatten(params, PARAMS).values()), state=lambda: list(state.values()))


def in_torch(
    make: Callable[[list[tuple[str, Array]]], TorchOptimizer], library: Library, load: Load, compiled: bool = False
) -> Contender:
    """`make` gets the named parameters."""
    import torch

    params = list(map(torch.nn.Parameter, load.arrays(library, 0)))
    gradients = cycle([load.arrays(library, 1), load.arrays(library, 2)])
    optimizer = make([(path[1:], param) for path, param in zip(load.shapes, params, strict=True)])

    def prepare() -> None:
        for param, gradient in zip(params, next(gradients), strict=True):
            param.grad = gradient

    def state() -> list[Array]:
        return [value for entry in optimizer.state.values() for value in entry.values()]

    step = torch.compile(optimizer.step) if compiled else optimizer.step
    return Contender(step, params=lambda: list(params), state=state, prepare=prepare)


def ours(rule: Rule, library: Library, path: str, load: Load) -> Contender:
    if path != "optimizer":
        return functional(rule, library, path, load)
    from trackopt.torch import Optimizer

    return in_torch(partial(Optimizer, rule=rule), library, load)


def torch_peer(name: str, library: Library, load: Load, *, compiled: bool = False, **options: object) -> Contender:
    import torch

    return in_torch(partial(getattr(torch.optim, name), **options), library, load, compiled)


def optax_adam(library: Library, load: Load) -> Contender:
    import jax
    import optax

    adam, params = optax.adam(1e-3), load.arrays(library, 0)
    state, gradients = adam.init(params), cycle([load.arrays(library, 1), load.arrays(library, 2)])

    @partial(jax.jit, donate_argnums=(0, 1))
    def update(state: Tree, params: Tree, grads: Tree) -> tuple[Tree, Tree]:
        updates, state = adam.update(grads, state)
        return state, optax.apply_updates(params, updates)

    def step() -> None:
        nonlocal state, params
        state, params = update(state, params, next(gradients))

    return Contender(step, params=lambda: params, state=lambda: jax.tree.leaves(state))


FUSED_ADAM = "torch Adam, fused"
Peer = Callable[[Library, Load], Contender]


def peers(library: Library) -> dict[str, Peer]:
    if library.adapter.name == "torch":
        return {FUSED_ADAM: partial(torch_peer, "Adam", fused=True), "torch Adam, default": partial(torch_peer, "Adam")}
    return {"optax Adam, jit": optax_adam} if "jit" in library.paths and find_spec("optax") else {}


def traffic(rule: Rule | None, dtype: str) -> Traffic:
    """The least that a step must read and write, from the rule's own programs. None stands for a peer's Adam."""
    if rule is None:
        return (((PARAMS, "m", "v", GRADS), (PARAMS, "m", "v")),)
    recipe, codec = _recipe_and_codec(rule, dtype)
    traces = trace_all_segments(recipe, codec=codec)
    if isinstance(traces, Untraced) or schedule_of(recipe).has_whole_pass:
        kept = (PARAMS, *[name for name, slot in recipe.slots.items() if slot.shape is None], *codec.companions)
        gradients = GRADIENTS if recipe.second_gradient else (GRADS,)
        passes = [((*kept, *gradients), kept)]
    else:
        passes = [(trace.programs[0].loads, tuple(dict(trace.programs[0].stores))) for trace in traces]
    return tuple((_without_exponents(reads), _without_exponents(writes)) for reads, writes in passes)


def _without_exponents(names: tuple[str, ...]) -> tuple[str, ...]:
    """A block's exponent takes too few bytes to count."""
    return tuple(name for name in names if not name.endswith(EXPONENT))


def _recipe_and_codec(rule: Rule, dtype: str) -> tuple[Recipe, Codec]:
    recipe = max((route.recipe for route in routes_of(rule).by_label.values()), key=lambda own: len(own.slots))
    return recipe, codec_for(recipe, dtype, LEAST_COMPACT)


def moved_bytes(rule: Rule | None, dtype: str) -> int:
    """The bytes that a step moves for each value. Peers keep their state in the parameters' dtype."""
    dtypes = dict.fromkeys((PARAMS, *GRADIENTS), dtype) | (_recipe_and_codec(rule, dtype)[1].dtypes if rule else {})
    state = arithmetic_dtype(dtype) if rule else dtype
    return sum(BYTES[dtypes.get(name, state)] for own in traffic(rule, dtype) for names in own for name in names)


@dataclass(frozen=True)
class Stream(Rule):
    """Reads and writes as many arrays as some rule, in place and in as many passes, and only adds."""

    traffic: Traffic
    lr: float = 0.0

    @property
    def slots(self) -> tuple[str, ...]:
        names = [name for reads, writes in self.traffic for name in (*reads, *writes)]
        return tuple(self.slot(name) for name in dict.fromkeys(names) if name not in (PARAMS, *GRADIENTS))

    @property
    def second_gradient(self) -> Literal["table"] | None:
        return "table" if any(ANCHOR_GRADS in reads for reads, _ in self.traffic) else None

    @property
    def carried(self) -> dict[str, float]:
        return {"n_batches": 1.0} if self.second_gradient else {}

    @property
    def passes(self) -> list[Pass]:
        return [
            Update(partial(self.write, reads, writes)) if writes else Sums(partial(self.add_up, reads), "all")
            for reads, writes in self.traffic
        ]

    def slot(self, name: str) -> str:
        return "of_" + name.replace(".", "_")

    def write(
        self, reads: tuple[str, ...], writes: tuple[str, ...], xp: Namespace, k: Scope, x: Array, g: Array, s: Scope
    ) -> Array:
        total = self.total(reads, x, g, s)
        for name in writes:
            if name != PARAMS:
                setattr(s, self.slot(name), total)
        return total

    def add_up(
        self, reads: tuple[str, ...], xp: Namespace, k: Scope, x: Array, g: Array, s: Scope
    ) -> dict[str, tuple[Array, float]]:
        return {"total": (self.total(reads, x, g, s), 1.0)}

    def total(self, reads: tuple[str, ...], x: Array, g: Array, s: Scope) -> Array:
        """The sum of the arrays that a pass reads, scaled down so that it stays finite."""
        given = {PARAMS: x, **dict(zip(GRADIENTS, g if self.second_gradient else [g], strict=False))}
        return sum(given[name] if name in given else getattr(s, self.slot(name)) for name in reads) / (len(reads) + 1)


def limit(passes: Traffic, n_bytes: int, library: Library) -> Contender:
    """The stream on one float32 array, of the size that moves `n_bytes`."""
    size = max(1, n_bytes // moved_bytes(Stream(passes), "float32"))
    return functional(Stream(passes), library, "step_inplace", load_of([(size,)], "float32"))
