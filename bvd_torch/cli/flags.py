"""From the flags of ``bvd sweep`` to the model and ``setup``."""

from __future__ import annotations

import importlib.util
import inspect
import math
import sys
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .. import models
from ..data import Data
from ..learners import Net
from ..plans import Plan
from ..training import CropFlip, CutMix, Cutout, EarlyStopping, Interpolation, Mixup, WarmupCosine
from ..training.factory import floating_type
from ..training.heads import Head
from .data_flags import make_plan

_OPTIMIZERS = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}


def load_model(spec: str, data: Data, outputs: int) -> Callable[..., Callable[[], nn.Module]]:
    """Return a function from ``width`` and ``depth`` to a factory."""
    if spec == "mlp":
        return lambda width, depth: partial(models.mlp, data.inputs, [width] * depth, outputs)
    sizes = {"inputs": data.inputs, "outputs": outputs, "channels": data.x.shape[1] if data.x.ndim > 1 else 1}
    if spec in ("cnn", "resnet18"):
        if data.x.ndim != 4:
            raise ValueError(
                f"--model {spec} needs images (channels, height, width), but a row has shape {tuple(data.x.shape[1:])}"
            )
        return lambda width, depth: partial(getattr(models, spec), width, sizes["channels"], outputs)
    function = _import_function(spec)
    signature = inspect.signature(function)

    def factory(width: int, depth: int) -> Callable[[], nn.Module]:
        named = {name: value for name, value in (sizes | {"depth": depth}).items() if name in signature.parameters}
        try:
            signature.bind(width=width, **named)
        except TypeError as error:
            raise ValueError(f"{spec} must take width, and may take {', '.join(sizes)} and depth: {error}") from None
        return partial(function, width=width, **named)

    return factory


def _import_function(spec: str) -> Callable[..., nn.Module]:
    import cloudpickle

    file, _, name = spec.rpartition(":")
    path = Path(file).expanduser().absolute()
    # One name for every file, so that renaming the file is no change of model.
    found = importlib.util.spec_from_file_location("bvd_model", path)
    if found is None or found.loader is None:
        raise ValueError(f"--model must be mlp, cnn, resnet18 or FILE.py:FUNCTION, not {spec!r}")
    module = sys.modules[found.name] = importlib.util.module_from_spec(found)
    sys.path.insert(0, str(path.parent))
    found.loader.exec_module(module)
    cloudpickle.register_pickle_by_value(module)  # workers need not have the file
    if not callable(function := getattr(module, name, None)):
        raise ValueError(f"{path} has no function {name!r}")
    return function  # type: ignore[no-any-return]


def make_setup(arguments: Namespace, data: Data, fixed: dict[str, Any]) -> Callable[..., tuple[Net, Data, Plan]]:
    """Return the sweep's ``setup``. ``fixed`` has the numeric flags that are not axes."""
    output = arguments.output and arguments.output.replace("-", "_")
    head = Head.of(output, data)
    if {"--steps", "--epochs"} <= arguments.given:
        raise ValueError("give one of --epochs and --steps, not both")
    model_of = load_model(arguments.model, data, head.outputs)

    def setup(**point: Any) -> tuple[Net, Data, Plan]:
        values = Namespace(**fixed | point)
        model = model_of(values.width, values.depth)
        loss = arguments.train_loss and arguments.train_loss.replace("-", "_")
        if data.task == "regression" and data._is_plain and not head.is_binary and loss != "cross_entropy":
            centre, spread = _scale_of(data, head.name)
            model = partial(_in_units, model, centre, spread)
            if head.name == "values":
                loss = partial(_standard_loss, spread)
        if values.label_smoothing:
            if head.name != "logits" or loss == "squared" or values.label_smoothing > 1:
                raise ValueError("--label-smoothing must be at most 1, and applies to the cross-entropy of logits")
            loss = nn.CrossEntropyLoss(label_smoothing=values.label_smoothing)
        net = Net(
            model,
            epochs=None if values.steps else values.epochs,
            steps=values.steps,
            batch_size=values.batch_size,
            optimizer=_optimizer(arguments.optimizer, values),
            loss=loss,
            output=output,
            stop=_stopping_rule(arguments.stop, values),
            drop_last=arguments.drop_last,
            clip_norm=values.clip_norm,
            checkpoints=[count for count in arguments.checkpoints if count < (values.steps or values.epochs)],
            **_recipe(arguments, values),
            precision=arguments.precision,
            engine=arguments.engine,
            block_size=arguments.block_size,
        )
        return net, data, make_plan(arguments, values, len(data.y))

    return setup


