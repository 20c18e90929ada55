"""Turning what a module does into a graph, however the module is written.

Its ``forward`` runs on stand-ins, which have a shape and no values, while every call into torch is handed to the
operation that matches it. Nothing is computed, so a large net is traced as quickly as a small one. A call that involves
neither the batch nor a parameter is simply made, and its result is a constant.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode, handle_torch_function

from .._utils.calling import tensors_within
from .._utils.refusal import UnsupportedByEngine
from .graph import Op, Shape, View, new_view

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class _Match:
    handle: Callable[..., Any]
    aliases: bool  # whether torch's result may share the memory of the first argument


_MATCHES: dict[Callable[..., Any], _Match] = {}
_PROPERTIES = ("shape", "ndim", "dtype", "device", "is_nested", "is_cuda", "is_cpu", "is_sparse", "layout")
# These ask for no values.
_QUERIES = {
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point, torch.is_floating_point),
    *(Tensor.is_complex, torch.is_complex, Tensor.is_contiguous, torch.numel),
    *(torch.zeros_like, torch.ones_like, torch.full_like),
    *(Tensor.new_zeros, Tensor.new_ones, Tensor.new_full, Tensor.new_tensor),
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
}
# What the user wrote, for calls whose names do not show it.
_MEANINGS = {
    "__bool__": ", with which an `if` branches on a tensor's value",
    "__setitem__": ", which assigns to a part of a tensor, as in `x[:, 0] = y`",
    "__index__": ", with which a tensor's value is used as a Python integer",
}


def matches(*functions: Any, aliases: bool = False) -> Callable[[Function], Function]:
    """Register ``handle(tracer, *arguments)``, which adds operations and returns the view of the result.

    A name stands for the functions, methods and operators of that name, those that work in place too.
    """

    def register(handle: Function) -> Function:
        for function in functions:
            for found in _named(function) if isinstance(function, str) else [function]:
                _MATCHES[found] = _Match(handle, aliases)
        return handle

    return register


def rewrites(*functions: Any) -> Callable[[Function], Function]:
    """Register a function of tensors that does the work of these by simpler calls, which are traced in turn."""

    def register(rewrite: Function) -> Function:
        def handle(tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
            with tracer:
                return rewrite(*args, **kwargs)

        matches(*functions)(handle)
        return rewrite

    return register


def operation(handle: Callable[..., Any]) -> Callable[..., Tensor]:
    """Make a function of tensors that torch does not have, for rewrites to call."""

    def function(*args: Any) -> Any:
        return handle_torch_function(function, (), *args)

    matches(function)(handle)
    return function


def _named(name: str) -> Iterator[Any]:
    for owner in (torch, Tensor, F):
        for spelling in (name, f"{name}_", f"__{name}__", f"__i{name}__"):
            found = getattr(owner, spelling, None)
            if not isinstance(found, type | torch.dtype | None):
                yield found if callable(found) else getattr(found, "__get__", found)


def refuse(what: str) -> NoReturn:
    raise UnsupportedByEngine(f"the fused engine does not support {what}")


@dataclass
class Weights:
    """The tensors that a module's graphs read. Constants are named by a number, which no tensor of a module is."""

    module: nn.Module
    dtype: torch.dtype
    constants: dict[str, Tensor] = field(default_factory=dict)
    folded: set[str] = field(default_factory=set)  # the buffers from which constants were computed
    varying: set[str] = field(default_factory=set)  # those that are traced as parameters are, as members differ in them
    written: set[str] = field(default_factory=set)  # running statistics

    def __post_init__(self) -> None:
        self.names = {
            id(tensor): name for name, tensor in (*self.module.named_buffers(), *self.module.named_parameters())
        }

    def add_constant(self, tensor: Tensor) -> str:
        values = tensor.detach().to("cpu", self.dtype, copy=True)
        for name, known in self.constants.items():
            if torch.equal(known, values):
                return name
        self.constants[name := f"<constant {len(self.constants)}>"] = values
        return name


