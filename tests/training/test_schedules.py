"""When a scheduler is stepped, if ``scheduler_step`` does not say."""

import math
from functools import partial

import pytest
import torch
from torch.optim import lr_scheduler as schedulers

import bvd_torch as bvd
from tests.support import measure, net64

EPOCHS, STEPS = 10, 60
PLAN = bvd.Subsample(2, 27)


def warm_cosine(warm, total):
    def factor(step):
        return (step + 1) / warm if step < warm else (1 + math.cos(math.pi * (step - warm) / (total - warm))) / 2

    return partial(schedulers.LambdaLR, lr_lambda=factor)


def in_sequence(optimizer):
    parts = [schedulers.LinearLR(optimizer, 0.1, total_iters=5), schedulers.CosineAnnealingLR(optimizer, STEPS - 5)]
    return schedulers.SequentialLR(optimizer, parts, [5])


def outputs(scheduler, unit=None):
    net = net64(scheduler=scheduler, scheduler_step=unit, epochs=EPOCHS, batch_size=5)
    return measure(net, plan=PLAN, engine="stacked").outputs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheduler", "unit"),
    [
        (partial(schedulers.OneCycleLR, max_lr=0.1, epochs=EPOCHS, steps_per_epoch=6), "step"),
        (partial(schedulers.OneCycleLR, max_lr=0.1, total_steps=EPOCHS), "epoch"),
        (partial(schedulers.CyclicLR, base_lr=0.01, max_lr=0.1, step_size_up=6), "step"),
        (partial(schedulers.CosineAnnealingLR, T_max=STEPS, eta_min=0.01), "step"),
        (partial(schedulers.CosineAnnealingLR, T_max=STEPS), "step"),
        (partial(schedulers.CosineAnnealingLR, T_max=EPOCHS), "epoch"),
        (partial(schedulers.CosineAnnealingWarmRestarts, T_0=4, T_mult=2), "epoch"),
        (partial(schedulers.PolynomialLR, total_iters=STEPS, power=2), "step"),
        (partial(schedulers.ExponentialLR, gamma=0.97), "epoch"),
        (partial(schedulers.StepLR, step_size=4, gamma=0.8), "epoch"),
        (partial(schedulers.MultiStepLR, milestones=[5, 8], gamma=0.5), "epoch"),
        (schedulers.LinearLR, "epoch"),
        (warm_cosine(15, STEPS), "step"),
        (warm_cosine(2, EPOCHS), "epoch"),
        (in_sequence, "step"),
    ],
)
def test_a_schedule_is_stepped_as_its_length_says(scheduler, unit):
    assert torch.equal(outputs(scheduler), outputs(scheduler, unit))


@pytest.mark.parametrize(
    "scheduler",
    [
        partial(schedulers.OneCycleLR, max_lr=0.1, total_steps=30),
        partial(schedulers.CosineAnnealingLR, T_max=30),
        partial(schedulers.CosineAnnealingLR, T_max=2 * STEPS),
        partial(schedulers.LinearLR, total_iters=25),
        partial(schedulers.StepLR, step_size=20),
        partial(schedulers.ExponentialLR, gamma=0.999),
        warm_cosine(5, 1000),
    ],
)
def test_an_unclear_schedule_is_refused(scheduler):
    with pytest.raises(ValueError, match=r"neither the 10 epoch.*60 steps.*scheduler_step="):
        outputs(scheduler)


@pytest.mark.parametrize(("unit", "length"), [(None, STEPS), ("epoch", EPOCHS)])
def test_a_scheduler_may_take_its_number_of_steps(unit, length):
    expected = outputs(partial(schedulers.CosineAnnealingLR, T_max=length), unit or "step")
    assert torch.equal(outputs(lambda optimizer, steps: schedulers.CosineAnnealingLR(optimizer, steps), unit), expected)
    with pytest.raises(ValueError, match=r"needs \(optimizer, gamma\)"):
        outputs(schedulers.ExponentialLR)


def test_the_class_of_the_built_in_schedule_is_refused():
    with pytest.raises(ValueError, match=r"such as bvd.WarmupCosine\(\), not the class"):
        net64(scheduler=bvd.WarmupCosine)
