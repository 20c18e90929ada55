"""Which modules count as a chain of linear layers."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from bvd_torch.fused.spec import Layer
from bvd_torch.fused.tracing import confirm, recognise
from bvd_torch.training.errors import UnsupportedByEngine

CONSTANT = torch.ones(3, 6)


class Written(nn.Module):
    """Two layers, and a ``forward`` given as a function."""

    def __init__(self, forward):
        super().__init__()
        self.head = nn.Linear(6, 3, bias=False)
        self.unused = nn.Linear(1, 1)
        self.body = nn.Linear(6, 6)
        self.steps = forward

    def forward(self, x):
        return self.steps(self, x)


def chain_of(forward, row_shape=(6,)):
    module = Written(forward)
    chain = recognise(module, row_shape, (1, 2, 7))
    confirm(module, chain, row_shape)
    return chain


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        *((f, {"activation": "relu"}) for f in (F.relu, F.relu_, torch.relu, torch.Tensor.relu, nn.ReLU(True))),
        *((f, {"activation": "tanh"}) for f in (F.tanh, torch.tanh, nn.Tanh())),
        *((f, {"activation": "sigmoid"}) for f in (F.sigmoid, torch.sigmoid, nn.Sigmoid())),
        (F.leaky_relu, {"activation": "leaky_relu", "negative_slope": 0.01}),
        (nn.LeakyReLU(0.3), {"activation": "leaky_relu", "negative_slope": 0.3}),
        (lambda h: F.leaky_relu_(h, 0.3), {"activation": "leaky_relu", "negative_slope": 0.3}),
        (F.gelu, {"activation": "gelu"}),
        (nn.GELU("tanh"), {"activation": "gelu_tanh"}),
        (nn.SiLU(), {"activation": "silu"}),
        (nn.Identity(), {}),
    ],
)
def test_activations(function, expected):
    chain = chain_of(lambda m, x: m.head(function(m.body(x))))
    assert chain.layers == (Layer(6, 6, **expected), Layer(6, 3))
    assert chain.names == (("body.weight", "body.bias"), ("head.weight", None))


@pytest.mark.parametrize(
    "flatten",
    [nn.Flatten(), lambda x: x.view(x.size(0), -1), lambda x: x.reshape(len(x), 6).float(), lambda x: x.view(-1, 6)],
)
def test_reshapes_and_dropout(flatten):
    def forward(m, x):
        h = m.body(flatten(F.dropout(x, 0.1, m.training)))
        return m.head(F.dropout(h, p=0.4, training=m.training).relu()).squeeze()

    chain = chain_of(forward, (1, 2, 3))
    assert chain.input_dropout == 0.1
    assert chain.layers == (Layer(6, 6, activation="relu", dropout=0.4), Layer(6, 3))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        return h.view(h.shape)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def hooked(h):
    if h.requires_grad:
        h.register_hook(lambda gradient: 2 * gradient)
    return h


def discarded(m, x):
    h = m.body(x)
    h.relu()
    return m.head(h)


def unseen(h):
    """As a C++ extension would, it changes values without a call that torch reports."""
    with torch._C.DisableTorchFunction():
        h.data.mul_(2)
    return h


def swallowed(m, x):
    try:
        x.mul_(2)
    except Exception:
        return m.head(x)
    return m.head(x)


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda m, x: m.head(x + m.body(x)), "calls add"),
        (lambda m, x: m.head(m.body(x) if x.isfinite().all() else x), "calls isfinite"),
        (lambda m, x: m.head(m.body(x).detach()), "calls detach"),
        (lambda m, x: m.head(hooked(m.body(x))), "calls requires_grad"),
        (lambda m, x: m.head(F.elu(m.body(x))), "calls elu"),
        (lambda m, x: F.linear(x, m.head.weight.relu()), "not one chain"),
        (lambda m, x: m.head(x.relu()), "does not follow a linear layer"),
        (lambda m, x: F.linear(x, CONSTANT), "not a parameter of the module"),
        (lambda m, x: m.head(m.body(x).relu() if len(x) > 1 else x), "size of the batch"),
        (lambda m, x: m.head(x) if m.training else m.head(x).sigmoid(), "in evaluation mode"),
        (lambda m, x: m.head(F.dropout(m.body(x))), "in evaluation mode"),
        (lambda m, x: m.head(F.dropout(m.body(x), 0.5, m.training).tanh()), "dropout comes before tanh"),
        (lambda m, x: m.head(F.dropout(x, 1.0, m.training)), "drops everything"),
        (lambda m, x: m.head(m.body(x).relu().tanh()), "tanh does not follow"),
        (lambda m, x: m.head(m.body(m.body(x))), "share their weights"),
        (lambda m, x: m.head(m.body(x).double().float()), "changes the type"),
        (lambda m, x: m.head(torch.no_grad()(m.body)(x)), "grad_enabled"),
        (lambda m, x: m.head(Reversed.apply(m.body(x))), "autograd function"),
        (lambda m, x: m.head(unseen(m.body(x))), "are not those of the layers"),
        (lambda m, x: m.unused(x.view(-1, 1)).view(len(x), 6), "each whole row"),
        (lambda m, x: {"logits": m.head(x)}, "does not return"),
        (discarded, "not one chain"),
        (swallowed, "calls mul_"),
    ],
)
def test_anything_else_is_refused(forward, reason):
    with pytest.raises(UnsupportedByEngine, match=reason):
        chain_of(forward)
