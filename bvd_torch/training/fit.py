"""What any learner is told about a fit, and the states that a training saves to resume from."""

from __future__ import annotations

import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

_SEQUENCES: dict[str, type] = {kind.__name__: kind for kind in (list, tuple, set)}
_MAPPINGS: dict[str, type] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}


@dataclass(frozen=True, eq=False, kw_only=True)
class FitContext:
    """Where and how to train. ``advance`` is told each share of the work as it is done."""

    device: torch.device
    advance: Callable[[float], object]
    keep_modules: bool = False
    earlier_engine: str | None = None  # the one that trained the stored members that these extend
    saver: Saver | None = None  # for a learner that can stop in mid-training and resume
    total_members: int | None = None  # of the whole run, where other calls train some of them


@dataclass(frozen=True)
class Workload:
    """How many members gain from being trained ``together``, and one's ``cost`` in operations, roughly.

    Both follow from the settings alone, so that a sweep is cut into the same shards wherever it runs.
    """

    together: int
    cost: float


@dataclass
class Saver:
    """Hands a training's state to ``on_save`` every ``seconds``, and when ``is_stopping`` says that it must end.

    ``state`` is the one to resume from. ``on_save`` may end the training, by raising a ``BaseException`` that is no
    ``Exception``.
    """

    state: Snapshot | None
    seconds: float
    is_stopping: Callable[[], bool]
    on_save: Callable[[Snapshot], None]
    _deadline: float | None = field(default=None, init=False)

    @property
    def stopping(self) -> bool:
        return self.is_stopping()

    def due(self) -> bool:
        """Tell, between two steps, whether to save now. The time counts from the first step."""
        if self._deadline is None:
            self._deadline = time.monotonic() + self.seconds
        return time.monotonic() >= self._deadline or self.stopping

    def save(self, state: Snapshot) -> None:
        self.on_save(state)
        self._deadline = time.monotonic() + self.seconds


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A copy of plain values and tensors that can be stored without pickle: ``tree`` is JSON, and names ``tensors``."""

    tree: dict[str, Any]
    tensors: dict[str, Tensor]

    @classmethod
    def of(cls, value: Any, **header: Any) -> Snapshot:
        """Copy a value that ``can_pack`` to the host. ``header`` goes into the tree as it is."""
        snapshot = cls(header, {})
        snapshot.tree["value"] = snapshot._pack(value)
        return snapshot

    def unpack(self, device: torch.device) -> Any:
        """Rebuild the value. Tensors that were not on the host go to ``device``."""
        return self._unpack(self.tree["value"], device)

    def _pack(self, value: Any) -> Any:
        if type(value) is Tensor:
            name = str(len(self.tensors))
            self.tensors[name] = value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            # A fused optimizer needs its state laid out as the parameter is.
            strides = torch.empty_like(value, device="meta").stride()
            return ["tensor", name, list(strides), value.device.type != "cpu", value.requires_grad]
        if isinstance(value, np.ndarray | np.generic):
            return ["array", value.dtype.str, value.tolist(), isinstance(value, np.generic)]
        if type(value) in _MAPPINGS.values():
            return [type(value).__name__, *([self._pack(key), self._pack(item)] for key, item in value.items())]
        return [type(value).__name__, *map(self._pack, value)] if type(value) in _SEQUENCES.values() else value

    def _unpack(self, packed: Any, device: torch.device) -> Any:
        if not isinstance(packed, list):
            return packed
        kind, *parts = packed
        if kind == "tensor":
            name, strides, on_device, tracked = parts
            values = self.tensors[name]
            tensor = values.new_empty_strided(values.shape, strides, device=device if on_device else "cpu")
            return tensor.copy_(values).requires_grad_(tracked)
        if kind == "array":
            dtype, items, is_scalar = parts
            return np.array(items, dtype)[()] if is_scalar else np.array(items, dtype)
        if kind in _MAPPINGS:
            return _MAPPINGS[kind]({self._unpack(key, device): self._unpack(item, device) for key, item in parts})
        return _SEQUENCES[kind](self._unpack(part, device) for part in parts)


def can_pack(value: Any) -> bool:
    """Tell whether a value can be stored. A trained tensor cannot, as the optimizer would not hold the copy."""
    if type(value) is Tensor:
        return value.layout == torch.strided and not value.is_complex() and not (value.requires_grad and value.is_leaf)
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    if isinstance(value, Mapping):
        return type(value) in _MAPPINGS.values() and all(map(can_pack, value.items()))
    if type(value) in _SEQUENCES.values():
        return all(map(can_pack, value))
    return value is None or type(value) in (bool, int, float, str)
