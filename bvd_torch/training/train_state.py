"""Everything that a block's steps change: saving it, and loading it into a block that was just built."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._utils import seeds, torch_compat
from ..identity import MutationWatch, Parts, first_difference, parts
from ..identity.walker import item_name
from .device_dataset import wait
from .fit import Snapshot, can_pack
from .job import Job


class NotResumable(Exception):
    """Training changes something that a snapshot cannot hold."""


class TrainState:
    """Saves ``tensors``, the random generators, and those plain attributes of ``holders`` that have changed.

    Holders are modules, optimizers, schedulers, callable objects and dicts. A change to anything else that they or
    the user's functions can reach, such as a variable in a hook's closure, is noticed and makes the state unusable.
    """

    def __init__(
        self,
        *,
        job: Job,
        tensors: Callable[[], dict[str, Tensor]],
        holders: Sequence[Any],
        generators: Sequence[torch.Generator] = (),
    ) -> None:
        self._device = job.device
        self._tensors = tensors
        self._holders = [holder for holder in holders if holder is not None]
        self._generators = [torch.default_generator, *seeds.host_generators(), *generators]
        if job.device.type == "cuda":
            self._generators.append(torch.cuda.default_generators[job.device.index])
        if job.resumable:
            self._roots = [*(("", holder) for holder in self._holders), *job.config.functions()]
            self._initial = [
                {key: (value, Snapshot.of(value).unpack(job.device)) for key, value in _plain(held)}
                for held in self._dicts()
            ]
            self._watch_the_rest()

    def state_dict(self) -> dict[str, Any]:
        """Return what has changed, or nothing if some of that cannot be saved."""
        wait(self._device)
        dicts = list(self._dicts())
        self._find_saved()
        states = [self._state_of(optimizer) for optimizer in self._optimizers()]
        if len(dicts) != len(self._initial) or not can_pack(states) or self._watch.first_change() is not None:
            return {}
        return {
            "tensors": {name: (t.data, t.requires_grad) for name, t in self._tensors().items() if can_pack(t.data)},
            "optimizers": states,
            # An optimizer may add gradients up over several steps.
            "gradients": [p.grad if can_pack(p.grad) else None for p in self._optimized()],
            "changes": [_changes(held, initial) for held, initial in zip(dicts, self._initial, strict=True)],
            "draws": [seeds.get_state(generator) for generator in self._generators],
        }

    @torch.no_grad()
    def load_state_dict(self, saved: dict[str, Any]) -> None:
        tensors = {name: tensor for name, tensor in self._tensors().items() if can_pack(tensor.data)}
        shapes = {name: values.shape for name, (values, _) in saved.get("tensors", {}).items()}
        dicts = list(self._dicts())
        if shapes != {name: tensor.shape for name, tensor in tensors.items()} or len(saved["changes"]) != len(dicts):
            raise NotResumable
        for name, (values, trainable) in saved["tensors"].items():
            tensors[name].copy_(values)
            if isinstance(tensors[name], nn.Parameter):
                tensors[name].requires_grad_(trainable)
        for parameter, gradient in zip(self._optimized(), saved["gradients"], strict=True):
            parameter.grad = gradient
        for optimizer, state in zip(self._optimizers(), saved["optimizers"], strict=True):
            parameters = _parameters(optimizer)
            optimizer.state.clear()
            optimizer.state.update({parameters[key] if type(key) is int else key[0]: v for key, v in state.items()})
        for held, changes in zip(dicts, saved["changes"], strict=True):
            _apply(held, changes)
        for generator, state in zip(self._generators, saved["draws"], strict=True):
            seeds.set_state(generator, state)
        self._watch_the_rest()
        wait(self._device)

    def _objects(self) -> Iterator[Any]:
        """Yield the holders, their layers and their inner schedulers."""
        waiting = list(self._holders)
        while waiting:
            yield (holder := waiting.pop(0))
            waiting += holder.children() if isinstance(holder, nn.Module) else torch_compat.inner_schedulers(holder)

    def _optimizers(self) -> list[Optimizer]:
        return [holder for holder in self._objects() if isinstance(holder, Optimizer)]

    def _optimized(self) -> list[Tensor]:
        return [parameter for optimizer in self._optimizers() for parameter in _parameters(optimizer)]

    @staticmethod
    def _state_of(optimizer: Optimizer) -> dict[Any, Any]:
        """Key an optimizer's state by each parameter's position. Any other key is wrapped in a tuple."""
        positions = {id(parameter): position for position, parameter in enumerate(_parameters(optimizer))}
        return {positions.get(id(key), (key,)): state for key, state in optimizer.state.items()}

    def _dicts(self) -> Iterator[dict[Any, Any]]:
        """Yield the dicts whose plain entries are saved: attributes, and optimizers' groups."""
        for holder in self._objects():
            yield holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
            yield from holder.param_groups if isinstance(holder, Optimizer) else ()

    def _find_saved(self) -> None:
        self._saved_dicts = {id(held): held for held in self._dicts()}
        modules = [holder for holder in self._objects() if isinstance(holder, nn.Module)]
        self._saved_buffers = {id(b) for module in modules for b in module.buffers(recurse=False) if can_pack(b.data)}

    def _watch_the_rest(self) -> None:
        self._find_saved()
        tensors = [*self._tensors().values(), *self._optimized()]
        saved = [tensor for tensor in tensors if can_pack(tensor.data)]
        states = [optimizer.state for optimizer in self._optimizers()]
        self._watch = MutationWatch(self._roots, ignored=[*saved, *states], parts_of=self._unsaved_parts)

    def _unsaved_parts(self, value: Any) -> Parts:
        """List the parts that can act on a result and that a snapshot does not hold."""
        held = self._saved_dicts.get(id(value if isinstance(value, dict) else getattr(value, "__dict__", None)), {})
        saved = {item_name(key) for key, _ in _plain(held)}
        found = parts(value, inputs=True)
        return [(name, part) for name, part in found if name not in saved and id(part) not in self._saved_buffers]


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _plain(held: dict[Any, Any]) -> list[tuple[Any, Any]]:
    """List the entries that can be saved. A module's buffers are among the tensors."""
    return [(key, value) for key, value in held.items() if not torch_compat.is_registry(key) and can_pack((key, value))]


