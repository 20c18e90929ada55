"""A shard is the stored run of one range of a grid point's members."""

from __future__ import annotations

import hashlib
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...fingerprint.record import Fingerprint
from ...results import storage
from ...results.joining import join_members
from ...results.run import Run
from ...results.run_file import save_run
from .. import grid
from ..grid import Axes, GridPoint


@dataclass(frozen=True, eq=False)
class Shard:
    """A stored file, as its metadata describes it."""

    path: Path
    grid_point: GridPoint
    axes: Axes
    members: range
    total_members: int  # of its plan
    crossed: bool
    engine: str
    fingerprint: Fingerprint
    extends: tuple[str, ...]  # the digests of the fingerprints that were found or declared to be the same experiment

    def belongs_with(self, other: Shard) -> bool:
        if (
            other.fingerprint.digest in (self.fingerprint.digest, *self.extends)
            or self.fingerprint.digest in other.extends
        ):
            return True
        return not self.fingerprint.differences(other.fingerprint)


def visible_files(folder: Path, suffix: str) -> list[Path]:
    """Hidden files are temporary ones, or what a file manager left."""
    return sorted(path for path in folder.glob(f"*{suffix}") if not path.name.startswith("."))


def shard_files(folder: Path) -> list[Path]:
    return visible_files(folder / "runs", ".safetensors")


def file_stem(grid_point: GridPoint) -> str:
    """Readable and safe on any file system; the hash keeps apart what the clean-up would merge."""
    text = ",".join(f"{name}={value}" for name, value in sorted(grid_point.items()))
    readable = re.sub(r"[^A-Za-z0-9=,.+-]+", "_", text)[:80].lstrip(".-")
    return f"{readable}.{hashlib.sha256(grid.key(grid_point).encode()).hexdigest()[:12]}"


def shard_name(grid_point: GridPoint, members: range) -> str:
    return f"{file_stem(grid_point)}.{members.start}-{members.stop}"


def shard_path(folder: Path, grid_point: GridPoint, members: range) -> Path:
    return folder / "runs" / f"{shard_name(grid_point, members)}.safetensors"


def place_in_grid(grid_point: GridPoint) -> dict[str, object]:
    """A file holds a grid of its one grid point, so that it can be read without ``grids/``."""
    return {"point": grid_point, "grid": {name: [value] for name, value in grid_point.items()}}


def read_shard(path: Path) -> Shard:
    metadata = storage.read_metadata(path)
    if "sweep" not in metadata:
        raise ValueError(f"{path} is a single run and no part of a sweep; move it out of that folder")
    place = metadata["sweep"]
    run = metadata["run"]
    return Shard(
        path=path,
        grid_point=grid.stored_point(place["point"]),
        axes=place["grid"],
        members=range(*place["members"]),
        total_members=math.prod(run["levels"]) if run["levels"] else run["settings"]["plan"]["members"],
        crossed=bool(run["levels"]),
        engine=run["engine"],
        fingerprint=Fingerprint.from_json({"python": run["provenance"]["python"], **place}),
        extends=tuple(place.get("extends", ())),
    )


def write_shard(
    folder: Path, run: Run, grid_point: GridPoint, members: range, fingerprint: Fingerprint, extends: Iterable[Shard]
) -> None:
    path = shard_path(folder, grid_point, members)
    place = {
        **place_in_grid(grid_point),
        "members": [members.start, members.stop],
        **fingerprint.to_json(),
        "extends": sorted({shard.fingerprint.digest for shard in extends} - {fingerprint.digest}),
    }
    if not path.exists():  # results are never overwritten, even by a process that raced this one
        save_run(run, path, sweep=place)


def cover(shards: Iterable[Shard], members: int) -> Iterator[tuple[range, Shard | None]]:
    """Members 0 to ``members`` in ranges, each with the shard that holds it, or None."""
    done = 0
    for shard in sorted(shards, key=lambda shard: (shard.members.start, -shard.members.stop)):
        start = max(done, shard.members.start)
        stop = min(members, shard.members.stop)
        if start < stop:
            if done < start:
                yield range(done, start), None
            yield range(start, stop), shard
            done = stop
    if done < members:
        yield range(done, members), None


def missing_members(shards: Iterable[Shard], members: int) -> list[range]:
    return [gap for gap, shard in cover(shards, members) if shard is None]


def load_run(shards: Sequence[Shard], members: int) -> Run:
    parts = []
    for held, shard in cover(shards, members):
        which = f"members {held.start} to {held.stop - 1} of {grid.show(shards[0].grid_point)}"
        if shard is None:
            raise ValueError(f"{which} are missing; run the sweep again")
        if not shard.belongs_with(shards[0]):
            raise ValueError(f"{which} in {shard.path} have other settings")
        offset = shard.members.start
        parts.append((Run.load(shard.path), slice(held.start - offset, held.stop - offset)))
    return join_members(parts)
