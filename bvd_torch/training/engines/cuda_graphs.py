"""Replaying a training step from a CUDA graph, after checking the replay against an eager step."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from .protocol import Gradients, Update

# Steps of each batch shape that run eagerly first. They are real steps, so nothing needs undoing; they
# create the optimizer's state and the libraries' workspaces, which a capture must find in place.
WARM_UP = 2


def available(device: torch.device) -> bool:
    return device.type == "cuda"


def wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


class SideStream:
    """A stream that follows the work queued so far, since the default one cannot be captured."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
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
        """Run the body on this stream, after the current stream's earlier work and before its later work."""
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


def capture(work: Callable[[], Gradients]) -> tuple[Callable[[], None], Gradients]:
    """Record ``work`` without running it. Each call of the returned function runs it and refills its result."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.current_stream().synchronize()
    graph.capture_begin(capture_error_mode="thread_local")
    try:
        result = work()
    except BaseException:
        with suppress(RuntimeError):
            graph.capture_end()
        raise
    graph.capture_end()
    return graph.replay, result


@dataclass(frozen=True)
class _Graph:
    replay: Callable[[], None]
    gradients: Gradients
    indices: Sequence[Tensor]
    holds_update: bool


class GraphedStep:
    """A step, with one graph for each batch shape.

    The graph holds the update too while that is capturable, and otherwise the gradients alone.
    """

    def __init__(self, gradients: Callable[..., Gradients], update: Update, tensors: Sequence[Tensor]) -> None:
        self._gradients, self._update, self._tensors = gradients, update, tensors
        self._graphs: dict[tuple[torch.Size, ...], _Graph] = {}
        self._eager_steps: Counter[tuple[torch.Size, ...]] = Counter()
        self._given_up = False

    def __call__(self, *indices: Tensor) -> None:
        shapes = tuple(tensor.shape for tensor in indices)
        graph = self._graphs.get(shapes)
        if graph is not None and graph.holds_update == self._update.capturable:
            for fixed, tensor in zip(graph.indices, indices, strict=True):
                fixed.copy_(tensor)
            graph.replay()
            if not graph.holds_update:
                self._update.apply(graph.gradients)
        elif self._given_up or self._eager_steps[shapes] < WARM_UP or (shapes not in self._graphs and self._full()):
            self._eager_steps[shapes] += 1
            self._update.apply(self._gradients(*indices))
        elif checked := self._capture([tensor.clone(memory_format=torch.contiguous_format) for tensor in indices]):
            self._graphs[shapes] = checked
        else:
            self._graphs, self._given_up = {}, True

    def _full(self) -> bool:
        """Augmentation may give batches of many shapes, and each graph keeps memory of its own."""
        return len(self._graphs) >= 2

    def _capture(self, indices: list[Tensor]) -> _Graph | None:
        """Take this step eagerly, then again by replay from the same state. The eager result is kept."""
        holds_update, generator = self._update.capturable, _generator(indices[0].device)

        def work() -> Gradients:
            gradients = self._gradients(*indices)
            if holds_update:
                self._update.apply(gradients)
            return gradients

        state = [tensor.detach() for tensor in (*self._tensors, *self._update.state())]
        before, draws_before = [tensor.clone() for tensor in state], generator.get_state()
        host_draws = torch.get_rng_state()
        gradients = [None if gradient is None else gradient.clone() for gradient in work()]
        after, draws_after = [tensor.clone() for tensor in state], generator.get_state()
        graph: _Graph | None
        try:
            if generator is not torch.default_generator and not torch.equal(host_draws, torch.get_rng_state()):
                raise RuntimeError("a step draws random numbers on the CPU, which a graph would repeat")
            graph = _Graph(*capture(work), indices, holds_update)
            _restore(state, before)
            generator.set_state(draws_before)
            graph.replay()
            if not (_agree(graph.gradients, gradients, None) and _agree(state, after, before)):
                raise RuntimeError("its first replay differed from an eager step")
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            graph, cause = None, str(error).strip().partition("\n")[0]
            warnings.warn(f"training goes on without a CUDA graph, which is slower: {cause}", stacklevel=2)
        _restore(state, after)
        generator.set_state(draws_after)
        if not holds_update:
            self._update.apply(gradients)
        return graph


def _generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


def _restore(state: Sequence[Tensor], saved: Sequence[Tensor]) -> None:
    for tensor, values in zip(state, saved, strict=True):
        tensor.copy_(values)


def _agree(found: Gradients, expected: Gradients, start: Sequence[Tensor] | None) -> bool:
    """Whether ``found`` is within 1% of how far ``expected`` lies from ``start``, or from 0.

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
