"""Where a sweep keeps what it has trained: in memory, or in a folder that other processes may share."""

from __future__ import annotations

import glob
import platform
import warnings
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, Literal, Protocol

from ..._utils import atomic, limits
from ...fingerprint import Tree
from ...fingerprint.trees import digest
from ...results import storage
from ...results.entry import Entry
from ...results.run import Run, join_members
from ...training import Snapshot
from .. import grid
from ..grid import Point
from ..identity import explain
from ..planning import Task
from ..setups import Setups, at
from . import shards
from .folder import read_entries
from .locks import TaskLocks

Claim = Literal["ours", "theirs", "done"]


class ResultStore(Protocol):
    def missing(self, label: Point, members: int) -> list[range]: ...

    def check_room(self, size: float) -> None: ...

    def claim(self, task: Task) -> Claim: ...

    def start_from(self, task: Task) -> tuple[Snapshot | None, str | None]:
        """The task's saved state, and the engine of its point's stored members."""

    def pause(self, task: Task, state: Snapshot) -> None: ...

    def keep(self, task: Task, result: Run | str) -> None:
        """A run, or why its members diverged."""

    def entry(self, label: Point, members: int) -> Entry: ...

    def close(self) -> None: ...


class InMemory:
    def __init__(self) -> None:
        self._runs: dict[str, dict[int, Run]] = {}

    def missing(self, label: Point, members: int) -> list[range]:
        return [range(members)]

    def check_room(self, size: float) -> None:
        limits.check_memory(size, "the sweep's predictions", "store them with out=, or use fewer members or points")

    def claim(self, task: Task) -> Claim:
        return "ours"

    def start_from(self, task: Task) -> tuple[Snapshot | None, str | None]:
        return None, None

    def pause(self, task: Task, state: Snapshot) -> None:
        """The pool hands the state on by itself."""

    def keep(self, task: Task, result: Run | str) -> None:
        if isinstance(result, Run):
            self._runs.setdefault(grid.key(task.label), {})[task.members.start] = result

    def entry(self, label: Point, members: int) -> Entry:
        run = join_members([(run, slice(None)) for _, run in sorted(self._runs.pop(grid.key(label)).items())])
        return Entry(label, lambda: run)

    def close(self) -> None:
        self._runs.clear()


