"""Independent versions of every rule: a peer library, or the paper's lines in float64.

Each yields the parameters after every step on `tests.support.problem`, with the point to evaluate if that differs.
None uses trackopt's code or its rearrangements.
"""

import warnings
from functools import partial

import adabound
import lion_pytorch
import numpy as np
import pytorch_optimizer
import schedulefree
import scipy.special
import torch

import trackopt as to
from tests.support.problem import BATCHES, REFRESH_EVERY, STEPS, X0, grad, join, split
from trackopt._protocol.rule import layers

TIMES = range(1, STEPS + 1)


def peer(kind, schedule=None, **options):
    params = {name: torch.tensor(leaf, requires_grad=True) for name, leaf in split(X0).items()}
    optimizer = kind(params.values(), **options)
    for t in TIMES:
        getattr(optimizer, "train", tuple)()
        for name, g in split(grad(join(params), t)).items():
            params[name].grad = torch.tensor(g)
        if schedule:
            optimizer.param_groups[0]["lr"] = schedule(t - 1)
        with warnings.catch_warnings(action="ignore"):  # adabound calls deprecated overloads
            optimizer.step()
        query = join(params)
        getattr(optimizer, "eval", tuple)()
        yield query, join(params)


def adatrack(lr, betas=(0.9, 0.999), eps=1e-8, eps_root=0, start="zero", weight_decay=0, **flags):
    b1, b2, b3 = (*betas, betas[0])[:3]
    x, m, v, y, previous = X0, 0, 0, 0, None
    for t in TIMES:
        alpha = lr(t - 1) if callable(lr) else lr
        g = -grad(x, t) if flags.get("maximize") else grad(x, t)
        if flags.get("decoupled_weight_decay"):
            x = x * (1 - alpha * weight_decay)
        else:
            g = g + weight_decay * x
        if previous is None:
            previous = g if start == "first" else 0
        m, v, y = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g**2, b3 * y + (1 - b3) * (g - previous)
        previous = g
        u = m / (1 - b1**t) / (np.sqrt(v / (1 - b2**t) + eps_root) + eps)
        if flags.get("rectified"):
            top = 2 / (1 - b2) - 1
            rho = top - 2 * t * b2**t / (1 - b2**t)
            u = np.sqrt((rho - 4) * (rho - 2) * top / ((top - 4) * (top - 2) * rho)) * u if rho > 4 else m / (1 - b1**t)
        divisor = np.sqrt(v / (1 - b2**t) + eps_root) + eps if flags.get("normalised") else 1
        x = x - alpha * u - alpha * y / (1 - b3**t) / divisor
        yield x


def muon(lr, momentum=0.95, nesterov=True, scale=1.5**0.5, eps=1e-7):
    """On the singular values, with the author's undamped buffer. The vector has SGD."""
    x, buffer = X0, 0
    for t in TIMES:
        g, x = split(grad(x, t)), split(x)
        buffer = momentum * buffer + g["b"]
        left, values, right = np.linalg.svd(g["b"] + momentum * buffer if nesterov else buffer, full_matrices=False)
        values = values / max(np.linalg.norm(values), eps / (1 - momentum))
        for _ in range(5):
            values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
        x = join({"a": x["a"] - 0.05 * g["a"], "b": (1 - 0.1 * lr) * x["b"] - lr * scale * (left * values) @ right})
        yield x


