"""Where a sweep keeps its results: in a folder, which other processes may share, or in memory.

A sweep calls a store's public methods in the order in which they stand.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import Literal

from .._utils import limits
from .._utils.atomic import leftovers_in
from ..identity.fingerprint import Fingerprint, explain
from ..learners import Net
from ..results import storage
from ..results.record import join_members
from ..results.run import Entry, Run
from ..training import Snapshot
from . import shards
from .comparison import Claim, Comparison, cannot_be_same
from .fingerprinting import Identity, eval_set_text
from .folder import Folder
from .grid import Experiment, Experiments, key, naming, show
from .kept import Device, predict_eval_sets
from .locks import TaskLocks
from .shards import Shard, file_stem, missing_members, shard_name, shard_path
from .tasks import Failed, Paused, Resume, Task, TaskResult

_OPTIONS = {"keep_modules": "weights", "predict_pool": "predictions at the pool"}
_STATE_NAME = re.compile(r"(?P<stem>.*)\.\d+-(?P<stop>\d+)[-\w]*\.\w+\.safetensors")


class _Wanted:
    """What a grid point's run is to hold. ``eval_sets`` describes each further set, by its name."""

    def __init__(self, experiment: Experiment) -> None:
        self.members = experiment.plan.members
        self.levels = experiment.levels
        self.options = [name for name in _OPTIONS if getattr(experiment, name)]
        self.eval_sets = {name: eval_set_text(experiment.data, name) for name in experiment.data.eval_sets}
        self.is_net = isinstance(experiment.learner, Net)
        self.holds = [*self.options, *self.eval_sets.values()]  # what a saved state must have, besides the outputs


