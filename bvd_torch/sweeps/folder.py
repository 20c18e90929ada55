"""What a sweep's folder holds: its shards, its notes on grids and failures, and the entries that they make."""

from __future__ import annotations

import json
import math
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from .._utils.atomic import write_atomically
from ..identity.fingerprint import digest
from ..results import storage
from ..results.run import Entry
from .grid import Axes, GridPoint, key, show, stored_point, stored_value
from .shards import Shard, file_stem, load_run, missing_members, place_in_grid, shard_files, visible_files

T = TypeVar("T")

# Listing the folder for every task would be quadratic in the grid, so listing gets at most this share of the time.
_LISTING_SHARE = 0.02


class _Failure(NamedTuple):
    grid_point: GridPoint
    axes: Axes
    reason: str


class Folder:
    """A sweep's folder, whose shards are each read once. ``verify`` checks the tensors of those that are there now.

    Attributes:
        shards: the sound shards, by their grid point's key.
        damaged: what is wrong with each of the others.
    """

    def __init__(self, path: Path, *, verify: bool = False) -> None:
        self.path = path
        self.shards: dict[str, list[Shard]] = {}
        self.damaged: dict[Path, str] = {}
        self._seen: set[Path] = set()
        self._next_listing = 0.0
        self.refresh(verify=verify)

    def shards_at(self, grid_point: GridPoint) -> list[Shard]:
        return self.shards.get(key(grid_point), [])

    def read(self, paths: Iterable[Path], *, verify: bool = False) -> list[Shard]:
        """Add those of the files that exist, and return the shards that are new."""
        new = []
        for path in paths:
            if path in self._seen:
                continue
            try:
                shard = Shard(path, storage.load(path)[1] if verify else storage.read_metadata(path))
            except FileNotFoundError:
                continue
            except storage.Damaged as error:
                self.damaged[path] = str(error)
            else:
                self.shards.setdefault(key(shard.grid_point), []).append(shard)
                new.append(shard)
            self._seen.add(path)
        return new

    def refresh(self, *, verify: bool = False) -> list[Shard]:
        """List the folder, and return the shards that are new."""
        started = time.monotonic()
        unseen = [path for path in shard_files(self.path) if path not in self._seen]
        self._next_listing = started + (time.monotonic() - started) / _LISTING_SHARE
        return self.read(unseen, verify=verify)

    def refresh_if_due(self) -> list[Shard]:
        return self.refresh() if time.monotonic() >= self._next_listing else []

    def set_aside_damaged(self) -> None:
        """Rename the damaged files, so that their members can be stored again."""
        damaged, self.damaged = self.damaged, {}
        self._seen -= damaged.keys()
        for path in damaged:
            try:
                storage.load(path)  # another process may have replaced it since
            except FileNotFoundError:
                pass
            except storage.Damaged:
                path.replace(path.with_name(f"{path.name}.damaged"))
        for path in damaged:
            warnings.warn(f"{path} is damaged; it is set aside, and its members are trained again", stacklevel=2)

    def write_note(self, kind: str, name: str, note: dict[str, Any]) -> Path:
        path = self.path / kind / f"{name}.json"
        write_atomically(path, json.dumps({"format": storage.FORMAT, **note}).encode())
        return path

    def read_notes(self, kind: str, parse: Callable[[dict[str, Any]], T]) -> Iterator[T]:
        for path in visible_files(self.path / kind, ".json"):
            try:
                yield parse(json.loads(path.read_bytes()))
            except FileNotFoundError:
                continue
            except (ValueError, KeyError, TypeError, AttributeError):
                warnings.warn(f"{path} is damaged and is left out; it holds no results", stacklevel=2)

    def write_grid(self, axes: Axes, listed: list[GridPoint]) -> Path:
        """Note the order of the grid points for ``load_sweep``. ``listed`` are those of a grid that was a list."""
        note = {"grid": axes, "points": listed}
        return self.write_note("grids", digest(note)[1:], note)

    def write_failure(self, grid_point: GridPoint, reason: str) -> None:
        self.write_note("failed", file_stem(grid_point), {**place_in_grid(grid_point), "failure": reason})

    def remove_failure(self, grid_point: GridPoint) -> None:
        if (path := self.path / "failed" / f"{file_stem(grid_point)}.json").exists():  # the folder may be read-only
            path.unlink(missing_ok=True)

    def records(self) -> list[_Failure | Shard]:
        """List the failures and a shard of each grid point, which must all have the same axes."""
        failures = self.read_notes(
            "failed", lambda note: _Failure(stored_point(note["point"]), dict(note["grid"]), note["failure"])
        )
        found: list[_Failure | Shard] = [*failures, *(shards[0] for shards in self.shards.values())]
        if len(names := {tuple(sorted(record.grid_point)) for record in found}) > 1:
            raise ValueError(f"{self.path} mixes sweeps over different axes, {sorted(names)}; give each its own folder")
        return found

    def entries(self) -> list[Entry]:
        """Make an entry for each grid point in the folder, finished or not, in the order of its grid."""
        for fault in self.damaged.values():
            warnings.warn(fault, stacklevel=3)
        if not (records := self.records()):
            return []
        reasons = {key(record.grid_point): record.reason for record in records if isinstance(record, _Failure)}
        notes = list(self.read_notes("grids", lambda note: (dict(note["grid"]), list(note.get("points", ())))))
        grids = [axes for axes, _ in notes if axes.keys() == records[0].grid_point.keys()]
        grids += {json.dumps(record.axes): record.axes for record in records}.values()
        found = {key(record.grid_point): record.grid_point for record in records}
        grid_points = _in_order(found.values(), grids, [points for _, points in notes])
        return [_entry(point, self.shards_at(point), reasons.get(key(point))) for point in grid_points]


