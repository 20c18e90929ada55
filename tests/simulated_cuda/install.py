"""Putting the simulated device in the place of ``torch.cuda``, and taking it away again."""

from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch
import torch._dynamo  # optimizers import it on first use, and it would then keep the patched names

from bvd_torch.training.engines.lanes import LaneRunner

from .device import Device, Event, Generator, HostGenerator
from .graphs import Graph
from .tensors import DeviceTensors


@contextmanager
def simulated_cuda():
    """Yields the ``Device``, whose ``hazards`` the caller must look at afterwards."""
    device = Device()
    with pytest.MonkeyPatch.context() as patch:
        for name, value in _cuda_functions(device).items():
            patch.setattr(torch.cuda, name, value)
        patch.setattr(torch, "Generator", _AnyGenerator)
        patch.setattr(torch.backends.cudnn, "is_acceptable", lambda tensor: False)
        patch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: None)
        patch.setattr(torch._C, "_group_tensors_by_device_and_dtype", _group_by_reported_device)
        patch.setattr(LaneRunner, "close", _checked_close(LaneRunner.close, device))
        with DeviceTensors(device):
            yield device
        _check_no_graph_lives(device)


def simulated_mps():
    """A context in which ``.to("mps")`` works, and float64 there does not."""
    return DeviceTensors(Device(), "mps")


def _cuda_functions(device):
    return {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "is_bf16_supported": lambda including_emulation=True: True,
        "init": lambda: None,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "device": lambda index: nullcontext(),
        "get_device_name": lambda index=None: "simulated CUDA device",
        "get_device_capability": lambda index=None: (9, 0),
        "mem_get_info": lambda index=None: (device.free_bytes, device.free_bytes),
        "memory_reserved": lambda index=None: 0,
        "memory_allocated": lambda index=None: 0,
        "empty_cache": device.synchronize,
        "synchronize": device.synchronize,
        "get_sync_debug_mode": lambda: device.sync_debug_mode,
        "set_sync_debug_mode": device.set_sync_debug_mode,
        "Stream": device.pooled_stream,
        "Event": partial(Event, device),
        "stream": device.on_stream,
        "set_stream": partial(setattr, device, "stream"),
        "current_stream": lambda index=None: device.stream,
        "CUDAGraph": type("CUDAGraph", (Graph,), {"_device": device}),
        "is_current_stream_capturing": lambda: device.capturing is not None,
        "default_generators": (device.generator,),
        "manual_seed_all": device.generator.manual_seed,
        "get_rng_state": lambda index=None: device.generator.get_state(),
        "set_rng_state": lambda state, index=None: device.generator.set_state(state),
    }


class _EitherGenerator(type):
    def __call__(cls, device="cpu"):
        return Generator() if str(device).startswith("cuda") else HostGenerator()

    def __instancecheck__(cls, value):
        return isinstance(value, Generator | HostGenerator)


class _AnyGenerator(metaclass=_EitherGenerator):
    """Stands for ``torch.Generator``."""


def _group_by_reported_device(*arguments, group=torch._C._group_tensors_by_device_and_dtype):
    """Optimizers group their tensors in C++, which sees the CPU."""
    return {(found[0][0][0].device, dtype): found for (_, dtype), found in group(*arguments).items()}


def _checked_close(close, device):
    def checked(runner):
        close(runner)
        _check_no_graph_lives(device)

    return checked


def _check_no_graph_lives(device):
    if device.graphs:
        device.report("a graph outlives its block")
