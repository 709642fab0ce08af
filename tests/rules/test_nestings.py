"""Drawn nestings of wrappers, labels, dtypes and fronts, against `nesting_model`, with a save and a resume."""

import io
import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

import trackopt as to
import trackopt.optax
from tests.support import nesting_model
from tests.support.backend import exact, values
from tests.torch_front.common import saved_and_loaded

SHAPES = {"a": (3, 2), "b": (2,), "c": (), "d": (40, 30)}  # the last is large enough to be compact
STEPS = 9


def drawn_rule(random, depth, may_have_point=True, may_compact=False):
    """A description for `nesting_model`. ScheduleFree takes no rule that has a point of its own."""

    def pick(*choices):
        return choices[random.integers(len(choices))]

    if depth == 0:
        settings = {"lr": pick(0.1, 0.01, 0.002), "warms_up": pick(True, False), "momentum": pick(0.0, 0.8)}
        return pick("SGD", "AdamW"), settings | {"weight_decay": pick(0.0, 0.3)}, None
    kinds = ["Guarded", "Tracked", "Routed", "Routed"] + ["Averaged", "ScheduleFree"] * may_have_point
    kind = pick(*kinds, *["Compact"] * may_compact)
    inner = partial(
        drawn_rule, random, may_have_point=may_have_point and kind != "ScheduleFree", may_compact=may_compact
    )
    if kind == "Routed":
        labels = pick((True, False), ("x", "y", "z"))
        settings = {"labels": {name: pick(*labels) for name in SHAPES}}
        return kind, settings, {label: inner(random.integers(depth)) for label in labels}
    settings = {
        "Guarded": {"max_norm": pick(None, 0.5, 20.0)},
        "Tracked": {"beta": pick(0.5, 0.9)},
        "Averaged": {"power": pick(0, 8), "decay": pick(None, 0.7)},
        "ScheduleFree": {"beta": pick(0.5, 0.9)},
        "Compact": {},
    }
    return kind, settings[kind], inner(depth - 1)


def kinds_in(description):
    kind, _, inner = description
    return {kind}.union(*map(kinds_in, inner.values() if kind == "Routed" else [inner] if inner else []))


def our_rule(description, takes_functions):
    kind, settings, inner = description
    if kind == "Routed":
        rules = {label: our_rule(own, takes_functions) for label, own in inner.items()}
        return to.Routed(rules, lambda name, x: nesting_model.label_of(name, settings))
    if inner is not None:
        extra = {"inner_momentum": True} if kind == "ScheduleFree" else {}
        return getattr(to, kind)(our_rule(inner, takes_functions), **settings, **extra)
    lr = settings["lr"]
    if takes_functions and settings["warms_up"]:
        lr = lambda count: settings["lr"] * (1 + (count < 2) * (count - 2) / 3)  # noqa: E731
    if kind == "SGD":
        return to.SGD(lr, settings["momentum"], weight_decay=settings["weight_decay"])
    return to.AdamW(lr, (settings["momentum"], 0.99), 1e-3, settings["weight_decay"])


class Functional:
    """Each front steps, edits, saves and resumes in its users' way. Its `weights` include any residual."""

    def __init__(self, description, x, dtype, path):
        self.rule, self.path, self.dtype = our_rule(description, True), path, dtype
        self.params = self.tree(x)
        self.state = self.rule.init(self.params)

    def tree(self, x):
        return {name: np.array(a, jnp.dtype(self.dtype)) for name, a in x.items()}

    def step(self, g):
        self.state, self.params = getattr(self.rule, self.path)(self.state, self.params, self.tree(g))

    def edit(self, name, mask):
        self.params[name] = self.params[name] * self.tree({name: mask})[name]

    def missed(self, name):
        return 0.0

    def resume(self):
        np.savez(file := io.BytesIO(), **self.state)
        self.state = dict(np.load(io.BytesIO(file.getvalue())))

    def weights(self):
        return {name: exact(x, self.state.get(f"residual/{name}")) for name, x in self.params.items()}

    def point(self):
        return self.rule.eval_params(self.state, self.params)


class Optax(Functional):
    def __init__(self, description, x, dtype):
        self.rule, self.dtype = our_rule(description, True), dtype
        self.optimizer, self.params = trackopt.optax.transform(self.rule), self.tree(x)
        self.state, self.update = self.optimizer.init(self.params), jax.jit(self.optimizer.update)

    def tree(self, x):
        return jax.tree.map(jnp.asarray, super().tree(x))

    def step(self, g):
        updates, self.state = self.update(self.tree(g), self.state, self.params)
        self.params = optax.apply_updates(self.params, updates)

    def resume(self):
        self.state = pickle.loads(pickle.dumps(self.state))

    def missed(self, name):
        """The rounding error of `apply_updates`, which the next step adds, also to a weight that has been masked."""
        return values(self.state.state["half"].get("missed", {}).get(name, 0))

    def weights(self):
        return {name: values(x) + self.missed(name) for name, x in self.params.items()}

    def point(self):
        point = trackopt.optax.eval_params(self.rule, self.state, self.params)
        return self.weights() if point is self.params else point


