"""Which samples a run's steps take."""

from typing import NamedTuple

import numpy as np

Seed = int | np.random.Generator | None


class Draws(NamedTuple):
    """The samples of some steps. A step's gradient is the weighted sum of theirs."""

    samples: np.ndarray
    weights: np.ndarray
    starts: np.ndarray  # each step's first draw, and then the number of draws
    n_batches: np.ndarray  # for each step, what a table's mean divides its change by

    @property
    def steps(self) -> int:
        return len(self.starts) - 1

    def part(self, first: int, last: int) -> "Draws":
        drawn = slice(self.starts[first], self.starts[last])
        starts = self.starts[first : last + 1] - self.starts[first]
        return Draws(self.samples[drawn], self.weights[drawn], starts, self.n_batches[first:last])


class Batches:
    """Batches whose sizes differ by one at most. One short batch at the end would lengthen the others' steps."""

    def __init__(self, n_samples: int, batch_size: int, has_table: bool, seed: Seed) -> None:
        self.n_samples, self.has_table = n_samples, has_table
        self.count = (n_samples + batch_size - 1) // batch_size
        self.random, self.order = np.random.default_rng(seed), np.empty(0, np.int64)

    def epoch(self) -> Draws:
        """The next epoch's draws. Each sample has the weight that makes a step's gradient unbiased."""
        size, n_longer = divmod(self.n_samples, self.count)
        batches = np.arange(self.count)
        if not (self.has_table and len(self.order)):
            self.order = self.random.permutation(self.n_samples)
        if self.has_table:  # The batches stay fixed and are drawn with replacement. SAG diverges on shuffled epochs.
            batches = self.random.integers(self.count, size=self.count)
        sizes = size + (batches < n_longer)
        firsts = batches * size + np.minimum(batches, n_longer)
        starts = np.append(0, np.cumsum(sizes))
        samples = self.order[np.arange(starts[-1]) + np.repeat(firsts - starts[:-1], sizes)]
        weights = np.full(len(samples), self.count / self.n_samples)
        return Draws(samples, weights, starts, n_batches=np.full(self.count, float(self.count)))


def by_importance(random: np.random.Generator, chances: np.ndarray, steps: int) -> Draws:
    """Draw each sample as often as its chance asks, to within one draw, in a random order and one for each step."""
    ends = np.minimum(np.floor(np.cumsum(chances) * steps + random.random()), steps).astype(np.int64)
    ends[np.flatnonzero(chances)[-1] :] = steps
    samples = random.permutation(np.repeat(np.arange(len(chances)), np.diff(ends, prepend=0)))
    rarity = 1 / chances[samples]
    return Draws(samples, weights=rarity / len(chances), starts=np.arange(steps + 1), n_batches=rarity)
