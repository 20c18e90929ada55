"""Whether what a folder holds was made by the experiments at hand."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..identity.fingerprint import Difference, Fingerprint, explain
from . import grid
from .fingerprinting import Identities, cannot_be_same, lacks_probe
from .folder import read_notes, write_note
from .grid import GridPoint
from .shards import file_stem

# A grid point, and the fingerprint of one of its shards or of another process's lock.
Stored = tuple[GridPoint, Fingerprint]


@dataclass(frozen=True)
class _Acceptance:
    """The user's word that ``fingerprint`` is the same experiment as the one whose digest is ``replaces``."""

    grid_point: GridPoint
    replaces: str
    fingerprint: Fingerprint


def _parse_acceptance(note: dict[str, Any]) -> _Acceptance:
    return _Acceptance(grid.stored_point(note["point"]), str(note["replaces"]), Fingerprint.from_json(note))


class Comparison:
    def __init__(self, folder: Path, identities: Identities) -> None:
        self._folder = folder
        self._identities = identities
        self._compared_any = False
        self._accepted: dict[tuple[str, str], list[Fingerprint]] = {}
        for acceptance in read_notes(folder / "accepted", _parse_acceptance):
            self._remember(acceptance)

    def check_axes(self, grid_point: GridPoint) -> None:
        axes = self._identities.experiments.axes
        if set(grid_point) != set(axes):
            raise self._refusal(f"its axes are {list(grid_point)}, not {list(axes)}. Use another folder")

    def check(self, stored: Iterable[Stored], *, earlier: bool = False, accept: bool = False) -> None:
        """Refuse what differs or, with ``accept``, record that it is the same experiment. A refusal writes nothing.

        For the results of an ``earlier`` sweep, an object that cannot be compared counts as a difference.
        """
        acceptances = []
        changes = []
        for grid_point, theirs in self._to_compare(stored):
            self.check_axes(grid_point)
            if found := self._differences(grid_point, theirs, earlier):
                changes.append(f"at {grid.show(grid_point)}, {explain(found, theirs.python)}")
                self._refuse_unless_accepted(changes[-1], found, accept)
                acceptances.append(_Acceptance(grid_point, theirs.digest, self._identities.current(grid_point)))
            self._compared_any = True
        for acceptance in acceptances:
            self._record(acceptance)
        if changes:
            warnings.warn(f"{self._folder} keeps its results as the same experiment, though {changes[0]}", stacklevel=2)

    def _differences(self, grid_point: GridPoint, theirs: Fingerprint, earlier: bool) -> list[Difference]:
        """List them. There are none if the experiment made ``theirs``, or was declared to be the same."""
        found = self._identities.differences(grid_point, theirs)
        current = self._identities.current(grid_point)
        accepted = self._accepted.get((grid.key(grid_point), theirs.digest), ())
        if any(not fingerprint.differences(current) for fingerprint in accepted):
            return []
        if earlier and not found:
            found = current.doubts()
        if not found and lacks_probe(current):
            warnings.warn(
                f"a probe member could not be trained, so the results in {self._folder} are compared by their "
                "settings and code alone",
                stacklevel=2,
            )
        return found

    def _to_compare(self, stored: Iterable[Stored]) -> list[Stored]:
        """Pick those of this grid. Until there is one, any other stands in, so that sweeps are never mixed."""
        distinct = {(grid.key(grid_point), theirs.digest): (grid_point, theirs) for grid_point, theirs in stored}
        inside = [item for (key, _), item in distinct.items() if self._identities.is_registered(key)]
        return inside if inside or self._compared_any else list(distinct.values())[:1]

    def _refuse_unless_accepted(self, change: str, found: list[Difference], accept: bool) -> None:
        if any(map(cannot_be_same, found)):
            raise self._refusal(f"{change}. Members of the two cannot be joined, so use another folder")
        if not accept:
            raise self._refusal(
                f"{change}. Use another folder or, if this cannot change the results, keep them by running once "
                "with same_experiment=True (--same-experiment)"
            )

    def _refusal(self, cause: str) -> ValueError:
        return ValueError(f"{self._folder} holds results made with other settings: {cause}")

    def _remember(self, acceptance: _Acceptance) -> None:
        key = grid.key(acceptance.grid_point), acceptance.replaces
        self._accepted.setdefault(key, []).append(acceptance.fingerprint)

    def _record(self, acceptance: _Acceptance) -> None:
        name = f"{file_stem(acceptance.grid_point)}.{acceptance.replaces[:8]}.{acceptance.fingerprint.digest[:8]}.json"
        note = {"point": acceptance.grid_point, "replaces": acceptance.replaces, **acceptance.fingerprint.to_json()}
        write_note(self._folder / "accepted" / name, note)
        self._remember(acceptance)
