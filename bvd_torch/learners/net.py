"""The learner for any torch module."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import nn

from .._utils import seeds
from .._utils.arguments import check_choice, check_int, check_positive, resolve_device
from .._utils.choices import DEFAULT_LOSSES
from ..data import Data
from ..plans import TrainingSets
from ..results.external import check_options
from ..results.record import Fitted
from ..training import (
    CPU,
    ENGINE_NAMES,
    CutMix,
    EarlyStopping,
    FitContext,
    Head,
    Interpolation,
    Mixup,
    ModelFactory,
    TrainConfig,
    Workload,
    dataset_of,
    estimate_workload,
    takes_steps,
    train,
)
from .common import Learner

# Every engine does the same computation, so these do not change what a result means.
_EXECUTION_OPTIONS = ("engine", "block_size")
# What each option that is a function takes, with an example.
_FUNCTIONS = {
    "optimizer": "parameters, such as functools.partial(torch.optim.Adam, lr=0.01)",
    "param_groups": "module, such as lambda module: module.parameters()",
    "scheduler": "optimizer, such as bvd.WarmupCosine()",
}
# The built-in losses that an output head takes besides its default.
_OTHER_LOSSES = {
    "logits": ["squared"],
    "values": ["cross_entropy"],
    "probabilities": ["squared", "binary_cross_entropy"],
}


@dataclass(frozen=True)
class Net(TrainConfig, Learner):
    """Trains a torch module for each member, many at once where an engine can.

    Args:
        model: a function without arguments that returns a new ``nn.Module``, which maps a batch to
            ``(batch, outputs)``. It is called a few more times than there are members.
        epochs, steps: how long to train; give one. An epoch visits each of a member's rows once.
        batch_size: rows a step.
        drop_last: leave out each epoch's last batch if it is short, as ``DataLoader`` does.
        optimizer: maps a list of parameters or groups to a ``torch.optim.Optimizer``. Default: Adam.
        param_groups: maps a module to what ``optimizer`` is given, for rates by layer.
        scheduler: maps the optimizer to an ``LRScheduler``. It may take the number of steps as a second argument.
        scheduler_step: step it after each ``"epoch"`` or each ``"step"``. By default, the one that the schedule's
            length fits; if it fits neither, this must say.
        output: what the outputs mean: ``"logits"`` (the default for classes), ``"probabilities"`` (of each class,
            or of each binary label), ``"values"`` (for regression), ``"binary_logits"`` (one for each binary
            label), ``"log_rate"`` (of counts) or ``"gaussian"`` (the means, then the log variances). It sets the
            default loss, the training error and what a run decomposes.
        loss: ``"cross_entropy"``, ``"squared"``, ``"binary_cross_entropy"``, ``"poisson"`` or ``"gaussian_nll"``,
            each summed over outputs; or a function of one member's outputs ``(batch, outputs)`` and labels (class
            numbers ``(batch,)``, or values ``(batch, outputs)``) that returns a scalar. With one output, it may
            expect ``(batch,)`` of either. For dense targets it gets labels as ``y`` has them, and the model's own
            layout. One that is an object is copied for each member.
        class_dim: for dense targets, the axis of the model's outputs that holds the classes: 1 or -1. It is needed
            only where the shape fits both.
        clip_norm: the largest norm of a member's gradient.
        augment: a ``CropFlip``, a ``Cutout``, any function of one member's batch of inputs on the device, or a list
            of these, which are applied in order.
        mix: a ``Mixup`` or a ``CutMix``, which is applied after ``augment``.
        ema: the decay of a moving average of the weights and buffers, such as 0.999, which is updated after each
            step. Predictions, stopping rules and kept modules then use the average.
        checkpoints: the epochs, or with ``steps`` the steps, after which members also predict; see ``Run.at``.
            0 is before training.
        stop: an ``EarlyStopping`` or an ``Interpolation``, which ends each member's training by itself.
        precision: ``"float32"``, ``"tf32"`` (on CUDA) or ``"bfloat16"`` (as under autocast).
        engine: ``"auto"``, ``"fused"``, ``"stacked"``, ``"streams"`` or ``"loop"``.
        block_size: how many members train at once. By default it follows from their size.
    """

    def __post_init__(self) -> None:
        self._check_model()
        if (self.epochs is None) == (self.steps is None):
            raise ValueError(f"give one of epochs and steps, not epochs={self.epochs} and steps={self.steps}")
        for name in ("epochs", "steps", "batch_size", "block_size"):
            if getattr(self, name) is not None or name == "batch_size":
                object.__setattr__(self, name, check_int(getattr(self, name), name))
        for name, what in _FUNCTIONS.items():
            if (value := getattr(self, name)) is not None and not callable(value):
                raise ValueError(f"{name} must be a function of the {what}, but is of type {type(value).__name__}")
        self._check_loss()
        if self.clip_norm is not None:
            if not (isinstance(self.clip_norm, Real) and float(self.clip_norm) > 0):
                raise ValueError(f"clip_norm must be a number above 0, not {self.clip_norm!r}")
            object.__setattr__(self, "clip_norm", float(self.clip_norm))
        self._check_recipe()
        if not isinstance(self.checkpoints, Iterable):
            raise ValueError(f"checkpoints must be a list of epochs or steps, not {self.checkpoints!r}")
        checkpoints = {check_int(count, "a checkpoint", least=0) for count in self.checkpoints}
        object.__setattr__(self, "checkpoints", tuple(sorted(checkpoints)))
        if not isinstance(self.drop_last, bool):
            raise ValueError(f"drop_last must be True or False, not {self.drop_last!r}")
        if not isinstance(self.stop, EarlyStopping | Interpolation | None):
            raise ValueError(f"stop must be bvd.EarlyStopping() or bvd.Interpolation(), not {self.stop!r}")
        check_choice(self.precision, "precision", ("float32", "tf32", "bfloat16"))
        if self.scheduler is not None:
            takes_steps(self.scheduler)  # refuses any other signature than the two
        if self.scheduler_step is not None:
            check_choice(self.scheduler_step, "scheduler_step", ("epoch", "step"))
        check_choice(self.engine, "engine", ENGINE_NAMES)

    def _check_model(self) -> None:
        rule = "model must be a function that returns a new module and needs no arguments, such as lambda: MyNet(64)"
        if isinstance(self.model, nn.Module) or not callable(self.model):
            raise ValueError(f"{rule}, not a {type(self.model).__name__}")
        try:  # a decorator may supply the arguments of the function that it wraps
            inspect.signature(self.model, follow_wrapped=False).bind()
        except TypeError as error:
            raise ValueError(f"{rule}, but calling it fails: {error}") from None
        except ValueError:  # an extension's function has no signature
            pass

    def _check_recipe(self) -> None:
        if isinstance(self.augment, list | tuple):
            object.__setattr__(self, "augment", tuple(self.augment) or None)
        parts = () if self.augment is None else self.augment if isinstance(self.augment, tuple) else (self.augment,)
        for part in parts:
            if isinstance(part, type) or not callable(part):
                advice = "; give that as mix=" if isinstance(part, Mixup) else ""
                raise ValueError(
                    f"augment must be bvd.CropFlip(), a function of a batch or a list of such, not {part!r}{advice}"
                )
        if type(self.mix) not in (Mixup, CutMix, type(None)):
            raise ValueError(f"mix must be bvd.Mixup(alpha) or bvd.CutMix(alpha), not {self.mix!r}")
        if self.ema is not None:
            object.__setattr__(self, "ema", check_positive(self.ema, "ema"))
            if self.ema >= 1:
                raise ValueError(f"ema must be a decay below 1, such as 0.999, not {self.ema:g}")

    def _check_loss(self) -> None:
        check_options(self.output, self.class_dim)
        if isinstance(self.loss, type):
            raise ValueError(f"loss must be a function or an instance, not the class {self.loss.__name__}")
        if self.loss is None or callable(self.loss):
            return
        check_choice(self.loss, "loss", tuple(dict.fromkeys(DEFAULT_LOSSES.values())))
        if self.output and self.loss not in (DEFAULT_LOSSES[self.output], *_OTHER_LOSSES.get(self.output, ())):
            raise ValueError(f"loss={self.loss!r} does not go with output={self.output!r}; leave loss out")

    def _fit(self, data: Data, sets: TrainingSets, context: FitContext) -> Fitted:
        if self.loss == "cross_entropy" and self.output != "probabilities":
            Head.of("logits", data)  # refuses a regression
        return train(self, data, sets, context)

    def _workload(self, data: Data, size: int, cuda: bool) -> Workload:
        """Estimate on the CPU if the model runs there, as this process's GPU need not be the one that trains."""
        try:
            return estimate_workload(self, data, size, CPU, cuda)
        except Exception:
            if not (cuda and torch.cuda.is_available()):
                raise
        return estimate_workload(self, data, size, resolve_device(None), cuda)

    def _identity(self, data: Data) -> dict[str, Any]:
        with seeds.fork_rng(CPU):
            module = ModelFactory(self, dataset_of(data.x, data._normalization), CPU).build(0)
        own = {name: value for name, value in super()._identity(data).items() if name not in _EXECUTION_OPTIONS}
        if self.steps and self.checkpoints:  # in another unit, so not to be taken for the same epochs
            own["checkpoints"] = {"steps": self.checkpoints}
        return own | {"batch_size": self.batch_size, "initial module": module}
