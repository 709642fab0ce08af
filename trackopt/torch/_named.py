"""A class for each rule, with the rule's arguments after the parameters. `_named.pyi` spells them out for editors."""

import inspect
from functools import partial
from typing import ClassVar

from torch.nn import Module
from torch.optim.optimizer import ParamsT

import trackopt
from trackopt._protocol.rule import Rule
from trackopt.torch._optimizer import SWITCHES, Optimizer


class Named(Optimizer):
    rule_type: ClassVar[type[Rule]]

    def __init_subclass__(
        cls, rule: type[Rule] | None = None, as_in_torch: dict[str, object] | None = None, **keywords: object
    ) -> None:
        """`as_in_torch` has the defaults in which torch's class of this name differs from the rule."""
        super().__init_subclass__(**keywords)
        if rule is None:
            return
        self_argument, params, _rule, *keyword_arguments = inspect.signature(Optimizer.__init__).parameters.values()
        rule_arguments = inspect.signature(partial(rule, **(as_in_torch or {}))).parameters.values()
        signature = inspect.Signature([self_argument, params, *rule_arguments, *keyword_arguments])

        def __init__(*args: object, **kwargs: object) -> None:
            try:
                arguments = signature.bind(*args, **kwargs)
            except TypeError as error:
                raise TypeError(f"{cls.__name__}() {error}") from None
            arguments.apply_defaults()
            _construct(**arguments.arguments)

        __init__.__signature__ = signature
        cls.rule_type, cls.__init__ = rule, __init__
        cls.__doc__ = f"`trackopt.{rule.__name__}` as a torch optimizer.\n\n{inspect.cleandoc(rule.__doc__ or '')}"


def _construct(
    self: Named, params: ParamsT | Module, rest: Rule | None, module: Module | None, **options: object
) -> None:
    switches = {name: options.pop(name) for name in SWITCHES}
    left_unset = [name for name, value in options.items() if value is None and name != "lr"]
    self._construct(params, self.rule_type(**options), rest, module, switches, derived_per_group=left_unset)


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
