"""The learner for the user's own training function."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .._utils import seeds
from .._utils.arguments import check_choice, check_int
from .._utils.calling import invoke
from .._utils.choices import DEFAULT_LOSSES
from ..data import Data
from ..plans import TrainingSets
from ..training.device_dataset import DeviceDataset
from ..training.entry import isolated
from ..training.forward import Forward
from ..training.heads import Head
from ..training.lazy_dataset import dataset_of
from ..training.meaning import check_values
from ..training.prediction import Predictor, outputs_in_batches
from . import common
from .member_dataset import MemberDataset, input_type
from .protocol import FitContext, Fitted, Workload
from .trained_models import as_module, check_not_trained_on, count_parameters, floating_type_or, parameters_of


class MemberError(RuntimeError):
    """The user's code raised an error for one member, which is this one's ``__cause__``."""


@dataclass(frozen=True)
class Custom:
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
            modules=predictor.modules or None,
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
        """Nothing can be saved from within ``fit``, so a sweep stores each member as it ends."""
        return Workload(together=1, cost=1000 * size * data.inputs)

    def _identity(self, data: Data) -> dict[str, Any]:
        return common.chosen_fields(self)

    def _settings(self) -> dict[str, Any]:
        return {name: value for name, value in common.readable_fields(self).items() if name != "label_key"}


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
