"""Whether what a folder holds was made by the experiments at hand."""

from __future__ import annotations

import re
import warnings
import weakref
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from ..identity.fingerprint import METHOD, Difference, Fingerprint, explain, tensor_text
from ..plans import Indices
from .fingerprinting import PLAN_EXTENT, Identity, identify, lacks_probe
from .folder import Folder
from .grid import Experiments, GridPoint, key, naming, show, stored_point
from .shards import Shard, file_stem

# With another value of one of these, members have other shapes or their outputs mean something else.
_LEARNER_FORM = ("type", "checkpoints", "output")
_OTHER_RELEASE = Difference(
    ("the release that stored them",), "#", "#", "described experiments in another way, so code cannot be compared"
)


class Claim(NamedTuple):
    """The fingerprint that the note of a lock or of an acceptance gives a grid point."""

    grid_point: GridPoint
    fingerprint: Fingerprint

    @classmethod
    def of(cls, note: dict[str, Any]) -> Claim:
        return cls(stored_point(note["point"]), Fingerprint.from_json(note))


class Comparison:
    """The comparison of a folder's fingerprints with those of a grid's experiments.

    ``identities`` are taken before any training, which may change what the user's functions capture. An acceptance
    is the user's word that a fingerprint is the same experiment as a stored one.
    """

    def __init__(self, folder: Folder, experiments: Experiments) -> None:
        self.identities: dict[str, Identity] = {}
        self._folder = folder
        self._experiments = experiments
        self._compared_any = False
        self._accepted: dict[tuple[str, str], list[Fingerprint]] = {}  # by grid point and replaced digest
        for claim, replaces in folder.read_notes("accepted", lambda note: (Claim.of(note), str(note["replaces"]))):
            self._accepted.setdefault((key(claim.grid_point), replaces), []).append(claim.fingerprint)

    def fingerprint(self, grid_point: GridPoint) -> Fingerprint:
        """Return the present fingerprint of a grid point, which may lie outside the grid."""
        if (point_key := key(grid_point)) not in self.identities:
            with naming(grid_point):
                self.identities[point_key] = identify(self._experiments.build(grid_point), self._experiments.version)
        return self.identities[point_key].fingerprint

    def update(self, grid_point: GridPoint) -> bool:
        """Tell whether ``setup`` now gives another experiment than at first, whose identity then replaces the first."""
        experiment = self._experiments.build(grid_point)
        first = self.identities[key(grid_point)]
        if first.experiment() is experiment:
            return False
        self.identities[key(grid_point)] = replace(first, experiment=weakref.ref(experiment))
        if first.describes(experiment, self._experiments.version):
            return False
        second = identify(experiment, self._experiments.version)
        # Captured values alone may differ through logging, by this sweep's training or by setup itself.
        changed = any(
            difference.is_readable or difference.path[0] != "learner"
            for difference in first.fingerprint.differences(second.fingerprint)
            if first.carried_state is None or difference.path[0] in first.fingerprint.tree
        )
        if changed:
            self.identities[key(grid_point)] = second
        return changed

    def check_axes(self, grid_point: GridPoint) -> None:
        if grid_point.keys() != (axes := self._experiments.axes).keys():
            raise self._refusal(f"its axes are {list(grid_point)}, not {list(axes)}. Use another folder")

    def check(self, stored: Iterable[Shard | Claim], *, earlier: bool = False, accept: bool = False) -> None:
        """Refuse what differs or, with ``accept``, record that it is the same experiment. A refusal writes nothing.

        For the results of an ``earlier`` sweep, an object that cannot be compared counts as a difference.
        """
        changes = []
        for record in self._to_compare(stored):
            self.check_axes(record.grid_point)
            if found := self._differences(record.grid_point, record.fingerprint, earlier):
                change = f"at {show(record.grid_point)}, {explain(found, record.fingerprint.python)}"
                if any(map(cannot_be_same, found)):
                    raise self._refusal(f"{change}. Members of the two cannot be joined, so use another folder")
                if not accept:
                    raise self._refusal(
                        f"{change}. Use another folder or, if this cannot change the results, keep them by running "
                        "once with same_experiment=True (--same-experiment)"
                    )
                changes.append((record, change))
            self._compared_any = True
        for record, _ in changes:
            self._accept(record.grid_point, record.fingerprint.digest)
        if changes:
            message = f"{self._folder.path} keeps its results as the same experiment, though {changes[0][1]}"
            warnings.warn(message, stacklevel=2)

    def _to_compare(self, stored: Iterable[Shard | Claim]) -> list[Shard | Claim]:
        """Pick those of this grid. Until there is one, any other stands in, so that sweeps are never mixed."""
        distinct = {(key(record.grid_point), record.fingerprint.digest): record for record in stored}
        grid = self._experiments.grid_points
        inside = [record for (at, _), record in distinct.items() if at in grid and at in self.identities]
        return inside if inside or self._compared_any else list(distinct.values())[:1]

    def _differences(self, grid_point: GridPoint, theirs: Fingerprint, earlier: bool) -> list[Difference]:
        """List the differences. There are none if the experiment made ``theirs``, or was declared to be the same."""
        current = self.fingerprint(grid_point)
        accepted = self._accepted.get((key(grid_point), theirs.digest), ())
        if any(not fingerprint.differences(current) for fingerprint in accepted):
            return []
        found = theirs.differences(current)
        if theirs.method != METHOD:
            return [*filter(_compares_across_releases, found), *self._other_rows(grid_point, theirs), _OTHER_RELEASE]
        if earlier and not found:
            found = current.doubts()
        if not found and lacks_probe(current):
            warnings.warn(
                f"a probe member could not be trained, so the results in {self._folder.path} are compared by their "
                "settings and code alone",
                stacklevel=2,
            )
        return found

    def _other_rows(self, grid_point: GridPoint, theirs: Fingerprint) -> list[Difference]:
        """Compare the rows of ``Indices`` as earlier releases did, which hashed them as one tensor."""
        settings: Any = theirs.tree["plan"]
        stored = re.match(r"int64\[(\d+).*", str(settings.get("rows")))
        if stored is None or not isinstance(plan := self._experiments.build(grid_point).plan, Indices):
            return []
        current = tensor_text(plan.rows[: int(stored[1])])
        return [] if current == stored[0] else [Difference(("plan", "rows"), stored[0], current)]

    def _accept(self, grid_point: GridPoint, replaces: str) -> None:
        current = self.fingerprint(grid_point)
        name = f"{file_stem(grid_point)}.{replaces[:8]}.{current.digest[:8]}"
        self._folder.write_note("accepted", name, {"point": grid_point, "replaces": replaces, **current.to_json()})
        self._accepted.setdefault((key(grid_point), replaces), []).append(current)

    def _refusal(self, cause: str) -> ValueError:
        return ValueError(f"{self._folder.path} holds results made with other settings: {cause}")


def cannot_be_same(difference: Difference) -> bool:
    """Tell whether members from before and after it could not be joined into one run, whatever the user says."""
    section, *rest = difference.path
    if section == "data":  # only the values may differ, as by another machine's rounding
        return difference.stored.partition("#")[0] != difference.current.partition("#")[0]
    return section in ("seed", "plan") or (section == "learner" and len(rest) == 1 and rest[0] in _LEARNER_FORM)


def _compares_across_releases(difference: Difference) -> bool:
    """Tell whether every release described this alike, as it did the plan, named settings and plain tensors."""
    section, *rest = difference.path
    if section in ("seed", "version", "plan"):
        return not set(rest) & set(PLAN_EXTENT)
    if len(rest) != 1 or "absent" in (difference.stored, difference.current):
        return False
    if section == "data":
        return rest[0] in ("x", "y", "x_eval", "y_eval") and "#" not in (difference.stored[0], difference.current[0])
    return difference.is_readable
