"""The time in which `minimize` and its peers fit linear models, untuned, with all set-up, on one thread.

Each solver's cap on iterations is raised until its objective is within a relative gap of the least, and then
narrowed down to a fifth. The time is that of the whole last fit.
"""

import argparse
import gzip
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import idx2numpy
import numpy as np
from scipy.sparse import csr_matrix
from scipy.special import expit
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

import trackopt
from benchmarks.papers import _common
from trackopt._linear import epoch
from trackopt._linear.design import Weights

TECHNICAL = ("computers", "linux", "perl", "science", "debian")
GAPS = {0.0: 1e-4, 0.5: 1e-3, 1.0: 1e-3}  # by l1_ratio
PENALTIES = {0.0: "L2", 0.5: "elastic net", 1.0: "L1"}
COLD = "trackopt, first fit"


class Problem(NamedTuple):
    name: str
    X: np.ndarray | csr_matrix
    y: np.ndarray
    C: float
    l1_ratio: float

    def model(self) -> trackopt.LinearModel:
        strength, loss = 1 / (self.C * len(self.y)), "softmax" if self.y.max() > 1 else "logistic"
        return trackopt.LinearModel(self.X, self.y, loss, strength * (1 - self.l1_ratio), strength * self.l1_ratio)


Solver = Callable[[Problem, int], Weights]  # the number caps its iterations


def fashion(folder: Path, rows: int) -> tuple[np.ndarray, np.ndarray]:
    files = (folder / f"train-{kind}-ubyte.gz" for kind in ("images-idx3", "labels-idx1"))
    images, labels = (idx2numpy.convert_from_string(gzip.decompress(file.read_bytes()))[:rows] for file in files)
    return images.reshape(rows, -1) / 255, labels.astype(int)


def fortunes(folder: Path) -> tuple[csr_matrix, np.ndarray]:
    """Words and pairs of words, and whether a saying is from one of the technical files."""
    files = sorted(path for path in folder.iterdir() if path.is_file() and not path.suffix)
    sayings = [(text, file.name) for file in files for text in file.read_text(errors="ignore").split("\n%\n")]
    X = TfidfVectorizer(ngram_range=(1, 2)).fit_transform(text for text, _ in sayings)
    return X, np.array([name in TECHNICAL for _, name in sayings], int)


def ill_conditioned(rows: int) -> tuple[np.ndarray, np.ndarray]:
    """100 features whose covariance has condition 1e6 along random axes, so that no scaling helps."""
    random = np.random.default_rng(0)
    causes = random.normal(size=(rows, 100))
    X = causes * np.geomspace(1, 1e-3, 100) @ np.linalg.qr(random.normal(size=(100, 100))).Q
    return X, (random.random(rows) < expit(causes @ random.normal(size=100) / 3)).astype(int)


def problems(args: argparse.Namespace) -> Iterator[Problem]:
    if args.images:
        yield from (Problem("Fashion-MNIST", *fashion(args.images, args.rows), 1, ratio) for ratio in (0.0, 0.5))
    if args.text:
        yield from (Problem("TF-IDF", *fortunes(args.text), 10, ratio) for ratio in GAPS)
    yield Problem("ill-conditioned", *ill_conditioned(args.rows), 1e4, 0.0)


def ours(problem: Problem, cap: int, is_cold: bool = False) -> Weights:
    if is_cold:
        epoch.compiled.cache_clear()
    return trackopt.minimize(problem.model(), epochs=cap, tol=0).x


def scikit_learn(solver: str, problem: Problem, cap: int) -> Weights:
    fit = LogisticRegression(C=problem.C, l1_ratio=problem.l1_ratio, solver=solver, max_iter=cap, tol=1e-14)
    # liblinear penalises the intercept, unless its feature is large.
    fit.set_params(random_state=0, intercept_scaling=3).fit(problem.X, problem.y)
    return {"coef": fit.coef_.squeeze(), "intercept": fit.intercept_.squeeze()}


def cyanure(problem: Problem, cap: int) -> Weights:
    from cyanure.estimators import Classifier

    model = problem.model()
    first, second = (model.l1, model.l2) if model.l1 else (model.l2, 0.0)
    fit = Classifier(
        loss="multiclass-logistic" if model.loss == "softmax" else "logistic",
        penalty={0.0: "l2", 0.5: "elasticnet", 1.0: "l1"}[problem.l1_ratio],
        lambda_1=first,
        lambda_2=second,
        fit_intercept=True,
        max_iter=cap,
        tol=1e-14,
        n_threads=1,
        verbose=False,
    ).fit(problem.X, problem.y)
    return {"coef": np.squeeze(fit.coef_).T, "intercept": np.squeeze(fit.intercept_)}


