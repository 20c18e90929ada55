"""An engine's way through the members, which can be saved after any step and taken up again."""

from __future__ import annotations

import warnings
from typing import Any

from .job import Finished, Gathered, Job
from .snapshots import Snapshot
from .train_state import NotResumable, TrainState


def saved_choice(job: Job) -> tuple[str, dict[str, str]] | None:
    """The engine that left a state to go on from, and why the faster ones did not run."""
    state = job.saver.state if job.saver else None
    if state is None or state.tree["device"] != job.device.type:
        return None
    return state.tree["engine"], dict(state.tree["passed_over"])


class Checkpointer:
    """``gathered`` holds the members that are finished; ``block_size`` is that of a block that was saved."""

    def __init__(self, job: Job, engine: str, passed_over: dict[str, str]) -> None:
        self._job, self._facts = job, {"engine": engine, "passed_over": passed_over, "device": job.device.type}
        self.gathered, self.block_size = Gathered(len(job.seeds)), None
        self._state = job.saver.state if job.saver and (saved_choice(job) or ("",))[0] == engine else None
        self._whole_blocks = self._state is not None and self._state.tree["whole_blocks"]
        if self._state is not None:
            self.block_size = self._state.tree["block_size"]
            if (finished := self._state.unpack(self._state.tree["finished"], job.device)) is not None:
                self.gathered.add(Finished(finished[0], finished[1], modules=[]))
                job.advance(self.gathered.done / len(job.seeds))
        self._saved_members = self.gathered.done

    def resume(self, job: Job, block: range, train_state: TrainState) -> int:
        """Put back what was saved of this block, and return the steps that it had taken."""
        state, self._state = self._state, None
        if state is None or len(block) != self.block_size or "moving" not in state.tree:
            return 0
        try:
            train_state.restore(job, state, state.tree["moving"])
        except NotResumable:
            self._whole_blocks = True
            warnings.warn(
                "training changes an object that cannot be saved (only tensors, numbers, text, and lists and dicts "
                "of them can), so the members that were under way start again",
                stacklevel=2,
            )
            raise
        job.stepped(block, state.tree["step"])
        return int(state.tree["step"])

    def after(self, step: int, block: range, train_state: TrainState) -> None:
        saver = self._job.saver
        if saver is None or not saver.due() or step == self._job.steps:
            return
        # A saver may end the call, so without a way back into a block it gets a state only between two.
        if self._whole_blocks and not saver.stopping and (step > 1 or self.gathered.done == self._saved_members):
            return
        snapshot, self._saved_members = Snapshot(), self.gathered.done
        done = self.gathered.finished() if self.gathered.done else None
        tree: dict[str, Any] = {"whole_blocks": self._whole_blocks, "block_size": len(block), "step": step}
        tree["finished"] = snapshot.pack(done and (done.outputs, done.train_error))
        if not self._whole_blocks:
            tree["moving"] = train_state.save(self._job, snapshot)
        snapshot.tree.update(self._facts | tree)
        saver.save(snapshot)
