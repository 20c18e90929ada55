"""From the flags of ``bvd sweep`` to the data, the model and ``setup``."""

from __future__ import annotations

import importlib.util
import inspect
import math
import sys
import warnings
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .. import datasets, models
from ..data import Data
from ..data.io.arrays import read_arrays, read_npz
from ..learners import Net
from ..plans import Bootstrap, Disjoint, Fixed, Indices, Plan, Subsample
from ..training import CropFlip, CutMix, Cutout, EarlyStopping, Head, Interpolation, Mixup, WarmupCosine, floating_type

_GENERATED = ("digits", "mnist1d")
_DOWNLOADED = ("mnist", "fashion_mnist", "cifar10", "cifar100")
# The flags that go to the loader of each kind of --data.
_OF_ARRAYS = ("pool", "task", "clusters", "out_of_bag")
_OF_OPENML = (*_OF_ARRAYS, "target", "nominal", "numeric", "drop", "keep", "drop_unlabelled", "totals")
_OF_TABLES = (*_OF_OPENML, "missing", "header", "separator", "decimal", "encoding", "sheet")
_OPTIMIZERS = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}
_PLANS: dict[str, Callable[..., Plan]] = {"subsample": Subsample, "disjoint": Disjoint, "bootstrap": Bootstrap}


def load_data(arguments: Namespace) -> Data:
    """Load ``--data`` with its ``--eval-set`` files, and refuse the flags that are for another kind of data."""
    load, takes = _find_loader(arguments.data)
    options = {flag: value for flag in _OF_TABLES if (value := getattr(arguments, flag)) is not None}
    if stray := [flag for flag in options if flag not in takes]:
        raise ValueError(f"--{stray[0].replace('_', '-')} does not apply to --data {arguments.data}")
    if "root" in takes:
        options["root"] = arguments.root.expanduser()
    elif "--root" in arguments.given:
        warnings.warn(f"--root has no effect, as --data {arguments.data} is not downloaded", stacklevel=1)
    eval_files = {}
    for text in arguments.eval_set:
        name, _, file = text.partition("=")
        if not file or name in eval_files:
            raise ValueError(f"--eval-set must be NAME=FILE, with a name of its own, not {text!r}")
        eval_files[name] = Path(file).expanduser()
    if "eval_sets" in takes:
        return load(**options, eval_sets=eval_files)
    data = load(**options)
    if eval_files and data.columns is not None:
        raise ValueError(f"--eval-set does not apply to --data {arguments.data}; give its ARFF file as --data")
    return data.with_eval_sets({name: _read_eval_arrays(file) for name, file in eval_files.items()})


def _find_loader(source: str) -> tuple[Callable[..., Data], tuple[str, ...]]:
    """Return the function that loads ``--data``, and the keyword arguments that it takes."""
    name = source.lower().replace("-", "_")
    if name in _GENERATED:
        return getattr(datasets, name), ("pool",)
    if name in _DOWNLOADED:
        return getattr(datasets, name), ("root",)
    if name.startswith("openml:") and name[7:].isdigit():
        return partial(datasets.openml, int(name[7:])), (*_OF_OPENML, "root")
    path = Path(source).expanduser()
    if not path.is_file():
        known = ", ".join([*_GENERATED, *_DOWNLOADED, "openml:ID"]).replace("_", "-")
        raise ValueError(f"--data must be one of {known} or a file, but there is no file {path}")
    if path.suffix.lower() == ".npz":
        return partial(datasets.npz, path), _OF_ARRAYS
    return partial(datasets.table, path), (*_OF_TABLES, "eval_sets")


def _read_eval_arrays(path: Path) -> list[Any]:
    arrays = read_npz(path, ["x", "y"], ["x", "y", "clusters"])
    return [arrays[name] for name in ("x", "y", "clusters") if name in arrays]


def load_model(spec: str) -> Callable[..., nn.Module]:
    """Return the function that ``--model`` names."""
    import cloudpickle

    if spec in models.__all__:
        return getattr(models, spec)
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
    return function


def make_setup(
    arguments: Namespace, data: Data, model: Callable[..., nn.Module]
) -> Callable[..., tuple[Net, Data, Plan]]:
    """Return the sweep's ``setup``, which reads each flag that is an axis from the grid point."""

    def setup(**point: Any) -> tuple[Net, Data, Plan]:
        flags = Namespace(**vars(arguments) | point)
        net = _make_net(flags, data, model)
        plan = _make_plan(flags, len(data.y))
        if plan.members < 2:
            flag = "--members" if flags.indices is None else "the members of --indices"
            raise ValueError(f"{flag} must be at least 2 to tell bias from variance, not {plan.members}")
        return net, data, plan

    return setup


