"""The problems of `benchmarks.linear`. They were all written down before any was timed."""

import gzip
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import idx2numpy
import numpy as np
from scipy.special import expit
from sklearn import datasets
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import OneHotEncoder, PolynomialFeatures, scale

import trackopt

TECHNICAL = ("computers", "linux", "perl", "science", "debian")
Data = tuple[Any, np.ndarray]


class Problem(NamedTuple):
    """`strength` is the penalty's, beside the mean loss."""

    X: Any
    y: np.ndarray
    strength: float
    l1_ratio: float

    @property
    def loss(self) -> Any:
        return "squared" if self.y.dtype.kind == "f" else "softmax" if self.y.max() > 1 else "logistic"

    def model(self) -> trackopt.LinearModel:
        l1 = self.strength * self.l1_ratio
        return trackopt.LinearModel(self.X, self.y, self.loss, self.strength - l1, l1)


def with_C(data: Callable[[], Data], C: float = 1.0, l1_ratio: float = 0.0) -> Callable[[], Problem]:
    def make() -> Problem:
        X, y = data()
        return Problem(X, y, 1 / (C * len(y)), l1_ratio)

    return make


def with_share(data: Callable[[], Data], share: float, l1_ratio: float = 1.0) -> Callable[[], Problem]:
    """L1 at a share of the strength that would leave no coefficient."""

    def make() -> Problem:
        X, y = data()
        return Problem(X, y, share * np.abs((y - y.mean()) @ X).max() / len(y) / l1_ratio, l1_ratio)

    return make


def targets(random: np.random.Generator, scores: np.ndarray, n_classes: int, shift: float = 0.0) -> np.ndarray:
    """Numbers if there are no classes."""
    scores = 2 * (scores - scores.mean(axis=0)) / scores.std(axis=0)
    if n_classes > 2:
        return (scores + random.gumbel(size=scores.shape)).argmax(axis=1)
    noisy = scores[:, 0] + shift + random.logistic(size=len(scores))
    return (noisy > 0).astype(int) if n_classes else noisy


def dense(rows: int, columns: int, n_classes: int, shift: float = 0, is_raw: bool = False, dtype: type = float) -> Data:
    """Neighbouring columns correlate at 0.6, and at most 30 of them matter."""
    random = np.random.default_rng(rows + columns)
    X = random.normal(size=(columns, rows))
    for column in range(1, columns):
        X[column] = 0.6 * X[column - 1] + 0.8 * X[column]
    causes = X[random.permutation(columns)[:30]].T
    y = targets(random, causes @ random.normal(size=(causes.shape[1], max(n_classes, 1))), n_classes, shift)
    X = (X.T + random.uniform(0, 5, columns)) * 10 ** random.uniform(-2, 4, columns) if is_raw else X.T
    return np.ascontiguousarray(X, dtype), y


def one_hot(rows: int, n_classes: int) -> Data:
    random = np.random.default_rng(0)
    levels = np.column_stack([random.zipf(1.3, rows) % size for size in (2, 3, 5, 8, 12, 20, 50, 100, 150, 250)])
    X = OneHotEncoder().fit_transform(levels)
    return X, targets(random, X @ random.normal(size=(X.shape[1], 1)), n_classes)


def ill_conditioned(rows: int) -> Data:
    """100 features whose covariance has condition 1e6 along random axes, so that no scaling helps."""
    random = np.random.default_rng(0)
    causes = random.normal(size=(rows, 100))
    X = causes * np.geomspace(1, 1e-3, 100) @ np.linalg.qr(random.normal(size=(100, 100))).Q
    return X, (random.random(rows) < expit(causes @ random.normal(size=100) / 3)).astype(int)


def bundled(name: str, change: Callable[[np.ndarray], np.ndarray] = np.asarray) -> Data:
    X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    return change(X), y


def products(X: np.ndarray) -> np.ndarray:
    return scale(PolynomialFeatures(include_bias=False).fit_transform(X))


def fashion(folder: Path, rows: int = 20_000) -> Data:
    files = (folder / f"train-{kind}-ubyte.gz" for kind in ("images-idx3", "labels-idx1"))
    images, labels = (idx2numpy.convert_from_string(gzip.decompress(file.read_bytes()))[:rows] for file in files)
    return images.reshape(rows, -1) / 255, labels.astype(int)


@cache
def fortunes(folder: Path) -> Data:
    """Words and pairs of words, and whether a saying is from one of the technical files."""
    files = sorted(path for path in folder.iterdir() if path.is_file() and not path.suffix)
    sayings = [(text, file.name) for file in files for text in file.read_text(errors="ignore").split("\n%\n")]
    X = TfidfVectorizer(ngram_range=(1, 2)).fit_transform(text for text, _ in sayings)
    return X, np.array([name in TECHNICAL for _, name in sayings], int)


def problems(images: Path | None, text: Path | None) -> Iterator[tuple[str, Callable[[], Problem]]]:
    yield "Breast cancer, raw", with_C(partial(bundled, "breast_cancer"))
    yield "Breast cancer, scaled", with_C(partial(bundled, "breast_cancer", scale), l1_ratio=1)
    yield "Wine, raw", with_C(partial(bundled, "wine"))
    yield "Digits, raw", with_C(partial(bundled, "digits"))
    yield "Digits, scaled", with_C(partial(bundled, "digits", scale), 0.1, l1_ratio=1)
    yield "Diabetes", with_C(partial(bundled, "diabetes"))
    yield "Diabetes, products", with_share(partial(bundled, "diabetes", products), 0.01)
    yield "Tall", with_C(partial(dense, 500_000, 50, 2))
    yield "Tall, numbers", with_C(partial(dense, 500_000, 50, 0))
    yield "Tall, float32", with_C(partial(dense, 200_000, 100, 2, dtype=np.float32))
    yield "Tall, lasso", with_share(partial(dense, 50_000, 200, 0), 0.01)
    yield "Tall, elastic net", with_share(partial(dense, 50_000, 100, 2), 0.01, l1_ratio=0.5)
    yield "Ill-conditioned", with_C(partial(ill_conditioned, 20_000), 1e4)
    yield "Unscaled", with_C(partial(dense, 50_000, 30, 2, is_raw=True), np.inf)
    yield "Unscaled, numbers", with_C(partial(dense, 100_000, 30, 0, is_raw=True), np.inf)
    yield "Imbalanced", with_C(partial(dense, 100_000, 30, 2, shift=-7))
    yield "40 classes", with_C(partial(dense, 10_000, 30, 40))
    yield "Wide", with_C(partial(dense, 100, 5000, 2))
    yield "Wide, numbers", with_C(partial(dense, 300, 10_000, 0))
    yield "Wide, lasso", with_share(partial(dense, 100, 5000, 0), 0.02)
    yield "Wide, L1", with_share(partial(dense, 200, 5000, 2), 0.05)
    yield "One-hot", with_C(partial(one_hot, 50_000, 2))
    yield "One-hot, numbers", with_C(partial(one_hot, 50_000, 0))
    for name, ratio in (("L2", 0.0), ("elastic net", 0.5), ("L1", 1.0)):
        if text:
            yield f"TF-IDF, {name}", with_C(partial(fortunes, text), 10, ratio)
        if images and ratio < 1:
            yield f"Fashion-MNIST, {name}", with_C(partial(fashion, images), 1, ratio)
