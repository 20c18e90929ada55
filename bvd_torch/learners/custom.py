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
from .._utils.arguments import check_int
from .._utils.calling import invoke
from ..data import Data
from ..data.features import Inputs, tensors_in
from ..data.lazy import LazyRows, example_of
from ..plans import TrainingSets
from ..results.external import check_options
from ..results.record import Fitted
from ..training import (
    CPU,
    DeviceDataset,
    FitContext,
    Forward,
    Head,
    Predictor,
    Workload,
    check_values,
    dataset_of,
    floating_type,
    isolated,
    predict_rows,
)
from .common import Learner

# The sum of each trainable tensor that a fit has returned, for as long as it lives.
_RETURNED = WeakIdKeyDictionary()


class MemberError(RuntimeError):
    """The user's code raised an error for one member, which is this one's ``__cause__``."""


@dataclass(frozen=True)
class Custom(Learner):
    """Trains each member by calling your own training code.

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
        check_options(self.output, self.class_dim)
        if not isinstance(self.label_key, str | None):
            raise ValueError(f"label_key must be text, such as 'labels', not {self.label_key!r}")

    def _fit(self, data: Data, sets: TrainingSets, context: FitContext) -> Fitted:
        Head.of(self.output, data)  # labels that do not suit it are refused before any training
        outputs: list[Tensor] = []
        errors = []
        modules = []
        for member in sets.split(1):
            (rows,) = member.rows
            with isolated(context.device, None), _blaming(member.numbers[0]):
                module = self._train(data, member, context.device)
                dtype = floating_type(module, _input_type(data))
                points = dataset_of(data.x_eval, data._normalization, data._sections)
                points = points.on(context.device, dtype, on_host=True)
                pool = dataset_of(data.x, data._normalization).on(context.device, dtype, on_host=True)
                if not outputs:
                    forward, output = self._read_meaning(module, data, pool, rows[: self.batch_size])
                at_points = predict_rows(module, forward, points, points.in_order(self.batch_size))
                at_rows = predict_rows(module, forward, pool, rows.split(self.batch_size))
            if self.output is None and not data.classes:
                _check_not_logits(at_rows, data)
            error, count = forward.head.errors(at_rows[None], forward.head.shape_labels(member.labels, at_rows.dtype))
            outputs.append(at_points)
            errors.append(error / count.clamp(min=1))
            parameters = _count_parameters(module)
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
            parameters=parameters,
            engine="custom",
            modules=tuple(modules) or None,
            _predict=predictor if modules else None,
            _class_dim=forward.class_dim,
        )

    def _train(self, data: Data, member: TrainingSets, device: torch.device) -> nn.Module:
        """Call ``fit`` on one member's training set, and return its model as a module on the device."""
        (seed,) = member.seeds
        dataset = MemberDataset(data, member.rows[0], member.labels[0], self.label_key)
        # As for a Net, so that a model that is built first starts from the same weights.
        seeds.seed_everything(seeds.derive(seed, "weights"), device)
        try:
            model = self.fit(dataset, seed % 2**31, device)  # other libraries take no larger seed
        except Exception as error:
            raise MemberError(f"member {member.numbers[0]}: fit raised {type(error).__name__}: {error}") from error
        module = model if isinstance(model, nn.Module) else BatchFunction(model)
        _check_weights_are_own(module)
        return module.to(device)

    def _read_meaning(self, module: nn.Module, data: Data, pool: DeviceDataset, rows: Tensor) -> tuple[Forward, str]:
        """Find how a trained model's outputs are laid out and what they are, from one batch of its rows."""
        with seeds.fork_rng(pool.device), torch.no_grad():
            output = invoke(module.eval(), pool.take(rows))
            forward = Forward.reading(output, len(rows), self.output, data, "float32", self.class_dim)
            return forward, check_values(
                forward.head,
                self.output is not None,
                forward.read(output, len(rows)),
                lambda: forward(module, pool.take(rows)),
                _parameters_of(module),
            )

    def _workload(self, data: Data, size: int, cuda: bool) -> Workload:
        """Ask a sweep to store each member as it ends, since nothing can be saved from within ``fit``."""
        return Workload(together=1, cost=1000 * size * data.inputs)

    def _settings(self) -> dict[str, Any]:
        return {name: value for name, value in super()._settings().items() if name != "label_key"}


