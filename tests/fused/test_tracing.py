"""Which modules the tracer takes, which of those are a chain of linear layers, and what it refuses."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from bvd_torch._utils.refusal import UnsupportedByEngine
from bvd_torch.fused.chain import Layer, whole_chain
from bvd_torch.fused.graphs import Source, trace
from bvd_torch.fused.tracing import Weights
from tests.support import assert_same, measure, net64


class Written(nn.Module):
    """Two layers, and a ``forward`` given as a function."""

    def __init__(self, forward):
        super().__init__()
        self.head = nn.Linear(6, 3, bias=False)
        self.unused = nn.Linear(1, 1)
        self.body = nn.Linear(6, 6)
        self.norm = nn.BatchNorm1d(6)
        self.steps = forward

    def forward(self, x):
        return self.steps(self, x)


BODY, HEAD = (6, 6, "body.weight", "body.bias"), (6, 3, "head.weight", None)


def chain_of(forward, row_shape=(6,)):
    module = Written(forward)
    arguments = Weights(module, torch.float32), module, [Source("x", row_shape)], 7, torch.device("cpu")
    training, _ = trace(*arguments)
    module.eval()
    return whole_chain(training, trace(*arguments)[0])


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        *((f, {"activation": "relu"}) for f in (F.relu, F.relu_, torch.relu, torch.Tensor.relu, nn.ReLU(True))),
        *((f, {"activation": "tanh"}) for f in (F.tanh, torch.tanh, nn.Tanh())),
        *((f, {"activation": "sigmoid"}) for f in (F.sigmoid, torch.sigmoid, nn.Sigmoid())),
        (F.leaky_relu, {"activation": "leaky_relu", "settings": (0.01,)}),
        (nn.LeakyReLU(0.3), {"activation": "leaky_relu", "settings": (0.3,)}),
        (lambda h: F.leaky_relu_(h, 0.3), {"activation": "leaky_relu", "settings": (0.3,)}),
        (F.gelu, {"activation": "gelu"}),
        (nn.GELU("tanh"), {"activation": "gelu_tanh"}),
        (nn.SiLU(), {"activation": "silu"}),
        (nn.Identity(), {}),
    ],
)
def test_activations(function, expected):
    chain = chain_of(lambda m, x: m.head(function(m.body(x))))
    assert chain.layers == (Layer(*BODY, **expected), Layer(*HEAD))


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
    assert chain.layers == (Layer(*BODY, activation="relu", dropout=0.4), Layer(*HEAD))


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


def stale(m, x):
    h = m.body(x)
    before = h.view(-1, 2, 3)
    h.relu_()
    return m.head(before.flatten(1))


def peeking(h):
    """It tells a stand-in from a real tensor, so only the check against the loop can find it out."""
    with torch._C.DisableTorchFunction():
        is_traced = h.isnan().any()
    return h if is_traced else 2 * h


def unseen(h):
    """As a C++ extension would, it changes values without a call that torch reports."""
    with torch._C.DisableTorchFunction():
        return h * 2


def swallowed(m, x):
    try:
        return m.head(x.sin())
    except Exception:
        return m.head(x)


NO_CHAIN = {
    "has: Arithmetic": lambda m, x: m.head(x + m.body(x)),
    "has: Activation": lambda m, x: m.head(m.body(x).relu().tanh()),
    "needs a chain": lambda m, x: m.head(x.relu()),
    "has: Convolution": lambda m, x: m.head(m.body(m.body(x))),
    "chain of linear layers": lambda m, x: m.head(F.dropout(m.body(x), 0.5, m.training).tanh()),
    "has: Convolution, Dropout": lambda m, x: m.head(F.dropout(x, 1.0, m.training)),
    "in evaluation mode": lambda m, x: m.head(x) if m.training else m.head(x).sigmoid(),
}


@pytest.mark.parametrize("reason", NO_CHAIN)
def test_what_is_no_chain(reason):
    with pytest.raises(UnsupportedByEngine, match=reason):
        chain_of(NO_CHAIN[reason])


REFUSED = [
    (lambda m, x: m.head(m.body(x) if x.isfinite().all() else x), "the operation isfinite"),
    (lambda m, x: m.head(x) if x.sum() > 0 else m.head(-x), "the operation __bool__"),
    (lambda m, x: m.head(hooked(m.body(x))), "the operation requires_grad"),
    (lambda m, x: F.conv1d(x[..., None], m.head.weight[..., None].relu())[..., 0], "weights are computed"),
    (lambda m, x: m.head(x / len(x)), "size of the batch"),
    (lambda m, x: m.head(m.body(x).float().double()), "a cast from"),
    (lambda m, x: m.head(torch.no_grad()(m.body)(x)), "no_grad"),
    (lambda m, x: m.head(Reversed.apply(m.body(x))), "autograd function"),
    (lambda m, x: m.head(unseen(m.body(x))), "neither a constant"),
    (lambda m, x: m.head(peeking(m.body(x))), "in a trial"),
    (lambda m, x: m.head(x + torch.randn(6)), "draws from torch's generator"),
    (lambda m, x: m.head(x - x.mean(0)), "statistics of the batch"),
    (lambda m, x: m.head(x.softmax(0)), "across the rows"),
    (lambda m, x: m.head(x - x[:1]), "some rows of the batch"),
    (lambda m, x: m.head(x + torch.arange(len(x))[:, None]), "differs between the rows"),
    (lambda m, x: m.head(x @ x.T @ x), "different rows"),
    (lambda m, x: m.head(m.norm(x) + m.norm.running_mean.exp()), "which training changes"),
    (lambda m, x: m.head(x + m.norm.running_mean.add_(1)), "changes the buffer"),
    (lambda m, x: m.head(x + m.norm.running_mean.add_(x.mean(0))), "outlives the call"),
    (lambda m, x: m.head(m.norm(x) + m.norm.running_mean), "training changes"),
    (stale, "changed in place"),
    (swallowed, "the operation sin"),
]


@pytest.mark.parametrize(("forward", "reason"), REFUSED, ids=[reason for _, reason in REFUSED])
def test_anything_else_is_refused(forward, reason):
    with pytest.raises(ValueError, match=f"engine 'fused' cannot .*{reason}"):
        measure(net64(partial(Written, forward)), engine="fused")


def test_each_batch_size_has_its_own_graph_in_training():
    def forward(m, x):
        h = m.body(x)
        return m.head((h - h.mean(0) if len(x) > 1 else h.tanh()) * len(x) if m.training else h)

    net = net64(partial(Written, forward), batch_size=13)
    assert_same(measure(net, engine="fused"), measure(net, engine="loop"))


class Merging(nn.Linear):
    """As LoRA does, it adds its update to the weight for evaluation. At first that changes nothing."""

    def __init__(self):
        super().__init__(6, 3)
        self.update = nn.Parameter(torch.zeros(3, 6))

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data += -self.update if mode else self.update
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + F.linear(x, self.update) if self.training else super().forward(x)


def test_a_train_method_that_changes_weights_is_left_to_the_loop():
    net = net64(Merging, epochs=None, steps=200)
    run = measure(net)
    assert run.engine == "loop"
    assert "train() or eval() uses or changes 'weight'" in run.passed_over["fused"]
