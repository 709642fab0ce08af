"""What the wrappers mean, in plain NumPy and from their docstrings alone. It shares no code with the library.

A rule is described by nested tuples: `(kind, settings, inner)`, where `inner` is a description, a dict of them by
label for "Routed", or None. Each object below runs on the leaves that it is given, as if they were all there are.
"""

import numpy as np


def lr_of(settings, count):
    return settings["lr"] * (min(1.0, (count + 1) / 3) if settings["warms_up"] else 1.0)


def label_of(name, settings):
    return settings["labels"][name]


class Base:
    """One leaf's step for each kind of rule. Every method takes and gives dicts by the leaves' names."""

    def __init__(self, kind, settings, x):
        self.kind, self.settings, self.count = kind, settings, 0
        self.m, self.v = ({name: np.zeros_like(a) for name, a in x.items()} for _ in range(2))

    def lr(self, name):
        """That of the next step."""
        return lr_of(self.settings, self.count)

    def seen(self, x, g):
        """The gradient that the innermost rule descends, and so the one that is tracked."""
        decay = self.settings["weight_decay"] if self.kind == "SGD" else 0
        return {name: g[name] + decay * x[name] for name in x}

    def skipped(self, g):
        """The leaves that a guard would leave as they are."""
        return set()

    def step(self, x, g):
        lr, b1, g, new = self.lr(None), self.settings["momentum"], self.seen(x, g), {}
        self.count += 1
        for name in x:
            if self.kind == "SGD":
                self.m[name] = b1 * self.m[name] + g[name]
                new[name] = x[name] - lr * self.m[name]
            else:
                self.m[name] = b1 * self.m[name] + (1 - b1) * g[name]
                self.v[name] = 0.99 * self.v[name] + 0.01 * g[name] ** 2
                mean, square = self.m[name] / (1 - b1**self.count), self.v[name] / (1 - 0.99**self.count)
                new[name] = x[name] * (1 - lr * self.settings["weight_decay"]) - lr * mean / (np.sqrt(square) + 1e-3)
        return new

    def left_at(self, x, names):
        """Told after each step that these leaves took, with the weights as the user has left them."""

    def point(self, x):
        return x


class Routed:
    def __init__(self, settings, inner, x):
        self.names = {label: [name for name in x if label_of(name, settings) == label] for label in inner}
        self.rules = {label: built(inner[label], part(x, self.names[label])) for label in inner if self.names[label]}

    def lr(self, name):
        return next(rule.lr(name) for label, rule in self.rules.items() if name in self.names[label])

    def joined(self, method, *trees):
        results = [
            getattr(rule, method)(*[part(t, self.names[label]) for t in trees]) for label, rule in self.rules.items()
        ]
        return {name: value for result in results for name, value in result.items()}

    def seen(self, x, g):
        return self.joined("seen", x, g)

    def skipped(self, g):
        return {name for label, rule in self.rules.items() for name in rule.skipped(part(g, self.names[label]))}

    def step(self, x, g):
        return self.joined("step", x, g)

    def left_at(self, x, names):
        for label, rule in self.rules.items():
            rule.left_at(part(x, self.names[label]), names & {*self.names[label]})

    def point(self, x):
        return self.joined("point", x)


class Wrapper:
    def __init__(self, settings, inner, x):
        self.settings, self.inner = settings, built(inner, x)
        self.counts, self.start = dict.fromkeys(x, 0), dict(x)

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def stepping(self, g):
        """The leaves that take this step, which it counts."""
        names = [name for name in g if name not in self.inner.skipped(g)]
        self.counts = {name: count + (name in names) for name, count in self.counts.items()}
        return names


class Guarded(Wrapper):
    def clipped(self, g):
        norm, limit = np.sqrt(sum(np.sum(a * a) for a in g.values())), self.settings["max_norm"]
        return {name: a * limit / norm for name, a in g.items()} if limit is not None and norm > limit else g

    def seen(self, x, g):
        return self.inner.seen(x, self.clipped(g))

    def skipped(self, g):
        return set() if all(np.isfinite(a).all() for a in g.values()) else set(g)

    def step(self, x, g):
        return x if self.skipped(g) else self.inner.step(x, self.clipped(g))


class Tracked(Wrapper):
    def __init__(self, settings, inner, x):
        super().__init__(settings, inner, x)
        self.y, self.previous = dict.fromkeys(x, 0.0), dict.fromkeys(x, 0.0)

    def step(self, x, g):
        beta, rates, seen = self.settings["beta"], {name: self.lr(name) for name in x}, self.inner.seen(x, g)
        names, new = self.stepping(g), dict(self.inner.step(x, g))
        for name in names:
            self.y[name] = beta * self.y[name] + (1 - beta) * (seen[name] - self.previous[name])
            self.previous[name] = seen[name]
            new[name] = new[name] - rates[name] * self.y[name] / (1 - beta ** self.counts[name])
        return new


class Averaged(Wrapper):
    def left_at(self, x, names):
        self.inner.left_at(x, names)
        point, power, decay = self.inner.point(x), self.settings["power"], self.settings["decay"]
        for name in names:
            t = self.counts[name] = self.counts[name] + 1
            share = (power + 1) / (t + power) if decay is None else max(1 - decay, 1 / t)
            self.start[name] = (1 - share) * self.start[name] + share * point[name]

    def point(self, x):
        return dict(self.start)


class ScheduleFree(Wrapper):
    def __init__(self, settings, inner, x):
        super().__init__(settings, inner, x)
        self.z, self.squares = dict(x), {name: [] for name in x}

    def point(self, y):
        """From `y = (1-beta)*z + beta*x`, since a wrapper round this one may have moved `y`."""
        beta = self.settings["beta"]
        return {name: (y[name] - (1 - beta) * self.z[name]) / beta for name in y}

    def step(self, y, g):
        beta, rates, x = self.settings["beta"], {name: self.lr(name) for name in y}, self.point(y)
        names, moved, new = self.stepping(g), self.inner.step(y, g), dict(y)
        for name in names:
            self.z[name] = self.z[name] + moved[name] - y[name]
            self.squares[name].append(max([rates[name] ** 2, *self.squares[name]]))
            share = self.squares[name][-1] / sum(self.squares[name])
            new[name] = (1 - beta) * self.z[name] + beta * ((1 - share) * x[name] + share * self.z[name])
        return new


def part(tree, names):
    return {name: tree[name] for name in names}


def built(description, x):
    kind, settings, inner = description
    if kind in ("SGD", "AdamW"):
        return Base(kind, settings, x)
    return built(inner, x) if kind == "Compact" else globals()[kind](settings, inner, x)