@dataclass
class _Traced:
    """A stand-in, its view, and the list that it shares with its aliases, which grows with each write in place."""

    tensor: Tensor
    view: View
    writes: list[None]
    seen: int


class Tracer(TorchFunctionMode):
    """Collects the operations for a batch of ``batch`` rows. With one row, no tensor is taken to have a batch."""

    def __init__(self, weights: Weights, batch: int, device: torch.device, most_dropout: float = 1.0) -> None:
        super().__init__()
        self.weights = weights
        self.most_dropout = most_dropout
        self.batch = batch
        self.ops: list[Op] = []
        self.counters: list[str] = []  # the buffers that count steps, once for each time that they do
        self.ranges: dict[Any, tuple[float, float]] = {}  # the least and greatest values of the inputs' storages
        self.memo: dict[Any, View] = {}
        self.refusal: str | None = None  # kept, as forward might catch the exception
        self._traced: dict[int, _Traced] = {}
        self._fresh: dict[int, Tensor] = {}  # constants that were made during this call
        self._grad_enabled = torch.is_grad_enabled()
        self._storages = 0
        self._blank = torch.full((2,), -1, dtype=torch.int64, device=device)  # as a float, it is NaN

    def new(self, shape: Sequence[int], like: View | None = None, order: Sequence[int] | None = None) -> View:
        """Make a view of a new storage, which has its batch where ``like`` does."""
        self._storages += 1
        view = new_view(self._storages, shape, order)
        return view if like is None else view._replace(axis=like.axis, inner=like.inner)

    def new_like(self, view: View) -> View:
        """Make a view of a new storage that lies in memory as ``view`` does."""
        if not view.is_whole:
            return self.new(view.shape, view, range(len(view.shape)) if view.repeats else view.order)
        self._storages += 1
        return view._replace(storage=view.storage._replace(name=self._storages), offset=0, dtype=None)

    def add(self, op: Op) -> View:
        if not op.out.numel:
            refuse("empty tensors")
        self.ops.append(op)
        return op.out

    def shape_of(self, view: View) -> Shape:
        """Give the shape that torch's tensor has."""
        return tuple(size * self.batch if dim == view.axis else size for dim, size in enumerate(view.shape))

    def stand_in(self, view: View, writes: list[None] | None = None) -> Tensor:
        tensor = self.blank(self.shape_of(view), view.dtype)
        writes = [] if writes is None else writes
        self._traced[id(tensor)] = _Traced(tensor, view, writes, len(writes))
        return tensor

    def blank(self, shape: Sequence[int], dtype: torch.dtype | None) -> Tensor:
        """Make a tensor without values. Unless it becomes a stand-in, any use of it is refused."""
        return self._blank.view(dtype or self.weights.dtype).as_strided(shape, [0] * len(shape))

    def view(self, tensor: Tensor | float, *, collapses: bool = False) -> View:
        """Find the view of a stand-in, a parameter or a buffer, or make that of a constant.

        A constant that ``collapses`` is stored once along each dimension in which it does not vary.
        """
        if traced := self._traced.get(id(tensor)):
            if traced.seen < len(traced.writes):
                refuse("reading a tensor after a view of it has been changed in place")
            return traced.view
        if not isinstance(tensor, Tensor):
            kind = {bool: torch.bool, int: torch.int64}.get(type(tensor), torch.float64)
            tensor = torch.tensor(tensor, dtype=kind, device="cpu")
        name = self.weights.names.get(id(tensor))
        if name is not None and tensor.dtype == self.weights.dtype:
            return new_view(name, tensor.shape)
        if tensor.requires_grad or tensor.is_complex() or self._is_blank(tensor) or tensor.isnan().any():
            refuse("a tensor that is neither a constant nor computed by torch from parameters of the model's dtype")
        self.weights.folded |= {name} if name else set()
        values = tensor
        for dim in range(tensor.ndim) if collapses and tensor.numel() else ():
            if (values == values.narrow(dim, 0, 1)).all():
                values = values.narrow(dim, 0, 1)
        view = new_view(self.weights.add_constant(values), values.shape).expand(tensor.shape)
        return view._replace(dtype=None if tensor.is_floating_point() else tensor.dtype)

    def weight(self, tensor: Tensor, of: str) -> View:
        view = self.view(tensor)
        if not view.storage.is_weight or view.repeats:
            refuse(f"{of} whose weights are computed in forward")
        return view

    def is_traced(self, tensor: object) -> bool:
        is_weight = isinstance(tensor, nn.Parameter) or self.weights.names.get(id(tensor)) in self.weights.varying
        return is_weight or id(tensor) in self._traced

    def _is_trained(self, tensor: Tensor) -> bool:
        """Tell whether a tensor depends on a parameter that is not frozen."""
        if (traced := self._traced.get(id(tensor))) is None:
            return tensor.requires_grad
        trained: set[Any] = {name for name, own in self.weights.module.named_parameters() if own.requires_grad}
        for op in self.ops:
            if any(view.storage.name in trained for view in op.inputs):
                trained.add(op.out.storage.name)
        return traced.view.storage.name in trained

    def _is_blank(self, tensor: Tensor) -> bool:
        return _memory(tensor) == _memory(self._blank)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func in _QUERIES:
            return self._fold(func, args, kwargs, [])
        tensors = list(tensors_within((args, kwargs)))
        name = _name(func)
        try:
            if not any(self.is_traced(tensor) or self._is_blank(tensor) for tensor in tensors):
                return self._fold(func, args, kwargs, tensors)
            if torch.is_grad_enabled() != self._grad_enabled and any(map(self._is_trained, tensors)):
                refuse("no_grad or a custom autograd function around anything but frozen layers")
            if func not in _MATCHES or kwargs.pop("out", None) is not None:
                refuse(f"the operation {name}{_MEANINGS.get(name, '')}")
            try:
                return self._follow(_MATCHES[func], name, args, kwargs)
            except TypeError as error:
                raise UnsupportedByEngine(f"the fused engine does not support these arguments of {name}") from error
        except UnsupportedByEngine as refusal:
            self.refusal = self.refusal or str(refusal)
            raise

    def _fold(self, func: Any, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
        names = [self.weights.names[id(tensor)] for tensor in tensors if id(tensor) in self.weights.names]
        adds_one = func is Tensor.add_ and len(tensors) == len(names) == 1 and args[1:] == (1,) and not kwargs
        if adds_one and args[0].dtype == torch.int64:  # as BatchNorm counts its batches
            self.counters += names
            return args[0]
        if not set(names).isdisjoint(self.counters):
            refuse("BatchNorm with momentum=None, or anything else that reads a count of batches")
        self.weights.folded.update(names)
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and _memory(result) not in map(_memory, tensors):
            self._fresh[id(result)] = result
        return result

    def _follow(self, match: _Match, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        operator = name.startswith("__")
        in_place = kwargs.pop("inplace", False) or (name.endswith("_") and not operator)
        in_place = in_place or (name.startswith("__i") and name != "__invert__")
        result = match.handle(self, *args, **kwargs)
        first = self._traced.get(id(args[0])) if args else None
        if not in_place:
            return self._wrapped(result, first.writes if first and match.aliases else None)
        if first.view.storage.is_weight if first else id(args[0]) not in self._fresh:
            refuse(f"{name} on a parameter, a buffer or another tensor that outlives the call")
        writes = first.writes if first else []
        view = result if isinstance(result, View) else self.view(result)
        if self.shape_of(view) != args[0].shape:
            refuse(f"the operation {name}")
        if not first or view != first.view:
            writes.append(None)
        self._traced[id(args[0])] = _Traced(args[0], view, writes, len(writes))
        return args[0]

    def _wrapped(self, result: Any, writes: list[None] | None) -> Any:
        if isinstance(result, View):
            return self.stand_in(result, writes)
        return tuple(self._wrapped(part, writes) for part in result) if isinstance(result, list) else result


def _name(func: Any) -> str:
    name = getattr(func, "__name__", str(func))
    return str(func.__self__.__name__ if name in ("__get__", "__set__") else name)


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)
