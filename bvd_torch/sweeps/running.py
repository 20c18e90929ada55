"""``sweep``: measure every point of a grid that is not stored yet."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import torch

from ..arguments import find_device, whole
from ..data import Data
from ..describe import Tree
from ..learners import Learner, Request
from ..measuring import DivergenceError, check_setup, measure_members
from ..plans import Plan
from ..progress import progress_bar
from ..report.rows import Entry
from . import folder
from . import grid as grids
from .fingerprint import explain, fingerprint
from .grid import Point
from .result import Sweep

Setup = Callable[..., tuple[Learner, Data, Plan]]


def sweep(
    setup: Setup,
    grid: Mapping[str, Iterable[Any]],
    *,
    out: str | os.PathLike[str] | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    progress: bool = True,
    version: Any = None,
) -> Sweep:
    """Measure ``setup(**point)``, which returns ``(learner, data, plan)``, at every combination in ``grid``.

    With ``out``, each point's predictions are stored as it finishes. Running again trains only the
    points and members that are missing, and refuses a folder made with other data, plan, seed or
    learner. Change ``version`` to declare a change that the comparison cannot see.

    A point at which a member diverges is reported in a warning and in ``Sweep.failed``, and the sweep
    goes on. Any other error ends it.
    """
    if not callable(setup):
        raise ValueError(f"setup must be a function that returns (learner, data, plan), not {type(setup).__name__}")
    axes = grids.read_grid(grid)
    points = {grids.key(grids.labels(point)): point for point in grids.points(axes)}
    runner = _Runner(setup, whole(seed, "seed", least=0), find_device(device))
    store = None if out is None else _Store(runner, Path(out).expanduser().absolute(), axes, version)
    # Everything stored is compared before anything is trained, so that a refusal leaves the folder as it was.
    entries = {} if store is None else store.finished(points)
    waiting = [key for key in points if key not in entries]
    with progress_bar("sweep", len(waiting), progress and bool(waiting)) as bar:
        for number, key in enumerate(waiting, 1):
            label = grids.labels(points[key])
            bar.label(f"{grids.show(label)} ({number} of {len(waiting)})")
            try:
                with _at(label):
                    entries[key] = (store or runner).measure(points[key], bar.advance)
            except DivergenceError as error:
                entries[key] = Entry(label, None, str(error))
    if store is not None:
        folder.write_table(store.path)
    result = Sweep([entries[key] for key in points])
    for point, reason in result.failed:
        warnings.warn(f"{grids.show(point)} failed: {reason}", stacklevel=2)
    return result


@contextmanager
def _at(point: Point) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"at the grid point {grids.show(point)}")
        raise


@dataclass(frozen=True)
class _Runner:
    """Measures points in memory.

    ``setup`` is called just before its result is used, since it may set state that its functions read.
    """

    setup: Setup
    seed: int
    device: torch.device

    def build(self, point: Point) -> tuple[Learner, Data, Plan]:
        made = self.setup(**point)
        if not isinstance(made, tuple | list) or len(made) != 3:
            raise ValueError(f"setup must return (learner, data, plan), but returns {made!r:.100}")
        check_setup(*made)
        return made

    def measure(self, point: Point, advance: Callable[[float], object]) -> Entry:
        learner, data, plan = self.build(point)
        run = measure_members(
            learner, data, plan, range(plan.members), self.seed, Request(device=self.device, advance=advance)
        )
        return Entry(grids.labels(point), lambda: run)


class _Store:
    """Measures points into a folder."""

    def __init__(self, runner: _Runner, path: Path, axes: dict[str, list[Any]], version: Any) -> None:
        if path.exists() and not path.is_dir():
            raise NotADirectoryError(f"out must be a folder, but {path} is a file")
        self.path, self._runner, self._version = path, runner, version
        self._axes = {name: [grids.label(value) for value in values] for name, values in axes.items()}
        entries = folder.read_entries(path)
        if entries and set(entries[0].point) != set(axes):
            raise self._refusal(f"its axes are {list(entries[0].point)}, not {list(axes)}")
        if not entries and (path / "results.csv").exists():
            raise FileExistsError(f"{path / 'results.csv'} belongs to no sweep here; move it, or choose another out")
        self._pieces = folder.read_pieces(path)

    def finished(self, points: Mapping[str, Point]) -> dict[str, Entry]:
        """The points that are stored whole. Raises if anything stored has other settings."""
        entries = {}
        for key in filter(self._pieces.__contains__, points):
            with _at(label := grids.labels(points[key])):
                members = self._build(points[key])[2].members
            if all(piece for _, piece in folder.cover(self._pieces[key], members)):
                entries[key] = Entry(label, partial(folder.load_run, self._pieces[key], members))
        if self._pieces and self._pieces.keys().isdisjoint(points):
            self._compare_another(next(iter(self._pieces.values()))[0].point, points)
        return entries

    def _compare_another(self, stored: Point, points: Mapping[str, Point]) -> None:
        """The grid holds no stored point, so see whether ``setup`` still gives one of those."""
        same = {(name, grids.label(value)): value for point in points.values() for name, value in point.items()}
        try:
            self._build({name: same.get((name, value), value) for name, value in stored.items()})
        except Exception as error:
            error.add_note(f"while comparing the stored point {grids.show(stored)}, as the grid holds no stored one")
            raise

    def _build(self, point: Point) -> tuple[Learner, Data, Plan, Tree]:
        made, label = self._runner.build(point), grids.labels(point)
        current = fingerprint(*made, self._runner.seed, self._version)
        for piece in self._pieces.get(grids.key(label), ()):
            if change := explain(piece.fingerprint, current, piece.python):
                raise self._refusal(f"at {grids.show(label)}, {change}")
        return *made, current

    def _refusal(self, cause: str) -> ValueError:
        return ValueError(f"{self.path} holds results made with other settings: {cause}. Use another folder")

    def measure(self, point: Point, advance: Callable[[float], object]) -> Entry:
        learner, data, plan, current = self._build(point)
        label, runner = grids.labels(point), self._runner
        self._check_writable()
        pieces = self._pieces.setdefault(grids.key(label), [])
        missing = [members for members, piece in folder.cover(pieces, plan.members) if piece is None]
        for members in missing:
            share = partial(_scaled, advance, len(members) / sum(map(len, missing)))
            request = Request(device=runner.device, advance=share, earlier_engine=pieces[0].engine if pieces else None)
            try:
                run = measure_members(learner, data, plan, members, runner.seed, request)
            except DivergenceError as error:
                folder.write_failure(self.path, label, self._axes, str(error))
                raise
            pieces.append(folder.write_piece(self.path, run, label, self._axes, members, current))
        return Entry(label, partial(folder.load_run, pieces, plan.members))

    def _check_writable(self) -> None:
        """Found out before the training that it would waste."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            TemporaryFile(dir=self.path).close()
        except OSError as error:
            raise OSError(f"out must be a writable folder, but {self.path} is not: {error.strerror}") from error


def _scaled(advance: Callable[[float], object], weight: float, share: float) -> None:
    advance(weight * share)
