"""Triton without a GPU: its interpreter with every address checked, and its compiler for a GPU that is not there."""

# ruff: noqa: E402

import contextlib
import os
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from bvd_torch.fused.triton import check_fits, program

# The most that a block may have, from the CUDA programming guide's table of compute capabilities.
SHARED_MEMORY = {75: 64 * 1024, 80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}


def _rewritten(function):
    return interpreter.InterpretedFunction(function.fn).rewrite()


def _patch_lang_tensor(tensor, scope, original=interpreter._patch_lang_tensor):
    """Triton 3.6 reads a loop's bounds in a way that NumPy 2.4 refuses."""
    original(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda scalar: scalar.handle.data.item())


def _checked(method, mask_at, tensors):
    """A load or store that fails unless all its addresses lie within one of the launch's tensors."""
    spans = [(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in tensors]

    def access(builder, pointers, *arguments):
        addresses = pointers.data[np.broadcast_to(arguments[mask_at].data, pointers.data.shape)]
        if addresses.size and not any(start <= addresses.min() and addresses.max() < stop for start, stop in spans):
            raise IndexError("the kernel reaches outside its arrays")
        return method(builder, pointers, *arguments)

    return access


def _interpret(kernel, *, grid, warmup, **arguments):
    tensors = [value for value in arguments.values() if isinstance(value, torch.Tensor)]
    assert len({tensor.device for tensor in tensors}) == 1
    assert all(tensor.is_contiguous() for tensor in tensors)
    builder = interpreter.InterpreterBuilder
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch._C.DisableTorchFunction())
        stack.enter_context(np.errstate(all="ignore"))
        for name, mask_at in ("create_masked_load", 0), ("create_masked_store", 1):
            stack.enter_context(mock.patch.object(builder, name, _checked(getattr(builder, name), mask_at, tensors)))
        stack.enter_context(mock.patch.object(interpreter, "_patch_lang_tensor", _patch_lang_tensor))
        # The interpreter would patch the language again at each call of a function, which is slow and never undone.
        stack.enter_context(mock.patch.object(JITFunction, "__call__", lambda f, *a, **k: _rewritten(f)(*a, **k)))
        stack.callback(interpreter._patch_lang(triton.language.sum.fn).restore)
        interpreter.InterpretedFunction(kernel.fn)[grid](**arguments)


@contextlib.contextmanager
def interpreted():
    """Like TRITON_INTERPRET=1, which cannot be set and unset once Triton is imported. Yields the launches' mock."""
    with (
        mock.patch.dict(os.environ, TRITON_INTERPRET="1"),
        mock.patch.object(JITFunction, "run", autospec=True, side_effect=_interpret) as launches,
    ):
        yield launches


@contextlib.contextmanager
def absent_gpu(architecture, shared_memory=None):
    """A driver under which everything is real up to the loading of the binary. Yields what the launcher is given."""
    launches = []
    properties = {"max_shared_mem": shared_memory or SHARED_MEMORY[architecture]}
    driver = SimpleNamespace(
        get_current_device=lambda: architecture,  # Triton keeps its binaries by device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        launcher_cls=lambda source, metadata: lambda *arguments: launches.append(arguments),
        utils=SimpleNamespace(
            get_device_properties=lambda device: properties,
            load_binary=lambda *_: (0, 0, 0, 0, 1024),
            unload_module=lambda module: None,
        ),
    )
    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(torch.cuda, "device", contextlib.nullcontext),
    ):
        yield launches


def binaries(architecture):
    """Those that have been compiled for the absent GPU."""
    return list(program.train.device_caches[architecture][0].values())


def intermediate_code(spec):
    """What the compiler's front end makes of the kernel, which takes a small part of a whole compilation."""

    class Translated(Exception):
        pass

    def stop(module, *_):
        raise Translated(str(module))

    with absent_gpu(80), mock.patch.object(CUDABackend, "make_ttgir", side_effect=stop):
        try:
            check_fits(spec, torch.device("cpu"))
        except Translated as translated:
            return str(translated)
    raise AssertionError("nothing was compiled")
