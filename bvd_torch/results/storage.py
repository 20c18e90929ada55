"""Tensor files with JSON metadata, written whole or not at all and checked when read."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from .._utils.atomic import write_atomically
from .._utils.hashing import tensor_sha256, type_and_shape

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