class InFolder:
    """Everything stored is compared before anything is written, so that a refusal leaves the folder as it was."""

    def __init__(self, path: Path, setups: Setups) -> None:
        if path.exists() and not path.is_dir():
            raise NotADirectoryError(f"out must be a folder, but {path} is a file")
        self._path, self._setups, self._stock, self._claims = path, setups, shards.ShardIndex(path), TaskLocks(path)
        self._fingerprints: dict[str, Tree] = {}
        self._agreed = False  # with any results or claim of another run
        self._stock.refresh()
        self._stock.verify()
        entries = read_entries(path, self._stock)
        if entries:
            self._check_axes(dict(entries[0].point))
        elif (path / "results.csv").exists() and not ((path / "runs").exists() or (path / "failed").exists()):
            raise FileExistsError(f"{path / 'results.csv'} belongs to no sweep here; move it, or choose another out")
        self._compare([])
        self._stock.set_aside()

    def _check_axes(self, point: Point) -> None:
        if set(point) != set(self._setups.axes):
            raise self._refusal(f"its axes are {list(point)}, not {list(self._setups.axes)}")

    def _refusal(self, cause: str) -> ValueError:
        return ValueError(f"{self._path} holds results made with other settings: {cause}. Use another folder")

    def _fingerprint(self, label: Point) -> Tree:
        if (key := grid.key(label)) not in self._fingerprints:
            with at(label):
                self._fingerprints[key] = self._setups.build(label).fingerprint
        return self._fingerprints[key]

    def _compare(self, notes: Iterable[dict[str, Any]]) -> None:
        """With the pieces and claims of the grid's points or, if there are none, of one other point."""
        made = [
            (piece.point, piece.fingerprint, piece.python) for held in self._stock.pieces.values() for piece in held
        ]
        made += [(grid.stored_point(note["point"]), note["fingerprint"], note["python"]) for note in notes if note]
        inside = [record for record in made if grid.key(record[0]) in self._setups.points]
        for label, theirs, python in inside or ([] if self._agreed else made[:1]):
            self._check_axes(label)
            if change := explain(theirs, self._fingerprint(label), python):
                raise self._refusal(f"at {grid.show(label)}, {change}")
            self._agreed = True

    def _pieces(self, label: Point) -> list[shards.Shard]:
        return self._stock.pieces.get(grid.key(label), [])

    def missing(self, label: Point, members: int) -> list[range]:
        return [held for held, piece in shards.cover(self._pieces(label), members) if piece is None]

    def check_room(self, size: float) -> None:
        """Found out before the training that it would waste."""
        limits.check_disk(size, "the sweep's predictions", self._path, "make room, or use fewer members or points")
        try:
            self._path.mkdir(parents=True, exist_ok=True)
            TemporaryFile(dir=self._path).close()
        except OSError as error:
            raise OSError(f"out must be a writable folder, but {self._path} is not: {error.strerror}") from error

    def claim(self, task: Task) -> Claim:
        name = shards.piece_name(task.label, task.members)
        note = {"point": task.label, "fingerprint": self._fingerprint(task.label), "python": platform.python_version()}
        try:
            ours, notes = self._claims.take(name, note)
        except OSError as error:
            raise OSError(error.errno, f"cannot write {self._path / 'locks' / name}.lock: {error.strerror}") from error
        self._stock.refresh()  # after the claims, as a piece is stored before its claim ends
        self._compare(notes)
        if not any(gap.stop > task.members.start for gap in self.missing(task.label, task.members.stop)):
            self._claims.release(name)
            return "done"
        return "ours" if ours else "theirs"

    def _state_path(self, task: Task) -> Path:
        """Named by the settings too, so that a run with other ones neither reads nor replaces it."""
        name = f"{shards.piece_name(task.label, task.members)}.{digest(self._fingerprint(task.label))[1:9]}"
        return self._path / "partial" / f"{name}.safetensors"

    def start_from(self, task: Task) -> tuple[Snapshot | None, str | None]:
        # A setup that gives other results each time must not be stored under its first fingerprint.
        self._fingerprints[grid.key(task.label)] = self._setups.build(task.label).fingerprint
        self._compare([])
        path, pieces, state = self._state_path(task), self._pieces(task.label), None
        if self._claims.holds(shards.piece_name(task.label, task.members)):
            atomic.remove_leftovers(path)
            atomic.remove_leftovers(shards.piece_path(self._path, task.label, task.members))
        try:
            tensors, metadata = storage.load(path)
            state = Snapshot(metadata["state"], tensors)
        except FileNotFoundError:
            pass
        except storage.Damaged:
            warnings.warn(f"{path} is damaged, so the training of {task} starts again", stacklevel=2)
        return state, pieces[0].engine if pieces else None

    def pause(self, task: Task, state: Snapshot) -> None:
        try:
            storage.save(self._state_path(task), state.tensors, {"state": state.tree})
        except OSError as error:
            warnings.warn(f"the state of {task} is not saved: {error}", stacklevel=2)

    def keep(self, task: Task, result: Run | str) -> None:
        if isinstance(result, Run):
            fingerprint = self._fingerprint(task.label)
            shards.write_piece(self._path, result, task.label, self._setups.axes, task.members, fingerprint)
        else:
            shards.write_failure(self._path, task.label, self._setups.axes, result)
        self._state_path(task).unlink(missing_ok=True)
        self._claims.release(shards.piece_name(task.label, task.members))

    def entry(self, label: Point, members: int) -> Entry:
        """Of a point that is stored whole, whose notes and states are then of no more use."""
        self._stock.refresh()
        shards.clear_failure(self._path, label)
        for path in (self._path / "partial").glob(f"{glob.escape(shards.stem(label))}.*.safetensors"):
            if int(path.name.split(".")[-3].partition("-")[2]) <= members:
                path.unlink(missing_ok=True)
        return Entry(label, partial(shards.load_run, self._pieces(label), members))

    def close(self) -> None:
        self._claims.close()
