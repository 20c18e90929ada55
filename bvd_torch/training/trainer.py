"""The one step loop: blocks, evaluation, stopping, progress and saving, for every engine."""

from __future__ import annotations

import gc
import warnings
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from .._utils import seeds
from ..results.run_file import without_quotes
from ..results.weights import load_weights, weights_of
from .config import EarlyStopping, Interpolation
from .device_dataset import DeviceDataset
from .engines.protocol import Prepared, Runner
from .fit import FitContext, Saver, Snapshot
from .job import Block, Job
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


# A state with another layout is no result, and is left unused.
_LAYOUT = 3


def saved_choice(saver: Saver | None, device: torch.device) -> tuple[str, dict[str, str]] | None:
    """Return the engine that left a state to resume from, and why the faster ones did not run."""
    state = saver.state if saver else None
    if state is None or state.tree.get("layout") != _LAYOUT or state.tree["device"] != device.type:
        return None
    return state.tree["engine"], dict(state.tree["passed_over"])


class Checkpointer:
    """Hands the trainer's state to a ``Saver`` when that is due. ``saved`` is the state to resume from, if any."""

    def __init__(self, saver: Saver | None, device: torch.device, engine: str, passed_over: dict[str, str]) -> None:
        self._saver = saver
        reasons = without_quotes(passed_over)
        self._header = {"layout": _LAYOUT, "engine": engine, "passed_over": reasons, "device": device.type}
        self.saved: dict[str, Any] = {}
        # Set once a block has failed to resume: only finished blocks are then worth saving.
        self.whole_blocks = False
        choice = saved_choice(saver, device)
        if saver and saver.state and choice and choice[0] == engine:
            self.saved = saver.state.unpack(saver.state.tree["trainer"], device)
            self.whole_blocks = saver.state.tree["whole_blocks"]

    def due(self, *, new_results: bool) -> bool:
        """Tell whether to save. ``new_results`` says that a block has finished, and the next has only begun."""
        if self._saver is None or not self._saver.due():
            return False
        # A saver may end the call, so without a way back into a block it gets a state only between two.
        return not self.whole_blocks or new_results or self._saver.stopping

    def save(self, state: dict[str, Any]) -> None:
        assert self._saver is not None
        snapshot = Snapshot()
        snapshot.tree.update(self._header, whole_blocks=self.whole_blocks, trainer=snapshot.pack(state))
        self._saver.save(snapshot)

    @contextmanager
    def restoring(self) -> Iterator[None]:
        try:
            yield
        except NotResumable:
            self.whole_blocks = True
            warnings.warn(
                "training changes an object that cannot be saved (only tensors, numbers, text, and lists and dicts "
                "of them can), so the members that were under way start again",
                stacklevel=2,
            )
            raise


# Batch losses are added up this many calls at a time, so that a step costs no more than an append.
_PENDING = 256


