"""The folder of a sweep: a file for each range of a point's members, and a note for each failed point."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from .. import storage
from ..describe import Tree
from ..report.rows import Entry
from ..report.tables import csv_text
from ..run import Run, join_members, save_run
from . import grid
from .grid import Point


@dataclass(frozen=True)
class Piece:
    """A stored file, as its metadata describes it."""

    path: Path
    point: Point
    axes: dict[str, list[Any]]
    members: range
    fingerprint: Tree
    engine: str
    python: str


def read_pieces(folder: Path) -> dict[str, list[Piece]]:
    """The stored pieces, by their point's key."""
    pieces: dict[str, list[Piece]] = {}
    for path in _files(folder / "runs", ".safetensors"):
        piece = _read_piece(path)
        pieces.setdefault(grid.key(piece.point), []).append(piece)
    return pieces


def _files(folder: Path, suffix: str) -> list[Path]:
    """Hidden files are temporary ones, or what a file manager left."""
    return sorted(path for path in folder.glob(f"*{suffix}") if not path.name.startswith("."))


def _read_piece(path: Path) -> Piece:
    metadata = storage.read_metadata(path)
    if "sweep" not in metadata:
        raise ValueError(f"{path} is a single run and no part of a sweep; move it out of that folder")
    place, run = metadata["sweep"], metadata["run"]
    point, members = grid.labels(place["point"]), range(*place["members"])
    return Piece(path, point, place["grid"], members, place["fingerprint"], run["engine"], run["provenance"]["python"])


def write_piece(folder: Path, run: Run, point: Point, axes: dict[str, Any], members: range, fingerprint: Tree) -> Piece:
    path = folder / "runs" / f"{_stem(point)}.{members.start}-{members.stop}.safetensors"
    place = {"point": point, "grid": axes, "members": [members.start, members.stop], "fingerprint": fingerprint}
    if not path.exists():  # results are never overwritten, even by a process that raced this one
        save_run(run, path, sweep=place)
    _failure_path(folder, point).unlink(missing_ok=True)
    return _read_piece(path)


def write_failure(folder: Path, point: Point, axes: dict[str, Any], reason: str) -> None:
    note = {"format": storage.FORMAT, "point": point, "grid": axes, "failure": reason}
    storage.write_atomically(_failure_path(folder, point), json.dumps(note).encode())


def _failure_path(folder: Path, point: Point) -> Path:
    return folder / "failed" / f"{_stem(point)}.json"


def _read_failure(path: Path) -> tuple[Point, dict[str, list[Any]], str]:
    try:
        note = json.loads(path.read_bytes())
        return grid.labels(note["point"]), note["grid"], note["failure"]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged ({error}); it only notes a failure, so delete it") from error


def _stem(point: Point) -> str:
    """Readable and safe on any file system; the hash keeps apart what the clean-up would merge."""
    text = ",".join(f"{name}={value}" for name, value in sorted(point.items()))
    readable = re.sub(r"[^A-Za-z0-9=,.+-]+", "_", text)[:80].lstrip(".-")
    return f"{readable}.{hashlib.sha256(grid.key(point).encode()).hexdigest()[:12]}"


def cover(pieces: Iterable[Piece], members: int) -> Iterator[tuple[range, Piece | None]]:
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


def load_run(pieces: Sequence[Piece], members: int) -> Run:
    parts = []
    for held, piece in cover(pieces, members):
        if piece is None or piece.fingerprint != pieces[0].fingerprint:
            fault = "are missing; run the sweep again" if piece is None else f"in {piece.path} have other settings"
            raise ValueError(f"members {held.start} to {held.stop - 1} of {grid.show(pieces[0].point)} {fault}")
        parts.append((Run.load(piece.path), slice(held.start - piece.members.start, held.stop - piece.members.start)))
    return join_members(parts)


def read_entries(folder: Path) -> list[Entry]:
    """Everything in the folder, in the order of its grid."""
    pieces = read_pieces(folder)
    notes = [_read_failure(path) for path in _files(folder / "failed", ".json")]
    found = {grid.key(point): (point, axes) for point, axes, _ in notes}
    found |= {key: (held[0].point, held[0].axes) for key, held in pieces.items()}
    if not found:
        return []
    if len(names := {tuple(sorted(point)) for point, _ in found.values()}) > 1:
        raise ValueError(f"{folder} mixes sweeps over different axes: {sorted(names)}")
    reasons = {grid.key(point): reason for point, _, reason in notes}
    entries = []
    for point in grid.in_order((point for point, _ in found.values()), (axes for _, axes in found.values())):
        if held := pieces.get(grid.key(point)):
            entries.append(Entry(point, partial(load_run, held, max(piece.members.stop for piece in held))))
        else:
            entries.append(Entry(point, None, reasons[grid.key(point)]))
    return entries


def write_table(folder: Path) -> None:
    """Derive ``results.csv`` from the whole folder."""
    path, content = folder / "results.csv", csv_text(read_entries(folder)).encode()
    if not path.exists() or path.read_bytes() != content:
        storage.write_atomically(path, content)
