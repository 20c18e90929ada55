"""The store of a sweep with a folder, which other processes may share."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile

from ..._utils import limits
from ..._utils.atomic import leftovers_in
from ...identity.fingerprint import Fingerprint
from ...learners import Net
from ...results.entry import Entry
from ...results.run import Run
from .. import grid
from ..comparison import Comparison, Stored
from ..fingerprinting import Identities, eval_set_text
from ..folder import ShardIndex, failure_path, read_entries, write_failure, write_grid
from ..kept import Device, predict_eval_sets
from ..locks import TaskLocks
from ..setups import Experiment, naming
from ..shards import (
    Shard,
    added_sets,
    cover,
    file_stem,
    load_run,
    missing_members,
    shard_name,
    shard_path,
    write_added_set,
    write_shard,
)
from ..tasks import Finished, Paused, Resume, Task, TaskResult
from .protocol import TaskStatus
from .states import SavedStates

_OPTIONS = {"keep_modules": "weights", "predict_pool": "predictions at the pool"}


@dataclass(frozen=True)
class _Wanted:
    """What a grid point's run is to hold. ``eval_sets`` describes each further set, by its name."""

    members: int
    levels: tuple[int, ...]
    options: list[str]
    eval_sets: dict[str, str]
    is_net: bool

    @property
    def holds(self) -> list[str]:
        return [*self.options, *self.eval_sets.values()]