class History:
    """The mean training loss of each epoch, with each batch weighted by its rows."""

    def __init__(self, block: Block) -> None:
        job = block.job
        self._timeline = job.timeline
        self._dtype = torch.promote_types(job.pool.dtype, torch.float32)
        epochs = -(-job.timeline.steps // job.timeline.steps_per_epoch)
        self._sums = torch.zeros(len(block), epochs, dtype=torch.float64, device="cpu")
        self._rows = self._sums.new_zeros(epochs)
        self._step = 0
        self._pending: list[Tensor] = []

    def add(self, losses: Tensor) -> None:
        """Record the next steps' losses, ``(members, steps)``."""
        self._pending.append(losses)
        if len(self._pending) == _PENDING:
            self._flush()

    def _flush(self) -> None:
        if not self._pending:
            return
        timeline = self._timeline
        losses = torch.cat(self._pending, 1).to("cpu", torch.float64)
        steps = torch.arange(self._step, self._step + losses.shape[1], device="cpu")
        epochs = steps // timeline.steps_per_epoch
        rows_left = timeline.size - steps % timeline.steps_per_epoch * timeline.batch_size
        rows = rows_left.clamp(max=timeline.batch_size).double()
        self._sums.index_add_(1, epochs, losses * rows)
        self._rows.index_add_(0, epochs, rows)
        self._step += losses.shape[1]
        self._pending = []

    def means(self, ends: Tensor) -> Tensor:
        """Return the losses ``(members, epochs)``, with NaN after each member's end, which is in epochs."""
        self._flush()
        trained = torch.arange(len(self._rows), device="cpu") < ends[:, None]
        return (self._sums / self._rows).where(trained, torch.nan).to(self._dtype)

    def state_dict(self) -> dict[str, Any]:
        self._flush()
        return {"step": self._step, "sums": self._sums, "rows": self._rows}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._step = state["step"]
        self._sums = state["sums"]
        self._rows = state["rows"]


class Stopper:
    """Applies a stopping rule after each epoch, and keeps the weights that each member ends with.

    An engine may go on stepping a member that has stopped, so those weights are put back before each evaluation.
    """

    def __init__(self, rule: EarlyStopping | Interpolation, runner: Runner, block: Block) -> None:
        self._rule = rule
        self._runner = runner
        self._block = block
        self.stopped: dict[int, int] = {}  # the last step of each member that has stopped
        self._kept: dict[int, dict[str, Tensor]] = {}
        self._best = [float("inf")] * len(block)
        self._epochs_waited = [0] * len(block)

    def after_epoch(self, step: int) -> None:
        running = [member for member in range(len(self._block)) if member not in self.stopped]
        if isinstance(self._rule, Interpolation):
            errors = train_error(self._runner, self._block).tolist()
            to_keep = to_stop = [member for member in running if errors[member] <= self._rule.error]
        else:
            losses = validation_loss(self._runner, self._block).tolist()
            to_keep = [member for member in running if losses[member] < self._best[member] - self._rule.min_delta]
            for member in running:
                self._epochs_waited[member] += 1
            for member in to_keep:
                self._best[member] = losses[member]
                self._epochs_waited[member] = 0
            to_stop = [member for member in running if self._epochs_waited[member] >= self._rule.patience]
        if step == self._block.job.timeline.steps:
            to_stop = running
        weights = self._runner.weights() if to_keep else []
        for member in to_keep:
            self._kept[member] = {name: tensor.detach().clone() for name, tensor in weights[member].items()}
        for member in to_stop:
            self.stopped[member] = step
            self._runner.stop(member)

    @torch.no_grad()
    def restore_stopped(self) -> None:
        for member, weights in enumerate(self._runner.weights()):
            if member in self.stopped and member in self._kept:
                for name, tensor in weights.items():
                    tensor.copy_(self._kept[member][name])

    def state_dict(self) -> dict[str, Any]:
        return {"stopped": self.stopped, "kept": self._kept, "best": self._best, "epochs_waited": self._epochs_waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.stopped = state["stopped"]
        self._kept = state["kept"]
        self._best = state["best"]
        self._epochs_waited = state["epochs_waited"]
        for member in self.stopped:
            self._runner.stop(member)


def predict_points(runner: Runner, points: DeviceDataset) -> Tensor:
    """Return the outputs ``(members, points, ..., outputs)`` on the host."""
    batches = points.read_ahead(points.in_order(runner.eval_batch_size))
    return torch.cat([_widen(runner.predict(source, rows)).cpu() for source, rows in batches], 1)


def train_error(runner: Runner, block: Block) -> Tensor:
    """Return the share of wrong labels or the mean squared error; NaN for a member whose outputs are not finite."""
    job = block.job
    total = torch.zeros(len(block), dtype=torch.float64, device=job.device)
    count = torch.zeros_like(total)
    row_batches = job.pool.read_ahead(block.rows.split(runner.eval_batch_size, 1))
    label_batches = block.labels.to(job.device).split(runner.eval_batch_size, 1)
    for (source, rows), labels in zip(row_batches, label_batches, strict=True):
        outputs = _widen(runner.predict(source, rows))
        errors, counts = job.forward.head.errors(outputs, labels)
        total += errors
        count += counts
    return (total / count.clamp(min=1)).cpu()


def validation_loss(runner: Runner, block: Block) -> Tensor:
    """Return each member's training loss, in evaluation mode, on its held-out rows."""
    job = block.job
    validation = block.job.validation
    assert validation is not None
    own = slice(block.members.start, block.members.stop)
    rows = validation.rows[own].to(job.pool.storage_device)
    batches = job.pool.read_ahead(rows.split(runner.eval_batch_size, 1))
    outputs = torch.cat([_widen(runner.predict(source, part)) for source, part in batches], 1)
    labels = job.forward.head.shape_labels(validation.labels[own].to(job.device), outputs.dtype)
    counted = validation.counted[own].to(job.device)
    if job.forward.raw_in_training:  # the user's loss does not take these outputs, so the head's own stands in
        job = replace(job, config=replace(job.config, loss=None))
    loss = job.make_loss()
    with torch.no_grad():
        if loss.custom is not None:
            members = zip(outputs, labels, counted, strict=True)
            return torch.stack([job.make_loss().of_member(z[keep], y[keep]) for z, y, keep in members]).cpu()
        losses, counts = loss.of_rows(outputs, labels)
    return (losses.where(counted, 0).sum(1) / counts.where(counted, 0).sum(1)).cpu()


def _widen(outputs: Tensor) -> Tensor:
    return outputs.to(torch.promote_types(outputs.dtype, torch.float32))
