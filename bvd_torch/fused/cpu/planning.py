"""From a net's graphs to its programs: a training step for each batch size, and a batch of predictions."""

from __future__ import annotations

from functools import lru_cache
from math import prod

from ..._utils.refusal import UnsupportedByEngine
from .. import passes
from ..graph import Graph
from ..graphs import Graphs
from ..kernel import Recipe
from ..ops.dense import Dense
from ..ops.inputs import Input, write_rows
from .compiler import Int, Reals
from .emit import loop
from .products import Matrix
from .program import FIRST_ROW, STEP, Call, Plan, Program
from .state import Layout, update_all
from .values import Pointer, Target, lane_numbers, lanes, splat, where

# Where rows do not depend on each other, a batch is taken in parts whose tensors stay in the cache.
_DENSE_CHUNK_ROWS = 128
_CHUNK_ROWS = 64


class Programs:
    """The training programs are planned at once, and those that predict when they are first needed."""

    def __init__(self, graphs: Graphs, recipe: Recipe, target: Target) -> None:
        traced = [graphs.evaluation, *(graph for _, graph in graphs.training)]
        widths = {op.source: op.out.numel for graph in traced for op in graph.ops if isinstance(op, Input)}
        if "x" not in widths or "labels" not in widths:
            raise UnsupportedByEngine("the fused engine needs a loss that depends on both the inputs and the labels")
        self.input_width, self.label_width = widths["x"], widths["labels"]
        # Of a step for one row, roughly. An element of a tensor costs about as much as 16 products.
        self.operations = 6 * sum(op.products + 16 * op.out.numel for op in traced[1].ops)
        self.output_shape = graphs.evaluation.result.shape[1:]
        for dense in (True, False):  # a dense start needs its weights laid out for it in every graph
            fused = [passes.with_epilogues(passes.with_dense_start(graph) if dense else graph) for graph in traced]
            self.layout = Layout(fused, graphs.written, recipe, target)
            starts = [graph.ops[0] for graph in fused if isinstance(graph.ops[0], Dense)]
            if all(weight.storage.name in self.layout.rearranged for start in starts for weight in start.weights):
                break
        self.chunk_rows = _DENSE_CHUNK_ROWS if starts else _CHUNK_ROWS
        self._evaluation = fused[0]
        self._programs: dict[tuple[int, bool], Program] = {}
        reached = []
        for (size, _), graph in zip(graphs.training, fused[1:], strict=True):
            plan = self._plan_step(graph, size)
            self._programs[size, True] = plan.finish()
            reached.append(plan.reached)
        if not reached[0] or any(other != reached[0] for other in reached):
            raise UnsupportedByEngine("no weight is trained, or which ones are depends on the size of the batch")
        self.working_bytes = max(program.working_size for program in self._programs.values()) * target.itemsize

    def get(self, rows: int, *, training: bool) -> Program:
        if not training and (rows, False) not in self._programs:
            self._programs[rows, False] = self._plan_prediction(rows).finish()
        return self._programs[rows, training]

    def _plan_step(self, graph: Graph, batch: int) -> Plan:
        recipe = self.layout.recipe
        plan = Plan(self.layout, batch, training=True)
        chunk = min(batch, self.chunk_rows) if passes.is_sum_over_rows(graph) and not recipe.mix else batch
        whole = batch - batch % chunk
        differentiable = passes.differentiable(graph, recipe.group_of)
        for start, stop in [(0, whole), (whole, batch)][: 1 + (whole < batch)]:
            plan.begin(min(chunk, stop - start), differentiable)
            with plan.repeat(FIRST_ROW, start, stop, chunk):
                for op in graph.ops:
                    op.forward(plan)
                if plan.wants(graph.result):
                    plan.add(_start_backward, plan[graph.result].data, plan.gradient_to(graph.result).data, plan.pitch)
                for op in reversed(graph.ops):
                    if plan.has_gradient(op.out):
                        op.backward(plan)
        update_all(plan)
        return plan

    def _plan_prediction(self, rows: int) -> Plan:
        plan = Plan(self.layout, rows, training=False)
        for op in self._evaluation.ops:
            op.forward(plan)
        write_rows(plan, Matrix(plan[self._evaluation.result].data, plan.pitch), prod(self.output_shape))
        return plan


programs_of = lru_cache(maxsize=8)(Programs)


def _start_backward(words: Pointer, loss: Reals, gradient: Reals, pitch: Int) -> None:
    """Record the loss. Every lane holds it, and a gradient is the sum over the lanes, so one of them gets the 1."""
    call = Call.at(words)
    call.out[call.cursor[STEP]] += loss[0]
    for at in loop(pitch, lanes()):
        gradient.store(at, splat(0))
    gradient.store(0, where(lane_numbers().equals(0), splat(1), 0))
