"""Making each member's module, optimizer and scheduler from the user's functions."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .._utils import seeds, torch_compat
from .._utils.calling import invoke
from ..data.features import layout
from .config import TrainConfig
from .device_dataset import CPU, DeviceDataset


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    """Return parameters and buffers by name; a tied one appears once."""
    return dict(chain(module.named_parameters(), module.named_buffers()))


def floating_type(module: nn.Module, default: torch.dtype | None = None) -> torch.dtype:
    """Return the type of the first floating parameter, or else ``default``, or else torch's default."""
    return next((p.dtype for p in module.parameters() if p.is_floating_point()), default or torch.get_default_dtype())


class ModelFactory:
    """Calls the user's factory under each member's seed, and keeps the members apart.

    It reseeds the global generators, so use it within ``seeds.fork_rng``.
    """

    def __init__(self, config: TrainConfig, pool: DeviceDataset, device: torch.device) -> None:
        self._config = config
        self._pool = pool
        self._device = device
        self._storages: dict[int, weakref.ref[torch.UntypedStorage]] = {}
        # Never trained, moved or run: whatever a member has in common with it is the caller's own.
        self._reference = self._call(seeds.derive(0, "witness"))
        self._reference_layers = {id(layer) for layer in self._reference.modules()}
        self._reference_parameters = {id(p) for p in self._reference.parameters()}
        self._reference_memory = {_address(tensor) for tensor in tensors_of(self._reference).values()} - {0}
        self._claim(self._reference)

    def build(self, seed: int) -> nn.Module:
        """Build a member's module where the factory puts it, in training mode but for its frozen parts."""
        module = self._call(seeds.derive(seed, "weights"))
        if module is self._reference:
            raise ValueError(
                "model must return a new module on each call, but returned the same one twice; build "
                "it inside the function, or return copy.deepcopy(module)"
            )
        if shared := self._claim(module):
            raise ValueError(
                f"members must not share trainable weights, but two calls of model share {shared[0]!r}; "
                "build that layer inside the function, or copy.deepcopy it"
            )
        self._copy_what_is_shared(module)
        resting = _frozen_in_evaluation_mode(module)
        if any(nn.parameter.is_lazy(tensor) for tensor in tensors_of(module).values()):
            try_rows(module, self._pool)  # lazy layers draw their weights now, under the member's seed
        if not any(p.requires_grad for p in module.parameters()):
            raise ValueError(f"the model must have trainable parameters, but this {type(module).__name__} has none")
        start_training(module, resting)
        return module

    def starts_equal(self, module: nn.Module) -> bool:
        """Tell whether a module just built has the weights of one built under another seed."""
        ours = list(module.parameters())
        theirs = list(self._reference.parameters())
        return len(ours) == len(theirs) and all(
            not nn.parameter.is_lazy(b) and torch.equal(a.to(b.device), b) for a, b in zip(ours, theirs, strict=True)
        )

    def _call(self, seed: int) -> nn.Module:
        seeds.seed_everything(seed, self._device)
        module = self._config.model()
        if not isinstance(module, nn.Module):
            raise ValueError(f"model must return a torch.nn.Module, but returns {type(module).__name__}")
        return module

    def _claim(self, module: nn.Module) -> list[str]:
        """Note the module's trainable memory, and name the parameters that lie in another's."""
        storages = {
            name: p.untyped_storage()
            for name, p in module.named_parameters()
            if p.requires_grad and not nn.parameter.is_lazy(p) and p.numel()
        }
        shared = [name for name, s in storages.items() if self._storages.get(s.data_ptr(), lambda: None)() is not None]
        self._storages |= {storage.data_ptr(): weakref.ref(storage) for storage in storages.values()}
        theirs = self._reference_parameters if module is not self._reference else ()
        return shared or [name for name, p in module.named_parameters() if p.requires_grad and id(p) in theirs]

    def _copy_what_is_shared(self, module: nn.Module) -> None:
        """Copy frozen layers and buffers that are shared, as training would move them and change their statistics."""
        copies: dict[int, object] = {}

        def visit(parent: nn.Module) -> None:
            for holder in torch_compat.tensor_slots(parent):
                for name, tensor in list(holder.items()):
                    if tensor is not None and _address(tensor) in self._reference_memory:
                        holder[name] = copy.deepcopy(tensor, copies)
            for name, child in list(torch_compat.child_slots(parent).items()):
                if id(child) in self._reference_layers:
                    torch_compat.child_slots(parent)[name] = copy.deepcopy(child, copies)
                elif child is not None:
                    visit(child)

        visit(module)


