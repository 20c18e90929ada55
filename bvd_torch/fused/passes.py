"""Changes to a graph that leave its result as it is, and what can be told of it as a whole."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from .chain import leading_chain
from .graph import Graph, Op, Storage, View
from .ops import arithmetic
from .ops.activations import Activation, relu
from .ops.batch_norm import BatchNorm
from .ops.concatenation import Concatenation
from .ops.convolution import Convolution
from .ops.dense import Dense
from .ops.operands import Copy, WithEpilogue
from .ops.reduction import BatchSum, Sum


def pruned(graph: Graph) -> Graph:
    """Drop the operations that neither lead to the result nor update running statistics."""
    needed = {graph.result.storage}
    kept = []
    for op in reversed(graph.ops):
        if op.out.storage in needed or (isinstance(op, BatchNorm) and op.uses_batch and op.running):
            needed.update(view.storage for view in op.inputs)
            kept.append(op)
    return Graph(tuple(reversed(kept)), graph.result)


def with_dense_start(graph: Graph) -> Graph:
    """Replace the linear layers that the input goes through first by one ``Dense``."""
    chain, ops = leading_chain(graph)
    if not chain.layers:
        return graph
    linear = [op for op in ops if isinstance(op, Convolution)]
    weights, biases = tuple(op.weight for op in linear), tuple(op.bias for op in linear)
    dense = Dense(ops[-1].out, ops[0].out.shape[1:], chain.input_dropout, chain.layers, weights, biases)
    replaced = {op.out.storage for op in ops}
    return Graph((dense, *(op for op in graph.ops if op.out.storage not in replaced)), graph.result)


def with_epilogues(graph: Graph) -> Graph:
    """Let a convolution or BatchNorm add a skip connection and apply a ReLU, where nothing else reads its result."""
    readers = graph.readers()
    ops: dict[Storage, Op] = {}

    def producer(view: View, out: View) -> WithEpilogue | None:
        found = ops.get(view.storage)
        is_free = isinstance(found, WithEpilogue) and not found.relu and len(readers[view.storage]) == 1
        # It moves to its reader's place, which must not change the order of two updates of running statistics.
        is_free = is_free and all(len(readers[own.storage]) == 1 for own in getattr(found, "running", ()))
        return found if is_free and view.lies_like(out) else None  # type: ignore[return-value]

    for op in graph.ops:
        merged = None
        if isinstance(op, Activation) and op.formula is relu and (source := producer(op.x, op.out)):
            merged = replace(source, relu=True)
        elif isinstance(op, arithmetic.Arithmetic) and op.formula is arithmetic.add:
            for own, other in (op.operands, op.operands[::-1]):
                if (source := producer(own, op.out)) and source.skip is None and other.lies_like(op.out):
                    merged = replace(source, skip=source.out._replace(storage=other.storage))
                    break
        if merged is not None:
            del ops[merged.out.storage]
        ops[op.out.storage] = op if merged is None else replace(merged, out=merged.out._replace(storage=op.out.storage))
    return Graph(tuple(ops.values()), graph.result)


def differentiable(graph: Graph, trained: Collection[str]) -> set[Storage]:
    """Find the storages that depend on a trained weight, other than through a comparison."""
    found = {view.storage for op in graph.ops for view in op.inputs if view.storage.name in trained}
    for op in graph.ops:
        if op.passes_gradient and op.out.dtype is None and any(view.storage in found for view in op.inputs):
            found.add(op.out.storage)
    return found


def is_sum_over_rows(graph: Graph) -> bool:
    """Tell whether the result is a sum of one term for each row, so that the batch may be taken in parts."""
    sums: set[Storage] = set()
    for op in graph.ops:
        summed = [view.storage in sums for view in op.inputs]
        if op.mixes_rows and (any(summed) or not isinstance(op, BatchSum)):
            return False
        if any(summed) and not _is_linear(op, summed):
            return False
        if op.mixes_rows or any(summed):
            sums.add(op.out.storage)
    return graph.result.storage in sums


def _is_linear(op: Op, summed: list[bool]) -> bool:
    formula = op.formula if isinstance(op, arithmetic.Arithmetic) else None
    if formula is arithmetic.multiply or formula is arithmetic.divide:
        return summed == [True, False] or (summed == [False, True] and formula is arithmetic.multiply)
    return (all(summed) and op.passes_gradient) and (
        isinstance(op, Sum | Copy | Concatenation) or formula in (arithmetic.add, arithmetic.subtract)
    )
