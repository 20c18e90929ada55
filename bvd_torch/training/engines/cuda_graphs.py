"""Replaying a training step from a CUDA graph, after checking the replay against an eager step."""

from __future__ import annotations

import gc
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from .protocol import Gradients, Update

# Steps of each batch shape that run eagerly first. They are real steps, so nothing needs undoing; they
# create the optimizer's state and the libraries' workspaces, which a capture must find in place.
WARM_UP = 2
# Augmentation may give batches of many shapes, and each graph keeps memory of its own.
MOST_GRAPHS = 2
# Ctrl-C and saving wait for this many steps of a block.
STEPS_PER_CALL = 8


def available(device: torch.device) -> bool:
    return device.type == "cuda"


def wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


class SideStream:
    """A stream that follows the work queued so far, since the default one cannot be captured."""

    def __init__(self, device: torch.device) -> None:
        # Each priority has its own pool of streams. The caller's graphs are in the default one's, and destroying
        # a graph of ours on one of their streams would free their cuBLAS workspace.
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self._device = device
        self.follow()

    def follow(self) -> None:
        """Make this stream wait for what the current one has queued."""
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self._device))

    def lead(self) -> None:
        """Make the current stream wait for what this one has queued."""
        if self._stream is not None:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)

    @contextmanager
    def between(self) -> Iterator[None]:
        """Run the body on this stream, after the current stream's earlier work and before its later work.

        Neither stream then works while the other may, so tensors can pass between them without ``record_stream``.
        """
        self.follow()
        try:
            with self.use():
                yield
        finally:
            self.lead()

    def use(self) -> AbstractContextManager[None]:
        return nullcontext() if self._stream is None else torch.cuda.stream(self._stream)

    def finish(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()


@dataclass(frozen=True)
class _Replay:
    graph: torch.cuda.CUDAGraph
    indices: Sequence[Tensor]
    gradients: Gradients


class GraphedStep:
    """A step, with one graph for each batch shape. Call it on one side stream, and close it at the block's end.

    The graphs hold the update too if that is capturable, and otherwise the gradients alone.
    """

    def __init__(self, gradients: Callable[..., Gradients], update: Update, tensors: Sequence[Tensor]) -> None:
        self._gradients = gradients
        self._update = update
        self._tensors = tensors
        self._holds_update = update.capturable
        self._graphs: list[torch.cuda.CUDAGraph] = []  # with those that failed
        self._replays: dict[tuple[torch.Size, ...], _Replay] = {}
        self._eager_steps: Counter[tuple[torch.Size, ...]] = Counter()
        self._given_up = False

    def __call__(self, *indices: Tensor) -> None:
        shapes = tuple(tensor.shape for tensor in indices)
        if replay := self._replays.get(shapes):
            for fixed, tensor in zip(replay.indices, indices, strict=True):
                fixed.copy_(tensor)
            replay.graph.replay()
            if not self._holds_update:
                self._update.apply(replay.gradients)
        elif self._given_up or self._eager_steps[shapes] < WARM_UP or len(self._replays) == MOST_GRAPHS:
            self._eager_steps[shapes] += 1
            self._update.apply(self._gradients(*indices))
        elif reason := self._capture([tensor.clone(memory_format=torch.contiguous_format) for tensor in indices]):
            self.close()
            self._given_up = True
            warnings.warn(f"training goes on without a CUDA graph, which is slower: {reason}", stacklevel=2)

    def close(self) -> None:
        """Destroy the graphs, all at once: each frees the cuBLAS workspace that the others on its stream write to."""
        if self._graphs:
            torch.cuda.synchronize()
        self._replays.clear()
        while self._graphs:
            self._graphs.pop().reset()

    def _work(self, indices: Sequence[Tensor]) -> Gradients:
        gradients = self._gradients(*indices)
        if self._holds_update:
            self._update.apply(gradients)
        return gradients

    def _capture(self, indices: list[Tensor]) -> str | None:
        """Take this step eagerly, then again by replay from the same state. Returns why there is no graph, if so.

        The eager result is kept.
        """
        state = [tensor.detach() for tensor in (*self._tensors, *self._update.state())]
        before = Values(state)
        gradients, reason = run_watched(partial(self._work, indices))
        gradients = [None if gradient is None else gradient.clone() for gradient in gradients]
        if reason is None:
            after = Values(state)
            self._graphs.append(graph := torch.cuda.CUDAGraph())
            try:
                replay = _Replay(graph, indices, capture(graph, partial(self._work, indices)))
                before.restore()
                graph.replay()
                if agree(replay.gradients, gradients, None) and agree(state, after.values, before.values):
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
        if not self._holds_update:
            self._update.apply(gradients)
        return reason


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