def _changes(held: dict[Any, Any], initial: dict[Any, tuple[Any, Any]]) -> dict[str, Any]:
    """Collect the entries that have changed since ``initial``, which has each one's object and a copy of it.

    The others are not saved, as they may be shared, or be something that the user would not publish.
    """
    changes: dict[str, Any] = {"assigned": {}, "updated": {}, "written": {}}
    changes["removed"] = [key for key in initial if key not in held]
    for key, value in _plain(held):
        original, copied = initial.get(key, (None, None))
        if key in initial and first_difference(copied, value) is None:
            continue
        if key not in initial or value is not original:
            changes["assigned"][key] = value
        elif isinstance(value, dict) and list(value)[: len(copied)] == list(copied):
            same = {name for name in copied if first_difference(copied[name], value[name]) is None}
            changes["updated"][key] = {name: item for name, item in value.items() if name not in same}
        else:
            changes["written"][key] = value
    return changes


def _apply(held: dict[Any, Any], changes: dict[str, Any]) -> None:
    """Apply changes, in place where they were made in place, as something else may hold the object too."""
    for key in changes["removed"]:
        del held[key]
    held.update(changes["assigned"])
    for key, items in changes["updated"].items():
        for name, item in items.items():
            held[key][name] = item
    for key, value in changes["written"].items():
        if isinstance(value, dict | set):
            held[key].clear()
            held[key].update(value)
        elif isinstance(value, list):
            held[key][:] = value
        elif isinstance(value, Tensor | np.ndarray) and held[key].shape == value.shape:
            held[key][...] = value
        else:
            held[key] = value
