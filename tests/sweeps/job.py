"""A small sweep with every kind of state, for the tests that run it in other processes."""

import multiprocessing
import os
import time
from functools import cache, partial

import torch
from torch import nn

import bvd_torch as bvd
from bvd_torch.training.trainer import BlockTraining
from tests.support import blobs

# Two widths, two blocks of members, three epochs of two batches.
STEPS = 2 * 2 * 3 * 2
MID_EPOCH = 3  # a step of the first block, after its checkpoint and before its last epoch


def model(width):
    return nn.Sequential(nn.Linear(6, width), nn.Tanh(), nn.Dropout(0.2), nn.Linear(width, 3))


def setup(width):
    schedule = partial(torch.optim.lr_scheduler.StepLR, step_size=1, gamma=0.7)
    net = bvd.Net(lambda: model(width), epochs=3, batch_size=10, scheduler=schedule, checkpoints=[1], block_size=2)
    return net, blobs(), bvd.Subsample(4, 17, label_noise=0.1)


def sweep(out=None, *, log=None, at_step=(0, 0), **options):
    """Each step adds a mark to the file ``log``; ``at_step`` is a step and the signal to take after it."""
    stepped, threads = BlockTraining.advance, torch.get_num_threads()

    def noting(training):
        stepped(training)
        if log and len(training.block) > 1:  # the probe's member is alone
            with open(log, "a") as file:
                file.write(".")
            if os.path.getsize(log) == at_step[0]:
                os.kill(os.getpid(), at_step[1])

    BlockTraining.advance = noting
    torch.set_num_threads(1)
    try:
        return bvd.sweep(setup, {"width": [2, 3]}, out=out, device="cpu", progress=False, **options)
    finally:
        BlockTraining.advance = stepped
        torch.set_num_threads(threads)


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
def unbroken():
    return sweep()


def assert_whole(result):
    assert result.points == unbroken().points
    for point in result.points:
        for epoch in (1, 3):
            ours, theirs = result.run(**point, epoch=epoch), unbroken().run(**point, epoch=epoch)
            assert torch.equal(ours.outputs, theirs.outputs) and torch.equal(ours.train_error, theirs.train_error)
