"""Seeded inputs, a call for each formula, and the brute forces that several files compare with."""

import io
from functools import partial

import numpy as np
import torch

import bvd_torch as bvd
from tests.support import TERMS, values

OTHERS = ["domingos", "james", "kong-dietterich", "breiman", "webb"]
DRAWS = np.random.default_rng(0)
SCORES = torch.tensor(DRAWS.normal(size=(9, 12, 3))).softmax(-1)
LABELS, TRUTH = DRAWS.integers(3, size=12), DRAWS.dirichlet(np.ones(3), 12)
REPEATS, PAIRED = DRAWS.integers(3, size=(12, 4)), DRAWS.integers(3, size=(9, 12))
OTHER = (SCORES.log() + torch.tensor(np.random.default_rng(1).normal(size=SCORES.shape))).softmax(-1)
WEIGHTS, GROUPS = np.r_[np.zeros(3), np.linspace(1, 2, 9)], [0, 1, 2, 0, 1, 2, 0, 1, 2]

CALLS = {
    "votes": partial(bvd.zero_one, target=LABELS),
    "plug-in votes": partial(bvd.zero_one, target=TRUTH, unbiased=False),
    "soft": partial(bvd.zero_one, target=TRUTH, soft=True),
    "soft james": partial(bvd.zero_one, target=TRUTH, soft=True, definition="james"),
    "squared": partial(bvd.squared, target=TRUTH, noise=np.linspace(0, 1, 12)),
    "plug-in squared": partial(bvd.squared, target=LABELS, unbiased=False),
    "squared repeats": partial(bvd.squared, repeats=REPEATS),
    "cross-entropy": partial(bvd.cross_entropy, target=TRUTH, from_logits=False, unbiased=False),
    "paired votes": partial(bvd.zero_one, member_targets=PAIRED),
    "paired soft": partial(bvd.zero_one, member_targets=PAIRED, soft=True),
    "paired squared": partial(bvd.squared, member_targets=PAIRED),
} | {name: partial(bvd.zero_one, repeats=REPEATS, definition=name) for name in OTHERS}


def per_point(terms):
    return np.array([getattr(terms.per_point, name).numpy() for name in TERMS])


def pool_part(result, groups):
    """What the pool adds to the squared standard errors. test_pool.py checks it."""
    if groups is None or "plug-in" in str(result):
        return 0
    return np.square(values(result.standard_errors(over="pool")))


def paper(p, f):
    """Kohavi and Wolpert's terms at one point, from the two distributions."""
    p, f = np.asarray(p, float), np.asarray(f, float)
    return np.array([1 - p @ f, ((f - p) ** 2).sum() / 2, (1 - p @ p) / 2, (1 - f @ f) / 2])


def pseudo_values(call, scores, groups=None):
    """``(units, terms, points)``, by calling the function again without each unit."""
    units = np.arange(len(scores)) if groups is None else np.array(groups)
    without = []
    for kept in (units != unit for unit in set(units)):
        own = {"member_targets": PAIRED[kept]} if "member_targets" in getattr(call, "keywords", ()) else {}
        without.append(per_point(call(scores[kept], groups=None if groups is None else units[kept], **own)))
    return per_point(call(scores, groups=groups)) + (len(without) - 1) * (np.mean(without, 0) - without)


def two_way(table):
    """The variance of a table's mean by its rows, by its columns, and by their interaction."""
    units, _, points = table.shape
    rows = table.mean(2, keepdims=True)
    columns = table.mean(0, keepdims=True)
    residuals = table - rows - columns + table.mean((0, 2), keepdims=True)
    interaction = (residuals**2).sum((0, 2)) / ((units - 1) * (points - 1) * units * points)
    return rows[..., 0].var(0, ddof=1) / units, columns[0].var(1, ddof=1) / points, interaction


def standard_error(members, points, interaction):
    return np.max([members + points - interaction, members, points], 0) ** 0.5


def through_a_file(accumulator):
    file = io.BytesIO()
    torch.save(accumulator.state_dict(), file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def split(call):
    """The arguments of a call that have a value for each point, and its other options."""
    truth = {key: value for key, value in call.keywords.items() if isinstance(value, np.ndarray)}
    return truth, {key: value for key, value in call.keywords.items() if key not in truth}


def everything(terms):
    return values(terms) + values(terms.stderr)
