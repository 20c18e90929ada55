"""Small data and comparisons that several test files use."""

import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import bvd_torch as bvd

TERMS = ("loss", "bias", "variance", "noise")

# For a new process: the peak of its resident memory so far, in bytes.
PEAK = """
def peak():
    return int(next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1]) * 1024
"""
needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def values(terms):
    return [float(getattr(terms, name)) for name in TERMS]


def close(expected, tolerance=1e-12):
    return pytest.approx(expected, abs=tolerance)


def blobs(shape=(6,), classes=3, pool=60, points=20):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(pool + points, *shape, generator=generator, dtype=torch.float64)
    y = (x.flatten(1) @ torch.randn(x[0].numel(), classes, generator=generator, dtype=torch.float64)).argmax(1)
    y[:classes] = torch.arange(classes)
    return bvd.Data(x[:pool], y[:pool], x[pool:], y[pool:])


def tokens(vocabulary=7, length=5):
    x = torch.randint(vocabulary, (80, length), generator=torch.Generator().manual_seed(1))
    return bvd.Data(x[:60], x[:60].sum(1) % 3, x[60:], x[60:].sum(1) % 3)


def curves(outputs=1):
    x = torch.randn(80, 6, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
    y = x[:, :outputs].sin()
    return bvd.Data(x[:60], y[:60], x[60:], y[60:])


def mixed_table():
    """80 rows of two nominal and two numeric columns, with missing values and many ties; and three classes."""
    draws = np.random.default_rng(0)
    x = pd.DataFrame({"a": draws.choice(list("pqr"), 80), "b": draws.choice(list("st"), 80)})
    x = x.assign(u=draws.integers(5, size=80) * 2.5, v=draws.integers(8, size=80) - 3.0)
    y = ((x.a == "p") + (x.u > 4) * 1 + (draws.random(80) < 0.3)).to_numpy() % 3
    return x.mask(draws.random(x.shape) < 0.12), y


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9, weight_decay=0.01)


def halving(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)


def small_mlp():
    return bvd.models.mlp(6, [5], 3)


def net64(model=small_mlp, **settings):
    """Float64, with momentum, weight decay, a schedule and, on ``PLAN``, a short last batch."""
    settings = {"epochs": 3, "batch_size": 10, "optimizer": sgd, "scheduler": halving} | settings

    def build():
        before = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        try:
            return model()
        finally:
            torch.set_default_dtype(before)

    return bvd.Net(build, **settings)


PLAN = bvd.Subsample(4, 27)


def measure(net, data=None, plan=PLAN, engine=None, **options):
    net = net if engine is None else replace(net, engine=engine)
    return bvd.measure(net, data or blobs(), plan, progress=False, **options)


def assert_same(run, reference, tolerance=1e-8):
    torch.testing.assert_close(run.outputs, reference.outputs, rtol=0, atol=tolerance)
    torch.testing.assert_close(run.train_error, reference.train_error, rtol=0, atol=tolerance)
    assert (reference.outputs[1] - reference.outputs[2]).abs().max() > 1e-4