@contextmanager
def _blaming(member: int) -> Iterator[None]:
    """Name the member on any error from using what ``fit`` returned."""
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
    """Wraps a function of a batch. The modules that it refers to follow this one's mode, but stay where they are."""

    def __init__(self, function: Any) -> None:
        if isinstance(function, type) or not callable(function):
            found = "nothing" if function is None else f"a {type(function).__name__}"
            if hasattr(function, "predict"):
                found += "; return its predict_proba or predict, or use bvd.Estimator"
            raise ValueError(f"fit must return the trained module, or a function of a batch, but returns {found}")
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
    """Find the modules that a function, a partial or a callable object names directly or holds in a list."""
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


def _parameters_of(module: nn.Module) -> list[nn.Parameter]:
    return list(nn.ModuleList(module.used if isinstance(module, BatchFunction) else [module]).parameters())


def _count_parameters(module: nn.Module) -> int:
    """Count the trainable parameters or, for a frozen copy such as a moving average, all."""
    parameters = _parameters_of(module)
    return sum(p.numel() for p in parameters if p.requires_grad) or sum(p.numel() for p in parameters)


def _check_weights_are_own(module: nn.Module) -> None:
    """Refuse weights that an earlier ``fit`` returned and that have been trained since."""
    for parameter in _parameters_of(module):
        if not parameter.requires_grad:
            continue
        total = parameter.detach().cpu().abs().nan_to_num().sum().item()
        if _RETURNED.setdefault(parameter, total) != total:
            raise ValueError(
                "members must not share trainable weights, but fit went on training those of an earlier member; "
                "build the model inside fit, or copy.deepcopy it"
            )


def _input_type(data: Data) -> torch.dtype:
    """Return the type of the data's floating inputs. Pixels get torch's default."""
    floating = (tensor.dtype for tensor in tensors_in(example_of(data.x)) if tensor.is_floating_point())
    return next(floating, torch.get_default_dtype())


class MemberDataset(Dataset[Any]):
    """Gives ``(input, label)`` on the host or, with a ``label_key``, one dict. Each item is a copy.

    As with a ``TensorDataset``, a slice gives a batch, so ``dataset[:]`` is the whole training set.
    ``rows`` are the member's rows of the pool, and ``targets`` its labels, with any noise.
    """

    def __init__(self, data: Data, rows: Tensor, labels: Tensor, label_key: str | None) -> None:
        dtype = _input_type(data)
        self.rows = rows.clone()
        self.targets = labels.to(dtype if labels.is_floating_point() else labels.dtype, copy=True)
        self._lazy_rows = data.x if isinstance(data.x, LazyRows) else None
        self._pool = dataset_of(data.x, data._normalization).on(CPU, dtype, on_host=True)
        self._label_key = label_key

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        rows = self.rows[index]
        if self._lazy_rows is None:
            x = self._pool.take(rows)
        else:  # unlike take, this leaves random transforms to the member's own generators
            batch, _ = self._lazy_rows.read(rows.flatten().tolist())
            x = self._pool.holding(batch).take(torch.arange(rows.numel(), device="cpu").view(rows.shape))
        label = self.targets[index].clone()
        if self._label_key is None:
            return x, label
        return (x if isinstance(x, dict) else {"x": x}) | {self._label_key: label}

    def __getitems__(self, positions: list[int]) -> list[Any]:
        """Return a batch's items at once, which is several times faster for a ``DataLoader``."""
        batch = self[torch.as_tensor(positions, device="cpu")]
        if self._label_key is not None:
            return _unbind(batch)
        return list(zip(_unbind(batch[0]), batch[1], strict=True))


def _unbind(batch: Inputs) -> list[Any]:
    if isinstance(batch, Tensor):
        return list(batch)
    return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]
