"""Gradient-tracking and variance-reducing optimizers for any array library, on generated kernels."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from trackopt import mixing
from trackopt._functional import Paired
from trackopt._linear.model import LinearModel
from trackopt._minimize.estimate import Constants, estimate_constants
from trackopt._minimize.minimize import minimize
from trackopt._protocol.rule import Rule
from trackopt._protocol.wrapper import Wrapper
from trackopt._recipe.axes import Axes
from trackopt._recipe.passes import Gradient, Numbers, Sums, Update, Whole
from trackopt._recipe.recipe import Slot
from trackopt._runs.result import Result
from trackopt._state.clip import clip_by_global_norm
from trackopt._state.convert import convert
from trackopt._state.rows import Rows
from trackopt.rules.adam import AdaBound, Adam, AdamW, RAdam
from trackopt.rules.baselines import SGD, Adadelta, Adagrad, RMSprop
from trackopt.rules.decentralised import DSGT, GTAdam
from trackopt.rules.matrices import SOAP, Adafactor, Muon
from trackopt.rules.momentum import Adan, AdEMAMix, Lion
from trackopt.rules.online import IGT, AutoBayes, Bayes
from trackopt.rules.tracking import NAT, RAT, AdaTrack, Tracked
from trackopt.rules.two_gradients import MARS, ROOTSGD, SAG, SAGA, SARAH, SPIDER, STORM, SVRG
from trackopt.rules.wrappers import Averaged, Compact, Guarded, Proximal, Routed, ScheduleFree

__version__ = "0.3.0.dev0"
__all__ = [
    "DSGT",
    "IGT",
    "MARS",
    "NAT",
    "RAT",
    "ROOTSGD",
    "SAG",
    "SAGA",
    "SARAH",
    "SGD",
    "SOAP",
    "SPIDER",
    "STORM",
    "SVRG",
    "AdEMAMix",
    "AdaBound",
    "AdaTrack",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adan",
    "AutoBayes",
    "Averaged",
    "Axes",
    "Bayes",
    "Compact",
    "Constants",
    "GTAdam",
    "Gradient",
    "Guarded",
    "LinearModel",
    "Lion",
    "Muon",
    "Numbers",
    "Paired",
    "Proximal",
    "RAdam",
    "RMSprop",
    "Result",
    "Routed",
    "Rows",
    "Rule",
    "ScheduleFree",
    "Slot",
    "Sums",
    "Tracked",
    "Update",
    "Whole",
    "Wrapper",
    "clip_by_global_norm",
    "convert",
    "estimate_constants",
    "minimize",
    "mixing",
]

if not TYPE_CHECKING:  # a type checker would take any misspelt name for a module

    def __getattr__(name: str) -> ModuleType:
        """Import the heavy parts on first use."""
        if name in ("optax", "sklearn", "testing", "torch"):
            return import_module(f"trackopt.{name}")
        raise AttributeError(f"module 'trackopt' has no attribute {name!r}")
