"""Which fields of a ``Run`` its file holds, and under which names: see docs/format.md."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from . import storage
from .checkpoints import Checkpoints

# A field that is None is left out of the tensors, and one that a file lacks keeps its default.
MEMBER_TENSORS = ("outputs", "rows", "train_error", "groups")
_TENSORS = (*MEMBER_TENSORS, "target", "expected", "noise")
_METADATA = (
    "task",
    "classes",
    "logits",
    "parameters",
    "engine",
    "passed_over",
    "identical_start",
    "seed",
    "settings",
    "provenance",
)


def save_run(run: Any, path: Path, **more: Any) -> None:
    """``more`` is further metadata, such as a run's place in a sweep."""
    metadata = {name: getattr(run, name) for name in _METADATA}
    metadata["epochs"] = run.epochs
    metadata["levels"] = run._levels
    if run.classes is not None:
        metadata["classes"] = [label if isinstance(label, str | int | float) else str(label) for label in run.classes]
    tensors = {name: tensor for name in _TENSORS if (tensor := getattr(run, name)) is not None}
    if run._checkpoints is not None:
        tensors["checkpoint_outputs"] = run._checkpoints.outputs
        tensors["checkpoint_train_error"] = run._checkpoints.train_error
    storage.save(path, tensors, {"run": metadata, **more})


def load_fields(path: Path) -> dict[str, Any]:
    """The keyword arguments of the ``Run`` that was saved."""
    tensors, record = storage.load(path)
    metadata = record["run"]
    fields = {name: metadata[name] for name in _METADATA if name in metadata}
    fields |= {name: tensors[name] for name in _TENSORS if name in tensors}
    fields["classes"] = metadata["classes"] and tuple(metadata["classes"])
    fields["_levels"] = tuple(metadata["levels"])
    if metadata["epochs"]:
        fields["_checkpoints"] = Checkpoints(
            epochs=tuple(metadata["epochs"]),
            outputs=tensors["checkpoint_outputs"],
            train_error=tensors["checkpoint_train_error"],
        )
    return fields
