"""Tracing a net into the graphs that a kernel runs: its loss at each batch size, and its prediction."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._utils.refusal import UnsupportedByEngine
from . import passes
from .graph import Graph, Shape
from .ops.batch_norm import BatchNorm
from .ops.inputs import Input
from .ops.operands import copied, in_lanes
from .tracing import Tracer, Weights, refuse


class Source(NamedTuple):
    """An argument of a traced function: its name as an ``Input``, and a row's shape or None for one number."""

    name: str
    shape: Shape | None
    dtype: torch.dtype | None = None  # of integers
    limits: tuple[float, float] | None = None  # its least and greatest value, if they are known


@dataclass(frozen=True)
class Graphs:
    """What all the members of a job compute. It can be hashed, so that equal nets share their programs."""

    training: tuple[tuple[int, Graph], ...]  # for each batch size
    evaluation: Graph
    written: frozenset[str]  # the running statistics
    counters: tuple[str, ...]  # the buffers to which each step adds 1


def trace(
    weights: Weights,
    function: Callable[..., Any],
    sources: Sequence[Source],
    batch: int,
    device: torch.device,
    most_dropout: float = 1.0,
) -> tuple[Graph, tuple[str, ...]]:
    """Trace a function of the sources that returns a tensor. Also gives the counters that it adds to."""
    tracer = Tracer(weights, batch, device, most_dropout)
    arguments = []
    for source in sources:
        view = tracer.new(() if source.shape is None else (1, *source.shape))
        view = view._replace(axis=0 if batch > 1 and source.shape is not None else None, dtype=source.dtype)
        arguments.append(tracer.stand_in(tracer.add(Input(view, source.name))))
        if source.limits is not None:
            tracer.ranges[view.storage] = source.limits
    try:
        with tracer:
            result: Tensor = function(*arguments)
    except Exception as error:  # if the fault is the user's, the loop raises it again
        failure = f"forward or the loss raises {type(error).__name__} when it is traced with a batch of {batch}"
        raise UnsupportedByEngine(tracer.refusal or failure) from error
    if tracer.refusal is not None:
        raise UnsupportedByEngine(tracer.refusal)
    view = in_lanes(tracer, result)
    if result.ndim and batch > 1 and (view.axis, view.shape[0]) != (0, 1):
        refuse("outputs that do not have one row for each row of the batch")
    view = view if view.is_contiguous and view.storage.size == prod(view.shape) else copied(tracer, view)
    return passes.pruned(Graph(tuple(tracer.ops), view)), tuple(tracer.counters)


def join(
    weights: Weights,
    training: dict[int, tuple[Graph, tuple[str, ...]]],
    evaluations: Sequence[tuple[Graph, tuple[str, ...]]],
) -> Graphs:
    """Check that the traces of a net's loss by batch size, and of its prediction at some sizes, fit together."""
    (evaluation, counted), *others = evaluations
    counters, *other_counters = (own for _, own in training.values())
    if counted or any(op.mixes_rows for op in evaluation.ops):
        refuse("statistics of the batch in evaluation mode, as BatchNorm takes without running statistics")
    if any(other != evaluations[0] for other in others) or any(
        Counter(own) != Counter(counters) for own in other_counters
    ):
        refuse("a forward that depends on the size of the batch")
    ops = (op for graph, _ in training.values() for op in graph.ops if not isinstance(op, BatchNorm))
    read = weights.folded | {view.storage.name for op in ops for view in op.inputs}
    for name in read & {*weights.written, *counters}:
        refuse(f"computing with the buffer {name!r}, which training changes")
    graphs = tuple((size, graph) for size, (graph, _) in training.items())
    return Graphs(graphs, evaluation, frozenset(weights.written), counters)