class FolderStore:
    """Everything stored is compared before anything is written, so that a refusal leaves the folder as it was.

    ``device`` is where stored weights predict at further evaluation sets.
    """

    def __init__(self, folder: Path, identities: Identities, same_experiment: bool, device: Device) -> None:
        if folder.exists() and not folder.is_dir():
            raise NotADirectoryError(f"out must be a folder, but {folder} is a file")
        self._folder = folder
        self._identities = identities
        self._same_experiment = same_experiment
        self._device = device
        self._wanted: dict[str, _Wanted] = {}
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
        wanted = self._wanted[grid.key(experiment.grid_point)] = _Wanted(
            members=experiment.plan.members,
            levels=experiment.levels,
            options=[name for name in _OPTIONS if getattr(experiment, name)],
            eval_sets={name: eval_set_text(experiment.data, name) for name in experiment.data.eval_sets},
            is_net=isinstance(experiment.learner, Net),
        )
        return missing_members(self._index.at(experiment.grid_point), wanted.members, wanted.levels)

    def prepare(self, tasks: Sequence[Task]) -> None:
        shards = [shard for held in self._index.shards.values() for shard in held]
        self._comparison.check(_fingerprints_of(shards), earlier=True, accept=self._same_experiment)
        lacking = {
            piece.shard: self._sets_to_predict(piece.shard, wanted)
            for key, wanted in self._wanted.items()
            for piece in cover(self._index.shards.get(key, ()), wanted.members, wanted.levels)
            if piece.shard is not None
        }
        self._index.set_aside_damaged()
        for shard, names in lacking.items():
            if names:
                self._add_eval_sets(shard, names)
        if not tasks:
            return
        size = sum(task.stored_bytes for task in tasks)
        limits.check_disk(size, "the sweep's predictions", self._folder, "make room, or use fewer members or points")
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            TemporaryFile(dir=self._folder).close()
        except OSError as error:
            raise OSError(f"out must be a writable folder, but {self._folder} is not: {error.strerror}") from error
        experiments = self._identities.experiments
        listed = list(experiments.grid_points.values()) if experiments.is_list else []
        self._grid_file = write_grid(self._folder, experiments.axes, listed)

    def _sets_to_predict(self, shard: Shard, wanted: _Wanted) -> list[str]:
        """List the evaluation sets that a shard lacks. Refuse one that lacks what only training could give."""
        where = f"{self._folder} holds results at {grid.show(shard.grid_point)}"
        for option in wanted.options:
            if option not in shard.options:
                raise ValueError(
                    f"{where} without {_OPTIONS[option]}, as they were made without {option}=True. Leave that out, or "
                    "use another folder"
                )
        added = {name: points for name, points, _ in added_sets(shard.path, skip_damaged=True)}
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
            experiment = self._identities.experiments.build(shard.grid_point)
            for name, own in predict_eval_sets(experiment, Run.load(shard.path), names, self._device).items():
                write_added_set(shard.path, name, eval_set_text(experiment.data, name), own)

    def acquire(self, task: Task) -> TaskStatus:
        self._check_still_there()
        name = shard_name(task)
        note = {"point": task.grid_point, **self._identities.current(task.grid_point).to_json()}
        try:
            acquired, notes = self._locks.acquire(name, note)
        except OSError as error:
            raise OSError(
                error.errno, f"cannot write {self._folder / 'locks' / name}.lock: {error.strerror}"
            ) from error
        # After the locks, as a shard is stored before its lock is released.
        new_shards = self._index.read([shard_path(self._folder, task)]) + self._index.refresh_if_due()
        locked = [(grid.stored_point(note["point"]), Fingerprint.from_json(note)) for note in notes]
        self._comparison.check(_fingerprints_of(new_shards) + locked)
        gaps = missing_members(self._index.at(task.grid_point), task.members.stop, task.levels)
        if not any(gap.stop > task.members.start for gap in gaps):
            self._locks.release(name)
            return TaskStatus.DONE
        return TaskStatus.ACQUIRED if acquired else TaskStatus.LOCKED

    def begin(self, task: Task, experiment: Experiment) -> Resume:
        shards = self._index.at(task.grid_point)
        if self._identities.update(experiment):
            self._comparison.check(_fingerprints_of(shards))
        fingerprint = self._identities.current(task.grid_point)
        if self._locks.holds(shard_name(task)):  # so their writers are dead
            for path in (shard_path(self._folder, task), self._states.path(task, fingerprint)):
                for leftover in self._leftovers.pop(path, ()):
                    leftover.unlink(missing_ok=True)
        holds = self._wanted[grid.key(task.grid_point)].holds
        return Resume(self._states.load(task, fingerprint, holds), shards[0].engine if shards else None)

    def save(self, task: Task, result: TaskResult) -> None:
        fingerprint = self._identities.current(task.grid_point)
        wanted = self._wanted[grid.key(task.grid_point)]
        if isinstance(result, Paused):
            self._states.save(task, fingerprint, wanted.holds, result.state)
            return
        if isinstance(result, Finished):
            earlier = self._index.at(task.grid_point)
            write_shard(self._folder, result.run, task, fingerprint, wanted.options, earlier)
            self._comparison.check(_fingerprints_of(self._index.read([shard_path(self._folder, task)])))
        else:
            write_failure(self._folder, task.grid_point, result.stored_reason)
        self._states.remove(task, fingerprint)
        self._locks.release(shard_name(task))

    def finish(self, keys: Collection[str]) -> dict[str, Entry]:
        """Return the entries of whole grid points, and remove their failure notes and saved states."""
        self._check_still_there()
        self._comparison.check(_fingerprints_of(self._index.refresh()))
        grid_points = self._identities.experiments.grid_points
        self._states.remove_finished({file_stem(grid_points[key]): self._wanted[key].members for key in keys})
        entries = {}
        for key in keys:
            if (note := failure_path(self._folder, grid_points[key])).exists():  # the folder may be read-only
                note.unlink(missing_ok=True)
            wanted = self._wanted[key]
            load = partial(load_run, self._index.shards[key], wanted.members, wanted.levels, list(wanted.eval_sets))
            entries[key] = Entry(grid_points[key], load)
        return entries

    def close(self) -> None:
        self._locks.close()

    def _check_still_there(self) -> None:
        """Refuse to go on in a folder that has moved, which would split the results over two."""
        if self._grid_file is not None and not self._grid_file.exists():
            raise FileNotFoundError(
                f"{self._folder} was moved or deleted during the sweep; run it again with out set to the new place. "
                "A shard that was finished since is under the old name, and can be moved there"
            )


def _fingerprints_of(shards: Iterable[Shard]) -> list[Stored]:
    return [(shard.grid_point, shard.fingerprint) for shard in shards]
