"""The one step loop: blocks, evaluation, stopping, progress and saving, for every engine."""

from __future__ import annotations

import gc
import warnings
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from math import ceil, inf
from typing import Any

import torch
from torch import Tensor, nn

from .._utils import seeds
from ..results.storage import without_quotes
from ..results.weights import load_weights, weights_of
from .config import EarlyStopping, Interpolation
from .device_dataset import DeviceDataset
from .engines.protocol import Prepared, Runner
from .fit import FitContext, Snapshot
from .forward import widened
from .job import Block, Job
from .train_state import NotResumable

# A saved state with another layout is no result, and is left unused.
_LAYOUT = 4
# Batch losses are added up this many calls at a time, so that a step costs no more than an append.
_PENDING = 256


def saved_choice(context: FitContext) -> tuple[str, dict[str, str]] | None:
    """Return the engine that left a state to resume from, and why the faster ones did not run."""
    header = context.saver.state.tree if context.saver and context.saver.state else {}
    if header.get("layout") != _LAYOUT or header["device"] != context.device.type:
        return None
    return header["engine"], dict(header["passed_over"])


class Trainer:
    """Trains all members of a job under one engine, a block at a time.

    Attributes:
        results: tensors ``(members, ...)`` on the host, by the names of ``BlockTraining.results``.
        modules: the trained modules, if they are to be kept.
    """

    def __init__(
        self, engine: Prepared, job: Job, points: DeviceDataset, context: FitContext, passed_over: dict[str, str]
    ) -> None:
        self.engine = engine
        self._job = job
        self._points = points
        self._context = context
        self.passed_over = passed_over
        self._saved: dict[str, Any] = {}
        if context.saver and context.saver.state and (choice := saved_choice(context)) and choice[0] == engine.name:
            self._saved = context.saver.state.unpack(job.device)
        # Set once a block has failed to resume: only finished blocks are then worth saving.
        self._whole_blocks = self._saved.get("whole_blocks", False)
        self.results: dict[str, Tensor] = {}
        self.modules: list[nn.Module] = [
            load_weights(job.factory.build(seed).cpu(), weights).cpu().eval()
            for seed, weights in zip(job.sets.seeds, self._saved.get("modules", ()), strict=False)
        ]
        self._members_done = 0
        self._add(self._saved.get("results", {}))
        self._members_saved = self._members_done
        self._reported = 0.0

    def fit(self) -> Trainer:
        """Train every member. If it fails, its progress is taken back, as another engine may start afresh."""
        size = self._saved.get("block_size") or self.engine.block_size
        try:
            while self._members_done < self._job.members:
                block = Block(self._job, range(self._members_done, self._job.members)[:size])
                if not self._fits_and_trains(block):
                    size = ceil(len(block) / 2)
                    gc.collect()  # the user's modules may be reference cycles, and would keep their memory
        except Exception:
            self._report(0)
            raise
        return self

    def _fits_and_trains(self, block: Block) -> bool:
        """Train a block, or return False if it runs out of device memory and a smaller one may not."""
        try:
            self._train(block)
        except NotResumable:
            self._whole_blocks = True
            warnings.warn(
                "training changes an object that cannot be saved (only tensors, numbers, text, and lists and dicts "
                "of them can), so the members that were under way start again",
                stacklevel=2,
            )
        except torch.OutOfMemoryError:
            if len(block) == 1:
                raise
            return False
        return True

    def _train(self, block: Block) -> None:
        saved = self._saved.pop("block", None)
        saver = self._context.saver
        with closing(self.engine.start(block)) as runner:
            training = BlockTraining(runner, block, self._points)
            if saved is not None:
                training.load_state_dict(saved)
            new_results = self._members_done > self._members_saved
            while not training.finished:
                training.advance()
                self._report(self._members_done + len(block) * training.record.step / self._job.timeline.steps)
                # A saver may end the call, so without a way back into a block it gets a state only as one begins.
                due = saver and saver.due() and (not self._whole_blocks or new_results or saver.stopping)
                if saver and due and not training.finished:
                    saver.save(self._snapshot(training))
                    self._members_saved = self._members_done
                new_results = False
            if self._context.keep_modules:
                self.modules += training.modules()
            self._add(training.results())
        self._report(self._members_done)

    def _add(self, block: dict[str, Tensor]) -> None:
        """Copy in the next members' results, so that all predictions are never held twice."""
        start = self._members_done
        for name, values in block.items():
            if name not in self.results:
                self.results[name] = values.new_empty(self._job.members, *values.shape[1:])
            self._members_done = start + len(values)
            self.results[name][start : self._members_done] = values

    def _snapshot(self, training: BlockTraining) -> Snapshot:
        state = {
            "results": {name: values[: self._members_done] for name, values in self.results.items()},
            "modules": [weights_of(module) for module in self.modules],
            "block_size": len(training.block),
            "whole_blocks": self._whole_blocks,
            "block": None if self._whole_blocks else training.state_dict(),
        }
        reasons = without_quotes(self.passed_over)
        device = self._job.device.type
        return Snapshot.of(state, layout=_LAYOUT, engine=self.engine.name, passed_over=reasons, device=device)

    def _report(self, members_done: float) -> None:
        share = members_done / self._job.members
        self._context.advance(share - self._reported)
        self._reported = share


