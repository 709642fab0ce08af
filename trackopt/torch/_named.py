"""A class for each rule, with the rule's arguments after the parameters. `_named.pyi` spells them out for editors."""

import inspect
from functools import partial
from typing import Any, ClassVar

import trackopt
from trackopt._protocol.rule import Rule
from trackopt.torch._optimizer import SWITCHES, Optimizer


class Named(Optimizer):
    rule_type: ClassVar[type[Rule]]

    def __init_subclass__(
        cls, rule: type[Rule] | None = None, as_in_torch: dict[str, Any] | None = None, **keywords: Any
    ) -> None:
        """`as_in_torch` has the defaults in which torch's class of this name differs from the rule."""
        super().__init_subclass__(**keywords)
        if rule is None:
            return
        this, params, _, *others = inspect.signature(Optimizer.__init__).parameters.values()
        own = inspect.signature(partial(rule, **as_in_torch or {})).parameters.values()
        signature = inspect.Signature([this, params, *own, *others])

        def __init__(*args: Any, **kwargs: Any) -> None:
            try:
                arguments = signature.bind(*args, **kwargs)
            except TypeError as error:
                raise TypeError(f"{cls.__name__}() {error}") from None
            arguments.apply_defaults()
            _construct(**arguments.arguments)

        __init__.__signature__ = signature  # type: ignore[attr-defined]
        cls.rule_type, cls.__init__ = rule, __init__  # type: ignore[method-assign]
        cls.__doc__ = f"`trackopt.{rule.__name__}` as a torch optimizer.\n\n{inspect.cleandoc(rule.__doc__ or '')}"


def _construct(self: Named, params: Any, module: Any, **options: Any) -> None:
    switches = {name: options.pop(name) for name in SWITCHES}
    unset = {
        name: None for name, value in options.items() if value is None and name != "lr"
    }  # each group derives these
    self._construct(params, self.rule_type(**options), module, switches, unset)


class AdaTrack(Named, rule=trackopt.AdaTrack): ...


class RAT(Named, rule=trackopt.RAT): ...


class Tracked(Named, rule=trackopt.Tracked): ...


class Guarded(Named, rule=trackopt.Guarded): ...


class Averaged(Named, rule=trackopt.Averaged): ...


class Proximal(Named, rule=trackopt.Proximal): ...


class Compact(Named, rule=trackopt.Compact): ...


class Routed(Named, rule=trackopt.Routed): ...


class SGD(Named, rule=trackopt.SGD): ...


class Adagrad(Named, rule=trackopt.Adagrad): ...


class RMSprop(Named, rule=trackopt.RMSprop): ...


class Adadelta(Named, rule=trackopt.Adadelta): ...


class Adam(Named, rule=trackopt.Adam): ...


class AdamW(Named, rule=trackopt.AdamW): ...


class RAdam(Named, rule=trackopt.RAdam): ...


class AdaBound(Named, rule=trackopt.AdaBound): ...


class NAT(Named, rule=trackopt.NAT): ...


class Lion(Named, rule=trackopt.Lion): ...


class Adan(Named, rule=trackopt.Adan): ...


class AdEMAMix(Named, rule=trackopt.AdEMAMix): ...


class Adafactor(Named, rule=trackopt.Adafactor): ...


class Muon(Named, rule=trackopt.Muon, as_in_torch={"ns_dtype": "bfloat16"}): ...


class SOAP(Named, rule=trackopt.SOAP): ...


class ScheduleFree(Named, rule=trackopt.ScheduleFree): ...


class Bayes(Named, rule=trackopt.Bayes): ...


class IGT(Named, rule=trackopt.IGT): ...


class AutoBayes(Named, rule=trackopt.AutoBayes): ...


class SARAH(Named, rule=trackopt.SARAH): ...


class SPIDER(Named, rule=trackopt.SPIDER): ...


class ROOTSGD(Named, rule=trackopt.ROOTSGD): ...


class STORM(Named, rule=trackopt.STORM): ...


class SVRG(Named, rule=trackopt.SVRG): ...


class MARS(Named, rule=trackopt.MARS): ...


class DSGT(Named, rule=trackopt.DSGT): ...


class GTAdam(Named, rule=trackopt.GTAdam): ...
