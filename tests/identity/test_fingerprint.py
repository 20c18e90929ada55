"""A description tells values apart, and is the same for values that are built alike."""

import itertools
import operator
import re
import threading
import time
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import torch

from bvd_torch.identity.fingerprint import Describer, value_digest


def started_generator(k):
    def schedule():
        for step in itertools.count():
            yield step * k

    next(generator := schedule())
    return generator


@pytest.mark.parametrize(
    "make",
    [
        lambda k: (np.sin, np.cos)[k],
        lambda k: (np.add.reduce, np.multiply.reduce)[k],
        lambda k: (torch.sin, torch.cos)[k],
        lambda k: (torch.ops.aten.sin, torch.ops.aten.cos)[k],
        lambda k: (torch.Tensor.sin, torch.Tensor.cos)[k],
        lambda k: np.vectorize((abs, round)[k]),
        lambda k: operator.itemgetter(k),
        lambda k: re.compile("a" * (k + 1)),
        lambda k: Fraction(k, 3),
        lambda k: itertools.count(k),
        lambda k: iter([1, k]),
        lambda k: (step * k for step in range(5)),
        started_generator,
        lambda k: np.dtype(("f4", "f8")[k]),
        lambda k: torch.Size([k]),
        lambda k: slice(k),
        lambda k: bytearray([k]),
        lambda k: pd.Timestamp(2020, 1, 1 + k),
        lambda k: pd.Series([[k]]),
        lambda k: {k: 0, "1": 0},
    ],
)
def test_objects_of_one_type_are_told_apart(make):
    describer = Describer()
    describer.settings({"value": [make(0)]})
    assert not describer.unknown
    assert value_digest([make(0)]) == value_digest([make(0)])
    assert value_digest([make(0)]) != value_digest([make(1)])


@pytest.mark.parametrize("form", ["%Y%m%d-%H%M%S", "%Y-%m-%d_%H-%M", "%Y-%m-%dT%H:%M:%S"])
def test_a_captured_name_counts_but_for_the_time_at_which_the_script_began(form):
    def name(word, seconds_ago):
        return value_digest({f"runs/{word}-{time.strftime(form, time.localtime(time.time() - seconds_ago))}"})

    assert name("cos", 0) == name("cos", 61)
    assert name("cos", 0) != name("step", 0)
    assert name("cos", 10**5) != name("cos", 10**6)


def test_a_lock_hides_nothing_beside_it():
    def make(rate):
        scaler = torch.amp.GradScaler("cpu", init_scale=rate)
        scaler.lock = threading.Lock()
        return [scaler]

    assert value_digest(make(2.0)) == value_digest(make(2.0))
    assert value_digest(make(2.0)) != value_digest(make(4.0))
