"""Predictions and targets that other programs saved: which field is what."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..._utils import limits
from ..cells import words_of
from . import arrays
from .delimited import TextOptions
from .fields import ROW_NAMES, Fields, as_texts, is_readable, match_rows, named_ids, read_fields, reorder, unnamed_ids

Roles = dict[str, Sequence[str | None]]
# Names in lower case, without what separates their words.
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
    """With rows in the order of the target's."""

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
    paths = _member_files(path, target_path) if path.is_dir() else [path]
    members = [
        truth if file.samefile(target_path) else read_fields(file, keys.predictions or keys.id, options, totals)
        for file in paths
    ]
    files = [*members, truth]
    given = [_named(file, keys.predictions, "--key") for file in members] + [_named(truth, keys.target, "--target-key")]
    reserved = {name for names in given for name in names}
    cluster_fields = [file.get(keys.clusters) if keys.clusters else None for file in files]
    ids = _find_ids(files, keys, reserved | set(filter(None, cluster_fields)))
    orders, matched_by = ([None] * len(files), "position") if keys.by_position else match_rows(files, ids)

    def free(at: int) -> list[str]:
        return [name for name in files[at].by_name if name not in (*ids[at], cluster_fields[at])]

    rest = [name for name in free(-1) if members[0] is not truth or name not in given[0]]
    target_names = given[-1] or choose_target(truth, rest, members[0])
    if not given[-1] and len(target_names) == 1 and members[0].get(target_names[0]) in ids[0]:
        raise ValueError(f"{target_path} has only the ids {target_names[0]!r}, and no column for the target")
    target = _squeeze(truth.values(target_names))
    chosen = [
        given[at] or choose_predictions(file, free(at), orders[at], truth, target_names, target)
        for at, file in enumerate(members)
    ]
    if members[0] is truth and set(chosen[0]) & set(target_names):
        raise ValueError(f"{path} cannot have {target_names} both as predictions and as the target")
    if path.is_dir():
        if target.ndim == 1 and keys.predictions is None:
            check_scores(members[0], chosen[0])
        chosen = align_outputs(members, chosen, target_names)
        predictions = _stack(members, chosen, orders)
    else:
        predictions = members[0].values(chosen[0])
        predictions = predictions if members[0].sheet is None else predictions.T
        predictions = reorder(predictions, orders[0], members[0], axis=1)

    role = "predictions of each member" if path.is_dir() else "predictions" if members[0].sheet is None else "members"
    notes = [f"{len(members):,} files in {path}, as {members[0].path.name}"] if path.is_dir() else []
    of_members: Roles = {role: chosen[0], "ids": ids[0], "clusters": cluster_fields[:1]}
    of_target: Roles = {"target": target_names, "ids": ids[-1], "clusters": cluster_fields[-1:]}
    if members[0] is truth:
        notes += _describe(truth, of_members | of_target)
    else:
        notes += _describe(members[0], of_members) + _describe(truth, of_target)
    if any(file.sheet is not None for file in files) or any(ids):
        notes.append(f"rows are matched by {matched_by}")
    clusters = None if keys.clusters is None else _read_clusters(keys.clusters, files, orders, options)
    outputs = chosen[0] if path.is_dir() and members[0].sheet is not None and members[0].has_names else []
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


def _find_ids(files: Sequence[Fields], keys: Keys, reserved: set[str]) -> list[list[str]]:
    named = [named_ids(file, reserved) for file in files]
    if keys.id is None:
        return named if keys.by_position else unnamed_ids(files, named, reserved)
    given = [file.get(keys.id) for file in files]
    if not any(given):
        files[-1].find(keys.id, "--id")
    return [[name] if name else own for name, own in zip(given, named, strict=True)]


def _stack(files: Sequence[Fields], chosen: list[list[str]], orders: Sequence[np.ndarray | None]) -> np.ndarray:
    members = [reorder(_squeeze(file.values(chosen[at])), orders[at], file) for at, file in enumerate(files)]
    for file, member in zip(files, members, strict=True):
        if member.shape != members[0].shape or member.ndim == 0:
            raise ValueError(
                f"members must all be (points,) or (points, outputs), but {file.path} has shape {member.shape} and "
                f"{files[0].path} has {members[0].shape}"
            )
    return np.stack(members)


def _squeeze(values: np.ndarray) -> np.ndarray:
    return values[:, 0] if values.shape[1:] == (1,) else values