class FolderStore:
    """The store of a sweep with a folder.

    Everything stored is compared before anything is written, so that a refusal leaves the folder as it was.
    ``device`` is where stored weights predict at further evaluation sets.
    """

    def __init__(self, path: Path, experiments: Experiments, same_experiment: bool, device: Device) -> None:
        if path.exists() and not path.is_dir():
            raise NotADirectoryError(f"out must be a folder, but {path} is a file")
        self._path = path
        self._experiments = experiments
        self._same_experiment = same_experiment
        self._device = device
        self._wanted: dict[str, _Wanted] = {}
        self._grid_file: Path | None = None
        self._leftovers = leftovers_in(path / "runs") | leftovers_in(path / "partial")
        self._locks = TaskLocks(path)
        self._folder = Folder(path, verify=True)
        self._comparison = Comparison(self._folder, experiments)
        if records := self._folder.records():
            self._comparison.check_axes(records[0].grid_point)
        elif (path / "results.csv").exists() and not ((path / "runs").exists() or (path / "failed").exists()):
            raise FileExistsError(f"{path / 'results.csv'} belongs to no sweep here; move it, or choose another out")

    def register(self, experiment: Experiment, identity: Identity | None) -> list[range]:
        """Take note of a grid point before anything is trained, and return the members that it lacks."""
        assert identity is not None
        self._comparison.identities[key(experiment.grid_point)] = identity
        wanted = self._wanted[key(experiment.grid_point)] = _Wanted(experiment)
        return missing_members(self._folder.shards_at(experiment.grid_point), wanted.members, wanted.levels)

    def prepare(self, tasks: Sequence[Task]) -> None:
        """Refuse what would waste the training, such as other settings or a full disk, and predict at new eval_sets."""
        held = [shard for at_grid_point in self._folder.shards.values() for shard in at_grid_point]
        self._comparison.check(held, earlier=True, accept=self._same_experiment)
        lacking = {
            piece.shard: self._sets_to_predict(piece.shard, wanted)
            for point_key, wanted in self._wanted.items()
            for piece in shards.cover(self._folder.shards.get(point_key, ()), wanted.members, wanted.levels)
            if piece.shard is not None
        }
        self._folder.set_aside_damaged()
        for shard, names in lacking.items():
            if names:
                self._add_eval_sets(shard, names)
        if not tasks:
            return
        size = sum(task.stored_bytes for task in tasks)
        limits.check_disk(size, "the sweep's predictions", self._path, "make room, or use fewer members or points")
        try:
            self._path.mkdir(parents=True, exist_ok=True)
            TemporaryFile(dir=self._path).close()
        except OSError as error:
            raise OSError(f"out must be a writable folder, but {self._path} is not: {error.strerror}") from error
        listed = list(self._experiments.grid_points.values()) if self._experiments.is_list else []
        self._grid_file = self._folder.write_grid(self._experiments.axes, listed)

    def _sets_to_predict(self, shard: Shard, wanted: _Wanted) -> list[str]:
        """List the evaluation sets that a shard lacks. Refuse one that lacks what only training could give."""
        where = f"{self._path} holds results at {show(shard.grid_point)}"
        for option in wanted.options:
            if option not in shard.options:
                raise ValueError(
                    f"{where} without {_OPTIONS[option]}, as they were made without {option}=True. Leave that out, or "
                    "use another folder"
                )
        added = {name: points for name, points, _ in shards.added_sets(shard, skip_damaged=True)}
        for name in added.keys() & wanted.eval_sets.keys():
            if added[name] != wanted.eval_sets[name]:
                raise ValueError(
                    f"{where} for other settings: eval_sets[{name!r}] differs. Give the new set a new name"
                )
        names = [name for name in wanted.eval_sets if name not in (*shard.eval_sets, *added)]
        if names and not (shard.has_weights and wanted.is_net):
            raise ValueError(
                f"{where} without eval_sets[{names[0]!r}], and without the weights of a Net to predict there. Use "
                "another folder. Next time, sweep a Net with keep_modules=True (--keep-modules), and further "
                "eval_sets will need no training"
            )
        return names

    def _add_eval_sets(self, shard: Shard, names: list[str]) -> None:
        with naming(shard.grid_point):
            experiment = self._experiments.build(shard.grid_point)
            for name, own in predict_eval_sets(experiment, Run.load(shard.path), names, self._device).items():
                shards.write_added_set(shard, name, eval_set_text(experiment.data, name), own)

    def claim(self, task: Task) -> Resume | Literal["locked", "done"]:
        """Lock a task and return what it resumes from, unless another process is training it or has done so."""
        self._check_still_there()
        name = shard_name(task)
        note = {"point": task.grid_point, **self._comparison.fingerprint(task.grid_point).to_json()}
        try:
            acquired, notes = self._locks.acquire(name, note)
        except OSError as error:
            raise OSError(error.errno, f"cannot write {self._path / 'locks' / name}.lock: {error.strerror}") from error
        # After the locks, as a shard is stored before its lock is released.
        new_shards = self._folder.read([shard_path(self._path, task)]) + self._folder.refresh_if_due()
        self._comparison.check([*new_shards, *map(Claim.of, notes)])
        stored = self._folder.shards_at(task.grid_point)
        if not any(gap.stop > task.members.start for gap in missing_members(stored, task.members.stop, task.levels)):
            self._locks.release(name)
            return "done"
        if not acquired:
            return "locked"
        with naming(task.grid_point):
            if self._comparison.update(task.grid_point):
                self._comparison.check(stored)
        if self._locks.holds(name):  # so their writers are dead
            for path in (shard_path(self._path, task), self._state_path(task)):
                for leftover in self._leftovers.pop(path, ()):
                    leftover.unlink(missing_ok=True)
        return Resume(self._load_state(task), stored[0].engine if stored else None)

    def _state_path(self, task: Task) -> Path:
        """Name a saved state by its fingerprint too, so that a sweep with other settings does not replace it."""
        fingerprint = self._comparison.fingerprint(task.grid_point)
        return self._path / "partial" / f"{shard_name(task)}.{fingerprint.digest[:8]}.safetensors"

    def _load_state(self, task: Task) -> Snapshot | None:
        fingerprint = self._comparison.fingerprint(task.grid_point)
        changes = []
        for path in sorted((self._path / "partial").glob(f"{shard_name(task)}.*.safetensors")):
            try:
                tensors, metadata = storage.load(path)
            except FileNotFoundError:  # another process has finished the task
                continue
            except storage.Damaged:
                warnings.warn(f"{path} is damaged, so the training of {task} starts again", stacklevel=2)
                continue
            if metadata.get("holds") != self._wanted[key(task.grid_point)].holds:  # an older release's has none
                continue
            theirs = Fingerprint.from_json(metadata)
            found = theirs.differences(fingerprint) or fingerprint.doubts()
            if not found or (self._same_experiment and not any(map(cannot_be_same, found))):
                return Snapshot(metadata["state"], tensors)
            changes.append(explain(found, theirs.python))
        if changes:
            warnings.warn(f"the training of {task} starts again: since its state was saved, {changes[0]}", stacklevel=2)
        return None

    def save(self, task: Task, result: TaskResult) -> None:
        """Store a task's state, run or failure. The last two end the task, and release its lock."""
        fingerprint = self._comparison.fingerprint(task.grid_point)
        wanted = self._wanted[key(task.grid_point)]
        if isinstance(result, Paused):
            metadata = {"state": result.state.tree, "holds": wanted.holds, **fingerprint.to_json()}
            try:
                storage.save(self._state_path(task), result.state.tensors, metadata)
            except OSError as error:
                warnings.warn(f"the state of {task} is not saved: {error}", stacklevel=2)
            return
        if isinstance(result, Failed):
            self._folder.write_failure(task.grid_point, result.stored_reason)
        else:
            path = shard_path(self._path, task)
            shards.write_shard(path, result, task, fingerprint, wanted.options, self._folder.shards_at(task.grid_point))
            self._comparison.check(self._folder.read([path]))
        self._state_path(task).unlink(missing_ok=True)
        self._locks.release(shard_name(task))

    def finish(self, keys: Collection[str]) -> dict[str, Entry]:
        """Return the entries of these whole grid points, and remove their failure notes and saved states."""
        self._check_still_there()
        self._comparison.check(self._folder.refresh())
        entries = {}
        members = {}
        for point_key in keys:
            grid_point = self._experiments.grid_points[point_key]
            wanted = self._wanted[point_key]
            held = self._folder.shards[point_key]
            load = partial(shards.load_run, held, wanted.members, wanted.levels, list(wanted.eval_sets))
            entries[point_key] = Entry(grid_point, load)
            members[file_stem(grid_point)] = wanted.members
            self._folder.remove_failure(grid_point)
        for path in shards.visible_files(self._path / "partial", ".safetensors"):
            if (name := _STATE_NAME.fullmatch(path.name)) and int(name["stop"]) <= members.get(name["stem"], 0):
                path.unlink(missing_ok=True)
        return entries

    def close(self) -> None:
        self._locks.close()

    def _check_still_there(self) -> None:
        """Refuse to go on in a folder that has moved, which would split the results over two."""
        if self._grid_file is not None and not self._grid_file.exists():
            raise FileNotFoundError(
                f"{self._path} was moved or deleted during the sweep; run it again with out set to the new place. "
                "A shard that was finished since is under the old name, and can be moved there"
            )


class MemoryStore:
    """The store of a sweep without a folder. Its methods are those of ``FolderStore``."""

    def __init__(self) -> None:
        self._runs: dict[str, dict[Task, Run]] = {}

    def register(self, experiment: Experiment, identity: Identity | None) -> list[range]:
        return [range(experiment.plan.members)]

    def prepare(self, tasks: Sequence[Task]) -> None:
        size = sum(task.stored_bytes for task in tasks)
        limits.check_memory(size, "the sweep's predictions", "store them with out=, or use fewer members or points")

    def claim(self, task: Task) -> Resume:
        return Resume()

    def save(self, task: Task, result: TaskResult) -> None:
        if isinstance(result, Run):
            self._runs.setdefault(key(task.grid_point), {})[task] = result

    def finish(self, keys: Collection[str]) -> dict[str, Entry]:
        return {point_key: _join(self._runs.pop(point_key)) for point_key in keys}

    def close(self) -> None:
        self._runs.clear()


def _join(runs: dict[Task, Run]) -> Entry:
    tasks = sorted(runs, key=lambda task: task.members.start)
    run = join_members([(runs[task], slice(None)) for task in tasks])
    return Entry(tasks[0].grid_point, lambda: run)


Store = FolderStore | MemoryStore
