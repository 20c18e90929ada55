"""Tensor files with JSON metadata, written whole or not at all and checked when read."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from .._utils.atomic import write_atomically
from .._utils.hashing import tensor_sha256, type_and_shape

# The newest format version. A file gets the oldest version whose readers understand it rightly.
FORMAT = 2
_KEY = "bvd_torch"


class Damaged(ValueError):
    """A file is cut short, or does not match its checksums."""


def save(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, Any], *, version: int = 1) -> None:
    from safetensors.torch import save as serialise

    # safetensors takes only contiguous tensors that share no memory.
    own = {name: t.detach().cpu().clone(memory_format=torch.contiguous_format) for name, t in tensors.items()}
    record = {"format": version, **metadata, "tensors": {name: _sha256(tensor) for name, tensor in own.items()}}
    record["checksum"] = _checksum(record)
    write_atomically(path, serialise(own, {_KEY: json.dumps(record)}))


def read_metadata(path: Path) -> dict[str, Any]:
    """The metadata alone, without reading the tensors."""
    with path.open("rb") as file:
        return _read_header(path, file)


def load(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    from safetensors import SafetensorError
    from safetensors.torch import load as deserialise

    with path.open("rb") as file:
        metadata = _read_header(path, file)
        file.seek(0)
        try:
            tensors = deserialise(file.read())
        except (SafetensorError, KeyError) as error:  # the latter for a type that torch lacks
            raise _damaged(path, str(error)) from error
    if {name: _sha256(tensor) for name, tensor in tensors.items()} != metadata["tensors"]:
        raise _damaged(path, "its tensors do not match their checksums")
    return tensors, metadata


def _read_header(path: Path, file: BinaryIO) -> dict[str, Any]:
    """Its length in 8 bytes, then JSON. safetensors gives metadata only by a path, which must be valid UTF-8."""
    length = int.from_bytes(file.read(8), "little")
    if length > os.fstat(file.fileno()).st_size:
        raise _damaged(path, "it is shorter than its header")
    try:
        text = json.loads(file.read(length)).get("__metadata__", {}).get(_KEY)
        record = None if text is None else json.loads(text)
    except (ValueError, AttributeError, TypeError) as error:
        raise _damaged(path, f"its header is not valid: {error}") from error
    return _check_metadata(path, record)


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
