"""The list of engines, and the one rule for choosing among them."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Hashable
from contextlib import closing
from dataclasses import replace
from math import inf
from typing import TypeVar

import torch

from .._utils import torch_compat
from .._utils.refusal import UnsupportedByEngine
from ..identity import restorer
from .device_dataset import DeviceDataset, LazyDataset, wait
from .engines import loop, stacked, streams
from .engines.dense import is_dense
from .engines.fused import engine as fused
from .engines.guards import explain
from .engines.protocol import Prepared
from .fit import FitContext, Workload
from .job import Block, Footprint, Job, footprint
from .trainer import Trainer, saved_choice

Result = TypeVar("Result")

ENGINES: dict[str, Callable[[Job], Prepared]] = {
    "loop": loop.prepare,
    "stacked": stacked.prepare,
    "fused": fused.prepare,
    "streams": streams.prepare,
}
ENGINE_NAMES = ("auto", *ENGINES)

# A timing takes this many steps of one block under each engine, and counts the later half.
TIMED_STEPS = 12
# It is made only for a job with this many times as many steps.
WORTH_TIMING = 50
# An engine that takes many steps in a call is timed on a call of up to this many.
_TIMED_STEPS_PER_CALL = 128
# The memory of a large GPU, and about the operations that repay starting a task of their own.
_GPU_BYTES = 80 * 2**30
_WORTH_A_TASK = 1e11

# The fused engine's time as a multiple of its rival's. A timing can cost more than the job, so a process keeps it.
_fused_timings: dict[Hashable, float] = {}


def train_under_best_engine(job: Job, points: DeviceDataset, context: FitContext) -> Trainer:
    """Try the engines in turn, and return the trainer that finished.

    An error of the user's is raised by the loop as it is. One that the loop does not repeat was the engine's own.
    """
    attempts = _Attempts(job)

    def train(engine: Prepared) -> Trainer:
        attempts.passed_over.pop(engine.name, None)
        return Trainer(engine, job, points, context, attempts.passed_over).fit()

    for name in choose_engine(attempts, context):
        if trainer := attempts.run(name, train):
            break
    assert trainer is not None  # the last engine raises its error
    for failed in attempts.unexpected:
        warnings.warn(
            f"engine {failed!r} failed unexpectedly ({attempts.passed_over[failed]}), so {name!r} trained the "
            f"members. The results are sound. Please report it, with the traceback that engine={failed!r} gives",
            RuntimeWarning,
            stacklevel=2,
        )
    return trainer


class _Attempts:
    """Tries engines on a job. Trials, timings and abandoned attempts leave no trace in the user's objects."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.passed_over: dict[str, str] = {}  # why each faster engine does not train the job
        self.unexpected: list[str] = []  # the engines that failed without refusing
        self._restore = restorer(job.config.model, job.config.functions())
        self._prepared: dict[str, Prepared] = {}

    def run(self, name: str, work: Callable[[Prepared], Result]) -> Result | None:
        """Do some work with an engine. If that fails, note why and return None, or raise if no other may step in."""
        self._restore()
        try:
            return work(self._prepared.get(name) or self._prepare(name))
        except Exception as error:
            refused = isinstance(error, UnsupportedByEngine)
            if self.job.config.engine != "auto" and refused:
                raise ValueError(f"engine {name!r} cannot train this net: {explain(error)}. Use 'auto'") from error
            if self.job.config.engine != "auto" or name == "loop":
                raise
            self.passed_over[name] = explain(error)
            if not refused and not isinstance(error, torch.OutOfMemoryError):
                self.unexpected.append(name)
            return None

    def _prepare(self, name: str) -> Prepared:
        if isinstance(self.job.pool, LazyDataset) and name != "loop":
            raise UnsupportedByEngine("only the loop trains on lazy data, which is not in memory")
        try:
            self._prepared[name] = ENGINES[name](self.job)
        finally:
            self._restore()
        return self._prepared[name]


def choose_engine(attempts: _Attempts, context: FitContext) -> list[str]:
    """Name the best engine, and then those to fall back on. Under ``"auto"`` the loop is last, as it takes anything."""
    job = attempts.job
    if job.config.engine != "auto":
        return [job.config.engine]
    if isinstance(job.pool, LazyDataset):
        order = ["stacked", "fused", *["streams"] * (job.device.type == "cuda")]  # each says why it cannot
    elif saved := saved_choice(context):
        order, attempts.passed_over = [saved[0]], saved[1]
    elif job.device.type == "cuda":
        order = _rank_on_cuda(attempts, context.earlier_engine)
    else:
        order, attempts.passed_over = _rank_on_cpu(job, footprint(job), context.total_members or job.members)
    return [*order, "loop"]


