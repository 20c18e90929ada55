"""The list of engines, and the rule for choosing among them."""

from __future__ import annotations

import time
from collections.abc import Hashable
from contextlib import closing
from dataclasses import dataclass, field, replace

import torch

from . import blocks
from .checkpointer import saved_choice
from .engines import cuda_graphs
from .engines.fused.engine import FusedEngine, leaves_threads_idle, repays, spec_of
from .engines.loop import LoopEngine
from .engines.protocol import Engine
from .engines.stacked.dense import is_dense
from .engines.stacked.engine import StackedEngine
from .engines.streams import StreamsEngine
from .errors import UnsupportedByEngine, explain
from .factory import has_convolutions
from .fit import FitContext
from .job import Block, Job
from .lazy_dataset import LazyDataset

ENGINES: dict[str, Engine] = {
    engine.name: engine for engine in (LoopEngine(), StackedEngine(), FusedEngine(), StreamsEngine())
}
ENGINE_NAMES = ("auto", *ENGINES)

# A timing takes this many steps of one block under each engine, and counts the later half.
TIMED_STEPS = 12
# It is made only for a job with this many times as many steps.
WORTH_TIMING = 50
# An engine that takes many steps in a call is timed on a call of up to this many.
_TIMED_STEPS_PER_CALL = 128

# The fused engine's time as a multiple of its rival's. A timing can cost more than the job, so a process keeps it.
_fused_timings: dict[Hashable, float] = {}


@dataclass
class Selection:
    """The engines to try in turn, and why each faster one is not among them."""

    engines: list[str]
    passed_over: dict[str, str] = field(default_factory=dict)
    unexpected: list[str] = field(default_factory=list)  # the engines that failed without refusing

    def note_failure(self, engine: str, error: Exception) -> None:
        self.passed_over[engine] = explain(error)
        if engine != "loop" and not isinstance(error, UnsupportedByEngine | torch.OutOfMemoryError):
            self.unexpected.append(engine)


def select_engine(job: Job, context: FitContext) -> Selection:
    """Under ``"auto"`` the last to be tried is the loop, which takes anything."""
    if isinstance(job.pool, LazyDataset):
        return _for_lazy_rows(job.config.engine)
    if job.config.engine != "auto":
        return Selection([job.config.engine])
    if saved := saved_choice(context.saver, job.device):
        selection = Selection([saved[0]], saved[1])
    elif cuda_graphs.available(job.device):
        selection = _on_cuda(job, context.earlier_engine)
        if context.earlier_engine is None and _worth_timing(job):
            _put_fused_first_if_faster(job, selection)
    else:
        total_members = context.total_members or job.members
        selection = _on_cpu(job, total_members)
        if repays(job) and not leaves_threads_idle(job, total_members):
            selection.engines.insert(0, "fused")
    if "loop" not in selection.engines:
        selection.engines.append("loop")
    return selection


def _for_lazy_rows(engine: str) -> Selection:
    reason = "it needs the pool in memory, but the data is lazy"
    if engine not in ("auto", "loop"):
        raise ValueError(f"engine {engine!r} cannot train this net: {reason}; use 'auto'")
    return Selection(["loop"], dict.fromkeys(ENGINES, reason) if engine == "auto" else {})


def _on_cpu(job: Job, total_members: int) -> Selection:
    """From the settings alone, so that a run repeats bit for bit."""
    if is_dense(job.probe_model, job.pool):
        return Selection(["stacked"])
    if total_members == 1:
        return Selection([], {"stacked": "there is only one member"})
    if job.config.block_size is None and blocks.footprint(job).faster_alone:
        return Selection([], {"stacked": "on a CPU, a member this large runs faster alone"})
    return Selection(["stacked"])


def _on_cuda(job: Job, earlier_engine: str | None) -> Selection:
    engines = ["stacked", "streams"]
    if earlier_engine is not None:
        return Selection(
            [earlier_engine], dict.fromkeys(engines, f"the stored members were trained by {earlier_engine!r}")
        )
    if is_dense(job.probe_model, job.pool):
        return Selection(engines)
    if _worth_timing(job):
        return _by_timing(job, [*engines, "loop"])
    if has_convolutions(job.probe_model):
        reason = "grouped convolutions are often slower, and the job is too short to time"
        return Selection(["streams", "stacked"], {"stacked": reason})
    return Selection(engines)


def _worth_timing(job: Job) -> bool:
    return job.timeline.steps >= WORTH_TIMING * TIMED_STEPS


def _by_timing(job: Job, engines: list[str]) -> Selection:
    selection = Selection([])
    seconds = {}
    for name in engines:
        try:
            seconds[name] = time_step(ENGINES[name], job)
        except Exception as error:
            selection.note_failure(name, error)
    ranked = sorted(seconds, key=seconds.__getitem__)
    for name in ranked[1:]:
        if name != "loop":
            selection.passed_over[name] = f"timed at {seconds[name] / seconds[ranked[0]]:.2f} times {ranked[0]!r}"
    selection.engines = ranked[: ranked.index("loop")] if "loop" in ranked else ranked
    return selection


def _put_fused_first_if_faster(job: Job, selection: Selection) -> None:
    """On a GPU it gives each member one multiprocessor, which loses where members are few and batches large."""
    fused = ENGINES["fused"]
    rival = selection.engines[0] if selection.engines else "loop"
    try:
        if reason := fused.supports(job):
            raise UnsupportedByEngine(reason)
        key = spec_of(job), fused.block_size(job), job.device, job.config.precision, rival
        if key not in _fused_timings:
            _fused_timings[key] = time_step(fused, job) / time_step(ENGINES[rival], job)
    except Exception as error:
        selection.note_failure("fused", error)
        return
    if _fused_timings[key] < 1:
        selection.engines.insert(0, "fused")
    else:
        selection.passed_over["fused"] = f"timed at {_fused_timings[key]:.2f} times {rival!r}"


def time_step(engine: Engine, job: Job) -> float:
    """Seconds for a step of one member, on a block that is then thrown away."""
    block = Block(_with_whole_batches(job), range(engine.block_size(job)))
    with closing(engine.start(block)) as runner:
        steps = max(TIMED_STEPS // 2, min(runner.steps_per_call, _TIMED_STEPS_PER_CALL))
        runner.run(TIMED_STEPS // 2)
        cuda_graphs.wait(job.device)
        start = time.perf_counter()
        runner.run(steps)
        cuda_graphs.wait(job.device)
        return (time.perf_counter() - start) / (len(block) * steps)


def _with_whole_batches(job: Job) -> Job:
    """So that the timed steps hold no warm-up of a short batch."""
    timeline = job.timeline
    size = timeline.size - timeline.size % timeline.batch_size
    config = replace(job.config, checkpoints=(), epochs=None, steps=timeline.steps)
    sets = replace(job.sets, rows=job.sets.rows[:, :size], labels=job.sets.labels[:, :size])
    return replace(job, config=config, sets=sets)
