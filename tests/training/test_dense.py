"""Dense nets are stacked as batched matrix products, with a backward pass that is written out."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import bvd_torch as bvd
from bvd_torch.training.engines import dense
from tests.support import assert_same, blobs, curves, measure, net64

ACTIVATIONS = [kind for kind in dense._ELEMENTWISE if kind not in (nn.Dropout, nn.AlphaDropout, nn.Threshold)]
ACTIVATIONS.sort(key=str)
ACTIVATIONS += [lambda: nn.Threshold(0.1, 2.0), lambda: nn.ELU(0.5, inplace=True), nn.PReLU, lambda: nn.PReLU(4)]
ACTIVATIONS += [lambda: nn.Softmax(1), lambda: nn.LogSoftmax(-1), lambda: nn.Softmin(1)]


class Own(nn.Sequential):
    def __init__(self):
        super().__init__(nn.ReLU(True), nn.Sequential(nn.Linear(6, 8, bias=False), nn.GLU()), nn.Tanh(), nn.ReLU())
        self.append(nn.Linear(4, 3)).append(nn.ReLU())


@pytest.fixture(autouse=True)
def _without_vmap(monkeypatch):
    monkeypatch.delattr(torch.func, "vmap")


def assert_matches(net, data=None):
    assert_same(measure(net, data, engine="stacked"), measure(net, data, engine="loop"))


@pytest.mark.slow
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(activation):
    assert_matches(net64(lambda: bvd.models.mlp(6, [4, 4], 3, activation=activation)))


@pytest.mark.parametrize("model", [Own, lambda: nn.Linear(6, 3)])
def test_a_users_own_sequential(model):
    assert_matches(net64(model))


class Written(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.head = nn.Linear(4, 3, bias=False)
        self.body = nn.Linear(6, 4)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return self.head(self.dropout(self.body(x.flatten(1)).tanh()))


def test_an_mlp_written_as_a_class():
    assert_matches(net64(Written), blobs((2, 3)))
    data = blobs()
    run = measure(net64(lambda: Written(0.5)), data, engine="stacked", keep_modules=True)
    torch.testing.assert_close(run.outputs[1], run.modules[1](data.x_eval))
    assert (run.outputs - measure(net64(Written), data, engine="stacked").outputs).abs().max() > 1e-3


@pytest.mark.parametrize("frozen", range(4))
def test_frozen_tensors(frozen):
    def model():
        module = bvd.models.mlp(6, [4], 3)
        list(module.parameters())[frozen].requires_grad_(False).data.fill_(0.1 * (frozen + 1))
        return module

    assert_matches(net64(model))


@pytest.mark.parametrize("outputs", [1, 3])
def test_regression(outputs):
    assert_matches(net64(lambda: bvd.models.mlp(6, [4], outputs)), curves(outputs))


def test_images_one_hot_labels_and_a_last_batch_of_one():
    assert_matches(net64(lambda: bvd.models.mlp(6, [4], 3), loss="squared", batch_size=13), blobs((1, 2, 3)))


def test_a_step_is_a_handful_of_products_and_one_update_whatever_the_members():
    class Count(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            calls.append(func.overloadpacket.__name__)
            return func(*args, **(kwargs or {}))

    def count(steps, members):
        calls.clear()
        with Count():
            measure(net64(epochs=None, steps=steps, scheduler=None), plan=bvd.Subsample(members, 60))
        return [calls.count(name) for name in ("baddbmm", "bmm", "_fused_sgd_", "_local_scalar_dense")]

    calls = []
    for members in (3, 12):
        assert [b - a for a, b in zip(count(2, members), count(3, members), strict=True)] == [2, 3, 1, 0]


def test_a_confident_nets_slope_is_autograds_without_subnormals():
    logits, labels = (40 * torch.randn(3, 200, 10)).requires_grad_(), torch.randint(10, (3, 200))
    (expected,) = torch.autograd.grad(sum(map(nn.functional.cross_entropy, logits, labels)), logits)
    losses, errors = dense.softmax_errors(logits.detach().mT, labels[:, None])
    grad_output = errors.mT / 200
    torch.testing.assert_close(losses, torch.stack(list(map(nn.functional.cross_entropy, logits, labels))))
    subnormals = [((g != 0) & (g.abs() < torch.finfo().tiny)).sum() for g in (expected, grad_output)]
    assert subnormals[0] > 0
    assert subnormals[1] == 0
    torch.testing.assert_close(grad_output, expected, rtol=1e-4, atol=1e-8)
