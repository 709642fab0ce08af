"""A small noisy quadratic on which every rule meets its oracle.

It has nine coordinates in two leaves. Their first axis has three entries, the agents of decentralised rules.
"""

import numpy as np

import trackopt
from tests.support.backend import values

STEPS, BATCHES, REFRESH_EVERY = 14, 3, 5
_random = np.random.default_rng(0)
X0 = _random.normal(size=9)
_roots = _random.normal(size=(BATCHES, 9, 9))
_HESSIANS = _roots @ _roots.transpose(0, 2, 1) / 9
_SHIFTS = _random.normal(size=(BATCHES, 9))


def grad(x, t):
    """The gradient of step `t`, or with None the full one."""
    each = _HESSIANS @ x - _SHIFTS
    return each.mean(axis=0) if t is None else each[t % BATCHES]


def split(x):
    return {"a": x[:3], "b": x[3:].reshape(3, 2)}


def join(tree):
    return np.concatenate([values(tree["a"]), values(tree["b"]).ravel()])


def trajectory(rule, xp):
    """The parameters and the point to evaluate, after each step."""

    def tree(x):
        return {name: xp.array(leaf) for name, leaf in split(x).items()}

    params, step, table = tree(X0), xp.stepper(rule), np.zeros((BATCHES, 9))
    n_batches = BATCHES if rule.second_gradient == "table" else None
    state = rule.init(params, tree(grad(X0, None)) if rule.refreshes else None, n_batches=n_batches)
    points = []
    for t in range(1, STEPS + 1):
        g = grad(join(params), t)
        grads = tree(g)
        if n_batches:
            grads = trackopt.Paired(grads, tree(table[t % BATCHES]))
            table[t % BATCHES] = g
        elif rule.second_gradient:
            grads = trackopt.Paired(grads, tree(grad(join(rule.anchor(state, params)), t)))
        state, params = step(state, params, grads)
        if rule.refreshes and t % REFRESH_EVERY == 0:
            state = rule.refresh(state, params, tree(grad(join(params), None)))
        points.append((join(params), join(rule.eval_params(state, params))))
    return np.array(points)
