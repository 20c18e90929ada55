"""The list of engines, and the one rule for choosing among them."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import closing
from dataclasses import replace

import torch

from .._utils import torch_compat
from .._utils.refusal import UnsupportedByEngine
from ..identity import restorer
from .device_dataset import LazyDataset, wait
from .engines import loop, stacked, streams
from .engines.dense import is_dense
from .engines.fused import engine as fused
from .engines.guards import explain
from .engines.protocol import Prepared
from .fit import FitContext, Workload
from .job import Block, Footprint, Job, footprint
from .trainer import saved_choice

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


class Choice:
    """The engines to try for a job, in order. Iterating prepares each, and passes over those that cannot be.

    Trials, timings and abandoned attempts leave no trace in the user's objects.
    """

    def __init__(self, job: Job) -> None:
        self.job = job
        self._restore = restorer(job.config.model, job.config.functions())
        self.order: list[str] = []
        self.passed_over: dict[str, str] = {}  # why each faster engine does not train the job
        self.unexpected: list[str] = []  # the engines that failed without refusing
        self._prepared: dict[str, Prepared] = {}

    def __iter__(self) -> Iterator[Prepared]:
        for name in self.order:
            if (prepared := self.prepare(name)) is not None:
                self.passed_over.pop(name, None)
                self._restore()
                yield prepared

    def prepare(self, name: str) -> Prepared | None:
        """Prepare an engine once, or note why it cannot be."""
        if name not in self._prepared:
            self._restore()
            try:
                self._prepared[name] = ENGINES[name](self.job)
            except Exception as error:
                self._restore()
                self.note_failure(name, error)
        return self._prepared.get(name)

    def note_failure(self, name: str, error: Exception) -> None:
        """Note why an engine failed, or raise if no other may take its place."""
        named = self.job.config.engine != "auto"
        if named and isinstance(error, UnsupportedByEngine):
            raise ValueError(f"engine {name!r} cannot train this net: {explain(error)}. Use engine='auto'") from error
        if named or name == "loop":
            raise error
        self.passed_over[name] = explain(error)
        if not isinstance(error, UnsupportedByEngine | torch.OutOfMemoryError):
            self.unexpected.append(name)


def choose_engine(job: Job, context: FitContext) -> Choice:
    """Rank the engines for a job. Under ``"auto"`` the last is the loop, which takes anything."""
    choice = Choice(job)
    if isinstance(job.pool, LazyDataset) and job.config.engine != "loop":
        for name in ("stacked", "fused", "streams") if job.config.engine == "auto" else [job.config.engine]:
            choice.note_failure(name, UnsupportedByEngine("only the loop trains on lazy data, which is not in memory"))
    elif job.config.engine != "auto":
        choice.order = [job.config.engine]
        return choice
    elif saved := saved_choice(context):
        choice.order, choice.passed_over = [saved[0]], saved[1]
    elif job.device.type == "cuda":
        _rank_on_cuda(choice, context.earlier_engine)
    else:
        members = context.total_members or job.members
        choice.order, choice.passed_over = _rank_on_cpu(job, footprint(job), members)
    if "loop" not in choice.order:
        choice.order.append("loop")
    return choice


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


def _rank_on_cuda(choice: Choice, earlier_engine: str | None) -> None:
    """Rank by timing where the job repays that, unless stored members have decided it."""
    job = choice.job
    choice.order = ["stacked", "streams"]
    if earlier_engine is not None:
        choice.passed_over = dict.fromkeys(choice.order, f"the stored members were trained by {earlier_engine!r}")
        choice.order = [earlier_engine]
        return
    worth_timing = job.timeline.steps >= WORTH_TIMING * TIMED_STEPS
    if worth_timing and not is_dense(job.probe_model, job.pool):
        _rank_by_timing(choice)
    elif any(map(torch_compat.is_convolution, job.probe_model.modules())):
        choice.order.reverse()
        choice.passed_over["stacked"] = "stacked convolutions are often slower, and the job is too short to time"
    if worth_timing:
        _put_fused_first_if_faster(choice)


def _rank_by_timing(choice: Choice) -> None:
    seconds = {name: taken for name in (*choice.order, "loop") if (taken := _timed(choice, name)) is not None}
    ranked = sorted(seconds, key=seconds.__getitem__)
    for name in ranked[1:]:
        if name != "loop":
            choice.passed_over[name] = f"timed at {seconds[name] / seconds[ranked[0]]:.2f} times {ranked[0]!r}"
    choice.order = ranked[: ranked.index("loop")]


def _put_fused_first_if_faster(choice: Choice) -> None:
    """Time the fused engine, whose one multiprocessor a member loses where members are few and batches large."""
    if (prepared := choice.prepare("fused")) is None:
        return
    job = choice.job
    rival = choice.order[0] if choice.order else "loop"
    key = prepared.kind, prepared.block_size, job.device, job.config.precision, rival
    if key not in _fused_timings:
        if (ours := _timed(choice, "fused")) is None:
            return
        _fused_timings[key] = ours / (_timed(choice, rival) or float("inf"))
    if _fused_timings[key] < 1:
        choice.order.insert(0, "fused")
    else:
        choice.passed_over["fused"] = f"timed at {_fused_timings[key]:.2f} times {rival!r}"


def _timed(choice: Choice, name: str) -> float | None:
    prepared = choice.prepare(name)
    try:
        return None if prepared is None else time_step(prepared, choice.job)
    except Exception as error:
        choice.note_failure(name, error)
        return None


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
