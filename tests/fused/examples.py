"""For each operation, modules that use it: a row's shape, some layers, and ``forward`` if they are no sequence."""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F


class Example(NamedTuple):
    shape: tuple
    layers: object
    forward: object = None
    ids: int = 0  # the size of the vocabulary, if the inputs are token ids

    def build(self):
        return Written(self)


class Written(nn.Module):
    """A free parameter scales the input, so that every layer has to pass a gradient back."""

    def __init__(self, example):
        super().__init__()
        layers = example.layers()
        self.layers = nn.Sequential(*layers) if isinstance(layers, list) else nn.Sequential(layers)
        self.scale = nn.Parameter(1 + torch.randn(example.shape) / 4)
        self.steps = example.forward
        self.ids = example.ids
        self.head = nn.LazyLinear(3)

    def forward(self, x):
        x = x if self.ids else x * self.scale
        return self.head((self.layers(x) if self.steps is None else self.steps(x, *self.layers)).flatten(1))


class Free(nn.Module):
    def __init__(self, *shape, buffer=False):
        super().__init__()
        if buffer:
            self.register_buffer("value", torch.randn(shape))
        else:
            self.value = nn.Parameter(torch.randn(shape))


def function(shape, forward):
    return Example(shape, list, forward)


def layer(shape, kind, *args, **kwargs):
    return Example(shape, partial(kind, *args, **kwargs))


IMAGE, TOKENS = (4, 7, 6), (5, 8)
ACTIVATIONS = [
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish, nn.Tanh, nn.Sigmoid, nn.LogSigmoid),
    *(nn.Softplus, nn.Softsign, nn.Tanhshrink, nn.Hardtanh, nn.Hardsigmoid, nn.Hardswish, nn.PReLU, nn.GLU, nn.CELU),
]
IN_PLACE = [nn.ReLU, nn.ReLU6, nn.ELU, nn.SELU, nn.SiLU, nn.Mish, nn.Hardswish, nn.Hardtanh, nn.LeakyReLU]


def attention_by_hand(x, projection, mask):
    batch, tokens, width = x.shape
    q, k, v = (part.view(batch, tokens, 2, -1).transpose(1, 2) for part in projection(x).split(width, dim=2))
    scores = (q @ k.transpose(-2, -1)) * (1 / math.sqrt(k.size(-1)))
    scores = scores.masked_fill(torch.ones_like(mask.value).tril()[None, None, :tokens, :tokens] == 0, -math.inf)
    return (F.softmax(scores, dim=-1) @ v).transpose(1, 2).contiguous().view(batch, tokens, width)


def heads_in_the_batch(x):
    q = x.transpose(0, 1).contiguous().view(5, len(x) * 2, 4).transpose(0, 1)
    return torch.bmm(torch.bmm(q, q.transpose(1, 2)).softmax(2), q).view(len(x), 2, 5, 4)


def residual(x, first, norm, second, last):
    out = last(second(F.relu(norm(first(x)), inplace=True)))
    out += x
    return out.relu_()


def recurrent_by_hand(x, of_input, of_state):
    state = torch.zeros(len(x), 3)
    for token in x.unbind(1):
        state = torch.tanh(of_input(token) + of_state(state))
    return state


def with_states(x, recurrent):
    outputs, states = recurrent(x)
    states = [state.transpose(0, 1).flatten(1) for state in (states if isinstance(states, tuple) else [states])]
    return torch.cat([outputs.flatten(1), *states], 1)


def frozen(module):
    return module.requires_grad_(False).eval()


def encoder(**options):
    return nn.TransformerEncoderLayer(8, 2, 12, 0.0, batch_first=True, **options)


def causal():
    return nn.Transformer.generate_square_subsequent_mask(5)


def attention(**options):
    return partial(nn.MultiheadAttention, 8, 2, batch_first=True, **options)