def _make_plan(flags: Namespace, pool: int) -> Plan:
    if flags.indices is not None:
        if flags.indices.suffix.lower() != ".npy":
            raise ValueError(f"--indices must be a .npy file of row numbers (members, size), not {flags.indices}")
        return Indices(read_arrays(flags.indices.expanduser())[""], label_noise=flags.label_noise)
    if flags.plan == "fixed":
        return Fixed(flags.members, label_noise=flags.label_noise)
    size = flags.size
    if size and size > pool and flags.plan != "bootstrap":
        raise ValueError(f"--size must not exceed the pool of {pool} rows, but is {size}")
    if size and 2 * size > pool and "--plan" not in flags.given:
        raise ValueError(
            f"--size {size} is above half the pool of {pool} rows, so members would share rows and their variance "
            f"would come out too low. Use at most {pool // 2}, or pass --plan subsample for the terms given this pool"
        )
    if flags.plan == "subsample":
        size = size or max(1, pool // 2)
    return _PLANS[flags.plan](flags.members, size, label_noise=flags.label_noise, stratify=flags.stratify)


def _make_net(flags: Namespace, data: Data, model: Callable[..., nn.Module]) -> Net:
    """Make the learner. A 0 leaves an ingredient of the recipe out, so that it can be an axis."""
    output = flags.output and flags.output.replace("-", "_")
    loss = flags.train_loss and flags.train_loss.replace("-", "_")
    head = Head.of(output, data)
    factory = _make_factory(flags, data, model, head.outputs)
    if data.task == "regression" and data._is_plain and not head.is_binary and loss != "cross_entropy":
        centre, spread = _scale_of(data, head.name)
        factory = partial(_in_units, factory, centre, spread)
        if head.name == "values":
            loss = partial(_standard_loss, spread)
    if flags.label_smoothing:
        if flags.label_smoothing > 1:
            raise ValueError(f"--label-smoothing must be at most 1, not {flags.label_smoothing}")
        if head.name != "logits" or loss == "squared":
            other = "--train-loss squared" if loss == "squared" else f"a model that outputs {head.name}"
            raise ValueError(f"--label-smoothing applies to the cross-entropy of logits, not to {other}")
        loss = nn.CrossEntropyLoss(label_smoothing=flags.label_smoothing)
    if flags.mixup and flags.cutmix:
        raise ValueError("give one of --mixup and --cutmix, not both")
    augment: list[Any] = [CropFlip()] * flags.augment + ([Cutout(flags.cutout)] if flags.cutout else [])
    stopping = {name: value for name in ("validation", "patience") if (value := getattr(flags, name)) is not None}
    return Net(
        factory,
        epochs=None if flags.steps else flags.epochs,
        steps=flags.steps,
        batch_size=flags.batch_size,
        drop_last=flags.drop_last,
        optimizer=_make_optimizer(flags),
        scheduler=None if flags.warmup is None else WarmupCosine(flags.warmup),
        output=output,
        loss=loss,
        clip_norm=flags.clip_norm,
        augment=augment[0] if len(augment) == 1 else augment,
        mix=Mixup(flags.mixup) if flags.mixup else CutMix(flags.cutmix) if flags.cutmix else None,
        ema=flags.ema or None,
        checkpoints=[count for count in flags.checkpoints if count < (flags.steps or flags.epochs)],
        stop=EarlyStopping(**stopping) if flags.stop == "early" else Interpolation() if flags.stop else None,
        precision=flags.precision,
        engine=flags.engine,
        block_size=flags.block_size,
    )


def _make_factory(
    flags: Namespace, data: Data, model: Callable[..., nn.Module], outputs: int
) -> Callable[[], nn.Module]:
    """Give the function of ``--model`` its sizes."""
    if flags.model == "mlp":
        return partial(model, data.inputs, [flags.width] * flags.depth, outputs)
    channels = data.x.shape[1] if data.x.ndim > 1 else 1
    if flags.model in models.__all__:
        if data.x.ndim != 4:
            shape = tuple(data.x.shape[1:])
            raise ValueError(
                f"--model {flags.model} needs images (channels, height, width), but a row has shape {shape}"
            )
        return partial(model, flags.width, channels, outputs)
    signature = inspect.signature(model)
    sizes = {"inputs": data.inputs, "outputs": outputs, "channels": channels, "depth": flags.depth}
    named = {name: size for name, size in sizes.items() if name in signature.parameters}
    try:
        signature.bind(width=flags.width, **named)
    except TypeError as error:
        raise ValueError(f"{flags.model} must take width, and may take any of {', '.join(sizes)}: {error}") from None
    return partial(model, width=flags.width, **named)


def _make_optimizer(flags: Namespace) -> Callable[..., torch.optim.Optimizer]:
    defaults = {"lr": 0.01, "momentum": 0.9} if flags.optimizer == "sgd" else {"lr": 0.001}
    given = {name: value for name in ("lr", "momentum", "weight_decay") if (value := getattr(flags, name)) is not None}
    return partial(_OPTIMIZERS[flags.optimizer], **defaults | given)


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


# Stored sweeps know the next three by their module and name, so moving or renaming one makes another experiment.
# Stored fingerprints name this function and the two definitions below, so renaming one stops old sweeps from resuming.
def _in_units(model: Callable[[], nn.Module], centre: list[float], spread: list[float]) -> nn.Module:
    """Build a net that learns a standardised target, and a frozen layer that gives back the user's units."""
    net = model()
    units = nn.Linear(len(centre), len(centre), dtype=floating_type(net)).requires_grad_(False)
    units.weight.copy_(units.weight.new_tensor(spread).diag())
    units.bias.copy_(units.bias.new_tensor(centre))
    # After a linear layer, the outputs are rows already, and a layer of torch's own keeps the fast engines.
    ends_in_linear = isinstance(net, nn.Sequential) and isinstance(net[-1], nn.Linear)
    return nn.Sequential(net, nn.Flatten() if ends_in_linear else _AsRows(), units)


class _AsRows(nn.Module):
    def forward(self, outputs: Tensor) -> Tensor:
        return outputs.reshape(len(outputs), -1)


def _standard_loss(spread: list[float], outputs: Tensor, labels: Tensor) -> Tensor:
    """Return the squared loss of the standardised target."""
    errors = (outputs - labels).unbind(-1)
    return torch.stack([(error / scale).square().mean() for error, scale in zip(errors, spread, strict=True)]).sum()
