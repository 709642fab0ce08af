"""The time in which linear models are fitted on one thread: ours with default settings, and each peer at its best.

A peer's `tol` is lowered until its objective is within 1e-6 of ours, and the time is that of the last fit alone.
"""

import multiprocessing
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from math import inf
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
from sklearn import linear_model
from threadpoolctl import threadpool_limits

import trackopt
import trackopt.sklearn
from benchmarks._linear_problems import Problem, dense, problems
from benchmarks.papers import _common

GAP, MANY = 1e-6, 10**6
Peer = Callable[..., Any]  # makes an estimator from `tol`


def timed(call: Callable[[], Any]) -> tuple[float, Any]:
    """The least of a few calls, as far as they are short."""
    times: list[float] = []
    while sum(times) < 0.2 and len(times) < 15:
        start = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - start)
    return min(times), result


def ours(problem: Problem) -> tuple[float, trackopt.Result]:
    """A classifier is timed through the estimator, which does not show its `Result`."""
    seconds, result = timed(lambda: trackopt.minimize(problem.model()))
    assert result.success, result.message
    if problem.loss != "squared" and seconds < 2:  # its own checks take milliseconds
        estimator = trackopt.sklearn.LogisticRegression(alpha=problem.strength, l1_ratio=problem.l1_ratio)
        seconds = timed(lambda: estimator.fit(problem.X, problem.y))[0]
    return seconds, result


def scikit_learns(problem: Problem) -> Iterator[tuple[str, Peer]]:
    (n, d), ratio, is_sparse = problem.X.shape, problem.l1_ratio, scipy.sparse.issparse(problem.X)
    if problem.loss != "squared":
        C = 1 / (n * problem.strength) if problem.strength else inf
        make = partial(linear_model.LogisticRegression, C=C, l1_ratio=ratio, max_iter=MANY, random_state=0)
        names = [] if ratio else ["newton-cholesky"] * int(d * problem.y.max() < 2000) + ["newton-cg", "lbfgs"]
        if problem.loss == "logistic" and ratio in (0, 1) and inf > C:
            # It penalises the intercept, unless that feature is large.
            yield from (("liblinear", partial(make, solver="liblinear", intercept_scaling=size)) for size in (30, 1000))
        yield from ((name, partial(make, solver=name)) for name in [*names, "saga"])
    elif ratio:
        make = partial(linear_model.ElasticNet, problem.strength, l1_ratio=ratio, max_iter=MANY)
        yield from (("descent", partial(make, precompute=has_gram)) for has_gram in {False, n > d})
        yield "lars", lambda tol: linear_model.LassoLars(problem.strength, max_iter=MANY)
    else:
        for name in ["cholesky"] * (not is_sparse) + ["sparse_cg", "lsqr"]:
            yield name, partial(linear_model.Ridge, n * problem.strength, solver=name)


def skglms(problem: Problem) -> Iterator[tuple[str, Peer]]:
    if find_spec("skglm") and problem.l1_ratio and problem.loss != "softmax":
        import skglm

        kind = skglm.ElasticNet if problem.loss == "squared" else skglm.SparseLogisticRegression
        make = partial(kind, alpha=problem.strength, l1_ratio=problem.l1_ratio, max_iter=1000)
        make(tol=1e-9, max_iter=2).fit(problem.X, problem.y)  # it compiles
        yield "skglm", make


def glums(problem: Problem) -> Iterator[tuple[str, Peer]]:
    if find_spec("glum") and problem.loss != "softmax" and (problem.l1_ratio or problem.X.shape[1] < 2000):
        from glum import GeneralizedLinearRegressor

        family = "normal" if problem.loss == "squared" else "binomial"
        make = partial(GeneralizedLinearRegressor, family=family, alpha=problem.strength, l1_ratio=problem.l1_ratio)
        yield "glum", lambda tol: make(gradient_tol=tol, max_iter=1000)


def _tighten(problem: Problem, make: Peer, reference: trackopt.Result, out: Connection) -> None:
    """Send each fit's seconds, or None if it was not near enough."""
    model, tol, like = problem.model(), 1e-3, reference.x
    assert reference.fun is not None and reference.gap is not None
    while tol > 1e-14:
        seconds, fitted = timed(lambda tol=tol: make(tol=tol).fit(problem.X, problem.y))  # type: ignore[misc]
        x = {"coef": fitted.coef_, "intercept": fitted.intercept_}
        value = model.objective({name: np.reshape(array, like[name].shape) for name, array in x.items()})
        if value < (reference.fun - reference.gap) * (1 - 1e-12):
            out.send(AssertionError("a peer is under the certified bound"))
        gap = value / reference.fun - 1
        if gap <= GAP:
            return out.send(seconds)
        out.send(None)
        tol *= min(0.3, max(0.01, (GAP / gap) ** 0.5))
    out.send(inf)