def soap(lr, betas, shampoo_beta, eps, weight_decay, precondition_frequency):
    """Algorithms 3 and 4, with the authors' first step and their sorting. The vector's bases are identities."""
    (b1, b2), x, leaves = betas, X0, {name: [0, 0, [0, 0], None] for name in "ab"}
    for t in range(STEPS):
        gs, x = split(grad(x, t + 1)), split(x)
        for name, (m, v, grams, bases) in leaves.items():
            g = gs[name].reshape(3, -1)
            if t:
                left, right = bases if name == "b" else (np.eye(3), np.eye(1))
                m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * (left.T @ g @ right) ** 2
                move = left @ (left.T @ m @ right / (np.sqrt(v) + eps)) @ right.T * np.sqrt(1 - b2**t) / (1 - b1**t)
                x[name] = (x[name] - lr * move.reshape(x[name].shape)) * (1 - lr * weight_decay)
            grams = [shampoo_beta * own + (1 - shampoo_beta) * a @ a.T for own, a in zip(grams, (g, g.T), strict=True)]
            bases = bases or [np.linalg.eigh(gram)[1][:, ::-1] for gram in grams]
            for axis in (0, 1) if name == "b" and t and t % precondition_frequency == 0 else ():
                order = np.argsort(-np.diag(bases[axis].T @ grams[axis] @ bases[axis]))
                v, bases[axis] = v.take(order, axis), np.linalg.qr(grams[axis] @ bases[axis][:, order])[0]
            leaves[name] = m, v, grams, bases
        x = join(x)
        yield x


def tracked_momentum(lr, beta, start):
    x, buffer, y, previous = X0, 0, 0, None
    for t in TIMES:
        g = grad(x, t) + 0.1 * x
        if previous is None:
            previous = g if start == "first" else 0
        y = y + g - previous if beta is None else beta * y + (1 - beta) * (g - previous)
        buffer, previous = 0.5 * buffer + g, g
        x = x - lr * buffer - lr * (y if beta is None else y / (1 - beta**t))
        yield x


def kalman(lr, high, low, noise, steps=STEPS):
    """The dense filter."""
    x, identity = X0, np.eye(9)
    m, doubt = grad(x, 1), noise
    for t in range(1, steps + 1):
        delta = -(lr(t - 1) if callable(lr) else lr) * m
        x = x + delta
        yield x
        prior, spread = (m + (high + low) / 2 * delta, doubt + (high - low) ** 2 / 4 * (delta @ delta) * identity)
        gain = spread @ np.linalg.inv(spread + noise)
        m, doubt = prior + gain @ (grad(x, t + 1) - prior), (identity - gain) @ spread


def igt(lr, momentum=0, tail=1):
    def gamma(n):
        return n and max(0, tail * n / (1 + tail * n) * (1 - np.sqrt((1 - tail) / (n * (n + 1))) / tail))

    x, z, v, w = X0, X0, 0, 0
    for t in TIMES:
        v = gamma(t - 1) * v + (1 - gamma(t - 1)) * grad(z, t)
        w = momentum * w - lr * v
        x = x + w
        z = x + w * gamma(t) / (1 - gamma(t))
        yield z, x


def autobayes(lr, precondition=False, beta2=0.999, eps=1e-8):
    x, z, m, v, gain, noise = X0, X0, 0, 0, 1, 0
    for t in TIMES:
        g = grad(z, t)
        v = beta2 * v + (1 - beta2) * g**2
        scale = 1 / (np.sqrt(v / (1 - beta2**t)) + eps) if precondition else 1
        r = g - m
        m = m + gain * r
        noise += max(0.01, 1 / t) * (np.sum(scale * r * r) / (1 + gain) - noise)
        p = gain + 0.1 * 0.1 * np.sum(scale * m * m) / noise
        gain = p / (1 + p)
        x = x - lr * scale * m
        z = x - lr / p * scale * m
        yield z, x


def descent(lr):
    return lambda x, v: x - lr * v


def torch_adam(lr):
    param = torch.zeros(9, dtype=torch.float64)
    optimizer = torch.optim.Adam([param], lr=lr, weight_decay=0.1)

    def move(x, v):
        param.copy_(torch.tensor(x))
        param.grad = torch.tensor(v)
        optimizer.step()
        return param.numpy().copy()

    return move


def sarah(mover, *args):
    x, previous, v, move = X0, X0, grad(X0, None), mover(*args)
    for t in TIMES:
        v = grad(x, t) - grad(previous, t) + v
        x, previous = move(x, v), x
        if t % REFRESH_EVERY == 0:
            v, previous = grad(x, None), x
        yield x


