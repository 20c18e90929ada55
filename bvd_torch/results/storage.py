"""Tensor files that are written whole or not at all and checked when read, and a run as such a file.

docs/format.md describes both.
"""

from __future__ import annotations

import dataclasses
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
from .record import Evaluation, Pool, Record
from .weights import StoredModules

FORMAT = 3  # the version that is written; every earlier one is read
_KEY = "bvd_torch"


class Damaged(ValueError):
    """A file is cut short, or does not match its checksums."""


def save(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, Any]) -> None:
    """Write the tensors and the metadata, with a checksum for each."""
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


def _read_header(path: Path, file: BinaryIO) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return where each tensor lies, and the metadata. The header is its length in 8 bytes, and then JSON."""
    size = os.fstat(file.fileno()).st_size
    length = int.from_bytes(file.read(8), "little")
    if length > size:
        raise _damaged(path, "it is shorter than its header")
    try:
        layout = json.loads(file.read(length))
        text = layout.pop("__metadata__", {}).get(_KEY)
        record = None if text is None else json.loads(text)
        end = max((entry["data_offsets"][1] for entry in layout.values()), default=0)
    except (ValueError, AttributeError, TypeError, LookupError) as error:
        raise _damaged(path, f"its header is not valid: {error}") from error
    metadata = _check_metadata(path, record)
    if layout.keys() != metadata["tensors"].keys() or 8 + length + end != size:
        raise _damaged(path, "it has other tensors or another length than its header says")
    return layout, metadata


def _check_metadata(path: Path, record: Any) -> dict[str, Any]:
    """Return the metadata without its checksum. Tell a damaged file from one of a newer version."""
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


# A run's file holds all of its tensors and these other fields, each under its name without a leading underscore.
_METADATA = (
    *("task", "output", "ignore_index", "parameters", "engine", "identical_start", "seed", "settings", "provenance"),
    *("epochs", "_levels", "_seeds", "_class_dim"),
)
_WEIGHTS = "weights."
_QUOTED = re.compile(r"""(?<!\w)(['"])(\\.|(?!\1).)*\1?""")
_AFTER_THE_CAUSE = re.compile(r"(:|\S*[/\\]).*", re.DOTALL)


def save_run(run: Record, path: Path, **more: Any) -> None:
    """Write a run without the user's text. ``more`` is further metadata, such as a run's place in a sweep."""
    metadata = {name.lstrip("_"): getattr(run, name) for name in _METADATA} | {
        "classes": run.classes and [own if isinstance(own, str | int | float) else str(own) for own in run.classes],
        "passed_over": without_quotes(run.passed_over),
        "steps": run.steps or None,
        "eval_sets": list(run._evaluations),
        "normalization": run._normalization and vars(run._normalization),
    }
    tensors = stored_tensors(vars(run))
    for index, own in enumerate(run._evaluations.values()):
        tensors |= stored_tensors(vars(own), f"eval_sets.{index}.")
    if run._pool is not None:
        tensors |= stored_tensors(vars(run._pool), "pool.")
    weights = [read() for read in StoredModules.of(run.modules or (), run._seeds).readers]
    if all(weights):
        tensors |= {f"{_WEIGHTS}{member}.{name}": own[name] for member, own in enumerate(weights) for name in own}
    else:
        warnings.warn("fit returned a function, whose weights cannot be stored; return the module", stacklevel=3)
    save(path, tensors, {"run": metadata, **more})


def stored_tensors(fields: Mapping[str, Any], prefix: str = "") -> dict[str, Tensor]:
    """Name the tensors among ``fields``. Of a table's columns, only those that the user asked to keep are stored."""
    named = {name.lstrip("_"): value for name, value in fields.items()}
    named["columns"] = kept_columns(named.get("columns"))
    return {prefix + name: value for name, value in named.items() if isinstance(value, Tensor)}


def without_quotes(reasons: Mapping[str, str]) -> dict[str, str]:
    """Leave out of each reason what it quotes, and any error or path after it, as those may hold the user's text."""
    return {engine: _AFTER_THE_CAUSE.sub("", _QUOTED.sub("...", why)) for engine, why in reasons.items()}


def has_weights(record: Mapping[str, Any]) -> bool:
    return any(name.startswith(_WEIGHTS) for name in record["tensors"])


def load_fields(path: Path, model: Callable[[], nn.Module] | None = None) -> dict[str, Any]:
    """Return the fields of the run that was saved. Weights are read only when they are needed."""
    if isinstance(model, nn.Module) or not (model is None or callable(model)):
        raise ValueError(f"model must be a function that returns a new module, not a {type(model).__name__}")
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder, not a run's file; open a sweep's folder with load_sweep")
    tensors, record = load(path, lambda name: not name.startswith(_WEIGHTS))
    if "run" not in record:
        raise ValueError(f"{path} is a part of a sweep's folder, but no run; open the folder with load_sweep")
    stored = record["run"] | tensors
    fields: dict[str, Any] = {
        field.name: tuple(value) if isinstance(value, list) else value
        for field in dataclasses.fields(Record)
        if (value := stored.get(field.name.lstrip("_"))) is not None  # what an older file lacks keeps its default
    }
    if "logits" in stored and stored.get("output", "values") in ("logits", "values"):  # before version 3
        fields["output"] = "logits" if stored["logits"] else "values"
    if normalization := stored.get("normalization"):
        fields["_normalization"] = Normalization(tuple(normalization["mean"]), tuple(normalization["std"]))
    if (pool := _named_after("pool.", tensors)) or record["format"] >= 3:
        fields["_pool"] = Pool(**pool)
    fields["_evaluations"] = {
        name: Evaluation(**_named_after(f"eval_sets.{index}.", tensors))
        for index, name in enumerate(stored.get("eval_sets", ()))
    }
    if has_weights(record):
        members = range(len(fields["outputs"]))
        readers = tuple(partial(_read_weights, path.absolute(), record["tensors"], member) for member in members)
        fields["modules"] = StoredModules(readers, fields.get("_seeds") or tuple(members), model)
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
    """Pick the values whose names start with ``prefix``, and take it off."""
    return {name.removeprefix(prefix): value for name, value in values.items() if name.startswith(prefix)}
