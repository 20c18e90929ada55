"""What each grid point's results depend on: its settings, its code and, for a ``Net``, its behaviour."""

from __future__ import annotations

import uuid
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from ..data import Data
from ..data.lazy import LazyRows
from ..fingerprint.behaviour import Behaviour, behaviour_differences
from ..fingerprint.record import Fingerprint
from ..fingerprint.release import release_tree
from ..fingerprint.settings import describe_settings
from ..fingerprint.trees import Difference, Tree, differences, digest, shorten, without_changes
from ..fingerprint.values import describe
from ..learners import Aggregated, Net
from ..plans import plan_identity, rows_each
from ..training.behaviour import PROBE_FAILED, observe
from . import grid
from .grid import GridPoint
from .setups import Experiment, Experiments, naming

# With another value of one of these, members have other shapes or their outputs mean something else.
_LEARNER_FORM = ("type", "checkpoints", "logits", "output")


@dataclass(frozen=True)
class _Identity:
    fingerprint: Fingerprint
    tree: Tree  # as it was before the probe
    has_state: bool  # whether training changes what the user's functions capture
    experiment: weakref.ref[Experiment]


class Identities:
    """Each grid point's fingerprint is taken before any training, which may change what the functions capture."""

    def __init__(self, experiments: Experiments, version: Any) -> None:
        self.experiments = experiments
        self._version = version
        self._identities: dict[str, _Identity] = {}
        self._release_trees: dict[str, Tree] = {}

    def register(self, experiment: Experiment, stored: Iterable[Fingerprint]) -> None:
        key = grid.key(experiment.grid_point)
        if any(fingerprint.behaviour is None for fingerprint in stored):
            self._release_trees[key] = _release_tree(experiment, self._version)
        self._identities[key] = _identify(experiment, self._version)

    def is_registered(self, key: str) -> bool:
        return key in self._identities and key in self.experiments.grid_points

    def current(self, grid_point: GridPoint) -> Fingerprint:
        key = grid.key(grid_point)
        if key not in self._identities:
            with naming(grid_point):
                self.register(self.experiments.build(grid_point), ())
        return self._identities[key].fingerprint

    def differences(self, grid_point: GridPoint, stored: Fingerprint) -> list[Difference]:
        if stored.behaviour is not None:
            return stored.differences(self.current(grid_point))
        key = grid.key(grid_point)
        if key not in self._release_trees:
            with naming(grid_point):
                self._release_trees[key] = _release_tree(self.experiments.build(grid_point), self._version)
        return [_without_captured_text(found) for found in differences(stored.tree, self._release_trees[key])]

    def update(self, experiment: Experiment) -> bool:
        """Whether ``setup`` has now given another experiment than at first, whose fingerprint then replaces that."""
        key = grid.key(experiment.grid_point)
        first = self._identities[key]
        if first.experiment() is experiment:
            return False
        self._identities[key] = replace(first, experiment=weakref.ref(experiment))
        with experiment.untouched():
            if shorten(_describe(_settings(experiment, self._version))) == first.tree:
                return False
        second = _identify(experiment, self._version)
        # Captured values alone may differ through logging, by this sweep's training or by setup itself.
        changed = any(_is_in_settings(found) for found in differences(first.tree, second.tree))
        if not (changed or first.has_state or second.has_state):
            changed = any(behaviour_differences(first.fingerprint.behaviour or {}, second.fingerprint.behaviour or {}))
        if changed:
            self._identities[key] = second
            self._release_trees.pop(key, None)
        return changed


def fingerprint(experiment: Experiment, version: Any = None) -> Fingerprint:
    return _identify(experiment, version).fingerprint


def cannot_be_same(difference: Difference) -> bool:
    """Whether members from before and after it could not be joined into one run, whatever the user says."""
    section, *rest = difference.path
    if section == "data":  # only the values may differ, as by another machine's rounding
        return difference.stored.partition("#")[0] != difference.current.partition("#")[0]
    return section in ("seed", "plan") or (section == "learner" and len(rest) == 1 and rest[0] in _LEARNER_FORM)


def lacks_probe(fingerprint: Fingerprint) -> bool:
    return PROBE_FAILED in (fingerprint.behaviour or {})


def data_key(data: Data) -> str:
    """Equal only for equal data, so that workers can keep it between tasks."""
    return uuid.uuid4().hex if isinstance(data.x, LazyRows) else digest(describe(vars(data)))[1:]


def _settings(experiment: Experiment, version: Any) -> dict[str, Any]:
    """The number of members is no part of them, as more members extend a run."""
    return {
        "seed": experiment.seed,
        "version": version,
        "data": experiment.data._identity(),
        "plan": {"type": type(experiment.plan).__name__, **plan_identity(experiment.plan)},
        "learner": {"type": type(experiment.learner).__name__, **experiment.learner._identity(experiment.data)},
    }


def _describe(settings: dict[str, Any]) -> dict[str, Tree]:
    return describe_settings(settings, without_values=_initial_weights(settings))


def _initial_weights(settings: dict[str, Any]) -> dict[int, Tensor]:
    """Another processor rounds them differently, so their values are compared as behaviour."""
    if "learner" in settings:
        return _initial_weights(settings["learner"])
    module: nn.Module = settings.get("initial module", nn.Module())
    return {id(tensor): tensor for tensor in (*module.parameters(), *module.buffers()) if tensor.is_floating_point()}


def _identify(experiment: Experiment, version: Any) -> _Identity:
    with experiment.untouched():
        settings = _settings(experiment, version)
        before = _describe(settings)
        after = before
        if behaviour := _observe(experiment):
            after = before | _describe({"learner": settings["learner"]})
    tree = without_changes(before, after)
    return _Identity(Fingerprint(shorten(tree), behaviour), shorten(before), before != after, weakref.ref(experiment))


def _observe(experiment: Experiment) -> Behaviour:
    """Empty for any learner but a ``Net``: the others have no steps, or none that can be taken one by one."""
    learner = experiment.learner
    size = rows_each(experiment.plan, experiment.data)
    while isinstance(learner, Aggregated):
        size = learner._part(size)
        learner = learner.learner
    return observe(learner, experiment.data, size) if isinstance(learner, Net) else {}


def _release_tree(experiment: Experiment, version: Any) -> Tree:
    with experiment.untouched():
        return release_tree(_settings(experiment, version))


def _is_in_settings(difference: Difference) -> bool:
    return difference.path[0] != "learner" or difference.is_readable


def _without_captured_text(difference: Difference) -> Difference:
    """An older tree holds captured strings, which a message would copy into logs."""
    if len(difference.path) > 2 and any(quote in difference.stored + difference.current for quote in "'\""):
        return Difference(difference.path, digest(difference.stored), digest(difference.current))
    return difference
