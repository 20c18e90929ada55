"""A run's trained weights apart from their modules, which only the user's own function can build."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from .._utils import seeds
from ..identity import generators_in

Weights = Mapping[str, Tensor]

_CPU = torch.device("cpu")


def weights_of(module: nn.Module) -> dict[str, Tensor]:
    """Return a module's ``state_dict``, with the buffers that it leaves out. Only dense tensors are taken."""
    found = {**dict(module.named_buffers()), **module.state_dict()}
    return {name: value for name, value in found.items() if isinstance(value, Tensor) and value.layout == torch.strided}


def load_weights(module: nn.Module, weights: Weights) -> nn.Module:
    """Give a module what ``weights_of`` returned for another of its kind, and return it."""
    if unmatched := sorted(weights_of(module).keys() ^ weights.keys()):
        side = "lacks" if unmatched[0] in weights else "has another tensor,"
        raise ValueError(f"model must build the module that the weights were stored from, but {side} {unmatched[0]!r}")
    try:
        unloaded = module.load_state_dict(weights, strict=False).unexpected_keys
    except RuntimeError as error:
        raise ValueError(f"model must build the module that the weights were stored from: {error}") from error
    for name in unloaded:
        layer, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(layer), attribute, weights[name].to(module.get_buffer(name).device))
    return module


@dataclass(frozen=True, eq=False, repr=False)
class StoredModules(Sequence[nn.Module]):
    """A sequence that builds a member's module and reads its weights each time that it is asked, and keeps none.

    Attributes:
        readers: for each member, a function that returns its weights.
        seeds: each member's seed, under which ``model`` repeats whatever it draws besides weights.
        model: the user's function that returns a new module.
    """

    readers: tuple[Callable[[], Weights], ...]
    seeds: tuple[int, ...]
    model: Callable[[], nn.Module] | None = None

    @classmethod
    def of(cls, modules: Sequence[nn.Module], member_seeds: Sequence[int]) -> StoredModules:
        """Take the weights of modules that are in memory."""
        if isinstance(modules, cls):
            return modules
        return cls(tuple(weights_of(module).copy for module in modules), tuple(member_seeds))

    def __len__(self) -> int:
        return len(self.readers)

    def __getitem__(self, member: Any) -> Any:
        if isinstance(member, slice):
            return replace(self, readers=self.readers[member], seeds=self.seeds[member])
        read = self.readers[member]
        return load_weights(self._build(self.seeds[member]), read()).cpu().eval()

    def _build(self, seed: int) -> nn.Module:
        """Build a module as training did under this seed, sharing no memory with the caller's objects."""
        if self.model is None:
            raise ValueError(
                "a stored run holds weights but no code, so it needs the function that builds a module: open it with "
                "Run.load(path, model=...) or load_sweep(path, model=...), or run its sweep again"
            )
        with seeds.fork_rng(_CPU), seeds.including(generators_in(self.model)), torch.inference_mode(False):
            other = self.model()
            seeds.seed_everything(seeds.derive(seed, "weights"), _CPU)
            module = self.model()
        if not isinstance(module, nn.Module):
            raise ValueError(f"model must return a torch.nn.Module, but returns {type(module).__name__}")
        # What two calls share, such as a frozen backbone, is the caller's own, and loading would write to it.
        return copy.deepcopy(module) if _memory(module) & _memory(other) else module

    def __repr__(self) -> str:
        return f"StoredModules({len(self)} members)"


def _memory(module: nn.Module) -> set[int]:
    """Return the addresses of the module's tensors."""
    tensors = (tensor for tensor in weights_of(module).values() if not nn.parameter.is_lazy(tensor))
    return {tensor.untyped_storage().data_ptr() for tensor in tensors} - {0}
