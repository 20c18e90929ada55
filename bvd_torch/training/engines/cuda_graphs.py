"""Replaying a training step from a CUDA graph, after checking the replay against an eager step."""

from __future__ import annotations

import gc
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from math import hypot
from typing import NamedTuple

import torch
from torch import Tensor

from .guards import distance, norm
from .updates import Gradients, Update

# Steps of each batch shape that run eagerly first. They are real steps, so nothing needs undoing; they
# create the optimizer's state and the libraries' workspaces, which a capture must find in place.
WARM_UP = 2
# Augmentation may give batches of many shapes, and each graph keeps memory of its own.
MOST_GRAPHS = 2
# Ctrl-C and saving wait for this many steps of a block.
STEPS_PER_CALL = 8
_SYNC_WARNING = "called a synchronizing CUDA operation"


def side_stream(device: torch.device) -> torch.cuda.Stream | None:
    """Return a stream to capture graphs on, as the default one cannot be captured; or None if there is no GPU."""
    # Each priority has its own pool of streams. The caller's graphs are in the default one's, and destroying
    # a graph of ours on one of their streams would free their cuBLAS workspace.
    return torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None


@contextmanager
def on_side_streams(*side_streams: torch.cuda.Stream | None) -> Iterator[None]:
    """Let these streams work after the current one's earlier work, and before its later work.

    The body begins on the first, and may switch to the others. The current stream is idle meanwhile, so tensors can
    pass to and from it without ``record_stream``.
    """
    streams = [stream for stream in side_streams if stream is not None]
    if not streams:
        yield
        return
    current = torch.cuda.current_stream()
    for stream in streams:
        stream.wait_stream(current)
    try:
        with torch.cuda.stream(streams[0]):
            yield
    finally:
        for stream in streams:
            current.wait_stream(stream)


class _Replay(NamedTuple):
    graph: torch.cuda.CUDAGraph
    indices: Sequence[Tensor]
    gradients: Gradients


class GraphedStep:
    """A step, with one graph for each batch shape. Call it on one side stream, and close it at the block's end.

    The graphs hold the update too if that is capturable, and otherwise the gradients alone. ``tensors`` are the
    weights and buffers that a step changes. With ``eager`` nothing is captured.
    """

    def __init__(self, update: Update, tensors: Sequence[Tensor], *, eager: bool) -> None:
        self._update = update
        self._tensors = tensors
        self._eager = eager
        self._graphs: list[torch.cuda.CUDAGraph] = []  # with those that failed
        self._replays: dict[tuple[torch.Size, ...], _Replay] = {}
        self._eager_steps: Counter[tuple[torch.Size, ...]] = Counter()

    def __call__(self, gradients_of: Callable[..., Gradients], indices: Sequence[Tensor]) -> None:
        """Update the weights by ``gradients_of(*indices)``.

        The function is the same in each call. It is not kept, as a reference cycle would keep a finished block's
        memory.
        """
        if self._eager:
            self._update.apply(gradients_of(*indices))
            return
        shapes = tuple(tensor.shape for tensor in indices)
        if replay := self._replays.get(shapes):
            for fixed, tensor in zip(replay.indices, indices, strict=True):
                fixed.copy_(tensor)
            replay.graph.replay()
            if not self._update.capturable:
                self._update.apply(replay.gradients)
        elif self._eager_steps[shapes] < WARM_UP or len(self._replays) == MOST_GRAPHS:
            self._eager_steps[shapes] += 1
            self._update.apply(gradients_of(*indices))
        elif reason := self._capture(gradients_of, [t.clone(memory_format=torch.contiguous_format) for t in indices]):
            self.close()
            self._eager = True
            warnings.warn(f"training goes on without a CUDA graph, which is slower: {reason}", stacklevel=2)

    def close(self) -> None:
        """Destroy the graphs, all at once: each frees the cuBLAS workspace that the others on its stream write to."""
        if self._graphs:
            torch.cuda.synchronize()
        self._replays.clear()
        while self._graphs:
            self._graphs.pop().reset()

    def _capture(self, gradients_of: Callable[..., Gradients], indices: list[Tensor]) -> str | None:
        """Take this step eagerly, then again by replay from the same state. Return why there is no graph, if so.

        The eager result is kept.
        """

        def work() -> Gradients:
            gradients = gradients_of(*indices)
            if self._update.capturable:
                self._update.apply(gradients)
            return gradients

        state = [tensor.detach() for tensor in (*self._tensors, *self._update.state())]
        before = _Copies(state)
        gradients, reason = _run_watched(work)
        gradients = [None if gradient is None else gradient.clone() for gradient in gradients]
        if reason is None:
            after = _Copies(state)
            self._graphs.append(graph := torch.cuda.CUDAGraph())
            try:
                replay = _Replay(graph, indices, capture(graph, work))
                before.restore()
                graph.replay()
                if _agree(replay.gradients, gradients) and _agree(state, after.values, start=before.values):
                    self._replays[tuple(tensor.shape for tensor in indices)] = replay
                else:
                    reason = "its first replay differed from an eager step"
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                reason = str(error).strip().partition("\n")[0] or repr(error)
            if reason is not None:
                self.close()
            after.restore()
        if not self._update.capturable:
            self._update.apply(gradients)
        return reason


def capture(graph: torch.cuda.CUDAGraph, work: Callable[[], Gradients]) -> Gradients:
    """Record ``work`` on the current stream without running it. Each replay runs it and refills its result."""
    torch.cuda.synchronize()
    torch.cuda.empty_cache()  # a graph has a memory pool of its own, and cached blocks cannot be freed while it grows
    collecting = gc.isenabled()
    gc.disable()  # collecting somebody's dead graph would spoil the capture
    try:
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            result = work()
        except BaseException:
            with suppress(RuntimeError):
                graph.capture_end()
            raise
        graph.capture_end()
        return result
    finally:
        if collecting:
            gc.enable()


@contextmanager
def sync_debug_mode(mode: int | str) -> Iterator[None]:
    """Set ``torch.cuda.set_sync_debug_mode`` for a while, without its notice that it is a prototype."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode(mode)
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)


def _run_watched(work: Callable[[], Gradients]) -> tuple[Gradients, str | None]:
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


class _Copies:
    """Copies of tensors, and of the state of their device's generator."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = tensors
        self._draws = torch.cuda.get_rng_state()
        self.values = [tensor.clone() for tensor in tensors]

    def restore(self) -> None:
        for tensor, values in zip(self._tensors, self.values, strict=True):
            tensor.copy_(values)
        torch.cuda.set_rng_state(self._draws)


def _agree(found: Gradients, expected: Gradients, start: Sequence[Tensor] | None = None) -> bool:
    """Tell whether ``found`` is within 1% of how far ``expected`` lies from ``start``, or from 0.

    Some CUDA kernels sum in no fixed order, so equality is too much to ask.
    """
    gap = size = 0.0
    for place, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        if ours is None or theirs is None:
            if ours is not theirs:
                return False
        elif theirs.is_floating_point() and theirs.ndim:
            gap = hypot(gap, distance(ours, theirs))
            size = hypot(size, norm(theirs if start is None else theirs - start[place]))
        elif distance(ours, theirs):  # counters
            return False
    return gap <= 0.01 * size
