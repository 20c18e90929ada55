"""What the trainer follows from epoch to epoch: each member's training loss, and whether it should stop."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .engines.protocol import Runner
from .evaluation import train_error, validation_loss
from .job import Block
from .stopping import EarlyStopping, Interpolation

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
