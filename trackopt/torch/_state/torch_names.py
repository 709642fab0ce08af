"""The names that `torch.optim` and its tools use, for the rules that it has."""

from collections.abc import Mapping

from trackopt._protocol.rule import Rule, layers
from trackopt._recipe.recipe import NESTED
from trackopt._state.codecs import EXPONENT
from trackopt.rules.adam import AdaBound, Adam, RAdam
from trackopt.rules.baselines import SGD, Adadelta, Adagrad, RMSprop
from trackopt.rules.matrices import SOAP, Adafactor, Muon
from trackopt.rules.momentum import Adan, AdEMAMix, Lion
from trackopt.rules.tracking import AdaTrack
from trackopt.rules.wrappers import Compact

_SLOTS: dict[type[Rule] | tuple[type[Rule], ...], dict[str, str]] = {
    (Adam, RAdam, AdaBound, AdaTrack): {"m": "exp_avg", "v": "exp_avg_sq", "v_max": "max_exp_avg_sq"},
    (Lion, Adan, AdEMAMix, SOAP): {"m": "exp_avg", "v": "exp_avg_sq"},
    Muon: {"m": "momentum_buffer"},
    Adafactor: {"row": "row_var", "col": "col_var", "v": "variance"},
    SGD: {"momentum": "momentum_buffer"},
    Adagrad: {"v": "sum"},
    RMSprop: {"v": "square_avg", "m": "grad_avg", "momentum": "momentum_buffer"},
    Adadelta: {"v": "square_avg", "u": "acc_delta"},
}
# torch's checkpoints name no class, but each class has options that no other has together.
_OPTIONS = {
    "Adam": {"betas", "eps", "weight_decay", "amsgrad"},
    "Muon": {"ns_coefficients", "ns_steps"},
    "Adafactor": {"beta2_decay", "d"},
    "SGD": {"momentum", "dampening", "nesterov"},
    "Adagrad": {"lr_decay", "initial_accumulator_value"},
    "RMSprop": {"alpha", "centered"},
    "Adadelta": {"rho", "eps"},
    "another optimizer": {"momentum_decay"},  # NAdam, which has all of RAdam's
    "RAdam": {"betas", "eps", "decoupled_weight_decay"},
}
_SAME_STATE = {"AdamW": "Adam", "AdaTrack": "Adam", "NAT": "Adam", "SparseAdam": "Adam", "RAT": "RAdam"}


def state_keys(rule: Rule) -> dict[str, str]:
    """The key in `optimizer.state[p]` of each slot that has another name there. Wrappers do not change it."""
    *wrappers, innermost = layers(rule)
    names = next((names for kinds, names in _SLOTS.items() if isinstance(innermost, kinds)), {})
    prefix = NESTED * sum(not isinstance(wrapper, Compact) for wrapper in wrappers)
    return {prefix + slot + suffix: key + suffix for slot, key in names.items() for suffix in ("", EXPONENT)}


def torch_class_of(options: Mapping[str, object]) -> str:
    """The name of the `torch.optim` class that saved a parameter group."""
    if options.keys() - {"param_names", "initial_lr"} == {"params", "lr", "betas", "eps", "maximize"}:
        return "SparseAdam"
    return next((name for name, keys in _OPTIONS.items() if keys <= options.keys()), "another optimizer")


def family(name: str) -> str:
    """Rules of one family continue each other's checkpoints. A guard keeps nothing that a run needs."""
    while name.startswith("Guarded("):
        name = name.removeprefix("Guarded(").removesuffix(")")
    return _SAME_STATE.get(name, name)
