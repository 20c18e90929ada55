"""Which fields of a file hold the target, and which the predictions."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..cells import words_of
from .fields import ROW_NAMES, Fields, as_texts
from .ids import reorder

# Names in lower case, without what separates their words.
_PREDICTIONS = {"predictions", "outputs", "logits", "preds"}
_SURELY_TRUTH = {"ytrue", "true", "truth", "groundtruth", "gt", "gold", "actual", "truelabel", "ytest", "yeval"}
_TARGETS = _SURELY_TRUTH | {"target", "targets", "label", "labels", "y", "class"}
_BOOKKEEPING = {"fold", "kfold", "cvfold", "split", "usage", "weight", "sampleweight", "group"}


def _plain(name: str) -> str:
    return "".join(words_of(name))


def choose_target(file: Fields, free: list[str], member: Fields) -> list[str]:
    """``member`` is a file of predictions, whose columns may be named after the target's."""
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
    """A copy of the target is no member."""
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
    """Columns of the same names are put in one order: that of the target, or else of the first member."""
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
    """The columns of a member's file are its scores for the classes, and a vote beside them is not one."""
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