def best_of(peers: Iterator[tuple[str, Peer]], problem: Problem, reference: trackopt.Result, limit: float) -> Any:
    """The seconds and the name. A fit is given up when it is slower than the best so far, or than `limit`."""
    best, context = None, multiprocessing.get_context("fork")
    for name, make in peers:
        best, (results, out) = best or (inf, ""), context.Pipe(duplex=False)
        child = context.Process(target=_tighten, args=(problem, make, reference, out))
        child.start()
        seconds = None
        while seconds is None:
            seconds = results.recv() if results.poll(min(limit, best[0]) + 0.5) else inf
        child.kill()
        if isinstance(seconds, Exception):
            raise seconds
        best = min(best, (seconds, name))
    return best


def path_seconds(X: np.ndarray, y: np.ndarray) -> tuple[float, float]:
    """Ours and `lasso_path`'s, for 30 penalties down to a hundredth of the largest."""
    X, y = X - X.mean(axis=0), y - y.mean()
    strengths = np.abs(y @ X).max() / len(y) * np.geomspace(1, 0.01, 30)

    def path() -> list[Any]:
        results: list[Any] = []
        for l1 in strengths:
            model = trackopt.LinearModel(X, y, "squared", l1=l1, intercept=False)
            results.append(trackopt.minimize(model, results[-1].x if results else None))
        return results

    seconds, results = timed(path)
    for tol in 10.0 ** -np.arange(3, 13):
        theirs, found = timed(partial(linear_model.lasso_path, X, y, alphas=strengths, tol=tol, max_iter=MANY))
        values = ((X @ found[1] - y[:, None]) ** 2).mean(axis=0) / 2 + strengths * np.abs(found[1]).sum(axis=0)
        if (values <= np.array([result.fun for result in results]) * (1 + GAP)).all():
            break
    return seconds, theirs


def main(argv: Sequence[str] | None = None) -> None:
    parser = _common.parser(__doc__)
    parser.add_argument("--images", type=Path, help="the folder of Fashion-MNIST")
    parser.add_argument("--text", type=Path, help="the folder of the fortunes")
    parser.add_argument("--only", nargs="+", default=[""], help="the beginnings of the problems' names")
    parser.add_argument("--limit", type=float, default=5, help="give up on a peer after so many seconds, or twice ours")
    args = parser.parse_args(argv)
    rows, ratios = [], []

    def cell(best: tuple[float, str] | None) -> str:
        return "" if best is None else f"{1e3 * best[0]:,.1f}" if best[0] < inf else "none"

    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        for name, make in problems(args.images, args.text):
            if name.startswith(tuple(args.only)):
                problem = make()
                seconds, result = ours(problem)
                limit = max(args.limit, 2 * seconds)
                bests = [best_of(peers(problem), problem, result, limit) for peers in (scikit_learns, skglms, glums)]
                ratios.append(seconds / min(bests[0][0], limit))
                ratio = f"{'< ' * (bests[0][0] == inf)}{ratios[-1]:.2f}"
                shape = "{:,} by {:,}".format(*problem.X.shape)
                rows.append([name, shape, result.method, cell((seconds, "")), bests[0][1], *map(cell, bests), ratio])
                print(*rows[-1], sep=" | ", flush=True)
        for shape in ((100, 5000), (1000, 1000), (20_000, 100)) if "Path".startswith(tuple(args.only)) else ():
            seconds, theirs = path_seconds(*dense(*shape, n_classes=0))
            times = cell((seconds, "")), "lasso_path", cell((theirs, "")), "", "", f"{seconds / theirs:.2f}"
            rows.append(["Path", "{:,} by {:,}".format(*shape), "working sets", *times])
    header = ["Milliseconds", "Shape", "Method", "trackopt", "Best solver", "scikit-learn", "skglm", "glum", "Ratio"]
    _common.print_table(header, rows)
    if ratios:
        print(f"\nOver scikit-learn's best, the median is {np.median(ratios):.2f} and the worst {max(ratios):.2f}.")
    _common.finish(args.out, "linear", rows)


if __name__ == "__main__":
    main()