class Torch:
    def __init__(self, description, x, dtype):
        self.description, self.dtype = description, getattr(torch, dtype)
        self.start(x)

    def start(self, x):
        self.model = torch.nn.ParameterDict({name: torch.tensor(a).to(self.dtype) for name, a in x.items()})
        self.optimizer = to.torch.Optimizer(self.model, our_rule(self.description, False))

    def step(self, g):
        for group in self.optimizer.param_groups:
            count = int(self.optimizer.state[group["params"][0]]["step"])
            group["lr"] = nesting_model.lr_of(self.settings_of(group["param_names"][0]), count)
        for name, param in self.model.items():
            param.grad = torch.tensor(g[name]).to(self.dtype)
        self.optimizer.step()

    def settings_of(self, name):
        kind, settings, inner = self.description
        while inner is not None:
            kind, settings, inner = inner[nesting_model.label_of(name, settings)] if kind == "Routed" else inner
        return settings

    def edit(self, name, mask):
        self.model[name].detach().mul_(torch.tensor(mask))

    def missed(self, name):
        return 0.0

    def resume(self):
        weights, checkpoint = saved_and_loaded([self.model.state_dict(), self.optimizer.state_dict()])
        self.start({name: np.ones(shape) for name, shape in SHAPES.items()})
        self.optimizer.load_state_dict(checkpoint)
        self.model.load_state_dict(weights)

    def weights(self):
        return {name: exact(x.detach(), self.optimizer.state[x].get("residual")) for name, x in self.model.items()}

    def point(self):
        self.optimizer.eval()
        point = {name: x.detach().clone() for name, x in self.model.items()}
        self.optimizer.train()
        return point


FRONTS = {
    **{path: partial(Functional, path=path) for path in ("step", "step_inplace", "step_reference")},
    "optax": Optax,
    "torch": Torch,
    "torch again": Torch,
}
# Relative to the size of the weights, which is about 1.
TOLERANCES = {"float64": 1e-11, "float32": 2e-5, "bfloat16": 2e-5}


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 60)) for seed in range(600)])
def test_a_drawn_nesting_means_what_its_wrappers_say(seed):
    random, front_name = np.random.default_rng(seed), list(FRONTS)[seed % len(FRONTS)]
    dtype = random.choice(list(TOLERANCES))
    description = drawn_rule(random, random.integers(1, 5), may_compact=seed % 5 == 0)
    kinds = kinds_in(description)

    def drawn_tree():
        """In sixteenths, which every dtype holds. None is 0, which ScheduleFree takes for a mask."""
        return {name: (2 * random.integers(-8, 8, shape) + 1) / 16 for name, shape in SHAPES.items()}

    x, resume_at = drawn_tree(), random.integers(STEPS)
    with jax.enable_x64(dtype == "float64"):
        model, front, start = nesting_model.built(description, x), FRONTS[front_name](description, x, dtype), x
        for t in range(STEPS):
            g = drawn_tree()
            if random.random() < 0.25:  # a NaN, in a leaf that is under a guard
                name = random.choice(list(SHAPES))
                spoilt = {**g, name: g[name] * np.nan}
                g = spoilt if name in model.skipped(spoilt) else g
            front.step(g)
            with np.errstate(invalid="ignore"):
                stepped, x = x.keys() - model.skipped(g), model.step(x, g)
            if "a" in stepped and "ScheduleFree" not in kinds and random.random() < 0.3:
                mask = random.integers(2, size=SHAPES["a"])
                x = {**x, "a": np.where(mask, x["a"], front.missed("a"))}
                front.edit("a", mask)
            model.left_at(x, stepped)
            if t == resume_at:
                front.resume()
        ends = (front.weights(), x, front_name == "optax"), (front.point(), model.point(x), True)
        for found, expected, is_rounded in ends:
            for name in SHAPES:
                error, moved = values(found[name]) - expected[name], expected[name] - start[name]
                rounding = 2.0**-8 * abs(expected[name]) * (is_rounded and dtype == "bfloat16")
                error = np.maximum(abs(error) - rounding, 0)
                if name == "d" and "Compact" in kinds:  # codes have 3 bits of mantissa
                    assert np.linalg.norm(error) <= 0.15 * np.linalg.norm(moved) + 1e-3, description
                else:
                    assert error.max() <= TOLERANCES[dtype], (name, front_name, dtype, description)
