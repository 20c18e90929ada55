"""Optimizers, schedulers, clipping and losses act on each member alone."""

import random
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler as schedulers

import bvd_torch as bvd
from bvd_torch.training import configure_optimizers
from bvd_torch.training.engines.updates import ELEMENTWISE, is_joint
from tests.support import assert_same, curves, measure, net64
from tests.training.modules import Two

JOINT = [partial(kind, lr=0.02) for kind in sorted(ELEMENTWISE, key=str)] + [
    partial(optim.SGD, lr=0.1, momentum=0.8, nesterov=True),
    partial(optim.SGD, lr=0.1, momentum=0.8, dampening=0.3, foreach=True),
    partial(optim.Adam, lr=0.02, amsgrad=True, weight_decay=0.1),
    partial(optim.Adagrad, lr=0.1, initial_accumulator_value=0.5, lr_decay=0.1),
    partial(optim.RMSprop, momentum=0.5, centered=True),
    lambda p: optim.AdamW(
        [{"params": [q for q in p if q.ndim > 1]}, {"params": [q for q in p if q.ndim < 2], "weight_decay": 0}],
        0.02,
        weight_decay=1,
    ),
    lambda p: optim.SGD([{"params": [q], "lr": 0.3 / q.shape[0]} for q in p]),
    lambda p: optim.SGD(p[2:], 0.1),
]


class Normalised(optim.SGD):
    def step(self):
        for p in self.param_groups[0]["params"]:
            p.grad /= p.grad.norm()
        super().step()


def with_hook(parameters):
    optimizer = optim.SGD(parameters, 0.1)
    optimizer.register_step_pre_hook(lambda *_: nn.utils.clip_grad_norm_(parameters, 0.1) is None or None)
    return optimizer


SEPARATE = [
    optim.Adafactor,
    lambda p: optim.Muon([q for q in p if q.ndim == 2], 0.02),
    partial(Normalised, lr=0.1),
    with_hook,
    lambda p: optim.SGD(p, random.uniform(0.01, 0.1)),
]


class WarmUp(schedulers.LRScheduler):
    def get_lr(self):
        return [lr * min(1, (self.last_epoch + 1) / 5) for lr in self.base_lrs]


class ByWeight(schedulers.LRScheduler):
    def get_lr(self):
        return [
            0.1 / float(group["params"][0].detach().norm()) if self.last_epoch else 0.1
            for group in self.optimizer.param_groups
        ]


def assert_matches(net, engine="stacked", data=None):
    run = measure(net, data)
    assert run.engine == engine, run.passed_over
    assert_same(run, measure(net, data, engine="loop"))
    return run


def takes_one_update(net):
    return is_joint([configure_optimizers(net, net.model(), seed, torch.device("cpu")) for seed in range(2)])


def assert_joint(net):
    assert takes_one_update(net)
    assert_matches(net)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", JOINT)
def test_elementwise_optimizers_take_one_update(optimizer):
    assert_joint(net64(optimizer=optimizer))


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", SEPARATE)
def test_other_optimizers_see_one_member(optimizer):
    assert not takes_one_update(net64(optimizer=optimizer))
    assert_matches(net64(optimizer=optimizer))


@pytest.mark.slow
@pytest.mark.parametrize(
    "scheduler",
    [
        partial(schedulers.OneCycleLR, max_lr=0.1, total_steps=9),
        partial(schedulers.CosineAnnealingLR, T_max=9),
        partial(schedulers.LambdaLR, lr_lambda=lambda step: 1 / (1 + step)),
        lambda o: schedulers.SequentialLR(o, [schedulers.LinearLR(o), schedulers.ExponentialLR(o, 0.7)], [2]),
        WarmUp,
    ],
)
@pytest.mark.parametrize("each", ["epoch", "step"])
@pytest.mark.parametrize("optimizer", [partial(optim.SGD, lr=0.05, momentum=0.9), optim.Adam])
def test_schedules(scheduler, each, optimizer):
    assert_joint(net64(optimizer=optimizer, scheduler=scheduler, scheduler_step=each))


@pytest.mark.parametrize(("each", "steps"), [("epoch", 3), ("step", 1)])
def test_the_scheduler_steps_when_asked(each, steps):
    def stop(optimizer):
        return schedulers.LambdaLR(optimizer, lambda done: done == 0)

    assert_same(measure(net64(scheduler=stop, scheduler_step=each)), measure(net64(epochs=None, steps=steps)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": partial(optim.LBFGS, lr=0.1, max_iter=3)},
        {"scheduler": partial(schedulers.ReduceLROnPlateau, patience=0), "scheduler_step": "step"},
        {"scheduler": ByWeight},
    ],
)
def test_what_couples_members_goes_to_the_loop(settings):
    run = assert_matches(net64(**settings), "loop")
    assert not torch.allclose(run.outputs, measure(net64(scheduler=None)).outputs)
    with pytest.raises(ValueError, match="'stacked' cannot train this net"):
        measure(net64(**settings), engine="stacked")


@pytest.mark.slow
@pytest.mark.parametrize("model", [Two, lambda: bvd.models.mlp(6, [5], 3)])
@pytest.mark.parametrize(
    "settings",
    [
        {"clip_norm": 0.3},
        {"loss": nn.CrossEntropyLoss(torch.tensor([1.0, 5.0, 0.2]))},
        {"loss": nn.CrossEntropyLoss(label_smoothing=0.2)},
        {
            "loss": lambda outputs, labels: (
                (outputs - outputs.mean(0)).square().mean() - outputs.gather(1, labels[:, None]).mean()
            )
        },
        {
            "param_groups": lambda m: [
                {"params": [p], "lr": 0.1 if "bias" in n else 0.01} for n, p in m.named_parameters()
            ]
        },
    ],
)
def test_clipping_losses_and_groups(model, settings):
    run = assert_matches(net64(model, **settings))
    assert not torch.allclose(run.outputs, measure(net64(model), engine="loop").outputs)


def test_a_custom_regression_loss_gets_labels_shaped_like_its_outputs():
    def net(loss):
        return net64(lambda: bvd.models.mlp(6, [4], 1), loss=loss)

    assert_same(measure(net(nn.MSELoss()), curves()), measure(net("squared"), curves(), engine="loop"))
