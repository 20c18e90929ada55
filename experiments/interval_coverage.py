"""How often the 95% intervals cover a known truth.

Each repeat draws new members and new points from a population whose loss, bias and variance have a closed form.
"""

import argparse
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import ndtr
from tqdm import tqdm

import bvd_torch as bvd

POINTS = 200
# One repeat's decomposition, and the true bias and variance (the noise is 0).
Repeat = tuple[bvd.Decomposition, float, float]


def least_squares(draws: np.random.Generator, members: int, n: int, d: int) -> Repeat:
    """Minimum-norm least squares on n rows of d normal features, with ‖β‖ = 1 and label noise of deviation ½."""
    beta, x, points = np.ones(d) / d**0.5, draws.normal(size=(members, n, d)), draws.normal(size=(d, POINTS))
    fits = (np.linalg.pinv(x) @ (x @ beta + 0.5 * draws.normal(size=(members, n)))[..., None])[..., 0]
    terms = bvd.squared(fits @ points, beta @ points)
    if d < n:
        return terms, 0.0, 0.25 * d / (n - d - 1)
    return terms, (1 - n / d) ** 2, n / d * (1 - n / d) + 0.25 * n / (d - n - 1)


def linear_classifier(draws: np.random.Generator, members: int) -> Repeat:
    """A member's weights are μ plus normal noise in 20 dimensions; the label is the sign along a slanted axis."""
    d, strength, slant = 20, 1.5, 0.6
    points = draws.normal(size=(d, POINTS))
    weights = np.eye(d)[0] * strength + draws.normal(size=(members, d)) / d**0.5
    labels = np.cos(slant) * points[0] + np.sin(slant) * points[1] > 0
    return bvd.zero_one(weights @ points > 0, labels), *_classifier_truth(d, strength, slant)


@cache
def _classifier_truth(d: int, strength: float, slant: float) -> tuple[float, float]:
    """At x a member votes 1 with chance Φ(μ·x √d / ‖x‖), which is averaged over two million x."""
    x = np.random.default_rng(0).normal(size=(2, 2_000_000))
    length = np.sqrt((x**2).sum(0) + np.random.default_rng(1).chisquare(d - 2, x.shape[1]))
    p, label = ndtr(strength * x[0] * d**0.5 / length), np.cos(slant) * x[0] + np.sin(slant) * x[1] > 0
    return float(((p - label) ** 2).mean()), float((p * (1 - p)).mean())


def disjoint_means(draws: np.random.Generator, members: int, parts: int) -> Repeat:
    """Members are shrunk means of 10 rows, from one pool that is cut into ``parts`` parts again and again."""
    d, shrink = 20, 0.7
    beta, points = np.ones(d) / d**0.5, draws.normal(size=(d, POINTS))
    pool = beta + 0.3 * draws.normal(size=(10 * parts, d))
    fits = np.concatenate([draws.permutation(pool).reshape(parts, 10, d).mean(1) for _ in range(members // parts)])
    terms = bvd.squared(shrink * fits @ points, beta @ points, groups=np.arange(members) // parts)
    return terms, (1 - shrink) ** 2, shrink**2 * 0.09 * d / 10


CASES: list[tuple[str, Callable[[np.random.Generator, int], Repeat], tuple[int, ...]]] = [
    ("squared: least squares, n = 20, d = 60", partial(least_squares, n=20, d=60), (5, 20, 50)),
    ("zero-one: linear classifier", linear_classifier, (5, 20, 50)),
    ("zero bias: least squares, n = 40, d = 10", partial(least_squares, n=40, d=10), (20,)),
    ("near the threshold: n = 20, d = 16", partial(least_squares, n=20, d=16), (20,)),
    ("at the threshold: n = 20, d = 18", partial(least_squares, n=20, d=18), (20,)),
    ("disjoint: one cut into 20 parts", partial(disjoint_means, parts=20), (20,)),
    ("disjoint: 4 cuts into 5 parts", partial(disjoint_means, parts=5), (20,)),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=2000)
    parser.add_argument("--out", type=Path, default="runs/coverage")
    arguments = parser.parse_args()
    rows = []
    for name, repeat, members in tqdm([(n, r, m) for n, r, sizes in CASES for m in sizes], disable=None):
        draws = np.random.default_rng(0)
        for _ in range(arguments.repeats):
            terms, bias, variance = repeat(draws, members)
            found, truths = terms.interval(), {"loss": bias + variance, "bias": bias, "variance": variance}
            hits = {term: getattr(found, term)[0] <= truth <= getattr(found, term)[1] for term, truth in truths.items()}
            rows.append({"case": name, "members": members, **hits, "flagged too narrow": found.too_narrow})
    table = pd.DataFrame(rows).groupby(["case", "members"], sort=False).mean()
    arguments.out.mkdir(parents=True, exist_ok=True)
    table.to_csv(arguments.out / "coverage.csv")
    print(table.to_string(float_format="{:.1%}".format))


if __name__ == "__main__":
    main()
