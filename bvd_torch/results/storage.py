"""Tensor files with JSON metadata, written whole or not at all and checked when read."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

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
    with _opened(path) as (_, metadata):
        return metadata


def load(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    with _opened(path) as (file, metadata):
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    if {name: _sha256(tensor) for name, tensor in tensors.items()} != metadata["tensors"]:
        raise _damaged(path, "its tensors do not match their checksums")
    return tensors, metadata


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, dict[str, Any]]]:
    from safetensors import SafetensorError, safe_open

    path.open("rb").close()  # for the usual errors, which name the file
    try:
        with safe_open(path, "pt") as file:
            yield file, _parse(path, (file.metadata() or {}).get(_KEY))
    except (SafetensorError, json.JSONDecodeError) as error:
        raise _damaged(path, str(error)) from error


def _parse(path: Path, text: str | None) -> dict[str, Any]:
    record = None if text is None else json.loads(text)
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