@dataclass
class Record:
    """What has been seen of a block so far, which is saved as it stands. The keys are positions in the block."""

    history: Tensor  # (members, epochs): the mean training loss, with each batch weighted by its rows
    step: int = 0
    outputs: list[Tensor] = field(default_factory=list)  # one for each evaluation
    train_errors: list[Tensor] = field(default_factory=list)
    best: dict[int, tuple[float, int]] = field(default_factory=dict)  # the least validation loss, and its epoch
    final_weights: dict[int, dict[str, Tensor]] = field(default_factory=dict)  # those that a stopping rule chose
    last_steps: dict[int, int] = field(default_factory=dict)  # of the members that have stopped


class BlockTraining:
    """Steps a block's runner, and evaluates and stops its members when that is due."""

    def __init__(self, runner: Runner, block: Block, points: DeviceDataset) -> None:
        self.runner = runner
        self.block = block
        self._points = points
        self._job = block.job
        self._timeline = block.job.timeline
        self._pending: list[Tensor] = []  # the latest losses, which the history lacks
        self.record = Record(torch.zeros(len(block), self._timeline.epochs, dtype=torch.float64, device="cpu"))

    @property
    def finished(self) -> bool:
        return len(self.record.outputs) == len(self._timeline.eval_steps)

    def advance(self) -> None:
        """Take as many steps as the runner likes, up to the next evaluation or the next chance to stop."""
        timeline = self._timeline
        record = self.record
        rule = self._job.config.stop
        until = timeline.eval_steps[len(record.outputs)]
        end_of_epoch = min(timeline.steps, (record.step // timeline.steps_per_epoch + 1) * timeline.steps_per_epoch)
        if rule is not None:
            until = min(until, end_of_epoch)
        if n_steps := min(self.runner.steps_per_call, until - record.step):
            self._pending.append(self.runner.run(n_steps))
            record.step += n_steps
        if len(self._pending) == _PENDING:
            self._update_history()
        if rule is not None and record.step == end_of_epoch:
            with self._evaluating():
                self._apply(rule)
        # Once all members have stopped, one evaluation serves every checkpoint that is left.
        reached = timeline.steps if len(record.last_steps) == len(self.block) else record.step
        if due := bisect_right(timeline.eval_steps, reached) - len(record.outputs):
            with self._evaluating():
                self._restore_stopped()
                batches = self._points.in_order(self.runner.eval_batch_size)
                record.outputs += [torch.cat([part.cpu() for part in self._predict(self._points, batches)], 1)] * due
                record.train_errors += [self._train_error()] * due

    def results(self) -> dict[str, Tensor]:
        """Return the results on the host. ``outputs`` and ``train_error`` are ``(members, evaluations, ...)``."""
        self._update_history()
        record = self.record
        last_steps = [record.last_steps.get(member, record.step) for member in range(len(self.block))]
        ends = torch.tensor(last_steps, dtype=torch.float64, device="cpu") / self._timeline.steps_per_epoch
        history = record.history.where(torch.arange(self._timeline.epochs, device="cpu") < ends[:, None], torch.nan)
        return {
            "outputs": torch.stack(record.outputs, 1),
            "train_error": torch.stack(record.train_errors, 1),
            "history": history.to(torch.promote_types(self._job.pool.dtype, torch.float32)),
            "stopped_at": ends,
        }

    def modules(self) -> list[nn.Module]:
        """End the training, and return the modules that made its last predictions."""
        self._swap_averages()
        return self.runner.modules()

    def state_dict(self) -> dict[str, Any]:
        self._update_history()
        averages = [(average.updates, average.values) for average in self.runner.averages]
        return {"runner": self.runner.state_dict(), "record": vars(self.record), "averages": averages}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.runner.load_state_dict(state["runner"])
        self.record = Record(**state["record"])
        for average, (updates, values) in zip(self.runner.averages, state["averages"], strict=True):
            average.updates = updates
            for name, tensor in average.values.items():
                tensor.copy_(values[name])
        for member in self.record.last_steps:
            self.runner.stop(member)

    def _update_history(self) -> None:
        if not self._pending:
            return
        timeline = self._timeline
        losses = torch.cat(self._pending, 1).to("cpu", torch.float64)
        self._pending = []
        earlier = torch.arange(self.record.step - losses.shape[1], self.record.step, device="cpu")
        epochs = earlier // timeline.steps_per_epoch
        rows = (timeline.size - earlier % timeline.steps_per_epoch * timeline.batch_size).clamp(max=timeline.batch_size)
        # The last epoch may be cut short.
        epoch_steps = (timeline.steps - epochs * timeline.steps_per_epoch).clamp(max=timeline.steps_per_epoch)
        epoch_rows = (epoch_steps * timeline.batch_size).clamp(max=timeline.size)
        self.record.history.index_add_(1, epochs, losses * rows / epoch_rows)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        """Give the members their averaged weights for a while, and keep what they draw from acting on training."""
        self._swap_averages()
        with seeds.fork_rng(self._job.device):
            yield
        self._swap_averages()

    def _swap_averages(self) -> None:
        for average in self.runner.averages:
            average.swap()

    def _apply(self, rule: EarlyStopping | Interpolation) -> None:
        """Stop the members that the rule ends after this epoch, and keep the weights that each would end with."""
        record = self.record
        running = [member for member in range(len(self.block)) if member not in record.last_steps]
        if isinstance(rule, Interpolation):
            errors = self._train_error().tolist()
            to_keep = to_stop = [member for member in running if errors[member] <= rule.error]
        else:
            losses = self._validation_loss().tolist()
            epoch = ceil(record.step / self._timeline.steps_per_epoch)
            to_keep = [m for m in running if losses[m] < record.best.setdefault(m, (inf, 0))[0] - rule.min_delta]
            record.best |= {member: (losses[member], epoch) for member in to_keep}
            to_stop = [member for member in running if epoch - record.best[member][1] >= rule.patience]
        weights = self.runner.weights() if to_keep else []
        for member in to_keep:
            record.final_weights[member] = {name: tensor.detach().clone() for name, tensor in weights[member].items()}
        for member in running if record.step == self._timeline.steps else to_stop:
            record.last_steps[member] = record.step
            self.runner.stop(member)

    @torch.no_grad()
    def _restore_stopped(self) -> None:
        """Put back the final weights of the members that have stopped, as an engine may go on stepping them."""
        members = self.record.last_steps.keys() & self.record.final_weights.keys()
        weights = self.runner.weights() if members else []
        for member in members:
            for name, tensor in weights[member].items():
                tensor.copy_(self.record.final_weights[member][name])

    def _predict(self, dataset: DeviceDataset, batches: Iterable[Tensor]) -> Iterator[Tensor]:
        return (widened(self.runner.predict(source, rows)) for source, rows in dataset.read_ahead(batches))

    def _train_error(self) -> Tensor:
        """Return the share of wrong labels or the mean squared error; NaN for a member whose outputs are not finite."""
        job = self._job
        size = self.runner.eval_batch_size
        total = torch.zeros(len(self.block), dtype=torch.float64, device=job.device)
        count = torch.zeros_like(total)
        predictions = self._predict(job.pool, self.block.rows.split(size, 1))
        for outputs, labels in zip(predictions, self.block.labels.to(job.device).split(size, 1), strict=True):
            errors, counts = job.forward.head.errors(outputs, labels)
            total += errors
            count += counts
        return (total / count.clamp(min=1)).cpu()

    def _validation_loss(self) -> Tensor:
        """Return each member's training loss, in evaluation mode, on its held-out rows."""
        job = self._job
        assert job.validation is not None
        rows, labels, counted = map(self.block.part_of, job.validation)
        batches = rows.to(job.pool.storage_device).split(self.runner.eval_batch_size, 1)
        outputs = torch.cat([*self._predict(job.pool, batches)], 1)
        labels = job.forward.head.shape_labels(labels.to(job.device), outputs.dtype)
        counted = counted.to(job.device)
        if job.forward.raw_in_training:  # the user's loss does not take these outputs, so the head's own stands in
            job = replace(job, config=replace(job.config, loss=None))
        loss = job.make_loss()
        with torch.no_grad():
            if loss.custom is not None:
                members = zip(outputs, labels, counted, strict=True)
                return torch.stack([job.make_loss().of_member(z[keep], y[keep]) for z, y, keep in members]).cpu()
            losses, counts = loss.of_rows(outputs, labels)
        return (losses.where(counted, 0).sum(1) / counts.where(counted, 0).sum(1)).cpu()
