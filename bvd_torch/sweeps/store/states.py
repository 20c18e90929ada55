"""The saved states of trainings that are under way."""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping
from pathlib import Path

from ...identity.fingerprint import Fingerprint, explain
from ...results import storage
from ...training import Snapshot
from ..fingerprinting import cannot_be_same
from ..shards import shard_name, visible_files
from ..tasks import Task

_STATE_NAME = re.compile(r"(?P<stem>.*)\.\d+-(?P<stop>\d+)[-\w]*\.\w+\.safetensors")


class SavedStates:
    """A state is named by its fingerprint too, so that a sweep with other settings does not replace it."""

    def __init__(self, folder: Path, same_experiment: bool) -> None:
        self._folder = folder / "partial"
        self._same_experiment = same_experiment

    def path(self, task: Task, fingerprint: Fingerprint) -> Path:
        return self._folder / f"{shard_name(task)}.{fingerprint.digest[:8]}.safetensors"

    def _paths(self, task: Task) -> list[Path]:
        return sorted(self._folder.glob(f"{shard_name(task)}.*.safetensors"))

    def load(self, task: Task, fingerprint: Fingerprint, holds: list[str]) -> Snapshot | None:
        """Return the state to resume from. ``holds`` names what it must have besides the outputs at the points."""
        changes = []
        for path in self._paths(task):
            try:
                tensors, metadata = storage.load(path)
            except FileNotFoundError:  # another process has finished the task
                continue
            except storage.Damaged:
                warnings.warn(f"{path} is damaged, so the training of {task} starts again", stacklevel=2)
                continue
            if metadata.get("holds") != holds:  # an older release's has none, and another layout
                continue
            theirs = Fingerprint.from_json(metadata)
            found = theirs.differences(fingerprint) or fingerprint.doubts()
            if not found or (self._same_experiment and not any(map(cannot_be_same, found))):
                return Snapshot(metadata["state"], tensors)
            changes.append(explain(found, theirs.python))
        if changes:
            warnings.warn(f"the training of {task} starts again: since its state was saved, {changes[0]}", stacklevel=2)
        return None

    def save(self, task: Task, fingerprint: Fingerprint, holds: list[str], state: Snapshot) -> None:
        metadata = {"state": state.tree, "holds": holds, **fingerprint.to_json()}
        try:
            storage.save(self.path(task, fingerprint), state.tensors, metadata)
        except OSError as error:
            warnings.warn(f"the state of {task} is not saved: {error}", stacklevel=2)

    def remove(self, task: Task, fingerprint: Fingerprint) -> None:
        self.path(task, fingerprint).unlink(missing_ok=True)

    def remove_finished(self, members: Mapping[str, int]) -> None:
        """Remove the states of stored members. ``members`` counts those for each grid point, by its file stem."""
        for path in visible_files(self._folder, ".safetensors"):
            if (name := _STATE_NAME.fullmatch(path.name)) and int(name["stop"]) <= members.get(name["stem"], 0):
                path.unlink(missing_ok=True)