def _frozen_in_evaluation_mode(module: nn.Module) -> list[nn.Module]:
    """Return the layers that the factory put in evaluation mode and that have nothing to train.

    A pretrained model may merely arrive in that mode. Its dropout is then meant to train, unless it lies in a part
    whose weights are all frozen.
    """
    evaluating = {layer: list(layer.parameters()) for layer in module.modules() if not layer.training}
    frozen = [layer for layer, weights in evaluating.items() if not any(p.requires_grad for p in weights)]
    arrived = len(frozen) < len(evaluating)
    return [
        part for layer in frozen if evaluating[layer] or not arrived for part in layer.modules() if part in evaluating
    ]


def start_training(module: nn.Module, resting: Iterable[nn.Module]) -> None:
    """Put a module in training mode, but for the ``resting`` layers."""
    module.train()
    for layer in resting:
        layer.training = False


@contextmanager
def evaluation_mode(module: nn.Module) -> Iterator[None]:
    """Predict without gradients, and then go back to training. Layers that were not training stay so."""
    resting = [layer for layer in module.modules() if not layer.training] if module.training else []
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        start_training(module, resting)


def _address(tensor: Tensor) -> int:
    """Return where a tensor's memory begins, or 0 if it is lazy or sparse."""
    dense = not nn.parameter.is_lazy(tensor) and tensor.layout == torch.strided
    return tensor.untyped_storage().data_ptr() if dense else 0


def try_rows(module: nn.Module, pool: DeviceDataset) -> tuple[object, int]:
    """Return the module's output, in evaluation mode, for a few rows of the pool; and how many."""
    device = next((p.device for p in module.parameters()), CPU)
    rows = torch.arange(3, device="cpu") % len(pool)
    batch = pool.sample(rows, device, floating_type(module))
    module.eval()
    try:
        with torch.no_grad():
            return invoke(module, batch), len(rows)
    except (RuntimeError, IndexError, TypeError) as error:
        hint = "; integer inputs are token ids, so make x floating if it holds numbers" if pool.has_ids else ""
        raise ValueError(f"the model cannot take a batch of the data, {layout(batch)}: {error}{hint}") from error


@dataclass(frozen=True)
class MemberState:
    """A module with its own optimizer and scheduler."""

    module: nn.Module
    optimizer: Optimizer
    scheduler: LRScheduler | None

    def parameters(self) -> Iterator[Tensor]:
        """Yield the parameters that the optimizer updates."""
        return (p for group in self.optimizer.param_groups for p in group["params"])

    def clip_gradients(self, max_norm: float | None) -> None:
        if max_norm is not None:
            nn.utils.clip_grad_norm_(self.parameters(), max_norm)


def configure_optimizers(config: TrainConfig, module: nn.Module, seed: int, device: torch.device) -> MemberState:
    """Build a module's optimizer and scheduler by the user's functions, under the member's seed."""
    seeds.seed_everything(seeds.derive(seed, "optimizer"), device)
    groups = list(module.parameters() if config.param_groups is None else config.param_groups(module))
    optimizer = (config.optimizer or torch.optim.Adam)(groups)
    if not isinstance(optimizer, Optimizer):
        raise ValueError(f"optimizer must return a torch.optim.Optimizer, but returns {type(optimizer).__name__}")
    own = {id(p) for p in module.parameters()}
    if any(id(p) not in own for group in optimizer.param_groups for p in group["params"]):
        raise ValueError(
            "optimizer must be built on the parameters it is given, but holds one that is not the member's"
        )
    if config.scheduler is None:
        return MemberState(module, optimizer, None)
    scheduler = config.scheduler(optimizer)
    if not callable(getattr(scheduler, "step", None)):
        raise ValueError(f"scheduler must return an LRScheduler, but returns {type(scheduler).__name__}")
    if getattr(scheduler, "optimizer", optimizer) is not optimizer:
        raise ValueError("scheduler must be built on the optimizer it is given, but holds another")
    return MemberState(module, optimizer, scheduler)
