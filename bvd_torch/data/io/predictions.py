"""Predictions and targets that other programs saved: which field is what."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np

from ..._utils import limits
from . import arrays
from .delimited import TextOptions
from .fields import ROW_NAMES, Fields, as_texts, find_ids, is_readable, match_rows, plain_name, read_fields

# Usual names, as ``plain_name`` spells them.
_PREDICTIONS = {"predictions", "outputs", "logits", "preds"}
_SURELY_TRUTH = {"ytrue", "true", "truth", "groundtruth", "gt", "gold", "actual", "truelabel", "ytest", "yeval"}
_TARGETS = _SURELY_TRUTH | {"target", "targets", "label", "labels", "y", "class"}
_BOOKKEEPING = {"fold", "kfold", "cvfold", "split", "usage", "weight", "sampleweight", "group"}


@dataclass(frozen=True)
class Keys:
    """The flags of ``bvd decompose`` that name fields."""

    predictions: str | None = None
    target: str | None = None
    id: str | None = None
    by_position: bool = False
    clusters: str | None = None


@dataclass(frozen=True)
class SavedPredictions:
    """What the files hold, with the rows in the order of the target's."""

    predictions: np.ndarray  # (members, points[, outputs])
    target: np.ndarray
    clusters: np.ndarray | None
    outputs: list[str]  # the names of the last axis, where it has them
    notes: list[str]  # on what was taken for what


def read_predictions(
    path: Path, target_path: Path, keys: Keys, options: TextOptions, totals: bool | None
) -> SavedPredictions:
    """Read predictions and their target. ``path`` is one file, or a folder with a file for each member."""
    truth = read_fields(target_path, keys.target or keys.id, options, totals)
    members = [
        truth if file.samefile(target_path) else read_fields(file, keys.predictions or keys.id, options, totals)
        for file in (_member_files(path, target_path) if path.is_dir() else [path])
    ]
    first = members[0]
    files = [*members, truth]
    given = {file: _named(file, keys.predictions, "--key") for file in members}
    given_target = _named(truth, keys.target, "--target-key")
    of_clusters = {file: [name] if keys.clusters and (name := file.get(keys.clusters)) else [] for file in files}
    reserved = set(chain(*given.values(), given_target, *of_clusters.values()))
    find_ids(files, keys.id, reserved, by_values=not keys.by_position)
    matched_by = "position" if keys.by_position else match_rows(files)

    def free(file: Fields, taken: Sequence[str]) -> list[str]:
        taken = [ROW_NAMES, *file.ids, *of_clusters[file], *(taken if file is truth else ())]
        return [name for name in file.by_name if name not in taken]

    target_names = given_target or _choose_target(truth, free(truth, given.get(truth, ())), first)
    target = _squeeze(truth.values(target_names))
    chosen = {
        file: given[file] or _choose_predictions(file, free(file, target_names), truth, target_names, target)
        for file in members
    }
    if first is truth and set(chosen[first]) & set(target_names):
        raise ValueError(f"{path} cannot have {target_names} both as predictions and as the target")
    notes = []
    if path.is_dir():
        if target.ndim == 1 and keys.predictions is None:
            _check_scores(first, chosen[first])
        chosen = _align_outputs(chosen, target_names)
        predictions = _stack(chosen)
        notes.append(f"{len(members):,} files in {path}, as {first.path.name}")
    else:
        predictions = first.values(chosen[first])
        predictions = first.in_order(predictions if first.sheet is None else predictions.T, axis=1)

    role = "predictions of each member" if path.is_dir() else "predictions" if first.sheet is None else "members"
    roles = {first: {role: chosen[first], "ids": first.ids, "clusters": of_clusters[first]}}
    roles.setdefault(truth, {}).update(target=target_names, ids=truth.ids, clusters=of_clusters[truth])
    notes += [_describe(file, own) for file, own in roles.items() if file.sheet is not None or file.has_names]
    if any(file.sheet is not None or file.ids for file in files):
        notes.append(f"rows are matched by {matched_by}")
    clusters = None if keys.clusters is None else _read_clusters(keys.clusters, files, options)
    outputs = chosen[first] if path.is_dir() and first.sheet is not None and first.has_names else []
    return SavedPredictions(predictions, target, clusters, outputs, notes)


def _member_files(folder: Path, skip: Path) -> list[Path]:
    files = [file for file in folder.iterdir() if is_readable(file)]
    files = [file for file in files if not file.name.startswith(".") and file.resolve() != skip.resolve()]
    files.sort(key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.name))
    if len({file.suffix.lower() for file in files}) != 1:
        names = [file.name for file in files[:8]]
        raise ValueError(f"{folder} must hold a file for each member, all of one kind, but of those it has {names}")
    limits.check_memory(3 * sum(map(arrays.unpacked_size, files)), f"reading {folder}", "use an accumulator")
    return files


def _named(file: Fields, key: str | None, flag: str) -> list[str]:
    """Find the fields that a flag names. Commas separate the names of several columns."""
    if key is None:
        return []
    return [file.find(name, flag) for name in ([key] if file.get(key) or file.sheet is None else key.split(","))]


def _choose_target(file: Fields, free: list[str], member: Fields) -> list[str]:
    """Choose the target among the ``free`` fields. The columns of a ``member`` may be named after the target's."""
    usual = [name for name in free if plain_name(name) in _TARGETS]
    if len(free) == 1 and member is not file:
        names = free
    elif len(usual) == 1 and (file.sheet is None or "x" not in map(plain_name, free)):  # x and y are two outputs
        names = usual
    elif file.sheet is None or member is file or not free:
        raise ValueError(f"{file.path} {file.show()}; choose one with --target-key")
    else:
        namesakes = [name for name in free if file.has_names and member.has_names and member.get(name)]
        names = namesakes or [name for name in free if plain_name(name) not in _BOOKKEEPING] or free
    if len(names) == 1 and member.get(names[0]) in member.ids:
        raise ValueError(f"{file.path} has only the ids {names[0]!r}, and no column for the target")
    return names


