"""How often the 95% intervals cover a known truth, and how often a difference is significant at 5%.

Each repeat draws new members and new points from a population whose bias and variance are known.
"""

import argparse
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import ndtr, xlogy
from scipy.stats import hypergeom, poisson
from tqdm import tqdm

import bvd_torch as bvd

POINTS = 200
TERMS = ("loss", "bias", "variance")
# One repeat's decomposition or comparison, and the true bias and variance (any noise is inside the bias).
Repeat = tuple[bvd.Decomposition | bvd.Comparison, float, float]


def least_squares(draws: np.random.Generator, members: int, n: int, d: int) -> Repeat:
    """Fit minimum-norm least squares on n rows of d normal features, with ‖β‖ = 1 and label noise of deviation ½."""
    beta = np.ones(d) / d**0.5
    x = draws.normal(size=(members, n, d))
    points = draws.normal(size=(d, POINTS))
    fits = (np.linalg.pinv(x) @ (x @ beta + 0.5 * draws.normal(size=(members, n)))[..., None])[..., 0]
    terms = bvd.squared(fits @ points, beta @ points)
    if d < n:
        return terms, 0.0, 0.25 * d / (n - d - 1)
    return terms, (1 - n / d) ** 2, n / d * (1 - n / d) + 0.25 * n / (d - n - 1)


def linear_classifier(draws: np.random.Generator, members: int) -> Repeat:
    """A member's weights are μ plus normal noise in 20 dimensions; the label is the sign along a slanted axis."""
    d = 20
    strength = 1.5
    slant = 0.6
    points = draws.normal(size=(d, POINTS))
    weights = np.eye(d)[0] * strength + draws.normal(size=(members, d)) / d**0.5
    labels = np.cos(slant) * points[0] + np.sin(slant) * points[1] > 0
    return bvd.zero_one(weights @ points > 0, labels), *_classifier_truth(d, strength, slant)


@cache
def _classifier_truth(d: int, strength: float, slant: float) -> tuple[float, float]:
    """At x a member votes 1 with chance Φ(μ·x √d / ‖x‖), which is averaged over two million x."""
    x = np.random.default_rng(0).normal(size=(2, 2_000_000))
    length = np.sqrt((x**2).sum(0) + np.random.default_rng(1).chisquare(d - 2, x.shape[1]))
    p = ndtr(strength * x[0] * d**0.5 / length)
    label = np.cos(slant) * x[0] + np.sin(slant) * x[1] > 0
    return float(((p - label) ** 2).mean()), float((p * (1 - p)).mean())


