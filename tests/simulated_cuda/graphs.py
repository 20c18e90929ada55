"""``torch.cuda.CUDAGraph``, as a record of the CPU's kernels."""

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from .device import drawing_from
from .tensors import tensors_in


class Recording(TorchDispatchMode):
    """The kernels do run, to give their results a shape and memory; ``undo`` takes back what they overwrote."""

    def __init__(self, device):
        super().__init__()
        self._device = device
        self._calls = []
        self._overwritten = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._local_scalar_dense.default:
            self._device.wait_for({}, "reading a value")
        with torch._C.DisableTorchFunction():
            return self._record(func, args, kwargs or {})

    def _record(self, func, args, kwargs):
        given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
        for argument in func._schema.arguments:
            if (argument.alias_info and argument.alias_info.is_write) or argument.name.startswith("running_"):
                written = tensors_in(given.get(argument.name))
                self._overwritten += [(tensor.detach(), tensor.clone()) for tensor in written]
        result = func(*args, **kwargs)
        if func.namespace == "aten" and not func.is_view and torch.Tag.inplace_view not in func.tags:
            # Aliases, as a later transpose_ must not change what was recorded.
            self._calls.append((func, *tree_map_only(Tensor, Tensor.detach, (args, kwargs, result))))
        return result

    def undo(self):
        while self._overwritten:
            tensor, values = self._overwritten.pop()
            tensor.data.copy_(values)

    @torch.no_grad()
    def replay(self):
        for func, args, kwargs, result in self._calls:
            for old, new in zip(tensors_in(result), tensors_in(func(*args, **kwargs)), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)


class Graph:
    """Each device has a subclass, which sets ``_device``."""

    def __init__(self):
        self._recording = None
        self._reads = set()
        self._writes = set()
        self.invalidated = False

    def capture_begin(self, pool=None, capture_error_mode="global"):
        device = self._device
        if device.stream is device.default_stream:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream")
        self._stream = device.stream
        self._generator = device.generator.state
        self._draws = self._generator.get_state()
        self._recording = Recording(device).__enter__()
        device.capturing = self

    def note(self, reads, writes):
        self._reads.update(reads)
        self._writes.update(writes)

    def capture_end(self):
        self._device.capturing = None
        self._recording.__exit__(None, None, None)
        with torch._C.DisableTorchFunction():
            self._recording.undo()
        self._generator.set_state(self._draws)
        if self.invalidated:
            self._device.failed_captures += 1
            raise RuntimeError("operation failed due to a previous error during capture")
        self._device.graphs.add(self)

    def replay(self):
        if self not in self._device.graphs:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture")
        self._device.launch("a replay", self._reads, self._writes)
        with torch._C.DisableTorchFunction(), drawing_from(self._generator):
            self._recording.replay()

    def reset(self):
        """Like torch's, it frees the cuBLAS workspace that all graphs of its stream use."""
        device = self._device
        if self._recording is None or self.invalidated:
            return
        if device.capturing:
            device.report("a graph was destroyed during a capture")
        device.graphs.discard(self)
        device.without_workspace.discard(id(self))
        device.without_workspace.update(id(other) for other in device.graphs if other._stream is self._stream)
        self._recording = None
        self._reads.clear()
        self._writes.clear()

    __del__ = reset
