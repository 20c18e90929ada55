"""Saving a training between two steps, and resuming it."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..results.run_file import without_quotes
from .fit import Saver
from .snapshots import Snapshot
from .train_state import NotResumable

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
