"""Every operation and loss against autograd, through whole trainings beside the loop."""

from functools import partial
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.nn import functional as F

import bvd_torch as bvd
from bvd_torch.fused.cpu.values import Target
from bvd_torch.training.engines.fused import engine
from tests.fused.examples import EXAMPLES
from tests.support import blobs, curves, measure, net64

pytestmark = pytest.mark.filterwarnings("ignore:.*have no training row")
PLAN = bvd.Subsample(2, 23)


@pytest.fixture(autouse=True)
def _in_float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def data_of(example):
    if not example.ids:
        return blobs(example.shape)
    x = torch.randint(example.ids, (80, *example.shape))
    return bvd.Data(x[:60], x[:60].sum(1) % 3, x[60:], x[60:].sum(1) % 3)


def assert_trains_as_the_loop(net, data, tolerance=1e-9, plan=PLAN):
    fused, loop = (measure(net, data, plan, engine, keep_modules=True) for engine in ("fused", "loop"))
    close = partial(torch.testing.assert_close, rtol=tolerance, atol=tolerance)
    close(fused.history, loop.history)
    close(fused.modules[1].state_dict(), loop.modules[1].state_dict())
    close(fused.outputs, loop.outputs)


@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.slow
def test_an_operation(name):
    example = EXAMPLES[name]
    assert_trains_as_the_loop(net64(example.build, epochs=1, batch_size=19), data_of(example))


@pytest.mark.slow
def test_a_state_as_wide_as_the_batch_is_long():
    assert_trains_as_the_loop(
        net64(EXAMPLES["GRU"].build, epochs=None, steps=2, batch_size=3), data_of(EXAMPLES["GRU"])
    )


def random_mlp(number):
    """Return the settings of a chain of linear layers, some of them frozen, with any optimizer and batch size."""
    draws = np.random.default_rng(number)
    widths = [6, *draws.choice([1, 2, 7, 16, 17, 50, 85, 128], draws.integers(4)).tolist(), 3]
    kinds = draws.choice([nn.Identity, nn.ReLU, nn.ReLU, nn.LeakyReLU, nn.Tanh, nn.Sigmoid], len(widths))
    frozen = draws.random(2 * len(widths)) < 0.2

    def model():
        layers = [part for pair, kind in zip(pairwise(widths), kinds) for part in (nn.Linear(*pair), kind())]  # noqa: B905
        module = nn.Sequential(*layers)
        for parameter, is_frozen in zip(list(module.parameters())[:-1], frozen, strict=False):
            parameter.requires_grad_(not is_frozen)
        return module

    optimizers = [
        partial(optim.SGD, lr=0.01),
        partial(optim.SGD, lr=0.01, momentum=0.9, dampening=0.3, weight_decay=0.1),
        partial(optim.SGD, lr=0.01, momentum=0.8, nesterov=True),
        partial(optim.Adam, lr=0.01, eps=1e-3, weight_decay=0.1),
        partial(optim.AdamW, lr=0.01, eps=1e-3, betas=(0.7, 0.9)),
    ]
    batch_size = int(draws.choice([1, 5, 16, 37, 129, 300]))
    settings = {"epochs": None, "steps": 3, "batch_size": batch_size, "clip_norm": draws.choice([None, None, 0.5])}
    return (
        net64(model, optimizer=optimizers[number % 5], **settings),
        blobs(pool=410),
        1e-9,
        bvd.Subsample(2, batch_size * 4 // 3 + 1),
    )


@pytest.mark.slow
def test_random_mlps():
    for number in range(20):
        net, *rest = random_mlp(number)
        assert_trains_as_the_loop(net, *rest)


@pytest.mark.slow
def test_sums_that_are_taken_in_parts():
    assert_trains_as_the_loop(net64(partial(bvd.models.mlp, 385, [770, 400], 3), epochs=1), blobs((385,)))


@pytest.mark.parametrize("batch_size", [2, 64, 65, 150])
@pytest.mark.slow
def test_a_batch_of_any_size_with_rows_that_depend_on_each_other_or_not(batch_size):
    for name in ("BatchNorm", "convolution"):
        net = net64(EXAMPLES[name].build, epochs=None, steps=3, batch_size=batch_size)
        assert_trains_as_the_loop(net, blobs(EXAMPLES[name].shape, pool=160), plan=bvd.Subsample(2, 152))


@pytest.mark.parametrize("registers", [(32, 16), (16, 32)], ids=["AVX2", "NEON"])
@pytest.mark.slow
def test_other_vector_widths(registers, monkeypatch):
    monkeypatch.setattr(engine, "native_target", lambda itemsize: Target(itemsize, *registers))
    for name in ("Winograd", "BatchNorm", "depthwise convolution"):
        test_an_operation(name)
    assert_trains_as_the_loop(*random_mlp(3))


@pytest.mark.slow
def test_a_resnet_in_float32_on_cropped_bytes():
    torch.set_default_dtype(torch.float32)
    x, y = torch.randint(256, (60, 3, 16, 16), dtype=torch.uint8), torch.arange(60) % 3
    net = bvd.Net(partial(bvd.models.resnet18, 4, classes=3), steps=1, optimizer=optim.SGD, augment=bvd.CropFlip())
    assert_trains_as_the_loop(net, bvd.Data(x[:40], y[:40], x[40:], y[40:]), 1e-4)


def focal(outputs, labels):
    losses = F.cross_entropy(outputs, labels, reduction="none")
    return ((1 - (-losses).exp()) ** 2 * losses).sum() / len(labels)


WEIGHTS = torch.tensor([0.5, 2.0, 1.0], dtype=torch.float64)
CLASSIFICATION = {
    "weights and smoothing": nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.2),
    "an ignored class": partial(F.cross_entropy, ignore_index=1, label_smoothing=0.1),
    "a sum": nn.CrossEntropyLoss(WEIGHTS, reduction="sum", ignore_index=0),
    "NLL": lambda outputs, labels: F.nll_loss(outputs.log_softmax(1), labels, WEIGHTS),
    "soft labels": lambda outputs, labels: F.cross_entropy(
        outputs, F.one_hot(labels, 3).double(), WEIGHTS, label_smoothing=0.1
    ),
    "weights by indexing": lambda outputs, labels: (
        F.cross_entropy(outputs, labels, reduction="none") * WEIGHTS[labels]
    ).mean(),
    "focal": focal,
    "by hand": lambda outputs, labels: -outputs.log_softmax(1)[torch.arange(len(labels)), labels].mean(),
    "one-hot by scatter": lambda z, y: F.mse_loss(z, torch.zeros_like(z).scatter_(1, y[:, None], 1)),
}
REGRESSION = [F.mse_loss, nn.L1Loss(), nn.HuberLoss(delta=0.5), nn.SmoothL1Loss(reduction="sum")]


