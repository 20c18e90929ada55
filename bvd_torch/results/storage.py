"""Tensor files with JSON metadata, written whole or not at all and checked when read."""

from __future__ import annotations

import hashlib
import json
import os
import re
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor, nn

from .._utils.atomic import write_atomically
from .._utils.hashing import tensor_sha256, type_and_shape
from ..data.features import Normalization
from ..data.origin import kept_columns
from .record import Checkpoints, Evaluation, Pool
from .weights import StoredModules

# The version that is written. Every earlier one is read.
FORMAT = 3
_KEY = "bvd_torch"


class Damaged(ValueError):
    """A file is cut short, or does not match its checksums."""


def save(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, Any]) -> None:
    from safetensors.torch import save as serialise

    # safetensors takes only contiguous tensors that share no memory.
    own = {name: t.detach().cpu().clone(memory_format=torch.contiguous_format) for name, t in tensors.items()}
    record = {"format": FORMAT, **metadata, "tensors": {name: _sha256(tensor) for name, tensor in own.items()}}
    record["checksum"] = _checksum(record)
    write_atomically(path, serialise(own, {_KEY: json.dumps(record)}))


def read_metadata(path: Path) -> dict[str, Any]:
    """Read and check the metadata alone."""
    with path.open("rb") as file:
        return _read_header(path, file)[1]


def load(path: Path, wanted: Callable[[str], bool] = lambda name: True) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Read and check the metadata, and the tensors whose names are ``wanted``."""
    with path.open("rb") as file:
        layout, metadata = _read_header(path, file)
        start = file.tell()
        tensors = {name: _read_tensor(path, file, start, layout[name]) for name in filter(wanted, layout)}
    if any(_sha256(tensor) != metadata["tensors"][name] for name, tensor in tensors.items()):
        raise _damaged(path, "its tensors do not match their checksums")
    return tensors, metadata


def _read_tensor(path: Path, file: BinaryIO, start: int, entry: dict[str, Any]) -> Tensor:
    """Hand one tensor to safetensors as a file of its own, since it reads parts only by a path of valid UTF-8."""
    from safetensors import SafetensorError
    from safetensors.torch import load as deserialise

    try:
        begin, end = entry["data_offsets"]
        file.seek(start + begin)
        header = json.dumps({"tensor": {**entry, "data_offsets": [0, end - begin]}}).encode()
        return deserialise(len(header).to_bytes(8, "little") + header + file.read(end - begin))["tensor"]
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise _damaged(path, str(error)) from error


def _size(file: BinaryIO) -> int:
    return os.fstat(file.fileno()).st_size


def _read_header(path: Path, file: BinaryIO) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return where each tensor lies, and the metadata. The header is its length in 8 bytes, and then JSON."""
    length = int.from_bytes(file.read(8), "little")
    if length > _size(file):
        raise _damaged(path, "it is shorter than its header")
    try:
        layout = json.loads(file.read(length))
        text = layout.pop("__metadata__", {}).get(_KEY)
        record = None if text is None else json.loads(text)
        end = max((entry["data_offsets"][1] for entry in layout.values()), default=0)
    except (ValueError, AttributeError, TypeError, LookupError) as error:
        raise _damaged(path, f"its header is not valid: {error}") from error
    metadata = _check_metadata(path, record)
    if layout.keys() != metadata["tensors"].keys() or 8 + length + end != _size(file):
        raise _damaged(path, "it has other tensors or another length than its header says")
    return layout, metadata


def _check_metadata(path: Path, record: Any) -> dict[str, Any]:
    if not isinstance(record, dict) or not isinstance(record.get("format"), int):
        raise Damaged(f"{path} is not a bvd_torch result: it lacks the metadata of one")
    checksum = record.pop("checksum", None)
    # A flipped bit in the version leaves the checksum of a known version.
    known_checksums = (_checksum(record | {"format": version}) for version in range(1, FORMAT + 1))
    if record["format"] > FORMAT and checksum not in known_checksums:
        raise ValueError(
            f"{path} has format version {record['format']}, but this release reads up to {FORMAT}; upgrade bvd_torch"
        )
    if checksum != _checksum(record):
        raise _damaged(path, "its metadata does not match its checksum")
    return record


def _damaged(path: Path, how: str) -> Damaged:
    return Damaged(f"{path} is damaged or is not a result ({how}); running its sweep again replaces it")


def _checksum(record: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()


def _sha256(tensor: Tensor) -> str:
    return tensor_sha256(tensor, prefix=type_and_shape(tensor))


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
    save(path, tensors, {"run": metadata, **more})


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
    tensors, record = load(path, lambda name: not name.startswith(_WEIGHTS))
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
    tensors, record = load(path, lambda name: name.startswith(prefix))
    if _named_after(prefix, record["tensors"]) != _named_after(prefix, checksums):
        raise ValueError(f"{path} was replaced after this run was read from it, so it no longer holds its weights")
    return _named_after(prefix, tensors)


def _named_after(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(prefix): value for name, value in values.items() if name.startswith(prefix)}