def solvers(problem: Problem) -> dict[str, Solver]:
    names = ["saga"]
    if problem.l1_ratio == 0:
        names += ["lbfgs", "newton-cg"]
    if problem.y.max() == 1 and problem.l1_ratio != 0.5:
        names.append("liblinear")
    if problem.l1_ratio == 0 and problem.X.shape[1] < 500:  # its Hessian is dense
        names.append("newton-cholesky")
    found: dict[str, Solver] = {"trackopt": ours} | {name: partial(scikit_learn, name) for name in names}
    if find_spec("cyanure"):
        found["Cyanure"] = cyanure
    return found


class Timed(NamedTuple):
    cap: int
    seconds: float
    gap: float


def quickest(fit: Callable[[int], Timed], gap: float, limit: float) -> Timed:
    """The shortest fit that reaches the gap, or else the longest that was tried."""
    short, found = 0, fit(1)
    while found.gap > gap and found.seconds < 0.7 * limit and found.cap < 10**4:
        growth = min(4 if found.gap > 100 * gap else 2, limit / found.seconds)
        short, found = found.cap, fit(max(found.cap + 1, int(found.cap * growth)))
    while found.gap <= gap and found.cap > max(1.25 * short, short + 1):
        middle = fit((short + found.cap) // 2)
        short, found = (short, middle) if middle.gap <= gap else (middle.cap, found)
    return found


def compare(problem: Problem, limit: float) -> dict[str, Timed]:
    model, gap = problem.model(), GAPS[problem.l1_ratio]
    least = trackopt.minimize(model).fun

    def timed(solver: Solver, cap: int) -> Timed:
        start = time.perf_counter()
        x = solver(problem, cap)
        found = Timed(cap, time.perf_counter() - start, model.objective(x) / least - 1)
        assert found.gap > -gap / 100, "a peer has found a lower objective than the reference"
        return found

    results = {}
    for name, solver in solvers(problem).items():
        found = quickest(partial(timed, solver), gap, limit)
        repeats = [timed(solver, found.cap) for _ in range(4)] if found.seconds < 0.5 else []
        results[name] = sorted([found, *repeats])[len(repeats) // 2]
        print(problem.name, PENALTIES[problem.l1_ratio], name, results[name], flush=True)
    return results | {COLD: timed(partial(ours, is_cold=True), results["trackopt"].cap)}


def epoch_seconds(rows: int) -> float:
    model = Problem("", *ill_conditioned(rows), 1e4, 0.0).model()
    stamps = []
    for epochs in (1, 1, 21):
        trackopt.minimize(model, epochs=epochs, tol=0)
        stamps.append(time.perf_counter())
    return (stamps[2] - 2 * stamps[1] + stamps[0]) / 20


def main(argv: Sequence[str] | None = None) -> None:
    parser = _common.parser(__doc__)
    parser.add_argument("--images", type=Path, help="the folder of Fashion-MNIST")
    parser.add_argument("--text", type=Path, help="the folder of the fortunes")
    parser.add_argument("--rows", type=int, default=20_000, help="of the dense problems")
    parser.add_argument("--limit", type=float, default=30, help="about the seconds at which a fit is given up")
    args = parser.parse_args(argv)
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        results = {f"{own.name}, {PENALTIES[own.l1_ratio]}": (own, compare(own, args.limit)) for own in problems(args)}
        small, large = epoch_seconds(5 * args.rows), epoch_seconds(50 * args.rows)

    def cell(found: Timed | None, gap: float) -> str:
        if found is None:
            return ""
        return f"{found.seconds:.2g} ({found.gap:.0e})" if found.gap > gap else f"{found.seconds:.2g}"

    solver_names = [name for _, by_name in results.values() for name in by_name]
    names = list(dict.fromkeys(["trackopt", COLD, *solver_names]))
    rows = [
        [title, *[cell(by.get(name), GAPS[own.l1_ratio]) for name in names]] for title, (own, by) in results.items()
    ]
    _common.print_table(["Seconds (and the gap left)", *names], rows)
    print(f"\nAn epoch of {5 * args.rows:,} samples takes {small:.2g} s, and of ten times as many {large:.2g} s.")
    _common.finish(args.out, "linear", {title: by_name for title, (_, by_name) in results.items()})


if __name__ == "__main__":
    main()
