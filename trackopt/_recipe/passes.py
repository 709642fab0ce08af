"""The passes that a step is made of. Each holds a function, most often a method of the rule."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from trackopt.backends.arrays import Array

Scope = Any  # named values: a step's numbers `k`, or a parameter's slots `s`
Grads = Array | tuple[Array, Array]  # a pass's `g`, which is a pair until a `Gradient` pass has made one estimate of it
Factors = Mapping[str, tuple[Array, Array]]  # by name, the two factors of each sum
Each = list[Array]  # an argument of a pass over all tensors
Function = Callable[..., Any]
Over = Literal["tensor", "all"]


class Numbers(NamedTuple):
    """Derives numbers in `k`, in float64.

    Attributes:
        function: `function(xp, k)`.
    """

    function: Function


class Sums(NamedTuple):
    """Takes inner products, which later passes find in `k`. What it assigns to `s` is dropped.

    Attributes:
        function: `function(xp, k, x, g, s)`, which names pairs of factors, as in `{"gg": (g, g)}`.
        over: Whether they run over each `"tensor"` by itself, or over `"all"`.
    """

    function: Function
    over: Over


class Update(NamedTuple):
    """Maths on one element. Neighbouring passes of this kind share one kernel.

    Attributes:
        function: `function(xp, k, x, g, s)`, which may assign to `s`, and returns the new `x`.
    """

    function: Function


class Gradient(NamedTuple):
    """As `Update`, but its result is the `g` of all later passes.

    Where it turns a pair `(g, h)` into one estimate, that is what `Guarded` clips and `Tracked` tracks.

    Attributes:
        function: `function(xp, k, x, g, s)`, which may assign to `s`, and returns the new `g`.
    """

    function: Function


class Whole(NamedTuple):
    """Any array API code, on whole tensors: shards are gathered for it.

    Attributes:
        function: `function(xp, k, x, g, s)`, which may assign to `s`, and returns the new `x`.
        over: With `"tensor"` it is called for each parameter. With `"all"` it is called once, on the first
            group's rule: `k`, `x`, `g`, `s` and the result are then lists, with an entry for each parameter.
        copy: Whether it gets copies. False is faster, and is your promise that it writes into no argument.
        when: The name of a flag in `k`. A pass over each tensor then runs only where that is true, also under
            `jax.jit`, where an `if` cannot. It may assign only what is already set.
        reads: The names of all that it reads, among "x", "g", the slots and the scratch arrays. Only those are decoded
            and gathered. An `x` or a `g` that is left out still has its shape and dtype.
        writes: Likewise for all that it changes. Under sharding, each tensor is then computed by one process.
        stacked: Whether tensors of one shape may come as one array, with one more axis in front. A number in `k` that
            differs between them then has an entry for each, and as many axes as `x`.
    """

    function: Function
    over: Over = "tensor"
    copy: bool = True
    when: str | None = None
    reads: tuple[str, ...] | None = None
    writes: tuple[str, ...] | None = None
    stacked: bool = False


class Assign(NamedTuple):
    """As `Update`, but it only assigns to `s`."""

    function: Function


class Skip(NamedTuple):
    """Abandons the step if `k.skip` is true. Only the numbers that its own rule carries are kept.

    Attributes:
        function: Gives the error that is raised if `k.gives_up` is true. Under a tracer nothing can be raised.
    """

    function: Function


Pass = Numbers | Sums | Update | Gradient | Whole | Assign | Skip


class _Named:
    """A SimpleNamespace that torch.compile can follow. That of torch 2.8 cannot read `vars`."""

    _values: dict[str, Array]

    def __init__(self, values: dict[str, Array]) -> None:
        object.__setattr__(self, "_values", values)

    def __getattr__(self, name: str) -> Array:
        if name == "_values" or name not in self._values:
            raise AttributeError(f"{name!r} is not set: assign it first, or add it to slots or to the pass's reads")
        return self._values[name]

    def __setattr__(self, name: str, value: Array) -> None:
        self._values[name] = value


class _LazilyNamed(_Named):
    _sources: Mapping[str, Array]
    _make: Callable[[Array], Array]

    def __getattr__(self, name: str) -> Array:
        if name not in ("_values", "_sources") and name not in self._values and name in self._sources:
            self._values[name] = self._make(self._sources[name])
        return super().__getattr__(name)


def lazy_scope(sources: Mapping[str, Array], make: Callable[[Array], Array]) -> Scope:
    """Each value is made from its source when it is first read."""
    named = _LazilyNamed({})
    vars(named).update(_sources=sources, _make=make)
    return named


def scope(values: Mapping[str, Array]) -> Scope:
    return _Named(dict(values))


def values_of(named: Scope) -> dict[str, Array]:
    return named._values