def recurrent(kind, **options):
    return Example(TOKENS, partial(kind, 8, 3, batch_first=True, **options), with_states)


EXAMPLES = {
    "activations": Example(
        (3, 4), lambda: [kind() for kind in ACTIVATIONS], lambda x, *all_: torch.cat([f(4 * x) for f in all_], 2)
    ),
    "activations in place": Example(
        (6,), lambda: [kind(inplace=True) for kind in IN_PLACE], lambda x, *all_: sum(f(3 * x) for f in all_)
    ),
    "activations with settings": Example(
        (3, 4), lambda: [nn.PReLU(3), nn.Softplus(2, 1), nn.CELU(0.5), nn.GELU("tanh"), nn.Threshold(0.1, 2)]
    ),
    "functions": function(
        (6,),
        lambda x: (
            x.abs().sqrt().log() + x.exp() + x.erf() + (x**2 + 1).rsqrt() + x.pow(-2).clamp(0.5, 2) + x.abs() ** 1.5
        ),
    ),
    "arithmetic": function(
        (2, 3), lambda x: (1 - x) * x / (2 + x * x) - 3 / (x.square() + 1) + torch.add(x, -x[:, :1], alpha=2)
    ),
    "choices": function(
        (6,),
        lambda x: torch.where((x > 0) & ~(x >= 1) | (x <= -1), x, 0.1) + torch.max(x, x.flip(1)) + (x != 0).to(x.dtype),
    ),
    "a tensor with its transpose": function((3, 3), lambda x: x * x.mT + (x + x.mT) + (x + x)),
    "broadcasting": Example(
        (2, 3),
        lambda: [Free(3), Free(2, 1), Free(3, buffer=True)],
        lambda x, a, b, c: x * a.value.exp() + b.value - x * c.value / torch.arange(1, 4),
    ),
    "computed weights": Example(
        (50,),
        lambda: [nn.Linear(50, 50), Free(50, 3), Free(3, 3), Free()],
        lambda x, f, w, v, c: F.linear(
            (F.linear(x, f.weight * c.value, f.bias * 2) @ (w.value / 7)).tanh(), F.normalize(v.value)
        ),
    ),
    "random features": Example((6,), lambda: [Free(6, 4, buffer=True)], lambda x, w: x @ w.value + w.value[0].exp()),
    "lengths of zero": function(
        (2, 3), lambda x: x.relu().std(1) + x.relu().norm(dim=1) + (1e-12 * x).log1p()[:, 0] * 1e12
    ),
    "detach and whole numbers": function(
        (6,), lambda x: x * x.detach() + F.pad(x, (0, 0)).relu_() + x + (3 * x).long()
    ),
    "windows and rolls": function(IMAGE, lambda x: x.roll((1, -2), (1, 3)).unfold(2, 3, 2)),
    "one BatchNorm twice": Example((2, 3), lambda: [nn.BatchNorm1d(3)], lambda x, f: (f(x[:, 0]) + f(x[:, 1])).relu()),
    "learned queries": Example(
        TOKENS,
        lambda: [Free(1, 2, 8), nn.LayerNorm(8), attention()()],
        lambda x, queries, norm, f: f(norm(queries.value.expand(len(x), -1, -1)), x, x)[0],
    ),
    "a frozen layer without gradients": Example(
        (5,), lambda: [frozen(nn.Embedding(7, 4))], lambda x, f: torch.no_grad()(f)(x), ids=7
    ),
    "a table of biases": Example((2, 2), lambda: [Free(3)], lambda x, f: x + f.value[torch.tensor([[0, 1], [2, 0]])]),
    "linear over tokens": layer(TOKENS, nn.Linear, 8, 3),
    "wide linear": layer((2, 37), nn.Linear, 37, 17),
    "tied weights": Example((2, 32), partial(nn.Linear, 32, 32), lambda x, f: f(f(x).tanh()) @ f.weight),
    "a weight on the left": Example(TOKENS, lambda: [Free(2, 5), Free(8)], lambda x, a, b: a.value @ x @ b.value),
    "convolution": layer(IMAGE, nn.Conv2d, 4, 7, (3, 2), (2, 1), (1, 2), (1, 2)),
    "convolution with groups": layer(IMAGE, nn.Conv2d, 4, 6, 3, 2, 1, groups=2),
    "depthwise convolution": layer(IMAGE, nn.Conv2d, 4, 4, 3, padding="same", groups=4, bias=False),
    "wide convolution": layer((33, 3, 3), nn.Conv2d, 33, 16, 2),
    "a stride beyond the kernel": layer(IMAGE, nn.Conv2d, 4, 1, 1, 3),
    "1-D convolutions": Example(
        (2, 11),
        lambda: [
            nn.Conv1d(2, 3, 5, 2, 2, padding_mode="circular"),
            nn.Conv1d(3, 2, 3, padding=1, padding_mode="reflect"),
        ],
    ),
    "Winograd": Example(
        (2, 7, 8),
        lambda: [
            nn.Conv2d(2, 9, 1),
            nn.Conv2d(9, 12, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(12, 34, 3),
            nn.Conv2d(34, 16, 3, padding=1),
        ],
    ),
    "residual block": Example(
        (1, 4, 4),
        lambda: [
            nn.Conv2d(1, 16, 1),
            nn.Conv2d(16, 16, 3, padding=1),
            nn.BatchNorm2d(16),
            nn.Conv2d(16, 16, 3, padding=1),
            nn.BatchNorm2d(16),
        ],
        lambda x, stem, *block: residual(stem(x), *block),
    ),
    "a skip into Winograd": Example(
        (1, 4, 4),
        lambda: [nn.Conv2d(1, 16, 1), nn.Conv2d(16, 16, 3, padding=1)],
        lambda x, stem, f: ((h := stem(x)) + f(h)).relu(),
    ),
    "max pools": Example(
        IMAGE,
        lambda: [
            nn.ReLU(),
            nn.MaxPool2d(3, 2, 1, ceil_mode=True),
            nn.MaxPool2d(2),
            nn.Flatten(2),
            nn.MaxPool1d(2, 1, dilation=2),
        ],
    ),
    "average pools": Example(
        IMAGE,
        lambda: [
            nn.AvgPool2d(3, 2, 1, True),
            nn.AvgPool2d(2, 1, 1, count_include_pad=False),
            nn.AvgPool2d(2, divisor_override=3),
            nn.Flatten(2),
            nn.AvgPool1d(2),
        ],
    ),
    "adaptive pools": Example(
        IMAGE,
        lambda: [nn.AdaptiveAvgPool2d((5, None)), nn.AdaptiveMaxPool2d((3, 4)), nn.Flatten(2), nn.AdaptiveAvgPool1d(5)],
    ),
    "maximum along a dimension": function(IMAGE, lambda x: x.max(1)[0].max(dim=-1, keepdim=True).values),
    "BatchNorm": Example(
        (3, 5), lambda: [nn.BatchNorm1d(3, momentum=0.3), nn.ReLU(), nn.Flatten(), nn.BatchNorm1d(15, affine=False)]
    ),
    "frozen BatchNorm": Example(IMAGE, lambda: [frozen(nn.BatchNorm2d(4)), nn.ReLU(), frozen(nn.Conv2d(4, 2, 2))]),
    "norms of a row": Example(
        IMAGE,
        lambda: [
            nn.LayerNorm([7, 6]),
            nn.GroupNorm(2, 4),
            nn.RMSNorm(6),
            nn.InstanceNorm2d(4, affine=True),
            nn.LayerNorm(6, bias=False),
        ],
    ),
    "reductions": function(
        IMAGE,
        lambda x: (
            (x - x.mean((2, 3), keepdim=True)).sum(1) / x.std(1) + x.var(1, unbiased=False) + F.normalize(x).sum(1)
        ),
    ),
    "softmax": function(IMAGE, lambda x: x.softmax(1) + F.log_softmax(x, -1)),
    "slices": function(
        IMAGE, lambda x: torch.cat([x[:, 1:, ::2, 0], x[..., -1, None][:, :3, 3:, 0], x[:, [3, 0, 1]][..., :4, 1]], 2)
    ),
    "split and stack": function(
        IMAGE, lambda x: torch.stack([*x.chunk(2, 1), x.split([1, 3], 1)[0].repeat(1, 2, 1, 1)], -1)
    ),
    "padding": function(IMAGE, lambda x: F.pad(F.pad(x, (1, 2, 0, -1, 2, 2), value=0.5), (1, 0, 2, 1), "replicate")),
    "reshapes": function(
        IMAGE, lambda x: x.permute(2, 0, 3, 1).reshape(-1, 4).softmax(1).view(7, len(x), 2, -1).movedim(1, 0).clone()
    ),
    "a class token": Example(
        TOKENS,
        partial(Free, 1, 1, 8),
        lambda x, f: torch.cat([f.value.expand(len(x), -1, -1), x, f.value.repeat(len(x), 1, 1)], 1),
    ),
    "embeddings": Example(
        (5,),
        lambda: [nn.Embedding(7, 4, padding_idx=0), nn.Embedding(5, 4)],
        lambda x, words, places: F.linear(words(x) + places(torch.arange(5).expand_as(x)), words.weight),
        ids=7,
    ),
    "a mask of padding": Example(
        (5,),
        lambda: [nn.Embedding(7, 8), encoder()],
        lambda x, words, f: f(words(x), src_key_padding_mask=F.pad(x[:, 1:] == 0, (1, 0))),
        ids=7,
    ),
    "encoder": Example(
        TOKENS, lambda: nn.TransformerEncoder(encoder(), 2, enable_nested_tensor=False), lambda x, f: f(x, causal())
    ),
    "encoder with the norm first": Example(TOKENS, partial(encoder, norm_first=True, activation="gelu")),
    "attention and its weights": Example(
        TOKENS, attention(), lambda x, f: torch.cat(f(x, x, x, attn_mask=causal().isinf()), 2)
    ),
    "attention to other tokens": Example(
        TOKENS, attention(kdim=4, vdim=4), lambda x, f: f(x[:, :2], x[..., :4], x[..., 4:])[0]
    ),
    "scaled dot product": function((2, 5, 4), lambda x: F.scaled_dot_product_attention(x, x.tanh(), x, is_causal=True)),
    "a row that is all masked": function(
        (2, 5, 4), lambda x: F.scaled_dot_product_attention(x, x, x, torch.ones(5, 5).tril(-1) > 0, scale=0.3)
    ),
    "attention by hand": Example(
        TOKENS, lambda: [nn.Linear(8, 24), Free(9, 9)], lambda x, f, _: attention_by_hand(x, f, _)
    ),
    "heads in the batch": function(TOKENS, heads_in_the_batch),
    "einsum": function(
        (2, 5, 4), lambda x: torch.einsum("bhij,bhjd->bihd", torch.einsum("b h i d, b h j d -> b h i j", x, x), x)
    ),
    "GRU": recurrent(nn.GRU, num_layers=2, bidirectional=True),
    "LSTM": recurrent(nn.LSTM, num_layers=2, bias=False),
    "LSTM with a projection": recurrent(nn.LSTM, proj_size=2),
    "plain recurrent layer": recurrent(nn.RNN),
    "cells": Example((8,), lambda: [nn.LSTMCell(8, 3), nn.GRUCell(8, 3)], lambda x, lstm, gru: gru(x, lstm(x)[0])),
    "recurrence by hand": Example(TOKENS, lambda: [nn.Linear(8, 3), nn.Linear(3, 3)], recurrent_by_hand),
}
