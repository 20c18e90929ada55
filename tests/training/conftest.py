"""Graphs on CUDA where there is one, and on any CPU through a stand-in.

The stand-in keeps what makes graphs dangerous. A capture runs no step, a replay repeats the recorded kernels
on the recorded memory with the recorded Python numbers, and reading a value on the host is an error.
"""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from bvd_torch.training.engines import cuda_graphs
from tests.support import measure


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        given = dict(zip((a.name for a in func._schema.arguments), args, strict=False)) | kwargs
        for argument in func._schema.arguments:
            if (argument.alias_info and argument.alias_info.is_write) or argument.name.startswith("running_"):
                written = [t for t in tree_leaves(given.get(argument.name)) if isinstance(t, torch.Tensor)]
                self.overwritten += [(tensor.detach(), tensor.clone()) for tensor in written]
        result = func(*args, **kwargs)
        if func.namespace == "aten" and not func.is_view and torch.Tag.inplace_view not in func.tags:
            # Aliases, as a later transpose_ must not change what was recorded.
            self.calls.append((func, *tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs, result))))
        return result

    @torch.no_grad()
    def replay(self):
        for func, args, kwargs, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)


def stand_in(work):
    recording = Recording()
    try:
        with recording:
            return recording.replay, work()
    finally:
        for tensor, values in reversed(recording.overwritten):
            tensor.data.copy_(values)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def graphed(request, monkeypatch):
    """``measure`` with graphs, which counts its replays in ``graphed.replays``."""
    capture = cuda_graphs.capture if request.param == "cuda" else stand_in

    def counting(work):
        replay, result = run.capture(work)

        def counted():
            run.replays += 1
            replay()

        return counted, result

    def run(*arguments, **options):
        with monkeypatch.context() as patch:
            patch.setattr(cuda_graphs, "available", lambda device: True)
            patch.setattr(cuda_graphs, "capture", counting)
            return measure(*arguments, device=request.param, **options)

    run.replays, run.capture, run.device = 0, capture, request.param
    return run