def _recipe(arguments: Namespace, values: Namespace) -> dict[str, Any]:
    """Return the ingredients of training that the flags ask for. A 0 leaves one out, so that it can be an axis."""
    if values.mixup and values.cutmix:
        raise ValueError("give one of --mixup and --cutmix, not both")
    augment: list[Any] = [CropFlip()] * arguments.augment + ([Cutout(values.cutout)] if values.cutout else [])
    return {
        "augment": augment[0] if len(augment) == 1 else augment,
        "mix": Mixup(values.mixup) if values.mixup else CutMix(values.cutmix) if values.cutmix else None,
        "ema": values.ema or None,
        "scheduler": None if values.warmup is None else WarmupCosine(values.warmup),
    }


def _optimizer(name: str, values: Namespace) -> Callable[..., torch.optim.Optimizer]:
    settings = {"lr": (0.01 if name == "sgd" else 0.001) if values.lr is None else values.lr}
    if name == "sgd":
        settings["momentum"] = 0.9 if values.momentum is None else values.momentum
    elif values.momentum is not None:
        raise ValueError(f"--momentum applies to --optimizer sgd, not to {name}")
    if values.weight_decay is not None:
        settings["weight_decay"] = values.weight_decay
    return partial(_OPTIMIZERS[name], **settings)


def _stopping_rule(name: str | None, values: Namespace) -> EarlyStopping | Interpolation | None:
    given = {flag: value for flag in ("validation", "patience") if (value := getattr(values, flag)) is not None}
    if name == "early":
        return EarlyStopping(**given)
    if given:
        raise ValueError(f"--{next(iter(given))} applies only with --stop early")
    return None if name is None else Interpolation()


def _scale_of(data: Data, head: str) -> tuple[list[float], list[float]]:
    """Return the shift and the scale that take each output from about 0 ± 1 to the target's units."""
    values = data.y.reshape(len(data.y), -1).numpy().astype(float)
    centre = values.mean(0).tolist()
    spread = [std or 1.0 for std in values.std(0).tolist()]
    if head == "log_rate":
        return [math.log(mean or 1.0) for mean in centre], [1.0] * len(centre)
    if head == "gaussian":
        return centre + [2 * math.log(std) for std in spread], spread + [1.0] * len(spread)
    return centre, spread


def _in_units(model: Callable[[], nn.Module], centre: list[float], spread: list[float]) -> nn.Module:
    """Build a net that learns a standardised target, and a frozen layer that gives back the user's units."""
    net = model()
    units = nn.Linear(len(centre), len(centre), dtype=floating_type(net)).requires_grad_(False)
    units.weight.copy_(units.weight.new_tensor(spread).diag())
    units.bias.copy_(units.bias.new_tensor(centre))
    return nn.Sequential(net, nn.Flatten(), units) if _gives_rows(net) else nn.Sequential(net, _AsRows(), units)


def _gives_rows(net: nn.Module) -> bool:
    """Tell whether the net ends in a linear layer, and so needs no unknown one that would end its fast path."""
    return isinstance(net, nn.Sequential) and isinstance(net[-1], nn.Linear)


class _AsRows(nn.Module):
    def forward(self, outputs: Tensor) -> Tensor:
        return outputs.reshape(len(outputs), -1)


def _standard_loss(spread: list[float], outputs: Tensor, labels: Tensor) -> Tensor:
    errors = (outputs - labels).unbind(-1)
    return torch.stack([(error / scale).square().mean() for error, scale in zip(errors, spread, strict=True)]).sum()
