"""The folder of a sweep: a file for each range of a point's members, and a note for each failed point."""

from __future__ import annotations

import hashlib
import json
import math
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..._utils import atomic
from ...fingerprint import Tree
from ...results import storage
from ...results.run import Run, join_members
from ...results.run_file import save_run
from .. import grid
from ..grid import Point


@dataclass(frozen=True)
class Shard:
    """A stored file, as its metadata describes it."""

    path: Path
    point: Point
    axes: dict[str, list[Any]]
    members: range
    planned: int  # the members that its plan had
    crossed: bool
    fingerprint: Tree
    engine: str
    python: str


class ShardIndex:
    """The pieces in a folder by their point's key, and the files that are damaged. Each file is read once."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._seen = folder, set[Path]()
        self.pieces: dict[str, list[Shard]] = {}
        self.damaged: dict[Path, str] = {}

    def refresh(self) -> None:
        for path in shard_files(self._folder):
            if path in self._seen:
                continue
            try:
                piece = _read_piece(path)
            except FileNotFoundError:  # another process has set it aside
                continue
            except storage.Damaged as error:
                self.damaged[path] = str(error)
            else:
                self.pieces.setdefault(grid.key(piece.point), []).append(piece)
            self._seen.add(path)

    def verify(self) -> None:
        """Read the tensors too."""
        for held in self.pieces.values():
            for piece in list(held):
                try:
                    storage.load(piece.path)
                except FileNotFoundError:
                    self._seen.remove(piece.path)
                    held.remove(piece)
                except storage.Damaged as error:
                    self.damaged[piece.path] = str(error)
                    held.remove(piece)

    def set_aside(self) -> None:
        """Rename the damaged files, so that their members count as missing."""
        for path in self.damaged:
            try:
                storage.load(path)  # another process may have mended it since
            except FileNotFoundError:
                pass
            except storage.Damaged:
                path.replace(path.with_name(f"{path.name}.damaged"))
            self._seen.remove(path)
        damaged, self.damaged = self.damaged, {}
        for path in damaged:
            warnings.warn(f"{path} is damaged; it is set aside, and its members are trained again", stacklevel=2)


def shard_files(folder: Path) -> list[Path]:
    return _files(folder / "runs", ".safetensors")


def _files(folder: Path, suffix: str) -> list[Path]:
    """Hidden files are temporary ones, or what a file manager left."""
    return sorted(path for path in folder.glob(f"*{suffix}") if not path.name.startswith("."))


def _read_piece(path: Path) -> Shard:
    metadata = storage.read_metadata(path)
    if "sweep" not in metadata:
        raise ValueError(f"{path} is a single run and no part of a sweep; move it out of that folder")
    place, run = metadata["sweep"], metadata["run"]
    point, members = grid.stored_point(place["point"]), range(*place["members"])
    planned = math.prod(run["levels"]) if run["levels"] else run["settings"]["plan"]["members"]
    made = place["fingerprint"], run["engine"], run["provenance"]["python"]
    return Shard(path, point, place["grid"], members, planned, bool(run["levels"]), *made)


def piece_name(point: Point, members: range) -> str:
    return f"{stem(point)}.{members.start}-{members.stop}"


def piece_path(folder: Path, point: Point, members: range) -> Path:
    return folder / "runs" / f"{piece_name(point, members)}.safetensors"


def write_piece(folder: Path, run: Run, point: Point, axes: dict[str, Any], members: range, fingerprint: Tree) -> None:
    path = piece_path(folder, point, members)
    place = {"point": point, "grid": axes, "members": [members.start, members.stop], "fingerprint": fingerprint}
    if not path.exists():  # results are never overwritten, even by a process that raced this one
        save_run(run, path, sweep=place)


def clear_failure(folder: Path, point: Point) -> None:
    if (path := _failure_path(folder, point)).exists():
        path.unlink(missing_ok=True)


def write_failure(folder: Path, point: Point, axes: dict[str, Any], reason: str) -> None:
    note = {"format": 1, "point": point, "grid": axes, "failure": reason}
    atomic.write_atomically(_failure_path(folder, point), json.dumps(note).encode())


def _failure_path(folder: Path, point: Point) -> Path:
    return folder / "failed" / f"{stem(point)}.json"


def _read_failures(folder: Path) -> Iterator[tuple[Point, dict[str, list[Any]], str]]:
    for path in _files(folder / "failed", ".json"):
        try:
            note = json.loads(path.read_bytes())
            yield grid.stored_point(note["point"]), dict(note["grid"]), note["failure"]
        except FileNotFoundError:
            continue
        except (ValueError, KeyError, TypeError, AttributeError):
            warnings.warn(f"{path} is damaged and is left out; it only notes a failure", stacklevel=2)


def stem(point: Point) -> str:
    """Readable and safe on any file system; the hash keeps apart what the clean-up would merge."""
    text = ",".join(f"{name}={value}" for name, value in sorted(point.items()))
    readable = re.sub(r"[^A-Za-z0-9=,.+-]+", "_", text)[:80].lstrip(".-")
    return f"{readable}.{hashlib.sha256(grid.key(point).encode()).hexdigest()[:12]}"


def cover(pieces: Iterable[Shard], members: int) -> Iterator[tuple[range, Shard | None]]:
    """Members 0 to ``members`` in ranges, each with the piece that holds it, or None."""
    done = 0
    for piece in sorted(pieces, key=lambda piece: (piece.members.start, -piece.members.stop)):
        start, stop = max(done, piece.members.start), min(members, piece.members.stop)
        if start < stop:
            if done < start:
                yield range(done, start), None
            yield range(start, stop), piece
            done = stop
    if done < members:
        yield range(done, members), None


def load_run(pieces: Sequence[Shard], members: int) -> Run:
    parts = []
    for held, piece in cover(pieces, members):
        if piece is None or piece.fingerprint != pieces[0].fingerprint:
            fault = "are missing; run the sweep again" if piece is None else f"in {piece.path} have other settings"
            raise ValueError(f"members {held.start} to {held.stop - 1} of {grid.show(pieces[0].point)} {fault}")
        parts.append((Run.load(piece.path), slice(held.start - piece.members.start, held.stop - piece.members.start)))
    return join_members(parts)
