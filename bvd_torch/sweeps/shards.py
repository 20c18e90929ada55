"""A shard is the stored run of one range of a grid point's members.

It never changes, so an evaluation set that is added after its training has a file of its own.
"""

from __future__ import annotations

import hashlib
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..identity.fingerprint import Fingerprint, digest
from ..results import storage
from ..results.record import Evaluation, join_members
from ..results.run import Run
from ..results.storage import has_weights, save_run, stored_tensors
from .grid import Axes, GridPoint, key, show, stored_point
from .tasks import Task


class Shard:
    """A stored shard, as its metadata describes it.

    Attributes:
        levels: those of a crossed plan, by which ``members`` are numbered.
        options: those of ``sweep`` that were set, and make it store more.
        extends: the digests of the fingerprints that were found or declared to be the same experiment.
    """

    def __init__(self, path: Path, metadata: dict[str, Any]) -> None:
        if "sweep" not in metadata:
            raise ValueError(f"{path} is a single run and no part of a sweep; move it out of that folder")
        place = metadata["sweep"]
        run = metadata["run"]
        self.path = path
        self.grid_point = stored_point(place["point"])
        self.axes: Axes = place["grid"]
        self.members = range(*place["members"])
        self.levels: tuple[int, ...] = tuple(run["levels"])
        self.total_members: int = math.prod(self.levels) if self.levels else run["settings"]["plan"]["members"]
        self.eval_sets: list[str] = run.get("eval_sets", [])
        self.has_weights = has_weights(metadata)
        self.options: list[str] = place.get("options", [])
        self.engine: str = run["engine"]
        self.outputs_hash: str = metadata["tensors"]["outputs"]
        self.fingerprint = Fingerprint.from_json({"python": run["provenance"]["python"], **place})
        self.extends: list[str] = place.get("extends", [])

    def belongs_with(self, other: Shard) -> bool:
        """Tell whether both are of the same experiment."""
        ours, theirs = self.fingerprint, other.fingerprint
        return theirs.digest in self.extends or ours.digest in other.extends or not ours.differences(theirs)

    def pieces(self, levels: tuple[int, ...]) -> Iterator[Piece]:
        """Yield the members that a plan of these levels has too, under their numbers there."""
        if levels == self.levels or not (levels and self.levels):
            yield Piece(self.members, self)
            return
        for offset, member in enumerate(self.members):
            cell = np.unravel_index(member, self.levels)
            if np.less(cell, levels).all():
                number = int(np.ravel_multi_index(cell, levels))
                yield Piece(range(number, number + 1), self, offset)


@dataclass(frozen=True)
class Piece:
    """Some members of a run, which ``shard`` holds from its position ``offset`` on. A gap has no shard."""

    members: range
    shard: Shard | None = None
    offset: int = 0


def visible_files(folder: Path, suffix: str) -> list[Path]:
    """List a folder without its hidden files, which are temporary ones or what a file manager left."""
    return sorted(path for path in folder.glob(f"*{suffix}") if not path.name.startswith("."))


def shard_files(folder: Path) -> list[Path]:
    return visible_files(folder / "runs", ".safetensors")


def file_stem(grid_point: GridPoint) -> str:
    """Name a grid point safely for any file system. The hash keeps apart what the clean-up would merge."""
    text = ",".join(f"{name}={value}" for name, value in sorted(grid_point.items()))
    readable = re.sub(r"[^A-Za-z0-9=,.+-]+", "_", text)[:80].lstrip(".-")
    return f"{readable}.{hashlib.sha256(key(grid_point).encode()).hexdigest()[:12]}"


def shard_name(task: Task) -> str:
    levels = "-of-" + "x".join(map(str, task.levels)) if task.levels else ""
    return f"{file_stem(task.grid_point)}.{task.members.start}-{task.members.stop}{levels}"


def shard_path(folder: Path, task: Task) -> Path:
    return folder / "runs" / f"{shard_name(task)}.safetensors"


