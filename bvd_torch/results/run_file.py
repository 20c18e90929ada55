"""Which fields of a ``Run`` its file holds, and under which names: see docs/format.md."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ..data.features import Normalization
from ..data.origin import kept_columns
from . import storage
from .parts import Checkpoints, Evaluation, Pool
from .weights import StoredModules

# A field that is None is left out of the tensors, and one that a file lacks keeps its default.
MEMBER_TENSORS = ("outputs", "rows", "labels", "train_error", "groups", "mask", "history", "stopped_at")
_TENSORS = (*MEMBER_TENSORS, "target", "expected", "noise", "clusters", "row_numbers")
_METADATA = (
    *("task", "classes", "output", "ignore_index", "parameters", "engine", "passed_over", "identical_start"),
    *("seed", "settings", "provenance"),
)
_WEIGHTS = "weights."
_QUOTED = re.compile(r"""(?<!\w)(['"])(\\.|(?!\1).)*\1?""")
_AFTER_THE_CAUSE = re.compile(r"(:|\S*[/\\]).*", re.DOTALL)


def save_run(run: Any, path: Path, **more: Any) -> None:
    """Write a run without the user's text. ``more`` is further metadata, such as a run's place in a sweep."""
    checkpoints = run._checkpoints
    metadata = {name: getattr(run, name) for name in _METADATA}
    metadata |= {
        "passed_over": without_quotes(run.passed_over),
        "epochs": run.epochs,
        "steps": checkpoints and checkpoints.steps,
        "levels": run._levels,
        "eval_sets": list(run._evaluations),
        "seeds": run._seeds,
        "normalization": run._normalization and vars(run._normalization),
        "class_dim": run._class_dim,
    }
    if run.classes is not None:
        metadata["classes"] = [label if isinstance(label, str | int | float) else str(label) for label in run.classes]
    tensors = stored_tensors({name: getattr(run, name) for name in _TENSORS} | {"columns": run._columns})
    if checkpoints is not None:
        tensors |= {"checkpoint_outputs": checkpoints.outputs, "checkpoint_train_error": checkpoints.train_error}
    for place, own in enumerate(run._evaluations.values()):
        tensors |= stored_tensors(vars(own), f"eval_sets.{place}.")
    if run._pool is not None:
        tensors |= stored_tensors(vars(run._pool), "pool.")
    weights = [read() for read in StoredModules.of(run.modules or (), run._seeds).readers]
    if not all(weights):
        warnings.warn("fit returned a function, whose weights cannot be stored; return the module", stacklevel=3)
    for member, own in enumerate(weights if all(weights) else ()):
        tensors |= {f"{_WEIGHTS}{member}.{name}": tensor for name, tensor in own.items()}
    storage.save(path, tensors, {"run": metadata, **more})


def stored_tensors(fields: Mapping[str, Tensor | None], prefix: str = "") -> dict[str, Tensor]:
    """Name the fields that are set. Of a table's ``columns``, only those that the user asked to keep are stored."""
    fields = {**fields, "columns": kept_columns(fields.get("columns"))}
    return {prefix + name: tensor for name, tensor in fields.items() if tensor is not None}


def without_quotes(reasons: Mapping[str, str]) -> dict[str, str]:
    """Leave out of each reason what it quotes, and any error or path after it, as those may hold the user's text."""
    return {engine: _AFTER_THE_CAUSE.sub("", _QUOTED.sub("...", why)) for engine, why in reasons.items()}


def has_weights(record: Mapping[str, Any]) -> bool:
    return any(name.startswith(_WEIGHTS) for name in record["tensors"])


def load_fields(path: Path, model: Callable[[], nn.Module] | None = None) -> dict[str, Any]:
    """Return the keyword arguments of the ``Run`` that was saved. Weights are read only when they are needed."""
    if isinstance(model, nn.Module) or not (model is None or callable(model)):
        raise ValueError(f"model must be a function that returns a new module, not a {type(model).__name__}")
    tensors, record = storage.load(path, lambda name: not name.startswith(_WEIGHTS))
    if "run" not in record:
        raise ValueError(f"{path} is a part of a sweep's folder, but no run; open the folder with load_sweep")
    metadata = record["run"]
    fields = {name: metadata[name] for name in _METADATA if name in metadata}
    fields |= {name: tensors[name] for name in _TENSORS if name in tensors}
    if "logits" in metadata and metadata.get("output", "values") in ("logits", "values"):  # before version 3
        fields["output"] = "logits" if metadata["logits"] else "values"
    normalization = metadata.get("normalization")
    pool = _named_after("pool.", tensors)
    fields |= {
        "classes": metadata["classes"] and tuple(metadata["classes"]),
        "_levels": tuple(metadata["levels"]),
        "_seeds": tuple(metadata.get("seeds", ())),
        "_class_dim": metadata.get("class_dim"),
        "_normalization": normalization and Normalization(tuple(normalization["mean"]), tuple(normalization["std"])),
        "_columns": tensors.get("columns"),
        "_pool": Pool(**pool) if pool or record["format"] >= 3 else None,
        "_evaluations": {
            name: Evaluation(**_named_after(f"eval_sets.{place}.", tensors))
            for place, name in enumerate(metadata.get("eval_sets", ()))
        },
    }
    if metadata["epochs"]:
        fields["_checkpoints"] = Checkpoints(
            epochs=tuple(metadata["epochs"]),
            outputs=tensors["checkpoint_outputs"],
            train_error=tensors["checkpoint_train_error"],
            steps=metadata.get("steps") and tuple(metadata["steps"]),
        )
    if has_weights(record):
        members = range(len(fields["outputs"]))
        readers = tuple(partial(_read_weights, path.absolute(), record["tensors"], member) for member in members)
        fields["modules"] = StoredModules(readers, fields["_seeds"] or tuple(members), model)
    elif model is not None:
        raise ValueError(f"{path} holds no weights for model to load; measure or sweep with keep_modules=True")
    return fields


def _read_weights(path: Path, checksums: dict[str, str], member: int) -> dict[str, Tensor]:
    prefix = f"{_WEIGHTS}{member}."
    tensors, record = storage.load(path, lambda name: name.startswith(prefix))
    if _named_after(prefix, record["tensors"]) != _named_after(prefix, checksums):
        raise ValueError(f"{path} was replaced after this run was read from it, so it no longer holds its weights")
    return _named_after(prefix, tensors)


def _named_after(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(prefix): value for name, value in values.items() if name.startswith(prefix)}
