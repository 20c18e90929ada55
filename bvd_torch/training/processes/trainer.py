"""The trainer that hands the loop's members to worker processes."""

from __future__ import annotations

import math
import sys
import warnings
from dataclasses import replace
from multiprocessing.connection import wait
from typing import Any

from torch import Tensor, nn

from ..._utils.mutation import MutationWatch
from ..._utils.python_state import restorer
from ..device_dataset import DeviceDataset
from ..engines.protocol import Engine
from ..errors import UnsupportedByEngine, explain
from ..fit import FitContext
from ..job import Block, Job
from ..train_state import NotResumable
from ..trainer import BlockTraining, Trainer
from .planning import Workers, user_code, why_not_fork
from .worker import REPORT_SECONDS, Member, Report, Worker, WorkerFailed, check_unchanged


class ProcessTrainer(Trainer):
    """Members are built here, in the loop's order, and each is trained on one thread of a fork.

    Whatever a fork cannot do as the loop does ends the workers, and the loop trains the remaining members here. So an
    error of the user's is raised in this process, with its own traceback.
    """

    def __init__(
        self,
        engine: Engine,
        job: Job,
        points: DeviceDataset,
        context: FitContext,
        passed_over: dict[str, str],
        workers: Workers,
    ) -> None:
        super().__init__(engine, job, points, context, passed_over)
        self._passed_over = passed_over
        self._plan = workers
        self._workers: list[Worker] = []
        self._warning_registry: dict[Any, Any] = {}
        # These hold members by number, from the first that is not yet among the results.
        saved = self._checkpointer.saved
        self._states: dict[int, dict[str, Any]] = saved.pop("later_blocks", {})
        if "block" in saved:
            self._states[self._results.done] = saved.pop("block")
        self._finished: dict[int, dict[str, Tensor]] = saved.pop("later_results", {})
        self._steps = {number: state["step"] for number, state in self._states.items()}
        self._to_load: dict[int, BlockTraining] = {}
        self._modules: dict[int, list[nn.Module]] = {}

    def _train_blocks(self) -> None:
        restore = restorer(*(value for _, value in user_code(self._job)))
        try:
            self._train_in_workers()
            return
        except (UnsupportedByEngine, WorkerFailed) as error:
            failed = isinstance(error, WorkerFailed)
            reason = str(error) if failed else explain(error)
        finally:
            for worker in self._workers:
                worker.close()
        restore()
        self._passed_over["processes"] = reason
        self._to_load.clear()
        if self._results.done in self._states:
            self._checkpointer.saved["block"] = self._states[self._results.done]
        super()._train_blocks()
        if failed:
            warnings.warn(
                f"a worker process failed ({reason}), so this process trained the members. The results are sound",
                RuntimeWarning,
                stacklevel=2,
            )

    def _train_in_workers(self) -> None:
        if reason := why_not_fork(self._job):
            raise UnsupportedByEngine(reason)
        watch = MutationWatch(user_code(self._job))
        waiting = [number for number in range(self._results.done, self._job.members) if number not in self._finished]
        while self._results.done < self._job.members:
            while waiting and len(self._workers) < self._plan.count:
                # Fewer towards the end, so that the workers end together.
                count = min(self._plan.members_each, math.ceil(len(waiting) / self._plan.count))
                self._fork(waiting[:count], watch)
                del waiting[:count]
            self._receive()
            new_results = self._results.done > self._members_saved
            if self._checkpointer.due(new_results=new_results) and self._results.done < self._job.members:
                self._save_all()

    def _fork(self, numbers: list[int], watch: MutationWatch) -> None:
        members = [Member(self._start(number)) for number in numbers]
        check_unchanged(watch)
        keep = self._context.keep_modules
        if keep:
            self._to_load |= {member.number: member.training for member in members}
        self._workers.append(Worker(members, watch, self._workers, final_states=keep))

    def _start(self, number: int) -> BlockTraining:
        job = replace(self._job, resumable=True) if self._context.keep_modules else self._job
        block = Block(job, range(number, number + 1))
        training = BlockTraining(self._engine.start(block), block, self._points)
        if number in self._states:
            try:
                with self._checkpointer.restoring():
                    training.load_state_dict(self._states[number])
            except NotResumable:
                del self._states[number]
                return self._start(number)
        return training

    def _receive(self) -> list[Worker]:
        """Take in the reports that come within a moment. Returns the workers that gave a state, or have ended."""
        answered = []
        ready = wait([worker.connection for worker in self._workers], REPORT_SECONDS)
        for worker in [worker for worker in self._workers if worker.connection in ready]:
            report = worker.receive()
            self._repeat_output(report)
            self._note(report)
            if report.results is not None and report.member == worker.last_member:
                self._workers.remove(worker)
                worker.close()
                answered.append(worker)
            elif report.results is None and report.state is not None:
                answered.append(worker)
        under_way = sum(self._steps.values()) / self._job.timeline.steps
        self._report(self._results.done + len(self._finished) + under_way)
        return answered

    def _repeat_output(self, report: Report) -> None:
        print(report.stdout, end="")
        print(report.stderr, end="", file=sys.stderr)
        for warning in report.warned:
            warnings.warn_explicit(*warning, registry=self._warning_registry)

    def _note(self, report: Report) -> None:
        number = report.member
        self._steps[number] = report.step
        if report.results is None:
            if report.state is not None:
                self._states[number] = report.state
            return
        if report.state is not None:
            self._modules[number] = _load_modules(self._to_load.pop(number), report.state)
        self._finished[number] = report.results
        self._states.pop(number, None)
        del self._steps[number]
        while self._results.done in self._finished:
            self._results.modules += self._modules.pop(self._results.done, [])
            self._results.add(self._finished.pop(self._results.done))

    def _save_all(self) -> None:
        """As ``Trainer`` saves, so that either can resume from the other, and with what later members have done."""
        if not self._checkpointer.whole_blocks:
            asked = list(self._workers)
            for worker in asked:
                worker.ask_for_state()
            while asked:
                answered = self._receive()
                asked = [worker for worker in asked if worker not in answered]
        if self._results.done == self._job.members:
            return
        later = {} if self._checkpointer.whole_blocks else dict(self._states)
        state = {"results": self._results.state_dict(), "block_size": 1, "later_results": self._finished}
        if self._results.done in later:
            state["block"] = later.pop(self._results.done)
        self._members_saved = self._results.done
        self._checkpointer.save(state | {"later_blocks": later})


def _load_modules(training: BlockTraining, state: dict[str, Any]) -> list[nn.Module]:
    """The trained module, as the one that was built here: its class and hooks may not survive pickling."""
    try:
        training.load_state_dict(state)
    except NotResumable:
        raise UnsupportedByEngine("training changes an object of the module that a worker cannot hand back") from None
    return training.runner.modules()
