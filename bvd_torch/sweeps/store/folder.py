"""Reading a whole folder, finished or not."""

from __future__ import annotations

import warnings
from functools import partial
from pathlib import Path

from ...results.entry import Entry
from .. import grid
from ..grid import Point
from .shards import Shard, ShardIndex, _read_failures, cover, load_run


def read_entries(folder: Path, stock: ShardIndex | None = None) -> list[Entry]:
    """Everything in the folder, in the order of its grid."""
    if stock is None:
        stock = ShardIndex(folder)
        stock.refresh()
        for fault in stock.damaged.values():
            warnings.warn(fault, stacklevel=3)
    pieces, notes = {key: held for key, held in stock.pieces.items() if held}, list(_read_failures(folder))
    found = {grid.key(point): (point, axes) for point, axes, _ in notes}
    found |= {key: (held[0].point, held[0].axes) for key, held in pieces.items()}
    if not found:
        return []
    if len(names := {tuple(sorted(point)) for point, _ in found.values()}) > 1:
        raise ValueError(f"{folder} mixes sweeps over different axes: {sorted(names)}")
    reasons = {grid.key(point): reason for point, _, reason in notes}
    points = grid.in_order((point for point, _ in found.values()), (axes for _, axes in found.values()))
    return [_entry(point, pieces.get(grid.key(point), []), reasons.get(grid.key(point))) for point in points]


def _entry(point: Point, pieces: list[Shard], failure: str | None) -> Entry:
    """With the members up to the first that is missing."""
    if not pieces:
        return Entry(point, None, failure)
    planned = min(piece.planned for piece in pieces)
    end = max(planned, *(piece.members.stop for piece in pieces))
    gap = next((members for members, piece in cover(pieces, end) if piece is None), range(end, end))
    # The members before one that diverged are no fair sample, nor is a part of a crossed plan.
    if gap.start < planned and (failure or gap.start < 2 or pieces[0].crossed):
        unfinished = f"members {gap.start} to {gap.stop - 1} of {grid.show(point)} are missing; the sweep is unfinished"
        return Entry(point, None, failure or unfinished)
    return Entry(point, partial(load_run, pieces, gap.start))
