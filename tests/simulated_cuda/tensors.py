"""Tensors of the device: CPU tensors whose storage is marked, and a function mode that applies CUDA's rules."""

import re
from contextlib import nullcontext

import torch
from torch import Tensor
from torch._C import _functorch
from torch.overrides import TorchFunctionMode

from .device import Generator, drawing_from

# These queue no kernel, and may take tensors of both devices.
METADATA = {
    *("__set__", "__hash__", "__len__", "dim", "size", "numel", "stride", "data_ptr", "untyped_storage", "detach"),
    *("element_size", "is_floating_point", "is_complex", "is_contiguous", "requires_grad_", "result_type", "_parse_to"),
    *("view_as", "expand_as", "reshape_as", "_has_compatible_shallow_copy_type", "device", "_version"),
}
HOST_READS = {
    *("item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__repr__", "__format__", "__contains__"),
    *("equal", "allclose", "nonzero", "argwhere", "unique", "unique_consecutive", "masked_select", "bincount"),
}
SEQUENCES = (list, tuple)
INDEXING = {"__getitem__", "__setitem__"}
FROM_PYTHON = {"tensor", "as_tensor", "new_tensor"}
PRODUCTS = {"matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "linear", "mv", "dot", "einsum"}
RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
DRAWS = re.compile("rand|dropout|bernoulli|normal|uniform|multinomial|exponential|rrelu|attention|lstm|gru|rnn")
IN_PLACE = re.compile("[a-z]_$|__i(add|sub|mul|truediv|and|or)__|__setitem__")


def tensors_in(value):
    found = []
    waiting = [value]
    while waiting:
        part = waiting.pop()
        if isinstance(part, SEQUENCES):
            waiting += reversed(part)
        elif type(part) is Tensor or (isinstance(part, Tensor) and not torch.nn.parameter.is_lazy(part)):
            found.append(part)
    return found


def _storage(tensor):
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


def memory_of(value):
    """The device's memory under the tensors in ``value``."""
    return [storage.memory for storage in map(_storage, tensors_in(value)) if hasattr(storage, "memory")]


class DeviceTensors(TorchFunctionMode):
    """With ``kind="mps"`` they are Apple's, which has no float64."""

    def __init__(self, device, kind="cuda"):
        super().__init__()
        self._device = device
        self._kind = kind
        self._properties = {"device": torch.device(kind, 0), f"is_{kind}": True, "is_cpu": False}

    def _is_ours(self, device):
        return str(device).startswith(self._kind)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = getattr(func, "__name__", "")
        if name == "__get__":
            return self._property(func, args[0])
        if name in METADATA:
            return func(*args, **kwargs)
        if name in ("to", "cpu", "cuda"):
            return self._move(name, args[0], args[1:], kwargs)
        tensors = tensors_in((*args, *kwargs.values()))
        storages = [_storage(tensor) for tensor in tensors]
        reads = [storage.memory for storage in storages if hasattr(storage, "memory")]
        if name == "pin_memory" or kwargs.pop("pin_memory", False):
            if reads:
                raise RuntimeError("only dense CPU tensors can be pinned")
            return args[0].clone() if name == "pin_memory" else func(*args, **kwargs)
        makes_on_device = bool(reads) if kwargs.get("device") is None else self._is_ours(kwargs["device"])
        if not makes_on_device:
            return func(*args, **kwargs)
        if "device" in kwargs:
            kwargs["device"] = "cpu"
        waits = self._check(name, args, kwargs, tensors, len(reads))
        with self._generator(name, kwargs):
            result = func(*args, **kwargs)
        given = set(map(id, storages))
        writes = self._mark([tensor for tensor in tensors_in(result) if id(_storage(tensor)) not in given])
        writes += memory_of(args[:1] if IN_PLACE.search(name) else kwargs.get("out"))
        if writes or waits:  # otherwise it made a view
            self._device.launch(name, reads, writes)
        if waits:
            self._device.wait_for(self._device.stream.follows, name)
        return result

    def _property(self, getter, tensor):
        name = getattr(getter.__self__, "__name__", "")
        if name in self._properties and memory_of(tensor):
            return self._properties[name]
        value = getter(tensor)
        if name == "grad" and memory_of(tensor):  # the backward pass runs outside this mode
            self._mark(value)
        return value

    def _check(self, name, args, kwargs, tensors, on_device):
        """Raise what CUDA would, and say whether the host must wait for the call."""
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name in PRODUCTS and not tensors[0].is_floating_point():
            raise RuntimeError(f"{name} is not implemented for integers on CUDA")
        if name in RECURRENT and self._device.capturing and torch.backends.cudnn.enabled and args[5] and args[4] > 1:
            self._device.report("a graph holds cuDNN's dropout state, of which the device has only one")
        if name in FROM_PYTHON:
            return name == "new_tensor" or not on_device
        mixed = 0 < on_device < len(tensors) and any(tensor.ndim and not memory_of(tensor) for tensor in tensors)
        indexes = name in INDEXING and bool(memory_of(args[0]))
        if mixed and not indexes and name != "copy_":
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found cuda:0 and cpu")
        masks = indexes and any(index.dtype == torch.bool for index in tensors_in(args[1]))
        return name in HOST_READS or (masks and name == "__getitem__") or (mixed and not kwargs.get("non_blocking"))

    def _generator(self, name, kwargs):
        generator = kwargs.get("generator")
        if generator is None:
            return drawing_from(self._device.generator.state) if DRAWS.search(name) else nullcontext()
        if not isinstance(generator, Generator):
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        kwargs["generator"] = generator.state
        return nullcontext()

    def _move(self, name, tensor, args, kwargs):
        copy = kwargs.pop("copy", False)
        reads = memory_of(tensor)
        target, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs) if name == "to" else (None,) * 4
        if name != "to":
            to_device = name == "cuda"
        elif args and isinstance(args[0], Tensor):
            to_device = bool(memory_of(args[0]))
        elif target is not None and target.type == "meta":
            return tensor.to(*args, **kwargs)
        else:
            to_device = bool(reads) if target is None else self._is_ours(target)
        crosses = to_device != bool(reads)
        result = tensor.to(dtype or tensor.dtype, copy=copy or crosses, memory_format=layout or torch.preserve_format)
        if result is not tensor and (reads or to_device):
            self._device.launch(name, reads, self._mark(result) if to_device else [])
        if crosses and not non_blocking:
            self._device.wait_for(self._device.stream.follows, "a copy between host and device")
        return result

    def _mark(self, value):
        """Put new tensors on the device, and return their memory."""
        found = []
        for tensor in tensors_in(value):
            if self._kind == "mps" and tensor.dtype == torch.float64:
                raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
            storage = _storage(tensor)
            if not hasattr(storage, "memory"):
                storage.memory = self._device.allocate()
            found.append(storage.memory)
        return found
