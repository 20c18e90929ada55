"""Plain Python values and tensors as JSON and a table of tensors, which can be stored without pickle."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

_SEQUENCES: dict[str, type] = {kind.__name__: kind for kind in (list, tuple, set)}
_MAPPINGS: dict[str, type] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}


@dataclass(frozen=True, eq=False)
class Snapshot:
    """``tree`` is JSON, and names the copies in ``tensors``, which are on the host."""

    tree: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)

    def pack(self, value: Any) -> Any:
        """Return what stands for ``value`` in the tree. It must be one that ``can_pack``."""
        if type(value) is Tensor:
            name = str(len(self.tensors))
            self.tensors[name] = value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            # A fused optimizer needs its state laid out as the parameter is.
            strides = torch.empty_like(value, device="meta").stride()
            return ["tensor", name, list(strides), value.device.type != "cpu", value.requires_grad]
        if isinstance(value, np.ndarray | np.generic):
            return ["array", value.dtype.str, value.tolist(), isinstance(value, np.generic)]
        if type(value) in _MAPPINGS.values():
            return [type(value).__name__, *([self.pack(key), self.pack(item)] for key, item in value.items())]
        return [type(value).__name__, *map(self.pack, value)] if type(value) in _SEQUENCES.values() else value

    def unpack(self, packed: Any, device: torch.device) -> Any:
        if not isinstance(packed, list):
            return packed
        kind, *parts = packed
        if kind == "tensor":
            name, strides, on_device, tracked = parts
            values = self.tensors[name]
            tensor = torch.empty_strided(
                values.shape, strides, dtype=values.dtype, device=device if on_device else "cpu"
            )
            return tensor.copy_(values).requires_grad_(tracked)
        if kind == "array":
            array = np.array(parts[1], parts[0])
            return array[()] if parts[2] else array
        if kind in _MAPPINGS:
            return _MAPPINGS[kind]({self.unpack(key, device): self.unpack(item, device) for key, item in parts})
        return _SEQUENCES[kind](self.unpack(part, device) for part in parts)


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