def place_in_grid(grid_point: GridPoint) -> dict[str, object]:
    """Give a file a grid of its one grid point, so that it can be read without ``grids/``."""
    return {"point": grid_point, "grid": {name: [value] for name, value in grid_point.items()}}


def write_shard(
    path: Path, run: Run, task: Task, fingerprint: Fingerprint, options: Iterable[str], extends: Iterable[Shard]
) -> None:
    place = {
        **place_in_grid(task.grid_point),
        "members": [task.members.start, task.members.stop],
        "options": list(options),
        **fingerprint.to_json(),
        "extends": sorted({shard.fingerprint.digest for shard in extends} - {fingerprint.digest}),
    }
    if not path.exists():  # results are never overwritten, even by a process that raced this one
        save_run(run, path, sweep=place)


def cover(shards: Iterable[Shard], members: int, levels: tuple[int, ...]) -> Iterator[Piece]:
    """Cut members 0 to ``members`` into the pieces that shards hold, and the gaps between them."""
    done = 0
    pieces = (piece for shard in shards for piece in shard.pieces(levels))
    for piece in sorted(pieces, key=lambda piece: (piece.members.start, -piece.members.stop)):
        start = max(done, piece.members.start)
        stop = min(members, piece.members.stop)
        if start < stop:
            if done < start:
                yield Piece(range(done, start))
            yield Piece(range(start, stop), piece.shard, piece.offset + start - piece.members.start)
            done = stop
    if done < members:
        yield Piece(range(done, members))


def missing_members(shards: Iterable[Shard], members: int, levels: tuple[int, ...]) -> list[range]:
    return [piece.members for piece in cover(shards, members, levels) if piece.shard is None]


def load_run(
    shards: Sequence[Shard], members: int, levels: tuple[int, ...], eval_sets: Sequence[str] | None = None
) -> Run:
    """Join the shards, with the named evaluation sets or else all that every member has."""
    runs: dict[Shard, Run] = {}
    parts = []
    for piece in cover(shards, members, levels):
        which = f"members {piece.members.start} to {piece.members.stop - 1} of {show(shards[0].grid_point)}"
        if (shard := piece.shard) is None:
            raise ValueError(f"{which} are missing; run the sweep again")
        if shard not in runs:
            if not shard.belongs_with(shards[0]):
                raise ValueError(f"{which} in {shard.path} have other settings than the rest; move that file away")
            runs[shard] = _load_shard(shard, eval_sets)
        parts.append((runs[shard], slice(piece.offset, piece.offset + len(piece.members))))
    return join_members(parts, levels)


def _load_shard(shard: Shard, eval_sets: Sequence[str] | None) -> Run:
    run = Run.load(shard.path)
    added = added_sets(shard, skip_damaged=eval_sets is not None)  # a sweep has replaced those that it needs
    held = {**run._evaluations, **{name: own for name, _, own in added}}
    return replace(run, _evaluations=held if eval_sets is None else {n: held[n] for n in eval_sets if n in held})


def write_added_set(shard: Shard, name: str, points: str, evaluation: Evaluation) -> None:
    """Store a set beside its shard. ``points`` describes it, so that another of that name is not taken for it."""
    record = {"name": name, "points": points, "of": shard.outputs_hash}
    path = _folder_of_sets(shard) / f"{digest(name)[1:]}.safetensors"
    storage.save(path, stored_tensors(vars(evaluation)), {"eval_set": record})


def added_sets(shard: Shard, *, skip_damaged: bool) -> Iterator[tuple[str, str, Evaluation]]:
    """Yield the name, the description and the predictions of each set that was added to this very shard."""
    for path in visible_files(_folder_of_sets(shard), ".safetensors"):
        try:
            tensors, metadata = storage.load(path)
        except storage.Damaged:
            if skip_damaged:
                continue
            raise
        if (record := metadata["eval_set"])["of"] == shard.outputs_hash:
            yield record["name"], record["points"], Evaluation(**tensors)


def _folder_of_sets(shard: Shard) -> Path:
    return shard.path.parents[1] / "eval_sets" / shard.path.stem