@pytest.mark.parametrize("name", CLASSIFICATION)
@pytest.mark.slow
def test_losses_of_classes(name):
    net = net64(loss=CLASSIFICATION[name], epochs=1, batch_size=70)
    assert_trains_as_the_loop(net, blobs(pool=90), plan=bvd.Subsample(2, 81))


@pytest.mark.parametrize("loss", REGRESSION)
@pytest.mark.slow
def test_losses_of_values(loss):
    assert_trains_as_the_loop(net64(loss=loss, epochs=1), curves(3))


@pytest.mark.parametrize("loss", [nn.BCEWithLogitsLoss(WEIGHTS, pos_weight=WEIGHTS), nn.BCELoss()])
@pytest.mark.slow
def test_losses_of_several_labels(loss):
    data = curves(3)
    data = bvd.Data(data.x, (data.y > 0).double(), data.x_eval, (data.y_eval > 0).double())
    last, output = (nn.Sigmoid, "probabilities") if isinstance(loss, nn.BCELoss) else (nn.Identity, "binary_logits")
    net = net64(lambda: nn.Sequential(nn.Linear(6, 3), last()), loss=loss, output=output, epochs=1)
    assert_trains_as_the_loop(net, data)


def flattened(outputs, labels):
    return F.cross_entropy(outputs.view(-1, 4), labels.view(-1))


@pytest.mark.parametrize("loss", [None, nn.CrossEntropyLoss(label_smoothing=0.1), flattened])
@pytest.mark.slow
def test_a_label_for_each_token(loss):
    x = torch.randint(7, (80, 5))
    y = (x % 4).masked_fill(x == 6, -100)
    net = net64(lambda: nn.Sequential(nn.Embedding(7, 8), nn.Linear(8, 4)), loss=loss, epochs=1)
    assert_trains_as_the_loop(net, bvd.Data(x[:60], y[:60], x[60:], y[60:]))


@pytest.mark.slow
def test_a_label_for_each_pixel():
    x = torch.randn(80, 2, 4, 5)
    y = (x > 0).sum(1)
    net = net64(partial(nn.Conv2d, 2, 3, 3, padding=1), epochs=1)
    assert_trains_as_the_loop(net, bvd.Data(x[:60], y[:60], x[60:], y[60:]))
