# Written by `python -m tests.torch_front.stub`, for editors and type checkers.
from collections.abc import Callable, Hashable, Mapping
from typing import Any, ClassVar, Literal

from torch import Tensor
from torch.nn import Module
from torch.optim.optimizer import ParamsT

from trackopt import Axes, Rule
from trackopt.torch._optimizer import Optimizer

class Named(Optimizer):
    rule_type: ClassVar[type[Rule]]

class AdaTrack(Named):
    """Adam plus a moving average of the change in the gradient (Jiang et al., Algorithm 1)."""
    def __init__(self, params: ParamsT | Module, lr: float | Tensor = 0.001, betas: tuple[float, ...] = (0.9, 0.999), eps: float = 1e-08, eps_root: float = 0.0, start: Literal['zero', 'first'] = 'zero', weight_decay: float = 0.0, decoupled_weight_decay: bool = False, *, maximize: bool = False, rest: Rule | None = None, module: Module | None = None, compact: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class RAT(Named):
    """Rectified AdaTrack (Jiang et al., Algorithm 2)."""
    def __init__(self, params: ParamsT | Module, lr: float | Tensor = 0.001, betas: tuple[float, ...] = (0.9, 0.999), eps: float = 1e-08, eps_root: float = 0.0, start: Literal['zero', 'first'] = 'zero', weight_decay: float = 0.0, decoupled_weight_decay: bool = False, *, maximize: bool = False, rest: Rule | None = None, module: Module | None = None, compact: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class Tracked(Named):
    """Any rule with AdaTrack's tracking term: it also subtracts `lr*yh`."""
    def __init__(self, params: ParamsT | Module, rule: Rule, beta: float | None = 0.9, start: Literal['zero', 'first'] = 'zero', *, rest: Rule | None = None, module: Module | None = None, compact: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class Guarded(Named):
    """Clips any rule's gradient, and skips a step whose gradient is not finite."""
    def __init__(self, params: ParamsT | Module, rule: Rule, max_norm: float | None = None, patience: int = 100, *, rest: Rule | None = None, module: Module | None = None, compact: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class Averaged(Named):
    """Keeps a running average of any rule's weights, which `eval_params` returns. Training is not changed."""
    def __init__(self, params: ParamsT | Module, rule: Rule, power: float = 8, decay: float | None = None, *, rest: Rule | None = None, module: Module | None = None, compact: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class Proximal(Named):
    """Adds the penalty `l1*|x|_1` to the loss, and gives exact zeros."""
    def __init__(self, params: ParamsT | Module, rule: Rule, l1: float = 0.0, *, rest: Rule | None = None, module: Module | None = None, compact: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class Compact(Named):
    """Stores any rule's moving averages in 8 bits, and also the residual of half-precision weights."""
    def __init__(self, params: ParamsT | Module, rule: Rule, *, rest: Rule | None = None, module: Module | None = None, compact: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class Routed(Named):
    """Gives each parameter one of several rules, for example to decay only some weights or to freeze others."""
    def __init__(self, params: ParamsT | Module, rules: Mapping[Any, Rule | None], by: Callable[[str, Any], Hashable], *, rest: Rule | None = None, module: Module | None = None, compact: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class SGD(Named):
    """Stochastic gradient descent, with heavy-ball or Nesterov momentum."""
    def __init__(self, params: ParamsT | Module, lr: float | Tensor = 0.001, momentum: float = 0.0, dampening: float = 0.0, weight_decay: float = 0.0, nesterov: bool = False, *, maximize: bool = False, rest: Rule | None = None, module: Module | None = None, compact: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class Adagrad(Named):
    """Adagrad (Duchi, Hazan and Singer, 2011)."""
    def __init__(self, params: ParamsT | Module, lr: float | Tensor = 0.01, lr_decay: float = 0.0, weight_decay: float = 0.0, initial_accumulator_value: float = 0.0, eps: float = 1e-10, *, maximize: bool = False, rest: Rule | None = None, module: Module | None = None, compact: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class RMSprop(Named):
    """RMSprop (Tieleman and Hinton, 2012)."""
    def __init__(self, params: ParamsT | Module, lr: float | Tensor = 0.01, alpha: float = 0.99, eps: float = 1e-08, weight_decay: float = 0.0, momentum: float = 0.0, centered: bool = False, *, maximize: bool = False, rest: Rule | None = None, module: Module | None = None, compact: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class Adadelta(Named):
    """Adadelta (Zeiler, 2012)."""
    def __init__(self, params: ParamsT | Module, lr: float | Tensor = 1.0, rho: float = 0.9, eps: float = 1e-06, weight_decay: float = 0.0, *, maximize: bool = False, rest: Rule | None = None, module: Module | None = None, compact: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class Adam(Named):
    """Adam (Kingma and Ba, 2014)."""
    def __init__(self, params: ParamsT | Module, lr: float | Tensor = 0.001, betas: tuple[float, ...] = (0.9, 0.999), eps: float = 1e-08, weight_decay: float = 0.0, amsgrad: bool = False, *, maximize: bool = False, decoupled_weight_decay: bool = False, rest: Rule | None = None, module: Module | None = None, compact: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class AdamW(Named):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019)."""
    def __init__(self, params: ParamsT | Module, lr: float | Tensor = 0.001, betas: tuple[float, ...] = (0.9, 0.999), eps: float = 1e-08, weight_decay: float = 0.01, amsgrad: bool = False, *, maximize: bool = False, decoupled_weight_decay: bool = True, rest: Rule | None = None, module: Module | None = None, compact: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class RAdam(Named):
    """Rectified Adam (Liu et al., 2019), in torch's form."""
    def __init__(self, params: ParamsT | Module, lr: float | Tensor = 0.001, betas: tuple[float, ...] = (0.9, 0.999), eps: float = 1e-08, weight_decay: float = 0.0, decoupled_weight_decay: bool = False, *, maximize: bool = False, rest: Rule | None = None, module: Module | None = None, compact: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class AdaBound(Named):
    """Adam with bounds on each step size that close in on SGD's (Luo et al., 2019)."""
    def __init__(self, params: ParamsT | Module, lr: float | Tensor = 0.001, betas: tuple[float, ...] = (0.9, 0.999), final_lr: float = 0.1, gamma: float = 0.001, eps: float = 1e-08, weight_decay: float = 0.0, amsbound: bool = False, *, base_lr: float | None = None, maximize: bool = False, decoupled_weight_decay: bool = False, rest: Rule | None = None, module: Module | None = None, compact: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class NAT(Named):
    """Normalised AdaTrack, this project's variant: the scale of the loss does not change its run."""
    def __init__(self, params: ParamsT | Module, lr: float | Tensor = 0.001, betas: tuple[float, ...] = (0.9, 0.999), eps: float = 1e-08, eps_root: float = 0.0, start: Literal['zero', 'first'] = 'zero', weight_decay: float = 0.0, decoupled_weight_decay: bool = True, *, maximize: bool = False, rest: Rule | None = None, module: Module | None = None, compact: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class Lion(Named):
    """Lion (Chen et al., 2023). It wants about a fifth of AdamW's `lr`, and five times its decay."""
    def __init__(self, params: ParamsT | Module, lr: float | Tensor = 0.0001, betas: tuple[float, ...] = (0.9, 0.99), weight_decay: float = 0.0, *, maximize: bool = False, rest: Rule | None = None, module: Module | None = None, compact: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class Adan(Named):
    """Adan (Xie et al., 2022). Each average is corrected for its bias. `Guarded` takes the place of `max_grad_norm`."""
    def __init__(self, params: ParamsT | Module, lr: float | Tensor = 0.001, betas: tuple[float, ...] = (0.98, 0.92, 0.99), eps: float = 1e-08, weight_decay: float = 0.0, *, no_prox: bool = False, maximize: bool = False, rest: Rule | None = None, module: Module | None = None, compact: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class AdEMAMix(Named):
    """AdamW with a second, slow average of the gradients (Pagliardini, Ablin and Grangier, 2024)."""
    def __init__(self, params: ParamsT | Module, lr: float | Tensor = 0.001, betas: tuple[float, ...] = (0.9, 0.999, 0.9999), alpha: float = 2.0, beta3_warmup: float | None = None, alpha_warmup: float | None = None, eps: float = 1e-08, weight_decay: float = 0.0, *, maximize: bool = False, rest: Rule | None = None, module: Module | None = None, compact: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class Adafactor(Named):
    """Adafactor (Shazeer and Stern, 2018), in torch's form. It stores a row and a column for each matrix."""
    def __init__(self, params: ParamsT | Module, lr: float | Tensor = 0.01, beta2_decay: float = -0.8, eps: tuple[float | None, float] = (None, 0.001), d: float = 1.0, weight_decay: float = 0.0, *, maximize: bool = False, rest: Rule | None = None, module: Module | None = None, compact: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class Muon(Named):
    """Muon (Jordan et al., 2024), for the hidden matrices and convolutions of a network."""
    def __init__(self, params: ParamsT | Module, lr: float | Tensor = 0.001, weight_decay: float = 0.1, momentum: float = 0.95, nesterov: bool = True, ns_coefficients: tuple[float, ...] = (3.4445, -4.775, 2.0315), eps: float = 1e-07, ns_steps: int = 5, adjust_lr_fn: str | None = None, *, ns_dtype: str | None = 'bfloat16', axes: Axes | Callable[[str, Any], Axes | None] | None = None, data_format: Literal['channels_first', 'channels_last'] | None = None, maximize: bool = False, rest: Rule | None = None, module: Module | None = None, compact: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class SOAP(Named):
    """Adam in the eigenbasis of Shampoo's preconditioner (Vyas et al., 2024). It leaves vectors unrotated."""
    def __init__(self, params: ParamsT | Module, lr: float | Tensor = 0.003, betas: tuple[float, ...] = (0.95, 0.95), shampoo_beta: float | None = None, eps: float = 1e-08, weight_decay: float = 0.01, precondition_frequency: int = 10, max_precond_dim: int = 10000, *, precondition_1d: bool = False, axes: Axes | Callable[[str, Any], Axes | None] | None = None, data_format: Literal['channels_first', 'channels_last'] | None = None, maximize: bool = False, rest: Rule | None = None, module: Module | None = None, compact: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class ScheduleFree(Named):
    """Lets any rule train without a decay of `lr` (Defazio et al., 2024). Keep the warm-up, and drop the momentum."""
    def __init__(self, params: ParamsT | Module, rule: Rule, beta: float = 0.9, *, inner_momentum: bool = False, rest: Rule | None = None, module: Module | None = None, compact: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class Bayes(Named):
    """A Kalman filter on the gradient (Le Roux, Babanezhad and Manzagol, 'Online Variance-Reducing Optimization')."""
    def __init__(self, params: ParamsT | Module, lr: float | Tensor | None = None, *, smoothness: float, strong_convexity: float = 0.0, variance: Any = None, covariance: Any = None, rest: Rule | None = None, module: Module | None = None, compact: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class IGT(Named):
    """Implicit gradient transport (Arnold et al., 2019)."""
    def __init__(self, params: ParamsT | Module, lr: float | Tensor, momentum: float = 0.0, tail: float = 1.0, *, rest: Rule | None = None, module: Module | None = None, compact: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class AutoBayes(Named):
    """The Bayes filter without its constants. This project's own rule: unpublished and unproved."""
    def __init__(self, params: ParamsT | Module, lr: float | Tensor, precondition: bool = False, beta2: float = 0.999, eps: float = 1e-08, *, rest: Rule | None = None, module: Module | None = None, compact: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class SARAH(Named):
    """SARAH (Nguyen et al., 2017)."""
    def __init__(self, params: ParamsT | Module, lr: float | Tensor | None = None, rule: Rule | None = None, *, rest: Rule | None = None, module: Module | None = None, compact: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class SPIDER(Named):
    """SPIDER (Fang et al., 2018): SARAH's estimate with a clipped step, which is the paper's option II."""
    def __init__(self, params: ParamsT | Module, lr: float | Tensor, radius: float, *, rest: Rule | None = None, module: Module | None = None, compact: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class ROOTSGD(Named):
    """ROOT-SGD (Li et al., 2020)."""
    def __init__(self, params: ParamsT | Module, lr: float | Tensor | None = None, rule: Rule | None = None, *, rest: Rule | None = None, module: Module | None = None, compact: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class STORM(Named):
    """STORM (Cutkosky and Orabona, 2019)."""
    def __init__(self, params: ParamsT | Module, k: float = 0.1, w: float = 0.1, c: float = 100.0, lr: float | Tensor = 1.0, *, rest: Rule | None = None, module: Module | None = None, compact: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class SVRG(Named):
    """SVRG (Johnson and Zhang, 2013)."""
    def __init__(self, params: ParamsT | Module, lr: float | Tensor | None = None, rule: Rule | None = None, *, rest: Rule | None = None, module: Module | None = None, compact: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class MARS(Named):
    """MARS (Yuan et al., 2024): AdamW on a corrected gradient."""
    def __init__(self, params: ParamsT | Module, lr: float | Tensor = 0.003, betas: tuple[float, ...] = (0.95, 0.99), eps: float = 1e-08, weight_decay: float = 0.0, gamma: float = 0.025, *, exact: bool = False, rest: Rule | None = None, module: Module | None = None, compact: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class DSGT(Named):
    """Distributed stochastic gradient tracking (Pu and Nedic, 2020)."""
    def __init__(self, params: ParamsT | Module, lr: float | Tensor, mix: Callable[[Any], Any], *, rest: Rule | None = None, module: Module | None = None, compact: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class GTAdam(Named):
    """Gradient tracking with adaptive momentum (Carnevale et al., 2020). It has no bias correction."""
    def __init__(self, params: ParamsT | Module, lr: float | Tensor, mix: Callable[[Any], Any], betas: tuple[float, ...] = (0.9, 0.999), eps: float = 1e-08, cap: float = 1000000.0, *, rest: Rule | None = None, module: Module | None = None, compact: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...
