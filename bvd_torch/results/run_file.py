"""Which fields of a ``Run`` its file holds, and under which names: see docs/format.md."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from torch import Tensor

from . import storage
from .checkpoints import Checkpoints
from .evaluation import Evaluation

# A field that is None is left out of the tensors, and one that a file lacks keeps its default.
MEMBER_TENSORS = ("outputs", "rows", "labels", "train_error", "groups", "mask", "history", "stopped_at")
_TENSORS = (*MEMBER_TENSORS, "target", "expected", "noise", "clusters", "row_numbers")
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
# A reader of version 1 would ignore these tensors, and report wrong terms or error bars.
_SINCE_VERSION_2 = ("mask", "clusters")


def output_name(head: str | None, logits: bool) -> str:
    """``logits`` alone tells the two heads of format version 1 apart."""
    if head is None or head in ("logits", "values"):
        return "logits" if logits else "values"
    return head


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
    if run._columns is not None:
        tensors["columns"] = run._columns
    metadata["eval_sets"] = list(run._evaluations)
    for place, own in enumerate(run._evaluations.values()):
        tensors |= {f"eval_sets.{place}.{name}": tensor for name, tensor in vars(own).items() if tensor is not None}
    metadata["output"] = run.output
    metadata["ignore_index"] = run.ignore_index
    plain = run.output in ("logits", "values") and run.ignore_index is None and run.outputs.ndim == 3
    version = 1 if plain and not any(name.rpartition(".")[2] in _SINCE_VERSION_2 for name in tensors) else 2
    storage.save(path, tensors, {"run": metadata, **more}, version=version)


def load_fields(path: Path) -> dict[str, Any]:
    """The keyword arguments of the ``Run`` that was saved."""
    tensors, record = storage.load(path)
    metadata = record["run"]
    fields = {name: metadata[name] for name in _METADATA if name in metadata}
    fields |= {name: tensors[name] for name in _TENSORS if name in tensors}
    fields["classes"] = metadata["classes"] and tuple(metadata["classes"])
    fields["_head"] = metadata.get("output")
    fields["ignore_index"] = metadata.get("ignore_index")
    fields["_levels"] = tuple(metadata["levels"])
    if metadata["epochs"]:
        fields["_checkpoints"] = Checkpoints(
            epochs=tuple(metadata["epochs"]),
            outputs=tensors["checkpoint_outputs"],
            train_error=tensors["checkpoint_train_error"],
        )
    fields["_columns"] = tensors.get("columns")
    fields["_evaluations"] = {
        name: Evaluation(**_named_after(f"eval_sets.{place}.", tensors))
        for place, name in enumerate(metadata.get("eval_sets", ()))
    }
    return fields


def _named_after(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
