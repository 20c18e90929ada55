"""The one step loop: blocks, evaluation, stopping, progress and saving, for every engine."""

from __future__ import annotations

import gc
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from .._utils import seeds
from ..results.weights import load_weights, weights_of
from .checkpointer import Checkpointer
from .device_dataset import DeviceDataset
from .engines.protocol import Prepared, Runner
from .evaluation import predict_points, train_error
from .fit import FitContext
from .job import Block, Job
from .monitors import History, Stopper
from .train_state import NotResumable


class Results:
    """Tensors ``(members, ...)`` on the host by name, for the first ``done`` members.

    Each block is copied in as it comes, so that the predictions are never held twice.
    """

    def __init__(self, members: int) -> None:
        self._members = members
        self.done = 0
        self.tensors: dict[str, Tensor] = {}
        self.modules: list[nn.Module] = []

    def add(self, block: dict[str, Tensor]) -> None:
        start = self.done
        for name, values in block.items():
            if name not in self.tensors:
                self.tensors[name] = values.new_empty(self._members, *values.shape[1:])
            self.done = start + len(values)
            self.tensors[name][start : self.done] = values

    def state_dict(self) -> dict[str, Tensor]:
        return {name: values[: self.done] for name, values in self.tensors.items()}


class BlockTraining:
    """A block's runner, with what has been recorded of it so far."""

    def __init__(self, runner: Runner, block: Block, points: DeviceDataset) -> None:
        self.runner = runner
        self.block = block
        self.step = 0
        self._points = points
        self._timeline = block.job.timeline
        self._outputs: list[Tensor] = []
        self._train_errors: list[Tensor] = []
        self._history = History(block)
        rule = block.job.config.stop
        self._stopper = None if rule is None else Stopper(rule, runner, block)

    @property
    def finished(self) -> bool:
        return self.step == self._timeline.steps

    def advance(self) -> None:
        """Take as many steps as the runner likes, up to the next evaluation or the next chance to stop."""
        timeline = self._timeline
        until = timeline.eval_steps[len(self._outputs)]
        end_of_epoch = min(timeline.steps, (self.step // timeline.steps_per_epoch + 1) * timeline.steps_per_epoch)
        if self._stopper is not None:
            until = min(until, end_of_epoch)
        if n_steps := min(self.runner.steps_per_call, until - self.step):
            self._history.add(self.runner.run(n_steps))
            self.step += n_steps
        if self._stopper is not None and self.step == end_of_epoch:
            with seeds.fork_rng(self.block.job.device), self._averaged():
                self._stopper.after_epoch(self.step)
            if len(self._stopper.stopped) == len(self.block):
                self.step = timeline.steps
        if due := bisect_right(timeline.eval_steps, self.step) - len(self._outputs):
            with self._averaged():
                self._evaluate(times=due)

    @contextmanager
    def _averaged(self) -> Iterator[None]:
        """Give the members their averaged weights for a while, under ``ema``."""
        self._swap_averages()
        yield
        self._swap_averages()

    def _swap_averages(self) -> None:
        for average in self.runner.averages:
            average.swap()

    def modules(self) -> list[nn.Module]:
        """End the training, and return the modules that made its last predictions."""
        self._swap_averages()
        return self.runner.modules()

    def _evaluate(self, times: int) -> None:
        """Record the members' predictions and errors.

        Once all members have stopped, one evaluation serves every checkpoint that is left.
        """
        if self._stopper is not None:
            self._stopper.restore_stopped()
        # A module that draws in evaluation mode must train the same with and without evaluations.
        with nullcontext() if self.finished else seeds.fork_rng(self.block.job.device):
            self._outputs += [predict_points(self.runner, self._points)] * times
            self._train_errors += [train_error(self.runner, self.block)] * times

    def results(self) -> dict[str, Tensor]:
        """Return the block's results.

        ``outputs`` is ``(members, evaluations, points, outputs)``, ``train_error`` ``(members, evaluations)``.
        """
        stopped = {} if self._stopper is None else self._stopper.stopped
        last_steps = [stopped.get(member, self.step) for member in range(len(self.block))]
        ends = torch.tensor(last_steps, dtype=torch.float64, device="cpu") / self._timeline.steps_per_epoch
        return {
            "outputs": torch.stack(self._outputs, 1),
            "train_error": torch.stack(self._train_errors, 1),
            "history": self._history.means(ends),
            "stopped_at": ends,
        }

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "runner": self.runner.state_dict(),
            "outputs": self._outputs,
            "train_errors": self._train_errors,
            "history": self._history.state_dict(),
            "averages": [average.state_dict() for average in self.runner.averages],
            "stopper": self._stopper and self._stopper.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.runner.load_state_dict(state["runner"])
        self.step = state["step"]
        self._outputs = state["outputs"]
        self._train_errors = state["train_errors"]
        self._history.load_state_dict(state["history"])
        for average, saved in zip(self.runner.averages, state.get("averages", ()), strict=True):
            average.load_state_dict(saved)
        if self._stopper is not None:
            self._stopper.load_state_dict(state["stopper"])


class Trainer:
    """Trains all members of a job under one engine, a block at a time."""

    def __init__(
        self, engine: Prepared, job: Job, points: DeviceDataset, context: FitContext, passed_over: dict[str, str]
    ) -> None:
        self._engine = engine
        self._job = job
        self._points = points
        self._context = context
        self._checkpointer = Checkpointer(context.saver, job.device, engine.name, passed_over)
        self._results = Results(job.members)
        self._results.add(self._checkpointer.saved.get("results", {}))
        for seed, weights in zip(job.sets.seeds, self._checkpointer.saved.get("modules", ()), strict=False):
            self._results.modules.append(load_weights(job.factory.build(seed).cpu(), weights).cpu().eval())
        self._members_saved = self._results.done
        self._reported = 0.0

    def fit(self) -> Results:
        """Train every member. If it fails, its progress is taken back, as another engine may start afresh."""
        try:
            self._train_blocks()
        except Exception:
            self._report(0)
            raise
        return self._results

    def _train_blocks(self) -> None:
        """Train block after block. A block that runs out of device memory is halved and started again."""
        everyone = range(self._job.members)
        size = self._checkpointer.saved.get("block_size") or self._engine.block_size
        while self._results.done < len(everyone):
            block = Block(self._job, everyone[self._results.done :][:size])
            try:
                self._train_block(block)
            except NotResumable:
                continue
            except torch.OutOfMemoryError:
                if len(block) == 1:
                    raise
                size = (len(block) + 1) // 2
            if size < len(block):
                gc.collect()  # the user's modules may be reference cycles, and would keep their memory

    def _train_block(self, block: Block) -> None:
        saved = self._checkpointer.saved.pop("block", None)
        with closing(self._engine.start(block)) as runner:
            training = BlockTraining(runner, block, self._points)
            if saved is not None:
                with self._checkpointer.restoring():
                    training.load_state_dict(saved)
            just_begun = True
            while not training.finished:
                training.advance()
                self._report(self._results.done + len(block) * training.step / self._job.timeline.steps)
                new_results = just_begun and self._results.done > self._members_saved
                if self._checkpointer.due(new_results=new_results) and not training.finished:
                    self._save(training)
                just_begun = False
            if self._context.keep_modules:
                self._results.modules += training.modules()
            self._results.add(training.results())

    def _save(self, training: BlockTraining) -> None:
        state: dict[str, Any] = {"results": self._results.state_dict(), "block_size": len(training.block)}
        state["modules"] = [weights_of(module) for module in self._results.modules]
        if not self._checkpointer.whole_blocks:
            state["block"] = training.state_dict()
        self._members_saved = self._results.done
        self._checkpointer.save(state)

    def _report(self, members_done: float) -> None:
        share = members_done / self._job.members
        self._context.advance(share - self._reported)
        self._reported = share
