"""Which shards a folder holds."""

from __future__ import annotations

import time
import warnings
from collections.abc import Iterable
from pathlib import Path

from ...results import storage
from .. import grid
from ..grid import GridPoint
from .shards import Shard, read_shard, shard_files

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
