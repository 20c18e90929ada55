"""Which shards a folder holds."""

from __future__ import annotations

import json
import math
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from .._utils.atomic import write_atomically
from ..identity.fingerprint import digest
from ..results import storage
from ..results.entry import Entry
from . import grid
from .grid import Axes, GridPoint
from .shards import Shard, file_stem, load_run, missing_members, place_in_grid, read_shard, shard_files, visible_files

# Listing the folder for every task would be quadratic in the grid, so listing gets at most this share of the time.
_LISTING_SHARE = 0.02


class ShardIndex:
    """The shards by their grid point's key, and the files that are damaged. Each file is read once."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._seen: set[Path] = set()
        self._next_listing = 0.0
        self.shards: dict[str, list[Shard]] = {}
        self.damaged: dict[Path, str] = {}

    def at(self, grid_point: GridPoint) -> list[Shard]:
        return self.shards.get(grid.key(grid_point), [])

    def read(self, paths: Iterable[Path]) -> list[Shard]:
        """Add those of the files that exist, and return the shards that are new."""
        new = []
        for path in paths:
            if path in self._seen:
                continue
            try:
                shard = read_shard(path)
            except FileNotFoundError:
                continue
            except storage.Damaged as error:
                self.damaged[path] = str(error)
            else:
                self.shards.setdefault(grid.key(shard.grid_point), []).append(shard)
                new.append(shard)
            self._seen.add(path)
        return new

    def refresh(self) -> list[Shard]:
        """List the folder, and return the shards that are new."""
        started = time.monotonic()
        unseen = [path for path in shard_files(self._folder) if path not in self._seen]
        self._next_listing = started + (time.monotonic() - started) / _LISTING_SHARE
        return self.read(unseen)

    def refresh_if_due(self) -> list[Shard]:
        return self.refresh() if time.monotonic() >= self._next_listing else []

    def verify(self) -> None:
        """Read the tensors too, to find the shards that are damaged."""
        for shards in self.shards.values():
            for shard in list(shards):
                try:
                    storage.load(shard.path)
                except FileNotFoundError:  # another process has set it aside
                    self._seen.remove(shard.path)
                    shards.remove(shard)
                except storage.Damaged as error:
                    self.damaged[shard.path] = str(error)
                    shards.remove(shard)

    def set_aside_damaged(self) -> None:
        """Rename the damaged files, so that their members can be stored again."""
        damaged = list(self.damaged)
        self.damaged.clear()
        for path in damaged:
            try:
                storage.load(path)  # another process may have replaced it since
            except FileNotFoundError:
                pass
            except storage.Damaged:
                path.replace(path.with_name(f"{path.name}.damaged"))
            self._seen.remove(path)
        for path in damaged:
            warnings.warn(f"{path} is damaged; it is set aside, and its members are trained again", stacklevel=2)


T = TypeVar("T")


@dataclass(frozen=True)
class _Failure:
    grid_point: GridPoint
    axes: Axes
    reason: str


def write_note(path: Path, note: dict[str, Any]) -> None:
    write_atomically(path, json.dumps({"format": storage.FORMAT, **note}).encode())


def read_notes(folder: Path, parse: Callable[[dict[str, Any]], T]) -> Iterator[T]:
    for path in visible_files(folder, ".json"):
        try:
            yield parse(json.loads(path.read_bytes()))
        except FileNotFoundError:
            continue
        except (ValueError, KeyError, TypeError, AttributeError):
            warnings.warn(f"{path} is damaged and is left out; it holds no results", stacklevel=2)


def write_grid(folder: Path, axes: Axes, listed: list[GridPoint]) -> Path:
    """Note the order of the grid points for ``load_sweep``. ``listed`` are those of a grid that was a list."""
    note = {"grid": axes, "points": listed}
    path = folder / "grids" / f"{digest(note)[1:]}.json"
    write_note(path, note)
    return path


def failure_path(folder: Path, grid_point: GridPoint) -> Path:
    return folder / "failed" / f"{file_stem(grid_point)}.json"


def write_failure(folder: Path, grid_point: GridPoint, reason: str) -> None:
    write_note(failure_path(folder, grid_point), {**place_in_grid(grid_point), "failure": reason})


def _parse_failure(note: dict[str, Any]) -> _Failure:
    return _Failure(grid.stored_point(note["point"]), dict(note["grid"]), note["failure"])


def read_entries(folder: Path, index: ShardIndex | None = None) -> list[Entry]:
    """Read everything in the folder, in the order of its grid."""
    if index is None:
        index = ShardIndex(folder)
        index.refresh()
        for fault in index.damaged.values():
            warnings.warn(fault, stacklevel=3)
    failures = {grid.key(failure.grid_point): failure for failure in read_notes(folder / "failed", _parse_failure)}
    found: dict[str, _Failure | Shard] = {**failures, **{key: held[0] for key, held in index.shards.items() if held}}
    if not found:
        return []
    if len(names := {tuple(sorted(item.grid_point)) for item in found.values()}) > 1:
        raise ValueError(f"{folder} mixes sweeps over different axes: {sorted(names)}")
    notes = list(read_notes(folder / "grids", lambda note: (dict(note["grid"]), list(note.get("points", ())))))
    grids = [axes for axes, _ in notes if tuple(sorted(axes)) in names]
    grids += {json.dumps(item.axes): item.axes for item in found.values()}.values()
    grid_points = grid.in_order((item.grid_point for item in found.values()), grids)
    lists = sorted((points for _, points in notes), key=len, reverse=True)
    ranks = {key: rank for rank, key in enumerate(dict.fromkeys(grid.key(point) for own in lists for point in own))}
    grid_points.sort(key=lambda point: ranks.get(grid.key(point), len(ranks)))
    return [_entry(grid_point, index.at(grid_point), failures.get(grid.key(grid_point))) for grid_point in grid_points]


def _entry(grid_point: GridPoint, shards: list[Shard], failure: _Failure | None) -> Entry:
    """Make a grid point's entry, with its members up to the first that is missing."""
    reason = None if failure is None else failure.reason
    if not shards:
        return Entry(grid_point, None, reason)
    planned = min(shard.total_members for shard in shards)
    end = max(planned, *(shard.members.stop for shard in shards))
    levels: tuple[int, ...] = ()
    for levels in sorted({shard.levels for shard in shards} - {()}, key=lambda own: (-math.prod(own), own)):
        planned = end = math.prod(levels)
        if not missing_members(shards, end, levels):  # the largest crossing that is whole
            break
    gap = next(iter(missing_members(shards, end, levels)), range(end, end))
    # The members before one that diverged are no fair sample, nor is a part of a crossed plan.
    if gap.start < planned and (reason or gap.start < 2 or levels):
        which = f"members {gap.start} to {gap.stop - 1} of {grid.show(grid_point)}"
        return Entry(grid_point, None, reason or f"{which} are missing; the sweep is unfinished")
    return Entry(grid_point, partial(load_run, shards, gap.start, levels))
