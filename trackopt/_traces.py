"""A rule's update and sums as programs, or the reason why they are not."""

from collections.abc import Callable
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from trackopt import _element, _scalars
from trackopt._leaves import GRADIENTS, PARAMS, RESIDUAL
from trackopt._scalars import Scope
from trackopt.backends.numpy_adapter import NUMPY
from trackopt.backends.trace import InPlaceWrite, Program, Tracer, Untraceable

if TYPE_CHECKING:
    from trackopt._rule import Rule


class Trace(NamedTuple):
    program: Program
    scalars: Callable[[Scope], tuple[Any, ...]]  # the program's scalars, given a step's `k`
    constants: tuple[Any, ...]


class Traces:
    """Traces of one rule with one set of hyperparameters. They cost no compilation: programs hold no number."""

    def __init__(self, rule: "Rule") -> None:
        self.rule = rule
        self._traces: dict[tuple[str, bool], Trace] = {}
        self.obstacle: str | None = None
        try:
            for stage in ("sums", "update") if rule.sums_over else ("update",):
                trace = self.get(stage, is_half=False)
                if not rule._is_builtin and repr(self._trace(stage, False).constants) != repr(trace.constants):
                    raise Untraceable("its numbers change from call to call, and a kernel would freeze them")
        except InPlaceWrite as error:
            raise TypeError(f"{type(rule).__name__} is not pure: {error}") from None
        except Exception as error:  # if it is a fault of the rule, the reference raises it in context
            cause = error if isinstance(error, Untraceable) else f"{type(error).__name__}: {error}"
            self.obstacle = f"{type(rule).__name__} cannot be traced: {cause}"

    def get(self, stage: str, is_half: bool) -> Trace:
        if (stage, is_half) not in self._traces:
            self._traces[stage, is_half] = self._trace(stage, is_half)
        return self._traces[stage, is_half]

    def _trace(self, stage: str, is_half: bool) -> Trace:
        rule, xp = self.rule, Tracer()
        # A trial run of the scalar stage, for the names alone.
        trial = _scalars.on_host(rule, 0, 1.0, rule.carried)
        if stage == "update" and rule.sums_over:
            names = [name for name, *_ in self.get("sums", is_half).program.sums]
            trial = _scalars.settled(rule, NUMPY, trial, dict.fromkeys(names, np.float64(1)))
        numbers = _scalars.flat(trial)
        k = _scalars.nested({name: xp.scalar(name, _scalars.is_flag(v)) for name, v in numbers.items()})
        columns = [PARAMS, *rule.slots, *GRADIENTS[: 2 if rule.second_gradient else 1], *[RESIDUAL] * is_half]
        values = {name: xp.load(name) for name in columns}
        if stage == "update":
            program, sources = xp.finish(_element.update(rule, xp, k, values, xp.round_half), {})
        else:
            program, sources = xp.finish({}, _element.sums(rule, xp, k, values, xp.round_half))
            if not program.loads:
                raise Untraceable("its sums read no array")
        named = [source for source in sources if isinstance(source, str)]
        constants = tuple(sources[len(named) :])
        if len(named) < 2:  # attrgetter gives a tuple only for two or more
            return Trace(program, lambda k: (*(attrgetter(name)(k) for name in named), *constants), constants)
        read = attrgetter(*named)
        return Trace(program, lambda k: read(k) + constants, constants)
