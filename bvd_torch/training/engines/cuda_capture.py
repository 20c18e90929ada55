"""Capturing a CUDA graph safely, and what is needed to check it against an eager step."""

from __future__ import annotations

import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from .protocol import Gradients

_SYNC_WARNING = "called a synchronizing CUDA operation"


def capture(graph: torch.cuda.CUDAGraph, work: Callable[[], Gradients]) -> Gradients:
    """Record ``work`` on the current stream without running it. Each replay runs it and refills its result."""
    torch.cuda.synchronize()
    torch.cuda.empty_cache()  # a graph has a memory pool of its own, and cached blocks cannot be freed while it grows
    with _no_garbage_collection():
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            result = work()
        except BaseException:
            with suppress(RuntimeError):
                graph.capture_end()
            raise
        graph.capture_end()
    return result


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Pause the garbage collector, as collecting somebody's dead graph would spoil a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextmanager
def sync_debug_mode(mode: int | str) -> Iterator[None]:
    """Set ``torch.cuda.set_sync_debug_mode`` for a while, without its notice that it is a prototype."""

    def switch(mode: int | str) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode")
            torch.cuda.set_sync_debug_mode(mode)

    before = torch.cuda.get_sync_debug_mode()
    switch(mode)
    try:
        yield
    finally:
        switch(before)


def run_watched(work: Callable[[], Gradients]) -> tuple[Gradients, str | None]:
    """Run ``work`` eagerly, and say why it cannot be captured, if so.

    Trying is no way to find out: before torch 2.12 a failed capture leaves the generator and the allocator unusable.
    """
    host_draws = torch.get_rng_state()
    with warnings.catch_warnings(record=True) as caught, sync_debug_mode("warn"):
        warnings.filterwarnings("always", _SYNC_WARNING)
        result = work()
    others = [warning for warning in caught if not str(warning.message).startswith(_SYNC_WARNING)]
    for warning in others:
        warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
    if len(others) < len(caught):
        return result, "a step makes the host wait for the GPU, as .item() or a branch on a tensor does"
    if not torch.equal(host_draws, torch.get_rng_state()):
        return result, "a step draws random numbers on the CPU, which a graph would repeat"
    return result, None


class Values:
    """Copies of tensors, and the state of their device's generator."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = tensors
        self._generator = torch.cuda.default_generators[torch.cuda.current_device()]
        self._draws = self._generator.get_state()
        self.values = [tensor.clone() for tensor in tensors]

    def restore(self) -> None:
        for tensor, values in zip(self._tensors, self.values, strict=True):
            tensor.copy_(values)
        self._generator.set_state(self._draws)


def agree(found: Gradients, expected: Gradients, start: Sequence[Tensor] | None) -> bool:
    """Tell whether ``found`` is within 1% of how far ``expected`` lies from ``start``, or from 0.

    Some CUDA kernels sum in no fixed order, so equality is too much to ask. A diverged member is left out.
    """
    gap = size = 0.0
    for place, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        if ours is None or theirs is None:
            if ours is not theirs:
                return False
            continue
        if not torch.equal(ours.isfinite(), theirs.isfinite()):
            return False
        if theirs.is_floating_point() and theirs.ndim:
            gap += _norm(ours - theirs) ** 2
            size += _norm(theirs if start is None else theirs - start[place]) ** 2
        elif not torch.equal(ours, theirs):  # counters
            return False
    return gap <= 1e-4 * size


def _norm(values: Tensor) -> float:
    return float(torch.linalg.vector_norm(values.nan_to_num(0.0, 0.0, 0.0), dtype=torch.float64))
