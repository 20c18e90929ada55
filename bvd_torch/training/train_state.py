"""Everything that a block's steps change: taking it down, and putting it back into a block that was just built."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..fingerprint import Describer
from ..fingerprint.trees import digest
from .engines import cuda_graphs
from .job import Job
from .snapshots import can_pack


class NotResumable(Exception):
    """Training changes something that a snapshot cannot hold."""


@dataclass(frozen=True, eq=False, kw_only=True)
class TrainState:
    """``tensors`` are written in place. Of ``holders`` (modules, optimizers, schedulers and dicts), the plain
    attributes are saved.
    """

    job: Job
    tensors: Callable[[], dict[str, Tensor]]
    holders: Sequence[Any]
    generators: Sequence[torch.Generator] = ()

    def state_dict(self) -> dict[str, Any]:
        cuda_graphs.wait(self.job.device)
        return {
            "tensors": {name: (t.data, t.requires_grad) for name, t in self.tensors().items() if can_pack(t.data)},
            "values": [{key: held[key] for key in _keys(held) if can_pack(held[key])} for held in self._dicts()],
            "draws": ([g.get_state() for g in self._generators()], np.random.get_state(), random.getstate()),
            "rest": self._describe(),
        }

    @torch.no_grad()
    def load_state_dict(self, saved: dict[str, Any]) -> None:
        tensors, values = saved["tensors"], saved["values"]
        torch_draws, numpy_draws, python_draws = saved["draws"]
        for name, tensor in self.tensors().items():
            if name in tensors and tensors[name][0].shape == tensor.shape:
                tensor.copy_(tensors[name][0])
                if isinstance(tensor, nn.Parameter):
                    tensor.requires_grad_(tensors[name][1])
        dicts = list(self._dicts())
        for held, found in zip(dicts, values, strict=False):
            # What has not changed is left alone, as it may be shared.
            held.update({k: v for k, v in found.items() if k not in held or Describer()(held[k]) != Describer()(v)})
        if len(dicts) != len(values) or self._describe() != saved["rest"]:
            raise NotResumable
        for generator, state in zip(self._generators(), torch_draws, strict=True):
            generator.set_state(state)
        np.random.set_state(numpy_draws)
        random.setstate(python_draws)
        cuda_graphs.wait(self.job.device)

    def _generators(self) -> list[torch.Generator]:
        own = [torch.cuda.default_generators[self.job.device.index]] if self.job.device.type == "cuda" else []
        return [torch.default_generator, *own, *self.generators]

    def _objects(self) -> Iterator[Any]:
        waiting = [holder for holder in self.holders if holder is not None]
        while waiting:
            yield (holder := waiting.pop(0))
            waiting += holder.children() if isinstance(holder, nn.Module) else getattr(holder, "_schedulers", ())

    def _dicts(self, *, modules: bool = True) -> Iterator[dict[Any, Any]]:
        for holder in self._objects():
            if modules or not isinstance(holder, nn.Module):
                yield holder if isinstance(holder, dict) else vars(holder)
            for group in holder.param_groups if isinstance(holder, Optimizer) else ():
                yield group
                yield from (holder.state[parameter] for parameter in group.get("params", ()))

    def _describe(self) -> str:
        """A digest of the modules, the user's functions and what cannot be packed, to see that nothing is lost."""
        optimizers = [holder for holder in self._objects() if isinstance(holder, Optimizer)]
        known = {id(holder): "saved" for holder in self._objects() if not isinstance(holder, nn.Module)}
        known |= {id(part): "saved" for holder in optimizers for part in (holder.state, holder.param_groups)}
        whole = [self.job.config.loss, self.job.config.augment, *(h for h in self.holders if isinstance(h, nn.Module))]
        rest = [held[k] for held in self._dicts(modules=False) for k in _keys(held) if not can_pack(held[k])]
        return digest([Describer(known, logs=False)(value) for value in whole + rest])


def _keys(held: dict[Any, Any]) -> list[Any]:
    """Hooks are keyed by a counter of the whole process, and ``params`` are among the tensors."""
    return [key for key in held if key != "params" and not (str(key).startswith("_") and "hook" in str(key))]
