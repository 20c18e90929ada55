"""The store of a sweep with a folder, which other processes may share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile

from ..._utils import limits
from ..._utils.atomic import leftovers_in
from ...fingerprint.record import Fingerprint
from ...results.entry import Entry
from .. import grid
from ..identity import Identities
from ..setups import Experiment
from ..tasks import Finished, Paused, Resume, Task, TaskResult
from .comparison import Comparison, Stored
from .folder import failure_path, read_entries, write_failure, write_grid
from .index import ShardIndex
from .locks import TaskLocks
from .protocol import TaskStatus
from .shards import Shard, file_stem, load_run, missing_members, shard_name, shard_path, write_shard
from .states import SavedStates


class FolderStore:
    """Everything stored is compared before anything is written, so that a refusal leaves the folder as it was."""

    def __init__(self, folder: Path, identities: Identities, same_experiment: bool) -> None:
        if folder.exists() and not folder.is_dir():
            raise NotADirectoryError(f"out must be a folder, but {folder} is a file")
        self._folder = folder
        self._identities = identities
        self._same_experiment = same_experiment
        self._index = ShardIndex(folder)
        self._locks = TaskLocks(folder)
        self._states = SavedStates(folder, same_experiment)
        self._comparison = Comparison(folder, identities)
        self._grid_file: Path | None = None
        self._leftovers = leftovers_in(folder / "runs") | leftovers_in(folder / "partial")
        self._index.refresh()
        self._index.verify()
        if entries := read_entries(folder, self._index):
            self._comparison.check_axes(dict(entries[0].point))
        elif (folder / "results.csv").exists() and not ((folder / "runs").exists() or (folder / "failed").exists()):
            raise FileExistsError(f"{folder / 'results.csv'} belongs to no sweep here; move it, or choose another out")

    def register(self, experiment: Experiment) -> list[range]:
        shards = self._index.at(experiment.grid_point)
        self._identities.register(experiment, [shard.fingerprint for shard in shards])
        return missing_members(shards, experiment.plan.members)

    def prepare(self, tasks: Sequence[Task]) -> None:
        shards = [shard for held in self._index.shards.values() for shard in held]
        self._comparison.check(_fingerprints_of(shards), accept=self._same_experiment)
        self._index.set_aside_damaged()
        if not tasks:
            return
        size = sum(task.stored_bytes for task in tasks)
        limits.check_disk(size, "the sweep's predictions", self._folder, "make room, or use fewer members or points")
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            TemporaryFile(dir=self._folder).close()
        except OSError as error:
            raise OSError(f"out must be a writable folder, but {self._folder} is not: {error.strerror}") from error
        self._grid_file = write_grid(self._folder, self._identities.experiments.axes)

    def acquire(self, task: Task) -> TaskStatus:
        self._check_still_there()
        name = shard_name(task.grid_point, task.members)
        note = {"point": task.grid_point, **self._identities.current(task.grid_point).to_json()}
        try:
            acquired, notes = self._locks.acquire(name, note)
        except OSError as error:
            raise OSError(
                error.errno, f"cannot write {self._folder / 'locks' / name}.lock: {error.strerror}"
            ) from error
        # After the locks, as a shard is stored before its lock is released.
        new_shards = self._index.read([self._shard_path(task)]) + self._index.refresh_if_due()
        locked = [(grid.stored_point(note["point"]), Fingerprint.from_json(note)) for note in notes]
        self._comparison.check(_fingerprints_of(new_shards) + locked)
        gaps = missing_members(self._index.at(task.grid_point), task.members.stop)
        if not any(gap.stop > task.members.start for gap in gaps):
            self._locks.release(name)
            return TaskStatus.DONE
        return TaskStatus.ACQUIRED if acquired else TaskStatus.LOCKED

    def begin(self, task: Task, experiment: Experiment) -> Resume:
        shards = self._index.at(task.grid_point)
        if self._identities.update(experiment):
            self._comparison.check(_fingerprints_of(shards))
        fingerprint = self._identities.current(task.grid_point)
        if self._locks.holds(shard_name(task.grid_point, task.members)):  # so their writers are dead
            for path in (self._shard_path(task), self._states.path(task, fingerprint)):
                for leftover in self._leftovers.pop(path, ()):
                    leftover.unlink(missing_ok=True)
        return Resume(self._states.load(task, fingerprint), shards[0].engine if shards else None)

    def save(self, task: Task, result: TaskResult) -> None:
        fingerprint = self._identities.current(task.grid_point)
        if isinstance(result, Paused):
            self._states.save(task, fingerprint, result.state)
            return
        if isinstance(result, Finished):
            earlier = self._index.at(task.grid_point)
            write_shard(self._folder, result.run, task.grid_point, task.members, fingerprint, earlier)
            self._comparison.check(_fingerprints_of(self._index.read([self._shard_path(task)])))
        else:
            write_failure(self._folder, task.grid_point, result.stored_reason)
        self._states.remove(task, fingerprint)
        self._locks.release(shard_name(task.grid_point, task.members))

    def finish(self, members: Mapping[str, int]) -> dict[str, Entry]:
        """The failure notes and saved states of whole grid points are of no more use."""
        self._check_still_there()
        self._comparison.check(_fingerprints_of(self._index.refresh()))
        grid_points = self._identities.experiments.grid_points
        self._states.remove_finished({file_stem(grid_points[key]): count for key, count in members.items()})
        entries = {}
        for key, count in members.items():
            if (note := failure_path(self._folder, grid_points[key])).exists():  # the folder may be read-only
                note.unlink(missing_ok=True)
            entries[key] = Entry(grid_points[key], partial(load_run, self._index.at(grid_points[key]), count))
        return entries

    def close(self) -> None:
        self._locks.close()

    def _shard_path(self, task: Task) -> Path:
        return shard_path(self._folder, task.grid_point, task.members)

    def _check_still_there(self) -> None:
        """Or the results would be split over two folders."""
        if self._grid_file is not None and not self._grid_file.exists():
            raise FileNotFoundError(
                f"{self._folder} was moved or deleted during the sweep; run it again with out set to the new place. "
                "A shard that was finished since is under the old name, and can be moved there"
            )


def _fingerprints_of(shards: Iterable[Shard]) -> list[Stored]:
    return [(shard.grid_point, shard.fingerprint) for shard in shards]
