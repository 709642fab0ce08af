"""A class for each rule. The signatures are spelled out for editors, and a test holds them to the rules'."""

from collections.abc import Callable
from inspect import cleandoc
from typing import Any, ClassVar

from torch import Tensor
from torch.nn import Module
from torch.optim.optimizer import ParamsT

import trackopt
from trackopt._rule import Rule
from trackopt.rules.tracking import Start
from trackopt.torch._optimizer import Optimizer


class Named(Optimizer):
    """An optimizer for the rule `rule_type`, whose docstring it adds to its own."""

    rule_type: ClassVar[type[Rule]]

    def __init_subclass__(cls) -> None:
        if "rule_type" in vars(cls):
            cls.__doc__ = f"{cls.__doc__}\n\n{cleandoc(cls.rule_type.__doc__ or '')}"

    def _from_arguments(self, arguments: dict[str, Any]) -> None:
        options = {name: value for name, value in arguments.items() if name not in ("self", "params", "module")}
        unset = [name for name, value in options.items() if value is None and name != "lr"]
        self._construct(arguments["params"], self.rule_type(**options), arguments.get("module"), unset)
        if isinstance(options.get("lr"), Tensor):  # keep the tensor itself, which its owner may change in place
            for group in self.param_groups:
                if group["lr"] is self.defaults["lr"]:
                    group["lr"] = options["lr"]
            self.defaults["lr"] = options["lr"]


class AdaTrack(Named):
    """`trackopt.AdaTrack` as a torch optimizer."""

    rule_type = trackopt.AdaTrack

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.001,
        betas: tuple[float, ...] = (0.9, 0.999),
        eps: float = 1e-8,
        eps_root: float = 0.0,
        start: Start = "zero",
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        self._from_arguments(locals())


class RAT(Named):
    """`trackopt.RAT` as a torch optimizer."""

    rule_type = trackopt.RAT

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.001,
        betas: tuple[float, ...] = (0.9, 0.999),
        eps: float = 1e-8,
        eps_root: float = 0.0,
        start: Start = "zero",
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        self._from_arguments(locals())


class Tracked(Named):
    """`trackopt.Tracked` as a torch optimizer."""

    rule_type = trackopt.Tracked

    def __init__(self, params: ParamsT, rule: Rule, beta: float | None = 0.9, start: Start = "zero") -> None:
        self._from_arguments(locals())


class SGD(Named):
    """`trackopt.SGD` as a torch optimizer."""

    rule_type = trackopt.SGD

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.001,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        self._from_arguments(locals())


class Adagrad(Named):
    """`trackopt.Adagrad` as a torch optimizer."""

    rule_type = trackopt.Adagrad

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.01,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
    ) -> None:
        self._from_arguments(locals())


class RMSprop(Named):
    """`trackopt.RMSprop` as a torch optimizer."""

    rule_type = trackopt.RMSprop

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.01,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        self._from_arguments(locals())


class Adadelta(Named):
    """`trackopt.Adadelta` as a torch optimizer."""

    rule_type = trackopt.Adadelta

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
    ) -> None:
        self._from_arguments(locals())


class Adam(Named):
    """`trackopt.Adam` as a torch optimizer."""

    rule_type = trackopt.Adam

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.001,
        betas: tuple[float, ...] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
    ) -> None:
        self._from_arguments(locals())


class AdamW(Named):
    """`trackopt.AdamW` as a torch optimizer."""

    rule_type = trackopt.AdamW

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.001,
        betas: tuple[float, ...] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = True,
    ) -> None:
        self._from_arguments(locals())


class RAdam(Named):
    """`trackopt.RAdam` as a torch optimizer."""

    rule_type = trackopt.RAdam

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.001,
        betas: tuple[float, ...] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        self._from_arguments(locals())


class AdaBound(Named):
    """`trackopt.AdaBound` as a torch optimizer."""

    rule_type = trackopt.AdaBound

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.001,
        betas: tuple[float, ...] = (0.9, 0.999),
        final_lr: float = 0.1,
        gamma: float = 0.001,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsbound: bool = False,
        *,
        base_lr: float | None = None,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
    ) -> None:
        self._from_arguments(locals())


class Bayes(Named):
    """`trackopt.Bayes` as a torch optimizer."""

    rule_type = trackopt.Bayes

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor | None = None,
        *,
        smoothness: float,
        strong_convexity: float = 0.0,
        variance: Any = None,
        covariance: Any = None,
    ) -> None:
        self._from_arguments(locals())


class IGT(Named):
    """`trackopt.IGT` as a torch optimizer."""

    rule_type = trackopt.IGT

    def __init__(self, params: ParamsT, lr: float | Tensor, momentum: float = 0.0, tail: float = 1.0) -> None:
        self._from_arguments(locals())


class AutoBayes(Named):
    """`trackopt.AutoBayes` as a torch optimizer."""

    rule_type = trackopt.AutoBayes

    def __init__(
        self, params: ParamsT, lr: float | Tensor, precondition: bool = False, beta2: float = 0.999, eps: float = 1e-8
    ) -> None:
        self._from_arguments(locals())


class SARAH(Named):
    """`trackopt.SARAH` as a torch optimizer."""

    rule_type = trackopt.SARAH

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor | None = None,
        rule: Rule | None = None,
        *,
        module: Module | None = None,
    ) -> None:
        self._from_arguments(locals())


class SPIDER(Named):
    """`trackopt.SPIDER` as a torch optimizer."""

    rule_type = trackopt.SPIDER

    def __init__(self, params: ParamsT, lr: float | Tensor, radius: float, *, module: Module | None = None) -> None:
        self._from_arguments(locals())


class ROOTSGD(Named):
    """`trackopt.ROOTSGD` as a torch optimizer."""

    rule_type = trackopt.ROOTSGD

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor | None = None,
        rule: Rule | None = None,
        *,
        module: Module | None = None,
    ) -> None:
        self._from_arguments(locals())


class STORM(Named):
    """`trackopt.STORM` as a torch optimizer."""

    rule_type = trackopt.STORM

    def __init__(
        self,
        params: ParamsT,
        k: float = 0.1,
        w: float = 0.1,
        c: float = 100.0,
        lr: float | Tensor = 1.0,
        *,
        module: Module | None = None,
    ) -> None:
        self._from_arguments(locals())


class SVRG(Named):
    """`trackopt.SVRG` as a torch optimizer."""

    rule_type = trackopt.SVRG

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor | None = None,
        rule: Rule | None = None,
        *,
        module: Module | None = None,
    ) -> None:
        self._from_arguments(locals())


class MARS(Named):
    """`trackopt.MARS` as a torch optimizer."""

    rule_type = trackopt.MARS

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.003,
        betas: tuple[float, ...] = (0.95, 0.99),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        gamma: float = 0.025,
        *,
        exact: bool = False,
        module: Module | None = None,
    ) -> None:
        self._from_arguments(locals())


class DSGT(Named):
    """`trackopt.DSGT` as a torch optimizer."""

    rule_type = trackopt.DSGT

    def __init__(self, params: ParamsT, lr: float | Tensor, mix: Callable[[Tensor], Tensor]) -> None:
        self._from_arguments(locals())


class GTAdam(Named):
    """`trackopt.GTAdam` as a torch optimizer."""

    rule_type = trackopt.GTAdam

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        mix: Callable[[Tensor], Tensor],
        betas: tuple[float, ...] = (0.9, 0.999),
        eps: float = 1e-8,
        cap: float = 1000000.0,
    ) -> None:
        self._from_arguments(locals())