def clipped(lr, radius):
    return lambda x, v: x - min(lr * radius / np.linalg.norm(v), lr) * v


def root_sgd(mover, lr):
    x, previous, v, move = X0, X0, 0, mover(lr)
    for t in TIMES:
        v = grad(x, t) + (t - 1) / t * (v - grad(previous, t))
        x, previous = move(x, v), x
        yield x


def storm(k=0.1, w=0.1, c=100):
    x, v = X0, grad(X0, 1)
    squares = v @ v
    for t in TIMES:
        step = k / (w + squares) ** (1 / 3)
        x, previous = x - step * v, x
        yield x
        g = grad(x, t + 1)
        v, squares = g + (1 - min(1, c * step**2)) * (v - grad(previous, t + 1)), squares + g @ g


def svrg(mover, lr):
    x, snapshot, move = X0, X0, mover(lr)
    for t in TIMES:
        x = move(x, grad(x, t) - grad(snapshot, t) + grad(snapshot, None))
        snapshot = x if t % REFRESH_EVERY == 0 else snapshot
        yield x


def table(unbiased, mover, lr):
    x, rows, move = X0, np.zeros((BATCHES, 9)), mover(lr)
    for t in TIMES:
        saga = grad(x, t) - rows[t % BATCHES] + rows.mean(axis=0)
        rows[t % BATCHES] = grad(x, t)
        x = move(x, saga if unbiased else rows.mean(axis=0))
        yield x


def mars(lr, exact, eps=1e-8, weight_decay=0):
    x, previous, last, m, v = X0, X0, 0, 0, 0
    for t in TIMES:
        g = grad(x, t)
        c = g + 0.025 * 0.95 / 0.05 * (g - (grad(previous, t) if exact else last))
        c = join({name: part / max(1, np.linalg.norm(part)) for name, part in split(c).items()})
        m, v, last, previous = 0.95 * m + 0.05 * c, 0.99 * v + 0.01 * c**2, g, x
        x = x - lr * (m / (1 - 0.95**t) / (np.sqrt(v / (1 - 0.99**t)) + eps) + weight_decay * x)
        yield x


WEIGHTS = np.array([[0.5, 0.4, 0.1], [0.1, 0.5, 0.4], [0.4, 0.1, 0.5]])  # not symmetric, to catch a transpose


def _mix(x):
    return join({name: WEIGHTS @ part for name, part in split(x).items()})


def decentralised(lr, adam=None):
    x, s, m, v = X0, grad(X0, 1), 0, 0
    for t in TIMES:
        g = grad(x, t)
        if adam:
            m, v = 0.9 * m + 0.1 * s, np.minimum(0.999 * v + 0.001 * s**2, adam["cap"])
            x = _mix(x) - lr * m / np.sqrt(v + adam["eps"])
        else:
            x = _mix(x - lr * s)
        yield x
        s = _mix(s) + grad(x, t + 1) - g


def guarded_sgd(lr, max_norm):
    x = X0
    for t in TIMES:
        x = clipped(lr, max_norm)(x, grad(x, t))
        yield x


def lasso(lr, l1):
    return lambda x, v: np.sign(x - lr * v) * np.maximum(abs(x - lr * v) - lr * l1, 0)


def proximal_sgd(lr, l1):
    x = X0
    for t in TIMES:
        x = lasso(lr, l1)(x, grad(x, t))
        yield x


def averaged_igt(lr, power=8, decay=None):
    """The weighted mean, taken anew on each step."""
    iterates = []
    for z, x in igt(lr):
        iterates.append(x)
        n = len(iterates)
        if decay is None:
            weights = scipy.special.poch(np.arange(1, n + 1), power)
        else:  # the plain mean at first
            plain = round(1 / (1 - decay))
            weights = decay ** (n - np.maximum(np.arange(1.0, n + 1), plain))
        yield z, np.average(iterates, axis=0, weights=weights)