def _rank_on_cpu(job: Job, member: Footprint, total_members: int) -> tuple[list[str], dict[str, str]]:
    """Return the order to try, and why any engine is left out. Only settings count, so that a run repeats exactly."""
    first = ["fused"] if fused.worth_fusing(job, member, total_members) else []
    if is_dense(job.probe_model, job.pool):
        return [*first, "stacked"], {}
    if total_members == 1:
        return first, {"stacked": "there is only one member, so there is nothing to stack"}
    if job.config.block_size is None and member.faster_alone:
        return first, {"stacked": "on a CPU, a member this large runs faster alone"}
    return [*first, "stacked"], {}


def _rank_on_cuda(attempts: _Attempts, earlier_engine: str | None) -> list[str]:
    """Rank by timing where the job repays that, unless stored members have decided it."""
    job = attempts.job
    order = ["stacked", "streams"]
    if earlier_engine is not None:
        attempts.passed_over = dict.fromkeys(order, f"the stored members were trained by {earlier_engine!r}")
        return [earlier_engine]
    worth_timing = job.timeline.steps >= WORTH_TIMING * TIMED_STEPS
    if worth_timing and not is_dense(job.probe_model, job.pool):
        seconds = {name: taken for name in (*order, "loop") if (taken := _timed(attempts, name)) is not None}
        ranked = sorted(seconds, key=seconds.__getitem__)
        for name in ranked[1:]:
            if name != "loop":
                attempts.passed_over[name] = f"timed at {seconds[name] / seconds[ranked[0]]:.2f} times {ranked[0]!r}"
        order = ranked[: ranked.index("loop")]
    elif any(map(torch_compat.is_convolution, job.probe_model.modules())):
        order.reverse()
        attempts.passed_over["stacked"] = "stacked convolutions are often slower, and the job is too short to time"
    if worth_timing and _fused_is_faster(attempts, rival=order[0] if order else "loop"):
        return ["fused", *order]
    return order


def _fused_is_faster(attempts: _Attempts, rival: str) -> bool:
    """Time the fused engine, which loses with few members and large batches, as each has one multiprocessor."""
    if (prepared := attempts.run("fused", lambda engine: engine)) is None:
        return False
    key = prepared.kind, prepared.block_size, attempts.job.device, attempts.job.config.precision, rival
    if key not in _fused_timings:
        if (ours := _timed(attempts, "fused")) is None:
            return False
        _fused_timings[key] = ours / (_timed(attempts, rival) or inf)
    if _fused_timings[key] >= 1:
        attempts.passed_over["fused"] = f"timed at {_fused_timings[key]:.2f} times {rival!r}"
    return _fused_timings[key] < 1


def _timed(attempts: _Attempts, name: str) -> float | None:
    return attempts.run(name, lambda engine: time_step(engine, attempts.job))


def time_step(engine: Prepared, job: Job) -> float:
    """Time a step of one member in seconds, on a block that is then thrown away."""
    # Without the short batch, the timed steps hold no warm-up for it.
    size = job.timeline.size - job.timeline.size % job.timeline.batch_size
    config = replace(job.config, checkpoints=(), epochs=None, steps=job.timeline.steps)
    sets = replace(job.sets, rows=job.sets.rows[:, :size], labels=job.sets.labels[:, :size])
    block = Block(replace(job, config=config, sets=sets), range(engine.block_size))
    with closing(engine.start(block)) as runner:
        steps = max(TIMED_STEPS // 2, min(runner.steps_per_call, _TIMED_STEPS_PER_CALL))
        runner.run(TIMED_STEPS // 2)
        wait(job.device)
        start = time.perf_counter()
        runner.run(steps)
        wait(job.device)
        return (time.perf_counter() - start) / (len(block) * steps)


def workload_of(job: Job, *, cuda: bool, lazy: bool) -> Workload:
    """Estimate one member's cost, and how many members the likely engine trains together."""
    config = job.config
    member = footprint(job)
    cost = job.timeline.steps * member.operations(job.timeline.batch_size)
    if config.block_size is not None or lazy:
        return Workload(config.block_size or 1, cost)
    if cuda:
        return Workload(member.gpu_block(_GPU_BYTES), cost)
    order, _ = _rank_on_cpu(job, member, total_members=2 * torch.get_num_threads())
    block = member.cpu_block if config.engine == "stacked" or "stacked" in order else 1
    if config.engine == "fused" or (config.engine == "auto" and "fused" in order):
        block += -block % torch.get_num_threads()  # a member for each thread
    return Workload(block * max(1, int(_WORTH_A_TASK / (block * cost))), cost)
