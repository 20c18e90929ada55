"""The learner for the user's own training function: the dataset that it is given, and the model that it returns."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset
from torch.utils.weak import WeakIdKeyDictionary

from .._utils import seeds
from .._utils.arguments import check_choice, check_int
from .._utils.calling import invoke
from .._utils.choices import DEFAULT_LOSSES
from ..data import Data
from ..data.features import Inputs, map_inputs, tensors_in
from ..data.lazy import LazyRows, example_of
from ..plans import TrainingSets
from ..training import FitContext, Fitted, Workload
from ..training.device_dataset import CPU, DeviceDataset
from ..training.entry import isolated
from ..training.evaluation import Predictor, outputs_in_batches
from ..training.forward import Forward
from ..training.heads import Head
from ..training.lazy_dataset import dataset_of
from ..training.meaning import check_values
from . import common
from .common import Learner

# The sum of each trainable tensor that a fit has returned, for as long as it lives.
_RETURNED = WeakIdKeyDictionary()


class MemberError(RuntimeError):
    """The user's code raised an error for one member, which is this one's ``__cause__``."""


@dataclass(frozen=True)
class Custom(Learner):
    """Your own training code, called once for each member.

    Args:
        fit: ``fit(dataset, seed, device)`` trains a new model and returns it, as a module or as a function of a
            batch of inputs. ``dataset`` is a torch ``Dataset`` of the member's ``(input, label)`` pairs, normalised
            and with any label noise. The global generators of torch, NumPy and Python are seeded for the member.
        output, class_dim: what the model's outputs mean, and their axis for dense targets, as for ``Net``.
        batch_size: rows at a time when the library predicts with the model.
        label_key: make each item one dict, with the label under this key, as the Hugging Face ``Trainer`` needs
            with ``"labels"``. Inputs that are no dict go under ``"x"``.
    """

    fit: Callable[[Any, int, torch.device], Any]
    _: KW_ONLY
    output: str | None = None
    batch_size: int = 256
    class_dim: int | None = None
    label_key: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.fit, nn.Module) or not callable(self.fit):
            raise ValueError(f"fit must be a function fit(dataset, seed, device), not a {type(self.fit).__name__}")
        try:
            inspect.signature(self.fit).bind(None, None, None)
        except TypeError as error:
            raise ValueError(f"fit must take the three arguments (dataset, seed, device): {error}") from None
        object.__setattr__(self, "batch_size", check_int(self.batch_size, "batch_size"))
        if self.output is not None:
            check_choice(self.output, "output", tuple(DEFAULT_LOSSES))
        common.check_class_dim(self.class_dim)
        if not isinstance(self.label_key, str | None):
            raise ValueError(f"label_key must be text, such as 'labels', not {self.label_key!r}")

    def _fit(self, data: Data, sets: TrainingSets, context: FitContext) -> Fitted:
        Head.of(self.output, data)  # labels that do not suit it are refused before any training
        outputs = []
        errors = []
        modules = []
        for place, member in enumerate(sets.numbers):
            with isolated(context.device, None), _blaming(member):
                module = self._train(data, sets, place, context.device)
                dtype = floating_type_or(module, input_type(data))
                points = dataset_of(data.x_eval, data._normalization, data._sections)
                points = points.on(context.device, dtype, on_host=True)
                pool = dataset_of(data.x, data._normalization).on(context.device, dtype, on_host=True)
                if not place:
                    with seeds.fork_rng(context.device):
                        forward, output = self._read_meaning(module, data, pool, sets.rows[place])
                    head = forward.head
                own_rows = iter(sets.rows[place].split(self.batch_size))
                outputs.append(
                    torch.cat([*outputs_in_batches(module, forward, points, points.in_order(self.batch_size))])
                )
                seen = torch.cat([*outputs_in_batches(module, forward, pool, own_rows)])
            if self.output is None and not data.classes:
                _check_not_logits(seen, data)
            error, count = head.errors(seen[None], head.shape_labels(sets.labels[place, None], seen.dtype))
            errors.append(error / count.clamp(min=1))
            parameters = count_parameters(module)
            if context.keep_modules:
                modules.append(module.cpu())
            del module  # so that two are never on the device at once
            context.advance(1 / len(sets.rows))
        predictor = Predictor(
            modules=tuple(modules),
            forward=forward,
            normalization=data._normalization,
            batch_size=self.batch_size,
            device=context.device,
            dtype=dtype,
        )
        return Fitted(
            outputs=torch.stack(outputs),
            train_error=torch.cat(errors),
            output=output,
            class_dim=forward.class_dim,
            parameters=parameters,
            engine="custom",
            modules=tuple(modules) or None,
            predict=predictor if modules else None,
        )

    @torch.no_grad()
    def _read_meaning(self, module: nn.Module, data: Data, pool: DeviceDataset, rows: Tensor) -> tuple[Forward, str]:
        """Find how a trained model's outputs are laid out and what they are, from one batch of its rows."""
        rows = rows[: self.batch_size]
        output = invoke(module.eval(), pool.take(rows))
        forward = Forward.reading(output, len(rows), self.output, data, "float32", self.class_dim)
        meaning = check_values(
            forward.head,
            self.output is not None,
            forward.read(output, len(rows)),
            lambda: forward(module, pool.take(rows)),
            parameters_of(module),
        )
        return forward, meaning

    def _train(self, data: Data, sets: TrainingSets, place: int, device: torch.device) -> nn.Module:
        dataset = MemberDataset(data, sets.rows[place], sets.labels[place], self.label_key)
        # As for a Net, so that a model that is built first starts from the same weights.
        seeds.seed_everything(seeds.derive(sets.seeds[place], "weights"), device)
        try:
            model = self.fit(dataset, sets.seeds[place] % 2**31, device)  # other libraries take no larger seed
        except Exception as error:
            raise MemberError(f"member {sets.numbers[place]}: fit raised {type(error).__name__}: {error}") from error
        module = as_module(model)
        check_not_trained_on(module)
        return module.to(device)

    def _workload(self, data: Data, size: int, cuda: bool) -> Workload:
        """Ask a sweep to store each member as it ends, since nothing can be saved from within ``fit``."""
        return Workload(together=1, cost=1000 * size * data.inputs)

    def _settings(self) -> dict[str, Any]:
        return {name: value for name, value in super()._settings().items() if name != "label_key"}


