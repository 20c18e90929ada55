"""A training that is stopped after every step, and goes on from a file, ends where an unbroken one does."""

import itertools
import random
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler as schedulers

import bvd_torch as bvd
from bvd_torch.results.storage import without_quotes
from tests.support import assert_same, blobs, measure, net64
from tests.training import modules, research_code

PLAN = bvd.Subsample(3, 17, stratify=True)


NORMALISED = modules.around(lambda: nn.Sequential(nn.Tanh(), nn.BatchNorm1d(6), nn.Dropout(0.3)))
ONE_CYCLE = {"scheduler": partial(schedulers.OneCycleLR, max_lr=0.1, total_steps=4), "scheduler_step": "step"}
SETTINGS = {
    "momentum and a schedule": {},
    "adam, one cycle, checkpoints": {"optimizer": optim.Adam, "checkpoints": [1], **ONE_CYCLE},
    "batch norm and dropout": {"model": NORMALISED},
    "a mix and an average": {"model": NORMALISED, "mix": bvd.Mixup(), "ema": 0.7, "checkpoints": [1]},
    "an optimizer each": {"optimizer": optim.Adafactor},
    "augmentation": {"augment": lambda x: x + torch.randn_like(x) + np.random.rand() + random.random()},
}


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["loop", "stacked"])
@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_bit_for_bit(settings, engine, stopping):
    net = net64(**settings, epochs=2, engine=engine, block_size=2)
    whole, broken = measure(net, plan=PLAN), stopping(measure, net, plan=PLAN)
    assert stopping.count == (9 if engine == "loop" else 6)
    for epoch in whole.epochs:
        assert_same(broken.at(epoch), whole.at(epoch), tolerance=0)
    assert_same(broken, whole, tolerance=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"model": modules.two(modules.setting("calls", lambda _: 0), modules._count)},
        {"scheduler": partial(schedulers.ReduceLROnPlateau, patience=0, threshold=0.9)},
        {"optimizer": partial(optim.LBFGS, max_iter=2)},
    ],
    ids=["a counter", "plateau", "lbfgs"],
)
def test_what_only_the_loop_takes(settings, stopping):
    net = net64(**settings)
    whole, broken = measure(net, plan=PLAN), stopping(measure, net, plan=PLAN)
    assert_same(broken, whole, tolerance=0)
    assert broken.engine == "loop"
    assert broken.passed_over == without_quotes(whole.passed_over)


@pytest.mark.slow
def test_crops_and_flips_in_float32(stopping):
    data, net = (
        blobs((1, 8, 8)),
        bvd.Net(partial(bvd.models.cnn, 1, 1, 3), epochs=2, batch_size=9, augment=bvd.CropFlip()),
    )
    whole = measure(net, data, PLAN)
    assert_same(stopping(measure, net, data, PLAN), whole, tolerance=0)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["stacked", "streams"])
def test_under_graphs(engine, graphed, stopping):
    net = net64(optimizer=optim.Adam, epochs=10, engine=engine)
    whole = graphed(net, plan=PLAN)
    assert_same(stopping(graphed, net, plan=PLAN), whole)
    assert stopping.count == 2  # of 20 steps, a call takes 8


def test_state_that_cannot_be_saved_restarts_the_member_with_a_warning(stopping):
    def middle(self, h):
        return h * self.draws.uniform(0.5, 1)

    net = net64(modules.two(modules.setting("draws", lambda _: np.random.default_rng(0)), middle), engine="loop")
    whole = measure(net, plan=PLAN)
    with pytest.warns(UserWarning, match="cannot be saved"):
        assert_same(stopping(measure, net, plan=PLAN), whole, tolerance=0)


def test_a_schedule_in_a_python_generator_restarts_the_member(stopping):
    def ramp(_):
        return (step / 4 for step in itertools.count())

    net = net64(modules.two(modules.setting("scales", ramp), lambda self, h: h * next(self.scales)), engine="loop")
    whole = measure(net, plan=PLAN)
    with pytest.warns(UserWarning, match="cannot be saved"):
        assert_same(stopping(measure, net, plan=PLAN), whole, tolerance=0)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["loop", "stacked"])
@pytest.mark.parametrize("name", ["its own zero_grad", "keeps a gradient"])
def test_gradients_that_an_optimizer_keeps_are_saved(name, engine, stopping):
    net = net64(optimizer=research_code.OPTIMIZERS[name], epochs=2, engine=engine)
    whole = measure(net, plan=PLAN)
    assert_same(stopping(measure, net, plan=PLAN), whole, tolerance=0)


@pytest.mark.slow
def test_a_loss_object_is_saved_and_a_log_is_no_obstacle(stopping):
    log = []
    logging = modules.two(middle=lambda self, h: log.append(len(h)) or h)
    net = net64(logging, loss=research_code.WarmUpLoss(), epochs=2, engine="loop")
    whole = measure(net, plan=PLAN)
    assert_same(stopping(measure, net, plan=PLAN), whole, tolerance=0)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["loop", "stacked"])
def test_state_in_a_hooks_closure_restarts_the_block(engine, stopping):
    net = net64(optimizer=research_code.lookahead, engine=engine)
    whole = measure(net, plan=PLAN)
    with pytest.warns(UserWarning, match="cannot be saved"):
        assert_same(stopping(measure, net, plan=PLAN), whole, tolerance=0)


def test_attributes_that_training_leaves_alone_are_not_stored(stopping, tmp_path):
    def count(self, h):
        self.options["calls"] += self.training
        return h * self.options["calls"]

    private = modules.two(modules.setting("options", lambda _: {"token": "not-a-real-secret", "calls": 0}), count)
    net = net64(private, epochs=1, engine="loop")
    whole = measure(net, plan=PLAN)
    assert_same(stopping(measure, net, plan=PLAN), whole, tolerance=0)
    assert b"not-a-real-secret" not in (tmp_path / "state").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["loop", "stacked", "fused"])
def test_history_and_early_stopping_resume(engine, stopping):
    net = net64(epochs=8, scheduler=None, stop=bvd.EarlyStopping(0.3, 1), checkpoints=[0, 2], engine=engine)
    whole, broken = measure(net, plan=PLAN), stopping(measure, net, plan=PLAN)
    assert stopping.count > 2
    assert whole.stopped_at.min() < 8
    assert_same(broken, whole, tolerance=0)
    torch.testing.assert_close(
        (broken.history, broken.stopped_at), (whole.history, whole.stopped_at), rtol=0, atol=0, equal_nan=True
    )
