"""One instance of every rule, for the self-check."""

from typing import NamedTuple

import numpy as np

import trackopt as t
from trackopt._state.tree import Tree
from trackopt.backends.arrays import Array


class Case(NamedTuple):
    rule: t.Rule
    params: Tree = None  # for a rule that needs certain shapes


def _by_rank(path: str, x: Array) -> str:
    return "matrices" if x.ndim == 2 else "rest"


def catalogue() -> dict[str, Case]:
    # Three agents, or nine coordinates; in eighths, which every dtype holds.
    small = {"a": np.arange(6.0).reshape(3, 2) / 8, "b": np.array([1.0, -2.0, 0.5])}
    weights = {"tall": np.arange(15.0).reshape(5, 3) / 8, "convolution": np.ones((3, 2, 2, 1))}
    covariance = 0.5 ** abs(np.subtract.outer(np.arange(9), np.arange(9)))
    mix = t.mixing.Simulated(t.mixing.grid(1, 3))
    rules = [
        t.AdaTrack(0.01),
        t.RAT(0.01),
        t.NAT(0.01),
        t.Lion(0.01, betas=(0.75, 0.5)),  # sums that do not round, or a last bit could turn a sign
        t.Adan(0.01, weight_decay=0.1),
        t.AdEMAMix(0.01, (0.9, 0.999, 0.99), beta3_warmup=4, alpha_warmup=4),
        t.Adafactor(),
        t.ScheduleFree(t.AdamW(0.01, betas=(0.0, 0.99))),
        t.Tracked(t.RMSprop()),
        t.SGD(0.01, momentum=0.9),
        t.Adagrad(),
        t.RMSprop(),
        t.Adadelta(),
        t.Adam(0.01),
        t.AdamW(0.01),
        t.RAdam(0.01),
        t.AdaBound(0.01),
        t.Bayes(0.01, smoothness=2, variance=0.5),
        t.IGT(0.01, momentum=0.5),
        t.AutoBayes(0.01),
        t.SARAH(0.01),
        t.SPIDER(0.01, radius=1),
        t.ROOTSGD(0.01),
        t.STORM(),
        t.SVRG(0.01),
        t.SAGA(0.01),
        t.SAG(0.01),
        t.MARS(),
        t.Guarded(t.AdamW(0.01), max_norm=1),
        t.Proximal(t.SGD(0.01), l1=0.1),
        t.Compact(t.AdaTrack(0.01)),
        t.Averaged(t.IGT(0.01)),
        t.Routed({"matrices": t.Adam(0.01), "rest": t.SGD(0.01, 0.9)}, _by_rank),
    ]
    return {
        **{type(rule).__name__: Case(rule) for rule in rules},
        "Bayes, covariance": Case(t.Bayes(0.01, smoothness=2, covariance=covariance), small),
        "Muon": Case(t.Muon(0.01), weights),
        "SOAP": Case(t.SOAP(0.01, precondition_frequency=3), {**weights, "b": small["b"]}),
        "DSGT": Case(t.DSGT(0.01, mix), small),
        "GTAdam": Case(t.GTAdam(0.01, mix), small),
    }