@contextmanager
def _blaming(member: int) -> Iterator[None]:
    try:
        yield
    except MemberError:
        raise
    except Exception as error:
        error.add_note(f"in what fit returned for member {member}")
        raise


def _check_not_logits(outputs: Tensor, data: Data) -> None:
    if ((data.y == 0) | (data.y == 1)).all() and (outputs.min() < -1 or outputs.max() > 2):
        raise ValueError(
            f"the labels are 0 and 1, but the outputs of what fit returned lie from {outputs.min():.3g} to "
            f"{outputs.max():.3g}, as logits do; give Custom output='binary_logits', or output='values' if they "
            "are predicted values"
        )


class BatchFunction(nn.Module):
    """A function of a batch. The modules that it refers to follow this one's mode, but stay where they are."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        super().__init__()
        self.function = function
        self.used = tuple(_modules_used_by(function))

    def train(self, mode: bool = True) -> BatchFunction:
        for module in self.used:
            module.train(mode)
        return super().train(mode)

    def forward(self, batch: Any, /) -> Any:
        outputs = self.function(batch)
        return torch.tensor(outputs, device="cpu") if isinstance(outputs, np.ndarray) else outputs


def _modules_used_by(function: Any) -> list[nn.Module]:
    values: list[Any] = []
    if isinstance(function, partial):
        values = [function.func, *function.args, *function.keywords.values(), *_modules_used_by(function.func)]
    elif inspect.isfunction(function):
        referred = inspect.getclosurevars(function)
        values = [*referred.nonlocals.values(), *referred.globals.values(), *(function.__defaults__ or ())]
    else:  # a method, or an object that can be called
        owner = getattr(function, "__self__", function)
        values = [owner, *getattr(owner, "__dict__", {}).values()]
    values += [item for value in values if isinstance(value, list | tuple) for item in value]
    return [value for value in values if isinstance(value, nn.Module)]


def as_module(model: Any) -> nn.Module:
    if isinstance(model, nn.Module):
        return model
    if isinstance(model, type) or not callable(model):
        found = "nothing" if model is None else f"a {type(model).__name__}"
        advice = "; return its predict_proba or predict, or use bvd.Estimator" if hasattr(model, "predict") else ""
        raise ValueError(f"fit must return the trained module, or a function of a batch, but returns {found}{advice}")
    return BatchFunction(model)


def parameters_of(module: nn.Module) -> list[nn.Parameter]:
    return list(nn.ModuleList(module.used if isinstance(module, BatchFunction) else [module]).parameters())


def count_parameters(module: nn.Module) -> int:
    """Count the trainable parameters or, for a frozen copy such as a moving average, all."""
    parameters = parameters_of(module)
    return sum(p.numel() for p in parameters if p.requires_grad) or sum(p.numel() for p in parameters)


def floating_type_or(module: nn.Module, default: torch.dtype) -> torch.dtype:
    return next((p.dtype for p in module.parameters() if p.is_floating_point()), default)


def check_not_trained_on(module: nn.Module) -> None:
    """Refuse weights that an earlier ``fit`` returned and that have been trained since."""
    for parameter in parameters_of(module):
        if not parameter.requires_grad:
            continue
        total = parameter.detach().cpu().abs().nan_to_num().sum().item()
        if _RETURNED.setdefault(parameter, total) != total:
            raise ValueError(
                "members must not share trainable weights, but fit went on training those of an earlier member; "
                "build the model inside fit, or copy.deepcopy it"
            )


def input_type(data: Data) -> torch.dtype:
    """Return the type of the data's floating inputs. Pixels get torch's default."""
    floating = (tensor.dtype for tensor in tensors_in(example_of(data.x)) if tensor.is_floating_point())
    return next(floating, torch.get_default_dtype())


class MemberDataset(Dataset[Any]):
    """Gives ``(input, label)`` on the host or, with a ``label_key``, one dict. Each item is a copy.

    As of a ``TensorDataset``, a slice gives a batch, so ``dataset[:]`` is the whole training set.
    ``rows`` are the member's rows of the pool, and ``targets`` its labels, with any noise.
    """

    def __init__(self, data: Data, rows: Tensor, labels: Tensor, label_key: str | None) -> None:
        dtype = input_type(data)
        self.rows = rows.clone()
        self.targets = labels.to(dtype if labels.is_floating_point() else labels.dtype, copy=True)
        self._x = data.x
        self._label_key = label_key
        # It is given the rows that are asked for, to cast and normalise them.
        example = map_inputs(lambda tensor: tensor[:1], example_of(data.x))
        self._preparation = DeviceDataset(example, data._normalization).on(CPU, dtype)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        rows = self.rows[index]
        if isinstance(self._x, LazyRows):
            batch, _ = self._x.read(rows.flatten().tolist())
        else:
            batch = map_inputs(lambda tensor: tensor[rows.flatten()].cpu(), self._x)
        x = self._preparation.holding(batch).take(torch.arange(rows.numel(), device="cpu").view(rows.shape))
        return self._item(x, self.targets[index].clone())

    def __getitems__(self, positions: list[int]) -> list[Any]:
        """Return a batch's items at once, which is several times faster for a ``DataLoader``."""
        batch = self[torch.as_tensor(positions, device="cpu")]
        if self._label_key is not None:
            return _unbind(batch)
        return list(zip(_unbind(batch[0]), batch[1], strict=True))

    def _item(self, x: Inputs, label: Tensor) -> Any:
        if self._label_key is None:
            return x, label
        return (x if isinstance(x, dict) else {"x": x}) | {self._label_key: label}


def _unbind(batch: Inputs) -> list[Any]:
    if isinstance(batch, Tensor):
        return list(batch)
    return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]
