"""Modules that stacking gets wrong or cannot take, and ones that it can. Each maps its data to 3 classes."""

import random
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


class Two(nn.Module):
    """6 -> 6 -> 3, with ``middle`` between the layers."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(6, 6), nn.Linear(6, 3)
        self.prepare()

    def prepare(self):
        pass

    def middle(self, h):
        return h.tanh()

    def forward(self, x):
        return self.last(self.middle(self.first(x)))


def two(prepare=lambda self: None, middle=Two.middle):
    return type("Custom", (Two,), {"prepare": prepare, "middle": middle})


def setting(name, make):
    return lambda self: setattr(self, name, make(self))


def around(make):
    return two(setting("layer", lambda self: make()), lambda self, h: self.layer(h))


def _running_mean(self):
    self.register_buffer("mu", torch.zeros(6))
    self.register_buffer("calls", torch.zeros((), dtype=torch.long))


def _reassign(self, h):
    if self.training:
        self.mu = 0.9 * self.mu + 0.1 * h.detach().mean(0)
    return h - self.mu


def _update(self, h):
    if self.training:
        self.mu.mul_(0.9).add_(0.1 * h.detach().mean(0))
        self.calls += 1
    return (h - self.mu) * (1 + self.calls)


def _count(self, h):
    self.calls += self.training
    return h if self.calls < 7 else -h


def _late_note(self, h):
    """Changes an attribute only on the short last batch, which a trial does not see."""
    if self.training and len(h) == 7:
        self.scale *= 0.5
    return h * self.scale


def _tie(self):
    self.other = nn.Linear(6, 6)
    self.other.weight = self.first.weight


def _capture_parameter(self):
    self.shift = shift = nn.Parameter(torch.zeros(6))
    self.add = lambda h: h + shift


def _mask_gradient(self):
    self.first.weight.register_hook(lambda gradient: gradient.tril())


def _custom_start(self):
    nn.init.orthogonal_(self.first.weight)
    self.attention = nn.MultiheadAttention(2, 1, batch_first=True)


def _attend(self, h):
    h = h.view(-1, 3, 2)
    return self.attention(h, h, h)[0].flatten(1)


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.cell, self.last = kind(2, 4, batch_first=True), nn.Linear(4, 3)

    def forward(self, x):
        return self.last(self.cell(x.view(-1, 3, 2))[0][:, -1])


class Bag(nn.Module):
    def __init__(self, size=7, shift=0, **options):
        super().__init__()
        self.table, self.last, self.shift = nn.Embedding(size, 4, **options), nn.Linear(4, 3), shift

    def forward(self, ids):
        return self.last(self.table(ids + self.shift).mean(1))


class Transformer(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.table, self.last = nn.Embedding(7, 8), nn.Linear(8, 3)
        layer = nn.TransformerEncoderLayer(8, 2, 16, dropout, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)

    def forward(self, ids):
        return self.last(self.encoder(self.table(ids)).mean(1))


class Causal(Transformer):
    def forward(self, ids):
        mask = nn.Transformer.generate_square_subsequent_mask(5, ids.device, self.last.weight.dtype)
        return self.last(self.encoder(self.table(ids), mask, is_causal=True).mean(1))


class Padded(Transformer):
    def forward(self, ids):
        h = self.encoder.layers[0](self.table(ids), src_key_padding_mask=(ids == 0).cumsum(1) > 1)
        return self.last(h[:, 0])


class Named(Bag):
    """Takes keywords and returns an object with logits, as Hugging Face models do."""

    def forward(self, ids, mask):
        assert ids.dtype == torch.int64
        assert mask.dtype == torch.bool
        return SimpleNamespace(logits=self.last((self.table(ids) * mask[..., None]).sum(1)))


class Whole(Named):
    def forward(self, batch):
        return {"logits": super().forward(**batch).logits}


def hooked():
    model = nn.Sequential(nn.Linear(6, 3))
    model[0].register_forward_hook(lambda module, inputs, output: output * 2)
    return model


def twice():
    layer = nn.Linear(6, 6)
    return nn.Sequential(layer, nn.Tanh(), layer, nn.Linear(6, 3))


# These must be stacked.
STACKABLE = {
    "custom class": Two,
    "BatchNorm": around(lambda: nn.BatchNorm1d(6)),
    "LayerNorm": around(lambda: nn.LayerNorm(6)),
    "GroupNorm": around(lambda: nn.GroupNorm(2, 6)),
    "buffer updated in place": two(_running_mean, _update),
    "random buffer": two(lambda self: self.register_buffer("mix", torch.randn(6)), lambda self, h: h * self.mix),
    "constant attribute": two(setting("mix", lambda self: torch.arange(6.0)), lambda self, h: h * self.mix),
    "lambda that captures self": two(setting("again", lambda self: lambda h: self.first(h)), lambda s, h: s.again(h)),
    "layer used twice": twice,
    "tied weights": two(_tie, lambda self, h: self.other(h.tanh())),
    "frozen weights": two(lambda self: self.first.requires_grad_(False)),
    "unused weights": two(setting("spare", lambda self: nn.Linear(2, 2))),
    "attention and custom initialisation": two(_custom_start, _attend),
    "forward hook": hooked,
    "lazy layer": around(lambda: nn.LazyLinear(6)),
    "weight_norm": around(lambda: nn.utils.parametrizations.weight_norm(nn.Linear(6, 6))),
    "overwritten input": lambda: nn.Sequential(nn.LeakyReLU(inplace=True), Two()),
}

# These must be refused by stacking, with this in the reason.
UNSTACKABLE = {
    "random tensor attribute": (two(setting("mix", lambda s: torch.randn(6)), lambda s, h: h * s.mix), "'mix'"),
    "random float attribute": (two(setting("mix", lambda s: random.random()), lambda s, h: h * s.mix), "'mix'"),
    "layers in a list": (two(setting("more", lambda s: [nn.Linear(6, 6)]), lambda s, h: s.more[0](h)), "'more"),
    "reassigned buffer": (two(_running_mean, _reassign), "new tensor to 'mu'"),
    "step counter": (two(setting("calls", lambda self: 0), _count), "changes 'calls'"),
    "late change": (two(setting("scale", lambda self: 1.0), _late_note), "changes 'scale'"),
    "lambda that captures a parameter": (two(_capture_parameter, lambda self, h: self.add(h)), "in a trial"),
    "the same behind dropout": (
        two(_capture_parameter, lambda s, h: F.dropout(s.add(h), 0.5, s.training)),
        "in a trial",
    ),
    "gradient hook": (two(_mask_gradient), "gradient hook"),
    "Python's generator": (two(middle=lambda self, h: h * random.random()), "generator"),
    "LSTM": (lambda: Recurrent(nn.LSTM), ""),
    "GRU": (lambda: Recurrent(nn.GRU), ""),
    "spectral_norm": (around(lambda: nn.utils.spectral_norm(nn.Linear(6, 6))), ""),
    "parametrized spectral_norm": (around(lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6))), ""),
    "BatchNorm(momentum=None)": (around(lambda: nn.BatchNorm1d(6, momentum=None)), ""),
    "RReLU": (around(nn.RReLU), ""),
    "item": (two(middle=lambda self, h: h / h.abs().max().item()), "item"),
    "data-dependent branch": (two(middle=lambda self, h: h if h.sum() > 0 else -h), "control flow"),
    "activation checkpointing": (two(middle=lambda self, h: checkpoint(self.first, h, use_reentrant=False)), ""),
}