def _in_order(grid_points: Iterable[GridPoint], grids: list[Axes], lists: list[list[GridPoint]]) -> list[GridPoint]:
    """Sort grid points as the longest list of settings does, and the others by the order of each axis."""
    listed = dict.fromkeys(key(point) for points in sorted(lists, key=len, reverse=True) for point in points)
    places = {point_key: place for place, point_key in enumerate(listed)}
    ranks = {name: _rank_values(name, [grid[name] for grid in grids]) for name in grids[0]}

    def position(point: GridPoint) -> list[int]:
        return [places.get(key(point), len(places)), *(rank[key({name: point[name]})] for name, rank in ranks.items())]

    return [{name: point[name] for name in ranks} for point in sorted(grid_points, key=position)]


def _rank_values(name: str, axes: list[list[Any]]) -> dict[str, int]:
    """Rank one name's values as the longest of ``axes`` does. Numbers that no one of them holds are sorted by size."""
    axes = sorted(axes, key=len, reverse=True)
    values = {key({name: stored_value(value)}): value for axis in axes for value in axis}
    keys = list(values)
    if len(values) > len(axes[0]) and all(isinstance(value, int | float) for value in values.values()):
        keys.sort(key=values.__getitem__)
    return {value_key: rank for rank, value_key in enumerate(keys)}


def _entry(grid_point: GridPoint, shards: list[Shard], failure: str | None) -> Entry:
    """Make a grid point's entry, with its members up to the first that is missing."""
    if not shards:
        return Entry(grid_point, None, failure)
    planned = min(shard.total_members for shard in shards)
    end = max(planned, *(shard.members.stop for shard in shards))
    levels: tuple[int, ...] = ()
    for levels in sorted({shard.levels for shard in shards} - {()}, key=lambda own: (-math.prod(own), own)):
        planned = end = math.prod(levels)
        if not missing_members(shards, end, levels):  # the largest crossing that is whole
            break
    gap = next(iter(missing_members(shards, end, levels)), range(end, end))
    # The members before one that diverged are no fair sample, nor is a part of a crossed plan.
    if gap.start < planned and (failure or gap.start < 2 or levels):
        which = f"members {gap.start} to {gap.stop - 1} of {show(grid_point)}"
        return Entry(grid_point, None, failure or f"{which} are missing; the sweep is unfinished")
    return Entry(grid_point, partial(load_run, shards, gap.start, levels))