def adam_and_sgd(lr):
    x, move = X0, torch_adam(lr)
    for t in TIMES:
        g = grad(x, t)
        x = join({"a": split(move(x, g))["a"], "b": split(x - lr * g)["b"]})
        yield x


def by_rank(path, x):
    return x.ndim


def for_matrices(rule):
    return to.Routed({1: to.SGD(0.05), 2: rule}, by_rank)


def bump(count):
    return 0.4 * count / (4 + count * count)


def falling(count):
    return 0.1 / (1 + count)


VARIANCES = np.linspace(0.1, 2, 9)
COVARIANCE = 0.6 ** abs(np.subtract.outer(np.arange(9), np.arange(9))) * np.sqrt(np.outer(VARIANCES, VARIANCES))
_MIX = to.mixing.Simulated(WEIGHTS)
_DECAY = {"weight_decay": 0.1}
_DECOUPLED = {"weight_decay": 0.1, "decoupled_weight_decay": True}
_ADAM = to.Adam(0.05, **_DECAY)


def _like_torch(name, **options):
    return getattr(to, name)(**options), partial(peer, getattr(torch.optim, name), **options)


def _like(kind, oracle, *args, **options):
    return kind(*args, **options), partial(oracle, *args, **options)


def _like_published(name, ours, **theirs):
    return getattr(to, name)(**ours), partial(peer, getattr(pytorch_optimizer, name), **theirs)


_rat, _nat = partial(adatrack, rectified=True), partial(adatrack, normalised=True)
_ADAN = {"lr": 0.05, "betas": (0.8, 0.7, 0.9), "eps": 0.1, **_DECAY}
_LION = {"lr": 0.05, "betas": (0.5, 0.8), **_DECAY}