def _read_clusters(
    key: str, files: Sequence[Fields], orders: Sequence[np.ndarray | None], options: TextOptions
) -> np.ndarray:
    """Read the clusters from a field of the target's file or the predictions', or from a file of their own."""
    import pandas as pd

    holding = [at for at, file in enumerate(files) if file.get(key)]
    if holding:
        file = files[holding[-1]]
        name = file.find(key, "--clusters")
    elif not Path(key).expanduser().is_file():
        raise ValueError(f"--clusters must be a file or a name in {files[-1].path}, which {files[-1].show()}")
    else:
        file = read_fields(Path(key).expanduser(), None, options, False)
        if len(file.by_name) != 1:
            raise ValueError(f"the file of --clusters must have one column or array, but {key} {file.show()}")
        (name,) = file.by_name
    values = _squeeze(
        file.values([name]) if file.sheet is None or file.by_name[name].dtype != object else file.by_name[name]
    )
    if values.ndim != 1 or "" in (names := as_texts(values)):
        raise ValueError(f"{file.path} must give each point one cluster in {name!r}")
    return reorder(pd.factorize(names)[0], orders[holding[-1]] if holding else None, file)


def _describe(file: Fields, roles: Roles) -> list[str]:
    if file.sheet is None and not file.has_names:
        return []
    taken = {role: [name for name in names if name] for role, names in roles.items()}
    taken["not used"] = [name for name in file.by_name if not any(name in names for names in taken.values())]
    parts = [f"{role}: {_listing(names)}" for role, names in taken.items() if names]
    return [f"{file.path}: {'; '.join([*parts, *(file.sheet.notes if file.sheet else ())])}"]


def _listing(names: list[str]) -> str:
    """List names. Of many, show the first and the last, which are the likeliest to be something else."""
    shown = list(map(repr, names))
    return ", ".join(shown if len(shown) <= 24 else [*shown[:12], f"{len(shown) - 18:,} more", *shown[-6:]])


def _plain(name: str) -> str:
    return "".join(words_of(name))


def choose_target(file: Fields, free: list[str], member: Fields) -> list[str]:
    """Choose the target's fields.

    ``member`` is a file of predictions, whose columns may be named after the target's.
    """
    beside_predictions = member is file
    free = [name for name in free if name != ROW_NAMES]
    usual = [name for name in free if _plain(name) in _TARGETS]
    if len(free) == 1 and not beside_predictions:
        return free
    if len(usual) == 1 and (file.sheet is None or "x" not in map(_plain, free)):  # x and y are two outputs
        return usual
    if file.sheet is None or beside_predictions or not free:
        raise ValueError(f"{file.path} {file.show()}; choose one with --target-key")
    namesakes = [name for name in free if file.has_names and member.has_names and member.get(name)]
    return namesakes or [name for name in free if _plain(name) not in _BOOKKEEPING] or free


def choose_predictions(
    file: Fields, free: list[str], order: np.ndarray | None, truth: Fields, target_names: list[str], target: np.ndarray
) -> list[str]:
    """Choose the fields that hold predictions. A copy of the target is no member."""
    free = [name for name in free if name != ROW_NAMES and not (file is truth and name in target_names)]
    if file.sheet is None:
        usual = free if len(free) == 1 else [name for name in free if _plain(name) in _PREDICTIONS]
        if len(usual) != 1:
            raise ValueError(f"{file.path} {file.show()}; choose one with --key")
        return usual
    if not free:
        raise ValueError(f"{file.path} has no column left for predictions; it {file.show()}")
    if len(free) == 1 or target.shape != (len(file.sheet.frame),):
        return free
    truth_names = _TARGETS | set(map(_plain, target_names if truth.has_names else ()))
    chosen = []
    for name in free:
        if _plain(name) in _BOOKKEEPING:
            continue
        column = reorder(file.values([name])[:, 0], order, file)
        if column.dtype.kind in "if" and target.dtype.kind in "biuf":
            copied = np.allclose(column, target, rtol=1e-6, atol=0)
        else:
            copied = np.array_equal(as_texts(column), as_texts(target))
        if copied and (_plain(name) in truth_names or column.dtype.kind == "f"):
            continue
        if _plain(name) in _SURELY_TRUTH:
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


def align_outputs(members: Sequence[Fields], chosen: list[list[str]], target_names: list[str]) -> list[list[str]]:
    """Put columns of the same names in one order: that of the target, or else of the first member."""
    first = target_names if _spellings(target_names) == _spellings(chosen[0]) else chosen[0]
    aligned = []
    for file, names in zip(members, chosen, strict=True):
        if len(names) > 1 and _spellings(names) == _spellings(first):
            names = [file.find(name, "--key") for name in first]
        elif len(names) > 1 and file.has_names and members[0].has_names and set(names) & set(first):
            raise ValueError(f"{file.path} has the columns {names[:20]}, but {members[0].path} has {first[:20]}")
        aligned.append(names)
    return aligned


def check_scores(file: Fields, names: list[str]) -> None:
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


def _spellings(names: list[str]) -> list[str]:
    return sorted(map(str.casefold, names))
