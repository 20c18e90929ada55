"""Changes to whatever a function can reach are noticed and undone."""

import collections
import functools
import itertools
import random
import sys
import types

import numpy as np
import pytest
import torch
from torch import nn

from bvd_torch.identity import MutationWatch, first_difference, own_copy, preserved

COUNT = 0
CONFIG = types.ModuleType("config")
CONFIG.count = 0


def by_global():
    global COUNT
    COUNT += 1
    return COUNT


def by_module():
    CONFIG.count += 1
    return CONFIG.count


def by_cell():
    count = 0

    def step():
        nonlocal count
        count += 1
        return count

    return step


class Counter:
    count = 0

    def __call__(self):
        self.count += 1
        return self.count

    @classmethod
    def of_class(cls):
        cls.count += 1
        return cls.count


class Slotted:
    __slots__ = ("count",)

    def __init__(self):
        self.count = 0

    __call__ = Counter.__call__


def growing(log):
    return log.append(1) or len(log)


def running_mean(layer):
    layer(torch.ones(2, 1))
    return layer.running_mean.item()


STATEFUL = {
    "a global": lambda: by_global,
    "a module's variable": lambda: by_module,
    "a cell": by_cell,
    "an attribute": Counter,
    "a slot": Slotted,
    "a bound method": lambda: Counter().__call__,
    "a class attribute": lambda: type("Own", (Counter,), {}).of_class,
    "a default": lambda: lambda log=[]: growing(log),
    "a partial": lambda: functools.partial(growing, collections.deque()),
    "a nested dict": lambda: functools.partial(lambda logs: growing(logs["a"]), collections.defaultdict(list)),
    "a tensor": lambda: functools.partial(lambda t: t.data.add_(1).item(), torch.zeros(1)),
    "an array": lambda: functools.partial(lambda a: np.add(a, 1, out=a).item(), np.zeros(1)),
    "a buffer": lambda: functools.partial(running_mean, nn.BatchNorm1d(1)),
    "Python's generator": lambda: random.Random(0).random,
    "NumPy's generator": lambda: functools.partial(lambda g: g.random(), np.random.default_rng(0)),
    "torch's generator": lambda: functools.partial(lambda g: torch.rand(1, generator=g).item(), torch.Generator()),
}


@pytest.mark.parametrize("make", STATEFUL.values(), ids=STATEFUL)
def test_a_change_is_noticed_and_undone(make):
    function = make()
    watch = MutationWatch([("f", function)])
    assert watch.first_change() is None
    with preserved(function):
        inside = [function(), function()]
        assert watch.first_change().startswith("f")
    assert watch.first_change() is None
    assert [function(), function()] == inside
    assert inside[0] != inside[1]


@pytest.mark.parametrize("iterator", [itertools.count(), iter([1, 2]), (1 for _ in range(3)), itertools.cycle([1, 2])])
def test_an_iterator_that_advances_is_noticed(iterator):
    watch = MutationWatch([("f", lambda: next(iterator))])
    next(iterator)
    assert watch.first_change().startswith("f.iterator")


def test_differences_are_named_by_their_path():
    def make(rate):
        return {"schedule": lambda step: rate * step, "sizes": [1, float("nan"), torch.ones(2)]}

    assert first_difference(make(0.1), make(0.1)) is None
    assert first_difference(make(0.1), make(0.2)) == "schedule.rate"
    shared = []
    assert first_difference([shared, shared], [[], []]) == "1"


def test_objects_are_copied_and_functions_shared():
    counter, holds_a_file = Counter(), Counter()
    holds_a_file.log = sys.__stderr__
    holds_a_file.seen = []
    for function in (counter, counter.__call__, holds_a_file, holds_a_file.__call__):
        assert own_copy(function)() == own_copy(function)() == 1
    assert own_copy(holds_a_file).log is sys.__stderr__
    assert own_copy(holds_a_file).seen is not holds_a_file.seen
    assert own_copy(by_global) is by_global
