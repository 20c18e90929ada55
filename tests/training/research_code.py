"""Ordinary research code that a fast engine could get wrong. The tables are of settings of ``Net``."""

import functools
import random
from functools import partial

import numpy as np
import torch
from torch import nn, optim
from torch.nn import functional as F
from torch.optim import lr_scheduler as schedulers

from tests.training import modules


def clamped(parameters):
    for p in parameters:
        p.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return optim.SGD(parameters, 0.5)


class KeepsGradient(optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            if p.grad is not None:
                state = self.state[p]
                state["m"] = 0.9 * state["m"] + p.grad if state else p.grad
                p.sub_(state["m"], alpha=0.05)


class Accumulating(optim.SGD):
    calls = 0

    def zero_grad(self):
        if self.calls % 2 == 0:
            super().zero_grad()

    def step(self):
        self.calls += 1
        if self.calls % 2 == 0:
            super().step()


class Late(optim.SGD):
    """From its fifth step, which no trial sees, it does something to each parameter."""

    def __init__(self, act, parameters):
        super().__init__(parameters, 0.1)
        self.act, self.calls = act, 0

    @torch.no_grad()
    def step(self):
        super().step()
        self.calls += 1
        for p in self.param_groups[0]["params"] if self.calls >= 5 else ():
            self.act(p)


def project(p):
    if p.flatten()[0] > 0:  # so in some members only
        p.data = p.data * 0.9


def lookahead(parameters):
    optimizer, slow, count = optim.SGD(parameters, 0.2), [p.detach().clone() for p in parameters], [0]

    @torch.no_grad()
    def hook(*_):
        count[0] += 1
        for p, average in zip(parameters, slow, strict=True) if count[0] % 3 == 0 else ():
            p.copy_(average.lerp_(p, 0.5))

    optimizer.register_step_post_hook(hook)
    return optimizer


def through_views(parameters):
    optimizer, views, calls = optim.SGD(parameters, 0.1), [p.detach() for p in parameters], []
    optimizer.register_step_post_hook(lambda *_: calls.append(1) or (len(calls) > 4 and views[0].mul_(0.9)))
    return optimizer


def wrapped_step(parameters):
    optimizer = optim.SGD(parameters, 0.1)
    step = type(optimizer).step

    @functools.wraps(step)
    def normalised(self):
        nn.utils.clip_grad_norm_(parameters, 0.05)
        step(self)

    optimizer.step = normalised.__get__(optimizer)
    return optimizer


def never_zeroed(parameters):
    optimizer = optim.SGD(parameters, 0.02)
    optimizer.zero_grad = lambda: None
    return optimizer


def warm_momentum(parameters):
    optimizer = optim.SGD(parameters, 0.05, 0.9)
    optimizer.state[parameters[-1]]["momentum_buffer"] = torch.ones_like(parameters[-1]).cumsum(0)
    optimizer.param_groups[0]["foreach"] = False
    return optimizer


def rescaled(model):
    last = list(model.parameters())[-1]
    last.data = last.data * 0.1
    return model.parameters()


def frozen(model):
    next(model.parameters()).requires_grad_(False)
    return model.parameters()


class Thawing(schedulers.LRScheduler):
    def get_lr(self):
        self.optimizer.param_groups[0]["params"][0].requires_grad_(self.last_epoch >= 2)
        return self.base_lrs


class Resetting(schedulers.LRScheduler):
    def get_lr(self):
        if self.last_epoch == 2:
            self.optimizer.state.clear()
        return self.base_lrs


def by_weight(optimizer):
    weight = optimizer.param_groups[0]["params"][0]
    return schedulers.LambdaLR(optimizer, lambda step: 1 if step < 2 else 1 / float(weight.detach().norm()))


def drawing(draw):
    return partial(schedulers.LambdaLR, lr_lambda=lambda step: float(draw()) if step >= 2 else 1.0)


class WarmUpLoss:
    calls = 0

    def __call__(self, outputs, labels):
        self.calls += 1
        return F.cross_entropy(outputs, labels) + min(1, self.calls / 5) * outputs.square().mean()


def hooked(h):
    """Only on the short last batch, which no trial sees."""
    if h.requires_grad and len(h) == 7:
        h.register_hook(lambda gradient: gradient.clamp(-0.005, 0.005))
    return h


def sharing_memory():
    model = modules.two(modules.setting("other", lambda _: nn.Linear(6, 6)), lambda self, h: self.other(h.tanh()))()
    model.other.weight.data = model.first.weight.data
    return model


OPTIMIZERS = {
    "sgd": partial(optim.SGD, lr=0.1, momentum=0.8, nesterov=True),
    "adamw": partial(optim.AdamW, lr=0.02, eps=1e-4),
    "rmsprop": partial(optim.RMSprop, eps=1e-3),
    "gradient hooks": clamped,
    "keeps a gradient": lambda p: KeepsGradient(p, {"lr": 1.0}),
    "its own zero_grad": partial(Accumulating, lr=0.1),
    "a replaced zero_grad": never_zeroed,
    "assigns data": partial(Late, project),
    "draws noise": partial(Late, lambda p: p.add_(torch.randn_like(p), alpha=0.01)),
    "state in a hook": lookahead,
    "views of the weights": through_views,
    "a wrapped step": wrapped_step,
    "a state to start from": warm_momentum,
}
SCHEDULERS = {
    "none": None,
    "cosine": partial(schedulers.CosineAnnealingLR, T_max=9),
    "a function": partial(schedulers.LambdaLR, lr_lambda=lambda step: 1 / (1 + step)),
    "Python's draws": drawing(random.random),
    "NumPy's draws": drawing(np.random.rand),
    "torch's draws": drawing(lambda: torch.rand(())),
    "reads a weight": by_weight,
    "thaws a weight": Thawing,
    "resets the state": Resetting,
}
GROUPS = {"all": None, "assigns data": rescaled, "freezes": frozen}
LOSSES = {
    "built in": None,
    "smoothed": nn.CrossEntropyLoss(label_smoothing=0.1),
    "a counter": WarmUpLoss(),
    "a hook": lambda outputs, labels: F.cross_entropy(hooked(outputs), labels),
}
MODELS = {
    "dense": lambda: nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 3)),
    "a class": modules.Two,
    "a hook on an activation": modules.two(middle=lambda self, h: hooked(h).tanh()),
    "parameters that share memory": sharing_memory,
}
SETTINGS = {"model": MODELS, "optimizer": OPTIMIZERS, "scheduler": SCHEDULERS, "param_groups": GROUPS, "loss": LOSSES}