# Each rule, in each of its branches, with its oracle.
CASES = {
    "SGD": _like_torch("SGD"),
    "SGD-damped": _like_torch("SGD", lr=0.1, momentum=0.9, dampening=0.3, maximize=True, **_DECAY),
    "SGD-nesterov": _like_torch("SGD", lr=0.1, momentum=0.9, nesterov=True),
    "Adagrad": _like_torch("Adagrad"),
    "Adagrad-all": _like_torch("Adagrad", lr_decay=0.1, initial_accumulator_value=0.5, eps=0.1, **_DECAY),
    "RMSprop": _like_torch("RMSprop"),
    "RMSprop-all": _like_torch("RMSprop", alpha=0.9, eps=0.1, momentum=0.5, centered=True, **_DECAY),
    "Adadelta": _like_torch("Adadelta"),
    "Adadelta-all": _like_torch("Adadelta", lr=0.5, rho=0.5, eps=0.01, maximize=True, **_DECAY),
    "Adam": _like_torch("Adam"),
    "Adam-all": _like_torch("Adam", lr=0.1, betas=(0.0, 0.5), eps=0.1, amsgrad=True, maximize=True, **_DECAY),
    "AdamW": _like_torch("AdamW"),
    "RAdam": _like_torch("RAdam"),
    "RAdam-all": _like_torch("RAdam", lr=0.1, betas=(0.5, 0.96), eps=0.1, **_DECOUPLED),
    "RAdam-never-adaptive": _like_torch("RAdam", lr=0.1, betas=(0.5, 0.6)),
    "AdaBound": (to.AdaBound(), partial(peer, adabound.AdaBound)),
    "AdaBound-all": (
        to.AdaBound(falling, (0.5, 0.5), 0.05, 0.3, 0.1, 0.1, amsbound=True, base_lr=0.1),
        partial(
            peer,
            adabound.AdaBound,
            falling,
            lr=0.1,
            betas=(0.5, 0.5),
            final_lr=0.05,
            gamma=0.3,
            eps=0.1,
            amsbound=True,
            **_DECAY,
        ),
    ),
    "AdaTrack": _like(to.AdaTrack, adatrack, 0.05),
    "AdaTrack-first": _like(to.AdaTrack, adatrack, 0.05, start="first", eps=0.1, maximize=True, **_DECAY),
    "AdaTrack-b3": _like(to.AdaTrack, adatrack, falling, (0.8, 0.9, 0.5), eps=0, eps_root=0.1, **_DECOUPLED),
    "RAT": _like(to.RAT, _rat, 0.05),
    "RAT-all": _like(to.RAT, _rat, 0.05, (0.8, 0.9, 0.5), 0.1, 0.1, "first", **_DECOUPLED),
    "NAT": _like(to.NAT, _nat, 0.05),
    "NAT-all": _like(to.NAT, _nat, falling, (0.8, 0.9, 0.5), 0.1, 0.1, "first", **_DECOUPLED),
    "Lion": (to.Lion(**_LION), partial(peer, lion_pytorch.Lion, **_LION)),
    "Adan": _like_published("Adan", _ADAN, **_ADAN),
    "Adan-no-prox": _like_published(
        "Adan", {"no_prox": True, "maximize": True, **_DECAY}, weight_decouple=True, maximize=True, **_DECAY
    ),
    "AdEMAMix": _like_published("AdEMAMix", {}, alpha=2),
    "AdEMAMix-warmed": _like_published(
        "AdEMAMix",
        {**_ADAN, "beta3_warmup": 9, "alpha_warmup": 9},
        **_ADAN,
        alpha=2,
        t_alpha_beta3=9,
        weight_decouple=True,
    ),
    "Adafactor": _like_torch("Adafactor"),
    "Adafactor-all": _like_torch("Adafactor", lr=0.4, beta2_decay=-0.3, eps=(0.5, 0.6), d=1.1, maximize=True, **_DECAY),
    "Muon": (for_matrices(to.Muon(0.05)), partial(muon, 0.05)),
    "Muon-all": (
        for_matrices(to.Muon(0.05, momentum=0.5, nesterov=False, eps=2.0, adjust_lr_fn="match_rms_adamw")),
        partial(muon, 0.05, 0.5, False, 0.2 * 3**0.5, 2.0),
    ),
    "SOAP": _like(to.SOAP, soap, 0.05, (0.8, 0.9), 0.5, 0.1, 0.1, 3),
    # That library turns its bases in float32, so here they stay. test_matrices compares longer runs.
    "SOAP-published": _like_published("SOAP", {"precondition_frequency": 99}, precondition_frequency=99),
    "ScheduleFree": (
        to.ScheduleFree(to.AdamW(0.05, (0.0, 0.999), **_DECAY)),
        partial(peer, schedulefree.AdamWScheduleFree, lr=0.05, **_DECAY),
    ),
    "ScheduleFree-SGD": (
        to.ScheduleFree(to.SGD(bump), 0.5),
        partial(peer, schedulefree.SGDScheduleFree, bump, momentum=0.5),
    ),
    "Tracked-Adam": (to.Tracked(_ADAM), partial(adatrack, 0.05, **_DECAY)),
    **{
        f"Tracked-{beta}-{start}": (
            to.Tracked(to.SGD(0.05, 0.5, **_DECAY), beta, start),
            partial(tracked_momentum, 0.05, beta, start),
        )
        for beta, start in ((0.7, "first"), (None, "zero"), (None, "first"))
    },
    "Bayes": (
        to.Bayes(falling, smoothness=3, strong_convexity=0.5, variance=0.5),
        partial(kalman, falling, 3, 0.5, 0.5 * np.eye(9)),
    ),
    "Bayes-default-lr": (
        to.Bayes(smoothness=3, strong_convexity=1, variance=0.5),
        partial(kalman, 2 / (2 * (1 + 2 * 9 * 0.25)), 3, 1, 0.5 * np.eye(9)),
    ),
    "Bayes-diagonal": (
        to.Bayes(0.1, smoothness=3, variance=split(VARIANCES)),
        partial(kalman, 0.1, 3, 0, np.diag(VARIANCES)),
    ),
    "Bayes-full": (to.Bayes(0.1, smoothness=3, covariance=COVARIANCE), partial(kalman, 0.1, 3, 0, COVARIANCE)),
    "IGT": _like(to.IGT, igt, 0.05),
    "IGT-all": _like(to.IGT, igt, 0.05, 0.5, 0.3),
    "AutoBayes": _like(to.AutoBayes, autobayes, 0.05),
    "AutoBayes-preconditioned": _like(to.AutoBayes, autobayes, 0.05, True, 0.9, 0.1),
    "SARAH": (to.SARAH(0.1), partial(sarah, descent, 0.1)),
    "SARAH-Adam": (to.SARAH(rule=_ADAM), partial(sarah, torch_adam, 0.05)),
    "SPIDER": (to.SPIDER(0.2, 1.5), partial(sarah, clipped, 0.2, 1.5)),
    "ROOTSGD": (to.ROOTSGD(0.1), partial(root_sgd, descent, 0.1)),
    "ROOTSGD-Adam": (to.ROOTSGD(rule=_ADAM), partial(root_sgd, torch_adam, 0.05)),
    "STORM": _like(to.STORM, storm),
    "STORM-capped": _like(to.STORM, storm, 0.3, 2, 150),
    "SVRG": (to.SVRG(0.1), partial(svrg, descent, 0.1)),
    "SVRG-Adam": (to.SVRG(rule=_ADAM), partial(svrg, torch_adam, 0.05)),
    "SAGA": (to.SAGA(0.1), partial(table, True, descent, 0.1)),
    "SAG": (to.SAG(0.1), partial(table, False, descent, 0.1)),
    "SAG-Adam": (to.SAG(rule=_ADAM), partial(table, False, torch_adam, 0.05)),
    "MARS": (to.MARS(), partial(mars, 3e-3, False)),
    "MARS-exact": (to.MARS(0.1, eps=0.1, exact=True, **_DECAY), partial(mars, 0.1, True, 0.1, 0.1)),
    # That library adds eps before the bias correction, so the two agree only without it.
    "MARS-published": (
        to.MARS(eps=0, **_DECAY),
        partial(peer, pytorch_optimizer.MARS, eps=0, optimize_1d=True, **_DECAY),
    ),
    "Guarded": (to.Guarded(to.SGD(0.1), 3.5), partial(guarded_sgd, 0.1, 3.5)),
    "Guarded-SARAH": (to.Guarded(to.SARAH(0.2), 1.5), partial(sarah, clipped, 0.2, 1.5)),
    "Averaged": (to.Averaged(to.IGT(0.05)), partial(averaged_igt, 0.05)),
    "Averaged-decay": (to.Averaged(to.IGT(0.05), decay=0.75), partial(averaged_igt, 0.05, decay=0.75)),
    "Proximal": (to.Proximal(to.SGD(0.1), 0.5), partial(proximal_sgd, 0.1, 0.5)),
    "Proximal-SAGA": (to.Proximal(to.SAGA(0.1), 0.5), partial(table, True, partial(lasso, l1=0.5), 0.1)),
    "Routed": (to.Routed({1: _ADAM, 2: to.SGD(0.05)}, by_rank), partial(adam_and_sgd, 0.05)),
    "DSGT": (to.DSGT(0.1, _MIX), partial(decentralised, 0.1)),
    "GTAdam": (to.GTAdam(0.01, _MIX, eps=1e-3, cap=0.02), partial(decentralised, 0.01, {"eps": 1e-3, "cap": 0.02})),
}


def kinds():
    """The classes of all rules that the cases hold."""
    return {type(own) for rule, _ in CASES.values() for own in (rule, *layers(rule))}


def expected(name):
    return np.array([point if isinstance(point, tuple) else (point, point) for point in CASES[name][1]()])