def disjoint_means(draws: np.random.Generator, members: int, parts: int) -> Repeat:
    """Members are shrunk means of 10 rows, from one pool that is cut into ``parts`` parts again and again."""
    d = 20
    shrink = 0.7
    beta = np.ones(d) / d**0.5
    points = draws.normal(size=(d, POINTS))
    pool = beta + 0.3 * draws.normal(size=(10 * parts, d))
    fits = np.concatenate([draws.permutation(pool).reshape(parts, 10, d).mean(1) for _ in range(members // parts)])
    terms = bvd.squared(shrink * fits @ points, beta @ points, groups=np.arange(members) // parts)
    return terms, (1 - shrink) ** 2, shrink**2 * 0.09 * d / 10


def log_rates(draws: np.random.Generator, members: int) -> Repeat:
    """Members are random linear functions, so each log rate is N(0, s²). Counts are Poisson with rate 1."""
    d = 20
    s = 0.6
    points = draws.normal(size=(d, POINTS))
    outputs = s * draws.normal(size=(members, d)) @ (points / np.linalg.norm(points, axis=0))
    terms = bvd.poisson(outputs, draws.poisson(size=POINTS))
    counts = np.arange(30)
    return terms, float(poisson.pmf(counts, 1) @ xlogy(counts, counts)), np.expm1(s**2 / 2)


def shrinkage(draws: np.random.Generator, members: int, factor: float, shared: bool = True, fewer: int = 0) -> Repeat:
    """Compare least squares on 20 rows of 60 features with the same times ``factor``. Seeds add noise to both.

    ``shared`` gives both the same training sets. The second has ``fewer`` members.
    """
    n = 20
    d = 60
    beta = np.ones(d) / d**0.5
    points = draws.normal(size=(d, POINTS))

    def fit() -> np.ndarray:
        x = draws.normal(size=(members, n, d))
        y = x @ beta + 0.5 * draws.normal(size=(members, n))
        return (x.swapaxes(1, 2) @ np.linalg.solve(x @ x.swapaxes(1, 2), y[..., None]))[..., 0]

    def terms(fits: np.ndarray) -> bvd.Decomposition:
        return bvd.squared((fits + 0.02 * draws.normal(size=fits.shape)) @ points, beta @ points)

    first = fit()
    second = first if shared else fit()
    bias = (1 - factor * n / d) ** 2 - (1 - n / d) ** 2
    variance = (factor**2 - 1) * (n / d * (1 - n / d) + 0.25 * n / (d - n - 1))
    return bvd.compare(terms(first), terms(factor * second[fewer:])), bias, variance


def two_classifiers(draws: np.random.Generator, members: int, strength: float) -> Repeat:
    """Compare ``linear_classifier`` with one of another strength, whose members share 80% of its noise."""
    d = 20
    slant = 0.6
    points = draws.normal(size=(d, POINTS))
    labels = np.cos(slant) * points[0] + np.sin(slant) * points[1] > 0
    shared = draws.normal(size=(members, d))
    results = []
    for own in (1.5, strength):
        noise = 0.8**0.5 * shared + 0.2**0.5 * draws.normal(size=(members, d))
        results.append(bvd.zero_one((np.eye(d)[0] * own + noise / d**0.5) @ points > 0, labels))
    bias, variance = np.subtract(_classifier_truth(d, strength, slant), _classifier_truth(d, 1.5, slant))
    return bvd.compare(*results), bias, variance


def images(draws: np.random.Generator, members: int, count: int, loss: str) -> Repeat:
    """The 64 pixels of an image share an offset from N(1, 1). Members err by image and by pixel, with variance ¼."""
    offsets = 1 + draws.normal(size=(count, 1))
    errors = 0.3 * draws.normal(size=(members, count, 1)) + 0.4 * draws.normal(size=(members, count, 64))
    outputs = offsets + errors
    if loss == "squared":
        return bvd.squared(outputs, np.zeros(outputs.shape[1:]), class_dim=None), 2.0, 0.25
    nodes, weights = np.polynomial.hermite_e.hermegauss(100)
    wrong = ndtr(-(1 + nodes) / 0.5)
    terms = bvd.zero_one(outputs > 0, np.ones(outputs.shape[1:]), class_dim=None)
    return terms, np.average(wrong**2, weights=weights), np.average(wrong * (1 - wrong), weights=weights)


def _half_samples(draws: np.random.Generator, members: int) -> np.ndarray:
    """Draw each member's half of the pool, as a mask ``(members, rows)``."""
    return draws.permuted(np.tile(np.arange(POINTS) < POINTS // 2, (members, 1)), axis=1)


def out_of_bag_ridge(draws: np.random.Generator, members: int) -> Repeat:
    """Fit ridge on halves of a new pool. The truth is that pool's, at fresh points, from 1,000 more members."""
    d = 10
    beta = np.ones(d) / d**0.5
    x = draws.normal(size=(POINTS, d))
    y = x @ beta + 0.5 * draws.normal(size=POINTS)
    used = _half_samples(draws, members + 1000)
    grams = (used @ (x[:, :, None] * x[:, None]).reshape(POINTS, -1)).reshape(-1, d, d) + 4 * np.eye(d)
    fits = np.linalg.solve(grams, (used @ (x * y[:, None]))[..., None])[..., 0]
    terms = bvd.squared(fits[:members] @ x.T, y, mask=~used[:members])
    return terms, ((fits[members:].mean(0) - beta) ** 2).sum() + 0.25, fits[members:].var(0, ddof=1).sum()


def out_of_bag_neighbour(draws: np.random.Generator, members: int) -> Repeat:
    """Take the nearest neighbour in halves of a new pool on a line. The truth is that pool's, on a fine grid."""
    x = draws.random(POINTS)
    y = draws.random(POINTS) < x
    used = _half_samples(draws, members)
    nearest = np.abs(x[:, None] - x).argsort(1)[:, :30]
    votes = y[nearest[np.arange(POINTS), used[:, nearest].argmax(2)]]
    grid = (np.arange(1000) + 0.5) / 1000
    p = y[np.abs(grid[:, None] - x).argsort(1)[:, :30]] @ _chance_of_being_nearest()
    return bvd.zero_one(votes, y, mask=~used), (p**2 - 2 * p * grid + grid).mean(), (p * (1 - p)).mean()


@cache
def _chance_of_being_nearest() -> np.ndarray:
    """Return the chance that the j-th nearest row of the pool is the nearest of a member's half."""
    return -np.diff(hypergeom.pmf(0, POINTS, np.arange(31), POINTS // 2))


@dataclass(frozen=True)
class Problem:
    """``draw`` gives inputs and labels in some shape, and ``fit`` each member's predictions at the points."""

    draw: Callable[[np.random.Generator, tuple[int, ...]], tuple[np.ndarray, np.ndarray]]
    fit: Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]
    loss: Callable[..., bvd.Decomposition]
    rows: int = 30


def plane(draws: np.random.Generator, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    x = draws.normal(size=(*shape, 8))
    return x, x.sum(-1) / 8**0.5 + 0.3 * draws.normal(size=shape)


def two_classes(draws: np.random.Generator, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    x = draws.normal(size=(*shape, 3))
    return x, (x[..., 0] + 0.5 * draws.normal(size=shape) > 0).astype(int)


def parabola(draws: np.random.Generator, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    x = draws.uniform(-1, 1, (*shape, 1))
    return x, 2 * x[..., 0] ** 2 + 0.3 * draws.normal(size=shape)


def ridge(x: np.ndarray, y: np.ndarray, points: np.ndarray, penalty: float = 8.0) -> np.ndarray:
    rows = x.swapaxes(1, 2)
    return np.linalg.solve(rows @ x + penalty * np.eye(x.shape[2]), rows @ y[..., None])[..., 0] @ points.T


def neighbour(x: np.ndarray, y: np.ndarray, points: np.ndarray) -> np.ndarray:
    distances = (x**2).sum(2)[:, None] - 2 * points @ x.swapaxes(1, 2)
    return np.take_along_axis(y, distances.argmin(2), 1)


def kernel_average(x: np.ndarray, y: np.ndarray, points: np.ndarray) -> np.ndarray:
    weights = np.maximum(1 - np.abs(points - x.swapaxes(1, 2)) / 0.3, 1e-6)
    return (weights @ y[..., None])[..., 0] / weights.sum(2)


def logits(x: np.ndarray, y: np.ndarray, points: np.ndarray) -> np.ndarray:
    margins = 5 * ridge(x, 2.0 * y - 1, points, 1.0)
    return np.stack([np.zeros_like(margins), margins], -1)


RIDGE = Problem(plane, ridge, bvd.squared)
WEAKER_RIDGE = Problem(plane, partial(ridge, penalty=2.0), bvd.squared)
FRESH = {
    "squared, ridge": RIDGE,
    "squared, kernel average": Problem(parabola, kernel_average, bvd.squared),
    "zero-one, nearest neighbour": Problem(two_classes, neighbour, bvd.zero_one),
    "cross-entropy, linear": Problem(two_classes, logits, bvd.cross_entropy),
}


@cache
def _fresh_truth(problem: Problem) -> tuple[float, float]:
    """Estimate the bias and variance of 20,000 members that share no row, at 200,000 points in all."""
    draws = np.random.default_rng(1)
    found = []
    for _ in range(200):
        points, labels = problem.draw(draws, (1000,))
        terms = problem.loss(problem.fit(*problem.draw(draws, (100, problem.rows)), points), labels)
        found.append([float(terms.bias), float(terms.variance)])
    bias, variance = np.mean(found, 0)
    return bias, variance


def _cuts(draws: np.random.Generator, members: int, parts: int, rows: int) -> np.ndarray:
    """Draw each member's rows as under ``Disjoint``."""
    cuts = draws.permuted(np.tile(np.arange(parts * rows), (members // parts + 1, 1)), axis=1)
    return cuts.reshape(-1, rows)[:members]


def fresh_pool(draws: np.random.Generator, members: int, problem: Problem, other: Problem | None = None) -> Repeat:
    """Fit disjoint halves of a new pool. With an ``other`` learner, compare the two."""
    x, y = problem.draw(draws, (2 * problem.rows,))
    points, labels = problem.draw(draws, (POINTS,))
    rows = _cuts(draws, members, 2, problem.rows)

    def terms(own: Problem) -> bvd.Decomposition:
        return own.loss(own.fit(x[rows], y[rows], points), labels, groups=np.arange(members) // 2)

    if other is None:
        return terms(problem), *_fresh_truth(problem)
    bias, variance = np.subtract(_fresh_truth(other), _fresh_truth(problem))
    return bvd.compare(terms(problem), terms(other)), bias, variance


def fresh_threshold(draws: np.random.Generator, members: int, n: int = 20, d: int = 18) -> Repeat:
    """Fit ``least_squares`` on disjoint halves of a new pool."""
    x = draws.normal(size=(2 * n, d))
    noise = 0.5 * draws.normal(size=2 * n)
    rows = _cuts(draws, members, 2, n)
    errors = ridge(x[rows], noise[rows], draws.normal(size=(POINTS, d)), penalty=0)
    return bvd.squared(errors, np.zeros(POINTS), groups=np.arange(members) // 2), 0.0, 0.25 * d / (n - d - 1)


def fresh_out_of_bag(draws: np.random.Generator, members: int, problem: Problem) -> Repeat:
    """Fit disjoint thirds of a new pool, and evaluate at its own rows."""
    x, y = problem.draw(draws, (3 * problem.rows,))
    rows = _cuts(draws, members, 3, problem.rows)
    unseen = (rows[..., None] != np.arange(len(y))).all(1)
    terms = problem.loss(problem.fit(x[rows], y[rows], x), y, groups=np.arange(members) // 3, mask=unseen)
    return terms, *_fresh_truth(problem)


CASES: list[tuple[str, Callable[[np.random.Generator, int], Repeat], tuple[int, ...]]] = [
    ("squared: least squares, n = 20, d = 60", partial(least_squares, n=20, d=60), (5, 20, 50)),
    ("zero-one: linear classifier", linear_classifier, (5, 20, 50)),
    ("Poisson: jackknife", log_rates, (5, 20)),
    ("zero bias: least squares, n = 40, d = 10", partial(least_squares, n=40, d=10), (20,)),
    ("near the threshold: n = 20, d = 16", partial(least_squares, n=20, d=16), (20,)),
    ("at the threshold: n = 20, d = 18", partial(least_squares, n=20, d=18), (20,)),
    ("disjoint: one cut into 20 parts", partial(disjoint_means, parts=20), (20,)),
    ("disjoint: 4 cuts into 5 parts", partial(disjoint_means, parts=5), (20,)),
    ("difference: squared", partial(shrinkage, factor=0.9), (20,)),
    ("difference: squared, 20 against 10 members", partial(shrinkage, factor=0.9, shared=False, fewer=10), (20,)),
    ("difference: zero-one", partial(two_classifiers, strength=1.2), (20,)),
    ("no difference: squared, same training sets", partial(shrinkage, factor=1), (20,)),
    ("no difference: squared, other training sets", partial(shrinkage, factor=1, shared=False), (20,)),
    ("no difference: zero-one", partial(two_classifiers, strength=1.5), (20,)),
    ("clusters: squared, 30 images", partial(images, count=30, loss="squared"), (20,)),
    ("clusters: squared, 100 images", partial(images, count=100, loss="squared"), (20,)),
    ("clusters: zero-one, 30 images", partial(images, count=30, loss="zero_one"), (20,)),
    ("clusters: zero-one, 100 images", partial(images, count=100, loss="zero_one"), (20,)),
    ("out of bag: ridge", out_of_bag_ridge, (20,)),
    ("out of bag: nearest neighbour", out_of_bag_neighbour, (20,)),
    *((f"fresh pools: {name}", partial(fresh_pool, problem=own), (4, 20, 200)) for name, own in FRESH.items()),
    ("fresh pools: at the threshold", fresh_threshold, (20, 200)),
    ("fresh pools: a difference", partial(fresh_pool, problem=RIDGE, other=WEAKER_RIDGE), (20, 200)),
    *(
        (f"fresh pools, out of bag: {name}", partial(fresh_out_of_bag, problem=FRESH[name]), (20,))
        for name in list(FRESH)[::2]
    ),
]


def one_repeat(result: bvd.Decomposition | bvd.Comparison, bias: float, variance: float) -> dict[str, float]:
    """Note whether each interval holds the truth. Where a true difference is 0, a miss is a false positive."""
    intervals = result.interval()
    row: dict[str, float] = {}
    for term, truth in zip(TERMS, (bias + variance, bias, variance), strict=True):
        low, high = getattr(intervals, term)
        row[term] = low <= truth <= high
        row[f"{term} width"] = high - low
        row[f"{term} error"] = float(getattr(result, term)) - truth
    return row | {"flagged too narrow": intervals.too_narrow}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=1000)
    parser.add_argument("--cases", type=re.compile, default="", help="a regular expression that picks cases by name")
    parser.add_argument("--out", type=Path, default="runs/coverage")
    arguments = parser.parse_args()
    cases = [(name, repeat, size) for name, repeat, sizes in CASES if arguments.cases.search(name) for size in sizes]
    rows = []
    for name, repeat, members in tqdm(cases, disable=None):
        draws = np.random.default_rng(0)
        for _ in range(arguments.repeats):
            rows.append({"case": name, "members": members, **one_repeat(*repeat(draws, members))})
    repeats = pd.DataFrame(rows).groupby(["case", "members"], sort=False)
    table = repeats[[*TERMS, "flagged too narrow"]].mean()
    for term in TERMS:  # beside the width that holds 95% of the estimates
        errors = repeats[f"{term} error"]
        table[f"{term} width"] = repeats[f"{term} width"].median() / (errors.quantile(0.975) - errors.quantile(0.025))
    arguments.out.mkdir(parents=True, exist_ok=True)
    table.to_csv(arguments.out / "coverage.csv")
    print(table.to_string(float_format="{:.3f}".format))


if __name__ == "__main__":
    main()