def _choose_predictions(
    file: Fields, free: list[str], truth: Fields, target_names: list[str], target: np.ndarray
) -> list[str]:
    """Choose the predictions among the ``free`` fields. A copy of the target is no member."""
    if file.sheet is None:
        usual = free if len(free) == 1 else [name for name in free if plain_name(name) in _PREDICTIONS]
        if len(usual) != 1:
            raise ValueError(f"{file.path} {file.show()}; choose one with --key")
        return usual
    if not free:
        raise ValueError(f"{file.path} has no column left for predictions; it {file.show()}")
    if len(free) == 1 or target.shape != (len(file.sheet.frame),):
        return free
    truth_names = _TARGETS | set(map(plain_name, target_names if truth.has_names else ()))
    chosen = []
    for name in free:
        if plain_name(name) in _BOOKKEEPING:
            continue
        column = file.in_order(file.values([name])[:, 0])
        if column.dtype.kind in "if" and target.dtype.kind in "biuf":
            copied = np.allclose(column, target, rtol=1e-6, atol=0)
        else:
            copied = np.array_equal(as_texts(column), as_texts(target))
        if copied and (plain_name(name) in truth_names or column.dtype.kind == "f"):
            continue
        if plain_name(name) in _SURELY_TRUTH:
            raise ValueError(
                f"column {name!r} of {file.path} is named like the target, but differs from that of {truth.path}; "
                "check that the rows are in the same order, or name the columns of predictions with --key"
            )
        if copied:
            raise ValueError(
                f"column {name!r} of {file.path} equals the target, and may be a copy of it; name the columns of "
                "predictions with --key"
            )
        chosen.append(name)
    return chosen or free


def _check_scores(file: Fields, names: list[str]) -> None:
    """Refuse a column of votes among a member's scores for the classes."""
    if file.sheet is None or len(names) < 2 or len(file.sheet.frame) <= 10:
        return
    values = file.values(names)
    if values.dtype.kind != "f":
        return
    whole = (values == values.round()).all(0) & (np.ptp(values, axis=0) > 0)
    if whole.any() and not np.allclose(values.sum(1), 1, atol=0.01):
        raise ValueError(
            f"column {names[whole.argmax()]!r} of {file.path} holds whole numbers, unlike the others of "
            f"{names[:20]}; name the column of votes, or the columns of scores, with --key"
        )


def _align_outputs(chosen: dict[Fields, list[str]], target_names: list[str]) -> dict[Fields, list[str]]:
    """Put columns of the same names in one order: that of the target, or else of the first member."""

    def are_alike(names: list[str], others: list[str]) -> bool:
        return sorted(map(str.casefold, names)) == sorted(map(str.casefold, others))

    first = next(iter(chosen))
    order = target_names if are_alike(target_names, chosen[first]) else chosen[first]
    aligned = dict(chosen)
    for file, names in chosen.items():
        if len(names) > 1 and are_alike(names, order):
            aligned[file] = [file.find(name, "--key") for name in order]
        elif len(names) > 1 and file.has_names and first.has_names and set(names) & set(order):
            raise ValueError(f"{file.path} has the columns {names[:20]}, but {first.path} has {order[:20]}")
    return aligned


def _stack(chosen: dict[Fields, list[str]]) -> np.ndarray:
    members = [file.in_order(_squeeze(file.values(names))) for file, names in chosen.items()]
    for file, member in zip(chosen, members, strict=True):
        if member.shape != members[0].shape or member.ndim == 0:
            raise ValueError(
                f"members must all be (points,) or (points, outputs), but {file.path} has shape {member.shape} and "
                f"{next(iter(chosen)).path} has {members[0].shape}"
            )
    return np.stack(members)


def _squeeze(values: np.ndarray) -> np.ndarray:
    return values[:, 0] if values.shape[1:] == (1,) else values


def _read_clusters(key: str, files: Sequence[Fields], options: TextOptions) -> np.ndarray:
    """Read the clusters from a field of the target's file or the predictions', or from a file of their own."""
    import pandas as pd

    if file := next((file for file in reversed(files) if file.get(key)), None):
        name = file.find(key, "--clusters")
    elif Path(key).expanduser().is_file():
        file = read_fields(Path(key).expanduser(), None, options, False)
        if len(file.by_name) != 1:
            raise ValueError(f"the file of --clusters must have one column or array, but {key} {file.show()}")
        (name,) = file.by_name
    else:
        raise ValueError(f"--clusters must be a file or a name in {files[-1].path}, which {files[-1].show()}")
    values = _squeeze(file.by_name[name] if file.by_name[name].dtype == object else file.values([name]))
    if values.ndim != 1 or "" in (names := as_texts(values)):
        raise ValueError(f"{file.path} must give each point one cluster in {name!r}")
    return file.in_order(pd.factorize(names)[0])


def _describe(file: Fields, roles: dict[str, list[str]]) -> str:
    """Say which of a file's fields have which role."""
    unused = [name for name in file.by_name if name not in chain(*roles.values())]
    parts = [f"{role}: {_listing(names)}" for role, names in (roles | {"not used": unused}).items() if names]
    return f"{file.path}: {'; '.join([*parts, *(file.sheet.notes if file.sheet else ())])}"


def _listing(names: list[str]) -> str:
    """List names. Of many, show the first and the last, which are the likeliest to be something else."""
    shown = list(map(repr, names))
    return ", ".join(shown if len(shown) <= 24 else [*shown[:12], f"{len(shown) - 18:,} more", *shown[-6:]])
