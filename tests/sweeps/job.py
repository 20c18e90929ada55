"""A small sweep with every kind of state, for the tests that run it in other processes."""

import itertools
import multiprocessing
import os
import signal
import time
from contextlib import contextmanager
from functools import cache, partial

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import bvd_torch as bvd
from tests.support import blobs

# Two widths, four members, two epochs of two batches.
STEPS = 2 * 4 * 2 * 2
MID_EPOCH = 3  # a step of the first member, after its checkpoint and within its last epoch


def model(width):
    return nn.Sequential(nn.Linear(6, width), nn.Tanh(), nn.Dropout(0.2), nn.Linear(width, 3))


def setup(width, engine):
    schedule = partial(torch.optim.lr_scheduler.StepLR, step_size=1, gamma=0.7)
    net = bvd.Net(
        lambda: model(width), epochs=2, batch_size=10, scheduler=schedule, checkpoints=[1], block_size=2, engine=engine
    )
    return net, blobs(), bvd.Subsample(4, 17, label_noise=0.1)


@contextmanager
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def sweep(out=None, *, log=None, at_step=(0, 0), engine="loop", **options):
    """Each step of the loop adds a mark to the file ``log``; ``at_step`` is a step and the signal to take after it."""

    def note(optimizer, *_):
        if log and "initial_lr" in optimizer.param_groups[0]:  # the probe's member has no schedule
            with open(log, "a") as file:
                file.write(".")
            if os.path.getsize(log) == at_step[0]:
                os.kill(os.getpid(), at_step[1])

    with one_thread(), register_optimizer_step_post_hook(note):
        grid = {"width": [2, 3]}
        return bvd.sweep(partial(setup, engine=engine), grid, out=out, device="cpu", progress=False, **options)


def sweep_until_sync(out, count):
    """Take SIGKILL at that call of ``fsync``, which comes before the renaming of each file, and after it."""
    calls = itertools.count(1)
    os.fsync = lambda _: next(calls) == count and os.kill(os.getpid(), signal.SIGKILL)
    sweep(out, save_every=0)


def forkserver():
    """Each process is forked from one that has imported torch, so it is at work within milliseconds."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "torch._dynamo", "bvd_torch.sweeps.running", "pandas", "scipy.special"])
    return context


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@cache
def unbroken(engine):
    return sweep(engine=engine)


def assert_whole(result, engine="loop"):
    assert result.points == unbroken(engine).points
    for point in result.points:
        ours, theirs = result.run(**point), unbroken(engine).run(**point)
        for epoch in (1, 2):
            assert torch.equal(ours.at(epoch).outputs, theirs.at(epoch).outputs)
            assert torch.equal(ours.at(epoch).train_error, theirs.at(epoch).train_error)
