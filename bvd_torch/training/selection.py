"""The choice of engine: which ones are tried, in what order, and why the others are not."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace

from torch import nn

from . import blocks
from .checkpointer import Checkpointer, saved_choice
from .checks.trial import check_stacking
from .engines import cuda_graphs, loop, streams
from .engines.stacked import engine as stacked
from .engines.stacked.dense import is_dense
from .factory import ModelFactory, has_convolutions
from .job import Finished, Job, UnsupportedByEngine

ENGINES = ("auto", "loop", "stacked", "streams")
_TRAIN = {"loop": loop.train_block, "stacked": stacked.train_block, "streams": streams.train_block}

# A timing takes this many steps of one block under each engine, and counts the later half.
TIMED_STEPS = 12
# It is made only for a job with this many times as many steps.
WORTH_TIMING = 50


@dataclass(frozen=True)
class Choice:
    """The engine that ran, and why each faster one did not."""

    engine: str
    passed_over: dict[str, str]


class Chooser:
    """``probe_model`` is a module like the members', on the device."""

    def __init__(self, job: Job, members: ModelFactory, probe_model: nn.Module) -> None:
        self._job, self._members, self._spare = job, members, probe_model
        self._dense = is_dense(probe_model, job.pool)
        self._reasons: dict[str, str] = {}
        self._footprint: blocks.Footprint | None = None

    def train(self) -> tuple[Choice, Finished]:
        forced = self._job.config.engine != "auto"
        *fast, last = [self._job.config.engine] if forced else self._candidates()
        for engine in fast:
            try:
                return self._train(engine)
            # Whatever goes wrong in a fast engine, the loop either does it right or raises the user's own error.
            except Exception as error:
                self._reasons[engine] = _reason(error)
        try:
            return self._train(last)
        except Exception as error:
            if last == "loop":
                raise
            raise ValueError(f"engine {last!r} cannot train this net: {_reason(error)}; use 'auto'") from error

    def _train(self, engine: str) -> tuple[Choice, Finished]:
        if engine == "streams" and not cuda_graphs.available(self._job.device):
            raise UnsupportedByEngine(f"it needs CUDA, but the device is {self._job.device}")
        # A dense stack with a built-in loss is right by construction; anything else must be shown to be.
        if engine == "stacked" and (not self._dense or callable(self._job.config.loss)):
            check_stacking(self._job, self._members)
        choice = Choice(engine, {name: why for name, why in self._reasons.items() if name != engine})
        with self._job.attempt() as job:
            checkpointer = Checkpointer(job, engine, choice.passed_over)
            size = checkpointer.block_size or self._block_size(engine)
            return choice, blocks.in_blocks(job, self._members, _TRAIN[engine], size, checkpointer)

    def _member(self) -> blocks.Footprint:
        self._footprint = self._footprint or blocks.footprint(self._job, self._spare)
        return self._footprint

    def _block_size(self, engine: str) -> int:
        if engine == "loop":
            return 1
        return blocks.block_size(self._job, self._member(), streams.MOST_MEMBERS if engine == "streams" else None)

    def _candidates(self) -> list[str]:
        """Ends with the loop, which takes anything."""
        job = self._job
        if saved := saved_choice(job):
            self._reasons = saved[1]
            return list(dict.fromkeys([saved[0], "loop"]))
        if not cuda_graphs.available(job.device):
            if slow := self._slow_on_cpu():
                self._reasons["stacked"] = slow
            return ["loop"] if slow else ["stacked", "loop"]
        order = ["stacked", "streams"]
        if job.earlier_engine is not None:
            kept = job.earlier_engine
            self._reasons = dict.fromkeys(order, f"the stored members were trained by {kept!r}")
            return list(dict.fromkeys([kept, "loop"]))
        if self._dense:
            return [*order, "loop"]
        if job.steps >= WORTH_TIMING * TIMED_STEPS:
            return self._by_timing(order)
        if has_convolutions(self._spare):
            self._reasons["stacked"] = "grouped convolutions are often slower, and the job is too short to time"
            order.reverse()
        return [*order, "loop"]

    def _slow_on_cpu(self) -> str | None:
        """From the settings alone, so that a run repeats bit for bit."""
        if self._dense:
            return None
        if len(self._job.seeds) == 1 and not self._job.in_company:
            return "there is only one member"
        if self._job.config.block_size is None and self._member().faster_alone:
            return "on a CPU, a member this large runs faster alone"
        return None

    def _by_timing(self, engines: list[str]) -> list[str]:
        seconds = {}
        for engine in (*engines, "loop"):
            try:
                seconds[engine] = self._time(engine)
            except Exception as error:
                self._reasons[engine] = _reason(error)
        ranked = sorted(seconds, key=seconds.__getitem__)
        for engine in set(ranked[1:]) - {"loop"}:
            self._reasons[engine] = f"timed at {seconds[engine] / seconds[ranked[0]]:.2f} times {ranked[0]!r}"
        return [*(ranked[: ranked.index("loop")] if "loop" in ranked else ranked), "loop"]

    def _time(self, engine: str) -> float:
        """Seconds for a step of one member, on a block that is then thrown away."""
        size = self._block_size(engine)
        stamps: list[float] = []

        def stamp(_: float) -> None:
            if len(stamps) + 1 in (TIMED_STEPS // 2, TIMED_STEPS):
                cuda_graphs.wait(self._job.device)
            stamps.append(time.perf_counter())
            if len(stamps) == TIMED_STEPS:
                raise _Timed

        # Whole batches alone, so that the second half holds no warm-up of a short one.
        whole = self._job.size // self._job.batch_size * self._job.batch_size
        config = replace(self._job.config, checkpoints=(), epochs=None, steps=self._job.steps)
        rows, labels = self._job.rows[:, :whole], self._job.labels[:, :whole]
        job = replace(self._job, config=config, rows=rows, labels=labels, advance=stamp, saver=None)
        try:
            _TRAIN[engine](job, self._members, range(size), Checkpointer(job, engine, {}))
        except _Timed:
            return (stamps[-1] - stamps[TIMED_STEPS // 2 - 1]) / (size * TIMED_STEPS / 2)
        raise AssertionError("a job that is timed has more steps than the timing")


class _Timed(Exception):
    """Ends a training once it has been timed."""


def _reason(error: Exception) -> str:
    text = str(error) if isinstance(error, UnsupportedByEngine) else f"{type(error).__name__}: {error}"
    return text.strip().partition("\n")[0]
